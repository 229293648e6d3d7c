"""Moved."""

from circuit_probe.analyses.attribution.path_expansion import term_importance as term_importance
