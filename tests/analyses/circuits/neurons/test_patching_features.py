"""Features as sites, in a model built with known features in superposition."""

import numpy as np
import pytest
from superposed import colour_task, superposed, with_known_features

import circuit_probe as cp


@pytest.mark.parametrize("method", ["exact", "integrated"])
def test_a_colours_feature_carries_the_answer_and_an_animals_does_not(method):
    only = ["L0.F0", "L0.F2", "L0.F5", "L0.error", "final.F10", "final.F12"]
    task = colour_task()[0]  # Colour 0 against colour 2, and animal 0 against animal 1.
    table = cp.patch(with_known_features(), task, "feature", only=only, method=method)
    assert table["label"].tolist() == only and table["feature"].isna().sum() == 1
    np.testing.assert_allclose(table["effect"], [0.5, 0.5, 0, 0, 0.5, 0.5], atol=0.01)


def test_the_search_names_the_colours_and_gives_the_errors_share():
    model, dictionary = superposed()
    prompts = colour_task().clean
    task = cp.Task(prompts, colour_task().corrupt, metric="kl")
    spliced = cp.with_features(model, {"final": dictionary}, prompts)
    found = cp.find_neurons(spliced, task, top_k=5, site="feature")
    assert sorted(found.nodes["feature"]) == [10, 11, 12, 13, 14]
    checks = found.checks.set_index("condition")["faithfulness"]
    np.testing.assert_allclose(
        checks[["circuit", "without_circuit", "errors"]], [1, 0, 0], atol=0.01
    )
    for node in found.nodes.itertuples():
        assert node.acts_at == ["end"] and int(node.promotes[0].strip("<>[]#")) == node.feature - 8


def test_features_need_a_dictionary_and_exact_patches_need_names():
    with pytest.raises(cp.InputError, match="cp.with_features"):
        cp.patch(superposed()[0], colour_task(), "feature")
    with pytest.raises(cp.InputError, match="36 exact patches.*only="):
        cp.patch(with_known_features(), colour_task(), "feature")
