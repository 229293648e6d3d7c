"""`cp.run`: passes over prompts, with no more of the model than they need."""

from __future__ import annotations

from typing import Any

from circuit_probe.runtime.entry import analysis
from circuit_probe.runtime.options import COMPUTE, REPEATS, TEXT
from circuit_probe.runtime.pass_protocol import Pass
from circuit_probe.runtime.pass_runner import check_passes, run_passes
from circuit_probe.runtime.session import Session


@analysis(*REPEATS, *TEXT, *COMPUTE)
def run(session: Session, prompts: Any, *passes: Pass) -> None:
    """Batch the prompts and run the passes. The results stay in the passes."""
    check_passes(passes)
    run_passes(session, session.prompts(prompts), passes)
