"""`find_circuit` on GPT-2: how small its circuits are, and what they cost."""

from __future__ import annotations

import time
from functools import partial

import torch

import circuit_probe as cp
from benchmarks import peers
from benchmarks.harness import Work, judge, memory, race, status

# From Wang et al. 2022.
IOI_HEADS = {
    "name movers": ["L9H9", "L9H6", "L10H0"],
    "inhibition heads": ["L7H3", "L7H9", "L8H6", "L8H10"],
    "negative movers": ["L10H7", "L11H10"],
}


def greater_than() -> None:
    memory(search_side, "greater-than", 110)


def ioi() -> None:
    memory(search_side, "ioi", 400)


def search_side(name: str, most: int) -> Work:
    """One search serves for size, time and memory."""
    model = peers.our_model("gpt2")
    task = cp.make_task(name, model)

    def work() -> None:
        print(f"find_circuit on GPT-2 and 64 pairs of {name}")
        length = cp.patch(model, task[:1], "residual", by_position=True, only=11)["position"].size
        plain = {"pass": partial(model, torch.ones(len(task), length).long(), use_cache=False)}
        before, start = race(plain, 2)[0]["pass"], time.perf_counter()
        circuit = cp.find_circuit(model, task)
        seconds, one = time.perf_counter() - start, (before + race(plain, 2, False)[0]["pass"]) / 2
        print(circuit)
        judge("peak memory in GB", status("VmHWM"), at_most=3)
        judge(f"forward passes ({seconds:.0f} s)", seconds / one, at_most=60)
        judge("edges", len(circuit.edges), at_most=most)
        judge("held-out faithfulness", circuit.checks["faithfulness"][0], at_least=0.9, at_most=1.1)
        for role, heads in IOI_HEADS.items() if name == "ioi" else ():
            print(f"  {role}: {[h for h in heads if h in set(circuit.nodes['label'])]} of {heads}")
        held_out = circuit.pairs["held_out"].to_numpy()
        top = cp.score_edges(model, task[~held_out])
        for row in circuit.curve.itertuples():
            theirs = cp.evaluate_circuit(model, task[held_out], top[: row.size])
            print(
                f"  {row.size} edges: {row.faithfulness:.2f} (error {row.error:.2f}); top edges "
                f"by integrated gradients {theirs['faithfulness'].item():.2f}",
                flush=True,
            )

    return work
