import os
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from fastresid.cli import run

# Test processes share compiled kernels, and keep them out of the user's own cache.
os.environ.setdefault("FASTRESID_CACHE", str(Path(__file__).parents[1] / ".pytest_cache" / "fastresid"))
# Compiling takes most of the tests' time.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


class Done(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, which shares its compiled kernels."""

    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return Done(status, *capsys.readouterr())

    return call
