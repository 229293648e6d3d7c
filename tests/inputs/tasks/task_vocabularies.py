"""Real tokenizers of four kinds: GPT-2's words, single bytes, a chat's, and one like Llama 2's."""

import string
from functools import cache

import transformers
from chat_templates import VOCABULARY_SIZE, chat_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.models.toys.byte_pairs import train_tokenizer


@cache
def gpt2_words():
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
    return Vocabulary(len(tokenizer), tokenizer)


@cache
def chat_words():
    return Vocabulary(VOCABULARY_SIZE, chat_tokenizer())


def _byte_fallback():
    """The 256 raw bytes come first, so a search by text meets `<0x41>` before `A`."""
    merges = [("▁", "A"), ("▁", "t"), ("▁t", "h"), ("▁th", "e")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*map("".join, merges), *"▁.:(", *string.ascii_letters, *string.digits]
    ids = {token: index for index, token in enumerate(tokens)}
    inner = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    return Vocabulary(len(tokenizer), tokenizer)


BYTES = Vocabulary(257, train_tokenizer([], 257))
BYTE_FALLBACK = _byte_fallback()
