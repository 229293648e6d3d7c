"""The memory that gradients add on a Llama in bfloat16. It runs on a GPU if there is one."""

from __future__ import annotations

from functools import partial

import torch
import transformers

import circuit_probe as cp
from benchmarks.support.harness import Work, judge, memory

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 12}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
ANALYSES = {"patch": partial(cp.patch, method="gradient"), "score_edges": cp.score_edges}


def big_models() -> None:
    print("A random Llama of 12 layers and width 2,048 in bfloat16, with 8 pairs of 15 tokens")
    weights = sum(weight.nbytes for weight in _llama("meta").parameters())
    added = {
        name: _on_gpu(name) if torch.cuda.is_available() else memory(work, name).added * 1e9
        for name in ANALYSES
    }
    judge("one gradient: memory added, over the weights", added["patch"] / weights, at_most=0.4)
    print(f"  score_edges, which keeps several steps': {added['score_edges'] / weights:.3g}")


def work(analysis: str, device: str = "cpu") -> Work:
    model = _llama("meta").to_empty(device=device)
    torch.manual_seed(0)
    drawn = (torch.randn(2**25) / 50).bfloat16()  # Drawing every weight anew takes far longer.
    for weight in model.parameters():
        start = int(torch.randint(2**24, ()))
        weight.data.view(-1)[:] = drawn[start : start + weight.numel()] + (weight.ndim == 1)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    clean = torch.randint(1, 200, (8, 15))
    corrupt = clean.clone()
    corrupt[:, [2, 10]] += 1
    task = cp.Task(clean.tolist(), corrupt.tolist(), list(range(8)), list(range(8, 16)))
    return partial(ANALYSES[analysis], model, task)


def _llama(device: str) -> torch.nn.Module:
    config = transformers.LlamaConfig(**SIZES, **HEADS, vocab_size=256)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _on_gpu(analysis: str) -> int:
    run = work(analysis, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before
