import itertools
import multiprocessing
import re
import sys
import threading
import time

import pytest
import tqdm

import circuit_probe as cp
from circuit_probe import progress
from circuit_probe.errors import warn
from circuit_probe.progress import Bar, never_silent, track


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


def wait_for(capsys, text, times=1):
    """What is printed until it has this text so many times."""
    printed, deadline = "", time.monotonic() + 60
    while printed.count(text) < times and time.monotonic() < deadline:
        time.sleep(0.01)
        printed += capsys.readouterr().err
    return printed


def test_a_call_that_is_stuck_in_one_step_says_so_until_it_ends(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 0.05)
    before, heard = set(threading.enumerate()), []

    def metric(logits, index):
        if not heard:
            heard.append(wait_for(capsys, "still working", times=2))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cp.patch("wired-2l", cp.Task(["abca"], ["cbaa"], metric=metric))
    assert re.fullmatch(r"(patch: still working, after \d\d:\d\d\n){2,}", heard[0])
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_a_log_stays_plain_during_a_slow_step(slow, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 0.05)
    with Bar("Working", 10) as bar, never_silent("work"):
        for _ in range(5):
            bar.advance()
        printed = wait_for(capsys, "still working")
    assert "still working" in printed and printed.replace("\n", "").isprintable()


def test_a_warning_from_a_long_call_names_the_callers_line():
    with pytest.warns(UserWarning) as caught:
        never_silent("work")(warn)("Careful.")
    assert caught[0].filename == __file__


def test_a_terminals_bar_is_drawn_again_during_a_slow_step(slow, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 0.05)
    with Bar("Working", 10) as bar:
        for _ in range(5):
            bar.advance()
        capsys.readouterr()
        with never_silent("work"):
            printed = wait_for(capsys, "5/10", times=2)
    assert printed.count("5/10") >= 2 and "still working" not in printed
    assert not Bar.on_screen
