"""`python -m benchmarks [NAME]...` runs the named benchmarks, or all that this environment can."""

import importlib
import inspect
import pkgutil
import sys

import torch

import benchmarks
from benchmarks.support import peers

_MODULES = [
    importlib.import_module(f"benchmarks.{each.name}")
    for each in pkgutil.iter_modules(benchmarks.__path__)
    if each.name != "__main__" and not each.ispkg
]
BENCHMARKS = {
    name: function
    for module in _MODULES
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__
    and not name.startswith("_")
    and str(inspect.signature(function)) in ("() -> None", "() -> 'None'")
    and (name != "toy" or peers.CLASSIC)
}
"""Each public function that takes nothing and gives nothing."""

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"No benchmark {min(unknown)} here. Choose from {', '.join(BENCHMARKS)}.")
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
