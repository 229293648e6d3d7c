"""`cp.report`: check what was asked for, and write the page."""

from __future__ import annotations

import os
from pathlib import Path
from typing import cast

from typing_extensions import Unpack

from circuit_probe.analyses.circuits.circuit_argument import is_circuit_file
from circuit_probe.analyses.circuits.result import Circuit
from circuit_probe.analyses.patching.task_argument import TaskLike
from circuit_probe.analyses.predictions.explaining import explain_prediction
from circuit_probe.analyses.results import Result
from circuit_probe.analyses.stored_results import read_circuit
from circuit_probe.argument_types import PromptLike, PromptsLike, TokenLike
from circuit_probe.engine.options import SeededPromptOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.errors import InputError
from circuit_probe.inputs.files.atomic import PathLike, check_writable, user_path, write_text
from circuit_probe.jobs.reports.induction_report import induction_report
from circuit_probe.jobs.reports.task_report import task_report
from circuit_probe.views.pages.pages import result_page


@analysis
def report(
    model: Model | Result,
    path: PathLike,
    prompts: PromptsLike | None = None,
    *,
    task: TaskLike | None = None,
    circuit: Circuit | PathLike | None = None,
    explain: bool = False,
    token: TokenLike | None = None,
    against: TokenLike | None = None,
    corpus: PromptsLike | None = None,
    **options: Unpack[SeededPromptOptions],
) -> Path:
    """Write one HTML file to explore a circuit in. It works offline.

    Args:
        model: A live model, or whatever `cp.load` takes. Or any result, such as a circuit, or
            its file: its page needs no model, and has no attention or maps.
        path: The file to write, which ends in `.html`.
        prompts: For the report on induction, the prompts whose attention it shows. By default,
            one short repeated text and one random repeat.
        task: Report on the circuit that does this task, instead of on induction.
        circuit: Report on this circuit, which was found in `model`, instead of searching again.
        explain: Report on why the model predicts a token after `prompts`, which is one prompt.
        token: With `explain`, the next token to explain. The model's own choice if left out.
        against: With `explain`, a rival token.
        corpus: With `explain`, text in which to find the top examples of each neuron.
        **options: `seed`, `prepend_bos`, `truncate`, `tokenizer` and `dtype`.

    Returns:
        The file's path.

    Example:
        >>> cp.report("toy-0l", "report.html").name
        'report.html'
    """
    target = user_path(path)
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise InputError(f"{path} must be the name of a file that ends in .html.")
    if prompts is not None and (task is not None or circuit is not None):
        raise InputError("Pass prompts or task, not both: a task's report shows its own prompts.")
    if is_circuit_file(model):
        model = read_circuit(cast(PathLike, model))
    given = read_circuit(circuit) if isinstance(circuit, str | os.PathLike) else circuit
    if given is not None and not isinstance(given, Circuit):
        raise InputError(
            f"circuit is a {type(given).__name__}, but must be the result of cp.find_circuit, or "
            "its file."
        )
    check_writable(target)
    if not explain and any(each is not None for each in (token, against, corpus)):
        raise InputError("token, against and corpus describe a prediction. Add explain=True.")
    if isinstance(model, Result):
        if options or any(x is not None for x in (prompts, task, circuit, token, against, corpus)):
            raise InputError(
                "A result's own report takes only the result and the path. To add attention to a "
                "circuit's, call cp.report(model, path, circuit=circuit)."
            )
        page = result_page(model)
    elif explain:
        if prompts is None:
            raise InputError("explain=True needs the prompt to explain.")
        session, prompt = open_session(model, **options), cast(PromptLike, prompts)
        page = result_page(
            explain_prediction(session, prompt, token, against=against, corpus=corpus)
        )
    elif given is not None or task is not None:
        page = task_report(open_session(model, **options), given, task)
    else:
        page = induction_report(open_session(model, **options), prompts)
    write_text(target, page)
    return target
