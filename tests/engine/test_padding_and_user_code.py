"""A user's code that edits the last position acts on each prompt's own last token."""

import pytest
import torch
from builders import random_ids, tiny

import circuit_probe as cp

PROMPTS = [random_ids(n, seed=n) for n in (7, 12, 9, 12)]


def nudged(output):
    output = output.clone()
    output[:, -1] += torch.linspace(0, 2, output.shape[-1])
    return output


def model_with(kind):
    model = tiny("llama")
    mlp = model.model.layers[0].mlp
    if kind == "hook":
        mlp.register_forward_hook(lambda _, __, output: nudged(output))
    else:
        mlp.forward = lambda x, forward=mlp.forward: nudged(forward(x))
    return model


@pytest.mark.parametrize("kind", ["hook", "forward"])
def test_prompts_of_mixed_lengths_are_recorded_as_they_run_alone(kind):
    model = model_with(kind)
    with torch.no_grad():
        alone = [model(ids[None], output_hidden_states=True).hidden_states[1][0] for ids in PROMPTS]
    assert torch.allclose(cp.record(model, PROMPTS, "L1")["L1"], torch.cat(alone), atol=1e-4)


@pytest.mark.parametrize(
    "analysis",
    [
        lambda model, **options: cp.score_heads(model, PROMPTS, **options),
        lambda model, **options: cp.attribute_logits(model, PROMPTS, answers=[3] * 4, **options),
        lambda model, **options: cp.top_examples(model, "L1N3", PROMPTS, top_k=40, **options),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no query has a target")
def test_the_batch_size_changes_nothing(analysis):
    model = model_with("forward")
    together, alone = (analysis(model, batch_size=n).select_dtypes("float") for n in (4, 1))
    assert together.to_numpy() == pytest.approx(alone.to_numpy(), abs=1e-4, nan_ok=True)
