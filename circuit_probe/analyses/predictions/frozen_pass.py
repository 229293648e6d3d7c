"""One forward pass of the frozen model, which keeps each set of nodes' tensors and their graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuit_probe.analyses.predictions.freezing import Freezer
from circuit_probe.analyses.predictions.node_sets import ModelNodes, NodeSet
from circuit_probe.analyses.predictions.node_writes import WriteMap
from circuit_probe.engine.runs.feature_sites import host_of, input_of_dictionary
from circuit_probe.engine.runs.head_weights import Wiring
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Site
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.hooks.attention_hooks import Hook
from circuit_probe.models.hooks.changes import Around, unwatched
from circuit_probe.models.hooks.module_io import at_input, at_output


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
