"""An explanation as a user meets it: its input, its words, its figure, its file and its command."""

from pathlib import Path

import own_modules
import pandas as pd
import pytest
import torch
from builders import letters, random_ids, tiny
from figures import drawn, legend_of
from plain_effects import assert_sums

import circuit_probe as cp

TABLES = ("nodes", "edges", "tokens", "checks", "examples")
SAMPLE = Path(__file__).parents[2] / "formats" / "circuits" / "prediction_v1.json"
TEMPLATE = (
    "<e>{% for m in messages %} {{ 'a' if m.role == 'user' else 'b' }} {{ m.content }} g"
    "{% endfor %}{% if add_generation_prompt %} b{% endif %}"
)


@pytest.fixture(scope="module")
def repeat():
    return cp.explain_prediction("wired-2l", "abcab", against="a")


@pytest.fixture(scope="module")
def with_corpus():
    model, corpus = tiny("gpt2"), random_ids(6, 8, high=50)
    return model, corpus, cp.explain_prediction(model, [0, 3, 4, 5], max_nodes=12, corpus=corpus)


def test_the_account_tells_the_circuit_from_input_to_answer(repeat):
    headline, flows, route, previous, induction, checks = repeat._sentences()
    assert headline.startswith('After "abcab", wired-2l puts "c" 10.00 logits above "a" (prob')
    assert flows.startswith('The largest flow is from "c" (+')
    assert route == 'The widest route is "c" → L1H0 → "c".'
    assert "L0H0" in previous and "previous token" in previous and "key of L1H0" in previous
    assert 'looks at "c" (100% of its attention), because of L0H0 in its key' in induction
    assert f"the lead is {repeat.checks['value'][1]:.2f}; without 2 like them" in checks


def test_the_figure_has_the_prompt_along_the_bottom_and_layers_upward(repeat):
    figure = cp.plot_circuit(repeat)
    texts = {text.get_text().split(" ")[0]: text.get_position() for text in drawn(figure).texts}
    prompt = [t for t in figure.axes[0].texts if t.get_position()[1] == texts["a"][1]]
    prompt.sort(key=lambda text: text.get_position()[0])
    assert [text.get_text() for text in prompt] == [*"abcab"]
    assert texts["a"][1] < texts["L0H0"][1] < texts["L1H0"][1] < texts['"c"'][1]
    assert [texts["L0H0"][0], texts["L1H0"][0]] == pytest.approx(
        [prompt[i].get_position()[0] for i in (2, 4)]
    )
    assert {"steers a key", "flow through a head"} <= set(legend_of(figure))
    assert repeat._repr_html_().count("<li>") == len(repeat._sentences()) - 1


def test_a_long_prompt_fits_a_page_and_no_two_labels_overlap():
    prompt = "def area(width, height):\n    return width * height\n\n" * 3 + "def area(width,"
    why = cp.explain_prediction("toy-2l", prompt, max_nodes=24)
    figure = cp.plot_circuit(why)
    assert figure.get_figwidth() <= 6.9
    for each in (figure, cp.plot_circuit(why, detail=True)):
        texts = drawn(each).texts
        boxes = [text.get_window_extent().padded(-1.5) for text in texts]
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert sum("H" in text.get_text() for text in texts) == (why.nodes["kind"] == "head").sum()


def test_each_neuron_gets_its_top_examples(with_corpus):
    model, corpus, why = with_corpus
    neurons = why.nodes.query("kind == 'neuron'")["label"]
    assert len(neurons) and set(why.examples["label"]) == set(neurons)
    layer, index = map(int, neurons.iloc[0][1:].split("N"))
    seen = []
    hook = model.transformer.h[layer].mlp.c_proj.register_forward_pre_hook(
        lambda _, args: seen.append(args[0][..., index].detach())
    )
    model(corpus), hook.remove()
    found = why.examples[why.examples["label"] == neurons.iloc[0]]["activation"]
    assert found.tolist() == pytest.approx(seen[0].flatten().topk(5).values.tolist(), abs=1e-4)


def test_it_is_stored_and_read_back_whole(repeat, with_corpus, tmp_path):
    for why in (repeat, with_corpus[2]):
        cp.export(why, tmp_path / "why.json")
        again = cp.read_circuit(tmp_path / "why.json")
        for name in TABLES:
            pd.testing.assert_frame_equal(getattr(again, name), getattr(why, name))
        assert (str(again), again.value, again.tokens.attrs) == (str(why), why.value, why.attrs)
    with pytest.raises(cp.InputError, match="must end in .json .* or in .html"):
        cp.export(repeat, tmp_path / "why.csv")
    with pytest.raises(cp.InputError, match="no format 'mib'"):
        cp.export(repeat, tmp_path / "why.json", format="mib")


def test_a_file_of_the_first_version_still_opens(repeat):
    stored = cp.read_circuit(SAMPLE)
    assert str(stored) == str(repeat)
    assert drawn(cp.plot_circuit(stored)).texts


def test_a_chat_is_explained_where_its_reply_goes_on():
    model, tokenizer = tiny("llama"), letters(bos_token="<e>", chat_template=TEMPLATE)
    chat = [{"role": "user", "content": "c d"}, {"role": "assistant", "content": "e"}]
    options = {"tokenizer": tokenizer, "reference": ["a b c d e f g"], "max_nodes": 4}
    for messages, ids in ((chat[:1], [0, 1, 3, 4, 7, 2]), (chat, [0, 1, 3, 4, 7, 2, 5])):
        why = cp.explain_prediction(model, messages, 3, against=4, **options)
        assert why.tokens["token_id"].tolist() == ids
        logits = model(torch.tensor([ids])).logits[0, -1].detach()
        assert why.value == pytest.approx(float(logits[3] - logits[4]), abs=1e-4)
        assert_sums(why)


def test_the_account_warns_of_nodes_at_the_start_of_a_prompt_with_no_bos(with_corpus):
    model, _, why = with_corpus
    assert "no BOS" not in " ".join(why._sentences())
    assert "no BOS" in " ".join(cp.explain_prediction(model, [3], max_nodes=4)._sentences())


def test_a_prediction_that_no_node_changes_has_none(wired, tmp_path):
    wired.W_U.data.zero_()
    why = cp.explain_prediction(wired, "ab", "c")
    assert why.nodes.empty and why.value == 0 and "0.00 logits" in str(why)
    assert drawn(cp.plot_circuit(why)).texts
    cp.export(why, tmp_path / "why.html")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([0], {}, "no token after its BOS"),
        (["ab", "cd"], {}, "takes one prompt"),
        ("abcab", {"against": "c"}, "also the model's own choice"),
        ("ab", {"token": "cd"}, "is not one token"),
        ("ab", {"max_nodes": 0}, "max_nodes is 0"),
        ("a" * 400, {"max_nodes": 200}, "estimated 200 forward passes.*limit is 50,000.* to 124"),
        ("ab", {"reference": [[0], [5]]}, "no token after its first"),
        ("ab", {"corpus": ["a" * 600]}, "context is 512"),
        ("ab", {"dtype": "bfloat16"}, "cannot be checked"),
    ],
)
def test_bad_input_is_refused_with_its_cause(wired, prompt, options, message):
    with pytest.raises(cp.InputError, match=message):
        cp.explain_prediction(wired, prompt, **options)


def test_too_many_patterns_and_a_model_with_no_stream_are_refused():
    model = tiny("llama")
    model.config.max_position_embeddings = 8192
    with pytest.raises(cp.InputError, match="estimated 5 GB .* limit is 5,792 tokens"):
        cp.explain_prediction(model, [1, 2] * 3000, max_nodes=1)
    post_norm = own_modules.build(lambda: own_modules.Encoder(norm_first=False))
    with pytest.raises(cp.UnsupportedModelError, match="no residual stream"):
        cp.explain_prediction(post_norm, [1, 2, 3])


def test_the_command_prints_draws_and_stores(cli, repeat, tmp_path):
    command = ("explain", "wired-2l", "--prompt", "abcab", "--token", "c", "--against", "a")
    status, printed, _ = cli(*command, "--out", tmp_path / "a.json", "--plot", tmp_path / "a.svg")
    assert (status, printed) == (0, f"{repeat}\n")
    assert cp.read_circuit(tmp_path / "a.json").nodes.equals(repeat.nodes)
    assert "<svg" in (tmp_path / "a.svg").read_text()
    cli(*command, "--out", tmp_path / "a.csv", "--max-nodes", 2)
    assert len(cp.read_table(tmp_path / "a.csv")) == 2
    status, _, error = cli(*command, "--out", tmp_path / "a.docx")
    assert status == 2 and "must end in .html, .json" in error


def test_any_seed_draws_a_reference_of_random_tokens():
    why = cp.explain_prediction(tiny("gpt2"), [0, 3, 4], max_nodes=2, seed=2**40)
    assert why.attrs["settings"]["reference"] == "random tokens"


def test_the_models_choice_is_explained_though_the_tokenizer_lacks_it():
    model, ids = tiny("gpt2"), [0, 3, 4]
    best = int(model(torch.tensor([ids])).logits[0, -1].argmax())
    why = cp.explain_prediction(model, ids, tokenizer=letters(), max_nodes=2)
    assert best >= len(letters()) and (why.attrs["token_id"], why.attrs["rank"]) == (best, 1)


def test_the_report_command_takes_a_stored_explanation(cli, tmp_path):
    why = cp.explain_prediction("wired-2l", "abcab")
    cp.export(why, tmp_path / "why.json")
    assert cli("report", tmp_path / "why.json", "--out", tmp_path / "why.html")[0] == 0
    assert "L1H0" in (tmp_path / "why.html").read_text(encoding="utf-8")
