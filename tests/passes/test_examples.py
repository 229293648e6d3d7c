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


def test_a_generator_is_read_a_part_at_a_time_and_ties_keep_its_order(wired, monkeypatch):
    monkeypatch.setattr("circuit_probe.passes.examples._PROMPTS_AT_ONCE", 2)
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
