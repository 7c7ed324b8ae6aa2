"""The whole default `check` on counts in clusters of 20, against DHARMa's dispersion and uniformity tests."""

import sys
from pathlib import Path

import pytest
from inputs import Case, save

import fastresid as fr

SHAPE = {"centre": 0.0, "spread": 0.5, "sizes": (20, 20)}
POISSON, NBINOM = Case("poisson", "log", **SHAPE), Case("nbinom2", "log", (("theta", 2.0),), **SHAPE)
DATA_SETS = 9  # the simulations that are needed depend on the p-values, so one data set does not tell the time


def mean_seconds(case, n, best):
    tables = [case.records(n, seed) for seed in range(DATA_SETS)]
    fr.check(tables[0], case.model())  # compiles
    return sum(best(lambda table=table: fr.check(table, case.model()), 3) for table in tables) / DATA_SETS


def test_against_dharma(size, race, note, best, r_rival, tmp_path):
    table, model = POISSON.records(n := size(100_000)), POISSON.model()
    save(tmp_path, table, model)
    assert all(status == "ok" or "sd was fitted" in status for status in fr.check(table, model)["status"].to_pylist())
    dharma = r_rival("dharma", tmp_path)
    race(lambda: fr.check(table, model), 9)
    poisson, nbinom = (mean_seconds(case, n, best) for case in (POISSON, NBINOM))
    note({"mean seconds": poisson, "nbinom2 over poisson": nbinom / poisson})
    note({"DHARMa seconds": dharma, "speed-up over DHARMa": dharma / poisson} if dharma else {})


@pytest.mark.parametrize("draws", ["default", 2500])
def test_check_memory(draws, size, note, process, tmp_path):
    save(tmp_path, POISSON.records(size(10_000_000)), POISSON.model())
    command = (sys.executable, Path(__file__).with_name("working_memory.py"), tmp_path)
    seconds, peak = process(*command, "check", draws)
    note({"process seconds": seconds, "megabytes": peak - process(*command, "nothing")[1]})
