"""`find_circuit` on real models: how good its circuits are on fresh pairs, and what they cost.

The search was tuned on `ioi`, in GPT-2 and SmolLM2, and on the toys. The others were not.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch
from typing_extensions import Unpack

import circuit_probe as cp
from benchmarks.support import peers
from benchmarks.support.harness import Work, judge, memory, race, status
from circuit_probe.analyses.circuits.circuit_argument import read_edges
from circuit_probe.analyses.circuits.edges.edge_checks import checked_graph
from circuit_probe.analyses.circuits.edges.measuring import Runners, measure_circuits
from circuit_probe.analyses.circuits.result import Circuit
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.engine.options import TaskOptions
from circuit_probe.engine.runs.entry import LiveModel, Model, analysis, open_session

Judge = Callable[[LiveModel, Circuit], None]

# From Wang et al. 2022.
IOI_HEADS = {
    "previous_token": ["L2H2", "L4H11"],
    "duplicate_token": ["L0H1", "L3H0"],
    "induction": ["L5H5", "L6H9"],
    "inhibition": ["L7H3", "L7H9", "L8H6", "L8H10"],
    "mover": ["L9H9", "L9H6", "L10H0"],
}
NEGATIVE_MOVERS = ["L10H7", "L11H10"]
MIB_SHARES = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1])
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
OTHER_TASKS = [("EleutherAI/pythia-70m", "agreement"), ("gpt2", "capitals")]


def ioi() -> None:
    memory(search_side, "gpt2", "ioi", None, 0, judge_ioi, 60, 3)


def greater_than() -> None:
    memory(search_side, "gpt2", "greater-than", None, 0, judge_greater_than, 60, 3)


def smollm2() -> None:
    for seed in range(3):
        memory(smollm2_side, None, seed, 350)


def few_pairs() -> None:
    memory(smollm2_side, 256, 1, 600)


def smollm2_side(n: int | None, seed: int, most: int) -> Work:
    """On one core, where release 0.3 took at least 25 minutes on 1,024 pairs, or 430 passes."""
    torch.set_num_threads(1)
    return search_side(SMOLLM2, "ioi", n, seed, partial(judge_smollm2, most=most), 215, 4)


def search_side(
    name: str, task: str, n: int | None, seed: int, judge_circuit: Judge, passes: int, gb: int
) -> Work:
    """One search serves for quality, time and memory. With no `n`, the task goes by its name."""
    model = peers.our_model(name)

    def work() -> None:
        print(f"find_circuit on {name}, {task}, with {n or 'its own number of'} pairs; seed {seed}")
        one_pair = cp.make_task(task, model, n=1)
        length = len(cp.patch(model, one_pair, "residual", by_position=True, only=11))
        given = cp.make_task(task, model, n=n, seed=seed) if n else task
        plain = {"pass": partial(model, torch.ones(64, length).long(), use_cache=False)}
        before, start = race(plain, 2)[0]["pass"], time.perf_counter()
        circuit = cp.find_circuit(model, given, seed=seed)
        seconds, one = time.perf_counter() - start, (before + race(plain, 2, False)[0]["pass"]) / 2
        print(circuit, circuit.curve.round(2).to_string(index=False), sep="\n")
        judge("peak memory in GB", status("VmHWM"), at_most=gb)
        what = f"forward passes of 64 prompts of {length} tokens ({seconds:.0f} s)"
        judge(what, seconds / one, at_most=passes)
        judge_circuit(model, circuit)

    return work


def judge_larger(model: LiveModel, circuit: Circuit) -> None:
    """On 128 fresh pairs. Every other size lies between two at which the search balances."""
    sizes = (len(circuit.edges) * 2 ** np.arange(0.25, 2.25, 0.25)).round().astype(int)
    found = measured(model, fresh_pairs(model, circuit, 128), [circuit.at(n) for n in sizes])
    print(f"  of at most {sizes} edges: faithfulness {found.round(2)}")
    judge("the least faithfulness up to four times its size", found.min(), at_least=0.8)


def judge_smollm2(model: LiveModel, circuit: Circuit, most: int) -> None:
    judge("edges", len(circuit.edges), at_most=most)
    found = on_fresh_pairs(model, circuit, circuit)
    judge("faithfulness on fresh pairs", found["faithfulness"], at_least=0.88)
    judge_larger(model, circuit)


def judge_greater_than(model: LiveModel, circuit: Circuit) -> None:
    found = on_fresh_pairs(model, circuit, circuit)
    judge("edges", len(circuit.edges), at_most=83)
    judge("faithfulness on fresh pairs", found["faithfulness"], at_least=0.9)


def judge_ioi(model: LiveModel, circuit: Circuit) -> None:
    found = on_fresh_pairs(model, circuit, circuit)
    judge("edges", len(circuit.edges), at_most=193)
    judge("faithfulness on fresh pairs", found["faithfulness"], at_least=0.9)
    judge("a pair's error", found["error"], at_most=0.33)
    judge("KL divergence", found["kl"], at_most=0.5)
    judge("KL with 325 edges", on_fresh_pairs(model, circuit, circuit.at(325))["kl"], at_most=0.3)
    rises = abs(circuit.curve["faithfulness"] - 1).diff() / circuit.curve["faithfulness_sem"]
    judge("the curve's worst rise, in standard errors", max(0, rises.max()), at_most=1)
    judge_larger(model, circuit)
    compare_areas(model, circuit)
    only_there = on_fresh_pairs(model, circuit, circuit, by_position=True)
    lost = found["faithfulness"] - only_there["faithfulness"]
    judge("faithfulness lost at its positions", max(0, lost), at_most=0.1)
    judge("positions an edge", circuit.edges["acts_at"].str.count(",").mean() + 1, at_most=2)
    judge("groups", len(circuit.groups), at_most=12)
    for role, heads in IOI_HEADS.items():
        groups = circuit.groups.loc[circuit.groups["role"] == role, "nodes"].str.split(", ")
        most = max((sum(head in group for head in heads) for group in groups), default=0)
        judge(f"of {heads}, in one group of {role} heads", most, at_least=len(heads) // 2 + 1)
    named = pd.concat([circuit.nodes, circuit.left_out]).query("role == 'suppressor'")["label"]
    judge("negative movers named", named.isin(NEGATIVE_MOVERS).sum(), at_least=2)


def on_fresh_pairs(
    model: LiveModel, circuit: Circuit, edges: Circuit | pd.DataFrame, by_position: bool = False
) -> pd.Series:
    fresh = fresh_pairs(model, circuit, 384)
    row = cp.evaluate_circuit(model, fresh, edges, by_position=by_position).iloc[0]
    shown = row[["size", "faithfulness", "faithfulness_sem", "error", "kl"]].round(2).to_dict()
    print(f"  on {len(fresh)} fresh pairs{', at its positions' * by_position}: {shown}")
    return row


def fresh_pairs(model: LiveModel, circuit: Circuit, n: int) -> cp.Task:
    """More pairs of the circuit's task, less any whose clean prompt the search had."""
    task = cp.make_task(circuit.task.name, model, n=n, seed=100)
    return task[[prompt not in circuit.task.clean for prompt in task.clean]]


@analysis
def measured(
    model: Model, task: cp.Task, circuits: list[pd.DataFrame], **options: Unpack[TaskOptions]
) -> np.ndarray:
    """The faithfulness that `evaluate_circuit` gives each, with the pairs run only once."""
    paired = PairedTask(open_session(model, **options), task)
    runners = Runners(checked_graph(paired), paired)
    edges = [read_edges(runners.graph.nodes, each) for each in circuits]
    found = measure_circuits(runners, list(range(len(task))), edges)
    return np.array([each.summary["faithfulness"] for each in found])


def compare_areas(model: LiveModel, circuit: Circuit) -> None:
    """MIB's areas under the curve of faithfulness, for our ranking and for integrated gradients."""
    held_out, counts = circuit.pairs["held_out"].to_numpy(), MIB_SHARES[:-1] * len(circuit.scores)
    rankings = {
        "learned": circuit.scores,
        "integrated gradients": cp.score_edges(model, circuit.task[~held_out]),
    }
    areas, small = {}, MIB_SHARES <= 0.02
    for name, ranked in rankings.items():
        tops = [ranked[: int(count)] for count in counts]
        kept = np.array([*measured(model, circuit.task[held_out], tops), 1])
        distance = abs(1 - kept)
        areas[name] = np.array(
            [area(distance, MIB_SHARES), area(distance[small], MIB_SHARES[small])]
        )
        print(
            f"  {name}: faithfulness {kept.round(2)}; CMD {areas[name][0]:.4f}, and up to 2% of "
            f"the edges {areas[name][1]:.4f}; CPR {area(kept, MIB_SHARES):.3f}",
            flush=True,
        )
    ratios = areas["learned"] / areas["integrated gradients"]
    judge("CMD, against integrated gradients'", ratios[0], at_most=1)
    judge("CMD up to 2% of the edges, likewise", ratios[1], at_most=1)


def area(values: np.ndarray, shares: np.ndarray) -> float:
    return float(np.diff(shares) @ (values[1:] + values[:-1]) / 2)


def chat() -> None:
    model = peers.our_model(f"{SMOLLM2}-Instruct")
    start = time.perf_counter()
    circuit = cp.find_circuit(model, cp.make_task("chat-capitals", model, n=128))
    print(circuit, circuit.curve.round(2), f"{time.perf_counter() - start:.0f} s", sep="\n")
    judge("held-out faithfulness", circuit.checks["faithfulness"][0], at_least=0.9)


def seeds() -> None:
    name, task = OTHER_TASKS[0]
    search = partial(cp.find_circuit, peers.our_model(name), task)
    seconds, found = race({"one": search, "three": partial(search, seeds=[0, 1, 2])}, 1, False)
    print(f"Three seeds on {name}: mean stability {found['three'].edges['stability'].mean():.2f}")
    judge("their time, against one seed's", seconds["three"] / seconds["one"], at_most=2.5)


def other_tasks() -> None:
    for name, task in OTHER_TASKS:
        model = peers.our_model(name)
        print(circuit := cp.find_circuit(model, task))
        beside_top_edges(model, circuit)


def beside_top_edges(model: LiveModel, circuit: Circuit) -> None:
    held_out = circuit.pairs["held_out"].to_numpy()
    top = cp.score_edges(model, circuit.task[~held_out])[: len(circuit.edges)]
    for name, edges in (("learned", circuit), ("top edges by integrated gradients", top)):
        row = cp.evaluate_circuit(model, circuit.task[held_out], edges).iloc[0]
        print(f"  {name}: {row[['size', 'faithfulness', 'error', 'kl']].round(2).to_dict()}")
