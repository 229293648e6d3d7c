"""Each node's mean over a reference text, which is what "without this node" means.

Zero would be a bad stand-in: a model relies on the constant part of many activations, and removing
one of those breaks it, whatever the prompt.
"""

from __future__ import annotations

import hashlib

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.predictions.node_sets import ModelNodes, NodeSet
from circuit_probe.engine.places.ablation_values import Means
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.stream_ends import Embedding
from circuit_probe.errors import InputError
from circuit_probe.inputs.prompts.batches import Prompts

Mean = Float[Tensor, "..."]
"""In the shape of one token's activation, on the CPU."""

_MOST_REMEMBERED = 8
"""Means are kept for this many models and texts. GPT-2's take 0.2 MB."""

_remembered: dict[tuple[bytes, int], list[Mean]] = {}


def reference_means(
    session: Session, nodes: ModelNodes, text: Prompts, length: int, *, own_first: bool
) -> dict[NodeSet, Float[Tensor, "1 pos ..."]]:
    """Each set's mean at each position, in the model itself, without the user's hooks and edits.

    Whatever token comes first, its activations are many times the size of the rest. So with
    `own_first`, that position has the mean of the reference's tokens, each run as a first token.
    """
    means = first = _remembered_means(session, nodes, text, start=1)
    if own_first:
        alone = np.concatenate([ids[1:] for ids in text.ids])[:, None]
        first = _remembered_means(session, nodes, Prompts(list(alone)), start=0)
    found = {
        each: torch.stack([at_first, *[mean] * (length - 1)])[None]
        for each, at_first, mean in zip(nodes.places, first, means, strict=True)
    }
    found[nodes.tokens] += _position_embeddings(session, length)
    return found


def _position_embeddings(session: Session, length: int) -> Float[Tensor, "pos d_model"]:
    """The part of the embedding that is not the token's, and so belongs to no node."""
    embedding = session.once(Embedding)
    positions = embedding.positions if embedding.additive else None
    return torch.zeros(length, 1) if positions is None else positions[:length].cpu()


def _remembered_means(session: Session, nodes: ModelNodes, text: Prompts, start: int) -> list[Mean]:
    key = _fingerprint(session, nodes, text), start
    _remembered[key] = _remembered.pop(key, []) or _measure(session, nodes, text, start)
    for old in list(_remembered)[:-_MOST_REMEMBERED]:
        _remembered.pop(old, [])
    return _remembered[key]


def _measure(session: Session, nodes: ModelNodes, text: Prompts, start: int) -> list[Mean]:
    """Over the tokens from the position `start` on."""
    at = np.concatenate([np.arange(start, len(ids)) for ids in text.ids])
    if not len(at):
        raise InputError("The reference has no token after its first, so there is no mean.")
    means = Means({each.site for each in nodes.places}, apart=start)
    for batch in session.batches(text, "Averaging the reference"):
        session.run_bare(batch.tokens, means.hooks(batch))
    found = {each: means[each.site][-1] for each in nodes.places}
    shares = torch.from_numpy(np.bincount(at) / len(at))
    found[nodes.tokens] -= shares @ _position_embeddings(session, len(shares)).double()
    return [mean.to(session.dtype) for mean in found.values()]


def _fingerprint(session: Session, nodes: ModelNodes, text: Prompts) -> bytes:
    """Changes with the text, the weights, a dictionary, or the trial run's logits."""
    weights = [w.detach() for w in session.adapter.network.parameters() if not w.is_meta]
    totals = [w.sum(dtype=torch.float32).item() for w in weights]
    labels = [each.place.label for each in nodes.places]
    digest = hashlib.sha256(
        repr((totals, labels, session.dtype, list(map(len, text.ids)))).encode()
    )
    outputs, sample = [session.stream.logits], session.stream.normed
    for dictionary in session.subject.dictionaries:
        features = dictionary.encode(sample)
        outputs += [features, dictionary.decode(features + 1, sample)]
    for output in outputs:
        digest.update(output.cpu().contiguous().numpy().tobytes())
    for ids in text.ids:
        digest.update(ids.tobytes())
    return digest.digest()
