"""`cp.ablated`: a block inside which places are ablated in every forward pass."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from typing_extensions import Unpack

from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.following.user_runs import hook_user_runs
from circuit_probe.engine.open_blocks import OpenBlock
from circuit_probe.engine.options import Options, SeededPromptOptions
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
from circuit_probe.engine.runs.entry import LiveModel, in_session, with_shared_options
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Site
from circuit_probe.labels import Place, PlacesLike, one_or_many, parse_places
from circuit_probe.models.loading.live import take_live


@with_shared_options
@contextmanager
def ablated(
    model: LiveModel,
    heads: PlacesLike | None,
    *,
    method: AblationMethod = "mean",
    reference: PromptsLike | None = None,
    **options: Unpack[SeededPromptOptions],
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
            The options below say how they are read, run and drawn from.
        **options: `seed`, `prepend_bos`, `truncate`, `tokenizer`, `dtype`.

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

    subject = take_live(model, "cp.ablated", options.get("tokenizer"))
    session, block = in_session(subject, Options(**options), open_block)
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
