"""A task's circuit as a paper would draw it: its groups of nodes, over an example prompt.

1. Each position at which a group acts is a column, standing on that token of the example.
2. Groups are stacked in their columns, from the input up to the answer.
3. The strongest connections become arrows. Those from the embedding start at a token. If one
   meets a group away from its column, the group gets a small second box there.
4. Groups of little effect, and what the circuit leaves out, are listed at the top left.

`group_plan.py` chooses what is shown, and this file places it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from circuit_probe.views.canvas import COLUMN, EDGES, INPUTS, PAGE, ROLES
from circuit_probe.views.diagrams.arrow_routes import Router, arrowhead
from circuit_probe.views.diagrams.drawing import BAND, SOFT_INK, Arrow, Box, Drawing, Words, wrapped
from circuit_probe.views.diagrams.group_plan import ExamplePrompt, GroupPlan, plan_groups
from circuit_probe.views.diagrams.prompt_line import TOKEN_HEIGHT, PromptLine, lay_out_prompt
from circuit_probe.views.drawable import TaskCircuitLike
from circuit_probe.views.lettering import plain, titled, visible

_MOST_COLUMNS = 9  # Up to this, a position that is only named or looked at gets a column too.
_MOST_LEFT_OUT = 6
_BOX_WIDTHS = (104, 92, 82, 74)  # The widest that lets the columns stand side by side is taken.
_FLAT_BOX = 140  # Where the stack is too tall, boxes this wide have fewer lines.
_SECOND_BOX = 40  # The width of a group's box outside its own column.
_LISTED_BOX = 78  # The width of a box in the lists at the top left, which are three across.
_BETWEEN_BOXES = 24  # Room for arrows to pass between columns.
_RISES = (26, 18, 12)  # From a box to the one above. The first that fits a page is taken.
_MOST_HEIGHT = 72 * 7.4  # Of the stack, so that the whole fits a page with its caption.
_LEADING = 7.6  # From one line of text to the next.
_COLOURS = dict(INPUTS.values()) | {"input": EDGES[""][1]}

Boxes: TypeAlias = dict[tuple[str, int], Box]
"""By a group's name and a column, from the input to the answer."""
Row: TypeAlias = Any
"""A row of a table, from `itertuples`."""


def group_drawing(circuit: TaskCircuitLike) -> Drawing:
    plan = plan_groups(circuit)
    prompt, width, box_width = _prompt_line(plan)
    key_arrows, key_words, key_height = _key(plan, width)
    raised: list[Box | Words] = [*prompt.tokens.values(), *prompt.words]
    for shape in raised:
        shape.y += key_height + 2 * TOKEN_HEIGHT
    ground = key_height + 2.5 * TOKEN_HEIGHT

    for each_width, rise in [*((box_width, rise) for rise in _RISES), (_FLAT_BOX, _RISES[-1])]:
        boxes = _boxes(plan, each_width)
        for (_, column), box in boxes.items():
            box.x = np.clip(prompt.tokens[column].x, box.width / 2 + 4, width - box.width / 2 - 4)
        top = _stack(boxes, plan.arrows, ground, rise)
        if top - ground <= _MOST_HEIGHT:
            break
    listed, headings = _place_lists(_lists(plan, circuit.left_out), list(boxes.values()))
    height = max([top, *(words.y + 4 for words in headings)]) + 4

    solid = [*prompt.tokens.values(), *boxes.values(), *listed]
    lettered = [Box(width / 2, ground / 2 - 2, width, ground)]
    lettered += [Box(words.x + words.width / 2, words.y, words.width, 8) for words in headings]
    tokens = {("embed", column): box for column, box in prompt.tokens.items()}
    arrows = _arrows(plan.arrows, boxes | tokens, Router(width, height, [*solid, *lettered]))
    words = [*prompt.words, *headings, *key_words]
    return Drawing(width, height, _bands(boxes, ground), [*arrows[::-1], *key_arrows], solid, words)


def _prompt_line(plan: GroupPlan) -> tuple[PromptLine, float, float]:
    """The example with a column for each box; the drawing's width; and a group's box's."""
    example, arrows, wide = plan.example, plan.arrows, set(plan.columns.values())
    narrow = {*arrows.loc[arrows["source"] != "embed", "start"], *arrows["end"]} - wide
    columns = wide | narrow | set(arrows["start"])
    small = len(wide) <= 2 and len(columns) <= 4 and len(plan.groups) <= 4
    width, most = (72 * COLUMN, len(wide) + 1) if small else (72 * PAGE, _MOST_COLUMNS)
    for position in (*plan.groups["attends_to"].dropna(), *example.named):
        columns |= {example.column(position)} if len(columns) < most else set()
    for_boxes = width - 12 - 30 * len(columns - wide) - 14 * len(narrow)
    room = for_boxes / len(wide) - _BETWEEN_BOXES
    box_width = next((each for each in _BOX_WIDTHS if each <= room), _BOX_WIDTHS[-1])
    rooms = dict.fromkeys(columns, 0) | dict.fromkeys(narrow, _SECOND_BOX + 8)
    rooms |= dict.fromkeys(wide, box_width + _BETWEEN_BOXES)
    names = {column: example.name(column) for column in columns}
    return lay_out_prompt(example.tokens, rooms, names, width), width, box_width


def _boxes(plan: GroupPlan, width: float) -> Boxes:
    boxes: Boxes = {}
    for row in plan.groups.itertuples():
        lines = _title(row, width) + _members(row, width, 2)
        lines += _notes([*_looks(row, plan.example), f"effect {_rounded(row.effect)}"], width)
        boxes[row.group, plan.columns[row.group]] = _box(lines, width, row.role, group=row.group)
        for side, column in (("source", "start"), ("target", "end")):
            for at in set(plan.arrows.loc[plan.arrows[side] == row.group, column]):
                lines = _members(row, _SECOND_BOX + 3, 1) + _notes(["here too"], _SECOND_BOX)
                second = _box(lines, _SECOND_BOX, row.role, group=row.group)
                boxes.setdefault((row.group, at), second)
    return boxes | {("logits", plan.columns["logits"]): _logits_box(plan.example, width)}


def _logits_box(example: ExamplePrompt, width: float) -> Box:
    def some(tokens: list[str]) -> str:
        return visible(tokens[0]) + ("…" if len(tokens) > 1 else "")

    words = [some(example.answers)] if example.answers else []
    words += [f"over {some(example.wrong)}"] if words and example.wrong else []
    lines = [Words("Logits", size=6.5, bold=True), *map(Words, wrapped(words, width - 6))]
    return _box(lines, width, None, node="logits")


def _lists(plan: GroupPlan, left_out: pd.DataFrame) -> dict[str, list[Box]]:
    """By their heading, the boxes that no arrow joins."""
    example, width, absent, minor = plan.example, _LISTED_BOX, [], []
    ranked = left_out.sort_values("model_effect", key=abs, ascending=False, kind="stable")
    for row in ranked.head(_MOST_LEFT_OUT).itertuples():
        role = "negative mover" if row.role == "suppressor" else titled(row.role).lower()
        at = [] if pd.isna(row.position) else [f"at {example.describe(row.position)},"]
        lines = [Words(f"{row.label}  {_rounded(row.model_effect)}", size=6.5, bold=True)]
        lines += [Words(role)] * bool(row.role) + _notes([*at, *_looks(row, example)], width)
        absent.append(_box(lines, width, row.role, dashed=True, node=row.label))
    for row in plan.minor.itertuples():
        lines = _title(row, width) + _members(row, width, 1)
        lines += _notes([f"effect {_rounded(row.effect)}"], width)
        minor.append(_box(lines, width, None, group=row.group))
    some = f" ({len(absent)} of {len(left_out)})" if len(absent) < len(left_out) else ""
    lists = {
        f"Left out of the circuit{some}, with its effect in the whole model": absent,
        "In the circuit, with little effect": minor,
    }
    return {heading: boxes for heading, boxes in lists.items() if boxes}


def _title(row: Row, width: float) -> list[Words]:
    title = plain(row.group, 80)
    lines = wrapped((title[0].upper() + title[1:]).split(), width - 6, 6.5, bold=True)
    return [Words(line, size=6.5, bold=True) for line in lines[:3]]


def _members(row: Row, width: float, n_lines: int) -> list[Words]:
    """As many of a group's nodes as fit, and the number of the rest."""
    labels = str(row.nodes).replace(",", " ").split()
    for shown in range(len(labels), 0, -1):
        more = [f"+{len(labels) - shown}"] * (shown < len(labels))
        if len(lines := wrapped([*labels[:shown], *more], width - 6)) <= n_lines:
            break
    return list(map(Words, lines))


def _looks(row: Row, example: ExamplePrompt) -> list[str]:
    if pd.isna(row.attends_to):
        return []
    own = example.column(row.attends_to) == example.column(row.position)
    return [f"looks at {'itself' if own else example.describe(row.attends_to)},"]


def _notes(phrases: Iterable[str], width: float) -> list[Words]:
    return [Words(line.removesuffix(","), colour=SOFT_INK) for line in wrapped(phrases, width - 4)]


def _box(lines: list[Words], width: float, role: str | None, **style: Any) -> Box:
    """A box round some lines, in the colour of a role, or with `None` in white."""
    for row, words in enumerate(lines):
        words.y = _LEADING * ((len(lines) - 1) / 2 - row)
    fill = "white" if role is None else ROLES.get(role, ROLES[""])
    return Box(0, 0, width, _LEADING * len(lines) + 4, fill, lines=lines, **style)


def _stack(boxes: Boxes, arrows: pd.DataFrame, ground: float, rise: float) -> float:
    """Give each box, in order, the lowest height that is above its sources. Returns the top."""
    placed: Boxes = {}
    for (name, column), box in boxes.items():
        incoming = arrows[(arrows["target"] == name) & (arrows["end"] == column)]
        sources = set(zip(incoming["source"], incoming["start"], strict=True))
        bottom = ground + rise
        for other, below in placed.items():
            if abs(below.x - box.x) < (below.width + box.width) / 2 + 3:
                bottom = max(bottom, below.top + rise)
            elif other in sources or name == "logits":
                bottom = max(bottom, below.top + rise / 4)
        box.y, placed[name, column] = bottom + box.height / 2, box
    return max(box.top for box in boxes.values())


def _place_lists(lists: dict[str, list[Box]], circuit: list[Box]) -> tuple[list[Box], list[Words]]:
    """At the top left, where a circuit that rises to the right leaves room; or else above it."""
    headings, y = [], 0.0
    for text, boxes in lists.items():
        headings.append(Words(text, 4, y - 3, size=6.5, left=True))
        y -= 9
        for start in range(0, len(boxes), 3):
            row = boxes[start : start + 3]
            for place, box in enumerate(row):
                box.x, box.y = 4 + place * (box.width + 2) + box.width / 2, y - box.height / 2
            y -= max(box.height for box in row) + 3
        y -= 5
    listed = [box for boxes in lists.values() for box in boxes]
    reaches = [*(box.x + box.width / 2 for box in listed), *(each.width + 4 for each in headings)]
    under = [box.top for box in circuit if box.x - box.width / 2 < max(reaches, default=0) + 20]
    top = max(max(under, default=0) + 14 - y, *(box.top for box in circuit))
    shapes: list[Box | Words] = [*listed, *headings]
    for shape in shapes:
        shape.y += top
    return listed, headings


def _bands(boxes: Boxes, ground: float) -> list[Box]:
    """Shading from each column's token up to its highest box."""
    bands = []
    for column in sorted({column for _, column in boxes}):
        own = [box for (_, at), box in boxes.items() if at == column]
        widest, top = max(own, key=lambda box: box.width), max(box.top for box in own) + 2
        bands.append(Box(widest.x, (ground + top) / 2, widest.width + 4, top - ground, BAND))
    return bands


def _arrows(table: pd.DataFrame, boxes: Boxes, router: Router) -> list[Arrow]:
    arrows = []
    for row in table.itertuples():
        source, target = boxes[row.source, row.start], boxes[row.target, row.end]
        colour, width = _COLOURS[row.kind], _line_width(row.effect)
        arrow = router.route(source, target, colour, width, upwards=row.source == "embed")
        arrow.dashed, arrow.source, arrow.target = row.effect < 0, row.source, row.target
        arrow.title = f"{row.source} → {row.target} ({row.kind}): {row.effect:.3f}"
        arrows.append(arrow)
    for arrow, kind in zip(arrows, table["kind"], strict=True):
        arrow.mark = None if kind == "input" else router.mark(arrow, kind)
    return arrows


def _key(plan: GroupPlan, width: float) -> tuple[list[Arrow], list[Words], float]:
    """What the numbers and the arrows mean, at the very bottom; and the height that it takes."""
    text = "Effect: the share of the gap between clean and corrupt lost without that part."
    if len(plan.hidden):
        most = np.ceil(100 * plan.hidden["effect"].abs().max()) / 100
        total = len(plan.hidden) + len(plan.arrows)
        text += f" Not drawn: {len(plan.hidden)} of {total} connections, none above {most:.2f}."
    lines = wrapped(text.split(), width - 8)
    words = [
        Words(line, 4, 5 + _LEADING * row, colour=SOFT_INK, left=True)
        for row, line in enumerate(reversed(lines))
    ]
    samples = {"effect 1": 1, "0.1": 0.1}
    samples |= {"negative": -0.1} if (plan.arrows["effect"] < 0).any() else {}
    x, y, arrows = 4.0, 7 + _LEADING * len(lines), []
    for name, effect in samples.items():
        line_width = _line_width(effect)
        curve = np.linspace((x, y), (x + 14, y), 4)
        head = arrowhead(curve[-1], np.array([x + 17 + 1.2 * line_width, y]), line_width)
        arrows.append(Arrow(curve, head, _COLOURS["input"], line_width, dashed=effect < 0))
        words.append(Words(name, x + 23, y, colour=SOFT_INK, left=True))
        x += 32 + words[-1].width
    return arrows, words, y + 4


def _line_width(effect: float) -> float:
    return 0.4 + 2 * min(abs(np.nan_to_num(effect)), 1.5) ** 0.7


def _rounded(value: float) -> str:
    return f"{round(value, 2) + 0:.2f}".replace("-", "−")
