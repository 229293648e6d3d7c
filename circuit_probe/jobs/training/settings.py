"""What defines a training run."""

from __future__ import annotations

from dataclasses import dataclass

from circuit_probe.errors import InputError, check_integer, check_number
from circuit_probe.models.toys.byte_pairs import N_BYTE_TOKENS
from circuit_probe.models.toys.config import ModelConfig

MAX_PARAMETERS = 10**9
"""This trainer is for toys. A larger size is more likely a typing mistake."""
MIN_CONTEXT = 24
"""The in-context score compares tenths of the context, and a repeat needs room."""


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
        return ModelConfig(
            n_layers=self.n_layers,
            d_model=self.d_model,
            n_heads=self.n_heads,
            d_head=self.d_head,
            n_ctx=self.n_ctx,
            d_vocab=d_vocab,
            normalization_type=self.normalization_type,
            positional_embedding_type=self.positional_embedding_type,
            bos_token_id=0,
        )
