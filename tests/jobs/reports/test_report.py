import codecs
import os

import pandas as pd
import pytest
from builders import random_toy, tiny
from chat_templates import chat, chat_model
from pages import HOSTILE, cells, downloaded, on_screen, opened, strongest_key
from playwright.sync_api import expect

import circuit_probe as cp
from circuit_probe.views.pages.pages import result_page

PROMPT = "def spam(eggs): return spam(eggs)"
PROMPTS = ["a b", PROMPT, "x = y" * 90, *(f"f({n}) + f({n})" for n in range(17))]
FORMULAS = ["=1+1", " @SUM(A1)", "'=x"]
WORDS = ["-", "'s", "\n  ", 'a,"b"', "007", "a\u200b\u00a0", "a  b  a", "abcab"]
ODD_PROMPTS = [HOSTILE, *FORMULAS, *WORDS]

pytestmark = pytest.mark.filterwarnings("ignore:Of .* prompt", "ignore:.*were cut")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "r.html"
    return cp.report("toy-2l", path, PROMPTS, seed=4, truncate=True)


@pytest.fixture(scope="module")
def wired_report(tmp_path_factory):
    wired = cp.load("wired-2l")
    wired.cfg.model_name = HOSTILE
    return cp.report(wired, tmp_path_factory.mktemp("wired") / "r.html", ODD_PROMPTS)


@pytest.fixture(scope="module")
def heads():
    return cp.find_induction_circuit("toy-2l", seed=4).heads


def test_clicking_and_hovering_show_the_tables_numbers(browser, report):
    scores = cp.score_heads("toy-2l", seed=4).set_index("label")
    copying = cp.copying_scores("toy-2l").set_index("label")["copying"]
    plain, weighted = cp.Patterns(), cp.Patterns(value_weighted=True)
    cp.run("toy-2l", PROMPT, plain, weighted)
    with opened(browser, report) as page:
        assert "has an induction circuit" in page.inner_text(".headline")
        assert "Seed 4" in page.inner_text("footer") and cp.__version__ in page.inner_text("footer")
        page.select_option("#prompt", index=1)
        for label in ("L0H2", "L1H6"):
            page.click(f"[data-head={label}]")
            row, shown = scores.loc[label], page.inner_text("#scores")
            assert (
                f"{row.induction:.3f} ± {row.induction_sem:.3f}\t{row.induction_chance:.3f}"
                in shown
            )
            assert f"{copying[label]:.3f}" in page.inner_text("#copying")
            best = f"{cp.skip_trigrams('toy-2l', label)['score'][0]:.3f}"
            assert (best in page.inner_text("#trigrams")) == (row.layer == 0)
            assert page.is_visible("#too-deep") == (row.layer > 0)
            for patterns in (plain, weighted):
                page.set_checked("#weighted", patterns is weighted)
                page.hover("[data-position='10']")
                expected = patterns.matrix(label)[10].max(0)
                assert strongest_key(page) == pytest.approx(
                    (expected.indices.item(), expected.values.item()), abs=1e-3
                )


def test_tables_sort_and_download_in_the_order_shown(browser, report, heads):
    with opened(browser, report, width=400) as page:
        section = page.locator("[data-table=heads]")
        section.locator("summary").click()
        for ascending in (False, True):
            section.get_by_role("button", name="copying", exact=True).press("Enter")
            expected = heads.sort_values("copying", ascending=ascending, ignore_index=True)
            assert section.locator("td:first-child").all_inner_texts() == list(expected["label"])
        pd.testing.assert_frame_equal(cp.read_table(downloaded(page, "heads")), expected)
        assert section.locator(".scroll").evaluate("box => box.scrollLeft") > 300
        assert 0 <= section.locator("td").first.bounding_box()["x"] < 30


def test_every_prompt_has_its_scores_or_the_reason_that_it_has_none(browser, report):
    scores = cp.score_heads("toy-2l", PROMPTS, by_prompt=True, truncate=True)
    expected = scores.loc[scores["label"] == "L1H4", "induction"]
    with opened(browser, report, "head=L1H4") as page:
        rows = cells(page, "[data-table=prompts]")
        assert [row[3] for row in rows] == [f"{x:.3f}".replace("nan", "n/a") for x in expected]
        assert rows[0][-1] == "No induction or duplicate-token score: no token in it repeats."
        assert rows[2][-1] == "Cut to its first 128 tokens."
        assert "1 of 20 prompt(s) were cut" in page.inner_text("#detail")
        page.click("[data-table=prompts] [data-key='19']")
        assert page.inner_text("#prompt-text") == PROMPTS[19] and page.is_visible("#tokens")
        page.select_option("#score", "prompt.induction")
        assert page.get_attribute("[data-head=L1H4]", "title") == f"L1H4: {expected.iloc[19]:.3f}"


def test_a_head_shows_both_criteria_and_a_suppressor_is_named(
    browser, report, heads, tmp_path, wired
):
    row = heads.set_index("label").loc["L1H2"]
    with opened(browser, report, "head=L1H2&score=repeats.direct_logit") as page:
        for name in ("direct_logit", "loss_change"):
            assert f"{row[name]:.3f} ± {row[f'{name}_sem']:.3f}" in page.inner_text("#criteria")
        assert page.get_attribute("[data-head=L1H2]", "title") == f"L1H2: {row.direct_logit:.3f}"
    wired.blocks[1].attn.W_O.data.neg_()
    with opened(browser, cp.report(wired, tmp_path / "r.html")) as page:
        assert page.inner_text("#chosen") == "L1H0: suppressor" and page.is_visible("#figure")


def test_the_loss_by_token_is_that_of_ablating_the_induction_heads(browser, report, heads):
    induction = heads.loc[heads["role"] == "induction", "label"].tolist()
    losses = cp.token_losses("toy-2l", PROMPTS, ablate=induction, truncate=True)
    own = losses[losses["prompt_index"] == 1]
    with opened(browser, report, "prompt=1") as page:
        for name in ("loss_change", "loss"):
            page.select_option("#loss", name)
            chips = page.locator("#losses .tokens button")
            shown = chips.evaluate_all("chips => chips.map(chip => parseFloat(chip.title))")
            assert shown == pytest.approx(own[name].tolist(), abs=6e-4)
        predicted = own.loc[own["induction_predicts"], "next_token"].str.replace(" ", "␣")
        assert page.locator("#losses .marked").all_inner_texts() == predicted.tolist() != []


def test_a_view_comes_back_whole_by_link_by_back_and_from_a_saved_page(browser, report, tmp_path):
    def seen():
        values = "controls => controls.map(each => [each.value, each.checked])"
        controls = page.locator("select, input").evaluate_all(values)
        return page.inner_text("main"), controls, page.locator("*").count()

    with opened(browser, report) as page:
        first = seen()
        page.click("[data-head=L0H5]")
        page.select_option("#prompt", "1")
        page.check("#weighted")
        page.click("[data-position='4']")
        page.hover("[data-position='9']")
        page.get_by_role("button", name="query_drop", exact=True).click()
        assert "at position 4 " in page.inner_text("#readout")
        chosen, link = seen(), page.url
        (tmp_path / "saved.html").write_text(page.content(), encoding="utf-8")
        page.goto("about:blank")
        page.go_back()
        assert seen() == chosen != first
        page.goto(f"{report.as_uri()}#head=L9H9&prompt=99&token=x&sort.edges=nothing")
        page.wait_for_url(f"{report.as_uri()}#")
        assert seen() == first
    for path, view in ((report, link.partition("#")[2]), (tmp_path / "saved.html", "")):
        with opened(browser, path, view) as page:
            assert seen() == chosen


@pytest.mark.parametrize("width", [1280, 400])
def test_the_words_agree_with_the_tables_and_a_choice_comes_into_view(browser, report, width):
    with opened(browser, report, "open.heads=1&head=L0H5", width) as page:
        assert on_screen(page, "#chosen")
        said, edges = page.inner_text(".finding"), cells(page, "[data-table=edges]")
        assert f"Rejected: {sum(kind == '' for _, _, kind, *_ in edges)}." in said
        drop, source = max((float(row[4]), row[0]) for row in edges if row[2] == "q")
        assert f"Queries read {source} ({drop:.2f})" in said and "max_sources" not in said

        page.click("[data-table=prompts] [data-key='19'] button")
        assert on_screen(page, "#prompt-text") and page.inner_text("#prompt-text") == PROMPTS[19]

        box = page.locator("[data-table=prompts] .scroll")
        assert box.evaluate("box => box.scrollTop") > 0
        box.get_by_role("button", name="induction", exact=True).click()
        assert box.evaluate("box => box.scrollTop") == 0
        box.evaluate("box => { box.scrollLeft = 0; box.scrollIntoView(); }")
        row = [cell.bounding_box() for cell in box.locator("tbody tr").first.locator("td").all()]
        assert row[1]["x"] > 0 and row[3]["x"] + row[3]["width"] <= width

        headers = page.locator("[data-table=heads] th").all()[:3]
        assert [header.text_content() for header in headers] == ["label", "role", "induction"]
        assert headers[2].bounding_box()["x"] + headers[2].bounding_box()["width"] <= width

        page.locator("[data-table=edges] th button").last.focus()
        for _ in range(page.locator("[data-table=edges] th").count() - 1):
            page.keyboard.press("ArrowLeft")
            assert on_screen(page, ":focus")
        assert page.get_attribute(":focus", "aria-label") == "source_label"


def test_an_arrow_key_is_a_step_for_back_and_a_link_opens_at_its_view(browser, report):
    with opened(browser, report, "head=L0H5", 400) as page:
        page.focus("[data-head=L0H5]")
        for key in ("ArrowRight", "ArrowDown"):
            page.keyboard.press(key)
        page.go_back()
        expect(page.locator("#chosen")).to_contain_text("L0H6")
        page.select_option("#loss", "loss")
        link = page.url.partition("#")[2]
    for view, shown in ((link, "#losses"), ("prompt=1&token=3", "#attention")):
        with opened(browser, report, view, 400) as page:
            assert on_screen(page, shown) and f"#{page.get_attribute(':focus', 'id')}" == shown


def test_any_result_has_a_page_with_no_model(browser, tmp_path, wired):
    task = cp.Task([[0, 3], [0, 4]], [[0, 5], [0, 6]], [1, 1], [2, 2])
    neurons = cp.find_neurons(tiny("gpt2"), task)
    for result in (cp.find_induction_circuit(wired, n_sequences=2), neurons):
        cp.export(result, tmp_path / "r.html")
        with opened(browser, tmp_path / "r.html", width=400) as page:
            assert page.inner_text(".headline") == result.sentences()[0]
            assert page.locator("[data-table] tbody tr").count() and page.is_visible("#figure, img")


@pytest.mark.parametrize("width", [1280, 400])
def test_every_number_can_be_read_by_pointer_touch_and_keyboard(browser, report, width):
    patterns = cp.Patterns("L1H2")
    cp.run("toy-2l", PROMPT, patterns)
    weights, losses = patterns.matrix("L1H2"), cp.token_losses("toy-2l", PROMPT)["loss"]
    n = len(weights)
    with opened(browser, report, "head=L1H2&prompt=1&loss=loss", width) as page:
        listed = {int(key): float(weight) for key, _, weight in cells(page, "#readout")}
        assert listed == pytest.approx(dict(enumerate(weights[-1].tolist())), abs=1e-3)
        page.focus("#readout")
        page.keyboard.press("End")
        expect(page.locator("#readout")).not_to_have_js_property("scrollTop", 0)
        page.tap("#matrix", position={"x": 200 * 2.5 / n, "y": 200 * 9.5 / n})
        assert page.inner_text("#cell") == f"Query 9, key 2: {weights[9, 2]:.3f}"

        chips = page.locator("#losses .tokens button")
        actions = [chips.nth(2).hover, chips.nth(3).tap, lambda: page.keyboard.press("ArrowRight")]
        for index, act in enumerate(actions, start=2):
            act()
            assert f"position {index + 1}: {losses[index]:.3f}" in page.inner_text("#loss-readout")


def test_bytes_and_spaces_are_shown_alike_in_every_view(browser, wired_report):
    with opened(browser, wired_report, "open.token_losses=1") as page:
        pieces = page.locator("#tokens .piece").all_inner_texts()
        assert (
            pieces == page.locator("#losses .piece").all_inner_texts() == [*"🙂🙂🙂🙂中中中文文文"]
        )
        table = page.locator("[data-table=token_losses]")
        assert "\ufffd" not in table.inner_text() and table.locator(".piece").count() > 20
        assert "a  b  a" in page.inner_text("[data-table=prompts]")
        assert "a\u00a0 b\u00a0 a" in page.text_content("#prompt")


def test_a_chats_template_is_folded_away(browser, tmp_path):
    path = cp.report(chat_model("gemma"), tmp_path / "r.html", [chat("a b a", "b")])
    with opened(browser, path) as page:
        for strip, shown in (("#tokens > *", "⋯a␣b␣a⋯b"), ("#losses button", "a␣b␣ab")):
            assert "".join(page.locator(strip).all_inner_texts()) == shown
        page.check("#template")
        assert "<start_of_turn>" in page.inner_text("#tokens")


def test_the_footer_says_on_how_many_sequences_an_edge_was_tested(wired):
    circuit = cp.find_induction_circuit(wired, n_sequences=4)
    assert "of which" not in result_page(circuit)
    circuit.heads.attrs["settings"]["n_sequences_per_head"] = 2
    assert "of which 2 were used for each edge" in result_page(circuit)


def test_a_report_made_inside_an_edit_says_so(wired):
    with cp.edited(wired, cp.Edit("L0H1", scale=0)):
        circuit = cp.find_induction_circuit(wired, n_sequences=2)
    said = result_page(circuit).partition("Measured inside cp.edited")[2]
    assert "L0H1" in said.partition("</p>")[0]


def test_the_page_follows_a_dark_theme_and_its_colours_have_legends(browser, report):
    with opened(browser, report) as page:
        for theme, paper in (("light", "rgb(255, 255, 255)"), ("dark", "rgb(23, 23, 23)")):
            page.emulate_media(color_scheme=theme)
            assert page.evaluate("getComputedStyle(document.body).backgroundColor") == paper
        for legend in ("#map-legend", "#legend"):
            assert page.inner_text(legend).split()[:2] == ["0.00", "1.00"]


def test_the_keyboard_reaches_heads_and_tokens(browser, wired_report):
    with opened(browser, wired_report, f"prompt={len(ODD_PROMPTS) - 1}") as page:
        page.focus("#score")
        for key in ("Tab", "ArrowUp"):
            page.keyboard.press(key)
        assert page.inner_text("#chosen") == "L0H0: previous-token head"
        page.focus("#weighted")
        for key in ("Tab", "ArrowLeft"):
            page.keyboard.press(key)
        assert strongest_key(page) == (3, 1)


def test_a_hostile_prompt_and_model_name_appear_as_text(browser, wired_report):
    with opened(browser, wired_report) as page:
        assert page.locator("img[src=x]").count() == 0
        assert page.inner_text("h1") == page.text_content("#prompt-text") == HOSTILE
        tokens = "".join(page.locator("#tokens button").all_inner_texts())
        assert tokens == "<|BOS|>" + HOSTILE.replace(" ", "␣").replace("🙂", "🙂" * 4).replace(
            "中文", "中中中文文文"
        )
        page.select_option("#prompt", index=9)
        assert page.locator("#tokens button").all_inner_texts()[-3::2] == ["\\u200b", "\\u00a0"]
        file = downloaded(page, "prompts")
        assert "apostrophe" in page.inner_text("[data-table=prompts] .remarks")
    assert file.read_bytes().startswith(codecs.BOM_UTF8)
    raw = pd.read_csv(file, dtype=str)["prompt"].tolist()
    assert raw == [HOSTILE, *(f"'{text}" for text in FORMULAS), *WORDS]
    assert cp.read_table(file)["prompt"].tolist() == ODD_PROMPTS


@pytest.mark.parametrize(
    "model",
    ["toy-0l", "toy-1l", tiny("gpt_neox"), random_toy(), tiny("bloom")],
    ids=lambda model: model if isinstance(model, str) else type(model).__name__,
)
def test_any_model_gets_a_report_that_fits_a_narrow_window(browser, tmp_path, model, monkeypatch):
    large_vocabulary = "NeoX" in type(model).__name__
    if large_vocabulary:
        monkeypatch.setattr("circuit_probe.jobs.reports.induction_report._FULL_SEARCH_PAIRS", 0)
    with opened(browser, cp.report(model, tmp_path / "r.html"), width=360) as page:
        assert "induction" in page.inner_text(".headline")
        assert page.locator("[data-table] tbody tr").count() > 0
        if model in ("toy-0l", "toy-1l"):
            first_open = page.locator("h2:text('Tables') + details[open]")
            assert "grams" in first_open.get_attribute("data-table")
            assert "needs two layers" in page.inner_text(".finding")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        if large_vocabulary:
            page.click("[data-head=L0H0]")
            assert "different ones in the prompts were tried" in page.inner_text("#trigram-note")


def test_many_heads_and_long_prompts_stay_under_ten_megabytes(browser, tmp_path):
    as_many_as_gpt2 = random_toy(12, n_heads=12, n_ctx=400)
    path = cp.report(as_many_as_gpt2, tmp_path / "r.html", [[1, 2, 3, 4] * 100] * 3)
    assert os.path.getsize(path) < 10**7
    with opened(browser, path) as page:
        assert "only in part" in page.inner_text("#detail")


def test_prompts_past_the_files_room_are_counted_and_still_scored(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("circuit_probe.jobs.reports.induction_report._SCORE_BYTES", 3500)
    monkeypatch.setattr("circuit_probe.jobs.reports.report_patterns.PATTERN_BYTES", 5000)
    prompts = [f"a{n}a{n}" for n in range(10)] + ["aaaa"] * 30
    scores = cp.score_heads("wired-2l", prompts).set_index("label")
    with opened(browser, cp.report("wired-2l", tmp_path / "r.html", prompts), "prompt=9") as page:
        assert "on 5 of 40 prompt(s), and lists the first 10" in page.inner_text("#detail")
        assert "no attention for this prompt" in page.inner_text("#absent")
        assert f"{scores.loc['L1H0', 'induction']:.3f}" in page.inner_text("#scores")


def test_results_display_themselves_in_a_notebook(browser, tmp_path, wired):
    patterns = cp.Patterns(["L0H0", "L1H0"])
    cp.run(wired, '"></iframe>ab<a', patterns)
    cell = cp.find_induction_circuit(wired)._repr_html_() + patterns._repr_html_()
    (tmp_path / "n.html").write_text(f'<meta charset="utf-8">{cell}', encoding="utf-8")
    with opened(browser, tmp_path / "n.html") as page:
        assert "L0H0→L1H0" in page.inner_text(".finding")
        frame = page.frame_locator("iframe")
        assert strongest_key(frame) == (14, 1)
        frame.locator("#head").select_option("L1H0")
        assert strongest_key(frame)[1] == 0.5
        page.wait_for_function("document.querySelector('iframe').offsetHeight != 560")
        content = frame.locator("body").bounding_box()["height"]
        assert page.locator("iframe").bounding_box()["height"] == pytest.approx(content, abs=30)


def test_a_notebook_shows_each_prompts_own_pattern_after_a_pass_that_stopped_early(
    browser, tmp_path, wired
):
    patterns = cp.Patterns(["L0H0", "L1H0"])
    with pytest.warns(UserWarning, match="stopped"), cp.attach(wired, patterns):
        wired(wired.to_tokens("xyz"), stop_at_layer=1)
        wired(wired.to_tokens("abcab"))
    (tmp_path / "n.html").write_text(patterns._repr_html_(), encoding="utf-8")
    with opened(browser, tmp_path / "n.html") as page:
        frame = page.frame_locator("iframe")
        assert strongest_key(frame) == (2, 1)
        frame.locator("#head").select_option("L1H0")
        assert "stopped early" in frame.locator("#absent").inner_text()
        assert frame.locator("#readout").is_hidden()
        frame.locator("#prompt").select_option("1")
        assert strongest_key(frame) == (3, 1)
