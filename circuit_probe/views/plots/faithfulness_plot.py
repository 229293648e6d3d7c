"""Moved."""

from circuit_probe.views.plots.effect_plots import plot_faithfulness as plot_faithfulness
