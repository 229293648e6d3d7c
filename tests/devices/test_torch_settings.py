"""Autocast and TF32 are off in our runs on every kind of device, and come back as they were."""

import pytest
import torch

from circuit_probe.engine.options import Options
from circuit_probe.engine.runs.entry import in_session
from circuit_probe.models.loading.live import take


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps", "xpu"])
def test_autocast_is_off_during_a_call(wired, device):
    torch.set_autocast_enabled(device, True)
    try:
        assert not in_session(take(wired), Options(), lambda _: torch.is_autocast_enabled(device))
        assert torch.is_autocast_enabled(device)
    finally:
        torch.set_autocast_enabled(device, False)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="Torch has one switch.")
def test_the_older_tf32_switch_leaves_every_newer_one_as_it_was(wired):
    backends = torch.backends
    switches = [backends, backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv]
    backends.cuda.matmul.allow_tf32 = True
    try:
        before = [switch.fp32_precision for switch in switches]
        assert not in_session(take(wired), Options(), lambda _: backends.cuda.matmul.allow_tf32)
        assert [switch.fp32_precision for switch in switches] == before
    finally:
        backends.cuda.matmul.allow_tf32 = False
        backends.cuda.matmul.fp32_precision = "none"
