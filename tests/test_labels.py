import numpy as np
import pytest

import circuit_probe as cp
from circuit_probe.labels import Place, as_place, parse_place, parse_places

STREAM = Place("residual", 3)
PLACES = {
    "embed": Place("embed"),
    "final": Place("final"),
    "L3": STREAM,
    "ATTN3": Place("attention", 3),
    "MLP3": Place("mlp", 3),
    "MIX3": Place("mixer", 3),
    "L3H0": Place("head", 3, 0),
    "L3H10.k": Place("key", 3, 10),
    "L3N589": Place("neuron", 3, 589),
    "L3N": Place("neuron", 3),
    "L3.F17": Place("feature", 3, 17, STREAM),
    "L3.F": Place("feature", 3, None, STREAM),
    "MLP3.error": Place("error", 3, None, Place("mlp", 3)),
}


@pytest.mark.parametrize("label", PLACES)
def test_a_label_is_read_in_either_case_and_written_back(label):
    assert parse_place(label) == parse_place(f" {label.swapcase()} ") == PLACES[label]
    assert PLACES[label].label == label


def test_other_spellings_name_the_same_places():
    found = parse_places(["mlp5", "MLP5", "5.10", (5, 10), "L5H10"])
    assert [place.label for place in found] == ["MLP5", "L5H10"]


@pytest.mark.parametrize("label", ["L", "L3H", "L3H0.z", "L3.F1.F2", "x.F", "L-1", 3, 5.1, None])
def test_anything_else_is_refused(label):
    assert as_place(label) is None
    with pytest.raises(cp.InputError, match="is not a place"):
        parse_place(label)


def test_a_list_of_two_layers_is_not_taken_for_a_head(wired):
    for call in (
        lambda: cp.record(wired, "abc", [0, 1]),
        lambda: cp.Edit(np.array([0, 1]), scale=0),
        lambda: cp.find_directions(wired, "induction", at=[0, 1]),
    ):
        with pytest.raises(cp.InputError, match=r'two layers or one head.*\["L0", "L1"\]'):
            call()
    with cp.ablated(wired, [0, 1], method="zero"):
        assert cp.token_losses(wired, "abc").attrs["ablated"][0]["heads"] == ["L0H1"]
