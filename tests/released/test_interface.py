"""Each release's interface, recorded from its commit by `surface.py`, and never written again."""

import json
from pathlib import Path

import pytest
from released import surface

import circuit_probe as cp

RELEASES = {
    path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json")
}
# Left out, it now follows the tokenizer and the model. True and False mean what they did.
CORRECTED_DEFAULTS = {"prepend_bos": ("True", "None")}
# The search no longer tilts its ranking towards the faithfulness that it reports.
CORRECTED = {f"find_circuit.{name}" for name in ("edges", "nodes", "curve", "checks", "pairs")}

each_release = pytest.mark.parametrize("release", sorted(RELEASES))


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    return surface.tables(tmp_path_factory.mktemp("sweep"))


@each_release
def test_every_released_name_is_offered(release):
    assert set(RELEASES[release]["names"]) <= set(cp.__all__)


@pytest.mark.parametrize(
    ("release", "name"), [(r, name) for r in sorted(RELEASES) for name in RELEASES[r]["arguments"]]
)
def test_every_released_call_is_still_accepted(release, name):
    then, now = RELEASES[release]["arguments"][name], surface.arguments(name)
    positional = [p[0] for p in then if p[1] != "KEYWORD_ONLY"]
    assert [p[0] for p in now[: len(positional)]] == positional
    current = {argument: rest for argument, *rest in now}
    for argument, kind, default in then:
        found_kind, found_default = current.pop(argument)
        assert found_kind == kind
        assert found_default in CORRECTED_DEFAULTS.get(argument, [default])
    assert all(default is not None for _, default in current.values())


@each_release
def test_every_released_flag_is_still_accepted(release):
    now = surface.flags()
    for command, flags in RELEASES[release]["flags"].items():
        assert set(flags) <= set(now[command])


@each_release
def test_released_columns_come_first_and_in_their_order(release, tables):
    for name, table in RELEASES[release]["tables"].items():
        assert list(tables[name])[: len(table["columns"])] == table["columns"], name
        assert set(table["attrs"]) <= set(tables[name].attrs), name


@pytest.mark.parametrize("name", [x for x in RELEASES["v0.2"]["sizes"] if x not in CORRECTED])
def test_released_numbers_are_the_same(name, tables):
    then, now = RELEASES["v0.2"]["sizes"][name], surface.sizes(tables[name])
    assert {column: now[column] for column in then} == pytest.approx(then, rel=1e-3, abs=1e-4)
