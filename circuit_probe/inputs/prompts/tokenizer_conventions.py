"""What a tokenizer shows about the text that its model expects."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import TYPE_CHECKING

from jinja2 import TemplateError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TURNS = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
_CHATML_MARKER = "<|im_start|>"  # Opens each turn of a chat, though some tokenizers call it BOS.
# A byte-level tokenizer writes a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


def usual_start(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer itself puts before a text. Failing that its BOS, as with GPT-2's."""
    bare, whole = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    if bare and bare[0] in whole and (added := whole[: whole.index(bare[0])]):
        return added
    bos = getattr(tokenizer, "bos_token_id", None)
    return [] if bos is None or _opens_turns(tokenizer) else [bos]


def chat_openings(tokenizer: PreTrainedTokenizerBase) -> set[str]:
    """The first line that its template writes, with a system message and without."""
    openings, mark = set(), "\U000f0000"
    for roles in (["user"], ["system", "user"]):
        chat = [{"role": role, "content": mark} for role in roles]
        with suppress(AttributeError, ValueError, TypeError, TemplateError):
            before = tokenizer.apply_chat_template(chat, tokenize=False).partition(mark)[0]
            openings.add(re.split(r"(?<=\S)\s*(?:\n|$)", before)[0])
    return {opening for opening in openings if opening.strip()}


def with_byte_values(tokenizer: PreTrainedTokenizerBase, token: int, decoded: str) -> str:
    """The text of a token that holds part of a character, which decoding has lost."""
    name = tokenizer.convert_ids_to_tokens(token)
    if not set(name) <= _BYTE_OF.keys():
        return decoded
    text = bytes(map(_BYTE_OF.__getitem__, name)).decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda found: f"<0x{ord(found[0]) % 256:X}>", text)


def is_outgrown(tokenizer: PreTrainedTokenizerBase, size: int) -> bool:
    """Whether an embedding's spare rows were added for new tokens, rather than as padding.

    Padding is already in the config stored beside the tokenizer, and comes to a round number.
    """
    from transformers import PretrainedConfig

    if size <= len(tokenizer):
        return False
    try:
        stored, _ = PretrainedConfig.get_config_dict(tokenizer.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        stored = {}
    return size != stored["vocab_size"] if "vocab_size" in stored else size % 8 != 0


def _opens_turns(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the token that is called BOS stands before every turn of a chat."""
    try:
        chat = tokenizer.apply_chat_template(_TURNS, tokenize=False)
    except (ValueError, TypeError, TemplateError):
        return tokenizer.bos_token == _CHATML_MARKER
    return chat.count(tokenizer.bos_token) >= len(_TURNS)
