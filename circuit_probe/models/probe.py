"""One small forward pass that finds a model's attention layers, and checks that it is causal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Int
from torch import Tensor, nn

from circuit_probe.errors import InputError, UnsupportedModelError, first_line
from circuit_probe.models.adapters.base import Adapter
from circuit_probe.models.anatomy import Anatomy
from circuit_probe.models.attention import Attention, HeadVectors
from circuit_probe.models.changes import Changes, Forward, this_thread, unwatched
from circuit_probe.models.interception import AttentionLayer
from circuit_probe.models.ports import first_tensor, input_of
from circuit_probe.models.precision import Precision
from circuit_probe.models.recognition import Recogniser

T = TypeVar("T")

_ROWS = [[1, 2, 3, 4, 2, 5, 3], [1, 2, 3, 4, 5, 3, 1]]
_SHARED = 4
"""The rows agree on this many tokens, so a causal model's outputs do too."""
_SETTINGS = (bool, int, float, str, type(None))

# With modules as numbers, so that a remembered anatomy keeps no model alive.
_known: WeakKeyDictionary[nn.Module, tuple[Any, Anatomy]] = WeakKeyDictionary()


class Probe:
    """Runs the bare model: in full precision, and unseen by the user's hooks."""

    def __init__(self, adapter: Adapter, dtype: torch.dtype) -> None:
        self.adapter, self.dtype = adapter, torch.promote_types(dtype, torch.float32)
        self.modules = list(dict.fromkeys([*adapter.model.modules(), *adapter.network.modules()]))
        self.precision = Precision(adapter.network, self.dtype)
        weights = [*(adapter.embed or adapter.network).parameters(), *adapter.network.parameters()]
        if not weights:
            raise UnsupportedModelError(f"{adapter.name} has no weights, so it is not a model.")
        self.device = next((w.device for w in weights if not w.is_meta), torch.device("cpu"))

    @property
    def tokens(self) -> Int[Tensor, "2 pos"]:
        rows = len(next(self.adapter.embed.parameters())) if self.adapter.embed else len(_ROWS[0])
        return torch.tensor(_ROWS, device=self.device)[:, : self.adapter.n_ctx] % rows

    def hush(self, changes: Changes) -> None:
        changes.set(this_thread, "probing", True)
        changes.wrap_hooks(iter(self.modules), lambda *_: None)
        self.adapter.prepare(changes, self.dtype)

    def quietly(self, work: Callable[[], T]) -> T:
        with Changes() as changes:
            self.hush(changes)
            self.precision.apply(changes)
            return work()

    def anatomy(self) -> Anatomy:
        """Found again whenever a module, or a setting of one, has changed."""
        key, network = self._fingerprint(), self.adapter.network
        if network in _known and _known[network][0] == key:
            return _mapped(_known[network][1], self.modules.__getitem__)
        found = self.quietly(_Survey(self).run)
        _known[network] = (key, _mapped(found, self.modules.index))
        return found

    def _fingerprint(self) -> list[Any]:
        adapter = self.adapter
        configs = {
            id(c): c for m in self.modules if hasattr(c := vars(m).get("config"), "__dict__")
        }
        named = [*(adapter.blocks or ()), adapter.embed, adapter.unembed]
        key: list[Any] = [adapter.n_ctx, *map(id, named), *map(id, adapter.network.buffers())]
        for owner in (*self.modules, *configs.values()):
            key += [id(owner), *(v for v in vars(owner).values() if type(v) in _SETTINGS)]
        return key


def _mapped(anatomy: Anatomy, change: Callable[[Any], Any]) -> Anatomy:
    names = ("embed", "unembed", "before_unembed")
    parts = {n: None if (m := getattr(anatomy, n)) is None else change(m) for n in names}
    layers = {i: replace(a, module=change(a.module)) for i, a in anatomy.attention.items()}
    return replace(anatomy, blocks=list(map(change, anatomy.blocks)), attention=layers, **parts)


def differ(found: Tensor, expected: Tensor, tolerance: float = 1e-3) -> bool:
    """Whether they are further apart than rounding explains. NaN is reported where it is met."""
    if found.numel() != expected.numel():
        return True
    gap = (found.reshape(expected.shape).to(expected) - expected).abs().max()
    return bool(gap > tolerance * expected.abs().max() + 1e-12)


@dataclass
class _Sighting:
    stack: list[nn.Module]
    product: int
    attention: Attention


class _Survey(Recogniser):
    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self.probe, self.adapter, self.tokens = probe, probe.adapter, probe.tokens
        self.stack: list[tuple[nn.Module, int]] = []
        self.sightings: list[_Sighting] = []
        self.calls: list[tuple[nn.Module, Tensor | None, Tensor | None]] = []

    def by_head(self, x: Tensor) -> HeadVectors:
        return x if x.ndim == 4 else x.unflatten(0, (len(self.tokens), -1))

    def found(self, attention: Attention, z: HeadVectors) -> HeadVectors:
        product = self.n_products - self.stack[-1][1]
        self.sightings.append(_Sighting([module for module, _ in self.stack], product, attention))
        return z

    def _visit(self, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        self.stack.append((module, self.n_products))
        result = forward(*args, **kwargs)
        self.stack.pop()
        with unwatched():
            output = first_tensor(result)
            kept = None if output is None else output.clone()
        self.calls.append((module, input_of(args, kwargs), kept))
        return result

    def run(self) -> Anatomy:
        try:
            with Changes() as changes:
                for module in self.probe.modules:
                    changes.wrap(module, partial(self._visit, module))
                changes.enter(self)
                logits = self.adapter.call(self.tokens)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # A model can fail in any way on what it was not made for.
            cause = f"cannot be run on token ids alone ({first_line(error)})"
            raise self._refusal(cause) from error
        if not self.sightings and self.adapter.blocks != []:
            raise self._refusal("computes no softmax attention, and so has no heads")
        blocks = self._blocks()
        attention = self._layers(blocks)
        self._check_causal(blocks, logits)
        sizes = {each.n_heads for each in attention.values()}
        if len(sizes) > 1:
            raise self._refusal(f"has layers of {min(sizes)} heads and layers of {max(sizes)}")
        embed = self.adapter.embed or self._embed()
        unembed = self.adapter.unembed or self._unembed(logits)
        before = self._before_unembed(unembed, logits)
        n_ctx = self.adapter.n_ctx or self._n_ctx(embed)
        return Anatomy(blocks, attention, max(sizes, default=1), embed, unembed, before, n_ctx)

    def _blocks(self) -> list[nn.Module]:
        if self.adapter.blocks is not None:
            return list(self.adapter.blocks)
        stacks = [each.stack for each in self.sightings]
        lists = [m for m in self.probe.modules if isinstance(m, nn.ModuleList | nn.Sequential)]
        called = [module for module, _, _ in self.calls]
        for module in stacks[0]:
            for listed in (each for each in lists if any(module is item for item in each)):
                holders = [item for item in listed if any(item in stack for stack in stacks)]
                if not all(any(holder in stack for holder in holders) for stack in stacks):
                    continue
                if isinstance(listed, nn.Sequential):  # It may hold the embedding and the rest too.
                    return holders
                last = max(index for index, item in enumerate(listed) if item in called)
                return list(listed)[: last + 1]
        depth = len(_common(stacks))
        if len(stacks) > 1 and all(len(stack) > depth for stack in stacks):
            return list(dict.fromkeys(stack[depth] for stack in stacks))
        if len(stacks) == 1 and depth > 1:
            return [stacks[0][1]]
        raise self._refusal("does not compute each layer's attention in a module of its own")

    def _layers(self, blocks: list[nn.Module]) -> dict[int, AttentionLayer]:
        runs, layers = Counter(module for module, _, _ in self.calls), {}
        if any(not set(blocks) & set(each.stack) for each in self.sightings):
            raise self._refusal("computes attention outside its layers")
        for layer, block in enumerate(blocks):
            if not (seen := [each for each in self.sightings if block in each.stack]):
                continue
            module, shape = _common([each.stack for each in seen])[-1], seen[0].attention.shape
            if runs[module] > 1:
                raise self._refusal(f"runs the attention of layer {layer} more than once")
            if len(seen) > 1 and any(each.attention.shape[1] > 1 for each in seen):
                raise self._refusal(f"computes more than one pattern a head in layer {layer}")
            if (shape[0], *shape[2:]) != (*self.tokens.shape, self.tokens.shape[1]):
                raise self._refusal(f"has a pattern in layer {layer} that is not token by token")
            n_heads = shape[1] * len(seen)
            layers[layer] = AttentionLayer(layer, module, n_heads, seen[0].product, len(seen))
        return layers

    def _check_causal(self, blocks: list[nn.Module], logits: Tensor) -> None:
        outputs = [y for module, _, y in self.calls if module in blocks and y is not None]
        by_position = [y for y in (*outputs, logits) if y.shape[:2] == self.tokens.shape]
        leaks = any(differ(y[0, :_SHARED], y[1, :_SHARED]) for y in by_position)
        if leaks or any(each.attention.pattern().triu(1).max() > 1e-6 for each in self.sightings):
            raise UnsupportedModelError(
                f"In {self.adapter.name}, a position sees later ones, so it is not causal. Pass a "
                "causal, decoder-only language model, such as gpt2."
            )

    def _embed(self) -> nn.Module:
        for module, x, _ in self.calls:
            given = x is not None and x.shape == self.tokens.shape and x.equal(self.tokens)
            if given and any(weight.ndim == 2 for weight in module.parameters(recurse=False)):
                return module
        raise self._refusal("has no module that embeds the token ids")

    def _unembed(self, logits: Tensor) -> nn.Module | None:
        for module, x, y in reversed(self.calls if self.adapter.gives_logits else []):
            fits = (
                x is not None and x.is_floating_point() and getattr(y, "shape", 0) == logits.shape
            )
            if fits and any(weight.ndim == 2 for weight in module.parameters(recurse=False)):
                return module
        return None

    def _before_unembed(self, unembed: nn.Module | None, logits: Tensor) -> nn.Module | None:
        if logits.ndim == 3 and logits.shape[:2] == self.tokens.shape:
            return None
        last = next((x for module, x, _ in self.calls if module is unembed), None)
        for module, _, y in reversed(self.calls):
            whole = y is not None and y.shape[:2] == self.tokens.shape
            if last is not None and y is not None and whole and not differ(y[:, -1], last, 0):
                return module
        raise self._refusal(f"returns {tuple(logits.shape)}, not logits [batch, pos, vocabulary]")

    def _n_ctx(self, embed: nn.Module) -> int | None:
        tables = [m for m, _, _ in self.calls if isinstance(m, nn.Embedding) and m is not embed]
        return max((table.num_embeddings for table in tables), default=None)

    def _refusal(self, cause: str) -> UnsupportedModelError:
        return UnsupportedModelError(f"{self.adapter.name} {cause}.{self.adapter.advice}")


def _common(stacks: list[list[nn.Module]]) -> list[nn.Module]:
    """The modules that all of these were inside, outermost first."""
    return [module for module in stacks[0] if all(module in stack for stack in stacks)]
