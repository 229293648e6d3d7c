"""Text and tables for a terminal of any width and encoding. No input can act on the terminal."""

from __future__ import annotations

import codecs
import io
import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    import pandas as pd

STRONG_SCORE = 0.3
"""A score this high is highlighted. It is what a role needs in `find_induction_circuit`."""

_MAX_ROWS = 40
"""About one screen."""
_MAIN = ("effect", "loss_change", "induction", "score", "copying", "attention")
"""A table's main column is the first of these that it has."""
_GAP = 2
"""The spaces between two columns."""
_NARROWEST = 24
"""No column is shortened to fewer characters than this."""
_QUOTED = ("prompt", "token", "next_token", "attended_token", "destination", "output", "context")
"""Columns of tokens or text, where spaces matter."""
_PROSE = ("reason", "error", "context")
"""Columns that are wrapped, and never cut."""
_ASCII = {"→": "->", "←": "<-", "±": "+/-", "…": "...", "−": "-", "–": "-", "×": "x", "≥": ">="}


def tolerate_any_encoding() -> None:
    """Spell out the characters that the console's encoding lacks, as a Windows code page may."""

    def spelled(error: Any) -> tuple[str, int]:
        failed = error.object[error.start : error.end]
        return "".join(_ASCII.get(char) or ascii(char)[1:-1] for char in failed), error.end

    codecs.register_error("spelled", spelled)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="spelled")


def escaped(text: str, keep: str = "") -> str:
    """The text with its control characters written out, so that a terminal cannot obey them."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    """Print a result, to standard output."""
    print(escaped(message, keep="\n"), flush=True)


def note(message: str) -> None:
    """Print a remark, to standard error."""
    print(escaped(message, keep="\n"), file=sys.stderr, flush=True)


def show(table: pd.DataFrame) -> None:
    """Print a table. Of a long one, print the rows that are largest by its main column."""
    shown, which = table, "first"
    best_by = next((name for name in _MAIN if name in table and table[name].notna().any()), None)
    if len(table) > _MAX_ROWS and best_by and not {"prompt", "group"} & set(table):
        signed = best_by in ("effect", "loss_change")  # These matter whichever their sign.
        order = (table[best_by].abs() if signed else table[best_by]).nlargest(_MAX_ROWS)
        shown, which = table.loc[order.index], f"{'largest' if signed else 'highest'} by {best_by}"
    rows = shown.head(_MAX_ROWS).to_dict("records")
    _print({name: [_cell(name, row) for row in rows] for name in _worth_showing(table)}, table)
    if len(rows) < len(table):
        note(f"These are {len(rows)} of {len(table):,} rows, the {which}. For all, use --out.")


def _worth_showing(table: pd.DataFrame) -> list[str]:
    """The columns, without vectors, and those that only repeat or qualify another."""
    hidden = {
        f"{name}_{part}" for name in table for part in ("id", "sem", "chance", "n", "queries")
    }
    for prefix in (name.removesuffix("label") for name in table if name.endswith("label")):
        hidden |= {f"{prefix}layer", f"{prefix}head"}
    hidden |= {"vector"}
    hidden |= {"prompt_index"} if "prompt" in table else set()
    hidden |= {name for name in ("step",) if name in table and table[name].isna().all()}
    return [name for name in table if name not in hidden]


def _print(columns: dict[str, list[Text]], table: pd.DataFrame) -> None:
    """Where room is short: break the headers, shorten long names, then go on in another block."""
    console = Console(highlight=False)

    def measured(headers: dict[str, str]) -> dict[str, int]:
        lines = {name: [*headers[name].split(), *map(str, columns[name])] for name in columns}
        return {name: max(map(cell_len, lines[name])) for name in columns}

    def excess(names: Iterable[str]) -> int:
        return sum(widths[name] + _GAP for name in names) - _GAP - console.width

    headers = {name: name for name in columns}
    widths = measured(headers)
    if excess(columns) > 0:
        widths = measured(headers := {name: name.replace("_", "\n") for name in columns})
    for name in sorted(columns, key=lambda name: -widths[name]):
        if widths[name] > _NARROWEST and excess(columns) > 0:
            widths[name] = max(_NARROWEST, widths[name] - excess(columns))
    keys = [name for name in columns if name in ("model", "step", "source_label", "label", "group")]
    blocks: list[list[str]] = [[]]
    for name in columns:
        if excess([*blocks[-1], name]) > 0:
            blocks.append([key for key in keys if key in blocks[0]])
        blocks[-1].append(name)
    for number, block in enumerate(blocks):
        grid = Table(box=None, header_style="bold", pad_edge=False)
        for name in block:
            side: Any = "right" if table[name].dtype.kind in "if" else "left"
            grid.add_column(headers[name], justify=side, max_width=widths[name])
        for row in zip(*(columns[name] for name in block), strict=True):
            grid.add_row(*map(_fitted, row, block, map(widths.get, block)))
        console.print(*["\n"] * (number > 0), grid, end="")


def _fitted(cell: Text, name: str, width: Any) -> Text:
    """Prose is wrapped. Of a name, the end is kept: that is where paths differ."""
    if name in _PROSE or cell.cell_len <= width:
        return cell
    text = cell.plain
    while cell_len(text) > width - 3:
        text = text[1:]
    return Text(f"...{text}")


def _cell(name: str, row: dict[str, Any]) -> Text:
    value = row[name]
    if value is None or value != value:
        return Text("")
    if isinstance(value, float):
        sem = row.get(f"{name}_sem")
        spread = f" ± {sem:.3f}" if sem is not None and sem == sem else ""
        strong = f"{name}_chance" in row and value >= STRONG_SCORE
        return Text(f"{value:.3f}{spread}", style="bold cyan" if strong else "")
    if name in _QUOTED or f"{name}_id" in row:
        # Quoted, so that spaces show. A token that the terminal lacks must not pass for another.
        text = str(value) if name in _PROSE else str(value)[:40]
        unicode = text.isprintable() and "utf" in (sys.stdout.encoding or "").lower()
        return Text(json.dumps(text, ensure_ascii=not unicode))
    return Text(escaped(str(value)))
