"""What a page is given to show, and how. Each `packed` gives the compact JSON that scripts read."""

from __future__ import annotations

import base64
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from jaxtyping import Float
from jinja2.utils import htmlsafe_json_dumps
from numpy.typing import ArrayLike

MOST_STOPS = 12  # Of a slider, since each stores a drawing.

_MOST_CHARACTERS = 2000  # Of a prompt, where a page quotes it.
_LEVELS = 65535
"""Attention is stored in two bytes a weight."""
_TOKEN_SPACES = re.compile(r'(?<= ") +| {2,}')
"""A browser would join a quoted token's spaces into one, and break a line at the first."""

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("circuit_probe.views.pages", "web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.policies["json.dumps_kwargs"] = {
    "separators": (",", ":"),
    "allow_nan": False,
    "default": methodcaller("item"),  # For NumPy's numbers.
}
_templates.filters["unbroken"] = lambda text: _TOKEN_SPACES.sub(lambda m: "\xa0" * len(m[0]), text)


def render(
    template: str,
    sections: Sequence[Section] = (),
    data: Mapping[str, Any] | None = None,
    **values: object,
) -> str:
    """Fill in a template of `web/`, whose scripts read `data`. Text never becomes markup."""
    data = {"tables": {section.name: section.packed() for section in sections}, **(data or {})}
    return _templates.get_template(template).render(sections=sections, data=data, **values)


@dataclass
class RecordedPatterns:
    """One prompt's tokens, with patterns and value norms by head label."""

    text: str
    shown: list[str]
    """Like `tokens`, but the pieces of one character each show the whole of it."""
    tokens: list[str]
    patterns: Mapping[str, Float[np.ndarray, "query key"]]
    value_norms: Mapping[str, Float[np.ndarray, "key"]]
    index: int
    roles: Sequence[str | None] = ()
    """In a chat, those of its first tokens, by which a page folds the template's away."""

    @staticmethod
    def size(n_tokens: Any, n_heads: int) -> Any:
        """The bytes that one takes in a page, or a little more."""
        return n_heads * (4 / 3 * (n_tokens**2 + 5 * n_tokens) + 10) + 40 * n_tokens + 100

    def packed(self) -> dict[str, Any]:
        causal = np.tril_indices(len(self.tokens))
        weights = np.array([pattern[causal] for pattern in self.patterns.values()])
        top = float(weights.max(initial=1))  # A user's hook can push a weight past 1.
        return {
            "index": self.index,
            "text": self.text,
            "tokens": self.shown,
            "pieces": [i for i, token in enumerate(self.tokens) if token != self.shown[i]],
            "template": [i for i, role in enumerate(self.roles) if role == "template"],
            "heads": list(self.patterns),
            "step": top / _LEVELS,
            "weights": _base64(np.rint(weights.clip(0) / top * _LEVELS), "<u2"),
            "norms": _base64([self.value_norms[label] for label in self.patterns], "<f4"),
        }


@dataclass
class RecordedPair:
    """The attention on both prompts of one of a task's pairs."""

    index: int
    clean: RecordedPatterns
    corrupt: RecordedPatterns
    positions: Mapping[str, int]
    """Where the task's named positions lie in the clean prompt."""
    twins: dict[str, list[int]]
    """For `clean` and `corrupt`: the position there that stands for each of the other prompt's."""

    def packed(self) -> dict[str, Any]:
        sides = {"clean": self.clean.packed(), "corrupt": self.corrupt.packed()}
        return sides | {"positions": dict(self.positions), "twins": self.twins}


@dataclass
class ScoredPrompt:
    """One of the user's prompts, with every head's scores on it."""

    text: str
    note: str
    """Why it lacks a score, and what was cut from it."""
    scores: Float[np.ndarray, "head score"]

    def packed(self) -> dict[str, Any]:
        return {"text": self.text, "note": self.note, "scores": _base64(self.scores, "<f4")}


@dataclass
class Section:
    """A table of a report."""

    name: str
    title: str
    description: str
    table: pd.DataFrame
    first: tuple[str, ...] = ()
    """The columns that matter most, which are shown first. A download keeps the table's order."""

    def within(self, n_bytes: int = 500_000) -> Section:
        """This section with as many of its first rows as fit. If some do not, it says so."""
        sample = self.table.head(n_bytes // 20)  # No row is shorter.
        sizes = np.cumsum([len(htmlsafe_json_dumps(row)) for row in _rows(sample)])
        count = int(np.searchsorted(sizes, n_bytes))
        if count == len(self.table):
            return self
        cut = f" To keep this file small, it has the first {count:,} of {len(self.table):,} rows."
        return replace(self, description=self.description + cut, table=self.table.head(count))

    def packed(self) -> dict[str, Any]:
        return {
            "columns": [[name, self._kind(name)] for name in self.table],
            "rows": _rows(self.table),
            "first": self.first,
        }

    def _kind(self, name: str) -> str:
        if f"{name}_id" in self.table or name in ("token", "next_token"):
            return "token"
        return {"f": "float", "i": "int", "b": "bool"}.get(self.table[name].dtype.kind, "text")


def start_of(text: str) -> str:
    """As much of a prompt as a page quotes."""
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "…"


def _rows(table: pd.DataFrame) -> list[tuple[Any, ...]]:
    return list(zip(*(map(_plain, column.tolist()) for _, column in table.items()), strict=True))


def _plain(value: object) -> object:
    """A cell as JSON can hold it, with `None` for whatever is missing."""
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_plain, value))
    missing = value is pd.NA or (isinstance(value, float) and not math.isfinite(value))
    return None if missing else value.item() if isinstance(value, np.generic) else value


def _base64(values: ArrayLike, dtype: str) -> str:
    return base64.b64encode(np.asarray(values).astype(dtype).tobytes()).decode()
