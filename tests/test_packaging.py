"""The built wheel holds the whole package, and works with no checkout and no network."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def files_under(folder):
    files = (path for path in folder.glob("circuit_probe/**/[!.]*") if path.is_file())
    return {path.relative_to(folder) for path in files if "__pycache__" not in path.parts}


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert files_under(tmp_path / "site") == files_under(ROOT)
    script = (
        "import circuit_probe as cp; cp.score_heads('toy-2l', 'a b a b');"
        "cp.report('wired-2l', 'r.html'); print(cp.__file__)"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith(str(tmp_path / "site")), done.stderr
    assert "has an induction circuit" in (tmp_path / "r.html").read_text(encoding="utf-8")
