"""The hub's attention-only toys, as folders that TransformerLens's own loader opens too."""

import json
import re
from importlib.metadata import version

import huggingface_hub
import pytest
import torch
import transformer_lens
from builders import random_ids, toy_parts

import circuit_probe as cp

if int(version("transformer-lens").split(".")[0]) < 4:
    from transformer_lens.loading_from_pretrained import MODEL_ALIASES

    def their_model(repository):
        cache = huggingface_hub.constants.HF_HUB_CACHE
        return transformer_lens.HookedTransformer.from_pretrained_no_processing(
            repository, cache_dir=cache
        )
else:
    from transformer_lens.model_bridge.sources.tl_legacy import boot as their_model
    from transformer_lens.supported_models import MODEL_ALIASES

REPOSITORIES = [name for name in MODEL_ALIASES if "attn" in name.lower()]


def publish(folder, repository):
    """Every field and tensor that the loaders read, and no unembedding bias."""
    n_layers = int(re.search(r"(\d)l", repository.lower())[1])
    shortformer = "C4" not in repository
    sizes = {"n_heads": 4, "d_mlp": 64, "act_fn": "solu_ln", "attn_only": True}
    state, config = toy_parts(n_layers, **sizes, tokenizer_name=None, final_rms=False)
    del state["unembed.b_U"], config["positional_embedding_type"]
    if repository.startswith("NeelNanda"):
        config["normalization"] = config.pop("normalization_type")
    for layer in range(n_layers):
        state[f"blocks.{layer}.attn.mask"] = torch.ones(64, 64).tril().bool()
        state[f"blocks.{layer}.attn.IGNORE"] = torch.tensor(-1e5)
    folder.mkdir(parents=True)
    torch.save(state, folder / "model_final.pth")
    torch.save({}, folder / "model_init.pth")
    (folder / "config.json").write_text(json.dumps(config | {"shortformer_pos": shortformer}))
    return folder


def test_transformer_lens_lists_six_attention_only_toys():
    assert len(REPOSITORIES) == 6


@pytest.mark.parametrize("repository", REPOSITORIES)
def test_each_name_gives_the_logits_of_transformer_lens(repository, hub_cache, monkeypatch):
    folder, tokens = publish(hub_cache(repository), repository), random_ids(2, 12)
    with monkeypatch.context() as patch:
        patch.setattr(
            huggingface_hub.HfApi, "list_repo_files", lambda *_, **__: ["model_final.pth"]
        )
        expected = their_model(repository)(tokens).cpu()
    for name in (repository, *MODEL_ALIASES[repository], folder):
        torch.testing.assert_close(cp.load(name)(tokens), expected, atol=1e-4, rtol=1e-4)


def test_a_published_config_is_read_only_as_far_as_transformer_lens_reads_it(hub_cache):
    name = "NeelNanda/Attn_Only_2L512W_C4_Code"
    folder = publish(hub_cache(name), name)
    expected, config = cp.load(folder).cfg.to_dict(), folder / "config.json"
    unread = {"log_window": 50, "normalization_type": "LNPre", "final_rms": None}
    config.write_text(json.dumps(json.loads(config.read_text()) | unread))
    assert cp.load(name).cfg.to_dict() == expected | {"model_name": name}
