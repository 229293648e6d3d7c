"""Moved."""

from circuit_probe.views.plots.attribution_plots import plot_ablation as plot_ablation
from circuit_probe.views.plots.attribution_plots import plot_explanation as plot_explanation
from circuit_probe.views.plots.score_plots import plot_profile as plot_profile
