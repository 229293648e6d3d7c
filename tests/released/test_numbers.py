"""Every table's numbers, against those that release 0.3 gave for the same small calls."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import circuit_probe as cp

RELEASED = json.loads(Path(__file__).with_name("numbers.json").read_text())
PROMPT = "the cat and the cat"


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """A small call of everything that gives a table."""
    folder = tmp_path_factory.mktemp("sweep")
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
            **{f"circuit.{n}": getattr(circuit, n) for n in ("heads", "edges", "joint", "losses")},
            "sweep": cp.sweep(["wired-2l", "./missing"], folder, **few),
            "summary.csv": cp.read_table(folder / "summary.csv"),
            **_task_tables(cp.load("toy-2l"), folder / "task"),
        }


def _task_tables(model, folder):
    task = cp.make_task("induction", model, n=16)
    edges = ["embed->L0H5.v", "L0H5->L1H2.k", "L1H2->logits"]
    return {
        "patch": cp.patch(model, task),
        "patch by position": cp.patch(model, task, "key", by_position=["b"], direction="noise"),
        "patch by prompt": cp.patch(model, task, "residual", by_prompt=True, method="gradient"),
        "patch_paths": cp.patch_paths(model, task, "L1H2.k"),
        "score_edges": cp.score_edges(model, task),
        "score_edges exact": cp.score_edges(model, task, method="exact", only=edges),
        "evaluate_circuit": cp.evaluate_circuit(model, task, edges),
        "evaluate_circuit by means": cp.evaluate_circuit(model, task, edges, method="mean"),
        "evaluate_circuit of nodes": cp.evaluate_circuit(model, task, ["L0H5", "L1H2"]),
        "sweep of a task": cp.sweep(["toy-2l"], folder, task="induction", n_pairs=8),
        "summary.csv of a task": cp.read_table(folder / "summary.csv"),
    }


@pytest.mark.parametrize("name", RELEASED)
def test_released_numbers_are_the_same(name, tables):
    for column, values in RELEASED[name].items():
        expected = np.array(values, dtype=float)
        np.testing.assert_allclose(tables[name][column], expected, 1e-3, 1e-4, err_msg=column)
