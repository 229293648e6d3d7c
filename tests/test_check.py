import pytest
import transformers
from builders import FAMILIES, HYBRIDS, random_toy, tiny
from every_analysis import refusals

import circuit_probe as cp

OTHERS = {
    "toy": random_toy,
    "no output layer": lambda: tiny("llama").model,
    "norm after the sum": lambda: tiny("opt", do_layer_norm_before=False),
    "dynamic rotary": lambda: tiny("llama", rope_scaling={"rope_type": "dynamic", "factor": 2.0}),
}

ALIKE = {
    "find_circuit": "score_edges",
    "find_steering": "find_directions",
    "compare_models": "evaluate",
}
"""Analyses that are too long to call on every model, each with one that needs the same."""


@pytest.mark.parametrize("kind", [*FAMILIES, *OTHERS])
def test_each_row_agrees_with_really_calling_the_analysis(kind):
    model = OTHERS[kind]() if kind in OTHERS else tiny(kind)
    table = cp.check(model).set_index("analysis")
    assert table["supported"].equals(table["reason"] == "")
    real = refusals(model, "L0H0", "L2H1" if kind in HYBRIDS else "L1H1")
    assert {name: not why for name, why in real.items()} == table["supported"][list(real)].to_dict()
    assert set(table.index) - set(real) == set(ALIKE)
    assert table["reason"][list(ALIKE)].tolist() == table["reason"][list(ALIKE.values())].tolist()
    assert not table["reason"].str.contains("cp.check").any()


def test_a_model_that_cannot_be_probed_gives_a_table_with_its_reason():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    table = cp.check(transformers.BertModel(transformers.BertConfig(**sizes)))
    assert list(table) == ["analysis", "supported", "reason"]
    assert table["analysis"].equals(cp.check("wired-2l")["analysis"])
    assert not table["supported"].any() and table["reason"].str.contains("bidirectional").all()


@pytest.mark.parametrize(("given", "options"), [(3, {}), ("wired-2l", {"dtype": "int8"})])
def test_bad_input_is_an_error_and_not_a_table(given, options):
    with pytest.raises(cp.InputError):
        cp.check(given, **options)
