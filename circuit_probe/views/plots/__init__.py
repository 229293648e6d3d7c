"""Figures of tables: grids, bars and curves."""
