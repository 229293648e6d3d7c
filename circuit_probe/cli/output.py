"""Printing tables: readable on a terminal, CSV in a pipe."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from circuit_probe.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_TERMINAL_ROWS = 40
_BEST_HEADS = 8
_SCORES = ("previous_token", "duplicate_token", "induction")
_TEXT = ("prompt", "token", "next_token", "source", "destination", "output")


def check_out(path: Path | None) -> None:
    """Before the work, not after it."""
    from circuit_probe.files.export import table_format

    if path is not None:
        table_format(path)
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give the name of a file.")


def emit(
    table: pd.DataFrame, out: Path | None, *, best_by: str | None = None, account: str = ""
) -> None:
    """An account in words replaces the table on a terminal, and stays out of a pipe's CSV."""
    from circuit_probe.files.export import export, text_lines

    if account:
        print(account, file=sys.stdout if out or sys.stdout.isatty() else sys.stderr, flush=True)
    if out is not None:
        export(table, out)
        note(f"Wrote {len(table):,} rows to {out}")
    elif not sys.stdout.isatty():
        sys.stdout.flush()
        sys.stdout.buffer.writelines(line.encode() for line in text_lines(table, ".csv"))
        sys.stdout.buffer.flush()
    elif not account:
        show(table, best_by=best_by)


def show(table: pd.DataFrame, *, best_by: str | None = None) -> None:
    shown = table
    if len(table) > _TERMINAL_ROWS:
        shown = table.nlargest(_TERMINAL_ROWS, best_by) if best_by else table.head(_TERMINAL_ROWS)
    hidden = ("_id", "_sem", "_chance", "_n", "_queries", "layer", "head", "prompt_index")
    columns = [name for name in table if not name.endswith(hidden) or name.startswith("best")]
    grid = Table(box=None, header_style="bold", pad_edge=False)
    for name in columns:
        grid.add_column(name, justify="right" if table[name].dtype.kind in "if" else "left")
    for row in shown.to_dict("records"):
        grid.add_row(*(_cell(name, row) for name in columns))
    Console().print(grid)
    if len(shown) < len(table):
        which = f"highest by {best_by}" if best_by else "first"
        note(f"The {len(shown)} {which} of {len(table):,} rows. For all, use --out or a pipe.")


def name_best_heads(table: pd.DataFrame) -> None:
    for score in _SCORES:
        best = table[table[score] >= 0.3].nlargest(_BEST_HEADS, score)
        named = ", ".join(f"{row['label']} {row[score]:.2f}" for _, row in best.iterrows())
        if table[score].notna().any():
            note(f"Best {score.replace('_', '-')} heads: {named or 'none reaches 0.3'}")


def note(message: str) -> None:
    print(message, file=sys.stderr)


def _cell(name: str, row: dict[str, Any]) -> Text:
    value = row[name]
    if isinstance(value, float):
        sem = row.get(f"{name}_sem")
        spread = f" ± {sem:.3f}" if sem is not None and sem == sem else ""
        strong = name in _SCORES and value >= 0.3
        return Text(f"{value:.3f}{spread}", style="bold cyan" if strong else "")
    if name in _TEXT:
        # Quoted, so that spaces show and control characters cannot act on the terminal.
        return Text(json.dumps(value[:40], ensure_ascii=not value.isprintable()))
    return Text("" if value is None else str(value))
