"""Where `cp.load` puts a model's weights, in what type, and which revision they are."""

import gc
import tempfile
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from builders import random_ids, tiny, toy_parts

import circuit_probe as cp

IDS = random_ids(2, 9)
BEST = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"


@pytest.fixture
def half(tmp_path):
    tiny("llama").bfloat16().save_pretrained(tmp_path / "half")
    return tmp_path / "half"


def assert_same_scores(found, expected):
    pd.testing.assert_frame_equal(*(cp.score_heads(m, IDS) for m in (found, expected)), atol=1e-5)


def test_auto_keeps_the_stored_type_and_still_computes_in_float32(half):
    default, kept = cp.load(half), cp.load(half, dtype="auto")
    assert (default.dtype, kept.dtype) == (torch.float32, torch.bfloat16)
    by_name = cp.score_heads(half, IDS, dtype="auto")
    pd.testing.assert_frame_equal(by_name, cp.score_heads(default, IDS), atol=1e-6)
    assert by_name.attrs["dtype"] == "float32"


def test_auto_applies_to_an_attention_only_model_too():
    state, config = toy_parts()
    state = {name: weight.half() for name, weight in state.items()}
    kept = cp.load(state, config=config, dtype="auto", device="auto")
    assert (kept.W_E.dtype, kept.W_E.device.type) == (torch.float16, BEST)
    assert cp.load(state, config=config).W_E.dtype == torch.float32


def test_the_automatic_device_is_the_best_that_there_is(half):
    model = cp.load(half, device="auto")
    assert model.device.type == BEST
    assert_same_scores(model, cp.load(half))


def test_a_device_map_can_leave_a_layer_on_the_disk(half, tmp_path, monkeypatch):
    (spill := tmp_path / "spill").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spill))
    names = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"]
    places = dict.fromkeys(names, "cpu") | {"model.layers.1": "disk"}
    model = cp.load(half, device_map=places, dtype="auto")
    assert next(model.model.layers[1].parameters()).is_meta
    assert_same_scores(model, cp.load(half))
    pd.testing.assert_frame_equal(cp.copying_scores(model), cp.copying_scores(half), atol=1e-5)
    del model
    gc.collect()
    assert not list(Path(spill).glob("circuit-probe-*"))


def test_a_placement_that_cannot_apply_is_refused(half):
    with pytest.raises(cp.InputError, match="Give only one"):
        cp.load(half, device="cpu", device_map="auto")
    with pytest.raises(cp.InputError, match="takes device="):
        cp.load("toy-2l", device_map="auto")
    with pytest.raises(cp.InputError, match="device_map"):
        cp.load(half, device_map="evenly")


def test_a_live_models_revision_is_the_snapshot_that_has_its_weights(hub_cache):
    early, late = tiny("gpt2"), tiny("gpt2")
    for weight in late.parameters():
        weight.data += 0.01
    early.save_pretrained(hub_cache("us/model", "step1", "b" * 40))
    late.save_pretrained(hub_cache("us/model", "main", "c" * 40))

    def revision(model):
        return cp.score_heads(model, IDS, tokenizer=None).attrs["revision"]

    live = transformers.AutoModelForCausalLM.from_pretrained
    assert revision(live("us/model", revision="step1")) == "b" * 40
    assert revision(live("us/model")) == "c" * 40
    other = tiny("gpt2", n_inner=8)
    other.config.name_or_path = "us/model"
    assert revision(other) is None
