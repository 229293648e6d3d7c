"""`cp.edited`: a block inside which edits act on every forward pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from circuit_probe.analyses.steering.edit import Edit
from circuit_probe.argument_types import TokenizerLike
from circuit_probe.engine.following.user_runs import hook_user_runs
from circuit_probe.engine.open_blocks import CurrentRows, OpenBlock
from circuit_probe.engine.options import Options
from circuit_probe.engine.places.chosen_positions import ChosenPositions
from circuit_probe.engine.places.places import Located, locate
from circuit_probe.engine.runs.edits import Activation, SiteEdit
from circuit_probe.engine.runs.entry import LiveModel, in_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Site
from circuit_probe.errors import InputError, check_integer, known_options, warn
from circuit_probe.labels import Place
from circuit_probe.models.hooks.attention_hooks import Hook
from circuit_probe.models.loading.live import take_live

Unreached = set[tuple[int, int | str]]
"""Edits, by their numbers, each with a position that no forward pass has had."""


@known_options
@contextmanager
def edited(
    model: LiveModel,
    *edits: Edit,
    prompt_length: int | None = None,
    tokenizer: TokenizerLike | None = None,
) -> Iterator[None]:
    """Change activations in every forward pass inside a `with` block.

    The edits act in your own forward and backward passes, in the model's `generate`, and in every
    analysis, whose `attrs` then name them. A position means the same token with a key-value cache
    and without, under padding, and in beam search. Nothing stays on the model.

    Args:
        model: The live model that your code calls.
        *edits: The changes, which act in this order.
        prompt_length: How many tokens of each row are the prompt. If left out, the prompt is the
            input of `generate`, or of any other call that has no cache.
        tokenizer: To find positions that are given as text, if the model has none of its own.

    Returns:
        A context manager.

    Example:
        >>> model = cp.load("wired-2l")
        >>> with cp.edited(model, cp.Edit("L0H0", set=0)):  # Its previous-token head.
        ...     scores = cp.score_heads(model, n_sequences=2)
        >>> bool(scores["induction"].max() < 0.15)
        True
    """
    check_edits(edits)
    if not edits:
        raise InputError('No edit was given. Add one, such as cp.Edit("L1", add=vector).')
    prompt_length = None if prompt_length is None else check_integer("prompt_length", prompt_length)

    def prepare(session: Session) -> PlacedEdits:
        return PlacedEdits(session, edits, locate_edits(session, edits), prompt_length)

    placed = in_session(take_live(model, "cp.edited", tokenizer), Options(), prepare)
    with hook_user_runs(placed.session, placed.block()):
        yield
    if not placed.has_run:
        warn(
            "No forward pass of this model reached the edits, so they changed nothing. Run the "
            "same object that cp.edited was given, inside the block. Analyses of weights ignore "
            "edits."
        )
    warn_unreached(placed.unreached())


def check_edits(edits: Sequence[object]) -> None:
    for each in edits:
        if not isinstance(each, Edit):
            raise InputError(
                f"{each!r:.80} is not an edit. Give instances of cp.Edit, as separate arguments."
            )


def locate_edits(session: Session, edits: Sequence[Edit]) -> dict[Place, Located]:
    """Check each edit's places and its width against the model."""
    places = [place for edit in edits for place in edit._places]
    located = {each.place: each for each in locate(session, places)}
    for edit in edits:
        for place in edit._places:
            edit._check_width(located[place])
    return located


class PlacedEdits:
    """Edits on one model."""

    def __init__(
        self,
        session: Session,
        edits: Sequence[Edit],
        located: dict[Place, Located],
        prompt_length: int | None = None,
    ) -> None:
        self.session, self._located, self._prompt_length = session, located, prompt_length
        self.has_run = False
        self._edits = [
            (edit, ChosenPositions(edit._positions, session, prompt_length)) for edit in edits
        ]

    def block(self) -> OpenBlock:
        edits = [edit for edit, _ in self._edits]
        extra = {} if self._prompt_length is None else {"prompt_length": self._prompt_length}
        # A function may treat its rows together, so it must never be given our padding.
        by_position = any(x._positions is not None or x._function for x in edits)
        refusal = (
            "An edit has one text for each prompt as its positions, but an analysis makes batches "
            "of its own. Give one text for all prompts, or an index."
        )
        return OpenBlock(
            self._hooks,
            lambda: {"edited": [edit._note() | extra for edit in edits]},
            by_position,
            refusal if any(edit._n_texts > 1 for edit in edits) else "",
        )

    def unreached(self) -> Unreached:
        chosen = enumerate(positions for _, positions in self._edits)
        return {(number, at) for number, positions in chosen for at in positions.never_reached()}

    def _hooks(self, rows: CurrentRows) -> list[tuple[Site, Hook]]:
        return [
            (located.site, partial(self._run, edit, located, chosen, rows))
            for edit, chosen in self._edits
            for located in map(self._located.__getitem__, edit._places)
        ]

    def _run(
        self,
        edit: Edit,
        located: Located,
        chosen: ChosenPositions,
        rows: CurrentRows,
        x: Activation,
    ) -> Activation:
        self.has_run = True
        return _edit_activation(edit, located, chosen, rows, x)


def warn_unreached(unreached: Unreached) -> None:
    for number, position in sorted(unreached, key=str):
        warn(
            f"Edit {number} never reached the position {position}, so it changed nothing there. "
            "Positions count from 0, with any BOS, and the last generated token is never run."
        )


def _edit_activation(
    edit: Edit, located: Located, chosen: ChosenPositions, rows: CurrentRows, x: Activation
) -> Activation:
    # What is done to padding reaches no real token, so an edit of every token needs no mask.
    everywhere = edit._positions is None and edit._function is None
    where = None if everywhere else chosen.mask(rows(), x.shape[1])

    def new(old: Activation) -> Activation:
        if edit._function is None:
            return edit._changed(old)
        assert where is not None
        at = where.to(old.device)
        before = old[at]
        if not len(before):
            return old
        return old.index_put((at,), edit._changed(before.flatten(1)).to(old).view_as(before))

    return SiteEdit(located.site, new, located.units, None if edit._function else where)(x)
