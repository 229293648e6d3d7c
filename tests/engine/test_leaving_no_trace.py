import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from builders import random_ids, tiny
from reference import assert_scores

import circuit_probe as cp
from benchmarks import interrupts
from circuit_probe.engine.runs.session import Session
from circuit_probe.models.hooks.changes import Changes

TOKENS = random_ids(2, 14)


class Calling(cp.Pass):
    layers = (0,)

    def __init__(self, function):
        self.function = function

    def on_attention(self, view):
        self.result = self.function()


def elsewhere(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result(timeout=60)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupts_at_random_moments_leave_the_model_and_torch_as_they_were():
    model, calls = interrupts.subject()
    for work in calls.values():
        assert interrupts.harm(model, work, interrupts.by_trace, 10) == []


def test_an_interrupt_just_as_a_run_begins_to_clean_up_leaves_gradients_on(wired, monkeypatch):
    leave = Changes.__exit__

    def interrupted(self, *error):
        if sys._getframe(1).f_code is Session.run.__code__:
            raise KeyboardInterrupt
        leave(self, *error)

    monkeypatch.setattr(Changes, "__exit__", interrupted)
    before = interrupts.state(wired)
    with pytest.raises(KeyboardInterrupt):
        cp.score_heads(wired, "abab")
    assert interrupts.state(wired) == before and torch.is_grad_enabled()


@pytest.mark.parametrize("way", ["precision", "allow_tf32", "fp32_precision", "everywhere"])
def test_tf32_is_off_in_our_runs_and_restored(way):
    matmul, newer = torch.backends.cuda.matmul, hasattr(torch.backends, "fp32_precision")
    owner, name, on = {
        "allow_tf32": (matmul, "allow_tf32", True),
        "everywhere": (torch.backends, "fp32_precision", "tf32"),
    }.get(way, (matmul, "fp32_precision", "tf32"))
    if way in ("fp32_precision", "everywhere") and not newer:
        pytest.skip("This torch has only the older switches.")

    def uses_tf32():
        return matmul.fp32_precision == "tf32" if newer else matmul.allow_tf32

    try:
        torch.set_float32_matmul_precision("high") if way == "precision" else setattr(
            owner, name, on
        )
        cp.run(tiny("gpt2"), TOKENS, during := Calling(uses_tf32))
        assert uses_tf32() and not during.result
        if way == "precision":
            assert torch.get_float32_matmul_precision() == "high"
        elif way == "everywhere":
            torch.backends.fp32_precision = "ieee"
            assert not uses_tf32()
    finally:
        torch.set_float32_matmul_precision("highest")
        for each in (torch.backends, matmul, torch.backends.mkldnn.matmul) if newer else ():
            each.fp32_precision = "none"


def test_tf32_stays_off_until_the_last_of_two_threads_has_finished():
    begun, first_done = threading.Event(), threading.Event()

    def outlast():
        begun.set()
        first_done.wait(60)
        return torch.get_float32_matmul_precision()

    second = Calling(outlast)
    thread = threading.Thread(target=cp.run, args=(tiny("gpt2"), TOKENS, second))
    torch.set_float32_matmul_precision("high")
    try:
        cp.run(tiny("gpt2"), TOKENS, Calling(lambda: thread.start() or begun.wait(60)))
        first_done.set()
        thread.join()
        assert (second.result, torch.get_float32_matmul_precision()) == ("highest", "high")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_threads_that_score_one_model_get_what_each_would_alone():
    model, prompts = tiny("gpt2").train(), [random_ids(3, 30, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as threads:
        tables = list(threads.map(lambda ids: cp.score_heads(model, ids, batch_size=1), prompts))
    for ids, table in zip(prompts, tables, strict=True):
        assert_scores(table, cp.score_heads(model, ids))
    assert all(module.training for module in model.modules())


def test_another_threads_own_run_is_neither_seen_nor_changed():
    model, other = tiny("gpt2").bfloat16(), random_ids(1, 9, seed=1)
    expected, scores = model(other).logits, cp.HeadScores()
    cp.run(model, TOKENS, scores, during := Calling(lambda: elsewhere(lambda: model(other).logits)))
    assert torch.equal(during.result, expected) and during.result.requires_grad
    assert_scores(scores.table(), cp.score_heads(model, TOKENS))


def test_a_table_made_inside_an_ablation_says_so(wired):
    scores = cp.HeadScores()
    with cp.ablated(wired, "L0H0", method="zero"), cp.attach(wired, scores):
        wired("abab")
        tables = [cp.score_heads(wired, "abab"), cp.ablate_heads(wired, "L1H0", "abab")]
    for table in (*tables, scores.table()):
        assert table.attrs["ablated"] == [{"heads": ["L0H0"], "method": "zero"}]
    assert "ablated" not in cp.score_heads(wired, "abab").attrs


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda m: cp.score_heads(m, n_sequence=2), "'n_sequences'"),
        (lambda m: cp.ablate_heads(m, "L1H0", method="maen"), "'mean'"),
        (lambda m: cp.score_heads(m, dtype="float23"), "'float32'"),
        (lambda m: cp.ov_circuit(m, "L1H10"), "'L1H[01]'"),
        (lambda m: cp.ov_circuit(m, "L1-H2"), "'L1H2'"),
        (lambda m: cp.check(m, dtyp="float32"), "'dtype'"),
        (lambda m: cp.attach(m, cp.HeadScores(), tokeniser=None), "'tokenizer'"),
    ],
)
def test_a_mistyped_name_gets_the_nearest_right_one(wired, call, hint):
    with pytest.raises(cp.InputError, match=f"Did you mean {hint}"):
        call(wired)
