"""`cp.ablated`: a block inside which places are ablated in every forward pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from circuit_probe.argument_types import DtypeLike, PromptsLike, TokenizerLike
from circuit_probe.engine.following.user_runs import hook_user_runs
from circuit_probe.engine.open_blocks import OpenBlock
from circuit_probe.engine.options import Options
from circuit_probe.engine.places.ablation_values import (
    AblationMethod,
    Replacement,
    ablation_edits,
    check_method,
    head_slices,
    prepare,
    reference_prompts,
    zeros,
)
from circuit_probe.engine.places.places import locate
from circuit_probe.engine.runs.edits import as_hooks
from circuit_probe.engine.runs.entry import LiveModel, in_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Site
from circuit_probe.errors import known_options
from circuit_probe.labels import Place, PlacesLike, one_or_many, parse_places
from circuit_probe.models.loading.live import take_live


@known_options
@contextmanager
def ablated(
    model: LiveModel,
    heads: PlacesLike | None,
    *,
    method: AblationMethod = "mean",
    reference: PromptsLike | None = None,
    seed: int = 0,
    prepend_bos: bool | None = None,
    truncate: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    tokenizer: TokenizerLike | None = None,
    dtype: DtypeLike = "float32",
) -> Iterator[None]:
    """Ablate heads, or any other places, in every forward pass inside a `with` block.

    Like `cp.edited`, it acts in your own passes, in `generate`, and in every analysis.

    Args:
        model: The live model that your code calls.
        heads: The places to ablate, such as `["L1H2", "MLP0", "L3N589"]`. `None` is every head.
        method: What replaces them. `"mean"` is their mean over the reference; `"resample"` their
            value on one of its prompts; `"zero"` is zeros.
        reference: The prompts that give those means or values; best, ones like those that you will
            run. `None` is a bundled text, or random tokens for a model with no tokenizer.
        seed: Fixes which of the reference's prompts each row gets, and any random tokens.
        prepend_bos: Whether the reference's text starts with a BOS. `None` follows the model.
        truncate: Cut a reference prompt that is longer than the context, instead of refusing it.
        chat_template_kwargs: Options of the chat template, if the reference is chats.
        tokenizer: A tokenizer, or its name or folder, for a model that has none of its own.
        dtype: The type in which the reference is run.

    Returns:
        A context manager.

    Example:
        >>> model = cp.load("wired-2l")
        >>> with cp.ablated(model, "L1H0", method="zero"):
        ...     cp.token_losses(model, "abcab").attrs["ablated"]
        [{'heads': ['L1H0'], 'method': 'zero'}]
    """
    check_method(method)
    places = None if heads is None else parse_places(one_or_many(heads))

    def open_block(session: Session) -> tuple[Session, OpenBlock]:
        labels, slices = _slices(session, places)
        replacement: Replacement = zeros
        if slices and method != "zero":
            replacement = prepare(session, method, slices, reference_prompts(session, reference))
        return session, OpenBlock(
            lambda rows: as_hooks(ablation_edits(slices, replacement, rows)),
            lambda: {"ablated": [{"heads": list(labels), "method": method}]},
        )

    options = Options(
        seed=seed,
        prepend_bos=prepend_bos,
        truncate=truncate,
        chat_template_kwargs=chat_template_kwargs,
        dtype=dtype,
    )
    session, block = in_session(take_live(model, "cp.ablated", tokenizer), options, open_block)
    with hook_user_runs(session, block):
        yield
    if session.anatomy.attention or places:
        block.check_reached()


def _slices(
    session: Session, places: list[Place] | None
) -> tuple[list[str], dict[Site, list[int] | None]]:
    """The places' labels, and their units by site."""
    if places is None:
        places = [Place("head", *head) for head in session.all_heads()]
    heads = [place for place in places if place.kind == "head"]
    slices = head_slices(session.heads(heads)) if heads else {}
    for each in locate(session, [place for place in places if place.kind != "head"]):
        earlier = slices.get(each.site, [])
        whole = earlier is None or each.units is None
        slices[each.site] = None if whole else [*(earlier or []), *(each.units or [])]
    return [place.label for place in places], slices
