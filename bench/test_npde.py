"""NPDE and VPC on 1,000 replicates of 10,000 observations."""

import shutil
import subprocess
import sys

import nonmem_files
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv
from scipy import linalg, special

import fastresid as fr

REPLICATES = 1000
EDGES = np.linspace(0, 24, 11)
R_VPC = """
arguments <- commandArgs(TRUE)
obs <- read.csv(arguments[1])
sim <- read.csv(arguments[2], colClasses = "numeric")
columns <- list(id = "ID", idv = "TIME", dv = "DV")
loadNamespace("vpc")
seconds <- system.time(db <- vpc::vpc(sim = sim, obs = obs, obs_cols = columns, sim_cols = c(columns, sim = "REP"),
  software = "nonmem", bins = seq(0, 24, length.out = 11), vpcdb = TRUE))[["elapsed"]]
cat("\\n", seconds, t(db$vpc_dat[c("q5.low", "q50.low", "q95.low")]), t(db$aggr_obs[c("obs5", "obs50", "obs95")]))
"""


@pytest.fixture
def study(size):
    return simulated_study(size(10_000), REPLICATES)


def simulated_study(n, replicates):
    """Ten observations to a subject, and their replicates."""
    random = np.random.default_rng(0)
    subject, time = np.arange(n) // 10, np.round(2.4 * (np.arange(n) % 10 + random.uniform(0.1, 0.9, n)), 2)
    effects = random.normal(0, 0.3, (replicates + 1, n // 10 + 1))[:, subject]
    values = 10 * np.exp(effects - 0.1 * time + random.normal(0, 0.2, effects.shape))
    keys = {"ID": np.tile(subject, replicates), "TIME": np.tile(time, replicates)}
    simulated = pa.table({"REP": np.repeat(np.arange(replicates), n), **keys, "DV": values[1:].ravel()})
    return pa.table({"ID": subject, "TIME": time, "DV": values[0]}), simulated


def loop_over_subjects(observed, simulated):
    """Checks the alignment too. It relies on each subject's rows being adjacent, which lets it slice."""
    ids, outcome = observed["ID"].to_numpy(), observed["DV"].to_numpy()
    replicates = len(simulated) // len(observed)
    for key in ("ID", "TIME"):
        assert (simulated[key].to_numpy().reshape(replicates, -1) == observed[key].to_numpy()).all()
    values, below = simulated["DV"].to_numpy().reshape(replicates, -1), np.empty((2, len(ids)))
    bounds = np.flatnonzero(np.diff(ids, prepend=-1, append=-1))
    for rows in map(slice, bounds[:-1], bounds[1:]):
        own = np.ascontiguousarray(values[:, rows].T)
        gaps = own - outcome[rows, None]
        whitened = linalg.solve_triangular(np.linalg.cholesky(np.cov(own)), gaps, lower=True, check_finite=False)
        below[:, rows] = (gaps < 0).sum(axis=1), (whitened < 0).sum(axis=1)
    return special.ndtri(np.clip(below, 0.5, replicates - 0.5) / replicates)


def test_npde(race, study):
    table = fr.npde(*study).table
    np.testing.assert_allclose([table["npd"], table["npde"]], loop_over_subjects(*study), atol=1e-9, rtol=0)
    race(lambda: fr.npde(*study).table, numpy=lambda: loop_over_subjects(*study))


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R with the vpc package")
def test_vpc(race, study, tmp_path):
    """Both start from tables in memory: R's time to read them is left out."""
    paths = [tmp_path / "observed.csv", tmp_path / "simulated.csv"]
    for table, path in zip(study, paths, strict=True):
        csv.write_csv(table, path)
    (script := tmp_path / "vpc.R").write_text("options(digits = 15)" + R_VPC)
    printed = subprocess.check_output(["Rscript", script, *paths], text=True)
    seconds, *expected = map(float, printed.splitlines()[-1].split())
    table = fr.vpc(*study, bins=EDGES).table
    np.testing.assert_allclose(np.ravel([table["simulated_low"], table["observed"]]), expected, rtol=1e-9)
    race(lambda: fr.vpc(*study, bins=EDGES).table, R=seconds)


@pytest.mark.parametrize("command", ["npde", "vpc"])
def test_from_nonmem_files(process, note, study, tmp_path, command):
    """The whole process, start-up included."""
    paths = [tmp_path / "sdtab", tmp_path / "simtab"]
    for table, path, count in zip(study, paths, (1, REPLICATES), strict=True):
        columns = {name: table[name].to_numpy() for name in ("ID", "TIME", "DV")}
        nonmem_files.write(path, columns | {"MDV": np.zeros(len(table))}, count)
    seconds, peak = process(sys.executable, "-m", "fastresid", command, *paths, "-o", tmp_path / "out.parquet")
    note({"seconds": seconds, "peak MB": peak})
    assert peak < 1000
