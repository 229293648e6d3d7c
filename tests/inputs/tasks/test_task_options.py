"""Twins of different lengths, long answers, positions as text, and a file's own columns."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from task_vocabularies import BYTE_FALLBACK, BYTES, chat_words, gpt2_words

import circuit_probe as cp
from circuit_probe.inputs.tasks.alignment import align
from circuit_probe.inputs.tasks.builtin_tasks import TASK_NAMES, build_task
from circuit_probe.inputs.tasks.task_encoding import encode_task
from circuit_probe.jobs.sweeps.task_source import TaskChoice

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def encode(task, vocabulary=BYTES, n_ctx=64):
    return encode_task(task, vocabulary, n_ctx)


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
    with pytest.raises(cp.InputError, match="Pair 0: with its answer.*context"):
        encode(cp.Task(*sides, answers, wrong, **options), words, n_ctx=4)


def test_a_position_is_read_by_the_one_parser_in_the_prompt_and_its_answer():
    words = gpt2_words()
    positions = {"p": " key", "both": cp.Span("the keys"), "last": -1, "said": cp.Span("lost")}
    task = cp.Task(
        "The key to the keys", "The keys to the keys", " is lost now", positions=positions
    )
    ids = encode(task, words)
    found = {name: at.item() for name, at in ids.positions.items()}
    assert found == {"p": 2, "both": 5, "last": 5, "said": 7, "end": 5}
    spans = {name: np.flatnonzero(tokens).tolist() for name, tokens in ids.spans.items()}
    assert spans == {"both": [4, 5], "reply": [6, 7], "generated": [5, 6, 7]}
    for text, message in (("c", "Pair 0, position 'p'.* not contain 'c'"), ("now", "last token")):
        with pytest.raises(cp.InputError, match=message):
            encode(cp.Task(task.clean, task.corrupt, task.answers, positions={"p": text}), words)


def test_a_positions_name_is_a_word_only_if_every_prompt_has_it_and_no_answer_is_whole():
    def found(clean, *answers):
        task = cp.Task(clean, ["No end is near"] * 2, *answers, positions={"p": "end"})
        return encode(task, gpt2_words()).positions["p"].tolist()

    assert found(["The end is near", "It will end now"]) == [2, 3]
    assert found(["The end is near", "It will go now"]) == [4, 4]
    assert found(["The end is near", "It will end now"], " I think") == [4, 4]


@pytest.mark.parametrize("answers", [[" is", " are"], [[" is", " are"]], torch.tensor([[7, 8]])])
def test_two_answers_and_no_wrong_one_are_refused_unless_the_metric_is_given(answers):
    with pytest.raises(cp.InputError, match="both would count as right"):
        cp.Task("The key", "The keys", answers)
    assert len(cp.Task("The key", "The keys", answers, metric="log_prob")[0].answers[0]) == 2


def test_ids_that_spell_one_answer_are_refused_unless_long_answers_is_given():
    words = gpt2_words()

    def task(row, **options):
        return encode(cp.Task("It is", "It was", [row], metric="log_prob", **options), words)

    for text in (" Kuala Lumpur", " Kathmandu", " 12345", " 😀😀", " in the east.", " on it"):
        row = words.tokenizer.encode(text)
        for ids in (row, [words.bos_id, *row]):
            with pytest.raises(cp.InputError, match='alternatives.*long_answers="all"'):
                task(ids)
            for whole in (task(ids, long_answers="all"), task(text)):
                assert whole.answers == [row] and whole.clean[0][3:].tolist() == row[:-1]
        assert not task(row, long_answers="refuse").whole
    with pytest.raises(cp.InputError, match="'mand' has no leading space"):
        task([" Kath", "mand", "u"])
    for alternatives in ([" Mary", "Mary"], [" is", " was"]):
        assert task(alternatives).answers == [words.single_ids(alternatives)]
    for alternatives in ([" Mary", "Mary"], ["98", "99"]):
        assert not task(words.single_ids(alternatives)).whole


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


def test_a_task_continues_the_assistants_reply():
    def chat(question, reply):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]

    task = cp.Task([chat("A", "the"), chat("A", "")], [chat("7", "the"), chat("7", "")])
    texts = [BYTE_FALLBACK.text(row) for row in encode(task, BYTE_FALLBACK).clean]
    assert [text.rpartition("</s>")[2].strip() for text in texts] == ["assistant:the", "assistant:"]
    with pytest.raises(cp.InputError, match="the prompt ends in one"):
        encode(cp.Task([chat("A", "the ")], [chat("7", "the ")], " A"), BYTE_FALLBACK)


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
    words = chat_words() if name.startswith("chat") else gpt2_words()
    assert len(set(map(str, build(name, words, 256).clean))) == 256


@pytest.mark.parametrize("name", TASK_NAMES)
def test_no_built_in_task_is_refused_for_its_answers(name):
    fitted = 0
    for vocabulary in (gpt2_words(), BYTES, BYTE_FALLBACK, chat_words()):
        try:
            task = build(name, vocabulary, 32)
        except cp.InputError:
            continue
        fitted += len(encode(task, vocabulary, 199))
    assert fitted >= 32


def test_a_built_in_task_can_be_told_to_drop_unequal_twins():
    usual, dropping = TaskChoice.of("capitals"), TaskChoice.of("capitals", unequal="drop")
    assert [each.fitted("toy-2l").unequal for each in (usual, dropping)] == ["align", "drop"]
    assert usual.identity != dropping.identity
