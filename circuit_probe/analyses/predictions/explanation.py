"""The result of `cp.explain_prediction`. It needs no model to be printed, drawn or stored."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from circuit_probe.analyses.predictions.prediction_account import FOCUSED, PredictionAccount
from circuit_probe.analyses.results import Result
from circuit_probe.inputs.files.result_files import StoredResult

_STEERS = 0.2
"""The least share of a key's margin with which a source is said to steer the head."""
_ABOVE_EVEN = 1.5
"""A key needs this many times the attention that it would get by chance. With less, its margin may
be near zero, and a share of that means nothing."""


@dataclass(eq=False, repr=False)
class Explanation(Result):
    """Why a model gave one token its logit on one prompt, as `cp.explain_prediction` found.

    What is explained is the token's *lead*, `.value`. It prints its finding in words, and `cp.plot`
    draws it. `cp.export` stores it as `.json` for `cp.read_circuit`, or writes its page as `.html`.

    Attributes:
        nodes: A row for each node, with the largest effect first. `effect` is exact: the fall in
            the lead when that node alone is set to its mean. `flow` is its part of the lead with
            attention, norm scales and gates held fixed. `activation` is a neuron's or a feature's
            own; for another node, the length of its distance from its mean. A head gives
            `bos_attention` to the BOS, and of the other positions the most, `attention`, to
            `attends_to`. `promotes` lists the tokens whose logits the node's write raises most.
        edges: An edge of kind `value` or `input` is the flow that passes straight from its source
            into its target. With the sources `bias` and `other`, they sum to the target's flow.
            One of kind `query` or `key` is the source's share of why a head looks at `attends_to`,
            and `steers` marks those that are large, where the head clearly looks there.
        tokens: Each token's flow, and in a chat its `role`. With `bias`, `untraced` and
            `logit_cap` from `attrs`, the flows sum to the lead. Of a character that is split,
            `token` is the whole, and `piece` this token's own bytes, such as `<0xE6>`.
        checks: The lead (`value`) and the token's probability: `clean`; with the ten strongest
            nodes after the tokens at their means, `top_removed`; and with ten like them,
            `random_removed`.
        examples: Where each neuron and feature is most active in the corpus, if one was given.

    Example:
        >>> why = cp.explain_prediction("wired-2l", "abcab")
        >>> why.token, round(why.value)
        ('c', 19)
        >>> why.sentences()[0]
        'After "abcab", wired-2l gives "c" a lead of ...'
        >>> why.write_to("why.html")
    """

    kind = "prediction"
    columns: ClassVar = {
        "nodes": (
            *("label", "position", "token", "kind", "activation", "flow", "effect", "attends_to"),
            *("promotes", "attention", "bos_attention"),
        ),
        "edges": (
            *("source", "source_position", "target", "target_position", "kind", "weight"),
            "steers",
        ),
        "tokens": ("position", "token", "flow", "token_id", "piece"),
        "checks": ("condition", "value", "probability"),
        "examples": ("label", "prompt_index", "position", "token", "activation", "context"),
    }

    nodes: pd.DataFrame
    edges: pd.DataFrame
    tokens: pd.DataFrame
    checks: pd.DataFrame
    examples: pd.DataFrame

    @property
    def value(self) -> float:
        """The lead: the token's logit, minus that of `against`, or else minus the mean logit."""
        return self.attrs["value"]

    @property
    def token(self) -> str:
        """The token that is explained."""
        return self.attrs["token"]

    def sentences(self) -> list[str]:
        """Tell the finding, as printing does.

        Returns:
            The headline, the tokens' flows, the strongest nodes from the input on, and the checks.
        """
        tables = self.nodes, self.edges, self.tokens, self.checks
        return PredictionAccount(*tables, self.attrs).sentences()

    @classmethod
    def _migrated(cls, stored: StoredResult) -> StoredResult:
        if stored.version > 1:
            return stored
        nodes, edges, tokens = (stored.tables[name] for name in ("nodes", "edges", "tokens"))
        n_bos = stored.attrs["n_bos"]
        pieces = _pieces(tokens)
        added: dict[Hashable, Any] = {
            "prompt": "".join(pieces[n_bos:]),
            "first_from_other_means": not n_bos,
        }
        attrs = stored.attrs | added
        tables = stored.tables | {
            "nodes": nodes.assign(bos_attention=np.nan),  # It was not measured.
            "tokens": tokens.assign(piece=pieces),
            "edges": edges.assign(steers=steers(edges, nodes)),
        }
        for table in tables.values():
            table.attrs = attrs
        return replace(stored, tables=tables, attrs=attrs)


def steers(edges: pd.DataFrame, nodes: pd.DataFrame) -> np.ndarray:
    """Which edges the account, the figure and the page give as why a head looks where it does."""
    heads = nodes.set_index(["label", "position"])[["attends_to", "attention"]].astype(float)
    into = heads.reindex(pd.MultiIndex.from_frame(edges[["target", "target_position"]]))
    key, attention = into.to_numpy().T
    even = 1 / (edges["target_position"].to_numpy(float) + 1)
    # A source at another key only makes a rival less attractive.
    at_key = edges["source_position"].to_numpy(float, na_value=np.nan) == key
    steering = (edges["kind"] == "query") | ((edges["kind"] == "key") & at_key)
    clear = attention >= np.maximum(FOCUSED, _ABOVE_EVEN * even)
    return (steering & (edges["weight"] >= _STEERS)).to_numpy(bool) & clear


def _pieces(tokens: pd.DataFrame) -> list[str]:
    """A first version's file has no bytes, so the first token of a split character gets it all."""
    runs = (list(run) for _, run in groupby(tokens.itertuples(), key=lambda row: row.token))
    return [row.token * (row.token_id == run[0].token_id) for run in runs for row in run]
