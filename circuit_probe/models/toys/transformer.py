"""An attention-only transformer that stands in for a classic `HookedTransformer`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.nn.functional as F
import transformer_lens
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens import ActivationCache, FactoredMatrix, hook_points
from transformer_lens.hook_points import HookPoint

from circuit_probe.errors import InputError, check_choice
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.models.toys.config import ModelConfig
from circuit_probe.models.toys.layers import Embed, PosEmbed, ToyBlock, ToyNorm, Unembed

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Version 2 has this class in `hook_points`; later versions have it at the top.
HookedRootModule: Any = vars(hook_points).get("HookedRootModule") or (
    transformer_lens.HookedRootModule
)

TextOrIds = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]] | Tensor

PER_HEAD_FLAGS = {
    "use_attn_result": ("hook_result",),
    "use_split_qkv_input": ("hook_q_input", "hook_k_input", "hook_v_input"),
    "use_attn_in": ("hook_attn_in",),
}
"""These copy the stream for each head, and change no result. They only serve these hook points."""


def _stacked(name: str) -> property:
    """A property for one attention parameter of all layers, `[layer, ...]`."""

    def get(model: AttentionOnlyTransformer) -> Tensor:
        if not model.blocks:
            return model.W_E.new_empty(0, *getattr(ToyBlock(model.cfg, 0).attn, name).shape)
        return torch.stack([getattr(block.attn, name) for block in model.blocks])

    return property(get, doc=f"The `{name}` of every layer, stacked as `[layer, ...]`.")


class AttentionOnlyTransformer(HookedRootModule):
    """The model that `cp.load` gives for a toy, with `HookedTransformer`'s hooks and weights.

    Args:
        cfg: Its sizes and settings. The parameters start at zero: `cp.load` or `cp.train` fills
            them.
        tokenizer: Lets it take text.

    Example:
        >>> model = cp.load("wired-2l")
        >>> ids = model.to_tokens("abab")
        >>> model.to_str_tokens(ids), model.to_string(ids[0, 1:])
        (['<|BOS|>', 'a', 'b', 'a', 'b'], 'abab')
        >>> logits = model.forward(ids)
        >>> model.to_single_str_token(int(logits[0, 3].argmax())), model.to_single_token("b")
        ('b', 66)
        >>> model.loss_fn(logits, ids, per_token=True).shape
        torch.Size([1, 4])
        >>> model.set_use_attn_result(True)
        >>> model.set_use_split_qkv_input(False)
        >>> model.set_use_attn_in(False)
        >>> model.check_hooks_to_add(model.blocks[0].attn.hook_result, "blocks.0.attn.hook_result")
        >>> model.run_with_cache(ids)[1]["result", 0].shape
        torch.Size([1, 5, 4, 176])
    """

    def __init__(self, cfg: ModelConfig, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        super().__init__()
        self.cfg = cfg
        self.tokenizer: Any = tokenizer
        self.token_frequencies: Float[Tensor, "d_vocab"] | None = None
        self.revision: str | None = None
        if cfg.use_hook_tokens:
            self.hook_tokens = HookPoint()
        self.embed, self.hook_embed = Embed(cfg), HookPoint()
        if cfg.positional_embedding_type != "rotary":
            self.pos_embed, self.hook_pos_embed = PosEmbed(cfg), HookPoint()
        self.blocks: Any = nn.ModuleList(ToyBlock(cfg, layer) for layer in range(cfg.n_layers))
        final = cfg.normalization_type
        if final is not None:
            self.ln_final = ToyNorm(final.replace("LN", "RMS") if cfg.final_rms else final, cfg)
        self.unembed = Unembed(cfg)
        self.setup()

    def forward(
        self,
        input: TextOrIds,
        return_type: Literal["logits", "loss", "both"] | None = "logits",
        loss_per_token: bool = False,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        *,
        attention_mask: Tensor | None = None,
        stop_at_layer: int | None = None,
    ) -> Any:
        """Run the model.

        Args:
            input: Text, a list of texts, or token ids `[batch, pos]`.
            return_type: What to return; `None` skips the unembedding.
            loss_per_token: Give each token's loss instead of their mean.
            prepend_bos: Whether text starts with a BOS token. `None` follows the config.
            padding_side: Where shorter texts are padded. `None` follows the tokenizer.
            attention_mask: 0 at padding, and 1 at real tokens.
            stop_at_layer: Return the residual stream that enters this layer.

        Returns:
            The logits `[batch, pos, d_vocab]`, the loss, or both.
        """
        check_choice("return_type", return_type, ("logits", "loss", "both", None))
        tokens, mask = self._read_input(input, prepend_bos, padding_side, attention_mask)
        if self.cfg.use_hook_tokens:
            tokens = self.hook_tokens(tokens)
        real = torch.ones_like(tokens) if mask is None else mask
        positions = (real.cumsum(1) - 1).clamp(min=0)

        stream, shortformer = self.hook_embed(self.embed(tokens)), None
        if self.cfg.positional_embedding_type != "rotary":
            where = self.pos_embed(positions)
            where = self.hook_pos_embed(where if mask is None else where * mask[..., None])
            if self.cfg.positional_embedding_type == "shortformer":
                shortformer = where
            else:
                stream = stream + where
        for block in self.blocks[:stop_at_layer]:
            stream = block(stream, positions, shortformer, attention_mask=mask)
        if stop_at_layer is not None:
            return stream
        if self.cfg.normalization_type is not None:
            stream = self.ln_final(stream)
        if return_type is None:
            return None
        logits = self.unembed(stream)
        if return_type == "logits":
            return logits
        loss = self.loss_fn(logits, tokens, mask, per_token=loss_per_token)
        return loss if return_type == "loss" else (logits, loss)

    def loss_fn(
        self,
        logits: Float[Tensor, "batch pos d_vocab"],
        tokens: Int[Tensor, "batch pos"],
        attention_mask: Tensor | None = None,
        per_token: bool = False,
    ) -> Tensor:
        """Measure the cross-entropy of each next token.

        Args:
            logits, tokens: The model's output, and the ids that it was given.
            attention_mask: 0 at padding, which is not counted.
            per_token: Give each loss instead of their mean.

        Returns:
            The mean loss in nats, or the losses `[batch, pos - 1]`.
        """
        following = tokens.to(logits.device, torch.long).roll(-1, dims=1)
        losses = F.cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="none")
        losses = losses.view_as(following)[:, :-1]
        if attention_mask is None:
            return losses if per_token else losses.mean()
        counted = (attention_mask[:, :-1] != 0) & (attention_mask[:, 1:] != 0)
        return losses * counted if per_token else losses[counted].mean()

    def _read_input(
        self, input: Any, prepend_bos: bool | None, side: str | None, mask: Tensor | None
    ) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"] | None]:
        if len(input) == 0 and not isinstance(input, str):
            raise InputError("The input is empty. Pass text or token ids.")
        if isinstance(input, str) or isinstance(input[0], str):
            input, padding = self._padded(input, prepend_bos, side, truncate=False)
            mask = padding if mask is None and not padding.all() else mask
        device = None if self.W_E.is_meta else self.W_E.device  # accelerate has offloaded it.
        tokens = torch.atleast_2d(torch.as_tensor(input, device=device))
        if tokens.ndim != 2 or tokens.is_floating_point() or tokens.numel() == 0:
            raise InputError(
                f"The input is {tokens.dtype} of shape {tuple(tokens.shape)}, but must be text or "
                "integer ids [batch, pos]."
            )
        if tokens.shape[1] > self.cfg.n_ctx:
            raise InputError(
                f"The input has {tokens.shape[1]} tokens, but the context is {self.cfg.n_ctx}."
            )
        tokens = tokens.long()
        if tokens.min() < 0 or tokens.max() >= self.cfg.d_vocab:
            raise InputError(f"The input has an id outside 0 to {self.cfg.d_vocab - 1}.")
        return tokens, None if mask is None else torch.atleast_2d(mask).to(tokens.device) != 0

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
        return self._vocabulary.pieces(ids.tolist())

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
        return self._vocabulary.pieces([int_token])[0]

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

    def run_with_cache(
        self,
        *args: Any,
        return_cache_object: bool = True,
        remove_batch_dim: bool = False,
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        """Run the model, and keep what passes through every hook point.

        Args:
            args, kwargs: Those of `forward`, and TransformerLens's, such as `names_filter`.
            return_cache_object: Give an `ActivationCache`, and not a plain dict.
            remove_batch_dim: Drop the batch axis of one prompt's activations.

        Returns:
            The result of `forward`, and the activations by hook name.
        """
        out, cache = super().run_with_cache(*args, **kwargs)
        cache = ActivationCache(cache, self)
        if remove_batch_dim:
            sizes = {len(activation) for activation in cache.values()}
            if sizes - {1}:
                raise InputError(f"remove_batch_dim needs one prompt, not {max(sizes)}.")
            cache.remove_batch_dim()
        return out, cache if return_cache_object else cache.cache_dict

    def check_hooks_to_add(
        self, hook_point: HookPoint, name: str, *args: Any, **kwargs: Any
    ) -> None:
        """Refuse a hook that could never fire. TransformerLens calls this as it adds one.

        Args:
            hook_point, name: Where the hook is to go.
            args, kwargs: The rest of what `add_hook` was given.
        """
        for flag, names in PER_HEAD_FLAGS.items():
            if name.rpartition(".")[2] in names and not getattr(self.cfg, flag):
                raise InputError(f"{name} never fires while cfg.{flag} is False. Set it first.")

    def set_use_attn_result(self, value: bool) -> None:
        """Turn `hook_result` on or off.

        Args:
            value: Whether each head's write is computed apart.
        """
        self.cfg.use_attn_result = value

    def set_use_split_qkv_input(self, value: bool) -> None:
        """Turn `hook_q_input` and its like on or off.

        Args:
            value: Whether each head has its own query, key and value inputs.
        """
        self.cfg.use_split_qkv_input = value

    def set_use_attn_in(self, value: bool) -> None:
        """Turn `hook_attn_in` on or off.

        Args:
            value: Whether each head has its own copy of the stream.
        """
        self.cfg.use_attn_in = value

    def _apply(self, *args: Any, **kwargs: Any) -> AttentionOnlyTransformer:
        super()._apply(*args, **kwargs)
        self.cfg.device, self.cfg.dtype = str(self.W_E.device), self.W_E.dtype
        return self

    W_Q, W_K, W_V, W_O = _stacked("W_Q"), _stacked("W_K"), _stacked("W_V"), _stacked("W_O")
    b_Q, b_K, b_V, b_O = _stacked("b_Q"), _stacked("b_K"), _stacked("b_V"), _stacked("b_O")

    @property
    def W_E(self) -> Float[Tensor, "d_vocab d_model"]:
        """The token embedding."""
        return self.embed.W_E

    @property
    def W_pos(self) -> Float[Tensor, "n_ctx d_model"]:
        """The position embedding."""
        return self.pos_embed.W_pos

    @property
    def W_U(self) -> Float[Tensor, "d_model d_vocab"]:
        """The unembedding."""
        return self.unembed.W_U

    @property
    def b_U(self) -> Float[Tensor, "d_vocab"]:
        """The unembedding's bias."""
        return self.unembed.b_U

    @property
    def QK(self) -> FactoredMatrix:
        """Each head's `W_Q W_Kᵀ`, as `[layer, head, d_model, d_model]`."""
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        """Each head's `W_V W_O`, as `[layer, head, d_model, d_model]`."""
        return FactoredMatrix(self.W_V, self.W_O)
