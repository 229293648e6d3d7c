"""The one layout. A result gives a `Diagram`, which says what to show, and this places it.

1. Across: boxes stand in columns, over a prompt's tokens; or else each row is spread out.
2. Upwards: each row takes the lowest height that is clear of the boxes before it.
3. Arrows are led between the boxes, and the legend goes underneath.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from circuit_probe.views.canvas import COLUMN, PAGE
from circuit_probe.views.diagrams.routing import Router, Routing
from circuit_probe.views.diagrams.shapes import (
    LEADING,
    SOFT_INK,
    Arrow,
    Box,
    Drawing,
    Words,
    wrapped,
)
from circuit_probe.views.lettering import Prompt

NARROW, WIDE, TALLEST = 72 * COLUMN, 72 * PAGE, 72 * 8.0
"""A drawing has one of two widths, unless it cannot fit. It tries to leave room for a caption."""

_GAP, _LANE = 4, 24  # Between two boxes of a row; and between two columns, for arrows to pass.
_MARGIN, _NAMES = 10, 22  # At each side; and on the left, where rows have names.
_LENGTHS = (80, 40, 28, 20, 14, 9, 5, 1, 0)  # Characters of the prompt between two columns.
_FEW_WORDS = 9
_FEW_ARROWS = 40  # More need the width of a page.
_BAND = "#F5F5F5"


@dataclass
class Diagram:
    rows: list[tuple[str, list[Box]]]
    """From the bottom, each with its name. Over a `prompt`, the first holds its tokens."""
    arrows: list[Arrow]
    """The strongest first: it gets the best route, and lies on top."""
    legend: dict[str, Box | Arrow] = field(default_factory=dict)
    """A sample of each fill and each kind of line, by what it means."""
    note: str = ""
    prompt: Prompt | None = None
    asides: dict[str, list[Box]] = field(default_factory=dict)
    """Boxes that no arrow joins, by their heading."""
    compact: bool = False
    """Whether those go beside the rest, to save paper, and not after it."""
    routing: Routing = "bundled"
    rises: tuple[float, ...] = (20, 16, 12)
    """From a box to the one above. The first that lets the drawing fit a page is taken."""

    @property
    def boxes(self) -> list[Box]:
        return [box for _, row in self.rows for box in row]

    @property
    def left(self) -> float:
        return _NAMES if any(name for name, _ in self.rows) else _MARGIN


def lay_out(diagram: Diagram) -> Drawing:
    boxes, prompt = diagram.boxes, diagram.prompt
    in_columns = all(box.column is not None for box in boxes)
    width, words = _place_columns(diagram) if in_columns else (_spread_rows(diagram), [])
    for rise in diagram.rises:
        if (top := _stack(diagram, rise)) <= TALLEST - 50:
            break
    heights = [(name, row[0].y) for name, row in reversed(diagram.rows) if name]
    for name, y in heights if in_columns else dict(heights).items():
        words.append(Words(name, 7, SOFT_INK, left=True, x=2, y=y))
    boxes += _place_asides(diagram, width, top)
    bottom = min(box.top - box.height for box in boxes) - 2
    top = max(box.top for box in boxes) + 4

    tokens = diagram.rows[0][1] if prompt else []
    ground = max((box.top for box in tokens), default=0)
    line = Box(x=width / 2, y=ground / 2 - 3, width=width, height=ground)
    router = Router(width, top, [*(box for box in boxes if box.y > 0), line], diagram.routing)
    for arrow in diagram.arrows:
        router.route(arrow)
    for arrow in diagram.arrows:
        if arrow.input and diagram.routing == "apart":
            router.mark(arrow)

    bands = []
    for token in tokens:
        if above := [box for box in diagram.boxes[len(tokens) :] if box.column == token.column]:
            height = max(box.top for box in above) + 2 - token.top
            wide = max(box.width for box in above) + 4 if diagram.routing == "apart" else 12
            bands.append(
                Box([], _BAND, x=token.x, y=token.top + height / 2, width=wide, height=height)
            )
    words += [line for box in boxes if not box.fill for line in box.placed_lines()]
    framed = [box for box in boxes if box.fill]
    drawing = Drawing(width, bottom, top, bands, diagram.arrows[::-1], framed, words)
    _add_legend(drawing, diagram.legend, diagram.note)
    return drawing


def fits_a_page(diagram: Diagram) -> bool:
    """Whether its columns can stand side by side, with a few words of the prompt between them."""
    return bool(_packed(diagram, _between(diagram, _FEW_WORDS), _GAP)[-1] <= WIDE)


def _place_columns(diagram: Diagram) -> tuple[float, list[Words]]:
    """Set each box's `x`. Returns the drawing's width, and the text between the columns."""
    needed = _packed(diagram, _between(diagram, _FEW_WORDS), _GAP)[-1]
    width = NARROW if needed <= NARROW else WIDE
    for length in _LENGTHS:
        texts = _between(diagram, length)
        loose, close, tight = (_packed(diagram, texts, lane) for lane in (_LANE, _GAP, None))
        # Text gives way to the lanes, until little is left or it is the boxes that do not fit.
        helps = (loose if length > 14 else close)[-1] > max(width, needed)
        if not helps and tight[-1] <= width:
            break
    width, least = max(width, tight[-1]), close if close[-1] <= width else tight
    if loose[-1] <= width:
        shares = np.linspace(0.1, 0.9, len(loose) - 1) if len(loose) > 2 else 0.5
        centres = loose[:-1] + (width - loose[-1]) * shares
    else:  # Both keep a row's boxes apart, and so does anything between the two.
        centres = least + (loose - least) * (width - least[-1]) / (loose[-1] - least[-1])
    for column, centre in zip(_columns(diagram), centres, strict=False):
        for _, row in diagram.rows:
            own = [box for box in row if box.column == column]
            left = centre - _span(own) / 2
            for box in own:
                box.x, left = left + box.width / 2, left + box.width + _GAP
    if not diagram.prompt:
        return width, []
    tokens = diagram.rows[0][1]
    edges = [x for box in tokens for x in (box.left, box.left + box.width)]
    edges = [edges[0] - texts[0].width - 2 * _GAP, *edges, edges[-1] + texts[-1].width + 2 * _GAP]
    for text, left, right in zip(texts, edges[::2], edges[1::2], strict=True):
        text.x, text.y = (left + right) / 2, max(box.height for box in tokens) - 4.5
    return width, [text for text in texts if text.text]


def _columns(diagram: Diagram) -> list[int]:
    return sorted({box.column for box in diagram.boxes if box.column is not None})


def _span(boxes: list[Box]) -> float:
    return sum(box.width + _GAP for box in boxes) - _GAP


def _between(diagram: Diagram, length: int) -> list[Words]:
    """The prompt's text before each token's box, and after the last."""
    if not diagram.prompt:
        return []
    texts = diagram.prompt.between([box.column or 0 for box in diagram.rows[0][1]], length)
    return [Words(text, 6.5, SOFT_INK) for text in texts]


def _packed(diagram: Diagram, texts: list[Words], lane: float | None) -> np.ndarray:
    """The middle of each column, as far left as it can go, and then the width that all need.

    A box may hang over the tokens beside its own, and with no `lane` over other boxes too.
    """
    filled, centres, reaches = np.full(len(diagram.rows), diagram.left - _GAP, float), [], []
    room = iter([text.width + _GAP if text.text else 0 for text in texts])
    for column in _columns(diagram):
        spans = np.array([_span([b for b in row if b.column == column]) for _, row in diagram.rows])
        used = spans > 0
        filled[0] += next(room, 0) if used[0] else 0
        on_top = not used[:-1].any()  # Only arrows run up this column.
        centres.append(filled.max() + _GAP if on_top else (filled + _GAP + spans / 2)[used].max())
        filled[used] = centres[-1] + spans[used] / 2
        reaches.append(filled[1:][used[1:]].max(initial=0))
        if lane is not None and reaches[-1]:
            filled[1:-1] = reaches[-1] + lane - _GAP
    filled[0] += next(room, 0)
    return np.array([*centres, max(filled[0], filled[-1], *reaches) + _GAP])


def _spread_rows(diagram: Diagram) -> float:
    """Spread each row evenly, with boxes nearest to their neighbours. Returns the width.

    Those that have a column stand in a lane on the right, with room for arrows round them.
    """
    rows = [[box for box in row if box.column is None] for _, row in diagram.rows]
    in_lane = [box for box in diagram.boxes if box.column is not None]
    lane = max((box.width + 44 for box in in_lane), default=_GAP)
    needed = diagram.left + max(len(row) * (b.width + _GAP) for row in rows for b in row) + lane
    width = max(needed, WIDE if len(diagram.arrows) > _FEW_ARROWS else NARROW)
    for box in in_lane:
        box.x = width - lane / 2 - 10
    neighbours = defaultdict(list)
    for arrow in diagram.arrows:
        neighbours[arrow.source].append((arrow.target, arrow.width))
        neighbours[arrow.target].append((arrow.source, arrow.width))

    def pull(box: Box) -> float:
        others, weights = zip(*neighbours[box], strict=True)
        return float(np.average([other.x for other in others], weights=weights))

    for sweep in range(5):
        for index, row in enumerate(filter(None, rows)):
            room = (width - lane - diagram.left) / len(row)
            for place, box in enumerate(sorted(row, key=pull) if sweep else row):
                # Rows lean left and right in turn, so that an arrow past one misses its boxes.
                lean = min(room - box.width - _GAP, 60) / 2 * (-1) ** index
                end = row is rows[0] or row is rows[-1]
                box.x = diagram.left + room * (place + 0.5) + (0 if end else lean)
    return width


def _stack(diagram: Diagram, rise: float) -> float:
    """Set each box's `y`, and return the top.

    A row is above its sources. If it is named for a layer, or is the last, it is above all before.
    """
    sources = defaultdict(set)
    for arrow in diagram.arrows:
        sources[arrow.target].add(arrow.source)
    placed: list[Box] = []
    tokens = diagram.rows[0][1] if diagram.prompt else []
    for index, (name, row) in enumerate(diagram.rows):
        bottom, above_all = 2.0, name or index == len(diagram.rows) - 1
        for box, below in ((box, below) for box in row for below in placed):
            touches = abs(below.x - box.x) < (below.width + box.width) / 2 + 3
            if below in tokens:
                bottom = max(bottom, below.top + max(rise, 20))
            elif touches or below.column == box.column:
                bottom = max(bottom, below.top + rise)
            elif above_all or below in sources[box]:
                bottom = max(bottom, below.top + rise / 4)
        tallest = max((box.height for box in row), default=0)
        for box in row:
            box.y = bottom + (tallest / 2 if index else tallest - box.height / 2)
        placed += row
    for column in _columns(diagram) if diagram.routing == "across" else ():
        *own, heading = [box for box in placed if box.column == column]
        for index, box in enumerate(own):  # Spread evenly, under the column's heading.
            box.y = (index + 0.5) * (heading.top - heading.height) / len(own)
    return max(box.top for box in placed)


def _place_asides(diagram: Diagram, width: float, top: float) -> list[Box]:
    """Underneath; or at the top left, where a circuit that rises to the right leaves room."""
    placed, y = [], -4.0
    for heading, listed in diagram.asides.items():
        count = 3 if diagram.compact else int((width - 2) / (listed[0].width + 2))
        rows = [listed[start : start + count] for start in range(0, len(listed), count)]
        for row in ([Box([Words(heading, 6.5)], fill="")], *rows):
            for place, box in enumerate(row):
                box.x, box.y = 2 + place * (box.width + 2) + box.width / 2, y - box.height / 2
            y -= max(box.height for box in row) + 2 * bool(row[0].fill)
            placed += row
        y -= 3
    reach = max((box.left + box.width for box in placed), default=0) + 20
    under = max((box.top for box in diagram.boxes if box.left < reach), default=0)
    for box in placed if diagram.compact else ():
        box.y += max(under + 12 - y, top + 4)
    return placed


def _add_legend(drawing: Drawing, legend: dict[str, Box | Arrow], note: str) -> None:
    """Under the drawing: the samples in columns, and then the note."""
    names = [Words(name, 6.5, left=True) for name in legend]
    pitch = max((words.width for words in names), default=0) + 28
    n_lines = -(-len(names) // max(int(drawing.width / pitch), 1))
    for index, (words, sample) in enumerate(zip(names, legend.values(), strict=True)):
        x, y = 4 + pitch * (index // n_lines), drawing.bottom - 9 * (1 + index % n_lines)
        words.x, words.y = x + 18, y
        if isinstance(sample, Box):
            drawing.boxes.append(replace(sample, x=x + 7, y=y, width=14, height=6, radius=1))
        else:
            drawing.arrows.append(replace(sample, curve=np.linspace((x, y), (x + 14, y), 4)))
    lines = wrapped(note.split(), drawing.width - 8, colour=SOFT_INK, left=True)
    for index, words in enumerate(lines):
        words.x, words.y = 4, drawing.bottom - 9 * (n_lines + 1) - LEADING * words.size * index - 1
    drawing.words += [*names, *lines]
    drawing.bottom = min([drawing.bottom, *(words.y - 6 for words in (*names, *lines))])
