"""Which token of one prompt stands for which token of its twin, when their lengths differ.

1. The common ending is matched, then the common start, and then the rest by `difflib`.
2. A stretch that differs is matched from its end, so the last tokens of two names are twins.
3. The extra tokens of the longer stretch take the first token of the other. If the other prompt
   has no stretch there, they take the token before it.
"""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import takewhile

import numpy as np

from circuit_probe.inputs.prompts.batches import Ids


def align(clean: Ids, corrupt: Ids) -> tuple[Ids, Ids]:
    """Each clean position's twin in the corrupt prompt, and each corrupt one's in the clean."""
    stretches, n_matched = _stretches(clean.tolist(), corrupt.tolist())
    if len(clean) == len(corrupt) and n_matched <= (clean == corrupt).sum():
        return np.arange(len(clean)), np.arange(len(clean))  # Shifting would match no more.
    in_corrupt = [twin for own, other in stretches for twin in _twins(own, other)]
    in_clean = [twin for other, own in stretches for twin in _twins(own, other)]
    # The metric is read at the last token of each, so those are twins whatever they are.
    in_corrupt[-1], in_clean[-1] = len(corrupt) - 1, len(clean) - 1
    return np.array(in_corrupt), np.array(in_clean)


def shared_length(sequences: Sequence[Sequence[int] | Ids]) -> int:
    """How many tokens all of these start with."""
    columns = zip(*sequences, strict=False)
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, columns)))


def _stretches(one: list[int], other: list[int]) -> tuple[list[tuple[range, range]], int]:
    """Both prompts, cut into stretches that correspond; and how many tokens are the same."""
    ending = shared_length([one[::-1], other[::-1]])
    stop, other_stop = len(one) - ending, len(other) - ending
    start = shared_length([one[:stop], other[:other_stop]])
    middle = SequenceMatcher(None, one[start:stop], other[start:other_stop], autojunk=False)
    stretches = [(range(start), range(start))]
    for _, first, last, other_first, other_last in middle.get_opcodes():
        own = range(start + first, start + last)
        stretches.append((own, range(start + other_first, start + other_last)))
    stretches.append((range(stop, len(one)), range(other_stop, len(other))))
    return stretches, start + ending + sum(block.size for block in middle.get_matching_blocks())


def _twins(own: range, other: range) -> list[int]:
    earliest = other.start if other else max(other.start - 1, 0)
    return [max(other.stop - (own.stop - position), earliest) for position in own]
