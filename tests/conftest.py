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


def pytest_collection_modifyitems(items):
    """The longest file first, or one worker would be left to finish it alone."""
    items.sort(key=lambda item: item.path.name != "test_real_models.py")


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
