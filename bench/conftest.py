"""The benchmarks' harness. A test names its contenders, checks that they agree, and hands them to `race`."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import jax
import pytest

RESULTS = []


def pytest_addoption(parser):
    parser.addoption("--scale", type=float, default=1.0, help="multiplies every input size; 0.01 is a smoke test")
    parser.addoption("--figures", type=Path, help="also write the closing table to this JSON file")


@pytest.fixture
def size(request):
    """The size to use for a nominal one."""
    return lambda n: max(int(n * request.config.getoption("--scale")), min(n, 1000))


@pytest.fixture
def note(request):
    """Adds figures to this test's line of the closing table."""
    figures = {}
    RESULTS.append((request.node.name.removeprefix("test_"), figures))
    return figures.update


@pytest.fixture
def race(benchmark, note):
    """Times `ours` with pytest-benchmark, and each rival beside it. Returns the best times by name.

    A rival is a function to time, or the seconds that another process measured.
    """

    def run(ours, rounds=5, **rivals):
        benchmark.pedantic(lambda: [ours()].clear(), rounds=rounds)
        times = {"fastresid": benchmark.stats.stats.min}
        note(seconds=times["fastresid"])
        for name, rival in ((name, rival) for name, rival in rivals.items() if rival):
            times[name] = best_of(rival, rounds) if callable(rival) else rival
            note({f"{name} seconds": times[name], f"speed-up over {name}": times[name] / times["fastresid"]})
        benchmark.extra_info.update(times)
        return times

    return run


def best_of(function, rounds):
    """The best of several rounds, or of fewer once they have taken ten seconds."""
    times = []
    while len(times) < rounds and sum(times) < 10:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


@pytest.fixture
def best():
    return best_of


@pytest.fixture
def r_rival():
    """The seconds that a job of rivals.R takes; None without R."""

    def run(*arguments):
        if not shutil.which("Rscript"):
            return None
        command = ["Rscript", Path(__file__).with_name("rivals.R"), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return float(done.stdout.split()[-1])

    return run


@pytest.fixture
def process():
    """Runs a whole process, and returns its seconds and peak megabytes."""

    def run(*command, **variables):
        # GNU time is the parent, because a child's peak starts from its parent's, and pytest holds large inputs.
        start = time.perf_counter()
        done = subprocess.run(
            ["time", "-f", "%M", *map(str, command)], capture_output=True, text=True, env=os.environ | variables
        )
        assert done.returncode == 0, done.stderr
        return time.perf_counter() - start, int(done.stderr.split()[-1]) / 1024

    return run


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section(f"figures, on {jax.devices()[0].device_kind}")
    for name, figures in RESULTS:
        cells = (
            f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in figures.items()
        )
        terminalreporter.line(f"{name}: {'; '.join(cells)}")
    if path := config.getoption("--figures"):
        path.write_text(json.dumps(dict(RESULTS), indent=1))
