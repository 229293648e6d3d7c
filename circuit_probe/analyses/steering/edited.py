"""`cp.edited`: a block inside which edits act on every forward pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from circuit_probe.analyses.steering.edit import Edit
from circuit_probe.argument_types import TokenizerLike
from circuit_probe.engine.chosen_positions import ChosenPositions
from circuit_probe.engine.following.user_runs import hook_user_runs
from circuit_probe.engine.open_blocks import CurrentRows, OpenBlock
from circuit_probe.engine.options import Options
from circuit_probe.engine.places.places import Located, locate
from circuit_probe.engine.runs.edits import Activation, SiteEdit
from circuit_probe.engine.runs.entry import LiveModel, in_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Site
from circuit_probe.errors import InputError, check_integer, known_options
from circuit_probe.inputs.prompts.positions import Positions
from circuit_probe.labels import Place
from circuit_probe.models.hooks.attention_hooks import Hook
from circuit_probe.models.loading.live import take_live


@known_options
@contextmanager
def edited(
    model: LiveModel,
    *edits: Edit | Sequence[Edit],
    prompt_length: int | None = None,
    tokenizer: TokenizerLike | None = None,
) -> Iterator[None]:
    """Change activations in every forward pass inside a `with` block.

    The edits act in your own forward and backward passes, in the model's `generate`, and in every
    analysis, whose `attrs` then name them. A position means the same token with a key-value cache
    and without, under padding, and in beam search. Nothing stays on the model. An edit that reaches
    nothing is an error, and so is a prompt that is too short for an index.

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
    if not (listed := list_edits(edits)):
        raise InputError('No edit was given. Add one, such as cp.Edit("L1", add=vector).')
    prompt_length = None if prompt_length is None else check_integer("prompt_length", prompt_length)

    def prepare(session: Session) -> tuple[Session, OpenBlock]:
        located, positions = locate_edits(session, listed), [x._positions for x in listed]
        return session, block_of_edits(session, listed, located, positions, prompt_length)

    session, block = in_session(take_live(model, "cp.edited", tokenizer), Options(), prepare)
    with hook_user_runs(session, block):
        yield
    block.check_reached()


def list_edits(given: Sequence[object]) -> list[Edit]:
    """From separate arguments, each an edit or a list of them."""
    edits = []
    for each in given:
        if isinstance(each, list | tuple):
            edits += list_edits(each)
        elif isinstance(each, Edit):
            edits.append(each)
        else:
            raise InputError(f'{each!r:.80} is not an edit, such as cp.Edit("L1", add=vector).')
    return edits


def locate_edits(session: Session, edits: Sequence[Edit]) -> dict[Place, Located]:
    """Check each edit's places and its width against the model."""
    places = [place for edit in edits for place in edit._places]
    located = {each.place: each for each in locate(session, places)}
    for edit in edits:
        for place in edit._places:
            edit._check_width(located[place])
    return located


def block_of_edits(
    session: Session,
    edits: Sequence[Edit],
    located: dict[Place, Located],
    positions: Sequence[Positions | None],
    prompt_length: int | None = None,
) -> OpenBlock:
    """The edits on one model, each at its `positions`, ready for `hook_user_runs`."""
    chosen = [
        ChosenPositions(f"Edit {number}", each, lambda: session.vocabulary, prompt_length)
        for number, each in enumerate(positions)
    ]
    extra = {} if prompt_length is None else {"prompt_length": prompt_length}

    def hooks(rows: CurrentRows) -> list[tuple[Site, Hook]]:
        return [
            (located[place].site, partial(_edit_activation, edit, located[place], tokens, rows))
            for edit, tokens in zip(edits, chosen, strict=True)
            for place in edit._places
        ]

    # A function may treat its rows together, so it must never be given our padding.
    by_position = any(x._positions is not None or x._function for x in edits)
    return OpenBlock(
        hooks, lambda: {"edited": [x._note() | extra for x in edits]}, chosen, by_position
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
