"""Tiny tokenizers whose chat templates are shaped like four families', and a tiny chat model."""

from functools import cache

import torch
import transformers
from builders import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

# A default system message; turns between markers; no BOS.
_SMOLLM2 = (
    "{% if messages[0].role != 'system' %}"
    "<|im_start|>system\nYou are a helpful assistant<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# A BOS; a system turn with a date, always; stripped messages.
_LLAMA3 = (
    "{% set own = messages[0].role == 'system' %}"
    "{{ bos_token }}<|start_header_id|>system<|end_header_id|>\n\n"
    "Today: {{ date_string | default('1 May') }}\n\n"
    "{{ messages[0].content | trim if own else '' }}<|eot_id|>"
    "{% for m in (messages[1:] if own else messages) %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
# A final reply always has a thinking block, and earlier replies lose theirs.
_QWEN3 = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}"
    "{% if loop.last %}<think>\n"
    "{{ parts[0].split('<think>')[-1].strip('\n') if parts[1:] else '' }}\n</think>\n\n{% endif %}"
    "{{ parts[-1].lstrip('\n') }}{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
    "{% endif %}"
)
# A BOS; the system message goes inside the first user turn; the assistant is "model".
_GEMMA = (
    "{% set own = messages[0].role == 'system' %}{{ bos_token }}"
    "{% for m in (messages[1:] if own else messages) %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ messages[0].content + '\n\n' if own and loop.first else '' }}"
    "{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
_CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_HEADERS = ["<|start_header_id|>", "<|end_header_id|>"]
# The template, the special tokens, and which of those are the BOS, the EOS and the padding.
_SHAPES = {
    "smollm2": (_SMOLLM2, _CHATML, 1, 2, 2),
    "llama3": (_LLAMA3, ["<|begin_of_text|>", *_HEADERS, "<|eot_id|>"], 0, 3, None),
    "qwen3": (_QWEN3, _CHATML, None, 2, 0),
    "gemma": (_GEMMA, ["<pad>", "<bos>", "<start_of_turn>", "<end_of_turn>"], 1, 3, 0),
}
SHAPES = list(_SHAPES)
VOCABULARY_SIZE = 416
_WORDS = (
    "system\nuser\nassistant\nmodel\n\nYou are a helpful assistant. Be brief. Today: 1 May\n"
    "What is the capital of France?\nThe capital of Spain is Madrid. Paris Italy Rome Japan Tokyo\n"
    "Name the user and the system. Yes No cat dog red blue one two three"
)


def chat(*texts, system=None):
    """Messages that take turns, starting with the user's."""
    turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


@cache
def _trained(special):
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE - 2,
        special_tokens=list(special),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator([_WORDS, "\n\n"], trainer)
    inner.add_tokens(["<think>", "</think>"])
    return inner.to_str()


def chat_tokenizer(shape="smollm2"):
    """A fresh one. It reads any text, and each word of `_WORDS` is one token."""
    template, special, *named = _SHAPES[shape]
    bos, eos, pad = (None if index is None else special[index] for index in named)
    inner = Tokenizer.from_str(_trained(tuple(special)))
    if "bos_token" in template:
        inner.post_processor = processors.TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, named[0])]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        bos_token=bos,
        eos_token=eos,
        pad_token=pad,
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    )


def chat_model(shape="smollm2", family="llama", **extra):
    """A tiny random model that carries its `.tokenizer`, so that no call needs `tokenizer=`."""
    model, tokenizer = tiny(family, **extra), chat_tokenizer(shape)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model.resize_token_embeddings(VOCABULARY_SIZE, mean_resizing=False)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            torch.nn.init.normal_(table.weight, std=0.25)
    for config in (model.config, model.generation_config):
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            setattr(config, name, getattr(tokenizer, name))
    model.tokenizer = tokenizer
    return model
