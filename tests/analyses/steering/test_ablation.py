from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import reference
import torch
from builders import FAMILIES, HYBRIDS, random_ids, random_toy, tiny

import circuit_probe as cp

OUTPUT_PROJECTIONS = ("attn.c_proj", "o_proj", "attention.dense", "attn.dense", "out_proj")


def replacing(layer, head, value):
    def edit(z, hook):
        z[:, :, head] = value

    return (f"blocks.{layer}.attn.hook_z", edit)


@pytest.mark.parametrize("method", ["zero", "mean", "resample"])
@torch.no_grad()
def test_an_ablation_equals_a_plain_hook(method):
    model, heads = random_toy(3, bos_token_id=0), [(0, 1), (2, 0)]
    tokens = cp.repeated_tokens(model, n_sequences=2)
    logits, cache = model.run_with_cache(tokens)
    hooks = []
    for layer, head in heads:
        z = cache["z", layer][:, :, head]
        value = {"zero": 0, "mean": z[:, 1:].mean((0, 1)), "resample": z.flip(0)}[method]
        hooks.append(replacing(layer, head, value))
    clean = reference.repeat_losses(logits, tokens)
    options = {"method": method, "n_sequences": 2, "batch_size": 1}
    table = pd.concat([cp.ablate_heads(model, heads, joint=j, **options) for j in (False, True)])
    for row, chosen in zip(table.itertuples(), [hooks[:1], hooks[1:], hooks], strict=True):
        edited = model.run_with_hooks(tokens, fwd_hooks=chosen)
        change = reference.repeat_losses(edited, tokens) - clean
        expected = [
            clean.mean(),
            (clean + change).mean(),
            change.mean(),
            change.std(ddof=1) / 2**0.5,
        ]
        np.testing.assert_allclose(row[-4:], expected, atol=1e-5)
    with cp.ablated(model, heads, method=method, reference=tokens):
        torch.testing.assert_close(model(tokens), edited)
    torch.testing.assert_close(model(tokens), logits)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_zero_ablation_equals_zeroing_the_output_projections_input(family):
    model, prompts = tiny(family), [random_ids(9), random_ids(20)]
    table = cp.ablate_heads(model, (1 + (family in HYBRIDS), 2), prompts, method="zero")
    last = [m for name, m in model.named_modules() if name.endswith(OUTPUT_PROJECTIONS)][-1]

    def zero(module, inputs):
        inputs[0].unflatten(-1, (4, -1))[:, :, 2] = 0

    last.register_forward_pre_hook(zero)
    expected = np.mean([reference.loss(model, p) for p in prompts])
    assert table["loss_ablated"].item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("method", ["mean", "resample"])
def test_batching_and_order_do_not_change_an_ablation(method):
    model, prompts = random_toy(), [random_ids(n, seed=n) for n in (4, 30, 9, 17)]
    together = cp.ablate_heads(model, None, prompts, method=method)
    apart = cp.ablate_heads(model, None, prompts[::-1], method=method, batch_size=1)
    pd.testing.assert_frame_equal(together, apart, atol=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_an_ablation_holds_while_generating_from_a_cache(family):
    model, tokens = tiny(family), random_ids(2, 9)
    options = {"max_new_tokens": 6, "pad_token_id": 0, "attention_mask": torch.ones_like(tokens)}
    clean = model.generate(tokens, **options)
    with cp.ablated(model, ["L0H0", "L0H3", "L1H1"]):
        cached = model.generate(tokens, **options)
        assert torch.equal(cached, model.generate(tokens, use_cache=False, **options))
    assert not torch.equal(cached, clean)


def test_a_resampled_head_keeps_its_donor_while_generating():
    model, tokens = tiny("gpt2"), random_ids(4, 12)
    with cp.ablated(model, "L0H1", method="resample", reference=random_ids(9, 12, seed=1)):
        cache = model(tokens[:, :8]).past_key_values
        whole = model(tokens[:, 8:], past_key_values=cache).logits
        cache = model(tokens[:, :8]).past_key_values
        steps = [model(tokens[:, [i]], past_key_values=cache).logits for i in range(8, 12)]
    torch.testing.assert_close(torch.cat(steps, dim=1), whole)


def test_scores_inside_an_ablation_show_its_effect(wired):
    with cp.ablated(wired, "L0H0"):
        assert cp.score_heads(wired)["induction"].max() < 0.15


def test_bad_input_is_named(wired):
    with pytest.raises(cp.InputError, match="method"):
        cp.ablate_heads(wired, "L0H0", method="drop")
    with pytest.raises(cp.InputError, match="truncate is 'False'"):
        cp.ablate_heads(wired, "L0H0", "abab", truncate="False")
    with pytest.raises(cp.InputError, match="other than the one"):
        cp.ablate_heads(wired, "L0H0", "abab", method="resample")
    with pytest.raises(cp.InputError, match="Prompt 1 has no token to predict"):
        cp.ablate_heads(wired, "L0H0", [[1, 2], [1]])
    with pytest.raises(cp.InputError, match="cp.load"), cp.ablated("wired-2l", "L0H0"):
        pass


@pytest.mark.parametrize("joint", [False, True])
def test_rows_by_prompt_are_each_prompts_own_and_average_to_the_summary(joint):
    model, prompts = tiny("gpt2"), [random_ids(n, seed=n) for n in (5, 20, 9)]
    options = {"method": "zero", "joint": joint}
    table = cp.ablate_heads(model, ["L1H3", "L0H0"], prompts, by_prompt=True, **options)
    alone = pd.concat(cp.ablate_heads(model, ["L1H3", "L0H0"], [p], **options) for p in prompts)
    expected = alone.iloc[:, :-1].reset_index(drop=True)
    pd.testing.assert_frame_equal(table.iloc[:, 2:], expected, atol=1e-5)
    assert table["prompt"].iloc[0] == " ".join(map(str, prompts[0].tolist()))
    assert table["prompt_index"].tolist() == sorted([0, 1, 2] * (2 - joint))


def test_controls_are_the_other_heads_of_each_layer_and_give_the_p_value():
    model, prompts = random_toy(), random_ids(3, 12)
    sets = [[(0, a), (1, b)] for a, b in [(1, 2), (0, 0), (0, 1), (2, 0), (2, 1)]]
    own, *others = (cp.ablate_heads(model, s, prompts, joint=True)["loss_change"][0] for s in sets)
    with pytest.warns(UserWarning, match="Only 4 different.*below 0.2"):
        table = cp.ablate_heads(model, sets[0], prompts, joint=True, controls=20)
    p_value = (1 + sum(abs(other) >= abs(own) for other in others)) / 5
    expected = [np.mean(others), np.std(others, ddof=1), p_value, 4, 2]
    np.testing.assert_allclose(table.iloc[0, -5:].tolist(), expected, atol=1e-6)


def test_only_the_wired_head_stands_out_from_its_controls(wired):
    table = cp.ablate_heads(wired, ["L1H0", "L1H1"], controls=3, n_sequences=2)
    assert table["p_value"].tolist() == [0.25, 1] and table["control_mean"][0] == 0


@pytest.mark.parametrize("size", [3, 4])
def test_controls_that_cannot_match_in_number_say_so_and_give_no_p_value(wired, size):
    heads = [(1, head) for head in range(size)]
    with pytest.warns(UserWarning, match=f"cannot match the {size} ablated"):
        table = cp.ablate_heads(wired, heads, joint=True, controls=5, n_sequences=2)
    assert table["p_value"].isna().all() and table["control_size"].item() == 4 - size


@torch.no_grad()
def test_keeping_patterns_equals_hooks_that_put_the_clean_ones_back():
    model = random_toy(3, bos_token_id=0)
    tokens = cp.repeated_tokens(model, n_sequences=2)
    clean = model.run_with_cache(tokens)[1]
    hooks = [(lambda name: name.endswith("pattern"), lambda pattern, hook: clean[hook.name])]
    logits = model.run_with_hooks(tokens, fwd_hooks=[replacing(0, 1, 0), *hooks])
    table = cp.ablate_heads(model, "L0H1", method="zero", keep_patterns=True, n_sequences=2)
    expected = reference.repeat_losses(logits, tokens).mean()
    assert table["loss_ablated"].item() == pytest.approx(expected, abs=1e-5)


def test_a_head_that_acts_only_through_keys_does_nothing_when_patterns_are_kept(wired):
    table = cp.ablate_heads(wired, ["L0H0", "L1H0"], keep_patterns=True, n_sequences=2)
    assert table["loss_change"][0] == 0 and table["loss_change"][1] > 5


@pytest.mark.parametrize("family", ["opt", "mistral"])
def test_fused_and_eager_attention_keep_patterns_alike(family):
    tables = [
        cp.ablate_heads(tiny(family, attention), "L0H1", random_ids(2, 12), keep_patterns=True)
        for attention in ("sdpa", "eager")
    ]
    pd.testing.assert_frame_equal(*tables, atol=1e-5)


def test_the_loss_can_count_only_the_tokens_that_induction_predicts(wired):
    texts, options = ["abcdabce", "xyz", "mnopmn"], {"where": "induction_predicts"}
    with pytest.warns(UserWarning, match="no token of 1 prompt"):
        table = cp.ablate_heads(wired, "L1H0", texts, **options)
    tokens = cp.token_losses(wired, texts, ablate="L1H0").query("induction_predicts")
    expected = tokens.groupby("prompt_index")["loss_change"].mean().mean()
    assert table["loss_change"].item() == pytest.approx(expected, abs=1e-5)
    with pytest.raises(cp.InputError, match="predicts none"):
        cp.ablate_heads(wired, "L1H0", "xyz", **options)


def test_with_no_reference_means_come_from_text():
    model, prompt = cp.load("toy-2l"), "The cat sat on the mat."
    text = files("circuit_probe.inputs.prompts").joinpath("reference_text.txt").read_text("utf-8")
    expected = cp.token_losses(model, prompt, ablate="L0H3", reference=text.splitlines())
    with cp.ablated(model, "L0H3"):
        found = cp.token_losses(model, prompt)
    np.testing.assert_allclose(found["loss"], expected["loss_ablated"], atol=1e-4)
