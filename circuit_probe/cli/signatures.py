"""What a public function takes, read from its source.

Importing the function would import torch, and `--help` would then take seconds.
"""

from __future__ import annotations

import ast
import dataclasses
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from circuit_probe.engine import options

_PACKAGE = Path(__file__).parents[1]


class Parameter(NamedTuple):
    name: str
    annotation: str
    """As it is written, such as `"int | None"`."""
    help: str
    default: str | None = "None"
    """As it is written. `None` if the parameter has no default."""


class Signature(NamedTuple):
    summary: str
    parameters: dict[str, Parameter]
    returns: str


@cache
def signature(name: str) -> Signature:
    """Of the function `cp.<name>`, with each of its `**options` as a parameter."""
    function = _definition(name)
    docstring, arguments = ast.get_docstring(function) or "", function.args
    meanings = _meanings(docstring)
    no_defaults = [None] * (len(arguments.args) - len(arguments.defaults))
    declared = [
        *zip(arguments.args, [*no_defaults, *arguments.defaults], strict=True),
        *([(arguments.vararg, ast.Constant(None))] if arguments.vararg else []),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]
    parameters = [
        Parameter(each.arg, _text(each.annotation), meanings[each.arg], _text(default) or None)
        for each, default in declared
    ]
    if arguments.kwarg:
        parameters += _shared_options(_text(arguments.kwarg.annotation))
    by_name = {each.name: each for each in parameters}
    return Signature(docstring.splitlines()[0], by_name, _text(function.returns))


def choices(annotation: str) -> list[str]:
    """The texts that an annotation allows, if it is a `Literal` or the name of one."""
    spelled_out = _literals().get(annotation.partition(" |")[0], annotation)
    return re.findall(r"""["']([\w-]+)["']""", spelled_out)


@cache
def _literals() -> dict[str, str]:
    sources = "".join(path.read_text("utf-8") for path in _PACKAGE.rglob("*.py"))
    return dict(re.findall(r"\n(\w+)(?:: TypeAlias)? = (Literal\[[^]]*)", sources))


def _definition(name: str) -> ast.FunctionDef:
    public = (_PACKAGE / "__init__.pyi").read_text("utf-8")
    (module,) = re.findall(rf"from \.(\S+) import {name} as", public)
    source = (_PACKAGE / f"{module.replace('.', '/')}.py").read_text("utf-8")
    functions = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
    return [node for node in functions if node.name == name][-1]


def _meanings(docstring: str) -> dict[str, str]:
    """The entries under `Args:`. One may explain several, as `first, second: Two tables.` does."""
    section = docstring.partition("\nArgs:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^ {4}([\w*, ]+): (.*(?:\n {5,}.*)*)", section, re.MULTILINE)
    return {
        name: " ".join(text.split())
        for names, text in entries
        for name in re.findall(r"\w+", names)
    }


def _shared_options(annotation: str) -> list[Parameter]:
    """Those that an annotation such as `Unpack[RunOptions]` stands for."""
    names = getattr(options, annotation.removeprefix("Unpack[")[:-1]).__optional_keys__
    return [
        Parameter(each.name, str(each.type), options.MEANINGS[each.name], repr(each.default))
        for each in dataclasses.fields(options.Options)
        if each.name in names
    ]


def _text(node: ast.expr | None) -> str:
    return "" if node is None else ast.unparse(node)
