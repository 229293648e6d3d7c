"""Every example runs, and so does every Python block of the manual, with the output it shows."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import circuit_probe as cp

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)
DECIMAL = re.compile(r"(-?\d+\.\d+)")


def words(text):
    parts = DECIMAL.split(text)
    return "#".join(parts[::2]).split(), [float(number) for number in parts[1::2]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for code, shown in BLOCK.findall(text):
        exec(compile(code, str(page), "exec"), names)
        printed = capsys.readouterr().out
        if shown:
            assert words(printed)[0] == words(shown)[0]
            assert words(printed)[1] == pytest.approx(words(shown)[1], abs=0.025)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    assert "induction" in capsys.readouterr().out


def test_the_reference_names_exactly_what_is_public():
    documented = set(re.findall(r"`cp\.(\w+)", (ROOT / "docs/reference.md").read_text("utf-8")))
    assert documented == set(cp.__all__)
    assert all(hasattr(cp, name) for name in cp.__all__)
