"""`cp.evaluate`: whether a model does a task at all, pair by pair."""

from __future__ import annotations

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.patching.metrics import AtReads, Metric, Parts, in_blocks
from circuit_probe.analyses.patching.pair_batch import PairBatch
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.analyses.patching.task_argument import TaskLike
from circuit_probe.engine.options import TaskOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.stream_ends import Unembedding
from circuit_probe.progress import Bar
from circuit_probe.tables import make_table


@analysis
def evaluate(
    model: Model, task: TaskLike, *, by_token: bool = False, **options: Unpack[TaskOptions]
) -> pd.DataFrame:
    """Measure a task's metric on each pair's two prompts. No task is refused for its gap.

    Args:
        model: A live model, or a name or path to load.
        task: A `cp.Task`, its file, or the name of a built-in one.
        by_token: Give each token of a pair's answer a row. The parts sum to the whole.
        **options: `prepend_bos`, `tokenizer`, `batch_size`, `dtype`.

    Returns:
        A row for each pair: `prompt_index`; the metric after each twin, `clean` and `corrupt`;
        `gap`, their difference; and the model's own first choice of token after each twin,
        `clean_choice` and `corrupt_choice`, with their ids. `by_token` adds `reply_index` and
        `reply_token`, and the choices are then those made in that token's place. Where the wrong
        answer is the longer, its last tokens have rows with none of these.

    Example:
        >>> task = cp.Task("abcdeab", "abxyzab", "cde")
        >>> table = cp.evaluate("wired-2l", task, by_token=True)
        >>> table["clean_choice"].tolist(), table["corrupt_choice"][0]
        (['c', 'd', 'e'], 'x')
    """
    session = open_session(model, **options)
    paired = PairedTask(session, task, needs_gap=False)
    n_tokens = paired.n_answer_tokens(by_token)
    values = np.zeros((2, len(paired), n_tokens.max()))
    choices = np.full(values.shape, -1)
    with Bar("Evaluating", len(paired)) as bar:
        for indices in paired.plan(skip_start=True):
            metric = _Choosing(paired.ids, indices, session.device)
            metric.choices = []
            batch = PairBatch(paired, indices, skip_start=True, metric=metric)
            for side, run in enumerate((batch.clean, batch.corrupt)):
                parts = run.parts if by_token else run.metric[None]
                values[side, indices, : len(parts)] = parts.T
                choices[side, indices, : len(parts)] = metric.choices[side][: len(parts)].T.cpu()
            bar.advance(len(indices))
            del batch

    pair, token = (np.arange(n_tokens.max()) < n_tokens[:, None]).nonzero()
    columns: dict[str, object] = {"prompt_index": paired.ids.pair_index[pair]}
    if by_token:
        columns["reply_index"] = token
        columns["reply_token"] = list(map(paired.reply_token, pair.tolist(), token.tolist()))
    clean, corrupt = values[:, pair, token]
    columns |= {"clean": clean, "corrupt": corrupt, "gap": clean - corrupt}
    for name, ids in zip(("clean", "corrupt"), choices[:, pair, token], strict=True):
        strings = session.vocabulary.strings
        columns[f"{name}_choice"] = [None if i < 0 else strings([i])[0] for i in ids.tolist()]
        columns[f"{name}_choice_id"] = pd.arrays.IntegerArray(ids, ids < 0)
    return make_table(columns, paired.attrs())


class _Choosing(Metric):
    """Also keeps the likeliest token in the place of each of the answers', `[token, pair]`."""

    choices: list[Tensor]

    def by_token(self, x: AtReads, readout: Unembedding | None = None) -> Parts:
        likeliest = in_blocks(lambda logits, _: logits.argmax(1), x, readout, torch.arange(len(x)))
        padded = torch.cat([likeliest, likeliest.new_full((1,), -1)])
        self.choices.append(padded[self.slots[0].to(padded.device)])
        return super().by_token(x, readout)
