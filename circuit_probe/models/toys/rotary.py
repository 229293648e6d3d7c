"""Rotary positions, and which keys a query may see."""

from __future__ import annotations

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

CosineAndSine = tuple[Float[Tensor, "... rotary_dim"], Float[Tensor, "... rotary_dim"]]
"""The cosine and sine of each rotated coordinate's angle."""


def rotary_turn(
    positions: Int[Tensor, "..."], dim: int, base: float, adjacent: bool
) -> CosineAndSine:
    wavelength = base ** (torch.arange(dim // 2, device=positions.device) / (dim / 2))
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


def causal_mask(length: int, window: int | None, device: torch.device) -> Bool[Tensor, "query key"]:
    visible = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    return visible if window is None else visible.triu(1 - window)
