"""The main job: modes solved, then conditional and marginal mean, response and Pearson residuals. Arrow in and out."""

import subprocess
import sys
from pathlib import Path

import baselines
import pytest
import references
from inputs import Case, save, worst_difference

import fastresid as fr

TARGETS = ["conditional", "marginal"]
CASES = {"bernoulli": Case(), "bernoulli-sd4": Case(sd=4.0), "poisson": Case("poisson", "log", centre=0.5, spread=0.5)}


@pytest.mark.parametrize("name", CASES)
def test_modes_solved(name, size, race, note):
    case = CASES[name]
    table, model, job = (
        case.records(size(10_000_000)),
        case.model(),
        (case.sd, name == "poisson", baselines.nodes(case.sd)),
    )
    rivals = {"numba": lambda: baselines.with_numba(table, *job), "numpy": lambda: baselines.with_numpy(table, *job)}
    if name != "poisson":
        rivals["tuned numba"] = lambda: baselines.with_numba(table, *job, tuned=True)
    ours = fr.residuals(table, model, TARGETS)
    difference = max(worst_difference(ours, rival()) for rival in rivals.values())
    assert difference < 1e-7
    del ours
    race(lambda: fr.residuals(table, model, TARGETS), 9, **rivals)
    note(difference=difference)


def test_gaussian(size, race):
    case = Case("gaussian", "identity", (("sigma", 0.8),))
    table, model = case.records(size(10_000_000)), case.model()
    numba = references.with_numba(case, table)
    assert worst_difference(fr.residuals(table, model, TARGETS), numba()) < 1e-7
    race(lambda: fr.residuals(table, model, TARGETS), 9, numba=numba)


def test_sums_against_records(size, race):
    table, model = Case().records(size(10_000_000)), Case().model()
    pearson = fr.residuals(table, model, TARGETS)["conditional_pearson_resid"].to_numpy()
    assert fr.summarize(table, model)["pearson_chi2"][0].as_py() == pytest.approx(pearson @ pearson)
    race(lambda: fr.summarize(table, model), 9, residuals=lambda: fr.residuals(table, model, TARGETS))


def test_small_call(race):
    table, model = Case().records(1000), Case().model()
    fr.residuals(table, model, TARGETS)
    race(lambda: fr.residuals(table, model, TARGETS), 500)


def test_time_holding_the_gil(size, note, tmp_path):
    """py-spy counts the samples in which some thread holds it. A run of one call is taken from a run of many."""
    save(tmp_path, Case().records(size(10_000_000)), Case().model())
    rate, calls, samples = 500, 40, tmp_path / "samples.txt"
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking", "--format", "raw"]
    script = [sys.executable, Path(__file__).with_name("working_memory.py"), tmp_path, "residuals"]
    subprocess.run(script, check=True)  # fills the kernel cache

    def seconds(count):
        subprocess.run([*spy, "--rate", str(rate), "-o", samples, "--", *script, str(count)], capture_output=True)
        stacks = [line for line in samples.read_text().splitlines() if "<frozen importlib" not in line]
        return sum(int(line.split()[-1]) for line in stacks) / rate

    note(seconds=(seconds(1 + calls) - seconds(1)) / calls)


@pytest.mark.parametrize("targets", [TARGETS, TARGETS[:1]], ids=["both", "conditional"])
def test_modes_supplied(targets, size, race):
    table, model = Case().records(size(10_000_000)), Case().model()
    modes = fr.summarize(table, model, "conditional", per_cluster=True)["mode_intercept"].take(table["cluster"])
    table = table.drop_columns("b").append_column("b", modes).combine_chunks()
    model = model.replace(random=[fr.RandomEffect("cluster", sd=1, modes="b")])
    job = (table, 1.0, False, baselines.nodes(1.0), True, len(targets) > 1)
    assert worst_difference(fr.residuals(table, model, targets), baselines.with_numba(*job)) < 1e-7
    race(lambda: fr.residuals(table, model, targets), 9, numba=lambda: baselines.with_numba(*job))


@pytest.mark.parametrize("case", [Case(), Case(sizes=(10**8, 10**8))], ids=["ragged", "one cluster"])
def test_working_memory(case, size, note, process, tmp_path):
    """The peak of a process that computes, less that of one that only holds the same input and output."""
    save(tmp_path, case.records(size(10_000_000)), case.model())
    script = Path(__file__).with_name("working_memory.py")
    process(sys.executable, script, tmp_path, "residuals")  # fills the kernel cache
    note(
        megabytes=process(sys.executable, script, tmp_path, "residuals")[1]
        - process(sys.executable, script, tmp_path, "hold")[1]
    )
