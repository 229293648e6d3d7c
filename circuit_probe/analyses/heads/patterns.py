"""The pass that records attention patterns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.heads.recorder import Recorder
from circuit_probe.engine.pass_protocol import AttentionView, Start
from circuit_probe.errors import InputError, check_integer, check_number
from circuit_probe.inputs.prompts.positions import roles_of_ids
from circuit_probe.labels import Head, HeadLike, HeadsLike, by_layer, parse_head, parse_heads
from circuit_probe.tables import head_columns, make_table

if TYPE_CHECKING:
    from circuit_probe.views.pages.page_data import RecordedPatterns

_BYTES_PER_ROW = 96
"""Of `table()`: about twelve columns of eight bytes."""
_NOTEBOOK_BYTES = 5_500_000
"""The most that a notebook's cell is given to show. Prompts past that are left out."""


class Patterns(Recorder):
    """A pass that records attention patterns, on the CPU and without padding.

    Give it to `cp.attach` or `cp.run`. In a notebook it shows itself as a viewer.

    Args:
        heads: The heads to record. All, if left out.
        value_weighted: Multiply each weight by the norm of its key's value vector, which shows
            how much is really moved.
        max_bytes: Patterns that would take more memory than this are refused.

    Example:
        >>> patterns = cp.Patterns("L0H0")
        >>> cp.run("wired-2l", "abc", patterns)
        >>> patterns.tokens()[1:]
        ['a', 'b', 'c']
        >>> patterns.matrix("L0H0").argmax(1).tolist()  # Each looks at the token before it.
        [0, 0, 1, 2]
        >>> len(patterns.table(top_k=1))
        4
        >>> patterns.reset()
    """

    def __init__(
        self,
        heads: HeadsLike | None = None,
        *,
        value_weighted: bool = False,
        max_bytes: float = 2**31,
    ) -> None:
        self._chosen = None if heads is None else parse_heads(heads)
        self.layers = None if self._chosen is None else list(by_layer(self._chosen))
        self._value_weighted = value_weighted
        self._max_bytes = check_number("max_bytes", max_bytes, 1, float("inf"))
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._patterns: dict[tuple[int, Head], Float[Tensor, "query key"]] = {}
        self._value_norms: dict[tuple[int, Head], Float[Tensor, "key"]] = {}
        self._bytes = 0

    def on_start(self, start: Start) -> None:
        self._heads = sorted(start.heads(self._chosen))
        super().on_start(start)
        if start.prompts is not None:
            self._check_room([len(ids) for ids in start.prompts.ids])

    def on_attention(self, view: AttentionView) -> None:
        lengths = view.mask.sum(1).tolist()
        if view.layer == self._heads[0].layer:
            self._check_room(lengths)
        heads = by_layer(self._heads)[view.layer]
        patterns, norms = view.pattern(heads).cpu(), view.values(heads).norm(dim=-1).cpu()
        for row, number in enumerate(self._admit(view).tolist()):
            real = view.mask[row].cpu()
            for index, head in enumerate(heads):
                key = (number, Head(view.layer, head))
                self._patterns[key] = patterns[row, index][real][:, real]
                self._value_norms[key] = norms[row, index][real]
        self._bytes += 4 * len(heads) * sum(length**2 for length in lengths)

    def matrix(self, head: HeadLike, prompt: int = 0) -> Float[Tensor, "query key"]:
        """One head's pattern on one prompt.

        Args:
            head: A recorded head.
            prompt: The prompt's number, in the order given.

        Returns:
            The attention from each query, a row, to each key, a column.
        """
        key = (check_integer("prompt", prompt, 0, self._numbers()[-1]), parse_head(head))
        if key not in self._patterns:
            raise InputError(
                f"{key[1].label} was not recorded on prompt {prompt}. Name it in Patterns(heads=)."
            )
        return self._patterns[key] * (self._value_norms[key] if self._value_weighted else 1)

    def tokens(self, prompt: int = 0) -> list[str]:
        """A prompt's tokens.

        Args:
            prompt: The prompt's number, in the order given.

        Returns:
            The labels of both axes of `matrix`, with any BOS.
        """
        if check_integer("prompt", prompt, 0, self._numbers()[-1]) not in self._seen:
            raise InputError(f"Prompt {prompt} was not recorded: its forward pass stopped early.")
        return self._vocabulary.strings(self._seen[prompt].ids.tolist())

    def table(self, top_k: int | None = None) -> pd.DataFrame:
        """Every recorded pattern, as one long table.

        Args:
            top_k: Keep only this many keys for each query, strongest first.

        Returns:
            A row for each query and each key up to it: `prompt_index`, `layer`, `head`, `label`,
            `query_pos`, `key_pos`, `query_token`, `key_token` and `attention`. Chats add
            `query_role` and `key_role`.
        """
        numbers = self._numbers()
        most = np.inf if top_k is None else check_integer("top_k", top_k)
        keys = sorted(self._patterns)
        lengths = [len(self._seen[number].ids) for number, _ in keys]
        sizes = [int(np.minimum(np.arange(1, length + 1), most).sum()) for length in lengths]
        self._refuse_above_cap(sum(sizes) * _BYTES_PER_ROW, "This table", "Pass top_k=")

        cells = [_cells(self.matrix(head, number), top_k) for number, head in keys]
        query, key, attention = (np.concatenate(part) for part in zip(*cells, strict=True))
        owner = np.repeat([number for number, _ in keys], sizes)
        columns: dict[str, Any] = {"prompt_index": owner}
        for name, values in head_columns(head for _, head in keys).items():
            columns[name] = values.repeat(sizes)
        columns |= {"query_pos": query, "key_pos": key}

        seen = [self._seen[number] for number in numbers]
        ids = np.concatenate([each.ids for each in seen]).astype(np.int64)
        by_token = {
            "token": np.array(self._vocabulary.strings(ids.tolist()), object),
            "token_id": ids,
        }
        # The user's own forward passes give only ids, in which the template's markers show.
        chats = [each.roles for each in seen if each.roles]
        chats = chats or roles_of_ids([each.ids for each in seen], self._vocabulary) or []
        if len(chats) == len(seen):
            by_token["role"] = np.array([role for each in chats for role in each.names()], object)
        start = np.cumsum([0, *(len(each.ids) for each in seen)])[np.searchsorted(numbers, owner)]
        for side, at in (("query", start + query), ("key", start + key)):
            columns |= {f"{side}_{name}": values[at] for name, values in by_token.items()}
        attrs = self._described(value_weighted=self._value_weighted)
        return make_table(columns | {"attention": attention}, attrs)

    def _repr_html_(self) -> str | None:
        from circuit_probe.views.pages.page_data import RecordedPatterns
        from circuit_probe.views.pages.pages import patterns_frame

        if not self._seen:
            return None
        shown, room = [], _NOTEBOOK_BYTES
        for number in self._numbers():
            size = RecordedPatterns.size(len(self._seen[number].ids), len(self._heads))
            if size <= room:
                shown.append(self._recording(number))
                room -= size
        return patterns_frame(shown, len(self._seen), self._value_weighted)

    def _recording(self, number: int) -> RecordedPatterns:
        from circuit_probe.views.pages.page_data import RecordedPatterns

        heads = [head for head in self._heads if (number, head) in self._patterns]
        return RecordedPatterns(
            self._prompt_texts([number])[0],
            self._vocabulary.strings_in_context(self._seen[number].ids.tolist()),
            self.tokens(number),
            {head.label: self._patterns[number, head].numpy() for head in heads},
            {head.label: self._value_norms[number, head].numpy() for head in heads},
            number,
        )

    def _check_room(self, lengths: list[int]) -> None:
        needed = self._bytes + 4 * len(self._heads) * sum(length**2 for length in lengths)
        self._refuse_above_cap(needed, "These patterns", "Use fewer or shorter prompts")

    def _refuse_above_cap(self, needed: int, what: str, remedy: str) -> None:
        if needed > self._max_bytes:
            raise InputError(
                f"{what} would take {needed / 2**30:.3g} GiB ({needed:,} bytes), and max_bytes is "
                f"{self._max_bytes:,.0f}. {remedy}, narrow heads=, or raise max_bytes."
            )


def _cells(matrix: Float[Tensor, "query key"], top_k: int | None) -> list[np.ndarray]:
    """The query, the key and the weight of each of the table's rows."""
    n = len(matrix)
    if top_k is None:
        query, key = torch.tril_indices(n, n)
    else:
        future = torch.ones(n, n, dtype=torch.bool).triu(1)
        best = matrix.masked_fill(future, -torch.inf).topk(min(top_k, n)).indices
        query, rank = (best <= torch.arange(n)[:, None]).nonzero(as_tuple=True)
        key = best[query, rank]
    return [query.numpy(), key.numpy(), matrix[query, key].numpy()]
