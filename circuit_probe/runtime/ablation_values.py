"""What an ablated head's output is replaced by: zeros, its mean, or another prompt's."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuit_probe.adapters.base import Call
from circuit_probe.errors import InputError, check_choice
from circuit_probe.hooks.attention_hooks import Hook
from circuit_probe.labels import Head, by_layer
from circuit_probe.prompts.batches import Batch, Ids, Prompts
from circuit_probe.prompts.score_targets import real_positions
from circuit_probe.runtime.session import Session
from circuit_probe.runtime.sites import Hooks, Site
from circuit_probe.runtime.user_runs import CallHook

METHODS = ("mean", "zero", "resample")

Outputs = Float[Tensor, "batch pos head d_head"]
Replacement = Callable[[int, list[int], Outputs, Call], Tensor]
"""From a layer, some of its heads and the layer's outputs, to those heads' new outputs."""


def ablation_edits(heads: Sequence[Head], replacement: Replacement) -> dict[Site, CallHook]:
    def edit(layer: int, chosen: list[int], call: Call, z: Outputs) -> Outputs:
        z = z.clone()
        z[:, :, chosen] = replacement(layer, chosen, z, call).to(z)
        return z

    return {Site("z", i): partial(edit, i, chosen) for i, chosen in by_layer(heads).items()}


def ablation(
    heads: Sequence[Head], replacement: Replacement, batch: Batch
) -> list[tuple[Site, Hook]]:
    """The hooks for one of our own runs of this batch."""
    call = Call(batch.tokens, batch.mask)
    return [
        (site, partial(edit, call)) for site, edit in ablation_edits(heads, replacement).items()
    ]


def check_method(method: str) -> None:
    check_choice("method", method, METHODS)


def prepare(
    session: Session, method: str, heads: Sequence[Head], reference: Prompts
) -> Replacement:
    if method == "zero":
        return zeros
    collector: Means | Samples
    if method == "mean":
        collector = Means(by_layer(heads), session.vocabulary.bos_id)
    else:
        collector = Samples(heads, reference, session.options.seed)
    for batch in session.batches(reference, "Running the reference"):
        session.run(batch.tokens, collector.hooks(batch))
    return collector.replace


def ablator(
    session: Session, heads: Any, method: str, reference: Any, prompts: Prompts
) -> tuple[Callable[[Batch], Hooks] | None, dict[str, Any]]:
    """For an option `ablate=`: each batch's hooks, or `None` with no heads; and the settings."""
    check_method(method)
    if heads is None:
        if reference is not None or method != "mean":
            raise InputError("method and reference describe an ablation. Name its heads in ablate.")
        return None, {}
    chosen = session.heads(heads)
    source = prompts if reference is None else session.own_prompts(reference)
    settings = {"ablate": [head.label for head in chosen], "method": method}
    hooks = partial(ablation, chosen, prepare(session, method, chosen, source))
    return hooks, settings | {"seed": session.options.seed}


def zeros(layer: int, heads: list[int], z: Outputs, call: Call) -> Tensor:
    return z.new_zeros(())


class Means:
    """Each head's mean output over the reference's positions after BOS."""

    def __init__(self, layers: Collection[int], bos_id: int | None) -> None:
        self._layers, self._bos_id, self._count = layers, bos_id, 0
        self._sums: dict[int, Float[Tensor, "head d_head"]] = {}

    def hooks(self, batch: Batch) -> list[tuple[Site, Hook]]:
        counted = batch.mask.clone()
        if self._bos_id is not None:
            counted[:, 0] &= batch.tokens[:, 0] != self._bos_id
        self._count += int(counted.sum())

        def add(layer: int, z: Outputs) -> None:
            total = z[counted.to(z.device)].float().sum(0).cpu().double()
            self._sums[layer] = self._sums.get(layer, 0) + total

        return [(Site("z", layer), partial(add, layer)) for layer in self._layers]

    def replace(self, layer: int, heads: list[int], z: Outputs, call: Call) -> Tensor:
        if not self._count:
            raise InputError("The reference has no token after BOS, so there is no mean.")
        return self._sums[layer][heads] / self._count


class Samples:
    """Another prompt's output at the same position; a shorter prompt's outputs repeat.

    The donor is drawn from the seed and the prompt's own tokens, so batching and order do not
    change it, and it is never the prompt itself.
    """

    def __init__(self, heads: Sequence[Head], reference: Prompts, seed: int) -> None:
        self._heads, self._seed = by_layer(heads), seed
        index_of = {_fingerprint(ids): index for index, ids in enumerate(reference.ids)}
        self._donors = [index_of[name] for name in sorted(index_of)]
        self._rank = {name: rank for rank, name in enumerate(sorted(index_of))}
        self._chosen: list[int] = []
        self._outputs: dict[tuple[int, int], Float[Tensor, "pos head d_head"]] = {}

    def hooks(self, batch: Batch) -> list[tuple[Site, Hook]]:
        def keep(layer: int, z: Outputs) -> None:
            chosen, lengths = z[:, :, self._heads[layer]].cpu(), batch.mask.sum(1).tolist()
            for row, index in enumerate(batch.prompt_index.tolist()):
                self._outputs[layer, index] = chosen[row, : lengths[row]]

        return [(Site("z", layer), partial(keep, layer)) for layer in self._heads]

    def replace(self, layer: int, heads: list[int], z: Outputs, call: Call) -> Tensor:
        rows, n, n_keys = len(z), z.shape[1], call.n_keys or z.shape[1]
        mask = torch.ones(rows, n_keys, dtype=torch.bool)
        if call.mask is not None and getattr(call.mask, "shape", None) == mask.shape:
            mask = call.mask.cpu() != 0
        # With a key-value cache, the queries are the last of the keys.
        positions, real = real_positions(mask)[:, -n:], mask[:, -n:]
        tokens = torch.arange(rows)[:, None].expand_as(real) if call.tokens is None else call.tokens
        kept = [self._heads[layer].index(head) for head in heads]
        if n_keys == n or len(self._chosen) != rows:  # Cached steps keep their donors.
            self._chosen = [
                self._donor(tokens[row].cpu()[real[row]].numpy()) for row in range(rows)
            ]
        found = []
        for row, donor in enumerate(self._chosen):
            outputs = self._outputs[layer, donor]
            found.append(outputs[_wrapped(positions[row], len(outputs))][:, kept])
        return torch.stack(found)

    def _donor(self, ids: Ids) -> int:
        name = _fingerprint(ids)
        own = self._rank.get(name)
        choices = len(self._donors) - (own is not None)
        if not choices:
            raise InputError("Resampling needs a prompt other than the one being run. Add some.")
        rank = np.random.RandomState([self._seed % 2**32, zlib.crc32(name)]).randint(choices)
        return self._donors[rank + (own is not None and rank >= own)]


def _fingerprint(ids: Ids) -> bytes:
    # Our own batches pad with zeros, and give the model no mask to say so.
    return np.trim_zeros(ids.astype("<i8"), "b").tobytes()


def _wrapped(positions: Int[Tensor, "pos"], length: int) -> Int[Tensor, "pos"]:
    """Positions past the donor's end go round again, leaving out its first."""
    again = (positions - 1) % (length - 1) + 1 if length > 1 else positions * 0
    return torch.where(positions < length, positions, again)
