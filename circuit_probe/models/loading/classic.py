"""The "classic" toys: the attention-only models that TransformerLens 2 loads from the hub."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_DEMO = "NeelNanda/Attn-Only-2L512W-Shortformer-6B-big-lr"

REPOSITORIES = {
    **{
        f"attn-only-{n}l{ending}": f"NeelNanda/Attn_Only_{n}L512W_C4_Code"
        for n in (1, 2, 3, 4)
        for ending in ("", "-new", "-c4-code")
    },
    "attn-only-2l-demo": _DEMO,
    "attn-only-2l-shortformer-6b-big-lr": _DEMO,
    "attn-only-2l-induction-demo": _DEMO,
    "attn-only-demo": _DEMO,
    "redwood_attn_2l": "ArthurConmy/redwood_attn_2l",
}

_FIELDS = (
    *("n_layers", "d_model", "n_heads", "d_head", "n_ctx", "d_vocab"),
    *("attn_only", "final_rms", "tokenizer_name"),
)


def repository_of(name: str) -> str | None:
    """For a toy's short or full name, in any case."""
    names = REPOSITORIES | {full.lower(): full for full in REPOSITORIES.values()}
    return names.get(name.lower())


def published_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """What TransformerLens reads of a toy's config. Published results come from that reading."""
    fields = {name: config[name] for name in _FIELDS if config.get(name) is not None}
    for name in ("normalization_type", "normalization"):
        if name in config:
            fields["normalization_type"] = config[name]
    return with_positions(fields | {"shortformer_pos": config.get("shortformer_pos")})


def with_positions(fields: dict[str, Any]) -> dict[str, Any]:
    """In a toy's folder, a config that names no positions means standard ones."""
    kind = "shortformer" if fields.get("shortformer_pos") else "standard"
    return {"positional_embedding_type": kind} | fields
