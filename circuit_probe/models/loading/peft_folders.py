"""A PEFT adapter's folder, merged into the model that it was trained on."""

from __future__ import annotations

import warnings
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from circuit_probe.errors import InputError, UnsupportedModelError
from circuit_probe.models.hooks.stored_weights import devices_of
from circuit_probe.models.loading.fetching import explained

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def import_peft(folder: Path | str) -> ModuleType:
    try:
        import peft
    except ImportError as error:
        raise InputError(f"{folder} is a PEFT adapter. Run pip install peft to load it.") from error
    return peft


def merge_adapter(base: PreTrainedModel, folder: Path, name: str) -> PreTrainedModel:
    """Merge the adapter into `base`, in place, and check that the logits stay the same.

    Merging into half precision would round the adapter away, so there its layers stay apart.
    """
    peft = import_peft(name)
    with explained(f"the adapter {name}"), torch.random.fork_rng(devices=[]), torch.no_grad():
        config = peft.PeftConfig.from_pretrained(str(folder))
        if config.is_prompt_learning or config.task_type not in (None, "CAUSAL_LM"):
            raise UnsupportedModelError(
                f"{name} is a {config.peft_type.value} adapter for {config.task_type}. Only one "
                "that changes the weights of a causal language model, such as LoRA, can be loaded."
            )
        state = peft.load_peft_weights(str(folder), device="cpu")
        _grow_vocabulary(base, state)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of tied and transposed weights, which are checked.
            adapted = peft.PeftModel(base, config).eval()
            _fill(peft, adapted, state, name)
            base.name_or_path = base.config.name_or_path = name
            if base.dtype.itemsize < 4:
                return base
            device, embedding = devices_of([*base.modules()])[0], base.get_input_embeddings()
            tokens = torch.arange(8, device=device)[None] % len(embedding.weight)
            expected = adapted(tokens).logits.float()
            _untie(base)
            merged = adapted.merge_and_unload()
        error = (merged(tokens).logits.float() - expected).norm() / expected.norm()
    if not error < 1e-3:
        raise UnsupportedModelError(
            f"Merging the adapter {name} changes its logits by {error:.1%}. Load it with "
            "peft.PeftModel.from_pretrained, and pass the live model."
        )
    vars(merged).pop("peft_config", None)
    return merged.requires_grad_()


def _grow_vocabulary(base: PreTrainedModel, state: dict[str, torch.Tensor]) -> None:
    """An adapter that was trained with added tokens holds the whole, longer embedding."""
    embedding = base.get_input_embeddings()
    path = next(name for name, module in base.named_modules() if module is embedding)
    for name, tensor in state.items():
        whole = name.replace(".base_layer", "").endswith(f"{path}.weight")
        if whole and len(tensor) != len(embedding.weight):
            base.resize_token_embeddings(len(tensor), mean_resizing=False)


def _fill(
    peft: ModuleType, adapted: torch.nn.Module, state: dict[str, torch.Tensor], name: str
) -> None:
    """Load the adapter's tensors. PEFT itself would pass over a missing or an unknown one."""
    wanted = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    missing = wanted.keys() - state.keys()
    unknown = [] if missing else peft.set_peft_model_state_dict(adapted, state).unexpected_keys
    for fault, keys in (("no", missing), ("an unknown", unknown)):
        if keys:
            raise InputError(
                f"The adapter {name} has {fault} tensor {min(keys)} ({len(keys)} in all). Its "
                "weights do not match its adapter_config.json and base model."
            )


def _untie(model: PreTrainedModel) -> None:
    """Merged into a shared matrix, an adapter on one end would change the other too."""
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    first, last = (getattr(end, "base_layer", end) for end in ends)
    if [first, last] != ends and first.weight is last.weight:
        last.weight = torch.nn.Parameter(first.weight.clone())
        model.config.tie_word_embeddings = False
