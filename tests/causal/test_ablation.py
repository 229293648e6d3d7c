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
    with pytest.raises(cp.InputError, match="other than the one"):
        cp.ablate_heads(wired, "L0H0", "abab", method="resample")
    with pytest.raises(cp.InputError, match="Prompt 1 has no token to predict"):
        cp.ablate_heads(wired, "L0H0", [[1, 2], [1]])
    with pytest.raises(cp.InputError, match="cp.load"), cp.ablated("wired-2l", "L0H0"):
        pass
