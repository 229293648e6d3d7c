import errno
import json

import pandas as pd
import pytest

import circuit_probe as cp
from circuit_probe.inputs.files.atomic import replacing
from circuit_probe.inputs.files.user_tables import read_prompt_file, read_user_table
from circuit_probe.inputs.prompts.containers import list_prompts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

EDGES = {"source": ["L0H5", "embed"], "target": ["L1H2.k", "logits"], "position": [-1, None]}
ROWS = [dict(zip(EDGES, row, strict=True)) for row in zip(*EDGES.values(), strict=True)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("e.csv", ",source,target,position\n0,L0H5,L1H2.k,-1\n1,embed,logits,\n"),
        ("e.csv", "My circuit;;\n\nSource;Target;Position\nL0H5 ;L1H2.k;-1\n;;\nembed;logits;\n"),
        ("e.csv", "Edge,,,,Where\nsource,target,,,position\nL0H5,L1H2.k,,,-1\nembed,logits,,,NA"),
        ("e.tsv", "source\ttarget\tposition\r\nL0H5\tL1H2.k\t-1\r\nembed\tlogits\t\r\n"),
        ("e.json", json.dumps({"edges": ROWS})),
        ("e.json", json.dumps(EDGES)),
        ("e.json", pd.DataFrame(EDGES).to_json()),
        ("e.jsonl", "\n".join(map(json.dumps, ROWS))),
    ],
    ids=range(8),
)
def test_a_table_of_edges_reads_the_same_however_it_was_saved(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    assert read_user_table(tmp_path / name, ["source", "label"]).to_dict("list") == EDGES


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_an_exported_table_of_nodes_keeps_its_lists_and_its_index(tmp_path, suffix):
    nodes = {"label": ["L0H5"], "acts_at": [["s2", "end"]], "keep": [False]}
    cp.export(pd.DataFrame(nodes).set_index("label"), tmp_path / f"n.{suffix}")
    assert read_user_table(tmp_path / f"n.{suffix}", ["label"]).to_dict("list") == nodes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,target,Source\na,b,c\n", "Keep one"),
        ("suorce,target\na,b\n", "Did you mean 'suorce'"),
        ("source,target,position\na,b\n", "line 2: 2 cells"),
    ],
)
def test_an_unclear_table_of_edges_names_the_cause(tmp_path, text, message):
    (tmp_path / "e.csv").write_text(text)
    with pytest.raises(cp.InputError, match=message):
        read_user_table(tmp_path / "e.csv", ["source"])


def test_no_column_of_a_json_object_is_passed_over(tmp_path):
    (file := tmp_path / "n.json").write_text('{"label": ["L0H0", "L1H0"], "position": 3}')
    assert read_user_table(file, ["label"])["position"].tolist() == [3, 3]
    file.write_text('{"label": ["L0H0", "L1H0"], "position": [3]}')
    with pytest.raises(cp.InputError, match="differ in length"):
        read_user_table(file, ["label"])


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        ("source;score\na;0,95\nb;1,234\nc;-1,5E-03", [0.95, 1.234, -0.0015]),
        ('source,score\na,"0,95"\nb,−2\nc,.5', [0.95, -2, 0.5]),
        ("source\tscore\na\t1,234\nb\t5", ["1,234", 5]),  # Thousands, or a fraction?
    ],
)
def test_a_decimal_comma_is_read_where_it_can_mean_nothing_else(tmp_path, text, scores):
    (tmp_path / "e.csv").write_text(text, encoding="utf-8")
    assert read_user_table(tmp_path / "e.csv", ["source"])["score"].tolist() == scores


@pytest.mark.parametrize(
    ("header", "second"),
    [
        ("id;Prompt", "Read the title, text, and notes"),
        ("Prompt", "Read the title, text, and notes"),
        ("id;Prompt", "title,text,notes"),
        ("id; Prompt", "title,text,notes"),
    ],
)
def test_the_earliest_header_that_fits_every_row_wins(tmp_path, header, second):
    prompts = ["a b a b", second, "x, y x, y"]
    start = header.removesuffix("Prompt")
    rows = [start.replace("id", str(i)) + prompt for i, prompt in enumerate(prompts)]
    (tmp_path / "p.csv").write_text("\n".join([header, *rows]))
    assert read_prompt_file(tmp_path / "p.csv").prompts == prompts


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl"])
def test_our_columns_of_lists_read_back_as_lists_and_text_stays_text(tmp_path, suffix):
    table = {"vector": [[0.5, -1.0], []], "acts_at": [["end", 3], None], "prompt": ["[1]", "[]"]}
    cp.export(pd.DataFrame(table), tmp_path / f"t.{suffix}")
    assert cp.read_table(tmp_path / f"t.{suffix}").to_dict("list") == table


def test_python_is_not_told_to_use_a_flag(tmp_path):
    (tmp_path / "p.csv").write_text("id,sentence\n1,a\n")
    with pytest.raises(cp.InputError, match="pass the column as a list") as refusal:
        list_prompts(tmp_path / "p.csv")
    assert "--column" not in str(refusal.value)


@pytest.mark.parametrize("cause", [(errno.EFBIG, "File too large"), ("File too large",)])
def test_a_write_that_fails_names_its_file(tmp_path, cause):
    with pytest.raises(OSError) as failure, replacing(tmp_path / "edges.csv"):
        raise OSError(*cause)
    assert "edges.csv" in str(failure.value) and "File too large" in str(failure.value)


def test_export_lets_a_result_write_itself_and_refuses_a_format_for_a_table(tmp_path):
    class Result:
        def write_to(self, path, format):
            path.write_text(format)

    cp.export(Result(), tmp_path / "c.json", format="mib")
    assert (tmp_path / "c.json").read_text() == "mib"
    with pytest.raises(cp.InputError, match="is for a circuit"):
        cp.export(pd.DataFrame(EDGES), tmp_path / "e.csv", format="mib")
