import os

import pandas as pd
import pytest
from builders import random_ids, tiny
from pages import HOSTILE, cells, downloaded, on_screen, opened, strongest_key
from playwright.sync_api import expect

import circuit_probe as cp

INPUTS = {"q": "query", "k": "key", "v": "value", "": "input"}


@pytest.fixture(scope="module")
def task():
    return cp.make_task("induction", "toy-2l", n=16)


@pytest.fixture(scope="module")
def circuit(task):
    return cp.find_circuit("toy-2l", task, seed=1)


@pytest.fixture(scope="module")
def report(circuit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    cp.export(circuit, folder / "c.json")
    return cp.report("toy-2l", folder / "r.html", circuit=folder / "c.json")


@pytest.fixture(scope="module")
def head(circuit):
    """The row of the strongest induction head."""
    return circuit.nodes[circuit.nodes["role"] == "induction"].nlargest(1, "effect").iloc[0]


def fixed(value):
    return f"{value:.3f}".replace("-0.000", "0.000")


def with_error(row, name="effect"):
    return f"{fixed(getattr(row, name))} ± {fixed(getattr(row, f'{name}_sem'))}"


def drawn_edges(page):
    read = "edges => edges.map(edge => edge.textContent.split(':')[0])"
    return set(page.locator(".edge").evaluate_all(read))


def names(edges):
    return set(edges["source"] + " → " + edges["target"])


def box(group):
    return f'#groups [data-group="{group}"]'


def test_it_opens_on_the_task_and_under_it_the_figure(browser, report, circuit):
    example, attrs = circuit.example, circuit.attrs
    with opened(browser, report) as page:
        assert page.inner_text(".headline") == circuit.sentences()[0]
        assert all(sentence in page.inner_text("main") for sentence in circuit.sentences())
        for side in ("clean", "corrupt"):
            shown = page.locator(f"#example-{side} code").all_inner_texts()
            assert shown == [token.replace(" ", "␣") for token in example[side]]
        for name, index in example["positions"].items():
            assert name in page.locator("#example-clean > span").nth(index).inner_text()
        said = page.inner_text("#task")
        assert f"Answer: {example['answers'][0].replace(' ', '␣')}" in said
        assert f"The gap is their difference, {attrs['clean'] - attrs['corrupt']:.2f}" in said
        assert (
            page.locator("#task").bounding_box()["y"] < page.locator("#groups").bounding_box()["y"]
        )
        assert all(
            on_screen(page, box(group)) for group in set(circuit.groups["group"]) - {"embed"}
        )
        page.check("#edges")
        assert drawn_edges(page) == names(circuit.edges) and page.is_hidden("#groups")


@pytest.mark.parametrize("width", [1280, 400])
def test_a_group_opens_into_heads_and_a_head_into_edges_and_back_retraces_it(
    browser, report, circuit, head, width
):
    group = circuit.groups.set_index("group").loc[head.group]
    edges = circuit.edges.assign(
        node=circuit.edges["target"].str.partition(".")[0],
        input=circuit.edges["target"].str.partition(".")[2].map(INPUTS),
    )
    with opened(browser, report, width=width) as page:
        route = [page.inner_text("#chosen")]
        page.click(box(head.group))
        route.append(page.inner_text("#chosen"))
        assert on_screen(page, "#chosen") and with_error(group) in page.inner_text("#in-circuit")
        members = circuit.nodes[circuit.nodes["group"] == head.group]
        assert set(map(tuple, cells(page, "#members"))) == {
            (row.label, with_error(row), with_error(row, "model_effect"))
            for row in members.itertuples()
        }

        page.locator("#members").get_by_text(head.label).click()
        route.append(page.inner_text("#chosen"))
        assert page.inner_text("#in-circuit").startswith(
            f"Effect in the circuit: {with_error(head)}"
        )
        assert f"the whole model: {with_error(head, 'model_effect')}" in page.inner_text(
            "#in-model"
        )
        for table, own, other in (("#incoming", "node", "source"), ("#outgoing", "source", "node")):
            assert {tuple(row[:3]) for row in cells(page, table)} == {
                (getattr(edge, other), edge.input, with_error(edge))
                for edge in edges[edges[own] == head.label].itertuples()
            }
        assert page.evaluate("document.documentElement.scrollWidth") <= width

        page.locator("#incoming .link").first.click()
        assert len({*route, page.inner_text("#chosen")}) == 4
        for title in reversed(route):
            page.go_back()
            expect(page.locator("#chosen")).to_have_text(title)


def test_effects_by_position_are_those_of_patching_with_a_row_where_it_acts(
    browser, report, circuit, task
):
    with opened(browser, report) as page:
        for node in circuit.nodes.dropna(subset="head").drop_duplicates("role").itertuples():
            page.goto(f"{report.as_uri()}#node={node.label}")
            expect(page.locator("#chosen")).to_contain_text(node.label)
            shown = {row[0]: row[1] for row in cells(page, "#node-positions")}
            at = [words.removeprefix("position ").split(" (")[0] for words in shown]
            exact = cp.patch("toy-2l", task, only=node.label, by_position=at, direction="noise")
            assert list(shown.values()) == list(map(with_error, exact.itertuples()))
            own = next(words for words in shown if words.startswith(f"{node.position} ("))
            assert f"It acts at {own}" in page.inner_text("#node-facts")


def test_attention_on_both_prompts_has_one_scale_and_axes(browser, report, head, task):
    with opened(browser, report, f"node={head.label}") as page:
        page.select_option("#pair", "3")
        for side in ("clean", "corrupt"):
            patterns = cp.Patterns(head.label)
            cp.run("toy-2l", [getattr(task, side)[3]], patterns)
            weight, key = patterns.matrix(head.label)[-1].max(0)
            expected = (int(key), float(weight))
            assert strongest_key(page, f"{side}-") == pytest.approx(expected, abs=1e-3)
            last = str(len(patterns.tokens(0)) - 1)
            axes = page.inner_text(f"#{side}-pattern figure").split()
            assert axes == ["0", "query", last, "0", "key", last]
        clean, corrupt = (page.locator(f"#{s}-tokens").bounding_box() for s in ("clean", "corrupt"))
        assert clean["x"] + clean["width"] < corrupt["x"]
        assert page.locator("#clean-tokens .marked").count() == 2
        page.check("#weighted")
        assert page.inner_text("#clean-legend") == page.inner_text("#corrupt-legend")
        assert "1.00" not in page.inner_text("#clean-legend").split()

        page.goto(f"{report.as_uri()}#node=L99H99")
        for where in ("#panel", "#clean-absent"):
            expect(page.locator(where)).to_contain_text("no such head")


def test_everything_follows_the_slider_down_to_a_few_edges(browser, report, circuit, head):
    larger = circuit.curve[circuit.curve["size"] > len(circuit.edges)].nsmallest(1, "size")
    (row,) = larger.itertuples()
    edges = circuit.at(row.size)
    with opened(browser, report, f"node={head.label}") as page:
        page.focus("#size")
        page.keyboard.press("ArrowRight")
        assert with_error(row, "faithfulness") in page.inner_text("#size-readout")
        assert drawn_edges(page) == names(edges) and page.is_hidden("#groups")
        assert not page.query_selector("#in-circuit") and "estimate" in page.inner_text("#outgoing")
        own = edges[edges["source"] == head.label]
        assert [cell[2] for cell in cells(page, "#outgoing")] == list(map(fixed, own["score"]))
        assert page.locator(".edge.own").count() == len(own) + len(cells(page, "#incoming"))
        page.reload()
        assert page.inner_text("#size-readout").startswith(f"{row.size} edges")
        page.focus("#size")
        page.keyboard.press("Home")
        assert 0 < len(drawn_edges(page)) <= 3
        page.keyboard.press("Escape")
        assert page.is_hidden("#account")


def test_the_keys_move_as_the_picture_suggests(browser, report, head):
    def press(key):
        page.keyboard.press(key)
        return page.locator(":focus").bounding_box()

    with opened(browser, report) as page:
        for toggled in (False, True):
            page.set_checked("#edges", toggled)
            page.focus("#size")
            press("Tab")
            first = press("Enter")
            assert page.get_attribute(":focus", "aria-pressed") == "true"
            above = press("ArrowUp")
            assert above["y"] < first["y"] < press("ArrowDown")["y"] + 5
        page.locator("[data-node=L1H4]").focus()
        row = [press(key) for key in ("Shift", "ArrowLeft")]
        row = row if row[1]["x"] < row[0]["x"] else [press("ArrowRight"), row[0]]
        assert row[1]["x"] < row[0]["x"] and row[1]["y"] == pytest.approx(row[0]["y"], abs=2)

        page.goto(f"{report.as_uri()}#node={head.label}")
        expect(page.locator("#chosen")).to_contain_text(head.label)
        page.keyboard.press("Escape")
        assert page.inner_text("#chosen").lower() == head.group.lower()
        page.keyboard.press("Escape")
        assert page.is_visible("#account")


def test_maps_controls_and_pairs_are_the_tables_with_the_worst_pair_first(
    browser, report, circuit, task
):
    pairs = circuit.pairs.set_index("prompt_index")
    worst = (pairs["circuit"] - pairs["clean"]).abs().idxmax()
    with opened(browser, report, "open.edges=1", width=400) as page:
        titles = page.locator("#patch_head button").evaluate_all("all => all.map(b => b.title)")
        patched = cp.patch("toy-2l", task)
        assert titles == [f"{row.label}: {with_error(row)}" for row in patched.itertuples()]
        assert page.locator("#patch_residual button").count()
        assert not page.query_selector("#patch_mlp")
        shown = [row[1] for row in cells(page, "[data-table=checks]")]
        assert shown == list(map(fixed, circuit.checks["faithfulness"]))
        for column in ("clean", "miss"):
            page.locator("[data-table=pairs]").get_by_role(
                "button", name=column, exact=True
            ).click()
        page.locator("[data-table=pairs] .link").first.click()
        assert page.input_value("#pair") == str(worst) and on_screen(page, "#pair-readout")
        readout = page.inner_text("#pair-readout")
        assert f"{fixed(pairs.loc[worst, 'circuit'])} with the circuit" in readout
        assert page.locator("#pair-chart .dot").count() == len(task)
        pd.testing.assert_frame_equal(cp.read_table(downloaded(page, "edges")), circuit.edges)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_saved_page_is_the_same_page(browser, report, tmp_path):
    with opened(browser, report, "node=L0H5&pair=2&token=3") as page:
        seen = page.inner_text("main"), page.locator("*").count()
        (tmp_path / "saved.html").write_text(page.content(), encoding="utf-8")
    with opened(browser, tmp_path / "saved.html") as page:
        assert (page.inner_text("main"), page.locator("*").count()) == seen


@pytest.mark.parametrize("options", [{}, {"format": "mib"}])
def test_a_stored_circuit_plots_and_reports_with_no_model(
    browser, circuit, head, tmp_path, options
):
    cp.export(circuit, tmp_path / "c.json", **options)
    stored = cp.read_circuit(tmp_path / "c.json")
    assert any(head.label in text.get_text() for text in cp.plot_circuit(stored).axes[0].texts)
    path = cp.report(tmp_path / "c.json", tmp_path / "r.html")
    with opened(browser, path, f"node={head.label}") as page:
        assert drawn_edges(page) == names(circuit.edges) and "no model" in page.inner_text("main")
        assert ("estimate" if options else "±") in page.inner_text("#outgoing")
        assert page.is_visible("#groups") == page.is_visible("#task") == (not options)
        assert ("cp.report(model" in page.inner_text("main")) == (not options)
    with opened(browser, path, "node=L0H1") as page:
        assert "L0H1 has no edge" in page.inner_text("#panel")


def test_a_tasks_text_stays_text(browser, tmp_path, wired):
    letters = ["ABCD", "EFGH", "JKLM", "NOPQ"]
    clean = [f"=1+1</script>{a}{b} {c}{d} {a}" for a, b, c, d in letters]
    corrupt = [f"=1+1</script>{c}{b} {a}{d} {a}" for a, b, c, d in letters]
    answers, wrong = ([four[at] for four in letters] for at in (1, 3))
    task = cp.Task(clean, corrupt, answers, wrong, positions={HOSTILE: 14})
    with opened(browser, cp.report(wired, tmp_path / "r.html", task=task), "node=L0H0") as page:
        assert page.locator("img[src=x]").count() == 0 and HOSTILE in page.inner_text("#task")
        assert page.inner_text("#clean-prompt-text") == clean[int(page.input_value("#pair"))]
        # The task has no name for where this head acts, so its token stands for it, with a row.
        for words, effect, _ in cells(page, "#node-positions")[:2]:
            assert words.startswith(("position 15 (", "position 18 (")) and float(effect[:5]) > 0.3
            assert words in page.inner_text("#node-facts")
        file = downloaded(page, "pairs")
    assert set(pd.read_csv(file)["clean_prompt"]) == {f"'{text}" for text in clean}


@pytest.mark.filterwarnings("ignore:.*were left out")
@pytest.mark.parametrize(("unequal", "pair", "shift"), [("align", 3, 1), ("drop", 4, 0)])
def test_twins_of_two_lengths_show_their_own_tokens(browser, tmp_path, wired, unequal, pair, shift):
    letters = ["ABCD", "EFGH", "JKLM", "NOPQ", "RSTU", "VWXY"]
    clean = [f"x{a}{b} {c}{d} {a}" for a, b, c, d in letters]
    corrupt = [f"x{'z' * (a in 'AN')}{c}{b} {a}{d} {a}" for a, b, c, d in letters]
    answers, wrong = ([four[at] for four in letters] for at in (1, 3))
    task = cp.Task(clean, corrupt, answers, wrong, unequal=unequal)
    path = cp.report(wired, tmp_path / "r.html", task=task)
    with opened(browser, path, f"node=L1H0&pair={pair}") as page:
        for side, prompts, last in (("clean", clean, 8), ("corrupt", corrupt, 8 + shift)):
            tokens = page.locator(f"#{side}-tokens button").all_inner_texts()
            assert "".join(tokens[1:]) == prompts[pair].replace(" ", "␣")
            assert f"at position {last} looks" in page.inner_text(f"#{side}-readout")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_model_that_does_not_do_the_task_gets_pale_maps(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("circuit_probe.jobs.reports.task_measurements.PATTERN_BYTES", 6000)
    clean, corrupt = (
        [random_ids(n, high=50, seed=s + n).tolist() for n in range(5, 13)] for s in (0, 50)
    )
    model, task = tiny("llama"), cp.Task(clean, corrupt, [1] * 8, [2] * 8)
    patched = cp.patch(model, task)
    with opened(browser, cp.report(model, tmp_path / "r.html", task=task), "node=MLP0") as page:
        said = page.inner_text("main")
        assert "To keep this file small" in said and "Click a box" not in said
        assert "a share of noise" in said
        assert "MLP0 has no attention" in page.inner_text("#clean-absent")
        assert page.locator("#patch_mlp button").count() == 2
        read = "all => all.map(each => getComputedStyle(each).backgroundColor.match(/\\d+/g))"
        colours = page.locator("#patch_head button").evaluate_all(read)
        noise = patched["effect"].abs() <= 2 * patched["effect_sem"]
        pale = [min(map(int, rgb)) > 210 for rgb, each in zip(colours, noise, strict=True) if each]
        assert pale and all(pale)


def test_a_circuit_found_with_no_bos_is_not_shown_over_prompts_with_one(tmp_path, wired):
    letters = ["ABCD", "EFGH", "JKLM", "NOPQ"]
    clean = [f"x{a}{b} {c}{d} {a}" for a, b, c, d in letters]
    corrupt = [f"x{c}{b} {a}{d} {a}" for a, b, c, d in letters]
    task = cp.Task(clean, corrupt, *([four[at] for four in letters] for at in (1, 3)))
    circuit = cp.find_circuit(wired, task, effort=0.1, prepend_bos=False)
    with pytest.raises(cp.InputError, match="prepend_bos, which was False"):
        cp.report(wired, tmp_path / "r.html", circuit=circuit)


def test_arguments_that_do_not_belong_together_are_refused_before_any_work(tmp_path, task, circuit):
    path, changed = tmp_path / "r.html", cp.load("toy-2l")
    changed.blocks[1].attn.W_O.data /= 2
    with pytest.raises(cp.InputError, match="prompts or task"):
        cp.report("toy-2l", path, "a a", task=task)
    with pytest.raises(cp.InputError, match="only the circuit and the path"):
        cp.report(circuit, path, task=task)
    with pytest.raises(cp.InputError, match="the result of cp.find_circuit"):
        cp.report("toy-2l", path, circuit=circuit.edges)
    with pytest.raises(cp.InputError, match="Pass the same model"):
        cp.report(changed, path, circuit=circuit)
    with pytest.raises(cp.InputError, match="of pair .* Pass the same model, task"):
        cp.report("toy-2l", path, circuit=circuit, task=task[::-1])  # It has the same means.
    with pytest.raises(cp.InputError, match="found on 16 pairs"):
        cp.report("toy-2l", path, circuit=circuit, task=task[[*range(16), 0]])
    assert not os.listdir(tmp_path)
