"""What the shipped weights must show."""

import hashlib
import sys
from collections import Counter
from importlib.resources import files
from itertools import pairwise

import numpy as np
import pytest
import torch

import circuit_probe as cp
from circuit_probe.jobs.training.corpus import read_corpus

DATA = files("circuit_probe") / "toys" / "data"
NAMES = ["toy-0l", "toy-1l", "toy-2l"]
HELD_OUT = cp.read_table(DATA / "held_out.jsonl")["prompt"].tolist()[::4]

# Released weights never change.
DIGESTS = {"toy-0l": "94e169fcfc5cdd20", "toy-1l": "66f415ae910f5fca", "toy-2l": "04941f97ca77a8ce"}


@pytest.fixture(scope="module")
def toy():
    return cp.load("toy-2l").requires_grad_(False)


def test_the_shipped_files_are_small_and_unchanged():
    assert sum(path.stat().st_size for path in DATA.rglob("*.*")) < 12e6
    assert len({(DATA / name / "tokenizer.json").read_bytes() for name in NAMES}) == 1
    for name in NAMES:
        weights = (DATA / name / "model.safetensors").read_bytes()
        assert hashlib.sha256(weights).hexdigest()[:16] == DIGESTS[name]


def test_two_layers_have_both_kinds_of_head_and_one_layer_has_no_induction(toy):
    table = cp.score_heads(toy, n_sequences=8)
    assert table.query("layer == 0")["previous_token"].max() >= 0.9
    assert table.query("layer == 1")["induction"].max() >= 0.75
    assert cp.score_heads("toy-1l", n_sequences=8)["induction"].max() <= 0.1


def test_loss_on_repeats_falls_to_a_quarter_after_the_first_block(toy):
    tokens = cp.repeated_tokens(toy, n_sequences=8)
    losses = toy(tokens, "loss", loss_per_token=True)
    first = (
        torch.arange(100) < torch.tensor([len(set(row)) for row in tokens[:, 1:].tolist()])[:, None]
    )
    assert losses[~first].mean() <= losses[first].mean() / 4


def test_depth_helps_on_held_out_text():
    models = [cp.load(name) for name in NAMES]
    zero, one, two = (model(HELD_OUT, "loss").item() for model in models)
    assert zero > one > two
    assert (
        np.argmin([cp.in_context_score(model, HELD_OUT)["score"].item() for model in models]) == 2
    )


@pytest.mark.parametrize(("first", "last"), [("Harry", " Potter"), ("Hermione", " Granger")])
def test_a_name_is_completed_only_after_it_has_been_met(toy, first, last):
    answer = toy.to_tokens(last, prepend_bos=False)

    def completes(prompt):
        tokens = torch.cat([toy.to_tokens(prompt), answer], dim=1)
        return torch.equal(toy(tokens)[:, -answer.shape[1] - 1 : -1].argmax(-1), answer)

    assert completes(f"The wizard {first}{last} went home. Then {first}")
    assert not completes(f"The wizard went home. Then {first}")


def test_the_zero_layer_models_bigrams_are_its_output_and_its_corpus(tmp_path):
    model = cp.load("toy-0l").requires_grad_(False)
    table = cp.bigrams(model)
    real = model(torch.arange(model.cfg.d_vocab).view(-1, 64)).flatten(0, 1).softmax(-1)
    expected = real[table["token_id"].tolist(), table["next_token_id"].tolist()]
    np.testing.assert_allclose(table["probability"], expected, atol=1e-5)

    texts = read_corpus(None, tmp_path).training[::2]
    ids = [i for row in model.tokenizer(texts)["input_ids"] for i in row]
    singles, pairs = Counter(ids), Counter(pairwise(ids))
    common = table[table["token_id"].map(singles) >= 500]
    counted = [
        pairs[a, b] / singles[a]
        for a, b in zip(common["token_id"], common["next_token_id"], strict=True)
    ]
    # The toy learned from Python 3.11's library. Another Python's is only similar text.
    floor = 0.95 if sys.version_info[:2] == (3, 11) else 0.9
    assert np.corrcoef(counted, common["probability"])[0, 1] > floor


def test_the_induction_heads_carry_the_gain_on_repeats(toy):
    circuit = cp.find_induction_circuit(toy, n_sequences=6)
    loss = circuit.losses.set_index("condition")["loss"]
    gain = toy(cp.repeated_tokens(toy)[:, :26], "loss").item() - loss["clean"]
    assert circuit.edges["verified"].any()
    assert loss["induction_ablated"] - loss["clean"] > 0.8 * gain
    assert loss["control"] - loss["clean"] < 0.1 * gain


def test_virtual_heads_matter_less_than_single_heads(toy):
    marginal = cp.term_importance(toy, HELD_OUT)["marginal"]
    assert marginal[2] < marginal[1]
