"""Moved."""

from circuit_probe.analyses.heads.scoring import run as run
