"""`cp.record`: the activations of some prompts, in memory or streamed to a folder."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import psutil
import torch
from typing_extensions import Unpack

from circuit_probe.analyses.recording.activation_folder import (
    ActivationFolder,
    StoredActivations,
    checksum,
)
from circuit_probe.analyses.recording.activations import Activations, count_rows
from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.following.pass_runner import run_passes
from circuit_probe.engine.options import RunOptions
from circuit_probe.engine.places.places import locate
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.prepared_model import custom_forwards
from circuit_probe.engine.runs.session import Session, is_streamed
from circuit_probe.errors import InputError
from circuit_probe.inputs.files.atomic import PathLike, user_path
from circuit_probe.inputs.prompts.batches import Prompts
from circuit_probe.inputs.prompts.positions import (
    Positions,
    PositionsLike,
    Prompt,
    each_prompt,
    read_positions,
)
from circuit_probe.labels import PlacesLike, parse_places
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
        at: A place, such as `"L6"` (the stream into layer 6), `"L3H0"` or `"L3N"`; or several.
        positions: Which tokens, such as `-1`, `"user"`, `" key"` or a `cp.Span`; all if left out.
            They are written as for `cp.Edit`, and every prompt must have them.
        out: A folder to stream to, for more than memory holds. After a crash, the same call
            finishes it. With your own hooks, edits or modules, it first checks every stored row.
        **options: `prepend_bos`, `truncate`, `tokenizer`, `batch_size`, `dtype`.

    Returns:
        The activations. `result["L6"]` is a float32 tensor `[row, width]` on the CPU, and
        `result.index` has each row's `prompt_index, position, token, token_id`, and for
        chats its `role`.

    Example:
        >>> found = cp.record("toy-2l", ["The cat sat", "The dog ran"], "L1", positions="The")
        >>> found.index["position"].tolist(), len(found["L1"])
        ([1, 1], 2)
    """
    labels, chosen = [place.label for place in parse_places(at)], read_positions(positions)
    if isinstance(out, str) and not out.strip():
        raise InputError("out is empty. Name a folder, or leave it out to record in memory.")
    session = open_session(model, **options)
    if out is not None and is_streamed(prompts):
        return _Streamer(session, out, labels, chosen).run(session.prompts_in_parts(prompts))
    read = session.own_prompts(prompts)
    chosen = chosen and chosen.fitted(read, session.vocabulary, prompts)
    if out is not None:
        return _Streamer(session, out, labels, chosen).run([read])
    # Putting the rows in order takes as much again.
    found = Activations(labels, positions=chosen, max_bytes=psutil.virtual_memory().available // 2)
    run_passes(session, read, [found])
    return found


class _Streamer:
    """Records a shard at a time. The same prompts always fall into the same shards."""

    def __init__(
        self, session: Session, out: PathLike, labels: list[str], positions: Positions | None
    ) -> None:
        self.session, self.labels, self.positions = session, labels, positions
        self.folder = ActivationFolder(user_path(out))
        self.widths = {each.place.label: each.width for each in locate(session, labels)}

    def run(self, parts: Iterable[Prompts]) -> Activations:
        """`parts` is a list, unless the prompts can be read only once."""
        folder, n_rows, n_prompts = self.folder, 0, 0
        # Where it can be, bad input is refused before the model is run.
        for shard, rows in self._shards(parts) if isinstance(parts, list) else ():
            n_rows, n_prompts = n_rows + rows, n_prompts + len(shard)
        with folder.claimed(), Bar("Recording", n_prompts or None) as bar:
            self._begin()
            folder.check_space(n_rows - folder.n_rows)
            self._fill(parts, bar)
            if self.positions is not None:
                self.positions.check_count(folder.n_prompts)
            folder.finish()
        return StoredActivations(folder)

    def _begin(self) -> None:
        session, options, weights = self.session, self.session.options, 0
        settings = {"at": self.labels, "positions": self.positions and self.positions.plain()}
        settings |= {"truncate": options.truncate, "prepend_bos": options.prepend_bos}
        # A name says nothing of a live model's weights.
        for weight in session.adapter.network.parameters():
            weights = weights if weight.is_meta else checksum(weight.data, weights)
        attrs = session.attrs(settings) | {"weights_checksum": weights}
        custom_code = session.is_altered or bool(session.once(custom_forwards))
        self.folder.opened().begin(self.widths, attrs, custom_code)

    def _fill(self, parts: Iterable[Prompts], bar: Bar) -> None:
        folder, n_stored, number = self.folder, len(self.folder.shards), -1
        for number, (shard, rows) in enumerate(self._shards(parts)):
            first, digest = shard[0].number, _digest(shard)
            if number < n_stored and folder.shards[number]["prompts"] != digest:
                raise folder.mismatch(f"its prompts differ, from prompt {first:,} on")
            if number >= n_stored and folder.manifest["finished"]:
                raise folder.mismatch(f"it ends after {first:,} prompts")
            if not folder.holds(number):
                folder.check_space(rows)
                folder.write(number, self._record(shard, bar), first, digest)
            elif folder.manifest["custom_code"]:  # It may have changed in any way, at any token.
                self._check_stored(number, shard, bar)
            elif number == n_stored - 1:  # Offloaded weights are in no checksum.
                self._check_stored(number, shard[:1], bar)
                bar.advance(len(shard) - 1)
            else:
                bar.advance(len(shard))
        if number + 1 < n_stored:
            raise folder.mismatch(f"it has more prompts, {folder.n_prompts:,}")

    def _shards(self, parts: Iterable[Prompts]) -> Iterator[tuple[list[Prompt], int]]:
        """Each shard's prompts, and how many rows they give."""
        most_rows = SHARD_BYTES / (4 * sum(self.widths.values()))
        prompts = chain.from_iterable(each_prompt(part, self.session.vocabulary) for part in parts)
        shard: list[Prompt] = []
        n_rows = n_tokens = 0
        for number, prompt in enumerate(prompts):
            shard.append(replace(prompt, number=number))
            n_rows += count_rows(self.positions, shard[-1])
            n_tokens += len(prompt.ids)
            if n_rows >= most_rows or n_tokens >= SHARD_TOKENS:
                yield shard, n_rows
                shard, n_rows, n_tokens = [], 0, 0
        if shard:
            yield shard, n_rows

    def _record(self, shard: list[Prompt], bar: Bar) -> Activations:
        positions = self.positions and self.positions.for_prompts(each.number for each in shard)
        found = Activations(self.labels, positions=positions, max_bytes=2**62)
        roles = [each.roles for each in shard if each.roles]
        prompts = Prompts(
            [each.ids for each in shard], roles=roles if len(roles) == len(shard) else None
        )
        run_passes(self.session, prompts, [found], bar=bar)
        return found

    def _check_stored(self, number: int, prompts: list[Prompt], bar: Bar) -> None:
        """Run a shard's first prompts again, and refuse the folder if any row has changed."""
        again = self._record(prompts, bar)
        rounding = max(1e-3, 20 * torch.finfo(self.session.dtype).eps)
        for label in self.labels:
            stored, rows = self.folder.rows(number, label)[: len(again[label])], again[label]
            # Row by row, since a first token's can be thousands of times the size of the others.
            if (
                stored.shape != rows.shape
                or ((rows - stored).norm(dim=1) > rounding * (stored.norm(dim=1) + 1)).any()
            ):
                raise self.folder.mismatch(
                    f"this model gives another {label}, from prompt {prompts[0].number:,} on"
                )


def _digest(shard: list[Prompt]) -> str:
    digest = hashlib.sha256()
    for ids in (each.ids for each in shard):
        digest.update(len(ids).to_bytes(8, "little") + ids.astype("<i8").tobytes())
    return digest.hexdigest()
