"""The adapter for a classic `HookedTransformer`, and for our own model, which has its names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from circuit_probe.data.vocabulary import Vocabulary
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.base import Adapter, Call, CallReader, read_tokens
from circuit_probe.models.layout import LayerWeights, Layout, NormWeights, Reader, Rotary
from circuit_probe.models.toy.config import POSITIONS, attention_window, score_scale
from circuit_probe.models.toy.layers import watched
from circuit_probe.models.toy.positions import rotary_turn
from circuit_probe.models.toy.transformer import AttentionOnlyTransformer
from circuit_probe.models.wrapping import wrapped

# With any of these, a head is no longer one QK circuit and one OV circuit.
_NONLINEAR_FIELDS = (
    "use_qk_norm",
    "use_normalization_before_and_after",
    "post_embedding_ln",
    "attn_scores_soft_cap",
    "output_logits_soft_cap",
    "load_in_4bit",
    "use_logn_attn",
    "use_dynamic_ntk_rope",
    "use_attention_sinks",
    "clip_qkv",
)


class HookedAdapter(Adapter):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        cfg = model.cfg
        if getattr(cfg, "attention_dir", "causal") != "causal":
            raise UnsupportedModelError(
                f"attention_dir is {cfg.attention_dir!r}, but only causal models are supported."
            )
        self.name, self.n_heads, self.n_ctx = cfg.model_name, cfg.n_heads, cfg.n_ctx
        self.revision = getattr(model, "revision", None)
        self.token_frequencies = getattr(model, "token_frequencies", None)
        self.blocks = list(model.blocks)
        self.attentions = [block.attn for block in model.blocks]
        self.embed, self.unembed = model.embed, model.unembed
        self._ours = isinstance(model, AttentionOnlyTransformer)

    def call(self, tokens: Int[Tensor, "batch pos"]) -> Tensor:
        # Without a mask, a HookedTransformer that pads on the left guesses one from the ids.
        return self.model(tokens, attention_mask=None if self._ours else torch.ones_like(tokens))

    def entries(self) -> list[tuple[nn.Module, CallReader]]:
        found: list[tuple[nn.Module, CallReader]] = [
            (self.model, partial(read_lens_call, self.model)),
            (self.embed, read_tokens),
        ]
        for block in self.blocks[:1]:
            found.append((block, lambda args, kwargs: Call(mask=kwargs.get("attention_mask"))))
        return found

    def _make_vocabulary(self, tokenizer: Any) -> Vocabulary:
        cfg = self.model.cfg
        tokenizer = self.model.tokenizer if tokenizer is None else tokenizer
        return Vocabulary(cfg.d_vocab, tokenizer, getattr(cfg, "bos_token_id", None))

    @contextmanager
    def computing_in(self, dtype: torch.dtype) -> Iterator[None]:
        # A HookedTransformer casts activations to the type that its config names.
        before, self.model.cfg.dtype = self.model.cfg.dtype, dtype
        try:
            yield
        finally:
            self.model.cfg.dtype = before

    def without_values(self, layer: int) -> AbstractContextManager[Any]:
        if not self._ours or watched(*self.model.modules()):
            return nullcontext()
        return wrapped(
            self.attentions[layer], lambda forward, args, _: forward(*args[:2], None, *args[3:])
        )

    def layout(self) -> Layout:
        model, cfg = self.model, self.model.cfg
        obstacles = [name for name in _NONLINEAR_FIELDS if (getattr(cfg, name, 0) or 0) > 0]
        if cfg.positional_embedding_type not in POSITIONS:
            obstacles.append(f"{cfg.positional_embedding_type} positions")
        if any(getattr(block.attn, "q_norm", None) is not None for block in model.blocks):
            obstacles.append("normalised queries")
        if cfg.d_vocab_out != cfg.d_vocab:
            obstacles.append("d_vocab_out unlike d_vocab")
        if obstacles:
            raise UnsupportedModelError(
                f"The weights of {self.name} cannot be read as circuits, because it has "
                f"{', '.join(obstacles)}. Scores, patterns and ablations still work on it."
            )
        final = getattr(model, "ln_final", None)
        return Layout(
            W_E=model.embed.W_E,
            W_pos=None if cfg.positional_embedding_type == "rotary" else model.pos_embed.W_pos,
            shortformer=cfg.positional_embedding_type == "shortformer",
            layer=self._layer,
            final_norm=_norm(final),
            final=model.unembed if final is None else final,
            W_U=model.unembed.W_U,
            b_U=model.unembed.b_U,
        )

    def _layer(self, layer: int) -> LayerWeights:
        block, cfg = self.model.blocks[layer], self.model.cfg
        attn = block.attn
        return LayerWeights(
            norm=_norm(block.ln1),
            query=Reader(attn.W_Q, attn.b_Q),
            key=Reader(attn.W_K, attn.b_K),
            value=Reader(attn.W_V, attn.b_V),
            W_O=attn.W_O,
            b_O=attn.b_O,
            scale=score_scale(cfg, layer),
            rotary=self._rotary(attn) if cfg.positional_embedding_type == "rotary" else None,
            window=attention_window(cfg, layer),
            mlp_norm=None if cfg.attn_only else block.ln2,
            mlp=None if cfg.attn_only else block.mlp,
        )

    def _rotary(self, attn: Any) -> Rotary:
        cfg = self.model.cfg
        adjacent = cfg.rotary_adjacent_pairs
        if self._ours:
            turn = partial(rotary_turn, dim=cfg.rotary_dim, base=cfg.rotary_base, adjacent=adjacent)
            return Rotary(turn, adjacent)
        return Rotary(lambda at: (attn.rotary_cos[at], attn.rotary_sin[at]), adjacent)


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


def _norm(module: Any) -> NormWeights | None:
    if module is None or isinstance(module, nn.Identity):
        return None
    kind = getattr(module, "kind", type(module).__name__)
    gain, bias = getattr(module, "w", None), getattr(module, "b", None)
    return NormWeights(not kind.startswith("RMS"), module.eps, gain, bias)
