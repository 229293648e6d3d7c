"""One forward pass of the frozen model, which keeps each set of nodes' tensors and their graph.

From those comes what a set writes to the residual stream, as a linear map that runs both ways.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuit_probe.analyses.predictions.freezing import Freezer
from circuit_probe.analyses.predictions.node_sets import ModelNodes, NodeSet
from circuit_probe.engine.runs.feature_sites import host_of, input_of_dictionary
from circuit_probe.engine.runs.head_weights import Wiring
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Site
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.hooks.attention_hooks import Hook
from circuit_probe.models.hooks.changes import Around, Changes, unwatched
from circuit_probe.models.hooks.module_io import at_input, at_output

Rows = Float[Tensor, "row width"]
"""On the CPU."""


class FrozenPass:
    def __init__(
        self,
        session: Session,
        nodes: ModelNodes,
        tokens: Int[Tensor, "1 pos"],
        freezer: Freezer,
        leaves: Collection[NodeSet],
        replacement: Callable[[NodeSet], Tensor] | None = None,
    ) -> None:
        """With `replacement`, each activation is kept, and the model goes on from that instead."""
        self._session, self._freezer = session, freezer
        self._leaves, self._replacement = leaves, replacement
        self.tensors: dict[NodeSet, dict[str, Tensor]] = defaultdict(dict)
        """`activation`. Heads and neurons also have `projected` and `written`, heads `query`, `key`
        and `pattern`, and features what is `encoded`."""
        self.reads: dict[NodeSet, list[Tensor]] = defaultdict(list)
        """The stream that a set reads, once for each module that is given it."""
        self._hooks: list[tuple[Site, Hook]] = []
        self._around: list[tuple[nn.Module, Around]] = []
        for index, each in enumerate(nodes.sets):
            self._tap_input(each)
            if each.site.dictionary is None:
                self._tap_nodes(each)
            elif each.kind == "skip":
                self._tap_dictionary(nodes.sets[index - 2 : index + 1])

        final: list[Tensor] = []
        self._hooks.append((Site("residual", session.n_layers), lambda x: final.append(x.clone())))
        self.logits: Float[Tensor, "1 d_vocab"] = session.run(
            tokens,
            self._hooks,
            logits_at=None if replacement else tokens.new_tensor([tokens.shape[1] - 1]),
            gradients=True,
            around=self._around + freezer.wrappers(),
        )
        """Only without a replacement."""
        self.final: Float[Tensor, "1 pos d_model"] = final[0]

    def write_map(self, each: NodeSet) -> WriteMap:
        tensors = self.tensors[each]
        activation = tensors["activation"]
        sample = activation.detach()[0, 0].flatten()
        if not each.has_units:
            return WriteMap(lambda rows, _: rows, sample, activation, activation)
        if (dictionary := each.site.dictionary) is not None:
            encoded = tensors["encoded"].detach()
            return WriteMap(
                lambda rows, at: dictionary.change(rows, torch.zeros_like(rows), encoded[:, at]),
                *(sample, activation, activation),
            )
        _, project = self._projection(each)
        return WriteMap(
            lambda rows, _: project(rows), sample, tensors["projected"], tensors["written"]
        )

    def _tap_input(self, each: NodeSet) -> None:
        read, sublayer = partial(self._keep, each, "reads"), each.sublayer
        if sublayer is None:
            self._hooks += [(host_of(each.site), read)] if each.sources else []
        elif sublayer.sees == sum(s.layer < sublayer.layer for s in self._session.stream.sublayers):
            self._hooks.append((Site("residual", sublayer.layer), read))
        else:
            readers = [sublayer.norm.module] if sublayer.norm else sublayer.readers
            self._around += [(module, at_input(read)) for module in readers]
        if sublayer is not None and sublayer.kind == "mixer":  # Nothing inside it is frozen.
            self._hooks.append((Site("mixer_input", sublayer.layer), Tensor.detach))

    def _tap_nodes(self, each: NodeSet) -> None:
        self._hooks.append((each.site, partial(self._activation, each)))
        if (sublayer := each.sublayer) is None:
            return
        if sublayer.kind == "attention":
            for kind in ("query", "key"):
                self._hooks.append((Site(kind, sublayer.layer), partial(self._keep, each, kind)))
            self._hooks.append((Site("pattern", sublayer.layer), partial(self._pattern, each)))
        if each.has_units:
            module, _ = self._projection(each)
            self._around.append((module, at_output(partial(self._keep, each, "projected"))))
            write = Site(sublayer.kind, sublayer.layer)
            self._hooks.append((write, partial(self._keep, each, "written")))

    def _tap_dictionary(self, sets: Sequence[NodeSet]) -> None:
        """Splice it in as `runtime/feature_sites.py` does, but with its gates frozen too."""
        features, error, skip = sets
        dictionary, freezer = features.site.dictionary, self._freezer
        assert dictionary is not None

        def split(x: Tensor) -> Tensor:
            source = self.tensors[features]["encoded"].to(x.device)
            active = dictionary.encode(source)
            left_out = x - dictionary.decode(active, source)
            passed = dictionary.decode(torch.zeros_like(active), source)
            moved = dictionary.change(self._activation(features, active), active, source)
            moved = moved + self._activation(error, left_out) - left_out
            moved = moved + self._activation(skip, passed) - passed
            with unwatched():
                return freezer.either(x.detach, x + moved.to(x))

        encoded = input_of_dictionary(features.site)
        self._hooks.append((encoded, lambda x: self.tensors[features].update(encoded=x.clone())))
        self._hooks.append((host_of(features.site), lambda x: freezer.frozen(split, (x,), {})))

    def _projection(self, each: NodeSet) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
        """The module whose output is the projection of heads or neurons; and that projection."""
        sublayer, adapter, wiring = each.sublayer, self._session.adapter, self._session.once(Wiring)
        assert sublayer is not None
        # TransformerLens multiplies by these weights in a larger module, so they are read out.
        if sublayer.heads is None:
            assert sublayer.neurons is not None
            if adapter.inline_neurons(sublayer.layer):
                return sublayer.readers[0], wiring.down(sublayer)
            return sublayer.neurons, sublayer.neurons
        if adapter.inline_heads(sublayer.layer):
            return sublayer.heads.whole, wiring.attention(sublayer.layer).output
        return sublayer.heads.output.module, sublayer.heads.output.module

    @unwatched()
    def _keep(self, each: NodeSet, name: str, x: Tensor) -> Tensor:
        """A copy goes on, since the model may write into what it is given."""
        if not x.requires_grad:
            raise UnsupportedModelError(
                f"In {self._session.name}, no gradient reaches {each.name}, so its flows would be "
                "wrong. Does a hook detach an activation, or run under no_grad?"
            )
        kept = x.detach().clone() if self._replacement else x.clone()
        if name == "reads":
            self.reads[each].append(kept)
        else:
            self.tensors[each][name] = kept
        return x if self._replacement else kept.clone()

    @unwatched()
    def _activation(self, each: NodeSet, x: Tensor) -> Tensor:
        if self._replacement:
            self.tensors[each]["activation"] = x.detach().clone()
            x = x if each.kind == "skip" else self._replacement(each).to(x)
        if self._replacement or each in self._leaves or not x.requires_grad:
            x = x.detach().requires_grad_()
        return x.clone() if self._replacement else self._keep(each, "activation", x)

    def _pattern(self, each: NodeSet, x: Tensor) -> Tensor:
        if not self._replacement:
            self.tensors[each]["pattern"] = x
        return self._freezer.held(x, lambda real: real)


@contextmanager
def calling_projections(session: Session) -> Iterator[None]:
    """For calling the model's projections directly, as every method of a `WriteMap` does."""
    with Changes() as changes, torch.enable_grad():
        session.trial.hush(changes)
        session.precision.apply(changes, gradients=True)
        yield


@dataclass
class WriteMap:
    """A write is made in two steps, which give `projected` and `written` in one frozen run.

    A projection, such as an attention's output matrix, treats every position alike. What follows
    it, such as a frozen norm, may differ from one position to the next.
    """

    project: Callable[[Float[Tensor, "1 row width"], list[int]], Float[Tensor, "1 row d_model"]]
    """It is also told each row's position, by which a dictionary may scale its features."""
    sample: Float[Tensor, "width"]
    """One input of the projection, for its size, type and device."""
    projected: Float[Tensor, "... d_model"]
    written: Float[Tensor, "1 pos d_model"]

    def to_stream(self, changes: Rows, positions: Sequence[int]) -> Rows:
        """How the stream changes when the activation at each position changes by that row."""
        given = torch.cat([changes, torch.zeros_like(changes[:1])]).to(self.sample)
        outputs = self.project(given[None], [*positions, 0])[0].detach()
        rows = outputs[:-1] - outputs[-1]
        if not self._written_as_projected:
            probe = torch.zeros_like(self.written, requires_grad=True)
            (back,) = torch.autograd.grad(self.written, self.projected, probe, create_graph=True)
            rows = _through(back, probe, rows, positions)
        return rows.cpu()

    def from_stream(self, gradients: Rows, positions: Sequence[int]) -> Rows:
        """The gradient at the activation, from each gradient at the stream of that position."""
        if not self._written_as_projected:
            gradients = _through(self.written, self.projected, gradients, positions)
        given = self.sample.new_zeros(1, len(gradients), len(self.sample), requires_grad=True)
        outputs = self.project(given, list(positions))
        return torch.autograd.grad(outputs, given, gradients[None].to(outputs))[0][0].cpu()

    @cached_property
    def _written_as_projected(self) -> bool:
        return torch.equal(self.projected.flatten().to(self.written), self.written.flatten())


def _through(output: Tensor, given: Tensor, rows: Rows, positions: Sequence[int]) -> Rows:
    """Pass each row back from `output` to `given`, at its position, where positions do not mix."""
    width = rows.shape[1]
    found = torch.zeros(rows.shape, dtype=rows.dtype)
    if not output.requires_grad:  # An edit has replaced the whole write.
        return found
    waiting = list(enumerate(positions))
    while waiting:  # One backward pass serves one row at each position.
        row_at = {position: row for row, position in waiting}
        waiting = [(row, position) for row, position in waiting if row_at[position] != row]
        pushed = output.new_zeros(output.numel() // width, width)
        pushed[list(row_at)] = rows[list(row_at.values())].to(pushed)
        (back,) = torch.autograd.grad(output, given, pushed.view(output.shape), retain_graph=True)
        found[list(row_at.values())] = back.reshape(-1, width)[list(row_at)].to(found)
    return found
