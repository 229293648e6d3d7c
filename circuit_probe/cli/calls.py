"""Which flags a public function gets, and calling it with them.

Most parameters are one flag each. A model, prompts, a task and two sets are several.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import circuit_probe as cp
from circuit_probe.cli.edits import EDIT_HELP
from circuit_probe.cli.flags import Flag, Given, has_flag
from circuit_probe.cli.signatures import Parameter, signature
from circuit_probe.errors import InputError

DEFAULT_MODEL = "toy-2l"
_LOADING = ("config", "tokenizer", "step", "revision", "device", "dtype", "device_map")
"""The options of `cp.load`."""
_CHECKPOINT = ("step", "revision")
_OF_A_TASK = ("metric", "n_pairs", "columns", "unequal", "long_answers", "reply_tokens")
"""The options with which `cp.sweep` reads a task or draws one."""
_SEARCHES = ("find_circuit", "report")
"""These draw as many of a built-in task's pairs as the model's size needs."""
_TASKS = "a file of pairs, or ioi, greater-than, induction, agreement, capitals or chat-capitals"

_CHAT = Parameter("chat", "bool", "Send each text as a user's message.", "False")
_PROMPT = Parameter("prompt", "list[str]", "A prompt.")
_FILE = (
    Parameter("prompts", "PathLike", "A .txt, .csv, .tsv, .jsonl, .json or .parquet file."),
    Parameter("column", "str", "The file's column of prompts."),
)
_GROUPS = Parameter("group_column", "str", "The file's column of groups.")
_TASK = Parameter("task", "str", f"Either {_TASKS}.")
_SEED = Parameter("seed", "int", "Fixes every random draw, and a built-in task's pairs.", "0")
_PANELS = {
    **dict.fromkeys(
        (*_LOADING, "second_step", "second_revision", "prepend_bos", "batch_size"), "Model"
    ),
    **dict.fromkeys(("prompt", "prompts", "column", "group_column", "label_column"), "Prompts"),
    **dict.fromkeys(("towards", "truncate", "chat", "chat_template_kwargs"), "Prompts"),
    **dict.fromkeys(("task", *_OF_A_TASK), "Task"),
    **dict.fromkeys(("n_sequences", "seq_len", "period"), "Random repeats"),
}


def flags_of(function: str) -> Iterator[Flag]:
    for own in signature(function).parameters.values():
        for each in _stand_ins(own):
            positional = each.name in ("model", "models", "first", "second")
            yield Flag(each, _PANELS.get(each.name), positional=positional)


def _stand_ins(parameter: Parameter) -> list[Parameter]:
    """The flags that give one parameter, as parameters of their own."""
    name, annotation = parameter.name, parameter.annotation
    if annotation.startswith("Model") and name != "models":
        default = repr(DEFAULT_MODEL) if name == "model" else None
        model = Parameter(name, "str", "A bundled name, a folder, or a Hugging Face name.", default)
        load = signature("load").parameters
        own = [load[x]._replace(name=f"second_{x}") for x in _CHECKPOINT if name == "second"]
        return [model, *(load[x] for x in _LOADING), *own]
    found = []
    if "TaskLike" in annotation:
        found += [_TASK, *map(signature("sweep").parameters.__getitem__, _OF_A_TASK), _SEED, _CHAT]
    if "SetsLike" in annotation:
        found += [*_FILE, _GROUPS, _CHAT]
    if name == "prompts":
        found += [_PROMPT, *_FILE, _CHAT]
    if name == "prompt":
        found += [parameter, _CHAT]
    if name == "groups":
        found += [_GROUPS]
    if name == "edits":
        found += [parameter._replace(help=EDIT_HELP)]
    if not found and has_flag(parameter):
        may_be_none = annotation.endswith("| None") and parameter.default is None
        found += [parameter._replace(default="None") if may_be_none else parameter]
    return found


def call(function: str, given: Given, where: str = "here", **fixed: Any) -> Any:
    """Every flag is read, and its file too, before the model is loaded."""
    parameters = signature(function).parameters
    models = [name for name, each in parameters.items() if each.annotation.startswith("Model")]
    names = {name: given.get(name, DEFAULT_MODEL) for name in models if name != "models"}
    loading = {name: _loading(name, given) for name in names}
    if "second" in names and (names["first"], loading["first"]) == (
        names["second"],
        loading["second"],
    ):
        raise InputError("Both models are the same. Add --second-step or --second-revision.")
    apart = {*names, "prompt", "prompts", "task", *(set(_LOADING) - {"dtype"} if names else ())}
    apart |= set(_OF_A_TASK) if "task" in parameters else set()
    options = given.some(*(name for name in parameters if name not in apart))
    options |= _text_arguments(parameters, given) | fixed
    choice = _task_choice(given) if "task" in parameters and "task" not in options else None
    if choice is None:
        _check_required(parameters, given, {*names, *options})
        where = "without --task" if given.flags.keys() >= {"task"} and where == "here" else where
    elif "models" in parameters:  # A sweep draws a built-in task for each model itself.
        options |= given.some(*_OF_A_TASK) if choice.is_named else {}
        options["task"], choice = choice.task, None
    elif choice.is_named:
        drawing = given.some("seed", "prepend_bos", "chat_template_kwargs")
    else:
        drawing, where = {}, "to a task file" if where == "here" else where
    given.refuse_unread(where)

    options |= {name: cp.load(source, **loading[name]) for name, source in names.items()}
    if choice is not None:
        if function in _SEARCHES and choice.is_named and choice.n_pairs is None:
            from circuit_probe.analyses.circuits.find_circuit import pairs_needed

            choice = replace(choice, n_pairs=pairs_needed(options["model"]))
        options["task"] = choice.fitted(options["model"], **drawing)
    required = [name for name, each in parameters.items() if each.default is None]
    arguments = [options.pop(name, None) for name in required]
    return getattr(cp, function)(*arguments, *options.pop("edits", ()), **options)


def _loading(model: str, given: Given) -> dict[str, Any]:
    """The options of `cp.load`. The second of two models has its own checkpoint."""
    own = {name: given.get(f"second_{name}") for name in _CHECKPOINT if model == "second"}
    return {name: x for name, x in (given.some(*_LOADING) | own).items() if x is not None}


def _text_arguments(parameters: dict[str, Parameter], given: Given) -> dict[str, Any]:
    """The prompt, the prompts or the two sets, with any groups."""
    from circuit_probe.inputs.files.user_tables import read_prompt_file

    def sent(prompts: list[Any]) -> list[Any]:
        chat = given.get("chat")
        return [
            [{"role": "user", "content": x}] if chat and isinstance(x, str) else x for x in prompts
        ]

    if "prompt" in parameters:
        return {"prompt": sent([given.get("prompt")])[0]}
    if "prompts" not in given and ("column" in given or "group_column" in given):
        raise InputError("--column and --group-column name columns of a file. Add --prompts.")
    if "label_column" in parameters and "prompts" in given:
        from circuit_probe.analyses.directions.sets import labelled_sets

        flags = ("prompts", "label_column", "column", "group_column")
        sets, groups = labelled_sets(*map(given.get, flags))
        name = "sets" if "sets" in parameters else "task"
        return {name: {x: sent(sets[x]) for x in sets}, "groups": groups, "label_column": None}
    if "prompts" not in parameters or ("task" in given and "task" in parameters):
        return {}
    prompts, found = given.get("prompt", []), {}
    if "prompts" in given:
        if prompts and "group_column" in given:
            raise InputError("A --prompt has no group. With --group-column, put it in the file.")
        file = read_prompt_file(*map(given.get, ("prompts", "column", "group_column")))
        prompts, found = [*prompts, *file.prompts], {"groups": file.groups} if file.groups else {}
    return found | {"prompts": sent(prompts)} if prompts else {}


def _task_choice(given: Given) -> Any:
    from circuit_probe.jobs.sweeps.task_source import TaskChoice

    if "task" not in given:
        return None
    return TaskChoice.of(given.get("task"), **given.some(*_OF_A_TASK, "chat"))


def _check_required(parameters: dict[str, Parameter], given: Given, present: set[str]) -> None:
    sets = "--prompts FILE and --label-column NAME"
    needs = {
        "prompts": "text. Add --prompt TEXT or --prompts FILE",
        "task": f"--task: {_TASKS}" + (f". Or give {sets}" if "label_column" in parameters else ""),
        "sets": f"two sets of prompts. Add {sets}",
    }
    for name in needs.keys() & parameters.keys() - present:
        if parameters[name].default is None and not parameters[name].annotation.endswith("None"):
            raise InputError(f"This command needs {needs[name]}.")
