"""Find, read and test the attention circuits of a language model.

Names are imported on first use, so that the command line starts without torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from circuit_probe.version import __version__

if TYPE_CHECKING:
    from circuit_probe.causal.ablation import ablate_heads, ablated
    from circuit_probe.errors import InputError, UnsupportedModelError
    from circuit_probe.explain.attribution import attribute_logits, logit_lens
    from circuit_probe.explain.expansion import expand_paths
    from circuit_probe.explain.importance import term_importance
    from circuit_probe.explain.losses import in_context_score
    from circuit_probe.files.export import export, read_table
    from circuit_probe.induction.discovery import find_induction_circuit
    from circuit_probe.loading.opening import load, save
    from circuit_probe.passes.base import Pass
    from circuit_probe.passes.head_scores import HeadScores
    from circuit_probe.passes.patterns import Patterns
    from circuit_probe.passes.scoring import repeated_tokens, score_heads
    from circuit_probe.reporting.assembly import report
    from circuit_probe.runtime.attaching import attach
    from circuit_probe.runtime.running import run
    from circuit_probe.sweeps.sweeping import sweep
    from circuit_probe.training.loop import train
    from circuit_probe.viz.curves import plot_sweep
    from circuit_probe.viz.diagram import plot_circuit
    from circuit_probe.viz.heatmaps import plot_composition, plot_pattern, plot_scores
    from circuit_probe.weights.composition import composition_scores
    from circuit_probe.weights.copying import copying_scores
    from circuit_probe.weights.direct_path import bigrams
    from circuit_probe.weights.matrices import ov_circuit, qk_circuit, virtual_weights
    from circuit_probe.weights.stream import positional_profile, subspaces
    from circuit_probe.weights.trigrams import skip_trigrams

_MODULES = {
    "sweeps.sweeping": ["sweep"],
    "weights.composition": ["composition_scores"],
    "weights.copying": ["copying_scores"],
    "weights.matrices": ["ov_circuit", "qk_circuit", "virtual_weights"],
    "weights.direct_path": ["bigrams"],
    "weights.trigrams": ["skip_trigrams"],
    "weights.stream": ["positional_profile", "subspaces"],
    "errors": ["InputError", "UnsupportedModelError"],
    "causal.ablation": ["ablate_heads", "ablated"],
    "explain.attribution": ["attribute_logits", "logit_lens"],
    "induction.discovery": ["find_induction_circuit"],
    "explain.importance": ["term_importance"],
    "explain.losses": ["in_context_score"],
    "explain.expansion": ["expand_paths"],
    "passes.scoring": ["repeated_tokens", "score_heads"],
    "files.export": ["export", "read_table"],
    "loading.opening": ["load", "save"],
    "passes.base": ["Pass"],
    "passes.head_scores": ["HeadScores"],
    "passes.patterns": ["Patterns"],
    "reporting.assembly": ["report"],
    "runtime.attaching": ["attach"],
    "runtime.running": ["run"],
    "training.loop": ["train"],
    "viz.curves": ["plot_sweep"],
    "viz.diagram": ["plot_circuit"],
    "viz.heatmaps": ["plot_composition", "plot_pattern", "plot_scores"],
}

__all__ = [
    "HeadScores",
    "InputError",
    "Pass",
    "Patterns",
    "UnsupportedModelError",
    "__version__",
    "ablate_heads",
    "ablated",
    "attach",
    "attribute_logits",
    "bigrams",
    "composition_scores",
    "copying_scores",
    "expand_paths",
    "export",
    "find_induction_circuit",
    "in_context_score",
    "load",
    "logit_lens",
    "ov_circuit",
    "plot_circuit",
    "plot_composition",
    "plot_pattern",
    "plot_scores",
    "plot_sweep",
    "positional_profile",
    "qk_circuit",
    "read_table",
    "repeated_tokens",
    "report",
    "run",
    "save",
    "score_heads",
    "skip_trigrams",
    "subspaces",
    "sweep",
    "term_importance",
    "train",
    "virtual_weights",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
