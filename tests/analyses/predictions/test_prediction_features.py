"""Explaining a prediction through dictionaries, and inside a user's edits."""

import pytest
import superposed
import torch
from builders import random_ids, tiny
from plain_effects import assert_sums, value_of

import circuit_probe as cp
from circuit_probe.labels import parse_place
from circuit_probe.models.dictionaries.coders import WeightsCoder
from circuit_probe.models.dictionaries.dictionary import Dictionary, ModelWithFeatures

IDS = torch.tensor([0, 3, 4, 5, 6, 3, 2])
REFERENCE = random_ids(3, 9, high=30, seed=1)


def test_known_features_in_superposition_are_named():
    text = [superposed.prompt(colour, animal) for colour in range(5) for animal in range(5)]
    why = cp.explain_prediction(
        superposed.with_known_features(), superposed.prompt(3, 1), reference=text, corpus=text
    )
    assert why.attrs["token_id"] == superposed.NAME + 3
    assert_sums(why)
    features = why.nodes.query("kind == 'feature'")
    strongest = features.head(3)
    assert {("L0.F3", 1), ("final.F13", 2)} < set(
        zip(strongest.label, strongest.position, strict=True)
    )
    assert not features["label"].isin([f"L0.F{5 + animal}" for animal in range(5)]).any()
    assert "→ L0.F3 → L0H0 → final.F13 →" in " ".join(str(why).split())
    assert why.attrs["error_share"] < 1e-4
    assert set(why.examples.query("label == 'L0.F3'")["prompt_index"]) == set(range(15, 20))


def random_dictionary(label, sparsity="relu", transcoder=False, **settings):
    generator = torch.Generator().manual_seed(0)
    shapes = {"W_enc": (32, 20), "b_enc": (20,), "W_dec": (20, 32), "b_dec": (32,)}
    shapes |= {"W_skip": (32, 32)} if transcoder else {}
    weights = {
        name: 0.5 * torch.randn(shape, generator=generator) for name, shape in shapes.items()
    }
    coder = WeightsCoder(weights | {"threshold": torch.full((20,), 0.3)}, sparsity, k=4, **settings)
    return Dictionary(parse_place(label), coder, transcoder, n_features=20)


@pytest.mark.parametrize(
    "dictionary",
    [
        random_dictionary("L1", "topk", normalising="layer_norm"),
        random_dictionary("ATTN1", "jumprelu"),
        random_dictionary("MLP1"),
        random_dictionary("MLP0", "topk", transcoder=True),
    ],
    ids=lambda each: each.place.label,
)
def test_features_and_the_error_are_nodes_like_any_other(dictionary):
    model, label = tiny("gpt2"), dictionary.place.label
    options = {"reference": REFERENCE, "max_nodes": 16}
    why = cp.explain_prediction(ModelWithFeatures(model, (dictionary,)), IDS, **options)
    assert_sums(why)
    assert why.attrs["leaves"] == [] and 0 < why.attrs["error_share"] < 1
    assert "dictionaries leave out" in " ".join(str(why).split())
    without = cp.explain_prediction(model, IDS, **options)
    assert why.value == pytest.approx(without.value, abs=1e-5)
    assert why.tokens["flow"].tolist() == pytest.approx(without.tokens["flow"].tolist(), abs=1e-4)

    block = model.transformer.h[dictionary.place.layer]
    module = {"L": model.transformer.h[0], "A": block.attn, "M": block.mlp}[label[0]]

    def run(ids, change):
        def hook(_, args, output):
            y = output[0] if isinstance(output, tuple) else output
            x = args[0] if dictionary.is_transcoder else y
            features = dictionary.encode(x)
            parts = {"feature": features, "error": y - dictionary.decode(features, x)}
            change(parts)
            y = dictionary.decode(parts["feature"], x) + parts["error"]
            return (y, *output[1:]) if isinstance(output, tuple) else y

        with torch.no_grad(), module.register_forward_hook(hook):
            return model(ids).logits[0, -1]

    seen = {}
    run(REFERENCE, seen.update)
    own = why.nodes[why.nodes["kind"].isin(seen)]
    assert set(own["kind"]) == {"feature", "error"}
    for node in own.itertuples():
        unit = int(node.label.split("F")[1]) if node.kind == "feature" else slice(None)

        def to_mean(parts, node=node, unit=unit):
            parts[node.kind][0, node.position, unit] = seen[node.kind][:, 1:].mean((0, 1))[unit]

        effect = why.value - value_of(run(IDS[None], to_mean), why)
        assert node.effect == pytest.approx(effect, abs=2e-4)


def test_an_edited_model_is_explained_as_edited():
    model = tiny("llama")
    edits = [
        cp.Edit("L1", add=torch.linspace(-1, 1, 32), positions=-1),
        cp.Edit("L0N3", set=2.0),
        cp.Edit("L0H1", scale=0.5),
        cp.Edit("MLP1", scale=2),
    ]
    with cp.edited(model, *edits):
        why = cp.explain_prediction(model, IDS, reference=REFERENCE, max_nodes=8)
        logits = model(IDS[None]).logits[0, -1].detach()
    assert why.value == pytest.approx(value_of(logits, why), abs=1e-4)
    assert len(why.attrs["edited"]) == 4 and "with 4 edits" in " ".join(str(why).split())
    assert_sums(why)


@pytest.mark.parametrize("place", ["MLP0", "ATTN1"])
def test_a_silenced_sublayer_is_explained_as_if_it_had_no_weights(place):
    model, without = tiny("gpt2"), tiny("gpt2")
    blocks = without.transformer.h
    for weight in (blocks[0].mlp if place == "MLP0" else blocks[1].attn).c_proj.parameters():
        torch.nn.init.zeros_(weight)
    with cp.edited(model, cp.Edit(place, set=0)):
        why = cp.explain_prediction(model, IDS, reference=REFERENCE, max_nodes=8)
    expected = cp.explain_prediction(without, IDS, reference=REFERENCE, max_nodes=8)
    assert_sums(why)
    assert why.value == pytest.approx(expected.value, abs=1e-4)
    assert why.tokens["flow"].tolist() == pytest.approx(expected.tokens["flow"].tolist(), abs=1e-4)


@pytest.mark.parametrize("place", ["MLP0.F3", "MLP0.error"])
def test_an_edit_inside_a_dictionary_is_refused(place):
    model = ModelWithFeatures(tiny("gpt2"), (random_dictionary("MLP0"),))
    with cp.edited(model, cp.Edit(place, set=4)), pytest.raises(cp.InputError, match="MLP0.F or"):
        cp.explain_prediction(model, IDS)
