"""`find_circuit` on real models: how good its circuits are on fresh pairs, and what they cost.

The search was tuned on `ioi` and `greater_than` in GPT-2, and on the toys. The others were not.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch

import circuit_probe as cp
from benchmarks.support import peers
from benchmarks.support.harness import Work, judge, memory, race, status
from circuit_probe.analyses.circuits.result import Circuit
from circuit_probe.engine.runs.entry import LiveModel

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
    memory(search_side, "gpt2", "ioi", 256, judge_ioi, 60, 3)


def greater_than() -> None:
    memory(search_side, "gpt2", "greater-than", 256, judge_greater_than, 60, 3)


def smollm2() -> None:
    """One seed with the pairs that its name draws, and one with a quarter of them."""
    memory(search_side, SMOLLM2, "ioi", 1024, partial(judge_smollm2, most=350), 220, 4)
    memory(search_side, SMOLLM2, "ioi", 256, partial(judge_smollm2, most=600), 220, 4)


def search_side(
    name: str, task_name: str, n: int, judge_circuit: Judge, passes: int, gigabytes: int
) -> Work:
    """One search serves for quality, time and memory."""
    model = peers.our_model(name)

    def work() -> None:
        print(f"find_circuit on {name} and {n} pairs of {task_name}")
        task = cp.make_task(task_name, model, n=n)
        length = cp.patch(model, task[:1], "residual", by_position=True, only=11)["position"].size
        plain = {"pass": partial(model, torch.ones(64, length).long(), use_cache=False)}
        before, start = race(plain, 2)[0]["pass"], time.perf_counter()
        circuit = cp.find_circuit(model, task)
        seconds, one = time.perf_counter() - start, (before + race(plain, 2, False)[0]["pass"]) / 2
        print(circuit)
        judge("peak memory in GB", status("VmHWM"), at_most=gigabytes)
        judge(f"forward passes of 64 prompts ({seconds:.0f} s)", seconds / one, at_most=passes)
        larger = circuit.curve.loc[circuit.curve["size"] >= len(circuit.edges), "faithfulness"]
        judge("the least faithfulness up to four times its size", larger.min(), at_least=0.8)
        judge_circuit(model, circuit)

    return work


def judge_smollm2(model: LiveModel, circuit: Circuit, most: int) -> None:
    judge("edges", len(circuit.edges), at_most=most)
    found = on_fresh_pairs(model, circuit, circuit)
    judge("faithfulness on fresh pairs", found["faithfulness"], at_least=0.88)


def judge_greater_than(model: LiveModel, circuit: Circuit) -> None:
    found = on_fresh_pairs(model, circuit, circuit)
    judge("edges", len(circuit.edges), at_most=83)
    judge("faithfulness on fresh pairs", found["faithfulness"], at_least=0.9)


def judge_ioi(model: LiveModel, circuit: Circuit) -> None:
    found = on_fresh_pairs(model, circuit, circuit)
    judge("edges", len(circuit.edges), at_most=220)
    judge("faithfulness on fresh pairs", found["faithfulness"], at_least=0.9)
    judge("a pair's error", found["error"], at_most=0.33)
    judge("KL divergence", found["kl"], at_most=0.5)
    judge("KL with 325 edges", on_fresh_pairs(model, circuit, circuit.at(325))["kl"], at_most=0.3)
    rises = abs(circuit.curve["faithfulness"] - 1).diff() / circuit.curve["faithfulness_sem"]
    judge("the curve's worst rise, in standard errors", max(0, rises.max()), at_most=1)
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
    """On 128 more pairs of the circuit's task, less any whose clean prompt the search had."""
    task = cp.make_task(circuit.task.name, model, n=128, seed=1)
    fresh = task[[prompt not in circuit.task.clean for prompt in task.clean]]
    return cp.evaluate_circuit(model, fresh, edges, by_position=by_position).iloc[0]


def mib() -> None:
    """MIB's areas under the curve of faithfulness, for our scores and for integrated gradients."""
    model = peers.our_model("gpt2")
    compare_areas(model, cp.find_circuit(model, "ioi"))


def compare_areas(model: LiveModel, circuit: Circuit) -> None:
    held_out = circuit.pairs["held_out"].to_numpy()
    rankings = {
        "learned": circuit.scores.sort_values("score", ascending=False),
        "integrated gradients": cp.score_edges(model, circuit.task[~held_out]),
    }
    areas, small = {}, MIB_SHARES <= 0.02
    for name, ranked in rankings.items():
        tops = [ranked[: int(share * len(ranked))] for share in MIB_SHARES[:-1]]
        rows = [cp.evaluate_circuit(model, circuit.task[held_out], top) for top in tops]
        kept = np.array([*pd.concat(rows)["faithfulness"], 1])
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
    circuit = cp.find_circuit(model, cp.make_task("chat-capitals", model, n=128), effort=0.25)
    print(circuit)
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
