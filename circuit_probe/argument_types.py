"""What the arguments that many public functions share may be, as an editor shows them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeAlias, Union

import numpy as np
import torch

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

TokenLike: TypeAlias = int | str
"""A token's id, or text that is one token."""

Chat: TypeAlias = Iterable[Mapping[str, object]]
"""Messages, each with a `role` and a `content`."""

PromptLike: TypeAlias = str | Iterable[int] | torch.Tensor | np.ndarray | Chat
"""One prompt: text, token ids, or a chat."""

PromptsLike: TypeAlias = PromptLike | Iterable[PromptLike] | Mapping[str, object] | os.PathLike[str]
"""One prompt or many, or what holds them: a table, a dataset, a tokenizer's output or a file."""

PositionLike: TypeAlias = int | str
"""A token's index, counting any BOS and negative from the end; or a name that the task gives."""

TokenizerLike: TypeAlias = Union["PreTrainedTokenizerBase", "Tokenizer", str, os.PathLike[str]]
"""A tokenizer, or its hub name or folder."""

DtypeLike: TypeAlias = str | torch.dtype
"""A floating-point type, such as `"float32"` or `torch.bfloat16`."""
