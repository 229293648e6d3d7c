"""Sweep every checkpoint of a training folder, and plot the best heads over training.

    circuit-probe train --out runs/two-layers
    python examples/sweep_a_training_run.py runs/two-layers

With no folder, this trains a very small model first, too briefly for induction heads to form.
"""

import argparse
import sys
from pathlib import Path

import circuit_probe as cp

if len(sys.argv) > 1:
    run = sys.argv[1]
else:
    run = "runs/tiny"
    sizes = {"d_model": 32, "n_heads": 2, "n_ctx": 48, "vocab_size": 400}
    cp.train(run, corpus=Path(argparse.__file__), steps=20, checkpoint_every=10, **sizes)

table = cp.sweep(run, "sweep", seeds=[0, 1])
print(cp.read_table("sweep/summary.csv").to_string(index=False))
cp.plot_sweep(table).savefig("sweep.png")
