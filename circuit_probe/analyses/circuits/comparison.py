"""`cp.compare_circuits`: which edges two circuits share, and whether that is more than chance."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from circuit_probe.analyses.circuits.circuit_argument import checked_table, read_circuit_file
from circuit_probe.analyses.circuits.mib_graph import can_feed, node_of
from circuit_probe.analyses.circuits.result import Circuit
from circuit_probe.engine.runs.head_weights import INPUTS
from circuit_probe.errors import InputError
from circuit_probe.inputs.files.atomic import PathLike
from circuit_probe.labels import Place, parse_place
from circuit_probe.tables import make_table, versions

EdgeCircuitLike: TypeAlias = Circuit | pd.DataFrame | PathLike
"""A task's circuit or a table of its edges, or the file of either."""
Effects = dict[tuple[Place, Place], float]


def compare_circuits(first: EdgeCircuitLike, second: EdgeCircuitLike) -> pd.DataFrame:
    """Set two circuits side by side, edge by edge: from two seeds, tasks or checkpoints.

    Args:
        first: What `cp.find_circuit` or `cp.read_circuit` gave, or a table with `source`
            and `target`, or the file of either.
        second: Another, of a model with the same shape.

    Returns:
        A row for each edge of either, largest effect first: `source`, `target`, `effect_first`,
        `effect_second`, `in_first` and `in_second`. An effect is NaN where the edge is absent or
        was not measured. `attrs["overlap"]` is the shared edges as a share of all these rows.
        `attrs["chance"]` is the mean overlap of random circuits of the same sizes, among the
        nodes that these two use. `cp.plot` draws the table.

    Example:
        >>> import pandas as pd
        >>> both = pd.DataFrame({"source": ["embed", "L0H0"], "target": ["L0H0.v", "logits"]})
        >>> cp.compare_circuits(both, both[:1]).attrs["overlap"]
        0.5
    """
    sides = {"first": as_circuit(first).edges, "second": as_circuit(second).edges}
    one, other = (edges.attrs for edges in sides.values())
    for name in ("n_layers", "n_heads", "d_model", "parallel_attn_mlp"):
        if name in one and name in other and one[name] != other[name]:
            raise InputError(
                f"These circuits are of different models: {one.get('model')} has {name}="
                f"{one[name]}, and {other.get('model')} has {other[name]}. An edge of one name is "
                "then not one edge."
            )
    parallel = bool(one.get("parallel_attn_mlp") or other.get("parallel_attn_mlp"))
    effects = {side: _effects(edges, parallel) for side, edges in sides.items()}
    rows = list(effects["first"] | effects["second"])
    for known in (one, other):
        _check_in_model(rows, known)
    if not rows:
        raise InputError("Neither circuit has an edge, so there is nothing to compare.")
    table = pd.DataFrame([[end.label for end in row] for row in rows], columns=["source", "target"])
    for side, found in effects.items():
        table[f"effect_{side}"] = [found.get(row, np.nan) for row in rows]
    for side, found in effects.items():
        table[f"in_{side}"] = [row in found for row in rows]
    sizes = table[["effect_first", "effect_second"]].abs().max(axis=1)
    attrs = {
        "overlap": float((table["in_first"] & table["in_second"]).mean()),
        "chance": _chance(effects["first"], effects["second"], parallel),
        **{side: edges.attrs.get("model") for side, edges in sides.items()},
        "versions": dict(versions()),
    }
    return make_table(table.loc[sizes.sort_values(ascending=False, kind="stable").index], attrs)


def as_circuit(given: EdgeCircuitLike) -> Circuit:
    """A table of edges becomes a circuit that has nothing else."""
    if isinstance(given, str | os.PathLike):
        given = read_circuit_file(given)
    if isinstance(given, Circuit):
        return given
    if not isinstance(given, pd.DataFrame):
        raise InputError(
            f"This needs a task's circuit, a table of edges, or the file of either, and was given "
            f"a {type(given).__name__}."
        )
    table = checked_table(given)
    if "source" not in table or "position" in table:
        raise InputError(
            "This needs whole edges: a table with source and target, and no position. For nodes "
            "or positions, use cp.evaluate_circuit."
        )
    return Circuit(table)


def _effects(edges: pd.DataFrame, parallel: bool) -> Effects:
    place, found = cache(parse_place), {}
    for source, target, effect in edges[["source", "target", "effect"]].to_numpy():
        ends = place(source), place(target)
        if not can_feed(*ends, parallel):
            raise InputError(f'{source}→{target} is not an edge. Write ("L0H1", "L1H2.k").')
        try:
            found[ends] = np.nan if pd.isna(effect) or effect == "" else float(effect)
        except ValueError:
            raise InputError(
                f"The effect of {source}→{target} is {effect!r:.60}, which is not a number. Write "
                "it like -0.25, or leave it empty."
            ) from None
    return found


def _check_in_model(edges: list[tuple[Place, Place]], attrs: Mapping[Hashable, Any]) -> None:
    """A bare table says nothing of its model, but must fit the model of the other circuit."""
    n_layers, n_heads = (attrs.get(name, np.inf) for name in ("n_layers", "n_heads"))
    for node in {node_of(end): None for edge in edges for end in edge if end.layer is not None}:
        if (node.layer or 0) >= n_layers or (node.kind == "head" and (node.unit or 0) >= n_heads):
            raise InputError(
                f"These circuits are of different models: one has {node.label}, and "
                f"{attrs.get('model')} has {n_layers} layers of {n_heads} heads."
            )


def _chance(first: Effects, second: Effects, parallel: bool) -> float:
    """The number that two random sets share is hypergeometric, so the mean overlap is exact."""
    from scipy.stats import hypergeom  # Slow to import.

    nodes = {node_of(end) for edge in first | second for end in edge}
    targets = [node for node in nodes if node.kind != "head"]
    heads = nodes.difference(targets)
    targets += [Place(kind, head.layer, head.unit) for head in heads for kind in INPUTS]
    n_possible = sum(can_feed(source, target, parallel) for source in nodes for target in targets)
    shared = np.arange(min(len(first), len(second)) + 1)
    probabilities = hypergeom.pmf(shared, n_possible, len(first), len(second))
    return float(probabilities @ (shared / (len(first) + len(second) - shared)))
