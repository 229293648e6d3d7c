"""Where a result goes: a file, a figure, a terminal, or CSV in a pipe."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import circuit_probe as cp
from circuit_probe.cli.flag_groups import flag
from circuit_probe.cli.terminal import note, say, show
from circuit_probe.errors import InputError, check_choice

if TYPE_CHECKING:
    import pandas as pd

_FIGURES = (".png", ".svg", ".pdf")


@dataclass
class Output:
    out: Annotated[Path | None, flag("Output", "Write a .parquet, .csv, .tsv or .jsonl file.")] = (
        None
    )

    def __post_init__(self) -> None:
        """Check the path now, so that a mistake does not cost the user the work."""
        from circuit_probe.inputs.files.atomic import check_writable
        from circuit_probe.inputs.files.export import table_format

        if self.out is not None:
            table_format(self.out)
            check_writable(self.out)

    def emit(self, table: "pd.DataFrame", *, best_by: str | None = None) -> None:
        """Write the table. A terminal shows only some rows, the best by the column `best_by`."""
        from circuit_probe.inputs.files.export import text_lines

        if self.out is not None:
            cp.export(table, self.out)
            note(f"Wrote {len(table):,} rows to {self.out}")
        elif sys.stdout.isatty():
            show(table, best_by=best_by)
        else:
            sys.stdout.flush()
            sys.stdout.buffer.writelines(line.encode() for line in text_lines(table, ".csv"))
            sys.stdout.buffer.flush()

    def tell(self, finding: object, table: "pd.DataFrame", *, asked: bool) -> None:
        """Print a finding in words, and its table unless a terminal's user has not `asked` for it.

        In a pipe the words go to standard error, so that the output stays valid CSV.
        """
        piped = self.out is None and not sys.stdout.isatty()
        (note if piped else say)(str(finding))
        if piped or asked or self.out is not None:
            self.emit(table)


@dataclass
class ResultOutput(Output):
    """For a command whose result is several tables, which a `.json` file holds together."""

    out: Annotated[
        Path | None,
        flag("Output", "Write it all to a .json file, or a table to .parquet, .csv, .tsv, .jsonl."),
    ] = None
    format: Annotated[
        str | None, flag("Output", "mib: write the .json as a graph for EAP-IG and MIB.")
    ] = None

    def __post_init__(self) -> None:
        from circuit_probe.inputs.files.atomic import check_writable

        check_choice("--format", self.format, (None, "mib"))
        if self.out is not None and self.is_whole:
            check_writable(self.out)
        elif self.format is not None:
            raise InputError("--format applies only with --out FILE.json.")
        else:
            super().__post_init__()

    @property
    def is_whole(self) -> bool:
        return self.out is not None and self.out.suffix.lower() == ".json"

    def tell(self, finding: Any, table: "pd.DataFrame", *, asked: bool) -> None:
        if self.out is None or not self.is_whole:
            return super().tell(finding, table, asked=asked)
        say(str(finding))
        cp.export(finding, self.out, format=self.format)
        note(f"Wrote {self.out}")
        if asked:
            Output().emit(table)


@dataclass
class Plot:
    plot: Annotated[Path | None, flag("Output", "Draw it in a .png, .svg or .pdf file.")] = None

    def __post_init__(self) -> None:
        from circuit_probe.inputs.files.atomic import check_writable

        if self.plot is not None:
            if self.plot.suffix.lower() not in _FIGURES:
                raise InputError(f"--plot {self.plot} must end in one of {', '.join(_FIGURES)}.")
            check_writable(self.plot)

    def draw(self, function: str, result: object) -> None:
        """`function` is named and not passed, so that matplotlib is imported only if needed."""
        from circuit_probe.inputs.files.atomic import replacing

        if self.plot is not None:
            figure = getattr(cp, function)(result)
            with replacing(self.plot) as draft:
                figure.savefig(draft, format=self.plot.suffix[1:].lower())
            note(f"Drew {self.plot}")
