"""`cp.read_circuit`, which rebuilds whichever kind of result a file holds."""

from __future__ import annotations

from circuit_probe.analyses.circuits.result import Circuit
from circuit_probe.analyses.circuits.storage import read_circuit_fields, read_document
from circuit_probe.analyses.predictions.explanation import Explanation, stored_explanation
from circuit_probe.inputs.files.atomic import PathLike
from circuit_probe.inputs.files.result_files import parse_result


def read_circuit(path: PathLike) -> Circuit | Explanation:
    """Read a circuit or an explanation that `cp.export` stored, or a graph from EAP-IG or MIB.

    It needs no model to be printed, plotted, compared or reported. A damaged file is refused.

    Args:
        path: A `.json` file.

    Returns:
        What was exported. A MIB graph gives a `Circuit` with only `edges` and `scores`, and no
        effects; `cp.evaluate_circuit` tests it.

    Example:
        >>> task = cp.make_task("induction", "wired-2l", n=8)
        >>> circuit = cp.find_circuit("wired-2l", task, effort=0.1)
        >>> cp.export(circuit, "circuit.json")
        >>> cp.read_circuit("circuit.json").edges.equals(circuit.edges)
        True
    """
    document = read_document(path)
    if document.get("kind") == "prediction":
        return stored_explanation(parse_result(document, path), path)
    return Circuit(**read_circuit_fields(path, document))
