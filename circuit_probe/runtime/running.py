"""`cp.run`: passes over prompts, with no more of the model than they need."""

from __future__ import annotations

from typing import Any

from circuit_probe.data.repeats import Period
from circuit_probe.loading.opening import adapt
from circuit_probe.passes.base import Pass
from circuit_probe.runtime.inputs import prompts_for
from circuit_probe.runtime.session import open_session
from circuit_probe.runtime.views import check_passes


def run(
    model: Any,
    prompts: Any,
    *passes: Pass,
    batch_size: int | None = None,
    n_sequences: int | None = None,
    seq_len: int | None = None,
    period: Period = None,
    seed: int = 0,
    prepend_bos: bool = True,
    truncate: bool = False,
    tokenizer: Any = None,
    dtype: Any = "float32",
) -> None:
    """Batch the prompts and run the passes. The results stay in the passes."""
    check_passes(passes)
    adapter = adapt(model, tokenizer, dtype)
    repeats: Any = {"n_sequences": n_sequences, "seq_len": seq_len, "period": period, "seed": seed}
    read = prompts_for(adapter, prompts, prepend_bos=prepend_bos, truncate=truncate, **repeats)
    with open_session(adapter, dtype, batch_size) as session:
        session.run_passes(read, passes)
