import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from chat_templates import chat
from hypothesis import given, settings
from hypothesis import strategies as st

import circuit_probe as cp
from circuit_probe.inputs.files.user_tables import read_prompt_file

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FORMATS = ["parquet", "csv", "tsv", "jsonl"]
TRICKY = [
    "NA",
    "null",
    "007",
    "=1+1",
    "\n",
    "",
    " ",
    "'",
    "'=x",
    "-1",
    "@a",
    ' "q",\t\r',
    "\0",
    " =1",
]


AWKWARD = " \t\r\n\0\x1a\x85\"'\\,;|=+-@.[]{}07aeN_é\u2028\ufeff😀"
"""The characters that a format may trip on."""
# Any other is drawn by its number, since hypothesis takes seconds to list all of Unicode.
CHARACTERS = st.sampled_from(AWKWARD) | (
    st.integers(0, 0xD7FF) | st.integers(0xE000, 0x10FFFF)
).map(chr)


@settings(max_examples=8)
@pytest.mark.parametrize("suffix", FORMATS)
@given(texts=st.lists(st.text(CHARACTERS), min_size=10, max_size=20))
def test_a_table_reads_back_as_it_was(tmp_path, suffix, texts):
    texts = TRICKY + texts
    n = len(texts)
    table = pd.DataFrame(
        {
            "=any name": texts,
            "label": np.arange(n),
            "token": np.linspace(-1, 1, n),
            "source": ["1"] * n,
            "position": ["end", -1, *range(n - 2)],
            "digits": ["007", "1"] + ["2"] * (n - 2),
            "layer": np.arange(n),
            "head": pd.array([None, *range(n - 1)], dtype="Int64"),
            "score": [np.nan, 1.0, -1e-300, np.inf, *np.linspace(0, 1, n - 4)],
            "nothing": np.nan,
            "verified": np.arange(n) > 2,
        }
    )
    cp.export(table, tmp_path / f"t.{suffix}")
    pd.testing.assert_frame_equal(cp.read_table(tmp_path / f"t.{suffix}"), table, check_exact=True)


@pytest.mark.parametrize("suffix", FORMATS)
@given(
    name=st.text(CHARACTERS, min_size=1),
    texts=st.lists(st.text(CHARACTERS), min_size=1, max_size=3),
)
def test_a_lone_column_of_any_name_and_text_reads_back(tmp_path, suffix, name, texts):
    cp.export(pd.DataFrame({name: texts}), tmp_path / f"t.{suffix}")
    assert cp.read_table(tmp_path / f"t.{suffix}").to_dict("list") == {name: texts}


def test_infinity_is_written_as_valid_json(tmp_path):
    cp.export(pd.DataFrame({"x": [-np.inf], "y": [[np.inf, np.nan]]}), tmp_path / "t.jsonl")
    row = json.loads((tmp_path / "t.jsonl").read_text(), parse_constant=pytest.fail)
    assert row == {"x": -np.inf, "y": [np.inf, None]}


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_lone_surrogate_is_refused(tmp_path, suffix):
    with pytest.raises(cp.InputError, match="not valid Unicode"):
        cp.export(pd.DataFrame({"x": ["a\ud800"]}, dtype=object), tmp_path / f"t.{suffix}")


def test_a_stored_table_of_indices_and_names_opens():
    table = cp.read_table(Path(__file__).parents[2] / "formats" / "v2" / "table.parquet")
    assert table.to_dict("list") == {"position": ["end", 3], "effect": [0.5, -0.25]}
    assert table.attrs == {"model": "wired-2l"}


@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_no_text_cell_is_a_formula(tmp_path, suffix, delimiter):
    table = pd.DataFrame({"token": ["=1+1", "+a", "-b", "@c", "\t=d", "plain"], "x": -1.5})
    cp.export(table, tmp_path / f"t.{suffix}")
    with (tmp_path / f"t.{suffix}").open(newline="") as file:
        header, *rows = csv.reader(file, delimiter=delimiter)
    assert header == ["token", "x"] and {row[1] for row in rows} == {"-1.5"}
    assert [row[0] for row in rows] == ["'=1+1", "'+a", "'-b", "'@c", "'\t=d", "plain"]


def test_parquet_keeps_attrs(tmp_path, wired):
    table = cp.score_heads(wired, n_sequences=2)
    cp.export(table, tmp_path / "new" / "t.parquet")
    assert cp.read_table(tmp_path / "new" / "t.parquet").attrs == table.attrs


def test_a_write_that_fails_halfway_leaves_the_earlier_file(tmp_path):
    class Unwritable:
        def __str__(self):
            raise OSError("No space left on device")

    (tmp_path / "t.csv").write_text("earlier")
    with pytest.raises(OSError):
        cp.export(pd.DataFrame({"x": [1] * 60_000 + [Unwritable()]}), tmp_path / "t.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_a_grouped_table_keeps_its_keys(tmp_path):
    cp.export(pd.DataFrame({"k": [4, 4], "v": [1, 2]}).groupby("k").sum(), tmp_path / "t.csv")
    assert cp.read_table(tmp_path / "t.csv").to_dict("records") == [{"k": 4, "v": 3}]


PROMPTS = ["café, café", ' "NA" ', "007"]
CSV = 'id,prompt\n1,"café, café"\n2," ""NA"" "\n3,007\n'
SEMICOLONS = 'id;Prompt\n1;café, café\n;\n2;" ""NA"" "\n3;007\n'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "\n\n".join(PROMPTS)),
        ("p.csv", CSV),
        ("p.CSV", "My prompts,\n\n" + CSV),
        ("p.csv", "Prompt\n" + CSV),
        ("p.csv", "Prompt,\n" + CSV),
        ("p.csv", "Prompt, version 2\n" + CSV),
        ("p.csv", 'Mine\nid, prompt\n1, "café, café"\n2, " ""NA"" "\n3, 007\n'),
        ("p.csv", '"id", "prompt"\n1, "café, café"\n\n2, " ""NA"" "\nid, prompt\n3, 007\n'),
        ("p.csv", SEMICOLONS),
        ("p.csv", "sep=;\n" + SEMICOLONS),
        ("p.csv", 'TEXT\ncafé, café\n" ""NA"" "\n007'),
        ("p.tsv", 'prompt\tid\ncafé, café\t1\n "NA" \t2\n007\t3\n'),
        ("p.json", json.dumps(PROMPTS, indent=1, ensure_ascii=False)),
        ("p.jsonl", "\n".join(json.dumps({"Text": p, "id": 1}) for p in PROMPTS) + "\n\n"),
    ],
    ids=range(14),
)
def test_a_prompt_file_reads_the_same_however_it_was_saved(tmp_path, name, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        for newline in ("\n", "\r\n", "\r"):
            (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
            assert read_prompt_file(tmp_path / name).prompts == PROMPTS, (encoding, newline)


@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis", "utf-16-le", "utf-32"])
def test_no_other_encoding_is_guessed(tmp_path, encoding):
    (tmp_path / "p.txt").write_bytes("Привет, мир\n".encode(encoding))
    with pytest.raises(cp.InputError, match="Save it as UTF-8"):
        read_prompt_file(tmp_path / "p.txt")


@pytest.mark.parametrize(
    "prompts",
    [
        ["Hello, world, hello again", "Yes, no; yes", "and again", "a"],
        ["The cat sat", "Hello", "The dog ran"],
        ["Hello, world", '"No," she said', 'She said "'],
        ["1+1=", "2+2="],
        ["日本の首都は", "猫は"],
    ],
)
def test_one_column_of_prompts_needs_no_header_and_may_have_blank_lines(tmp_path, prompts):
    for name, blank in (("p.csv", ""), ("p.csv", '""'), ("p.csv", ",,"), ("p.txt", " \t")):
        text = f"\n{blank}\n".join(["", *prompts[:-1]]) + f"\n{prompts[-1]}\n\n"
        (tmp_path / name).write_bytes(text.encode())
        assert read_prompt_file(tmp_path / name).prompts == prompts


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_prompt_file_may_hold_chats(tmp_path, suffix):
    chats = [chat("a", system="b"), chat("c")]
    cp.export(pd.DataFrame({"messages": chats, "label": [1, 0]}), tmp_path / f"p.{suffix}")
    assert read_prompt_file(tmp_path / f"p.{suffix}", group_column="label") == (chats, ["1", "0"])


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl"])
def test_an_exported_table_is_a_prompt_file(tmp_path, suffix):
    prompts = ["- item", "=1+1", "'Tis", 'He said:\n"Hi" there']
    cp.export(pd.DataFrame({"n": range(4), "prompt": prompts}), tmp_path / f"p.{suffix}")
    assert read_prompt_file(tmp_path / f"p.{suffix}").prompts == prompts


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("p.csv", ",prompt,kind\n0,foo foo,text\n1,bar bar,code\n", ["foo foo", "bar bar"]),
        ("p.csv", ",prompt,kind\nx,foo,text\n", ["foo"]),
        ("p.json", json.dumps(chat("a", "b")), [chat("a", "b")]),
        ("p.csv", "Made,today\n\nprompt,k\n,\na,x\nb,y\n", ["a", "b"]),
        ("p.csv", "prompt,note\nfoo\nbar,x\n", ["foo", "bar"]),
        ("p.csv", "prompt\ntext\nprompt\n", ["text", "prompt"]),
        ("p.tsv", 'id\tprompt\n1\t"a\n2\tb\n', ['"a', "b"]),
        ("p.tsv", 'id\tprompt\n1\t"a\nb\tc"\n2\t"d"\n', ["a\nb\tc", "d"]),
        ("p.json", '{"version": 2, "tags": ["x"], "prompts": ["a", {"text": "b"}]}', ["a", "b"]),
    ],
)
def test_every_row_is_a_prompt_whatever_it_says(tmp_path, name, text, prompts):
    (tmp_path / name).write_text(text)
    assert read_prompt_file(tmp_path / name).prompts == prompts


def test_columns_can_be_chosen(tmp_path):
    (tmp_path / "p.csv").write_text('Kind,sentence,text\n01,"a\nb",x\nNA,c,y\n')
    found = read_prompt_file(tmp_path / "p.csv", "sentence", "kind")
    assert (found.prompts, found.groups) == (["a\nb", "c"], ["01", "NA"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.csv", "id,sentence\n1,a\n", "--column"),
        ("p.csv", "id, sentence\n1, a\n2, b\n", "--column"),
        ("p.csv", "sentence,type\nThe cat,text\nf(x),code\n", "--column"),
        ("p.csv", "id,prompt\n1,a, b\n", "line 2: 3 cells"),
        ("p.csv", 'id,prompt\n1,"a\n2,b\n', "line 2: a quotation mark"),
        ("p.csv", "prompt,prompt\na,b\n", "2 columns"),
        ("p.csv", "id,prompt,kind\n1,a,x\nThe dog ran,b\n", "line 3: 2 cells"),
        ("p.csv", "id,prompt,kind\n1,a,x\n2,,x\n", "line 3: the prompt is ''"),
        ("p.json", '["a", "", "b"]', "item 2: the prompt is ''.*renumber"),
        ("p.jsonl", '{"text": "a"}\n{"text": " "}\n', "line 2: the prompt is ' '"),
        ("p.csv", "sentence\nThe cat sat on the mat.\n", "'sentence'.*--column"),
        ("p.csv", "The prompts of my study\n\nsentence\nThe cat sat on the mat.\n", "--column"),
        ("p.csv", "Input text\nThe cat sat\n", "'Input text'.*--column"),
        ("p.csv", "句子\n日本の首都は\n", "--column"),
        ("p.csv", 'prompt\n"a\nb", c\n', "quotation mark is unclosed"),
        ("p.csv", "prompt\n", "no prompts"),
        ("p.txt", "", "no prompts"),
        ("p.jsonl", '"a"\n{"prompt": null}\n', "line 2: the prompt is missing"),
        ("p.jsonl", '"a"\n{"prompt"\n', "line 2: not valid JSON"),
        ("p.json", '["a", 7]', "item 2"),
        ("p.xlsx", "PK", "must end in"),
        ("p.csv", "id,promt\n1,a\n", "Did you mean 'promt'"),
        ("p.csv", ",sentence,kind\n0,foo,text\n1,bar,code\n", "--column"),
        ("p.csv", "sentence,kind\n\nfoo,text\n\nbar,code\n", "--column"),
        ("p.csv", "id,prompt\n1,a\nb\n3,c\n", "line 3: 1 cells"),
        ("p.tsv", 'id\tprompt\n1\t"a\n2\tb\n3\tc"\n4\td\n', "line 2: a quotation mark joins"),
        pytest.param("p.json", "[" * 100_000, "nested", id="unclosed"),
        pytest.param("p.jsonl", '"a"\n' + "[" * 500 + "]" * 500, "line 2: .*nested", id="deep"),
    ],
)
def test_an_unclear_prompt_file_names_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(cp.InputError, match=message):
        read_prompt_file(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        "prompt,induction\r7,0.5\rNA,\r",
        "prompt,induction\n7,0.5\n  \nNA,NaN\n",
        '"prompt","induction"\n"7",0.5\n"NA",NA\n',
        '"prompt","induction"\n"7","0.5"\n"NA",""\n',
    ],
)
def test_a_table_saved_again_by_another_program_keeps_its_numbers_and_text(text, tmp_path):
    (tmp_path / "t.csv").write_bytes(text.encode())
    expected = pd.DataFrame({"prompt": ["7", "NA"], "induction": [0.5, float("nan")]})
    pd.testing.assert_frame_equal(cp.read_table(tmp_path / "t.csv"), expected)


def test_numbers_never_turn_into_text_in_silence(tmp_path):
    (tmp_path / "t.csv").write_text("layer,induction\n0,0.5\n1,#DIV/0!\n")
    with pytest.raises(cp.InputError, match="'induction', has '#DIV/0!' among numbers"):
        cp.read_table(tmp_path / "t.csv")
    (tmp_path / "t.csv").write_text('layer,loss\n0,0.5\n1,"1,234.5"\n')
    with pytest.raises(cp.InputError, match="'1,234.5' among numbers"):
        cp.read_table(tmp_path / "t.csv")
    (tmp_path / "t.csv").write_text("layer, induction\n0, 0.5\n")
    with pytest.raises(cp.InputError, match="spaces beside its separators"):
        cp.read_table(tmp_path / "t.csv")


def test_an_index_with_a_columns_name_is_refused(tmp_path):
    table = pd.DataFrame({"label": ["L0H0"]}).set_index("label", drop=False)
    with pytest.raises(cp.InputError, match="reset_index"):
        cp.export(table, tmp_path / "t.csv")
