"""The result of `cp.find_neurons`, which tells its finding in words."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd

from circuit_probe.analyses.circuits.account.words import UNNAMED
from circuit_probe.analyses.results import Result, counted, listing, two_places

_MOST_TOLD = 5
"""How many neurons the account describes. The rest are in the table."""
_FEW_PAIRS = 16
"""With fewer held-out pairs than this, a standard error is itself unsure."""


@dataclass(repr=False, eq=False)
class NeuronCircuit(Result):
    """The neurons that carry a task. Printing it gives the finding in words.

    Attributes:
        nodes: A row for each neuron, largest estimate in size first: `label`, `layer` and `neuron`.
            `acts_at` lists its main positions. `estimate` is the share of the gap that integrated
            gradients give it, on the pairs that chose it. `effect` and `effect_sem` are exact, as
            `cp.patch` gives them on the held-out pairs. `promotes` lists the tokens whose logits it
            raises most directly when it is positive.
        curve: The held-out `faithfulness` of the top neurons, with `faithfulness_sem`, for each
            `size`. `error` is a pair's mean distance from the clean metric, as a share of the gap.
        checks: The same for each `condition`: the `circuit`; `without_circuit`, which keeps every
            other neuron; and `random` neurons of the same layers.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=16, n_head=2))  # Untrained.
        >>> task = cp.Task([[1, 2, 5], [3, 2, 5]], [[1, 4, 5], [3, 4, 5]], metric="kl")
        >>> found = cp.find_neurons(model, task, top_k=3)
        >>> found.checks["condition"].tolist()
        ['circuit', 'without_circuit', 'random']
        >>> found.sentences()[0]
        'In GPT2LMHeadModel, the top 3 of 128 neurons have a faithfulness of ...'
        >>> found.write_to("neurons.json")
    """

    kind = "neurons"
    columns: ClassVar = {
        "nodes": ("label", "acts_at", "estimate", "effect", "promotes"),
        "curve": ("size", "faithfulness", "faithfulness_sem"),
        "checks": ("condition", "faithfulness", "faithfulness_sem"),
    }

    nodes: pd.DataFrame
    curve: pd.DataFrame
    checks: pd.DataFrame

    def sentences(self) -> list[str]:
        """Tell the finding, as printing does.

        Returns:
            The headline, the checks, and a sentence for each of the strongest neurons.
        """
        attrs, checks = self.attrs, self.checks.set_index("condition")["faithfulness"]
        noun, n_pairs = attrs["settings"]["site"], attrs["n_distinct_held_out"]
        kept = two_places(checks["circuit"], self.checks["faithfulness_sem"][0])
        sentences = [
            f"In {attrs['model']}, the top {len(self.nodes):,} of {attrs['n_nodes']:,} {noun}s "
            f"have a faithfulness of {kept} on {counted(n_pairs, 'held-out pair')}.",
            f"All the others together have {two_places(checks['without_circuit'])}, and as many "
            f"random ones {two_places(checks['random'])}.",
            f"Faithfulness is the share of what all {noun}s do, with attention left as it is: on "
            f"those pairs, they take the metric ({attrs['settings']['metric']}) from "
            f"{attrs['empty']:.2f} to {attrs['held_out_clean']:.2f}. The corrupt prompts have "
            f"{attrs['held_out_corrupt']:.2f}.",
        ]
        if attrs["clean"] - attrs["corrupt"] <= 2 * attrs["gap_sem"]:
            sentences.insert(1, "The model does not clearly do this task, so that means little.")
        if "errors" in checks:
            sentences.append(
                f"The dictionaries' errors, which no feature explains, alone have "
                f"{two_places(checks['errors'])}."
            )
        if n_pairs < _FEW_PAIRS:
            sentences.append("That is few pairs. More would make the choice and the test surer.")
        strongest = self.nodes.sort_values("effect", key=abs, ascending=False)[:_MOST_TOLD]
        for node in strongest.itertuples():
            places = ["unnamed tokens" if at == UNNAMED else str(at) for at in node.acts_at]
            where = f", at {listing(places)}" if places else ""
            tokens = ", ".join(map(repr, node.promotes[:3]))
            promotes = f", and when positive it promotes {tokens}" if tokens else ""
            sentences.append(
                f"{node.label} has an effect of {two_places(node.effect)}{where}{promotes}."
            )
        return sentences
