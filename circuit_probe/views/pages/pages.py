"""Any result as a notebook shows it, and as a page that needs no network and no model."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Sequence
from typing import Any

from circuit_probe.views.choosing import plot
from circuit_probe.views.pages.induction_page import induction_page
from circuit_probe.views.pages.page_data import RecordedPatterns, Section, render
from circuit_probe.views.pages.prediction_page import prediction_page
from circuit_probe.views.pages.task_page import task_page

_PAGES: dict[str, Callable[[Any], str]] = {
    "circuit": task_page,
    "induction": induction_page,
    "prediction": prediction_page,
}
"""The kinds of result that have a page to explore. Any other's has its words, figure and tables."""


def result_page(result: Any) -> str:
    """The `.html` file of a `cp.Result`."""
    if result.kind in _PAGES:
        return _PAGES[result.kind](result)
    tables = {name: table for name, table in result.tables.items() if len(table)}
    sections = [Section(name, name.capitalize(), "", tables[name]).within() for name in tables]
    finding = {"kind": result.kind, "sentences": result.sentences(), "image": _image(result)}
    return render("result.html", sections, attrs=result.attrs, **finding)


def result_fragment(result: Any) -> str:
    """A `cp.Result` as a notebook shows it: its figure, and its finding in words."""
    return render("finding.html", sentences=result.sentences(), image=_image(result))


def patterns_frame(
    recordings: Sequence[RecordedPatterns], n_prompts: int, value_weighted: bool
) -> str:
    """Attention as a notebook shows it: in a frame, so that neither restyles the other."""
    data = {"recordings": [each.packed() for each in recordings], "weighted": value_weighted}
    page = render("patterns.html", data=data, left_out=n_prompts - len(recordings))
    return render("frame.html", page=page)


def _image(result: Any) -> str | None:
    """The result's figure as the `src` of an image, if it has anything to draw."""
    figure, image = plot(result), io.BytesIO()
    if figure.get_label() == "nothing":
        return None
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
