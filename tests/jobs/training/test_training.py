import inspect
import json
import shutil
import textwrap

import pytest
import torch
from processes import running, wait_for

import circuit_probe as cp
from circuit_probe.jobs.training import loop
from circuit_probe.jobs.training.corpus import read_corpus

SMALL = {"d_model": 32, "n_heads": 2, "d_head": 8, "n_ctx": 32, "vocab_size": 300}


@pytest.fixture
def corpus(tmp_path):
    folder = tmp_path / "corpus"
    folder.mkdir()
    for module in (json, json.decoder, json.encoder, json.scanner, textwrap):
        (folder / f"{module.__name__}.txt").write_text(inspect.getsource(module))
    return folder


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(tmp_path, corpus):
    options = SMALL | {"steps": 120, "checkpoint_every": 20, "corpus": corpus, "device": "cpu"}
    state = torch.get_rng_state()
    whole = cp.train(tmp_path / "whole", **options)
    assert torch.equal(torch.get_rng_state(), state)
    log = cp.read_table(tmp_path / "whole" / "log.csv")
    assert list(log) == ["step", "loss", "previous_token", "induction", "in_context_score"]
    assert log["loss"].iloc[-1] < log["loss"].iloc[0] - 0.5

    broken = tmp_path / "broken"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with running("train", "--out", broken, *flags):
        wait_for((broken / "checkpoints" / "step_40.safetensors").exists)
    assert not (broken / "model.safetensors").exists()
    early = broken / "checkpoints" / "step_20.safetensors"
    written = early.stat().st_mtime_ns
    resumed = cp.train(broken, **options)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert cp.read_table(broken / "log.csv").equals(log) and early.stat().st_mtime_ns == written
    score = cp.score_heads(cp.load(broken, step=40))["induction"].max()
    assert score == pytest.approx(log.set_index("step").loc[40, "induction"], abs=1e-6)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A folder with a run that was stopped after step 4 of 6, and the same run unbroken."""
    folder = tmp_path_factory.mktemp("runs")
    (folder / "text").write_text(inspect.getsource(json.scanner))
    options = SMALL | {"steps": 6, "checkpoint_every": 2, "corpus": folder / "text"}
    cp.train(folder / "whole", **options)

    def take_step(model, optimizer, tokens, step, settings, take=loop.take_step):
        if step == 5:
            raise KeyboardInterrupt
        take(model, optimizer, tokens, step, settings)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "take_step", take_step)
        cp.train(folder / "stopped", **options)
    return folder, options


@pytest.mark.parametrize(
    "edit",
    [
        lambda lines: [lines[0], *reversed(lines[1:])],
        lambda lines: [*lines[:2], lines[1]],
        lambda lines: [line.replace(",", ";") for line in lines],
        lambda lines: [],
    ],
    ids=["sorted", "cut", "semicolons", "emptied"],
)
def test_an_edited_log_changes_nothing_in_a_resumed_run(tmp_path, stopped, edit):
    folder, options = stopped
    run = shutil.copytree(folder / "stopped", tmp_path / "run")
    (run / "log.csv").write_text("\n".join(edit((run / "log.csv").read_text().splitlines())))
    cp.train(run, **options)
    for name in ("model.safetensors", "log.csv"):
        assert (run / name).read_bytes() == (folder / "whole" / name).read_bytes()


@pytest.mark.parametrize("name", ["resume.safetensors", "checkpoints/step_4.safetensors"])
def test_a_run_is_not_resumed_from_a_changed_file(tmp_path, stopped, name):
    folder, options = stopped
    run = shutil.copytree(folder / "stopped", tmp_path / "run")
    data = (run / name).read_bytes()
    (run / name).write_bytes(data[:-2] + bytes([data[-2] ^ 1, data[-1]]))
    with pytest.raises(cp.InputError, match="has changed.*delete"):
        cp.train(run, **options)
    (run / "resume.safetensors").unlink()
    assert torch.equal(cp.train(run, **options).W_U, cp.load(folder / "whole").W_U)


def test_a_size_that_cannot_be_allocated_leaves_the_folder_free(tmp_path, stopped, monkeypatch):
    folder, options = stopped
    with pytest.raises(cp.InputError, match="does not fit in memory"):
        cp.train(tmp_path / "run", **options, batch_size=10**13)
    assert not (tmp_path / "run").exists()
    with monkeypatch.context() as patch, pytest.raises(cp.InputError, match="Lower batch_size"):
        patch.setattr(loop, "take_step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        cp.train(tmp_path / "run", **options | {"d_model": 64})
    assert torch.equal(cp.train(tmp_path / "run", **options).W_U, cp.load(folder / "whole").W_U)


@pytest.mark.parametrize(
    "options",
    [
        {"n_layers": 0},
        {"normalization_type": "RMS", "positional_embedding_type": "rotary"},
        {"normalization_type": None, "positional_embedding_type": "standard"},
    ],
)
def test_other_architectures_train_from_one_file(tmp_path, corpus, options):
    short = {"steps": 30, "checkpoint_every": 30}
    model = cp.train(tmp_path / "run", corpus=corpus / "textwrap.txt", **short, **SMALL, **options)
    assert options.items() <= model.cfg.to_dict().items()
    loss = cp.read_table(tmp_path / "run" / "log.csv")["loss"]
    assert loss.iloc[-1] < loss.iloc[0]


def test_whole_files_are_held_out_and_their_copies_not_trained_on(tmp_path, corpus):
    texts = {path.read_text() for path in corpus.iterdir()}
    for path in list(corpus.iterdir()):
        path.with_suffix(".copy").write_bytes(
            path.read_text().replace("\n", "\r\n").encode("utf-16")
        )
    (corpus / "picture.png").write_bytes(b"\x89PNG\0\x81\xff")
    with pytest.warns(UserWarning, match="picture.png"):
        found = read_corpus(corpus, tmp_path / "run")
    assert found.held_out and sorted(found.training + found.held_out) == sorted(texts)


def test_a_corpus_with_text_that_is_not_unicode_is_refused(tmp_path, corpus):
    (corpus / "old.txt").write_bytes("Привет".encode("cp1251"))
    with pytest.raises(cp.InputError, match="old.txt is not Unicode"):
        read_corpus(corpus, tmp_path / "run")


def test_the_default_corpus_is_the_standard_library(tmp_path):
    found = read_corpus(None, tmp_path)
    assert inspect.getsource(textwrap) in found.training + found.held_out


@pytest.mark.parametrize(
    ("text", "message"), [(None, "not exist"), (" \n", "empty"), ("abc", "small")]
)
def test_a_bad_corpus_is_named_and_nothing_is_written(tmp_path, text, message):
    if text is not None:
        (tmp_path / "c.txt").write_text(text)
    with pytest.raises(cp.InputError, match=message):
        cp.train(tmp_path / "run", corpus=tmp_path / "c.txt")
    assert not (tmp_path / "run").exists()


def test_another_runs_folder_is_never_overwritten(tmp_path, corpus):
    first = cp.train(tmp_path / "run", corpus=corpus, steps=1, **SMALL)
    with pytest.raises(cp.InputError, match="another training run.*seed=0, not 1"):
        cp.train(tmp_path / "run", corpus=corpus, steps=1, seed=1, **SMALL)
    with pytest.raises(cp.InputError, match="another corpus"):
        cp.train(tmp_path / "run", corpus=corpus / "json.txt", steps=1, **SMALL)
    with pytest.raises(cp.InputError, match="holds other files"):
        cp.train(tmp_path, corpus=corpus, steps=1, **SMALL)
    assert torch.equal(cp.train(tmp_path / "run", corpus=corpus, steps=1, **SMALL).W_E, first.W_E)


def test_a_corpus_that_is_mostly_one_file_holds_out_its_end(tmp_path):
    (tmp_path / "README").write_text("About")
    (tmp_path / "book.txt").write_text("a" * 950 + "z" * 50)
    found = read_corpus(tmp_path, tmp_path / "run")
    assert (found.training, found.held_out) == (["a" * 950], ["About", "z" * 50])
