"""Moved to `prepared_model.py`."""

from circuit_probe.engine.runs.prepared_model import custom_forwards as custom_forwards
