"""The classic `HookedTransformer` methods that turn text into tokens and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from circuit_probe.errors import check_choice
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.models.toys.config import ModelConfig


class TextMethods:
    cfg: ModelConfig
    tokenizer: Any

    @property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.cfg.d_vocab, self.tokenizer, self.cfg.bos_token_id)

    def to_tokens(
        self,
        input: str | Sequence[str],
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        move_to_device: bool = True,
        truncate: bool = False,
    ) -> Int[Tensor, "batch pos"]:
        """Turn text into token ids.

        Args:
            input: A text, or a list of texts.
            prepend_bos, padding_side: As in `forward`.
            move_to_device: Put the ids on the model's device.
            truncate: Cut text that is longer than the context, which the model would refuse.

        Returns:
            The ids `[batch, pos]`, padded to one length.
        """
        tokens, _ = self._padded(input, prepend_bos, padding_side, truncate)
        return tokens.to(self.cfg.device) if move_to_device else tokens

    def to_str_tokens(self, input: Any, prepend_bos: bool | None = None) -> list[Any]:
        """Split text, or ids, into the text of each token.

        Args:
            input: A text or some ids, or a list of either.
            prepend_bos: As in `forward`.

        Returns:
            A list of strings, or one such list for each prompt.
        """
        if isinstance(input, str):
            input = self.to_tokens(input, prepend_bos)
        elif isinstance(input, list) and input and not isinstance(input[0], int):
            return [self.to_str_tokens(item, prepend_bos) for item in input]
        ids = torch.atleast_1d(torch.as_tensor(input).squeeze())
        if ids.ndim > 1:
            return [self.to_str_tokens(row) for row in ids]
        return self._vocabulary.strings(ids.tolist())

    def to_single_token(self, string: str) -> int:
        """Look up one token.

        Args:
            string: Text that is exactly one token.

        Returns:
            Its id.
        """
        return self._vocabulary.single_id(string)

    def to_single_str_token(self, int_token: int) -> str:
        """Look up one id.

        Args:
            int_token: The id.

        Returns:
            Its token's text.
        """
        return self._vocabulary.strings([int_token])[0]

    def to_string(self, tokens: Any) -> str | list[str]:
        """Turn ids back into text.

        Args:
            tokens: Ids `[pos]` or `[batch, pos]`.

        Returns:
            One string, or one for each row.
        """
        ids = torch.atleast_1d(torch.as_tensor(tokens))
        if ids.ndim == 2:
            return [self._vocabulary.text(row) for row in ids.tolist()]
        return self._vocabulary.text(ids.tolist())

    def _padded(
        self, text: str | Sequence[str], prepend_bos: bool | None, side: str | None, truncate: bool
    ) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
        vocabulary = self._vocabulary
        prepend_bos = self.cfg.default_prepend_bos if prepend_bos is None else prepend_bos
        rows = vocabulary.encode([text] if isinstance(text, str) else text, prepend_bos=prepend_bos)
        side = side or self.tokenizer.padding_side
        check_choice("padding_side", side, ("left", "right"))
        width = max(map(len, rows))
        width = min(width, self.cfg.n_ctx) if truncate else width
        tokens = torch.full((len(rows), width), vocabulary.pad_id or 0)
        mask = torch.zeros_like(tokens, dtype=torch.bool)
        for index, row in enumerate(rows):
            row = row[:width]
            place = slice(len(row)) if side == "right" else slice(width - len(row), None)
            tokens[index, place], mask[index, place] = torch.tensor(row, dtype=torch.long), True
        return tokens, mask
