"""Every analysis gives the CPU's numbers on other devices: a pretend one, and any real one."""

from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from device_runs import FAMILIES, PLACEMENTS, compare, compare_on_the_pretend_device
from processes import CONTEXT
from torch.utils import backend_registration

REAL = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None

pytestmark = [
    pytest.mark.parametrize("placement", PLACEMENTS),
    pytest.mark.parametrize("family", FAMILIES),
]


@pytest.fixture(scope="module")
def other_process():
    """Torch cannot forget a device, and would take the pretend one for this machine's GPU."""
    with ProcessPoolExecutor(1, CONTEXT, initializer=torch.set_num_threads, initargs=[1]) as pool:
        yield pool


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="This torch is too old to define a device in Python.",
)
@pytest.mark.skipif(REAL is not None, reason="Torch allows only one kind of accelerator at a time.")
def test_on_a_pretend_device_with_the_limits_of_a_mac(other_process, family, placement):
    assert other_process.submit(compare_on_the_pretend_device, family, placement).result() == []


@pytest.mark.skipif(REAL is None, reason="This machine has no accelerator.")
def test_on_a_real_accelerator(family, placement):
    devices = [f"{REAL.type}:{index}" for index in range(torch.accelerator.device_count())]
    # With one accelerator, the second device is the CPU.
    assert compare(family, placement, [*devices, "cpu"][:2]) == []
