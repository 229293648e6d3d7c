"""Twins of different lengths, long answers, positions as text, and a file's own columns."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from task_vocabularies import BYTE_FALLBACK, BYTES, gpt2_words

import circuit_probe as cp
from circuit_probe.inputs.prompts.encoding import read_prompts
from circuit_probe.inputs.tasks.alignment import align
from circuit_probe.inputs.tasks.builtin_tasks import TASK_NAMES, build_task

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def encode(task, vocabulary=BYTES, n_ctx=64):
    return task.encode(vocabulary, n_ctx, prepend_bos=None)


def twins(clean, corrupt):
    """Each side, spelled in the other's letters."""
    in_corrupt, in_clean = align(*(np.array(list(map(ord, text))) for text in (clean, corrupt)))
    return "".join(corrupt[i] for i in in_corrupt), "".join(clean[i] for i in in_clean)


@pytest.mark.parametrize(
    ("clean", "corrupt", "expected"),
    [
        ("aWXYZbc", "aPQbc", ("aPPPQbc", "aYZbc")),
        ("aXYbc", "abc", ("aaabc", "abc")),
        ("XYab", "ab", ("aaab", "ab")),
        ("aXYmnZb", "aPmnQRSb", ("aPPmnSb", "aYmnZZZb")),
        ("aXYmnZb", "aPmnQRb", ("aPPmnRb", "aYmnZZb")),
        ("aXmYb", "aYmXb", ("aYmXb", "aXmYb")),
        ("abX", "ab", ("abb", "aX")),
    ],
)
def test_stretches_that_differ_are_matched_from_their_ends(clean, corrupt, expected):
    assert twins(clean, corrupt) == expected


@given(*[st.lists(st.integers(0, 3), min_size=1, max_size=9)] * 2)
def test_every_token_has_a_twin_and_twins_keep_their_order(clean, corrupt):
    found = align(np.array(clean), np.array(corrupt))
    for row, own, other in zip(found, (clean, corrupt), (corrupt, clean), strict=True):
        assert len(row) == len(own) and row[0] >= 0 and row[-1] == len(other) - 1
        assert (np.diff(row) >= 0).all()


def number_of_pair(logits, prompt_index):
    return prompt_index


def test_uneven_pairs_are_counted_and_then_refused_dropped_or_aligned():
    sides = ["aXb", "aXYb", "aYb", "ab"], ["aPb", "aPb", "aQb", "aPb"]
    with pytest.raises(cp.InputError, match=r'Pair 1.* 2 of the 4 pairs.*"align".*"drop"'):
        encode(cp.Task(*sides))
    options = {"metric": number_of_pair, "positions": {"p": ["X", "absent", "Y", 99]}}
    with pytest.warns(UserWarning, match="2 of the 4 pairs.*left out"):
        kept = encode(cp.Task(*sides, list("wxyz"), unequal="drop", **options))
    assert kept.pair_index.tolist() == kept.metric(None, torch.arange(2)).tolist() == [0, 2]
    assert [BYTES.text(row) for row in kept.answers] == ["w", "y"] and not kept.aligned
    assert (kept.settings["n_pairs"], kept.settings["n_dropped"]) == (2, 2)
    aligned = encode(cp.Task(*sides, unequal="align"))
    assert aligned.aligned and aligned.twin_in_corrupt[1].tolist() == [0, 1, 2, 2, 3]
    assert aligned.twin_in_clean[1].tolist() == [0, 1, 3, 4]
    with pytest.raises(cp.InputError, match="1 of the 1 pairs"):
        encode(cp.Task("ab", "abc", unequal="drop"))


def test_a_long_answer_is_scored_where_it_first_differs():
    words = gpt2_words()
    sides = ["It is in", "We are in"], ["It was in", "We were in"]
    answers, wrong = [" New York", " Kuala Lumpur"], [" New Orleans", " Paris"]
    with pytest.raises(cp.InputError, match='2 of the 2 pairs.*long_answers="first"'):
        encode(cp.Task(*sides, answers, wrong), words)
    options = {"long_answers": "first", "positions": {"last": -1}}
    as_ids = [[words.tokenizer.encode(text) for text in side] for side in (answers, wrong)]
    for tokens in ((answers, wrong), as_ids):
        ids = encode(cp.Task(*sides, *tokens, **options), words)
        assert [words.text(row[1:]) for row in ids.corrupt] == ["It was in New", "We were in"]
        assert [words.text(row) for row in ids.answers] == [" York", " Kuala"]
        assert [words.text(row) for row in ids.wrong] == [" Orleans", " Paris"]
        assert (ids.positions["last"].tolist(), ids.positions["end"].tolist()) == ([3, 3], [4, 3])
    alone = encode(cp.Task(*sides, answers, **options), words)
    assert words.text(alone.answers[0]) == " New" and len(alone.clean[0]) == 4
    with pytest.raises(cp.InputError, match="' New' is the start of ' New York'"):
        encode(cp.Task(*sides, " New York", " New", **options), words)
    with pytest.raises(cp.InputError, match=r"Pair 0: with ' New'.*context"):
        encode(cp.Task(*sides, answers, wrong, **options), words, n_ctx=4)


def test_a_position_as_text_is_the_last_token_of_its_last_occurrence():
    words, text = gpt2_words(), "The Eiffel Tower, 東京 😀 and the Eiffel Tower stand"
    encoded = words.tokenizer(text, return_offsets_mapping=True)
    ids = [words.bos_id, *encoded["input_ids"]]
    for wanted in ("Eiffel", "The", " Tower,", "東", "東京", "😀", "ff", "stand"):
        last = text.rindex(wanted) + len(wanted) - 1
        holders = [i for i, (a, b) in enumerate(encoded["offset_mapping"]) if a <= last < b]
        assert words.position_of(ids, wanted) == 1 + holders[-1], wanted
    assert words.find_position(ids, "text") is None
    assert words.find_position(ids, "<|endoftext|>") == 0
    task = cp.Task(["a b a c", "b a d d"], ["e b a c", "e a d d"], positions={"p": "a"})
    assert encode(task, words).positions["p"].tolist() == [3, 2]
    with pytest.raises(cp.InputError, match=r"Pair 1, position 'p'.* does not contain 'c'"):
        encode(cp.Task(task.clean, task.corrupt, positions={"p": "c"}), words)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_the_options_and_text_positions_are_kept(tmp_path, suffix):
    positions = {"p": ["1732", " a"], "q": [-1, "x"], "s": ["[1]", "y"], "r": ["-2", "=b"]}
    options = {"unequal": "align", "long_answers": "first", "positions": positions}
    task = cp.Task(["a", "b"], ["c d", "e"], " x y", **options)
    cp.export(task.table(), tmp_path / f"t.{suffix}")
    assert cp.read_task(tmp_path / f"t.{suffix}") == task == task[:]
    assert task == pickle.loads(pickle.dumps(task))
    assert task == cp.Task(**json.loads(json.dumps(task.arguments())))
    changed = cp.read_task(tmp_path / f"t.{suffix}", unequal="drop")
    assert changed.unequal == "drop" and changed.digest() != task.digest()


def test_a_task_without_the_options_keeps_its_released_digest():
    assert cp.Task("a b", "c b", " x").digest().startswith("b7d0d106509f51d4")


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
    with pytest.warns(UserWarning, match="no column named answers.*columns=") as first:
        cp.read_task(path, columns=names)
    with pytest.warns(UserWarning, match="'patch_answer'.* not read") as second:
        cp.read_task(path, columns=names | {"answers": "clean_answer"})
    assert "Did you mean" not in str([refusal.value, *(w.message for w in [*first, *second])])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"answers": ["x", "y"]}] * 2, r'both count as right.*"answers\[1\]"'),
        ([{"answer": "x"}, {"answer": 2}], 'read as token ids.*"2"'),
        ([{"answer": "x", "correct_idx": 3}], "'answer' was read, and not 'correct_idx'"),
        ([{"answer": "x", "subject_pos": 1}], "'subject_pos'.* not read"),
    ],
)
def test_what_a_file_may_not_mean_gets_a_warning(tmp_path, rows, message):
    (tmp_path / "t.json").write_text(json.dumps([{"clean": "a", "corrupt": "b"} | r for r in rows]))
    with pytest.warns(UserWarning, match=message):
        cp.read_task(tmp_path / "t.json")


def test_a_list_of_answers_that_is_not_of_alternatives_gets_a_warning():
    words = gpt2_words()
    with pytest.warns(UserWarning, match="both count as right"):
        cp.Task(["a", "b"], ["c", "d"], torch.tensor([[1, 2], [3, 4]]))
    for text in (" Kuala Lumpur", " Kathmandu", " 12345", " 😀😀", "<|endoftext|> is"):
        with pytest.warns(UserWarning, match='alternatives.*long_answers="first"'):
            encode(
                cp.Task("It is", "It was", [words.tokenizer.encode(text)], metric="log_prob"), words
            )
    with pytest.warns(UserWarning, match="spell ' Kathmandu'"):
        encode(cp.Task("It is", "It was", [[" Kath", "mand", "u"]]), words)
    for alternatives in ([" is", " was"], [" Mary", "Mary"], ["98", "99"]):
        for row in (alternatives, words.single_ids(alternatives)):
            encode(cp.Task("It is", "It was", [row], metric="log_prob"), words)


def test_a_word_without_its_space_is_told_of_it():
    with pytest.raises(cp.InputError, match="' arrive' is one token"):
        gpt2_words().single_id("arrive")


def test_misusing_a_task_gets_a_clear_error():
    task = cp.Task(["a", "b"], ["c", "d"])
    with pytest.raises(cp.InputError, match=r"task\['clean'\].*task\.clean"):
        task["clean"]
    with pytest.raises(cp.InputError, match=r"two arguments, \(logits, prompt_index\)"):
        cp.Task("a", "b", metric=lambda logits: logits[:, 0])
    with pytest.raises(cp.InputError, match="Did you mean 'align'"):
        cp.Task("a", "b", unequal="aligned")
    assert [pair.clean for pair in task] == [["a"], ["b"]]


def test_text_names_the_token_that_the_tokenizer_uses_and_not_a_raw_byte():
    tokenizer = BYTE_FALLBACK.tokenizer
    for text in ("A", "7", ".", " A", "\n"):
        in_context = tokenizer.encode("the(" + text, add_special_tokens=False)[-1]
        assert encode(cp.Task("the(", "A(", text), BYTE_FALLBACK).answers == [[in_context]]
    assert tokenizer.convert_ids_to_tokens(BYTE_FALLBACK.single_ids(["A", "\n"])) == ["A", "<0x0A>"]
    task = build_task("greater-than", BYTE_FALLBACK, 99, n=4, seed=0, prepend_bos=None)
    ids = encode(task, BYTE_FALLBACK, 99)
    assert all(tokenizer.convert_ids_to_tokens(i).isdigit() for row in ids.answers for i in row)
    long = encode(cp.Task("the(", "A(", "A7", "A.", long_answers="first"), BYTE_FALLBACK)
    assert tokenizer.convert_ids_to_tokens([long.clean[0][-1], *long.answers[0]]) == ["A", "7"]
    row = tokenizer.encode("the é A", add_special_tokens=False)
    assert tokenizer.convert_ids_to_tokens(row[BYTE_FALLBACK.position_of(row, " é")]) == "<0xA9>"


def test_a_task_continues_the_assistants_reply_and_scoring_closes_it():
    def chat(question, reply):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]

    task = cp.Task([chat("A", "the"), chat("A", "")], [chat("7", "the"), chat("7", "")])
    texts = [BYTE_FALLBACK.text(row) for row in encode(task, BYTE_FALLBACK).clean]
    assert [text.rpartition("</s>")[2].strip() for text in texts] == ["assistant:the", "assistant:"]
    for is_open in (True, False):
        options = {"prepend_bos": None, "truncate": False, "continue_reply": is_open}
        ids = read_prompts(chat("A", "the"), BYTE_FALLBACK, 64, **options).ids[0]
        assert BYTE_FALLBACK.text(ids).endswith("the" if is_open else "the</s>")


def build(name, vocabulary, n=16):
    return build_task(name, vocabulary, 99, n=n, seed=0, prepend_bos=None)


def test_agreement_changes_only_the_subjects_number():
    words = gpt2_words()
    ids, plurals = encode(build("agreement", words), words), []
    for i, (clean, corrupt) in enumerate(zip(ids.clean, ids.corrupt, strict=True)):
        assert np.flatnonzero(clean != corrupt).tolist() == [ids.positions["subject"][i]] == [2]
        plurals.append(words.text(clean[2:3]).endswith(("s", "men", "children")))
        verbs = words.strings(ids.answers[i] + ids.wrong[i])
        assert verbs == ([" are", " is"] if plurals[-1] else [" is", " are"])
    assert sum(plurals) == 8


def test_capitals_aligns_the_ends_of_countries_of_any_length():
    for vocabulary in (gpt2_words(), BYTES):
        task = build("capitals", vocabulary, 32)
        ids = encode(task, vocabulary, 99)
        assert ids.aligned
        for i, at in enumerate(ids.positions["subject"]):
            assert vocabulary.text(ids.clean[i][: at + 1]).endswith(task.positions["subject"][i])
            twin = ids.twin_in_corrupt[i][at]
            if vocabulary is not BYTES:  # There a country's last letter may match an earlier one.
                assert ids.clean[i][at + 1 :].tolist() == ids.corrupt[i][twin + 1 :].tolist()


@pytest.mark.parametrize("name", TASK_NAMES)
def test_a_search_can_have_256_distinct_pairs(name):
    assert len(set(map(tuple, build(name, gpt2_words(), 256).clean))) == 256
