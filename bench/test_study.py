"""Simulation studies as whole processes, from Parquet files of 500 replicates of 1,000 records."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from inputs import Case, save, worst_difference
from scipy import special

import fastresid as fr

FASTRESID = Path(sys.executable).with_name("fastresid")


def write_study(folder, replicates, family="binomial"):
    rng = np.random.default_rng(0)
    (folder / "records").mkdir(parents=True)
    for first in range(0, replicates, 500):
        row = np.arange(first * 1000, min(first + 500, replicates) * 1000)
        x = rng.normal(size=len(row))
        eta = 0.5 * x + rng.normal(size=len(row) // 20).repeat(20)
        y = rng.random(len(row)) < special.expit(eta) if family == "binomial" else rng.poisson(np.exp(eta))
        columns = {"replicate": row // 1000, "cluster": row // 20 % 50, "x": x, "y": y.astype(np.int64)}
        table = pa.table({name: v if name == "x" else v.astype(np.int32) for name, v in columns.items()})
        pq.write_table(
            table, folder / "records" / f"task{first:07d}.parquet", use_dictionary=["replicate", "cluster", "y"]
        )
    noise = rng.normal(size=(3, replicates)).clip(-2, 2)
    fits = {
        "replicate": np.arange(replicates),
        "b0": 0.1 * noise[0],
        "b1": 0.5 + 0.05 * noise[1],
        "sd": 1 + 0.1 * noise[2],
    }
    pq.write_table(pa.table(fits), folder / "fits.parquet")
    model = fr.GLMM(family, "y", {"1": "b0", "x": "b1"}, [fr.RandomEffect("cluster", sd="sd")])
    (folder / "model.json").write_text(json.dumps(model.to_dict()))
    return [
        folder / "records",
        "--model",
        folder / "model.json",
        "--estimates",
        folder / "fits.parquet",
        "--by",
        "replicate",
    ]


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_summarize(size, race, note, process, folder):
    count, out = size(100_000), folder / "ours.parquet"
    tenth, whole = write_study(folder / "tenth", count // 10), write_study(folder, count)
    small = [process(FASTRESID, "summarize", *tenth, "-o", out) for _ in range(2)][-1]
    peak = process(FASTRESID, "summarize", *whole, "-o", out)[1]
    loops, rivals = Path(__file__).with_name("study_loops.py"), {}
    for engine in ("numpy", "numba"):
        process(sys.executable, loops, engine, folder / "tenth")
        rivals[engine] = process(sys.executable, loops, engine, folder)[0]
        assert worst_difference(pq.read_table(out), pq.read_table(folder / f"{engine}.parquet")) < 1e-7
    race(lambda: process(FASTRESID, "summarize", *whole, "-o", out), 3, **rivals)
    note({"megabytes": peak, "at a tenth": small[1], "ratio": peak / small[1], "seconds at a tenth": small[0]})


@pytest.mark.parametrize(("family", "replicates"), [("binomial", 100_000), ("poisson", 10_000)])
def test_study(family, replicates, size, note, process, r_rival, folder):
    count = size(replicates)
    process(FASTRESID, "study", *write_study(folder / "warm", 500, family), "-o", folder / "warm" / "out")
    arguments = [*write_study(folder, count, family), "-o", folder / "out"]
    seconds, peak = process(FASTRESID, "study", *arguments)
    again = process(FASTRESID, "study", *arguments)[0]
    note({"seconds": seconds, "megabytes": peak, "ms per replicate": 1000 * seconds / count, "rerun seconds": again})
    case = Case(family, "logit" if family == "binomial" else "log", centre=0.0, spread=0.5, sizes=(20, 20))
    save(folder, case.records(1000), case.model())
    if dharma := r_rival("dharma", folder, "all"):
        note({"DHARMa ms per replicate": 1000 * dharma, "speed-up": dharma * count / seconds})


def test_start_up(note, best, process, tmp_path):
    data = Path(__file__).parents[1] / "data" / "cbpp"
    command = (FASTRESID, "summarize", data / "records.csv", "--model", data / "model.toml")
    cache = {"FASTRESID_CACHE": str(tmp_path)}
    cold = process(*command, **cache)[0]
    warm = best(lambda: process(*command, **cache), 9)
    imports = best(lambda: process(sys.executable, "-c", "import jax, pyarrow"), 9)
    helps = best(lambda: process(FASTRESID, "--help"), 9)
    note({"cold": cold, "warm": warm, "import jax, pyarrow": imports, "ratio": warm / imports, "--help": helps})
