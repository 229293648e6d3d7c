"""Models as people hold them: adapted, wrapped, offloaded, cut down or in half precision."""

import copy

import accelerate
import numpy as np
import pandas as pd
import peft
import pytest
import reference
import torch
import transformers
from builders import random_ids, tiny, tiny_bridge
from every_analysis import TASK
from reference import assert_scores

import circuit_probe as cp
from circuit_probe.models.hooks.changes import has_hooks

TOKENS = random_ids(2, 14)


def with_lora(family, **options):
    torch.manual_seed(0)
    options = {"r": 2, "target_modules": "all-linear", "fan_in_fan_out": family == "gpt2"} | options
    return peft.get_peft_model(tiny(family), peft.LoraConfig(init_lora_weights=False, **options))


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found, expected, atol=2e-4, rtol=1e-4)


def read_all(model):
    return [
        cp.score_heads(model, TOKENS),
        cp.copying_scores(model, embedding="effective"),
        cp.composition_scores(model),
        cp.attribute_logits(model, TOKENS, 3),
    ]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "v_proj", "lm_head"]}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_lora_model_reads_as_the_merged_model(family, options):
    model = with_lora(family, **options)
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    found = read_all(model)
    assert not np.allclose(found[1]["copying"], cp.copying_scores(tiny(family))["copying"], 0.01)
    for table, expected in zip(found, read_all(model.eval().merge_and_unload()), strict=True):
        assert_same(table, expected)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_lora_model_has_the_merged_models_neurons(dora):
    model = with_lora("llama", use_dora=dora)
    found = cp.patch(model, TASK, "neuron", method="gradient")
    assert_same(found, cp.patch(model.eval().merge_and_unload(), TASK, "neuron", method="gradient"))


def test_a_disabled_adapter_reads_as_the_base_model():
    model = with_lora("llama")
    cp.copying_scores(model)
    with model.disable_adapter():
        assert_same(cp.copying_scores(model), cp.copying_scores(tiny("llama")))


def test_prompt_tuning_is_refused_and_its_advice_works():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(tiny("llama"), config)
    with pytest.raises(cp.UnsupportedModelError, match="get_base_model"):
        cp.score_heads(model, TOKENS)
    assert_same(
        cp.score_heads(model.get_base_model(), TOKENS), cp.score_heads(tiny("llama"), TOKENS)
    )


@pytest.mark.parametrize("family", ["phi", "bloom"])
def test_a_bridge_has_the_parts_of_the_model_inside_it(family, tmp_path):
    """Its hook points pass tensors on, which does not make them parts of a parallel MLP."""
    bridge, model = tiny_bridge(family, tmp_path), tiny(family)
    assert_same(*(cp.attribute_logits(each, TOKENS, 3) for each in (bridge, model)))
    assert_same(*(cp.patch_paths(each, TASK, "MLP1") for each in (bridge, model)))
    assert not has_hooks(bridge.modules()), "Its own hooks would turn off padding."


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


WRAPPERS = {
    "peft": lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])),
    "parallel": torch.nn.DataParallel,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "compiled in place": compiled_in_place,
    "all three": lambda m: torch.nn.DataParallel(WRAPPERS["compiled"](WRAPPERS["peft"](m))),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapped_model_is_scored_watched_and_ablated(kind):
    plain, scores = tiny("llama"), cp.HeadScores()
    model = WRAPPERS[kind](tiny("llama"))
    assert_same(cp.score_heads(model, TOKENS), cp.score_heads(plain, TOKENS))
    plain.model.layers[0].self_attn.o_proj.weight.data[:, 8:16] = 0
    with cp.attach(model, scores), cp.ablated(model, "L0H1", method="zero"):
        torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits)
    assert_scores(scores.table(), cp.score_heads(plain, TOKENS))


def test_a_forward_method_that_was_compiled_is_still_read():
    model = tiny("gpt2")
    expected, graphs = cp.score_heads(model, TOKENS), []
    model.forward = torch.compile(model.forward, backend=lambda g, _: graphs.append(g) or g.forward)
    assert_same(cp.score_heads(model, TOKENS), expected)
    with cp.attach(model, scores := cp.HeadScores()):
        model(TOKENS)
    assert_scores(scores.table(), expected)
    assert not graphs


def test_a_model_that_a_compiled_function_calls_is_ablated():
    model, expected = tiny("llama"), tiny("llama")
    expected.model.layers[0].self_attn.o_proj.weight.data[:, 8:16] = 0
    step = torch.compile(lambda ids: model(ids).logits, backend=lambda *_: pytest.fail("Compiled."))
    with cp.ablated(model, "L0H1", method="zero"):
        torch.testing.assert_close(step(TOKENS), expected(TOKENS).logits)


@pytest.mark.parametrize("where", ["disk", "cpu"])
def test_an_offloaded_bfloat16_model_is_read_in_float32_and_unchanged(tmp_path, where):
    model = tiny("llama").bfloat16()
    whole, before = copy.deepcopy(model).float(), model(TOKENS).logits
    if where == "cpu":
        accelerate.cpu_offload(model, torch.device("cpu"))
    else:
        places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm"], "cpu")
        places |= {"model.layers.0": "cpu", "model.layers.1": "disk", "lm_head": "disk"}
        accelerate.dispatch_model(model, places, offload_dir=tmp_path)
    for found, expected in zip(read_all(model), read_all(whole), strict=True):
        assert_same(found, expected)
    assert torch.equal(model(TOKENS).logits, before)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_model_with_a_block_deleted_is_scored_as_it_is(family):
    model = tiny(family, "eager")
    cp.score_heads(model, TOKENS)
    del (model.transformer.h if family == "gpt2" else model.model.layers)[0]
    model.config.use_cache = False
    table = cp.score_heads(model, TOKENS)
    assert set(table["layer"]) == {0}
    assert_scores(table, reference.scores(model, TOKENS))
    total = cp.attribute_logits(model, TOKENS[0], 3)["logit"].sum()
    assert total == pytest.approx(model(TOKENS).logits[0, -1, 3].item(), abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_was_built_under_inference_mode_is_read_inside_and_outside_it(dtype):
    expected = read_all(tiny("gpt2").to(dtype).float())
    with torch.inference_mode():
        model = tiny("gpt2").to(dtype)
        inside = read_all(model)
        assert torch.is_inference_mode_enabled() and not torch.is_grad_enabled()
    assert torch.is_grad_enabled()
    for found, wanted in zip(inside + read_all(model), expected * 2, strict=True):
        assert_same(found, wanted)


def test_gemma_3n_is_scored_in_bfloat16():
    sizes = dict.fromkeys(["head_dim", "hidden_size_per_layer_input", "laurel_rank"], 8)
    sizes |= dict.fromkeys(["vocab_size", "vocab_size_per_layer_input", "hidden_size"], 32)
    sizes |= dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 2)
    config = transformers.Gemma3nTextConfig(
        **sizes,
        intermediate_size=16,
        num_kv_shared_layers=0,
        activation_sparsity_pattern=[0.0] * 2,
        layer_types=["sliding_attention", "full_attention"],
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    table = cp.score_heads(model.bfloat16().eval(), TOKENS)
    assert model.dtype == torch.bfloat16
    assert_scores(table, reference.scores(model.float(), TOKENS))


@pytest.mark.parametrize("attention", ["flash_attention_2", "flex_attention"])
def test_attention_that_shows_no_pattern_is_switched_for_our_runs_alone(attention):
    model = tiny("llama")
    model.config._attn_implementation = attention
    assert_scores(cp.score_heads(model, TOKENS), reference.scores(tiny("llama", "eager"), TOKENS))
    assert model.config._attn_implementation == attention
    with pytest.raises(cp.UnsupportedModelError, match='"sdpa"'), cp.attach(model, cp.Patterns()):
        pass
    refused = cp.check(model).query("not supported")["analysis"]
    assert refused.tolist() == ["attach", "ablated", "edited", "patch mixer"]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_bridges_per_head_flags_change_no_result(family, tmp_path):
    def read(bridge):
        edges = cp.score_edges(bridge, TASK, method="gradient").set_index(["source", "target"])
        return edges.sort_index(), cp.attribute_logits(bridge, TOKENS, 3), cp.patch(bridge, TASK)

    bridge = tiny_bridge(family, tmp_path)
    expected = read(bridge)
    bridge.set_use_attn_result(True)
    bridge.set_use_split_qkv_input(True)
    for tables in zip(read(bridge), expected, strict=True):
        assert_same(*tables)
    assert {"blocks.1.attn.hook_result", "blocks.1.attn.hook_q_input"} <= {
        *bridge.run_with_cache(TOKENS)[1]
    }

    # A hook that needs a flag still acts.
    def silence(result, hook):
        return result * (torch.arange(4) != 1)[:, None]

    with bridge.hooks([("blocks.0.attn.hook_result", silence)]):
        hooked = cp.score_heads(bridge, TOKENS)
    with cp.ablated(bridge, "L0H1", method="zero"):
        assert_same(hooked, cp.score_heads(bridge, TOKENS))
