import numpy as np
import pytest
import torch
from builders import random_toy, tiny

import circuit_probe as cp

FEW = {"n_sequences": 4}


def scores(model, label, **options):
    table = cp.induction_profile(model, **FEW | options)
    return table[table["label"] == label].set_index("test")["score"]


def test_the_wired_head_matches_one_token_and_no_more(wired):
    expected = {"exact": 1, "two_token": 0.25, "three_token": 0.25, "fuzzy": 0, "far": 1}
    assert scores(wired, "L1H0").to_dict() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("n", [2, 3])
def test_a_head_made_to_match_n_tokens_passes_the_tests_up_to_n(n):
    model, seen = random_toy(1, bos_token_id=0, d_vocab=300), []

    def match(pattern, hook):
        same = seen[-1][:, :, None] == seen[-1][:, None]
        run, total = torch.ones_like(same), 0
        for back in range(n):
            run = run & same.roll((back, back + 1), (1, 2))
            total = total + 20.0 * run
        future = torch.ones_like(same).triu(1)
        return total.masked_fill(future, -torch.inf).softmax(2)[:, None].expand_as(pattern)

    model.embed.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    with model.hooks([("blocks.0.attn.hook_pattern", match)]):
        found = scores(model, "L0H0")
    assert found["two_token"] == pytest.approx(1)
    assert found["three_token"] == pytest.approx(1 if n == 3 else 0.25)


@torch.no_grad()
def test_a_head_that_cannot_tell_neighbours_apart_passes_the_fuzzy_test(wired):
    wired.W_E[2::2] = wired.W_E[1::2]
    assert scores(wired, "L1H0")["fuzzy"] > 0.999


def test_a_window_shorter_than_the_distance_fails_only_the_far_test():
    found = scores(tiny("mistral", sliding_window=60), "L1H0")
    assert found["far"] == 0 and (found.drop("far") > 0).all()


@pytest.mark.parametrize("prepend_bos", [True, False])
@torch.no_grad()
def test_uniform_attention_scores_about_chance_and_exact_is_the_induction_score(prepend_bos):
    model, options = random_toy(bos_token_id=0), FEW | {"prepend_bos": prepend_bos}
    model.blocks[0].attn.W_Q.zero_(), model.blocks[0].attn.b_Q.zero_()
    table = cp.induction_profile(model, **options)
    uniform = table.query("layer == 0")
    np.testing.assert_allclose(uniform["score"], uniform["chance"], atol=1e-6)
    expected = cp.score_heads(model, **options)[["induction", "induction_sem", "induction_chance"]]
    np.testing.assert_allclose(table.query("test == 'exact'").iloc[:, 4:], expected, atol=1e-6)


def test_a_test_that_does_not_fit_the_context_is_nan_and_says_so():
    with pytest.warns(UserWarning, match="too small for three_token"):
        found = scores(random_toy(n_ctx=16), "L0H0")
    assert found.index[found.isna()].tolist() == ["three_token"]
