"""The result of `cp.find_induction_circuit`, which tells its finding in words."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd

from circuit_probe.analyses.induction import head_roles
from circuit_probe.analyses.results import Result, counted, two_places
from circuit_probe.tables import margin

_LISTED = 8
"""The most heads or edges that one sentence names."""
_UNUSUAL_EDGES = {
    "k": ("Keys also read", "key_drop"),
    "q": ("Queries read", "query_drop"),
    "v": ("Values read", "value_drop"),
}
"""For each `kind` of edge that the paper's circuit lacks, its words and the column to quote."""
_TWO_LAYERS = "Induction needs two layers of attention"


@dataclass(repr=False, eq=False)
class InductionCircuit(Result):
    """What `cp.find_induction_circuit` found. Print it for an account in words.

    Attributes:
        heads: The table of `cp.score_heads`, with each head's `role`: `"previous_token"`,
            `"induction"`, `"suppressor"` or `""`. The evidence is in `copying`,
            `copying_effective`, `direct_logit` and `loss_change`. `borderline` marks a role that
            another seed may change.
        edges: Every tested edge from `source_label` to `label`, strongest first. `key_drop` and
            `query_drop` are the falls in induction score when only that input loses the source,
            and `value_drop` is the share of the direct logit lost. `kind` is the input that the
            edge feeds, `"k"`, `"q"` or `"v"`, or `""` if rejected; `verified` is true for `"k"`.
            `k_composition` and `induction_term` are what the weights say.
        joint: Each induction head's drops with all previous-token heads ablated together.
        losses: The `loss` on repeats in each `condition`, with the heads that were `ablated`. It is
            NaN where there was no head to ablate.
        n_untested: How many weaker candidate sources were not tested.
        why_no_weights: Why the weights could not be read, if they could not.

    Example:
        >>> circuit = cp.find_induction_circuit("wired-2l", n_sequences=2, seq_len=21)
        >>> circuit.edges.query("verified")[["source_label", "label"]].values.tolist()
        [['L0H0', 'L1H0']]
        >>> circuit.sentences()[1]
        'Induction heads: L1H0 (1.00).'
        >>> circuit.write_to("induction.json")
    """

    kind = "induction"
    columns: ClassVar = {
        "heads": ("label", "role", "induction", "previous_token", "direct_logit", "borderline"),
        "edges": ("source_label", "label", "kind", "verified", "key_drop"),
        "joint": ("label", "key_drop", "query_drop"),
        "losses": ("condition", "loss"),
    }

    heads: pd.DataFrame
    edges: pd.DataFrame
    joint: pd.DataFrame
    losses: pd.DataFrame
    n_untested: int = 0
    why_no_weights: str = ""

    def sentences(self) -> list[str]:
        """Tell the finding, as printing does.

        Returns:
            The headline, the heads of each role, the edges, and the losses.
        """
        model, settings = self.attrs["model"], self.attrs["settings"]
        if self.heads.empty:
            return [
                f"{model} has no induction heads: it has no attention layers.",
                f"{_TWO_LAYERS}.",
            ]
        looks = head_roles.attention_roles(self.heads, settings["min_score"]) == "induction"
        if (self.heads["role"] == "induction").any():
            opening = [self._headline(model), f"Induction heads: {self._named('induction')}."]
            circuit = [*self._edge_sentences(), self._departures()]
        else:
            opening, circuit = [f"{model} has no induction heads."], []
            if self.heads["layer"].nunique() == 1:
                opening.append(
                    f"{_TWO_LAYERS}, and it has one: an earlier head must write each token's "
                    "predecessor for a later one to match."
                )
        if not looks.any():
            best = self.heads.loc[self.heads["induction"].idxmax()]
            opening.append(
                f"The best induction score is {best['induction']:.2f} ({best['label']}). Chance is "
                f"{best['induction_chance']:.2f}, and a role needs {settings['min_score']:g}, "
                "and a clear margin over chance."
            )
        return [
            *opening,
            *self._other_heads(self.heads[looks]),
            *circuit,
            self._loss_sentence(),
            *(self._limits() if looks.any() else []),
        ]

    def _headline(self, model: str) -> str:
        count = counted((self.heads["role"] == "induction").sum(), "induction head")
        verified = self._to_induction_heads().query("verified")
        if verified.empty:
            return f"{model} has {count}, but no single earlier head was shown to feed the keys."
        return (
            f"{model} has an induction circuit: {count}, {verified['label'].nunique()} with a "
            f"verified source. The strongest source is {verified['source_label'].iloc[0]}."
        )

    def _named(self, role: str) -> str:
        """The heads with this role, each with its score."""
        chosen = self.heads[self.heads["role"] == role].sort_values(role, ascending=False)
        return _listed(f"{row['label']} ({row[role]:.2f})" for _, row in chosen.iterrows())

    def _other_heads(self, attending: pd.DataFrame) -> Iterator[str]:
        if len(rows := attending[attending["role"] == "suppressor"]):
            name = "direct_logit" if rows["direct_logit"].notna().all() else "loss_change"
            counts = rows["induction_n" if name == "direct_logit" else "loss_change_n"]
            figures = zip(
                rows["label"], rows[name], margin(rows[f"{name}_sem"], counts), strict=True
            )
            yield (
                "Suppressors attend in the same way, but push against the token. With their "
                f"{name.replace('_', ' ')} and its 95% interval: "
                f"{_listed(f'{label} ({x:.2f} ± {half:.2f})' for label, x, half in figures)}."
            )
        if len(rows := attending[attending["role"] == ""]):
            yield (
                "Attending like induction heads, with no clear effect on the token or the loss: "
                f"{_listed(rows['label'])}."
            )
        yield f"Previous-token heads: {self._named('previous_token')}."
        if len(labels := self.heads.loc[self.heads["borderline"], "label"]):
            yield f"Borderline, so another seed may change the role: {', '.join(labels)}."

    def _edge_sentences(self) -> Iterator[str]:
        verified = self.edges[self.edges["verified"]]
        edges = (f"{e.source_label}→{e.label} ({e.key_drop:.2f})" for e in verified.itertuples())
        kinds = self.edges["kind"]
        yield (
            f"Verified edges, with the fall in induction score when the keys lose the source: "
            f"{_listed(edges)}. Feeding queries or values instead: {kinds.isin(['q', 'v']).sum()}. "
            f"Rejected: {(kinds == '').sum()}."
        )
        if self.n_untested:
            yield f"Not tested: {counted(self.n_untested, 'weaker candidate source')}."
        if not self.joint.empty:
            yield (
                "Without all previous-token heads, the mean fall is "
                f"{self.joint['key_drop'].mean():.2f} through the keys and "
                f"{two_places(self.joint['query_drop'].mean())} through the queries."
            )

    def _departures(self) -> str:
        """In the paper a previous-token head feeds the keys, and the embedding all the rest."""
        heads, edges = self.heads.set_index("label"), self._to_induction_heads()
        usual = edges["source_label"].map(heads["role"]) == "previous_token"
        induction = heads[heads["role"] == "induction"]

        unusual = edges[~(edges["verified"] & usual)]
        others = {}
        for kind, (words, column) in _UNUSUAL_EDGES.items():
            drops = unusual[unusual["kind"] == kind].groupby("source_label")[column].max()
            drops = drops.sort_values(ascending=False, kind="stable")
            others[words] = [f"{label} ({drop:.2f})" for label, drop in drops.items()]
        fed = edges.loc[edges["verified"] & usual, "label"]
        indirect = (head_roles.logit_sign(induction) <= 0) & induction["direct_logit"].notna()
        found = others | {
            "No one previous-token head was shown to feed": induction.index.drop(fed.unique()),
            "Only later layers raise the token for": induction.index[indirect],
        }
        said = [f"{words} {_listed(items, 4)}." for words, items in found.items() if len(items)]
        if not said:
            return "This is the paper's circuit: only previous-token heads feed it, through keys."
        figures = ", with each source's largest drop" if any(others.values()) else ""
        return " ".join([f"How it departs from the paper's circuit{figures}:", *said])

    def _to_induction_heads(self) -> pd.DataFrame:
        labels = self.heads.loc[self.heads["role"] == "induction", "label"]
        return self.edges[self.edges["label"].isin(labels)]

    def _loss_sentence(self) -> str:
        rows = self.losses.set_index("condition")
        controls, wanted = rows.loc[["control", "induction_ablated"], "n_heads"]
        words = {
            "clean": "clean",
            "previous_token_ablated": "without the previous-token heads",
            "induction_ablated": "without the induction heads",
            "control": f"without {counted(controls, 'control head')}",
            "suppressor_ablated": "without the suppressors",
        }
        parts = [f"{loss:.2f} {words[name]}" for name, loss in rows["loss"].dropna().items()]
        short = f" The same layers have too few other heads for a control of {wanted}."
        return f"Loss on repeats, in nats: {', '.join(parts)}.{short if controls < wanted else ''}"

    def _limits(self) -> Iterator[str]:
        if self.why_no_weights:
            yield f"Only the causal tests were run. {self.why_no_weights}"
        if self.heads["direct_logit"].isna().all():
            yield "No direct logit can be read in this model, so roles rest on the loss alone."


def _listed(items: Iterable[str], most: int = _LISTED) -> str:
    items = list(items)
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more or "none"
