"""Going: import `is_circuit_file` from `circuit_argument`, and use `cp.read_circuit`."""

import circuit_probe
from circuit_probe.analyses.circuits.circuit_argument import is_circuit_file  # noqa: F401


def read_circuit_fields(path: str, document: object = None) -> dict:
    return vars(circuit_probe.read_circuit(path))
