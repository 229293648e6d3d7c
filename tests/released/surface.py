"""What a program can rely on: names, arguments, flags, table columns and their numbers.

Run as a script on a released commit, this prints that release's record.
"""

import inspect
import json
import tempfile
import warnings
from operator import attrgetter
from pathlib import Path

import typer

import circuit_probe as cp
from circuit_probe.cli.main import app

PROMPT = "the cat and the cat"
METHODS = {
    "HeadScores": ["table", "reset"],
    "Patterns": ["matrix", "tokens", "table", "reset"],
    "Pass": ["on_start", "on_batch", "on_attention", "on_loss"],
    "Task": ["table"],
}


def arguments(name):
    """Of a function such as `"patch"`, or a method such as `"Task.table"`."""
    found = inspect.signature(attrgetter(name)(cp)).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def flags():
    return {
        name: sorted(flag for p in command.params for flag in (*p.opts, *p.secondary_opts))
        for name, command in typer.main.get_command(app).commands.items()
    }


def tables(folder):
    """A small call of everything that gives a table."""
    model, few = cp.load("wired-2l"), {"n_sequences": 2}
    patterns, scores = cp.Patterns("L0H0"), cp.HeadScores()
    cp.run(model, PROMPT, patterns, scores)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        circuit = cp.find_induction_circuit(model, **few)
        return {
            "score_heads": cp.score_heads(model, **few),
            "score_heads by prompt": cp.score_heads(model, PROMPT, by_prompt=True, groups=["a"]),
            "score_heads by group": cp.score_heads(model, PROMPT, groups=["a"]),
            "HeadScores by step": scores.table(by_step=True),
            "Patterns": patterns.table(),
            "bigrams": cp.bigrams(model, "a"),
            "skip_trigrams": cp.skip_trigrams(model, "L0H0"),
            "copying_scores": cp.copying_scores(model),
            "composition_scores": cp.composition_scores(model),
            "subspaces": cp.subspaces(model),
            "positional_profile": cp.positional_profile(model, seq_len=4),
            "expand_paths": cp.expand_paths(model, PROMPT),
            "term_importance": cp.term_importance(model, PROMPT),
            "attribute_logits": cp.attribute_logits(model, PROMPT, "a"),
            "logit_lens": cp.logit_lens(model, PROMPT),
            "ablate_heads": cp.ablate_heads(model, "L0H0", PROMPT),
            "ablate_heads with controls": cp.ablate_heads(model, "L0H0", controls=2, **few),
            "ablate_heads by resampling": cp.ablate_heads(model, None, method="resample", **few),
            "ablate_heads by prompt": cp.ablate_heads(model, None, by_prompt=True, **few),
            "in_context_score": cp.in_context_score(model, PROMPT),
            "in_context_score ablated": cp.in_context_score(model, PROMPT, ablate="L0H0"),
            "token_losses": cp.token_losses(model, PROMPT, ablate="L0H0", method="zero"),
            "explain_attention": cp.explain_attention(model, "L1H0", **few),
            "induction_profile": cp.induction_profile(model, **few),
            "top_examples": cp.top_examples(model, "L1H0", PROMPT),
            "check": cp.check(model),
            **{f"circuit.{n}": getattr(circuit, n) for n in ("heads", "edges", "joint", "losses")},
            "sweep": cp.sweep(["wired-2l", "./missing"], folder, **few),
            "summary.csv": cp.read_table(folder / "summary.csv"),
            "failures.csv": cp.read_table(folder / "failures.csv"),
            **_task_tables(cp.load("toy-2l"), folder / "task"),
        }


def _task_tables(model, folder):
    task = cp.make_task("induction", model, n=16)
    circuit, edges = cp.find_circuit(model, task), ["embed->L0H5.v", "L0H5->L1H2.k", "L1H2->logits"]
    parts = ("edges", "nodes", "curve", "checks", "pairs")
    return {
        "Task": task.table(),
        "patch": cp.patch(model, task),
        "patch by position": cp.patch(model, task, "key", by_position=["b"], direction="noise"),
        "patch by prompt": cp.patch(model, task, "residual", by_prompt=True, method="gradient"),
        "patch_paths": cp.patch_paths(model, task, "L1H2.k"),
        "score_edges": cp.score_edges(model, task),
        "score_edges exact": cp.score_edges(model, task, method="exact", only=edges),
        "evaluate_circuit": cp.evaluate_circuit(model, task, edges),
        "evaluate_circuit by means": cp.evaluate_circuit(model, task, edges, method="mean"),
        "evaluate_circuit of nodes": cp.evaluate_circuit(model, task, ["L0H5", "L1H2"]),
        **{f"find_circuit.{name}": getattr(circuit, name) for name in parts},
        "sweep of a task": cp.sweep(["toy-2l"], folder, task="induction", n_pairs=8),
        "summary.csv of a task": cp.read_table(folder / "summary.csv"),
    }


def sizes(table):
    """Each column of numbers as one: its root mean square, whatever the order of the rows."""
    found = (table.select_dtypes("floating") ** 2).mean() ** 0.5
    return {name: float(f"{size:.6g}") for name, size in found.dropna().items()}


if __name__ == "__main__":
    calls = [name for name in cp.__all__ if not name.endswith(("Error", "__"))]
    calls += [f"{name}.{method}" for name, methods in METHODS.items() for method in methods]
    made = tables(Path(tempfile.mkdtemp()))
    record = {
        "arguments": {name: arguments(name) for name in calls},
        "flags": flags(),
        "tables": {
            name: {"columns": list(t), "attrs": sorted(t.attrs)} for name, t in made.items()
        },
        "sizes": {name: sizes(table) for name, table in made.items()},
    }
    print(f'{{\n "names": {json.dumps(cp.__all__)}', end="")
    for section, rows in record.items():
        lines = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items())
        print(f',\n "{section}": {{\n{lines}\n }}', end="")
    print("\n}")
