"""The result of a circuit search, which tells its finding in words."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

import pandas as pd

_LISTED = 8


@dataclass(repr=False, eq=False)
class InductionCircuit:
    heads: pd.DataFrame
    """The score table, with each head's `role` and `copying`."""
    edges: pd.DataFrame
    """Every edge that was tested, strongest first, whether `verified` or not."""
    joint: pd.DataFrame
    """Each induction head's drops with all previous-token heads ablated together."""
    losses: pd.DataFrame
    """The loss on repeats in four conditions; NaN where there was no head to ablate."""
    _untested: int = 0
    _unreadable: str | None = None

    def __repr__(self) -> str:
        headline, *rest = self._sentences()
        lines = [textwrap.fill(headline, 100)]
        lines += [
            textwrap.fill(s, 100, initial_indent="  ", subsequent_indent="    ") for s in rest
        ]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from circuit_probe.viz.pages import circuit_fragment

        return circuit_fragment(self, self._sentences())

    def _sentences(self) -> list[str]:
        """The finding, then its evidence."""
        model, settings = self.heads.attrs["model"], self.heads.attrs["settings"]
        if self.heads.empty:
            return [f"{model} has no induction heads: it has no attention layers."]
        previous = f"Previous-token heads: {self._named('previous_token')}."
        if not (self.heads["role"] == "induction").any():
            best = self.heads.loc[self.heads["induction"].idxmax()]
            return [
                f"{model} has no induction heads.",
                f"The best induction score is {best['induction']:.2f} ({best['label']}). Chance is "
                f"{best['induction_chance']:.2f}, and a role needs {settings['min_score']:g}.",
                previous,
                self._loss_sentence(),
            ]
        return [
            self._headline(model),
            f"Induction heads: {self._named('induction')}.",
            previous,
            *self._edge_sentences(),
            self._loss_sentence(),
            *([f"Only the causal tests were run. {self._unreadable}"] if self._unreadable else []),
        ]

    def _headline(self, model: str) -> str:
        count = _count((self.heads["role"] == "induction").sum(), "induction head")
        verified = self.edges[self.edges["verified"]]
        if verified.empty:
            return f"{model} has {count}, but no single earlier head was shown to feed the keys."
        return (
            f"{model} has an induction circuit: {count}, {verified['label'].nunique()} with a "
            f"verified source. The strongest source is {verified['source_label'].iloc[0]}."
        )

    def _named(self, role: str) -> str:
        chosen = self.heads[self.heads["role"] == role].sort_values(role, ascending=False)
        return _listed([f"{row['label']} ({row[role]:.2f})" for _, row in chosen.iterrows()])

    def _edge_sentences(self) -> list[str]:
        verified = self.edges[self.edges["verified"]]
        edges = [f"{e.source_label}→{e.label} ({e.key_drop:.2f})" for e in verified.itertuples()]
        sentences = [
            f"Verified edges, with the fall in induction score when the keys lose the source: "
            f"{_listed(edges)}. Rejected: {len(self.edges) - len(verified)}."
        ]
        if self._untested:
            sentences.append(
                f"{_count(self._untested, 'candidate source')} did not fit max_sources."
            )
        if not self.joint.empty:
            sentences.append(
                "Without all previous-token heads, the mean fall is "
                f"{self.joint['key_drop'].mean():.2f} through the keys and "
                f"{round(self.joint['query_drop'].mean(), 2) + 0:.2f} through the queries."
            )
        return sentences

    def _loss_sentence(self) -> str:
        controls = _count(len(self.losses["ablated"].iloc[-1].split()), "control head")
        words = ("clean", "without the previous-token heads", "without the induction heads")
        parts = [
            f"{loss:.2f} {said}"
            for loss, said in zip(self.losses["loss"], (*words, f"without {controls}"), strict=True)
            if pd.notna(loss)
        ]
        return f"Loss on repeats, in nats: {', '.join(parts)}."


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more or "none"
