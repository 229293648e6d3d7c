"""Circuits read from the weights, against what the model's own modules do to the same tokens."""

import numpy as np
import pytest
import torch
from builders import BILINEAR, FAMILIES, tiny
from reference import positivity

import circuit_probe as cp

IDS, HEAD = torch.arange(60), 3
LAYERS = ("layers", "h")
OUTPUTS = ("o_proj", "out_proj", "dense", "c_proj")
FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "embedding_norm")


def child(module, names):
    return next(getattr(module, name) for name in names if hasattr(module, name))


def plain(family):
    """With no positions in the stream, and no norm's bias, so that a table of tokens is exact."""
    model = tiny(family, "eager").requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith(("bias", "wpe.weight", "embed_positions.weight")):
            weight.zero_()
        elif name.endswith("sinks"):
            weight.fill_(-100)
    return model, getattr(model.base_model, "decoder", model.base_model)


def scale(norm, x):
    """What the norm divides by."""
    x = x - x.mean(-1, keepdim=True) if isinstance(norm, torch.nn.LayerNorm) else x
    return x.square().mean(-1, keepdim=True).sqrt()


def run(model, ids, **taps):
    """The input and the output of each of these modules."""
    seen = {}

    def keep(name):
        def hook(module, args, kwargs, output):
            output = output[0] if isinstance(output, tuple) else output
            seen[name] = (args[0] if args else kwargs["hidden_states"]).clone(), output.clone()

        return hook

    hooks = [m.register_forward_hook(keep(name), with_kwargs=True) for name, m in taps.items()]
    model(ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    return seen


def centred(x):
    return x - x.mean(-1, keepdim=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_bigrams_are_the_models_own_output_with_its_layers_passed_over(family):
    model, base = plain(family)
    table = cp.bigrams(model, top_k=1)
    for layer in child(base, LAYERS):
        layer.register_forward_hook(
            lambda m, args, kwargs, y: (args[0], *y[1:]) if isinstance(y, tuple) else args[0],
            with_kwargs=True,
        )
    logits = centred(model(IDS[:, None], use_cache=False).logits[:, 0])
    assert table["next_token_id"].tolist() == logits.argmax(1).tolist()
    np.testing.assert_allclose(table["logit"], logits.amax(1), atol=1e-4)
    np.testing.assert_allclose(table["probability"], logits.softmax(1).amax(1), atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_ov_circuit_is_what_a_head_writes_for_a_token_that_attends_to_itself(family):
    model, base = plain(family)
    block, final = child(base, LAYERS)[0], child(base, FINAL_NORMS)
    attention = child(block, ("self_attn", "attn", "attention", "self_attention"))
    attention = getattr(attention, "attention", attention)
    output, post_norm = child(attention, OUTPUTS), hasattr(block, "post_feedforward_layernorm")
    if family == "qwen3_next":  # Its gate is then one half, and is no part of the circuit.
        attention.q_proj.weight.zero_()

    def linear(norm, x):
        return norm(1e3 * x) * scale(norm, x)

    def circuit(stream):
        hook = block.register_forward_pre_hook(lambda m, args: (1e3 * stream, *args[1:]))
        z = run(model, IDS[:, None], output=output)["output"][0].view(60, 4, -1)
        hook.remove()
        z = (
            z
            * (1e-3 if family == "olmo2" else scale(final, stream))
            * (1 + (family == "qwen3_next"))
        )
        write = output((z * (torch.arange(4) == HEAD)[:, None]).flatten(1))
        write = linear(block.post_attention_layernorm, write) if post_norm else write
        return centred(model.get_output_embeddings()(linear(final, write)))

    embedded = run(model, IDS[:, None], block=block)["block"][0]
    expected = circuit(embedded)
    torch.testing.assert_close(cp.ov_circuit(model, (0, HEAD)).AB, expected, atol=1e-3, rtol=1e-3)
    assert cp.copying_scores(model)["copying"][HEAD] == pytest.approx(
        positivity(expected), abs=1e-3
    )

    found = cp.copying_scores(model, embedding="effective")["copying"][HEAD]
    hook = output.register_forward_hook(lambda m, args, y: y * 0)
    effective = run(model, IDS[:, None], block=block)["block"][1]
    hook.remove()
    assert found == pytest.approx(positivity(circuit(effective)), abs=1e-3)


@pytest.mark.parametrize("family", BILINEAR)
def test_a_qk_circuit_at_a_large_offset_gives_the_real_attention(family):
    model, base = plain(family)
    if hasattr(model.config, "sliding_window"):
        model = tiny(family, "eager", sliding_window=128).requires_grad_(False)
        model.load_state_dict(plain(family)[0].state_dict())
        base = model.base_model
    block, offset, sources = child(base, LAYERS)[0], 97, [5, 9, 11]
    ids = torch.tensor([[source, *[1] * (offset - 1), 7] for source in sources])
    pattern = model(ids, output_attentions=True).attentions[0][:, HEAD, -1].log()
    real = pattern[:, 0] - pattern[:, 1]
    stream = run(model, ids, block=block)["block"][0]
    scales = scale(child(base, FINAL_NORMS), stream)[..., 0]
    circuit = cp.qk_circuit(model, (0, HEAD), offset=offset).AB[7, sources]
    read = circuit / scales[:, 0] / scales[:, -1] / (1 if family == "gpt_neo" else 8**0.5)
    torch.testing.assert_close(read - read[0], real - real[0], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_mixture_of_experts_has_no_neurons(family):
    assert not cp.check(tiny(family)).set_index("analysis")["supported"]["patch neuron"]
