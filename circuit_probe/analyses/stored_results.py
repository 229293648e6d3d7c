"""`cp.read_circuit`, which rebuilds whichever kind of result a file holds."""

from __future__ import annotations

from typing import Any

import circuit_probe
from circuit_probe.analyses.circuits.mib_graph import from_mib_graph, is_mib_graph
from circuit_probe.analyses.circuits.result import Circuit
from circuit_probe.analyses.results import Result
from circuit_probe.errors import InputError
from circuit_probe.inputs.files.atomic import PathLike, user_path
from circuit_probe.inputs.files.result_files import parse_result
from circuit_probe.inputs.files.text import read_json_object

_CLASSES = {
    "circuit": "Circuit",
    "prediction": "Explanation",
    "neurons": "NeuronCircuit",
    "induction": "InductionCircuit",
    "steering": "Steering",
    "comparison": "ModelComparison",
}
"""The public name of each kind of result. Only the one that a file needs is imported."""


def read_circuit(path: PathLike) -> Any:
    """Read any result that `cp.export` stored, or a graph from EAP-IG or MIB.

    It needs no model to be printed, plotted, compared or reported. A damaged file is refused.

    Args:
        path: A `.json` file.

    Returns:
        The `Result` that was exported. A MIB graph gives a `Circuit` with only `edges` and
        `scores`, and no effects; `cp.evaluate_circuit` tests it.

    Example:
        >>> task = cp.make_task("induction", "wired-2l", n=8)
        >>> circuit = cp.find_circuit("wired-2l", task, effort=0.1)
        >>> cp.export(circuit, "circuit.json")
        >>> cp.read_circuit("circuit.json").edges.equals(circuit.edges)
        True
    """
    if user_path(path).suffix.lower() != ".json":
        raise InputError(
            f"{path} must end in .json to hold a result. For a table of edges, use cp.read_table; "
            "for EAP-IG's .pt files, save the graph with its to_json."
        )
    document = read_json_object(path)
    if is_mib_graph(document):
        return Circuit(**from_mib_graph(document, path))
    stored = parse_result(document, path)
    if stored.kind not in list(_CLASSES):
        raise InputError(f"{path} holds an unknown kind of result, {stored.kind!r:.60}. Upgrade.")
    kind: type[Result] = getattr(circuit_probe, _CLASSES[stored.kind])
    return kind._from_stored(stored, path)
