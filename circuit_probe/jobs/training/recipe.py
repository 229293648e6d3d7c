"""A run's settings, starting weights and optimiser, chosen so that induction heads form early."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuit_probe.errors import InputError, check_integer, check_number
from circuit_probe.models.toys.byte_pairs import N_BYTE_TOKENS
from circuit_probe.models.toys.config import ModelConfig
from circuit_probe.models.toys.transformer import AttentionOnlyTransformer

MAX_PARAMETERS = 10**9
"""This trainer is for toys. A larger size is more likely a typing mistake."""
MIN_CONTEXT = 24
"""The in-context score compares tenths of the context, and a repeat needs room."""
_OF_THE_MODEL = {each.name for each in fields(ModelConfig)}


@dataclass(frozen=True)
class Settings:
    """The arguments of `cp.train` that decide the weights. Resuming needs the same ones."""

    n_layers: int
    steps: int
    seed: int
    d_model: int
    n_heads: int
    d_head: int
    n_ctx: int
    vocab_size: int
    normalization_type: str | None
    positional_embedding_type: str
    repeat_share: float
    batch_size: int
    learning_rate: float
    checkpoint_every: int

    def __post_init__(self) -> None:
        for name in ("steps", "n_heads", "batch_size", "checkpoint_every"):
            check_integer(name, getattr(self, name))
        check_integer("seed", self.seed, 0, 2**32 - 1)
        check_integer("n_ctx", self.n_ctx, MIN_CONTEXT, 2**16)
        check_integer("vocab_size", self.vocab_size, N_BYTE_TOKENS, 2**20)
        check_number("repeat_share", self.repeat_share, 0, 1)
        check_number("learning_rate", self.learning_rate, 1e-9, 1)
        self.model_config(self.vocab_size)
        if (size := self._parameters(self.vocab_size)) > MAX_PARAMETERS:
            raise InputError(
                f"These sizes make {size:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
                "Lower n_layers, d_model, n_heads or d_head."
            )

    def least_bytes(self, d_vocab: int) -> int:
        """A lower bound on a step's memory: four of each weight, and all activations."""
        per_token = 3 * d_vocab + self.n_layers * (4 * self.n_heads * self.d_head + self.d_model)
        floats = 4 * self._parameters(d_vocab) + self.batch_size * self.n_ctx * per_token
        return min(4 * floats, 2**62)

    def _parameters(self, d_vocab: int) -> int:
        attention = 4 * self.n_layers * self.n_heads * self.d_head
        return self.d_model * (2 * d_vocab + self.n_ctx + attention)

    def model_config(self, d_vocab: int) -> ModelConfig:
        shared = {name: value for name, value in vars(self).items() if name in _OF_THE_MODEL}
        return ModelConfig(**shared, d_vocab=d_vocab, bos_token_id=0)


@torch.no_grad()
def initialize(model: AttentionOnlyTransformer, seed: int) -> None:
    cfg, generator = model.cfg, torch.Generator().manual_seed(seed)
    model.W_E.normal_(std=0.1, generator=generator)
    # With W_U along W_E, a head that passes a token on already raises that token's logit.
    model.W_U.copy_(model.W_E.T * 40 / cfg.d_model)
    if model.token_frequencies is not None:
        # Otherwise the first thing that heads learn is to stand in for this bias.
        unigrams = (0.75 * model.token_frequencies + 0.25 / cfg.d_vocab).log()
        model.b_U.copy_(unigrams - unigrams.mean())
    if cfg.positional_embedding_type != "rotary":
        # Shortformer positions are added to normalised tokens; standard ones, to raw tokens.
        shortformer = cfg.positional_embedding_type == "shortformer" and cfg.normalization_type
        model.W_pos.copy_(_sinusoids(cfg.n_ctx, cfg.d_model) * (1.5 if shortformer else 0.15))
    for block in model.blocks:
        for weight in (block.attn.W_Q, block.attn.W_K, block.attn.W_V, block.attn.W_O):
            weight.normal_(std=0.4 / math.sqrt(cfg.d_model), generator=generator)


def _sinusoids(n_ctx: int, d_model: int) -> Float[Tensor, "n_ctx d_model"]:
    """In these, "one position back" is a linear map, which a QK circuit can learn."""
    speeds = torch.logspace(math.log10(1.5), math.log10(0.008), (d_model + 1) // 2)
    angles = torch.arange(n_ctx)[:, None] * speeds
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :d_model]


def make_optimizer(model: AttentionOnlyTransformer) -> torch.optim.AdamW:
    # Decay keeps heads that have no job small, so that they read as idle.
    decayed = [p for name, p in model.named_parameters() if ".attn.W_" in name]
    others = [p for name, p in model.named_parameters() if ".attn.W_" not in name]
    groups = [{"params": decayed, "weight_decay": 0.05}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)


def take_step(
    model: AttentionOnlyTransformer,
    optimizer: torch.optim.Optimizer,
    tokens: Int[Tensor, "batch pos"],
    step: int,
    settings: Settings,
) -> None:
    """Step number `step`, from 1. The rate warms up, holds, and falls over the last third."""
    warm_up = step / min(100, max(1, settings.steps // 10))
    cool_down = 3 * (settings.steps - step + 1) / settings.steps
    for group in optimizer.param_groups:
        group["lr"] = settings.learning_rate * min(1, warm_up, cool_down)
    optimizer.zero_grad()
    loss = model(tokens, return_type="loss")
    if not loss.isfinite():
        raise InputError(
            f"The loss is {loss.item()} at step {step}. Lower learning_rate, and train in a new "
            "folder."
        )
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
