"""Getting files from the Hugging Face hub, and saying why when it gives none."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError

from circuit_probe.errors import InputError, first_line


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn whatever another library raises while loading `what` into one `InputError`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"Cannot load {what}: {refusal(error) or first_line(error)}") from error


def refusal(error: BaseException | None) -> str | None:
    """Why the hub withheld a model that may well exist. Its client buries this under others."""
    while error is not None:
        status = getattr(getattr(error, "response", None), "status_code", None) or 0
        if isinstance(error, GatedRepoError):
            return (
                "the model is gated. Accept its terms on its Hugging Face page, and set HF_TOKEN "
                "to a token of that account."
            )
        if status == 429:
            return (
                "Hugging Face is limiting the rate of your requests (HTTP 429). Wait a few "
                "minutes, or set HF_TOKEN, which raises the limit."
            )
        if status >= 500:
            return f"Hugging Face is failing (HTTP {status}). Try again later."
        error = error.__cause__
    return None


def check_access(repository: str, filename: str, revision: str | None) -> None:
    """Raise if the hub withholds this file, which transformers reports as a missing one."""
    if Path(repository).exists() or constants.HF_HUB_OFFLINE:
        return
    try:
        url = huggingface_hub.hf_hub_url(repository, filename, revision=revision)
        huggingface_hub.get_hf_file_metadata(url)
    except Exception as error:
        if cause := refusal(error):
            raise InputError(f"Cannot load {filename} of {repository}: {cause}") from error


def download(repository: str, filename: str, revision: str | None) -> Path:
    return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision))


def list_files(repository: str, revision: str | None, snapshot: Path) -> list[str]:
    """A repository's files; without the hub, those of its cached snapshot."""
    try:
        return list(huggingface_hub.list_repo_files(repository, revision=revision))
    except Exception as error:  # Offline mode, and each HTTP client's own errors.
        cached = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.*")]
        if all(name.endswith(".json") for name in cached):
            with explained(f"the list of files of {repository}"):
                raise error
        return cached


def cached_names() -> list[str]:
    folders = Path(constants.HF_HUB_CACHE).glob("models--*/snapshots")
    return [path.parent.name.removeprefix("models--").replace("--", "/") for path in folders]
