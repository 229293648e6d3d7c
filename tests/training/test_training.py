import inspect
import json
import textwrap

import pytest
import torch
from processes import running, wait_for

import circuit_probe as cp
from circuit_probe.training.corpus import read_corpus

SMALL = {"d_model": 32, "n_heads": 2, "d_head": 8, "n_ctx": 32, "vocab_size": 300}


@pytest.fixture
def corpus(tmp_path):
    folder = tmp_path / "corpus"
    folder.mkdir()
    for module in (json, json.decoder, json.encoder, json.scanner, textwrap):
        (folder / f"{module.__name__}.txt").write_text(inspect.getsource(module))
    return folder


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(tmp_path, corpus):
    options = SMALL | {"steps": 300, "checkpoint_every": 50, "corpus": corpus, "device": "cpu"}
    state = torch.get_rng_state()
    whole = cp.train(tmp_path / "whole", **options)
    assert torch.equal(torch.get_rng_state(), state)
    log = cp.read_table(tmp_path / "whole" / "log.csv")
    assert list(log) == ["step", "loss", "previous_token", "induction", "in_context_score"]
    assert log["loss"].iloc[-1] < log["loss"].iloc[0] - 0.5

    broken = tmp_path / "broken"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with running("circuit_probe", "train", "--out", broken, *flags):
        wait_for((broken / "checkpoints" / "step_100.safetensors").exists)
    assert not (broken / "model.safetensors").exists()
    early = broken / "checkpoints" / "step_50.safetensors"
    written = early.stat().st_mtime_ns
    resumed = cp.train(broken, **options)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert cp.read_table(broken / "log.csv").equals(log) and early.stat().st_mtime_ns == written
    score = cp.score_heads(cp.load(broken, step=100))["induction"].max()
    assert score == pytest.approx(log.set_index("step").loc[100, "induction"], abs=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"n_layers": 0},
        {"normalization_type": "RMS", "positional_embedding_type": "rotary"},
        {"normalization_type": None, "positional_embedding_type": "standard"},
    ],
)
def test_other_architectures_train_from_one_file(tmp_path, corpus, options):
    model = cp.train(tmp_path / "run", corpus=corpus / "textwrap.txt", steps=30, **SMALL, **options)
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
    with pytest.raises(cp.InputError, match="another run.*seed=0, not 1"):
        cp.train(tmp_path / "run", corpus=corpus, steps=1, seed=1, **SMALL)
    with pytest.raises(cp.InputError, match="another corpus"):
        cp.train(tmp_path / "run", corpus=corpus / "json.txt", steps=1, **SMALL)
    with pytest.raises(cp.InputError, match="not empty"):
        cp.train(tmp_path, corpus=corpus, steps=1, **SMALL)
    assert torch.equal(cp.train(tmp_path / "run", corpus=corpus, steps=1, **SMALL).W_E, first.W_E)


def test_a_corpus_that_is_mostly_one_file_holds_out_its_end(tmp_path):
    (tmp_path / "README").write_text("About")
    (tmp_path / "book.txt").write_text("a" * 950 + "z" * 50)
    found = read_corpus(tmp_path, tmp_path / "run")
    assert (found.training, found.held_out) == (["a" * 950], ["About", "z" * 50])
