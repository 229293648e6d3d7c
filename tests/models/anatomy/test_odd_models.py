"""Where a config or a name says one thing, and the model does another."""

import numpy as np
import pytest
import reference
import torch
from builders import letters, random_ids, random_toy, tiny
from reference import assert_scores

import circuit_probe as cp

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TOKENS = random_ids(2, 14)
TEXT, IDS = "c d e c d e c", [3, 4, 5, 3, 4, 5, 3]


def test_a_configs_bos_is_not_added_where_the_tokenizer_has_none():
    model = tiny("qwen2", "eager")
    for choice, start in ((None, []), (True, [0])):
        table = cp.score_heads(model, TEXT, tokenizer=letters(), prepend_bos=choice)
        assert_scores(table, reference.scores(model, [start + IDS]))
        assert table.attrs["settings"]["prepend_bos"] is bool(start)
    assert 0 not in cp.repeated_tokens(model, tokenizer=letters(), period=3, seq_len=9)


def test_a_lens_models_own_choice_of_bos_is_followed_unless_the_caller_chooses():
    model = random_toy(default_prepend_bos=False, bos_token_id=0)
    model.tokenizer = letters(bos_token="<e>")
    assert_scores(cp.score_heads(model, TEXT), reference.scores(model, [IDS]))
    assert_scores(
        cp.score_heads(model, TEXT, prepend_bos=True), reference.scores(model, [[0, *IDS]])
    )


def test_resized_embeddings_ask_for_the_tokenizer_unless_it_was_given(tmp_path):
    model, tokenizer = tiny("llama"), letters()
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    tokenizer.add_tokens(["new"])
    models = [cp.load(tmp_path), cp.load(tmp_path, tokenizer=tokenizer)]
    for each in models:
        each.resize_token_embeddings(len(tokenizer) + 1, mean_resizing=False)
    with pytest.raises(cp.InputError, match="tokenizer="):
        cp.score_heads(models[0], "a new a new")
    cp.score_heads(models[0], "a new a new", tokenizer=tokenizer)
    assert_scores(cp.score_heads(models[1], "a new a new"), cp.score_heads(models[1], [1, 8, 1, 8]))


@pytest.mark.parametrize("side", ["left", "right"])
def test_attribution_uses_a_tokenizers_mask_and_refuses_padding_without_one(side):
    model, tokenizer = tiny("gpt2"), letters(padding_side=side)
    given = tokenizer(["a b c d", "a b"], padding=True, return_tensors="pt")
    alone = [model(torch.tensor([ids])).logits[0, -1, 4].item() for ids in ([1, 2, 3, 4], [1, 2])]
    assert cp.attribute_logits(model, given, 4)["logit"].sum() == pytest.approx(
        np.mean(alone), 1e-4
    )
    with pytest.raises(cp.InputError, match="looks like padding"):
        cp.attribute_logits(model, given["input_ids"], 4, tokenizer=tokenizer)


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_positions_that_depend_on_the_length_give_each_prompt_its_score_alone(kind):
    def make():
        if kind == "dynamic":
            return tiny("llama", "eager", rope_scaling={"rope_type": kind, "factor": 4.0})
        factors = {"short_factor": [1.0] * 4, "long_factor": [7.0] * 4, "type": kind}
        return tiny("phi3", "eager", original_max_position_embeddings=16, rope_scaling=factors)

    model, prompts = make(), [random_ids(n, seed=n) for n in (12, 40, 16, 17)]
    expected = np.concatenate([reference.scores(make(), [prompt]) for prompt in prompts])
    for batch_size in (None, 4):
        assert_scores(cp.score_heads(model, prompts, batch_size=batch_size), expected)
    losses = [reference.loss(make(), prompt) for prompt in prompts]
    assert cp.ablate_heads(model, "L0H0", prompts)["loss_clean"][0] == pytest.approx(
        np.mean(losses)
    )


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_scale_for_each_layer_is_read_as_the_model_applies_it(attention):
    model = tiny("gpt2", attention)
    for part in model.transformer.h[0].modules():
        if part in (model.transformer.h[0].attn.c_proj, model.transformer.h[0].mlp.c_proj):
            part.requires_grad_(False).weight.zero_(), part.bias.zero_()
    model.transformer.wpe.weight.data.zero_()
    row = cp.skip_trigrams(model, "L1H2", sources=[5], top_k=1).iloc[0]
    cp.run(model, [0, 5, int(row["destination_id"])], patterns := cp.Patterns("L1H2"))
    on = patterns.matrix("L1H2")[2]
    assert row["qk"] == pytest.approx(float((on[1] / on[0]).log()), abs=1e-4)


def test_pruned_heads_are_refused():
    model = tiny("gpt2")
    if hasattr(model, "prune_heads"):
        model.prune_heads({0: [1], 1: [2]})
    else:
        model.config.pruned_heads = {0: [1]}
    with pytest.raises(cp.UnsupportedModelError, match="pruned heads"):
        cp.score_heads(model, TOKENS)


def test_a_model_that_comes_to_see_later_positions_is_refused():
    model = tiny("llama", "sdpa")
    cp.score_heads(model, TOKENS)
    model.model.layers[1].self_attn.is_causal = False
    with pytest.raises(cp.UnsupportedModelError, match="sees later ones"):
        cp.score_heads(model, TOKENS)


def test_a_model_whose_logits_alone_see_later_positions_is_refused():
    model = tiny("llama")

    def forward(**given):
        output = type(model).forward(model, **given)
        output.logits = output.logits - output.logits.mean(1, keepdim=True)
        return output

    model.forward = forward
    with pytest.raises(cp.UnsupportedModelError, match="sees later ones"):
        cp.ablate_heads(model, "L0H0", TOKENS)


def test_a_forward_method_that_is_replaced_by_one_that_sees_ahead_is_refused():
    model = tiny("llama", "eager")
    cp.score_heads(model, TOKENS)
    attention = model.model.layers[0].self_attn
    attention.forward = lambda *a, **k: type(attention).forward(
        attention, *a, **k | {"attention_mask": None}
    )
    with pytest.raises(cp.UnsupportedModelError, match="sees later ones"):
        cp.score_heads(model, TOKENS)


def test_an_ablation_whose_site_never_runs_is_an_error():
    model = tiny("llama")
    layer = model.model.layers[1]
    layer.forward = lambda x, **k: x if x.shape[1] > 10 else type(layer).forward(layer, x, **k)
    with pytest.raises(cp.UnsupportedModelError, match="never ran"):
        cp.ablate_heads(model, "L1H0", TOKENS, method="zero")
    with pytest.raises(cp.InputError, match="never ran"), cp.ablated(model, "L1H0", method="zero"):
        model(TOKENS)


@pytest.mark.parametrize("name", ["q_proj", "v_proj", ""])
def test_a_users_hook_that_takes_a_softmax_changes_no_score(name):
    model = tiny("llama", "eager")
    expected, seen = reference.scores(model, TOKENS), []

    def hook(module, args, output):
        x = output if name else output[0]
        seen.append((x @ x.mT).softmax(-1) @ x)

    model.model.layers[0].self_attn.get_submodule(name).register_forward_hook(hook)
    assert_scores(cp.score_heads(model, TOKENS), expected)
    with cp.attach(model, scores := cp.HeadScores()):
        model(TOKENS)
    assert_scores(scores.table(), expected)
    assert len(seen) == 2
