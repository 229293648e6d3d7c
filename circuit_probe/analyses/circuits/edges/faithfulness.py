"""Moved to `measuring.py`."""

from circuit_probe.analyses.circuits.edges.measuring import kl_divergence, summarise  # noqa: F401
