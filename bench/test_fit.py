"""Fits of many replicates, and of one large data set. Rivals get as many cores, and nodes for our accuracy."""

import multiprocessing
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from replicates import Design

import fastresid as fr
from fastresid.resources import thread_count

FASTRESID = Path(sys.executable).with_name("fastresid")
CORES = thread_count(None)
# Each with its replicates, and the nodes on each axis for the Rust package and for lme4. One node is Laplace.
CASES = {
    "bernoulli": (Design(), 2000, 15, 15),
    "poisson": (Design("poisson", centre=0.0), 2000, 15, 15),
    "slope": (Design(clusters=100, size=10, correlation=0.3), 400, 9, 1),
    "nbinom2": (Design("nbinom2", centre=0.5), 1000, 15, 1),
    "gaussian": (Design("gaussian"), 2000, 1, 1),
    "crossed": (Design(clusters=50, size=20, crossed=20), 200, 1, 1),
}


def rust_fit(task):
    import glmm

    data, design, nodes = task
    family = design.family.replace("nbinom2", "negativebinomial")
    options = {"reml": False, "satterthwaite": False} if family == "gaussian" else {"nagq": nodes}
    return np.asarray(glmm.fit(data, design.formula, family, **options).beta)


@pytest.mark.parametrize("name", CASES)
def test_replicates(name, size, race, best, note, process, tmp_path):
    design, count, rust_nodes, r_nodes = CASES[name]
    count = max(size(count * 1000) // 1000, 2)
    records, rivals, few = design.records(count, seed=5), {}, min(count, 40)

    def ours():
        return fr.fit(records, design.formula, design.family, by="replicate")

    fit = ours()
    assert set(fit.summary["status"].to_pylist()) == {"ok"}
    coefficients = np.column_stack([fit.estimates["b_intercept"], fit.estimates["b_x"]])
    columns = {key: records[key].to_numpy().reshape(count, -1) for key in records.column_names[1:]}
    tasks = [
        ({key: x[k].astype(str) if key in "gh" else x[k] for key, x in columns.items()}, design, rust_nodes)
        for k in range(min(count, 200))
    ]
    with multiprocessing.get_context("spawn").Pool(CORES) as pool:
        theirs = np.array(pool.map(rust_fit, tasks))
        rivals["glmm"] = best(lambda: pool.map(rust_fit, tasks), 3) * count / len(tasks)
    note({"glmm difference": float(np.abs(theirs - coefficients[: len(tasks)]).max())})
    assert np.abs(theirs - coefficients[: len(tasks)]).max() < 0.02
    if shutil.which("Rscript"):
        seconds, theirs = design.in_r(records.slice(0, 1000 * few), tmp_path, "lme4", r_nodes, CORES)
        rivals["lme4"] = seconds * count / few
        note({"lme4 difference": float(np.abs(theirs[:, 1:3] - coefficients[:few]).max())})
    note({"ms a replicate": 1000 * race(ours, 3, **rivals)["fastresid"] / count})
    pq.write_table(records, tmp_path / "all.parquet")
    options = ["--formula", design.formula, "--family", design.family, "--by", "replicate", "-o", tmp_path / "fit"]
    note({"command seconds": process(FASTRESID, "fit", tmp_path / "all.parquet", *options)[0]})


@pytest.mark.parametrize("n", [1000, 1_000_000, 10_000_000])
def test_one_fit(n, size, note, process, tmp_path):
    """As a process, from a Parquet file. Its working memory is its peak less that of a fit of 1,000 records."""
    for name, count in (("few", 1000), ("all", size(n))):
        pq.write_table(Design(clusters=count // 20, size=20).records(1), tmp_path / f"{name}.parquet")
    command = [FASTRESID, "fit", "--formula", Design().formula, "--family", "binomial"]
    process(*command, tmp_path / "all.parquet")  # compiles
    seconds, peak = process(*command, tmp_path / "all.parquet")
    note(
        {
            "process seconds": seconds,
            "peak megabytes": peak,
            "megabytes": peak - process(*command, tmp_path / "few.parquet")[1],
        }
    )


def test_large_crossed(size, race, note, tmp_path):
    design = Design("gaussian", size(100_000) // 20, 20, crossed=size(100_000) // 50)
    records, seconds = design.records(1), None
    fit = fr.fit(records, design.formula, design.family)
    if shutil.which("Rscript"):
        seconds, theirs = design.in_r(records, tmp_path, "lme4")
        assert fit.summary["loglik"][0].as_py() > theirs[0, 0] - 1e-4
    race(lambda: fr.fit(records, design.formula, design.family), 1, lme4=seconds)
