"""Find, read and test the attention circuits of a language model.

Names are imported on first use, so that the command line starts without torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from circuit_probe.version import __version__

if TYPE_CHECKING:
    from circuit_probe.batch.sweeping import sweep
    from circuit_probe.circuits.composition import composition_scores
    from circuit_probe.circuits.copying import copying_scores
    from circuit_probe.circuits.direct_path import bigrams
    from circuit_probe.circuits.matrices import ov_circuit, qk_circuit, virtual_weights
    from circuit_probe.circuits.stream import positional_profile, subspaces
    from circuit_probe.circuits.trigrams import skip_trigrams
    from circuit_probe.errors import InputError, UnsupportedModelError
    from circuit_probe.experiments.ablation import ablate_heads, ablated
    from circuit_probe.experiments.attribution import attribute_logits, logit_lens
    from circuit_probe.experiments.discovery import find_induction_circuit
    from circuit_probe.experiments.importance import term_importance
    from circuit_probe.experiments.losses import in_context_score
    from circuit_probe.experiments.paths import expand_paths
    from circuit_probe.experiments.scoring import repeated_tokens, score_heads
    from circuit_probe.files.export import export, read_table
    from circuit_probe.loading import load, save
    from circuit_probe.passes.base import Pass
    from circuit_probe.passes.head_scores import HeadScores
    from circuit_probe.passes.patterns import Patterns
    from circuit_probe.reporting.assembly import report
    from circuit_probe.runner.attaching import attach
    from circuit_probe.runner.running import run
    from circuit_probe.training.loop import train
    from circuit_probe.viz.curves import plot_sweep
    from circuit_probe.viz.diagram import plot_circuit
    from circuit_probe.viz.heatmaps import plot_composition, plot_pattern, plot_scores

_MODULES = {
    "batch.sweeping": ["sweep"],
    "circuits.composition": ["composition_scores"],
    "circuits.copying": ["copying_scores"],
    "circuits.matrices": ["ov_circuit", "qk_circuit", "virtual_weights"],
    "circuits.direct_path": ["bigrams"],
    "circuits.trigrams": ["skip_trigrams"],
    "circuits.stream": ["positional_profile", "subspaces"],
    "errors": ["InputError", "UnsupportedModelError"],
    "experiments.ablation": ["ablate_heads", "ablated"],
    "experiments.attribution": ["attribute_logits", "logit_lens"],
    "experiments.discovery": ["find_induction_circuit"],
    "experiments.importance": ["term_importance"],
    "experiments.losses": ["in_context_score"],
    "experiments.paths": ["expand_paths"],
    "experiments.scoring": ["repeated_tokens", "score_heads"],
    "files.export": ["export", "read_table"],
    "loading": ["load", "save"],
    "passes.base": ["Pass"],
    "passes.head_scores": ["HeadScores"],
    "passes.patterns": ["Patterns"],
    "reporting.assembly": ["report"],
    "runner.attaching": ["attach"],
    "runner.running": ["run"],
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
