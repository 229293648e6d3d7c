"""The user's own code in a model, and whether our ways of saving work are safe with it.

Batches are padded and stacked, and costly modules are given only the tokens that have changed. That
is invisible to a model that treats every token alike, but not to code such as `x[:, -1] += v`.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from circuit_probe.engine.runs.custom_forwards import custom_forwards
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.shortcuts import Shortcut
from circuit_probe.inputs.prompts.batches import Ids
from circuit_probe.models.anatomy.trial_run import differ
from circuit_probe.models.hooks.changes import has_hooks
from circuit_probe.models.hooks.wrappers import hook_tables


def name_custom_code(session: Session, inside: nn.Module) -> Iterator[str]:
    """Words for each hook and custom forward in a part of the model, for an error message."""
    modules, custom = set(inside.modules()), set(session.once(custom_forwards))
    named = [(name, m) for name, m in session.adapter.model.named_modules() if m in modules]
    for name, module in named:
        if has_hooks(iter([module])):
            for hook in (hook for table in hook_tables(iter([module])) for hook in table.values()):
                yield f"the hook {getattr(hook, '__name__', type(hook).__name__)} on {name}"
    yield from (f"the forward of {name}" for name, module in named if module in custom)


def must_run_alone(session: Session, prompt: Ids) -> bool:
    """Whether a prompt's result depends on what else is computed with it."""
    if not session.once(custom_forwards):
        return False
    n, device, memory = len(prompt), session.device, session.memory(tokens=True)
    tokens = torch.tensor(prompt, dtype=torch.long, device=device)[None]
    ends = torch.tensor([n - 1, 2 * n - 1], device=device)
    alone = session.run(tokens, logits_at=ends[:1], remember=memory)
    all_but_first = torch.arange(1, 2 * n, device=device)
    shortcut = Shortcut(memory, fresh=lambda *_: all_but_first, copies=2)
    stacked = session.run(tokens.repeat(2, 1), logits_at=ends, shortcut=shortcut)
    return differ(stacked, alone.repeat(2, 1), max(1e-4, 4 * torch.finfo(session.dtype).eps))
