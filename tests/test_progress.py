import itertools
import multiprocessing
import re
import sys

import pytest
import tqdm

from circuit_probe.progress import Bar, track


@pytest.fixture
def slow(monkeypatch):
    """A second passes at each look at the clock."""
    monkeypatch.setattr(tqdm.std, "time", itertools.count(1).__next__)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)


def test_a_short_job_prints_nothing(capsys):
    assert list(track("abc", "Working")) == ["a", "b", "c"]
    assert capsys.readouterr() == ("", "")


def test_a_log_gets_a_plain_line_at_least_every_ten_seconds(slow, capsys):
    list(track(range(100), "Working"))
    log = capsys.readouterr().err
    assert re.fullmatch(r"(Working: \d+/100, [\d:?]+ left\n){10,25}", log)
    steps = [0, *map(int, re.findall(r"(\d+)/", log)), 100]
    assert max(b - a for a, b in itertools.pairwise(steps)) <= 8


def test_a_job_of_unknown_length_logs_its_count(slow, capsys):
    with Bar("Working", None) as bar:
        for _ in range(100):
            bar.advance()
    assert re.fullmatch(r"(Working: \d+\n){10,25}", capsys.readouterr().err)


def test_a_terminal_gets_a_bar_with_the_time_left(slow, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    list(track(range(100), "Working"))
    assert re.search(r"\rWorking: +50%.*<\d\d:\d\d", capsys.readouterr().err)


def test_a_worker_prints_nothing(slow, capsys, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "name", "Worker-1")
    list(track(range(100), "Working"))
    assert capsys.readouterr() == ("", "")
