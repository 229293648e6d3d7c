"""Who wrote each token of a chat: one of its messages, or the template around them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from circuit_probe.errors import InputError


class Message(NamedTuple):
    """The tokens of one message's text run from `start` to just before `stop`."""

    role: str
    start: int
    stop: int


@dataclass(frozen=True)
class Roles:
    """Where a chat's messages lie among its tokens. Every other token is the template's."""

    n_tokens: int
    messages: tuple[Message, ...]
    problem: str | None = None
    """Why the messages cannot be located, if they cannot. Their starts and stops are then 0."""

    def names(self) -> list[str | None]:
        """Each token's role, for a table's column. All are missing if there is a `problem`."""
        names: list[str | None] = [None if self.problem else "template"] * self.n_tokens
        for role, start, stop in self.messages:
            names[start:stop] = [role] * (stop - start)
        return names

    def require(self, where: str = "The chat") -> None:
        """Refuse to go on if the messages could not be located. `where` names the chat."""
        if self.problem:
            raise InputError(f"{where} has no roles, since {self.problem}")

    def counted(self, where: str = "The chat") -> Bool[np.ndarray, "pos"]:
        """The tokens whose loss is averaged: the assistant's, or all if it has no message."""
        replies = [message for message in self.messages if message.role == "assistant"]
        if not replies:
            return np.ones(self.n_tokens, dtype=bool)
        self.require(where)
        return np.array(self.names()) == "assistant"

    def cut(self, n_tokens: int | None) -> Roles:
        """The roles of the chat's first tokens."""
        n = min(self.n_tokens, n_tokens or self.n_tokens)
        kept = (Message(role, min(start, n), min(stop, n)) for role, start, stop in self.messages)
        return replace(self, n_tokens=n, messages=tuple(kept))

    def with_reply(self, n_tokens: int) -> Roles:
        """The roles once the assistant has written so many more tokens."""
        messages, end = list(self.messages), self.n_tokens
        start = messages.pop().start if messages[-1].role == "assistant" else end
        span = (0, 0) if self.problem else (start, end + n_tokens)
        messages.append(Message("assistant", *span))
        return replace(self, n_tokens=end + n_tokens, messages=tuple(messages))
