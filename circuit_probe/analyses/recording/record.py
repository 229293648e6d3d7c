"""`cp.record`: the activations of some prompts, in memory or streamed to a folder."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from itertools import chain

import psutil
import torch
from typing_extensions import Unpack

from circuit_probe.analyses.recording.activation_folder import (
    ActivationFolder,
    StoredActivations,
    checksum,
)
from circuit_probe.analyses.recording.activations import Activations
from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.following.pass_runner import run_passes
from circuit_probe.engine.options import RunOptions
from circuit_probe.engine.places.chosen_positions import (
    ChosenPositions,
    PositionsLike,
    read_positions,
)
from circuit_probe.engine.places.places import locate
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.session import Session, is_streamed
from circuit_probe.inputs.files.atomic import PathLike, locked, user_path
from circuit_probe.inputs.prompts.batches import Ids, Prompts
from circuit_probe.labels import PlacesLike, parse_places
from circuit_probe.models.anatomy.trial_run import differ
from circuit_probe.progress import Bar

SHARD_BYTES = 2**26
"""A shard ends with the prompt that brings it to this size. It bounds the memory that is used."""
SHARD_TOKENS = 2**18
"""Or with this many tokens run, so that a crash loses little even if few positions are kept."""


@analysis
def record(
    model: Model,
    prompts: PromptsLike,
    at: PlacesLike,
    *,
    positions: PositionsLike = None,
    out: PathLike | None = None,
    **options: Unpack[RunOptions],
) -> Activations:
    """Record activations on some prompts. The model is run only as far as the last place.

    Args:
        model: A live model, or a name or path to load.
        prompts: Text, ids or chats. With `out`, they may be a generator or a streamed dataset.
            A chat that ends with the assistant's words is left open, as in a task.
        at: A place, such as `"L6"` (the stream into layer 6), `"L3H0"` or `"L3N"`; or several.
        positions: Which tokens. An index or a list, counting any BOS, and negative from the end.
            Text to find: the last token of its last occurrence; or a list with one text for each
            prompt. `None` is every token.
        out: A folder to stream to, for more than memory holds. After a crash, the same call
            finishes it.
        **options: `prepend_bos`, `truncate`, `tokenizer`, `batch_size`, `dtype`.

    Returns:
        The activations. `result["L6"]` is a float32 tensor `[row, width]` on the CPU, and
        `result.index` has each row's `prompt_index, position, token, token_id`.

    Example:
        >>> found = cp.record("toy-2l", ["The cat sat", "The dog ran"], "L1", positions="The")
        >>> found.index["position"].tolist(), len(found["L1"])
        ([1, 1], 2)
    """
    places, positions = parse_places(at), read_positions(positions)
    labels = [place.label for place in places]
    session = open_session(model, **options)
    if out is not None:
        with locked(user_path(out)):
            folder = ActivationFolder(user_path(out))
            _Streamer(session, folder, labels, positions).run(prompts)
            return StoredActivations(folder)
    # Putting the rows in order takes as much again.
    found = Activations(
        labels, positions=positions, max_bytes=psutil.virtual_memory().available // 2
    )
    run_passes(session, session.own_prompts(prompts, continue_reply=True), [found])
    return found


class _Streamer:
    """Records a shard at a time. The same prompts always fall into the same shards."""

    def __init__(
        self,
        session: Session,
        folder: ActivationFolder,
        labels: list[str],
        positions: PositionsLike,
    ) -> None:
        self.session, self.folder, self.labels = session, folder, labels
        self.chosen = ChosenPositions(positions, session)
        self.widths = {each.place.label: each.width for each in locate(session, labels)}

    def run(self, given: PromptsLike) -> None:
        session, folder = self.session, self.folder
        n_rows = n_prompts = 0
        if not is_streamed(given):  # Then bad input is refused before the model is run.
            for _, shard, rows in self._shards(given):
                n_rows, n_prompts = n_rows + rows, n_prompts + len(shard)
            self.chosen.check_count(n_prompts)
        settings: dict[str, object] = {"at": self.labels, "positions": self.chosen.given}
        settings |= {
            "truncate": session.options.truncate,
            "prepend_bos": session.options.prepend_bos,
        }
        folder.begin(self.widths, session.attrs(settings) | {"weights_checksum": self._weights()})
        folder.check_space(n_rows - folder.n_rows)

        n_stored, number = len(folder.shards), -1
        with Bar("Recording", n_prompts or None) as bar:
            for number, (first, shard, rows) in enumerate(self._shards(given)):
                digest = _digest(shard)
                if number < n_stored and folder.shards[number]["prompts"] != digest:
                    raise folder.mismatch(f"its prompts differ, from prompt {first:,} on")
                if number >= n_stored and folder.manifest["finished"]:
                    raise folder.mismatch(f"it ends after {first:,} prompts")
                if not folder.holds(number):
                    folder.check_space(rows)
                    folder.write(number, self._record(first, shard, bar), first, digest)
                elif number == n_stored - 1:
                    self._check_same_hooks(number, first, shard[0], bar)
                    bar.advance(len(shard) - 1)
                else:
                    bar.advance(len(shard))
        if number + 1 < n_stored:
            raise folder.mismatch(f"it has more prompts, {folder.n_prompts:,}")
        self.chosen.check_count(folder.n_prompts)
        folder.finish()

    def _weights(self) -> int:
        """A checksum, since a name says nothing of a live model's weights."""
        found = 0
        for weight in self.session.adapter.network.parameters():
            found = found if weight.is_meta else checksum(weight.data, found)
        return found

    def _shards(self, given: PromptsLike) -> Iterator[tuple[int, list[Ids], int]]:
        """Each shard's first prompt's number, its prompts, and how many rows they give."""
        most_rows = SHARD_BYTES / (4 * sum(self.widths.values()))
        parts = self.session.prompts_in_parts(given, continue_reply=True)
        shard: list[Ids] = []
        first = n_rows = n_tokens = 0
        for number, ids in enumerate(chain.from_iterable(part.ids for part in parts)):
            shard.append(ids)
            n_rows, n_tokens = n_rows + self.chosen.count(ids, number), n_tokens + len(ids)
            if n_rows >= most_rows or n_tokens >= SHARD_TOKENS:
                yield first, shard, n_rows
                shard, first, n_rows, n_tokens = [], number + 1, 0, 0
        if shard:
            yield first, shard, n_rows

    def _record(self, first: int, shard: list[Ids], bar: Bar) -> Activations:
        positions = self.chosen.given
        if self.chosen.n_texts > 1:
            assert positions is not None
            positions = positions[first : first + len(shard)]
        found = Activations(self.labels, positions=positions, max_bytes=2**62)
        run_passes(self.session, Prompts(shard), [found], bar=bar)
        return found

    def _check_same_hooks(self, number: int, first: int, ids: Ids, bar: Bar) -> None:
        """Hooks and offloaded weights are in no checksum, so run one prompt again."""
        again = self._record(first, [ids], bar)
        rounding = max(1e-3, 20 * torch.finfo(self.session.dtype).eps)
        for label in self.labels:
            stored = self.folder.rows(number, label)[: len(again[label])]
            if differ(again[label], stored, rounding):
                raise self.folder.mismatch(f"this model gives another {label} on prompt {first:,}")


def _digest(shard: list[Ids]) -> str:
    digest = hashlib.sha256()
    for ids in shard:
        digest.update(len(ids).to_bytes(8, "little") + ids.astype("<i8").tobytes())
    return digest.hexdigest()
