"""Finding a model's layers, attention, embedding and unembedding, and that it is causal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from circuit_probe.errors import InputError, UnsupportedModelError, first_line
from circuit_probe.models.anatomy.parts import Anatomy
from circuit_probe.models.anatomy.trial_run import N_SHARED, TrialRun, differ
from circuit_probe.models.hooks.attention import Attention, HeadVectors
from circuit_probe.models.hooks.attention_hooks import AttentionLayer
from circuit_probe.models.hooks.attention_recognition import Recogniser
from circuit_probe.models.hooks.changes import Changes, Forward, own_forward, unwatched
from circuit_probe.models.hooks.device_memory import is_out_of_memory
from circuit_probe.models.hooks.module_io import first_tensor, input_of

T = TypeVar("T")

_SETTING_TYPES = {bool, int, float, str, type(None)}


class _Findings(NamedTuple):
    fingerprint: list[object]
    anatomy: Anatomy
    """With an index in place of each module, so that it keeps no model alive."""
    facts: dict[str, Any]


_known: WeakKeyDictionary[nn.Module, _Findings] = WeakKeyDictionary()


def find_anatomy(trial: TrialRun) -> Anatomy:
    """Make the trial run, or reuse the last one if no module or setting has changed since."""
    key, network = _fingerprint(trial), trial.adapter.network
    if network in _known and _known[network].fingerprint == key:
        trial.facts = _known[network].facts
        return _mapped(_known[network].anatomy, trial.modules.__getitem__)
    found = trial.quietly(_AttentionFinder(trial).run)
    if trial.adapter.remembered:
        _known[network] = _Findings(key, _mapped(found, trial.modules.index), trial.facts)
    return found


def remembered(trial: TrialRun, name: str, make: Callable[[], T]) -> T:
    """Keep a plain value, with no module or tensor in it, for as long as the anatomy is kept."""
    if name not in trial.facts:
        trial.facts[name] = make()
    return trial.facts[name]


def _fingerprint(trial: TrialRun) -> list[object]:
    """Everything about the model that could change its anatomy, short of its weights' values."""
    adapter, modules = trial.adapter, trial.modules
    configs = {id(c): c for m in modules if hasattr(c := vars(m).get("config"), "__dict__")}
    key: list[object] = [adapter.n_ctx, adapter.remembered]
    # A causal mask may be a buffer.
    buffers = (b for module in modules for b in module._buffers.values() if b is not None)
    key += [(id(b), b.is_inference() or b._version) for b in buffers]
    key += [id(own_forward(module)) for module in modules]
    for owner in (*modules, *configs.values()):
        key += [id(owner), type(owner)]
        key += [value for value in vars(owner).values() if type(value) in _SETTING_TYPES]
    return key


def _mapped(anatomy: Anatomy, change: Callable[[Any], Any]) -> Anatomy:
    """A copy with `change` applied to each module: to turn it into its index, or back."""
    names = ("embed", "unembed", "before_unembed")
    parts: Any = {n: None if (m := getattr(anatomy, n)) is None else change(m) for n in names}
    layers = {i: replace(a, module=change(a.module)) for i, a in anatomy.attention.items()}
    return replace(anatomy, blocks=list(map(change, anatomy.blocks)), attention=layers, **parts)


class _AttentionFinder(Recogniser):
    def __init__(self, trial: TrialRun) -> None:
        super().__init__()
        self.trial, self.adapter, self.tokens = trial, trial.adapter, trial.tokens
        self.stack: list[tuple[nn.Module, int]] = [(nn.Module(), 0)]
        """The modules that are running, each with the number of products made before it began."""
        self.attentions: list[_AttentionCall] = []
        self.calls: list[_ModuleCall] = []

    def by_head(self, x: Tensor) -> HeadVectors:
        if x.ndim == 4:
            return x
        return x[:, None] if len(x) % len(self.tokens) else x.unflatten(0, (len(self.tokens), -1))

    def found(self, attention: Attention, z: HeadVectors) -> HeadVectors:
        stack = [module for module, _ in self.stack[1:]]
        if not stack:
            raise self.trial.refusal("computes attention outside its modules")
        product = self.n_products - self.stack[-1][1]
        self.attentions.append(_AttentionCall(stack, product, attention))
        return z

    def _visit(self, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        self.stack.append((module, self.n_products))
        if module is self.adapter.unembed and type(module) is nn.Linear and args:
            # Scoring never needs this weight, so reading it would add to the memory in use. The
            # input's own columns still show whether a position's logits depend on later ones.
            columns = torch.arange(module.out_features, device=args[0].device)
            result = args[0][..., columns % module.in_features]
        else:
            result = forward(*args, **kwargs)
        self.stack.pop()
        with unwatched():
            output = first_tensor(result)
            kept = None if output is None else output.clone()
        self.calls.append(_ModuleCall(module, input_of(args, kwargs), kept))
        return result

    def run(self) -> Anatomy:
        logits, refusal = self._logits(), self.trial.refusal
        if not self.attentions and self.adapter.blocks != []:
            raise refusal(
                "shows no heads: it calls neither scaled_dot_product_attention, nor a softmax "
                "between two matrix products"
            )
        finder = _LayerFinder(self.trial, self.attentions, self.calls)
        blocks = finder.blocks()
        attention = finder.layers(blocks)
        self._check_causal(blocks, logits)
        sizes = {each.n_heads for each in attention.values()}
        if len(sizes) > 1:
            raise refusal(f"has layers of {min(sizes)} heads and layers of {max(sizes)}")
        embed, unembed = self._embed(), self._unembed(logits)
        before = self._before_unembed(unembed, logits)
        n_ctx = self.adapter.n_ctx or self._n_ctx()
        return Anatomy(blocks, attention, max(sizes, default=1), embed, unembed, before, n_ctx)

    def _logits(self) -> Tensor:
        try:
            with Changes() as changes:
                for module in self.trial.modules:
                    changes.wrap(module, partial(self._visit, module))
                changes.enter(self)
                return self.adapter.call(self.tokens)
        except Exception as error:  # A model can fail in any way on what it was not made for.
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            cause = f"cannot be run on token ids alone ({first_line(error)})"
            raise self.trial.refusal(cause, "logits") from error

    def _check_causal(self, blocks: list[nn.Module], logits: Tensor) -> None:
        outputs = [y for module, _, y in self.calls if module in blocks and y is not None]
        outputs += [x for m, x, _ in self.calls if m is self.adapter.unembed and x is not None]
        by_position = [y for y in (*outputs, logits) if y.shape[:2] == self.tokens.shape]
        leaks = any(differ(y[0, :N_SHARED], y[1, :N_SHARED]) for y in by_position)
        if leaks or any(each.attention.pattern().triu(1).max() > 1e-6 for each in self.attentions):
            raise UnsupportedModelError(
                f"In {self.adapter.name}, a position sees later ones, so it is not causal. Pass a "
                "causal, decoder-only language model, such as gpt2."
            )

    def _embed(self) -> nn.Module:
        named = self.adapter.embed
        if named is not None and _has_matrix(named):
            return named
        for module, x, _ in self.calls if named is None else ():
            ids = () if x is None else (x.flatten(), x.transpose(0, -1).flatten())
            matches = (self.tokens.flatten().equal(each.to(self.tokens.device)) for each in ids)
            if _has_matrix(module, False) and any(matches):
                return module
        raise self.trial.refusal("has no module that was seen to embed the token ids", "embed")

    def _unembed(self, logits: Tensor) -> nn.Module | None:
        """`None` if no module gives the logits, as when the model multiplies by a weight itself."""
        named = self.adapter.unembed
        for module, x, y in reversed(self.calls if self.adapter.gives_logits else []):
            if x is None or y is None or y.shape[:-1] != logits.shape[:-1]:
                continue
            fits = x.is_floating_point() and y.shape == logits.shape and _has_matrix(module, False)
            if (fits and named is None) or (module is named and _has_matrix(module)):
                return module
        if named is not None and not _has_matrix(named):
            raise self.trial.refusal(f"does not unembed with a {type(named).__name__}", "unembed")
        return None

    def _before_unembed(self, unembed: nn.Module | None, logits: Tensor) -> nn.Module | None:
        if logits.ndim == 3 and logits.shape[:2] == self.tokens.shape:
            return None
        last = next((x for module, x, _ in self.calls if module is unembed), None)
        for module, _, y in reversed(self.calls):
            whole = y is not None and y.shape[:2] == self.tokens.shape
            if last is not None and y is not None and whole and not differ(y[:, -1], last, 0):
                return module
        cause = f"returns {tuple(logits.shape)}, not logits [batch, pos, vocabulary]"
        raise self.trial.refusal(cause, "logits")

    def _n_ctx(self) -> int | None:
        """The size of a table in which positions are looked up."""
        positions = list(range(self.tokens.shape[1]))
        for module, x, _ in self.calls:
            first = [] if x is None else x.flatten()[: len(positions)].tolist()
            if isinstance(module, nn.Embedding) and first == positions:
                return module.num_embeddings
        return None


def _has_matrix(module: nn.Module, recurse: bool = True) -> bool:
    return any(weight.ndim == 2 for weight in module.parameters(recurse=recurse))


@dataclass
class _AttentionCall:
    """One computation of attention, and the modules that it was inside, outermost first."""

    stack: list[nn.Module]
    product: int
    attention: Attention


class _ModuleCall(NamedTuple):
    module: nn.Module
    x: Tensor | None
    y: Tensor | None


class _LayerFinder:
    def __init__(
        self, trial: TrialRun, attentions: list[_AttentionCall], calls: list[_ModuleCall]
    ) -> None:
        self.trial, self.attentions = trial, attentions
        self.runs = Counter(call.module for call in calls)
        self.inputs = {call.module: call.x for call in calls}

    def blocks(self) -> list[nn.Module]:
        if self.trial.adapter.blocks is None:
            return next(filter(self._fits, self._candidates()), None) or self._one_block_each()
        named = list(self.trial.adapter.blocks)
        as_run = [module for module in self.runs if module in named]
        if as_run != [module for module in named if module in self.runs]:
            raise self.trial.refusal("does not run its layers in the order given", "blocks")
        return named

    def layers(self, blocks: list[nn.Module]) -> dict[int, AttentionLayer]:
        layers, (rows, n), refusal = {}, self.trial.tokens.shape, self.trial.refusal
        if any(set(blocks).isdisjoint(each.stack) for each in self.attentions):
            raise refusal("computes attention outside its layers", "blocks")
        for layer, block in enumerate(blocks):
            if not (seen := self._inside(block)):
                continue
            module, shape = _common(seen)[-1], seen[0].attention.shape
            if self.runs[module] > 1:
                raise refusal(f"runs the attention of layer {layer} more than once")
            if not self._one_layer(seen):
                raise refusal(f"computes more than one pattern a head in layer {layer}")
            if (shape[0], *shape[2:]) != (rows, n, n):
                part = "logits" if (shape[0], *shape[2:]) == (n, rows, rows) else None
                raise refusal(f"has a pattern in layer {layer} that is not token by token", part)
            n_heads = shape[1] * len(seen)
            layers[layer] = AttentionLayer(layer, module, n_heads, seen[0].product, len(seen))
        return layers

    def _candidates(self) -> Iterator[list[nn.Module]]:
        """Lists of modules that may be the layers, likeliest first.

        First come the model's own lists around its attention, then modules that are in no list.
        """
        lists = [m for m in self.trial.modules if isinstance(m, nn.ModuleList | nn.Sequential)]
        for module in self.attentions[0].stack:
            for listed in (list(each) for each in lists if module in set(each)):
                used = [index for index, item in enumerate(listed) if item in self.runs]
                holders = [index for index in used if self._inside(listed[index])]
                # A Sequential may hold the embedding and the unembedding too.
                alike = [i for i in used if type(listed[i]) is type(module) or i in holders]
                whole = any(isinstance(m, nn.ModuleList) and module in set(m) for m in lists)
                yield listed[: used[-1] + 1] if whole else [listed[index] for index in alike]
        depth = len(_common(self.attentions))
        for each in (depth, 1):
            if all(len(seen.stack) > each for seen in self.attentions):
                yield list(dict.fromkeys(seen.stack[each] for seen in self.attentions))

    def _fits(self, blocks: list[nn.Module]) -> bool:
        """Whether these modules hold all the attention, with at most one layer's in each."""
        holders = [block for block in blocks if self._inside(block)]
        # Modules that are all given one tensor are a layer's heads.
        parallel = len(holders) > 1 and len({id(self.inputs[block]) for block in holders}) == 1
        covered = all(not set(blocks).isdisjoint(each.stack) for each in self.attentions)
        return covered and not parallel and all(self._one_layer(self._inside(b)) for b in holders)

    def _one_block_each(self) -> list[nn.Module]:
        """The last resort, for a layer with several attentions: each counts as a layer."""
        alone = [
            next((m for m in each.stack[1:] if len(self._inside(m)) == 1), each.stack[-1])
            for each in self.attentions
        ]
        return list(dict.fromkeys(alone))

    def _inside(self, module: nn.Module) -> list[_AttentionCall]:
        return [each for each in self.attentions if module in each.stack]

    def _one_layer(self, seen: list[_AttentionCall]) -> bool:
        """Whether this is one attention, or single heads that all read the same input."""
        if len(seen) == 1:
            return True
        depth = len(_common(seen))
        sources = {id(self.inputs[each.stack[depth]]) for each in seen if len(each.stack) > depth}
        return all(each.attention.shape[1] == 1 for each in seen) and len(sources) < 2


def _common(seen: list[_AttentionCall]) -> list[nn.Module]:
    """The modules that all of these were inside, outermost first."""
    return [module for module in seen[0].stack if all(module in each.stack for each in seen)]
