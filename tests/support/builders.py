"""Small random models of every kind."""

import copy

import torch
import transformers
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

import circuit_probe as cp

NORMS = [None, "LN", "LNPre", "RMS", "RMSPre"]
POSITIONS = ["standard", "shortformer", "rotary"]
REAL_MODELS = ["gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"]
SCORES = ["previous_token", "duplicate_token", "induction"]


def toy_parts(n_layers=2, norm="LN", positions="standard", seed=0, **extra):
    """A classic state dict and its config, with no gain at 1 and no bias at 0."""
    config = {
        "n_layers": n_layers,
        "d_model": 16,
        "n_heads": 3,
        "d_head": 4,
        "n_ctx": 64,
        "d_vocab": 50,
        "normalization_type": norm,
        "positional_embedding_type": positions,
        **extra,
    }
    d, h, e, v = (config[name] for name in ("d_model", "n_heads", "d_head", "d_vocab"))
    shapes = {"embed.W_E": (v, d), "unembed.W_U": (d, v), "unembed.b_U": (v,)}
    if positions != "rotary":
        shapes["pos_embed.W_pos"] = (config["n_ctx"], d)
    for layer in range(n_layers):
        for kind in "QKV":
            shapes[f"blocks.{layer}.attn.W_{kind}"] = (h, d, e)
            shapes[f"blocks.{layer}.attn.b_{kind}"] = (h, e)
        shapes[f"blocks.{layer}.attn.W_O"] = (h, e, d)
        shapes[f"blocks.{layer}.attn.b_O"] = (d,)
    for name in ["ln_final", *(f"blocks.{layer}.ln1" for layer in range(n_layers))]:
        shapes |= {f"{name}.{part}": (d,) for part in {"LN": "wb", "RMS": "w"}.get(norm, "")}
    if extra.get("final_rms"):
        shapes.pop("ln_final.b", None)
    generator = torch.Generator().manual_seed(seed)
    state = {
        name: 0.35 * torch.randn(shape, generator=generator) + name.endswith(".w")
        for name, shape in shapes.items()
    }
    return state, config


def random_toy(*args, **kwargs):
    state, config = toy_parts(*args, **kwargs)
    return cp.load(state, config=config)


def toys(min_layers=0, max_layers=3):
    return st.builds(
        random_toy,
        st.integers(min_layers, max_layers),
        st.sampled_from(NORMS),
        st.sampled_from(POSITIONS),
        st.integers(0, 1000),
        final_rms=st.sampled_from([False, False, True]),
        bos_token_id=st.sampled_from([None, 0]),
    )


_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 48, "rotary_pct": 0.5},
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": 6},
    "qwen2": _GROUPED,
    "qwen3": {**_GROUPED, "head_dim": 16},
    "gemma2": {**_GROUPED, "head_dim": 8, "sliding_window": 6, "attn_logit_softcapping": 1.0},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "bloom": {},
    "gemma3_text": {**_GROUPED, "head_dim": 8, "sliding_window": 6},
    "phi": {**_GROUPED, "partial_rotary_factor": 0.5},
    "phi3": _GROUPED,
    "olmo2": _GROUPED,
    "gptj": {"rotary_dim": 4},
    "falcon": {},
    "mixtral": {**_GROUPED, **_EXPERTS},
    "gpt_oss": {**_GROUPED, **_EXPERTS, "head_dim": 8, "sliding_window": 6},
    "lfm2": {**_GROUPED, "layer_types": ["full_attention", "conv", "full_attention"]},
    "qwen3_next": {
        **_GROUPED,
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "head_dim"], 8),
        **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "layer_types": ["full_attention", "linear_attention", "full_attention"],
    },
}
HYBRIDS = ["lfm2", "qwen3_next"]
BILINEAR = [f for f in FAMILIES if f not in ("qwen3", "gemma2", "gemma3_text", "olmo2", *HYBRIDS)]
READABLE = [family for family in FAMILIES if family != "qwen3_next"]
"""Those whose paths are linear: Qwen3-Next gates its heads."""


_built = {}


def tiny(family, attention=None, **extra):
    """A fresh copy each time, which is quicker to make than a new model."""
    key = repr((family, attention, extra, FAMILIES[family], torch.is_inference_mode_enabled()))
    if key not in _built:
        _built[key] = _build(family, attention, extra)
    return copy.deepcopy(_built[key])


def _build(family, attention, extra):
    sizes = (
        {"num_layers": 2} if family == "gpt_neo" else {"num_hidden_layers": 2 + (family in HYBRIDS)}
    )
    config = transformers.AutoConfig.for_model(
        family,
        **sizes,
        hidden_size=32,
        num_attention_heads=4,
        vocab_size=60,
        max_position_embeddings=128,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=None,
        **FAMILIES[family] | extra,
    )
    if family == "gemma2" and config.attn_logit_softcapping:
        attention = "eager"
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.copy_(0.25 * torch.randn(parameter.shape, generator=generator) + gain)
    return model.eval()


def random_ids(*shape, high=8, seed=0):
    """From few enough ids that they repeat."""
    return torch.randint(1, high, shape, generator=torch.Generator().manual_seed(seed))


def letters(**special):
    words = {word: index for index, word in enumerate(["<e>", *"abcdefg"])}
    inner = Tokenizer(models.WordLevel(words, "<e>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<e>", **special)


def boot_bridge(name):
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(name, device="cpu")


def tiny_bridge(family, folder):
    tiny(family).save_pretrained(folder)
    letters(bos_token="<e>", eos_token="<e>").save_pretrained(folder)
    return boot_bridge(str(folder))
