"""The tokens whose logits a neuron's or a feature's write raises most."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.patching.patch_sites import PatchSite
from circuit_probe.engine.places.places import site_of
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.stream_ends import unembedding
from circuit_probe.engine.sites import Recording
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.labels import Place

_N_TOKENS = 5
_AT_ONCE = 256
"""Units in one run. Each takes a row of logits."""


def promoted_tokens(session: Session, chosen: PatchSite) -> list[list[str]]:
    """For each unit, the tokens whose logits its write raises most, by the direct path.

    The lists are empty if the unembedding cannot be read, for a dictionary's error, and for a unit
    that writes nothing.
    """
    written = chosen.whole.of or Place("mlp", chosen.whole.layer)
    try:
        readout = session.once(unembedding)
    except UnsupportedModelError:
        readout = None
    if readout is None or chosen.units is None:
        return [[] for _ in range(len(chosen))]
    found = []
    for units in torch.tensor(chosen.units).split(_AT_ONCE):
        writes = _writes(session, chosen, written, units)
        # Subtracting the opposite write's logits cancels the norm's and the unembedding's biases.
        logits = readout.gain * readout.scale * readout.affine(readout.norm(writes))
        logits -= readout.gain * readout.scale * readout.affine(readout.norm(-writes))
        logits = logits[:, : session.vocabulary.n_tokens]
        top = logits.topk(min(_N_TOKENS, logits.shape[1]))
        raised = top.values > logits.mean(1, keepdim=True)
        found += [ids[kept].tolist() for ids, kept in zip(top.indices, raised, strict=True)]
    return [session.vocabulary.strings(ids) for ids in found]


def _writes(
    session: Session, chosen: PatchSite, written: Place, units: Tensor
) -> Float[Tensor, "unit d_model"]:
    """What the model writes with one unit at 1 and the rest at 0, minus that with all at 0."""

    def one_each(x: Tensor) -> Tensor:
        on = torch.cat([torch.tensor([-1]), units])[:, None] == torch.arange(x.shape[2])
        return on[:, None].to(x)

    site, kept = site_of(session, written), Recording()
    tokens = session.trial.tokens[:1, :1].repeat(1 + len(units), 1)
    hooks = [(chosen.site, one_each), *kept.hooks([site])]
    session.run_bare(tokens, hooks, shortcut=session.only(site.layer))
    return kept[site][1:, 0] - kept[site][0, 0]
