"""Moved to `pair_batch.py`."""

from circuit_probe.analyses.patching.pair_batch import require_twins as require_twins
