"""The commands. Each is a public function or a few, whose signatures give its flags."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import typer

import circuit_probe as cp
from circuit_probe.cli.calls import call, flags_of
from circuit_probe.cli.flags import Flag, Given
from circuit_probe.cli.output import Output, output_flags
from circuit_probe.cli.signatures import Parameter, signature
from circuit_probe.cli.terminal import STRONG_SCORE, note, say
from circuit_probe.errors import check_choice

_BEST_HEADS = 8
"""How many heads `score` names for each score."""
_WEIGHTS = {
    "bigrams": "bigrams",
    "skip-trigrams": "skip_trigrams",
    "copying": "copying_scores",
    "composition": "composition_scores",
    "subspaces": "subspaces",
    "positional-profile": "positional_profile",
}
"""The function behind each table of `weights`."""
_NO_FIGURE = ("check", "evaluate_circuit", "in_context_score", "generate", "train", "bigrams")


def _plain(function: str, given: Given) -> None:
    """Check the output's path, call the function, and give its result."""
    Output(given, function).give(call(function, given))


@dataclass(frozen=True)
class Command:
    function: str
    run: Callable[[str, Given], None] = _plain
    others: tuple[str, ...] = ()
    """More functions that `run` may choose."""
    summary: str = ""
    """By default the first line of the function's docstring."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Flags that are not typed as their parameter's name. One with no spelling is left out."""
    own: tuple[Parameter, ...] = ()
    """Flags that no function has, or that stand in for a function's."""

    def flags(self) -> dict[str, Flag]:
        flags: dict[str, Flag] = {}
        for flag in self._candidates():
            name = flag.parameter.name
            if self.spellings.get(name) != "":
                typed = tuple(self.spellings.get(name, "").split())
                flags.setdefault(name, flag._replace(spellings=typed))
        return flags

    def _candidates(self) -> Iterator[Flag]:
        yield from map(Flag, self.own)
        for function in (self.function, *self.others):
            yield from flags_of(function)
        yield from output_flags(signature(self.function), self.function not in _NO_FIGURE)


def _explain(function: str, given: Given) -> None:
    Output(given, function).give(call(function, given), words_only=True)


def _score(function: str, given: Given) -> None:
    output, table = Output(given, function), call(function, given)
    output.give(table)
    if "by_prompt" in given or "group_column" in given:
        return
    for name in (name for name in table if f"{name}_chance" in table):
        best = table[table[name] >= STRONG_SCORE].nlargest(_BEST_HEADS, name)
        named = ", ".join(f"{row['label']} {row[name]:.2f}" for _, row in best.iterrows())
        if table[name].notna().any():
            named = named or f"none reaches {STRONG_SCORE}"
            note(f"Highest {name.replace('_', '-')} scores: {named}")
    if (table["induction"] >= STRONG_SCORE).any():
        note(
            "A score says only where a head looks. `circuit` tests whether it copies or suppresses."
        )


def _weights(function: str, given: Given) -> None:
    check_choice("--table", table := given.get("table"), _WEIGHTS)
    Output(given, _WEIGHTS[table]).give(call(_WEIGHTS[table], given, f"to {table}"))


def _circuit(function: str, given: Given) -> None:
    function = function if "task" in given else "find_induction_circuit"
    where = "with --task" if "task" in given else "without --task"
    Output(given, function, where, "edges").give(call(function, given, where))


def _report(function: str, given: Given) -> None:
    from circuit_probe.analyses.circuits.circuit_argument import is_circuit_file
    from circuit_probe.inputs.files.atomic import check_writable

    check_writable(path := given.get("out"))
    if is_circuit_file(stored := given.get("model")):
        given.refuse_unread("to a stored result's own report")
        say(str(cp.report(cp.read_circuit(stored), path).resolve()))
    else:
        where = "with --task" if "task" in given else "without --task"
        say(str(call(function, given, where, path=path).resolve()))


def _patch(function: str, given: Given) -> None:
    chosen = {"by_position": given.get("positions")} if "positions" in given else {}
    Output(given, function).give(call(function, given, **chosen))


def _compare_circuits(function: str, given: Given) -> None:
    output, table = Output(given, function), call(function, given)
    shared = (table["in_first"] & table["in_second"]).sum()
    output.tell(
        f"They share {shared:,} of {len(table):,} edges: an overlap of "
        f"{table.attrs['overlap']:.2f}, where chance is {table.attrs['chance']:.2f}."
    )
    output.give(table)


def _record(function: str, given: Given) -> None:
    note(f"Wrote {call(function, given)} to {given.get('out')}")


def _generate(function: str, given: Given) -> None:
    output, table = Output(given, function), call(function, given)
    if "out" in given or not sys.stdout.isatty():
        return output.give(table)
    for row in table.filter(["prompt", "text", "text_edited"]).to_dict("records"):
        say("\n".join(f"{name:<12}{text!r}" for name, text in row.items()) + "\n")


def _sweep(function: str, given: Given) -> None:
    output, table, folder = Output(given, function), call(function, given), given.get("out")
    output.print(cp.read_table(folder / "summary.csv"))
    note(
        "{computed} job(s) computed, {reused} reused, {failed} failed.".format(
            **table.attrs["jobs"]
        )
    )
    note(f"Every row is in {folder / 'scores.parquet'}")
    if len(table):
        output.draw(table)
    if table.attrs["jobs"]["failed"]:
        raise typer.Exit(1)


def _train(function: str, given: Given) -> None:
    call(function, given)
    Output(given, function).print(cp.read_table(given.get("out") / "log.csv"))
    note(f"Saved the model in {given.get('out')}")


def _required(name: str, annotation: str, meaning: str) -> Parameter:
    return Parameter(name, annotation, meaning, default=None)


PANELS = {
    "A model": {
        "explain": Command("explain_prediction", _explain),
        "score": Command("score_heads", _score),
        "weights": Command(
            "bigrams",
            _weights,
            tuple(_WEIGHTS.values()),
            "Read a table from the weights, with no forward pass.",
            {"tokens": "--token", "sources": "--source"},
            (_required("table", "str", f"One of {', '.join(_WEIGHTS)}."),),
        ),
        "circuit": Command(
            "find_circuit",
            _circuit,
            ("find_induction_circuit",),
            "Find and test the circuit of a task, or without one the induction circuit.",
        ),
        "report": Command(
            "report",
            _report,
            summary="Write an HTML report that works offline. MODEL may be a stored result.",
            spellings=dict.fromkeys(("path", "explain", "token", "against", "corpus"), ""),
            own=(_required("out", "PathLike", "The .html file to write."),),
        ),
        "check": Command("check"),
    },
    "A task": {
        "evaluate": Command("evaluate"),
        "patch": Command(
            "patch",
            _patch,
            own=(
                Parameter("by_position", "bool", "Each position apart.", "False"),
                Parameter("positions", "Positions", "Only these positions apart."),
            ),
        ),
        "patch-paths": Command("patch_paths"),
        "score-edges": Command("score_edges"),
        "evaluate-circuit": Command("evaluate_circuit"),
        "compare-circuits": Command("compare_circuits", _compare_circuits),
        "find-neurons": Command("find_neurons", spellings={"site": ""}),
    },
    "Activations": {
        "record": Command(
            "record",
            _record,
            own=(
                _required("out", "PathLike", "The folder. Run again to finish it after a crash."),
            ),
        ),
        "generate": Command("generate", _generate, spellings={"edits": "--edit"}),
        "find-directions": Command("find_directions"),
        "find-steering": Command("find_steering"),
        "compare-models": Command("compare_models"),
    },
    "Heads in depth": {
        "ablate-heads": Command("ablate_heads"),
        "token-losses": Command("token_losses"),
        "in-context-score": Command("in_context_score"),
        "explain-attention": Command("explain_attention"),
        "induction-profile": Command("induction_profile"),
        "top-examples": Command("top_examples", spellings={"head": "--head --neuron"}),
    },
    "Long jobs": {
        "sweep": Command("sweep", _sweep, spellings={"seed": ""}),
        "train": Command("train", _train, spellings={"n_layers": "--layers"}),
    },
}
"""Every command by its name, under its heading in `--help`."""
