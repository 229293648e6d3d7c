"""A toy whose two halves of the vocabulary lie on either side of one direction."""

import torch
from builders import random_ids, toy_parts

import circuit_probe as cp

HALF = 25
READ, UNREAD = torch.eye(16)[:2]


def planted():
    """The logits read `READ`, so a token is followed by its own half. Nothing reads `UNREAD`, which
    tells even tokens from odd ones."""
    state, config = toy_parts(norm=None)
    side = torch.where(torch.arange(50) < HALF, 1.0, -1.0)
    state["embed.W_E"][:, 0], state["unembed.W_U"][0] = 5 * side, 2 * side
    state["embed.W_E"][:, 1] = 5 * (torch.arange(50) % 2)
    state["unembed.W_U"][1] = 0
    # Within a half, each token is followed by the next, so that replies do not repeat themselves.
    rest = state["embed.W_E"][:, 2:] = 2 * torch.nn.functional.normalize(state["embed.W_E"][:, 2:])
    state["unembed.W_U"][2:] = rest.view(2, HALF, -1).roll(1, 1).flatten(0, 1).T
    state["pos_embed.W_pos"] *= 0.1
    for layer in range(2):
        state[f"blocks.{layer}.attn.W_O"] *= 0.1
        for kind in "QKV":
            state[f"blocks.{layer}.attn.W_{kind}"][:, 1] = 0
    return cp.load(state, config=config)


def drawn(n, low, high, seed=0):
    """Prompts of four to six tokens, from `low` to just under `high`."""
    rows = random_ids(n, 6, high=high - low + 1, seed=seed) + low - 1
    return [row[: 4 + index % 3].tolist() for index, row in enumerate(rows)]


def halves(n_low=24, n_high=24):
    return {"low": drawn(n_low, 1, HALF), "high": drawn(n_high, HALF, 50, seed=1)}
