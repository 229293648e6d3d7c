"""HTML views that need no network: the reports, and what a notebook shows."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from matplotlib.figure import Figure

from circuit_probe.views.choosing import plot
from circuit_probe.views.diagrams.circuit_diagram import plot_circuit
from circuit_probe.views.diagrams.induction_diagram import has_diagram
from circuit_probe.views.drawable import InductionCircuitLike, TaskCircuitLike, is_induction_circuit
from circuit_probe.views.pages.page_data import (
    RecordedPatterns,
    ScoredPrompt,
    Section,
)

SCORES = ["induction", "previous_token", "duplicate_token"]
"""The order of a `ScoredPrompt`'s scores."""

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("circuit_probe.views.pages", "web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}


def render(template: str, **values: object) -> str:
    """Fill in one of the templates in `web/`. Text is escaped, so it never becomes markup."""
    return _templates.get_template(template).render(**values)


def svg_url(figure: Figure) -> str:
    """A figure as the `src` of an image."""
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def induction_page(
    circuit: InductionCircuitLike,
    sections: Sequence[Section],
    prompts: Sequence[ScoredPrompt],
    recordings: Sequence[RecordedPatterns],
    notes: Mapping[str, str],
) -> str:
    """The induction report. `recordings` hold the attention on the first few `prompts`."""
    return render(
        "induction.html",
        attrs=circuit.heads.attrs,
        sentences=getattr(circuit, "_sentences", None)()
        if hasattr(circuit, "_sentences")
        else circuit.sentences(),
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


def result_fragment(result: Any) -> str:
    """A result as a notebook shows it: its figure, and its finding in words."""
    return render("finding.html", sentences=result.sentences(), diagram=svg_url(plot(result)))


def result_page(result: Any) -> str:
    from circuit_probe.views.pages.prediction_page import prediction_page

    return prediction_page(result)


def circuit_fragment(
    circuit: TaskCircuitLike | InductionCircuitLike, sentences: Sequence[str]
) -> str:
    """A circuit as a notebook shows it: its diagram, and its finding in words."""
    return render("finding.html", sentences=sentences, diagram=_diagram(circuit))


def patterns_frame(
    recordings: Sequence[RecordedPatterns], n_prompts: int, value_weighted: bool
) -> str:
    """Attention as a notebook shows it: in a frame, so that neither restyles the other."""
    page = render(
        "patterns.html",
        data={"recordings": [each.packed() for each in recordings], "weighted": value_weighted},
        left_out=n_prompts - len(recordings),
    )
    return render("frame.html", page=page)


def _diagram(circuit: TaskCircuitLike | InductionCircuitLike) -> str | None:
    found = has_diagram(circuit.heads) if is_induction_circuit(circuit) else len(circuit.edges)
    return svg_url(plot_circuit(circuit)) if found else None
