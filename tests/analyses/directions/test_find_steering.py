"""Choosing how to steer, against `cp.generate`, plain forward passes and a planted answer."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from builders import tiny
from planted import HALF, drawn, halves, planted

import circuit_probe as cp
from circuit_probe.analyses.directions import find_steering
from circuit_probe.analyses.directions.trials import Trial, read_replies, write_replies
from circuit_probe.engine.options import Options
from circuit_probe.engine.runs.entry import in_session
from circuit_probe.inputs.prompts.batches import Prompts
from circuit_probe.models.loading.live import take
from circuit_probe.progress import Bar

SAMPLES = Path(__file__).parents[2] / "formats" / "directions"
FEW = {"strengths": [0.01, 1], "max_new_tokens": 6}


@pytest.fixture(scope="module")
def steering():
    return cp.find_steering(planted(), halves(), **FEW)


def test_the_chosen_edit_moves_fresh_replies_to_the_other_half(steering):
    table = cp.generate(planted(), drawn(8, HALF, 50, seed=9), steering.edit, max_new_tokens=6)
    assert np.min(table["text_ids"].tolist()) >= HALF > np.max(table["text_edited_ids"].tolist())
    assert steering.found and steering.trials["chosen"].tolist() == [False, True]
    shifts = steering.checks.set_index("condition")["shift"]
    assert shifts["no_edit"] == 0 and shifts["edit"] == pytest.approx(1, abs=0.15)
    assert f"shift by {shifts['edit']:.2f}" in steering.sentences()[0]


def test_the_reported_replies_are_those_of_the_edit(steering):
    prompts = [halves()["high"][index] for index in steering.replies["prompt_index"]]
    table = cp.generate(planted(), prompts, steering.edit, max_new_tokens=6)
    columns = ["prompt", "text", "text_edited"]
    pd.testing.assert_frame_equal(steering.replies[columns], table[columns])
    pairs = [list(pairwise(ids)) for ids in table["text_edited_ids"]]
    repeated = np.mean([[pair in own[:i] for i, pair in enumerate(own)] for own in pairs])
    assert steering.checks["repetition"][1] == pytest.approx(repeated)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "lfm2"])
def test_stacked_trials_write_and_read_as_plain_runs_do(family):
    model, prompts = tiny(family), drawn(5, 1, 60)
    vectors = torch.randn(3, 32, generator=torch.Generator().manual_seed(0)).numpy()
    trials = [Trial(0, 0 * vectors[0]), Trial(0, vectors[1]), Trial(1, 3 * vectors[2])]

    def stacked(session):
        read, bar = session.own_prompts(prompts), Bar("", None)
        replies = write_replies(session, read, trials, 7, bar)
        return replies, *read_replies(session, read, replies, bar)

    replies, streams, surprise = in_session(take(model), Options(), stacked)
    for index, trial in enumerate(trials):
        table = cp.generate(model, prompts, trial.edit, max_new_tokens=7)
        assert replies[index] == table["text_edited_ids"].tolist()
        for row, (prompt, reply) in enumerate(zip(prompts, replies[index], strict=True)):
            with torch.no_grad():
                run = model(torch.tensor([prompt + reply]), output_hidden_states=True)
            logs = run.logits[0, len(prompt) - 1 : -1].log_softmax(1)
            median = np.median(-logs[range(len(reply)), reply]) if reply else np.nan
            stream = run.hidden_states[1][0, len(prompt) :].mean(0)
            np.testing.assert_allclose(streams[index, row], stream, atol=1e-4)
            np.testing.assert_allclose(surprise[index, row], median, atol=1e-4)


def test_the_side_effect_is_the_divergence_on_text_edited_throughout(steering, monkeypatch):
    text = np.array(drawn(1, 1, 50))
    monkeypatch.setattr(find_steering, "bundled_reference", lambda *_, **__: Prompts(list(text)))
    found = cp.find_steering(model := planted(), halves(), **FEW).checks["side_effect"][1]
    vector = torch.tensor(steering.vectors["vector"][0])
    add = [("blocks.1.hook_resid_pre", lambda x, hook: x + vector)]
    with torch.no_grad():
        p, q = (
            model.run_with_hooks(torch.tensor(text), fwd_hooks=x).log_softmax(2) for x in ([], add)
        )
    assert found == pytest.approx(float((p.exp() * (p - q)).sum(2).mean()), abs=1e-4)


def test_a_judge_replaces_the_line():
    def low_share(text):
        return np.mean([int(word) < HALF for word in text.split()])

    steering = cp.find_steering(planted(), halves(), judge=low_share, **FEW)
    assert steering.trials["shift"].tolist() == [0, 1] and steering.found


def test_two_random_halves_of_one_set_give_nothing():
    model, prompts, found = tiny("llama"), drawn(36, 1, 60), []
    for seed in range(20):
        mixed = [prompts[index] for index in np.random.default_rng(seed).permutation(36)]
        found.append(cp.find_steering(model, {"a": mixed[:18], "b": mixed[18:]}, seed=seed, **FEW))
    assert sum(each.found for each in found) <= 1
    with pytest.raises(cp.InputError, match="No edit was found.*do not clearly differ"):
        _ = found[0].edit


def test_an_edit_that_is_too_weak_is_not_found():
    weak = cp.find_steering(planted(), halves(), strengths=0.01, max_new_tokens=6)
    assert not weak.found and "does not clearly beat" in str(weak)


def test_it_is_stored_and_drawn(steering, tmp_path):
    cp.export(steering, tmp_path / "s.json")
    stored = cp.read_circuit(tmp_path / "s.json")
    assert (str(stored), repr(stored.edit)) == (str(steering), repr(steering.edit))
    assert cp.plot(stored).axes and "shift" in stored._repr_html_()
    assert cp.read_circuit(SAMPLES / "steering_v2.json").edit._note()["at"] == ["L1"]


@pytest.mark.parametrize(
    ("sets", "options", "message"),
    [
        (halves(8), {}, "split in 3"),
        (halves(), {"max_new_tokens": 60}, "would pass the model's context of 64"),
        (halves(), {"layers": [2]}, "has no L2"),
        (halves(), {"strengths": [-1]}, "A strength is -1"),
        (halves(), {"judge": lambda text: "good"}, "must return a finite number"),
        (halves(), {"positions": {0, 1}}, "one position"),
    ],
)
def test_bad_input_to_steering_is_named(sets, options, message):
    with pytest.raises(cp.InputError, match=message):
        cp.find_steering(planted(), sets, **options)


def test_copies_of_the_prompts_add_no_confidence(steering):
    copied = cp.find_steering(planted(), {name: x * 3 for name, x in halves().items()}, **FEW)
    pd.testing.assert_frame_equal(copied.checks, steering.checks, atol=1e-4)
