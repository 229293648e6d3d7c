"""HTML views that need no network: the report, and what a notebook shows."""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from jaxtyping import Float

from circuit_probe.files.export import text_lines
from circuit_probe.viz.diagram import plot_circuit

_LEVELS = 65535
"""Attention is stored in two bytes a weight."""

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("circuit_probe.viz", "web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass
class Recording:
    """One prompt's tokens, with patterns and value norms by head label."""

    text: str
    shown: list[str]
    """Like `tokens`, but the pieces of one character each show the whole of it."""
    tokens: list[str]
    patterns: Mapping[str, Float[np.ndarray, "query key"]]
    value_norms: Mapping[str, Float[np.ndarray, "key"]]


@dataclass
class Section:
    """A table of the report."""

    name: str
    title: str
    description: str
    table: pd.DataFrame


def report_page(
    circuit: Any,
    sentences: Sequence[str],
    sections: Sequence[Section],
    recordings: Sequence[Recording],
    notes: Mapping[str, str],
) -> str:
    tables = {
        section.name: {
            "rows": json.loads(section.table.to_json(orient="values", double_precision=8)),
            "columns": list(section.table.columns),
            "csv": "".join(text_lines(section.table, ".csv")),
        }
        for section in sections
    }
    return _templates.get_template("report.html").render(
        attrs=circuit.heads.attrs,
        sentences=sentences,
        diagram=_diagram(circuit),
        has_heads=not circuit.heads.empty,
        sections=sections,
        notes=notes,
        data={"tables": tables, "prompts": list(map(_packed, recordings)), "notes": dict(notes)},
    )


def circuit_fragment(circuit: Any, sentences: Sequence[str]) -> str:
    template = _templates.get_template("finding.html")
    return template.render(sentences=sentences, diagram=_diagram(circuit))


def patterns_frame(recordings: Sequence[Recording], n_prompts: int, value_weighted: bool) -> str:
    """In a frame of its own, so that neither it nor the notebook restyles the other."""
    page = _templates.get_template("patterns.html").render(
        data={"prompts": list(map(_packed, recordings)), "weighted": value_weighted},
        left_out=n_prompts - len(recordings),
    )
    return _templates.get_template("frame.html").render(page=page)


def _diagram(circuit: Any) -> str | None:
    if not (circuit.heads["role"] == "induction").any():
        return None
    image = io.BytesIO()
    plot_circuit(circuit).savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _packed(recording: Recording) -> dict[str, Any]:
    causal = np.tril_indices(len(recording.tokens))
    heads = {}
    for label, pattern in recording.patterns.items():
        # A user's hook can push a weight past 1.
        top = max(1.0, float(pattern.max()))
        levels = np.rint(pattern[causal].clip(0) / top * _LEVELS).astype("<u2")
        heads[label] = {
            "step": top / _LEVELS,
            "weights": base64.b64encode(levels.tobytes()).decode(),
            "norms": base64.b64encode(
                recording.value_norms[label].astype("<f4").tobytes()
            ).decode(),
        }
    pieces = [a != b for a, b in zip(recording.shown, recording.tokens, strict=True)]
    return {"text": recording.text, "tokens": recording.shown, "pieces": pieces, "heads": heads}
