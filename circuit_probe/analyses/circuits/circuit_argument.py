"""Reading the edges or nodes that a user names, in any form, with nothing dropped in silence."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

import circuit_probe
from circuit_probe.analyses.circuits.account.positions import tokens_at
from circuit_probe.analyses.circuits.account.words import split_positions
from circuit_probe.analyses.circuits.edges.circuit_runner import EdgePositions
from circuit_probe.analyses.circuits.mib_graph import is_mib_graph
from circuit_probe.analyses.circuits.result import Circuit
from circuit_probe.analyses.patching.nodes import Edges, Nodes
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.analyses.results import Result
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import InputError, nearest
from circuit_probe.inputs.files.atomic import user_path
from circuit_probe.inputs.files.result_files import FORMAT
from circuit_probe.inputs.files.text import read_json
from circuit_probe.inputs.files.user_tables import read_user_table
from circuit_probe.inputs.tasks.task_ids import TaskTokens
from circuit_probe.labels import Place, PlaceLike, as_place, one_or_many

EdgeLike: TypeAlias = str | tuple[PlaceLike, str]
"""`"L0H5->L1H2.k"` or `("L0H5", "L1H2.k")`."""
CircuitLike: TypeAlias = (
    Result | pd.DataFrame | os.PathLike[str] | str | Iterable[EdgeLike | PlaceLike]
)
"""A circuit that was found, a table or its file, or a list of edges or of nodes."""

_FILE = re.compile(r".*\.(csv|tsv|txt|json|jsonl|parquet)(\.gz)?", re.IGNORECASE)
_POSITION_COLUMNS = ("position", "positions", "pos")
_KEEP_COLUMNS = ("keep", "kept", "include", "included", "in_circuit", "in_graph", "mask")
_UNIT_COLUMNS = ("neuron", "feature")
_PARTS_OF_HEADS = {"query", "key", "value", "pattern", "q", "k", "v"}
_DESCRIPTIVE = ("position", "attends_to", "acts_at", "exact", "borderline", "in_first", "in_second")
"""Columns of our own tables, which mark no row as kept."""
_NUMBERS = re.compile(
    r".*(layer|head|index|neuron|feature|_sem)|.*effect.*|estimate|stability|size|rank|id|unnamed.*|"
)
"""Columns in which a 0 or a 1 is only a number: our own tables', and a saved index."""
_MARK = re.compile(
    r"[01](\.0)?|t(rue)?|f(alse)?|y(es)?|no?|on|off|keep|kept|drop(ped)?|pruned|in|out|x"
    r"|nan|none|<na>|"
)
"""What people write to mark a row as in or out."""


def circuit_table(session: Session, given: object) -> pd.DataFrame:
    """`checked_table`, for one model. A circuit that was found in another shape is refused."""
    given = _opened(given)
    table, attrs = checked_table(given), given.attrs if isinstance(given, Result) else {}
    if any(attrs.get(name) not in (None, ours) for name, ours in model_shape(session).items()):
        raise InputError(
            f"This circuit is of {attrs.get('model') or 'a model'}, with {attrs.get('n_layers')} "
            f"layers of {attrs.get('n_heads')} heads and a width of {attrs.get('d_model')}, and "
            f"{session.name} has another shape. To test the edges of the same names anyway, pass "
            "circuit.edges; for nodes, their labels."
        )
    return table


def checked_table(given: object) -> pd.DataFrame:
    """A table of edges (`source`, `target`) or of nodes (`label`), with any positions."""
    given = _opened(given)
    if isinstance(given, pd.Series) and given.dtype.kind in "biuf":
        given = given.to_dict()
    if isinstance(given, Mapping):
        given = _from_mapping(given)
    if isinstance(given, pd.DataFrame):
        return _checked(given)
    return _from_result(given) if isinstance(given, Result) else _from_list(one_or_many(given))


def is_circuit_file(given: object) -> bool:
    """Whether this is the path of a stored result or a MIB graph, and not of a user's own table."""
    if not isinstance(given, str | os.PathLike) or user_path(given).suffix.lower() != ".json":
        return False
    found = read_json(given)
    return isinstance(found, dict) and (found.get("format") == FORMAT or is_mib_graph(found))


def read_circuit_file(path: str | os.PathLike[str]) -> Result | pd.DataFrame:
    if is_circuit_file(path):
        return circuit_probe.read_circuit(path)
    return read_user_table(path, key_columns=("source", "label"))


def read_edges(nodes: Nodes, table: pd.DataFrame) -> Edges:
    if "source" not in table and len(table):
        raise InputError(
            f'{table["label"].iloc[0]!r:.60} is not an edge. Write ("L0H1", "L1H2.k"), or give '
            "a table with the columns source and target."
        )
    edges = np.zeros_like(nodes.edges)
    for ends in zip(table.get("source", ()), table.get("target", ()), strict=True):
        edges[nodes.edge(*ends)] = True
    return edges


def edge_positions(nodes: Nodes, table: pd.DataFrame, at: list[TaskTokens | None]) -> EdgePositions:
    """The edges that are kept only at some tokens. An edge may have several rows."""
    found: dict[tuple[int, int], TaskTokens | None] = {}
    for source, target, tokens in zip(table["source"], table["target"], at, strict=True):
        edge = nodes.edge(source, target)
        before = found.get(edge, tokens)
        found[edge] = None if before is None or tokens is None else before | tokens
    return {edge: tokens for edge, tokens in found.items() if tokens is not None}


def row_positions(
    paired: PairedTask, table: pd.DataFrame, by_position: bool
) -> list[TaskTokens | None]:
    """For each row, the tokens at which it is kept. `None` is all of them."""
    if by_position and "acts_at" in table:
        cells = table["acts_at"].tolist()
        if cells and all(_tokens_of(paired, cell) is None for cell in cells):
            raise InputError(
                "by_position=True needs positions, and this circuit's acts_at is empty, as in a "
                "MIB graph. Leave by_position out."
            )
    elif "position" in table:
        cells = table["position"].tolist()
        for cell in cells:
            if isinstance(cell, Iterable) and not isinstance(cell, str):
                raise InputError(
                    f"The position {cell!r:.60} is a list. Give each position a row, or put lists "
                    "in a column acts_at and pass by_position=True."
                )
    elif by_position and len(table):
        raise InputError("by_position=True needs a table with the column acts_at, or position.")
    else:
        return [None] * len(table)
    # Thousands of rows may have the same few cells.
    distinct = {repr(cell): cell for cell in cells}
    tokens = {key: _tokens_of(paired, cell) for key, cell in distinct.items()}
    return [tokens[repr(cell)] for cell in cells]


def model_shape(session: Session) -> dict[str, object]:
    """What a found circuit remembers of its model, so that another model can be refused."""
    return {
        "n_layers": session.n_layers,
        "n_heads": session.n_heads,
        "d_model": int(session.stream.embedded.shape[-1]),
        "model_nodes": list(session.once(Nodes).sources),
    }


def _tokens_of(paired: PairedTask, cell: Any) -> TaskTokens | None:
    """From one position, a list of them, or text like `"io, 3"`. An empty cell is `None`."""
    if isinstance(cell, str):
        cell = [cell] if cell in paired.ids.positions else split_positions(cell)
    elif not isinstance(cell, Iterable):
        cell = [] if pd.isna(cell) else [cell]
    return tokens_at(paired, cell) if len(cell) else None


def _from_result(result: Result) -> pd.DataFrame:
    if isinstance(result, Circuit):
        if result.edges.empty:
            raise InputError("This circuit has no edge. For its best n edges, pass circuit.at(n).")
        return _checked(result.edges)
    if result.kind == "neurons":
        return _checked(result.tables["nodes"])
    if result.kind == "induction":
        return result.tables["heads"].query("role != ''")[["label"]]
    advice = "cp.find_circuit finds one."
    if result.kind == "prediction":
        advice = (
            "It explains one prompt, and its .checks test it. To test its nodes on a task, pass "
            'their labels, from .nodes["label"]. For the circuit of a task, call cp.find_circuit.'
        )
    raise InputError(f"This {type(result).__name__} is not a circuit. {advice}")


def _opened(given: object) -> object:
    if isinstance(given, os.PathLike) or (isinstance(given, str) and _FILE.fullmatch(given)):
        return read_circuit_file(given)
    return given


def _from_list(names: list[object]) -> pd.DataFrame:
    ends = [re.split("->|→", x) if isinstance(x, str) else one_or_many(x) for x in names]
    if all(len(each) == 1 for each in ends):
        return pd.DataFrame({"label": pd.Series(names, dtype=object)})
    for name, each in zip(names, ends, strict=True):
        if len(each) != 2:
            raise InputError(f'{name!r:.60} is not an edge. Write ("L0H1", "L1H2.k").')
    return pd.DataFrame(ends, columns=["source", "target"], dtype=object)


def _from_mapping(given: Mapping[object, object]) -> pd.DataFrame | list[object]:
    """A table's columns, or names that each map to whether they are kept."""
    if {"source", "target", "label"} & set(given):
        try:
            return pd.DataFrame(given)
        except ValueError as error:
            raise InputError("A circuit's columns must be lists of one length.") from error
    return [name for name, kept in given.items() if _is_kept(kept, f"The value for {name!r:.60}")]


def _is_kept(value: object, what: str) -> bool:
    if isinstance(value, str) and value.casefold() in ("true", "false"):
        return value.casefold() == "true"
    if not isinstance(value, bool | int | float | np.generic) or value not in (0, 1):
        raise InputError(
            f"{what} is {value!r:.60}, but must be True or False. Or pass only what is to be kept."
        )
    return bool(value)


def _checked(given: pd.DataFrame) -> pd.DataFrame:
    """Use each column that could restrict the circuit, or refuse it."""
    if named := [name for name in given.index.names if name is not None and name not in given]:
        given = given.reset_index(named)
    names = [str(name).strip().casefold() for name in given.columns]
    names = ["position" if name in _POSITION_COLUMNS else name for name in names]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"The circuit's table has two columns for {repeated[0]!r}. Keep one.")
    table = given.set_axis(names, axis=1)
    if "source_label" in table:
        raise InputError(
            "These are an induction circuit's tested edges, which leave out the embedding and the "
            "logits. Pass the induction circuit itself, whose heads are then kept."
        )
    for name in (name for name in _KEEP_COLUMNS if name in table):
        kept = [_is_kept(x, f"A value in the column {name!r}") for x in table.pop(name)]
        table = table[np.array(kept, bool)]
    if "source" in table or ("target" in table and "label" not in table):
        if missing := [name for name in ("source", "target") if name not in table]:
            hint = nearest(missing[0], names)
            raise InputError(f"The table of edges has no column {missing[0]!r}.{hint}")
    else:
        table = table.assign(label=_labels(table))
    for name in (name for name in table if name not in _DESCRIPTIVE):
        _refuse_if_restricting(table, name)
    if "attends_to" in table:  # A found circuit's position only says where a node acts most.
        return table.drop(columns="position", errors="ignore")
    return table


def _refuse_if_restricting(table: pd.DataFrame, name: str) -> None:
    # A token beside a position only says what is there.
    if re.search(r"(^|[\W_])pos", name) or (name == "token" and "position" not in table):
        raise InputError(
            f"The circuit's table has the column {name!r}, which cannot be used. Name it "
            "position, if it says where each node or source is kept; or else drop it."
        )
    values = {str(value).strip().casefold() for value in table[name]} if name != "token" else set()
    if _NUMBERS.fullmatch(name):
        values -= {"0", "1", "0.0", "1.0", "nan", "none", "<na>", ""}
    if len(values) > 1 and all(map(_MARK.fullmatch, values)):
        raise InputError(
            f"The column {name!r} of the circuit's table marks some rows, and could mean to keep "
            "them or to drop them. Give a column keep instead, which is true of the rows to keep; "
            "or pass only those rows. To keep every row, drop the column."
        )


def _labels(table: pd.DataFrame) -> pd.Series:
    """A table may name a neuron by its MLP and its number, or a feature likewise."""
    if "label" not in table:
        raise InputError(
            "A circuit's table needs the columns source and target, or the column label."
            + nearest("label", table.columns)
        )
    sites = {str(site).casefold() for site in table.get("site", ())}
    if parts := sites & _PARTS_OF_HEADS:
        raise InputError(
            f"These rows are of site={parts.pop()!r}, which is only a part of a head. List whole "
            'heads, such as "L3H0", or the edges into those inputs.'
        )
    labels = table["label"].tolist()
    for kind in (name for name in _UNIT_COLUMNS if name in table):
        labels = [_unit_label(*row, kind) for row in zip(labels, table[kind], strict=True)]
    return pd.Series(labels, table.index, dtype=object)


def _unit_label(label: object, unit: Any, kind: str) -> object:
    """The label of one neuron or feature, from that of what holds it and its number."""
    if pd.api.types.is_scalar(unit) and pd.isna(unit):
        return label
    place, number = as_place(label), re.fullmatch(r"(\d+)(\.0)?", str(unit))
    if place and place.kind == "mlp" and kind == "neuron":
        place = Place(kind, place.layer)
    elif place and place.of is None and kind == "feature":
        place = Place(kind, place.layer, of=place)
    if not (place and number and place.kind == kind and place.unit in (None, int(number[1]))):
        raise InputError(
            f"The circuit's table has the {kind} {unit!r:.60} beside the label {label!r:.60}, and "
            'they name no one node. Write a label like "L3N589" or "L3.F17", and drop that column.'
        )
    return replace(place, unit=int(number[1])).label
