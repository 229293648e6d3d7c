"""The activations that a hook can read or edit, called sites, and how a hook is put on each.

| site | activation |
| --- | --- |
| `residual` | the stream that enters a layer; past the last layer, the final stream |
| `attention`, `mlp`, `mixer` | what that sublayer writes to the stream |
| `mlp_input`, `mixer_input` | what it reads, after its norm |
| `neuron` | an MLP's activations |
| `projection` | the output of an attention's `part`-th input projection |
| `query`, `key`, `value` | `[batch, pos, head, d_head]`, as they meet, one for each query head |
| `pattern` | `[batch, query, head, key]` |
| `z` | the pattern times the values |
| `head` | what the output projection reads of each head: `z`, after any gate |
| `feature`, `error` | a dictionary's features, and what they leave out: see `feature_sites.py` |
| `view` | an `Attention`, to read only |

Others are `[batch, pos, width]`. The five from `query` to `z`, and `view`, need no stream.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

from torch import Tensor, nn

from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.anatomy.parts import Anatomy, Stream
from circuit_probe.models.anatomy.refusals import unsupported
from circuit_probe.models.dictionaries.dictionary import Dictionary
from circuit_probe.models.hooks.attention_hooks import KINDS, AttentionLayer, Hook
from circuit_probe.models.hooks.changes import Around, Changes, Forward, unwatched
from circuit_probe.models.hooks.module_io import at_input, at_output


class Site(NamedTuple):
    kind: str
    layer: int
    part: int = 0
    dictionary: Dictionary | None = None
    """Whose features or error it is."""

    def __str__(self) -> str:
        return f"{self.kind} of layer {self.layer}"


Hooks = Iterable[tuple[Site, Hook]]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
"""`Args` and `Kwargs` are the arguments of a call that we have wrapped."""


class Port(NamedTuple):
    """A site that is some modules' input or output."""

    modules: Sequence[nn.Module]
    side: Callable[[Callable[[Tensor], Tensor]], Around]
    shape: tuple[int, ...] = (-1,)
    """Of one token's activation."""
    gain: float = 1.0
    """What the model multiplies a module's output by, before it adds it to the stream."""


def in_attention(site: Site) -> bool:
    return site.kind in KINDS or site.kind in ("shape", "output")


def find_port(site: Site, anatomy: Anatomy, stream: Callable[[], Stream]) -> Port:
    if site.kind == "residual":
        if site.layer < len(anatomy.blocks):
            return Port([anatomy.blocks[site.layer]], at_input)
        return Port([stream().final], partial(_in_call, stream().final_call))
    of_heads = site.kind in ("head", "projection")
    kind = "attention" if of_heads else "mlp" if site.kind == "neuron" else site.kind
    sublayer = stream().find(kind.removesuffix("_input"), site.layer)
    if sublayer is not None:
        heads = sublayer.heads
        if site.kind.endswith("_input"):
            return Port(sublayer.readers, at_input)
        if site.kind == kind:
            return Port([sublayer.writer], at_output, gain=sublayer.gain)
        if site.kind == "neuron" and sublayer.neurons is not None:
            return Port([sublayer.neurons], at_input)
        if site.kind == "head" and heads is not None:
            return Port([heads.output.module], at_input, (anatomy.n_heads, -1))
        if site.kind == "projection" and heads is not None:
            return Port([heads.projections[site.part].module], at_output)
    raise unsupported(f"This model has no {site} that can be read")


def _in_call(wanted: int, change: Callable[[Tensor], Tensor]) -> Around:
    """For a final norm that first runs `wanted` times in each forward pass, on other things."""
    calls = cycle(range(wanted + 1))
    return at_input(lambda x: change(x) if next(calls) == wanted else x)


def tap_port(
    changes: Changes, found: Port, hook: Hook, size_of: Callable[[Tensor], tuple[int, ...] | None]
) -> None:
    """Put a hook on a port.

    Some models flatten their tokens, so `size_of` gives an activation's rows and columns; or
    `None`, to leave it alone.
    """
    last: list[Tensor] = []

    def change(x: Tensor) -> Tensor:
        if last and last[0] is x:
            return last[1]
        with unwatched():
            if (size := size_of(x)) is None:
                return x
            shaped = x.reshape(*size, *found.shape)
            new = hook(shaped if found.gain == 1 else shaped * found.gain)
            if new is not None:
                new = (new if found.gain == 1 else new / found.gain).reshape(x.shape).to(x)
        if len(found.modules) > 1:  # They all read one activation, which is edited once.
            last[:] = [x, x if new is None else new]
        return x if new is None else new

    for module in found.modules:
        changes.wrap(module, found.side(change))


def tap_attention(
    changes: Changes,
    layers: dict[int, AttentionLayer],
    hooks: dict[Site, Hook],
) -> None:
    by_layer: dict[int, dict[str, Hook]] = defaultdict(dict)
    for site, hook in hooks.items():
        by_layer[site.layer][site.kind] = hook

    def attend(layer: int, forward: Forward, args: Args, kwargs: Kwargs) -> object:
        return layers[layer].run(partial(forward, *args, **kwargs), by_layer[layer])

    for layer in by_layer:
        if layer not in layers:
            raise UnsupportedModelError(f"Layer {layer} of this model has no attention.")
        changes.wrap(layers[layer].module, partial(attend, layer))


def chained(hooks: Hooks) -> dict[Site, Hook]:
    """Hooks on one site act in the order given, each on what the last has left."""
    listed: dict[Site, list[Hook]] = defaultdict(list)
    for site, hook in hooks:
        listed[site].append(hook)

    def in_turn(chain: list[Hook], x: Any) -> Tensor | None:
        edited = None
        for hook in chain:
            if (new := hook(x)) is not None:
                x = edited = new
        return edited

    return {site: partial(in_turn, chain) for site, chain in listed.items()}


class Recording(dict[Site, Any]):
    """Activations by site, filled in by a run that is given `hooks`."""

    def hooks(self, sites: Iterable[Site]) -> list[tuple[Site, Hook]]:
        return [(site, partial(self._keep, site)) for site in sites]

    def _keep(self, site: Site, x: Any) -> None:
        # The model, or a user's hook, may go on to write into it.
        self[site] = x.detach().clone() if isinstance(x, Tensor) else x
