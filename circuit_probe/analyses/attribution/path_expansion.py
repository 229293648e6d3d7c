"""A logit as a sum over paths through the heads, and the loss as one over their orders.

With patterns and norm scales frozen, a logit is linear in the stream, so it is worked backwards.
What a chain of heads reads from the stream is always an outer product: a weight for each position
times one direction. Only the remainder needs a full `[pos, d_model]` matrix.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.attribution.frozen_run import FrozenRun, Residual, check_last_token
from circuit_probe.analyses.weights.folding import FoldedLayer, fold
from circuit_probe.argument_types import PromptLike, PromptsLike, TokenLike
from circuit_probe.engine.options import PromptOptions, ScoringOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.next_token_loss import (
    counted_positions,
    next_token_losses,
    per_sequence,
    require_loss,
)
from circuit_probe.errors import InputError, check_integer
from circuit_probe.inputs.prompts.positions import Position, each_prompt, indices, read_position
from circuit_probe.inputs.tasks.answer_check import answer_id
from circuit_probe.labels import Head
from circuit_probe.progress import track
from circuit_probe.tables import make_table, mean_and_sem

MAX_PATHS = 2_000_000
"""Their number grows as a power of `max_order`, and each has a name and a row."""


@dataclass
class _Chains:
    """Chains of `order` heads that end at the logit. Each reads direction `what` at `where`."""

    order: int
    names: list[str]
    where: Float[Tensor, "chain pos"]
    what: Float[Tensor, "chain d_model"]

    def read(self, start: Float[Tensor, "pos d_model"]) -> Float[Tensor, "chain"]:
        """The logit that each chain makes of this write to the stream."""
        return ((self.what @ start.T) * self.where).sum(1)

    def through(self, index: int, layer: FoldedLayer, mixing: Tensor) -> _Chains:
        """Put each of this layer's heads in front of each chain."""
        labels = [Head(index, head).label for head in range(len(mixing))]
        names = [f">{label}{name}" for label in labels for name in self.names]
        what = self.what @ layer.W_O.mT @ layer.W_V.mT
        return _Chains(
            self.order + 1, names, (self.where @ mixing).flatten(0, 1), what.flatten(0, 1)
        )


@analysis
def expand_paths(
    model: Model,
    prompt: PromptLike,
    *,
    token: TokenLike | None = None,
    position: Position = -1,
    max_order: int | None = 2,
    **options: Unpack[PromptOptions],
) -> pd.DataFrame:
    """Split one logit among the paths that lead to it through the heads' values.

    A path starts at the embedding, a position, a bias or an MLP. Its *order* is the number of
    heads that it goes through. Attention patterns are held fixed.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        prompt: One prompt.
        token: The token whose logit is split. The model's top prediction, if left out.
        position: Where the logit is read: an index, a word of the prompt, or a name like `"end"`.
        max_order: Longer paths are summed in the row `remainder`. `None` lists them all.
        **options: `prepend_bos`, `truncate`, `tokenizer` and `dtype`.

    Returns:
        `path`, `order` and `logit`, largest first, and then the terms that belong to no path.
        The rows sum to the real logit.

    Example:
        >>> cp.expand_paths("wired-2l", "abcd ab")["path"][0]
        'embed>L1H0'
    """
    session = open_session(model, **options)
    depth = len(session.layers(None))
    order = depth if max_order is None else check_integer("max_order", max_order, 0)
    _check_count(depth, session.n_heads, order)
    read = session.one_prompt(prompt)
    (one,) = each_prompt(read, session.vocabulary)
    position, *others = indices(read_position(position), one)
    if others:
        raise InputError(f"position chooses {1 + len(others)} tokens, but a logit is read at one.")
    target = None
    if token is not None:
        target = answer_id(session.vocabulary, one.ids[: position + 1], token)
    elif position == len(one.ids) - 1:
        check_last_token(session, read)

    batch = read.batch([0], session.device)
    at = torch.zeros_like(batch.mask)
    at[0, position] = True
    frozen = FrozenRun(session, batch, at)
    target = int(frozen.logits[0].argmax()) if target is None else target

    names, orders, logits, remainder = _expand(frozen, position, target, order)
    ranked = logits.abs().argsort(descending=True, stable=True).numpy()
    rest = {"remainder": remainder} | frozen.constants(at, torch.tensor([target]))
    logits = torch.cat([logits[ranked], *(value.cpu().double().view(1) for value in rest.values())])
    frozen.check("The sum of the paths", logits.sum(), frozen.logits[0, target].cpu())
    columns = {
        "path": np.array([*np.array(names, dtype=object)[ranked], *rest], dtype=object),
        "order": pd.array([*np.array(orders)[ranked], *[None] * len(rest)], dtype="Int64"),
        "logit": logits,
    }
    settings = {
        "token": session.vocabulary.strings([target])[0],
        "token_id": target,
        "position": position,
        "max_order": order,
    }
    return make_table(columns, session.attrs(read.settings | settings))


def _expand(
    frozen: FrozenRun, position: int, token: int, max_order: int
) -> tuple[list[str], list[int], Float[Tensor, "path"], Float[Tensor, ""]]:
    """The paths' names, orders and logits, and the sum of all longer paths."""
    weights = frozen.weights
    n_layers, blank = frozen.session.n_layers, torch.zeros_like(frozen.stream(0)[0])
    attending = frozen.session.anatomy.attention
    # Each start, by the first layer that can read it.
    starts = [{name: start[0] for name, start in frozen.starts().items()}]
    for index in range(n_layers):
        starts.append({})
        if index in attending:
            starts[-1][f"L{index}.bias"] = frozen.mixing(weights.layer(index))[1][0]
        starts[-1] |= {name: write[0] for name, write in frozen.writes(index)}
        starts[-1] |= {name: change[0] for name, change in frozen.edits(index)}

    names: list[str] = []
    orders: list[int] = []
    logits, open_chains = [], []
    # What the chains of the highest listed order read, and what all longer ones do.
    longest, beyond = blank.clone(), blank.clone()

    def add(chains: _Chains, first_layer: int) -> None:
        for readable in starts[: first_layer + 1]:
            for name, start in readable.items():
                names.extend(name + chain for chain in chains.names)
                orders.extend([chains.order] * len(chains.names))
                logits.append(chains.read(start))
        if chains.order < max_order:
            open_chains.append(chains)
        else:
            longest.addmm_(chains.where.T, chains.what)

    where = torch.zeros_like(blank[None, :, 0])
    where[0, position] = 1 / frozen.final_scale[0, position, 0]
    add(_Chains(0, [""], where, weights.unembed.W_U[None, :, token]), n_layers)
    remainder = blank.new_zeros(())
    for index in track(range(n_layers)[::-1], "Expanding paths"):
        if index in attending:
            layer = weights.layer(index)
            mixing = frozen.mixing(layer)[0][0]  # [head, query, key]
            moved = mixing.mT @ ((longest + beyond) @ layer.W_O.mT)  # [head, key, d_head]
            beyond += torch.einsum("hke,hde->kd", moved, layer.W_V)
            for chains in list(open_chains):
                add(chains.through(index, layer, mixing), index)
        remainder += (beyond * sum(starts[index].values())).sum()
    return names, orders, torch.cat(logits).cpu().double(), remainder


def _check_count(n_layers: int, n_heads: int, max_order: int) -> None:
    # Embedding and position feed every chain; a layer's bias and MLP, the chains after it.
    count = sum(
        2 * n_heads**order * math.comb(n_layers + 1, order + 1)
        for order in range(min(max_order, n_layers) + 1)
    )
    if count > MAX_PATHS:
        raise InputError(
            f"Up to order {max_order} there are about {count:,} paths, and the limit is "
            f"{MAX_PATHS:,}. Lower max_order: the rest are still summed in the row 'remainder'."
        )


@analysis
def term_importance(
    model: Model, prompts: PromptsLike | None = None, **options: Unpack[ScoringOptions]
) -> pd.DataFrame:
    """Measure how much the paths through no head, one head, two heads and so on lower the loss.

    Attention patterns, the norms' scales and the MLPs' outputs are held at their real values.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        prompts: Text, ids, or what holds them. `None` means `cp.repeated_tokens`.
        **options: `n_sequences`, `seq_len`, `period`, `seed`, `prepend_bos`, `truncate`,
            `tokenizer`, `batch_size` and `dtype`.

    Returns:
        A row for each `order`. `loss` is in nats, with only the paths through at most that many
        heads. `marginal` is its fall from the row before, or for order 0 from a uniform guess.
        In a chat with a reply, only the assistant's tokens count.

    Example:
        >>> cp.term_importance("wired-2l", n_sequences=2).nlargest(1, "marginal")["order"].item()
        1
    """
    session = open_session(model, **options)
    weights = fold(session)
    read = session.prompts(prompts)
    require_loss(read)
    losses = np.empty((len(read), len(session.layers(None)) + 1))
    for batch in session.batches(read, "Freezing patterns"):
        at, rows = counted_positions(batch, read), batch.prompt_index.tolist()
        frozen = FrozenRun(session, batch, at)
        for order, stream in enumerate(_streams_by_order(frozen)):
            logits = weights.logits(weights.final.norm.centred(stream[at]) / frozen.final_scale[at])
            losses[rows, order] = per_sequence(next_token_losses(logits, batch, at))
        real = per_sequence(next_token_losses(frozen.logits, batch, at))
        frozen.check("The loss of all orders", torch.tensor(losses[rows, -1]), torch.tensor(real))

    uniform = np.full((len(read), 1), math.log(len(weights.unembed.b_U)))
    marginal, sem, _ = mean_and_sem(-np.diff(losses, prepend=uniform))
    columns = {
        "order": np.arange(losses.shape[1]),
        "loss": losses.mean(0),
        "marginal": marginal,
        "marginal_sem": sem,
    }
    return make_table(columns, session.attrs(read.settings))


def _streams_by_order(frozen: FrozenRun) -> list[Residual]:
    """Residual `n` holds the paths up to order `n`: its heads read stream `n − 1`."""
    streams = [torch.stack(list(frozen.starts().values())).sum(0)]
    for index in range(frozen.session.n_layers):
        if index in frozen.session.anatomy.attention:
            layer = frozen.weights.layer(index)
            mixing, bias = frozen.mixing(layer)
            written = [bias]
            for stream in streams:
                values = torch.einsum("bpd,hde->bhpe", stream, layer.W_V)
                written.append(bias + torch.einsum("bhpe,hed->bpd", mixing @ values, layer.W_O))
            streams = [s + w for s, w in zip([*streams, streams[-1]], written, strict=True)]
        others = sum(write for _, write in frozen.writes(index))
        streams = [stream + others for stream in streams]
    return streams
