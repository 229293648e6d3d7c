"""Following the calls that a user's own script makes: forward passes, `generate`, and backward.

Each forward pass becomes a `UserPass`, whose `rows` say which token each column is. That needs
three things, which are gathered here as the model's modules are entered:

1. how many columns its key-value cache already holds;
2. which columns are padding; and
3. its prompt: the input of `generate`, or of the last call that had no cache.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor, nn

from circuit_probe.engine.row_positions import PromptRows, RowPositions
from circuit_probe.engine.sites import Args, Kwargs, Site
from circuit_probe.errors import InputError
from circuit_probe.models.adapters.base import Call, CallReader
from circuit_probe.models.hooks.changes import Forward, this_thread

_REMEMBERED_PASSES = 4096
"""How many forward passes can wait for gradient checkpointing to run parts of them again."""


@dataclass(eq=False)
class Generation:
    """One call of `generate`."""

    tokens: Int[Tensor, "prompt column"] | None = None
    mask: Tensor | None = None
    """Both are as `generate` was given them, if it was."""
    beams: bool = False
    ends: Collection[int] = ()
    """The tokens that end a text. What follows one in a batch is padding."""
    stopped: list[Bool[Tensor, "row"]] = field(default_factory=list)
    """After each step, the rows that transformers' stopping criteria held to have ended."""
    n_generated: int | None = None
    """How many columns it added, once it has returned."""
    next_mask: Tensor | None = None
    """The coming step's mask, before a static cache has it turned into four dimensions."""
    embedded: list[Tensor] = field(default_factory=list)
    """Ids that were embedded between forward passes, as a `HookedTransformer` does."""
    first: UserPass | None = None
    caller: Literal["generate", "cp.generate"] = "generate"

    def n_run(self, row: int) -> int | None:
        """How many generated tokens of a row were run as its text. The last one never is."""
        # One row stops the whole call, and there the criteria may also be tried on mere guesses.
        if self.stopped and len(self.stopped[0]) > 1:
            for step, stopped in enumerate(self.stopped):
                if stopped[row]:
                    return step
        return self.n_generated and self.n_generated - 1


@dataclass(eq=False)
class UserPass:
    """What is known of one forward pass. Its `rows` are worked out only if they are needed."""

    generation: Generation | None = None
    tokens: Tensor | None = None
    position_ids: Tensor | None = None
    masks: list[object] = field(default_factory=list)
    """The attention masks that its modules were given, outermost first."""
    size: tuple[int, int] | None = None
    """Its rows, and its new columns."""
    cached: int | Tensor = 0
    """Its cached columns. A static cache counts them on the device."""
    start: UserPass | None = None
    """With a cache, the pass that began it, if that was seen."""
    fired: set[Site] = field(default_factory=set)
    streams: dict[int, Tensor] = field(default_factory=dict)
    """By layer, the edited stream that entered it, until the model returns."""
    unfollowable: str = ""
    """Why its positions cannot be known."""

    def learn(self, call: Call) -> None:
        """The outermost module that knows something is believed."""
        if self.tokens is None and call.tokens is not None:
            self.tokens = call.tokens
            self.size = (call.tokens.shape[0], call.tokens.shape[-1])
        if self.position_ids is None:
            self.position_ids = call.position_ids
        if call.mask is not None:
            self.masks.append(call.mask)

    @cached_property
    def rows(self) -> RowPositions:
        if self.unfollowable or self.size is None:
            cause = self.unfollowable or "It did not go through the model's layers"
            raise InputError(f"The positions of this forward pass cannot be known. {cause}.")
        n_new, prompt = self.size[1], self._prompt()
        real = self._real(int(self.cached) + n_new, prompt)
        if self.generation is None and not int(self.cached):
            if _is_packed(self.position_ids, real):
                raise InputError(
                    "The position_ids of this forward pass start again within a row, so it holds "
                    "several prompts. Give each prompt a row of its own."
                )
            prompt = PromptRows(real, self.tokens, has_mask=bool(self.masks), caller="user")
        return RowPositions(real, n_new, self._new_tokens(real.shape[1]), prompt)

    def _prompt(self) -> PromptRows | None:
        """Of a pass in `generate`, or of one that continues a cache."""
        generation = self.generation
        if generation is None:
            prompt = self.start.rows.known_prompt if self.start and int(self.cached) else None
            return prompt if prompt is not None and self._has_rows_of(prompt) else None
        assert generation.first is not None and self.size is not None
        if generation.first is not self:
            return self._continuing(generation.first.rows.prompt)
        n_rows, width = self.size[0], int(self.cached) + self.size[1]
        given = [x for x in (generation.mask, generation.tokens) if x is not None]
        width = given[0].shape[1] if given else width
        tokens = self._new_tokens(width) if generation.tokens is None else generation.tokens
        real = self._real(width, None, generation.mask)
        copies = n_rows // len(given[0]) if given else 1
        tokens = None if tokens is None or tokens.shape[1] != width else _for_beams(tokens, n_rows)
        has_mask = generation.mask is not None
        return PromptRows(real, tokens, copies=copies, has_mask=has_mask, caller=generation.caller)

    def _has_rows_of(self, prompt: PromptRows) -> bool:
        """False if the user has since dropped, repeated or reordered the rows of its cache."""
        assert self.size is not None
        if self.size[0] != len(prompt.real):
            return False
        width = min(prompt.real.shape[1], int(self.cached))
        return self._real(width, prompt).equal(prompt.real[:, :width])

    def _continuing(self, prompt: PromptRows) -> PromptRows:
        """Without a cache, each step of `generate` must run the prompt again, and more."""
        assert self.size is not None
        same = self.size[0] == len(prompt.real)
        if same and not int(self.cached) and self.tokens is not None and prompt.tokens is not None:
            start = self.tokens[:, : prompt.tokens.shape[1]]
            same = start.equal(prompt.tokens.to(start))
        if not same:
            raise InputError(
                "Inside generate, the model was run on something that does not start with the "
                "prompt, as when the context is cropped or guidance is on. Positions would shift."
            )
        return prompt

    def _real(
        self, width: int, prompt: PromptRows | None, fallback: Tensor | None = None
    ) -> Bool[Tensor, "batch column"]:
        assert self.size is not None
        for mask in (*self.masks, fallback):
            if isinstance(mask, Tensor) and mask.ndim <= 2 and mask.shape[-1] >= width:
                return _for_beams(torch.atleast_2d(mask)[:, :width] != 0, self.size[0])
        if prompt is not None:
            return F.pad(prompt.real, (0, width - prompt.real.shape[1]), value=True)
        if self.masks and self.generation is None:
            raise InputError(
                "The attention_mask of this forward pass is not [batch, pos], so its padding "
                "cannot be told from its tokens. Pass one that is."
            )
        device = None if self.tokens is None else self.tokens.device
        return torch.ones(self.size[0], width, dtype=torch.bool, device=device)

    def _new_tokens(self, width: int) -> Tensor | None:
        if self.tokens is not None or not (self.generation and self.generation.embedded):
            return self.tokens
        assert self.size is not None
        so_far = torch.cat(self.generation.embedded, dim=1)[:, :width]
        return so_far[:, -self.size[1] :] if so_far.shape == (self.size[0], width) else None


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.inside: list[nn.Module] = []
        self.last = UserPass()
        self.generation: Generation | None = None


class UserCalls:
    """Follows one model. Its methods go around the model's own, as `Changes.wrap` takes them."""

    def __init__(self) -> None:
        self._thread = _ThisThread()
        self._latest = UserPass()
        self._starts: dict[int, UserPass] = {}
        """By the id of a live cache, the pass that began it."""
        self._with_graphs: deque[tuple[int, UserPass]] = deque(maxlen=_REMEMBERED_PASSES)
        """The passes that build a graph, newest first, each with its first node's number."""

    @property
    def last(self) -> UserPass:
        """This thread's latest forward pass, even if it has ended."""
        return self._thread.last

    @property
    def current(self) -> UserPass:
        """The forward pass that this code is running in.

        Gradient checkpointing runs layers again during the backward pass, perhaps on another thread
        and after other forward passes. Autograd numbers its nodes in the order in which they are
        made, so the node that is being differentiated tells which pass is being repeated.
        """
        if self._thread.inside:
            return self._thread.last
        if (node := torch._C._current_autograd_node()) is None:
            return UserPass()
        made_by = (each for first, each in list(self._with_graphs) if first <= node._sequence_nr())
        return next(made_by, UserPass())

    def enter(
        self, module: nn.Module, reader: CallReader, forward: Forward, args: Args, kwargs: Kwargs
    ) -> Any:
        """Around a module through which forward passes go. The outermost one starts a pass."""
        if this_thread.own_run:
            return forward(*args, **kwargs)
        state = self._thread
        outer_pass, outer_modules = state.last, state.inside
        nested = module in outer_modules  # A user's hook is running the model again.
        starts = nested or not outer_modules
        if starts and in_backward() and not nested:
            state.last = self.current  # The whole model is being repeated.
        elif starts:
            state.last = self._begin(
                None if nested else state.generation, (*args, *kwargs.values())
            )
        this_pass = state.last
        this_pass.learn(reader(args, kwargs))
        try:
            state.inside = [module] if nested else [*outer_modules, module]
            result = forward(*args, **kwargs)
        finally:
            state.inside = outer_modules
            if nested:
                state.last = outer_pass
                self._note_graph(outer_pass)
        self._note_cache(getattr(result, "past_key_values", None), this_pass)
        return result

    def embed(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        """Around the embedding, which is where the ids of any kind of model are seen."""
        tokens, state = next(iter((*args, *kwargs.values())), None), self._thread
        if isinstance(tokens, Tensor) and tokens.ndim == 2 and not this_thread.own_run:
            if state.inside:
                state.last.learn(Call(tokens=tokens))
            elif state.generation is not None:
                state.generation.embedded.append(tokens)
        return forward(*args, **kwargs)

    def note_stream(self, stream: Tensor | None) -> None:
        """A layer's input shows the size of a pass that was given no ids."""
        this_pass = self.current
        if this_pass.size is None and stream is not None and stream.ndim == 3:
            this_pass.size = (stream.shape[0], stream.shape[1])

    def generate(
        self,
        owner: nn.Module,
        reader: CallReader | None,
        forward: Forward,
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        """Around a model's own `generate`."""
        given = next(iter(args), next((kwargs[k] for k in _INPUT_NAMES if k in kwargs), None))
        is_ids = isinstance(given, Tensor) and given.ndim == 2 and not given.is_floating_point()
        mask = kwargs.get("attention_mask")
        if mask is None and reader is not None and isinstance(given, list):
            named = {k: v for k, v in kwargs.items() if k in ("prepend_bos", "padding_side")}
            mask = reader((given,), named).mask
        ends = kwargs.get("eos_token_id")
        if ends is None and kwargs.get("stop_at_eos", True):  # As in TransformerLens.
            ends = getattr(getattr(owner, "tokenizer", None), "eos_token_id", None)
        beams = (kwargs.get("num_beams") or 1) > 1
        generation = Generation(given if is_ids else None, mask, beams, _listed(ends))
        with self.generating(generation):
            result = forward(*args, **kwargs)
        texts = getattr(result, "sequences", result)
        if generation.tokens is not None and isinstance(texts, Tensor):
            generation.n_generated = texts.shape[1] - generation.tokens.shape[1]
        return result

    @contextmanager
    def generating(self, generation: Generation) -> Iterator[None]:
        """The forward passes inside are the steps of one generation. The outermost one counts."""
        state = self._thread
        outer = state.generation
        try:
            state.generation = outer or generation
            yield
        finally:
            state.generation = outer

    def prepare_stopping(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        """Around transformers' `_get_stopping_criteria`, which is given its merged settings."""
        criteria, generation = forward(*args, **kwargs), self._thread.generation
        if generation is None or generation.first is not None:
            return criteria
        config = kwargs.get("generation_config") or args[0]
        generation.beams = (config.num_beams or 1) > 1
        generation.ends = _listed(config.eos_token_id)

        steps = generation.stopped

        class Recorded(type(criteria)):  # type: ignore[misc]
            def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
                steps.append(stopped := super().__call__(*args, **kwargs))
                return stopped

        return Recorded(criteria)

    def prepare_step(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        """Around transformers' `prepare_inputs_for_generation`."""
        if self._thread.generation is not None:
            self._thread.generation.next_mask = kwargs.get("attention_mask")
        return forward(*args, **kwargs)

    def note_keys(self, n_keys: int) -> None:
        """For a module of the user's own, whose cache shows only in the number of its keys."""
        this_pass = self.current
        if this_pass.size is None or n_keys == int(this_pass.cached) + this_pass.size[1]:
            return
        start = this_pass.generation.first if this_pass.generation else this_pass.start
        used, follows = "rows" in vars(this_pass), start not in (None, this_pass)
        if used or not (follows and start and start.size and not start.unfollowable):
            this_pass.unfollowable = "The model keeps a cache of its own. Run it without one"
            if used:
                del this_pass.rows
                _ = this_pass.rows  # Raises, since an edit has already relied on them.
        this_pass.cached = n_keys - this_pass.size[1]

    def _begin(self, generation: Generation | None, arguments: Args) -> UserPass:
        cache = next((each for each in arguments if _cached_columns(each) is not None), None)
        cached = _cached_columns(cache)
        this_pass = UserPass(generation, cached=0 if cached is None else cached)
        before, self._latest = self._latest, this_pass
        if generation is None:
            start = before.start if before.start and int(before.cached) else before
            if start is before:
                before.start = None  # Or each pass would keep all those before it alive.
            # A tuple, or a cache that is the model's secret, has no identity to follow.
            known = cache is not None and not isinstance(cache, tuple)
            this_pass.start = self._starts.get(id(cache)) if known else start
        else:
            generation.first = generation.first or this_pass
            this_pass.masks += [] if generation.next_mask is None else [generation.next_mask]
        self._note_cache(cache, this_pass)
        self._note_graph(this_pass)
        return this_pass

    def _note_graph(self, this_pass: UserPass) -> None:
        if torch.is_grad_enabled():
            self._with_graphs.appendleft((torch._C._autograd._get_sequence_nr(), this_pass))

    def _note_cache(self, cache: object, this_pass: UserPass) -> None:
        if cache is None or isinstance(cache, tuple | list) or this_pass.generation is not None:
            return
        if not int(this_pass.cached):
            if id(cache) not in self._starts:
                weakref.finalize(cache, self._starts.pop, id(cache), None)
            self._starts[id(cache)] = this_pass


_INPUT_NAMES = ("inputs", "input_ids", "input")


def _cached_columns(cache: Any) -> int | Tensor | None:
    """How many columns an argument holds, if it is a key-value cache."""
    if hasattr(cache, "get_seq_length"):
        count = cache.get_seq_length()
        return count.clone() if isinstance(count, Tensor) else count
    if entries := getattr(cache, "entries", None):  # TransformerLens 2.
        return entries[0].past_keys.shape[1]
    pairs = isinstance(cache, tuple) and cache and isinstance(cache[0], tuple) and cache[0]
    return pairs[0].shape[-2] if pairs and isinstance(pairs[0], Tensor) else None


def _listed(ids: Any) -> list[int]:
    return [] if ids is None else torch.as_tensor(ids).flatten().tolist()


def _for_beams(x: Tensor, n_rows: int) -> Tensor:
    return x if len(x) == n_rows else x.repeat_interleave(n_rows // len(x), dim=0)


def _is_packed(position_ids: Tensor | None, real: Bool[Tensor, "batch pos"]) -> bool:
    """Whether a row holds several prompts, as its positions starting again would show."""
    if position_ids is None or position_ids.ndim != 2:
        return False
    steps = position_ids.to(real.device).diff(dim=1)
    return bool(((steps < 0) & real[:, 1:] & real[:, :-1]).any())


def in_backward() -> bool:
    """Whether this code is being run by a backward pass."""
    return torch._C._current_autograd_node() is not None
