"""The adapter for a classic `HookedTransformer`, and for our own model, which has its names."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.adapters.base import Adapter, Call, CallReader, InlineHeads, read_mask
from circuit_probe.models.hooks.changes import Changes
from circuit_probe.models.hooks.stored_weights import stored_weight
from circuit_probe.models.toys.layers import has_torch_hooks
from circuit_probe.models.toys.transformer import PER_HEAD_FLAGS, AttentionOnlyTransformer


class HookedAdapter(Adapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        cfg = model.cfg
        if getattr(cfg, "attention_dir", "causal") != "causal":
            raise UnsupportedModelError(
                f"attention_dir is {cfg.attention_dir!r}, but only causal models are supported."
            )
        self.name, self.n_ctx = cfg.model_name, cfg.n_ctx
        self.blocks, self.embed, self.unembed = list(model.blocks), model.embed, model.unembed
        self.bos_id = getattr(cfg, "bos_token_id", None)
        self.default_prepend_bos = cfg.default_prepend_bos
        self.length_matters = bool(getattr(cfg, "use_dynamic_ntk_rope", False))
        if cfg.positional_embedding_type == "shortformer":
            self.query_key_positions = stored_weight(model.pos_embed, "W_pos")
        self._is_toy = isinstance(model, AttentionOnlyTransformer)

    def call(self, tokens: Int[Tensor, "batch pos"]) -> Tensor:
        # Without a mask, a HookedTransformer that pads on the left guesses one from the ids.
        return self.model(tokens, attention_mask=None if self._is_toy else torch.ones_like(tokens))

    def entries(self) -> list[tuple[nn.Module, CallReader]]:
        masks = [(block, read_mask) for block in self.model.blocks[:1]]
        return [(self.model, partial(read_lens_call, self.model)), *masks]

    def prepare(self, changes: Changes, dtype: torch.dtype) -> None:
        # A HookedTransformer casts activations to the type that its config names.
        changes.set(self.model.cfg, "dtype", dtype)
        flags = [flag for flag in PER_HEAD_FLAGS if getattr(self.model.cfg, flag)]
        if flags and not has_torch_hooks(*self.modules):
            for flag in flags:
                changes.set(self.model.cfg, flag, False)

    def inline_heads(self, layer: int) -> InlineHeads:
        attn = self.model.blocks[layer].attn

        def own(name: str) -> Tensor:
            """Grouped keys and values are stored once, and offered repeated."""
            return stored_weight(attn, f"_{name}" if hasattr(attn, f"_{name}") else name)

        hooks = zip((attn.hook_q, attn.hook_k, attn.hook_v), "QKV", strict=True)
        projections = [(hook, own(f"W_{kind}"), own(f"b_{kind}")) for hook, kind in hooks]
        return InlineHeads(projections, (attn.hook_z, own("W_O"), own("b_O")))

    def inline_neurons(self, layer: int) -> tuple[nn.Module, Tensor, Tensor] | None:
        mlp = self.model.blocks[layer].mlp
        if not hasattr(mlp, "hook_post"):
            return None
        return mlp.hook_post, stored_weight(mlp, "W_out"), stored_weight(mlp, "b_out")

    def skip_values(self, changes: Changes, layer: int) -> None:
        if self._is_toy and not has_torch_hooks(*self.modules):
            attn = self.model.blocks[layer].attn
            changes.wrap(attn, lambda forward, args, _: forward(*args[:2], None, *args[3:]))


def read_lens_call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """TransformerLens pads a list of strings and keeps no mask, so find each string's length."""
    names = ("input", "return_type", "loss_per_token", "prepend_bos", "padding_side")
    given = dict(zip(names, args, strict=False)) | kwargs
    texts = given.get("input")
    several_texts = isinstance(texts, list) and len(texts) > 1 and isinstance(texts[0], str)
    if given.get("attention_mask") is not None or not several_texts or model.tokenizer is None:
        return Call(tokens=given.get("tokens"), mask=given.get("attention_mask"))
    assert isinstance(texts, list)
    bos = given.get("prepend_bos")
    lengths = torch.tensor([model.to_tokens(text, prepend_bos=bos).shape[1] for text in texts])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    left = (given.get("padding_side") or model.tokenizer.padding_side) == "left"
    return Call(mask=mask.flip(1) if left else mask)
