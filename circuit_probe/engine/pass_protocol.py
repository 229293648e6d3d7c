"""The pass protocol: all that a measurement is shown, whether it is ours or a user's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from circuit_probe.errors import InputError, check_choice
from circuit_probe.inputs.prompts.batches import Batch, Prompts
from circuit_probe.inputs.prompts.score_targets import SCORES, Marked, Targets
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.labels import Head
from circuit_probe.models.hooks.attention import Attention

TargetsLike: TypeAlias = str | Bool[Tensor, "batch query key"] | Targets
"""The keys that each query should attend to: a score's name, a mask, or `view.targets` of one."""


@dataclass(frozen=True)
class Start:
    """What `Pass.on_start` is given: the model that the pass is about to see."""

    model: nn.Module
    name: tuple[str, str | None] | None
    """Equal for two loadings of one named model; `None` for a live one."""
    layers: list[int]
    """Those that this pass will be shown."""
    n_heads: int
    heads: Callable[[object], list[Head]]
    """Checks named heads against the model."""
    vocabulary: Vocabulary
    prompts: Prompts | None
    """`None` under `attach`."""
    attrs: dict[str, Any]


class BatchView:
    """What every view has: the batch's ids, which are real, and which prompts they are."""

    def __init__(self, batch: Batch) -> None:
        self.tokens: Int[Tensor, "batch pos"] = batch.tokens
        self.mask: Bool[Tensor, "batch pos"] = batch.mask
        self.prompt_index: Int[Tensor, "batch"] = batch.prompt_index

    def targets(self, wanted: TargetsLike) -> Targets:
        """A score's targets, or a mask's, made ready for `attention_on` in every layer."""
        if isinstance(wanted, Targets):
            return wanted
        if isinstance(wanted, str):
            check_choice("The score", wanted, SCORES)
            return SCORES[wanted](self.tokens, self.mask)
        batch, n = self.mask.shape
        shapes = [(batch, n, n), (1, n, n), (n, n)]
        if not (
            isinstance(wanted, Tensor) and wanted.dtype == torch.bool and wanted.shape in shapes
        ):
            raise InputError(f"targets must be a boolean tensor [batch, query, key]: {shapes[0]}.")
        return Marked(wanted.to(self.mask.device) & self._real_pairs())

    def _real_pairs(self) -> Bool[Tensor, "batch query key"]:
        return self.mask[:, :, None] & self.mask[:, None, :]


class AttentionView(BatchView):
    """One layer's attention on one batch: detached, float32, and zero on padding."""

    def __init__(self, layer: int, batch: Batch, attention: Attention, z: Tensor | None) -> None:
        super().__init__(batch)
        self.layer, self._attention, self._z = layer, attention, z

    def pattern(self, heads: Sequence[int] | None = None) -> Float[Tensor, "batch head query key"]:
        pattern = self._of(heads).pattern()
        return pattern.masked_fill_(~self._real_pairs()[:, None].to(pattern.device), 0)

    def values(self, heads: Sequence[int] | None = None) -> Float[Tensor, "batch head pos d_head"]:
        return self._unpadded(self._of(heads).values())

    def outputs(self) -> Float[Tensor, "batch head pos d_head"]:
        """Each head's pattern times its values."""
        assert self._z is not None
        return self._unpadded(self._z.detach().float().transpose(1, 2))

    def attention_on(
        self, targets: TargetsLike | Sequence[TargetsLike]
    ) -> Float[Tensor, "*targets batch head query"]:
        """Each query's total attention on its targets, with no need for the whole pattern.

        A list of targets is done in one go, and adds an axis.
        """
        listed: list[Any] = targets if isinstance(targets, list) else [targets]
        totals = self._attention.on([self.targets(each) for each in listed]).transpose(2, 3)
        totals = totals.masked_fill(~self.mask[:, None].to(totals.device), 0)
        return totals if listed is targets else totals[0]

    def _of(self, heads: Sequence[int] | None) -> Attention:
        return self._attention if heads is None else self._attention.of_heads(list(heads))

    def _unpadded(self, x: Tensor) -> Tensor:
        return x.masked_fill(~self.mask[:, None, :, None].to(x.device), 0)


class NewBatch(BatchView):
    """A batch that is about to be run."""

    def __init__(
        self, batch: Batch, ablated: list[dict[str, Any]], edited: list[dict[str, Any]]
    ) -> None:
        super().__init__(batch)
        self.ablated, self.edited = ablated, edited
        """The `cp.ablated` blocks that it runs inside, and the edits of the `cp.edited` ones."""


class LossView(BatchView):
    """The model's loss on one batch."""

    def __init__(self, batch: Batch, loss: Float[Tensor, "batch pos"]) -> None:
        super().__init__(batch)
        self.loss_everywhere = loss
        """Of predicting the next token, in nats. NaN where there is none."""
        self.loss = loss.where(batch.counted().roll(-1, dims=1), torch.nan)
        """The same, but in a chat with a reply only where that token is the assistant's."""


class Pass:
    """A measurement made during forward passes. Subclass it, for `cp.attach` or `cp.run`.

    Each method but `on_start` is given a view of one batch, with `tokens` and `mask`
    (`[batch, pos]`), `prompt_index` (`[batch]`), and `targets(x)`, which prepares a score's name or
    a mask once for all layers. A view's tensors are detached, float32, and zero on padding.

    Example:
        >>> class OnFirstToken(cp.Pass):
        ...     def on_start(self, start):
        ...         self.shares = {}
        ...     def on_batch(self, view):
        ...         self.n_tokens = int(view.mask.sum())
        ...     def on_attention(self, view):
        ...         self.shares[view.layer] = view.pattern()[..., 0].sum((0, 2)) / self.n_tokens
        ...     def on_loss(self, view):
        ...         self.loss = view.loss.nanmean()
        >>> mine = OnFirstToken()
        >>> cp.run("wired-2l", "abcabc", mine)
        >>> mine.shares[1].shape
        torch.Size([4])
    """

    layers: Iterable[int] | None = None
    """The layers to see, or `None` for all. `cp.run` stops the model after the last."""
    needs_values: bool = True
    """If no pass calls `values` or `outputs`, the last layer's need not be computed."""

    def on_start(self, start: Start) -> None:
        """Called before a run, or as a `with cp.attach` block begins.

        Args:
            start: Has the `model`, the `layers` that this pass will be shown, and `n_heads`.
        """

    def on_batch(self, view: NewBatch) -> None:
        """Called for each batch, before its first layer.

        Args:
            view: The batch.
        """

    def on_attention(self, view: AttentionView) -> None:
        """Called for each batch and layer. Define this, or `on_loss`.

        Args:
            view: Has `layer`; `pattern()` (`[batch, head, query, key]`); `values()` and `outputs()`
                (`[batch, head, pos, d_head]`); and `attention_on(targets)`, from a score's name or
                a boolean `[batch, query, key]` to `[batch, head, query]`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define on_attention(self, view).")

    def on_loss(self, view: LossView) -> None:
        """Define this, and the model is run to its end for each batch.

        Args:
            view: Has `loss` (`[batch, pos]`): that of predicting the next token, in nats.
                On chats with a reply it is NaN but for the assistant's tokens, and
                `loss_everywhere` has the rest too.
        """
