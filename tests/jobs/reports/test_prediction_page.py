"""The page of one prediction, in a real browser."""

import pytest
from builders import random_ids, tiny
from pages import HOSTILE, cells, on_screen, opened

import circuit_probe as cp


@pytest.fixture(scope="module")
def induction(tmp_path_factory):
    path = tmp_path_factory.mktemp("pages") / "induction.html"
    return cp.report("wired-2l", path, "abcab", explain=True)


@pytest.fixture(scope="module")
def neurons(tmp_path_factory):
    path = tmp_path_factory.mktemp("pages") / "neurons.html"
    ids, corpus = [0, *range(3, 14)], random_ids(4, 8, high=50)
    why = cp.explain_prediction(tiny("gpt2"), ids, max_nodes=24, corpus=corpus)
    why.tokens["token"] = why.nodes["token"] = why.examples["context"] = HOSTILE
    cp.export(why, path)
    return why, path


def node(page, key):
    return page.locator(f'#graph [data-node="{key}"]')


def focused(page):
    return page.evaluate("document.activeElement.dataset.node")


def number(text):
    return float(text.replace("−", "-"))


def test_links_follow_the_circuit_and_back_retraces_them(browser, induction):
    with opened(browser, induction) as page:
        boxes = [
            node(page, key).bounding_box() for key in ("embed@3", "L0H0@3", "L1H0@5", "logits")
        ]
        assert [box["y"] for box in boxes] == sorted((box["y"] for box in boxes), reverse=True)
        page.click("#fed-by .link >> text=L1H0")
        assert "looks most at c[3], with 100%" in page.inner_text("#facts")
        assert page.locator("#promotes code").first.inner_text() == "c"
        assert ["L0H0 at c [3]", "key"] in [row[:2] for row in cells(page, "#steered-by")]
        page.click("#steered-by .link >> text=L0H0")
        assert node(page, "L0H0@3").get_attribute("aria-pressed") == "true"
        assert cells(page, "#feeds")[0][:2] == ["L1H0 at b [5]", "key"]
        page.go_back()
        page.wait_for_selector("#chosen >> text=Head L1H0")


def test_the_keys_move_as_the_picture_suggests(browser, induction):
    with opened(browser, induction, "node=L99H99@1") as page:
        page.focus("#size")
        page.keyboard.press("Tab")
        assert focused(page) == "logits"
        for key, expected in (("ArrowDown", "L1H0@5"), ("ArrowLeft", "L0H0@3")):
            page.keyboard.press(key)
            assert focused(page) == expected
        page.keyboard.press("Enter")
        assert page.inner_text("#chosen") == "Head L0H0 at c [3]"
        page.keyboard.press("Escape")
        assert (focused(page), page.inner_text("#chosen")) == ("logits", "The logit of c")


def test_a_neuron_shows_its_numbers_and_its_examples(browser, neurons):
    why, path = neurons
    chosen = why.nodes.query("kind == 'neuron'").iloc[-1]
    with opened(browser, path, f"size=24&node={chosen.label}@{chosen.position}") as page:
        assert number(page.inner_text("#facts strong").split()[1]) == round(chosen.effect, 2)
        assert page.locator("#promotes code").all_inner_texts() == chosen.promotes
        incoming = [number(row[1]) for row in cells(page, "#fed-by")]
        assert sum(incoming) == pytest.approx(chosen.flow, abs=0.005 * (len(incoming) + 1))
        expected = why.examples[why.examples["label"] == chosen.label]["activation"].round(2)
        shown = cells(page, "#examples")
        assert [float(row[2]) for row in shown] == expected.tolist() and shown[0][0] == HOSTILE


def test_the_slider_shows_fewer_nodes_and_a_link_brings_one_back(browser, neurons):
    why, path = neurons
    keys = (why.nodes["label"] + "@" + why.nodes["position"].astype(str)).tolist()
    with opened(browser, path, f"node={keys[5]}") as page:
        page.focus("#size")
        for key in ("Home", "ArrowRight", "ArrowRight"):
            page.keyboard.press(key)
        shown = page.locator("#graph button").evaluate_all("all => all.map(b => b.dataset.node)")
        assert set(shown) == {"logits", *keys[:3]}
        assert page.inner_text("#size-readout") == "the strongest 3 of 24"
        page.locator("#fed-by .link").last.click()
        assert page.locator('#graph [aria-pressed="true"]:not(.logits)').count() == 1


def test_it_works_at_400_pixels(browser, neurons):
    with opened(browser, neurons[1], width=400) as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        page.locator("#graph .logits").scroll_into_view_if_needed()
        assert on_screen(page, "#graph .logits")
        page.locator("#graph .neuron").first.tap()
        assert on_screen(page, "#chosen") and page.inner_text("#chosen").startswith("Neuron")
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_node_that_a_link_chooses_is_scrolled_into_a_narrow_picture(browser, neurons):
    why, path = neurons
    first = why.nodes.sort_values("position").iloc[0]
    key = f"{first.label}@{first.position}"
    with opened(browser, path, f"size=24&node={key}", width=400) as page:
        box = node(page, key).bounding_box()
        assert 0 < box["x"] < 400 - box["width"]


def test_the_spaces_of_a_token_are_all_shown(browser, tmp_path):
    why = cp.explain_prediction("wired-2l", "abcab")
    why.attrs["token"] = "   c"
    cp.export(why, tmp_path / "spaces.html")
    with opened(browser, tmp_path / "spaces.html") as page:
        assert 'gives "   c"' in page.inner_text(".headline").replace("\xa0", " ")
