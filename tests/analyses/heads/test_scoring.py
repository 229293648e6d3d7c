import warnings

import numpy as np
import pandas as pd
import pytest
import reference
import torch
from builders import FAMILIES, SCORES, random_ids, random_toy, tiny, toys
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_scores

import circuit_probe as cp


def test_each_wired_head_scores_on_its_own_score_alone(wired):
    table = cp.score_heads(wired).set_index("label")[SCORES]
    built = {("L0H0", "previous_token"), ("L0H1", "duplicate_token"), ("L1H0", "induction")}
    for cell, score in table.stack().items():
        assert score >= 0.95 if cell in built else score < 0.15, cell


def test_the_fixed_distance_decoy_passes_for_induction_when_the_period_is_fixed(wired):
    assert cp.score_heads(wired, period=40).set_index("label").loc["L1H1", "induction"] >= 0.95


def test_the_wired_model_predicts_the_repeated_token_over_its_whole_context(wired):
    tokens = cp.repeated_tokens(wired, n_sequences=2, seq_len=512, period=90)
    assert torch.equal(wired(tokens)[:, 91:-1].argmax(-1), tokens[:, 92:])


@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches_the_direct_calculation(family, attention):
    prompts = [random_ids(n, seed=n) for n in (30, 11, 19)]
    expected = reference.scores(tiny(family, "eager"), prompts)
    table = cp.score_heads(tiny(family, attention), prompts)
    assert_scores(table, expected)
    sem = expected.std(0, ddof=1) / np.sqrt(3)
    np.testing.assert_allclose(table[[f"{name}_sem" for name in SCORES]], sem, atol=1e-5)


@pytest.mark.parametrize("high", [4, 600], ids=["many-targets", "few-targets"])
@pytest.mark.parametrize("sharpness", [1, 3000], ids=["tame", "huge-scores"])
def test_long_prompts_match_the_direct_calculation(high, sharpness):
    model = random_toy(1, n_ctx=1300, d_vocab=600)
    model.blocks[0].attn.W_Q.data *= sharpness
    prompts = random_ids(1, 1300, high=high)
    assert_scores(cp.score_heads(model, prompts), reference.scores(model, prompts), 1e-4)


@pytest.mark.filterwarnings("ignore:Of .* prompt")
@given(
    toys(min_layers=1),
    st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=30), min_size=1, max_size=5),
    st.integers(1, 5),
    st.sampled_from(["left", "right"]),
    st.randoms(),
)
def test_batch_size_order_and_padding_do_not_matter(model, prompts, batch_size, side, random):
    table = cp.score_heads(model, prompts, by_prompt=True)
    expected = reference.scores(model, prompts).reshape(-1, 3)
    np.testing.assert_allclose(table[SCORES], expected, atol=1e-5)

    shuffled = random.sample(prompts, len(prompts))
    close = {"atol": 1e-5, "rtol": 0}
    together = cp.score_heads(model, prompts)
    other = cp.score_heads(model, shuffled, batch_size=batch_size)
    pd.testing.assert_frame_equal(other, together, **close)

    tokens = torch.ones(len(prompts), 31, dtype=torch.long)
    mask = torch.zeros_like(tokens)
    for row, ids in enumerate(shuffled):
        place = slice(len(ids)) if side == "right" else slice(-len(ids), None)
        tokens[row, place], mask[row, place] = torch.tensor(ids), 1
    scores = cp.HeadScores()
    with cp.attach(model, scores):
        model(tokens, attention_mask=mask)
    pd.testing.assert_frame_equal(scores.table(), together, **close)


def test_a_head_that_attends_uniformly_scores_its_chance_level():
    model = random_toy(1)
    model.blocks[0].attn.W_K.data.zero_()
    table = cp.score_heads(model, random_ids(4, 20))
    for name in SCORES:
        np.testing.assert_allclose(table[name], table[f"{name}_chance"], atol=1e-6)


def test_a_prompt_with_no_repeat_has_no_induction_score():
    with pytest.warns(UserWarning, match="token that repeats") as caught:
        table = cp.score_heads("toy-2l", "one two three")
    assert len(caught) == 1
    assert table["induction"].isna().all() and (table["induction_n"] == 0).all()
    assert table["previous_token"].notna().all()


def test_text_gets_exactly_one_bos(wired):
    plain = cp.score_heads(wired, "abcabc")
    pd.testing.assert_frame_equal(cp.score_heads(wired, "<|BOS|>abcabc"), plain)
    patterns = cp.Patterns("L0H0")
    cp.run(wired, "ab", patterns)
    cp.run(wired, "ab", patterns, prepend_bos=False)
    assert [patterns.tokens(0), patterns.tokens(1)] == [["<|BOS|>", "a", "b"], ["a", "b"]]


def test_groups_score_as_their_prompts_do_alone(wired):
    prompts = pd.Series(["abab", "xyzxyz", "qrqrqr"], index=[7, 3, 5])
    table = cp.score_heads(wired, prompts, groups=pd.Series(["b", "a", "b"], index=[7, 3, 5]))
    assert list(table["group"].unique()) == ["b", "a"]
    assert_scores(table[table["group"] == "b"], cp.score_heads(wired, ["abab", "qrqrqr"]))
    rows = cp.score_heads(wired, prompts, by_prompt=True).query("label == 'L1H0'")
    assert rows["prompt"].tolist() == prompts.tolist()
    assert rows["induction_queries"].tolist() == [2, 3, 4]


def test_a_detector_is_used_as_given(wired):
    def first(ids):
        return torch.arange(len(ids)).expand(len(ids), -1) == 0

    def future(ids):
        return np.eye(len(ids), k=1, dtype=bool)

    table = cp.score_heads(wired, "abca", detectors={"first": first, "future": future})
    assert table.set_index("label").loc["L0H2", "first"] == pytest.approx(1)
    assert table["first_chance"][0] == pytest.approx(np.mean([1 / n for n in range(1, 6)]))
    assert (table[["future", "future_chance"]] == 0).all(axis=None)


def test_no_layer_after_the_last_one_needed_runs(wired):
    reached = []
    for name in ("blocks.0.hook_attn_out", "blocks.1.hook_resid_pre"):
        wired.add_hook(name, lambda x, hook: reached.append(hook.name))
    assert set(cp.score_heads(wired, layers=[0])["layer"]) == {0}
    assert not reached


def test_a_model_with_no_layers_has_a_table_with_no_rows():
    table = cp.score_heads(random_toy(0))
    assert table.empty and list(table.columns) == list(cp.score_heads(random_toy(1)).columns)


def test_repeats_are_blocks_of_distinct_ordinary_tokens(wired):
    tokens, periods = cp.repeated_tokens(wired, n_sequences=300), set()
    assert tokens.shape == (300, 101) and (tokens[:, 0] == 0).all()
    for row in tokens[:, 1:].tolist():
        periods.add(period := len(set(row)))
        assert row[period:] == row[:-period]
    assert periods == set(range(25, 51))
    assert set("".join(wired.to_string(tokens[:, 1:]))) == set(map(chr, range(33, 127)))


def test_a_seeds_tokens_never_change(wired):
    drawn = cp.repeated_tokens(wired, n_sequences=2, seq_len=9, seed=1)
    assert wired.to_string(drawn[:, 1:]) == ["pipipipi", "OKOKOKOK"]


def test_a_long_prompt_is_refused_or_cut(wired):
    prompts = ["abab", "ab" * 300]
    with pytest.raises(cp.InputError, match="Prompt 1 has 601 tokens.*512"):
        cp.score_heads(wired, prompts)
    with pytest.warns(UserWarning, match="cut to 512"):
        table = cp.score_heads(wired, prompts, truncate=True, by_prompt=True)
    assert table["previous_token_queries"].max() == 510


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "no prompts"),
        (["a", ""], {}, "Prompt 1 is empty"),
        (["a", None], {}, "Prompt 1 is a missing value"),
        (pd.Series([np.nan, "a"]), {}, "Prompt 0 is a missing value"),
        ([None], {}, "Prompt 0 is a missing value"),
        ([[1], []], {}, "Prompt 1 is empty"),
        ([[1, 2], [1, 257]], {}, "Prompt 1 has the id 257"),
        ([[-1]], {}, "Prompt 0 has the id -1"),
        (torch.ones(2, 3), {}, "Prompt 0 holds float"),
        ([1.0, 2.0], {}, "Prompt 0 holds float"),
        (["a", "\ud800"], {}, "Prompt 1 is not valid Unicode"),
        ({"words": [1]}, {}, "prompts is a dict"),
        ("a", {"seq_len": 10}, "no effect on your own prompts"),
        ("a", {"groups": ["x", "y"]}, "2 names for 1 prompts"),
        (None, {"seq_len": 513}, "context is 512"),
        (None, {"period": 100}, "no room"),
        (None, {"period": (9, 3)}, "period is"),
        (None, {"n_sequences": 10**9}, "limit"),
        (None, {"layers": [2]}, "no layer 2"),
        (None, {"batch_size": 0}, "batch_size"),
        (None, {"dtype": "int8"}, "dtype"),
        (None, {"detectors": {"induction": len}}, "clashes"),
        (None, {"detectors": {"x": lambda ids: ids}}, "boolean mask"),
    ],
)
def test_bad_input_is_named(wired, prompts, options, message):
    with pytest.raises(cp.InputError, match=message):
        cp.score_heads(wired, prompts, **options)


def test_padded_ids_without_a_mask_are_refused(wired):
    with pytest.raises(cp.InputError, match="looks like padding"):
        cp.score_heads(wired, wired.to_tokens(["abab", "abababab"]))


def test_a_training_model_is_scored_in_eval_mode_and_left_as_it_was():
    model = tiny("gpt2", attn_pdrop=0.5, resid_pdrop=0.5)
    expected = cp.score_heads(model)
    model.train()
    model.transformer.h[1].eval()
    modes, state = [m.training for m in model.modules()], torch.get_rng_state()
    assert_scores(cp.score_heads(model), expected, 0)
    assert [m.training for m in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["toy", "gpt_neox", "llama", "gemma2", "bloom"])
def test_a_half_precision_model_is_computed_in_float32(kind, dtype):
    model = (random_toy(positions="rotary") if kind == "toy" else tiny(kind)).to(dtype)
    table = cp.score_heads(model)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert cp.score_heads(model, dtype=dtype).attrs["dtype"] != table.attrs["dtype"] == "float32"
    assert_scores(table, cp.score_heads(model.float()), 1e-6)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_attention_that_is_not_finite_names_its_layer(attention):
    model = tiny("llama", attention)
    model.model.layers[1].self_attn.q_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(cp.InputError, match="layer 1 is not finite"):
        cp.score_heads(model)


@pytest.mark.parametrize("kind", ["bert", "t5", "mamba", "linear"])
def test_other_kinds_of_model_are_refused(kind):
    import transformers

    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "vocab_size": 20}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = (
            torch.nn.Linear(2, 2)
            if kind == "linear"
            else transformers.AutoModel.from_config(
                transformers.AutoConfig.for_model(kind, **sizes)
            )
        )
    with pytest.raises(cp.UnsupportedModelError):
        cp.score_heads(model)


def test_a_table_says_where_it_came_from(wired):
    attrs = cp.score_heads(wired, seed=3).attrs
    assert (attrs["model"], attrs["seed"], attrs["dtype"]) == ("wired-2l", 3, "float32")
    assert attrs["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert attrs["settings"]["period"] == [25, 50]


@pytest.mark.parametrize("kind", ["toy", "gpt2", "llama"])
def test_without_torchs_private_kernel_the_scores_are_the_same(kind, monkeypatch):
    from circuit_probe.models.hooks import fused_attention as kernels

    model = random_toy() if kind == "toy" else tiny(kind)
    expected = cp.score_heads(model, n_sequences=2)
    assert kernels._cpu_kernel() is not None
    monkeypatch.setattr(
        torch, "_scaled_dot_product_flash_attention_for_cpu", lambda q, *a, **k: (q, q)
    )
    monkeypatch.setattr(kernels, "_cpu_kernel", kernels._cpu_kernel.__wrapped__)
    assert kernels._cpu_kernel() is None
    assert_scores(cp.score_heads(model, n_sequences=2), expected)


def test_a_soft_cap_that_sdpa_would_drop_is_refused():
    model = tiny("gemma2")
    model.config._attn_implementation_internal = "sdpa"
    with pytest.raises(cp.UnsupportedModelError, match="soft-capped"):
        cp.score_heads(model)
