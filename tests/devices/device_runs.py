"""Every analysis on a model that is placed on other devices, against the same on the CPU."""

import dataclasses
import itertools
import traceback
import warnings
from functools import cache

import accelerate
import every_analysis
import numpy as np
import pandas as pd
import torch
from builders import random_toy, tiny
from pairs import random_task

import circuit_probe as cp
from circuit_probe.engine.options import Options
from circuit_probe.engine.runs.entry import in_session
from circuit_probe.models.loading.live import take

FAMILIES = ["toy", "gpt2", "llama", "gemma2", "gpt_oss"]
PLACEMENTS = ["one", "two", "offloaded"]
NOT_ON_MPS = {"index_copy", "linalg_qr", "linalg_eig", "linalg_eigvals", "_linalg_eigh"}
"""Operations that Apple's backend lacks in torch 2.6, the oldest that is supported."""
FIRST, LAST = "L0H0", "L1H1"
REPLIES = cp.Task(
    [[*range(10, 20), 1, 2]], [[*range(10, 20), 3, 2]], [[4, 5]], [[6, 7, 8]], long_answers="all"
)
SETS = {"a": [[1, n, 2] for n in range(9)], "b": [[3, 4, n, 5] for n in range(9)]}
UNEVEN = random_task((6, 5, 6, 6, 5, 6, 6, 6))


def build(family):
    return random_toy() if family == "toy" else tiny(family)


def place(model, placement, devices):
    """On two devices, the model is cut twice: between its layers, and before its final norm."""
    first, second = devices
    if placement == "one":
        return model.to(first)
    if placement == "offloaded":
        return accelerate.cpu_offload(model, torch.device(first))
    layers = next(name for name, m in model.named_modules() if isinstance(m, torch.nn.ModuleList))
    trunk, dot, _ = layers.rpartition(".")
    names = [f"{trunk}{dot}{name}" for name, _ in model.get_submodule(trunk).named_children()]
    names += [name for name, _ in model.named_children() if name != trunk]
    places = {name: first for name in names if name != layers}
    places |= {f"{layers}.0": first, f"{layers}.1": second}
    return accelerate.dispatch_model(model, places, main_device=first)


def numbers(result):
    """By name, the arrays of numbers in a result. Rows that nearly tie may come in any order."""
    if isinstance(result, pd.DataFrame):
        floats = {c: np.sort(result[c].to_numpy()) for c in result if result[c].dtype.kind == "f"}
        return floats | {c: np.concatenate(list(result[c])) for c in result if c.endswith("_ids")}
    if isinstance(result, torch.Tensor):
        return {"": result.detach().cpu().numpy()}
    if hasattr(result, "AB"):
        return numbers(result.AB)
    if isinstance(result, tuple | list | dict):
        parts = result.items() if isinstance(result, dict) else enumerate(result)
    else:
        parts = vars(result).items() if dataclasses.is_dataclass(result) else ()
    return {f"{key}.{name}": x for key, part in parts for name, x in numbers(part).items()}


def _more_calls(model, other):
    """The methods that the one call for each row of `cp.check` does not reach."""

    def judge():
        """It finds that the sets' own replies differ, whatever they are, so that trials are run."""
        verdicts = itertools.chain([1] * 9, itertools.repeat(0))
        return lambda text: next(verdicts)

    return {
        "exact patch": lambda: cp.patch(model, UNEVEN, "head", only=[FIRST, LAST]),
        "exact edges": lambda: cp.score_edges(
            model, UNEVEN, method="exact", only=[f"{FIRST}->{LAST}.k", f"{LAST}->logits"]
        ),
        "integrated edges": lambda: cp.score_edges(model, UNEVEN, steps=2),
        "mean circuit": lambda: cp.evaluate_circuit(model, UNEVEN, [LAST], method="mean"),
        "whole replies": lambda: cp.patch(model, REPLIES, only=[FIRST, LAST], by_token=True),
        "sets": lambda: cp.find_directions(model, SETS, at="L1", answers=3, wrong=4),
        "steering": lambda: cp.find_steering(
            model, SETS, strengths=1, max_new_tokens=2, judge=judge()
        ),
        "two models": lambda: cp.compare_models(model, other, every_analysis.IDS),
        "resample": lambda: cp.ablate_heads(
            model, LAST, method="resample", n_sequences=2, seq_len=9
        ),
    }


def _in_own_runs(model, device):
    """The blocks that act on the user's own forward passes."""
    ids = every_analysis.IDS[None].to(device)

    def attach():
        with cp.attach(model, scores := cp.HeadScores()):
            model(ids)
        return scores.table()

    def ablated():
        with cp.ablated(model, LAST, reference=every_analysis.IDS):
            output = model(ids)
        return getattr(output, "logits", output)

    def edited():
        width = next(model.parameters()).shape[1]
        vector = torch.linspace(-1, 1, width).requires_grad_()  # It stays on the CPU.
        edits = cp.Edit("L1", add=vector, positions=[2, -1]), cp.Edit("final", remove=vector.sin())
        with cp.edited(model, *edits), torch.enable_grad():
            output = model(ids)
            logits = getattr(output, "logits", output)
            return logits, torch.autograd.grad(logits.sin().sum(), vector)

    return {"attach": attach, "ablated": ablated, "edited": edited}


def _outcome(call):
    """The numbers, or a refusal's message, or the end of a crash's traceback."""
    try:
        return numbers(call())
    except cp.InputError as refusal:
        return str(refusal)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = [f"{f.filename}:{f.lineno}" for f in frames if "circuit_probe" in f.filename]
        inner = [place.split("circuit_probe/")[-1] for place in ours if "/hooks/" not in place]
        return f"CRASH {error!r:.160} at {' < '.join(inner[:-4:-1])}"


def outcomes(model, device="cpu", only=None):
    other = tiny("llama")
    other.model.norm.weight.data *= 2

    def run(calls):
        return {name: _outcome(c) for name, c in calls.items() if only is None or name in only}

    def in_one_session(session):
        return run(every_analysis.calls(session, FIRST, LAST) | _more_calls(session, other))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = in_session(take(model), Options(), in_one_session)
        return found | run(_in_own_runs(model, device))


def disagreements(found, expected, tolerance):
    """A line for each analysis whose numbers are further apart than this share of the largest."""
    lines = []
    for name, wanted in expected.items():
        got = found[name]
        if isinstance(got, str) or isinstance(wanted, str):
            if got != wanted or got.startswith("CRASH"):
                lines.append(f"{name}: {got if isinstance(got, str) else f'expected {wanted}'}")
            continue
        for column, y in wanted.items():
            x, allowed = got[column], tolerance * max(1, np.abs(y[np.isfinite(y)]).max(initial=0))
            if x.shape != y.shape or not np.allclose(x, y, 0, allowed, equal_nan=True):
                gap = np.nanmax(np.abs(x - y)) if x.shape == y.shape else "its length"
                lines.append(f"{name}: {column} is off by {gap}")
    return lines


@cache
def on_the_cpu(family):
    return outcomes(build(family))


def compare(family, placement, devices, tolerance=1e-4):
    found = outcomes(place(build(family), placement, devices), devices[0])
    return disagreements(found, on_the_cpu(family), tolerance)


def compare_on_the_pretend_device(family, placement):
    """Call this only in a process of its own: the device cannot be unregistered."""
    import second_device

    second_device.rules.float64, second_device.rules.missing = False, NOT_ON_MPS
    with second_device.several() if placement == "two" else torch.enable_grad():
        return compare(family, placement, ("sim:0", "sim:1"))
