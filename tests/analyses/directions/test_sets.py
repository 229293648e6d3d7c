"""Directions between two unpaired sets, against plain hooks and planted answers."""

import numpy as np
import pandas as pd
import pytest
import torch
from builders import random_toy
from chat_templates import chat, chat_model
from planted import READ, UNREAD, drawn, halves, planted
from sklearn.linear_model import LogisticRegression

import circuit_probe as cp

pytestmark = pytest.mark.filterwarnings("ignore:The sets' predictions do not clearly differ")
STREAM = "blocks.1.hook_resid_pre"


def cosine(vector, other):
    return float(torch.cosine_similarity(torch.tensor(vector), other, 0))


@pytest.mark.parametrize("tokens", [{}, {"answers": [1, 2], "wrong": 30}])
def test_every_column_equals_plain_hooks(tokens):
    model, sets = planted().requires_grad_(False), halves(10, 14)
    table = cp.find_directions(model, sets, at="L1", batch_size=5, **tokens)
    prompts = [torch.tensor([ids]) for ids in (*sets["low"], *sets["high"])]
    x = torch.stack([model.run_with_cache(ids)[1][STREAM][0, -1] for ids in prompts])
    first, plain = torch.arange(24) < 10, torch.cat([model(ids)[:, -1] for ids in prompts])
    accuracies, moved, gaps = [], [], []
    for tested in table.attrs["halves"]:
        held_out = torch.isin(torch.arange(24), torch.tensor(tested))
        a, b = (x[side & ~held_out].mean(0) for side in (first, ~first))
        right = ((x - (a + b) / 2) @ (a - b) > 0) == first
        accuracies += [right[side & held_out].float().mean() for side in (first, ~first)]
        p, q = (plain[side & ~held_out].softmax(1).mean(0) for side in (first, ~first))

        def likeness(logits, weights=((p + 1e-6) / (q + 1e-6)).log()):  # noqa: B008
            return (
                logits[:, 1:3].mean(1) - logits[:, 30] if tokens else logits.softmax(1) @ weights
            ).mean()

        def add(stream, hook, vector=a - b):
            stream[:, -1] += vector

        second = [prompts[index] for index in tested if index >= 10]
        edited = [model.run_with_hooks(ids, fwd_hooks=[(STREAM, add)])[:, -1] for ids in second]
        moved.append(likeness(torch.cat(edited)) - likeness(plain[~first & held_out]))
        gaps.append(likeness(plain[first & held_out]) - likeness(plain[~first & held_out]))
    row = table.iloc[0]
    np.testing.assert_allclose(row["vector"], x[first].mean(0) - x[~first].mean(0), atol=1e-5)
    assert row["accuracy"] == pytest.approx(float(np.mean(accuracies)))
    assert row["effect"] == pytest.approx(float(sum(moved) / sum(gaps)), abs=1e-4)


@pytest.mark.parametrize("method", ["mean", "logistic"])
def test_a_planted_direction_is_found_read_and_used(method):
    row = cp.find_directions(planted(), halves(), at="L1", method=method).iloc[0]
    assert cosine(row["vector"], READ) > 0.95
    assert (row["accuracy"], row["method"], row["towards"]) == (1, method, "low")
    assert row["effect"] > 0.5 > abs(row["random"]) and abs(row["accuracy_shuffled"] - 0.5) < 0.15


def test_the_probe_is_scikit_learns():
    model, sets = planted(), halves()
    x = cp.record(model, sets["low"] + sets["high"], "L1", positions="end")["L1"].double().numpy()
    probe = LogisticRegression().fit((x - x.mean(0)) / x.var(0).mean() ** 0.5, np.arange(48) < 24)
    vector = cp.find_directions(model, sets, at="L1", method="logistic")["vector"][0]
    assert cosine(vector, torch.tensor(probe.coef_[0]).float()) > 0.9999


def test_a_direction_that_is_written_but_never_read_has_accuracy_and_no_effect():
    # The second token is odd or even, and the last one decides the prediction.
    sets = {
        "odd": [[7, 2 * (n % 12) + 1, n + 1] for n in range(20)],
        "even": [[7, 2 * (n % 12) + 2, n + 26] for n in range(20)],
    }
    unread, read = cp.find_directions(planted(), sets, at="L0", positions=[1, 2]).itertuples()
    assert cosine(unread.vector, UNREAD) > 0.95 and unread.accuracy > 0.9
    assert abs(unread.effect) < 0.02 and read.effect > 0.9


@pytest.mark.parametrize("n_first", [24, 8])
def test_two_random_halves_of_one_set_are_at_chance_whatever_their_sizes(n_first):
    model, prompts, found = random_toy(), drawn(48, 1, 50), []
    for seed in range(20):
        mixed = [prompts[index] for index in np.random.default_rng(seed).permutation(48)]
        sets = {"a": mixed[:n_first], "b": mixed[n_first:]}
        found.append(cp.find_directions(model, sets, at="L1", seed=seed))
    table = pd.concat(found)
    assert abs(table["accuracy"].mean() - 0.5) < 0.05 and table["effect"].notna().sum() <= 1
    assert "do not clearly differ" in found[0].attrs["why_no_effect"]


def test_no_result_depends_on_the_order_or_the_batches():
    model, sets = planted(), halves(9, 12)
    table = cp.find_directions(model, sets).drop(columns="token")
    turned = {name: prompts[::-1] for name, prompts in reversed(sets.items())}
    other = cp.find_directions(model, turned, towards="low", batch_size=1).drop(columns="token")
    pd.testing.assert_frame_equal(table, other, atol=1e-4)


def test_groups_and_copies_stay_in_one_half():
    sets = halves(12, 12)
    sets["low"][5] = sets["low"][0]
    table = cp.find_directions(planted(), sets, groups=dict.fromkeys(sets, range(12)))
    for half in map(set, table.attrs["halves"]):
        assert {index % 12 + 12 * side for index in half for side in (0, 1)} == half
        assert (0 in half) == (5 in half)


def test_a_role_is_averaged_and_a_file_gives_what_its_sets_do(tmp_path):
    model = chat_model()
    texts = {"yes": [f"cat {n}" for n in range(6)], "no": [f"red dog {n}" for n in range(7)]}
    chats = {name: [chat(text) for text in own] for name, own in texts.items()}
    means = []
    for own in chats.values():
        found = cp.record(model, own, "L1", positions="user")
        means.append(pd.DataFrame(found["L1"]).groupby(found.index["prompt_index"]).mean().mean())
    vector = cp.find_directions(model, chats, at="L1", positions="user")["vector"][0]
    np.testing.assert_allclose(vector, means[0] - means[1], atol=1e-4)

    rows = [f"{name};{text}" for name in ("no", "yes") for text in texts[name]]
    (tmp_path / "sets.csv").write_text("\n".join(["Kind;Prompt", *rows]))
    from_file = cp.find_directions(model, tmp_path / "sets.csv", label_column="kind")
    pd.testing.assert_frame_equal(from_file, cp.find_directions(model, texts))
    with pytest.raises(cp.InputError, match="has 13 value.*exactly two"):
        cp.find_directions(model, tmp_path / "sets.csv", label_column="prompt")


@pytest.mark.parametrize(
    ("sets", "options", "message"),
    [
        (halves(5, 24), {}, "'low' has 5 distinct prompts or groups, which is too few"),
        ({"a": [[1, 2]] * 9, "b": drawn(9, 3, 50)}, {}, "'a' has 1 distinct"),
        ({"a": drawn(9, 1, 50), "b": drawn(12, 1, 50)}, {}, "Prompt 0 of 'a' is in 'b' too"),
        (halves() | {"third": [[1]]}, {}, "must be two"),
        ({"a": [], "b": [[1]]}, {}, "In the set 'a'"),
        (halves(), {"towards": "lo"}, "Did you mean 'low'"),
        (halves(), {"groups": {"low": [1]}}, "1 entries for the 24 prompts"),
        (halves(), {"wrong": 3}, "wrong needs answers"),
        (halves(), {"positions": 5}, "Prompt 0 of 'low' has 4 tokens"),
        ("induction", {"answers": 3}, "this is a task"),
    ],
)
def test_bad_sets_are_named(sets, options, message):
    with pytest.raises(cp.InputError, match=message):
        cp.find_directions(planted(), sets, **options)


@pytest.mark.parametrize(("towards", "expected"), [(None, "10"), (9, "9")])
def test_labels_that_are_numbers_sort_and_match_as_numbers(tmp_path, towards, expected):
    rows = pd.DataFrame({"prompt": [f"cat {n}" for n in range(12)], "kind": [9, 10] * 6})
    rows.to_csv(path := tmp_path / "sets.csv", index=False)
    table = cp.find_directions("wired-2l", path, label_column="kind", towards=towards)
    assert table["towards"][0] == expected
