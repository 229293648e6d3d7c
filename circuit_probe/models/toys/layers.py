"""The parts of the attention-only model, with classic TransformerLens names and shapes."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens import FactoredMatrix
from transformer_lens.hook_points import HookPoint

from circuit_probe.models.toys.config import ModelConfig

Residual = Float[Tensor, "batch pos d_model"]
HeadInput = Float[Tensor, "batch pos *head d_model"]
PerHead = Float[Tensor, "batch pos head d_head"]
CosineAndSine = tuple[Float[Tensor, "... rotary_dim"], Float[Tensor, "... rotary_dim"]]
"""The cosine and sine of each rotated coordinate's angle."""


def _zeros(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


def has_torch_hooks(*points: nn.Module) -> bool:
    """Whether any of these hook points is in use. If none is, a fused kernel can skip them."""
    return any(p._forward_hooks or p._forward_pre_hooks or p._backward_hooks for p in points)


class Embed(nn.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.W_E = _zeros(cfg.d_vocab, cfg.d_model)

    def forward(self, tokens: Int[Tensor, "batch pos"]) -> Residual:
        return F.embedding(tokens, self.W_E)


class PosEmbed(nn.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.W_pos = _zeros(cfg.n_ctx, cfg.d_model)

    def forward(self, positions: Int[Tensor, "batch pos"]) -> Residual:
        return F.embedding(positions, self.W_pos)


class Unembed(nn.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.W_U = _zeros(cfg.d_model, cfg.d_vocab)
        self.b_U = _zeros(cfg.d_vocab)

    def forward(self, stream: Residual) -> Float[Tensor, "batch pos d_vocab"]:
        return F.linear(stream, self.W_U.T, self.b_U)


class ToyNorm(nn.Module):
    """LayerNorm or RMSNorm. The `Pre` kinds have no gain or bias."""

    def __init__(self, kind: str, cfg: ModelConfig) -> None:
        super().__init__()
        self.kind, self.eps = kind, cfg.eps
        self.w: Any = nn.Parameter(torch.ones(cfg.d_model)) if kind in ("LN", "RMS") else None
        self.b: Any = _zeros(cfg.d_model) if kind == "LN" else None
        self.hook_scale = HookPoint()
        self.hook_normalized = HookPoint()

    def forward(self, x: HeadInput) -> HeadInput:
        centres = self.kind.startswith("LN")
        if centres and not has_torch_hooks(self.hook_scale, self.hook_normalized):
            return F.layer_norm(x, x.shape[-1:], self.w, self.b, self.eps)
        dtype = x.dtype
        x = x.to(torch.promote_types(dtype, torch.float32))
        if centres:
            x = x - x.mean(-1, keepdim=True)
        x = x / self.hook_scale((x.pow(2).mean(-1, keepdim=True) + self.eps).sqrt())
        # The classic hook comes after LayerNorm's gain, but before RMSNorm's.
        if self.kind == "LN":
            x = x * self.w + self.b
        x = self.hook_normalized(x).to(dtype)
        return x * self.w if self.kind == "RMS" else x


class ToyAttention(nn.Module):
    def __init__(self, cfg: ModelConfig, layer: int) -> None:
        super().__init__()
        self.cfg, self.layer = cfg, layer
        self.W_Q = _zeros(cfg.n_heads, cfg.d_model, cfg.d_head)
        self.W_K = _zeros(cfg.n_heads, cfg.d_model, cfg.d_head)
        self.W_V = _zeros(cfg.n_heads, cfg.d_model, cfg.d_head)
        self.W_O = _zeros(cfg.n_heads, cfg.d_head, cfg.d_model)
        self.b_Q = _zeros(cfg.n_heads, cfg.d_head)
        self.b_K = _zeros(cfg.n_heads, cfg.d_head)
        self.b_V = _zeros(cfg.n_heads, cfg.d_head)
        self.b_O = _zeros(cfg.d_model)
        self.hook_q, self.hook_k, self.hook_v = HookPoint(), HookPoint(), HookPoint()
        if cfg.positional_embedding_type == "rotary":
            self.hook_rot_q, self.hook_rot_k = HookPoint(), HookPoint()
        self.hook_attn_scores = HookPoint()
        self.hook_pattern = HookPoint()
        self.hook_z = HookPoint()
        self.hook_result = HookPoint()

    @property
    def QK(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    def forward(
        self,
        query_input: HeadInput,
        key_input: HeadInput,
        value_input: HeadInput | None,
        positions: Int[Tensor, "batch pos"],
        attention_mask: Bool[Tensor, "batch pos"] | None,
    ) -> Residual:
        cfg = self.cfg
        q = self.hook_q(_project(query_input, self.W_Q, self.b_Q))
        k = self.hook_k(_project(key_input, self.W_K, self.b_K))
        # A run that ends at this pattern has no value input, but the fused kernel needs something.
        v = k if value_input is None else self.hook_v(_project(value_input, self.W_V, self.b_V))
        if cfg.positional_embedding_type == "rotary":
            turn, adjacent = rotary_turn(positions[..., None], cfg), cfg.rotary_adjacent_pairs
            q = self.hook_rot_q(rotate(q, turn, adjacent))
            k = self.hook_rot_k(rotate(k, turn, adjacent))
        z = self.hook_z(self._attend(q, k, v, attention_mask))
        if cfg.use_attn_result:
            result = self.hook_result(torch.einsum("bphe,hed->bphd", z, self.W_O))
            return result.sum(-2) + self.b_O
        return F.linear(z.flatten(-2), self.W_O.flatten(0, 1).T, self.b_O)

    def _attend(
        self, q: PerHead, k: PerHead, v: PerHead, mask: Bool[Tensor, "batch pos"] | None
    ) -> PerHead:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        cfg, window = self.cfg, self.cfg.window(self.layer)
        divisor = cfg.attn_scale if cfg.use_attn_scale else 1.0
        scale = 1 / (divisor * (self.layer + 1 if cfg.scale_attn_by_inverse_layer_idx else 1))
        fused = not has_torch_hooks(self.hook_attn_scores, self.hook_pattern)
        if fused and mask is None and window is None:
            z = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
            return z.transpose(1, 2)
        visible = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).tril()
        visible = visible if window is None else visible.triu(1 - window)
        if mask is not None:
            visible = visible & mask[:, None, None, :]
        if fused:
            return F.scaled_dot_product_attention(q, k, v, visible, scale=scale).transpose(1, 2)
        scores = self.hook_attn_scores((q @ k.mT * scale).masked_fill(~visible, -torch.inf))
        # A query that may see nothing, such as left padding, attends to nothing.
        blind = scores.isneginf().all(-1, keepdim=True)
        pattern = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
        return (self.hook_pattern(pattern) @ v).transpose(1, 2)


def _project(
    x: HeadInput, weight: Float[Tensor, "head d_model d_head"], bias: Float[Tensor, "head d_head"]
) -> PerHead:
    if x.ndim == 4:
        return torch.einsum("bphd,hde->bphe", x, weight) + bias
    matrix = weight.transpose(0, 1).flatten(1)  # A copy, and in this order a quick one.
    return F.linear(x, matrix.T, bias.flatten()).unflatten(-1, bias.shape)


class ToyBlock(nn.Module):
    def __init__(self, cfg: ModelConfig, layer: int) -> None:
        super().__init__()
        self.cfg, norm = cfg, cfg.normalization_type
        self.ln1 = nn.Identity() if norm is None else ToyNorm(norm, cfg)
        self.attn = ToyAttention(cfg, layer)
        self.hook_resid_pre = HookPoint()
        self.hook_attn_in = HookPoint()
        self.hook_q_input = HookPoint()
        self.hook_k_input = HookPoint()
        self.hook_v_input = HookPoint()
        self.hook_attn_out = HookPoint()
        self.hook_resid_post = HookPoint()

    def forward(
        self,
        stream: Residual,
        positions: Int[Tensor, "batch pos"],
        shortformer_pos_embed: Residual | None,
        attention_mask: Bool[Tensor, "batch pos"] | None,
    ) -> Residual:
        stream = self.hook_resid_pre(stream)
        q, k, v = self._normalized_inputs(stream)
        if shortformer_pos_embed is not None:
            where = shortformer_pos_embed if q.ndim == 3 else shortformer_pos_embed[:, :, None]
            q, k = [q + where] * 2 if q is k else (q + where, k + where)
        out = self.hook_attn_out(self.attn(q, k, v, positions, attention_mask))
        return self.hook_resid_post(stream + out)

    def _normalized_inputs(self, stream: Residual) -> list[HeadInput]:
        def per_head(point: nn.Module) -> HeadInput:
            return point(stream[:, :, None].repeat(1, 1, self.cfg.n_heads, 1))

        shared = per_head(self.hook_attn_in) if self.cfg.use_attn_in else stream
        if self.cfg.use_split_qkv_input:
            points = (self.hook_q_input, self.hook_k_input, self.hook_v_input)
            return [self.ln1(per_head(point)) for point in points]
        return [self.ln1(shared)] * 3


def rotary_turn(positions: Int[Tensor, "..."], cfg: ModelConfig) -> CosineAndSine:
    pairs, adjacent = (cfg.rotary_dim or 0) // 2, cfg.rotary_adjacent_pairs
    wavelength = cfg.rotary_base ** (torch.arange(pairs, device=positions.device) / pairs)
    wavelength = wavelength.repeat_interleave(2) if adjacent else wavelength.repeat(2)
    angles = positions[..., None] / wavelength
    return angles.cos(), angles.sin()


def rotate(
    x: Float[Tensor, "... d_head"], turn: CosineAndSine, adjacent: bool
) -> Float[Tensor, "... d_head"]:
    """Rotate the first `rotary_dim` coordinates, paired with their neighbours or across halves."""
    cos, sin = (part.to(x) for part in turn)
    dim = cos.shape[-1]
    moving, still = x[..., :dim], x[..., dim:]
    if adjacent:
        quarter = torch.stack([-moving[..., 1::2], moving[..., ::2]], dim=-1).flatten(-2)
    else:
        quarter = torch.cat([-moving[..., dim // 2 :], moving[..., : dim // 2]], dim=-1)
    return torch.cat([moving * cos + quarter * sin, still], dim=-1)
