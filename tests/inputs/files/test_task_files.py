import json
import pickle
from pathlib import Path

import pandas as pd
import pytest
from chat_templates import chat
from hypothesis import given
from hypothesis import strategies as st

import circuit_probe as cp
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.inputs.tasks.task_encoding import encode_task

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FORMATS = ["parquet", "csv", "tsv", "jsonl"]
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
    task = cp.Task("a", "c", "b", metric=lambda logits, index: logits[:, 0])
    cp.export(task.table(), tmp_path / "t.csv")
    with pytest.raises(cp.InputError, match="Pass metric="):
        cp.read_task(tmp_path / "t.csv")
    assert cp.read_task(tmp_path / "t.csv", metric=task.metric) == task


ROWS = [
    {"clean": "a, b", "corrupt": "c, b", "answers": [" é"], "wrong_answers": [" y"]},
    {"clean": "d", "corrupt": "e", "answers": [" p", " q"], "wrong_answers": [" r"]},
]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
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
    for name, cell, answer in [
        ("answer", "07", "07"),
        ("answer", '"7"', "7"),
        ("answer_id", 7, 7),
    ]:
        file.write_text(f"clean,corrupt,{name}\n5+2=,5+1=,{cell}\n")
        assert cp.read_task(file).answers == [[answer]]
    file.write_text("clean,corrupt,answer\n5+2=,5+1=,7\n")
    (other := tmp_path / "t.json").write_text('{"clean": "5+2=", "corrupt": "5+1=", "answer": 7}')
    for path in (file, other):
        with pytest.raises(cp.InputError, match='text or token ids.*answer_ids.*"7"'):
            cp.read_task(path)
        assert cp.read_task(path, columns="answer_ids=answer").answers == [[7]]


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
        ("t.json", '{"clean": ["a"], "corrupt": ["b"], "answer": "c", "foil": "d"}', "'foil'"),
        ("t.json", '["a"]', "item 1 must be an object"),
        ("t.txt", "a", "must end in"),
    ],
)
def test_an_unclear_task_file_names_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(cp.InputError, match=message):
        cp.read_task(tmp_path / name)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_the_options_and_text_positions_are_kept(tmp_path, suffix):
    positions = {"p": ["1732", " a"], "q": [-1, "x"], "s": ["[1]", "y"], "r": ["-2", "=b"]}
    positions["t"] = cp.Span(["a", "b c"])
    options = {"unequal": "align", "long_answers": "first", "positions": positions}
    task = cp.Task(["a", "b"], ["c d", "e"], " x y", **options)
    cp.export(task.table(), tmp_path / f"t.{suffix}")
    assert cp.read_task(tmp_path / f"t.{suffix}") == task == task[:]
    assert task == pickle.loads(pickle.dumps(task))
    assert task == cp.Task(**json.loads(json.dumps(task.arguments())))
    changed = cp.read_task(tmp_path / f"t.{suffix}", unequal="drop")
    assert changed.unequal == "drop" and changed.digest() != task.digest()


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
def test_a_files_own_columns_can_be_named(tmp_path, suffix):
    table = pd.DataFrame(
        {"Prefix": ["a b"], "clean": ["no"], "patch": ["c b"], "noun": ["b"], "ids": [[7, 8]]}
    )
    path = tmp_path / f"t.{suffix}"
    table.to_json(path) if suffix == "json" else cp.export(table, path)
    flag = "clean=prefix, corrupt=patch,answers=ids[0],wrong=ids[1],position_subject=noun"
    names = dict(item.strip().split("=") for item in flag.split(","))
    expected = cp.Task("a b", "c b", 7, 8, positions={"subject": "b"})
    assert cp.read_task(path, columns=names) == cp.read_task(path, columns=flag) == expected
    for columns, message in [
        ({"prefix": "clean"}, "own names are the values"),
        ("clean", "--columns clean=prefix"),
        (names | {"corrupt": "pacth"}, "Did you mean 'patch'"),
        (names | {"wrong": "ids[2]"}, r"a cell there is \[7, 8\]"),
    ]:
        with pytest.raises(cp.InputError, match=message):
            cp.read_task(path, columns=columns)


def test_columns_that_are_no_slip_of_the_keys_get_no_hint(tmp_path):
    (path := tmp_path / "t.csv").write_text(
        "clean_prefix,patch_prefix,clean_answer,patch_answer\na,b,c,d\n"
    )
    with pytest.raises(cp.InputError, match="--columns clean=") as refusal:
        cp.read_task(path)
    names = {"clean": "clean_prefix", "corrupt": "patch_prefix"}
    with pytest.raises(cp.InputError, match="no column named answers.*columns=") as first:
        cp.read_task(path, columns=names)
    with pytest.raises(cp.InputError, match="'patch_answer'.* not be read") as second:
        cp.read_task(path, columns=names | {"answers": "clean_answer"})
    assert "Did you mean" not in str([refusal.value, first.value, second.value])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": "x", "distractor": "y"}, r"no column named wrong.*'distractor'.*columns="),
        ({"correct": "x", "incorrect": "y"}, r"no column named answers.*'correct'.*columns="),
        ({"answer": "x", "wrnog": "y"}, "Did you mean 'wrnog'"),
        ({"answers": ["x", "y"]}, "wrong"),
        ({"answer": "x", "answers": "y"}, "both give the answers"),
    ],
)
def test_a_column_that_may_hold_answers_is_never_passed_over(tmp_path, row, message):
    (tmp_path / "t.json").write_text(json.dumps([{"clean": "a", "corrupt": "b"} | row] * 2))
    with pytest.raises(cp.InputError, match=message):
        cp.read_task(tmp_path / "t.json")


def test_other_columns_do_no_harm_where_the_metric_is_clear(tmp_path):
    (file := tmp_path / "t.csv").write_text("id,clean,corrupt,answer,answer_id,notes\n1,a,b,x,3,y")
    assert cp.read_task(file) == cp.Task("a", "b", "x")
    file.write_text("clean,corrupt,answer,topic\na,b,x,y")
    assert cp.read_task(file, metric="log_prob") == cp.Task("a", "b", "x")


def test_one_space_after_each_comma_is_not_the_cells_own(tmp_path):
    (file := tmp_path / "t.csv").write_text(
        'clean, corrupt, answer, wrong\nThe keys, The key,  are,  is\n A, "B, b", " x", y\n'
    )
    twins = ["The keys", " A"], ["The key", "B, b"]
    assert cp.read_task(file) == cp.Task(*twins, [" are", " x"], [" is", "y"])


@pytest.mark.parametrize("suffix", FORMATS)
def test_chats_whole_replies_and_their_options_read_back(tmp_path, suffix):
    twins = [chat("Spain?", system="Be brief."), chat("a", "b", "c")], [chat("Italy?"), chat("d")]
    positions = {"who": "user", "what": cp.Span(["Spain", "1732"]), "word": cp.Span("user")}
    for options in (
        {"answers": ["Madrid, of course.", "[1, 2]\n3"], "wrong": ["Rome.", "7"]},
        {"answers": [[4, 5], [6]], "long_answers": "all"},
        {"reply_tokens": 8, "chat_template_kwargs": {"enable_thinking": False}},
    ):
        task = cp.Task(*twins, unequal="align", positions=positions, **options)
        cp.export(task.table(), tmp_path / f"t.{suffix}")
        assert cp.read_task(tmp_path / f"t.{suffix}") == task


def test_chats_that_pandas_wrote_are_chats(tmp_path):
    pd.DataFrame({"clean": [chat("a")], "corrupt": [chat("it's")]}).to_csv(tmp_path / "t.csv")
    assert cp.read_task(tmp_path / "t.csv") == cp.Task(chat("a"), chat("it's"))


RELEASED = Path(__file__).parents[2] / "formats" / "tasks"


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_released_tasks_word_is_still_the_word_where_it_is_now_a_name(wired, suffix):
    task = cp.read_task(RELEASED / f"words_v1.{suffix}")
    found = encode_task(
        task, Vocabulary(len(wired.tokenizer), wired.tokenizer), None, prepend_bos=False
    )
    # The last letter of "user", "system", "prompt", "reply", "generated", "end" and "span:a".
    assert [at.item() for at in found.positions.values()] == [5, 12, 19, 25, 35, 39, 46, 50]
    assert not found.spans


def test_a_released_chats_word_is_never_taken_for_a_role(tmp_path):
    with pytest.raises(cp.InputError, match="role:user.*span:user"):
        cp.read_task(RELEASED / "chat_v1.csv")
    for start, meant in (("role:", "user"), ("span:", cp.Span("user"))):
        text = (RELEASED / "chat_v1.csv").read_text().replace(',"user",', f",{start}user,")
        (tmp_path / "t.csv").write_text(text)
        assert cp.read_task(tmp_path / "t.csv").positions["who"] == [meant]
