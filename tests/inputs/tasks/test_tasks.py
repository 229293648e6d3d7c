import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from task_vocabularies import BYTES, gpt2_words

import circuit_probe as cp
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.inputs.tasks.builtin_tasks import build_task
from circuit_probe.inputs.tasks.task_encoding import encode_task
from circuit_probe.models.toys.byte_pairs import train_tokenizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN, CORRUPT = ["ab.cd.a", "xy.x"], ["cb.ad.a", "zy.x"]


@pytest.fixture(scope="module")
def words():
    return gpt2_words()


def encode(task, vocabulary=BYTES, prepend_bos=None):
    return encode_task(task, vocabulary, 64, prepend_bos)


def index_of_prompt(logits, prompt_index):
    return prompt_index


def test_a_task_becomes_ids_with_positions_from_the_start():
    task = cp.Task(CLEAN, CORRUPT, ["b", ["y", "z", "y"]], "d", positions={"a": 1, "b": [-6, -3]})
    ids = encode(task)
    assert [BYTES.text(row) for row in ids.corrupt] == ["<|BOS|>cb.ad.a", "<|BOS|>zy.x"]
    assert [BYTES.strings(row) for row in ids.answers + ids.wrong] == [
        ["b"],
        ["y", "z"],
        ["d"],
        ["d"],
    ]
    positions = {name: at.tolist() for name, at in ids.positions.items()}
    assert positions == {"a": [1, 1], "b": [2, 2], "end": [7, 4]}
    assert encode(task, prepend_bos=False).positions["b"].tolist() == [1, 1]
    assert json.loads(json.dumps(ids.settings))["bos_token_id"] == 0


def test_the_metric_follows_what_is_given():
    metrics = [cp.Task(CLEAN, CORRUPT, *given).metric for given in ([], ["b"], ["b", "d"])]
    assert metrics == ["kl", "log_prob", "logit_diff"]


def test_tensors_and_arrays_make_the_same_task_as_lists():
    clean, corrupt = torch.tensor([[1, 2], [3, 4]]), np.array([[1, 5], [3, 6]])
    held = cp.Task(clean, corrupt, torch.tensor([[7], [8]]), pd.Series([9, 9], index=[5, 4]))
    listed = cp.Task([[1, 2], [3, 4]], [[1, 5], [3, 6]], [7, 8], 9)
    assert held == listed == pickle.loads(pickle.dumps(held))
    assert held.digest() == listed.digest() != cp.Task(clean, corrupt, [7, 8], 10).digest()


def test_a_slice_keeps_its_pairs_and_their_numbers():
    task = cp.Task(CLEAN, CORRUPT, ["b", "y"], positions={"p": [1, 2]})
    assert (
        task[1:]
        == task[-1]
        == task[[False, True]]
        == cp.Task("xy.x", "zy.x", "y", positions={"p": 2})
    )
    assert "2 pairs" in repr(task) and "'zy.x'" in repr(task)
    own = cp.Task(CLEAN, CORRUPT, metric=index_of_prompt)[::-1]
    assert pickle.loads(pickle.dumps(own)).metric(None, torch.tensor([0, 1])).tolist() == [1, 0]
    assert own.digest() is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"corrupt": ["cb.ad.a"]}, "2 clean prompts and 1 corrupt"),
        ({"corrupt": ["a", None]}, "corrupt: Prompt 1 is a missing value"),
        ({"corrupt": [[1], [2]]}, "in one form"),
        ({"corrupt": ["cb.ad.a", "zy."]}, r"(?s)Pair 1.* 5 tokens.* 4,.*'x', 'y'.*'z', 'y'"),
        ({"clean": ["a", "a" * 70]}, "Pair 1: the clean prompt has 71 tokens"),
        ({"answers": ["b", "yz"], "long_answers": "refuse"}, r"Pair 1: 'yz' .* \['y', 'z'\]"),
        ({"answers": [["a", "b"], "yz"]}, "Pair 1: 'yz' .* pair 0 lists alternatives"),
        ({"answers": "yz", "wrong": "q", "metric": "prob_diff"}, "'prob_diff', .* single tokens"),
        ({"answers": ["b", 257]}, "Pair 1: 257 is not a token"),
        ({"answers": ["b", 1.5]}, "Pair 1: answers holds 1.5"),
        ({"answers": ["b", np.nan]}, "Pair 1: answers is empty"),
        ({"answers": ["b", []]}, "Pair 1: answers is empty"),
        ({"answers": ["b", {"y": 1}]}, "Pair 1: answers holds {"),
        ({"answers": pd.DataFrame({"b": ["x", "x"], "y": ["z", "z"]})}, "is a DataFrame"),
        ({"answers": ["b"] * 3}, "3 entries for 2 pairs"),
        ({"wrong": ["d", ["q", "y"]]}, "Pair 1: 'y' is both"),
        ({"answers": None, "wrong": "d"}, "no answers"),
        ({"metric": "logit_diff"}, "needs wrong"),
        ({"metric": "logprob"}, "Did you mean 'log_prob'"),
        ({"positions": {"p": 5}}, "Pair 1, position 'p'.* 5 tokens, so it has no position 5"),
        ({"positions": {"p": [1, 1.0]}}, "pair 1: .* must be an index"),
        ({"positions": {"p": [1]}}, "1 entries for 2"),
        ({"positions": {"p": slice(2)}}, "cp.Span"),
        ({"chat_template_kwargs": {"x": len}}, "plain values"),
        ({"positions": {"3": 1}}, "taken for an index"),
        ({"positions": {"end": [6, 3]}}, "Pair 0: .* last token"),
    ],
)
def test_a_bad_task_names_the_pair(changes, message):
    with pytest.raises(cp.InputError, match=message):
        encode(cp.Task(**{"clean": CLEAN, "corrupt": CORRUPT, "answers": ["b", "y"], **changes}))


def test_a_mistyped_option_of_a_task_gets_the_nearest():
    with pytest.raises(cp.InputError, match=r"Task has no option 'answer'.*'answers'"):
        cp.Task(CLEAN, CORRUPT, answer="b")
    with pytest.raises(cp.InputError, match="Did you mean 'metric'"):
        cp.read_task("t.csv", metrics="kl")


def test_a_misplaced_space_is_refused_in_any_prompt_or_answer(words):
    for arguments, message in [
        (("Jo gave it to", "Tom gave it to", "Mary"), "followed by ' Mary'"),
        ((["a to", "a:"], ["b to", "b:"], " Mary", [" Jo", "Jo"]), "Pair 1: The wrong answer 'Jo'"),
        (("Jo gave it to ", "Tom gave it to ", " Mary"), "the prompt ends in one"),
        (("Jo gave it to him", "Tom gave it to ", " too"), "the prompt ends in one"),
        (("Jo gave it to ", "Tom gave it to "), "ends in a space"),
    ]:
        with pytest.raises(cp.InputError, match=message):
            encode(cp.Task(*arguments), words)
    encode(cp.Task(["a to", "a("], ["b to", "b("], [["Mary", " Mary"], "Mary"]), words)
    encode(cp.Task("Mr Dursley, D", "Mr Dalton, D", "urs", "al", unequal="align"), words)
    encode(cp.Task("Jo gave it to ", "Tom gave it to ", words.single_id("Mary")), words)


def build(name, vocabulary, n=16, seed=0, n_ctx=64):
    return build_task(name, vocabulary, n_ctx, n=n, seed=seed, prepend_bos=None)


@pytest.mark.parametrize("prepend_bos", [True, False])
def test_ioi_names_stand_where_its_positions_say(words, prepend_bos):
    ids = encode(build("ioi", words), words, prepend_bos)
    at = ids.positions
    for i, (clean, corrupt) in enumerate(zip(ids.clean, ids.corrupt, strict=True)):
        places = [at["io"][i], at["s1"][i], at["s2"][i]]
        assert clean[places].tolist() == ids.answers[i] + 2 * ids.wrong[i]
        assert np.flatnonzero(clean != corrupt).tolist() == sorted(places)
        assert len({*corrupt[places], *clean[places]}) == 5 and len(clean) == 14 + prepend_bos
    assert (at["io"] < at["s1"]).sum() == 8 and (at["s1+1"] == at["s1"] + 1).all()


def test_greater_than_asks_for_later_years(words):
    for vocabulary, width in ((words, 2), (BYTES, 1)):
        ids = encode(build("greater-than", vocabulary), vocabulary)
        for i, place in enumerate(ids.positions["year"]):
            year, twin = (vocabulary.text([side[i][place]]) for side in (ids.clean, ids.corrupt))
            assert twin == "01"[:width] and len(year) == width
            later, rest = (
                list(map(int, vocabulary.strings(x[i]))) for x in (ids.answers, ids.wrong)
            )
            assert later == list(range(int(year) + 1, 10**width))
            assert rest == list(range(int(year) + width - 1))


def test_induction_swaps_two_tokens_at_varied_distances():
    vocabulary = Vocabulary(12, None, 0)
    ids = encode(build("induction", vocabulary, n=32), vocabulary)
    for i, (clean, corrupt) in enumerate(zip(ids.clean, ids.corrupt, strict=True)):
        a, b, c, d = (ids.positions[name][i] for name in "abcd")
        assert np.flatnonzero(clean == clean[-1]).tolist() == [a, 20] and clean[0] == 0
        assert np.flatnonzero(corrupt == clean[-1]).tolist() == [c, 20] and corrupt[a] == clean[c]
        assert (b, d) == (a + 1, c + 1) and [[clean[b]], [clean[d]]] == [
            ids.answers[i],
            ids.wrong[i],
        ]
    assert len(set(ids.positions["a"])) > 8
    assert 8 < (ids.positions["a"] < ids.positions["c"]).sum() < 24


@pytest.mark.parametrize("name", ["wired-2l", "toy-2l"])
def test_the_toys_do_the_induction_task(name):
    model = cp.load(name)
    vocabulary = Vocabulary(model.cfg.d_vocab, model.tokenizer)
    ids = encode(build("induction", vocabulary, n=32), vocabulary)
    for side, sign in ((ids.clean, 1), (ids.corrupt, -1)):
        logits = model(torch.tensor(np.array(side)).long())[:, -1]
        right, wrong = (logits.gather(1, torch.tensor(x)) for x in (ids.answers, ids.wrong))
        assert sign * (right - wrong).mean() > 2


def test_a_seed_decides_the_task(words):
    assert build("ioi", words, 4) == build("ioi", words, 8)[:4] != build("ioi", words, 4, seed=1)


@pytest.mark.parametrize(
    ("name", "vocabulary", "message"),
    [
        ("ioi", BYTES, "one token each"),
        ("ioi", Vocabulary(50), "no tokenizer"),
        (
            "greater-than",
            Vocabulary(900, train_tokenizer([f" {y}" for y in range(1000, 1800)] * 2, 900)),
            "1732",
        ),
        ("induction", Vocabulary(4), "5 ordinary tokens"),
        ("greater_than", BYTES, "Did you mean 'greater-than'"),
    ],
)
def test_a_task_that_cannot_be_fitted_is_refused(name, vocabulary, message):
    with pytest.raises(cp.InputError, match=message):
        build(name, vocabulary)
