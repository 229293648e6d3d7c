"""The one way from a chat to ids: through the tokenizer's template, with each token's role.

A chat is always left where the assistant writes next. If it ends with the assistant's message, that
is left open, and otherwise a new one is begun.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from typing import Any, NamedTuple

from jinja2 import TemplateError

from circuit_probe.errors import InputError, first_line, nearest
from circuit_probe.inputs.prompts.roles import Message, Roles
from circuit_probe.inputs.prompts.vocabulary import Vocabulary

Messages = list[dict[str, Any]]

_MARK = "\U000f0000{}\U000f0001"  # A number between two characters that no text has.
_MARKS = re.compile(_MARK.format(r"(\d+)"))
_OUR_OPTIONS = re.compile(
    "tokenize|add_generation_prompt|continue_final_message|padding|truncation|max_length|return_.*"
)


class EncodedChat(NamedTuple):
    text: str
    ids: list[int]
    roles: Roles


class _Lost(Exception):
    """A message cannot be located. The text ends the sentence "It has no roles, since …"."""


def encode_chat(
    chat: Messages, vocabulary: Vocabulary, prepend_bos: bool | None = None
) -> EncodedChat:
    """The template writes a BOS if the model wants one, so one is added only on request."""
    text = chat_text(chat, vocabulary)
    (ids,) = vocabulary.encode([text], prepend_bos=bool(prepend_bos))
    try:
        spans = _token_spans(_character_spans(chat, text, vocabulary), text, len(ids), vocabulary)
        problem = None
    except _Lost as lost:
        spans, problem = [(0, 0)] * len(chat), str(lost)
    messages = (Message(each["role"], *span) for each, span in zip(chat, spans, strict=True))
    return EncodedChat(text, ids, Roles(len(ids), tuple(messages), problem))


def chat_text(chat: Messages, vocabulary: Vocabulary) -> str:
    """A chat as the model sees it."""
    if chat[-1]["role"] != "assistant" or _text_of(chat[-1]):
        return _render(chat, vocabulary)
    # Asked to continue an empty message, transformers may strip the line breaks before it too.
    mark = _MARK.format(0)
    text = _render([*chat[:-1], {**chat[-1], "content": mark}], vocabulary).removesuffix(mark)
    usual = _render(chat[:-1], vocabulary) if len(chat) > 1 else text
    return usual if usual.rstrip() == text.rstrip() else text


def _render(chat: Messages, vocabulary: Vocabulary) -> str:
    tokenizer, options = vocabulary.text_reader(), dict(vocabulary.chat_template_kwargs or {})
    if not (template := options.get("chat_template") or getattr(tokenizer, "chat_template", None)):
        raise InputError(
            "These prompts are chat messages, but the tokenizer has no chat template. Pass text, "
            "or use the model's instruction-tuned version, or a tokenizer= that has a template."
        )
    for name in options.keys() - {"chat_template"}:
        _check_option(str(name), str(template))
    has_reply = chat[-1]["role"] == "assistant"
    options |= {"add_generation_prompt": not has_reply, "continue_final_message": has_reply}
    try:
        return tokenizer.apply_chat_template(chat, tokenize=False, **options)
    except (TemplateError, TypeError, ValueError) as error:
        cause = first_line(error)
        raise InputError(f"The chat template refused {chat!r:.100}: {cause}") from error


def _check_option(name: str, template: str) -> None:
    """A template ignores what it does not know, so a mistyped option would pass in silence."""
    if _OUR_OPTIONS.fullmatch(name):
        raise InputError(
            f"chat_template_kwargs cannot set {name}: a chat is always left where the assistant "
            "writes next. For anything else, apply the template yourself and pass the text."
        )
    known = re.findall(r"(\w+)\s*(?:is\s+(?:not\s+)?(?:un)?defined|\|\s*default)", template)
    if not re.search(rf"\b{re.escape(name)}\b", template) and (hint := nearest(name, known)):
        raise InputError(f"The chat template has no option {name!r}.{hint}")


def _character_spans(chat: Messages, text: str, vocabulary: Vocabulary) -> list[tuple[int, int]]:
    """Where each message lies in the chat's text.

    Searching for it would find the template's own words, such as "user". So the chat is written
    again with a mark after each message, which must be all that then differs.
    """
    texts = list(map(_text_of, chat))
    marked = [_marked(message, number) for number, message in enumerate(chat)]
    pieces = _MARKS.split(chat_text(marked, vocabulary))
    ends = {int(pieces[i]): len("".join(pieces[:i:2])) for i in range(1, len(pieces), 2)}
    keeps_spaces = True  # Some templates strip each message.
    if any(each != each.strip() for each in texts):
        bare = [{**m, "content": t.strip() or t} for m, t in zip(chat, texts, strict=True)]
        n_spaces = sum(len(each) - len(each.strip() or each) for each in texts)
        is_plain = all(isinstance(message["content"], str) for message in chat)
        keeps_spaces = is_plain and len(text) - len(chat_text(bare, vocabulary)) == n_spaces
    spans = []
    for number, whole in enumerate(texts):
        end, core = ends.get(number, 0) if whole.strip() else len(text), whole.strip()
        if "".join(pieces[::2]) != text or not text.endswith(core, 0, end):
            raise _Lost(
                f"the chat template changes or drops the message {whole!r:.60}, so that its text "
                "cannot be found. Write the message as the template leaves it."
            )
        if core and keeps_spaces:
            core, end = whole, end + len(whole) - len(whole.rstrip())
        spans.append((end - len(core), end))
    return spans


def _token_spans(
    spans: list[tuple[int, int]], text: str, n_tokens: int, vocabulary: Vocabulary
) -> list[tuple[int, int]]:
    """From characters to tokens. A token that is partly a message's counts as that message's."""
    if not getattr(vocabulary.tokenizer, "is_fast", False):
        raise _Lost("this tokenizer does not say where its tokens lie. Pass a fast tokenizer=.")
    offsets = vocabulary.tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )["offset_mapping"]
    starts, ends = zip(*offsets, strict=True) if offsets else ((), ())
    added, found = n_tokens - len(offsets), []
    for start, end in spans:
        stop = max(bisect_right(ends, end), bisect_left(starts, end))
        first = bisect_right(ends, start) if start < end else stop
        found.append((first + added, stop + added))
    return found


def _text_of(message: dict[str, Any]) -> str:
    """A message's content is text, nothing, or a list of parts such as `{"text": …}`."""
    content = message["content"]
    if isinstance(content, list | tuple):
        return "".join(part.get("text", "") for part in content if isinstance(part, dict))
    return "" if content is None else str(content)


def _marked(message: dict[str, Any], number: int) -> dict[str, Any]:
    """The message with a mark after its last word, where stripping it leaves the mark."""

    def mark(text: str) -> str:
        return re.sub(r"(?<=\S)(?=\s*\Z)", _MARK.format(number), text, count=1)

    content = message["content"]
    if not isinstance(content, list | tuple):
        return {**message, "content": mark(content) if isinstance(content, str) else content}
    parts = [{**p, "text": mark(p["text"])} if "text" in p else p for p in content]
    return {**message, "content": parts}
