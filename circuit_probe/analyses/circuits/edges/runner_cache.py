"""Moved to `measuring.py`."""

from circuit_probe.analyses.circuits.edges.measuring import Runners  # noqa: F401
