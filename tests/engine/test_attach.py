import copy
import pickle

import numpy as np
import pytest
import reference
import torch
from builders import FAMILIES, letters, random_ids, random_toy, tiny
from reference import assert_scores

import circuit_probe as cp

TOKENS = random_ids(3, 20)


def watch(model, run):
    scores = cp.HeadScores()
    with cp.attach(model, scores):
        run()
    return scores.table()


def gradients(model):
    model.zero_grad()
    torch.manual_seed(0)
    toy = hasattr(model, "cfg")
    loss = model(TOKENS, "loss") if toy else model(TOKENS, labels=TOKENS).loss
    loss.backward()
    return [loss.detach(), *(parameter.grad.clone() for parameter in model.parameters())]


@pytest.mark.parametrize("kind", ["toy", "gpt2", "llama", "bloom"])
def test_outputs_and_gradients_are_unchanged(kind):
    model = (random_toy() if kind == "toy" else tiny(kind)).train()
    expected = gradients(model)
    with cp.attach(model, cp.HeadScores(), cp.Patterns()):
        found = gradients(model)
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_padding_is_neither_query_nor_target(family, side):
    model, prompts = tiny(family), [torch.tensor([0, 3, 0, 3, 0]), random_ids(60)]
    tokens = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side=side)
    mask = torch.nn.utils.rnn.pad_sequence([p * 0 + 1 for p in prompts], True, padding_side=side)
    options = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    table = watch(model, lambda: model(tokens, **options))
    assert_scores(table, reference.scores(tiny(family, "eager"), prompts))


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_lengths_of_a_list_of_strings_are_recovered(wired, side):
    texts = ["abab", "the cat and the cat and the hat"]
    table = watch(wired, lambda: wired(texts, padding_side=side))
    assert_scores(table, cp.score_heads(wired, texts))


BLOCKS = {
    "scores": lambda model: cp.attach(model, cp.HeadScores()),
    "activations": lambda model: cp.attach(model, cp.Activations("L1")),
    "edit": lambda model: cp.edited(model, cp.Edit("L1", add=1, positions=-1)),
}


@pytest.mark.parametrize("block", BLOCKS)
def test_padding_that_would_give_wrong_numbers_is_refused(block):
    model, mask = tiny("gpt2"), torch.ones_like(TOKENS)
    mask[0, :4] = 0
    with pytest.raises(cp.InputError, match="no position_ids"), BLOCKS[block](model):
        model(TOKENS, attention_mask=mask)
    model.tokenizer = letters(bos_token="<e>", eos_token="<e>")
    padded, packed = torch.tensor([[1, 2, 1, 0, 0]]), torch.tensor([[0, 1, 0, 1, 2]])
    with pytest.raises(cp.InputError, match="Row 0 .* like padding"), BLOCKS[block](model):
        model(padded)
    with pytest.raises(cp.InputError, match="Row 0 .* like padding"), BLOCKS[block](model):
        model.generate(padded.flip(1), max_new_tokens=1, eos_token_id=0, pad_token_id=0)
    with BLOCKS[block](model):
        model(packed)
        model(torch.tensor([[1, 2, 0], [2, 1, 2]]))  # The first batch showed breaks of documents.
        model(padded, attention_mask=torch.ones_like(padded))


@pytest.mark.parametrize("family", ["llama", "opt", "bloom"])
def test_left_padding_needs_no_position_ids_where_they_change_nothing(family):
    model, mask = tiny(family), torch.ones_like(TOKENS)
    mask[0, :4] = 0
    table = watch(model, lambda: model(TOKENS, attention_mask=mask))
    assert_scores(table, cp.score_heads(model, [TOKENS[0, 4:], *TOKENS[1:]]))


def test_a_forward_pass_that_cannot_be_scored_is_refused():
    model, packed = tiny("gpt2"), torch.arange(20).expand(3, -1) % 10
    with pytest.raises(cp.InputError, match="starts from embeddings"):
        watch(model, lambda: model(inputs_embeds=model.transformer.wte(TOKENS)))
    with pytest.raises(cp.InputError, match="start again within a row"):
        watch(model, lambda: model(TOKENS, position_ids=packed))


def test_half_precision_warns_once():
    model = tiny("gpt2")
    model.bfloat16()
    with pytest.warns(UserWarning, match="scored as it ran") as caught:
        table = watch(model, lambda: [model(TOKENS) for _ in range(2)])
    assert len(caught) == 1
    assert_scores(table, cp.score_heads(model, TOKENS), 0.03)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_removes_our_hooks_and_leaves_the_users(wired, error):
    def interrupt(pattern, hook):
        raise error

    wired.add_hook("blocks.1.attn.hook_pattern", interrupt)
    with pytest.raises(error), cp.attach(wired, cp.HeadScores()):
        wired("abab")
    assert not any("forward" in vars(module) for module in wired.modules())
    assert sum(len(module._forward_hooks) for module in wired.modules()) == 1
    assert not torch.overrides._get_current_function_mode_stack()


def test_attaching_twice_nested_and_around_other_calls_counts_each_prompt_once(wired):
    outer, inner = cp.HeadScores(), cp.HeadScores()
    with cp.attach(wired, outer):
        wired("abab")
        with cp.attach(wired, inner, outer):
            wired.run_with_cache("cdcd")
            wired.reset_hooks(including_permanent=True)
            wired.run_with_hooks("efef", fwd_hooks=[])
        cp.score_heads(wired)
    with cp.attach(wired, outer):
        wired("ghgh")
    wired("unseen")
    assert list(outer.table(by_prompt=True)["prompt"].unique()) == ["abab", "cdcd", "efef", "ghgh"]
    assert_scores(inner.table(), cp.score_heads(wired, ["cdcd", "efef"]))


def test_reset_inside_a_block_starts_the_count_again(wired):
    patterns = cp.Patterns("L0H0")
    with cp.attach(wired, patterns):
        wired("ab")
        patterns.reset()
        wired("xyz")
    assert patterns.tokens(0)[1:] == list("xyz")


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_counts_nothing_twice(reentrant):
    model = tiny("llama").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    table = watch(model, lambda: gradients(model))
    assert (table["induction_n"] == 3).all()
    assert_scores(table, cp.score_heads(model, TOKENS))


def test_layers_that_were_not_reached_are_reported(wired):
    with pytest.warns(UserWarning, match=r"stopped before layers \[1\]"):
        table = watch(wired, lambda: wired("abab", stop_at_layer=1))
    assert table["induction_n"].tolist() == [1] * 4 + [0] * 4
    assert table["induction"][4:].isna().all()


def test_passes_see_a_users_edit_and_not_the_hooks_own_arithmetic(wired):
    def borrow(pattern, hook):
        (pattern @ pattern).softmax(-1) @ pattern
        return pattern[:, [1, 0, 2, 3]]

    hooks = [("blocks.0.attn.hook_pattern", borrow)]
    table = watch(wired, lambda: wired.run_with_hooks("abcabc", fwd_hooks=hooks))
    assert table["previous_token"][1] > 0.99 > 0.01 > table["previous_token"][0]


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "opt"])
def test_generate_scores_the_prompt_and_skips_later_steps_with_one_warning(family):
    model, mask = tiny(family), torch.ones_like(TOKENS)
    options = {"attention_mask": mask, "max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0}
    options["use_cache"] = family != "llama"
    expected, scores = model.generate(TOKENS, **options), cp.HeadScores()
    with pytest.warns(UserWarning, match="key-value cache") as caught, cp.attach(model, scores):
        assert torch.equal(model.generate(TOKENS, **options), expected)
    assert len(caught) == 1
    assert_scores(scores.table(), cp.score_heads(model, TOKENS))


def test_a_call_of_the_base_model_is_seen():
    model = tiny("gpt2")
    assert_scores(watch(model, lambda: model.transformer(TOKENS)), cp.score_heads(model, TOKENS))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_made_inside_a_block_runs_its_own_weights(wired, duplicate):
    with cp.attach(wired, cp.HeadScores()), cp.ablated(wired, "L0H1"):
        twin = duplicate(wired)
        wired("abab")
    twin.W_U.data.zero_()
    assert twin("abab").abs().max() == 0 < wired("abab").abs().max()


@pytest.mark.parametrize("make", [cp.HeadScores, cp.Patterns])
def test_a_pass_that_saw_nothing_says_so(wired, make):
    unused = make()
    with cp.attach(wired, unused):
        pass
    for each in (unused, make()):
        with pytest.raises(cp.InputError, match="has not seen a forward pass"):
            each.table()


def test_one_pass_does_not_mix_two_models(wired):
    scores = cp.HeadScores()
    cp.run(wired, "abab", scores)
    with pytest.raises(cp.InputError, match="another model"):
        cp.run(random_toy(), TOKENS, scores)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_neo", "bloom"])
def test_a_users_pass_sees_the_pattern_on_every_kind_of_model(family):
    class Keep(cp.Pass):
        layers = (1,)

        def on_attention(self, view):
            self.view, self.pattern = view, view.pattern()
            self.targets = random_ids(*self.pattern[:, 0].shape, high=3) == 1
            self.on = view.attention_on(self.targets)

    prompts, keep = [random_ids(9), random_ids(14)], Keep()
    cp.run(tiny(family), prompts, keep)
    for row, index in enumerate(keep.view.prompt_index):
        expected = reference.patterns(tiny(family, "eager"), prompts[index])[1]
        padding = (0, 14 - len(prompts[index]))
        expected = np.pad(expected, [(0, 0), padding, padding])
        np.testing.assert_allclose(keep.pattern[row], expected, atol=1e-5)
    torch.testing.assert_close(keep.on, (keep.pattern * keep.targets[:, None]).sum(-1))


def test_a_run_that_stops_at_a_layer_still_has_its_values_for_whoever_reads_them():
    model = cp.load("toy-2l")
    tokens = cp.repeated_tokens(model, n_sequences=1)
    _, cache = model.run_with_cache(tokens)
    patterns = cp.Patterns("L1H2", value_weighted=True)
    cp.run(model, tokens, cp.HeadScores(), patterns)
    expected = cache["pattern", 1][0, 2] * cache["v", 1][0, :, 2].norm(dim=-1)
    torch.testing.assert_close(patterns.matrix("L1H2"), expected, atol=1e-3, rtol=1e-4)

    seen = []
    with model.hooks([("blocks.1.attn.hook_v", lambda v, hook: seen.append(v))]):
        cp.score_heads(model, tokens)
    torch.testing.assert_close(seen[0], cache["v", 1], atol=1e-4, rtol=1e-4)


def test_value_weighted_patterns_use_each_heads_shared_values():
    model, values = tiny("llama"), []
    model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda m, i, o: values.append(o))
    patterns = cp.Patterns([(1, 3)], value_weighted=True)
    cp.run(model, TOKENS[0], patterns)
    norms = values[0][0].view(20, 2, 8)[:, 1].norm(dim=-1).numpy()
    expected = reference.patterns(tiny("llama", "eager"), TOKENS[0])[1, 3] * norms
    np.testing.assert_allclose(patterns.matrix("1.3"), expected, atol=1e-5)


def test_the_pattern_table_names_tokens(wired):
    patterns = cp.Patterns(["L0H0", "L1H0"])
    cp.run(wired, ["xy", "abca"], patterns)
    assert len(patterns.table()) == 2 * (6 + 15)
    best = patterns.table(top_k=1).query("prompt_index == 1 and query_pos == 4")
    assert best[["label", "query_token", "key_token"]].to_numpy().tolist() == [
        ["L0H0", "a", "c"],
        ["L1H0", "a", "b"],
    ]


def test_patterns_over_the_cap_are_refused_before_the_model_runs(wired):
    wired.add_hook("hook_embed", lambda x, hook: pytest.fail("The model ran."))
    with pytest.raises(cp.InputError, match=r"2\.34 GiB.*heads=.*max_bytes"):
        cp.run(wired, None, cp.Patterns(), n_sequences=300, seq_len=512)


@pytest.mark.parametrize(
    ("heads", "message"),
    [
        ([5.10], "float"),
        ("L9H0", "no layer 9"),
        ("L1H4", "no head L1H4"),
        ([], "empty"),
        ([(0, -1)], "not a head"),
    ],
)
def test_a_bad_head_is_named(wired, heads, message):
    with pytest.raises(cp.InputError, match=message):
        cp.run(wired, "ab", cp.Patterns(heads))


def test_a_forward_pass_that_stops_before_a_passs_layers_is_counted_and_reported(wired):
    patterns = cp.Patterns("L1H0")
    with pytest.warns(UserWarning, match=r"before layers \[1\]"), cp.attach(wired, patterns):
        wired("ab", stop_at_layer=1)
        wired("xyx")
    assert set(patterns.table()["prompt_index"]) == {1}


def test_a_forward_pass_made_inside_a_hook_has_its_own_tokens(wired):
    pending = ["xyzzy"]

    def run_another(stream, hook):
        if pending:
            wired(pending.pop())

    wired.add_hook("blocks.1.hook_resid_pre", run_another)
    assert_scores(watch(wired, lambda: wired("ababa")), cp.score_heads(wired, ["ababa", "xyzzy"]))


def test_a_hook_that_writes_nan_is_an_error(wired):
    wired.add_hook("blocks.1.attn.hook_pattern", lambda pattern, hook: pattern * torch.nan)
    with pytest.raises(cp.InputError, match="layer 1 is not finite"):
        cp.score_heads(wired)


def test_a_pass_accumulates_over_runs_of_one_named_model():
    scores = cp.HeadScores()
    for prompt in ("abab", "cdcd"):
        cp.run("wired-2l", prompt, scores)
    assert (scores.table()["induction_n"] == 2).all()


def test_passes_see_the_pattern_before_dropout():
    model = tiny("gpt2", "eager", attn_pdrop=0.5, resid_pdrop=0, embd_pdrop=0).train()
    first_layer = watch(model, lambda: model(TOKENS))[:4]
    assert_scores(first_layer, cp.score_heads(model, TOKENS, layers=[0]))
