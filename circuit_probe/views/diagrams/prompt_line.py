"""An example prompt along the bottom of a drawing, with some of its tokens as columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from circuit_probe.views.diagrams.drawing import SOFT_INK, Box, Words
from circuit_probe.views.lettering import plain, visible

TOKEN_HEIGHT = 12
NOWHERE = -1
"""The index of a column that has no token, for what acts at no one position."""

_MARGIN = 6
# Characters kept of a column's token and of the text between two columns, from best to worst.
_CUTS = ((14, 40), (14, 28), (12, 20), (10, 14), (10, 9), (8, 5), (8, 1), (5, 1), (3, 0))


@dataclass
class PromptLine:
    tokens: dict[int, Box]
    """By its index in the prompt, each column's token."""
    words: list[Words]
    """The text between the columns, and their names."""


def lay_out_prompt(
    tokens: Sequence[str], rooms: Mapping[int, float], names: Mapping[int, str], width: float
) -> PromptLine:
    """Spread a prompt over `width`, with the middle of its tokens at a height of 0.

    `rooms` has each column's index, with the width that it needs above its token. The text between
    columns is shortened until all fits, and if that is not enough, the columns get less room.
    """
    columns = sorted(rooms)
    bounds = zip([-1, *columns], [*columns, len(tokens)], strict=True)
    between = [tokens[start + 1 : max(stop, 0)] for start, stop in bounds]
    above = np.array([rooms[index] for index in columns])
    for token_length, text_length in _CUTS:
        boxes = [_token_box(tokens, index, token_length) for index in columns]
        labels = [Words(_cut(names[i], token_length + 2), colour=SOFT_INK) for i in columns]
        texts = [_between(each, text_length) for each in between]
        own = np.array([max(b.width, n.width + 2) for b, n in zip(boxes, labels, strict=True)])
        least = _steps(own) + [text.width + 6 for text in texts]
        steps = np.maximum(least, _steps(above))
        # Once it is the boxes above that do not fit, shorter text would not help.
        crowded = steps.sum() > max(width - 2 * _MARGIN, _steps(np.maximum(above, own)).sum() + 12)
        if least.sum() <= width - 2 * _MARGIN and not crowded:
            break
    spare = width - 2 * _MARGIN - steps.sum()
    if spare >= 0:
        steps += spare / len(steps)
    else:
        slack = steps - least
        slack[[0, -1]] = 0  # A box over the first or last column must stay inside the drawing.
        steps -= slack * min(1, -spare / max(slack.sum(), 1e-9))
        steps *= (width - 2 * _MARGIN) / steps.sum()

    for box, label, x in zip(boxes, labels, _MARGIN + steps.cumsum(), strict=False):
        box.x, label.x, label.y = x, x, -TOKEN_HEIGHT
    edges = [x for box in boxes for x in (box.x - box.width / 2, box.x + box.width / 2)]
    edges = [edges[0] - texts[0].width - 8, *edges, edges[-1] + texts[-1].width + 8]
    for text, left, right in zip(texts, edges[::2], edges[1::2], strict=True):
        text.x = (left + right) / 2
    shown = [words for words in (*texts, *labels) if words.text]
    return PromptLine(dict(zip(columns, boxes, strict=True)), shown)


def _steps(widths: np.ndarray) -> np.ndarray:
    """The distances from edge to middle to middle to edge, of things this wide side by side."""
    return np.convolve(widths, [0.5, 0.5])


def _token_box(tokens: Sequence[str], index: int, length: int) -> Box:
    text = "…" if index == NOWHERE else visible(tokens[index])
    words = Words(_cut(text, length), size=7, mono=True)
    return Box(0, 0, words.width + 6, TOKEN_HEIGHT, lines=[words])


def _between(tokens: Sequence[str], length: int) -> Words:
    """As many whole tokens from both ends as fit in `length` characters."""
    for kept in range(min(len(tokens), length), -1, -1):
        cut = [*tokens[: kept // 2], " …", *tokens[len(tokens) - (kept + 1) // 2 :]]
        text = plain("".join(tokens if kept == len(tokens) else cut).strip(" "), 10**4)
        if len(text) <= length:
            return Words(text, size=6.5, colour=SOFT_INK)
    return Words("")


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
