"""The models, and the code that a user would write without circuit-probe."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from typing import Any

import torch
import transformer_lens
from jaxtyping import Float, Int
from torch import Tensor

import circuit_probe as cp

Tokens = Int[Tensor, "batch pos"]
Scores = Float[Tensor, "layer_and_head score"]

CLASSIC = "HookedTransformer" in vars(transformer_lens)


@cache
def lens_model(name: str) -> Any:
    """A `HookedTransformer` where this transformer-lens has one, and a bridge otherwise."""
    if name == "toy":
        sizes = {"n_layers": 2, "d_model": 512, "n_heads": 8, "d_head": 64, "d_vocab": 48_000}
        config = transformer_lens.HookedTransformerConfig(
            **sizes, n_ctx=1024, attn_only=True, seed=0
        )
        return transformer_lens.HookedTransformer(config)
    if CLASSIC:
        return transformer_lens.HookedTransformer.from_pretrained(name, device="cpu")
    return transformer_lens.TransformerBridge.boot_transformers(name, device="cpu")


@cache
def our_model(name: str) -> Any:
    """What `cp.load` gives. The toy has the weights of the TransformerLens one."""
    if name == "toy":
        return cp.load(lens_model(name).state_dict(), config=lens_model(name).cfg)
    model = cp.load(name)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # Out of the mapped file, so that memory counts it.
    return model


def run_with_cache(model: Any, tokens: Tokens) -> Scores:
    _, cache = model.run_with_cache(tokens)
    weights = _target_weights(tokens)
    return torch.cat([_score(cache["pattern", i], weights) for i in range(model.cfg.n_layers)])


def expert_hooks(model: Any, tokens: Tokens) -> Scores:
    weights, found = _target_weights(tokens), []

    def score(pattern: Tensor, hook: Any) -> None:
        found.append(_score(pattern, weights))
        if len(found) == model.cfg.n_layers:
            raise _Done

    hooks = [(f"blocks.{layer}.attn.hook_pattern", score) for layer in range(model.cfg.n_layers)]
    with suppress(_Done):
        model.run_with_hooks(tokens, fwd_hooks=hooks, return_type=None)
    return torch.cat(found)


def output_attentions(model: Any, tokens: Tokens) -> Scores:
    weights = _target_weights(tokens)
    patterns = model(tokens, output_attentions=True, use_cache=False).attentions
    return torch.cat([_score(pattern, weights) for pattern in patterns])


class _Done(Exception):
    pass


def _target_weights(tokens: Tokens) -> Float[Tensor, "batch query_and_key score"]:
    batch, n = tokens.shape
    copies = (tokens[:, :, None] == tokens[:, None, :]).tril(-1)
    previous = torch.ones(n - 1, dtype=torch.bool).diag(-1).expand(batch, n, n)
    masks = torch.stack([previous, copies, copies.roll(1, dims=2)], dim=1)
    masks[..., 0] = False
    return (masks / masks.any(3).sum(2)[..., None, None]).flatten(2).mT


def _score(pattern: Float[Tensor, "batch head query key"], weights: Tensor) -> Scores:
    return (pattern.flatten(2) @ weights).mean(0)
