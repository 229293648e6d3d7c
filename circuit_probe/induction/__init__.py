"""The induction circuit, its tests and its account."""
