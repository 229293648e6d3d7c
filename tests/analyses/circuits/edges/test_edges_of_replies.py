"""Edges on tasks whose answers are whole replies, of mixed lengths, after a shared start."""

import numpy as np
import pandas as pd
import pytest
import torch
from builders import random_ids, tiny
from plain_hooks import layers_of

import circuit_probe as cp
from circuit_probe.analyses.circuits.edges.edge_checks import checked_graph
from circuit_probe.analyses.circuits.edges.measuring import Runners, measure_circuits
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.engine.options import Options
from circuit_probe.engine.runs.entry import in_session
from circuit_probe.models.loading.live import take

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")

START = random_ids(10, high=40, seed=9).tolist()
CLEAN = [[*START, *rest] for rest in ([3, 4, 5], [6, 7, 8, 9], [10, 11])]
CORRUPT = [[*START, *rest] for rest in ([3, 14, 5], [16, 7, 8, 9], [20, 11])]
RIGHT, WRONG = [[21, 22, 23], [24], [25, 26]], [[21, 30, 31, 32], [33, 34], [35]]
TASK = cp.Task(CLEAN, CORRUPT, RIGHT, WRONG, long_answers="all")
MODELS = {
    "full": lambda: tiny("llama"),
    "sliding": lambda: tiny("mistral", sliding_window=4),
    "hybrid": lambda: tiny("lfm2"),
}


@torch.no_grad()
def plain_metric(model, prompts, cut=None):
    """With `cut`, the last MLP alone reads what the first wrote on the corrupt prompt."""
    first, last = layers_of(model)[0], layers_of(model)[-1]
    total = 0
    for prompt, twin, *answers in zip(prompts, CORRUPT, RIGHT, WRONG, strict=True):
        for sign, answer in zip((1, -1), answers, strict=True):
            written, handles = [], []
            if cut:
                writer, norm = first.get_submodule(cut[0]), last.get_submodule(cut[1])
                handles.append(writer.register_forward_hook(lambda *x, to=written: to.append(x[2])))
                model(torch.tensor([twin + answer]), use_cache=False)
                handles.append(
                    norm.register_forward_pre_hook(lambda _, x, w=written: x[0] + w[0] - w[1])
                )
            logits = model(torch.tensor([prompt + answer]), use_cache=False).logits[0]
            log_probs = logits[len(prompt) - 1 : -1].log_softmax(1)
            total += sign * float(log_probs[range(len(answer)), answer].sum())
            for handle in handles:
                handle.remove()
    return total / len(prompts)


@pytest.mark.parametrize("kind", MODELS)
def test_edges_of_replies_equal_plain_hooks_in_any_batch(kind):
    model = MODELS[kind]()
    cut = ("feed_forward", "ffn_norm") if kind == "hybrid" else ("mlp", "post_attention_layernorm")
    clean, corrupt = plain_metric(model, CLEAN), plain_metric(model, CORRUPT)
    without = plain_metric(model, CLEAN, cut)
    edge = ("MLP0", f"MLP{len(layers_of(model)) - 1}")

    def work(session):
        exact = cp.score_edges(session, TASK, method="exact", only=[edge])
        assert exact["effect"].item() * (clean - corrupt) == pytest.approx(
            clean - without, abs=1e-4
        )
        together, apart = (
            cp.score_edges(session, TASK, steps=2, batch_size=n).sort_values(["source", "target"])
            for n in (None, 1)
        )
        np.testing.assert_allclose(together["effect"], apart["effect"], atol=1e-4, rtol=1e-3)
        assert exact["exact"].all() and not together["exact"].any()

        paired = PairedTask(session, TASK)
        runners = Runners(checked_graph(paired), paired)
        everything, rest = runners.graph.nodes.edges, runners.graph.nodes.edges.copy()
        rest[runners.graph.nodes.edge(*edge)] = False
        found = measure_circuits(runners, [0, 1, 2], [everything, rest, everything & False])
        means = [each.metric.mean() for each in found]
        assert means == pytest.approx([clean, without, corrupt], abs=1e-4)
        assert found[0].kl.max() < 1e-5 < found[2].kl.min()

        (runner,) = runners.of([0, 1, 2])
        assert runner.position.min() == 10
        assert runner._ids.shape[1] == (16 if kind == "hybrid" else 7)  # The start is run once.
        carrying, by_token = runner.mask_gradient(everything)
        slopes = by_token.sum(1) / float(runner.gaps.sum())
        by_mask = pd.DataFrame(runners.graph.nodes.table(carrying) | {"mask": slopes})
        both = by_mask.merge(cp.score_edges(session, TASK, method="gradient"))
        np.testing.assert_allclose(both["effect"], both["mask"], atol=1e-4, rtol=1e-3)

    in_session(take(model, None, "float32"), Options(), work)
