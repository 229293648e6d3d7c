"""What nodes do in the real model: the exact effect of setting them to their means."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuit_probe.analyses.predictions.linear_run import LinearRun
from circuit_probe.analyses.predictions.node_sets import ByUnit, ModelNodes, NodeSet, PlacedNode
from circuit_probe.analyses.predictions.readout import Readout
from circuit_probe.engine.runs.edited_runs import BaseRun
from circuit_probe.engine.runs.edits import SiteEdit, as_hooks
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Recording, Site
from circuit_probe.errors import InputError
from circuit_probe.progress import Bar


class RealRun:
    """One unfrozen run of the prompt, with its gradients. Edited runs resume from it."""

    def __init__(
        self,
        session: Session,
        nodes: ModelNodes,
        tokens: Int[Tensor, "1 pos"],
        choose: Callable[[Float[Tensor, "d_vocab"]], Readout],
    ) -> None:
        """`choose` is given the logits, and says which value is wanted of them."""
        self._session, self._tokens = session, tokens
        self._last = torch.arange(tokens.shape[1])[None] == tokens.shape[1] - 1
        self._memory, self._end = session.memory(tokens=True), Site("residual", session.n_layers)
        live: dict[NodeSet, Tensor] = {}

        def watch(each: NodeSet, x: Tensor) -> Tensor:
            live[each] = x.clone() if x.requires_grad else x.detach().requires_grad_()
            return live[each].clone()

        kept = Recording()
        hooks = [(each.site, partial(watch, each)) for each in nodes.places]
        logits = session.run(
            tokens,
            [*hooks, *kept.hooks([self._end])],
            logits_at=self._last.to(tokens.device),
            remember=self._memory,
            gradients=True,
        )
        if not logits.isfinite().all():
            raise InputError(f"{session.name} gives NaN or infinite logits on this prompt.")
        self.readout = choose(logits.detach()[0].cpu())
        self._final = kept[self._end][:, -1].cpu()
        with torch.enable_grad():
            value = self.readout.of_logits(logits[0])
        found = torch.autograd.grad(value, list(live.values()), materialize_grads=True)
        self.gradient: dict[NodeSet, ByUnit] = {
            each: each.by_unit(gradient.cpu()) for each, gradient in zip(live, found, strict=True)
        }

    def effects(self, run: LinearRun, nodes: Sequence[PlacedNode]) -> dict[PlacedNode, float]:
        """The fall in the value when each node alone is set to its mean."""
        session = self._session
        # Neighbours share a forward pass.
        nodes = sorted(nodes, key=lambda node: (run.nodes.sets.index(node.node_set), *node[1:]))
        mask, max_tokens = torch.ones_like(self._last), session.batch_tokens(run.length)
        base = BaseRun(session, self._memory, mask, self._last, max_tokens)
        variants = [[_to_mean(run, node)] for node in nodes]
        finals = [self._final]
        with Bar("Measuring effects", len(nodes)) as bar:
            for edited in base.edited(variants):
                hooks = [
                    *edited.hooks,
                    (self._end, lambda x: finals.append(x[:, -1].cpu().clone())),
                ]
                session.run(self._tokens.repeat(edited.copies, 1), hooks, shortcut=edited.shortcut)
                bar.advance(edited.copies)
        values = self.readout.of_streams(torch.cat(finals))
        return dict(zip(nodes, (values[0] - values[1:]).tolist(), strict=True))

    def logits_without(
        self, run: LinearRun, nodes: Sequence[PlacedNode]
    ) -> Float[Tensor, "d_vocab"]:
        hooks = as_hooks(_to_mean(run, node) for node in nodes)
        at = self._last.to(self._tokens.device)
        return self._session.run(self._tokens, hooks, logits_at=at)[0].cpu()


def random_twins(run: LinearRun, nodes: Sequence[PlacedNode], seed: int) -> list[PlacedNode]:
    """For each node, another of its layer and kind: at its position, or else at any other."""
    generator, taken = np.random.RandomState(seed % 2**32), list(nodes)
    for node in nodes:
        units = range(run.flow[node.node_set].shape[1])
        beside = (node._replace(unit=unit) for unit in units)
        elsewhere = (node._replace(position=at) for at in range(run.n_bos, run.length))
        used = set(taken)
        if free := [n for n in beside if n not in used] or [n for n in elsewhere if n not in used]:
            taken.append(free[generator.randint(len(free))])
    return taken[len(nodes) :]


def _to_mean(run: LinearRun, node: PlacedNode) -> SiteEdit:
    where = torch.arange(run.length)[None] == node.position
    units = [node.unit] if node.node_set.has_units else None
    return SiteEdit(node.node_set.site, run.baseline[node.node_set], units, where)
