"""Refusing one analysis of a model on which others may work."""

from __future__ import annotations

from circuit_probe.errors import UnsupportedModelError

SEE_CHECK = " cp.check(model) lists what does work on it."


def unsupported(cause: str, advice: str = "") -> UnsupportedModelError:
    return UnsupportedModelError(f"{cause}.{SEE_CHECK}{advice}")
