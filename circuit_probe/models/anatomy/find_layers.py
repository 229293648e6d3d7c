"""Which of a model's modules are its layers, judged by where the trial run computed attention."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from circuit_probe.models.anatomy.trial_run import TrialRun
from circuit_probe.models.hooks.attention import Attention
from circuit_probe.models.hooks.attention_hooks import AttentionLayer


@dataclass
class AttentionCall:
    """One computation of attention, and the modules that it was inside, outermost first."""

    stack: list[nn.Module]
    product: int
    attention: Attention


class ModuleCall(NamedTuple):
    module: nn.Module
    x: Tensor | None
    y: Tensor | None


class LayerFinder:
    def __init__(
        self, trial: TrialRun, attentions: list[AttentionCall], calls: list[ModuleCall]
    ) -> None:
        self.trial, self.attentions = trial, attentions
        self.runs = Counter(call.module for call in calls)
        self.inputs = {call.module: call.x for call in calls}

    def blocks(self) -> list[nn.Module]:
        if self.trial.adapter.blocks is None:
            return next(filter(self._fits, self._candidates()), None) or self._one_block_each()
        named = list(self.trial.adapter.blocks)
        if [module for module in self.runs if module in named] != [
            m for m in named if m in self.runs
        ]:
            raise self.trial.refusal("does not run its layers in the order given", "blocks")
        return named

    def layers(self, blocks: list[nn.Module]) -> dict[int, AttentionLayer]:
        layers, (rows, n), refusal = {}, self.trial.tokens.shape, self.trial.refusal
        if any(set(blocks).isdisjoint(each.stack) for each in self.attentions):
            raise refusal("computes attention outside its layers", "blocks")
        for layer, block in enumerate(blocks):
            if not (seen := self._inside(block)):
                continue
            module, shape = _common(seen)[-1], seen[0].attention.shape
            if self.runs[module] > 1:
                raise refusal(f"runs the attention of layer {layer} more than once")
            if not self._one_layer(seen):
                raise refusal(f"computes more than one pattern a head in layer {layer}")
            if (shape[0], *shape[2:]) != (rows, n, n):
                part = "logits" if (shape[0], *shape[2:]) == (n, rows, rows) else None
                raise refusal(f"has a pattern in layer {layer} that is not token by token", part)
            n_heads = shape[1] * len(seen)
            layers[layer] = AttentionLayer(layer, module, n_heads, seen[0].product, len(seen))
        return layers

    def _candidates(self) -> Iterator[list[nn.Module]]:
        """Lists of modules that may be the layers, likeliest first.

        First come the model's own lists around its attention, then modules that are in no list.
        """
        lists = [m for m in self.trial.modules if isinstance(m, nn.ModuleList | nn.Sequential)]
        for module in self.attentions[0].stack:
            for listed in (list(each) for each in lists if module in set(each)):
                used = [index for index, item in enumerate(listed) if item in self.runs]
                holders = [index for index in used if self._inside(listed[index])]
                # A Sequential may hold the embedding and the unembedding too.
                alike = [i for i in used if type(listed[i]) is type(module) or i in holders]
                whole = any(isinstance(m, nn.ModuleList) and module in set(m) for m in lists)
                yield listed[: used[-1] + 1] if whole else [listed[index] for index in alike]
        depth = len(_common(self.attentions))
        for each in (depth, 1):
            if all(len(seen.stack) > each for seen in self.attentions):
                yield list(dict.fromkeys(seen.stack[each] for seen in self.attentions))

    def _fits(self, blocks: list[nn.Module]) -> bool:
        """Whether these modules hold all the attention, with at most one layer's in each."""
        holders = [block for block in blocks if self._inside(block)]
        # Modules that are all given one tensor are a layer's heads.
        parallel = len(holders) > 1 and len({id(self.inputs[block]) for block in holders}) == 1
        covered = all(not set(blocks).isdisjoint(each.stack) for each in self.attentions)
        return covered and not parallel and all(self._one_layer(self._inside(b)) for b in holders)

    def _one_block_each(self) -> list[nn.Module]:
        """The last resort, for a layer with several attentions: each counts as a layer."""
        alone = [
            next((m for m in each.stack[1:] if len(self._inside(m)) == 1), each.stack[-1])
            for each in self.attentions
        ]
        return list(dict.fromkeys(alone))

    def _inside(self, module: nn.Module) -> list[AttentionCall]:
        return [each for each in self.attentions if module in each.stack]

    def _one_layer(self, seen: list[AttentionCall]) -> bool:
        """Whether this is one attention, or single heads that all read the same input."""
        if len(seen) == 1:
            return True
        depth = len(_common(seen))
        sources = {id(self.inputs[each.stack[depth]]) for each in seen if len(each.stack) > depth}
        return all(each.attention.shape[1] == 1 for each in seen) and len(sources) < 2


def _common(seen: list[AttentionCall]) -> list[nn.Module]:
    """The modules that all of these were inside, outermost first."""
    return [module for module in seen[0].stack if all(module in each.stack for each in seen)]
