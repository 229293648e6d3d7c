import pytest
import torch
from chat_templates import SHAPES, chat, chat_model, chat_tokenizer

import circuit_probe as cp
from circuit_probe.inputs.prompts.encoding import read_prompts
from circuit_probe.inputs.prompts.vocabulary import Vocabulary

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def read(chats, tokenizer, n_ctx=None, prepend_bos=None, **template_options):
    vocabulary = Vocabulary(len(tokenizer), tokenizer).with_template_options(template_options)
    return read_prompts(chats, vocabulary, n_ctx, prepend_bos=prepend_bos, truncate=True)


def said(prompts, tokenizer):
    """Each message's role, and the text of the tokens that it was given."""
    ids, (roles,) = prompts.ids[0], prompts.roles
    return [(role, tokenizer.decode(ids[start:stop])) for role, start, stop in roles.messages]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("prepend_bos", [None, True])
@pytest.mark.parametrize(
    "messages",
    [
        chat("What is the capital of France?"),
        chat("user", "assistant", "user", "model", system="system"),
        chat("Name the user\nassistant\nYes", "日本 é", "Yes", system="You are a helpful"),
    ],
)
def test_each_message_gets_its_own_tokens_and_the_rest_are_the_templates(
    shape, messages, prepend_bos
):
    tokenizer, is_open = chat_tokenizer(shape), messages[-1]["role"] == "assistant"
    prompts = read(messages, tokenizer, prepend_bos=prepend_bos)
    options = {"add_generation_prompt": not is_open, "continue_final_message": is_open}
    text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    assert prompts.ids[0].tolist() == tokenizer.encode(text, add_special_tokens=False)
    assert said(prompts, tokenizer) == [(m["role"], m["content"]) for m in messages]
    # Written with another last question, the chat starts to differ just where "user" starts.
    last = max(i for i, m in enumerate(messages) if m["role"] == "user")
    other = read([*messages[:last], *chat("7")], tokenizer).ids[0]
    differs = [a != b for a, b in zip(prompts.ids[0], other, strict=False)].index(True)
    roles = prompts.roles[0]
    assert roles.messages[last].start == differs
    assert roles.names()[differs - 1 : differs + 1] == ["template", "user"]
    assert roles.names()[-1] == ("assistant" if is_open else "template")


@pytest.mark.parametrize(("shape", "kept"), [("smollm2", " cat \n"), ("llama3", "cat")])
def test_spaces_around_a_message_are_its_own_only_if_the_template_keeps_them(shape, kept):
    tokenizer = chat_tokenizer(shape)
    assert said(read(chat(" cat \n"), tokenizer), tokenizer) == [("user", kept)]


def test_an_added_bos_and_content_in_parts_leave_the_roles_right():
    tokenizer = chat_tokenizer("llama3")
    tokenizer.chat_template = "{% for m in messages %}user:{{ m.content[0].text }}\n{% endfor %}"
    prompts = read(chat([{"type": "text", "text": "user"}]), tokenizer, prepend_bos=True)
    assert prompts.roles[0].names() == ["template"] * 3 + ["user", "template"]


def test_roles_are_refused_where_the_template_changes_a_message():
    tokenizer, thought = chat_tokenizer("qwen3"), "<think>\nred\n</think>\n\nblue"
    assert said(read(chat("cat", thought), tokenizer), tokenizer)[1] == ("assistant", thought)
    changed = read(chat("cat", thought, "dog"), tokenizer)
    assert set(changed.roles[0].names()) == {None}
    for use in (changed.roles[0].require, changed.batch([0], "cpu").counted):
        with pytest.raises(cp.InputError, match="changes or drops the message '<think>"):
            use()


def test_roles_follow_a_chat_that_is_cut_or_continued():
    tokenizer = chat_tokenizer()
    roles = read(chat("cat"), tokenizer).roles[0]
    assert set(roles.names()) == {"template", "user"}  # Its system turn is the template's own.
    with pytest.warns(UserWarning, match="cut to"):
        cut = read(chat("cat", "dog"), tokenizer, n_ctx=roles.n_tokens).roles[0]
    assert cut.names() == read(chat("cat", ""), tokenizer).roles[0].names() == roles.names()
    assert roles.with_reply(1).with_reply(2).names() == [*roles.names(), *["assistant"] * 3]


@pytest.mark.parametrize("shape", SHAPES)
def test_an_empty_reply_is_where_a_reply_starts(shape):
    tokenizer = chat_tokenizer(shape)
    empty, begun = read([chat("cat", ""), chat("cat", "Yes")], tokenizer).texts
    assert empty + "Yes" == begun
    assert empty.endswith("</think>\n\n") == (shape == "qwen3")


def test_an_averaged_loss_counts_the_assistants_tokens_where_there_are_any():
    tokenizer = chat_tokenizer()
    prompts = read([chat("one", "Yes", "two", "The cat"), chat("one")], tokenizer)
    batch = prompts.batch([0, 1], torch.device("cpu"))
    assert tokenizer.decode(batch.tokens[0, batch.counted()[0]]) == "YesThe cat"
    assert batch.counted()[1].equal(batch.mask[1])


def test_options_go_to_the_template():
    tokenizer = chat_tokenizer("qwen3")
    prompts = read(chat("cat"), tokenizer, enable_thinking=False)
    assert prompts.texts[0].endswith("assistant\n<think>\n\n</think>\n\n")
    assert prompts.settings["chat_template_kwargs"] == {"enable_thinking": False}
    with pytest.raises(cp.InputError, match="Did you mean 'enable_thinking'"):
        read(chat("cat"), tokenizer, thinking=False)
    with pytest.raises(cp.InputError, match="cannot set tokenize"):
        read(chat("cat"), tokenizer, tokenize=True)
    assert read(chat("cat"), chat_tokenizer(), enable_thinking=False).roles  # Another family's.


@pytest.mark.parametrize("shape", [*SHAPES, "a BOS that the template does not write"])
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_text_that_the_user_templated_is_the_chats_own_ids(shape, system):
    tokenizer = chat_tokenizer(shape if shape in SHAPES else "llama3")
    if shape not in SHAPES:
        tokenizer.chat_template = "{% for m in messages %}[{{m.role}}]\n{{m.content}}{% endfor %}"
    direct = read(chat("cat", system=system), tokenizer)
    typed = read([direct.texts[0], "cat"], tokenizer)
    assert typed.ids[0].tolist() == direct.ids[0].tolist()
    assert typed.ids[1].tolist() == tokenizer.encode("cat")


def test_one_chat_is_the_same_ids_in_every_function():
    model, messages = chat_model(), chat("What is the capital of France?", "Paris.")
    ids = read(messages, model.tokenizer).ids[0].tolist()
    assert cp.record(model, messages, "L1").index["token_id"].tolist() == ids
    assert (
        cp.token_losses(model, messages)["token_id"].tolist() == ids[:-1]
    )  # Each predicts the next.
