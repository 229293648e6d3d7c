"""One forward pass of our own, in which any site is read or edited. `session.run` is this."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from circuit_probe.engine.open_blocks import open_edit_hooks
from circuit_probe.engine.runs.feature_sites import host_of, spliced
from circuit_probe.engine.runs.prepared_model import PreparedModel
from circuit_probe.engine.runs.shortcuts import Memory, Shortcut
from circuit_probe.engine.sites import Hooks, Site, in_attention, tap_attention, tap_port
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.hooks.attention_hooks import Hook, Stop
from circuit_probe.models.hooks.changes import Around, Changes, has_hooks, this_thread
from circuit_probe.models.hooks.fast_kernels import use_faster_products
from circuit_probe.models.hooks.module_io import at_input, at_output

Logits = Float[Tensor, "chosen d_vocab"]
ChosenTokens = Bool[Tensor, "batch pos"] | Int[Tensor, "chosen"]
"""A mask, or indices into the flattened batch."""


def run(
    model: PreparedModel,
    tokens: Int[Tensor, "batch pos"],
    hooks: Hooks = (),
    *,
    logits_at: ChosenTokens | None = None,
    remember: Memory | None = None,
    shortcut: Shortcut | None = None,
    gradients: bool = False,
    around: Iterable[tuple[nn.Module, Around]] = (),
) -> Any:
    """Run the model, and give its real logits at `logits_at`. Without that, give `None`.

    Args:
        hooks: Each reads its site's activation, and may return another. They come after the
            user's open edits. With no logits to give, the run stops after the last of them. A site
            that never fires is an error.
        remember: Filled in, so that later runs of this batch can take a `shortcut` from it.
        gradients: Whether to build autograd's graph. The weights never get a gradient.
        around: Wrappers for modules, for what a hook on a site cannot do.
    """
    anatomy, hooks = model.anatomy, list(hooks)
    waiting = {host_of(site) for site, _ in hooks}
    if not waiting and logits_at is None:
        return None

    def counted(site: Site, hook: Hook, x: Any) -> Tensor | None:
        result = hook(x)
        waiting.discard(site)
        if not waiting and logits_at is None:
            raise Stop
        return result

    edits = [] if this_thread.in_trial else open_edit_hooks(model.adapter, tokens, logits_at)
    if shortcut is not None and (first := shortcut.first_layer):
        if any(site.dictionary and site.layer == first for site, _ in edits):
            # A remembered stream does not say what its features were edited to.
            shortcut, first = replace(shortcut, start=first - 1), first - 1
        # The remembered stream has had the earlier edits already.
        done = Site("residual", first) if first else None
        edits = [(s, hook) for s, hook in edits if s.layer >= first and host_of(s) != done]
    by_site = spliced([*edits, *hooks])
    by_site = {site: partial(counted, site, hook) for site, hook in by_site.items()}
    ports = {site: model.port(site) for site in by_site if not in_attention(site)}
    logits = None
    with Changes() as changes, suppress(Stop):
        # Each wrapper goes around those before it.
        if logits_at is not None:
            at = logits_at.flatten().nonzero()[:, 0] if logits_at.dtype == torch.bool else logits_at
            unembedded = _unembed_only(changes, model, at)
        if shortcut is not None:
            shortcut.skip_work(changes, {m for each in ports.values() for m in each.modules})
        if remember is not None:
            remember.record(changes)
        # Only an attention that is watched has exact gradients.
        watched: dict[Site, Hook] = {
            Site("shape", layer): lambda _: None for layer in anatomy.attention if gradients
        }
        watched |= {site: hook for site, hook in by_site.items() if site not in ports}
        tap_attention(changes, anatomy.attention, watched)
        for site, port in ports.items():
            tap_port(changes, port, by_site[site], lambda _: tokens.shape)
        for module, wrapper in around:
            changes.wrap(module, wrapper)
        if shortcut is not None:
            shortcut.restore_stream(changes)
        changes.later(torch.set_grad_enabled, torch.is_grad_enabled())
        torch.set_grad_enabled(gradients)
        use_faster_products(changes, next(anatomy.embed.parameters()))
        model.precision.apply(changes, gradients=gradients)
        model.room.note(tokens)
        logits = model.adapter.call(tokens)
    if waiting:
        raise UnsupportedModelError(
            f"{model.name} never ran the {min(waiting)}, so it cannot be read or edited. Does a "
            "hook, or the model's own code, pass over that part?"
        )
    if logits is None or logits_at is None:
        return None
    with torch.set_grad_enabled(gradients):
        # A model that uses its output layer's weight, and never calls it, gives every logit.
        chosen = logits.flatten(0, -2) if unembedded else logits.flatten(0, 1)[at.to(logits.device)]
        return chosen.to(tokens.device, torch.promote_types(chosen.dtype, torch.float32))


def _unembed_only(changes: Changes, model: PreparedModel, at: Int[Tensor, "chosen"]) -> list[bool]:
    """Have the output layer compute only these tokens. The list is filled once it has."""
    anatomy, whole, done = model.anatomy, list[Tensor](), list[bool]()
    model.require_logits()
    # A user's hook on the logits expects every position.
    last = () if anatomy.unembed is None else anatomy.unembed.modules()
    outermost = (model.adapter.model, model.adapter.network)
    if not this_thread.in_trial and has_hooks(iter((*last, *outermost))):
        return done

    def keep(stream: Tensor) -> Tensor:
        whole.append(stream)
        return stream

    def choose(stream: Tensor) -> Tensor:
        stream = whole[-1] if whole else stream
        done.append(True)
        rows = stream.flatten(0, -2)[at.to(stream.device)]
        return rows[(None,) * (stream.ndim - 2)]

    if anatomy.before_unembed is not None:
        changes.wrap(anatomy.before_unembed, at_output(keep))
    if anatomy.unembed is not None:
        changes.wrap(anatomy.unembed, at_input(choose))
    return done
