"""Interventions: ablation, patching, paths, edges and the circuit search."""
