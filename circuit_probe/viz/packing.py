"""What a page is given to show, and the compact JSON that it is stored as."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

_LEVELS = 65535
"""Attention is stored in two bytes a weight."""


@dataclass
class Recording:
    """One prompt's tokens, with patterns and value norms by head label."""

    text: str
    shown: list[str]
    """Like `tokens`, but the pieces of one character each show the whole of it."""
    tokens: list[str]
    patterns: Mapping[str, Float[np.ndarray, "query key"]]
    value_norms: Mapping[str, Float[np.ndarray, "key"]]
    index: int | None = None

    @staticmethod
    def size(n_tokens: int, n_heads: int) -> float:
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
            "heads": list(self.patterns),
            "step": top / _LEVELS,
            "weights": _base64(np.rint(weights.clip(0) / top * _LEVELS), "<u2"),
            "norms": _base64([self.value_norms[label] for label in self.patterns], "<f4"),
        }


@dataclass
class ScoredPrompt:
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

    def packed(self) -> dict[str, Any]:
        columns = [list(map(_plain, column.tolist())) for _, column in self.table.items()]
        return {
            "columns": [[name, self._kind(name)] for name in self.table],
            "rows": list(zip(*columns, strict=True)),
        }

    def _kind(self, name: str) -> str:
        if f"{name}_id" in self.table or name in ("token", "next_token"):
            return "token"
        return {"f": "float", "i": "int", "b": "bool"}.get(self.table[name].dtype.kind, "text")


def _plain(value: Any) -> Any:
    missing = value is pd.NA or (isinstance(value, float) and not math.isfinite(value))
    return None if missing else value.item() if isinstance(value, np.generic) else value


def _base64(values: Any, dtype: str) -> str:
    return base64.b64encode(np.asarray(values).astype(dtype).tobytes()).decode()
