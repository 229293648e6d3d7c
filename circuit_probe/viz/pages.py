"""HTML views that need no network: the reports, and what a notebook shows."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from circuit_probe.viz.canvas import EDGES, ROLES
from circuit_probe.viz.circuit_diagram import plot_circuit
from circuit_probe.viz.diagram_layout import NODE_HEIGHT, NODE_WIDTH
from circuit_probe.viz.induction_diagram import has_diagram
from circuit_probe.viz.page_data import (
    RecordedPair,
    RecordedPatterns,
    ScoredPrompt,
    Section,
    packed_diagram,
)

SCORES = ["induction", "previous_token", "duplicate_token"]
"""The order of a `ScoredPrompt`'s scores."""

_MOST_STOPS = 40

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("circuit_probe.viz", "web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}


def induction_page(
    circuit: Any,
    sections: Sequence[Section],
    prompts: Sequence[ScoredPrompt],
    recordings: Sequence[RecordedPatterns],
    notes: Mapping[str, str],
) -> str:
    """`recordings` are of the first of the `prompts`."""
    return _templates.get_template("induction.html").render(
        attrs=circuit.heads.attrs,
        sentences=circuit._sentences(),
        diagram=_diagram(circuit),
        sections=sections,
        notes=notes,
        data={
            "tables": {section.name: section.packed() for section in sections},
            "scores": SCORES,
            "prompts": [prompt.packed() for prompt in prompts],
            "recordings": [recording.packed() for recording in recordings],
        },
    )


def task_page(
    circuit: Any,
    sections: Sequence[Section],
    maps: Sequence[Section],
    pairs: Sequence[RecordedPair],
    notes: Mapping[str, str],
) -> str:
    """`maps` are tables of `cp.patch`, which are drawn as well as listed."""
    positions = Section("", "", "", circuit._position_effects).within()
    return _templates.get_template("task.html").render(
        attrs=circuit.attrs,
        sentences=circuit._sentences(),
        sections={section.name: section for section in (*sections, *maps)},
        maps=maps,
        notes=notes,
        data={
            "tables": {section.name: section.packed() for section in (*sections, *maps)},
            "positions": positions.packed(),
            "maps": [section.name for section in maps],
            "stops": _stops(circuit),
            "pairs": {pair.index: pair.packed() for pair in pairs},
            "style": {"roles": ROLES, "edges": EDGES, "node": [NODE_WIDTH, NODE_HEIGHT]},
        },
    )


def _stops(circuit: Any) -> list[dict[str, Any]]:
    """The sizes that the slider stops at, each with its diagram."""
    sizes = sorted(circuit._curve_edges)
    edges = {
        size: circuit._curve_edges[size] for size in sizes[:: -(-len(sizes) // _MOST_STOPS) or 1]
    }
    found = len(circuit.edges)
    edges |= {found: circuit.edges} if found else {}
    return [
        {"size": int(size), "found": bool(0 < found == size), **packed_diagram(edges[size])}
        for size in sorted(edges)
    ]


def circuit_fragment(circuit: Any, sentences: Sequence[str]) -> str:
    template = _templates.get_template("finding.html")
    return template.render(sentences=sentences, diagram=_diagram(circuit))


def patterns_frame(
    recordings: Sequence[RecordedPatterns], n_prompts: int, value_weighted: bool
) -> str:
    """In a frame of its own, so that neither it nor the notebook restyles the other."""
    page = _templates.get_template("patterns.html").render(
        data={"recordings": [each.packed() for each in recordings], "weighted": value_weighted},
        left_out=n_prompts - len(recordings),
    )
    return _templates.get_template("frame.html").render(page=page)


def _diagram(circuit: Any) -> str | None:
    if not (has_diagram(circuit.heads) if hasattr(circuit, "heads") else len(circuit.edges)):
        return None
    image = io.BytesIO()
    plot_circuit(circuit).savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
