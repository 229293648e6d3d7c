import numpy as np
import pandas as pd
import pytest
import reference
import torch
from builders import random_ids, tiny

import circuit_probe as cp


def test_the_top_examples_are_those_of_the_models_own_patterns():
    model, prompts = tiny("llama", "eager"), [random_ids(n, seed=n) for n in (9, 30, 17)]
    rows = []
    for index, ids in enumerate(prompts):
        for query, row in enumerate(reference.patterns(model, ids)[1, 2]):
            if keys := reference.targets("induction", ids.tolist(), query):
                key = max(keys, key=row.__getitem__)
                rows.append([row[key], index, query, ids[query], key, ids[key]])
    table = cp.top_examples(model, "L1H2", prompts, top_k=7, batch_size=2)
    columns = ["prompt_index", "position", "token_id", "attended_position", "attended_token_id"]
    expected = sorted(rows, reverse=True)[:7]
    np.testing.assert_allclose(table[["attention", *columns]], expected, atol=1e-5)


def test_a_context_shows_no_part_of_a_character(wired):
    text = "It’s John’s dog, it’s John’s"
    contexts = cp.top_examples(wired, "L1H0", [text], top_k=50)["context"]
    assert len(contexts) > 10 and all(context in f"<|BOS|>{text}" for context in contexts)


def test_a_generator_is_read_a_part_at_a_time_and_ties_keep_its_order(wired, monkeypatch):
    monkeypatch.setattr("circuit_probe.engine.runs.session._PROMPTS_AT_ONCE", 2)
    texts, batches, asked = ["xyz", "ab a", "qrs", "mnop mn", "cd c"], [], []

    def corpus():
        for text in texts:
            asked.append(len(batches))
            yield text

    def detector(ids):
        batches.append(ids)
        return (ids[:, None] == ids.roll(1)).index_fill(1, torch.tensor(0), False)

    table = cp.top_examples(wired, "L1H0", corpus(), score=detector, top_k=3)
    assert asked == [0, 0, 2, 2, 4] and table.attrs["settings"]["n_prompts"] == 5
    pd.testing.assert_frame_equal(table, cp.top_examples(wired, "L1H0", texts, top_k=3))
    everything = cp.top_examples(wired, "L1H0", texts)
    assert set(everything["token"] + everything["attended_token"]) == {"ab", "mn", "no", "cd"}
    assert everything.query("token == 'n'")["context"].item().endswith("mnop mn")
    with pytest.raises(cp.InputError, match="from prompt 2: Prompt 1 is empty"):
        cp.top_examples(wired, "L1H0", iter(["a", "b", "c", ""]))


def test_a_corpus_with_no_target_gives_an_empty_table_and_says_why(wired):
    with pytest.warns(UserWarning, match="has a target for induction"):
        assert cp.top_examples(wired, "L1H0", "abc").empty
    with pytest.raises(cp.InputError, match="Did you mean 'induction'"):
        cp.top_examples(wired, "L1H0", "abc", score="inducton")


@pytest.mark.parametrize(("family", "last"), [("gpt2", "c_proj"), ("llama", "down_proj")])
@torch.no_grad()
def test_neurons_top_examples_are_those_of_a_plain_hook(family, last):
    model = tiny(family)
    prompts = [[model.config.bos_token_id, *random_ids(n, seed=n).tolist()] for n in (8, 3, 12)]
    projections = [m for name, m in model.named_modules() if name.endswith(f"mlp.{last}")]
    wanted, seen = {"L1N5": (1, 5), "L0N2": (0, 2), "L1N0": (1, 0)}, []
    for projection in projections:
        projection.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0][0]))
    for ids in prompts:
        model(torch.tensor([ids]))
    table = cp.top_examples(model, list(wanted), iter(prompts), top_k=4, batch_size=2)
    assert table["label"].tolist() == np.repeat(list(wanted), 4).tolist()
    for label, (layer, neuron) in wanted.items():
        rows = [
            [seen[2 * index + layer][position, neuron], index, position, ids[position]]
            for index, ids in enumerate(prompts)
            for position in range(1, len(ids))
        ]
        found = table[table["label"] == label]
        columns = ["activation", "prompt_index", "position", "token_id"]
        np.testing.assert_allclose(found[columns], sorted(rows, reverse=True)[:4], atol=1e-5)
    assert len(cp.top_examples(model, head="L0N2", prompts=prompts, top_k=99)) == 8 + 3 + 12


@torch.no_grad()
def test_a_neuron_that_never_fires_has_no_rows():
    model = tiny("gpt2", activation_function="relu")
    model.transformer.h[0].mlp.c_fc.bias[3] = -100
    with pytest.warns(UserWarning, match="never active.*L0N3"):
        assert cp.top_examples(model, "L0N3", [[1, 2, 3]]).empty


@pytest.mark.parametrize(
    ("places", "options", "message"),
    [
        ("L0N99999", {}, "no neuron L0N99999"),
        ("L0N", {}, "cannot rank L0N"),
        ("MLP0", {}, "cp.record"),
        (["L0H0", "L0H1"], {}, "one head alone"),
        ("L0N1", {"score": "previous_token"}, "leave it out"),
        ("L0.F1", {}, "with_features"),
        ("L0X1", {}, "not a place"),
    ],
)
def test_what_has_no_top_examples_is_refused(places, options, message):
    with pytest.raises(cp.InputError, match=message):
        cp.top_examples(tiny("gpt2"), places, [[1, 2, 3]], **options)
