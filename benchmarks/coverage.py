"""Every causal type in the installed transformers, against what the model itself computes."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

import circuit_probe as cp
from benchmarks.shrinking import TYPES, Unbuildable, build
from benchmarks.support.harness import judge

_random = torch.Generator().manual_seed(0)
PROMPTS = [torch.randint(2, 9, (length,), generator=_random) for length in (19, 11, 14)]
CORRUPT = [torch.cat([ids[:4], ids[4:-2] + 9, ids[-2:]]) for ids in PROMPTS]
ANSWER, WRONG = 3, 4
TASK = cp.Task(PROMPTS, CORRUPT, ANSWER, WRONG)


class Wrong(Exception):
    pass


class Softmaxes(torch.overrides.TorchFunctionMode):
    """Keeps an eager run's token-by-token softmaxes, and can replace one head of one of them."""

    def __init__(self, length: int, edit: tuple[int, int, Any] | None = None) -> None:
        super().__init__()
        self.length, self.edit, self.seen = length, edit, []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, n = func(*args, **(kwargs or {})), self.length
        # One more column is a sink.
        if (
            func.__name__ == "softmax"
            and result.ndim > 2
            and result.shape[-2:] in ((n, n), (n, n + 1))
        ):
            by_head = result.view(-1, *result.shape[-2:])
            if self.edit and self.edit[0] == len(self.seen):
                by_head[self.edit[1], :, :n] = self.edit[2]
            self.seen.append(by_head[..., :n])
        return result


def _run(model: Any, ids: Tensor, **options: Any) -> Any:
    return model(
        input_ids=ids[None], attention_mask=torch.ones_like(ids)[None], use_cache=False, **options
    )


def _patterns(model: Any, ids: Tensor) -> Tensor:
    """`[head, query, key]`: the attention weights that the model returns, or else its softmaxes."""
    with Softmaxes(len(ids)) as softmaxes:
        given = getattr(_run(model, ids, output_attentions=True), "attentions", None) or ()
    given = [a[0] for a in given if a is not None and a.shape[2:] == (len(ids), len(ids))]
    return torch.cat(
        given if len(given) == len(softmaxes.seen) or not softmaxes.seen else softmaxes.seen
    )


def _scores(pattern: Tensor, ids: list[int]) -> Tensor:
    copies = [[j for j in range(i) if ids[j] == token] for i, token in enumerate(ids)]
    targets = [[[i - 1] for i in range(len(ids))], copies, [[j + 1 for j in c] for c in copies]]
    found = []
    for of_query in targets:
        keys = [(i, [j for j in each if j > 0]) for i, each in enumerate(of_query)]
        found.append(torch.stack([pattern[:, i, each].sum(1) for i, each in keys if each]).mean(0))
    return torch.stack(found, dim=1)


def _agree(what: str, found: Any, expected: Any, tolerance: float = 1e-4) -> None:
    found, expected = np.asarray(found, dtype=float), np.asarray(expected, dtype=float)
    if found.shape != expected.shape:
        raise Wrong(f"{what} has the shape {found.shape}, not {expected.shape}")
    if not (gap := np.abs(found - expected).max()) <= tolerance * max(1, np.abs(expected).max()):
        raise Wrong(f"{what} is off by {gap:.2g}")


def scores(model: Any) -> None:
    columns = ["previous_token", "duplicate_token", "induction"]
    found = cp.score_heads(model, PROMPTS)[columns]
    expected = torch.stack([_scores(_patterns(model, p), p.tolist()) for p in PROMPTS]).mean(0)
    _agree("a score", found, expected)


def fused(model: Any) -> None:
    """The same scores with sdpa, where the type has it and it computes the same."""
    expected, logits = cp.score_heads(model, PROMPTS), _run(model, PROMPTS[0]).logits
    try:
        twin = type(model)._from_config(
            type(model.config).from_dict(model.config.to_dict()), attn_implementation="sdpa"
        )
        twin.float().eval().load_state_dict(model.state_dict())
        same = _run(twin, PROMPTS[0]).logits.allclose(logits, atol=1e-4)
    except (ValueError, KeyError, RuntimeError):
        same = False
    if not same:
        raise Unbuildable("no sdpa that computes the same")
    _agree("a score", cp.score_heads(twin, PROMPTS)["induction"], expected["induction"])


def ablation(model: Any) -> None:
    table = cp.score_heads(model, PROMPTS[0])
    layers = sorted(set(table["layer"]))
    place = min(1, len(layers) - 1)
    found = cp.ablate_heads(model, [(layers[place], 1)], PROMPTS, method="zero")
    for column, edit in (("loss_clean", None), ("loss_ablated", (place, 1, 0))):
        losses = []
        for ids in PROMPTS:
            with Softmaxes(len(ids), edit):
                logits = _run(model, ids).logits[0, :-1]
            losses.append(torch.nn.functional.cross_entropy(logits, ids[1:]))
        _agree(column, found[column].item(), np.mean(losses), 1e-5)


def attribution(model: Any) -> None:
    found = cp.attribute_logits(model, PROMPTS, ANSWER)["logit"].sum()
    _agree("the sum", found, np.mean([_run(model, ids).logits[0, -1, ANSWER] for ids in PROMPTS]))


def patching(model: Any) -> None:
    layer = cp.score_heads(model, PROMPTS[0])["layer"].min()
    found = cp.patch(model, TASK, "pattern", only=[(layer, 1)])
    leads = []
    for clean, corrupt in zip(PROMPTS, CORRUPT, strict=True):
        with Softmaxes(len(clean)) as kept:
            runs = [_run(model, clean), _run(model, corrupt)]
        with Softmaxes(len(clean), (0, 1, kept.seen[0][1])):
            runs.append(_run(model, corrupt))
        leads.append([run.logits[0, -1, ANSWER] - run.logits[0, -1, WRONG] for run in runs])
    clean, corrupt, patched = np.mean(leads, axis=0)
    _agree("the gap", found.attrs["clean"] - found.attrs["corrupt"], clean - corrupt)
    _agree("the change", found["effect"].item() * (clean - corrupt), patched - corrupt)


def stream(model: Any) -> None:
    found = cp.patch(model, TASK, "residual")
    gap = found.attrs["clean"] - found.attrs["corrupt"]
    _agree("the whole stream's change", found["effect"] * gap, [gap] * len(found))


def edges(model: Any) -> None:
    """All give the clean metric, none the corrupt, and all but a node's what noising it does."""
    every = cp.score_edges(model, TASK, method="gradient")
    node = next((name for name in sorted(every["source"]) if name.startswith("MLP")), "embed")
    circuits = (every, every[:0], every[every["source"] != node])
    whole, none, rest = (cp.evaluate_circuit(model, TASK, each).iloc[0] for each in circuits)
    _agree("all edges and none", [whole["circuit"], none["circuit"]], whole[["clean", "corrupt"]])
    effect = (
        1
        if node == "embed"
        else cp.patch(model, TASK, "mlp", direction="noise", only=node)["effect"].item()
    )
    _agree(
        f"all but {node}",
        whole["clean"] - rest["circuit"],
        effect * (whole["clean"] - whole["corrupt"]),
    )


CHECKS: dict[Callable[[Any], None], str] = {
    scores: "score_heads",
    fused: "score_heads",
    ablation: "ablate_heads",
    attribution: "attribute_logits",
    patching: "patch pattern",
    stream: "patch residual",
    edges: "score_edges",
}
"""Each, and the row of `cp.check` that must foretell whether it is refused."""


def outcomes(model: Any) -> dict[str, tuple[str, str]]:
    """By check: `right`, `refused`, `skipped`, `wrong` or `crashed`, and why."""
    supported, found = cp.check(model).set_index("analysis")["supported"], {}
    for check, row in CHECKS.items():
        try:
            check(model)
            outcome = ("right", "") if supported[row] else ("wrong", "cp.check denies it")
        except cp.InputError as error:
            outcome = ("wrong" if supported[row] else "refused", str(error).split(". ")[0])
        except Unbuildable as error:
            outcome = ("skipped", str(error))
        except Wrong as error:
            outcome = ("wrong", str(error))
        except Exception as error:
            outcome = ("crashed", repr(error)[:200])
        found[check.__name__] = outcome
    return found


@torch.no_grad()
def coverage(kinds: Iterable[str] = TYPES) -> None:
    print(f"The causal types of transformers {transformers.__version__}, built tiny")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    counts: Counter[Any] = Counter()
    for kind in kinds:
        try:
            found = outcomes(build(kind))
        except Unbuildable as error:
            found = {"build": ("skipped", str(error))}
        except Exception as error:
            found = {"check": ("crashed", repr(error)[:200])}
        said = set()
        for name, (outcome, why) in found.items():
            counts.update([(name, outcome), outcome])
            if why and why not in said and (outcome != "skipped" or name == "build"):
                print(f"  {kind}: {name} {outcome}: {why}", flush=True)
            said.add(why)
    right = ", ".join(f"{check.__name__} {counts[check.__name__, 'right']}" for check in CHECKS)
    print(f"  right: {right}; not built: {counts['build', 'skipped']}")
    judge("scored rightly", counts["scores", "right"], at_least=155)
    judge("with attribution", counts["attribution", "right"], at_least=100)
    judge("wrong or crashed", counts["wrong"] + counts["crashed"], at_most=0)
