"""`cp.report`: check what was asked for, and write the page."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from circuit_probe.errors import InputError
from circuit_probe.files.atomic import PathLike, check_writable, user_path, write_text
from circuit_probe.reports.induction_report import induction_report
from circuit_probe.reports.task_report import task_report
from circuit_probe.runtime.entry import Model, analysis, open_session
from circuit_probe.runtime.options import SeededPromptOptions


@analysis
def report(
    model: Model,
    path: PathLike,
    prompts: Any = None,
    *,
    task: Any = None,
    **options: Unpack[SeededPromptOptions],
) -> Path:
    """Write one HTML file that works offline, and return its path.

    With `task`, it explores the circuit that does that task. Otherwise it is about the induction
    circuit, and shows attention on `prompts`, or on one short repeated text and one random repeat.
    """
    session = open_session(model, **options)
    target = user_path(path)
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise InputError(f"{path} must be the name of a file that ends in .html.")
    if prompts is not None and task is not None:
        raise InputError("Pass prompts or task, not both: a task's report shows its own prompts.")
    check_writable(target)
    page = induction_report(session, prompts) if task is None else task_report(session, task)
    write_text(target, page)
    return target
