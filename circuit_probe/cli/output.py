"""Where a result goes: a file, a figure, a terminal, or CSV in a pipe."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import circuit_probe as cp
from circuit_probe.cli.flags import Flag, Given
from circuit_probe.cli.signatures import Parameter, Signature, signature
from circuit_probe.cli.terminal import note, say, show
from circuit_probe.errors import InputError, check_choice

if TYPE_CHECKING:
    import pandas as pd

_FIGURES = (".png", ".svg", ".pdf")
_WHOLE = (".html", ".htm", ".json")
"""The files that hold all of a result that is several tables."""
_TABLE = "pd.DataFrame"


def output_flags(function: Signature, has_figure: bool) -> Iterator[Flag]:
    """`--out`, `--table`, `--format` and `--plot`, as far as the function's result has them."""
    found, files = [], "a .parquet, .csv, .tsv or .jsonl file"
    if function.returns == _TABLE:
        found += [Parameter("out", "PathLike", f"Write the table to {files}.")]
    elif function.parameters.keys() & {"out", "path"}:
        return
    else:
        meaning = f"Write it all to a .json file or an .html page, or a table to {files}."
        found += [Parameter("out", "PathLike", meaning)]
        found += [Parameter("table", "str", "Which of the result's tables to give.")]
    if function.returns == "Circuit":
        found += [Parameter("format", "str", "mib: write the .json as a graph for EAP-IG and MIB.")]
    if has_figure:
        found += [Parameter("plot", "PathLike", "Draw it in a .png, .svg or .pdf file.")]
    yield from (Flag(each, "Output") for each in found)


class Output:
    """Its paths are checked at once, so that a mistake does not cost the user the work."""

    def __init__(self, given: Given, function: str, where: str = "here", table: str = "") -> None:
        from circuit_probe.inputs.files.atomic import check_writable
        from circuit_probe.inputs.files.export import SUFFIXES, table_format

        returns, writes_folder = (
            signature(function).returns,
            "out" in signature(function).parameters,
        )
        self.out: Path | None = None if writes_folder else given.get("out")
        self.plot: Path | None = given.get("plot")
        self.format = given.get("format") if returns == "Circuit" else None
        self.table, self.asked, self.whole = table, False, False
        if returns != _TABLE and not writes_folder:
            tables = list(getattr(cp, returns).columns)
            self.table, self.asked = given.get("table", table or tables[0]), "table" in given
            self.whole = self.out is not None and self.out.suffix.lower() in _WHOLE
            if self.table not in tables:
                raise InputError(
                    f"--table is {self.table}, but {where} it is one of {', '.join(tables)}."
                )
            if self.out is not None and not self.whole and self.out.suffix.lower() not in SUFFIXES:
                raise InputError(
                    f"--out {self.out} must end in .html, .json, {', '.join(SUFFIXES)}."
                )
        elif self.out is not None:
            table_format(self.out)
        check_choice("--format", self.format, (None, "mib"))
        if self.format and (self.out is None or self.out.suffix.lower() != ".json"):
            raise InputError("--format applies only with --out FILE.json.")
        if self.plot is not None and self.plot.suffix.lower() not in _FIGURES:
            raise InputError(f"--plot {self.plot} must end in one of {', '.join(_FIGURES)}.")
        for path in filter(None, (self.out, self.plot)):
            check_writable(path)

    @property
    def _piped(self) -> bool:
        return self.out is None and not sys.stdout.isatty()

    def give(self, result: Any, *, words_only: bool = False) -> None:
        """A table; or a finding in words, with its table in a pipe, in a file or on request.

        With `words_only`, a pipe gets the words and not the table.
        """
        table, wanted = result, True
        if isinstance(result, cp.Result):
            table = result.tables[self.table]
            wanted = self.asked or (self._piped and not words_only)
            (self.tell if wanted else say)(str(result))
        if self.out is not None:
            cp.export(result if self.whole else table, self.out, format=self.format)
            note(f"Wrote {self.out}" if self.whole else f"Wrote {len(table):,} rows to {self.out}")
        if wanted and (self.out is None or self.whole):
            self.print(table)
        self.draw(result)

    def tell(self, words: str) -> None:
        """In a pipe the words go to standard error, so that the output stays valid CSV."""
        (note if self._piped else say)(words)

    def print(self, table: pd.DataFrame) -> None:
        from circuit_probe.inputs.files.export import text_lines

        if sys.stdout.isatty():
            return show(table)
        sys.stdout.flush()
        sys.stdout.buffer.writelines(line.encode() for line in text_lines(table, ".csv"))
        sys.stdout.buffer.flush()

    def draw(self, result: Any) -> None:
        from circuit_probe.inputs.files.atomic import replacing

        if self.plot is not None:
            figure = (
                cp.plot_faithfulness
                if self.table in ("curve", "checks") and hasattr(result, "curve")
                else cp.plot
            )(result)
            with replacing(self.plot) as draft:
                figure.savefig(draft, format=self.plot.suffix[1:].lower())
            note(f"Drew {self.plot}")
