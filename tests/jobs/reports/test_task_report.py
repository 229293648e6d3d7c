import copy
import os
from dataclasses import replace

import pandas as pd
import pytest
from builders import random_ids, tiny
from chat_templates import chat
from pages import HOSTILE, box, cells, downloaded, fits, in_sight, on_screen, opened, strongest_key
from playwright.sync_api import expect

import circuit_probe as cp
from circuit_probe.inputs.tasks.builtin_tasks import ABOUT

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
    return set(page.locator(".arrow:has(title)").evaluate_all(read))


def names(edges):
    return set(edges["source"] + " → " + edges["target"])


def is_grouped(page):
    return page.locator('#figure [data-kind="group"]').count() > 0


def test_it_opens_on_the_task_and_under_it_the_figure(browser, report, circuit):
    example, attrs = circuit.example, circuit.attrs
    with opened(browser, report) as page:
        assert page.inner_text(".headline") == circuit.sentences()[0]
        assert all(sentence in page.inner_text("main") for sentence in circuit.sentences())
        for side in ("clean", "corrupt"):
            shown = page.locator(f"#example-{side} code").all_inner_texts()
            assert shown == [token.replace(" ", "␣") for token in example[side]]
        said, (about, meanings) = page.inner_text("#task"), ABOUT["induction"]
        assert about in said and "end is the prompt's last token" in said
        for name, index in example["positions"].items():
            assert name in page.locator("#example-clean > span").nth(index).inner_text()
            assert f"{name} is {meanings.get(name, '')}" in said
        assert f"Answer: {example['answers'][0].replace(' ', '␣')}" in said
        assert f"The gap is their difference, {attrs['clean'] - attrs['corrupt']:.2f}" in said
        assert (
            page.locator("#task").bounding_box()["y"] < page.locator("#figure").bounding_box()["y"]
        )
        main = circuit.groups.query("not minor and group != 'embed'")["group"]
        assert len(main) and all(in_sight(page, box(group)) for group in main)
        page.check("#edges")
        assert drawn_edges(page) == names(circuit.edges) and not is_grouped(page)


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
        assert in_sight(page, box(head.group))
        assert page.is_visible("#figure-scrolls") == (width == 400)
        into = circuit.group_edges[circuit.group_edges["target"] == head.group]
        assert {tuple(row[1:4]) for row in cells(page, "#incoming")} == {
            (str(row.position), row.kind, with_error(row)) for row in into.itertuples()
        }
        members = circuit.nodes[circuit.nodes["group"] == head.group]
        assert set(map(tuple, cells(page, "#members"))) == {
            (row.label, with_error(row), with_error(row, "model_effect"))
            for row in members.itertuples()
        }

        page.locator("#members").get_by_text(head.label).click()
        route.append(page.inner_text(":focus"))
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
    with opened(browser, report, f"node={head.label}") as page:
        page.focus("#size")
        page.keyboard.press("ArrowRight")
        size = int(page.inner_text("#size-readout").split()[0])
        (row,), edges = circuit.curve.query("size == @size").itertuples(), circuit.at(size)
        assert size > len(circuit.edges)
        assert with_error(row, "faithfulness") in page.inner_text("#size-readout")
        assert drawn_edges(page) == names(edges) and not is_grouped(page)
        assert not page.query_selector("#in-circuit") and "estimate" in page.inner_text("#panel")
        own = edges[edges["source"] == head.label]
        assert [cell[2] for cell in cells(page, "#outgoing")] == list(map(str, own["rank"]))
        assert page.locator(".arrow.own").count() == len(own) + len(cells(page, "#incoming"))
        page.reload()
        assert page.inner_text("#size-readout").startswith(f"{row.size} edges")
        page.focus("#size")
        page.keyboard.press("Home")
        assert 0 < len(drawn_edges(page)) <= 3
        page.keyboard.press("Escape")
        assert page.is_hidden("#account")
        for _ in range(3):  # Escape, Home and the arrow key were each a step.
            page.go_back()
        expect(page.locator("#size-readout")).to_contain_text("(the circuit)")


def test_the_keys_move_as_the_picture_suggests(browser, report, head):
    def press(key):
        page.keyboard.press(key)
        return page.locator(":focus").bounding_box()

    with opened(browser, report) as page:
        for toggled in (False, True):
            page.set_checked("#edges", toggled)
            page.focus("#size")
            press("Tab")
            assert page.get_attribute(":focus", "data-key")
            page.focus(box(head.label if toggled else head.group))
            first = press("Enter")
            assert page.get_attribute(":focus", "aria-pressed") == "true"
            above = press("ArrowUp")
            assert above["y"] < first["y"] < press("ArrowDown")["y"] + 5
        page.focus(box("L1H4"))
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
    worst = (pairs["circuit"] - pairs["clean"]).idxmin()
    with opened(browser, report, "open.edges=1", width=400) as page:
        titles = page.locator("#patch_head button").evaluate_all("all => all.map(b => b.title)")
        patched = cp.patch("toy-2l", task)
        assert titles == [f"{row.label}: {with_error(row)}" for row in patched.itertuples()]
        columns = page.locator("#patch_residual .axis:not(.side)").all_inner_texts()
        named = [at for at in circuit.example["names"] if isinstance(at, str)]
        assert set(named) - {"unnamed"} <= set(columns)
        assert not page.query_selector("#patch_mlp")
        shown = [row[1] for row in cells(page, "[data-table=checks]")]
        assert shown == list(map(fixed, circuit.checks["faithfulness"]))
        page.focus("[data-table=pairs] summary")
        for key in ("Tab", "ArrowRight", "ArrowDown", "Tab"):
            page.keyboard.press(key)
        assert page.inner_text(":focus") == "Download pairs.csv"
        for key in ("Shift+Tab", "Enter"):
            page.keyboard.press(key)
        assert page.get_attribute(":focus", "id") == "attention-title"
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
        assert "no model" in page.inner_text("main")
        assert ("rank" if options else "±") in page.inner_text("#outgoing")
        assert is_grouped(page) == page.is_visible("#task") == (not options)
        assert ("cp.report(model" in page.inner_text("main")) == (not options)
        if not options:
            page.check("#edges")
        assert drawn_edges(page) == names(circuit.edges)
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
    path = cp.report(wired, tmp_path / "r.html", circuit=cp.find_circuit(wired, task, effort=0.1))
    with opened(browser, path, f"node=L1H0&pair={pair}") as page:
        for side, prompts, last in (("clean", clean, 8), ("corrupt", corrupt, 8 + shift)):
            tokens = page.locator(f"#{side}-tokens button").all_inner_texts()
            assert "".join(tokens[1:]) == prompts[pair].replace(" ", "␣")
            assert f"at position {last} looks" in page.inner_text(f"#{side}-readout")
        for side, other, step in (("clean", "corrupt", shift), ("corrupt", "clean", -shift)):
            page.click(f"#{side}-tokens [data-position='6']")
            assert f"at position {6 + step} looks" in page.inner_text(f"#{other}-readout")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_model_that_does_not_do_the_task_gets_pale_maps(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("circuit_probe.jobs.reports.task_report.PATTERN_BYTES", 6000)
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


def test_a_circuit_found_with_no_bos_is_shown_only_over_prompts_with_none(browser, tmp_path, wired):
    letters = ["ABCD", "EFGH", "JKLM", "NOPQ"]
    clean = [f"x{a}{b} {c}{d} {a}" for a, b, c, d in letters]
    corrupt = [f"x{c}{b} {a}{d} {a}" for a, b, c, d in letters]
    task = cp.Task(clean, corrupt, *([four[at] for four in letters] for at in (1, 3)))
    circuit = cp.find_circuit(wired, task, effort=0.1, prepend_bos=False)
    with pytest.raises(cp.InputError, match="prepend_bos, which was False"):
        cp.report(wired, tmp_path / "r.html", circuit=circuit)
    path = cp.report(wired, tmp_path / "r.html", circuit=circuit, prepend_bos=False)
    with opened(browser, path, "node=L1H0&pair=0") as page:
        assert page.locator("#clean-tokens button").first.inner_text() == "x"
        assert strongest_key(page, "clean-")[0] == clean[0].index("B")


def test_the_worst_pairs_are_those_most_wrong_and_have_their_attention(
    browser, circuit, tmp_path, monkeypatch
):
    monkeypatch.setattr("circuit_probe.jobs.reports.task_report._RECORDED_PAIRS", 3)
    monkeypatch.setattr("circuit_probe.jobs.reports.task_report._MAPS", {})
    monkeypatch.setattr("circuit_probe.views.pages.task_page.MOST_STOPS", 1)
    pairs = circuit.pairs.assign(circuit=circuit.pairs["clean"])
    better, short = pairs["clean"].nlargest(2).index
    pairs.loc[[better, short], "circuit"] += [9, -1]
    path = cp.report("toy-2l", tmp_path / "r.html", circuit=replace(circuit, pairs=pairs))
    with opened(browser, path) as page:
        listed = [int(row[0]) for row in cells(page, "[data-table=pairs]")]
        assert (listed[0], listed[-1]) == (short, better)
        for pair in (short, pairs["circuit"].idxmin()):
            page.select_option("#pair", str(pair))
            assert page.is_visible("#clean-tokens")


def test_a_chat_with_whole_replies_shows_its_words_and_folds_its_template(browser, tmp_path, wired):
    wired.tokenizer = copy.deepcopy(wired.tokenizer)
    wired.tokenizer.chat_template = (
        "<|BOS|>{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}~{% endfor %}"
        "{% if add_generation_prompt %}[a]{% endif %}"
    )
    words = ["ABCDEFG", "HJKLMNO", "PQRSTUV", "WXYZ123"]
    clean = [chat(f"{w[0]}{w[1:4]} {w[4:]}", w[0]) for w in words]
    corrupt = [chat(f"{w[0]}{w[4:]} {w[1:4]}", w[0]) for w in words]
    task = cp.Task(clean, corrupt, [w[1:4] for w in words], [w[4:] for w in words])
    path = cp.report(wired, tmp_path / "r.html", circuit=cp.find_circuit(wired, task, effort=0.1))
    with opened(browser, path, width=400) as page:
        word = words[int(page.input_value("#pair"))]
        folded = f"⋯{word[:4]}␣{word[4:]}⋯{word[:3]}"
        assert "".join(page.locator("#example-clean code").all_inner_texts()) == folded
        said = page.inner_text("#task")
        assert f"Answer: {word[1:4]}. Wrong: {word[4:]}." in said and "user is the user's" in said
        assert "[" not in page.text_content("#figure") and fits(page)
        page.goto(f"{page.url}node=L1H0")
        expect(page.locator("#attention-title")).to_contain_text("L1H0")
        assert "".join(page.locator("#clean-tokens > *").all_inner_texts()) == folded
        page.locator("#clean-tokens button").last.click()
        key, _ = strongest_key(page, "clean-")
        assert page.inner_text(f"#clean-tokens [data-position='{key}']") == word[3]
        page.check("#template")
        assert "~[a]" in "".join(page.locator("#clean-tokens > *").all_inner_texts())
        assert page.inner_text("#clean-prompt-text").startswith(f"user: {word[:4]}")


def test_arguments_that_do_not_belong_together_are_refused_before_any_work(tmp_path, task, circuit):
    path, changed = tmp_path / "r.html", cp.load("toy-2l")
    changed.blocks[1].attn.W_O.data /= 2
    with pytest.raises(cp.InputError, match="prompts or task"):
        cp.report("toy-2l", path, "a a", task=task)
    with pytest.raises(cp.InputError, match="only the result and the path"):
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
