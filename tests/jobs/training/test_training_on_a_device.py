import json.scanner
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from processes import CONTEXT
from torch.utils import backend_registration

import circuit_probe as cp

TINY = {"d_model": 8, "n_heads": 1, "n_ctx": 24, "vocab_size": 257, "steps": 2}


def train_on_a_pretend_mac(folder):
    """Torch cannot forget a device, so this runs in a process of its own."""
    sys.path.append(str(Path(__file__).parents[2] / "devices"))
    import second_device

    second_device.rules.float64 = False
    return cp.train(folder, corpus=json.scanner.__file__, **TINY).W_E.device.type


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="This torch is too old to define a device in Python.",
)
@pytest.mark.skipif(torch.accelerator.is_available(), reason="Torch allows only one accelerator.")
def test_training_picks_a_device_with_no_float64_and_gives_the_cpus_model(tmp_path):
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        assert pool.submit(train_on_a_pretend_mac, tmp_path / "there").result() == "sim"
    here = cp.train(tmp_path / "here", corpus=json.scanner.__file__, **TINY)
    # The outputs, since b_K changes none and so follows rounding error.
    text = "def scan(string):"
    torch.testing.assert_close(cp.load(tmp_path / "there")(text), here(text), atol=1e-4, rtol=0)
