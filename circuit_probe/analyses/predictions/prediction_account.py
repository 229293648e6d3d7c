"""An explanation in plain words. Each clause is one cell of its tables, and a large one."""

from __future__ import annotations

import json
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import pandas as pd

from circuit_probe.analyses.results import counted, listing
from circuit_probe.labels import parse_place

NodeKey = tuple[str, int]
"""A node's label and position."""

FOCUSED = 0.15
"""A head is said to look at a token only if it gives it this share of its attention."""

_MOST_TOLD = 3
"""How many tokens, heads and other nodes the account names. The tables have the rest."""
_WORTH_TELLING = 0.1
"""What is below this share of the largest of its kind is left out."""
_LARGE_FLOW = 0.05
"""An edge's flow is told only if it is this share of the lead, and this many logits."""
_PROMPT_SHOWN = 60
"""Characters, from the prompt's end."""


class PredictionAccount:
    def __init__(
        self,
        nodes: pd.DataFrame,
        edges: pd.DataFrame,
        tokens: pd.DataFrame,
        checks: pd.DataFrame,
        attrs: Mapping[Hashable, Any],
    ) -> None:
        self._nodes, self._tokens, self._attrs = nodes, tokens, attrs
        self._inner = nodes[nodes["kind"] != "token"]
        edges = edges.dropna(subset="source_position").sort_values("weight", ascending=False)
        large = edges["weight"] >= _LARGE_FLOW * max(abs(attrs["value"]), 1)
        self._flows = edges[edges["kind"].isin(["value", "input"]) & large]
        # A head is steered by one source in its query and one in its key: the largest.
        inputs = ["target", "target_position", "kind"]
        self._steering = edges[edges["steers"]].drop_duplicates(inputs)
        self._checks = checks.set_index("condition")
        self._strings: list[str] = tokens["token"].tolist()

    def sentences(self) -> list[str]:
        """The first is the headline."""
        supporting = self._inner[self._inner["effect"] > 0]
        heads = supporting["kind"] == "head"
        chosen = {
            *_strongest(supporting[heads], "effect").index,
            *_strongest(supporting[~heads], "effect").index,
            *self._strongest_writer(),
        }
        told = self._nodes.loc[sorted(chosen)].sort_values("label", key=_heights, kind="stable")
        return [
            self._headline(),
            *self._token_flows(),
            *self._route(),
            *map(self._node, told.itertuples()),
            *self._opposition(),
            *self._limits(),
            *self._check(),
        ]

    def _strongest_writer(self) -> pd.Index:
        """The node that gives the logits most, which a backup may leave with a small effect."""
        nodes, flows = self._inner, self._flows
        best = flows[(flows["target"] == "logits") & (flows["source"] != "embed")].head(1)
        return nodes.index[
            nodes["label"].isin(best["source"]) & nodes["position"].isin(best["source_position"])
        ]

    def _headline(self) -> str:
        attrs, prompt = self._attrs, self._attrs["prompt"]
        prompt = prompt if len(prompt) <= _PROMPT_SHOWN else "…" + prompt[-_PROMPT_SHOWN:]
        rival = "the mean logit" if attrs["against"] is None else _quoted(attrs["against"])
        rank = "its first choice" if attrs["rank"] == 1 else f"ranked {attrs['rank']:,}"
        return (
            f"After {'the chat ' * ('role' in self._tokens)}{_quoted(prompt)}, {attrs['model']} "
            f"gives {_quoted(attrs['token'])} a lead of {attrs['value']:.2f} logits over {rival} "
            f"(probability {self._checks['probability']['clean']:.2g}, {rank})."
        )

    def _token_flows(self) -> Iterator[str]:
        flows = [
            f"{self._at(row.position)} ({row.flow:+.2f})"
            for row in _strongest(self._tokens, "flow").itertuples()
        ]
        if flows:
            subject = "flows are" if len(flows) > 1 else "flow is"
            bias = f"All biases together give {self._attrs['bias']:+.2f}"
            yield f"Of the tokens, the largest {subject} from {listing(flows)}. {bias}."

    def _route(self) -> Iterator[str]:
        """The path from a token to the logits whose weakest edge is the strongest."""
        widest: dict[NodeKey, tuple[float, list[NodeKey]]] = {
            ("embed", at): (float("inf"), [("embed", at)]) for at in range(len(self._strings))
        }
        rows, changed = list(self._flows.itertuples()), True
        while changed:
            changed = False
            for edge in rows:
                width, path = widest.get((edge.source, edge.source_position), (0.0, []))
                target = (edge.target, edge.target_position)
                if min(width, edge.weight) > widest.get(target, (0.0,))[0]:
                    widest[target], changed = (min(width, edge.weight), [*path, target]), True
        width, path = widest.get(("logits", len(self._strings) - 1), (0.0, []))
        if path:
            steps = [self._at(path[0][1]), *(label for label, _ in path[1:-1]), "the logits"]
            yield f"The widest route is {' → '.join(steps)}, whose smallest flow is {width:+.2f}."

    def _node(self, node: Any) -> str:
        does = [*self._gaze(node)] if node.kind == "head" else []
        token = self._attrs["token"]
        whole = [t for t in node.promotes if t == token or not re.search("\ufffd|<0x", t)]
        if node.position == len(self._strings) - 1 and token in whole[:_MOST_TOLD]:
            does.append(f"promotes {listing(list(map(_quoted, whole[:_MOST_TOLD])))}")
        else:
            does += self._feeds(node)
        kind = "" if node.kind in ("sublayer", "error") else f"{node.kind.capitalize()} "
        subject = f"{kind}{node.label} at {self._at(node.position)}"
        said = f" It {'; it '.join(does)}." if does else ""
        return f"{subject} has an effect of {node.effect:+.2f}.{said}"

    def _gaze(self, head: Any) -> Iterator[str]:
        if head.bos_attention > head.attention:
            yield f"rests on the BOS, with {head.bos_attention:.0%} of its attention"
        if head.attention >= FOCUSED:
            where = {0: "its own token", 1: "the previous token"}.get(
                head.position - head.attends_to
            )
            causes = [
                f"{self._name(edge.source, edge.source_position)} in its {edge.kind}"
                for edge in _at_end(self._steering, "target", head)
            ]
            because = f", steered by {listing(causes)}" if causes else ""
            share = f"{head.attention:.0%} of its attention"
            yield f"gives {share} to {where or self._at(head.attends_to)}{because}"

    def _feeds(self, node: Any) -> Iterator[str]:
        """Its largest flow, and the strongest head that it steers."""
        for edge in _at_end(self._flows, "source", node)[:1]:
            target = "the logits" if edge.target == "logits" else self._target(edge)
            yield f"sends a flow of {edge.weight:+.2f} to {target}"
        ranked = list(zip(self._nodes["label"], self._nodes["position"], strict=True))
        if steered := _at_end(self._steering, "source", node):
            edge = min(steered, key=lambda edge: ranked.index((edge.target, edge.target_position)))
            yield f"steers the {edge.kind} of {self._target(edge)}"

    def _opposition(self) -> Iterator[str]:
        effects = self._inner["effect"]
        opposing = self._inner[effects < -_WORTH_TELLING * effects.abs().max()]
        names = [
            f"{node.label} at {self._at(node.position)} ({node.effect:+.2f})"
            for node in _strongest(opposing, "effect").itertuples()
        ]
        if names:
            yield f"The lead rises without {listing(names)}."

    def _limits(self) -> Iterator[str]:
        attrs = self._attrs
        if count := len(attrs.get("edited", ())) + len(attrs.get("ablated", ())):
            yield f"This is the model with {counted(count, 'edit')} in force."
        if attrs.get("first_from_other_means"):
            yield (
                "An earlier release measured the first token from the other positions' mean, so "
                "its nodes may top the list for any prompt. Explain this prompt again."
            )
        if leaves := attrs["leaves"]:
            named = listing(leaves) if len(leaves) <= _MOST_TOLD else f"{len(leaves)} sublayers"
            yield (
                f"{named} cannot be made linear, so a flow of {attrs['untraced']:+.2f} is not "
                "traced back to the tokens."
            )
        if (share := attrs.get("error_share")) is not None:
            yield f"What the dictionaries leave out carries {share:.0%} of the flow through them."

    def _check(self) -> Iterator[str]:
        values, count = self._checks["value"], len(self._attrs["top_removed"])
        if count:
            which = "node" if count == 1 else f"{count} nodes"
            sentence = (
                "An effect is how far the lead falls with that node at its mean. Without the "
                f"{which} of largest effect after the tokens, it is {values['top_removed']:.2f}"
            )
            if twins := len(self._attrs["random_removed"]):
                sentence += f"; without {twins} like them at random, {values['random_removed']:.2f}"
            yield f"{sentence}."

    def _name(self, label: str, position: int) -> str:
        return self._at(position) if label == "embed" else label

    def _target(self, edge: Any) -> str:
        moves = edge.target_position != edge.source_position
        return f"{edge.target} at {self._at(edge.target_position)}" if moves else edge.target

    def _at(self, position: int) -> str:
        """A token, with its position if the prompt has it twice."""
        token = self._strings[position]
        repeated = self._strings.count(token) > 1
        return f"{_quoted(token)}[{position}]" if repeated else _quoted(token)


def _at_end(edges: pd.DataFrame, end: str, node: Any) -> list[Any]:
    """The edges whose `source`, or whose `target`, is this node."""
    own = (edges[end] == node.label) & (edges[f"{end}_position"] == node.position)
    return list(edges[own].itertuples())


def _strongest(table: pd.DataFrame, column: str) -> pd.DataFrame:
    size = table[column].abs()
    return table.loc[size[size > _WORTH_TELLING * size.max()].nlargest(_MOST_TOLD).index]


def _heights(labels: pd.Series) -> pd.Series:
    """For telling nodes from the input to the answer: by layer, with a layer's heads first."""
    places = [place.of or place for place in map(parse_place, labels)]
    ends = {"embed": -1.0, "final": float("inf")}
    heights = [ends.get(p.kind, (p.layer or 0) + (p.kind in ("neuron", "mlp")) / 2) for p in places]
    return pd.Series(heights, index=labels.index)


def _quoted(text: str) -> str:
    """In double quotes, with an escape for whatever a terminal would act on."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in quoted)
