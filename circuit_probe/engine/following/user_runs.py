"""Hooks on the forward passes that a user's own script makes, for as long as a block lasts."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from circuit_probe.engine.open_blocks import OpenBlock, Watched, watched
from circuit_probe.engine.options import Options
from circuit_probe.engine.runs.entry import in_session, uncompiled
from circuit_probe.engine.runs.feature_sites import spliced
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Args, Kwargs, Recording, Site, in_attention, tap_port
from circuit_probe.engine.user_calls import UserCalls, in_backward
from circuit_probe.errors import InputError, UnsupportedModelError
from circuit_probe.models.adapters.base import CallReader
from circuit_probe.models.adapters.plain import PlainAdapter
from circuit_probe.models.anatomy.find_attention import remembered
from circuit_probe.models.anatomy.trial_run import differ
from circuit_probe.models.hooks.attention_hooks import Hook
from circuit_probe.models.hooks.changes import Changes, Forward, editing, this_thread, unwatched
from circuit_probe.models.hooks.module_io import first_tensor, input_of, replaced


@contextmanager
def hook_user_runs(session: Session, block: OpenBlock) -> Iterator[tuple[Changes, UserCalls]]:
    """Open a block. The session may have ended, if it has already traced what the sites need."""
    key = id(session.adapter.network)
    with Changes(every_thread=True) as changes:
        session.adapter.unfuse(changes)
        uncompiled(changes, session.subject)
        with editing:
            changes.later(_close, key, block)
            model = watched.setdefault(key, Watched(name=session.name))
            hooks = block.hooks(lambda: model.calls.current.rows)
            _tap(model, session, [*spliced(hooks)])
            model.blocks[block] = hooks
            _join_hooks(model)
        if block.notes:
            _add_guards(changes, session, model, block)
        yield changes, model.calls


def _close(key: int, block: OpenBlock) -> None:
    with editing:
        if (model := watched.get(key)) is not None:
            model.blocks.pop(block, None)
            _join_hooks(model)
            if not model.blocks:
                model.wrappers.undo()
                del watched[key]


def _tap(model: Watched, session: Session, sites: list[Site]) -> None:
    """Wrap what these sites need and no earlier block has wrapped."""
    anatomy, wrap = session.anatomy, model.wrappers.wrap
    if not model.blocks:
        _follow_calls(model, session)
    layers = {site.layer for site in sites if in_attention(site)}
    # Only a module of the user's own can keep a cache that its arguments do not show.
    hides_cache = isinstance(session.adapter, PlainAdapter)
    first = list(anatomy.attention)[:1] if hides_cache else []
    for layer in layers.union(first) - model.wrapped:
        model.wrapped.add(layer)
        wrap(
            anatomy.attention[layer].module, partial(_attend, model, session, layer, layer in first)
        )
    for site in set(sites) - model.wrapped:
        enters_layer = site.kind == "residual" and site.layer < session.n_layers
        if not in_attention(site) and not enters_layer:
            model.wrapped.add(site)
            port = session.port(site)
            tap_port(model.wrappers, port, partial(_fire, model, site), partial(_size, model, site))


def _follow_calls(model: Watched, session: Session) -> None:
    adapter, calls, wrap = session.adapter, model.calls, model.wrappers.wrap
    readers = dict(adapter.entries())
    for module, reader in readers.items():
        wrap(module, partial(_show_edited_streams, model, session.n_layers))
        wrap(module, partial(calls.enter, module, reader))
        if adapter.needs_position_ids:
            wrap(module, partial(_refuse_shifted_positions, session, reader))
    wrap(session.anatomy.embed, calls.embed)
    for layer, block in enumerate(session.anatomy.blocks):
        wrap(block, partial(_run_layer, model, layer))
    for owner in dict.fromkeys([adapter.model, adapter.network]):
        if hasattr(type(owner), "generate"):
            wrap(owner, partial(calls.generate, owner, readers.get(owner)), "generate")
        if hasattr(type(owner), "prepare_inputs_for_generation"):
            wrap(owner, calls.prepare_step, "prepare_inputs_for_generation")
        if hasattr(type(owner), "_get_stopping_criteria"):
            wrap(owner, calls.prepare_stopping, "_get_stopping_criteria")


def _refuse_shifted_positions(
    session: Session, reader: CallReader, forward: Forward, args: Args, kwargs: Kwargs
) -> Any:
    call = reader(args, kwargs)
    has_mask = isinstance(call.mask, Tensor) and call.mask.ndim == 2
    if has_mask and call.position_ids is None and not this_thread.own_run:
        assert call.mask is not None
        padded_before = ((call.mask[:, 1:] != 0) & (call.mask[:, :-1] == 0)).any()
        if padded_before and remembered(
            session.trial,
            "counts padding as positions",
            lambda: in_session(session.subject, Options(), _counts_padding),
        ):
            raise InputError(
                f"This batch has left padding but no position_ids, so {session.name} would give "
                "its tokens the wrong position embeddings. Pad on the right, or pass "
                "position_ids=(attention_mask.cumsum(1) - 1).clamp(min=0)."
            )
    return forward(*args, **kwargs)


def _counts_padding(session: Session) -> bool:
    """Whether masked padding on the left changes what enters the first layer.

    Rotary positions and ALiBi depend only on distances, and some models count from the mask.
    """
    tokens, site = session.trial.tokens[:1, :4], Site("residual", 0)
    mask = F.pad(torch.ones_like(tokens), (2, 0))

    def masked(forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        return forward(*args, **kwargs | {"attention_mask": mask})

    plain, padded = Recording(), Recording()
    session.run_bare(tokens, plain.hooks([site]))
    around = [(session.adapter.network, masked)]
    session.run_bare(F.pad(tokens, (2, 0)), padded.hooks([site]), around=around)
    return differ(padded[site][:, 2:], plain[site])


def _show_edited_streams(
    model: Watched, n_layers: int, forward: Forward, args: Args, kwargs: Kwargs
) -> Any:
    """transformers takes `hidden_states[layer]` before that layer is called, and so unedited."""
    result = forward(*args, **kwargs)
    if this_thread.own_run or not (streams := (this_pass := model.calls.current).streams):
        return result
    this_pass.streams = {}

    def shown(item: Any) -> Any:
        if not isinstance(item, tuple) or len(item) <= n_layers:
            return item
        stream = next(iter(streams.values()))
        if not all(x is None or getattr(x, "shape", None) == stream.shape for x in item[:n_layers]):
            return item
        return tuple(x if x is None else streams.get(layer, x) for layer, x in enumerate(item))

    if isinstance(result, MutableMapping) and result.get("hidden_states") is not None:
        result["hidden_states"] = shown(result["hidden_states"])
    return tuple(map(shown, result)) if type(result) is tuple else result


def _join_hooks(model: Watched) -> None:
    """Those of the edits first, oldest first; then those that only read."""
    blocks = sorted(model.blocks, key=lambda block: not block.notes)
    model.hooks = spliced(hook for block in blocks for hook in model.blocks[block])


def _fire(model: Watched, site: Site, x: Any) -> Tensor | None:
    if this_thread.own_run or (hook := model.hooks.get(site)) is None:
        return None
    model.calls.current.fired.add(site)
    return hook(x)


def _size(model: Watched, site: Site, x: Tensor) -> tuple[int, ...] | None:
    """The batch's rows and columns, or `None` to leave this activation alone."""
    if this_thread.own_run or site not in model.hooks:
        return None
    size = tuple(x.shape[:2]) if x.ndim > 2 else model.calls.current.size
    if size is None or size != (model.calls.current.size or size):
        raise UnsupportedModelError(
            f"In this forward pass, the {site} has the shape {tuple(x.shape)}, which is not one "
            "vector for each token. Have it compute every position, as with logits_to_keep=0."
        )
    return size


def _run_layer(model: Watched, layer: int, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
    if not this_thread.own_run:
        stream = input_of(args, kwargs)
        with unwatched():
            model.calls.note_stream(stream)
            new = _fire(model, Site("residual", layer), stream)
        if new is not None:
            args, kwargs = replaced(args, stream, new), replaced(kwargs, stream, new)
            if not in_backward():
                model.calls.current.streams[layer] = new
    return forward(*args, **kwargs)


def _attend(
    model: Watched,
    session: Session,
    layer: int,
    counts_keys: bool,
    forward: Forward,
    args: Args,
    kwargs: Kwargs,
) -> Any:
    sites = [site for site in model.hooks if site.layer == layer]
    hooks: dict[str, Hook] = {s.kind: partial(_fire, model, s) for s in sites if in_attention(s)}
    if counts_keys:
        hooks["shape"] = lambda shape: model.calls.note_keys(shape[3])
    if this_thread.own_run or not hooks:
        return forward(*args, **kwargs)
    return session.anatomy.attention[layer].run(partial(forward, *args, **kwargs), hooks)


def _add_guards(changes: Changes, session: Session, model: Watched, block: OpenBlock) -> None:
    """Refuse the two ways in which a forward or backward pass could go without the edits."""
    sites, calls = set(spliced(model.blocks[block])), model.calls

    def check_open(_: Tensor) -> None:
        if block not in model.blocks:
            raise InputError(
                "Gradient checkpointing runs the layers again during the backward pass, which "
                "would be without the edits. Call backward() inside the with block."
            )

    def at_logits(forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        # With no final norm, "final" is the unembedding's input, so it is edited in this call.
        result = forward(*args, **kwargs)
        missed = sites - calls.current.fired
        if missed and calls.current.tokens is not None and not this_thread.own_run:
            block.saw_error = True
            raise UnsupportedModelError(
                f"This forward pass never ran the {min(missed)}, so it was not edited. Does a "
                "hook, or the model's own code, pass over that part?"
            )
        layers, output = session.anatomy.blocks, first_tensor(result)
        repeats = any(x.training and getattr(x, "gradient_checkpointing", False) for x in layers)
        if repeats and output is not None and output.requires_grad and not in_backward():
            output.register_hook(check_open)
        return result

    if session.anatomy.unembed is not None:
        changes.wrap(session.anatomy.unembed, at_logits)
