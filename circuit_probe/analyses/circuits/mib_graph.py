"""The graph file of the EAP-IG library, which the MIB benchmark takes.

    {"cfg": {"n_layers": 12, "n_heads": 12, "parallel_attn_mlp": false, "d_model": 768},
     "nodes": {"a5.h5": {"in_graph": true}, ...},
     "edges": {"a5.h5->a8.h6<v>": {"score": 0.7, "in_graph": true}, ...}}

Its `input`, `a5.h5`, `m3` and `a8.h6<v>` are our `embed`, `L5H5`, `MLP3` and `L8H6.v`. There is
no model here, so which edges exist is judged from their labels alone.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import pandas as pd

from circuit_probe.engine.runs.head_weights import INPUTS
from circuit_probe.errors import InputError, is_integer
from circuit_probe.inputs.files.atomic import PathLike
from circuit_probe.labels import Place, parse_place
from circuit_probe.tables import make_table

SHAPE = ("n_layers", "n_heads", "parallel_attn_mlp", "d_model")
"""The keys of `cfg`, which a circuit's `attrs` have too."""

_SOURCE_KINDS = ("embed", "head", "mlp", "mixer")
_TARGET_KINDS = (*INPUTS, "mlp", "mixer", "logits")
_NAME = re.compile(r"a(\d{1,9})\.h(\d{1,9})(?:<([qkv])>)?|m(\d{1,9})")
_ENDS = {"input": Place("embed"), "logits": Place("logits")}
_MAX_NODES = 100_000
"""Several times the heads of the largest models. A `cfg` with more is damaged."""


def can_feed(source: Place, target: Place, parallel: bool) -> bool:
    """Whether that edge exists. In a `parallel` block, an MLP does not read its layer's heads."""
    if source.kind not in _SOURCE_KINDS or target.kind not in _TARGET_KINDS:
        return False
    if source.layer is None or target.layer is None:  # The embedding, or the logits.
        return True
    in_one_block = source.kind != "mlp" and target.kind == "mlp" and not parallel
    return source.layer < target.layer or (source.layer == target.layer and in_one_block)


def node_of(target: Place) -> Place:
    """The head whose query, key or value this is. Any other target is its own node."""
    return Place("head", target.layer, target.unit) if target.kind in INPUTS else target


def is_mib_graph(document: Mapping[str, Any]) -> bool:
    return {"cfg", "nodes", "edges"} <= document.keys()


def to_mib_graph(edges: pd.DataFrame, scores: pd.DataFrame) -> dict[str, Any]:
    """From a circuit's `edges`, and its `scores` of all the model's edges."""
    attrs = edges.attrs
    if scores.empty or any(name not in attrs for name in SHAPE):
        raise InputError(
            "A MIB graph needs every edge's score and the model's shape, which this circuit lacks. "
            "Export it without format=."
        )
    # MIB takes the top n by score, so edges that join our circuit together get one score.
    values = scores["score"] if attrs.get("format") == "mib" else len(scores) + 1 - scores["size"]
    kept = set(zip(edges["source"], edges["target"], strict=True))
    place = cache(parse_place)
    used = {node_of(place(label)) for edge in kept for label in edge}
    scored = dict(zip(zip(scores["source"], scores["target"], strict=True), values, strict=True))
    graph = {}
    # A graph that was read may keep edges that it did not score.
    for (source, target), score in (scored | dict.fromkeys(sorted(kept - set(scored)), 0)).items():
        ends = place(source), place(target)
        mixes = "mixer" in (end.kind for end in ends)
        if mixes or not can_feed(*ends, attrs["parallel_attn_mlp"]):
            raise InputError(
                f"A MIB graph has only heads and then an MLP in each layer, so it cannot hold the "
                f"edge {source}→{target} of {attrs.get('model')}. Export it without format=."
            )
        graph["->".join(map(_name, ends))] = {
            "score": float(score),
            "in_graph": (source, target) in kept,
        }
    return {
        "cfg": {name: attrs[name] for name in SHAPE},
        "nodes": {_name(node): {"in_graph": node in used} for node in _nodes(attrs)},
        "edges": graph,
    }


def from_mib_graph(document: Mapping[str, Any], path: PathLike) -> dict[str, pd.DataFrame]:
    """A circuit's `edges` and `scores`. Scores are ranked by size, as EAP-IG does by default."""
    cfg = _checked_cfg(document["cfg"], path)
    _check_whole_nodes(document["nodes"], path)
    if not isinstance(document["edges"], dict):
        raise _invalid(path, "its edges are not an object, by name")
    known, parallel, rows = set(_nodes(cfg)), cfg["parallel_attn_mlp"], []
    for name, entry in document["edges"].items():
        source, _, target = map(_place, name.partition("->"))
        named = source in known and target is not None and node_of(target) in known
        if not (source and target and named and can_feed(source, target, parallel)):
            raise _invalid(path, f"the model of its cfg has no edge {name!r:.60}")
        if not isinstance(entry, dict) or entry.get("in_graph") not in (True, False):
            raise _invalid(path, f"its edge {name!r} has no in_graph of true or false")
        # Older versions of EAP-IG write null for an edge that was not scored.
        score = math.nan if entry.get("score") is None else entry["score"]
        if isinstance(score, bool) or not isinstance(score, int | float) or abs(score) > 1e300:
            raise _invalid(path, f"the score of its edge {name!r} is not a finite number")
        rows.append((source.label, target.label, float(score), bool(entry["in_graph"])))
    table = pd.DataFrame(rows, columns=["source", "target", "score", "kept"])
    table = table.sort_values("score", key=abs, ascending=False, kind="stable")
    kept = table[table.pop("kept").to_numpy(bool)]
    # Scores that are all alike rank nothing, as in a file that scores only nodes.
    ranked = table.dropna() if table["score"].nunique() > 1 else table[:0]
    if kept.empty and ranked.empty:
        raise InputError(
            f"{path} has no edge in its graph, and no scores of edges. If it is a circuit of "
            "nodes, give cp.evaluate_circuit their labels, such as L5H5 for a5.h5."
        )
    # Edges with one score join together, so that no size depends on their order in the file.
    sizes = ranked["score"].abs().rank(method="max", ascending=False)
    ranked = ranked.assign(size=sizes.astype(int))
    attrs = {"model": str(path), "format": "mib", "settings": {}, "n_edges": len(table), **cfg}
    edges = kept[["source", "target"]].assign(acts_at="")
    return {"edges": make_table(edges, attrs), "scores": make_table(ranked, attrs)}


def _nodes(cfg: Mapping[Any, Any]) -> list[Place]:
    """EAP-IG gives every layer an MLP, even in a model that has none."""
    nodes = [_ENDS["input"]]
    for layer in range(cfg["n_layers"]):
        nodes += [Place("head", layer, head) for head in range(cfg["n_heads"])]
        nodes.append(Place("mlp", layer))
    return [*nodes, _ENDS["logits"]]


def _name(place: Place) -> str:
    if place.layer is None:
        return "input" if place.kind == "embed" else "logits"
    if place.kind == "mlp":
        return f"m{place.layer}"
    return f"a{place.layer}.h{place.unit}" + f"<{place.kind[0]}>" * (place.kind in INPUTS)


def _place(name: str) -> Place | None:
    if not (match := _NAME.fullmatch(name)):
        return _ENDS.get(name)
    layer, head, letter, mlp = match.groups()
    if mlp is not None:
        return Place("mlp", int(mlp))
    return Place(INPUTS["qkv".index(letter)] if letter else "head", int(layer), int(head))


def _checked_cfg(cfg: object, path: PathLike) -> dict[str, Any]:
    if not isinstance(cfg, dict) or cfg.get("parallel_attn_mlp") not in (True, False):
        raise _invalid(path, "its cfg has no parallel_attn_mlp of true or false")
    for name in ("n_layers", "n_heads", "d_model"):
        if not is_integer(cfg.get(name)) or cfg[name] < 0:
            raise _invalid(path, f"its cfg has no whole number {name}")
    if cfg["n_layers"] * (cfg["n_heads"] + 1) > _MAX_NODES:
        raise _invalid(path, f"its cfg describes more than {_MAX_NODES:,} nodes")
    return {name: cfg[name] for name in SHAPE}


def _check_whole_nodes(nodes: object, path: PathLike) -> None:
    """EAP-IG can keep only some coordinates of a node's write, which it calls its neurons."""
    if not isinstance(nodes, dict):
        raise _invalid(path, "its nodes are not an object, by name")
    for name, entry in nodes.items():
        neurons = entry.get("neurons") if isinstance(entry, dict) else None
        if isinstance(neurons, list) and entry.get("in_graph") and not all(neurons):
            raise InputError(
                f"{path} keeps only some neurons of {name!r:.60}, and an edge here is kept whole "
                "or not at all. Save the graph without neuron_level."
            )


def _invalid(path: PathLike, cause: str) -> InputError:
    return InputError(f"{path} is not a valid MIB graph: {cause}.")
