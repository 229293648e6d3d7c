"""`cp.report`: check what was asked for, and write the page."""

from __future__ import annotations

import os
from pathlib import Path
from typing import cast

from typing_extensions import Unpack

from circuit_probe.analyses.circuits.find_circuit import find_circuit
from circuit_probe.analyses.circuits.result import Circuit
from circuit_probe.analyses.circuits.storage import is_circuit_file
from circuit_probe.analyses.patching.task_argument import TaskLike, as_task
from circuit_probe.analyses.predictions.explaining import explain_prediction
from circuit_probe.analyses.predictions.explanation import Explanation
from circuit_probe.analyses.stored_results import read_circuit
from circuit_probe.argument_types import PromptLike, PromptsLike, TokenLike
from circuit_probe.engine.options import SeededPromptOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import InputError
from circuit_probe.inputs.files.atomic import PathLike, check_writable, user_path, write_text
from circuit_probe.jobs.reports.induction_report import induction_report
from circuit_probe.jobs.reports.task_measurements import require_same_model
from circuit_probe.jobs.reports.task_report import task_report
from circuit_probe.views.pages.prediction_page import prediction_page


@analysis
def report(
    model: Model | Circuit | Explanation,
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
        model: A live model, or whatever `cp.load` takes. Or a circuit or an explanation, or
            its file: its page needs no model, and has no attention or maps.
        path: The file to write, which ends in `.html`.
        prompts: For the report on induction, the prompts whose attention it shows. By default,
            one short repeated text and one random repeat.
        task: Report on the circuit that does this task, instead of on induction.
        circuit: Report on this circuit, which was found in `model`, instead of searching again.
        explain: Report on why the model predicts a token after `prompts`, which is one prompt.
        token, against, corpus: With `explain`, as in `cp.explain_prediction`.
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
    if isinstance(model, Explanation):
        if options or any(x is not None for x in (prompts, task, circuit, token, against, corpus)):
            raise InputError("An explanation's report takes only the explanation and the path.")
        page = prediction_page(model)
    elif explain:
        if prompts is None or isinstance(model, Circuit):
            raise InputError("explain=True needs a model, and the prompt to explain.")
        session = open_session(model, **options)
        why = explain_prediction(
            session, cast(PromptLike, prompts), token, against=against, corpus=corpus
        )
        page = prediction_page(why)
    elif isinstance(model, Circuit):
        if options or any(each is not None for each in (prompts, task, circuit)):
            raise InputError(
                "A circuit's own report takes only the circuit and the path. For more, call "
                "cp.report(model, path, circuit=circuit)."
            )
        page = task_report(model, model.task, None)
    elif given is not None:
        page = _report_on_given(open_session(model, **options), given, task)
    elif task is not None:
        session = open_session(model, **options)
        found = find_circuit(session, task)
        page = task_report(found, found.task, session)
    else:
        page = induction_report(open_session(model, **options), prompts)
    write_text(target, page)
    return target


def _report_on_given(session: Session, circuit: Circuit, task: TaskLike | None) -> str:
    pairs = circuit.task if task is None else as_task(session, task)
    if pairs is None or circuit.pairs.empty:
        hint = "Pass it as task=, or call" if len(circuit.pairs) else "Call"
        raise InputError(
            f"This circuit was stored without its task. {hint} cp.report(circuit, path)."
        )
    require_same_model(session, circuit, pairs)
    return task_report(circuit, pairs, session)
