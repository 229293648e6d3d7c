import numpy as np
import pandas as pd
import pytest
import reference
import torch
from builders import BILINEAR, POSITIONS, random_ids, random_toy, tiny

import circuit_probe as cp

PROMPTS = [random_ids(n, high=5, seed=n) for n in (14, 25)]


def contrast(scores, ids, name="induction"):
    """`scores` is `[query, key]`, and not finite on the keys that a query cannot see."""
    found = []
    for query, row in enumerate(scores):
        keys = [k for k in reference.targets(name, ids.tolist(), query) if np.isfinite(row[k])]
        found += [row[keys].mean() - row[np.isfinite(row)].mean()] if keys else []
    return np.mean(found)


def test_the_wired_heads_keys_are_explained_by_the_previous_token_head(wired):
    table = cp.explain_attention(wired, "L1H0", n_sequences=4)
    assert table.iloc[0, :2].tolist() == ["embed", "L0H0"]
    assert table["contribution"][0] > 40 > 2 > table["contribution"][1:].abs().max()
    previous = cp.explain_attention(wired, "L0H0", score="previous_token", n_sequences=2)
    assert previous.iloc[0, :2].tolist() == ["position", "position"]


@pytest.mark.parametrize("family", BILINEAR)
def test_the_terms_sum_to_the_log_odds_of_the_models_own_pattern(family):
    model = tiny(family, "eager")
    with np.errstate(divide="ignore"):
        real = [contrast(np.log(reference.patterns(model, p)[1, 3]), p) for p in PROMPTS]
    table = cp.explain_attention(model, "L1H3", PROMPTS)
    assert table["contribution"].sum() == pytest.approx(np.mean(real), abs=1e-4)
    sources = {"embed", "position", "bias", "MLP0", "L0H0", "L0H1", "L0H2", "L0H3"}
    assert set(table["query_source"]) == set(table["key_source"]) == sources


@pytest.mark.parametrize("positions", POSITIONS)
@torch.no_grad()
def test_a_term_equals_the_dense_product_of_two_writes(positions):
    model = random_toy(2, "LN", positions)
    dense, found = reference.Dense(model), []
    for ids in PROMPTS:
        cache = model.run_with_cache(ids[None])[1]
        attention = model.blocks[0].attn
        z = cache["z", 0][0, :, 1] - attention.b_V[1] - model.blocks[0].ln1.b @ attention.W_V[1]
        scale = cache["blocks.1.ln1.hook_scale"][0]
        queries, keys = dense.E[ids] / scale, z.double() @ dense.W("O", 0, 1) / scale
        scores = np.full((len(ids), len(ids)), np.nan)
        for q, k in zip(*np.tril_indices(len(ids)), strict=True):
            scores[q, k] = queries[q] @ dense.QK(1, 2, q - k) @ keys[k] / 2
        found.append(contrast(scores, ids, "duplicate_token"))
    table = cp.explain_attention(model, "L1H2", PROMPTS, score="duplicate_token")
    row = table.query("query_source == 'embed' and key_source == 'L0H1'").iloc[0, 2:].tolist()
    np.testing.assert_allclose(row, [np.mean(found), np.std(found, ddof=1) / 2**0.5], atol=1e-6)
    assert table["contribution"].abs().is_monotonic_decreasing


def test_a_detector_is_explained_like_the_score_that_it_copies():
    def previous(ids):
        return torch.ones(len(ids) - 1).index_fill(0, torch.tensor(0), 0).diag(-1).bool()

    tables = [
        cp.explain_attention(random_toy(), "L1H0", PROMPTS, score=score, batch_size=size)
        for score, size in ((previous, 1), ("previous_token", 2))
    ]
    pd.testing.assert_frame_equal(*(table.head(20) for table in tables), atol=1e-6)


def test_what_cannot_be_explained_is_refused(wired):
    with pytest.raises(cp.UnsupportedModelError, match="not bilinear"):
        cp.explain_attention(tiny("qwen3"), "L1H0", PROMPTS)
    with pytest.raises(cp.InputError, match="a token that repeats"):
        cp.explain_attention(wired, "L1H0", "abc")
    with pytest.warns(UserWarning, match="1 prompt.* left out"):
        assert cp.explain_attention(wired, "L1H0", ["abc", "abab"])["contribution_sem"].isna().all()
    hook = ("blocks.1.attn.hook_k", lambda k, hook: 2 * k)
    with wired.hooks([hook]), pytest.raises(cp.UnsupportedModelError, match="from the real score"):
        cp.explain_attention(wired, "L1H0", "abab")
