"""Describing a found circuit, from pairs that its search never saw."""
