"""Refusing a model whose gradients are not its slopes.

A hook that runs under `no_grad`, or adds a detached term as a spliced autoencoder often does,
leaves the outputs right and makes estimates from gradients wrong. So, for a model with custom code:

1. Give every layer its usual input plus a small random nudge, all in one run.
2. Measure how each layer's write moves along a random direction: by autograd, and by running again
   with the nudge added and subtracted.
3. Refuse if the two differ by more than kinks, curvature and rounding explain. Those show as a
   difference between the slopes on the two sides.

Layers are checked apart because one layer's error would be lost in the whole model's slope.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.engine.runs.prepared_model import custom_forwards
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Recording, Site
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.hooks.changes import has_hooks, hook_tables

_TRIALS = 5
"""Random nudges. The median decides, so one that crosses a jump, as in a top-k, does not."""
_NUDGES = (2e-3, 5e-2)
"""As shares of the stream's size. The small one meets few kinks; the large one hides rounding."""
_TOLERANCE = 0.01
"""The error that is let pass, as a share of a typical slope."""


def check_gradients(paired: PairedTask) -> None:
    """Call this before trusting a gradient. It costs nothing on a model with no custom code."""
    if not paired.customised or paired.gradients_checked:
        return
    session, generator = paired.session, torch.Generator().manual_seed(0)
    # A hook may act only from some position on, so the prompt is the longest.
    prompt = torch.tensor(paired.ids.clean[paired.lengths.argmax()], dtype=torch.long)
    rows = session.options.batch_size or paired.budget // len(prompt)
    batches = prompt.repeat(_TRIALS, 1).to(session.device).split(max(1, rows))
    slopes = torch.cat([_slopes(session, each, generator) for each in batches], -1)
    by_autograd, up, down = slopes[0], slopes[1::2], slopes[2::2]
    measured = (up + down) / 2
    error, doubt, size = (
        x.abs().median(-1).values for x in (by_autograd - measured, up - down, measured)
    )
    wrong = (error > _TOLERANCE * size + 2 * doubt + 1e-6).any(0).nonzero()
    if len(wrong):
        raise _refusal(session, int(wrong[0]))
    paired.gradients_checked = True


def _slopes(
    session: Session, tokens: Int[Tensor, "row pos"], generator: torch.Generator
) -> Float[Tensor, "way stretch row"]:
    """By autograd; then for each size of nudge, by adding it and by subtracting it.

    A stretch is a layer, or what lies between the last layer and the logits.
    """
    sites = [Site("residual", layer) for layer in range(session.n_layers + session.has_stream)]
    ends = torch.arange(1, len(tokens) + 1, device=tokens.device) * tokens.shape[1] - 1

    def random(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator).to(like)

    def writes_of(inputs: list[Tensor], gradients: bool = False) -> list[Tensor]:
        """What each layer adds to the input that it is given, and then the logits."""
        outputs: list[Tensor] = []

        def replace(new: Tensor, old: Tensor) -> Tensor:
            outputs.append(old)
            return new.clone()

        hooks = [(site, partial(replace, x)) for site, x in zip(sites, inputs, strict=True)]
        logits = session.run(tokens, hooks, logits_at=ends, gradients=gradients)
        return [*(y - x.to(y) for x, y in zip(inputs, outputs[1:], strict=False)), logits]

    usual = Recording()
    session.run(tokens, usual.hooks(sites))
    nudges = [random(usual[site]) * _size(usual[site]) for site in sites]
    inputs = [usual[site].clone().requires_grad_() for site in sites]
    with torch.enable_grad():
        writes = writes_of(inputs, gradients=True)
    # Dividing by the size keeps a token with a huge stream from drowning the others.
    directions = [random(y) / _size(y.detach()).clamp(min=1e-3) for y in writes]
    slopes = [torch.zeros(len(writes), len(tokens))]
    for slope, write, along in zip(slopes[0], writes, directions, strict=True):
        if write.requires_grad:
            pulls = torch.autograd.grad(write, inputs, along, retain_graph=True, allow_unused=True)
            slope += sum(_dot(g, v) for g, v in zip(pulls, nudges, strict=True) if g is not None)
    for step in (sign * size for size in _NUDGES for sign in (1, -1)):
        moved = writes_of([usual[site] + step * v for site, v in zip(sites, nudges, strict=True)])
        each = zip(moved, writes, directions, strict=True)
        slopes.append(torch.stack([_dot(new - old, along) / step for new, old, along in each]))
    return torch.stack(slopes)


def _size(x: Tensor) -> Tensor:
    return x.norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5


def _dot(first: Tensor, second: Tensor) -> Float[Tensor, "row"]:
    return (first.detach().float() * second.float()).flatten(1).sum(1).cpu()


def _name_custom_code(session: Session, inside: nn.Module) -> Iterator[str]:
    """Words for each hook and custom forward in a part of the model, for an error message."""
    modules, custom = set(inside.modules()), set(session.once(custom_forwards))
    named = [(name, m) for name, m in session.adapter.model.named_modules() if m in modules]
    for name, module in named:
        if has_hooks(iter([module])):
            for hook in (hook for table in hook_tables(iter([module])) for hook in table.values()):
                yield f"the hook {getattr(hook, '__name__', type(hook).__name__)} on {name}"
    yield from (f"the forward of {name}" for name, module in named if module in custom)


def _refusal(session: Session, stretch: int) -> UnsupportedModelError:
    blocks = session.anatomy.blocks
    where = f"layer {stretch}" if stretch < len(blocks) else "the logits"
    near = list(_name_custom_code(session, blocks[stretch])) if stretch < len(blocks) else []
    suspects = near or list(_name_custom_code(session, session.adapter.model)) or ["your edit"]
    return UnsupportedModelError(
        f"In {session.name}, the gradient through {where} is not the slope that a small change "
        f"shows, so estimates from it would be wrong. Look at {', or '.join(suspects[:3])}: does "
        "it run under torch.no_grad(), or use a detached tensor? Take that out, or use "
        'cp.patch with method="exact", which needs no gradient.'
    )
