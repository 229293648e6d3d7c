"""A model built to hold 17 known features in 8 dimensions, and their exact dictionary.

A prompt is BOS, a coloured animal, and a question. The model's one head looks from the question to
the animal and copies its colour, which the unembedding names. Five colours share one plane, as the
corners of a pentagon, and so do five animals and five answers (Elhage et al. 2022).

| features | are | on at |
| --- | --- | --- |
| 0 to 4 | the colour | position 1 |
| 5 to 9 | the animal, which nothing reads | position 1 |
| 10 to 14 | the answer, after the layer | position 2 |
| 15, 16 | "an animal" and "the question", by which the head looks | positions 1, 2 |
"""

import torch

import circuit_probe as cp

BOS, QUESTION, NAME, ANIMAL = 0, 1, 2, 7
"""Token ids. Colour `c` is named by `NAME + c`, and the 25 coloured animals come last."""


def prompt(colour, animal):
    return [BOS, ANIMAL + 5 * colour + animal, QUESTION]


def colour_task():
    """Pairs that differ in both the colour and the animal."""
    clean = [(colour, animal) for colour in range(5) for animal in range(5)]
    corrupt = [((colour + 2) % 5, (animal + 1) % 5) for colour, animal in clean]
    prompts = ([prompt(*each) for each in side] for side in (clean, corrupt))
    return cp.Task(*prompts, *([NAME + colour for colour, _ in side] for side in (clean, corrupt)))


class KnownFeatures:
    def __init__(self, directions):
        self.directions = directions

    def encode(self, x):
        # Neighbouring corners overlap by cos 72° = 0.31, which the threshold removes.
        overlap = x @ self.directions.T
        return overlap * (overlap > 0.5)

    def decode(self, features):
        return features @ self.directions


def superposed():
    """The model, and a dictionary that is exact at both `L0` and `final`."""
    angles = torch.arange(5) * 2 * torch.pi / 5
    pentagon = torch.stack([angles.cos(), angles.sin()], 1)
    # Turned at random, so that no feature lies along an axis.
    axes = torch.linalg.qr(torch.randn(8, 8, generator=torch.Generator().manual_seed(0))).Q
    directions = torch.block_diag(pentagon, pentagon, pentagon, torch.eye(2)) @ axes
    colours, animals, answers, (is_animal, is_question) = directions.split([5, 5, 5, 2])
    colour_plane, answer_plane = axes[:2], axes[4:6]

    embed, unembed = torch.zeros(32, 8), torch.zeros(8, 32)
    embed[QUESTION] = is_question
    embed[ANIMAL:] = (colours[:, None] + animals + is_animal).flatten(0, 1)
    unembed[:, NAME:ANIMAL] = 10 * answers.T
    # The question looks at the animal, and the animal away from itself, at BOS.
    query = 40 * (is_question - is_animal)
    state = {
        "embed.W_E": embed,
        "pos_embed.W_pos": torch.zeros(8, 8),
        "blocks.0.attn.W_Q": torch.stack([query, torch.zeros(8)], 1)[None],
        "blocks.0.attn.W_K": torch.stack([is_animal, torch.zeros(8)], 1)[None],
        "blocks.0.attn.W_V": colour_plane.T[None],
        "blocks.0.attn.W_O": answer_plane[None],
        **{f"blocks.0.attn.b_{kind}": torch.zeros(1, 2) for kind in "QKV"},
        "blocks.0.attn.b_O": torch.zeros(8),
        "unembed.W_U": unembed,
        "unembed.b_U": torch.zeros(32),
    }
    sizes = {"n_layers": 1, "n_heads": 1, "d_model": 8, "d_head": 2, "n_ctx": 8, "d_vocab": 32}
    config = sizes | {"normalization_type": None, "positional_embedding_type": "standard"}
    return cp.load(state, config=config | {"bos_token_id": BOS}), KnownFeatures(directions)


def with_known_features():
    model, dictionary = superposed()
    prompts = [prompt(colour, animal) for colour in range(5) for animal in range(5)]
    return cp.with_features(model, {"L0": dictionary, "final": dictionary}, prompts)
