"""A model as a graph of edges: what each node writes, and how to give a node its own input.

The model keeps its one residual stream. A head gets an input of its own by adding, to its columns
of the projection's output, the change that this input makes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuit_probe.analyses.patching.metrics import Metric, in_blocks
from circuit_probe.analyses.patching.nodes import Nodes, Stage
from circuit_probe.engine.runs.head_weights import AttentionWiring, Wiring
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.shortcuts import TokenIndex
from circuit_probe.engine.runs.stream_ends import unembedding
from circuit_probe.engine.sites import Args, Kwargs, Recording, Site
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.hooks.attention_hooks import Hook, Stop
from circuit_probe.models.hooks.changes import Around, Forward
from circuit_probe.models.hooks.upcasting import upcast

StreamRows = Float[Tensor, "token d_model"]
Objective = Callable[[StreamRows], Float[Tensor, "pair"]]
"""A function of the final stream at the metric's reads, for some copies of the batch."""
Fed = Sequence[list[int]]
"""For queries, keys and values, or for an MLP alone: the nodes that get an input of their own."""
NodeInputs = Sequence[Float[Tensor, "node token d_model"]]
"""The streams that those read, each at the first so many of the tokens that are being computed."""


@dataclass
class Taps:
    """The hooks and module wrappers to give `session.run`."""

    hooks: list[tuple[Site, Hook]] = field(default_factory=list)
    around: list[tuple[nn.Module, Around]] = field(default_factory=list)


class Graph:
    """One model's edges. Making it refuses a model that has none."""

    def __init__(self, session: Session) -> None:
        self.session, self.nodes = session, session.once(Nodes)
        self.wiring, self.readout = session.once(Wiring), session.once(unembedding)
        self.first, self.last = Site("residual", 0), Site("residual", session.n_layers)
        self.coupled: set[Stage] = set()
        """Attentions in which a norm makes each head's write depend on the others."""
        for stage in self.nodes.stages:
            self.wiring.norm(stage.sublayer)
            if stage.attends:
                heads = self.heads(stage)
                if len({wire.projection for wire in heads.wires}) < len(heads.projections):
                    raise UnsupportedModelError(
                        f"In {session.name}, layer {heads.layer}'s attention reads the stream by "
                        "more than queries, keys and values, so it has no edges. cp.patch works."
                    )
                assert heads.output is not None
                if heads.after.eps is not None or not all(w.separate for w in heads.wires):
                    self.coupled.add(stage)

    def heads(self, stage: Stage) -> AttentionWiring:
        return self.wiring.attention(stage.sublayer.layer)

    def stream_sites(self) -> list[Site]:
        """The sites that add up to the stream that each stage reads."""
        sites = [Site("residual", layer) for layer in range(self.session.n_layers + 1)]
        return [*sites, *dict.fromkeys(w for s in self.nodes.stages for w in self._earlier(s))]

    def sites(self) -> list[Site]:
        """All that a run must record for the methods here."""
        return list(dict.fromkeys([*self.stream_sites(), *self.output_sites()]))

    def input_sites(self) -> list[Site]:
        """What it must record as well, if `feed` is to start from that run."""
        stages = (stage for stage in self.nodes.stages if stage.sublayer.kind != "mlp")
        return [site for stage in stages for site in self.inputs(stage)]

    def output_sites(self) -> list[Site]:
        """Where the embedding and every node put their outputs."""
        return [self.first, *(stage.site for stage in self.nodes.stages)]

    def inputs(self, stage: Stage) -> list[Site]:
        """Where a stage's input is replaced: after its norm, or after its projections."""
        layer = stage.sublayer.layer
        if not stage.attends:
            return [Site(f"{stage.sublayer.kind}_input", layer)]
        return [Site("projection", layer, i) for i in range(len(self.heads(stage).projections))]

    def stream(self, run: Recording, stage: Stage, tokens: TokenIndex) -> StreamRows:
        """The residual stream that a stage read in a recorded run."""
        entering = self.rows(run[Site("residual", stage.sublayer.layer)], tokens)
        return sum((self.rows(run[site], tokens) for site in self._earlier(stage)), entering)

    def rows(
        self, x: Float[Tensor, "batch pos ..."], tokens: TokenIndex
    ) -> Float[Tensor, "token ..."]:
        """An activation at some tokens, in full precision and on the session's device."""
        found = x.flatten(0, 1).index_select(0, tokens.to(x.device))
        return found.to(self.session.device, self.session.trial.dtype)

    def measure(self, metric: Metric, final: StreamRows) -> Float[Tensor, "pair"]:
        """A batch's metric, from the final stream at the tokens that the metric reads."""
        return metric.of_stream(self.readout, final)

    def divergence(
        self, metric: Metric, clean: StreamRows, final: StreamRows
    ) -> Float[Tensor, "pair"]:
        """The KL divergence of each pair's predictions from those of the `clean` final stream."""

        def of_block(logits: Tensor, reads: Tensor) -> Tensor:
            return kl_divergence(self.readout.logits(clean[reads]), logits)

        reads = torch.arange(len(final)) % len(clean)
        return metric.per_pair(in_blocks(of_block, final, self.readout, reads))

    def difference(
        self, stage: Stage, new: Tensor, old: Tensor, nodes: list[int] | None = None
    ) -> Float[Tensor, "node token d_model"]:
        """How each node's write changes, when a stage's output goes from `old` to `new`.

        Under a norm after the attention, each head's write is divided by the scale of their sum,
        and the heads share the output bias equally.
        """
        if not stage.attends:
            return (new - old)[None]
        wiring, chosen = self.heads(stage), slice(None) if nodes is None else nodes
        output, after = wiring.output, wiring.after
        W_O = output.weight.unflatten(0, (new.shape[1], -1))
        if after.gain is None:
            written = _by_head((new - old)[:, chosen].transpose(0, 1), W_O, nodes)
        else:
            now, then = (after.scale(output(z.flatten(1)))[..., None] for z in (new, old))
            written = _by_head((new / now - old / then)[:, chosen].transpose(0, 1), W_O, nodes)
            written = written + (1 / now - 1 / then)[:, 0] * output.bias.to(new) / new.shape[1]
            written = after.centred(written) * after.gain.to(new)
        return written if wiring.heads.gain == 1 else written * wiring.heads.gain

    def write_change(
        self, source: int, new: Recording, old: Recording, tokens: TokenIndex
    ) -> StreamRows:
        """What one source writes in a run, minus what it writes in another."""
        if source == 0:
            return self.rows(new[self.first], tokens) - self.rows(old[self.first], tokens)
        stage = self.nodes.stage_of(source)
        now, then = (self.rows(run[stage.site], tokens) for run in (new, old))
        return self.difference(stage, now, then, [source - stage.sources.start])[0]

    def total_difference(self, stage: Stage, new: Tensor, old: Tensor) -> StreamRows:
        """The sum of `difference` over a stage's nodes, in less time and memory."""
        if not stage.attends:
            return new - old
        wiring = self.heads(stage)
        now, then = wiring.after(wiring.output(torch.stack([new, old]).flatten(2)))
        return (now - then) * wiring.heads.gain

    def feed(
        self,
        taps: Taps,
        stage: Stage,
        base: Recording,
        stream: StreamRows,
        tokens: TokenIndex,
        fed: Fed,
        given: Callable[[], NodeInputs],
        needed: Sequence[int] | None = None,
    ) -> None:
        """Have some of a stage's targets read the `given` streams at these tokens.

        The rest read what they did in the run `base`, whose stream at these tokens is `stream`.
        If only some heads' outputs are `needed`, the others' may come out wrong.
        """
        norm = self.wiring.norm(stage.sublayer)
        if not stage.attends:
            (site,) = self.inputs(stage)

            def read(live: Tensor) -> Tensor:
                # An MLP treats each token alone, so what it reads at the others does not matter.
                x, old = given()[0][0], base.get(site, live)
                at = tokens[: len(x)].to(old.device)
                return old.flatten(0, 1).index_put((at,), norm(x).to(old)).view(old.shape)

            taps.hooks.append((site, read))
            return
        wiring, inputs = self.heads(stage), cache(given)
        normed = cache(lambda: norm(stream))
        turns = self.turns(stage, {*fed[1], *fed[2]}, needed)

        def project(part: int, _: Tensor) -> Tensor:
            old = base[Site("projection", wiring.layer, part)]
            kinds = [k for k, wire in enumerate(wiring.wires) if fed[k] and wire.projection == part]
            if not kinds:
                return old[None]
            shift = old.new_zeros(max(turns) + 1 if kinds[-1] else 1, len(tokens), old.shape[-1])
            for kind in kinds:
                x, own = inputs()[kind], [h // wiring.group if kind else h for h in fed[kind]]
                n, columns = x.shape[1], wiring.wires[kind].columns[own]
                moved = _by_head(norm(x) - normed()[:n], wiring.reader(kind)[0], own)
                turn = torch.tensor([turns[head] if kind else 0 for head in fed[kind]])
                shift[turn[:, None], :n, columns] = moved.mT.to(shift)
            whole = old.flatten(0, 1).expand(len(shift), -1, -1)
            return whole.index_add(1, tokens.to(old.device), shift).view(-1, *old.shape)

        self.split(taps, stage, project, turns)

    def turns(self, stage: Stage, apart: set[int], needed: Sequence[int] | None) -> list[int]:
        """Each head's turn at the keys and values that it shares with others.

        The heads of `apart` read inputs of their own, so each needs a turn of its own.
        """
        group, heads = self.heads(stage).group, range(stage.n_nodes)
        if stage in self.coupled:
            return [head % group for head in heads]
        turns, usual = [0] * len(heads), set(heads if needed is None else needed) - apart
        taken = Counter({head // group for head in usual})
        for head in sorted(apart):
            turns[head] = taken[head // group]
            taken[head // group] += 1
        return turns

    def split(
        self, taps: Taps, stage: Stage, project: Callable[[int, Tensor], Tensor], turns: list[int]
    ) -> None:
        """`project` takes a projection's output, and gives one for each turn, or one for all."""
        wiring, split = self.heads(stage), _SharedKeys(project, turns)
        taps.hooks += [(site, partial(split.project, site.part)) for site in self.inputs(stage)]
        if any(turns):
            taps.hooks += [
                (Site(kind, wiring.layer), partial(split.meet, kind)) for kind in ("key", "value")
            ]
            parts = enumerate(wiring.heads.projections)
            taps.around += [(part.module, partial(split.again, i)) for i, part in parts]
            taps.around.append((wiring.heads.whole, split.each_turn))

    def _earlier(self, stage: Stage) -> list[Site]:
        """The writes of its own layer that a stage reads."""
        seen = self.session.stream.sublayers[: stage.sublayer.sees]
        return [Site(s.kind, s.layer) for s in seen if s.layer == stage.sublayer.layer]


def kl_divergence(clean: Float[Tensor, "row d_vocab"], logits: Tensor) -> Float[Tensor, "row"]:
    """Of a prediction from the clean one, in nats. Both are given as logits."""
    wanted = clean.log_softmax(1)
    return (wanted.exp() * (wanted - logits.log_softmax(1)).where(wanted.isfinite(), 0)).sum(1)


class _SharedKeys:
    """Gives each query head its own keys and values, in a model that shares them.

    The attention runs up to its keys and values once for each turn. The last of those runs, which
    is turn 0, takes each head's keys and values from that head's turn, and goes on.
    """

    def __init__(self, project: Callable[[int, Tensor], Tensor], turns: list[int]) -> None:
        self._project, self._turns, self._turn = project, turns, 0
        self._outputs: dict[int, Tensor] = {}
        self._shapes: dict[int, torch.Size] = {}
        self._met: dict[str, Tensor] = {}

    def project(self, part: int, y: Tensor) -> Tensor:
        """The hook on a projection's output."""
        self._outputs[part] = self._project(part, y)
        return self._own(part)

    def again(self, part: int, forward: Forward, args: Args, kwargs: Kwargs) -> Tensor:
        """Wraps a projection, so that it is computed only once."""
        if part in self._shapes:
            return self._own(part).reshape(self._shapes[part])
        result = forward(*args, **kwargs)
        self._shapes[part] = result.shape
        return result

    def each_turn(self, forward: Forward, args: Args, kwargs: Kwargs) -> object:
        """Wraps the whole attention."""
        for self._turn in range(max(self._turns), 0, -1):  # noqa: B020
            with suppress(Stop):
                forward(*args, **kwargs)
        self._turn = 0
        return forward(*args, **kwargs)

    def meet(self, kind: str, x: Float[Tensor, "batch pos head d_head"]) -> Tensor:
        """The hook on the keys, and on the values."""
        now = torch.tensor(self._turns, device=x.device)[:, None] == self._turn
        self._met[kind] = x.where(now, self._met[kind]) if kind in self._met else x
        if self._turn and kind == "value":
            raise Stop
        return self._met[kind]

    def _own(self, part: int) -> Tensor:
        outputs = self._outputs[part]
        return outputs[self._turn % len(outputs)].clone()


def _by_head(
    x: Float[Tensor, "chosen token d_in"],
    weight: Float[Tensor, "head d_in d_out"],
    heads: list[int] | None,
) -> Float[Tensor, "chosen token d_out"]:
    """Each chosen head's input times its weights. Autograd keeps no copy in a wider type."""
    if heads is None or heads == list(range(len(weight))):
        return x @ upcast(weight, x)
    # Gathering the weights for one product would take longer than the products do.
    return torch.stack([own @ upcast(weight[h], x) for own, h in zip(x, heads, strict=True)])
