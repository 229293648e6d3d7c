"""What the name of the hook that a dictionary was trained on says of its place.

TransformerLens names a tensor, as in `blocks.3.hook_mlp_out`. sparsify names a module, as in
`layers.3.mlp`, and only the model can show which tensor that gives.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from circuit_probe.labels import Place

_IN_LAYER = re.compile(r"(?:\w+\.)*(?:blocks|layers|h)\.(\d{1,9})(?:\.([\w.]+))?")
_EMBEDDING = re.compile(r"(?:\w+\.)*(hook_embed|embed_tokens|embed_in|wte|word_embeddings)")

_PARTS = {
    **dict.fromkeys(("hook_resid_pre", "hook_in"), ("residual", 0)),
    **dict.fromkeys(("hook_resid_post", "hook_out", ""), ("residual", 1)),
    **dict.fromkeys(("hook_mlp_out", "mlp.hook_out", "mlp"), ("mlp", 0)),
    **dict.fromkeys(("hook_attn_out", "attn.hook_out"), ("attention", 0)),
    **dict.fromkeys(("attn", "attention", "self_attn"), ("attention", 0)),
}
"""What follows the layer's number: the kind of place, and how many layers further on it is."""
_MLP_INPUTS = ("ln2.hook_normalized", "mlp.hook_in", "hook_mlp_in", "ln2.hook_out")


class HookName(NamedTuple):
    layer: int | None
    """`None` for the embedding."""
    part: str

    @property
    def is_module(self) -> bool:
        return "hook_" not in self.part

    def usual_place(self, transcoder: bool = False) -> Place | None:
        """A layer's output is given as the next layer's input, even for the last layer."""
        if self.layer is None:
            return Place("residual", 0)
        if transcoder and self.part in _MLP_INPUTS:
            return Place("mlp", self.layer)
        kind, further = _PARTS.get(self.part, (None, 0))
        return None if kind is None else Place(kind, self.layer + further)


def parse_hook(name: str) -> HookName | None:
    if match := _EMBEDDING.fullmatch(name):
        return HookName(None, match[1])
    match = _IN_LAYER.fullmatch(name)
    return None if match is None else HookName(int(match[1]), match[2] or "")
