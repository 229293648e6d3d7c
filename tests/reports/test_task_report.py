import os

import pandas as pd
import pytest
from builders import random_ids, tiny
from pages import HOSTILE, cells, downloaded, opened, strongest_key

import circuit_probe as cp


@pytest.fixture(scope="module")
def task():
    return cp.make_task("induction", "toy-2l", n=16)


@pytest.fixture(scope="module")
def circuit(task):
    return cp.find_circuit("toy-2l", task, seed=1)


@pytest.fixture(scope="module")
def report(task, tmp_path_factory):
    return cp.report("toy-2l", tmp_path_factory.mktemp("task") / "r.html", task=task, seed=1)


def fixed(value):
    return f"{value:.3f}".replace("-0.000", "0.000")


def drawn_edges(page):
    read = "edges => edges.map(edge => edge.textContent.split(':')[0])"
    return set(page.locator(".edge").evaluate_all(read))


def names(edges):
    return set(edges["source"] + " → " + edges["target"])


def test_it_opens_with_the_finding_and_a_slider_moves_along_the_curve(browser, report, circuit):
    with opened(browser, report) as page:
        assert page.inner_text(".headline") == circuit._sentences()[0]
        assert all(sentence in page.inner_text("main") for sentence in circuit._sentences())
        assert drawn_edges(page) == names(circuit.edges)
        assert page.locator("#diagram").bounding_box()["y"] < 600
        page.focus("#size")
        page.keyboard.press("ArrowRight")
        larger = circuit.curve[circuit.curve["size"] > len(circuit.edges)].nsmallest(1, "size")
        (row,) = larger.itertuples()
        assert f"{row.faithfulness:.3f} ± {row.faithfulness_sem:.3f}" in page.inner_text(
            "#size-readout"
        )
        assert drawn_edges(page) == names(circuit._curve_edges[row.size])
        page.reload()
        assert page.inner_text("#size-readout").startswith(f"{row.size} edges")


def test_a_node_shows_its_edges_positions_and_attention_on_both_prompts(
    browser, report, circuit, task
):
    label = circuit.nodes.loc[circuit.nodes["role"] == "induction", "label"].iloc[0]
    edges = circuit.edges
    own = edges[(edges["source"] == label) | edges["target"].str.startswith(f"{label}.")]
    positions = circuit._position_effects.query("label == @label")
    positions = positions.sort_values("effect", key=abs, ascending=False)
    with opened(browser, report) as page:
        page.click(f"[data-node={label}]")
        assert {tuple(row[:3]) for row in cells(page, "#node-edges")} == {
            (e.source, e.target, f"{fixed(e.effect)} ± {fixed(e.effect_sem)}")
            for e in own.itertuples()
        }
        assert page.locator(".edge.own").count() == len(own)
        assert [row[2] for row in cells(page, "#node-positions")] == list(
            map(fixed, positions["effect"])
        )
        page.select_option("#pair", "3")
        for side in ("clean", "corrupt"):
            patterns = cp.Patterns(label)
            cp.run("toy-2l", [getattr(task, side)[3]], patterns)
            weight, key = patterns.matrix(label)[-1].max(0)
            assert strongest_key(page, f"{side}-") == pytest.approx(
                (int(key), float(weight)), abs=1e-3
            )
        clean, corrupt = (page.locator(f"#{s}-tokens").bounding_box() for s in ("clean", "corrupt"))
        assert clean["x"] + clean["width"] < corrupt["x"]
        assert page.locator("#clean-tokens .marked").count() == 2


def test_maps_controls_and_pairs_are_the_tables_with_the_worst_pair_first(
    browser, report, circuit, task
):
    pairs = circuit.pairs.set_index("prompt_index")
    worst = (pairs["circuit"] - pairs["clean"]).abs().idxmax()
    with opened(browser, report, "open.edges=1", width=400) as page:
        titles = page.locator("#patch_head button").evaluate_all("all => all.map(b => b.title)")
        assert titles == [
            f"{row.label}: {fixed(row.effect)} ± {fixed(row.effect_sem)}"
            for row in cp.patch("toy-2l", task).itertuples()
        ]
        assert page.locator("#patch_residual button").count() and not page.query_selector(
            "#patch_mlp"
        )
        shown = [row[1] for row in cells(page, "[data-table=checks]")]
        assert shown == list(map(fixed, circuit.checks["faithfulness"]))
        page.locator("[data-table=pairs] .link").first.click()
        assert page.input_value("#pair") == str(worst)
        assert f"{fixed(pairs.loc[worst, 'circuit'])} with the circuit" in page.inner_text(
            "#pair-readout"
        )
        assert page.locator("#pair-chart .dot").count() == len(task)
        pd.testing.assert_frame_equal(cp.read_table(downloaded(page, "edges")), circuit.edges)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_saved_page_is_the_same_page(browser, report, tmp_path):
    with opened(browser, report, "node=L0H5&pair=2&token=3") as page:
        seen = page.inner_text("main"), page.locator("*").count()
        (tmp_path / "saved.html").write_text(page.content(), encoding="utf-8")
    with opened(browser, tmp_path / "saved.html") as page:
        assert (page.inner_text("main"), page.locator("*").count()) == seen


def test_a_tasks_text_stays_text(browser, tmp_path, wired):
    letters = ["ABCD", "EFGH", "JKLM", "NOPQ"]
    clean = [f"=1+1</script>{a}{b} {c}{d} {a}" for a, b, c, d in letters]
    corrupt = [f"=1+1</script>{c}{b} {a}{d} {a}" for a, b, c, d in letters]
    answers, wrong = ([four[at] for four in letters] for at in (1, 3))
    task = cp.Task(clean, corrupt, answers, wrong, positions={HOSTILE: 14})
    with opened(browser, cp.report(wired, tmp_path / "r.html", task=task), "node=L0H0") as page:
        assert page.locator("img[src=x]").count() == 0
        assert page.inner_text("#clean-prompt-text") == clean[0]
        file = downloaded(page, "pairs")
    assert set(pd.read_csv(file)["clean_prompt"]) == {f"'{text}" for text in clean}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_model_that_does_not_do_the_task_still_gets_its_maps(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("circuit_probe.reports.task_report.PATTERN_BYTES", 6000)
    clean, corrupt = (
        [random_ids(n, high=50, seed=s + n).tolist() for n in range(5, 13)] for s in (0, 50)
    )
    path = cp.report(
        tiny("llama"), tmp_path / "r.html", task=cp.Task(clean, corrupt, [1] * 8, [2] * 8)
    )
    with opened(browser, path, "node=MLP0") as page:
        assert "To keep this file small" in page.inner_text("main")
        assert "MLP0 has no attention" in page.inner_text("#clean-absent")
        assert page.locator("#patch_mlp button").count() == 2


def test_prompts_and_a_task_together_are_refused_before_any_work(tmp_path, task):
    with pytest.raises(cp.InputError, match="prompts or task"):
        cp.report("toy-2l", tmp_path / "r.html", "a a", task=task)
    assert not os.listdir(tmp_path)
