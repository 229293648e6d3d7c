"""The released interface, recorded from its commit. `v0.1.json` is never written again."""

import json
from pathlib import Path

import pytest
from released import surface

import circuit_probe as cp

RELEASED = json.loads((Path(__file__).parent / "v0.1.json").read_text())
# Left out, it now follows the tokenizer and the model. True and False mean what they did.
CORRECTED_DEFAULTS = {"prepend_bos": ("True", "None")}


def test_every_released_name_is_offered():
    assert set(RELEASED["names"]) <= set(cp.__all__)


@pytest.mark.parametrize("name", RELEASED["arguments"])
def test_every_released_call_is_still_accepted(name):
    then, now = RELEASED["arguments"][name], surface.arguments()[name]
    positional = [p[0] for p in then if p[1] != "KEYWORD_ONLY"]
    assert [p[0] for p in now[: len(positional)]] == positional
    current = {argument: rest for argument, *rest in now}
    for argument, kind, default in then:
        found_kind, found_default = current.pop(argument)
        assert found_kind == kind
        assert found_default in CORRECTED_DEFAULTS.get(argument, [default])
    assert all(default is not None for _, default in current.values())


def test_every_released_flag_is_still_accepted():
    now = surface.flags()
    for command, flags in RELEASED["flags"].items():
        assert set(flags) <= set(now[command])


def test_released_columns_come_first_and_in_their_order(tmp_path):
    now = surface.columns(tmp_path)
    for name, table in RELEASED["tables"].items():
        assert now[name]["columns"][: len(table["columns"])] == table["columns"], name
        assert set(table["attrs"]) <= set(now[name]["attrs"]), name
