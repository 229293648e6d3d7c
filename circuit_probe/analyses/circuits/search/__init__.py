"""Choosing a circuit's edges: learning a ranking, and a size."""
