"""The main job: modes solved, then conditional and marginal mean, response and Pearson residuals. Arrow in and out."""

import sys
from pathlib import Path

import baselines
import pytest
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
