"""Which commit on the hub a live model came from, found by its weights in the hub's cache."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import constants
from safetensors import SafetensorError, safe_open
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_COMPARED_ROWS = 4
"""Training changes every row of a matrix, so a few tell one checkpoint from another."""


def cached_commit(network: PreTrainedModel) -> str | None:
    """The cached snapshot that holds this model's weights; of several, that of `main`."""
    name = network.config.name_or_path
    if Path(name).exists():  # The empty name of a model built from a config is the working folder.
        return Path(name).name if Path(name).parent.name == "snapshots" else None
    repository = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    snapshots = list(repository.glob("snapshots/*"))
    weights = network.base_model.named_parameters() if snapshots else ()
    matrices = [(key, w) for key, w in weights if w.ndim == 2 and not w.is_meta]
    if not matrices:
        return None
    key, weight = matrices[-1]
    keys = {key, f"{network.base_model_prefix}.{key}"}
    commits = [each.name for each in snapshots if _holds(each, keys, weight)]
    if len(commits) > 1 and (main := repository / "refs" / "main").is_file():
        commits = [each for each in commits if each == main.read_text().strip()]
    return commits[0] if len(commits) == 1 else None


def _holds(snapshot: Path, keys: set[str], weight: Tensor) -> bool:
    live = weight.detach()[:_COMPARED_ROWS].cpu()
    for path in snapshot.glob("*.safetensors"):
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            for key in keys.intersection(file.keys()):
                return file.get_slice(key)[:_COMPARED_ROWS].to(live.dtype).equal(live)
    return False
