"""`cp.Result`: what every finding of several tables is, and the words that their accounts share."""

from __future__ import annotations

import dataclasses
import re
import textwrap
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import pandas as pd
from typing_extensions import Self

from circuit_probe.errors import InputError, first_line
from circuit_probe.inputs.files.atomic import PathLike, user_path, write_text
from circuit_probe.inputs.files.result_files import StoredResult, damaged, write_result

_WIDTH = 100


class Result:
    """A finding that is more than one table, such as a circuit or an explanation.

    Printing it gives the finding in words, and `cp.plot` draws it. `cp.export` stores it, and
    `cp.read_circuit` reads it back. None of these needs the model.

    Example:
        >>> circuit = cp.find_induction_circuit("wired-2l", n_sequences=2, seq_len=21)
        >>> list(circuit.tables), circuit.attrs["model"]
        (['heads', 'edges', 'joint', 'losses'], 'wired-2l')
        >>> circuit.sentences()[0]
        'wired-2l has an induction circuit: ...'
        >>> circuit.write_to("induction.json")
    """

    # A kind of result is a `@dataclass(repr=False, eq=False)` that sets these two and writes
    # `sentences`. Its fields are its tables, and any plain values that are stored with them.
    kind: ClassVar[str]
    """Its name in a stored file, and for `cp.plot`."""
    columns: ClassVar[Mapping[str, Sequence[str]]]
    """Its tables, the main one first, each with the columns that a stored one must have."""

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Its tables, by name. Each is an attribute too."""
        return {name: getattr(self, name) for name in self.columns}

    @property
    def attrs(self) -> dict[Hashable, Any]:
        """The model, the settings, and the numbers that belong to no row."""
        return next(iter(self.tables.values())).attrs

    def sentences(self) -> list[str]:
        """Tell the finding, as printing does.

        Returns:
            The headline, and then its evidence.
        """
        raise NotImplementedError

    def write_to(self, path: PathLike, format: str | None = None) -> None:
        """Write this to a file, as `cp.export` does.

        Args:
            path: A `.json` file, for `cp.read_circuit`, or an `.html` page that works offline.
            format: Another library's format. Only a task's circuit has one, `"mib"`.
        """
        if format is not None:
            raise InputError(f"format={format!r} is only for a task's circuit. Leave it out.")
        suffix = user_path(path).suffix.lower()
        if suffix == ".json":
            write_result(StoredResult(self.kind, self.tables, self.attrs, self._values()), path)
        elif suffix in (".html", ".htm"):
            from circuit_probe.views.pages import pages  # Slow to import.

            write_text(path, pages.result_page(self))
        else:
            raise InputError(
                f"{path} must end in .json to hold a whole result, or in .html for its page. For "
                f"one of its tables, export that table, such as its .{next(iter(self.columns))}."
            )

    def __repr__(self) -> str:
        # A line must not break at the space that starts a quoted token.
        headline, *rest = (re.sub(r"""(?<= ["']) """, "\0", s) for s in self.sentences())
        lines = [
            textwrap.fill(s, _WIDTH, initial_indent="  ", subsequent_indent="     ") for s in rest
        ]
        return "\n".join([textwrap.fill(headline, _WIDTH), *lines]).replace("\0", " ")

    def _repr_html_(self) -> str:
        from circuit_probe.views.pages import pages  # Slow to import.

        return pages.result_fragment(self)

    def _values(self) -> dict[str, Any]:
        """What is stored beside the tables, as plain values. `_migrated` turns them back."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {f.name: getattr(self, f.name) for f in fields if f.name not in self.columns}

    @classmethod
    def _migrated(cls, stored: StoredResult) -> StoredResult:
        """A file's content as today's fields, whichever `stored.version` wrote it."""
        return stored

    @classmethod
    def _from_stored(cls, stored: StoredResult, path: PathLike) -> Self:
        try:
            stored = cls._migrated(stored)
            stored.require(cls.columns)
            tables = {name: stored.tables[name] for name in cls.columns}
            next(iter(tables.values())).attrs = stored.attrs
            result = cls(**tables, **stored.values)
            result.sentences()  # It reads the attrs that printing and drawing need.
        except KeyError as error:
            raise damaged(path, f"it has no {error}") from error
        except (TypeError, InputError) as error:
            raise damaged(path, first_line(error)) from error
        return result


def listing(words: Sequence[str]) -> str:
    """Such as `a, b and c`."""
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def counted(number: int, noun: str) -> str:
    """Such as `1 edge` or `1,200 edges`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def two_places(value: float, sem: float | None = None) -> str:
    """Such as `0.95`, or `0.95 ± 0.01` where there is a standard error."""
    spread = "" if sem is None or pd.isna(sem) else f" ± {sem:.2f}"
    return f"{round(value, 2) + 0.0:.2f}{spread}"  # Adding zero turns −0 into 0.
