"""Recording and steering a user's own module."""

import pytest
import torch
from builders import random_ids
from own_modules import ATTENTIONS, GPT, MODELS, WIDTH, build
from plain_hooks import greedy, hooked

import circuit_probe as cp

VECTOR = 5 * torch.linspace(-1, 1, WIDTH)


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_a_module_of_the_users_own_is_recorded_and_steered_as_by_a_plain_hook(kind):
    model, prompt, rows = build(MODELS[kind]), [1, 2, 3, 4], []
    if not cp.check(model).set_index("analysis")["supported"]["record"]:
        with pytest.raises(cp.UnsupportedModelError, match="one stream"):
            cp.record(model, prompt, "L1")
        return
    second = [m for m in model.modules() if type(m).__name__.endswith(("Block", "Layer"))][1]

    def logits(ids):
        found = model(ids)
        return found[0] if isinstance(found, tuple) else found

    def add(x):
        rows.append(x.clone())
        x[3:] += VECTOR

    with hooked(second, slice(None), add):
        expected = greedy(logits, prompt, 5)[0]
    edit = cp.Edit("L1", add=VECTOR, positions="generated")
    assert cp.generate(model, prompt, edit, max_new_tokens=5)["text_edited_ids"].item() == expected
    torch.testing.assert_close(cp.record(model, prompt, "L1")["L1"], rows[0])


class Cropping(GPT):
    def generate(self, ids, n_new, context):
        for _ in range(n_new):
            ids = torch.cat([ids, self(ids[:, -context:])[:, -1:].argmax(2)], dim=1)
        return ids


@torch.no_grad()
def test_a_modules_own_generate_keeps_its_prompt_and_a_cropped_one_is_refused():
    model, prompt = build(lambda: Cropping(ATTENTIONS["fused"])), random_ids(1, 4)
    edit = cp.Edit("L1", add=VECTOR, positions=-1)
    expected = cp.generate(model, prompt, edit, max_new_tokens=5)["text_edited_ids"].item()
    with cp.edited(model, edit):
        assert model.generate(prompt, 5, 32)[0, 4:].tolist() == expected
        with pytest.raises(cp.InputError, match="does not start with the prompt"):
            model.generate(prompt, 5, 5)
