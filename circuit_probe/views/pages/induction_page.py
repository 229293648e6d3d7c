"""The page of an induction circuit: its figure, a map of the heads, and what a report adds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from circuit_probe.views.diagrams.induction import has_diagram, induction_drawing
from circuit_probe.views.pages.page_data import RecordedPatterns, ScoredPrompt, Section, render

SCORES = ["induction", "previous_token", "duplicate_token"]
"""The order of a `ScoredPrompt`'s scores."""

_FIRST_OF_EDGES = ("source_label", "label", "kind", "key_drop", "query_drop", "value_drop")
_FIRST_OF_HEADS = ("label", "role", "induction", "previous_token", "direct_logit", "loss_change")
_EDGES = (
    "key_drop is the fall in induction score when only the keys come from a run without the "
    "source, and query_drop the same for the queries. value_drop is the share of its direct "
    "logit that the head loses through its values. kind is the input that the source feeds; "
    "only an edge into the keys is called verified."
)
_LOSSES = "Nats a token where induction can know the answer, with heads replaced by their mean."
_JOINT = "The same falls, with all previous-token heads ablated together."
_HEADS = "On repeated random tokens. loss_change was measured only for the heads tested."


def induction_page(
    circuit: Any,
    measured: Sequence[Section] = (),
    prompts: Sequence[ScoredPrompt] = (),
    recordings: Sequence[RecordedPatterns] = (),
    notes: Mapping[str, str] | None = None,
) -> str:
    """All but the circuit needs a model. `recordings` are of the first few `prompts`."""
    own = [
        Section("edges", "Edges", _EDGES, circuit.edges, _FIRST_OF_EDGES).within(),
        Section("losses", "Loss on repeats", _LOSSES, circuit.losses.dropna(subset="loss")),
        Section("joint", "Joint ablation", _JOINT, circuit.joint),
        Section("heads", "Heads", _HEADS, circuit.heads, _FIRST_OF_HEADS),
    ]
    # The first table starts open. With no circuit, what the weights say is the finding.
    sections = [*own, *measured] if len(circuit.edges) else [*measured[::-1], *own]
    data = {
        "drawing": induction_drawing(circuit).packed() if has_diagram(circuit.heads) else None,
        "scores": SCORES,
        "prompts": [prompt.packed() for prompt in prompts],
        "recordings": [recording.packed() for recording in recordings],
    }
    filled = [section for section in sections if len(section.table)]
    words = {"sentences": circuit.sentences(), "notes": notes}
    return render("induction.html", filled, data, attrs=circuit.attrs, image=None, **words)
