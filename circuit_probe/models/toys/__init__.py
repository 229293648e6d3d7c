"""The models that ship with the package."""

from pathlib import Path

WIRED = "wired-2l"
TRAINED = ("toy-0l", "toy-1l", "toy-2l")
DATA = Path(__file__).parents[2] / "toys" / "data"
