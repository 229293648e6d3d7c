"""Moved."""

from circuit_probe.views.plots.token_plots import plot_pattern as plot_pattern
