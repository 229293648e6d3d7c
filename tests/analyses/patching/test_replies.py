"""Whole answers, against plain hooks that run one prompt and one answer at a time."""

import numpy as np
import pandas as pd
import pytest
import torch
from builders import tiny
from chat_templates import SHAPES, chat, chat_model
from plain_hooks import greedy, layers_of, skipped_starts, uncached

import circuit_probe as cp
from circuit_probe.analyses.patching import metrics

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")

START = list(range(30, 41))  # Longer than the sliding windows.
CLEAN = [START + x for x in ([1, 2, 3], [4, 5, 6, 7], [8, 9, 3])]
CORRUPT = [START + x for x in ([1, 12, 3], [14, 5, 6, 7], [8, 19, 3])]
# The wrong answers part at once and go on longer; part late and go on; and part at the end.
RIGHT, WRONG = [[20], [21, 22, 23, 24], [25, 26]], [[27, 28, 29], [21, 42, 43], [25, 44]]


def replies(metric="logit_diff", corrupt=CORRUPT, **options):
    return cp.Task(CLEAN, corrupt, RIGHT, WRONG, metric=metric, long_answers="all", **options)


def log_probs(model, prompt, answer):
    logits = model(torch.tensor([prompt + answer]), use_cache=False).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(1)


def of_answer(model, prompt, answer):
    return log_probs(model, prompt, answer)[range(len(answer)), answer]


def head_outputs(model):
    attention = layers_of(model)[0].self_attn
    return attention.o_proj if hasattr(attention, "o_proj") else attention.out_proj


def plain_parts(model, pair, metric, patched=None, corrupt=CORRUPT):
    """Each token's part of the corrupt metric, with head L0H1 clean at the `patched` positions."""

    def run(answer):
        kept = []
        with head_outputs(model).register_forward_pre_hook(lambda _, x: kept.append(x[0])):
            clean = log_probs(model, CLEAN[pair], answer)

        def put(_, x):
            z = x[0].clone()
            if patched is not None:
                z[:, patched, 8:16] = kept[0][:, patched, 8:16]
            return z

        with head_outputs(model).register_forward_pre_hook(put):
            found = log_probs(model, corrupt[pair], answer)
        own = found[range(len(answer)), answer]
        own = (clean.exp() * (found - clean)).sum(1) if metric == "kl" else own
        return np.pad(own.detach().numpy(), (0, 4 - len(answer)))

    return run(RIGHT[pair]) - (run(WRONG[pair]) if metric == "logit_diff" else 0)


@pytest.mark.parametrize(
    ("family", "metric", "batch_size", "skips"),
    [
        ("llama", "logit_diff", None, True),
        ("llama", "kl", 2, True),
        ("mistral", "logit_diff", 4, True),
        ("gemma2", "log_prob", 1, True),
        ("lfm2", "logit_diff", None, False),
        ("qwen3_next", "logit_diff", 1, False),
    ],
)
def test_metrics_and_exact_effects_equal_plain_hooks(
    family, metric, batch_size, skips, monkeypatch
):
    monkeypatch.setattr(metrics, "_BLOCK_LOGITS", 3 * 60)
    monkeypatch.setattr(metrics, "_BLOCK_TOKENS", 25)
    model, task, options = tiny(family), replies(metric), {"batch_size": batch_size}
    clean, corrupt = (
        np.array([plain_parts(model, i, metric, corrupt=side) for i in range(3)])
        for side in (CLEAN, CORRUPT)
    )
    found = cp.evaluate(model, task, by_token=True, **options)
    at = found["prompt_index"], found["reply_index"]
    np.testing.assert_allclose(found[["clean", "corrupt"]].T, [clean[at], corrupt[at]], atol=1e-4)

    skipped = skipped_starts(monkeypatch)
    options |= {"by_position": ["prompt", "end", "reply"], "only": "L0H1"}
    table = cp.patch(model, task, by_prompt=True, by_token=True, **options)
    assert set(skipped) == {len(START) - 1 if skips else 0}
    gap = table.attrs["clean"] - table.attrs["corrupt"]
    assert gap == pytest.approx((clean - corrupt).sum(1).mean(), abs=1e-4)
    for (pair, position), rows in table.groupby(["prompt_index", "position"]):
        n = len(CLEAN[pair])
        patched = {"prompt": slice(n), "end": slice(n - 1, n), "reply": slice(n, None)}[position]
        expected = plain_parts(model, pair, metric, patched) - corrupt[pair]
        np.testing.assert_allclose(rows["effect"] * gap, expected, atol=1e-4, rtol=0)
    whole = table.groupby("position", sort=False)["effect"].sum() / 3
    np.testing.assert_allclose(cp.patch(model, task, **options)["effect"], whole, atol=1e-4)


@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_an_answers_tokens_are_each_others_twins_after_unequal_prompts(direction):
    model, corrupt = tiny("llama"), [START + x for x in ([1, 12, 13, 3], [14, 6, 7], [8, 19, 3])]
    table = cp.patch(
        model,
        replies(corrupt=corrupt, unequal="align"),
        only="L0H1",
        by_position="generated",
        direction=direction,
        by_prompt=True,
    )
    changes = []
    for pair in range(3):
        donor, base = (CLEAN[pair], corrupt[pair])[:: 1 if direction == "denoise" else -1]
        changes.append(0)
        for sign, answer in ((1, RIGHT[pair]), (-1, WRONG[pair])):
            kept, n = [], len(answer) + 1

            def put(_, x, kept=kept, n=n):
                kept.append(x[0].clone())
                kept[-1][:, -n:, 8:16] = kept[0][:, -n:, 8:16]
                return kept[-1]

            with head_outputs(model).register_forward_pre_hook(put):
                patched = [of_answer(model, x, answer).sum() for x in (donor, base)][1]
            changes[-1] += sign * (patched - of_answer(model, base, answer).sum()).item()
    gap = (table.attrs["clean"] - table.attrs["corrupt"]) * (1 if direction == "denoise" else -1)
    np.testing.assert_allclose(table["effect"] * gap, changes, atol=1e-4)


@pytest.mark.parametrize("metric", ["logit_diff", "log_prob"])
def test_estimates_for_each_token_are_the_limit_of_exact_patches(metric, monkeypatch):
    monkeypatch.setattr(metrics, "_BLOCK_LOGITS", 3 * 60)
    model = tiny("mistral")
    table = model.get_input_embeddings().weight.data
    table[[12, 14, 19]] = table[[2, 4, 9]] + 1e-4 * table[6]
    options = {"by_position": ["prompt", "reply"], "by_token": True, "dtype": "float64", "only": 1}
    exact, *estimates = (
        cp.patch(model, replies(metric), method=method, steps=2, **options)
        for method in ("exact", "gradient", "integrated")
    )
    assert exact["exact"].all() and exact["effect"].abs().max() > 0.01
    for estimate in estimates:
        assert not estimate["exact"].any()
        np.testing.assert_allclose(estimate["effect"], exact["effect"], atol=2e-3, rtol=2e-3)


def test_a_path_to_a_key_equals_plain_hooks():
    model, falls = tiny("llama", num_key_value_heads=4), []
    keys = layers_of(model)[1].self_attn.k_proj
    for pair in range(3):
        for sign, answer in ((1, RIGHT[pair]), (-1, WRONG[pair])):
            zs, ks = [], []

            def send(_, x, zs=zs):
                zs.append(x[0].clone())
                zs[-1][..., 8:16] = zs[0][..., 8:16]
                return zs[-1]

            def receive(_, x, y, ks=ks):
                return torch.cat([y[..., :16], ks[1][..., 16:24], y[..., 24:]], -1)

            keep = keys.register_forward_hook(lambda _, x, y, ks=ks: ks.append(y))
            with keep, head_outputs(model).register_forward_pre_hook(send):
                of_answer(model, CORRUPT[pair], answer), of_answer(model, CLEAN[pair], answer)
            with keys.register_forward_hook(receive):
                patched = of_answer(model, CLEAN[pair], answer)
            falls.append(sign * (of_answer(model, CLEAN[pair], answer) - patched).sum().item())
    table = cp.patch_paths(model, replies(), "L1H2.k", only="L0H1")
    gap = table.attrs["clean"] - table.attrs["corrupt"]
    assert table["effect"].item() * gap == pytest.approx(sum(falls) / 3, abs=1e-4)


def test_a_function_is_given_the_logits_of_each_whole_answer():
    def own(logits, prompt_index):
        answers = torch.tensor([RIGHT[pair] for pair in prompt_index])
        return logits.log_softmax(2).gather(2, answers[..., None]).sum((1, 2))

    model = tiny("llama")
    for method in ("exact", "gradient"):
        found, expected = (cp.patch(model, replies(x), method=method) for x in (own, "log_prob"))
        pd.testing.assert_frame_equal(found, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(cp.InputError, match="by_token cannot split"):
        cp.evaluate(model, replies(own), by_token=True)


def test_the_models_own_replies_are_its_greedy_ones_and_are_recorded():
    model = tiny("llama")
    own = [greedy(uncached(model), prompt, 3)[0] for prompt in CLEAN]
    model.generation_config.eos_token_id = end = own[1][2]
    own = [row[: [*row, end].index(end)] for row in own]
    found = cp.evaluate(model, cp.Task(CLEAN, CORRUPT, reply_tokens=3))
    expected = [of_answer(model, *each).sum().item() for each in zip(CORRUPT, own, strict=True)]
    np.testing.assert_allclose(found["corrupt"], expected, atol=1e-4)
    assert found.attrs["replies"] == [" ".join(map(str, row)) for row in own]
    assert found["clean_choice_id"].tolist() == [row[0] for row in own]
    model.generation_config.eos_token_id = own[2][0]
    with pytest.raises(cp.InputError, match="reply to the clean prompt is empty"):
        cp.evaluate(model, cp.Task(CLEAN, CORRUPT, reply_tokens=3))


def test_a_copied_reply_needs_the_two_induction_heads_and_no_other(wired):
    task = cp.Task(["abcdefgh.a", "stuvwxyz.s"], ["ebcdafgh.a", "wtuvsxyz.s"], ["bcd", "tuv"])
    assert cp.evaluate(wired, task, by_token=True)["clean_choice"].tolist() == list("bcdtuv")
    effects = cp.patch(wired, task, direction="noise").set_index("label")["effect"]
    assert effects[["L0H0", "L1H0"]].min() > 0.9
    assert effects.drop(["L0H0", "L1H0"]).abs().max() < 1e-3
    unrelated = cp.Task(task.clean, ["aijklmno.a", "sijklmno.s"], task.answers)
    parts = cp.patch(wired, unrelated, direction="noise", by_token=True, only="L1H0")
    assert parts["reply_token"].tolist() == list("bcd") and parts["effect"].min() > 0.1


def test_an_open_edit_knows_where_the_prompt_ends_and_a_hook_cannot():
    model, task, shift = tiny("llama"), replies("log_prob"), torch.arange(32).cos()
    with cp.edited(model, cp.Edit("L1", add=shift, positions="end")):
        found = cp.evaluate(model, task)["clean"]
    for pair, prompt in enumerate(CLEAN):

        def add(_, x, prompt=prompt):
            return x[0].index_add(1, torch.tensor([len(prompt) - 1]), shift[None, None])

        with layers_of(model)[1].register_forward_pre_hook(add):
            expected = of_answer(model, prompt, RIGHT[pair]).sum().item()
        assert found[pair] == pytest.approx(expected, abs=1e-4)
    layers_of(model)[1].register_forward_pre_hook(
        lambda _, x: torch.cat([x[0][:, :-1], x[0][:, -1:] + shift], 1)
    )
    with pytest.raises(cp.InputError, match="take the answer for part of the prompt"):
        cp.evaluate(model, task)


def test_evaluate_refuses_no_gap():
    table = cp.evaluate(tiny("llama"), replies(corrupt=CLEAN))
    assert table["gap"].abs().max() < 1e-5 and table["prompt_index"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("shape", SHAPES)
def test_roles_and_spans_are_patched_whole(shape):
    model = chat_model(shape)
    sides = (
        [chat("Name the user", "Yes", f"What is the capital of {name}?", system="Be brief.")]
        for name in ("France", "Spain")
    )
    task = cp.Task(*sides, "Paris is the capital", positions={"asked": cp.Span("of France")})
    names = ["system", "user", "asked", cp.Span("France?"), "end", "reply"]
    table = cp.patch(model, task, "residual", by_position=names, only=0).set_index("position")
    assert table["token"].drop("end").str.strip().to_dict() == {
        "system": "Be brief.",
        "user": "What is the capital of France?",
        "asked": "of France",
        "span:France?": "France?",
        "reply": "Paris is the",
    }
    assert table["role"].tolist() == ["system", "user", "user", "user", "template", "assistant"]
    # The embeddings differ only at the country, so whatever holds it restores everything.
    np.testing.assert_allclose(table["effect"], [0, 1, 1, 1, 0, 0], atol=1e-4)
    again = cp.patch(model, task, "residual", only=table.reset_index())
    np.testing.assert_allclose(again["effect"], table["effect"], atol=1e-5)


def test_the_built_in_chat_task_and_the_templates_options():
    model = chat_model("qwen3")
    task = cp.make_task("chat-capitals", model, n=2)
    country = task.positions["subject"][0].text
    assert country in task.clean[0][0]["content"] and country in task.answers[0][0]
    options = {"chat_template_kwargs": {"enable_thinking": False}}
    stored = cp.evaluate(model, cp.Task(**task.arguments() | options))
    pd.testing.assert_frame_equal(stored, cp.evaluate(model, task, **options))
    ids = model.tokenizer.apply_chat_template(
        task.clean[0], add_generation_prompt=True, return_dict=True, enable_thinking=False
    )["input_ids"]
    right, wrong = (
        of_answer(model, ids, model.tokenizer.encode(x[0][0])).sum().item()
        for x in (task.answers, task.wrong)
    )
    assert stored["clean"][0] == pytest.approx(right - wrong, abs=1e-4)


CHATS = [chat("Name the cat")], [chat("Name the dog")]
SPAN_ROW = pd.DataFrame({"label": ["L0H0"], "position": "span"})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: cp.patch(m, cp.Task(*CHATS, "Yes" + " cat" * 128)), "context is 128. Shorten"),
        (lambda m: cp.patch(m, cp.Task(*CHATS, reply_tokens=128)), "Lower reply_tokens"),
        (lambda m: cp.patch(m, cp.Task(*CHATS), only=SPAN_ROW), "Pass it again as by_position"),
        (lambda m: cp.Task(*CHATS, ""), "answers is empty"),
        (lambda m: cp.Task(*CHATS, "Yes", reply_tokens=3), "one or the other"),
        (lambda m: cp.Task(*CHATS, wrong="No", reply_tokens=3), "no wrong answers"),
        (lambda m: cp.patch("toy-2l", "chat-capitals"), "no chat template"),
        (lambda m: cp.patch(m, cp.Task(*CHATS), by_position="system"), "no system message"),
        (lambda m: cp.patch(m, cp.Task(*CHATS), by_position="reply"), "has no reply"),
        (lambda m: cp.patch(m, cp.Task(*CHATS, " Yes cat")), "begins a line"),
        (lambda m: cp.patch(m, cp.Task(*CHATS, "Yes cat", "Yes")), "'Yes' is the start of"),
    ],
)
def test_a_reply_that_cannot_be_scored_is_refused(call, message):
    with pytest.raises(cp.InputError, match=message):
        call(chat_model("qwen3"))
