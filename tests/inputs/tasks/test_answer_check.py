"""A space that is missing, doubled or on the wrong side is refused; other joints are not."""

import re

import pytest
from task_vocabularies import BYTE_FALLBACK, BYTES, gpt2_words

import circuit_probe as cp
from circuit_probe.inputs.tasks.answer_check import answer_id, check_answers


@pytest.mark.parametrize(
    ("prompt", "answer", "mended"),
    [
        ("The keys ", "are", ("The keys", " are")),
        ("The keys ", " are", ("The keys", " are")),
        ("The keys", "are", ("The keys", " are")),
        ("The key", "is", ("The key", " is")),
        ("It is in", "Kathmandu, Nepal", ("It is in", " Kathmandu, Nepal")),
        ("Answer:", "A", ("Answer:", " A")),
        ("It rained.", "Then", ("It rained.", " Then")),
        ("Two and two is", "4", ("Two and two is", " 4")),
        ("In 1732", "the", ("In 1732", " the")),
        ("2 + 2 =", "4", ("2 + 2 =", " 4")),
        ("1, 2, 3,", "4", ("1, 2, 3,", " 4")),
        ("hot ->", "cold", ("hot ->", " cold")),
        ("At 10:30. Answer:", "4", ("At 10:30. Answer:", " 4")),
        ("f(a, b,", "c", ("f(a, b,", " c")),
        ("That's", "5", ("That's", " 5")),
        ("I", "am", ("I", " am")),
        ("assistant\n", " Paris", ("assistant\n", "Paris")),
        ("if x:\n    ", "return", ("if x:\n   ", " return")),
    ],
)
def test_a_misplaced_space_is_refused_with_the_mended_text(prompt, answer, mended):
    words = gpt2_words()
    shown = re.escape(f"as {mended[0]!r}, followed by {mended[1]!r}")
    for given in (prompt, words.encode([prompt], prepend_bos=None)[0]):
        with pytest.raises(cp.InputError, match=shown):
            check_answers(words, given, [answer])
    check_answers(words, mended[0], [mended[1]])
    check_answers(words, prompt, words.continuation(answer))


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("to the year 17", "32"),
        ("The answer is (", "A"),
        ('She said "', "Hello"),
        ("assistant\n", "Paris"),
        ("Yesterday she walk", "ed"),
        ("One wug, two wug", "s"),
        ("She is un", "happy"),
        ("Mr Dursley met Mrs D", "urs"),
        ("The Eiffel Tower, or the Eiff", "el"),
        ("Chief Quality Officer (C", "Q"),
        ("a,b,c,", "d"),
        ("It costs 1,", "000"),
        ("x = np.", "array"),
        ("if x:\n   ", " return"),
        ("日本の首都は", "東京"),
        ("It is John", "'s"),
        ("2+2=", "4"),
        ("df = pd.", "DataFrame"),
        ("class A(nn.", "Module"),
        ("std::", "vector"),
        ("x = a[1:", "n"),
        ('{"a":', "true"),
        ("a:1,b:2,c:", "3"),
        ("return self.get", "Name"),
        ("x1 + x", "2"),
        ("layer0, layer", "1"),
        ("at 10", "am"),
        ("in the U.", "S"),
        ("abcdefg", "h"),
        ("Fruit:\n apple\n", " plum"),
    ],
)
def test_text_that_really_goes_on_with_no_space_is_taken(prompt, answer):
    check_answers(gpt2_words(), prompt, [answer])


def test_the_tokenizer_decides_where_a_space_belongs():
    for prompt, answer in (("abcab", "c"), ("a b ", "c"), ("ab", "1")):
        assert BYTES.strings([answer_id(BYTES, prompt, answer)]) == [answer]
    check_answers(BYTE_FALLBACK, "the ", ["7"])
    check_answers(BYTE_FALLBACK, "the ")
    with pytest.raises(cp.InputError, match="as 'the ', followed by '7'"):
        check_answers(BYTE_FALLBACK, "the", ["7"])
    with pytest.raises(cp.InputError, match="Write 'The keys'"):
        check_answers(gpt2_words(), "The keys ")
    check_answers(gpt2_words(), "He gave it to", [" Mary", "Mary", "mary"])
