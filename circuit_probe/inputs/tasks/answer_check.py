"""The one check that text names the token which would really follow a prompt.

Most tokenizers join a space to the word after it. So `"are"` and `" are"` are different tokens, and
a model has seldom seen a lone space before a word. Either slip gives a plausible, wrong number.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from circuit_probe.argument_types import TokenLike
from circuit_probe.errors import InputError
from circuit_probe.inputs.prompts.batches import Ids
from circuit_probe.inputs.prompts.vocabulary import Vocabulary

_ENDINGS = frozenset(["s", "es", "ed", "ing", "ly", "er", "est", "st", "nd", "rd", "th"])
"""These are no words, so after a word or a number they go on with it."""
_UNITS = frozenset(["am", "pm", "kg", "km", "cm", "mm", "px"])
_CONTEXT = 256
"""How many of a prompt's last tokens are read."""


def answer_id(
    vocabulary: Vocabulary, prompt: str | Ids | Sequence[int], token: TokenLike, name: str = "token"
) -> int:
    """The id of one token that is to follow a prompt, after `check_answers`."""
    check_answers(vocabulary, prompt, [token], name)
    return vocabulary.single_id(token)


def check_answers(
    vocabulary: Vocabulary,
    prompt: str | Ids | Sequence[int],
    answers: Iterable[object] = (),
    name: str = "The answer",
) -> None:
    """Refuse a space that is missing, doubled or on the wrong side, and show the mended text.

    Ids among the answers are taken as given, and so is a spelling that is listed beside its mended
    one. With no answers at all, a prompt given as text is checked for a space at its end.
    """
    answers = list(answers)
    texts = [each for each in answers if isinstance(each, str) and each]
    if vocabulary.tokenizer is None or not (texts or (isinstance(prompt, str) and not answers)):
        return
    if not isinstance(prompt, str):
        ids = [int(token) for token in prompt[-_CONTEXT:]]
        prompt = vocabulary.text(ids[ids[:1] == [vocabulary.bos_id] :])
    if not texts and re.search(r"\S $", prompt[-2:]) and _joins_space(vocabulary, "1"):
        raise InputError(
            f"The prompt ends in a space, {_tail(prompt)!r}, which the tokenizer would join to the "
            f"next word. Write {_tail(prompt[:-1])!r}. To keep the space, give the prompt as ids."
        )
    for text in texts:
        if (found := _mended(vocabulary, prompt, text)) is None:
            continue
        cause, better_prompt, better = found
        if better_prompt == prompt and better.casefold() in map(str.casefold, texts):
            continue
        raise InputError(
            f"{name} {text!r:.60} {cause}: together they read {_tail(prompt) + text[:30]!r}. Write "
            f"the prompt as {_tail(better_prompt)!r}, followed by {better!r:.60}. If you do mean "
            f"those very tokens, give the ids {vocabulary.continuation(text)!r:.60} in its place."
        )


def _mended(vocabulary: Vocabulary, prompt: str, answer: str) -> tuple[str, str, str] | None:
    """What is wrong, and the prompt and the answer that were probably meant."""
    if re.match(r" \S", answer):
        if re.fullmatch(r"\S ", prompt[-2:]):
            return "starts with a space, and the prompt ends in one", prompt[:-1], answer
        is_indented = prompt[:-1].rpartition("\n")[2].startswith(" ")
        if prompt.endswith("\n") and answer[1].isalnum() and not is_indented:
            return "starts with a space, but begins a line", prompt, answer[1:]
    elif prompt.endswith(" "):
        if not answer[0].isspace() and _joins_space(vocabulary, answer):
            cause = "follows a prompt that ends in a space, which the tokenizer joins to it"
            return cause, prompt[:-1], " " + answer
    elif _is_new_word(vocabulary, prompt, answer):
        if _joins_space(vocabulary, answer):
            return "has no leading space", prompt, " " + answer
        return "has no space before it", prompt + " ", answer
    return None


def _is_new_word(vocabulary: Vocabulary, prompt: str, answer: str) -> bool:
    """Whether an answer with no space could as well start a word as go on with the prompt's."""
    last, first, word = prompt[-1:], answer[0], re.split(r"\W", answer)[0]
    if not last or not (_is_cased(first) or (first.isascii() and first.isdigit())):
        return False
    if last in ",:;" or (last in ".!?" and first.isupper()):
        goes_on = _follows_mark(prompt, word)
    elif _is_cased(last) or (last.isdigit() and not first.isdigit()):
        goes_on = _continues_word(vocabulary, prompt, word)
    else:  # A sign with a space before it has one after it too.
        goes_on = not prompt.endswith((" =", " ->", " =>", " →"))
    if goes_on or first.isdigit():
        return not goes_on and _joins_space(vocabulary, "the")
    return len(vocabulary.continuation(" " + word)) <= len(vocabulary.continuation(word))


def _follows_mark(prompt: str, word: str) -> bool:
    """Whether the prompt shows that it puts no space after the punctuation that it ends in."""
    mark, line = re.escape(prompt[-1]), prompt.rpartition("\n")[2]
    if word[:1].isdigit() and prompt[-2:-1].isdigit():  # "1," goes on to "000"; "1, 2," does not.
        return not re.search(rf"\d{mark} \d", prompt)
    earlier = set(re.findall(rf"(?!(?<=\d){mark}\d){mark}( ?)\w", prompt))
    in_brackets = sum(map(line.count, "([{")) > sum(map(line.count, ")]}"))
    is_code = re.search(r"(::|(^\s*|[=>] |\()[a-z_]\w*\.)$", line)  # As in "x = torch.".
    initials = len(word) == 1 and re.search(r"\b[A-Z]\.$", line)
    return bool("" in earlier or (in_brackets and not earlier) or is_code or initials)


def _continues_word(vocabulary: Vocabulary, prompt: str, word: str) -> bool:
    """Whether the prompt or the vocabulary shows that its last word goes on with this."""
    stem = re.split(r"\W", prompt[-40:])[-1]
    is_identifier = re.search(r"([a-z][A-Z]|\w[._(])\w+$", prompt[-40:])
    if word[:1].isdigit():  # As in "x1 + x", or "layer0, layer".
        numbered = re.search(rf"\b{stem}\d", prompt) or re.fullmatch(r"\d*[b-zB-HJ-Z]", stem)
        goes_on = is_identifier or (numbered and not prompt.endswith(("'s", "’s")))
    else:
        is_unit = stem.isdigit() and word in _UNITS
        spelling = len(word) == 1 and " " not in prompt
        goes_on = is_unit or spelling or word in _ENDINGS or (is_identifier and word[:1].isupper())
    copied, acronym = stem[-3:] + word in prompt, (stem + word).isupper()
    return bool(goes_on or copied or acronym or vocabulary.find(f" {stem}{word}") is not None)


def _joins_space(vocabulary: Vocabulary, text: str) -> bool:
    """Whether a space before this text is in one token with its start."""
    return vocabulary.strings(vocabulary.continuation(" " + text[:40])[:1]) != [" "]


def _is_cased(letter: str) -> bool:
    """Scripts with capitals put spaces between words. Many of the others do not."""
    return letter.lower() != letter.upper()


def _tail(prompt: str) -> str:
    return prompt if len(prompt) <= 40 else "…" + prompt[-40:]
