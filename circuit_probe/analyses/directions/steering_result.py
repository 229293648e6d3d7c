"""The result of `cp.find_steering`, which tells its finding in words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from circuit_probe.analyses.results import Result, counted, two_places
from circuit_probe.analyses.steering.edit import Edit
from circuit_probe.errors import InputError

_SHOWN = 3
"""How many replies the account quotes."""
_MEASURES = ("shift", "shift_sem", "surprise", "repetition", "fluent")


@dataclass(repr=False, eq=False)
class Steering(Result):
    """The layer and strength that `cp.find_steering` chose. Print it for the finding in words.

    `shift` places a reply between the second set's own replies (0) and the first's (1). `surprise`
    is the unedited model's median loss on a reply's tokens, and `repetition` the share of its token
    pairs that came before. Replies are `fluent` if neither is much higher than with no edit.

    Attributes:
        trials: Those figures for each `layer` and `strength`, and which was `chosen`.
        checks: The same on prompts that played no part in the choice, by `condition`: `no_edit`,
            the chosen `edit`, and a `random` vector of its length. `side_effect` is the mean KL
            divergence on unrelated text that is edited throughout.
        replies: Each of those prompts, with its reply as `text`, `text_edited` and `text_random`.
        vectors: Each layer's `vector` at strength 1.
        why_none: Why no edit was found, if none was.

    Example:
        >>> cues = "cdefghijklmn"
        >>> sets = {"a": [f"{x}aaa" for x in cues], "b": [f"{x}bbb" for x in cues]}
        >>> steering = cp.find_steering("wired-2l", sets, max_new_tokens=4)
        >>> steering.found, steering.sentences()[0]
        (False, "No edit was found that steers wired-2l from 'b' towards 'a'.")
        >>> steering.write_to("steering.json")
    """

    kind: ClassVar[str] = "steering"
    columns: ClassVar[Mapping[str, Sequence[str]]] = {
        "trials": ("label", "layer", "strength", *_MEASURES, "chosen"),
        "checks": ("condition", *_MEASURES, "side_effect"),
        "replies": ("prompt_index", "prompt", "text", "text_edited", "text_random"),
        "vectors": ("label", "layer", "vector"),
    }

    trials: pd.DataFrame
    checks: pd.DataFrame
    replies: pd.DataFrame
    vectors: pd.DataFrame
    why_none: str = ""

    @property
    def found(self) -> bool:
        """Whether a fluent trial beat the random vector. If not, `why_none` says why."""
        return not self.why_none

    @property
    def edit(self) -> Edit:
        """The chosen edit, for `cp.generate` or `cp.edited`. It is refused if none was found."""
        if not self.found:
            raise InputError(f"No edit was found. {self.why_none} To try your own, see .vectors.")
        chosen = self.trials[self.trials["chosen"]].iloc[0]
        vector = np.array(self.vectors.set_index("label")["vector"][chosen["label"]], np.float32)
        return Edit(chosen["label"], add=chosen["strength"] * vector, positions="generated")

    def sentences(self) -> list[str]:
        """Tell the finding, as printing does.

        Returns:
            The headline, its checks, and a few replies.
        """
        first, second = self.attrs["settings"]["sets"]
        way = f"{self.attrs['model']} from {second!r} towards {first!r}"
        if not self.found:
            return [f"No edit was found that steers {way}.", self.why_none]
        chosen = self.trials[self.trials["chosen"]].iloc[0]
        plain, edit, random = self.checks.to_dict("records")
        return [
            f"The vector at {chosen['label']}, at strength {chosen['strength']:g}, steers {way}: "
            f"replies shift by {two_places(edit['shift'], edit['shift_sem'])} of the way, on "
            f"{counted(len(self.replies), 'held-out prompt')}.",
            f"A random vector of that length shifts them by {two_places(random['shift'])}.",
            f"Surprise goes from {plain['surprise']:.2f} to {edit['surprise']:.2f}, and repetition "
            f"from {plain['repetition']:.2f} to {edit['repetition']:.2f}"
            + (
                "." if edit["fluent"] else ", which on these prompts is past what counts as fluent."
            ),
            f"On unrelated text, all edited, the KL divergence is {edit['side_effect']:.2f}.",
            f"It was chosen from {counted(self.trials['fluent'].sum(), 'fluent trial')}, "
            f"out of {len(self.trials)}.",
            *(
                f"After {_ending(row.prompt)!r}: {row.text_edited!r}, in place of {row.text!r}."
                for row in self.replies[:_SHOWN].itertuples()
            ),
        ]


def _ending(prompt: str) -> str:
    return prompt if len(prompt) <= 80 else f"…{prompt[-80:]}"
