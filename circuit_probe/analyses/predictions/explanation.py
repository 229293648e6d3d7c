"""The result of `cp.explain_prediction`. It needs no model to be printed, drawn or stored."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import Any

import pandas as pd

from circuit_probe.analyses.predictions.prediction_account import PredictionAccount
from circuit_probe.errors import InputError
from circuit_probe.inputs.files.atomic import PathLike, user_path, write_text
from circuit_probe.inputs.files.result_files import StoredResult, damaged, write_result

COLUMNS = {
    "nodes": (
        *("label", "position", "token", "kind", "activation", "flow", "effect", "attends_to"),
        *("promotes", "attention"),
    ),
    "edges": ("source", "source_position", "target", "target_position", "kind", "weight"),
    "tokens": ("position", "token", "flow", "token_id"),
    "checks": ("condition", "value", "probability"),
    "examples": ("label", "prompt_index", "position", "token", "activation", "context"),
}
_ATTRS = (
    *("model", "settings", "value", "bias", "untraced", "logit_cap", "token", "against", "rank"),
    *("n_bos", "leaves", "top_removed", "random_removed"),
)
"""Those that printing and drawing read."""


@dataclass(eq=False, repr=False)
class Explanation:
    """Why a model gave one token its logit on one prompt, as `cp.explain_prediction` found.

    It prints its finding in words, and shows its figure in a notebook. `cp.plot_circuit` draws it.
    `cp.export` stores it as `.json` for `cp.read_circuit`, or writes its page as `.html`.

    Attributes:
        nodes: A row for each node, with the largest effect first. `effect` is exact: the fall in
            the value when that node alone is set to its mean. `flow` is its share of the value with
            attention, norm scales and gates held fixed. `activation` is a neuron's or a feature's
            own; for another node, the length of its distance from its mean. A head gives most of
            its attention outside the BOS, `attention`, to the position `attends_to`. `promotes`
            lists the tokens whose logits the node's write raises most.
        edges: An edge of kind `value` or `input` is the flow that passes straight from its source
            into its target. With the sources `bias` and `other`, they sum to the target's flow.
            One of kind `query` or `key` is the source's share of why a head looks where it does.
        tokens: Each token's flow. With `bias`, `untraced` and `logit_cap` from `attrs`, these sum
            to the value.
        checks: The value and the token's probability: `clean`; with the ten strongest nodes after
            the tokens at their means, `top_removed`; and with ten like them, `random_removed`.
        examples: Where each neuron and feature is most active in the corpus, if one was given.
        attrs: The model, the settings, and the numbers that belong to no row.

    Example:
        >>> why = cp.explain_prediction("wired-2l", "abcab")
        >>> why.token, round(why.value)
        ('c', 19)
        >>> why.write_to("why.html")
    """

    nodes: pd.DataFrame
    edges: pd.DataFrame
    tokens: pd.DataFrame
    checks: pd.DataFrame
    examples: pd.DataFrame
    attrs: dict[str, Any]

    @property
    def value(self) -> float:
        """The token's logit, minus that of `against`, or else minus the mean logit."""
        return self.attrs["value"]

    @property
    def token(self) -> str:
        """The token that is explained."""
        return self.attrs["token"]

    def write_to(self, path: PathLike, format: str | None = None) -> None:
        """Write this to a file, as `cp.export` does.

        Args:
            path: A `.json` file, for `cp.read_circuit`, or an `.html` page that works offline.
            format: Must be left out, since an explanation has only those two.
        """
        if format is not None:
            raise InputError(f"An explanation has no format {format!r}. Leave out format.")
        suffix = user_path(path).suffix.lower()
        if suffix in (".html", ".htm"):
            from circuit_probe.views.pages.prediction_page import prediction_page  # Slow to import.

            write_text(path, prediction_page(self))
        elif suffix == ".json":
            tables = {name: getattr(self, name) for name in COLUMNS}
            write_result(StoredResult("prediction", tables, self.attrs), path)
        else:
            raise InputError(
                f"{path} must end in .json to store an explanation, or in .html for its page. For "
                "one of its tables, export that table, such as its .nodes."
            )

    def __repr__(self) -> str:
        # A line must not break at the space that starts a quoted token.
        headline, *rest = (s.replace(' " ', ' "\0') for s in self._sentences())
        lines = [textwrap.fill(s, 100, initial_indent="  ", subsequent_indent="    ") for s in rest]
        return "\n".join([textwrap.fill(headline, 100), *lines]).replace("\0", " ")

    def _repr_html_(self) -> str:
        from circuit_probe.views.pages.prediction_page import prediction_fragment

        return prediction_fragment(self)

    def _sentences(self) -> list[str]:
        tables = self.nodes, self.edges, self.tokens, self.checks
        return PredictionAccount(*tables, self.attrs).sentences()


def stored_explanation(stored: StoredResult, path: PathLike) -> Explanation:
    """Rebuild an explanation from the file that `write_to` wrote."""
    stored.require(COLUMNS, path)
    if missing := [name for name in _ATTRS if name not in stored.attrs]:
        raise damaged(path, f"its attrs have no {missing[0]!r}")
    return Explanation(**{name: stored.tables[name] for name in COLUMNS}, attrs=stored.attrs)
