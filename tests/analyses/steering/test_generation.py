import numpy as np
import pytest
import torch
from builders import letters, random_ids, random_toy, tiny
from plain_hooks import greedy, uncached

import circuit_probe as cp

PROMPTS = [[1, 2, 3, 4, 5], [5, 3], [2, 2, 7]]


def test_the_wired_toy_copies_until_its_induction_head_is_removed(wired):
    table = cp.generate(wired, ["abcdeab", "xyzx"], cp.Edit("L1H0", scale=0), max_new_tokens=3)
    assert list(table) == [
        "prompt_index",
        "prompt",
        "text",
        "text_ids",
        "text_edited",
        "text_edited_ids",
    ]
    assert table["text"].tolist() == ["cde", "yzx"]
    assert not set(table["text_edited"]) & {"cde", "yzx"}


def test_a_toys_steered_text_equals_a_plain_hook():
    model, vector = random_toy(), 4 * torch.linspace(-1, 1, 16)
    edit = cp.Edit("L1", add=vector, positions="generated")
    for prompt, row in zip(
        PROMPTS, cp.generate(model, PROMPTS, edit, max_new_tokens=6).itertuples(), strict=True
    ):

        def add(x, hook, start=len(prompt) - 1):  # noqa: B008
            x[:, start:] += vector

        with model.hooks([("blocks.1.hook_resid_pre", add)]):
            assert row.text_edited_ids == greedy(model, prompt, 6)[0] != row.text_ids


@pytest.mark.parametrize("build", [random_toy, lambda: tiny("llama")])
def test_sampling_follows_the_softmax_whatever_the_batch_and_edits_share_its_draws(build):
    model, options = build(), {"temperature": 0.7, "seed": 3}
    table = cp.generate(model, [[1, 2, 3]] * 1500, max_new_tokens=1, **options)
    logits = model(torch.tensor([[1, 2, 3]]))
    expected = (getattr(logits, "logits", logits)[0, -1].detach() / 0.7).softmax(0).numpy()
    drawn = [ids[0] if ids else 0 for ids in table["text_ids"]]
    shares = np.bincount(drawn, minlength=len(expected)) / 1500
    assert (abs(shares - expected) < 4 * (expected / 1500) ** 0.5 + 1e-3).all()

    options["max_new_tokens"] = 6
    together = cp.generate(model, PROMPTS, cp.Edit("L1", add=0), **options)
    apart = cp.generate(model, PROMPTS, batch_size=1, **options)
    other = cp.generate(model, PROMPTS, **options | {"seed": 4})
    ids = together["text_ids"].tolist()
    assert ids == together["text_edited_ids"].tolist() == apart["text_ids"].tolist()
    assert ids != other["text_ids"].tolist()


def test_a_models_own_sampling_settings_are_not_used():
    model = tiny("llama")
    expected = greedy(uncached(model), [1, 2, 3], 8)[0]
    model.generation_config.update(do_sample=True, repetition_penalty=5.0, num_beams=2, top_k=3)
    model.generation_config.update(suppress_tokens=expected[:1], bad_words_ids=[expected[1:2]])
    assert cp.generate(model, [1, 2, 3], max_new_tokens=8)["text_ids"].item() == expected


def test_a_chat_gets_a_reply_or_the_rest_of_one():
    model, tokenizer = tiny("llama"), letters()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ 'a' if m.role == 'user' else 'b' }} {{ m.content }} g "
        "{% endfor %}{% if add_generation_prompt %}b{% endif %}"
    )
    asked = [{"role": "user", "content": "c d"}]
    chats = [asked, [*asked, {"role": "assistant", "content": "e"}]]
    table = cp.generate(model, chats, max_new_tokens=3, tokenizer=tokenizer)
    expected = cp.generate(model, [[1, 3, 4, 7, 2], [1, 3, 4, 7, 2, 5]], max_new_tokens=3)
    assert table["text_ids"].tolist() == expected["text_ids"].tolist()


def test_an_open_block_acts_on_both_continuations_and_knows_the_prompt():
    model, edit = random_toy(), cp.Edit("L1", add=4 * torch.linspace(-1, 1, 16), positions=-1)
    expected = cp.generate(model, PROMPTS, edit, max_new_tokens=5)["text_edited_ids"]
    with cp.edited(model, edit):
        table = cp.generate(model, PROMPTS, max_new_tokens=5)
    assert table["text_ids"].tolist() == expected.tolist() and table.attrs["edited"]


def test_text_past_the_context_is_refused_first():
    with pytest.raises(cp.InputError, match="context is 64, so at most 5 can follow"):
        cp.generate(random_toy(), random_ids(60), max_new_tokens=6)


@pytest.mark.parametrize("build", [random_toy, lambda: tiny("llama")])
def test_logits_that_are_not_numbers_give_no_text(build):
    edit = cp.Edit("L1", apply=lambda x: x / 0, positions=3)
    with pytest.raises(cp.InputError, match="prompt 0 with the edits, the logits hold NaN"):
        cp.generate(build(), [1, 2, 3], edit, max_new_tokens=2)


@pytest.mark.parametrize("build", [random_toy, lambda: tiny("llama")])
def test_an_attached_pass_numbers_the_prompts_as_the_table_does(build):
    model, seen = build(), cp.Activations("L1", positions="prompt")
    with cp.attach(model, seen):
        cp.generate(model, PROMPTS, cp.Edit("L1", add=1), max_new_tokens=2, batch_size=2)
    assert seen.index.groupby("prompt_index")["token_id"].agg(list).tolist() == PROMPTS * 2


def test_an_open_edits_texts_are_not_matched_with_sorted_prompts():
    model, edit = tiny("llama"), cp.Edit("L1", add=1, positions=["a", "b"])
    block = cp.edited(model, edit, tokenizer=letters())
    with pytest.raises(cp.InputError, match="pass that edit to cp.generate"), block:
        cp.generate(model, ["a b", "b a c"], max_new_tokens=1, tokenizer=letters())


@pytest.mark.parametrize("position", [-3, 3])
def test_a_prompt_too_short_for_an_edit_is_refused(position):
    edit = cp.Edit("L1", add=1, positions=position)
    with pytest.raises(cp.InputError, match="cannot reach prompt 1, which has 2 tokens"):
        cp.generate(random_toy(), PROMPTS, edit, max_new_tokens=2)


def test_our_own_batches_do_not_make_a_list_of_positions_unclear():
    model, edit = tiny("llama"), cp.Edit("L1", scale=-3, positions=[-2, -1])
    expected = cp.generate(model, PROMPTS, edit, max_new_tokens=2)["text_edited_ids"]
    with cp.edited(model, edit):
        table = cp.generate(model, PROMPTS, max_new_tokens=2, batch_size=2)
        with pytest.raises(cp.InputError, match="two ways"):
            cp.token_losses(model, PROMPTS[:2])
    assert table["text_ids"].tolist() == expected.tolist()


def test_a_static_cache_is_never_compiled(monkeypatch):
    model, edit, compiled = tiny("llama"), cp.Edit("L1", scale=-3, positions="prompt"), []
    expected = cp.generate(model, PROMPTS, edit, max_new_tokens=4)["text_edited_ids"]

    def backend(graph, inputs):
        compiled.append(graph)
        return graph

    # As on a GPU, where transformers compiles each step.
    monkeypatch.setattr(model, "_valid_auto_compile_criteria", lambda *_: True)
    monkeypatch.setattr(model, "get_compiled_call", lambda _: torch.compile(model, backend=backend))
    model.generation_config.cache_implementation = "static"
    found = cp.generate(model, PROMPTS, edit, max_new_tokens=4)["text_edited_ids"]
    assert found.tolist() == expected.tolist() and not compiled
