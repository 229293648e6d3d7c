"""Moved."""

from circuit_probe.views.plots.score_plots import plot_composition as plot_composition
