import shutil
import sys

import peft
import pytest
import safetensors.torch
import torch
from builders import random_ids, tiny

import circuit_probe as cp

TOKENS = random_ids(2, 12)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def adapt(folder, family="llama", targets=("q_proj", "v_proj"), rows=60, **options):
    """Save a base and an adapter that changes it, and give the adapted model."""
    tiny(family).save_pretrained(folder / "base")
    base = cp.load(folder / "base")
    base.resize_token_embeddings(rows, mean_resizing=False)
    config = peft.LoraConfig(r=2, target_modules=list(targets), task_type="CAUSAL_LM", **options)
    model, generator = peft.get_peft_model(base, config).eval(), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder / "adapter", save_embedding_layers=rows != 60)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True, "modules_to_save": ["lm_head"]},
        {"rows": 64},
        {"family": "gpt2", "targets": ["c_attn", "lm_head"]},
        {"family": "gpt2", "targets": ["wte"]},
    ],
)
def test_an_adapters_folder_computes_what_peft_does(tmp_path, options):
    expected = adapt(tmp_path, **options)(TOKENS).logits
    model = cp.load(tmp_path / "adapter")
    torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
    assert cp.score_heads(model, TOKENS).attrs["model"] == str(tmp_path / "adapter")


def test_a_small_adapter_is_not_rounded_away_in_half_precision(tmp_path):
    adapted = adapt(tmp_path, lora_alpha=0.01)
    for name, weight in adapted.named_parameters():
        weight.data = weight.data if "lora_" in name else weight.data.bfloat16().float()
    found = cp.token_losses(cp.load(tmp_path / "adapter", dtype="bfloat16"), TOKENS)["loss"]
    expected = torch.nn.functional.cross_entropy(
        adapted(TOKENS).logits[:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten(), reduction="none"
    )
    assert found.dropna().tolist() == pytest.approx(expected.tolist(), abs=2e-4)


def test_an_adapter_loads_from_the_hub_and_from_a_trainers_folder(tmp_path, hub_cache):
    expected = adapt(tmp_path)(TOKENS).logits
    shutil.copytree(tmp_path / "adapter", hub_cache("some/adapter"))
    shutil.copytree(tmp_path / "adapter", tmp_path / "run" / "checkpoint-3")
    for model in (cp.load("some/adapter"), cp.load(tmp_path / "run", step=3)):
        torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_sweep_scores_an_adapter_anew_when_its_base_changes(tmp_path):
    def computed():
        table = cp.sweep(tmp_path / "adapter", tmp_path / "out", n_sequences=2)
        return table.attrs["jobs"]["computed"]

    adapt(tmp_path)
    assert (computed(), computed()) == (1, 0)
    tiny("llama", rms_norm_eps=0.1).save_pretrained(tmp_path / "base")
    assert computed() == 1


def test_what_an_adapter_lacks_is_named(tmp_path, monkeypatch):
    adapt(tmp_path)
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    state = {name: value.clone() for name, value in safetensors.torch.load_file(file).items()}
    first = min(state)
    for broken, message in (
        ({name: state[name] for name in state.keys() - {first}}, f"no tensor {first}"),
        (state | {first.replace(".0.", ".7."): state[first].clone()}, "an unknown tensor"),
    ):
        safetensors.torch.save_file(broken, file)
        with pytest.raises(cp.InputError, match=message):
            cp.load(file.parent)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(cp.InputError, match="pip install peft"):
        cp.load(file.parent)
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(cp.InputError, match="base_model_name_or_path"):
        cp.load(file.parent)


def test_a_learned_prompt_is_refused(tmp_path):
    tiny("gpt2").save_pretrained(tmp_path / "base")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(cp.load(tmp_path / "base"), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(cp.UnsupportedModelError, match="PROMPT_TUNING"):
        cp.load(tmp_path / "adapter")
