"""A task's circuit as a paper would draw it: its groups of nodes, over an example prompt.

1. Each position at which a group acts is a column, standing on that token of the example.
2. Groups are stacked in their columns, from the input up to the answer.
3. The strongest connections become arrows. Those from the embedding start at a token. If one
   starts away from its group's column, the group gets a small second box there.
4. What matters in the model but is not in the circuit goes above, in dashed boxes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.viz.arrow_routes import Router, arrowhead
from circuit_probe.viz.canvas import COLUMN, EDGES, INPUTS, PAGE, ROLES
from circuit_probe.viz.drawable import TaskCircuitLike
from circuit_probe.viz.drawing import BAND, SOFT_INK, Arrow, Box, Drawing, Words, wrapped
from circuit_probe.viz.lettering import plain, visible
from circuit_probe.viz.prompt_line import NOWHERE, TOKEN_HEIGHT, lay_out_prompt

MIN_ARROW = 0.05
"""A connection with a smaller effect is drawn only if a group would otherwise lack an arrow."""

_MOST_ARROWS = 18  # More cannot be followed by eye.
_MOST_COLUMNS = 9  # Up to this, a position that is only named or looked at gets a column too.
_MOST_LEFT_OUT = 6
_BOX_WIDTHS = (104, 92, 82, 74)  # The widest that lets the columns stand side by side is taken.
_FLAT_BOX = 140  # Where the stack is too tall, boxes this wide have fewer lines.
_SECOND_BOX = 40  # The width of a group's box outside its own column.
_BETWEEN_BOXES = 24  # Room for arrows to pass between columns.
_RISES = (26, 18, 12)  # From a box to the one above. The first that fits a page is taken.
_MOST_HEIGHT = 72 * 7.4  # Of the stack, so that the whole fits a page with its caption.
_LEADING = 7.6  # From one line of text to the next.
_COLOURS = dict(INPUTS.values()) | {"input": EDGES[""][1]}

Boxes = dict[tuple[str, int], Box]
"""By a group's name and a column, from the input to the answer."""


class Example:
    """A circuit's example prompt, and where the positions that its tables name lie in it."""

    def __init__(self, circuit: TaskCircuitLike) -> None:
        example, cited = circuit.example, circuit.groups["position"].dropna()
        self._from_end = any(_is_index(at) and float(at) < 0 for at in cited)
        self.tokens, self.named = example["clean"], example["positions"]
        self.answers, self.wrong = example.get("answers"), example.get("wrong")

    def index(self, position: object) -> int:
        if pd.isna(position):
            return NOWHERE
        if str(position) in self.named:
            return self.named[str(position)]
        return int(float(str(position))) % len(self.tokens)

    def name(self, index: int) -> str:
        names = [name for name, at in self.named.items() if at == index and not _is_index(name)]
        number = index - len(self.tokens) if self._from_end else index
        return "various" if index == NOWHERE else plain(", ".join(names)) or str(number)

    def describe(self, position: object) -> str:
        """A position by its name, or else by its token."""
        if not _is_index(position):
            return plain(position)
        return visible(self.tokens[self.index(position)])


def has_groups(circuit: TaskCircuitLike) -> bool:
    """A circuit that was read from another tool's file has only edges."""
    return bool(len(circuit.groups) and circuit.example)


def group_drawing(circuit: TaskCircuitLike) -> Drawing:
    example = Example(circuit)
    groups = circuit.groups[circuit.groups["group"] != "embed"]
    columns = dict(zip(groups["group"], map(example.index, groups["position"]), strict=True))
    columns["logits"] = example.index(-1)
    connections = circuit.group_edges.query("source != target")
    drawn = _with_columns(_strongest(connections), groups, columns, example)

    wide = set(columns.values())
    narrow = set(drawn.loc[drawn["source"] != "embed", "start"]) - wide
    indices = wide | set(drawn["start"])
    small = len(wide) <= 2 and len(indices) <= 4 and len(groups) <= 4
    width, most = (72 * COLUMN, len(wide) + 1) if small else (72 * PAGE, _MOST_COLUMNS)
    for position in (*groups["attends_to"].dropna(), *example.named):
        indices |= {example.index(position)} if len(indices) < most else set()
    room = (width - 12 - 30 * len(indices - wide) - 14 * len(narrow)) / len(wide) - _BETWEEN_BOXES
    box_width = next((each for each in _BOX_WIDTHS if each <= room), _BOX_WIDTHS[-1])
    rooms = dict.fromkeys(indices, 0) | dict.fromkeys(narrow, _SECOND_BOX + 8)
    rooms |= dict.fromkeys(wide, box_width + _BETWEEN_BOXES)
    prompt = lay_out_prompt(example.tokens, rooms, {i: example.name(i) for i in indices}, width)

    key_arrows, key_words, key_height = _key(drawn, connections, width)
    raised: list[Box | Words] = [*prompt.tokens.values(), *prompt.words]
    for shape in raised:
        shape.y += key_height + 2 * TOKEN_HEIGHT
    ground = key_height + 2.5 * TOKEN_HEIGHT

    for each_width, rise in [*((box_width, rise) for rise in _RISES), (_FLAT_BOX, _RISES[-1])]:
        boxes = _boxes(groups, columns, drawn, example, each_width)
        for (_, index), box in boxes.items():
            box.x = np.clip(prompt.tokens[index].x, box.width / 2 + 4, width - box.width / 2 - 4)
        top = _stack(boxes, drawn, ground, rise)
        if top - ground <= _MOST_HEIGHT:
            break
    apart, heading = _left_out(circuit.left_out, example, list(boxes.values()))
    height = max([top, *(words.y + 4 for words in heading)]) + 4

    solid = [*prompt.tokens.values(), *boxes.values(), *apart]
    lettered = [Box(width / 2, ground / 2 - 2, width, ground)]
    lettered += [Box(words.x + words.width / 2, words.y, words.width, 8) for words in heading]
    tokens = {("embed", index): box for index, box in prompt.tokens.items()}
    arrows = _arrows(drawn, boxes | tokens, Router(width, height, [*solid, *lettered]))
    words = [*prompt.words, *heading, *key_words]
    return Drawing(width, height, _bands(boxes, ground), [*arrows[::-1], *key_arrows], solid, words)


def _with_columns(
    drawn: pd.DataFrame, groups: pd.DataFrame, columns: Mapping[str, int], example: Example
) -> pd.DataFrame:
    """The connections with `start` and `end`: the columns in which each arrow does so.

    A connection may act at several positions. Of those, the arrow shows one that can feed its
    target's column: that same one for a query or an MLP, and for a key or a value no later one.
    """
    looks, starts = dict(zip(groups["group"], groups["attends_to"], strict=True)), []
    for row in drawn.itertuples():
        start, end = example.index(row.position), columns[row.target]
        home = columns.get(row.source, start)
        if home == NOWHERE or start == NOWHERE:
            start = home
        elif end != NOWHERE and row.kind in ("query", "input"):
            start = end
        elif end != NOWHERE and start > end:
            start = end if pd.isna(looks[row.target]) else example.index(looks[row.target])
        starts.append(start)
    return drawn.assign(start=starts, end=[columns[target] for target in drawn["target"]])


def _bands(boxes: Boxes, ground: float) -> list[Box]:
    """Shading from each column's token up to its highest box."""
    bands = []
    for index in sorted({index for _, index in boxes}):
        column = [box for (_, at), box in boxes.items() if at == index]
        widest = max(column, key=lambda box: box.width)
        top = max(box.top for box in column) + 2
        bands.append(Box(widest.x, (ground + top) / 2, widest.width + 4, top - ground, BAND))
    return bands


def _strongest(connections: pd.DataFrame) -> pd.DataFrame:
    """The connections to draw, strongest first. Each group keeps its best way in and out."""
    ranked = connections.sort_values("effect", key=abs, ascending=False, kind="stable")
    needed = ~ranked["source"].duplicated() | ~ranked["target"].duplicated()
    strong = (ranked["effect"].abs() >= MIN_ARROW) & ~needed
    return ranked[needed | (strong & (strong.cumsum() <= _MOST_ARROWS - needed.sum()))]


def _boxes(
    groups: pd.DataFrame,
    columns: Mapping[str, int],
    drawn: pd.DataFrame,
    example: Example,
    width: float,
) -> Boxes:
    boxes: Boxes = {}
    for row in groups.itertuples():
        boxes[row.group, columns[row.group]] = _group_box(row, example, width)
        for start in drawn.loc[drawn["source"] == row.group, "start"]:
            boxes.setdefault((row.group, start), _second_box(row))
    return boxes | {("logits", columns["logits"]): _logits_box(example, width)}


def _group_box(row: Any, example: Example, width: float) -> Box:
    inner, members = width - 6, str(row.nodes).replace(",", " ").split()
    title = plain(row.group, 80)
    words = (title[0].upper() + title[1:]).split()
    lines = [Words(line, size=6.5, bold=True) for line in wrapped(words, inner, 6.5, bold=True)]
    for shown in range(len(members), 0, -1):
        more = [f"+{len(members) - shown}"] * (shown < len(members))
        if len(listed := wrapped([*members[:shown], *more], inner)) <= 2:
            break
    facts = [] if pd.isna(row.attends_to) else [f"looks at {example.describe(row.attends_to)},"]
    facts.append(f"effect {_signed(row.effect)}")
    lines = [*lines[:2], *map(Words, listed * (members != [row.group]))]
    lines += [Words(line.rstrip(","), colour=SOFT_INK) for line in wrapped(facts, inner)]
    return _box(lines, width, fill=ROLES.get(row.role, ROLES[""]), group=row.group)


def _second_box(row: Any) -> Box:
    first, *others = str(row.nodes).replace(",", " ").split()
    lines = wrapped([first, *[f"+{len(others)}"] * bool(others)], _SECOND_BOX - 3)
    words = [*map(Words, lines), Words("here too", colour=SOFT_INK)]
    return _box(words, _SECOND_BOX, fill=ROLES.get(row.role, ROLES[""]), group=row.group)


def _logits_box(example: Example, width: float) -> Box:
    def some(tokens: list[str]) -> str:
        return visible(tokens[0]) + ("…" if len(tokens) > 1 else "")

    words = [some(example.answers)] if example.answers else []
    words += [f"over {some(example.wrong)}"] if words and example.wrong else []
    lines = [Words("Logits", size=6.5, bold=True), *map(Words, wrapped(words, width - 6))]
    return _box(lines, width, node="logits")


def _box(lines: list[Words], width: float, **style: Any) -> Box:
    for row, words in enumerate(lines):
        words.y = _LEADING * ((len(lines) - 1) / 2 - row)
    return Box(0, 0, width, _LEADING * len(lines) + 4, lines=lines, **style)


def _stack(boxes: Boxes, drawn: pd.DataFrame, ground: float, rise: float) -> float:
    """Give each box, in order, the lowest height that is above its sources. Returns the top."""
    placed: Boxes = {}
    for (name, index), box in boxes.items():
        incoming = drawn[(drawn["target"] == name) & (drawn["end"] == index)]
        sources = set(zip(incoming["source"], incoming["start"], strict=True))
        bottom = ground + rise
        for other, below in placed.items():
            if abs(below.x - box.x) < (below.width + box.width) / 2 + 3:
                bottom = max(bottom, below.top + rise)
            elif other in sources or name == "logits":
                bottom = max(bottom, below.top + rise / 4)
        box.y, placed[name, index] = bottom + box.height / 2, box
    return max(box.top for box in boxes.values())


def _left_out(
    table: pd.DataFrame, example: Example, circuit: list[Box]
) -> tuple[list[Box], list[Words]]:
    """Dashed boxes at the top left, as low as they can be without meeting the circuit."""
    if table.empty:
        return [], []
    box_width, gap = 70, 4
    across = min(len(table), 3)
    ranked = table.sort_values("model_effect", key=abs, ascending=False, kind="stable")
    boxes = []
    for row in ranked.head(_MOST_LEFT_OUT).itertuples():
        facts = [] if pd.isna(row.position) else [f"at {example.describe(row.position)},"]
        facts += [] if pd.isna(row.attends_to) else [f"looks at {example.describe(row.attends_to)}"]
        facts = [line.rstrip(",") for line in wrapped(facts, box_width - 4)]
        lines = [Words(f"{row.label}  {_signed(row.model_effect)}", size=6.5, bold=True)]
        lines += [Words(line, colour=SOFT_INK) for line in facts]
        fill = ROLES.get(row.role, ROLES[""])
        boxes.append(_box(lines, box_width, fill=fill, dashed=True, node=row.label))
    some = f" ({len(boxes)} of {len(table)})" if len(boxes) < len(table) else ""
    heading = Words(f"Left out{some}, with its effect in the whole model", 4, left=True, size=6.5)
    right = 4 + max(across * (box_width + gap), heading.width)
    pitch, rows = max(box.height for box in boxes) + gap, -(-len(boxes) // across)
    clear = max((box.top for box in circuit if box.x - box.width / 2 < right + 20), default=0)
    top = max(clear + 24 + rows * pitch, max(box.top for box in circuit) - 9)
    heading.y = top + 6
    for place, box in enumerate(boxes):
        row, column = divmod(place, across)
        box.x = 4 + column * (box_width + gap) + box_width / 2
        box.y = top - row * pitch - box.height / 2
    return boxes, [heading]


def _arrows(drawn: pd.DataFrame, boxes: Boxes, router: Router) -> list[Arrow]:
    arrows = []
    for row in drawn.itertuples():
        source, target = boxes[row.source, row.start], boxes[row.target, row.end]
        colour, width = _COLOURS[row.kind], _line_width(row.effect)
        arrow = router.route(source, target, colour, width, upwards=row.source == "embed")
        arrow.dashed, arrow.source, arrow.target = row.effect < 0, row.source, row.target
        arrow.title = f"{row.source} → {row.target} ({row.kind}): {row.effect:.3f}"
        arrows.append(arrow)
    for arrow, kind in zip(arrows, drawn["kind"], strict=True):
        arrow.mark = None if kind == "input" else router.mark(arrow, kind)
    return arrows


def _key(
    drawn: pd.DataFrame, connections: pd.DataFrame, width: float
) -> tuple[list[Arrow], list[Words], float]:
    """What the numbers and the arrows mean, at the very bottom; and the height that it takes."""
    text = "Effect: the share of the gap between clean and corrupt lost without that part."
    if len(drawn) < len(connections):
        rest = connections["effect"].drop(drawn.index).abs().max()
        text += f" Not drawn: {len(connections) - len(drawn)} of {len(connections)} connections,"
        text += f" none above {np.ceil(100 * rest) / 100:.2f}."
    lines = wrapped(text.split(), width - 8)
    words = [
        Words(line, 4, 5 + _LEADING * row, colour=SOFT_INK, left=True)
        for row, line in enumerate(reversed(lines))
    ]
    samples = {"effect 1": 1, "0.1": 0.1} | (
        {"negative": -0.1} if (drawn["effect"] < 0).any() else {}
    )
    x, y, arrows = 4.0, 7 + _LEADING * len(lines), []
    for name, effect in samples.items():
        line_width = _line_width(effect)
        curve = np.linspace((x, y), (x + 14, y), 4)
        head = arrowhead(curve[-1], curve[-1] + (3 + 1.2 * line_width, 0), line_width)
        arrows.append(Arrow(curve, head, _COLOURS["input"], line_width, dashed=effect < 0))
        words.append(Words(name, x + 23, y, colour=SOFT_INK, left=True))
        x += 32 + words[-1].width
    return arrows, words, y + 4


def _line_width(effect: float) -> float:
    return 0.4 + 2 * min(abs(np.nan_to_num(effect)), 1.5) ** 0.7


def _signed(value: float) -> str:
    return f"{round(value, 2) + 0:.2f}".replace("-", "−")


def _is_index(position: object) -> bool:
    return not isinstance(position, str) or position.removeprefix("-").isdecimal()
