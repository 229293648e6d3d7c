"""Checkpoints as training scripts save them."""

import argparse
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from builders import random_ids, random_toy, tiny, toy_parts

import circuit_probe as cp

TOKENS = random_ids(2, 12)


@pytest.mark.parametrize("bias", ["b_U", "b_K", "b_O"])
def test_a_kind_of_bias_that_is_nowhere_is_zero(bias):
    state, config = toy_parts()
    zeroed = {name: value * (not name.endswith(bias)) for name, value in state.items()}
    without = {name: value for name, value in state.items() if not name.endswith(bias)}
    assert torch.equal(
        cp.load(without, config=config)(TOKENS), cp.load(zeroed, config=config)(TOKENS)
    )


@pytest.mark.parametrize("name", ["blocks.1.attn.b_Q", "ln_final.b", "unembed.W_U"])
def test_any_other_missing_tensor_is_refused(name):
    state, config = toy_parts()
    del state[name]
    with pytest.raises(cp.InputError, match=f"no tensor {name}"):
        cp.load(state, config=config)


def test_the_names_that_wrappers_add_are_dropped():
    model, config, holder = random_toy(), toy_parts()[1], torch.nn.Module()
    holder.net, by_block = model, random_toy()
    by_block.blocks[1] = torch.compile(by_block.blocks[1], backend="eager")
    compiled = torch.compile(model, backend="eager")
    parallel = torch.nn.ModuleDict({"module": compiled})
    for wrapper in (compiled, parallel, holder, by_block):
        state = wrapper.state_dict()
        assert state.keys() != model.state_dict().keys()
        assert torch.equal(cp.load(state, config=config)(TOKENS), model(TOKENS))


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_they_are_dropped_in_a_transformers_folder_too(tmp_path, family, prefix):
    model = tiny(family)
    model.save_pretrained(tmp_path)
    state = {prefix + name: value.clone() for name, value in model.state_dict().items()}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(cp.load(tmp_path)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize(
    "pack",
    [
        lambda state, config: {"model": state, "config": config, "step": 7},
        lambda state, config: {"state_dict": state, "hyper_parameters": {"cfg": config}},
        lambda state, config: {"model": state, "model_args": config, "config": {"lr": 0.1}},
        lambda state, config: {"model_state_dict": state, "cfg": argparse.Namespace(**config)},
        lambda state, config: state | {"cfg": config},
    ],
)
def test_a_file_with_its_own_config_loads_with_the_tokenizer_beside_it(tmp_path, wired, pack):
    config = wired.cfg.to_dict() | {"dtype": torch.float32, "device": torch.device("cpu")}
    config["attn_scale"] = np.float64(config["attn_scale"])
    torch.save(pack(wired.state_dict(), config), tmp_path / "model.pt")
    torch.save({}, tmp_path / "optimizer.pt")
    wired.tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    for source in (tmp_path, tmp_path / "model.pt"):
        model = cp.load(source)
        assert model.to_str_tokens("a") == ["<|BOS|>", "a"]
        assert torch.equal(model("a b a"), wired("a b a"))


def test_a_bos_that_nothing_names_is_not_guessed(tmp_path, wired):
    config = wired.cfg.to_dict() | {"bos_token_id": None}
    torch.save({"model": wired.state_dict(), "config": config}, tmp_path / "model.pt")
    wired.tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(cp.InputError, match="bos_token_id.*default_prepend_bos"):
        cp.load(tmp_path)
    model = cp.load(tmp_path, config=config | {"default_prepend_bos": False})
    assert model.to_str_tokens("a") == ["a"]


def test_a_toy_cuts_text_only_when_asked(wired):
    assert wired.to_tokens("a" * 600, truncate=True).shape == (1, 512)
    with pytest.raises(cp.InputError, match="601 tokens, but the context is 512"):
        wired(wired.to_tokens("a" * 600))


def test_a_files_own_config_must_agree_with_its_folders(tmp_path):
    state, config = toy_parts(positions="shortformer")
    torch.save({"model": state, "config": config}, tmp_path / "model.pt")
    (tmp_path / "config.json").write_text(json.dumps({"lr": 0.1}))
    assert cp.load(tmp_path).cfg.positional_embedding_type == "shortformer"
    (tmp_path / "config.json").write_text(json.dumps(toy_parts()[1]))
    with pytest.raises(cp.InputError, match="'standard' here, but 'shortformer'"):
        cp.load(tmp_path)


def test_a_trainers_folder_gives_a_step_and_a_sweep_takes_all(tmp_path, wired):
    import transformers

    run, model, rows = tmp_path / "run", tiny("gpt2"), random_ids(4, 8)
    arguments = transformers.TrainingArguments(
        run, max_steps=2, save_steps=1, learning_rate=0.1, use_cpu=True, report_to=[]
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    with torch.random.fork_rng(devices=[]):
        transformers.Trainer(model, arguments, train_dataset=data).train()
    expected = model.eval()(TOKENS).logits
    torch.testing.assert_close(cp.load(run, step=2)(TOKENS).logits, expected)
    assert not torch.allclose(cp.load(run, step=1)(TOKENS).logits, expected)
    for step in (None, 3):
        with pytest.raises(cp.InputError, match="steps are 1, 2"):
            cp.load(run, step=step)

    model.save_pretrained(run)
    torch.testing.assert_close(cp.load(run)(TOKENS).logits, expected)
    table = cp.sweep(run, tmp_path / "out", n_sequences=2)
    assert set(table["step"]) == {1, 2}
    scores = cp.score_heads(model, n_sequences=2)["induction"].tolist()
    assert table.query("step == 2")["induction"].tolist() == pytest.approx(scores, abs=1e-6)


def test_a_checkpoint_without_a_tokenizer_takes_its_runs(tmp_path, wired):
    model = tiny("gpt2")
    model.resize_token_embeddings(len(wired.tokenizer), mean_resizing=False)
    model.save_pretrained(tmp_path / "checkpoint-5")
    wired.tokenizer.save_pretrained(tmp_path)
    table = cp.score_heads(cp.load(tmp_path, step=5), "abab")
    assert table.equals(cp.score_heads(model, "abab", tokenizer=wired.tokenizer))
    assert table.attrs["revision"] == "step5"
