import os
from contextlib import contextmanager

import pandas as pd
import pytest
from browser import system_chromium
from builders import random_toy, tiny
from playwright.sync_api import sync_playwright

import circuit_probe as cp

HOSTILE = "</script><img src=x onerror=alert(1)> 🙂 中文 </script><!--"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=system_chromium(), args=flags)


@contextmanager
def opened(browser, path, width=1200):
    """Fails on any console message, script error, dialog, or request beyond the file itself."""
    page, faults = browser.new_page(viewport={"width": width, "height": 900}), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda fault: faults.append(str(fault)))
    own = (path.as_uri(), "data:", "blob:")
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert not faults


def strongest_key(page):
    position, _, weight = page.locator("#readout tbody tr").first.locator("td").all_inner_texts()
    return int(position), float(weight)


def test_clicking_and_hovering_show_the_tables_numbers(browser, tmp_path):
    prompt = "def spam(eggs): return spam(eggs)"
    scores = cp.score_heads("toy-2l", seed=4).set_index("label")
    plain, weighted = cp.Patterns(), cp.Patterns(value_weighted=True)
    cp.run("toy-2l", prompt, plain, weighted)
    with opened(browser, cp.report("toy-2l", tmp_path / "r.html", ["a a", prompt], seed=4)) as page:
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
            copying = cp.copying_scores("toy-2l").set_index("label").loc[label, "copying"]
            assert f"{copying:.3f}" in page.inner_text("#copying")
            assert f"{cp.skip_trigrams('toy-2l', label)['score'][0]:.3f}" in page.inner_text(
                "#trigrams"
            )
            for patterns in (plain, weighted):
                page.set_checked("#weighted", patterns is weighted)
                page.hover("[data-position='10']")
                expected = patterns.matrix(label)[10].max(0)
                assert strongest_key(page) == pytest.approx(
                    (expected.indices.item(), expected.values.item()), abs=1e-3
                )


def test_tables_sort_and_download(browser, tmp_path):
    heads = cp.find_induction_circuit("toy-2l").heads
    with opened(browser, cp.report("toy-2l", tmp_path / "r.html")) as page:
        section = page.locator("[data-table=heads]")
        section.locator("summary").click()
        for ascending in (False, True):
            section.get_by_role("button", name="copying").press("Enter")
            expected = heads.sort_values("copying", ascending=ascending)["label"].tolist()
            assert section.locator("td:first-child").all_inner_texts() == expected
        with page.expect_download() as download:
            section.locator(".download").click()
        download.value.save_as(tmp_path / "heads.csv")
    in_order = heads.sort_values("copying", ignore_index=True)
    pd.testing.assert_frame_equal(cp.read_table(tmp_path / "heads.csv"), in_order)


def test_the_keyboard_reaches_heads_and_tokens(browser, tmp_path):
    with opened(browser, cp.report("wired-2l", tmp_path / "r.html", "abcab")) as page:
        page.focus("#score")
        for key in ("Tab", "ArrowUp"):
            page.keyboard.press(key)
        assert page.inner_text("#chosen") == "L0H0: previous-token head"
        page.focus("#weighted")
        for key in ("Tab", "ArrowLeft"):
            page.keyboard.press(key)
        assert strongest_key(page) == (3, 1)


def test_a_hostile_prompt_and_model_name_appear_as_text(browser, tmp_path, wired):
    wired.cfg.model_name = HOSTILE
    with opened(browser, cp.report(wired, tmp_path / "r.html", HOSTILE)) as page:
        assert page.locator("img[src=x]").count() == 0
        assert page.inner_text("h1") == page.text_content("#prompt-text") == HOSTILE
        tokens = "".join(page.locator("#tokens button").all_inner_texts())
        assert tokens == "<|BOS|>" + HOSTILE.replace(" ", "␣").replace("🙂", "🙂" * 4).replace(
            "中文", "中中中文文文"
        )


@pytest.mark.parametrize(
    "model",
    ["toy-0l", "toy-1l", "EleutherAI/pythia-14m", random_toy(), tiny("bloom")],
    ids=lambda model: model if isinstance(model, str) else type(model).__name__,
)
def test_any_model_gets_a_report_that_fits_a_narrow_window(browser, tmp_path, model):
    with opened(browser, cp.report(model, tmp_path / "r.html"), width=360) as page:
        assert "induction" in page.inner_text(".headline")
        assert page.locator("[data-table] tbody tr").count() > 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_many_heads_and_long_prompts_stay_under_ten_megabytes(browser, tmp_path):
    as_many_as_gpt2 = random_toy(12, n_heads=12, n_ctx=400)
    path = cp.report(as_many_as_gpt2, tmp_path / "r.html", [[1, 2, 3, 4] * 100] * 3)
    assert os.path.getsize(path) < 10**7
    with opened(browser, path) as page:
        assert "only in part" in page.inner_text("#detail")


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
