"""The result of a circuit search, which tells its finding in words."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import Any

import pandas as pd

_LISTED = 4
_ROLES = {
    "mover": "Movers",
    "suppressor": "Suppressors",
    "induction": "Induction heads",
    "duplicate_token": "Duplicate-token heads",
    "previous_token": "Previous-token heads",
    "": "Other nodes",
}


@dataclass(repr=False, eq=False)
class Circuit:
    """All but `pairs` is measured on the held-out pairs."""

    edges: pd.DataFrame
    """With the fall in the circuit's metric when each alone is taken out of it."""
    nodes: pd.DataFrame
    curve: pd.DataFrame
    """The search's circuits of each size."""
    checks: pd.DataFrame
    pairs: pd.DataFrame
    """Each pair's clean, corrupt and circuit metrics."""
    _curve_edges: dict[int, pd.DataFrame]
    _position_effects: pd.DataFrame
    _why_none: str = ""

    @property
    def found(self) -> bool:
        return not self._why_none

    @property
    def attrs(self) -> dict[Any, Any]:
        return self.edges.attrs

    def __repr__(self) -> str:
        headline, *rest = self._sentences()
        lines = [textwrap.fill(s, 100, initial_indent="  ", subsequent_indent="    ") for s in rest]
        return "\n".join([textwrap.fill(headline, 100), *lines])

    def _repr_html_(self) -> str:
        from circuit_probe.viz.pages import circuit_fragment

        return circuit_fragment(self, self._sentences())

    def _sentences(self) -> list[str]:
        """The finding, then its evidence."""
        attrs, settings = self.attrs, self.attrs["settings"]
        metric = (
            f"The metric ({settings['metric']}) is {attrs['clean']:.2f} on the clean prompts and "
            f"{attrs['corrupt']:.2f} on the corrupt ones."
        )
        if not self.found:
            return [f"No circuit was found in {attrs['model']}.", self._why_none, metric]
        checks, held_out = self.checks.set_index("condition"), int(self.pairs["held_out"].sum())
        kept, sem = checks.loc["circuit"]
        heads = int(self.nodes["head"].notna().sum())
        spread = "" if pd.isna(sem) else f" ± {sem:.2f}"
        sentences = [
            f"{attrs['model']} has a circuit of {_count(len(self.edges), 'edge')}, of "
            f"{attrs['n_edges']:,}, through {_count(heads, 'head')}. Its faithfulness is "
            f"{kept:.2f}{spread} on {_count(held_out, 'held-out pair')}."
        ]
        if abs(kept - 1) > 1 - settings["faithfulness"]:
            sentences.append(
                f"The held-out pairs disagree with the search, which had "
                f"{attrs['search_faithfulness']:.2f}: they are not within "
                f"{1 - settings['faithfulness']:.2g} of 1. More pairs would make it surer."
            )
        rest, chance = (
            round(checks.loc[c, "faithfulness"], 2) + 0 for c in ("without_circuit", "random")
        )
        # Edges in a chain have one effect, and rounding error must not choose among them.
        ranked = self.edges.assign(size=-self.edges["effect"].abs().round(3))
        strongest = ranked.sort_values(["size", "source", "target"])[:_LISTED]
        error = self.curve.set_index("size").loc[len(self.edges), "error"]
        return [
            *sentences,
            f"All other edges together have {rest:.2f}, and random circuits {chance:.2f}. The mean "
            f"error of a pair is {error:.2f}.",
            *self._role_sentences(),
            "Strongest edges: "
            + ", ".join(f"{e.source}→{e.target} ({e.effect:.2f})" for e in strongest.itertuples())
            + ".",
            metric,
        ]

    def _role_sentences(self) -> list[str]:
        sentences, nodes = [], self.nodes[self.nodes["label"] != "embed"]
        for role, title in _ROLES.items():
            chosen = nodes[nodes["role"] == role].sort_values("effect", key=abs, ascending=False)
            named = [
                f"{node.label} ({node.effect:.2f}, at {node.position}"
                + ("" if pd.isna(node.attends_to) else f", looks at {node.attends_to}")
                + ")"
                for node in chosen[:_LISTED].itertuples()
            ]
            more = f" and {len(chosen) - _LISTED} more" if len(chosen) > _LISTED else ""
            sentences += [f"{title}: {', '.join(named)}{more}."] if named else []
        return sentences


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
