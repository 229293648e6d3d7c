"""`cp.train`: a tokenizer and an attention-only model, from text."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from circuit_probe.analyses.attribution.token_losses import in_context_score
from circuit_probe.analyses.heads.scoring import score_heads
from circuit_probe.errors import InputError, check_integer, first_line, known_options
from circuit_probe.inputs.files.atomic import PathLike, user_path
from circuit_probe.inputs.files.export import export
from circuit_probe.jobs.training.corpus import read_corpus
from circuit_probe.jobs.training.data import TrainingData
from circuit_probe.jobs.training.folder import SAMPLE, RunFolder
from circuit_probe.jobs.training.recipe import Settings, initialize, make_optimizer, take_step
from circuit_probe.models.hooks.device_memory import is_out_of_memory
from circuit_probe.models.loading.opening import load, parse_device
from circuit_probe.models.loading.saved import write_folder
from circuit_probe.models.toys.byte_pairs import train_tokenizer
from circuit_probe.models.toys.transformer import AttentionOnlyTransformer
from circuit_probe.progress import Bar, never_silent


@known_options
@never_silent("train")
def train(
    out: PathLike,
    *,
    n_layers: int = 2,
    corpus: PathLike | None = None,
    steps: int = 4000,
    seed: int = 0,
    d_model: int = 128,
    n_heads: int = 8,
    d_head: int = 32,
    n_ctx: int = 128,
    vocab_size: int = 2048,
    normalization_type: str | None = "LNPre",
    positional_embedding_type: str = "shortformer",
    repeat_share: float = 0.5,
    batch_size: int = 16,
    learning_rate: float = 4e-3,
    checkpoint_every: int | None = None,
    device: str | torch.device | None = None,
) -> AttentionOnlyTransformer:
    """Train a tokenizer and an attention-only model, like the bundled toys.

    If the run is stopped, the same call resumes it.

    Args:
        out: The folder for the model, its checkpoints and `log.csv`.
        n_layers: How many attention layers it has.
        corpus: A text file, or a folder of them. By default, Python's standard library.
        steps: How many steps of AdamW to take.
        seed: Fixes the starting weights and the batches.
        d_model: The width of the residual stream.
        n_heads: How many heads each layer has.
        d_head: The width of each head.
        n_ctx: The length of the context, in tokens.
        vocab_size: How many tokens the tokenizer learns.
        normalization_type: The norm: `"LNPre"`, `"LN"`, `"RMSPre"`, `"RMS"` or `None`.
        positional_embedding_type: The positions: `"shortformer"`, `"standard"` or `"rotary"`.
        repeat_share: The share of sequences that are given repeats, which makes induction heads
            form early. 0 is plain text.
        batch_size: How many sequences each step learns from.
        learning_rate: The highest rate. It warms up, and falls over the last third of the steps.
        checkpoint_every: Steps between checkpoints. By default a tenth of the run, at most 250.
        device: Where to train. By default a GPU, if there is one.

    Returns:
        The trained model.

    Example:
        >>> import json
        >>> sizes = {"d_model": 8, "n_heads": 1, "n_ctx": 24, "vocab_size": 257}
        >>> cp.train("run", corpus=json.scanner.__file__, steps=1, **sizes).cfg.n_layers
        2
    """
    if checkpoint_every is None:
        checkpoint_every = min(250, max(1, check_integer("steps", steps) // 10))
    arguments = locals()
    settings = Settings(**{each.name: arguments[each.name] for each in fields(Settings)})
    device = parse_device(device or "auto")
    folder = RunFolder(user_path(out))
    text = read_corpus(corpus, folder.path)
    folder.check_run(settings, text)
    if not folder.finished:
        tokenizer = train_tokenizer(text.training, vocab_size)
        data = TrainingData(text, tokenizer, settings)
        try:
            # Reserved and never touched, so a size that cannot fit fails at once.
            torch.empty(settings.least_bytes(len(tokenizer)), dtype=torch.uint8, device=device)
            model = AttentionOnlyTransformer(settings.model_config(len(tokenizer)), tokenizer)
            model.token_frequencies = data.frequencies
            initialize(model, seed)
            with folder.claimed(), torch.enable_grad():
                folder.begin(settings, text)
                _fit(model.to(device), data, settings, folder)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                "A training step of these sizes does not fit in memory. Lower batch_size, n_ctx or "
                f"d_model. ({first_line(error)})"
            ) from error
    return load(folder.path, device=device)


def _fit(
    model: AttentionOnlyTransformer, data: TrainingData, settings: Settings, folder: RunFolder
) -> None:
    optimizer, held_out = make_optimizer(model), data.held_out()
    log: list[dict[str, Any]] = []

    def checkpoint(step: int) -> None:
        log.append(_log_row(step, model, held_out))
        folder.checkpoint(step, model, optimizer, log)

    if (done := folder.resume(model, optimizer)) is None:
        write_folder(model, folder.path, weights=False)
        export(pd.DataFrame({"prompt": data.held_out_sample()}), folder.path / SAMPLE)
        checkpoint(done := 0)
    else:
        logged = folder.logged()
        for step in (*range(0, done, settings.checkpoint_every), done):
            if step in logged:
                log.append(logged[step])
            elif folder.weights(step).exists():  # A row that the log has lost is measured again.
                earlier = load(folder.path, step=step, device=model.W_E.device)
                log.append(_log_row(step, earlier, held_out))
    with Bar("Training", settings.steps) as bar:
        bar.advance(done)
        for step in range(done + 1, settings.steps + 1):
            take_step(model, optimizer, data.batch(step), step, settings)
            if step % settings.checkpoint_every == 0 or step == settings.steps:
                checkpoint(step)
            bar.advance()
    folder.finish(model, log)


@torch.no_grad()
def _log_row(
    step: int, model: AttentionOnlyTransformer, held_out: Int[Tensor, "window pos"]
) -> dict[str, Any]:
    scores = score_heads(model)
    losses = [model(part, "loss", loss_per_token=True).mean(1) for part in held_out.split(8)]
    unpadded = {"input_ids": held_out, "attention_mask": torch.ones_like(held_out)}
    return {
        "step": step,
        "loss": torch.cat(losses).mean().item(),
        "previous_token": scores["previous_token"].max(),
        "induction": scores["induction"].max(),
        "in_context_score": in_context_score(model, unpadded)["score"].item(),
    }
