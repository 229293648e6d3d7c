"""`cp.run`: passes over prompts, with no more of the model than they need."""

from __future__ import annotations

from typing_extensions import Unpack

from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.following.pass_runner import check_passes, run_passes
from circuit_probe.engine.options import ScoringOptions
from circuit_probe.engine.pass_protocol import Pass
from circuit_probe.engine.runs.entry import Model, analysis, open_session


@analysis
def run(
    model: Model, prompts: PromptsLike | None, *passes: Pass, **options: Unpack[ScoringOptions]
) -> None:
    """Run the model on some prompts, and show each batch to the passes, which keep the results.

    The model is stopped after the last layer that a pass needs.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        prompts: Text, ids, or what holds them. `None` means `cp.repeated_tokens`.
        passes: Such as `cp.HeadScores()`, `cp.Patterns()`, or your own `cp.Pass`.
        **options: `n_sequences`, `seq_len`, `period`, `seed`, `prepend_bos`, `truncate`,
            `tokenizer`, `batch_size` and `dtype`.

    Example:
        >>> scores = cp.HeadScores(layers=[0])
        >>> cp.run("wired-2l", ["abab", "xyzxyz"], scores)
        >>> scores.table().nlargest(1, "previous_token")["label"].item()
        'L0H0'
    """
    session = open_session(model, **options)
    check_passes(passes)
    run_passes(session, session.prompts(prompts), passes)
