"""What a program can rely on: names, arguments, flags and table columns."""

import inspect
import warnings

import typer

import circuit_probe as cp
from circuit_probe.cli.main import app

PROMPT = "the cat and the cat"
METHODS = {
    "HeadScores": ["table", "reset"],
    "Patterns": ["matrix", "tokens", "table", "reset"],
    "Pass": ["on_attention"],
}


def arguments():
    def described(function):
        found = inspect.signature(function).parameters.values()
        return [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found
        ]

    names = [name for name in cp.__all__ if not name.endswith(("Error", "__"))]
    found = {name: described(getattr(cp, name)) for name in names}
    for name, methods in METHODS.items():
        found |= {f"{name}.{m}": described(getattr(getattr(cp, name), m)) for m in methods}
    return found


def flags():
    return {
        name: sorted(flag for p in command.params for flag in (*p.opts, *p.secondary_opts))
        for name, command in typer.main.get_command(app).commands.items()
    }


def columns(folder):
    model, few = cp.load("wired-2l"), {"n_sequences": 2}
    patterns, circuit = cp.Patterns("L0H0"), cp.find_induction_circuit(model, **few)
    cp.run(model, PROMPT, patterns)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tables = {
            "score_heads": cp.score_heads(model, **few),
            "score_heads by prompt": cp.score_heads(model, PROMPT, by_prompt=True, groups=["a"]),
            "score_heads by group": cp.score_heads(model, PROMPT, groups=["a"]),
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
            "in_context_score": cp.in_context_score(model, PROMPT),
            **{f"circuit.{n}": getattr(circuit, n) for n in ("heads", "edges", "joint", "losses")},
            "sweep": cp.sweep(["wired-2l", "./missing"], folder, **few),
            "summary.csv": cp.read_table(folder / "summary.csv"),
            "failures.csv": cp.read_table(folder / "failures.csv"),
        }
    return {name: {"columns": list(t), "attrs": sorted(t.attrs)} for name, t in tables.items()}
