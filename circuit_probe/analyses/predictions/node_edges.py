"""The edges between nodes: which flow passes straight between them, and what steers each head.

Every edge is one dot product. The target gives a direction in the stream that it reads, and the
source gives what it writes there, measured from its mean.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.predictions.frozen_pass import calling_projections
from circuit_probe.analyses.predictions.linear_run import LinearRun, Stream
from circuit_probe.analyses.predictions.node_sets import NodeSet, PlacedNode

_FAINTEST = 1e-30
"""A key with less attention than this is masked, or too faint for its score to be read."""
_LEAST_SHARE = 0.02
"""A node that gives less of a key's margin than this does not steer the head."""


class FlowEdge(NamedTuple):
    """A row of `.edges`."""

    source: str
    source_position: int | None
    target: str
    target_position: int
    kind: str
    weight: float


class Gaze(NamedTuple):
    """Where a head looks most outside the BOS, and what decided that."""

    key: int
    attention: float
    bos_attention: float
    directions: dict[str, Stream]
    """For `query` and `key`: a write's dot product with this is its share of the key's margin.

    The margin is how far that key's score stands above the mean score of the others that the head
    can see. This is empty where there is no margin."""


class EdgeFinder:
    def __init__(self, run: LinearRun) -> None:
        self._run = run
        self._gazes: dict[PlacedNode, Gaze] = {}

    def gaze(self, head: PlacedNode) -> Gaze:
        if head not in self._gazes:
            self._gazes[head] = self._find_gaze(head)
        return self._gazes[head]

    def steering_sources(self, heads: Sequence[PlacedNode], count: int) -> list[PlacedNode]:
        """For each head, the nodes that add most to its query, and to its strongest key."""
        run = self._run
        asked = [
            (head, position, direction[position])
            for head in heads
            for kind, direction in self.gaze(head).directions.items()
            for position in [head.position if kind == "query" else self.gaze(head).key]
        ]
        found: list[list[tuple[float, PlacedNode]]] = [[] for _ in asked]

        def search(each: NodeSet) -> None:
            rows = [row for row, (head, _, _) in enumerate(asked) if each in head.node_set.sources]
            if not rows:
                return
            positions = [asked[row][1] for row in rows]
            directions = torch.stack([asked[row][2] for row in rows])
            gradients = run.writes[each].from_stream(directions, positions)
            deviations = run.deviation[each][positions]
            shares = (gradients.view(deviations.shape) * deviations).sum(2)
            top = shares.topk(min(count, shares.shape[1]))
            for row, values, units in zip(rows, *(part.tolist() for part in top), strict=True):
                found[row] += [
                    (share, PlacedNode(each, asked[row][1], unit))
                    for share, unit in zip(values, units, strict=True)
                    if share > _LEAST_SHARE
                ]

        with calling_projections(run.session):
            for each in run.nodes.places:
                search(each)
        best = (sorted(pairs, key=lambda pair: -pair[0])[:count] for pairs in found)
        return list(dict.fromkeys(node for pairs in best for _, node in pairs))

    def writes(self, nodes: Sequence[PlacedNode]) -> Float[Tensor, "node d_model"]:
        """What each node adds to the stream at its position, beyond what its mean would."""
        run = self._run
        found = run.final.new_zeros(len(nodes), run.final.shape[1])

        def fill(each: NodeSet) -> None:
            rows = [row for row, node in enumerate(nodes) if node.node_set is each]
            positions = [nodes[row].position for row in rows]
            deviations = run.deviation[each][positions]
            alone = F.one_hot(torch.tensor([nodes[row].unit for row in rows]), deviations.shape[1])
            changes = (deviations * alone[..., None]).flatten(1)
            found[rows] = run.writes[each].to_stream(changes, positions)

        with calling_projections(run.session):
            for each in {node.node_set for node in nodes}:
                fill(each)
        return found

    def edges(
        self, shown: Sequence[PlacedNode], writes: Float[Tensor, "node d_model"]
    ) -> Iterator[FlowEdge]:
        """Into the logits and into each shown node. Refuses flows that do not add up."""
        run, last = self._run, self._run.length - 1

        def incoming(
            direction: Stream, sources: list[NodeSet], bias: float | None
        ) -> list[tuple[str, int | None, float]]:
            direction = direction.double()
            weights = (direction[[node.position for node in shown]] * writes).sum(1).tolist()
            found: list[tuple[str, int | None, float]] = [
                (node.label, node.position, weight)
                for node, weight in zip(shown, weights, strict=True)
                if weight and node.node_set in sources
            ]
            if bias is None:
                return found
            other = float((direction * run.written_by(sources)).sum()) - sum(f[2] for f in found)
            return [*found, ("other", None, other), ("bias", None, bias)]

        def rows(
            found: Iterable[tuple[str, int | None, float]], target: str, position: int, kind: str
        ) -> list[FlowEdge]:
            return [FlowEdge(source, at, target, position, kind, w) for source, at, w in found]

        found = incoming(run.final_gradient, run.nodes.final_sources, run.logits_bias)
        total = float(run.readout.before_cap(run.final[-1:]))
        run.require_sum("the flows into the logits", [each[2] for each in found], total)
        yield from rows(found, "logits", last, "input")

        traced = set(run.traced)
        for node in (node for node in shown if node.node_set in traced):
            each, at = node.node_set, (node.position, node.unit)
            gradient = torch.zeros_like(run.gradient[each])
            gradient[at] = run.gradient[each][at]
            direction = run.read_gradient(each, run.tensor(each, "activation"), gradient)
            found = incoming(direction, each.sources, float(run.bias[each][at]))
            what = f"the flows into {node.label} at position {node.position}"
            run.require_sum(what, [each[2] for each in found], float(run.flow[each][at]))
            is_head = each.kind == "head"
            yield from rows(found, node.label, node.position, "value" if is_head else "input")
            for kind, direction in self.gaze(node).directions.items() if is_head else ():
                found = incoming(direction, each.sources, None)
                yield from rows(found, node.label, node.position, kind)

    def _find_gaze(self, head: PlacedNode) -> Gaze:
        run, each = self._run, head.node_set
        pattern = run.tensor(each, "pattern")  # [batch, query, head, key]
        row = pattern[0, head.position, head.unit].detach().cpu()[: run.length]
        key = run.n_bos + int(row[run.n_bos : head.position + 1].argmax())
        shares, rivals = (float(row[key]), float(row[: run.n_bos].sum())), row > _FAINTEST
        has_rivals = bool(rivals[key]) and int(rivals.sum()) > 1
        rivals[key] = False
        margin = float(row[key].log() - row[rivals].log().mean()) if has_rivals else 0.0
        if margin <= 0 or not pattern.requires_grad:
            return Gaze(key, *shares, {})
        # The softmax's total cancels in a difference of log attention, which leaves the scores.
        by_log = torch.where(rivals, -1 / rivals.sum(), 0)
        by_log[key] = 1
        pushed = torch.zeros_like(pattern)
        pushed[0, head.position, head.unit, : run.length] = (by_log / row.clamp(_FAINTEST)).to(
            pushed
        )
        inputs = {kind: run.tensor(each, kind) for kind in ("query", "key")}
        gradients = torch.autograd.grad(pattern, list(inputs.values()), pushed, retain_graph=True)
        directions = {
            kind: run.read_gradient(each, tensor, gradient) / margin
            for (kind, tensor), gradient in zip(inputs.items(), gradients, strict=True)
        }
        return Gaze(key, *shares, directions)
