"""Tasks whose pairs are not independent, and models that run the user's own code."""

import numpy as np
import pandas as pd
import pytest
import torch
from builders import random_ids, random_toy, tiny
from pairs import logit_differences, random_task
from torch import nn

import circuit_probe as cp
from circuit_probe.analyses.patching.effect_shares import group_pairs

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")

TASK = random_task((6, 6, 6))
MIXED = random_task((6, 9, 9, 7))


@pytest.mark.parametrize(
    "call", [cp.patch, lambda *given, **options: cp.patch_paths(*given, "logits", **options)]
)
def test_copies_of_a_pair_count_once(call):
    model = random_toy()
    once, copied = call(model, TASK), call(model, TASK[[0, 1, 2] * 4], batch_size=5)
    pd.testing.assert_frame_equal(copied, once, atol=1e-4)
    assert copied.attrs["gap_sem"] == pytest.approx(once.attrs["gap_sem"], abs=1e-5)
    assert call(model, TASK[[0, 0, 0]])["effect_sem"].isna().all()


def test_pairs_that_share_a_prompt_are_one_sample():
    clean = [random_ids(6, high=40, seed=i % 3) for i in range(12)]
    corrupt = [random_ids(6, high=40, seed=10 + i) for i in range(12)]
    model, task = random_toy(), cp.Task(clean, corrupt, [1] * 12, [2] * 12)
    gaps = torch.sub(*(logit_differences(model(torch.stack(x)), task) for x in (clean, corrupt)))
    gaps = gaps.detach().view(4, 3).mean(0).numpy()
    each = cp.patch(model, task, only="L0H0", by_prompt=True)["effect"].to_numpy()
    changes = each.reshape(4, 3).mean(0) * gaps.mean()
    sem = (changes - each.mean() * gaps).std(ddof=1) / 3**0.5 / abs(gaps.mean())
    table = cp.patch(model, task, only="L0H0", batch_size=5)
    assert table["effect_sem"].item() == pytest.approx(sem, rel=1e-3)


@pytest.mark.parametrize(
    ("pairs", "groups"),
    [
        ("ab ba cd ed fg hi", [0, 0, 1, 1, 2, 3]),
        ("az bz cz az", [0, 1, 2, 0]),  # One corrupt prompt for all.
        ("ab bc cd ad", [0, 1, 2, 0]),  # A chain.
        ("ab ac ad ab", [0, 1, 2, 0]),  # One clean prompt for all.
    ],
)
def test_groups_follow_shared_prompts_unless_that_joins_most_of_the_task(pairs, groups):
    sides = [[np.array([ord(pair[side])]) for pair in pairs.split()] for side in (0, 1)]
    found, n_distinct = group_pairs(*sides)
    assert found.tolist() == groups and n_distinct == len(set(pairs.split()))


def unseen(module, inputs, output):
    with torch.no_grad():
        return output * 1.0


def spliced(module, inputs, output):
    rebuilt = 0.8 * output.relu()
    return rebuilt + (output - rebuilt).detach()


def one_head_zeroed(module, inputs, output):
    with torch.no_grad():
        output[..., :8] = 0


@pytest.mark.parametrize(
    ("hook", "module"),
    [
        (unseen, "model.layers.0"),
        (unseen, "model.layers.1.mlp"),
        (unseen, "model.norm"),
        (spliced, "model.layers.1.mlp"),
        (one_head_zeroed, "model.layers.1.self_attn.v_proj"),
    ],
)
def test_a_hook_that_cuts_the_gradient_is_named(hook, module):
    model = tiny("llama")
    model.get_submodule(module).register_forward_hook(hook)
    with pytest.raises(cp.UnsupportedModelError, match=f"hook {hook.__name__} on {module}:"):
        cp.patch(model, TASK, method="gradient")


def test_a_replaced_forward_that_cuts_the_gradient_is_named():
    model = tiny("gpt2")
    mlp = model.transformer.h[1].mlp
    mlp.forward = torch.no_grad()(lambda x, forward=mlp.forward: forward(x))
    with pytest.raises(cp.UnsupportedModelError, match="forward of transformer.h.1.mlp"):
        cp.patch(model, TASK, method="gradient")


def top_k(module, inputs, output):
    return output * (output >= output.topk(8).values[..., -1:])


@pytest.mark.parametrize(
    ("family", "dtype"), [("opt", "float32"), ("gpt_oss", "float32"), ("llama", "bfloat16")]
)
def test_kinks_jumps_rounding_and_a_hook_that_only_logs_are_not_refused(family, dtype):
    model, log = tiny(family), []
    model.lm_head.register_forward_hook(lambda m, x, y: log.append(y.detach()))
    next(
        m for n, m in model.named_modules() if n.endswith("1.self_attn.v_proj")
    ).register_forward_hook(top_k)
    assert cp.patch(model, TASK, method="gradient", dtype=dtype)["effect"].abs().max() > 0


def steered(y):
    y = y.clone()
    y[:, -1] += torch.arange(y.shape[-1]).cos()
    return y


class Steered(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return steered(self.inner(*args, **kwargs))


@pytest.mark.parametrize("wrapped", [True, False], ids=["wrapper", "forward"])
@pytest.mark.parametrize("name", ["model.layers.0", "model.layers.1.mlp", "lm_head"])
def test_code_that_edits_the_last_position_meets_every_prompts_own(name, wrapped):
    model, hooked = tiny("llama"), tiny("llama")
    hooked.get_submodule(name).register_forward_hook(lambda m, x, y: steered(y))
    module = model.get_submodule(name)
    if wrapped:
        model.set_submodule(name, Steered(module))
    else:
        module.forward = lambda *a, forward=module.forward, **k: steered(forward(*a, **k))
    found, expected = cp.patch(model, MIXED), cp.patch(hooked, MIXED, batch_size=1)
    pd.testing.assert_frame_equal(found, expected, atol=1e-4)
    assert found.attrs["clean"] == pytest.approx(expected.attrs["clean"], abs=1e-5)


def test_an_open_edit_acts_as_the_same_hook_would_and_its_gradient_is_checked():
    model, hooked = tiny("llama"), tiny("llama")
    hooked.model.layers[0].register_forward_hook(lambda m, x, y: steered(y))
    for options in ({"site": "residual", "by_position": [2, -1]}, {"method": "integrated"}):
        with cp.edited(model, cp.Edit("L1", add=torch.arange(32).cos(), positions=-1)):
            found = cp.patch(model, MIXED, **options)
        pd.testing.assert_frame_equal(found, cp.patch(hooked, MIXED, **options), atol=1e-4)
    with (
        cp.edited(model, cp.Edit("MLP1", apply=torch.Tensor.detach)),
        pytest.raises(cp.UnsupportedModelError, match="layer 1 .*your edit"),
    ):
        cp.patch(model, TASK, method="gradient")
