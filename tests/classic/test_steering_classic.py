"""Recording and steering a real `HookedTransformer`, against its own hooks."""

import pytest
import torch
from builders import letters, random_ids
from plain_hooks import greedy
from test_hooked_transformer import classic
from transformer_lens.past_key_value_caching import HookedTransformerKeyValueCache

import circuit_probe as cp

VECTOR = 3 * torch.linspace(-1, 1, 16)
HOOKS = {
    "L1": "blocks.1.hook_resid_pre",
    "ATTN0": "blocks.0.hook_attn_out",
    "MLP0": "blocks.0.hook_mlp_out",
    "L1N": "blocks.1.mlp.hook_post",
    "final": "blocks.1.hook_resid_post",
}


def build(pad):
    model = classic(attn_only=False, act_fn="gelu", d_mlp=16)
    if pad is not None:
        model.tokenizer = letters()
        model.tokenizer.pad_token, model.tokenizer.padding_side = pad, "right"
    return model


@pytest.mark.parametrize("pad", [None, "<e>", "g"])
@pytest.mark.parametrize("place", HOOKS)
def test_recordings_and_steered_text_equal_its_own_hooks(place, pad):
    model, prompt = build(pad), [1, 2, 3, 4]

    def add(x, hook):
        return x + VECTOR * (torch.arange(x.shape[1]) >= 3)[:, None]

    with model.hooks([(HOOKS[place], add)]):
        expected = greedy(model, prompt, 6)[0]
    edit = cp.Edit(place, add=VECTOR, positions="generated")
    assert cp.generate(model, prompt, edit, max_new_tokens=6)["text_edited_ids"].item() == expected
    cache = model.run_with_cache(torch.tensor([prompt]))[1]
    torch.testing.assert_close(cp.record(model, prompt, place)[place], cache[HOOKS[place]][0])


@pytest.mark.parametrize("cache", [True, False])
def test_its_own_generate_is_edited_and_recorded_with_a_cache_or_without(cache):
    model, seen = build("g"), cp.Activations("L1")
    options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "max_new_tokens": 4}
    edit, prompt = cp.Edit("L1", add=VECTOR, positions="b"), torch.tensor([[1, 2, 3, 4]])
    with cp.edited(model, edit), cp.attach(model, seen):
        text = model.generate(prompt, use_past_kv_cache=cache, **options)[:, :-1]
    with cp.edited(model, cp.Edit("L1", add=VECTOR, positions=1)):
        expected = cp.record(model, text, "L1")
    assert seen.index["token_id"].tolist() == text[0].tolist()
    torch.testing.assert_close(seen["L1"], expected["L1"], atol=1e-4, rtol=1e-4)


def test_a_cache_that_is_filled_by_hand_keeps_its_prompt():
    model, tokens = build("g"), random_ids(2, 8, high=7)
    cache = HookedTransformerKeyValueCache.init_cache(model.cfg, "cpu", 2)
    with cp.edited(model, cp.Edit("L1", add=VECTOR, positions={-1, 6})):
        found = torch.cat([model(part, past_kv_cache=cache) for part in tokens.split(5, 1)], 1)
    with cp.edited(model, cp.Edit("L1", add=VECTOR, positions={4, 6})):
        torch.testing.assert_close(found, model(tokens), atol=1e-4, rtol=1e-4)
