import json
import pickle
from pathlib import Path

import pandas as pd
import pytest
import torch
from builders import letters, random_ids, random_toy, tiny
from chat_templates import chat, chat_model
from transformers import GenerationConfig

import circuit_probe as cp
from circuit_probe.analyses.recording import activation_folder, record

PROMPTS = [random_ids(n, seed=n).tolist() for n in (4, 9, 3, 9, 6, 5, 8)]
AT = ["L1", "L0H2"]


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(record, "SHARD_BYTES", 800)


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found.index, expected.index)
    assert found.places == expected.places
    for place in expected.places:
        torch.testing.assert_close(found[place], expected[place], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        (None, [[0, 1, 2, 3], [0, 1, 2]]),
        (-1, [[3], [2]]),
        ([2, 0, -1], [[0, 2, 3], [0, 2]]),
        ("b", [[2], [0]]),
        (["a b", "d"], [[2], [2]]),
        ("end", [[3], [2]]),
        ({0, 1}, [[0, 1], [0, 1]]),
        ([[2], []], [[2], []]),
        (cp.Span(["a b", "e d"]), [[1, 2], [1, 2]]),
    ],
)
@torch.no_grad()
def test_rows_are_the_chosen_real_tokens_in_the_prompts_order(positions, expected):
    model, ids = random_toy(), [[2, 1, 2, 3], [2, 5, 4]]
    found = cp.record(model, ["b a b c", "b e d"], "L1", positions=positions, tokenizer=letters())
    rows = [(i, at, " abcde"[ids[i][at]], ids[i][at]) for i in range(2) for at in expected[i]]
    assert [(i, at, t.strip(), n) for i, at, t, n in found.index.itertuples(index=False)] == rows
    streams = [model(torch.tensor([each]), stop_at_layer=1)[0] for each in ids]
    torch.testing.assert_close(found["l1"], torch.stack([streams[i][at] for i, at, *_ in rows]))


def test_the_model_stops_at_the_last_place():
    model, calls = tiny("gpt2"), []
    cp.record(model, PROMPTS, "L1")
    model.transformer.h[1].mlp.register_forward_hook(lambda *_: calls.append(1))
    cp.record(model, PROMPTS, "L1")
    assert not calls


@pytest.mark.parametrize("cache", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
def test_the_pass_sees_each_step_of_generate_once(cache):
    model, at = tiny("mistral"), ["L1", "L0N", "L1H1.k", "final"]
    tokens, seen = torch.tensor([[0, 0, 0, 1, 2], [3, 4, 5, 6, 7]]), cp.Activations(at)
    options = {"attention_mask": (tokens != 0).long(), "max_new_tokens": 5, "eos_token_id": None}
    with cp.attach(model, seen):
        texts = model.generate(tokens, pad_token_id=0, **options, **cache)[:, :-1]
    assert_same(seen, cp.record(model, [texts[0, 3:], texts[1]], at))
    with pytest.raises(cp.InputError, match="Beam"), cp.attach(model, cp.Activations("L1")):
        model.generate(tokens, num_beams=2, pad_token_id=0, **options)


def test_the_pass_numbers_prompts_on_from_one_run_to_the_next_beside_other_passes():
    model, seen, scores = random_toy(), cp.Activations(AT), cp.HeadScores()
    cp.run(model, PROMPTS[:4], seen, scores)
    with cp.attach(model, seen, scores):
        for prompt in PROMPTS[4:]:
            model(torch.tensor([prompt]))
    assert_same(seen, cp.record(model, PROMPTS, AT))
    assert scores.table(by_prompt=True)["prompt_index"].nunique() == len(PROMPTS)


@pytest.mark.parametrize("crash_after", [0, 2])
def test_the_same_call_finishes_a_folder_after_a_crash(
    tmp_path, small_shards, monkeypatch, crash_after
):
    model, add, added = random_toy(), activation_folder.ActivationFolder.write, []

    def crashing(folder, *arguments):
        added.append(len(folder.shards))
        if len(added) == crash_after + 1:
            raise KeyboardInterrupt
        add(folder, *arguments)

    monkeypatch.setattr(activation_folder.ActivationFolder, "write", crashing)
    with pytest.raises(KeyboardInterrupt):
        cp.record(model, iter(PROMPTS), AT, out=tmp_path)
    with pytest.raises(cp.InputError, match="is unfinished.*unfinished=True"):
        cp.read_activations(tmp_path)
    part = cp.read_activations(tmp_path, unfinished=True)
    assert part.index["prompt_index"].nunique() == 2 * crash_after
    expected = cp.record(model, PROMPTS, AT)
    assert_same(cp.record(model, iter(PROMPTS), AT, out=tmp_path), expected)
    assert_same(cp.record(model, PROMPTS, AT, out=tmp_path), expected)
    assert added == sorted([0, 1, 2, 3, crash_after])
    parts = list(cp.read_activations(tmp_path).batches("L1"))
    torch.testing.assert_close(torch.cat([rows for _, rows in parts]), expected["L1"])
    assert len(parts) == 4 and len(pd.read_parquet(tmp_path / "index")) == len(expected.index)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompts": PROMPTS[::-1]}, "its prompts differ"),
        ({"prompts": PROMPTS[:4]}, "it has more prompts"),
        ({"at": "L1"}, "at=.*L0H2"),
        ({"positions": -1}, "positions=None"),
        ({"model": random_toy(seed=1)}, "weights_checksum="),
    ],
)
def test_a_folder_is_never_mixed_with_another_recording(tmp_path, small_shards, change, message):
    call = {"model": random_toy(), "prompts": PROMPTS, "at": AT, "out": tmp_path}
    expected = cp.record(**call)["L1"]
    with pytest.raises(cp.InputError, match=message):
        cp.record(**call | change)
    assert cp.read_activations(tmp_path)["L1"].equal(expected)


def test_a_damaged_or_newer_folder_is_refused(tmp_path):
    cp.record(random_toy(), PROMPTS, "L1", out=tmp_path)
    shard, manifest = tmp_path / "shards/00000.safetensors", tmp_path / "activations.json"
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    with pytest.raises(cp.InputError, match="is damaged"):
        cp.read_activations(tmp_path)["L1"]
    shard.unlink()
    with pytest.raises(cp.InputError, match="Cannot read.*00000"):
        cp.read_activations(tmp_path)["L1"]
    whole = json.loads(manifest.read_text())
    for damage in ({"shards": [{}]}, {"shards": [3]}, {"widths": {}}, {"attrs": {}}, {"shards": 1}):
        manifest.write_text(json.dumps(whole | damage))
        with pytest.raises(cp.InputError, match="activations.json is damaged"):
            cp.read_activations(tmp_path)
    manifest.write_text(json.dumps(whole | {"format_version": 3}))
    with pytest.raises(cp.InputError, match="version 3"):
        cp.read_activations(tmp_path)
    with pytest.raises(cp.InputError, match="not a recording"):
        cp.read_activations(tmp_path / "index")


def test_a_lost_shard_is_written_again_and_a_swapped_index_or_a_new_hook_is_noticed(
    tmp_path, small_shards
):
    model = random_toy()
    with pytest.raises(cp.InputError, match="no position 9"):
        cp.record(model, iter(PROMPTS), AT, positions=9, out=tmp_path)
    cp.record(model, PROMPTS, AT, out=tmp_path)
    (tmp_path / "index/00001.parquet").replace(tmp_path / "index/00002.parquet")
    with pytest.raises(cp.InputError, match="00002.parquet is damaged"):
        _ = cp.record(model, PROMPTS, AT, out=tmp_path).index
    (tmp_path / "index/00002.parquet").unlink()
    assert_same(cp.record(model, PROMPTS, AT, out=tmp_path), cp.record(model, PROMPTS, AT))
    model.add_hook("hook_embed", lambda x, hook: 2 * x)
    with pytest.raises(cp.InputError, match="this model gives another L1"):
        cp.record(model, PROMPTS, AT, out=tmp_path)


@pytest.mark.parametrize("guesses", [None, 3])
def test_padding_after_a_text_has_ended_and_rejected_guesses_are_not_rows(guesses):
    model, seen = tiny("llama"), cp.Activations("L1")
    tokens = torch.tensor([[1, 2, 3, 1, 2, 3, 1], [4, 5, 6, 7, 4, 5, 6]][: 1 if guesses else 2])
    options = {"max_new_tokens": 12, "pad_token_id": 0, "prompt_lookup_num_tokens": guesses}
    free = model.generate(tokens, eos_token_id=None, **options)
    end = int(free[0, 10])
    with cp.attach(model, seen):
        model.generate(tokens, eos_token_id=end, **options)
    texts = [row[: [*row[7:], end].index(end) + 7][:18] for row in free.tolist()]
    assert_same(seen, cp.record(model, texts, "L1"))


@pytest.mark.parametrize("form", ["merged", "keyword", "position", "stop_strings"])
def test_generate_is_followed_by_the_settings_that_transformers_uses(form):
    model, seen = chat_model(), cp.Activations("L1")
    tokens = torch.tensor([[309, 310, 311], [300, 301, 302]])
    free = model.generate(tokens, max_new_tokens=6).tolist()

    def generate(**settings):
        config = GenerationConfig(max_new_tokens=6)
        (model.generation_config if form == "merged" else config).update(**settings)
        if form == "position":
            return model.generate(tokens, config, tokenizer=model.tokenizer)
        return model.generate(tokens, generation_config=config, tokenizer=model.tokenizer)

    ending = {"eos_token_id": free[0][5]}
    if form == "stop_strings":
        ending = {"stop_strings": model.tokenizer.decode(free[0][5])}
    with cp.attach(model, seen):
        texts = generate(**ending)
    assert texts[0, 6:].tolist() == [model.tokenizer.pad_token_id] * 3
    assert_same(seen, cp.record(model, [free[0][:5], free[1][:-1]], "L1"))
    with pytest.raises(cp.InputError, match="Beam"), cp.attach(model, cp.Activations("L1")):
        generate(num_beams=2)


def test_a_folder_made_under_the_users_code_is_checked_row_by_row(tmp_path, small_shards):
    model = random_toy()

    def recorded(scale):
        edit = cp.Edit("L0", apply=lambda x: x * (scale if len(x) == 3 else 1))
        with cp.edited(model, edit):
            return cp.record(model, PROMPTS, "L1", out=tmp_path)["L1"]

    assert recorded(2).equal(recorded(2))
    with pytest.raises(cp.InputError, match="gives another L1, from prompt 2 on"):
        recorded(3)


def test_a_folder_takes_each_prompts_own_positions(tmp_path, small_shards):
    model, own = random_toy(), [[0], range(9), [], [], [-1], [], []]
    found = cp.record(model, PROMPTS, AT, positions=own, out=tmp_path)
    assert_same(found, cp.record(model, PROMPTS, AT, positions=own))
    assert found.index["position"].tolist() == [0, *range(9), 5]


def test_activations_can_be_pickled(tmp_path):
    for out in (None, tmp_path):
        found = cp.record("wired-2l", ["abc", "d"], "L1", out=out)
        assert_same(pickle.loads(pickle.dumps(found)), found)


def test_folders_of_each_version_open(wired):
    samples = Path(__file__).parents[2] / "formats/activations"
    stored = cp.read_activations(samples / "v1")
    assert stored.index["token"].tolist()[1:4] == ["a", "b", "a"]
    assert_same(stored, cp.record(wired, ["aba", "c"], ["L0H0", "L1H0.k"]))
    stored = cp.read_activations(samples / "v2")
    assert stored.index["role"].tolist() == ["user", "user", "template", "assistant"]
    torch.testing.assert_close(
        stored["L0H0"], cp.record(wired, "ab:c", "L0H0", prepend_bos=False)["L0H0"]
    )


def test_bad_input_is_refused_before_the_model_is_run(tmp_path, monkeypatch):
    model = random_toy()
    cp.record(model, PROMPTS, "L1")
    model.embed.register_forward_hook(lambda *_: pytest.fail("It was run."))
    for out in (None, tmp_path / "new"):
        with pytest.raises(cp.InputError, match="Prompt 2 has 3 tokens, so it has no position 3"):
            cp.record(model, PROMPTS, "L1", positions=3, out=out)
        with pytest.raises(cp.InputError, match="Prompt 1"):
            cp.record(model, ["a b", "c"], "L1", positions="a", tokenizer=letters(), out=out)
        with pytest.raises(cp.InputError, match="two ways"):
            cp.record(model, PROMPTS, "L1", positions=[len(p) - 1 for p in PROMPTS], out=out)
    with pytest.raises(cp.InputError, match="out is empty"):
        cp.record(model, PROMPTS, "L1", out="")
    with pytest.raises(cp.InputError, match="44 rows of 16 numbers.*max_bytes"):
        cp.run(model, PROMPTS, cp.Activations("L1", max_bytes=1000))
    (tmp_path / "notes.txt").touch()
    with pytest.raises(cp.InputError, match="holds other files"):
        cp.record(model, PROMPTS, "L1", out=tmp_path)
    full = activation_folder.shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(activation_folder.shutil, "disk_usage", lambda path: full)
    with pytest.raises(cp.InputError, match="the disk of"):
        cp.record(model, PROMPTS, "L1", out=tmp_path / "new")
    with pytest.raises(cp.InputError, match="L0 was not recorded: there is L1"):
        cp.Activations("L1")["L0"]


@pytest.mark.parametrize("form", ["memory", "folder", "streamed"])
def test_a_chat_has_roles_and_the_ids_that_a_loss_reads(form, tmp_path):
    model, chats = chat_model("qwen3"), [chat("Yes", "No"), chat("cat dog", system="one")]
    options = {"chat_template_kwargs": {"enable_thinking": False}}

    def index(name, **more):
        given = iter(chats) if form == "streamed" else chats
        out = None if form == "memory" else tmp_path / name
        return cp.record(model, given, "L1", out=out, **more, **options).index

    whole, losses = index("whole"), cp.token_losses(model, chats, **options)
    assert whole.query("position > 0")["token_id"].tolist() == losses["next_token_id"].tolist()
    assert whole.query("position > 0")["role"].tolist() == losses["role"].tolist()
    said = whole.groupby("role")["token"].agg("".join)
    assert said[["system", "user", "assistant"]].tolist() == ["one", "Yescat dog", "No"]
    assert said["template"].count("</think>") == 2
    user = whole.query("role == 'user'").reset_index(drop=True)
    pd.testing.assert_frame_equal(index("user", positions="user"), user)


def test_positions_that_would_be_misread_are_refused():
    for given in ({0: 3, 1: 2}, b"cat", {" cat", " dog"}):
        with pytest.raises(cp.InputError, match="positions? is"):
            cp.Activations("L1", positions=given)
    model, seen = random_toy(), cp.Activations("L1", positions=9)
    with pytest.raises(cp.InputError, match="reaches no token"), cp.attach(model, seen):
        model(random_ids(1, 4))


def test_activations_can_be_asked_what_they_hold():
    found = cp.Activations(AT)
    assert list(found) == AT and "L1" in found and "L0" not in found and found.attrs == {}


def test_a_shard_that_cannot_be_written_is_named(tmp_path):
    resource, model = pytest.importorskip("resource"), random_toy()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"Cannot write .*00000\.safetensors"):
            cp.record(model, random_ids(20, 30), "L1", out=tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
