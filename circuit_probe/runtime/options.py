"""The options that analyses share. Each is declared here, and they travel as one value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from circuit_probe.errors import check_choice, check_integer
from circuit_probe.hooks.precision import parse_dtype
from circuit_probe.prompts.repeats import Period

REPEATS = ("n_sequences", "seq_len", "period", "seed")
TEXT = ("prepend_bos", "truncate", "tokenizer")
COMPUTE = ("batch_size", "dtype")
TASK = ("prepend_bos", "tokenizer", *COMPUTE)


@dataclass(frozen=True)
class Options:
    n_sequences: int | None = None
    seq_len: int | None = None
    period: Period = None
    seed: int = 0
    prepend_bos: bool | None = None
    truncate: bool = False
    tokenizer: Any = None
    batch_size: int | None = None
    dtype: Any = "float32"

    def __post_init__(self) -> None:
        parse_dtype(self.dtype)
        check_integer("seed", self.seed, low=0)
        check_choice("prepend_bos", self.prepend_bos, (True, False, None))
        if self.batch_size is not None:
            check_integer("batch_size", self.batch_size)
