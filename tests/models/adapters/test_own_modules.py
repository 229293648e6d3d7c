import numpy as np
import own_modules as own
import pytest
import torch
import torch.nn.functional as F
from builders import SCORES, random_ids
from every_analysis import TASK
from own_modules import MODELS, build, direct
from reference import assert_scores, sequence_score
from torch import nn

import circuit_probe as cp

PROMPTS = [random_ids(17, high=6), random_ids(11, high=6, seed=1)]
IDS = PROMPTS[0]


def expected_scores(model):
    patterns = [(ids.tolist(), direct(model, ids)[1].numpy()) for ids in PROMPTS]
    found = [[sequence_score(s, *each).ravel() for s in SCORES] for each in patterns]
    return np.array(found).swapaxes(1, 2)


def assert_ablated(given, model):
    table = cp.ablate_heads(given, "L0H1", PROMPTS, method="zero")
    for column, zero in (("loss_clean", None), ("loss_ablated", (0, 1))):
        losses = [F.cross_entropy(direct(model, p, zero)[0][:-1], p[1:]) for p in PROMPTS]
        assert table[column].item() == pytest.approx(np.mean(losses), abs=1e-5)


def assert_attributed(given, model, by_head=True):
    logits, _, shares = direct(model, IDS)
    table = cp.attribute_logits(given, IDS, 3, wrong=4)
    assert table["logit"].sum() == pytest.approx(float(logits[-1, 3] - logits[-1, 4]), abs=1e-4)
    # A value's bias is moved to the layer's, so each layer is compared as a whole.
    leads = shares[:, :, -1, 3] - shares[:, :, -1, 4]
    heads = table.dropna(subset="head")["logit"]
    assert len(heads) == (leads.numel() if by_head else 0)
    if by_head and isinstance(model.blocks[0].attn, own.Separate):
        np.testing.assert_allclose(heads, leads.flatten(), atol=1e-4)


@pytest.mark.parametrize("kind", MODELS)
def test_a_module_is_scored_recorded_and_ablated_as_a_direct_calculation_says(kind):
    model = build(MODELS[kind])
    assert_scores(cp.score_heads(model, PROMPTS), expected_scores(model))
    assert_ablated(model, model)

    patterns, (logits, expected, _) = cp.Patterns(), direct(model, IDS, (0, 1))
    with cp.attach(model, patterns), cp.ablated(model, "L0H1", method="zero"):
        result = model(IDS[None])
    torch.testing.assert_close(patterns.matrix("L1H2"), expected[1, 2])
    torch.testing.assert_close((result[0] if "nano" in kind else result)[0, -1], logits[-1])
    with pytest.raises(cp.InputError, match="context is 32"):
        cp.score_heads(model, random_ids(33))


@pytest.mark.parametrize("kind", [kind for kind in MODELS if "as torch" not in kind])
def test_a_module_with_a_stream_has_attribution(kind):
    model = build(MODELS[kind])
    assert_attributed(model, model, by_head="Multihead" not in kind and "Encoder" not in kind)


def test_a_module_with_norms_on_its_stream_is_refused_without_false_hope():
    with pytest.raises(cp.UnsupportedModelError, match="no residual stream") as refusal:
        cp.attribute_logits(build(lambda: own.Encoder(norm_first=False)), IDS, 3)
    assert "name_parts" not in str(refusal.value)


class NeedsMask(own.GPT):
    def forward(self, ids, mask):
        return super().forward(ids * mask)


class LossFirst(own.GPT):
    def forward(self, ids):
        logits = super().forward(ids)
        return logits.square().mean(), logits


class ReturnsObject(own.GPT):
    def forward(self, ids):
        return type("Result", (), {"scores": super().forward(ids)})


class Stages(own.GPT):
    """The list that holds its layers is not a list of layers."""

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([nn.Sequential(*self._modules.pop("blocks"))])

    blocks = property(lambda self: self.stages[0])

    def stream(self, ids):
        return self.norm(self.stages[0](self.embed(ids)))


class PositionsFirst(own.GPT):
    def forward(self, ids):
        return super().forward(ids.T).transpose(0, 1)


class Offset(own.GPT):
    def forward(self, ids):
        return super().forward((ids + 1) % own.VOCAB)


@pytest.mark.parametrize(
    ("make", "parts"),
    [
        (NeedsMask, lambda m: {"logits": lambda ids: m(ids, torch.ones_like(ids))}),
        (ReturnsObject, lambda m: {"logits": lambda ids: m(ids).scores}),
        (PositionsFirst, lambda m: {"logits": lambda ids: m(ids.T).transpose(0, 1)}),
    ],
)
def test_naming_a_part_rescues_the_model_whose_refusal_asks_for_it(make, parts):
    model = build(make)
    with pytest.raises(cp.UnsupportedModelError, match=rf"name_parts\(model, {min(parts(model))}="):
        cp.ablate_heads(model, "L0H1", PROMPTS)
    named = cp.name_parts(model, **parts(model))
    assert_scores(cp.score_heads(named, PROMPTS), expected_scores(model))
    assert_ablated(named, model)
    assert_attributed(named, model)


@pytest.mark.parametrize("make", [LossFirst, Stages])
def test_logits_and_layers_are_found_where_they_are_not_first(make):
    model = build(make)
    assert_ablated(model, model)
    assert_attributed(model, model)


def test_an_embedding_that_is_given_other_ids_can_be_named():
    model = build(Offset)
    with pytest.raises(cp.UnsupportedModelError, match=r"name_parts\(model, embed="):
        cp.score_heads(model, IDS)
    table = cp.attribute_logits(cp.name_parts(model, embed=model.embed.tokens), IDS, 3)
    assert table["logit"].sum() == pytest.approx(float(model(IDS[None])[0, -1, 3]), abs=1e-4)


class Flat(own.GPT):
    """No module is a layer: the model's own loop adds each part to the stream."""

    def stream(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = x + block.attn(block.norm1(x))
            x = x + block.mlp(block.norm2(x))
        return self.norm(x)


def test_a_model_whose_layers_are_not_modules_is_scored_and_ablated():
    model = build(Flat)
    assert_scores(cp.score_heads(model, PROMPTS), expected_scores(model))
    assert_ablated(model, model)
    with pytest.raises(cp.UnsupportedModelError, match="no residual stream"):
        cp.attribute_logits(model, IDS, 3)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (lambda m: {"blocks": m.blocks[0]}, "must list"),
        (lambda m: {"embed": nn.Embedding(2, 2)}, "not a module of this model"),
        (lambda m: {"logits": m.head.weight}, "must be a function"),
        (lambda m: {"blocks": m.blocks[::-1]}, "order"),
        (lambda m: {"blocks": m.blocks[:1]}, "outside"),
        (lambda m: {"embed": m.norm}, "embed"),
        (lambda m: {"unembed": m.norm}, "unembed"),
    ],
)
def test_a_wrongly_named_part_is_refused(parts, message):
    model = build(own.GPT)
    with pytest.raises(cp.InputError, match=message):
        cp.score_heads(cp.name_parts(model, **parts(model)), IDS)


class Residual(nn.Module):
    def __init__(self, norm, inner):
        super().__init__()
        self.norm, self.inner = norm, inner

    def forward(self, x):
        return x + self.inner(self.norm(x))


def test_naming_the_layers_rescues_attribution_where_two_lists_take_turns():
    model = build(own.GPT)
    expected = cp.attribute_logits(model, IDS, 3).dropna(subset="head")["logit"]
    blocks = model._modules.pop("blocks")
    model.attentions = nn.ModuleList(Residual(block.norm1, block.attn) for block in blocks)
    model.mlps = nn.ModuleList(Residual(block.norm2, block.mlp) for block in blocks)
    steps = [model.attentions[0], model.mlps[0], model.attentions[1], model.mlps[1]]
    model.stream = lambda ids: model.norm(nn.Sequential(*steps)(model.embed(ids)))
    with pytest.raises(cp.UnsupportedModelError, match=r"name_parts\(model, blocks="):
        cp.attribute_logits(model, IDS, 3)
    table = cp.attribute_logits(cp.name_parts(model, blocks=steps), IDS, 3).dropna(subset="head")
    np.testing.assert_allclose(table["logit"], expected, atol=1e-5)


def test_a_context_that_is_only_a_weights_size_is_asked_for():
    model = build(own.GPT)
    model.embed.table = nn.Parameter(model.embed._modules.pop("positions").weight)
    model.embed.positions = lambda at: model.embed.table[: len(at)]
    with pytest.raises(cp.UnsupportedModelError, match=r"name_parts\(model, n_ctx="):
        cp.score_heads(model)
    assert cp.score_heads(cp.name_parts(model, n_ctx=32)).attrs["settings"]["seq_len"] <= 32


def test_the_heads_of_a_model_with_one_attention_are_not_taken_for_layers():
    parts = build(MODELS["a module a head"])
    model = nn.Sequential(parts.embed, parts.blocks[0].norm1, parts.blocks[0].attn, parts.head)
    table = cp.score_heads(model, PROMPTS)
    assert table["label"].tolist() == ["L0H0", "L0H1", "L0H2"]
    assert_scores(table, expected_scores(parts)[:, :3])


@pytest.mark.filterwarnings("ignore:The metric is higher")
def test_a_final_norm_that_also_norms_the_embedding_is_tapped_only_at_the_end():
    model = build(own.GPT)
    model.stream = lambda ids: model.norm(
        nn.Sequential(*model.blocks)(model.norm(model.embed(ids)))
    )
    every = cp.score_edges(model, TASK, method="gradient")
    assert cp.evaluate_circuit(model, TASK, every)["faithfulness"][0] == pytest.approx(1, abs=1e-3)
    np.testing.assert_allclose(cp.patch(model, TASK, "residual")["effect"], 1, atol=1e-3)
