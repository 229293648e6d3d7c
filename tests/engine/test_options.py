import pytest

import circuit_probe as cp


@pytest.mark.parametrize(
    ("function", "typed", "meant"),
    [
        ("load", "tokeniser", "tokenizer"),
        ("name_parts", "block", "blocks"),
        ("ablated", "methods", "method"),
        ("sweep", "seed", "seeds"),
        ("train", "step", "steps"),
        ("make_task", "sede", "seed"),
    ],
)
def test_a_mistyped_option_gets_the_nearest_one(function, typed, meant):
    with pytest.raises(TypeError, match=f"Did you mean '{meant}'"):
        getattr(cp, function)("toy-2l", **{typed: 1})
