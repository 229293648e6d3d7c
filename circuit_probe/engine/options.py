"""The keyword options that many analyses share. Each is declared and explained once, here.

A public function names its set as `**options: Unpack[RunOptions]`, which an editor and a type
checker expand. At run time they travel together, as one `Options`. The command makes its flags from
this file, which therefore imports neither torch nor pandas.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from typing_extensions import TypedDict

from circuit_probe.errors import check_choice, check_integer

if TYPE_CHECKING:
    from circuit_probe.argument_types import DtypeLike, TokenizerLike
    from circuit_probe.inputs.prompts.repeats import Period

MEANINGS = {
    "n_sequences": "How many sequences of random repeats to draw. 32 if left out.",
    "seq_len": "Their length in tokens, with any BOS. 101 if left out, or less in a short context.",
    "period": "The length of the block that is repeated, or an inclusive range to draw it from.",
    "seed": "Fixes every random draw.",
    "prepend_bos": "Whether text starts with a BOS token. `None` follows the model and tokenizer.",
    "truncate": "Cut a prompt that is longer than the model's context, instead of refusing it.",
    "tokenizer": "A tokenizer, or its name or folder, for a model that has none of its own.",
    "chat_template_kwargs": 'Options of the chat template, such as `{"enable_thinking": False}`.',
    "batch_size": "The most prompts in one forward pass. `None` chooses by the device.",
    "dtype": (
        'The type to compute in; the weights are cast as they are used. `"auto"` loads a named '
        "model in its stored type, and computes in float32."
    ),
}
"""What `help()` says of each option."""


@dataclass(frozen=True)
class Options:
    """Every shared option, with its default."""

    n_sequences: int | None = None
    seq_len: int | None = None
    period: Period = None
    seed: int = 0
    prepend_bos: bool | None = None
    truncate: bool = False
    tokenizer: TokenizerLike | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    batch_size: int | None = None
    dtype: DtypeLike = "float32"

    def __post_init__(self) -> None:
        from circuit_probe.models.hooks.precision import parse_dtype

        parse_dtype(self.dtype)
        check_integer("seed", self.seed, low=0)
        check_choice("prepend_bos", self.prepend_bos, (True, False, None))
        check_choice("truncate", self.truncate, (True, False))
        if self.batch_size is not None:
            check_integer("batch_size", self.batch_size)


class _Seed(TypedDict, total=False):
    seed: int


class _Repeats(_Seed, total=False):
    seq_len: int | None
    period: Period


class _Tokenizer(TypedDict, total=False):
    tokenizer: TokenizerLike | None


class TokenizingOptions(_Tokenizer, total=False):
    """For a call that only turns text into ids."""

    prepend_bos: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


class WeightOptions(TypedDict, total=False):
    """For a call that reads the weights."""

    dtype: DtypeLike


class TokenTableOptions(_Tokenizer, WeightOptions):
    """For a call that reads the weights, and names tokens in its table."""


class PromptOptions(TokenizingOptions, WeightOptions, total=False):
    """For a call that runs one prompt."""

    truncate: bool


class TaskOptions(TokenizingOptions, WeightOptions, total=False):
    """For a call that runs a task's pairs."""

    batch_size: int | None


class RunOptions(PromptOptions, TaskOptions):
    """For a call that runs many prompts."""


class SeededPromptOptions(_Seed, PromptOptions):
    """`PromptOptions`, for a call that also draws something at random."""


class SeededTaskOptions(_Seed, TaskOptions):
    """`TaskOptions`, for a call that also draws something at random."""


class SeededRunOptions(_Seed, RunOptions):
    """`RunOptions`, for a call that also draws something at random."""


class RepeatOptions(_Repeats, TokenizingOptions):
    """For a call that draws random repeats, and runs nothing."""


class InductionOptions(_Repeats, TaskOptions):
    """For a call that runs only random repeats."""


class ScoringOptions(_Repeats, RunOptions, total=False):
    """For a call that runs the user's prompts, or else random repeats. It has every option."""

    n_sequences: int | None
