"""Score heads on your own prompts, by group, with a detector of your own."""

import torch

import circuit_probe as cp

prompts = {
    "Harry Potter met Harry Potter": "names",
    "Luna Lovegood wrote to Luna Lovegood": "names",
    "for key in mapping: print(key, mapping[key])": "code",
    "def area(width, height): return width * height": "code",
}


def two_back(ids):
    """A mask [query, key] of the position two before each query."""
    positions = torch.arange(len(ids))
    return positions[:, None] - positions[None, :] == 2


table = cp.score_heads(
    "toy-2l", list(prompts), groups=list(prompts.values()), detectors={"two_back": two_back}
)
print(table.pivot(index="label", columns="group", values=["induction", "two_back"]).round(2))
cp.export(table, "scores.csv")
