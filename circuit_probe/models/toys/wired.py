"""`wired-2l`: a model built by hand to hold one induction circuit, beside decoys.

    L0H0  previous-token head        L1H0  induction head, fed by L0H0
    L0H1  duplicate-token head       L1H1  looks 39 positions back

The other heads rest on BOS, as every head does when it has nothing to find. Only L0H0 and L1H0
write anything that is read.

A byte is coded by two one-hot digits, and so is a position. Two codes have a dot product of 2 if
they are equal, and of at most 1 otherwise. The position's digits are its remainders by 23 and 24,
so that going back a fixed distance is a linear map.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from circuit_probe.models.toys import WIRED
from circuit_probe.models.toys.byte_pairs import N_BYTE_TOKENS, train_tokenizer
from circuit_probe.models.toys.config import ModelConfig
from circuit_probe.models.toys.transformer import AttentionOnlyTransformer

DECOY_DISTANCE = 39

_MODULI = (23, 24)  # Coprime, so that 23 × 24 positions have different codes.
_N_CTX = 512
# The subspaces of the residual stream: this token, the previous one, the predicted one, the
# position, a flag on BOS, and one that nothing reads.
_WIDTHS = (32, 32, 32, sum(_MODULI), 1, 32)
_D_MODEL, _D_HEAD = sum(_WIDTHS), 80
_SHARPNESS = 24.0  # Multiplies scores, so that the best key takes nearly all the attention.
_CONFIDENCE = 10.0  # Multiplies logits, so that the copied token is nearly certain.

Subspace = Float[Tensor, "d_model width"]


@torch.no_grad()
def build_wired() -> AttentionOnlyTransformer:
    cfg = ModelConfig(
        n_layers=2,
        n_heads=4,
        d_model=_D_MODEL,
        d_head=_D_HEAD,
        n_ctx=_N_CTX,
        d_vocab=N_BYTE_TOKENS,
        normalization_type=None,
        positional_embedding_type="standard",
        bos_token_id=0,
        model_name=WIRED,
    )
    model = AttentionOnlyTransformer(cfg, train_tokenizer([], N_BYTE_TOKENS))
    token, previous, predicted, position, bos, unread = torch.eye(_D_MODEL).split(_WIDTHS, dim=1)

    byte = torch.arange(256)
    codes = torch.cat([F.one_hot(byte // 16), F.one_hot(byte % 16)], dim=1).float()
    places = torch.cat([F.one_hot(torch.arange(_N_CTX) % m) for m in _MODULI], dim=1).float()
    model.W_E.copy_(torch.cat([bos.T, codes @ token.T]))
    model.W_pos.copy_(places @ position.T)
    model.W_U[:, 1:] = _CONFIDENCE * predicted @ codes.T

    one = position.sum(1, keepdim=True) / 2  # Reads 1 at every position.

    def back(distance: int) -> Subspace:
        return position @ torch.block_diag(*(torch.eye(m).roll(-distance, 1) for m in _MODULI))

    def wire(
        layer: int, head: int, matches: list[tuple[Subspace, Subspace]], rest: float, ov: Tensor
    ) -> None:
        """The score is the sum of the (query, key) matches, and `rest` on BOS."""
        attn = model.blocks[layer].attn
        queries, keys = zip(*matches, (rest * one, bos), strict=True)
        W_Q, W_K = torch.cat(queries, dim=1), torch.cat(keys, dim=1)
        attn.W_Q[head, :, : W_Q.shape[1]] = W_Q * _SHARPNESS * math.sqrt(_D_HEAD)
        attn.W_K[head, :, : W_K.shape[1]] = W_K
        attn.W_V[head, :, :32], attn.W_O[head, :32] = token, ov.T

    wire(0, 0, [(back(1), position)], rest=0.5, ov=previous)
    # A copy scores at least 6 − 1, the query itself 6 − 2, and another token at most 3.
    wire(0, 1, [(3 * token, token), (-position, position)], rest=4.5, ov=unread)
    wire(1, 0, [(token, previous)], rest=1.5, ov=predicted)
    wire(1, 1, [(back(DECOY_DISTANCE), position)], rest=0.0, ov=unread)
    for layer, head in ((0, 2), (0, 3), (1, 2), (1, 3)):
        wire(layer, head, [], rest=1.0, ov=unread)
    return model
