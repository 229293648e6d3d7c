"""Features in every analysis, against plain hooks and a model with known features."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from builders import random_ids, tiny
from pairs import both_sides, logit_differences, random_task
from superposed import NAME, colour_task, prompt, with_known_features
from torch.testing import assert_close

import circuit_probe as cp

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(of the variance there|does not do this task|higher on the corrupt)"
)

TOKENS = random_ids(2, 6, high=60)
TASK = random_task((5, 5, 5))
CLEAN, CORRUPT = both_sides(TASK)


class RandomDictionary(torch.nn.Module):
    """It explains nothing, so its error is large and any slip in the splice shows."""

    def __init__(self, is_transcoder=False, width=32):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.decode = torch.nn.Linear(width, 12), torch.nn.Linear(12, width)
        self.is_transcoder = is_transcoder

    def encode(self, x):
        return self.encoder(x).relu()


HOSTS = {
    "L1": ("h.1", "input"),
    "final": ("ln_f", "input"),
    "ATTN1": ("h.1.attn.c_proj", "output"),
    "MLP0": ("h.0.mlp", "output"),
    "MLP1": ("h.1.mlp", "output"),
}
"""GPT-2's module for each place. MLP1 has a transcoder."""
DICTIONARIES = {place: RandomDictionary(place == "MLP1") for place in HOSTS}


@pytest.fixture(scope="module")
def model():
    return cp.with_features(tiny("gpt2"), DICTIONARIES)


def by_hand(model, place, tokens, change=lambda features, error: (features, error)):
    """The logits, features and error of a run that is rebuilt as `decode(features) + error`."""
    dictionary, (path, side), seen = DICTIONARIES[place], HOSTS[place], []

    def rebuild(x, source):
        features = dictionary.encode(source)
        seen.extend([features, x - dictionary.decode(features)])
        features, error = change(*(each.clone() for each in seen))
        return dictionary.decode(features) + error

    module = model.transformer.get_submodule(path)
    if side == "input":
        handle = module.register_forward_pre_hook(lambda _, a: (rebuild(a[0], a[0]), *a[1:]))
    else:
        handle = module.register_forward_hook(
            lambda _, a, y: rebuild(y, a[0] if dictionary.is_transcoder else y)
        )
    with handle:
        return model(tokens).logits, *seen


def setting(index, value):
    def change(features, error):
        features[..., index] = value
        return features, error

    return change


@pytest.mark.parametrize("place", HOSTS)
def test_recording_and_editing_equal_a_plain_hook(model, place):
    _, features, error = by_hand(model, place, TOKENS)
    recorded = cp.record(model, TOKENS, [f"{place}.F", f"{place}.F3", f"{place}.error"])
    assert_close(recorded[f"{place}.F"], features.flatten(0, 1))
    assert_close(recorded[f"{place}.F3"], features.flatten(0, 1)[:, 3:4])
    assert_close(recorded[f"{place}.error"], error.flatten(0, 1))

    def change(features, error):
        features[:, 2, 3], features[..., 4] = 5, 2 * features[..., 4]
        return features, error / 2

    expected = by_hand(model, place, TOKENS, change)[0]
    edits = [cp.Edit(f"{place}.F3", set=5, positions=2), cp.Edit(f"{place}.error", scale=0.5)]
    with cp.edited(model, *edits), cp.edited(model, cp.Edit(f"{place}.F4", scale=2)):
        assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_splice_with_no_edit_changes_no_output_and_no_gradient(model):
    def run():
        logits = model(TOKENS).logits
        return logits, torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    def estimates():
        return [cp.patch(model, TASK, site, method="gradient") for site in ("head", "neuron")]

    before, tables = run(), estimates()
    everything = [f"{place}.{part}" for place in HOSTS for part in ("F", "error")]
    with cp.edited(model, cp.Edit(everything, scale=1)):
        after = run()
        for found, expected in zip(estimates(), tables, strict=True):
            np.testing.assert_allclose(found["effect"], expected["effect"], atol=1e-5)
    assert torch.equal(after[0], before[0])
    assert_close(after[1], before[1], atol=1e-3, rtol=1e-4)


def test_edits_act_in_order_and_a_recording_sees_them(model):
    vector, dictionary = torch.linspace(-3, 3, 32), DICTIONARIES["L1"]
    stream = cp.record(model, TOKENS, "L1")["L1"]
    steer, silence = cp.Edit("L1", add=vector), cp.Edit("L1.F3", set=0)

    def silenced(x):
        return x - dictionary.encode(x)[:, 3:4] * dictionary.decode.weight[:, 3]

    with cp.edited(model, steer, silence):
        own, attached = cp.record(model, TOKENS, ["L1", "L1.F3"]), cp.Activations(["L1", "L1.F3"])
        with cp.attach(model, attached):
            model(TOKENS)
    for recorded in (own, attached):
        assert_close(recorded["L1"], silenced(stream + vector))
        assert not recorded["L1.F3"].any()
    with cp.edited(model, silence, steer):
        # The edit is on the model, whether or not an analysis is told of the dictionaries.
        assert_close(cp.record(model.original, TOKENS, "L1")["L1"], silenced(stream) + vector)


def test_a_feature_steers_generation_as_with_no_cache(model):
    tokens = TOKENS[:1]
    for _ in range(4):
        logits = by_hand(model, "MLP1", tokens, setting(2, 30))[0]
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
    row = cp.generate(model, TOKENS[:1], cp.Edit("MLP1.F2", set=30), max_new_tokens=4).iloc[0]
    assert list(row["text_edited_ids"]) == tokens[0, 6:].tolist() != list(row["text_ids"])


def metric(logits):
    return logit_differences(logits, TASK).mean()


@pytest.mark.parametrize("place", HOSTS)
def test_patching_and_its_gradient_equal_a_plain_hook(model, place):
    (high, *clean), (low, *corrupt) = (by_hand(model, place, x) for x in (CLEAN, CORRUPT))
    gap, only = (metric(high) - metric(low)).item(), [f"{place}.F", f"{place}.error"]
    changes = [setting(i, clean[0][..., i]) for i in range(12)] + [lambda f, _: (f, clean[1])]
    expected = [metric(by_hand(model, place, CORRUPT, c)[0] - low).item() / gap for c in changes]
    table = cp.patch(model, TASK, "feature", only=only)
    assert table["label"].tolist() == [*(f"{place}.F{i}" for i in range(12)), f"{place}.error"]
    np.testing.assert_allclose(table["effect"], expected, atol=1e-3)

    parts = [x.detach().requires_grad_() for x in corrupt]
    slopes = torch.autograd.grad(metric(by_hand(model, place, CORRUPT, lambda *_: parts)[0]), parts)
    terms = [(a - b).detach() * g / gap for a, b, g in zip(clean, corrupt, slopes, strict=True)]
    # With every dictionary spliced at once, none may hide another's gradient.
    table = cp.patch(model, TASK, "feature", method="gradient")
    found = table.loc[table["label"].str.startswith(f"{place}."), "effect"]
    np.testing.assert_allclose(found, [*terms[0].sum((0, 1)), terms[1].sum()], atol=1e-3)


def test_patching_inside_an_edit_of_another_feature_keeps_that_edit(model):
    def run(tokens, second=None):
        def change(features, error):
            features[..., 3] = 4
            return (features, error) if second is None else setting(5, second)(features, error)

        return by_hand(model, "L1", tokens, change)

    (high, clean, _), (low, *_) = run(CLEAN), run(CORRUPT)
    expected = metric(run(CORRUPT, clean[..., 5])[0] - low) / metric(high - low)
    with cp.edited(model, cp.Edit("L1.F3", set=4)):
        found = cp.patch(model, TASK, "feature", only="L1.F5")["effect"].item()
    assert found == pytest.approx(expected.item(), abs=1e-3)


@pytest.mark.parametrize("place", ["L1", "MLP1"])
def test_a_circuit_of_features_gives_the_rest_and_the_error_their_corrupt_values(model, place):
    model = cp.with_features(model.original, {place: DICTIONARIES[place]})
    _, features, error = by_hand(model, place, CORRUPT)

    def keeping(kept):
        chosen = torch.isin(torch.arange(12), torch.tensor(kept))
        return metric(
            by_hand(model, place, CLEAN, lambda f, _: (f.where(chosen, features), error))[0]
        )

    row = cp.evaluate_circuit(model, TASK, [f"{place}.F2", f"{place}.F7"]).iloc[0]
    expected = [keeping([2, 7]).item(), keeping([]).item()]
    assert [row["circuit"], row["empty"]] == pytest.approx(expected, abs=1e-3)
    whole = cp.evaluate_circuit(model, TASK, [f"{place}.F", f"{place}.error"])
    assert whole["faithfulness"].item() == pytest.approx(1, abs=1e-3)


def test_a_circuit_of_features_replaces_those_of_every_dictionary(model):
    passing = ["L1.F", "L1.error", "final.F", "final.error"]
    kept = [*passing, "MLP0.F", "MLP0.error", "ATTN1.F", "ATTN1.error"]
    _, *corrupt = by_hand(model, "MLP1", CORRUPT)
    expected = metric(by_hand(model, "MLP1", CLEAN, lambda *_: corrupt)[0]).item()
    found = cp.evaluate_circuit(model, TASK, kept)["circuit"].item()
    assert found == pytest.approx(expected, abs=1e-3)
    with pytest.warns(UserWarning, match="keeps nothing of final.F or final.error"):
        cut = cp.evaluate_circuit(model, TASK, passing[:2])
    assert cut["circuit"].item() == pytest.approx(metric(model(CORRUPT).logits).item(), abs=1e-3)


@pytest.mark.parametrize(
    ("own", "features"),
    [
        (["MLP1", "L1H0", "L1H2", "L0H1"], []),
        (["L1N3", "L1N7", "L1H0", "L0H1"], []),
        (["MLP1", "L1H0", "L0H1"], ["MLP1.F2", "ATTN1.F", "ATTN1.error"]),
    ],
)
def test_a_dictionary_does_not_undo_the_listed_parts_of_its_sublayer(model, own, features):
    places = ("MLP0", "ATTN1", "MLP1")
    spliced = cp.with_features(model.original, {place: DICTIONARIES[place] for place in places})
    found = cp.evaluate_circuit(spliced, TASK, [*own, *features, "MLP0.F", "MLP0.error"])
    expected = cp.evaluate_circuit(model.original, TASK, [*own, "MLP0"])
    assert found["circuit"].item() == pytest.approx(expected["circuit"].item(), abs=1e-3)


def test_ablating_a_feature_sets_it_to_its_mean(model):
    mean = by_hand(model, "MLP1", CLEAN)[1][..., 2].mean()
    expected = by_hand(model, "MLP1", TOKENS, setting(2, mean))[0]
    with cp.ablated(model, "MLP1.F2", reference=CLEAN):
        assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)


def test_the_known_features_are_found_to_carry_the_task():
    model, task = with_known_features(), colour_task()
    colours = [f"L0.F{colour}" for colour in range(5)]
    answers = [f"final.F{10 + colour}" for colour in range(5)]
    for method in ("exact", "gradient", "integrated"):
        table = cp.patch(model, task, "feature", method=method, only=["L0.F", "final.F"])
        effects = table.set_index("label")["effect"]
        np.testing.assert_allclose(effects[colours + answers], 0.2, atol=1e-3)
        assert effects.drop(colours + answers).abs().max() < 1e-3
    found = cp.find_neurons(model, task, site="feature", top_k=10)
    promoted = found.nodes.set_index("label")["promotes"]
    assert set(promoted.index) == {*colours, *answers}
    assert str(NAME + 3) in promoted["final.F13"][0]
    assert cp.evaluate_circuit(model, task, found)["faithfulness"].item() == pytest.approx(
        1, abs=1e-3
    )
    top = cp.top_examples(model, "L0.F6", [prompt(0, animal) for animal in range(5)]).iloc[0]
    assert (top["prompt_index"], top["position"]) == (1, 1)


def test_the_known_features_are_recorded_and_steer():
    model = with_known_features()
    assert [each.explained_variance for each in model.dictionaries] == pytest.approx([1, 1])
    on = cp.record(model, prompt(3, 1), "final.F")["final.F"] > 0.99
    assert [row.nonzero()[:, 0].tolist() for row in on] == [[], [3, 6, 15], [13, 16]]
    swap = [cp.Edit("L0.F3", set=0, positions=1), cp.Edit("L0.F4", set=1, positions=1)]
    with cp.edited(model, *swap):
        assert model(torch.tensor([prompt(3, 1)]))[0, -1].argmax() == NAME + 4


def test_the_model_is_left_as_it_was_and_can_gain_more_dictionaries(model):
    first = cp.with_features(model.original, {"final": DICTIONARIES["final"]})
    both = copy.deepcopy(cp.with_features(first, {"L1": DICTIONARIES["L1"]})).to("cpu").eval()
    assert [each.place.label for each in both.dictionaries] == ["L1", "final"]
    assert_close(*(cp.record(each, TOKENS, "final.F")["final.F"] for each in (both, model)))
    pd.testing.assert_frame_equal(cp.copying_scores(first), cp.copying_scores(model.original))


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("L0.F1", "has none there. It has them at MLP0, L1, ATTN1, MLP1, final"),
        ("L1.F12", "there are 12 there"),
        ("L7.F1", "2 layers"),
    ],
)
def test_a_feature_that_the_model_lacks_is_refused(model, place, message):
    with pytest.raises(cp.InputError, match=message):
        cp.record(model, TOKENS, place)
    with pytest.raises(cp.InputError, match=r"cp.with_features\(model"):
        cp.record(model.original, TOKENS, "L1.F1")


class BatchDependent(RandomDictionary):
    def encode(self, x):
        return super().encode(x - x.mean(0))


@pytest.mark.parametrize(
    ("dictionaries", "message"),
    [
        (RandomDictionary(), "a place for each dictionary"),
        ({}, "a place for each dictionary"),
        ({"L1": 3}, "L1 cannot be used: it is a int, with no encode"),
        ({"L1H0": RandomDictionary()}, "L1H0 cannot have a dictionary"),
        ({"L2": RandomDictionary()}, 'after the last is "final"'),
        (dict.fromkeys(["embed", "L0"], RandomDictionary()), "L0 has two dictionaries"),
        ({"L1": RandomDictionary(width=16)}, "failed on rows that are 32 wide"),
        ({"L1": RandomDictionary(is_transcoder=True)}, "a transcoder, whose place is its MLP"),
        ({"L1": BatchDependent()}, "depend on the other tokens"),
        ({"L1": "gpt2-small-res-jb"}, "For a release of SAE Lens"),
    ],
)
def test_a_dictionary_that_does_not_fit_is_refused(model, dictionaries, message):
    with pytest.raises(cp.InputError, match=message):
        cp.with_features(model.original, dictionaries)


def test_an_object_that_does_not_say_what_it_reads_is_tried_both_ways(model):
    mlp = model.transformer.h[0].mlp

    class Neurons:
        encode, decode = staticmethod(lambda x: mlp.act(mlp.c_fc(x))), mlp.c_proj

    found = cp.with_features(model.original, {"MLP0": Neurons()})
    assert found.dictionaries[0].is_transcoder
    recorded = cp.record(found, TOKENS, ["MLP0.F", "L0N", "MLP0.error"])
    assert_close(recorded["MLP0.F"], recorded["L0N"])
    assert recorded["MLP0.error"].abs().max() < 1e-4


def test_an_object_that_writes_into_its_input_does_not_change_the_model(model):
    class InPlace:
        encode, decode = staticmethod(lambda x: x.sub_(1)), staticmethod(lambda f: f.add_(1))

    spliced = cp.with_features(model.original, {"L1": InPlace()})
    assert spliced.dictionaries[0].explained_variance == pytest.approx(1)
    plain = cp.record(model.original, TOKENS, ["L1", "final"])
    recorded = cp.record(spliced, TOKENS, ["L1.F", "L1.error", "final"])
    assert_close(recorded["L1.F"], plain["L1"] - 1)
    assert_close(recorded["final"], plain["final"])


def test_a_decode_with_no_gradient_is_patched_exactly_and_never_estimated(model):
    class Detached:
        encode = DICTIONARIES["L1"].encode
        decode = staticmethod(torch.no_grad()(DICTIONARIES["L1"].decode.forward))

    spliced = cp.with_features(model.original, {"L1": Detached()})
    found, expected = (cp.patch(each, TASK, "feature", only="L1.F3") for each in (spliced, model))
    assert found["effect"].item() == pytest.approx(expected["effect"].item(), abs=1e-4)
    for method in ("gradient", "integrated"):
        with pytest.raises(cp.InputError, match="decode of Detached.*no_grad"):
            cp.patch(spliced, TASK, "feature", method=method)
    with pytest.raises(cp.InputError, match="decode of Detached.*no_grad"):
        cp.explain_prediction(spliced, TOKENS[0], max_nodes=2)
