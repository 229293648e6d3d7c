"""Comparing two models, against plain forward passes and models changed in one known place."""

from pathlib import Path

import numpy as np
import pandas as pd
import peft
import pytest
import torch
from builders import letters, tiny
from chat_templates import chat, chat_model
from planted import drawn

import circuit_probe as cp

SAMPLES = Path(__file__).parents[2] / "formats" / "directions"
PROMPTS = drawn(4, 1, 60)


def changed(model, part):
    for weight in model.get_submodule(part).parameters():
        weight.data *= 1.3
    return model


@torch.no_grad()
def divergences(first, second, ids):
    p, q = (model(torch.tensor([ids])).logits[0].log_softmax(1) for model in (second, first))
    return (p.exp() * (p - q)).sum(1)


def test_one_changed_mlp_is_located():
    base, tuned = (tiny("lfm2") for _ in range(2))
    found = cp.compare_models(base, changed(tuned, "model.layers.1.feed_forward"), PROMPTS)
    parts = found.parts.set_index("label")
    assert parts.loc[["MLP0", "MLP1"], "effect"].tolist() == pytest.approx([0, 1], abs=1e-4)
    assert parts["difference"]["MLP0"] == 0 and "largest for MLP1 (1.00)" in found.sentences()[-1]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_tokens_and_parts_equal_plain_hooks(batch_size):
    base, tuned = tiny("llama"), changed(tiny("llama"), "model.layers")
    found = cp.compare_models(base, tuned, PROMPTS, batch_size=batch_size)
    plain = torch.cat([divergences(base, tuned, ids) for ids in PROMPTS])
    np.testing.assert_allclose(found.tokens["kl"], plain, atol=1e-5)
    choices = [tuned(torch.tensor([ids])).logits[0].argmax(1) for ids in PROMPTS]
    assert found.tokens["second_choice_id"].tolist() == torch.cat(choices).tolist()

    ours, theirs = [], []
    tuned.model.layers[1].mlp.register_forward_hook(lambda *x: theirs.append(x[2][0]))
    base.model.layers[1].mlp.register_forward_hook(
        lambda *x: ours.append(x[2][0]) or theirs[-1][None]
    )
    patched = torch.cat([divergences(base, tuned, ids) for ids in PROMPTS])
    x, y = torch.cat(ours), torch.cat(theirs)
    distance = (2 * (x - y).norm(dim=1) / (x.norm(dim=1) + y.norm(dim=1))).mean()
    expected = [float(distance), float(1 - patched.sum() / plain.sum())]
    assert found.parts.loc[1, ["difference", "effect"]].tolist() == pytest.approx(
        expected, abs=1e-4
    )


def test_a_lora_adapter_is_compared_with_itself_off_and_is_located():
    lora = peft.LoraConfig(
        target_modules=["o_proj"], layers_to_transform=[1], init_lora_weights=False
    )
    tuned = peft.get_peft_model(tiny("llama"), lora)
    found = cp.compare_models(tuned.get_base_model(), tuned, PROMPTS, site="attention")
    plain = torch.cat([divergences(tiny("llama"), tuned, ids) for ids in PROMPTS])
    np.testing.assert_allclose(found.tokens["kl"], plain, atol=1e-5)
    assert found.parts["effect"].tolist() == pytest.approx([0, 1], abs=1e-4)
    assert found.attrs["model"].endswith("with its adapter off")
    tuned.merge_adapter()
    for first in (tuned, tuned.get_base_model()):
        with pytest.raises(cp.InputError, match="compared with itself"):
            cp.compare_models(first, tuned, PROMPTS)


def test_a_chat_counts_the_predictions_of_its_assistants_tokens():
    base, tuned = chat_model(), changed(chat_model(), "model.layers.0.mlp")
    base.tokenizer.chat_template = None
    found = cp.compare_models(base, tuned, [chat("Name the user", "Paris Rome"), chat("cat")])
    answered, asked = (rows for _, rows in found.tokens.groupby("prompt_index"))
    assert answered["counted"].tolist() == [*(answered["role"][1:] == "assistant"), False]
    assert answered["counted"].any() and asked["counted"].tolist()[-2:] == [False, True]
    assert f"{found.tokens.query('counted')['kl'].mean():.3g}" in found.sentences()[0]


def test_models_of_other_shapes_or_of_the_same_weights_have_no_parts():
    other = cp.compare_models(tiny("llama"), tiny("lfm2"), PROMPTS)
    assert other.parts.empty and "different shapes" in str(other) and other.tokens["kl"].all()
    same = cp.compare_models(tiny("llama"), tiny("llama"), PROMPTS)
    assert same.parts.empty and "predict the same" in str(same)


def test_tokenizers_that_differ_are_refused():
    base = chat_model()
    base.tokenizer = letters()
    with pytest.raises(cp.InputError, match="The tokenizers differ: the id"):
        cp.compare_models(base, chat_model(), "cat")


def test_it_is_stored_and_drawn(tmp_path):
    found = cp.compare_models(tiny("llama"), changed(tiny("llama"), "model.layers.1.mlp"), PROMPTS)
    cp.export(found, tmp_path / "c.json")
    stored = cp.read_circuit(tmp_path / "c.json")
    pd.testing.assert_frame_equal(stored.tokens, found.tokens)
    assert str(stored) == str(found) and cp.plot(stored).axes and cp.plot(stored.parts).axes
    assert "MLP1 (1.00)" in cp.read_circuit(SAMPLES / "comparison_v2.json").sentences()[-1]


def test_an_edit_of_the_second_models_last_token_never_lands_on_padding():
    with cp.edited(second := tiny("llama"), cp.Edit("MLP0", scale=0, positions=-1)):
        tokens = cp.compare_models(tiny("llama"), second, PROMPTS, site=None).tokens
    ends = [index == len(ids) - 1 for ids in PROMPTS for index in range(len(ids))]
    assert (tokens["kl"] > 1e-4).tolist() == ends


def test_a_prediction_of_tokens_that_the_first_lacks_has_no_divergence():
    base, tuned = chat_model(), chat_model()
    tuned.resize_token_embeddings(420, mean_resizing=False)
    with torch.no_grad():
        ids = tuned.tokenizer("cat dog", return_tensors="pt").input_ids
        last = tuned.model(ids).last_hidden_state[0]
        tuned.lm_head.weight[416:] = torch.linalg.pinv(last) @ (100 * torch.eye(len(last))[-1] - 50)
    found = cp.compare_models(base, tuned, ids, site=None)
    assert found.tokens["kl"].isna().tolist() == [False] * (len(last) - 1) + [True]
    assert "leaves out 1 prediction in which" in found.sentences()[1]
    assert cp.compare_models(tuned, base, ids, site=None).tokens["kl"].iloc[-1] > 10
