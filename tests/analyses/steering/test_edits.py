"""Edits in the user's own forward and backward passes, against hooks written by hand."""

import copy
import threading
from itertools import takewhile

import numpy as np
import plain_hooks
import pytest
import torch
from builders import FAMILIES, letters, random_ids, random_toy, tiny, tiny_bridge
from chat_templates import chat, chat_model
from plain_hooks import greedy, hooked, layers_of, uncached

import circuit_probe as cp

VECTOR = 3 * torch.randn(32, generator=torch.Generator().manual_seed(1))
PROMPTS = [[1, 2, 3, 4, 5, 3, 6, 7, 2], [5, 3, 1, 2]]
STEPS = {"max_new_tokens": 5, "pad_token_id": 0, "eos_token_id": None, "do_sample": False}
STEPS |= {"return_dict_in_generate": True, "output_logits": True}
# What each way of giving positions means in a prompt of ids; "c" is the token 3.
POSITIONS = {
    "all": (None, lambda ids: slice(None)),
    "indices": ([1, -2, slice(10, 11)], lambda ids: [1, len(ids) - 2, 10]),
    "text": ("c", lambda ids: [len(ids) - 1 - ids[::-1].index(3)]),
    "prompt": ("prompt", lambda ids: slice(len(ids))),
    "generated": ("generated", lambda ids: slice(len(ids) - 1, None)),
    "several": (
        ["end", slice(-9, 1), cp.Span("b"), slice(7, None, 3)],
        lambda ids: sorted({len(ids) - 1, 0, len(ids) - 1 - ids[::-1].index(2), 7, 10, 13}),
    ),
}


def adding(vector, at):
    def change(x):
        x[at if isinstance(at, slice) else [i for i in at if i < len(x)]] += vector[: x.shape[1]]

    return change


def padded(prompts, side):
    width = max(map(len, prompts))
    rows = [
        [0] * (width - len(p)) + p if side == "left" else p + [0] * (width - len(p))
        for p in prompts
    ]
    return {"input_ids": torch.tensor(rows), "attention_mask": (torch.tensor(rows) != 0).long()}


def until_end(ids):
    return list(takewhile(bool, ids))


@pytest.mark.parametrize("family", FAMILIES)
def test_recordings_and_steered_text_equal_plain_hooks_with_no_cache(family):
    model, vector = tiny(family), VECTOR.flip(0)
    by_hand, edits, seen = plain_hooks.places(model), [], {}
    recorded = cp.record(model, PROMPTS, list(by_hand))
    for label, (module, columns) in by_hand.items():
        rows = seen[label] = []
        with hooked(module, columns, lambda x, rows=rows: rows.append(x.clone())), torch.no_grad():
            for prompt in PROMPTS:
                uncached(model)(torch.tensor([prompt]))
        torch.testing.assert_close(recorded[label], torch.cat(rows), atol=1e-4, rtol=1e-4)
        at = [-2, -1, slice(10, 11)]
        edits.append(cp.Edit(label, add=vector[: rows[0].shape[1]], positions=at))

    table = cp.generate(model, PROMPTS, *edits, max_new_tokens=5)
    for prompt, row in zip(PROMPTS, table.itertuples(), strict=True):
        assert row.text_ids == until_end(greedy(uncached(model), prompt, 5)[0])
        with plain_hooks.all_hooked(
            by_hand, adding(vector, [len(prompt) - 2, len(prompt) - 1, 10])
        ):
            assert row.text_edited_ids == until_end(greedy(uncached(model), prompt, 5)[0])
    assert table["text_ids"].tolist() != table["text_edited_ids"].tolist()


@pytest.mark.parametrize(
    ("family", "cache"),
    [
        ("gpt2", {}),
        ("llama", {"use_cache": False}),
        ("llama", {"cache_implementation": "static"}),
        ("llama", {"prefill_chunk_size": 3}),
        ("mistral", {}),
        ("mistral", {"cache_implementation": "static"}),
    ],
)
def test_a_position_is_the_same_token_under_any_cache_and_left_padding(family, cache):
    model, tokenizer = tiny(family), letters()
    for given, meaning in POSITIONS.values():
        with cp.edited(model, cp.Edit("L1", add=VECTOR, positions=given), tokenizer=tokenizer):
            found = model.generate(**padded(PROMPTS, "left"), **STEPS, **cache).logits
        for prompt, logits in zip(PROMPTS, torch.stack(found, 1), strict=True):
            with hooked(layers_of(model)[1], slice(None), adding(VECTOR, meaning(prompt))):
                expected = greedy(uncached(model), prompt, 5)[1]
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_each_prompts_own_positions_as_lists_or_as_a_mask(side):
    model, batch = tiny("llama"), padded(PROMPTS, side)
    real = batch["attention_mask"].bool()
    for own in ([[2, 5], [1]], batch["input_ids"] == 3):
        edit = cp.Edit("L1", add=VECTOR, positions=own)
        with cp.edited(model, [edit]):
            found = model(**batch).logits[real]
        expected, texts = [], []
        for prompt, at in zip(PROMPTS, ([2, 5], [1]), strict=True):
            with hooked(layers_of(model)[1], slice(None), adding(VECTOR, at)):
                expected.append(model(torch.tensor([prompt])).logits[0])
                texts.append(until_end(greedy(uncached(model), prompt, 2)[0]))
        torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=1e-4)
        table = cp.generate(model, batch, [edit], max_new_tokens=2, batch_size=1)
        assert table["text_edited_ids"].tolist() == texts
        assert cp.record(model, batch, "L1", positions=own).index["position"].tolist() == [2, 5, 1]


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("method", ["keys", "resample"])
def test_cached_keys_and_resampled_heads_are_as_with_no_cache(cache, method):
    model, batch = tiny("mistral"), padded(PROMPTS, "left")
    edits = cp.Edit("L0H1.k", scale=-2, positions={-1, 6}), cp.Edit("L1H0.v", set=1, positions=-2)

    def logits(**options):
        resampled = cp.ablated(model, "L0H1", method="resample", reference=random_ids(5, 12))
        with cp.edited(model, *edits) if method == "keys" else resampled:
            return torch.stack(model.generate(**batch, **STEPS, **options).logits)

    expected = logits(use_cache=False)
    torch.testing.assert_close(logits(cache_implementation=cache), expected, atol=1e-4, rtol=1e-4)
    assert not expected.allclose(torch.stack(model.generate(**batch, **STEPS).logits), atol=0.01)


def test_beams_get_their_own_prompts_positions():
    model, options = tiny("llama"), STEPS | {"num_beams": 3, "output_scores": True}
    with cp.edited(model, cp.Edit("L1", add=VECTOR, positions=["d", "c"]), tokenizer=letters()):
        found = model.generate(**padded(PROMPTS, "left"), **options)
    for row, (prompt, at) in enumerate(zip(PROMPTS, (3, 1), strict=True)):

        def add(module, args, at=at):
            return (args[0] + VECTOR * (torch.arange(args[0].shape[1]) == at)[:, None], *args[1:])

        with layers_of(model)[1].register_forward_pre_hook(add):
            expected = model.generate(torch.tensor([prompt]), use_cache=False, **options)
        assert found.sequences[row, -5:].equal(expected.sequences[0, -5:])
        torch.testing.assert_close(found.sequences_scores[row], expected.sequences_scores[0])


@pytest.mark.parametrize("positions", POSITIONS)
@torch.no_grad()
def test_right_padding_and_a_cache_filled_by_hand_mean_the_same_tokens(positions):
    model, (given, meaning) = tiny("gpt2"), POSITIONS[positions]
    more = [4, 4, 1]
    with cp.edited(model, cp.Edit("L1", add=VECTOR, positions=given), tokenizer=letters()):
        batch = model(**padded(PROMPTS, "right")).logits
        caches = [model(torch.tensor([prompt])).past_key_values for prompt in PROMPTS]
        continued = [model(torch.tensor([more]), past_key_values=c).logits[0] for c in caches]
    for prompt, row, rest in zip(PROMPTS, batch, continued, strict=True):
        with hooked(layers_of(model)[1], slice(None), adding(VECTOR, meaning(prompt))):
            expected = uncached(model)(torch.tensor([prompt + more]))[0]
        found = torch.cat([row[: len(prompt)], rest])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_prompt_length_says_where_the_prompt_ends():
    model, tokens = tiny("gpt2"), random_ids(1, 9)
    edit, cache = (
        cp.Edit("L1", add=VECTOR, positions="generated"),
        model(tokens[:, :3]).past_key_values,
    )
    with hooked(layers_of(model)[1], slice(None), adding(VECTOR, slice(4, None))):
        expected = model(tokens).logits
    with cp.edited(model, edit), pytest.raises(cp.InputError, match="prompt_length"):
        model(tokens[:, 3:], past_key_values=copy.deepcopy(cache))
    with cp.edited(model, edit, prompt_length=5):
        torch.testing.assert_close(model(tokens).logits, expected)
        found = model(tokens[:, 3:], past_key_values=cache).logits
    torch.testing.assert_close(found, expected[:, 3:], atol=1e-4, rtol=1e-4)


DIRECTIONS = np.random.default_rng(0).normal(size=(2, 16))
BASIS = torch.from_numpy(np.linalg.qr(DIRECTIONS.T)[0]).float()
TOY_HOOKS = {
    "embed": ("blocks.0.hook_resid_pre", ...),
    "L1": ("blocks.1.hook_resid_pre", ...),
    "final": ("blocks.1.hook_resid_post", ...),
    "ATTN0": ("blocks.0.hook_attn_out", ...),
    **{f"L1H2{end}": (f"blocks.1.attn.hook_{end[1:] or 'z'}", 2) for end in ("", ".q", ".k", ".v")},
}


@pytest.mark.parametrize(
    ("place", "change", "by_hand"),
    [
        *((place, {"scale": -2}, lambda x: -2 * x) for place in TOY_HOOKS),
        ("L1", {"add": DIRECTIONS[:1]}, lambda x: x + torch.tensor(DIRECTIONS[0]).float()),
        ("L1", {"set": list(range(16))}, lambda x: torch.arange(16.0)),
        ("L1", {"remove": [*DIRECTIONS, DIRECTIONS.sum(0)]}, lambda x: x - x @ BASIS @ BASIS.T),
        ("L1H2", {"apply": lambda x: x.flip(1).mul_(2)}, lambda x: 2 * x.flip(-1)),
        ("L1H2", {"set": torch.ones(4, dtype=torch.bfloat16)}, lambda x: 1),
    ],
)
@torch.no_grad()
def test_each_place_and_each_change_equals_a_transformer_lens_hook(place, change, by_hand):
    model, tokens, (name, unit) = random_toy(), random_ids(2, 7), TOY_HOOKS[place]
    clean, cache = model.run_with_cache(tokens)

    def edit(x, hook):
        x = x.clone()
        x[:, 3:5, unit] = by_hand(x[:, 3:5, unit])
        return x

    with cp.edited(model, cp.Edit(place, positions={3, -3}, **change)):
        found = model(tokens)
    expected = model.run_with_hooks(tokens, fwd_hooks=[(name, edit)])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert model(tokens).allclose(clean, atol=1e-4) and not found.allclose(clean, atol=0.01)
    recorded = cp.record(model, tokens, place)[place]
    torch.testing.assert_close(recorded, cache[name][:, :, unit].flatten(0, 1))


@torch.no_grad()
def test_edits_act_in_order_and_passes_see_what_they_leave():
    model, tokens = random_toy(), random_ids(1, 4)
    first, second = cp.Edit("L1", set=1), cp.Edit("L1", scale=3)
    outer, inner = cp.Activations("L1"), cp.Activations("L1")
    with cp.attach(model, outer), cp.edited(model, first), cp.edited(model, second):
        with cp.attach(model, inner):
            model(tokens)
        own = cp.record(model, tokens, "L1")
    assert all((each["L1"] == 3).all() for each in (outer, inner, own))
    notes = [{"at": ["L1"], name: v, "positions": None} for name, v in (("set", 1), ("scale", 3))]
    assert outer.attrs["edited"] == own.index.attrs["edited"] == notes


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("method", ["edit", "resample"])
def test_gradient_checkpointing_repeats_each_pass_with_its_own_edits(method, reentrant):
    model = tiny("llama").train()
    batches = padded(PROMPTS, "right"), padded([[7, 6, 5], [1, 1, 2, 2, 4]], "left")

    def gradients():
        vector = VECTOR.double().requires_grad_()
        edit = cp.Edit("L1", add=vector, positions=-2)
        resampled = cp.ablated(model, "L0H1", method="resample", reference=random_ids(9, 9))
        model.zero_grad()
        with cp.edited(model, edit) if method == "edit" else resampled:
            loss = sum(model(**b, use_cache=False).logits[:, -1].square().mean() for b in batches)
            # As on a GPU, where the backward pass has a thread of its own.
            thread = threading.Thread(target=loss.backward)
            thread.start()
            thread.join()
        return [model.model.embed_tokens.weight.grad.clone(), vector.grad]

    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(), expected)
    with cp.edited(model, cp.Edit("L1", add=VECTOR)):
        loss = model(**batches[0], use_cache=False).logits.sum()
    with pytest.raises(cp.InputError, match="inside the with block"):
        loss.backward()


def test_a_vector_gets_the_gradient_of_a_plain_hook_and_is_read_at_each_use():
    model, tokens = tiny("gpt2"), random_ids(1, 6)
    vector, by_hand = (VECTOR.clone().requires_grad_() for _ in range(2))
    with hooked(layers_of(model)[1], slice(None), adding(by_hand, [5])):
        model(tokens).logits[0, -1, 3].backward()
    frozen, clean = VECTOR.clone(), model(tokens).logits
    with cp.edited(model, cp.Edit("L1", add=vector, positions=-1)):
        model(tokens).logits[0, -1, 3].backward()
    torch.testing.assert_close(vector.grad, by_hand.grad)
    with cp.edited(model, cp.Edit("L1", add=frozen)):
        assert not model(tokens).logits.allclose(clean)
        frozen.data.zero_()
        assert model(tokens).logits.equal(clean)


@pytest.mark.parametrize("place", ["L0", "L1", "L0N3", "MLP0", "L0H1", "final"])
def test_an_analysis_inside_the_block_is_of_the_edited_model(place):
    model = tiny("gpt2")
    clean, corrupt = [[1, 2, 3, 4, 5], [5, 3, 1]] * 2, [[1, 7, 3, 4, 5], [5, 2, 1]] * 2

    def metric(ids):
        logits = model(torch.tensor([ids])).logits[0, -1]
        return float(logits[3] - logits[4])

    with (
        torch.no_grad(),
        cp.edited(
            model,
            cp.Edit(
                place,
                add=1.5 * VECTOR[:1] if "N" in place else VECTOR[: 8 if "H" in place else 32],
                positions=[-2, -1],
            ),
        ),
    ):
        table = cp.patch(
            model, cp.Task(clean, corrupt, 3, 4), "residual", by_position=[1, -1], by_prompt=True
        )
        gaps = np.array([metric(a) - metric(b) for a, b in zip(clean, corrupt, strict=True)])
        assert table.attrs["clean"] == pytest.approx(np.mean(list(map(metric, clean))), abs=1e-4)
    # All of the difference is in layer 0 at position 1; at layer 1 it is spread out.
    at_start = table.query("layer == 0 and position == 1")["effect"]
    np.testing.assert_allclose(at_start, gaps / gaps.mean(), atol=1e-3)
    assert table.attrs["edited"][0]["at"] == [place]


@torch.no_grad()
def test_an_edit_of_the_stream_is_made_once_in_a_run_that_resumes_there():
    model, tokens = tiny("gpt2"), random_ids(2, 9)
    with cp.edited(model, cp.Edit("L1", add=VECTOR)):
        found = cp.ablate_heads(model, "L1H0", tokens, method="zero")["loss_ablated"].item()
        with cp.ablated(model, "L1H0", method="zero"):
            assert found == pytest.approx(float(model(tokens, labels=tokens).loss), abs=1e-5)


@torch.no_grad()
def test_ablated_takes_any_place():
    model, tokens = tiny("gpt2"), random_ids(3, 8)
    means = cp.record(model, tokens, ["MLP0", "L1N7"])
    with cp.edited(model, *(cp.Edit(at, set=means[at].mean(0)) for at in means.places)):
        expected = model(tokens).logits
    with cp.ablated(model, ["MLP0", "L1N7"], reference=tokens):
        torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=1e-4)
    with cp.ablated(model, "L1", method="resample", reference=tokens[:2]):
        swapped = model(tokens[:2]).logits
    torch.testing.assert_close(swapped, model(tokens[:2]).logits.flip(0))


def test_a_bridge_is_recorded_and_steered_as_the_model_inside_it(tmp_path):
    bridge, model = tiny_bridge("llama", tmp_path), tiny("llama")
    edit, at = cp.Edit("L1", add=VECTOR, positions={-2, 6}), ["L1", "L0H1", "L1N", "final"]
    found, expected = (cp.generate(m, PROMPTS, edit, max_new_tokens=5) for m in (bridge, model))
    for column in ("text_ids", "text_edited_ids"):
        assert found[column].tolist() == expected[column].tolist()
    found, expected = (cp.record(m, PROMPTS, at) for m in (bridge, model))
    torch.testing.assert_close(
        [found[x] for x in at], [expected[x] for x in at], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda: cp.Edit("L1"), "exactly one of.*given none"),
        (lambda: cp.Edit("L1", add=1, scale=2), "given add and scale"),
        (lambda: cp.Edit("layer 1", add=1), "is not a place"),
        (lambda: cp.Edit("L1", add="up"), "must be a number or a vector"),
        (lambda: cp.Edit("L1", add=torch.ones(2, 32)), "a number or one vector"),
        (lambda: cp.Edit("L1", add=float("nan")), "NaN"),
        (lambda: cp.Edit("L1", remove=torch.zeros(32)), "no direction"),
        (lambda: cp.Edit("L1", apply=3), "must be a function"),
        (lambda: cp.Edit("L1", add=1, positions=[1, 0.5]), "must be an index"),
        (lambda: cp.Edit("L1", add=1, positions=[1, 2]), r"two ways.*\[\[1\], \[2\]\]"),
        (lambda: cp.Edit("L1", add=1, positions="user"), "not a chat"),
        (lambda: cp.Edit("L1", apply=lambda x, hook: x), "function of one argument"),
        (lambda: cp.Edit("L1", add=1, position=1), "Did you mean 'positions'"),
        (lambda: cp.Edit("L1", add=torch.ones(31)), r"\(31,\), but L1 has 32"),
        (lambda: cp.Edit("L1H0", add=torch.ones(32)), "L1H0 has 8"),
        (lambda: cp.Edit("L2", add=1), 'has 2 layers.*"final"'),
        (lambda: cp.Edit("L0H4", add=1), "no head L0H4"),
        (lambda: cp.Edit("L0N128", add=1), "there are 128"),
        (lambda: cp.Edit("MIX0", add=1), "has no mixer"),
        (lambda: cp.Edit("L0.F1", add=1), "with_features"),
        (lambda: cp.Edit("L1", add=1, positions="g"), "Prompt 0"),
        (
            lambda: cp.Edit("L1", add=1, positions=["a", "b", "c"]),
            r"for 3 prompt\(s\), but there are 2",
        ),
        (lambda: cp.Edit("L1", apply=lambda x: x.sum()), "same shape"),
        (lambda: ["L1"], "is not an edit"),
    ],
)
def test_bad_input_is_named(edit, message):
    model, prompts = tiny("gpt2"), [[1, 2, 3], [3, 2, 1]]
    with pytest.raises(cp.InputError, match=message):
        cp.generate(model, prompts, edit(), max_new_tokens=1, tokenizer=letters())
    with pytest.raises(cp.InputError, match=message), cp.edited(model, edit(), tokenizer=letters()):
        model(torch.tensor(prompts))


@torch.no_grad()
def test_rows_are_never_matched_with_the_wrong_prompt():
    model, batch = tiny("llama"), padded(PROMPTS, "left")
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1).flip(0)
    with cp.edited(model, cp.Edit("L1", add=VECTOR, positions="generated")):
        cache = model(**batch).past_key_values
        cache.batch_select_indices(torch.tensor([1, 0]))
        with pytest.raises(cp.InputError, match="reordered"):
            model(torch.tensor([[1], [2]]), attention_mask=mask, past_key_values=cache)
    two_texts = cp.edited(model, cp.Edit("L1", add=1, positions=["a", "b"]), tokenizer=letters())
    with two_texts, pytest.raises(cp.InputError, match=r"for 2 prompt\(s\), but there are 4"):
        model(torch.tensor([[1, 2]] * 4))


@pytest.mark.parametrize("position", [9, -8])
def test_a_position_that_is_never_reached_is_refused(position):
    model, edit = random_toy(), cp.Edit("L1", add=1, positions=position)
    with pytest.raises(cp.InputError, match="reaches no token"), cp.edited(model, edit):
        model(random_ids(2, 5))
    edit = cp.Edit("L1", add=1, positions={2, position})
    with pytest.raises(cp.InputError, match=f"no position {position}"), cp.edited(model, edit):
        model(random_ids(2, 5))


@pytest.mark.parametrize("position", [6, -5])
@torch.no_grad()
def test_a_row_that_is_too_short_for_an_index_is_refused(position):
    model, edit = tiny("llama"), cp.Edit("L1", add=1, positions=position)
    for run in (
        lambda: model(**padded(PROMPTS, "left")),
        lambda: [model(torch.tensor([prompt])) for prompt in PROMPTS[::-1]],
        lambda: model.generate(**padded(PROMPTS, "left"), **STEPS | {"max_new_tokens": 3}),
        lambda: cp.token_losses(model, PROMPTS),
    ):
        with pytest.raises(cp.InputError, match="a prompt of 4 tokens"), cp.edited(model, edit):
            run()


@torch.no_grad()
def test_a_row_may_grow_to_an_index_and_a_stretch_may_run_over():
    model, short = tiny("llama"), PROMPTS[1]
    with cp.edited(model, cp.Edit("L1", add=VECTOR, positions=6)):
        model.generate(**padded(PROMPTS, "left"), **STEPS | {"max_new_tokens": 4})
        by_loop = greedy(uncached(model), short, 4)[1]
    with cp.edited(model, cp.Edit("L1", add=VECTOR, positions=range(6, 100))):
        model(**padded(PROMPTS, "right"))
        torch.testing.assert_close(greedy(uncached(model), short, 4)[1], by_loop)


def test_an_edit_that_reaches_nothing_that_is_measured_is_refused(wired):
    edit = cp.Edit("L1H0", scale=0, positions="generated")
    with cp.edited(wired, edit):
        assert cp.generate(wired, "abcab", max_new_tokens=1)["text"].item() != "c"
        for ablate in (None, "L0H1"):
            with pytest.raises(cp.InputError, match="reaches nothing that cp.token_losses"):
                cp.token_losses(wired, "abcabc", ablate=ablate)
    with cp.edited(wired, edit, prompt_length=6):
        assert cp.token_losses(wired, "abcabc")["loss"].iloc[-1] > 1
    with pytest.raises(cp.InputError, match="No forward pass"), cp.edited(wired, edit):
        cp.record(wired, "abc", "L0H0")


@pytest.mark.parametrize("kind", ["edited", "ablated"])
def test_a_block_never_passes_off_another_models_result(wired, kind):
    def block():
        edit = cp.Edit("L1H0", scale=0) if kind == "edited" else "L1H0"
        return getattr(cp, kind)(wired, edit)

    with block():
        cp.token_losses(wired, "abcab")
        cp.token_losses(random_toy(), [1, 2])
        with pytest.raises(cp.InputError, match="loads its own copy of wired-2l"):
            cp.token_losses("wired-2l", "abcab")
    with pytest.raises(cp.InputError, match="No forward pass"), block():
        cp.token_losses(copy.deepcopy(wired), "abcab")
    with pytest.raises(cp.InputError, match="No forward pass"), block():
        copy.deepcopy(wired)("abcab")


@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom"])
@torch.no_grad()
def test_hidden_states_show_an_edit_of_the_stream(family):
    model, tokens = tiny(family), random_ids(1, 4)
    clean = model(tokens, output_hidden_states=True).hidden_states
    with cp.edited(model, cp.Edit("L1", add=VECTOR)):
        found = model(tokens, output_hidden_states=True).hidden_states
        plain = model.base_model(tokens, output_hidden_states=True, return_dict=False)[-1]
    for each in (found, plain):
        torch.testing.assert_close(each[:2], (clean[0], clean[1] + VECTOR))


@pytest.mark.parametrize("change", ["add", "set", "scale", "remove"])
def test_a_tensor_from_inference_mode_lets_gradients_through(change):
    model, tokens, found = tiny("gpt2"), random_ids(1, 4), []
    with torch.inference_mode():
        frozen = VECTOR.clone()
    for vector in (frozen, VECTOR):
        with cp.edited(model, cp.Edit("L1", positions=1, **{change: vector})):
            loss = model(tokens, labels=tokens).loss
        found.append(torch.autograd.grad(loss, model.transformer.wpe.weight))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("shape", ["smollm2", "gemma"])
@torch.no_grad()
def test_roles_choose_the_same_tokens_in_an_analysis_and_in_the_users_own_passes(shape):
    model, turns = chat_model(shape), chat("Name the user", "cat dog red")
    index = cp.record(model, [turns], "L0").index
    ids = torch.tensor([index["token_id"].tolist()])
    user, reply = (index.index[index["role"] == role].tolist() for role in ("user", "assistant"))
    assert "".join(index["token"][user]) == "Name the user"
    for positions, at in [("user", user), ("generated", [i - 1 for i in reply])]:
        with hooked(layers_of(model)[1], slice(None), adding(VECTOR, at)):
            expected = cp.token_losses(model, [turns])["loss"]
        with cp.edited(model, cp.Edit("L1", add=VECTOR, positions=positions)):
            np.testing.assert_allclose(cp.token_losses(model, [turns])["loss"], expected, atol=1e-4)
            own = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:])
        assert float(own) == pytest.approx(expected.mean(), abs=1e-4)
    table = cp.generate(
        model, [turns], cp.Edit("L1", add=VECTOR, positions="user"), max_new_tokens=2
    )
    with hooked(layers_of(model)[1], slice(None), adding(VECTOR, user)):
        assert table["text_edited_ids"].item() == greedy(uncached(model), ids[0].tolist(), 2)[0]


@pytest.mark.parametrize("stop", [KeyboardInterrupt, RuntimeError])
def test_nothing_stays_on_the_model_after_an_interrupt(stop):
    model, tokens = tiny("gpt2"), random_ids(1, 4)
    clean = model(tokens).logits

    def interrupt(x):
        raise stop

    edits = cp.Edit("L0H1", scale=0), cp.Edit("L1N", apply=interrupt)
    with pytest.raises(stop):
        cp.generate(model, tokens, *edits)
    with pytest.raises(stop), cp.edited(model, *edits):
        model.generate(tokens, max_new_tokens=2, pad_token_id=0)
    assert not any({"forward", "generate"} & set(vars(module)) for module in model.modules())
    assert model(tokens).logits.equal(clean) and "edited" not in cp.score_heads(model, tokens).attrs


@torch.no_grad()
def test_around_a_task_the_prompt_ends_where_the_answer_starts():
    model = chat_model()
    task = cp.Task([chat("cat")], [chat("dog")], ["one two three"], unequal="align")
    prompt = cp.record(model, task.clean, "L0").index["token_id"].tolist()
    answer, n = model.tokenizer.encode("one two three"), len(prompt)
    for positions, at in [("end", [n - 1]), ("reply", slice(n, None))]:
        with hooked(layers_of(model)[1], slice(None), adding(VECTOR, at)):
            logits = model(torch.tensor([prompt + answer])).logits[0, n - 1 : -1]
        with cp.edited(model, cp.Edit("L1", add=VECTOR, positions=positions)):
            found = cp.evaluate(model, task)["clean"].item()
        expected = logits.log_softmax(1)[range(len(answer)), answer].sum()
        assert found == pytest.approx(float(expected), abs=1e-4)
