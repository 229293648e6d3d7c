import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from task_vocabularies import BYTES, gpt2_words

import circuit_probe as cp
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.inputs.tasks.builtin_tasks import build_task
from circuit_probe.models.toys.byte_pairs import train_tokenizer

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:.*(Windows-1252|above the header)"
)

FORMATS = ["csv", "tsv", "jsonl", "parquet"]
CLEAN, CORRUPT = ["ab.cd.a", "xy.x"], ["cb.ad.a", "zy.x"]


@pytest.fixture(scope="module")
def words():
    return gpt2_words()


def encode(task, vocabulary=BYTES, prepend_bos=None):
    return task.encode(vocabulary, 64, prepend_bos=prepend_bos)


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
        ({"corrupt": CLEAN}, "nothing to patch"),
        ({"clean": ["a", "a" * 70]}, "Pair 1: the clean prompt has 71 tokens"),
        ({"answers": ["b", "yz"]}, r"Pair 1, answers: 'yz' .* \['y', 'z'\]"),
        ({"answers": ["b", 257]}, "Pair 1, answers: 257 is not a token"),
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
        ({"positions": {"p": 5}}, "Pair 1: the position 'p' is 5, outside its 5 tokens"),
        ({"positions": {"p": [1, 1.0]}}, "Pair 1: .* integer"),
        ({"positions": {"p": [1]}}, "1 indices for 2"),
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


def test_likely_slips_get_a_warning(words):
    with pytest.warns(UserWarning, match="first pair 1.* same tokens"):
        encode(cp.Task(CLEAN, [CORRUPT[0], CLEAN[1]]))
    with pytest.warns(UserWarning, match="write ' Mary'"):
        encode(cp.Task("John gave it to", "Tom gave it to", "Mary"), words)
    with pytest.warns(UserWarning, match="pair 1 the wrong token 'John'"):
        encode(cp.Task(["a to", "a:"], ["b to", "b:"], " Mary", [" John", "John"]), words)
    with pytest.warns(UserWarning, match="ends with a space"):
        encode(cp.Task("John gave it to ", "Tom gave it to ", " Mary"), words)
    encode(cp.Task(["a to", "a("], ["b to", "b("], [["Mary", " Mary"], "Mary"]), words)


TEXT = st.text(" \t\r\n\"',;=-[]07aé\u2028\ufeff😀", min_size=1, max_size=6)
TOKENS = st.sampled_from(["07", " ", "\r", "'s", "=", "[]", "[1]", " Mary", "NA", 7, 0])


@pytest.mark.parametrize("suffix", FORMATS)
@given(
    prompts=st.lists(TEXT, min_size=4, max_size=4)
    | st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=3), min_size=4, max_size=4),
    tokens=st.lists(st.lists(TOKENS, min_size=1, max_size=2), min_size=4, max_size=4),
)
def test_a_task_reads_back_as_it_was(tmp_path, suffix, prompts, tokens):
    sides = prompts[:2], prompts[2:], tokens[:2], tokens[2:]
    task = cp.Task(*sides, metric="prob_diff", positions={"S1+1": [-2, 0]})
    cp.export(task.table(), tmp_path / f"t.{suffix}")
    assert cp.read_task(tmp_path / f"t.{suffix}") == task


def test_a_stored_task_whose_metric_was_a_function_asks_for_it(tmp_path):
    task = cp.Task(CLEAN, CORRUPT, "b", metric=index_of_prompt)
    cp.export(task.table(), tmp_path / "t.csv")
    with pytest.raises(cp.InputError, match="Pass metric="):
        cp.read_task(tmp_path / "t.csv")
    assert cp.read_task(tmp_path / "t.csv", metric=index_of_prompt) == task


ROWS = [
    {"clean": "a, b", "corrupt": "c, b", "answers": [" é"], "wrong_answers": [" y"]},
    {"clean": "d", "corrupt": "e", "answers": [" p", " q"], "wrong_answers": [" r"]},
]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.json", json.dumps({"seq_labels": ["x"], "word_idxs": {}, "prompts": ROWS}, indent=1)),
        ("t.json", json.dumps(ROWS)),
        ("t.json", json.dumps(pd.DataFrame(ROWS).to_dict("list"))),
        ("t.jsonl", "\n".join(map(json.dumps, ROWS))),
        ("t.csv", pd.DataFrame(ROWS).to_csv().replace("', '", "' '")),
        ("t.csv", pd.DataFrame(ROWS).to_csv()),
        ("t.tsv", pd.DataFrame(ROWS).to_csv(sep="\t", index=False)),
        ("t.csv", "Mine\nClean;Corrupted;Answer;Wrong\na, b;c, b; é; y\n;;;\nd;e;[' p', ' q']; r"),
    ],
    ids=range(8),
)
def test_a_task_file_reads_the_same_however_it_was_saved(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    expected = cp.Task(["a, b", "d"], ["c, b", "e"], [" é", [" p", " q"]], [" y", " r"])
    assert cp.read_task(tmp_path / name) == expected


def test_numbers_are_ids_only_where_the_column_says_so(tmp_path):
    file = tmp_path / "t.csv"
    file.write_text(",clean,corrupted,corrupted_hard,correct_idx,incorrect_idx\n0,a,b,c,12,13.0\n")
    assert cp.read_task(file) == cp.Task("a", "b", 12, 13)
    file.write_text("clean,corrupt,answer\n5+2=,5+1=,07\n")
    with pytest.warns(UserWarning, match="read as text.*correct_idx"):
        assert cp.read_task(file).answers == [["07"]]
    (file := tmp_path / "t.json").write_text('{"clean": "5+2=", "corrupt": "5+1=", "answer": 7}')
    with pytest.warns(UserWarning, match='read as token ids.*"7"'):
        assert cp.read_task(file).answers == [[7]]


@pytest.mark.parametrize(
    "pairs",
    [
        {"Clean": ["a", "b"], "Corrupt": ["c", "d"], "metric": None},
        {"prompts": [{"clean": "a", "corrupt": "c"}, {"clean": "b", "corrupt": "d"}]},
    ],
)
def test_one_json_value_stands_for_every_pair(tmp_path, pairs):
    shared = {"answers": ["x", "y"], "wrong": "z", "positions": {"p": 0, "q": [1, 0]}}
    (tmp_path / "t.json").write_text(json.dumps(pairs | shared))
    assert cp.read_task(tmp_path / "t.json") == cp.Task(["a", "b"], ["c", "d"], **shared)


@pytest.mark.parametrize("column", ["label", "correct_idx"])
def test_a_span_of_years_with_its_first_year_is_the_greater_than_task(tmp_path, column):
    (tmp_path / "t.csv").write_text(f"clean,corrupted,{column}\nFrom 1397 to 13,From 1301 to 13,97")
    task = cp.read_task(tmp_path / "t.csv")
    assert (task.metric, task.answers, len(task.wrong[0])) == ("prob_diff", [["98", "99"]], 98)
    rows = [f"clean,corrupted,{column}", *["1397 to 13,a,97"] * 2, "1397 to 13 ,a,97"]
    (tmp_path / "t.csv").write_text("\n".join(rows))
    with pytest.raises(cp.InputError, match=r"Pair 2: .*first year"):
        cp.read_task(tmp_path / "t.csv")


def test_stored_answers_are_not_taken_for_first_years(tmp_path):
    for answers in ([[97]], [[97, 98]]):
        task = cp.Task("From 1397 to 13", "From 1301 to 13", answers, metric="log_prob")
        cp.export(task.table(), tmp_path / "t.parquet")
        assert cp.read_task(tmp_path / "t.parquet") == task


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "claen,corrupt\na,b\n", "Did you mean 'claen'"),
        ("t.csv", "clean,corupt\na,b\n", "Did you mean 'corupt'"),
        ("t.csv", "clean,corrupt,answer\na,b,c\nd,e\n", "line 3: 2 cells"),
        ("t.csv", "clean,corrupt,answer\na,b,c\nd,e,\n", "Pair 1: answers is empty"),
        ("t.csv", "clean,corrupt,clean\na,b,c\n", "2 columns"),
        ("t.csv", "clean,corrupt,correct_idx\na,b,c\n", "Pair 0: .*token ids"),
        ("t.csv", "clean,corrupt\n", "no pairs"),
        ("t.csv", "clean,corrupt,position_p\na,b,1E+00\nc,d,n/a\n", "Pair 1: .*among indices"),
        ("t.json", '["a"]', "item 1: a pair must be an object"),
        ("t.txt", "a", "must end in"),
    ],
)
def test_an_unclear_task_file_names_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(cp.InputError, match=message):
        cp.read_task(tmp_path / name)


def test_a_mistyped_optional_column_gets_a_warning(tmp_path):
    (tmp_path / "t.csv").write_text("clean,corrupt,answer,wrnog\na,b,c,d\n")
    with pytest.warns(UserWarning, match="Did you mean 'wrnog'"):
        cp.read_task(tmp_path / "t.csv")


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
