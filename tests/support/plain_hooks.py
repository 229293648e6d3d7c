"""Places in a transformers model as a researcher would hook them by hand, with no cache."""

from contextlib import ExitStack, contextmanager

import torch

from circuit_probe.analyses.patching.shared_start import Starts

OUTPUT_PROJECTIONS = ("attn.c_proj", "o_proj", "attention.dense", "attn.dense", "out_proj")
DOWN_PROJECTIONS = ("mlp.c_proj", "down_proj", "dense_4h_to_h", "fc2", "fc_out", "w2")


def layers_of(model):
    return next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))


def _last_named(model, endings):
    return [m for name, m in layers_of(model)[-1].named_modules() if name.endswith(endings)]


def places(model):
    """By label, the module whose input holds that place, and the columns that are it."""
    last = len(layers_of(model)) - 1
    found = {
        "L1": (layers_of(model)[1], slice(None)),
        f"L{last}H2": (_last_named(model, OUTPUT_PROJECTIONS)[0], "third head"),
    }
    if not any("expert" in name for name, _ in model.named_modules()):
        found[f"L{last}N5"] = (_last_named(model, DOWN_PROJECTIONS)[0], slice(5, 6))
    return found


@contextmanager
def hooked(module, columns, change):
    """`change` takes one prompt's `[pos, width]`, and may write into it."""

    def hook(module, args, kwargs):
        x = (args[0] if args else kwargs["hidden_states"]).clone()
        width = x.shape[-1] // 4
        own = slice(2 * width, 3 * width) if columns == "third head" else columns
        change(x.view(-1, x.shape[-1])[:, own])
        return ((x, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": x})

    handle = module.register_forward_pre_hook(hook, with_kwargs=True)
    try:
        yield
    finally:
        handle.remove()


@torch.no_grad()
def greedy(logits_of, prompt, n_new):
    """The new ids, and each step's logits, from running the whole text again for each."""
    ids, steps = list(map(int, prompt)), []
    for _ in range(n_new):
        steps.append(logits_of(torch.tensor([ids]))[0, -1])
        ids.append(int(steps[-1].argmax()))
    return ids[len(prompt) :], torch.stack(steps)


def uncached(model):
    return lambda ids: model(ids, use_cache=False).logits


@contextmanager
def all_hooked(found, change):
    """`hooked`, at each of the `places`."""
    with ExitStack() as stack:
        for module, columns in found.values():
            stack.enter_context(hooked(module, columns, change))
        yield


def skipped_starts(monkeypatch):
    """A list that gets, for each batch of pairs from now on, how many tokens it leaves out."""
    found, real = [], Starts.session

    def spy(starts, pairs):
        session = real(starts, pairs)
        found.append(session.skipped)
        return session

    monkeypatch.setattr(Starts, "session", spy)
    return found
