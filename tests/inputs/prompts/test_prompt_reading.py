import datasets
import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import circuit_probe as cp
from circuit_probe.inputs.prompts.containers import list_prompts
from circuit_probe.inputs.prompts.encoding import read_prompts
from circuit_probe.inputs.prompts.repeats import random_repeats
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.inputs.tasks.task_encoding import encode_task

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WORDS = ["<unk>", "<s>", "</s>", "▁a", "a", "▁b", "b", "▁user", "▁assistant"]
EVERY_TURN = (
    "{% for m in messages %}<s> {{ m.role }} {{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<s> assistant{% endif %}"
)
ONCE = "<s>{% for m in messages %} {{ m.content }}{% endfor %}"


def pieces(adds=None, **special):
    """Like SentencePiece, it puts a space before a text, but not after a special token."""
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.add_special_tokens(["<s>", "</s>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)
    if adds:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            f"{adds} $A", special_tokens=[(adds, WORDS.index(adds))]
        )
    return tokenizer


def read(given, tokenizer, n_ctx=64, prepend_bos=None, truncate=False):
    vocabulary = Vocabulary(len(tokenizer), tokenizer)
    found = read_prompts(given, vocabulary, n_ctx, prepend_bos=prepend_bos, truncate=truncate)
    return [row.tolist() for row in found.ids]


@pytest.mark.parametrize(
    ("tokenizer", "default", "usual", "forced"),
    [
        (None, None, [2], [2]),
        ({"bos_token": "<s>"}, None, [1], [1]),
        ({"bos_token": "<s>"}, False, [], [1]),
        ({}, None, [], [2]),
        ({}, True, [], [2]),
        ({"bos_token": "<s>", "chat_template": ONCE}, None, [1], [1]),
        ({"bos_token": "<s>", "chat_template": EVERY_TURN}, True, [], [1]),
        ({"bos_token": "<s>", "chat_template": EVERY_TURN, "adds": "<s>"}, None, [1], [1]),
        ({"bos_token": "<s>", "adds": "</s>"}, None, [2], [1]),
    ],
)
def test_bos_follows_the_tokenizer_and_the_model_unless_told(tokenizer, default, usual, forced):
    tokenizer = None if tokenizer is None else pieces(**tokenizer)
    vocabulary = Vocabulary(len(WORDS), tokenizer, 2, [1], default_prepend_bos=default)
    assert [vocabulary.start(choice) for choice in (None, True, False)] == [usual, forced, []]
    repeats = random_repeats(vocabulary, 9)
    assert [i for i in repeats.ids[0] if i in (1, 2)] == usual
    assert repeats.settings["prepend_bos"] is bool(usual)
    assert repeats.settings["bos_token_id"] == (usual[0] if usual else None)


def test_ids_are_recorded_with_the_start_that_they_have(wired):
    for first, bos in ((0, 0), (5, None)):
        task = cp.Task([first, 1, 2, 1], [first, 3, 2, 1], 2)
        settings = [
            cp.score_heads(wired, task.clean).attrs["settings"],
            encode_task(task, Vocabulary(9, None, 0), 9, prepend_bos=None).settings,
        ]
        assert {(s["prepend_bos"], s["bos_token_id"]) for s in settings} == {(bos == 0, bos)}
    with pytest.raises(cp.InputError, match="cannot add a BOS"):
        cp.score_heads(wired, task.clean, prepend_bos=True)


def test_text_that_starts_with_bos_gets_the_tokenizers_own_ids():
    assert read(["<s>a b", "<s><s>a", "a b"], pieces(bos_token="<s>")) == [
        [1, 4, 5],
        [1, 4],
        [1, 3, 5],
    ]


@pytest.mark.parametrize(("size", "stored"), [(11, None), (11, 9), (24, 16)])
def test_an_embedding_that_outgrew_a_guessed_tokenizer_asks_for_the_real_one(
    tmp_path, size, stored
):
    tokenizer = pieces(name_or_path=str(tmp_path))
    if stored:
        transformers.GPT2Config(vocab_size=stored).save_pretrained(tmp_path)
    with pytest.raises(cp.InputError, match="tokenizer="):
        Vocabulary(size, tokenizer, guessed=True).encode(["a"], prepend_bos=None)
    Vocabulary(size, tokenizer).encode(["a"], prepend_bos=None)
    transformers.GPT2Config(vocab_size=16).save_pretrained(tmp_path)
    Vocabulary(16, tokenizer, guessed=True).encode(["a"], prepend_bos=None)


EOS, BOTH = {"eos_token": "</s>"}, {"eos_token": "</s>", "bos_token": "</s>"}


@pytest.mark.parametrize(
    ("special", "ids", "padded"),
    [
        (EOS, [[3, 5, 5], [3, 5, 2]], True),
        (EOS, [[3, 5, 5], [2, 3, 5]], True),
        (EOS, [[3, 5, 2, 2]], True),
        (EOS, [[3, 5, 2, 2], [3, 5]], True),
        (BOTH, [[2, 3, 5, 5], [2, 2, 3, 5]], True),
        (BOTH, [[2, 3, 5, 5], [2, 3, 5, 2]], True),
        (EOS, [[3, 5, 1, 1]], True),  # Another special token.
        ({**EOS, "pad_token": "<s>"}, [[3, 5, 1]], True),
        (BOTH, [[3, 2, 5, 5], [3, 5, 2, 2]], True),
        (EOS, [[1, 7, 3, 2, 8, 2], [1, 7, 3, 5, 2, 8]], True),  # Chats, with an EOS in each turn.
        (EOS, [[2, 3, 5], [2, 5, 5]], False),
        (EOS, [[3, 5, 2], [5, 5, 2]], False),
        (EOS, [[3, 5, 2]], False),
        (EOS, [[3, 5, 5, 5], [3, 5, 2]], False),
        (BOTH, [[2, 3, 5], [3, 5, 5]], False),  # One document, cut into rows.
        (EOS, [[3, 2, 5, 2], [2, 5, 3, 5]], False),  # Packed documents.
        (BOTH, [[2, 3, 2, 2, 5], [5, 5, 3, 2, 2]], False),  # Packed, each with a BOS and an EOS.
    ],
)
def test_padding_with_no_mask_is_refused(special, ids, padded):
    tokenizer = pieces(**special)
    masked = {"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]}
    assert read(masked, tokenizer) == ids
    if padded:
        with pytest.raises(cp.InputError, match="looks like padding.*attention_mask"):
            read(ids, tokenizer)
    else:
        assert read(ids, tokenizer) == ids


def test_padding_with_zeros_is_told_from_exclamation_marks():
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
    assert read([[15496, 0], [15496, 995]], tokenizer)[0] == tokenizer.encode("Hello!")
    with pytest.raises(cp.InputError, match="ends with 2 × '!'"):
        read([[15496, 0, 0]], tokenizer)


def test_a_token_that_is_part_of_a_character_shows_its_bytes():
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
    vocabulary, ids = Vocabulary(len(tokenizer), tokenizer), tokenizer.encode("It’s 東")
    strings = ["It", "<0xE2><0x80>", "<0x99>", "s", " <0xE6>", "<0x9D>", "<0xB1>"]
    assert vocabulary.strings(ids) == strings


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("tensors", ["pt", "np", None])
def test_a_tokenizers_output_loses_what_its_mask_hides(side, tensors):
    tokenizer = pieces(pad_token="</s>", padding_side=side)
    output = tokenizer(["a b a", "b</s>"], padding=True, return_tensors=tensors)
    assert read(output, tokenizer) == [[3, 5, 3], [5, 2]]
    assert read(tokenizer("a b"), tokenizer) == [[3, 5]]
    apart = [tokenizer(text, return_tensors=tensors).input_ids for text in ("a b", "a")]
    assert read(apart, tokenizer) == [[3, 5], [3]]
    assert read([tokenizer("a</s>"), tokenizer("a b")], tokenizer) == [[3, 2], [3, 5]]


def test_a_dataset_gives_its_text():
    dataset = datasets.Dataset.from_dict({"id": [1, 2], "Text": ["a b", "b"]})
    assert list_prompts(dataset) == list_prompts(list(dataset)) == ["a b", "b"]
    with pytest.raises(cp.InputError, match="'train'.*the one split"):
        list_prompts(datasets.DatasetDict(train=dataset))
    with pytest.raises(cp.InputError, match="take"):
        list_prompts(dataset.to_iterable_dataset())


def test_a_dataset_is_read_whichever_columns_its_format_shows():
    dataset = datasets.Dataset.from_dict({"input_ids": [[3, 2]], "attention_mask": [[1, 0]]})
    assert list_prompts(dataset.with_format("torch", columns=["input_ids"])) == [[3]]
    assert list_prompts(dataset.with_transform(lambda rows: {"text": ["a"]})) == ["a"]


def test_chats_go_through_the_template():
    tokenizer = pieces(bos_token="<s>", chat_template=EVERY_TURN)
    question = [{"role": "user", "content": "a"}]
    answered = [*question, {"role": "assistant", "content": "b"}]
    assert read(question, tokenizer) == read([np.array(question)], tokenizer) == [[1, 7, 3, 1, 8]]
    chats = datasets.Dataset.from_dict({"messages": [question, answered]})
    assert read(list_prompts(chats), tokenizer) == [[1, 7, 3, 1, 8], [1, 7, 3, 1, 8, 5]]
    with pytest.raises(cp.InputError, match="no chat template"):
        read(question, pieces())
    with pytest.raises(cp.InputError, match=r"Prompt 1 .* list of messages"):
        list_prompts([question, [1, 2]])


def test_a_path_is_read_and_a_string_that_names_a_file_is_refused(tmp_path):
    (tmp_path / "p.txt").write_text("one\ntwo\n")
    assert list_prompts(tmp_path / "p.txt") == ["one", "two"]
    for name in (str(tmp_path / "p.txt"), [str(tmp_path / "p.txt")], "mistyped.csv"):
        with pytest.raises(cp.InputError, match="name of a file.*pathlib.Path"):
            list_prompts(name)
    assert list_prompts({"text": ["a.csv"]}) + list_prompts("Open a.csv") == ["a.csv", "Open a.csv"]
    assert len(list_prompts(["a/" * 5000, "~nobody-here/\0"])) == 2


def test_answers_may_be_a_column():
    vocabulary = Vocabulary(len(WORDS), pieces())
    for column in (torch.tensor([[3], [5]]), [[3], [5]], [np.array([3]), torch.tensor([5])]):
        assert vocabulary.single_ids(column) == [3, 5]
    with pytest.raises(cp.InputError, match="not a token"):
        vocabulary.single_ids([[3, 5]])
    with pytest.raises(cp.InputError, match="not valid Unicode"):
        vocabulary.single_id("\ud800")


def test_a_huge_line_is_read_only_as_far_as_is_needed(monkeypatch):
    tokenizer, lengths, encode = pieces(), [], Vocabulary.encode

    def watched(self, texts, **options):
        lengths.extend(map(len, texts))
        return encode(self, texts, **options)

    monkeypatch.setattr(Vocabulary, "encode", watched)
    line = "assistant user " * 100_000
    with pytest.raises(cp.InputError, match="Prompt 0 has more than 64 tokens"):
        read(line, tokenizer)
    with pytest.warns(UserWarning, match="cut to 64"):
        assert read(line, tokenizer, truncate=True) == [[8, 7] * 32]
    assert max(lengths) < 10_000
    assert read("x" * 9000 + " a", tokenizer) == [[0, 3]]


def test_many_prompts_keep_their_order():
    assert read(["a", "b a", "b"] * 3400, pieces()) == [[3], [5, 3], [5]] * 3400
