"""Which tensors of the trial run were made from which, and in which modules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from circuit_probe.models.anatomy.parts import Anatomy, Part
from circuit_probe.models.anatomy.trial_run import TrialRun, differ
from circuit_probe.models.hooks.attention import Attention
from circuit_probe.models.hooks.attention_hooks import AttentionLayer, Hook
from circuit_probe.models.hooks.changes import Changes, Forward, Mode, unwatched
from circuit_probe.models.hooks.module_io import first_tensor, input_of
from circuit_probe.models.hooks.stored_weights import is_matrix

_RESHAPES = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"),
    *("to", "type", "type_as", "float", "double", "contiguous", "clone", "detach", "dropout"),
    *("__getitem__", "expand", "expand_as", "repeat"),
}
"""These give their first argument back, in another shape or type at most, and so make no node."""


@dataclass(eq=False)
class Node:
    """A tensor that depends on the tokens. Weights, masks and positions have none."""

    op: str
    parents: tuple[Node, ...]
    value: Tensor
    visit: Visit | None
    order: int
    constant: Tensor | float | None = None
    """The other operand, where that is a number or a tensor with no node."""

    def ancestors(self, stop: Collection[Node] = ()) -> set[Node]:
        """Itself and all that it was made from, back to and including any of `stop`."""
        found, pending = {self}, [self]
        while pending:
            node = pending.pop()
            fresh = [] if node in stop else [p for p in node.parents if p not in found]
            found.update(fresh)
            pending += fresh
        return found

    @property
    def factor(self) -> float | None:
        """If this is its one parent times a number, the number."""
        single = not isinstance(self.constant, Tensor) or self.constant.numel() == 1
        if len(self.parents) != 1 or self.constant is None or not single:
            return None
        number = float(self.constant)
        return number if self.op == "mul" else 1 / number if self.op == "div" and number else None


@dataclass(eq=False)
class Visit:
    """One call of a module. `source` is the node of its input `x`, and `result` of its output."""

    module: nn.Module
    outer: Visit | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    source: Node | None
    x: Tensor | None
    result: Node | None = None
    y: Tensor | None = None
    returned: Any = None
    inner: list[Visit] = field(default_factory=list)

    def all(self) -> Iterator[Visit]:
        """Itself and the visits inside it, outer ones first."""
        yield self
        for visit in self.inner:
            yield from visit.all()

    def outermost(self, wanted: Callable[[Visit], bool]) -> list[Visit]:
        """The wanted visits inside this one, without those that lie inside another of them."""
        return [
            v for each in self.inner for v in ([each] if wanted(each) else each.outermost(wanted))
        ]

    def holds(self, visit: Visit | None) -> bool:
        """Whether that visit is this one, or happened inside it."""
        while visit is not None and visit is not self:
            visit = visit.outer
        return visit is self

    @cached_property
    def has_matrix(self) -> bool:
        return any(map(is_matrix, self.module.parameters()))


def part(visit: Visit) -> Part:
    assert visit.x is not None and visit.y is not None
    return Part(visit.module, visit.x, visit.y)


def scaled(node: Node | None) -> tuple[Node | None, float]:
    """The node that this one is a plain multiple of, and the multiple."""
    gain = 1.0
    while node is not None and (factor := node.factor) is not None:
        node, gain = node.parents[0], gain * factor
    return node, gain


class Dataflow(Mode):
    """Builds the graph of `Node`s and the tree of `Visit`s while a forward pass runs."""

    def __init__(self, tokens: Tensor) -> None:
        super().__init__()
        self.root = self._visit = Visit(nn.Module(), None, (), {}, None, None)
        self.nodes = [Node("tokens", (), tokens, None, 0)]
        # The tensor is kept, or a later one could take its id.
        self._by_id = {id(tokens): (tokens, self.nodes[0])}

    def record(self, changes: Changes, modules: list[nn.Module]) -> None:
        for module in modules:
            changes.wrap(module, partial(self._enter, module))
        changes.enter(self)

    def release(self) -> None:
        """Drop the activations, which the graph's cycles would keep until garbage is collected."""
        self._by_id.clear()
        for held in (*self.nodes, *self.root.all()):
            vars(held).clear()

    def node(self, tensor: Tensor | None) -> Node | None:
        return self._by_id.get(id(tensor), (None, None))[1]

    def _note(self, op: str, result: Tensor, parents: tuple[Node, ...], constant: Any) -> Node:
        node = Node(op, parents, result, self._visit, len(self.nodes), constant)
        self.nodes.append(node)
        self._by_id[id(result)] = (result, node)
        return node

    def handle(self, func: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        outputs = list(_tensors(args[0] if name == "__setitem__" else result))
        if not outputs or name.endswith("_like") or name.startswith("new_"):
            return result
        first = self.node(args[0]) if args else None
        if name in _RESHAPES and name != "__getitem__" and first is None:
            return result
        whole = first is not None and name in _RESHAPES and outputs[0].numel() == args[0].numel()
        if first is not None and whole and not (name == "__getitem__" and list(_tensors(args[1:]))):
            self._by_id[id(outputs[0])] = (outputs[0], first)
            return result
        given = list(_tensors((args, tuple(kwargs.values()))))
        parents = tuple(node for node in map(self.node, given) if node is not None)
        if not parents:
            return result
        op = name.strip("_").removeprefix("r" if name in ("__radd__", "__rmul__") else "")
        op = {"iadd": "add", "imul": "mul", "truediv": "div"}.get(op, op)
        op = op if kwargs.get("alpha", 1) == 1 else "other"
        constant = None
        # Keeping the other operand of a product would keep a float32 copy of a weight.
        elementwise = op in ("add", "mul") or (op == "div" and first is not None)
        if elementwise and len(args) == 2 and len(parents) == 1 and not kwargs:
            constant = args[first is not None]
            constant = constant if isinstance(constant, Tensor | int | float) else None
        for output in outputs:
            node = self._note(op, output, parents, constant)
            if any(output is each for each in given) and output._base is not None:
                # Writing into a view changes the whole.
                earlier = self.node(output._base)
                self._note("write", output._base, (node, earlier) if earlier else (node,), None)
        return result

    def _enter(self, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        x = input_of(args, kwargs)
        visit = Visit(module, self._visit, args, kwargs, self.node(x), _kept(x))
        self._visit.inner.append(visit)
        outer, self._visit = self._visit, visit
        result = forward(*args, **kwargs)
        self._visit, y = outer, first_tensor(result)
        visit.result, visit.y, visit.returned = self.node(y), _kept(y), result
        return result


def _kept(tensor: Tensor | None) -> Tensor | None:
    with unwatched():
        return None if tensor is None else tensor.detach().clone()


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)


class TracedRun:
    def __init__(self, trial: TrialRun, anatomy: Anatomy) -> None:
        self.trial, self.anatomy, self.tokens = trial, anatomy, trial.tokens
        self.flow = Dataflow(self.tokens)
        self.z: dict[int, Node] = {}
        """By layer, the node of the heads' outputs: the pattern times the values."""
        self.z_values: dict[int, Tensor] = {}
        self.samples: dict[int, Attention] = {}
        self.mixes: dict[tuple[type, ...], bool] = {}
        """By the classes of a block and a writer, whether that sublayer mixes positions."""
        self.logits = trial.quietly(self._run)
        visits = list(self.flow.root.all())
        self.runs = Counter(visit.module for visit in visits)
        self.visits = {visit.module: visit for visit in visits}

    def takes_tokens(self, visit: Visit) -> bool:
        """Whether a module is given one vector for each token, and nothing else."""
        n = self.tokens.numel()
        shaped = all(
            t is not None and t.ndim > 1 and t.shape[:-1].numel() == n for t in (visit.x, visit.y)
        )
        alone = sum(isinstance(each, Tensor) for each in (*visit.args, *visit.kwargs.values())) == 1
        return visit.has_matrix and shaped and alone and self.runs[visit.module] == 1

    def _run(self) -> Tensor:
        with Changes() as changes:
            for layer in self.anatomy.attention.values():
                changes.wrap(layer.module, partial(self._attend, layer))
            self.flow.record(changes, self.trial.modules)
            return self.trial.adapter.call(self.tokens)

    def _attend(self, layer: AttentionLayer, forward: Forward, args: Any, kwargs: Any) -> Any:
        first = len(self.flow.nodes)

        def mark(z: Tensor) -> None:
            def is_z(node: Node) -> bool:
                if layer.pieces > 1:  # The model has joined the pieces itself.
                    return node.op == "cat" and not differ(node.value, z, 0)
                return node.value.untyped_storage().data_ptr() == z.untyped_storage().data_ptr()

            self.z_values[layer.layer] = z.clone()
            if node := next(filter(is_z, self.flow.nodes[first:]), None):
                self.z[layer.layer] = node

        hooks: dict[str, Hook] = {"z": mark, "view": partial(self.samples.__setitem__, layer.layer)}
        return layer.run(partial(forward, *args, **kwargs), hooks)
