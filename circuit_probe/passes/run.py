"""`cp.run`: passes over prompts, with no more of the model than they need."""

from __future__ import annotations

from typing import Any

from typing_extensions import Unpack

from circuit_probe.runtime.entry import Model, analysis, open_session
from circuit_probe.runtime.options import ScoringOptions
from circuit_probe.runtime.pass_protocol import Pass
from circuit_probe.runtime.pass_runner import check_passes, run_passes


@analysis
def run(model: Model, prompts: Any, *passes: Pass, **options: Unpack[ScoringOptions]) -> None:
    """Batch the prompts and run the passes. The results stay in the passes."""
    session = open_session(model, **options)
    check_passes(passes)
    run_passes(session, session.prompts(prompts), passes)
