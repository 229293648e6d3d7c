"""The one primitive: a forward pass in which any site is read or edited."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from circuit_probe.errors import UnsupportedModelError
from circuit_probe.hooks.attention_hooks import Hook, Stop
from circuit_probe.hooks.changes import Around, Changes, has_hooks, this_thread
from circuit_probe.hooks.fast_matmul import use_faster_products
from circuit_probe.hooks.module_io import at_input, at_output
from circuit_probe.runtime.shortcuts import Memory, Shortcut
from circuit_probe.runtime.sites import (
    Hooks,
    Site,
    chained,
    in_attention,
    port,
    tap_attention,
    tap_port,
)

if TYPE_CHECKING:
    from circuit_probe.runtime.session import Session

Logits = Float[Tensor, "chosen d_vocab"]
ChosenTokens = Bool[Tensor, "batch pos"] | Int[Tensor, "chosen"]
"""A mask, or indices into the flattened batch."""


def run(
    session: Session,
    tokens: Int[Tensor, "batch pos"],
    hooks: Hooks = (),
    *,
    logits_at: ChosenTokens | None = None,
    remember: Memory | None = None,
    shortcut: Shortcut | None = None,
    gradients: bool = False,
    around: Iterable[tuple[nn.Module, Around]] = (),
) -> Any:
    """Give the model's real logits at `logits_at`. Without that, stop after the last hook.

    Raises if a site never fires.
    """
    anatomy, by_site = session.anatomy, chained(hooks)
    waiting = set(by_site)
    if not waiting and logits_at is None:
        return None

    def counted(site: Site, hook: Hook, x: Any) -> Tensor | None:
        result = hook(x)
        waiting.discard(site)
        if not waiting and logits_at is None:
            raise Stop
        return result

    by_site = {site: partial(counted, site, hook) for site, hook in by_site.items()}
    ports = {s: port(s, anatomy, lambda: session.stream) for s in by_site if not in_attention(s)}
    logits = None
    with Changes() as changes, suppress(Stop):
        # Each wrapper goes around those before it.
        if logits_at is not None:
            at = logits_at.flatten().nonzero()[:, 0] if logits_at.dtype == torch.bool else logits_at
            chose = _unembed_only(changes, session, at)
        if shortcut is not None:
            resume = shortcut.take(changes, {m for each in ports.values() for m in each.modules})
        if remember is not None:
            remember.record(changes)
        # Only an attention that is watched has exact gradients.
        watched: dict[Site, Hook] = {
            Site("shape", layer): lambda _: None for layer in anatomy.attention if gradients
        }
        watched |= {site: hook for site, hook in by_site.items() if site not in ports}
        tap_attention(changes, anatomy.attention, watched)
        for site, found in ports.items():
            tap_port(changes, found, by_site[site], tokens.shape)
        for module, wrapper in around:
            changes.wrap(module, wrapper)
        if shortcut is not None:
            resume()
        changes.later(torch.set_grad_enabled, torch.is_grad_enabled())
        torch.set_grad_enabled(gradients)
        use_faster_products(changes, next(anatomy.embed.parameters()))
        session.precision.apply(changes, gradients=gradients)
        logits = session.adapter.call(tokens)
    if waiting:
        raise UnsupportedModelError(
            f"{session.name} never ran the {min(waiting)}, so it cannot be read or edited. Does a "
            "hook, or the model's own code, pass over that part?"
        )
    if logits is None or logits_at is None:
        return None
    with torch.set_grad_enabled(gradients):
        # A model that uses its output layer's weight, and never calls it, gives them all.
        logits = logits.flatten(0, -2) if chose else logits.flatten(0, 1)[at.to(logits.device)]
        return logits.to(tokens.device, torch.promote_types(logits.dtype, torch.float32))


def _unembed_only(changes: Changes, session: Session, at: Int[Tensor, "chosen"]) -> list[Tensor]:
    """The list is filled if the unembedding ran."""
    anatomy, whole, chosen = session.anatomy, list[Tensor](), list[Tensor]()
    session.require_logits()
    # A hook on the logits expects every position.
    last = () if anatomy.unembed is None else anatomy.unembed.modules()
    outermost = (session.adapter.model, session.adapter.network)
    if not this_thread.in_trial and has_hooks(iter((*last, *outermost))):
        return chosen

    def keep(stream: Tensor) -> Tensor:
        whole.append(stream)
        return stream

    def choose(stream: Tensor) -> Tensor:
        stream = whole[-1] if whole else stream
        chosen.append(at)
        rows = stream.flatten(0, -2)[at.to(stream.device)]
        return rows[(None,) * (stream.ndim - 2)]

    if anatomy.before_unembed is not None:
        changes.wrap(anatomy.before_unembed, at_output(keep))
    if anatomy.unembed is not None:
        changes.wrap(anatomy.unembed, at_input(choose))
    return chosen
