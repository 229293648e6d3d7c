"""Every example runs, and so does every quick block of the manual, with the output it shows."""

import re
import runpy
import sys
from pathlib import Path

import manual
import pytest

import circuit_probe as cp

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SLOW = "steer_a_chat_model.py"  # `make manual` runs it.
EXAMPLES = sorted(path for path in ROOT.glob("examples/*.py") if path.name != SLOW)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    for printed, shown in manual.outputs(page):
        assert manual.agree(printed, shown), printed
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists(), link
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in (re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    assert "induction" in capsys.readouterr().out


def test_the_reference_names_exactly_what_is_public():
    documented = set(re.findall(r"`cp\.(\w+)", (ROOT / "docs/reference.md").read_text("utf-8")))
    assert documented == set(cp.__all__)
    assert all(hasattr(cp, name) for name in cp.__all__)


def test_a_printed_number_must_match_to_its_last_shown_digit():
    assert manual.agree("L0H5 0.96  -0.00", "L0H5 0.95 0.00")  # As near as processors allow.
    assert not manual.agree("L0H5 0.97", "L0H5 0.95") and not manual.agree("0.953", "0.951")
    assert not manual.agree("L0H4 0.95", "L0H5 0.95")
