"""An explanation as a user meets it: its input, its words, its figure, its file and its command."""

import re
from pathlib import Path

import own_modules
import pandas as pd
import pytest
import torch
from builders import letters, random_ids, tiny
from figures import drawn
from plain_effects import PlainHooks, assert_sums, value_of

import circuit_probe as cp
from circuit_probe.analyses.predictions.explanation import _pieces

TABLES = ("nodes", "edges", "tokens", "checks", "examples")
SAMPLES = Path(__file__).parents[2] / "formats" / "circuits"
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
    headline, flows, route, previous, induction, checks = repeat.sentences()
    assert headline.startswith('After "abcab", wired-2l gives "c" a lead of 10.00 logits over "a"')
    assert flows.startswith('Of the tokens, the largest flow is from "c" (+')
    assert route.startswith(
        'The widest route is "c" → L1H0 → the logits, whose smallest flow is +9'
    )
    assert "L0H0" in previous and "previous token" in previous and "key of L1H0" in previous
    assert 'gives 100% of its attention to "c", steered by L0H0 in its key' in induction
    assert f"it is {repeat.checks['value'][1]:.2f}; without 2 like them" in checks
    assert repeat._repr_html_().count("<li>") == len(repeat.sentences()) - 1


def test_a_head_that_rests_on_the_bos_is_said_to(wired):
    wired.blocks[1].attn.W_Q.data *= 0.12
    why, patterns = cp.explain_prediction(wired, "abcab", "c"), cp.Patterns("L1H0")
    cp.run(wired, "abcab", patterns)
    head = why.nodes.query("label == 'L1H0' and position == 5").iloc[0]
    assert head.bos_attention == pytest.approx(float(patterns.matrix("L1H0")[-1, 0]), abs=1e-4)
    for bos, own, told in ((0.94, 0.06, False), (0.7, 0.3, True)):
        why.nodes.loc[head.name, ["bos_attention", "attention"]] = bos, own
        (said,) = (each for each in why.sentences() if each.startswith("Head L1H0"))
        assert f"rests on the BOS, with {bos:.0%}" in said and (f"{own:.0%}" in said) == told


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox"])
def test_every_flow_and_steering_that_is_told_is_a_large_row_of_the_edges(family):
    why = cp.explain_prediction(tiny(family), [0, 3, 4, 5, 6, 7], max_nodes=24)
    heads = why.nodes.set_index(["label", "position"])
    for edge in why.edges[why.edges["steers"]].itertuples():
        head = heads.loc[edge.target, edge.target_position]
        assert edge.weight >= 0.2 and head.attention >= 1.5 / (edge.target_position + 1)
        assert edge.source_position == {"key": head.attends_to, "query": head.name[1]}[edge.kind]
    told = 0
    for sentence in why.sentences():
        own = why.edges[why.edges["source"] == sentence.split()[1]]
        for flow, target in re.findall(r"sends a flow of (\S+) to (?:the )?(\w+)", sentence):
            assert float(flow) in own["weight"][own["target"] == target].round(2).tolist()
            assert float(flow) >= 0.05 * max(abs(why.value), 1) - 0.005
            told += 1
        for kind, target in re.findall(r"steers the (\w+) of (\w+)", sentence):
            assert own["steers"][(own["kind"] == kind) & (own["target"] == target)].any()
    assert told


@pytest.mark.parametrize("prompt", ["It’s John’s dog", "日本語の日日本"])
def test_the_prompt_is_quoted_as_typed_and_a_lone_byte_by_its_value(wired, prompt):
    first_byte = wired.tokenizer("日")["input_ids"][0]
    why = cp.explain_prediction(wired, prompt, first_byte, max_nodes=3)
    assert why.sentences()[0].startswith(f'After "{prompt}", wired-2l gives "<0xE6>"')
    assert "\ufffd" not in str(why) + "".join(why.nodes["promotes"].sum())
    assert "".join(_pieces(why.tokens)[1:]) == prompt  # As for a file of the first version.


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
    with pytest.raises(cp.InputError, match="only for a task's circuit"):
        cp.export(repeat, tmp_path / "why.json", format="mib")


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_version_still_opens(repeat, version):
    stored = cp.read_circuit(SAMPLES / f"prediction_v{version}.json")
    assert str(stored) == str(repeat)
    assert stored.edges.query("steers")["source"].tolist() == ["embed", "L0H0"]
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


def test_with_no_bos_the_first_token_is_measured_from_the_first_positions_own_mean():
    model, ids, reference = tiny("gpt2"), torch.tensor([3, 4]), random_ids(3, 9, high=30, seed=1)
    model.transformer.wpe.weight.data[0] *= 3  # As in real models, whatever token is there.
    why = cp.explain_prediction(model, ids, reference=reference, max_nodes=20)
    plain = PlainHooks(model, reference)
    assert (why.nodes["position"] == 0).any() and why.nodes["bos_attention"].max() == 0
    for node in why.nodes.itertuples():
        without = value_of(plain.logits(ids, [(node.label, node.position)]), why)
        assert node.effect == pytest.approx(why.value - without, abs=2e-4)
    assert_sums(why)


def test_a_prediction_that_no_node_changes_has_none(wired, tmp_path):
    wired.W_U.data.zero_()
    why = cp.explain_prediction(wired, "ab", "c")
    assert why.nodes.empty and why.value == 0 and "lead of 0.00" in str(why)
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


def test_a_space_on_the_wrong_side_is_refused_with_the_mended_text():
    for prompt, options, mended in (
        ("if value ", {}, "Write 'if value'"),
        ("if value ", {"token": " is"}, "'if value', followed by ' is'"),
        ("if value", {"token": " is", "against": "in"}, "against 'in' has no leading space"),
    ):
        with pytest.raises(cp.InputError, match=mended):
            cp.explain_prediction("toy-2l", prompt, **options)
    assert cp.explain_prediction("toy-2l", "f(", "x", max_nodes=1).token == "x"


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
