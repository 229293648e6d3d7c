"""4-bit and 8-bit models from bitsandbytes, against a float32 model with the weights they hold."""

import pytest
import torch
import transformers
from builders import random_ids, tiny
from device_runs import disagreements, outcomes

import circuit_probe as cp

bnb = pytest.importorskip("bitsandbytes")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SETTINGS = {
    "4-bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "4-bit twice": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "8-bit": {"load_in_8bit": True},
}
ANALYSES = {
    *("score_heads", "patch neuron", "exact patch", "integrated edges", "exact edges"),
    *("attribute_logits", "composition_scores"),
}


def quantised(family, kind, folder):
    tiny(family).save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(**SETTINGS[kind])
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map=DEVICE
    )


def float32_twin(family, model):
    """Each matrix is what bitsandbytes' own layer makes of an identity matrix."""
    twin = tiny(family)
    with torch.no_grad():
        for name, layer in model.named_modules():
            if isinstance(layer, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt):
                rows = torch.eye(layer.in_features + 1, layer.in_features, device=DEVICE)
                outputs = layer.train()(rows)
                matrix = outputs[:-1] - outputs[-1]
                twin.get_submodule(name).weight.copy_(matrix if family == "gpt2" else matrix.T)
    return twin


@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "4-bit"), ("gpt2", "4-bit twice"), ("llama", "8-bit")]
)
def test_a_quantised_model_is_analysed_as_the_weights_that_it_holds(family, kind, tmp_path):
    model = quantised(family, kind, tmp_path)
    found = outcomes(model, DEVICE, ANALYSES)
    assert not any(isinstance(each, str) for each in found.values()), found
    expected = outcomes(float32_twin(family, model), only=ANALYSES)
    # The 8-bit kernel, which the twin's weights came through, may give float16. A GPU rounds
    # otherwise than the twin's CPU, and one model's gap of 0.005 magnifies that in its effects.
    tolerance = 1e-2 if kind == "8-bit" else 1e-4 if DEVICE == "cpu" else 1e-3
    assert disagreements(found, expected, tolerance) == []
    assert cp.check(model)["supported"].equals(cp.check(tiny(family))["supported"])


def test_an_8_bit_models_numbers_do_not_depend_on_the_batch_and_it_says_why(tmp_path):
    model, prompts = quantised("llama", "8-bit", tmp_path), random_ids(4, 9)
    before = model(prompts.to(DEVICE)).logits
    with pytest.warns(UserWarning, match="8-bit"):
        alone, together = (cp.token_losses(model, prompts, batch_size=n)["loss"] for n in (1, 4))
    assert alone.to_numpy() == pytest.approx(together.to_numpy(), abs=1e-5, nan_ok=True)
    assert model(prompts.to(DEVICE)).logits.equal(before)


def test_a_saved_4_bit_model_is_loaded_by_its_folder(tmp_path):
    model, prompts = quantised("llama", "4-bit", tmp_path / "whole"), random_ids(2, 9)
    model.save_pretrained(tmp_path / "small")
    loaded = cp.load(tmp_path / "small", device=DEVICE, dtype="auto")
    assert cp.score_heads(loaded, prompts).equals(cp.score_heads(model, prompts))


def test_weights_that_a_cpu_kernel_has_laid_out_anew_are_read_the_same():
    from circuit_probe.models.hooks.stored_weights import dequantised

    torch.manual_seed(0)
    layer = bnb.nn.Linear4bit(128, 64, quant_type="nf4").to("cpu")
    before, weight = dequantised(layer), layer.weight
    weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    # That layout rounds each block's scale to bfloat16.
    torch.testing.assert_close(dequantised(layer), before, rtol=2**-7, atol=0)
    assert weight.quant_state.packing_format_for_cpu
