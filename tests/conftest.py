"""Settings and fixtures for every test."""

import gc

import pytest
from hypothesis import HealthCheck, settings

import circuit_probe as cp

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Python's default of 700 has it search for cycles thousands of times while torch is imported.
gc.set_threshold(50_000)

SLOWEST = (
    "test_real_models.py",
    "devices",
    "reports",
    "sweeps",
    "test_docs.py",
    "test_check.py",
    "views",
)
"""Files and folders that start first, so that no worker is left to finish a long one alone."""


def pytest_collection_modifyitems(items):
    def rank(item):
        names = (item.path.name, item.path.parent.name)
        return next((i for i, name in enumerate(SLOWEST) if name in names), len(SLOWEST))

    items.sort(key=rank)


def pytest_collection_finish():
    """Each full garbage collection would otherwise walk every library that was imported."""
    gc.freeze()


@pytest.fixture
def wired():
    return cp.load("wired-2l")


@pytest.fixture(scope="session")
def gpt2():
    return cp.load("gpt2")


@pytest.fixture
def cli(capsys):
    """Run the command in this process, and give its exit status, output and errors."""
    from circuit_probe.cli.main import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return (stopped.value.code or 0, *capsys.readouterr())

    return run
