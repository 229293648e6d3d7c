"""A trial run that records its dataflow, and where each layer's attention lies in it."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import Any

from torch import Tensor

from circuit_probe.models.anatomy.dataflow import Dataflow, Node, Visit
from circuit_probe.models.anatomy.parts import Anatomy
from circuit_probe.models.anatomy.trial_run import TrialRun, differ
from circuit_probe.models.hooks.attention import Attention
from circuit_probe.models.hooks.attention_hooks import AttentionLayer, Hook
from circuit_probe.models.hooks.changes import Changes, Forward


class TracedRun:
    def __init__(self, trial: TrialRun, anatomy: Anatomy) -> None:
        self.trial, self.anatomy, self.tokens = trial, anatomy, trial.tokens
        self.flow = Dataflow(self.tokens)
        self.z: dict[int, Node] = {}
        """By layer, the node of the heads' outputs: the pattern times the values."""
        self.z_values: dict[int, Tensor] = {}
        self.samples: dict[int, Attention] = {}
        self.mixes: dict[tuple[type, ...], bool] = {}
        """By the classes of a block and a writer, whether that sublayer mixes positions."""
        self.logits = trial.quietly(self._run)
        visits = list(self.flow.root.all())
        self.runs = Counter(visit.module for visit in visits)
        self.visits = {visit.module: visit for visit in visits}

    def takes_tokens(self, visit: Visit) -> bool:
        """Whether a module is given one vector for each token, and nothing else."""
        n = self.tokens.numel()
        shaped = all(
            t is not None and t.ndim > 1 and t.shape[:-1].numel() == n for t in (visit.x, visit.y)
        )
        alone = sum(isinstance(each, Tensor) for each in (*visit.args, *visit.kwargs.values())) == 1
        return visit.has_matrix and shaped and alone and self.runs[visit.module] == 1

    def _run(self) -> Tensor:
        with Changes() as changes:
            for layer in self.anatomy.attention.values():
                changes.wrap(layer.module, partial(self._attend, layer))
            self.flow.record(changes, self.trial.modules)
            return self.trial.adapter.call(self.tokens)

    def _attend(self, layer: AttentionLayer, forward: Forward, args: Any, kwargs: Any) -> Any:
        first = len(self.flow.nodes)

        def mark(z: Tensor) -> None:
            def is_z(node: Node) -> bool:
                if layer.pieces > 1:  # The model has joined the pieces itself.
                    return node.op == "cat" and not differ(node.value, z, 0)
                return node.value.untyped_storage().data_ptr() == z.untyped_storage().data_ptr()

            self.z_values[layer.layer] = z.clone()
            if node := next(filter(is_z, self.flow.nodes[first:]), None):
                self.z[layer.layer] = node

        hooks: dict[str, Hook] = {"z": mark, "view": partial(self.samples.__setitem__, layer.layer)}
        return layer.run(partial(forward, *args, **kwargs), hooks)
