"""Which parts of a model make a prediction, and at which layer it appears."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.attribution.frozen_run import (
    CONSTANT_TERMS,
    FrozenRun,
    check_last_token,
)
from circuit_probe.analyses.weights.folding import fold
from circuit_probe.analyses.weights.token_tables import token_columns
from circuit_probe.argument_types import PromptLike, PromptsLike, TokenLike
from circuit_probe.engine.options import PromptOptions, RunOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.errors import InputError, check_integer
from circuit_probe.inputs.prompts.batches import Prompts
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.inputs.tasks.answer_check import check_answers
from circuit_probe.labels import Head
from circuit_probe.progress import track
from circuit_probe.tables import make_table, mean_and_sem

Component = tuple[str, int | None, int | None]
"""A name, a layer and a head."""


@analysis
def attribute_logits(
    model: Model,
    prompts: PromptsLike,
    answers: TokenLike | Iterable[TokenLike],
    wrong: TokenLike | Iterable[TokenLike] | None = None,
    **options: Unpack[RunOptions],
) -> pd.DataFrame:
    """Split an answer's logit among the components that write straight to it.

    The logit is taken at each prompt's last position. What a component does through later layers
    is counted for those layers; `cp.patch` measures its whole effect. Inside `cp.edited`, a change
    to the stream or to an attention's output is a component of its own, such as `edit L3`.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        prompts: Text, ids, or what holds them.
        answers: The token that follows each prompt, or one for all. Text includes its leading
            space, as in `" Paris"`.
        wrong: The same. If given, what is split is the answer's lead over this token.
        **options: `prepend_bos`, `truncate`, `tokenizer`, `batch_size` and `dtype`.

    Returns:
        A row for each component, in the model's order, with its `layer`, `head` and `label`.
        `logit` is its mean share, and the shares sum to the real logit. A layer's `bias` includes
        its value biases. `constant` marks the rows that no component writes, such as `logit_mean`,
        which is added to every logit and changes no prediction. Leave those out when you rank.

    Example:
        >>> shares = cp.attribute_logits("wired-2l", "abcd ab", "c", wrong="d")
        >>> shares.nlargest(1, "logit")["label"].item()
        'L1H0'
    """
    session = open_session(model, **options)
    read = session.own_prompts(prompts)
    signed = [(1, _per_prompt("answers", answers, read, session.vocabulary))]
    if wrong is not None:
        signed.append((-1, _per_prompt("wrong", wrong, read, session.vocabulary)))

    found = []
    for batch in session.batches(read, "Attributing"):
        last = batch.mask & ~torch.nn.functional.pad(batch.mask[:, 1:], (0, 1))
        frozen = FrozenRun(session, batch, last)
        targets = [(sign, ids.to(session.device)[batch.prompt_index]) for sign, ids in signed]
        terms = dict(_terms(frozen, last, targets))
        shares = torch.stack([term.cpu().double() for term in terms.values()], dim=1)
        real: Any = sum(sign * frozen.logits.gather(1, ids[:, None]) for sign, ids in targets)
        frozen.check("The sum of the components", shares.sum(1), real[:, 0].cpu())
        found.append(shares)

    names, layers, heads = zip(*terms, strict=True)
    logit, sem, _ = mean_and_sem(torch.cat(found).numpy())
    columns = {
        "layer": pd.array(layers, dtype="Int64"),
        "head": pd.array(heads, dtype="Int64"),
        "label": list(names),
        "logit": logit,
        "logit_sem": sem,
        "constant": [name in CONSTANT_TERMS for name in names],
    }
    return make_table(columns, session.attrs(read.settings))


@analysis
def logit_lens(
    model: Model, prompt: PromptLike, *, top_k: int = 5, **options: Unpack[PromptOptions]
) -> pd.DataFrame:
    """Show what the model would predict if it stopped before each layer.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        prompt: One prompt.
        top_k: How many predictions to give for each layer and position.
        **options: `prepend_bos`, `truncate`, `tokenizer` and `dtype`.

    Returns:
        `layer`, `position`, the predicted `token`, its `probability`, and the `input_token` there.
        Layer 0 is the embedding, and the highest is the model's real output. A chat adds the
        input token's `role`.

    Example:
        >>> cp.logit_lens("wired-2l", "abcd ab", top_k=1)["token"].iloc[-1]
        'c'
    """
    session = open_session(model, **options)
    weights, vocabulary = fold(session), session.vocabulary
    k = min(check_integer("top_k", top_k), vocabulary.n_tokens)
    read = session.one_prompt(prompt)
    check_last_token(session, read)
    batch = read.batch([0], session.device)
    frozen = FrozenRun(session, batch, batch.mask)

    best = []
    for index in track(range(session.n_layers + 1), "Reading each layer"):
        stream = weights.final.norm.centred(frozen.stream(index)[0])
        logits = weights.logits(stream / weights.final.norm.scale(stream))
        best.append(logits.softmax(1)[:, : vocabulary.n_tokens].topk(k))
    real = frozen.logits - frozen.logits.mean(1, keepdim=True)
    frozen.check("The last layer's lens", logits, real)
    layer, position, _ = np.indices((len(best), len(logits), k)).reshape(3, -1)
    columns = {
        "layer": layer,
        "position": position,
        **token_columns("token", torch.cat([top.indices for top in best]).flatten(), vocabulary),
        "probability": torch.cat([top.values for top in best]).flatten(),
        **token_columns("input_token", batch.tokens[0, position], vocabulary),
    }
    if read.roles:
        columns["role"] = np.array(read.roles[0].names(), object)[position]
    return make_table(columns, session.attrs(read.settings | {"top_k": k}))


def _terms(
    frozen: FrozenRun,
    last: Bool[Tensor, "batch pos"],
    targets: list[tuple[int, Int[Tensor, "batch"]]],
) -> Iterator[tuple[Component, Float[Tensor, "batch"]]]:
    """Each component's share of the sum of the `targets`' logits, each with its sign."""
    weights = frozen.weights
    direction: Any = sum(sign * weights.unembed.W_U.T[ids] for sign, ids in targets)
    direction = direction / frozen.final_scale[last]  # [batch, d_model]
    for name, start in frozen.starts().items():
        yield (name, None, None), (start[last] * direction).sum(1)
    for index in range(frozen.session.n_layers):
        if frozen.has_heads(index):
            layer = weights.layer(index)
            z, bias, _ = frozen.heads(layer)
            shares = (z[last] * torch.einsum("hed,bd->bhe", layer.W_O, direction)).sum(2)
            for head, share in enumerate(shares.T):
                yield (Head(index, head).label, index, head), share
            yield (f"L{index}.bias", index, None), (bias[last] * direction).sum(1)
        for name, write in frozen.writes(index):
            yield (name, index, None), (write[last] * direction).sum(1)
        for name, change in frozen.edits(index):
            yield (name, None, None), (change[last] * direction).sum(1)
    constants = [(sign, frozen.constants(last, ids)) for sign, ids in targets]
    for name in constants[0][1]:
        yield (name, None, None), torch.stack([sign * c[name] for sign, c in constants]).sum(0)


def _per_prompt(
    name: str, tokens: TokenLike | Iterable[TokenLike], prompts: Prompts, vocabulary: Vocabulary
) -> Int[Tensor, "prompt"]:
    """Text is checked against its prompt first, since a missing space may be why it is no token."""
    n, given = len(prompts), tokens.tolist() if hasattr(tokens, "tolist") else tokens
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if len(listed) not in (1, n):
        raise InputError(f"{name} has {len(listed)} tokens for {n} prompts. Give one each, or one.")
    for number, ids in enumerate(prompts.ids):
        token = listed[number % len(listed)]
        check_answers(vocabulary, ids, [token], f"In {name}, prompt {number}'s token")
    return torch.tensor(vocabulary.single_ids(listed)).expand(n)
