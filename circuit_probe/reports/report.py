"""`cp.report`: check what was asked for, and write the page."""

from __future__ import annotations

from pathlib import Path

from typing_extensions import Unpack

from circuit_probe.argument_types import PromptsLike
from circuit_probe.errors import InputError
from circuit_probe.files.atomic import PathLike, check_writable, user_path, write_text
from circuit_probe.patching.task_argument import TaskLike
from circuit_probe.reports.induction_report import induction_report
from circuit_probe.reports.task_report import task_report
from circuit_probe.runtime.entry import Model, analysis, open_session
from circuit_probe.runtime.options import SeededPromptOptions


@analysis
def report(
    model: Model,
    path: PathLike,
    prompts: PromptsLike | None = None,
    *,
    task: TaskLike | None = None,
    **options: Unpack[SeededPromptOptions],
) -> Path:
    """Write one HTML file to explore a circuit in. It works offline.

    Args:
        model: A live model, or whatever `cp.load` takes.
        path: The file to write, which ends in `.html`.
        prompts: For the report on induction, the prompts whose attention it shows. By default,
            one short repeated text and one random repeat.
        task: Report on the circuit that does this task, instead of on induction.
        **options: `seed`, `prepend_bos`, `truncate`, `tokenizer` and `dtype`.

    Returns:
        The file's path.

    Example:
        >>> cp.report("toy-0l", "report.html").name
        'report.html'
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
