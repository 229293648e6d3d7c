import numpy as np
import pytest
import torch
from builders import READABLE, letters, random_ids, random_toy, tiny, toys
from chat_templates import chat, chat_model
from hypothesis import given
from hypothesis import strategies as st

import circuit_probe as cp

PROMPT = random_ids(12, high=50)


@given(toys(), st.integers(0, 3), st.integers(-12, 11))
def test_paths_sum_to_the_real_logit(model, max_order, position):
    table = cp.expand_paths(model, PROMPT, token=7, position=position, max_order=max_order)
    assert table["logit"].sum() == pytest.approx(model(PROMPT)[0, position, 7].item(), abs=1e-3)
    whole = cp.expand_paths(model, PROMPT, token=7, position=position, max_order=None)
    higher = whole.loc[whole["order"] > max_order, "logit"].sum()
    assert table.set_index("path").loc["remainder", "logit"] == pytest.approx(higher, abs=1e-4)
    assert table["path"].is_unique


def test_a_virtual_heads_path_is_its_dense_product():
    model = random_toy(2, None).requires_grad_(False)
    _, cache = model.run_with_cache(PROMPT, remove_batch_dim=True)
    moved = cache["pattern", 1][2] @ cache["pattern", 0][1] @ model.W_E[PROMPT]
    logits = moved[-1] @ model.OV[0, 1].AB @ model.OV[1, 2].AB @ model.W_U
    row = cp.expand_paths(model, PROMPT, token=7).set_index("path").loc["embed>L0H1>L1H2"]
    assert row["order"] == 2
    assert row["logit"] == pytest.approx((logits[7] - logits.mean()).item(), abs=1e-5)


@pytest.mark.parametrize("family", READABLE)
def test_decompositions_agree_with_each_family_and_with_each_other(family):
    model = tiny(family)
    real = model(PROMPT[None], labels=PROMPT[None], output_hidden_states=True)
    paths = cp.expand_paths(model, PROMPT, token=7)
    parts = cp.attribute_logits(model, PROMPT, 7).set_index("label")["logit"]
    assert parts.sum() == pytest.approx(real.logits[0, -1, 7].item(), abs=1e-4)
    by_last_step = paths.groupby(paths["path"].str.split(">").str[-1])["logit"].sum()
    np.testing.assert_allclose(by_last_step[parts.index], parts, atol=1e-4)
    importance = cp.term_importance(model, PROMPT)
    assert importance["loss"].iloc[-1] == pytest.approx(real.loss.item(), abs=1e-4)

    final_norm = [
        m
        for m in getattr(model.base_model, "decoder", model.base_model).children()
        if "Norm" in type(m).__name__
    ][-1]
    logits = model.get_output_embeddings()(final_norm(real.hidden_states[1]))[0]
    cap = getattr(model.config, "final_logit_softcapping", None)
    expected = (cap * (logits / cap).tanh() if cap else logits).softmax(-1)
    lens = cp.logit_lens(model, PROMPT, top_k=1).query("layer == 1")
    assert lens["token_id"].tolist() == expected.argmax(-1).tolist()
    np.testing.assert_allclose(lens["probability"], expected.amax(-1).detach(), atol=1e-5)


def test_attribution_averages_the_lead_over_prompts_of_any_length():
    model, prompts = random_toy(), [random_ids(5), random_ids(17)]
    table = cp.attribute_logits(model, prompts, [3, 4], wrong=9)
    logits = [model(prompt)[0, -1].detach() for prompt in prompts]
    lead = (logits[0][3] - logits[0][9] + logits[1][4] - logits[1][9]) / 2
    assert table["logit"].sum() == pytest.approx(lead.item(), abs=1e-4)
    assert table["head"].dtype == "Int64" and table["head"].notna().sum() == 6


def test_term_importance_is_the_papers_algorithm():
    model, tokens = random_toy(3).requires_grad_(False), random_ids(2, 10)
    _, clean = model.run_with_cache(tokens)
    frozen = (lambda name: name.endswith(("pattern", "scale")), lambda x, hook: clean[hook.name])
    # With no input from the stream, a head's values are its bias alone.
    values = {
        f"blocks.{i}.attn.hook_v": torch.einsum("d,hde->he", block.ln1.b, block.attn.W_V)
        + block.attn.b_V
        for i, block in enumerate(model.blocks)
    }
    losses = []
    for _ in range(4):

        def swap(v, hook):
            earlier, values[hook.name] = values[hook.name], v
            return earlier.expand_as(v)

        hooks = [frozen, (lambda name: name.endswith("hook_v"), swap)]
        losses.append(model.run_with_hooks(tokens, return_type="loss", fwd_hooks=hooks).item())
    table = cp.term_importance(model, tokens)
    np.testing.assert_allclose(table["loss"], losses, atol=1e-4)
    np.testing.assert_allclose(table["marginal"], -np.diff([np.log(50), *losses]), atol=1e-4)


@pytest.mark.parametrize(
    "explain",
    [cp.expand_paths, cp.term_importance, lambda m, p: cp.attribute_logits(m, p, 3)],
)
def test_a_sum_that_misses_the_real_output_raises(explain):
    model = random_toy()
    model.add_hook("blocks.0.hook_attn_out", lambda x, hook: x * 3)
    with pytest.raises(cp.UnsupportedModelError, match="from the real output"):
        explain(model, PROMPT)


def test_too_many_paths_are_refused_with_the_remedy():
    with pytest.raises(cp.InputError, match="Lower max_order"):
        cp.expand_paths(random_toy(14), PROMPT, max_order=14)


@pytest.mark.parametrize(
    ("length", "options", "early", "late"),
    [
        (50, {}, (5, 10), (45, 50)),
        (520, {}, (40, 60), (490, 510)),
        (50, {"early": 3, "late": (20, 30)}, (3, 4), (20, 30)),
    ],
)
def test_the_in_context_score_compares_two_windows_of_loss(length, options, early, late):
    model, tokens = random_toy(n_ctx=520), random_ids(3, length)
    losses = model(tokens, "loss", loss_per_token=True).detach()
    first, last = (losses[:, start - 1 : stop - 1].mean(1) for start, stop in (early, late))
    expected = [first.mean(), last.mean(), (last - first).mean(), (last - first).std() / 3**0.5]
    np.testing.assert_allclose(
        cp.in_context_score(model, tokens, **options).iloc[0], expected, atol=1e-5
    )


def test_the_in_context_score_keeps_a_soft_cap_on_logits():
    model, tokens = tiny("gemma2", final_logit_softcapping=1.0), random_ids(1, 20)
    table = cp.in_context_score(model, tokens, early=(1, 20), late=19)
    assert table["loss_early"].item() == pytest.approx(
        model(tokens, labels=tokens).loss.item(), 1e-5
    )
    with pytest.raises(cp.InputError, match="prompt 0 has 20 tokens"):
        cp.in_context_score(model, tokens, late=500)


def test_a_constant_that_is_added_to_every_logit_is_set_apart():
    model = random_toy()
    before = cp.attribute_logits(model, [1, 2, 3], 4)
    model.b_U.data += 1000
    after = cp.attribute_logits(model, [1, 2, 3], 4)
    assert after.query("constant")["label"].tolist() == ["unembed.bias", "logit_mean"]
    assert after["logit"].iloc[-1] == pytest.approx(before["logit"].iloc[-1] + 1000, abs=1e-2)
    np.testing.assert_allclose(after["logit"][:-1], before["logit"][:-1], atol=1e-3)


@pytest.mark.filterwarnings("ignore:The embedding has")
def test_a_chat_that_ends_inside_a_reply_is_explained_there_and_not_after_the_turn():
    model = tiny("llama")
    tokenizer = letters(chat_template="{% for m in messages %}{{ m.content }} d {% endfor %}")
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b c"}]
    ids = tokenizer("a d b c", add_special_tokens=False)["input_ids"]
    logit = model(torch.tensor([ids])).logits[0, -1, 4].item()
    shares = cp.attribute_logits(model, chat, 4, tokenizer=tokenizer)
    paths = cp.expand_paths(model, chat, token=4, tokenizer=tokenizer)
    assert [shares["logit"].sum(), paths["logit"].sum()] == pytest.approx([logit] * 2, abs=1e-3)
    assert cp.logit_lens(model, chat, tokenizer=tokenizer)["input_token_id"].iloc[-1] == ids[-1]


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2"])
@torch.no_grad()
def test_an_edit_of_the_stream_or_of_an_attention_is_a_term_of_its_own(family):
    model, places = tiny(family), ["L0", "ATTN0", "L1", "final"]
    width = model.config.hidden_size
    vectors = torch.randn(4, width, generator=torch.Generator().manual_seed(0))
    with cp.edited(model, *(cp.Edit(at, add=v) for at, v in zip(places, vectors, strict=True))):
        real = model(PROMPT[None]).logits[0, -1].numpy()
        shares = cp.attribute_logits(model, PROMPT, 3, wrong=4).set_index("label")["logit"]
        paths = cp.expand_paths(model, PROMPT, token=3)
        with pytest.raises(cp.InputError, match="cp.edited"):
            cp.term_importance(model, PROMPT)
        if family != "gemma2":
            terms = cp.explain_attention(model, "L1H0", PROMPT, score="previous_token")
            assert {"edit L0", "edit ATTN0", "edit L1"} <= set(terms["key_source"])
    assert [shares.sum(), paths["logit"].sum()] == pytest.approx(
        [real[3] - real[4], real[3]], abs=1e-3
    )
    # Each share is its vector along one direction, divided by the final norm's one scale.
    norm = [m for m in model.modules() if "Norm" in type(m).__name__][-1]
    gain, unembedding = norm.weight + (family == "gemma2"), model.get_output_embeddings().weight
    direction = gain * (unembedding[3] - unembedding[4])
    direction = direction if family == "gemma2" else direction - direction.mean()
    scales = (vectors @ direction).numpy() / shares[[f"edit {at}" for at in places]].to_numpy()
    np.testing.assert_allclose(scales, scales[0], rtol=1e-2)


def test_a_sublayers_label_can_be_passed_back():
    model = tiny("lfm2")
    shares = cp.attribute_logits(model, PROMPT, 3).set_index("label")["logit"]
    with cp.edited(model, cp.Edit(["MIX1", "MLP2"], set=0)):
        edited = cp.attribute_logits(model, PROMPT, 3).set_index("label")["logit"]
    assert shares[["MIX1", "MLP2"]].all() and not edited[["MIX1", "MLP2"]].any()


@pytest.mark.parametrize(
    "call",
    [
        lambda model: cp.attribute_logits(model, ["x is", "y is "], " not"),
        lambda model: cp.attribute_logits(model, "if x is", " not", wrong="None"),
        lambda model: cp.expand_paths(model, "if x is None", token="not", position=" is"),
        lambda model: cp.expand_paths(model, "if x is "),
        lambda model: cp.logit_lens(model, "if x is "),
    ],
)
def test_a_misplaced_space_is_refused_with_the_mended_text(call):
    with pytest.raises(cp.InputError, match="Write.* is'"):
        call("toy-1l")


def test_a_path_is_read_at_one_position_however_it_is_written():
    model, prompt = cp.load("toy-1l"), "if x is None"
    by_word, by_index = (cp.expand_paths(model, prompt, position=at) for at in (" is", -2))
    assert by_word.equals(by_index)
    with pytest.raises(cp.InputError, match="chooses 2 tokens"):
        cp.expand_paths(model, prompt, position=cp.Span("x is"))


def test_tables_of_tokens_give_a_chats_roles():
    model, asked = chat_model(), chat("What is the capital of France?", "Paris")
    lens = cp.logit_lens(model, asked, top_k=1).query("layer == 0")
    said = lens.groupby("role")["input_token"].sum()
    assert (said["user"], said["assistant"]) == ("What is the capital of France?", "Paris")
    roles, patterns = lens["role"].to_numpy(), cp.Patterns("L0H0")
    examples = cp.top_examples(model, "L0N1", [asked], top_k=99)
    assert list(examples["role"]) == list(roles[examples["position"]])
    cp.run(model, [asked], patterns)
    with cp.attach(model, watched := cp.Patterns("L0H0")):
        model(torch.tensor([lens["input_token_id"].tolist()]))
    table = patterns.table()
    assert watched.table()["key_role"].equals(table["key_role"])
    for side in ("query", "key"):
        assert list(table[f"{side}_role"]) == list(roles[table[f"{side}_pos"]])
