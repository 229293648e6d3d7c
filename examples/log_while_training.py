"""Log induction scores from a training loop of your own."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import circuit_probe as cp

torch.manual_seed(0)
sizes = {"n_layer": 2, "n_head": 2, "n_embd": 32, "n_positions": 32, "vocab_size": 40}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

on_batches = cp.HeadScores()
with cp.attach(model, on_batches):
    for step in range(1, 41):
        on_batches.step = step
        tokens = cp.repeated_tokens(model, n_sequences=16, seed=step)
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        if step % 10 == 0:
            # `score_heads` makes a run of its own in eval mode, which `on_batches` does not see,
            # and leaves the mode and the random state as they were.
            best = cp.score_heads(model)["induction"].max()
            print(f"step {step}: loss {loss.item():.2f}, best induction score {best:.2f}")

# `on_batches` has watched the training steps themselves.
best_by_step = on_batches.table(by_step=True).groupby("step")["induction"].max()
print(best_by_step[[10, 20, 30, 40]].round(2))
