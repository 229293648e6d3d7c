import pytest
from huggingface_hub import constants, utils


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty cache with the hub switched off, and a way to add a snapshot to it."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    # Each version of the libraries keeps copies of these settings in places of its own.
    monkeypatch.setattr("transformers.utils.hub.TRANSFORMERS_CACHE", str(tmp_path), raising=False)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    forget_sessions = getattr(utils, "reset_sessions", list)

    def snapshot(repository, revision="main", commit="a" * 40):
        root = tmp_path / f"models--{repository.replace('/', '--')}"
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs" / revision).write_text(commit)
        return root / "snapshots" / commit

    forget_sessions()
    yield snapshot
    forget_sessions()
