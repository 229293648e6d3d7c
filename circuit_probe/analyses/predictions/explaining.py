"""`cp.explain_prediction`: why a model gave one token its logit, on one prompt.

1. Each node's mean is taken over a reference text (`reference_means.py`).
2. The frozen model gives every node's flow, in one backward pass (`linear_run.py`).
3. Candidates are the nodes with the largest flow, those with the largest real gradient, and the
   nodes that steer those heads' attention, since a saturated softmax has no gradient.
4. Each candidate is set to its mean in the real model (`node_effects.py`). Those with the largest
   effects are shown, with the edges between them (`node_edges.py`).
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.heads.examples import top_examples
from circuit_probe.analyses.predictions.explanation import Explanation, steers
from circuit_probe.analyses.predictions.linear_run import LinearRun
from circuit_probe.analyses.predictions.node_edges import EdgeFinder, FlowEdge
from circuit_probe.analyses.predictions.node_effects import RealRun, random_twins
from circuit_probe.analyses.predictions.node_sets import ModelNodes, NodeSet, PlacedNode
from circuit_probe.analyses.predictions.readout import Readout
from circuit_probe.analyses.predictions.reference_means import reference_means
from circuit_probe.argument_types import PromptLike, PromptsLike, TokenLike
from circuit_probe.engine.open_blocks import open_edit_hooks
from circuit_probe.engine.options import SeededRunOptions
from circuit_probe.engine.places.ablation_values import reference_prompts
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.feature_sites import host_of
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.stream_ends import unembedding
from circuit_probe.errors import InputError, check_integer
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.inputs.tasks.answer_check import answer_id, check_answers
from circuit_probe.tables import make_table

MOST_NODES = 500
"""Edges grow with the square of this, and no reader follows more."""
MOST_NODE_TOKENS = 50_000
"""The limit on `max_nodes` times the prompt's tokens, which is what the time grows with."""
MOST_PATTERN_NUMBERS = 2**28
"""The limit on the size of all attention patterns, which the frozen run keeps several times."""

_N_REMOVED = 10
"""How many nodes each check removes together."""
_N_STEERING = 2
"""How many sources of each candidate head's query, and of its key, become candidates too."""
_N_PROMOTED, _N_EXAMPLES = 5, 5
"""How many tokens a node's `promotes` lists, and how many examples it gets from a corpus."""
_NEGLIGIBLE = 1e-4
"""A node whose effect is below this share of the largest is rounding, and is not shown."""


@analysis
def explain_prediction(
    model: Model,
    prompt: PromptLike,
    token: TokenLike | None = None,
    *,
    against: TokenLike | None = None,
    max_nodes: int = 40,
    reference: PromptsLike | None = None,
    corpus: PromptsLike | None = None,
    **options: Unpack[SeededRunOptions],
) -> Explanation:
    """Find the tokens, heads and neurons that make a model predict one token, on one prompt.

    It needs no second prompt and no dictionary. What is explained is the *lead*: the logit of
    `token` at the last position, minus that of `against`, or else minus the mean logit.

    Args:
        model: A live model, or whatever `cp.load` takes.
        prompt: Text, token ids or a chat.
        token: The next token to explain, as text or an id. The model's own choice if left out.
        against: A rival token, to ask why `token` and not that one.
        max_nodes: The most nodes to show. Times the prompt's tokens, it may be at most 50,000.
        reference: The text over which each node's mean is taken. If left out, a short bundled
            text, or random tokens for a model with no tokenizer.
        corpus: Text in which to find the top examples of each neuron and feature that is shown.
        **options: `seed`, `prepend_bos`, `truncate`, `tokenizer`, `batch_size`, `dtype`.

    Returns:
        An `Explanation`, which prints its finding in words, and holds the tables `.nodes`,
        `.edges`, `.tokens` and `.checks`.

    Example:
        >>> why = cp.explain_prediction("wired-2l", "abcab")
        >>> why.token
        'c'
        >>> heads = why.nodes.query("kind == 'head'")
        >>> print(heads[["label", "position", "attends_to"]].to_string(index=False))
        label  position  attends_to
         L0H0         3           2
         L1H0         5           3
    """
    session = open_session(model, **options)
    vocabulary = session.vocabulary
    check_integer("max_nodes", max_nodes, high=MOST_NODES)
    if session.dtype.itemsize < 4:
        raise InputError(
            f"dtype is {session.options.dtype!r}, in which the flows cannot be checked to add up. "
            "Leave it at float32: half-precision weights are cast as they are used."
        )
    read = session.one_prompt(prompt)
    ids = read.ids[0].tolist()
    n_bos = _leading_bos(session, ids)
    if token is None and read.texts and not read.roles:
        check_answers(vocabulary, read.texts[0])
    token_id, against_id = (
        None if given is None else answer_id(vocabulary, ids, given, name)
        for name, given in (("token", token), ("against", against))
    )
    _check_size(session, len(ids), max_nodes)
    text = reference_prompts(session, reference)
    if isinstance(corpus, Sequence | os.PathLike):  # So that a fault in it costs no work.
        session.own_prompts(corpus)
    nodes = explainable_nodes(session)

    def choose(logits: Tensor) -> Readout:
        chosen = int(logits.argmax()) if token_id is None else token_id
        if chosen == against_id:
            whose = "the model's own choice" if token_id is None else "the token to explain"
            raise InputError(f"against is {against!r}, which is also {whose}. Name another token.")
        return Readout(session, chosen, against_id)

    tokens = read.batch([0], session.device).tokens
    _check_edits(session, nodes, tokens)
    real = RealRun(session, nodes, tokens, choose)
    means = reference_means(session, nodes, text, len(ids), own_first=not n_bos)
    run = LinearRun(session, nodes, tokens, n_bos, means, real.readout)
    sums = _sums(run)

    finder = EdgeFinder(run)
    effects = real.effects(run, _candidates(run, real, finder, max_nodes))
    ranked = sorted(effects, key=lambda node: -abs(effects[node]))
    floor = _NEGLIGIBLE * abs(effects[ranked[0]]) if ranked else 0
    shown = [node for node in ranked[:max_nodes] if abs(effects[node]) > floor]
    writes = finder.writes(shown)
    edges = pd.DataFrame(finder.edges(shown, writes), columns=FlowEdge._fields)
    edges = edges.astype({"source_position": "Int64"})

    best = [node for node in shown if effects[node] > 0 and node.node_set.kind != "token"][
        :_N_REMOVED
    ]
    removed = {"top_removed": best, "random_removed": random_twins(run, best, session.options.seed)}
    logits = torch.stack([run.logits, *(real.logits_without(run, n) for n in removed.values())])
    checks = {
        "condition": ["clean", *removed],
        "value": run.readout.of_logits(logits),
        "probability": logits.double().softmax(1)[:, run.readout.token],
    }

    strings = vocabulary.strings_in_context(ids)
    settings = {
        "max_nodes": max_nodes,
        "reference": text.settings["reference"],
        "reference_tokens": sum(map(len, text.ids)),
        "seed": session.options.seed,
    }
    attrs = session.attrs(read.settings | settings) | sums | _subject(run)
    roles = read.roles[0].names() if read.roles else None
    attrs["prompt"] = _quotation(vocabulary, ids[n_bos:], roles and roles[n_bos:])
    attrs |= {name: [[n.label, n.position] for n in each] for name, each in removed.items()}
    node_table = make_table(_node_columns(run, finder, shown, effects, writes, strings), attrs)
    flows = run.flow[nodes.tokens][:, 0]
    by_token = {"position": range(len(ids)), "token": strings, "flow": flows, "token_id": ids}
    by_token["piece"] = vocabulary.strings(ids)
    return Explanation(
        nodes=node_table,
        edges=make_table(edges.assign(steers=steers(edges, node_table)), attrs),
        tokens=make_table(by_token | ({"role": roles} if roles else {}), attrs),
        checks=make_table(checks, attrs),
        examples=make_table(_examples(session, node_table, corpus), attrs),
    )


def explainable_nodes(session: Session) -> ModelNodes:
    """The model's nodes. Refuses a model whose stream or logits cannot be taken apart."""
    session.once(unembedding)
    return session.once(ModelNodes)


def _quotation(vocabulary: Vocabulary, ids: list[int], roles: list[str | None] | None) -> str:
    """The prompt as typed; of a chat, its messages, with an ellipsis for the template between."""
    runs = groupby(range(len(ids)), key=lambda at: bool(roles and roles[at] == "template"))
    return " … ".join(
        vocabulary.text([ids[at] for at in run]) for hidden, run in runs if not hidden
    )


def _leading_bos(session: Session, ids: list[int]) -> int:
    starts = {session.vocabulary.bos_id, *session.vocabulary.start(None)}
    count = next((index for index, each in enumerate(ids) if each not in starts), len(ids))
    if count == len(ids):
        raise InputError("The prompt has no token after its BOS, so there is nothing to explain.")
    return count


def _check_size(session: Session, length: int, max_nodes: int) -> None:
    if max_nodes * length > MOST_NODE_TOKENS:
        raise InputError(
            f"Explaining {length:,} tokens with max_nodes={max_nodes} would take an estimated "
            f"{max_nodes:,} forward passes of the prompt. The limit is {MOST_NODE_TOKENS:,} for "
            "tokens times max_nodes. Shorten the prompt, or lower max_nodes (--max-nodes) to "
            f"{max(1, MOST_NODE_TOKENS // length)}."
        )
    per_pair = len(session.anatomy.attention) * session.n_heads
    if per_pair * length**2 > MOST_PATTERN_NUMBERS:
        raise InputError(
            f"Explaining {length:,} tokens would keep an estimated "
            f"{per_pair * length**2 * 16 / 1e9:,.0f} GB of attention patterns. For "
            f"{session.name}, the limit is {int((MOST_PATTERN_NUMBERS / per_pair) ** 0.5):,} "
            "tokens. Shorten the prompt."
        )


def _check_edits(session: Session, nodes: ModelNodes, tokens: Tensor) -> None:
    """The frozen run encodes an activation after its edits, which would not give what they set."""
    edits = open_edit_hooks(session.adapter, tokens)
    edited = {host_of(site) for site, _ in edits if site.dictionary is not None}
    for each in nodes.places:
        if each.kind == "feature" and host_of(each.site) in edited:
            raise InputError(
                f"An open edit changes {each.place.label} or its error, so the flows through that "
                "dictionary would be wrong. Explain outside the edit, or steer by adding a "
                "feature's direction to the place itself."
            )


def _sums(run: LinearRun) -> dict[str, float]:
    """The value, and the terms that make it up with the tokens' flows. Each is computed alone."""
    readout, final = run.readout, run.final[-1:]
    terms = {
        "bias": run.logits_bias + sum(float(run.bias[each].double().sum()) for each in run.traced),
        "untraced": sum((float(run.flow[each].double().sum()) for each in run.leaves), 0.0),
        "logit_cap": float(readout.of_streams(final) - readout.before_cap(final)),
    }
    value = float(readout.of_logits(run.logits))
    flows = run.flow[run.nodes.tokens].flatten().tolist()
    run.require_sum("the tokens' flows", [*flows, *terms.values()], value)
    return {"value": value, **terms}


def _candidates(run: LinearRun, real: RealRun, finder: EdgeFinder, count: int) -> list[PlacedNode]:
    by_gradient = {s: (real.gradient[s] * run.deviation[s]).sum(2) for s in run.nodes.places}
    by_flow = {each: run.flow[each] for each in run.nodes.places}
    found = list(dict.fromkeys([*_largest(by_flow, count), *_largest(by_gradient, count)]))
    heads = [
        node for node in found if node.node_set.kind == "head" and node.node_set not in run.leaves
    ]
    return list(dict.fromkeys([*found, *finder.steering_sources(heads, _N_STEERING)]))


def _largest(scores: Mapping[NodeSet, Float[Tensor, "pos unit"]], count: int) -> list[PlacedNode]:
    found = []
    for each, score in scores.items():
        sizes, indices = score.abs().flatten().topk(min(count, score.numel()))
        for size, index in zip(sizes.tolist(), indices.tolist(), strict=True):
            if size:
                found.append((size, PlacedNode(each, *divmod(index, score.shape[1]))))
    return [node for _, node in sorted(found, key=lambda pair: -pair[0])[:count]]


def _subject(run: LinearRun) -> dict[str, Any]:
    """What was explained, for `attrs`."""
    vocabulary, token, against = run.session.vocabulary, run.readout.token, run.readout.against
    return {
        "token": vocabulary.strings([token])[0],
        "token_id": token,
        "against": None if against is None else vocabulary.strings([against])[0],
        "against_id": against,
        "rank": 1 + int((run.logits > run.logits[token]).sum()),
        "n_bos": run.n_bos,
        "leaves": [each.place.label for each in run.nodes.places if each in run.leaves],
        "error_share": _error_share(run),
    }


def _error_share(run: LinearRun) -> float | None:
    """The errors' share of the flow through all dictionaries, in size, position by position."""
    sizes = {
        kind: sum(float(run.flow[s].sum(1).abs().sum()) for s in run.nodes.sets if s.kind == kind)
        for kind in ("feature", "error", "skip")
    }
    return sizes["error"] / sum(sizes.values()) if any(sizes.values()) else None


def _node_columns(
    run: LinearRun,
    finder: EdgeFinder,
    shown: Sequence[PlacedNode],
    effects: Mapping[PlacedNode, float],
    writes: Float[Tensor, "node d_model"],
    strings: Sequence[str],
) -> dict[str, Any]:
    def activation(node: PlacedNode) -> float:
        if node.node_set.kind in ("neuron", "feature"):
            return float(
                run.tensor(node.node_set, "activation").detach()[0, node.position, node.unit]
            )
        return float(run.deviation[node.node_set][node.position, node.unit].norm())

    def numbers(values: Any) -> pd.Series:
        return pd.Series(list(values), dtype="float64")

    gazes = [finder.gaze(node) if node.node_set.kind == "head" else None for node in shown]
    vocabulary, promoted = run.session.vocabulary, run.readout.path.promoted(writes, _N_PROMOTED)
    return {
        "label": [node.label for node in shown],
        "position": pd.Series([node.position for node in shown], dtype="int64"),
        "token": [strings[node.position] for node in shown],
        "kind": [node.node_set.kind for node in shown],
        "activation": numbers(map(activation, shown)),
        "flow": numbers(float(run.flow[node.node_set][node.position, node.unit]) for node in shown),
        "effect": numbers(effects[node] for node in shown),
        "attends_to": pd.array([gaze and gaze.key for gaze in gazes], dtype="Int64"),
        "promotes": pd.Series(map(vocabulary.strings, promoted), dtype=object),
        "attention": numbers(gaze and gaze.attention for gaze in gazes),
        "bos_attention": numbers(gaze and gaze.bos_attention for gaze in gazes),
    }


def _examples(session: Session, nodes: pd.DataFrame, corpus: PromptsLike | None) -> pd.DataFrame:
    labels = nodes["label"][nodes["kind"].isin(["neuron", "feature"])].unique().tolist()
    columns = list(Explanation.columns["examples"])
    if corpus is None or not labels:
        return pd.DataFrame(columns=columns)
    return top_examples(session, labels, corpus, top_k=_N_EXAMPLES)[columns]
