"""Which place another library means, by the name of the hook that a dictionary was trained on."""

from __future__ import annotations

import re

from circuit_probe.labels import Place

_IN_LAYER = re.compile(r"(?:\w+\.)*(?:blocks|layers|h)\.(\d{1,9})(?:\.([\w.]+))?")
_EMBEDDING = re.compile(r"(?:\w+\.)*(?:hook_embed|embed_tokens|embed_in|wte)")

_PARTS = {
    **dict.fromkeys(("hook_resid_pre", "hook_in"), ("residual", 0)),
    **dict.fromkeys(("hook_resid_post", "hook_out", ""), ("residual", 1)),
    **dict.fromkeys(("hook_mlp_out", "mlp.hook_out", "mlp"), ("mlp", 0)),
    **dict.fromkeys(("hook_attn_out", "attn.hook_out"), ("attention", 0)),
    **dict.fromkeys(("attn", "attention", "self_attn"), ("attention", 0)),
}
"""What follows the layer's number: the kind of place, and how many layers further on it is."""

BEFORE_GAIN = "ln2.hook_normalized"
"""The MLP's input after its norm has scaled it, and before the norm's gain and bias."""
_MLP_INPUTS = (BEFORE_GAIN, "mlp.hook_in", "hook_mlp_in", "ln2.hook_out")


def place_of_hook(name: str, *, transcoder: bool = False) -> Place | None:
    """Reads TransformerLens's `blocks.3.hook_mlp_out`, and a module's path, `layers.3.mlp`.

    A layer's output is returned as the next layer's input, even for the last layer.
    """
    if _EMBEDDING.fullmatch(name):
        return Place("residual", 0)
    if not (match := _IN_LAYER.fullmatch(name)):
        return None
    layer, part = int(match[1]), match[2] or ""
    if transcoder and part in _MLP_INPUTS:
        return Place("mlp", layer)
    if part not in _PARTS:
        return None
    kind, further = _PARTS[part]
    return Place(kind, layer + further)
