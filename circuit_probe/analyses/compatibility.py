"""Which analyses work on a model. Each row asks the code that would refuse it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import pandas as pd

from circuit_probe.analyses.attribution.frozen_run import require_linear_paths
from circuit_probe.analyses.circuits.edges.edge_checks import check_size
from circuit_probe.analyses.circuits.edges.edge_graph import Graph
from circuit_probe.analyses.patching.nodes import Nodes
from circuit_probe.analyses.patching.patch_sites import SITES, patch_sites
from circuit_probe.analyses.predictions.explaining import explainable_nodes
from circuit_probe.analyses.weights.folding import fold
from circuit_probe.argument_types import DtypeLike, TokenizerLike
from circuit_probe.engine.options import Options
from circuit_probe.engine.places.places import locate
from circuit_probe.engine.runs.entry import Model, in_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import InputError, UnsupportedModelError, known_options
from circuit_probe.models.adapters.selection import is_live
from circuit_probe.models.anatomy.refusals import SEE_CHECK
from circuit_probe.models.hooks.precision import parse_dtype
from circuit_probe.models.loading.live import take
from circuit_probe.progress import never_silent
from circuit_probe.tables import make_table, provenance

Need = Callable[[Session], object]
"""Something that an analysis needs of a model. It raises the refusal if the model lacks it."""


@known_options
@never_silent("check")
def check(
    model: Model, *, tokenizer: TokenizerLike | None = None, dtype: DtypeLike = "float32"
) -> pd.DataFrame:
    """Say which analyses work on a model, and why the others do not.

    Args:
        model: A live model, or a name or path to load.
        tokenizer: A tokenizer, or its name or folder, for a model that has none of its own.
        dtype: The type that the analyses would compute in.

    Returns:
        A row for each `analysis`: whether it is `supported`, and if not the `reason`.

    Example:
        >>> cp.check("toy-2l").set_index("analysis").loc["patch mlp", "reason"]
        'toy-2l has no mlp to patch. Choose another site.'
    """
    options = Options(tokenizer=tokenizer, dtype=dtype)
    named = isinstance(model, str | os.PathLike)
    try:
        return in_session(take(model, tokenizer, dtype), options, _rows)
    except UnsupportedModelError as refusal:
        if not (named or is_live(model) or isinstance(model, Mapping)):
            raise
        attrs = provenance(
            str(model) if named else type(model).__name__, None, parse_dtype(dtype), {}
        )
        return _table(dict.fromkeys(NEEDS, str(refusal)), attrs)


def _rows(session: Session) -> pd.DataFrame:
    @cache
    def lack(need: Need) -> str:
        try:
            need(session)
        except InputError as refusal:
            return str(refusal).replace(SEE_CHECK, "")
        return ""

    reasons = {name: next(filter(None, map(lack, needs)), "") for name, needs in NEEDS.items()}
    return _table(reasons, session.attrs({}))


def _table(reasons: dict[str, str], attrs: dict[str, Any]) -> pd.DataFrame:
    columns = {"analysis": list(reasons), "supported": [not why for why in reasons.values()]}
    return make_table(columns | {"reason": list(reasons.values())}, attrs)


def _watchable(session: Session) -> None:
    session.subject.check_watchable()


def _heads(session: Session) -> None:
    if not session.anatomy.attention:
        raise UnsupportedModelError(f"{session.name} has no heads.")


def _stream(session: Session) -> object:
    return session.stream


def _stream_place(session: Session) -> None:
    locate(session, ["embed"])


def _sites(kind: str) -> Need:
    return lambda session: patch_sites(session, kind, None)


def _edges(session: Session) -> None:
    check_size(session.once(Nodes))
    session.once(Graph)


def _writes(session: Session) -> None:
    for each in session.stream.sublayers:
        if each.heads is not None:
            wiring = fold(session).layer(each.layer).wiring
            _ = wiring.output, wiring.after


def _paths(session: Session) -> None:
    for layer in session.anatomy.attention:
        require_linear_paths(session, fold(session).layer(layer).wiring)


def _tokens(session: Session) -> None:
    fold(session).require_token_tables()


def _values(session: Session) -> None:
    for layer in session.anatomy.attention:
        fold(session).layer(layer).require_linear_values()


def _scores(session: Session) -> None:
    for index in session.anatomy.attention:
        layer = fold(session).layer(index)
        _ = layer.geometry, layer.wiring.norm, layer.wiring.projections


_LOGITS: list[Need] = [Session.require_logits]
_STREAM: list[Need] = [*_LOGITS, _stream]
_OV: list[Need] = [fold, _writes, _values]

NEEDS: dict[str, Sequence[Need]] = {
    "score_heads": [],
    "attach": [_watchable],
    "ablated": [_heads, _watchable],
    "record": [_stream_place],
    "edited": [_stream_place, _watchable],
    "generate": _LOGITS,
    "ablate_heads": [_heads, *_LOGITS],
    "in_context_score": _LOGITS,
    "token_losses": _LOGITS,
    "top_examples": [_heads],
    "induction_profile": [],
    "find_induction_circuit": _LOGITS,
    **{f"patch {site}": [*_LOGITS, _sites(site)] for site in SITES},
    "patch_paths": [_heads, *_STREAM],
    **dict.fromkeys(("find_directions", "find_steering"), (*_LOGITS, _stream_place)),
    **dict.fromkeys(("evaluate", "compare_models"), _LOGITS),
    "find_neurons": [*_LOGITS, _sites("neuron")],
    "evaluate_circuit nodes": _STREAM,
    **dict.fromkeys(("evaluate_circuit edges", "score_edges", "find_circuit"), (*_STREAM, _edges)),
    "explain_prediction": [explainable_nodes],
    "logit_lens": [fold],
    "attribute_logits": [fold, _writes],
    "expand_paths": [fold, _paths, *_OV],
    "term_importance": [fold, _paths, *_OV],
    "explain_attention": [_heads, fold, _scores, _writes],
    "bigrams": [_tokens],
    "ov_circuit": [_heads, _tokens, *_OV],
    "copying_scores": [_tokens, *_OV],
    "positional_profile": [_tokens],
    "qk_circuit": [_heads, _tokens, _scores],
    "virtual_weights": [_heads, fold, _scores, *_OV],
    **{
        name: [_tokens, _scores, *_OV]
        for name in ("skip_trigrams", "composition_scores", "subspaces")
    },
}
