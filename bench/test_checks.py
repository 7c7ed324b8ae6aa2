"""`check` on Poisson records in clusters of 20, against DHARMa."""

import sys
from pathlib import Path

import pytest
from inputs import Case, save

import fastresid as fr

CASE = Case("poisson", "log", centre=0.0, spread=0.5, sizes=(20, 20))


def test_against_dharma(size, race, note, best, r_rival, tmp_path):
    table, model = CASE.records(size(100_000)), CASE.model()
    save(tmp_path, table, model)
    assert set(fr.check(table, model)["status"].to_pylist()) == {"ok"}
    dharma = r_rival("dharma", tmp_path)
    race(lambda: fr.check(table, model, only=["dispersion", "uniformity"]), 25, DHARMa=dharma)
    whole = best(lambda: fr.check(table, model), 9)
    note({"whole check seconds": whole} | ({"whole check speed-up": dharma / whole} if dharma else {}))


@pytest.mark.parametrize("draws", [250, 2500])
def test_check_memory(draws, size, note, process, tmp_path):
    save(tmp_path, CASE.records(size(10_000_000)), CASE.model())
    command = (sys.executable, Path(__file__).with_name("working_memory.py"), tmp_path)
    seconds, peak = process(*command, "check", draws)
    note({"process seconds": seconds, "megabytes": peak - process(*command, "nothing")[1]})
