"""Which activations can be moved between twins whose tokens do not line up."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Recording, Site
from circuit_probe.errors import InputError
from circuit_probe.models.anatomy.trial_run import differ


def require_twins(paired: PairedTask, sites: Sequence[Site]) -> None:
    """Refuse an activation that has a meaning only at its own position."""
    if not paired.ids.aligned:
        return
    if any(site.kind == "pattern" for site in sites):
        cause = "A pattern has a weight for each token of its own prompt"
    elif _rotated(paired.session, [site for site in sites if site.kind in ("query", "key")]):
        cause = f"{paired.session.name} rotates each query and key by its position"
    else:
        return
    raise InputError(
        f"{cause}, so it cannot be moved between twins whose tokens do not line up. Patch the "
        'heads or their values, use cp.patch_paths, or make the task with unequal="drop".'
    )


def _rotated(session: Session, sites: list[Site]) -> bool:
    """Whether the model rotates these queries or keys by their position.

    Every position is given the same stream, so only a rotation can make them differ. Taking the
    difference between two prompts cancels any positional embedding that is added to them.
    """

    def same_everywhere(x: Tensor) -> Tensor:
        return x[:, -1:].expand_as(x).clone()

    kept = Recording()
    same_stream = [(Site("residual", site.layer), same_everywhere) for site in sites]
    session.run_bare(session.trial.tokens, [*same_stream, *kept.hooks(sites)])
    changes = (x[0] - x[1] for x in kept.values())
    return any(differ(change, change[:1].expand_as(change)) for change in changes)
