"""Slips in a task or in `only` that would change a number, and so get a warning or an error."""

import warnings

import numpy as np
import pytest
import transformers
from pairs import random_task
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import circuit_probe as cp
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.jobs.sweeps.task_source import TaskChoice

WORDS = ["?", "▁The", "▁key", "▁keys", "▁to", "▁the", "▁door", "▁is", "▁are", "▁"]


def encoded(task):
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    return task.encode(Vocabulary(len(WORDS), tokenizer), 20, prepend_bos=False)


def position_of(text, prompt):
    task = cp.Task(prompt, prompt.replace("The", "the"), positions={"at": text})
    return encoded(task).positions["at"].item()


@pytest.mark.parametrize("answers", [[" is", " are"], [[" is", " are"]], [[7, 8]]])
def test_one_pair_with_two_answers_is_warned_of(answers):
    with pytest.warns(UserWarning, match="both count as right"):
        cp.Task("The key", "The keys", answers)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(cp.Task("The key", "The keys", answers, metric="log_prob")[0].answers[0]) == 2


def test_text_that_last_occurs_inside_another_word_is_warned_of():
    with pytest.warns(UserWarning, match="inside a longer word"):
        assert position_of("key", "The key to the keys") == 4
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert position_of("The key", "The key to the keys") == 1
        assert position_of(" key", "The keys to the key") == 4
        assert position_of("key", "The keys to the door") == 1


def test_a_trailing_space_does_not_choose_the_next_word():
    assert position_of("key ", "The key to the door") == 1
    assert position_of("door ", "The key to the door ") == 5


def test_a_space_at_the_end_of_an_open_reply_is_warned_of():
    chats = [
        [[{"role": "user", "content": "The"}, {"role": "assistant", "content": reply}]]
        for reply in (" key ", " keys ")
    ]
    with pytest.warns(UserWarning, match="ends with a space"):
        encoded(cp.Task(*chats, " is", " are"))


@pytest.mark.parametrize("no", [False, 0, np.False_])
def test_only_refuses_a_dict_that_leaves_a_head_out(wired, no):
    with pytest.raises(cp.InputError, match="values would be ignored"):
        cp.patch(wired, random_task(), only={"L0H0": True, "L0H1": no})


def test_a_list_of_two_layers_is_not_taken_for_a_head(wired):
    for call in (
        lambda: cp.record(wired, "abc", [0, 1]),
        lambda: cp.Edit(np.array([0, 1]), scale=0),
        lambda: cp.find_directions(wired, random_task(), at=[0, 1]),
    ):
        with pytest.raises(cp.InputError, match=r'two layers or one head.*\["L0", "L1"\]'):
            call()
    with cp.ablated(wired, [0, 1], method="zero"):  # It has always taken heads in this form.
        assert cp.token_losses(wired, "abc").attrs["ablated"][0]["heads"] == ["L0H1"]


def test_a_built_in_task_can_be_told_to_drop_unequal_twins():
    usual, dropping = TaskChoice.of("capitals"), TaskChoice.of("capitals", unequal="drop")
    assert [each.fitted("toy-2l").unequal for each in (usual, dropping)] == ["align", "drop"]
    assert usual.identity == ["capitals", None, None] != dropping.identity
