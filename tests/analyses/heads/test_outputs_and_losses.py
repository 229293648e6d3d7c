"""What a pass sees beside patterns: heads' outputs and values, the loss, and steps."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from builders import random_ids, random_toy, tiny

import circuit_probe as cp

PROMPTS = [random_ids(n, seed=n) for n in (6, 11)]
OUTPUT_PROJECTIONS = {
    "gpt2": "transformer.h.1.attn.c_proj",
    "llama": "model.layers.1.self_attn.o_proj",
}


class Keeper(cp.Pass):
    def __init__(self):
        self.layers, self.events, self.kept = [1], [], {}

    def on_start(self, start):
        self.events.append(("start", start.layers, start.n_heads))

    def on_batch(self, view):
        self.events.append("batch")

    def on_attention(self, view):
        self.events.append("attention")
        torch.testing.assert_close(view.pattern() @ view.values(), view.outputs())
        assert not view.outputs().requires_grad and not view.values().requires_grad
        for row, index in enumerate(view.prompt_index.tolist()):
            outputs = view.outputs()[row].transpose(0, 1)
            assert not outputs[~view.mask[row]].any()
            self.kept["outputs", index] = outputs[view.mask[row]].flatten(1)

    def on_loss(self, view):
        self.events.append("loss")
        for loss, index in zip(view.loss, view.prompt_index.tolist(), strict=True):
            self.kept["loss", index] = loss[~loss.isnan()]


def watch(model, keeper, how):
    if how == "run":
        return cp.run(model, PROMPTS, keeper)
    padding = {"right": (0, 5), "left": (5, 0)}[how]
    tokens = torch.stack([F.pad(PROMPTS[0], padding), PROMPTS[1]])
    mask = (tokens > 0).long()
    with cp.attach(model, keeper):
        model(tokens, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))


@pytest.mark.parametrize("how", ["run", "right", "left"])
@pytest.mark.parametrize(("family", "attention"), [("gpt2", "eager"), ("llama", "sdpa")])
def test_a_pass_sees_the_models_own_outputs_and_losses(family, attention, how):
    model, keeper, inputs = tiny(family, attention), Keeper(), []
    watch(model, keeper, how)
    assert keeper.events == [("start", [1], 4), "batch", "attention", "loss"]
    projection = model.get_submodule(OUTPUT_PROJECTIONS[family])
    projection.register_forward_pre_hook(lambda module, args: inputs.append(args[0][0]))
    for index, ids in enumerate(PROMPTS):
        loss = F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        torch.testing.assert_close(keeper.kept["loss", index], loss)
        torch.testing.assert_close(keeper.kept["outputs", index], inputs[-1])


class Losses(cp.Pass):
    def __init__(self):
        self.seen = []

    def on_loss(self, view):
        self.seen.append(view.loss.nanmean().item())


@pytest.mark.parametrize("n_layers", [0, 2])
def test_a_pass_may_want_only_the_loss(n_layers):
    model, losses = random_toy(n_layers), Losses()
    cp.run(model, [PROMPTS[1]], losses)
    with cp.attach(model, losses):
        model(PROMPTS[1][None])
    assert losses.seen == pytest.approx([model(PROMPTS[1][None], "loss").item()] * 2)


def test_a_forward_pass_that_returns_no_logits_is_named():
    model, losses = random_toy(), Losses()
    with pytest.raises(cp.InputError, match="return its logits"), cp.attach(model, losses):
        model(PROMPTS[1][None], "loss")
    assert not losses.seen


def test_the_loss_in_a_training_step_is_the_one_that_is_trained_on():
    model, losses, tokens = tiny("gpt2").train(), Losses(), random_ids(3, 9)
    model.gradient_checkpointing_enable()
    with cp.attach(model, losses):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
    assert losses.seen == pytest.approx([loss.item()])


def test_a_pass_sees_an_ablated_heads_new_output(wired):
    class Outputs(cp.Pass):
        def on_attention(self, view):
            sizes.append(view.outputs().abs().sum((0, 2, 3))[0].item())

    sizes = []
    with cp.attach(wired, Outputs()), cp.ablated(wired, "L0H0", method="zero"):
        wired("abab")
        cp.run(wired, "abab", Outputs())
    with cp.ablated(wired, "L0H0", method="zero"), cp.attach(wired, Outputs()):
        wired("abab")
    assert sizes[::2] == [0, 0, 0]


@pytest.mark.parametrize("names", [None, [10, 10, 30]])
def test_each_step_gets_the_scores_of_its_own_batches(names):
    model, scores = tiny("gpt2"), cp.HeadScores()
    batches = [random_ids(2, 16, seed=seed) for seed in range(3)]
    with cp.attach(model, scores):
        for index, tokens in enumerate(batches):
            scores.step = names and names[index]
            model(tokens)
    table, steps = scores.table(by_step=True), np.array(names or range(3))
    assert table["step"].unique().tolist() == sorted(set(steps))
    for step, rows in table.groupby("step"):
        expected = cp.score_heads(
            model, torch.cat([batches[i] for i in np.flatnonzero(steps == step)])
        )
        found = rows.drop(columns="step").reset_index(drop=True)
        # The model's own pass and the shortened one round differently in float32.
        pd.testing.assert_frame_equal(found, expected, atol=1e-6)
    by_prompt = scores.table(by_prompt=True, by_step=True).drop_duplicates("prompt_index")
    assert by_prompt["step"].tolist() == steps.repeat(2).tolist()


def test_each_run_is_one_step_whatever_its_batches():
    model, scores = random_toy(), cp.HeadScores()
    for _ in range(2):
        cp.run(model, random_ids(3, 16), scores, batch_size=1)
    table = scores.table(by_step=True)
    assert table["step"].unique().tolist() == [0, 1] and (table["induction_n"] == 3).all()
