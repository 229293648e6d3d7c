"""Measure the forward passes that a script makes anyway."""

import torch

import circuit_probe as cp

model = cp.load("toy-2l")  # Or the TransformerLens or transformers model that you hold.
scores, patterns = cp.HeadScores(), cp.Patterns()

with cp.attach(model, scores, patterns), torch.no_grad():
    model("Harry Potter went home. Then Harry")
    model(["import zlib\nzlib.crc32(zlib", "spam = eggs(spam, eggs)"])

best = scores.table().nlargest(3, "induction")
print(best[["label", "induction", "induction_sem", "induction_chance"]].to_string(index=False))

head, tokens = best["label"].iloc[0], patterns.tokens(prompt=0)
key = patterns.matrix(head, prompt=0)[-1].argmax()
print(f"\nFrom the last token, {tokens[-1]!r}, {head} looks at {tokens[key]!r}.")
