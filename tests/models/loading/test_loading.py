import json

import pytest
import safetensors.torch
import torch
from builders import random_ids, random_toy, tiny, toy_parts

import circuit_probe as cp

TOKENS = random_ids(2, 12)


def classic_folder(folder, **changes):
    """The layout and field names of the published toys. Each step has weights of its own."""
    (folder / "checkpoints").mkdir(parents=True)
    for seed, name in enumerate(["model_final", "checkpoints/model_5", "checkpoints/model_50"]):
        state, config = toy_parts(seed=seed)
        state |= {"blocks.0.attn.mask": torch.ones(64, 64).tril().bool()}
        torch.save(state | {"blocks.0.attn.IGNORE": torch.tensor(-1e5)}, folder / f"{name}.pth")
    del config["positional_embedding_type"]
    config["normalization"] = config.pop("normalization_type")
    training = {"lr_hidden": 2e-3, "betas": [0.9, 0.99], "use_bfloat16_matmul": True, "d_mlp": 64}
    (folder / "config.json").write_text(json.dumps(config | training | changes))
    return folder


def assert_same(model, other):
    torch.testing.assert_close(model(TOKENS), other(TOKENS), rtol=0, atol=0)


def test_a_classic_folder_gives_its_final_weights_or_a_step(tmp_path):
    folder = classic_folder(tmp_path)
    assert_same(cp.load(folder), random_toy(seed=0))
    assert_same(cp.load(str(folder), step=5), random_toy(seed=1))
    assert_same(cp.load(folder / "checkpoints" / "model_50.pth"), random_toy(seed=2))
    with pytest.raises(cp.InputError, match="steps are 5, 50"):
        cp.load(folder, step=6)


def test_shortformer_pos_is_read(tmp_path):
    folder = classic_folder(tmp_path, shortformer_pos=True)
    assert_same(cp.load(folder), random_toy(positions="shortformer"))


def test_a_toy_name_is_found_in_the_hub_cache(hub_cache):
    classic_folder(hub_cache("NeelNanda/Attn_Only_2L512W_C4_Code", "main", "a" * 40))
    assert_same(cp.load("attn-only-2l"), random_toy(seed=0))
    assert_same(cp.load("attn-only-2l", step=50), random_toy(seed=2))
    assert cp.score_heads("attn-only-2l").attrs["revision"] == "a" * 40


@pytest.mark.filterwarnings("ignore:Cannot load the tokenizer")
def test_a_step_of_a_hub_model_is_a_revision(hub_cache):
    early = tiny("gpt_neox")
    early.save_pretrained(hub_cache("some/model", "step512", "b" * 40))
    tiny("gpt2").save_pretrained(hub_cache("some/model", "main", "c" * 40))
    model = cp.load("some/model", step=512)
    torch.testing.assert_close(model(TOKENS).logits, early(TOKENS).logits)
    assert cp.score_heads(model).attrs["revision"] == "b" * 40
    with pytest.raises(cp.InputError, match="revision step7"):
        cp.load("some/model", step=7)


@pytest.mark.parametrize("field", ["normalization_type", "positional_embedding_type"])
def test_a_bare_state_dict_needs_what_weights_cannot_tell(field):
    state, config = toy_parts()
    del config[field]
    with pytest.raises(cp.InputError, match=field):
        cp.load(state, config=config)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attn_scores_soft_cap": 30.0}, "attn_scores_soft_cap"),
        ({"attention_dir": "bidirectional"}, "attention_dir"),
        ({"n_key_value_heads": 1}, "n_key_value_heads"),
        ({"use_yarn_rope": True}, "use_yarn_rope"),
        ({"use_NTK_by_parts_rope": True}, "use_NTK_by_parts_rope"),
        ({"positional_embedding_type": "alibi"}, "alibi"),
        ({"attn_only": False}, "attn_only"),
        ({"use_atn_scale": False}, "Is it 'use_attn_scale'"),
        ({"n_layers": 10**9}, r"model_final.pth has no tensor blocks\.2.*n_layers=1000000000"),
        ({"normalization_type": "LNPre"}, "disagree"),
        ({"n_layers": 1}, r"tensor blocks\.1"),
        ({"d_vocab": 10**6}, r"embed\.W_E is .*\(50, 16\)"),
        ({"d_model": 10**12}, "d_model over the limit"),
        ({"EPS ": 0.1}, "Is it 'eps'"),
        ({"tokenizer_name": 3}, "tokenizer_name"),
        ({"positional_embedding_type": "rotery"}, "Did you mean 'rotary'"),
        ({"n_ctx": "64"}, "config.json: n_ctx"),
        ({"normalization": "LNPre"}, "no place for"),
        ({"use_local_attn": True, "window_size": 3, "attn_types": ["local"] * 2}, "mask"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, change, message):
    with pytest.raises(cp.InputError, match=message):
        cp.load(classic_folder(tmp_path, **change))


def test_a_truncated_checkpoint_is_named(tmp_path):
    cp.save(random_toy(), tmp_path / "ours")
    tiny("gpt2").save_pretrained(tmp_path / "theirs")
    classic_folder(tmp_path / "classic")
    for path in [*tmp_path.glob("*/model.safetensors"), tmp_path / "classic/model_final.pth"]:
        path.write_bytes(path.read_bytes()[:-200])
        with pytest.raises(cp.InputError, match=str(path.parent)):
            cp.load(path.parent)


def test_a_transformers_checkpoint_is_never_filled_in_at_random(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    state, name = safetensors.torch.load_file(tmp_path / "model.safetensors"), "model.norm.weight"
    state = {key: value.clone() for key, value in state.items() if key != name}
    for broken in (state, state | {name: torch.ones(3)}):
        safetensors.torch.save_file(broken, tmp_path / "model.safetensors", {"format": "pt"})
        with pytest.raises(cp.InputError, match=name):
            cp.load(tmp_path)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_transformers_config_with_a_billion_layers_is_refused_at_once(tmp_path, family):
    tiny(family).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("layer_types", None)
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 10**9}))
    with pytest.raises(cp.InputError, match="config.json.*num_hidden_layers"):
        cp.load(tmp_path)


def test_a_pickled_object_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return (open, (str(tmp_path / "ran"), "w"))

    torch.save({"embed.W_E": Trap()}, tmp_path / "model.pth")
    with pytest.raises(cp.InputError, match="state_dict"):
        cp.load(tmp_path / "model.pth", config=toy_parts()[1])
    assert not (tmp_path / "ran").exists()


def test_a_saved_model_keeps_its_weights_tokenizer_and_frequencies(tmp_path):
    model = cp.load("toy-1l")
    cp.save(model, tmp_path)
    again = cp.load(tmp_path)
    assert torch.equal(again("def f(x): 中"), model("def f(x): 中"))
    assert torch.equal(again.token_frequencies, model.token_frequencies)
    assert json.loads((tmp_path / "config.json").read_text())["bos_token_id"] == 0
    cp.save(random_toy(), tmp_path)
    assert cp.load(tmp_path).tokenizer is None and cp.load(tmp_path).token_frequencies is None


def test_a_failed_save_leaves_the_earlier_model(tmp_path, monkeypatch):
    cp.save(random_toy(seed=1), tmp_path)

    def full(path, data):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(type(tmp_path), "write_bytes", full)
        cp.save(random_toy(3), tmp_path)
    assert_same(cp.load(tmp_path), random_toy(seed=1))


def test_save_does_not_overwrite_another_kind_of_model(tmp_path):
    tiny("gpt2").save_pretrained(tmp_path)
    with pytest.raises(cp.InputError, match="another model"):
        cp.save(random_toy(), tmp_path)


def test_loading_leaves_the_random_state_and_a_live_model_alone(tmp_path):
    live = tiny("gpt2").half().train()
    live.save_pretrained(tmp_path)
    state = torch.get_rng_state()
    assert cp.load(live) is live and live.training and live.dtype == torch.float16
    assert cp.load(tmp_path).dtype == torch.float32 and not cp.load("wired-2l").training
    assert torch.equal(torch.get_rng_state(), state)


def test_a_config_given_by_hand_keeps_a_folders_tokenizer(tmp_path, wired):
    cp.save(wired, tmp_path)
    model = cp.load(tmp_path, config=wired.cfg.to_dict() | {"bos_token_id": None})
    assert model.to_str_tokens("a") == ["<|BOS|>", "a"]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("~nouser/x", {}, "unknown user"),
        ("wired-2l", {"tokenizer": "~nouser/x"}, "unknown user"),
        ("wired-2l", {"device": "meta"}, "holds no numbers"),
        ("toy2l", {}, "Did you mean 'toy-2l'"),
        ("attn-only2l", {}, "Did you mean 'attn-only-2l'"),
        ("gtp2", {}, "Did you mean 'gpt2'"),
        ("some/modle", {}, "Did you mean 'some/model'"),
        ("./runs/secnod", {}, "Did you mean 'runs/second'"),
    ],
)
def test_a_wrong_name_is_explained(hub_cache, tmp_path, monkeypatch, source, options, message):
    hub_cache("some/model", "main", "c" * 40).mkdir(parents=True)
    (tmp_path / "runs" / "second").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(cp.InputError, match=message):
        cp.load(source, **options)


def test_a_tokenizer_too_large_for_the_model_is_not_used():
    model = tiny("gpt2", name_or_path="gpt2")
    with (
        pytest.warns(UserWarning, match="60 ids"),
        pytest.raises(cp.InputError, match="tokenizer="),
    ):
        cp.score_heads(model, "!!")


def test_tutorial_code_runs_on_our_model(wired):
    assert wired.to_str_tokens("a b") == ["<|BOS|>", "a", " ", "b"]
    assert wired.to_string(wired.to_single_token("q")) == "q"
    assert wired.QK.shape == wired.OV.shape == (2, 4, wired.cfg.d_model, wired.cfg.d_model)
    with pytest.raises(cp.InputError, match="use_attn_result"):
        wired.add_hook("blocks.0.attn.hook_result", print)
    wired.cfg.use_attn_result = True
    _, cache = wired.run_with_cache("abab", remove_batch_dim=True)
    assert cache["pattern", 0][0, 3, 2] > 0.99
    torch.testing.assert_close(cache["result", 1].sum(1), cache["attn_out", 1])


def test_one_file_of_a_transformers_model_asks_for_its_folder(tmp_path):
    tiny("gpt2").save_pretrained(tmp_path)
    for name in ("model.safetensors", "config.json"):
        with pytest.raises(cp.InputError, match="Pass its folder"):
            cp.load(tmp_path / name)


@pytest.mark.parametrize(
    ("files", "given", "call"),
    [
        (["circuit.json"], "circuit.json", "cp.read_circuit"),
        (["scores.csv"], "scores.csv", "cp.read_table"),
        (["activations.json", "00000.safetensors"], "", "cp.read_activations"),
        (["cfg.json", "sae.safetensors"], "", "cp.with_features"),
    ],
)
def test_what_is_not_a_model_is_sent_to_the_call_that_opens_it(tmp_path, files, given, call):
    for name in files:
        (tmp_path / name).write_text("{}")
    with pytest.raises(cp.InputError, match=f"is not a model.*{call}"):
        cp.load(tmp_path / given)
