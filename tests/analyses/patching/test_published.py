"""GPT-2's figures on eight prompts, as TransformerLens's notebooks print them."""

import pytest
from pairs import eight_prompts

import circuit_probe as cp

TASK = eight_prompts()


def assert_figures(table, figures):
    found = table.set_index("label")["effect"][list(figures)]
    assert found.tolist() == pytest.approx(list(figures.values()), abs=1e-3)


@pytest.mark.parametrize(
    ("site", "method", "figures"),
    [
        ("head", "exact", {"L10H7": -0.4799, "L5H5": 0.3435, "L8H6": 0.3186, "L9H9": 0.2636}),
        ("value", "exact", {"L8H6.v": 0.3172, "L7H9.v": 0.2084}),
        ("head", "gradient", {"L10H7": -0.4033, "L5H5": 0.2823, "L8H6": 0.3593, "L9H9": 0.3768}),
    ],
)
def test_denoising_a_head_gives_the_published_effect(gpt2, site, method, figures):
    table = cp.patch(gpt2, TASK, site, method=method, only=list(figures))
    assert_figures(table, figures)
    assert [table.attrs["clean"], table.attrs["corrupt"]] == pytest.approx(
        [3.5519, -3.5519], abs=1e-3
    )


def test_the_first_mlp_carries_the_second_subject(gpt2):
    assert_figures(cp.patch(gpt2, TASK, "mlp", by_position=[10], only="MLP0"), {"MLP0": 0.8508})


@pytest.mark.parametrize(("method", "effect"), [("gradient", 0.8395), ("integrated", 0.8524)])
def test_the_strongest_name_movers_edge_has_a_separate_prototypes_effect(gpt2, method, effect):
    table = cp.score_edges(gpt2, TASK, method=method).set_index(["source", "target"])
    assert len(table) == 32_491
    assert table["effect"]["L9H9", "logits"] == pytest.approx(effect, abs=1e-3)
