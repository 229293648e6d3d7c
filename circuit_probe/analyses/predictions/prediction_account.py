"""An explanation in plain words. Every statement is read from its tables."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from circuit_probe.labels import parse_place

NodeKey = tuple[str, int]
"""A node's label and position."""

_MOST_TOLD = 3
"""How many tokens, heads and other nodes the account names. The tables have the rest."""
_WORTH_TELLING = 0.1
"""What is below this share of the largest of its kind is left out."""
_STEERS, _FOCUSED = 0.2, 0.15
"""A node is said to steer a head if it gives the first share of the strongest key's margin, and the
head gives that key the second share of its attention."""
_PROMPT_SHOWN = 60
"""Characters, from the prompt's end."""


class PredictionAccount:
    def __init__(
        self,
        nodes: pd.DataFrame,
        edges: pd.DataFrame,
        tokens: pd.DataFrame,
        checks: pd.DataFrame,
        attrs: Mapping[str, Any],
    ) -> None:
        self._nodes, self._tokens, self._attrs = nodes, tokens, attrs
        self._edges = edges[edges["source_position"].notna()]
        self._checks = checks.set_index("condition")
        self._strings: list[str] = tokens["token"].tolist()

    def sentences(self) -> list[str]:
        """The first is the headline."""
        supporting = self._nodes[(self._nodes["effect"] > 0) & (self._nodes["kind"] != "token")]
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
        nodes, edges = self._nodes, self._edges
        direct = edges[(edges["target"] == "logits") & (edges["source"] != "embed")]
        best = direct[direct["weight"] > 0].nlargest(1, "weight")
        return nodes.index[
            nodes["label"].isin(best["source"]) & nodes["position"].isin(best["source_position"])
        ]

    def _headline(self) -> str:
        attrs = self._attrs
        prompt = "".join(self._strings[attrs["n_bos"] :])
        prompt = prompt if len(prompt) <= _PROMPT_SHOWN else "…" + prompt[-_PROMPT_SHOWN:]
        rival = "the mean logit" if attrs["against"] is None else _quoted(attrs["against"])
        rank = "its first choice" if attrs["rank"] == 1 else f"ranked {attrs['rank']:,}"
        return (
            f"After {_quoted(prompt)}, {attrs['model']} puts {_quoted(attrs['token'])} "
            f"{abs(attrs['value']):.2f} logits {'above' if attrs['value'] >= 0 else 'below'} "
            f"{rival} (probability {self._checks['probability']['clean']:.2g}, {rank})."
        )

    def _token_flows(self) -> Iterator[str]:
        flows = [
            f"{self._at(row.position)} ({row.flow:+.2f})"
            for row in _strongest(self._tokens, "flow").itertuples()
        ]
        if flows:
            subject = "The largest flows are" if len(flows) > 1 else "The largest flow is"
            bias = f"Biases and means give {self._attrs['bias']:+.2f}"
            yield f"{subject} from {_listed(flows)}. {bias}."

    def _route(self) -> Iterator[str]:
        """The path from a token to the logits whose weakest edge is the strongest."""
        edges = self._edges[self._edges["kind"].isin(["value", "input"])]
        starts = self._nodes[self._nodes["kind"] == "token"]
        widest: dict[NodeKey, tuple[float, list[NodeKey]]] = {
            key: (float("inf"), [key])
            for key in zip(starts["label"], starts["position"], strict=True)
        }
        rows, changed = list(edges[edges["weight"] > 0].itertuples()), True
        while changed:
            changed = False
            for edge in rows:
                width, path = widest.get((edge.source, edge.source_position), (0.0, []))
                target = (edge.target, edge.target_position)
                if min(width, edge.weight) > widest.get(target, (0.0,))[0]:
                    widest[target], changed = (min(width, edge.weight), [*path, target]), True
        width, path = widest.get(("logits", len(self._strings) - 1), (0.0, []))
        if path and width >= _WORTH_TELLING / 2 * abs(self._attrs["value"]):
            steps = [self._at(path[0][1]), *(label for label, _ in path[1:-1])]
            yield f"The widest route is {' → '.join(steps)} → {_quoted(self._attrs['token'])}."

    def _node(self, node: Any) -> str:
        does = []
        if node.kind == "head":
            does.append(f"looks at {self._target(node)}{self._steering(node)}")
        last = len(self._strings) - 1
        if node.position == last and self._attrs["token"] in node.promotes:
            whole = [t for t in node.promotes if "\ufffd" not in t or t == self._attrs["token"]]
            does.append(f"promotes {_listed(list(map(_quoted, whole[:_MOST_TOLD])))}")
        elif fed := self._fed_by(node):
            does.append(f"feeds {fed}")
        kind = "" if node.kind in ("sublayer", "error") else f"{node.kind.capitalize()} "
        subject = f"{kind}{node.label} at {self._at(node.position)}"
        said = ", and ".join(does) or "acts through nodes too weak to be shown"
        return f"{subject} (effect {node.effect:+.2f}) {said}."

    def _target(self, head: Any) -> str:
        where = {0: "its own token", 1: "the previous token"}.get(head.position - head.attends_to)
        return f"{where or self._at(head.attends_to)} ({head.attention:.0%} of its attention)"

    def _steering(self, head: Any) -> str:
        edges = self._edges
        into = edges[(edges["target"] == head.label) & (edges["target_position"] == head.position)]
        if head.attends_to == head.position:  # That a token matches itself explains little.
            into = into[into["source"] != "embed"]
        causes = []
        for kind in ("key", "query"):
            for edge in into[into["kind"] == kind].nlargest(1, "weight").itertuples():
                if edge.weight >= _STEERS and head.attention >= _FOCUSED:
                    causes.append(f"{self._name(edge.source, edge.source_position)} in its {kind}")
        return f", because of {_listed(causes)}" if causes else ""

    def _fed_by(self, node: Any) -> str:
        """What a node feeds most. Steering a head counts as that share of what the head does."""
        edges, nodes = self._edges, self._nodes.set_index(["label", "position"])
        out = edges[(edges["source"] == node.label) & (edges["source_position"] == node.position)]

        def carried(edge: Any) -> float:
            if edge.kind in ("value", "input"):
                return edge.weight
            head = nodes.loc[edge.target, edge.target_position]
            if head["attention"] < _FOCUSED or (
                edge.kind == "key" and edge.source_position != head["attends_to"]
            ):
                return 0.0
            return edge.weight * max(head["effect"], head["flow"])

        def target(edge: Any) -> str:
            if edge.target == "logits":
                return "the logits"
            return edge.target if edge.kind == "input" else f"the {edge.kind} of {edge.target}"

        ranked = sorted(out.itertuples(), key=carried, reverse=True)
        most = max([0.0, *map(carried, ranked)])
        flows = [edge for edge in ranked if edge.kind in ("value", "input")][:1]
        best = [edge for edge in ranked[:2] if carried(edge) > most / 2]
        best += [e for e in flows if e not in best and carried(e) > _WORTH_TELLING * most]
        best = sorted(best[:2], key=lambda edge: edge.kind != "input")
        names = list(dict.fromkeys(map(target, best)))
        if len(names) > 1 and best[0].kind == best[1].kind != "input":
            inputs = {"query": "queries", "key": "keys", "value": "values"}[best[0].kind]
            return f"the {inputs} of {best[0].target} and {best[1].target}"
        return _listed(names) if names else ""

    def _opposition(self) -> Iterator[str]:
        inner = self._nodes[self._nodes["kind"] != "token"]
        opposing = inner[inner["effect"] < -_WORTH_TELLING * inner["effect"].abs().max()]
        names = [
            f"{node.label} at {self._at(node.position)} ({node.effect:+.2f})"
            for node in _strongest(opposing, "effect").itertuples()
        ]
        if names:
            yield f"{_listed(names)} {'work' if len(names) > 1 else 'works'} against it."

    def _limits(self) -> Iterator[str]:
        attrs = self._attrs
        if count := len(attrs.get("edited", ())) + len(attrs.get("ablated", ())):
            yield f"This is the model with {count} edit{'s' * (count != 1)} in force."
        inner = self._nodes[self._nodes["kind"] != "token"].head(_MOST_TOLD)
        if (inner["position"] == 0).any():
            yield (
                "The prompt has no BOS, and models rest their attention on the first token. So a "
                "node there may matter for any prompt, and not for this one."
            )
        if leaves := attrs["leaves"]:
            named = _listed(leaves) if len(leaves) <= _MOST_TOLD else f"{len(leaves)} sublayers"
            yield (
                f"{named} cannot be made linear, so a flow of {attrs['untraced']:+.2f} is not "
                "traced back to the tokens."
            )
        if (share := attrs.get("error_share")) is not None:
            yield f"What the dictionaries leave out carries {share:.0%} of the flow through them."

    def _check(self) -> Iterator[str]:
        values, count = self._checks["value"], len(self._attrs["top_removed"])
        if count:
            which = "the strongest node" if count == 1 else f"the {count} strongest nodes"
            sentence = "An effect is how far the lead falls with that node at its mean. "
            sentence += f"Without {which} after the tokens, the lead is {values['top_removed']:.2f}"
            if twins := len(self._attrs["random_removed"]):
                sentence += f"; without {twins} like them at random, {values['random_removed']:.2f}"
            yield f"{sentence}."

    def _name(self, label: str, position: int) -> str:
        return self._at(position) if label == "embed" else label

    def _at(self, position: int) -> str:
        """A token, with its position if the prompt has it twice."""
        token = self._strings[position]
        repeated = self._strings.count(token) > 1
        return f"{_quoted(token)}[{position}]" if repeated else _quoted(token)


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


def _listed(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"
