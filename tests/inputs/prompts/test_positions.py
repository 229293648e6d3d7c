"""The one reader of positions. Expected tokens are counted by hand, in a tokenizer of words."""

import numpy as np
import pytest
import torch
from chat_templates import SHAPES, chat, chat_tokenizer
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from circuit_probe.errors import InputError
from circuit_probe.inputs.prompts.chats import encode_chat
from circuit_probe.inputs.prompts.positions import (
    Prompt,
    Span,
    from_flag,
    one_for_each,
    read_positions,
)
from circuit_probe.inputs.prompts.vocabulary import Vocabulary


def prompt(pieces, **more):
    """A prompt whose tokens are the stretches between the bars."""
    pieces = pieces.split("|")
    known = {piece: i for i, piece in enumerate(dict.fromkeys(["?", "a", *pieces]))}
    words = Tokenizer(models.WordLevel(known, "?"))
    words.pre_tokenizer, words.decoder = (
        pre_tokenizers.Split(Regex("."), "isolated"),
        decoders.Fuse(),
    )
    vocabulary = Vocabulary(len(known), PreTrainedTokenizerFast(tokenizer_object=words))
    return Prompt(np.array([known[piece] for piece in pieces]), vocabulary, **more)


@pytest.mark.parametrize(
    ("pieces", "positions", "expected"),
    [
        ("My| friend| went| home", "end", [3]),
        ("My| friend| went| home", [0, "end", -2], [0, 2, 3]),
        ("My| friend| went| home", slice(1, None, 2), [1, 3]),
        ("My| friend| went| home", slice(-9, -2), [0, 1]),
        ("My| friend| went| home", [False, True, True, False], [1, 2]),
        ("My| friend| went| home", "generated", [3]),
        ("The| key| to| the| keys", " key", [1]),
        ("The| key| to| the| key|s", "key", [1]),
        ("The| key| to| the| door", "key ", [1]),
        ("The| E|iff|el| Tower| is", "Eiffel Tower", [4]),
        ("The| E|iff|el| Tower| is", Span("Eiffel Tower"), [1, 2, 3, 4]),
        ("The| end| is| near", Span("end"), [1]),
        ("in| 17|32| to", "32", [2]),
        ("in| 17|32| to", " 17", [1]),
        ("a|b|c|a|b", "a", [3]),
        ("猫|、|黒|猫|が", "猫", [3]),
    ],
)
def test_what_is_chosen(pieces, positions, expected):
    assert read_positions(positions).indices(prompt(pieces)) == expected


@pytest.mark.parametrize(
    ("pieces", "positions", "message"),
    [
        ("The| cathedral", " cat", r"longer word.*\['The', ' cathedral'\]"),
        ("The| cat|hedral", " cat", "longer word"),
        ("The| bobcat", "cat", "longer word"),
        ("My| friend", "ends", "does not contain 'ends'.*Did you mean 'end'"),
        ("My| friend", -3, "2 tokens, so it has no position -3"),
        ("My| friend", slice(2, 4), "no position 2:4"),
        ("My| user", "user", r"not a chat.*Span\('user'\)"),
        ("My| friend", "reply", "has no reply"),
        ("My| friend", ["friend", "end"], "one text for each prompt, or several"),
        ("My| friend", [[0, 1, 1], [1, 0, 0]], "make it boolean"),
        ("My| friend", [[False, False]], "chooses no token"),
        ("My| friend", 1.0, "must be an index"),
        ("My| friend", [], "empty"),
    ],
)
def test_what_is_refused(pieces, positions, message):
    with pytest.raises(InputError, match=message):
        read_positions(positions).indices(prompt(pieces))


def test_a_flat_list_with_an_entry_for_each_prompt_is_refused():
    for flat in ([2, 3, 1], torch.tensor([2, 3, 1]), list(torch.tensor([2, 3, 1]))):
        with pytest.raises(InputError, match=r"\[\[2\], \[3\], \[1\]\].*\{2, 3, 1\}"):
            read_positions(flat).check_count(3)
        read_positions(flat).check_count(4)
    for clear in ({2, 3, 1}, range(3), [-1, -1, -1], [[2], [3], [1]], [0, 1, "end"]):
        read_positions(clear).check_count(3)
    assert read_positions([[2], [3], [1]]).of(1) == (3,)
    with pytest.raises(InputError, match=r"written for 2 prompt\(s\), but there are 3"):
        read_positions(Span(["a", "b"])).check_count(3)


def test_a_mask_has_the_columns_of_the_padded_batch():
    mask = read_positions(torch.tensor([[0, 0, 1], [1, 1, 0]]).bool())
    assert mask.without_padding(np.array([[0, 1, 1], [1, 1, 1]], bool)).own == ((1,), (0, 1))
    with pytest.raises(InputError, match=r"shape \(2, 3\).*\(2, 4\)"):
        mask.without_padding(np.ones((2, 4), bool))


@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_roles_and_replies_of_a_chat_and_of_its_ids(shape, as_ids):
    vocabulary = Vocabulary(416, chat_tokenizer(shape))

    def chosen(positions, messages, after=""):
        _, ids, roles = encode_chat(messages, vocabulary)
        ids += vocabulary.encode([after], prepend_bos=False)[0]
        one = Prompt(np.array(ids), vocabulary, roles=None if as_ids else roles)
        found = read_positions(positions).indices(one)
        return vocabulary.text([ids[i] for i in found]), found

    turns = chat("Yes", "No", "Name the assistant", "\u732b user", system="Be brief.")
    assert chosen("user", turns)[0] == chosen("user", turns[:-1])[0] == "Name the assistant"
    assert chosen("reply", turns[:-1])[0] == "No"
    text, reply = chosen("reply", turns)
    assert text == "\u732b user" and chosen("generated", turns)[1] == [i - 1 for i in reply]
    assert chosen("reply", turns, vocabulary.tokenizer.eos_token + "\n")[1] == reply
    assert chosen("assistant", turns)[1] == chosen("user", turns)[1][-1:]  # Not the template's.
    assert chosen("user", chat("cat dog"))[0] == "cat dog"
    if not (as_ids and shape == "gemma"):
        assert chosen("system", turns)[0] == "Be brief."
    with pytest.raises(InputError, match="has no system message"):
        chosen("system", chat("Yes"))
    with pytest.raises(InputError, match="has no reply"):
        chosen("reply", chat("Yes"))


def test_an_answer_is_the_reply_and_no_part_of_the_prompt():
    answered = prompt("The| key| is| x| y", n_prompt=3)
    found = read_positions(["end", -1, "reply", "generated"]).by_name([answered])
    assert found == {"end": [[2]], -1: [[2]], "reply": [[3, 4]], "generated": [[2, 3]]}


def test_flags_and_a_tasks_names():
    assert from_flag("3,-2, end,1:4,subject").shared == (3, -2, "end", slice(1, 4), "subject")
    assert from_flag("Paris, France").shared == ("Paris, France",)
    assert from_flag("user,span:Eiffel Tower").shared == ("user", Span("Eiffel Tower"))
    one = prompt("The| key| is", named={"subject": range(1, 2), "user": range(2)})
    found = read_positions(["subject", "user", "2", 0.0, "span:is"], one.named).by_name([one])
    assert found == {
        "subject": [[1]],
        "user": [[0, 1]],
        2: [[2]],
        0: [[0]],
        "span:is": [[2]],
    }
    assert one_for_each(Span(["a", "b"]), 2, "It") == [Span("a"), Span("b")]
    assert one_for_each(np.array([2, 3]), 2, "It") == [2, 3]
