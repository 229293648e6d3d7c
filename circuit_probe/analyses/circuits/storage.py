"""A task's circuit in a file: ours, which holds all of it, or a MIB graph, which holds its edges.

Both directions work on the fields of a `Circuit`, by name, so that `result.py` can call them.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any, NoReturn

from torch import Tensor

from circuit_probe.analyses.circuits.mib_graph import from_mib_graph, is_mib_graph, to_mib_graph
from circuit_probe.errors import InputError, check_choice
from circuit_probe.inputs.files.atomic import PathLike, user_path, write_text
from circuit_probe.inputs.files.result_files import (
    FORMAT,
    StoredResult,
    check_json_path,
    damaged,
    parse_result,
    write_result,
)
from circuit_probe.inputs.files.task_files import FUNCTION
from circuit_probe.inputs.files.text import read_json, read_json_object
from circuit_probe.inputs.tasks.task import Task

KIND = "circuit"
TABLES = (
    "edges",
    "nodes",
    "curve",
    "checks",
    "pairs",
    "groups",
    "group_edges",
    "left_out",
    "scores",
)


def write_circuit(fields: Mapping[str, Any], path: PathLike, format: str | None) -> None:
    check_choice("format", format, (None, "mib"))
    check_json_path(path)
    if format == "mib":
        write_text(path, json.dumps(to_mib_graph(fields["edges"], fields["scores"])) + "\n")
        return
    task: Task | None = fields["task"]
    values = {
        "example": fields["example"],
        "why_none": fields["why_none"],
        "task": task and task.arguments() | {"metric": task.metric_name},
        "task_name": task and task.name,
    }
    tables = {name: fields[name] for name in TABLES}
    write_result(StoredResult(KIND, tables, fields["edges"].attrs, values), path)


def is_circuit_file(given: object) -> bool:
    """Whether this is the path of a stored result or a MIB graph, and not of a user's own table."""
    if not isinstance(given, str | os.PathLike) or user_path(given).suffix.lower() != ".json":
        return False
    document = read_json(given)
    return isinstance(document, dict) and (
        document.get("format") == FORMAT or is_mib_graph(document)
    )


def read_document(path: PathLike) -> dict[str, Any]:
    if user_path(path).suffix.lower() != ".json":
        raise InputError(
            f"{path} must end in .json to hold a circuit. For a table of edges, use cp.read_table; "
            "for EAP-IG's .pt files, save the graph with its to_json."
        )
    return read_json_object(path)


def read_circuit_fields(
    path: PathLike, document: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The keywords of `Circuit`. `document` is the file's JSON, if it has been read already."""
    document = read_document(path) if document is None else document
    if is_mib_graph(document):
        return from_mib_graph(document, path)
    stored = parse_result(document, path)
    if stored.kind != KIND:
        raise InputError(f"{path} holds a {stored.kind!r:.60}, and not a task's circuit.")
    stored.require(dict.fromkeys(TABLES, ()) | {"edges": ("source", "target")}, path)
    try:
        others = {name: stored.values[name] for name in ("example", "why_none")}
        task = _task(stored.values["task"], stored.values["task_name"])
    except (KeyError, TypeError, InputError) as error:
        raise damaged(path, f"its task or its example cannot be read ({error})") from error
    return {name: stored.tables[name] for name in TABLES} | others | {"task": task}


def _task(arguments: dict[str, Any] | None, name: str | None) -> Task | None:
    if arguments is None:
        return None
    lost: dict[str, Any] = {"metric": _lost_metric} if arguments["metric"] == FUNCTION else {}
    task = Task(**arguments | lost)
    task.name = name
    return task


def _lost_metric(logits: Tensor, prompt_index: Tensor) -> NoReturn:
    raise InputError(
        "This task's metric was a function, which a file cannot hold. Give it again, with "
        'cp.Task(**circuit.task.arguments() | {"metric": your_function}).'
    )
