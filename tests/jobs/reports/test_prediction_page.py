"""The page of one prediction, in a real browser."""

import pytest
import superposed
from builders import random_ids, tiny
from chat_templates import chat, chat_model
from pages import HOSTILE, box, cells, fits, in_sight, on_screen, opened
from playwright.sync_api import expect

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
    return page.locator(box(key))


def focused(page):
    return page.evaluate("document.activeElement.dataset.key")


def number(text):
    return float(text.replace("−", "-"))


def test_links_follow_the_circuit_and_back_retraces_them(browser, induction):
    with opened(browser, induction) as page:
        boxes = [
            node(page, key).bounding_box() for key in ("embed@3", "L0H0@3", "L1H0@5", "logits")
        ]
        assert [each["y"] for each in boxes] == sorted((each["y"] for each in boxes), reverse=True)
        page.click("#fed-by .link >> text=L1H0")
        assert page.evaluate("document.activeElement.id") == "chosen"
        assert "It gives 100% to c[3]" in page.inner_text("#facts")
        assert page.locator("#promotes code").first.inner_text() == "c"
        assert ["L0H0 at c [3]", "key"] in [row[:2] for row in cells(page, "#steered-by")]
        page.click("#steered-by .link >> text=L0H0")
        assert node(page, "L0H0@3").get_attribute("aria-pressed") == "true"
        assert cells(page, "#steers")[0][:2] == ["L1H0 at b [5]", "key"]
        page.go_back()
        page.wait_for_selector("#chosen >> text=Head L1H0")


def test_the_keys_move_as_the_picture_suggests(browser, induction):
    with opened(browser, induction, "node=L99H99@1") as page:
        page.focus("#size")
        page.keyboard.press("Tab")
        assert focused(page) == page.locator("#figure [data-key]").first.get_attribute("data-key")
        node(page, "logits").focus()
        for key, expected in (("ArrowDown", "L1H0@5"), ("ArrowLeft", "L0H0@3")):
            page.keyboard.press(key)
            assert focused(page) == expected
        page.keyboard.press("Enter")
        assert page.inner_text("#chosen") == "Head L0H0 at c [3]"
        page.keyboard.press("Escape")
        assert (focused(page), page.inner_text("#chosen")) == ("logits", "In words")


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


def test_each_move_of_the_slider_is_a_step_and_a_link_brings_a_node_back(browser, neurons):
    why, path = neurons
    keys = (why.nodes["label"] + "@" + why.nodes["position"].astype(str)).tolist()
    with opened(browser, path, f"node={keys[5]}") as page:
        page.focus("#size")
        for key in ("Home", "ArrowRight", "ArrowRight"):
            page.keyboard.press(key)
        read = "all => all.map(each => each.dataset.key)"
        assert set(page.locator("#figure [data-key]").evaluate_all(read)) == {"logits", *keys[:3]}
        page.locator("#fed-by .link").last.click()
        assert page.locator('#figure [aria-pressed="true"]').count() == 1
        for size in (3, 2, 1, 16):
            page.go_back()
            expect(page.locator("#size-readout")).to_contain_text(f"The {size} of 24")


@pytest.mark.parametrize("width", [1280, 400])
def test_a_chosen_node_stays_in_sight_with_its_panel(browser, neurons, width):
    why, path = neurons
    keys = (why.nodes["label"] + "@" + why.nodes["position"].astype(str))[
        why.nodes["position"].argsort()
    ]
    with opened(browser, path, f"size=24&node={keys.iloc[0]}", width, height=600) as page:
        assert in_sight(page, box(keys.iloc[0])) and on_screen(page, "#chosen")
        assert page.is_visible("#figure-scrolls") or width > 400
        for key in keys.iloc[[1, -1]]:
            node(page, key).dispatch_event("click")
            assert in_sight(page, box(key)) and on_screen(page, "#chosen") and fits(page)
        page.locator("#fed-by .link").first.tap()
        assert in_sight(page, '#figure [aria-pressed="true"]') and on_screen(page, "#chosen")


def test_a_name_has_one_meaning_and_only_what_steers_is_listed(browser, neurons):
    why, path = neurons
    edges = why.edges
    own = edges.query("source == 'bias' and target == 'logits'")["weight"].item()
    with opened(browser, path, "size=24") as page:
        assert [number(x) for name, x in cells(page, "#fed-by") if "own bias" in name] == [
            round(own, 2)
        ]
        total = page.inner_text("#prompt-sum").partition("all biases together ")[2]
        assert number(total[:-1]) == round(why.attrs["bias"], 2) != round(own, 2)
        drawn = "all => all.map(each => each.dataset.source + '>' + each.dataset.target)"
        for head in why.nodes.query("kind == 'head'").head(4).itertuples():
            into = edges.query(
                "steers and target == @head.label and target_position == @head.position"
            )
            node(page, f"{head.label}@{head.position}").dispatch_event("click")
            shares = [row[1:] for row in cells(page, "#steered-by")]
            assert shares == [
                [x.kind, f"{x.weight:.0%}"] for x in into.nlargest(9, "weight").itertuples()
            ]
            for x in into.nlargest(1, "weight").itertuples():
                arrow = f"{x.source}@{x.source_position}>{head.label}@{head.position}"
                assert arrow in page.locator(".arrow").evaluate_all(drawn)


def test_characters_are_shown_as_typed(browser, tmp_path):
    path = cp.report("wired-2l", tmp_path / "r.html", "日本 日", explain=True, token=163)
    with opened(browser, path) as page:
        assert "日" in page.text_content("#figure") and "<0xE6>" in page.text_content("#figure")
        assert not {"\\", "\ufffd"} & set(page.text_content("main"))


def test_a_chat_has_roles_and_its_template_is_folded_away(browser, tmp_path):
    messages = chat("What is the capital of France?", "The capital is")
    why = cp.explain_prediction(chat_model("qwen3"), messages, max_nodes=6, reference=["a b c"])
    words = why.tokens.groupby("role")["token"].sum()
    assert [words["user"], words["assistant"]] == [each["content"] for each in messages]
    cp.export(why, tmp_path / "r.html")
    with opened(browser, tmp_path / "r.html", width=400) as page:
        assert 'the chat "What is the capital of France? … The capital is"' in page.inner_text(
            ".headline"
        )
        shown = "".join(page.locator("#prompt code").all_inner_texts()).replace("␣", " ")
        assert shown == f"⋯{words['user']}⋯{words['assistant']}" and fits(page)
        read = "all => all.map(each => each.title.split(': ').at(-1))"
        flows = map(number, page.locator("#prompt code").evaluate_all(read))
        assert sum(flows) == pytest.approx(why.tokens["flow"].sum(), abs=0.06)


def test_a_feature_is_a_node_like_any_other(browser, tmp_path):
    text = [superposed.prompt(colour, 1) for colour in range(5)]
    why = cp.explain_prediction(superposed.with_known_features(), text[3], reference=text)
    with opened(browser, cp.report(why, tmp_path / "r.html"), "node=final.F13@2") as page:
        assert page.inner_text("#chosen").startswith("Feature final.F13")
        page.click("#fed-by .link >> text=L0H0")
        assert cells(page, "#fed-by")[0][0].startswith("L0.F3 at")


def test_the_spaces_of_a_token_are_all_shown(browser, tmp_path):
    why = cp.explain_prediction("wired-2l", "abcab")
    why.attrs["token"] = "   c"
    cp.export(why, tmp_path / "spaces.html")
    with opened(browser, tmp_path / "spaces.html") as page:
        assert 'gives "   c"' in page.inner_text(".headline").replace("\xa0", " ")
