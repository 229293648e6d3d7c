"""Linear algebra on low-rank products, which are never multiplied out."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.models.hooks.fast_kernels import product


def eigenvalue_positivity(matrices: Float[Tensor, "*batch n n"]) -> Float[Tensor, "*batch"]:
    """`Σλ / Σ|λ|`: 1 if every eigenvalue is positive, −1 if negative, NaN if all are zero."""
    flat = matrices.flatten(0, -3).cpu()
    # LAPACK takes small matrices one at a time, on one core.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        eigenvalues = torch.cat(list(pool.map(torch.linalg.eigvals, flat.split(16))))
    return (eigenvalues.real.sum(-1) / eigenvalues.abs().sum(-1)).view(matrices.shape[:-2])


def reduced(
    inner: Float[Tensor, "head d_model d_head"], outer: Float[Tensor, "head d_model d_head"]
) -> Float[Tensor, "head d_model rank"]:
    """A thin `R` with `‖X R‖ = ‖X inner outerᵀ‖` for every `X`, so norms need no full product."""
    return inner @ qr(outer, "r")[1].mT


def qr(matrices: Float[Tensor, "head m n"], mode: str = "reduced") -> tuple[Tensor, Tensor]:
    """`torch.linalg.qr`, done on the CPU since Apple's GPUs lack it. The matrices are thin."""
    orthogonal, triangular = torch.linalg.qr(matrices.cpu(), mode=mode)
    return orthogonal.to(matrices.device), triangular.to(matrices.device)


def gram(rows: Float[Tensor, "row d_model"]) -> Float[Tensor, "d_model d_model"]:
    """`rowsᵀ rows`. It is symmetric, so only the blocks on and above the diagonal are computed."""
    width = rows.shape[1]
    upper, size = rows.new_zeros(width, width), -(-width // 4)
    for start in range(0, width, size):
        upper[start : start + size, start:] = rows[:, start : start + size].T @ rows[:, start:]
    return upper.triu() + upper.triu(1).T


def frobenius(matrices: Float[Tensor, "*batch m n"]) -> Float[Tensor, "*batch"]:
    """The root of the sum of each matrix's squared entries."""
    return torch.linalg.vector_norm(matrices, dim=-1).square().sum(-1).sqrt()


def unit_norm(matrices: Float[Tensor, "head m n"]) -> Float[Tensor, "head m n"]:
    return matrices / frobenius(matrices)[:, None, None]


def all_products(
    left: Float[Tensor, "source d_model m"], right: Float[Tensor, "head d_model n"]
) -> Float[Tensor, "source head m n"]:
    """`leftᵀ right` for every pair, as one matrix product."""
    found = product(left.mT.flatten(0, 1), right.transpose(0, 1).flatten(1))
    return found.view(len(left), left.shape[2], len(right), -1).transpose(1, 2)
