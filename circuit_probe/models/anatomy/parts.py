"""Where a model's parts are. The trial run fills these in, and has checked all that they say."""

from __future__ import annotations

from dataclasses import dataclass, field

from jaxtyping import Float
from torch import Tensor, nn

from circuit_probe.models.hooks.attention import Attention
from circuit_probe.models.hooks.attention_hooks import AttentionLayer

Sample = Float[Tensor, "batch pos width"]
"""An activation of the trial run, against which whatever is read of a module is checked."""


@dataclass
class Anatomy:
    """What scores, patterns and ablation need."""

    blocks: list[nn.Module]
    attention: dict[int, AttentionLayer]
    """By layer. A hybrid model's other layers are absent."""
    n_heads: int
    embed: nn.Module
    unembed: nn.Module | None
    before_unembed: nn.Module | None
    """Where the model unembeds only its last position, the module that has them all."""
    n_ctx: int | None


@dataclass(eq=False)
class Part:
    """A module, and what it took and gave in the trial run."""

    module: nn.Module
    x: Sample
    y: Sample


@dataclass(eq=False)
class Heads:
    """The modules around one layer's heads, where its write is a sum over those heads."""

    projections: list[Part]
    """The linear maps that make the queries, keys and values: one each, or fused."""
    output: Part
    """The output projection, whose input is the heads' outputs, side by side."""
    after: Part | None
    """A norm between the output projection and the stream."""
    gain: float
    """What the output projection, or that norm, is multiplied by on its way to the stream."""
    whole: nn.Module
    """The smallest module that holds the projections and the attention."""
    gated: bool
    """Whether a gate multiplies the heads' outputs before the output projection."""
    sample: Attention


@dataclass(eq=False)
class Sublayer:
    """An attention, MLP or mixer. Its `readers` take the normed stream; its `writer` adds to it."""

    kind: str
    """`attention`, `mlp`, or `mixer` for one that moves information without a softmax."""
    layer: int
    sees: int
    """How many of the model's sublayers have written to the stream that it reads."""
    norm: Part | None
    readers: list[nn.Module]
    writer: nn.Module
    gain: float
    """The write is the writer's output times this."""
    units: list[nn.Module] = field(default_factory=list)
    """Its costly modules that treat each token alone, and so can be run on only some tokens."""
    neurons: nn.Module | None = None
    """The module whose input is the neurons' activations."""
    down: Part | None = None
    """The MLP's last projection, from its neurons. `Wiring.down` reads its weights."""
    heads: Heads | None = None

    @property
    def label(self) -> str:
        return f"{ {'attention': 'ATTN', 'mlp': 'MLP', 'mixer': 'MIX'}[self.kind] }{self.layer}"


@dataclass
class Stream:
    """A residual stream that is the sum of what is written to it."""

    sublayers: list[Sublayer]
    embedded: Sample
    positions: Sample | None
    """The part of `embedded` that does not depend on the tokens."""
    final: nn.Module
    """The module that the stream enters after the last layer."""
    final_norm: Part | None
    final_gain: float
    unembed: Part | None
    normed: Sample
    logits: Sample
    final_call: int = 0
    """How often `final` has run before, as when it norms the embedding too."""

    def find(self, kind: str, layer: int) -> Sublayer | None:
        return next((s for s in self.sublayers if (s.kind, s.layer) == (kind, layer)), None)
