"""Every verb through Python and the command line, at three sizes, beside the fastest reference for the same job."""

import functools
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
import references
import test_compare
import test_npde
from inputs import Case, save, worst_difference
from pyarrow import csv

import fastresid as fr

FASTRESID = Path(sys.executable).with_name("fastresid")
SIZES = [1000, 100_000, 10_000_000]
TARGETS = ["conditional", "marginal"]
COUNTS = {"centre": 1.0, "spread": 0.5}
CASES = {
    "bernoulli": Case(),
    "probit": Case(link="probit", sd=0.7, spread=0.6),
    "cloglog": Case(link="cloglog", centre=-1.5, sd=0.7, spread=0.5),
    "binomial": Case(keys=(("trials", "trials"),)),
    "gaussian": Case("gaussian", "identity", (("sigma", 0.8),)),
    "poisson": Case("poisson", "log", **COUNTS),
    "poisson-sqrt": Case("poisson", "sqrt", centre=5.0, sd=0.5, spread=0.4),
    "nbinom2": Case("nbinom2", "log", (("theta", 2.0),), **COUNTS),
    "gamma": Case("gamma", "log", (("shape", 3.0),), **COUNTS),
    "gamma-inverse": Case("gamma", "inverse", (("shape", 3.0),), centre=3.0, sd=0.15, spread=0.1),
    "nbinom1": Case("nbinom1", "log", (("alpha", 1.5),), **COUNTS),
    "beta": Case("beta", "logit", (("precision", 12.0),), sd=0.6, spread=0.5),
    "betabinomial": Case("betabinomial", "logit", (("precision", 8.0), ("trials", "trials")), spread=0.5),
    "zero-inflated": Case("poisson", "log", (("zero_inflation", 0.2),), sd=0.5, **COUNTS),
    "huge-counts": Case("poisson", "log", centre=20.0),
    "no-random-effects": Case("poisson", "log", layout="none", **COUNTS),
    "slope": Case(layout="slope"),
    "nested": Case(layout="nested"),
    "crossed": Case(layout="crossed"),
    "text-labels": Case(layout="text"),
    "shuffled": Case(layout="shuffled"),
    "clusters-of-one": Case(sizes=(1, 1)),
    "one-cluster": Case(sizes=(10**8, 10**8)),
    "small-groups": Case(layout="groups", sizes=(10, 10)),
}
IN_R = dict.fromkeys(["nested", "crossed"], "lme4")
IN_R |= dict.fromkeys(["nbinom1", "beta", "betabinomial", "zero-inflated"], "glmmtmb")
R_LIMIT = 100_000  # R takes minutes and tens of gigabytes at the largest size


def through_the_command_line(process, note, folder, n, *arguments):
    """A cold start compiles the same kernels at any size, so it is timed at the smallest."""
    if n == SIZES[0]:
        note({"cold command seconds": process(FASTRESID, *arguments, FASTRESID_CACHE=str(folder / "cache"))[0]})
    seconds, peak = process(FASTRESID, *arguments)
    note({"command seconds": seconds, "command megabytes": peak})
    for file in folder.glob("*.parquet"):
        file.unlink()


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("name", CASES)
def test_residuals(name, n, size, race, best, note, process, r_rival, tmp_path):
    case = CASES[name]
    table, model = case.records(size(n), seed=1).drop_columns("b"), case.model()
    arguments = save(tmp_path, table, model)
    result, rivals, theirs = fr.residuals(table, model, TARGETS, by=case.by), {}, None
    assert result.column(-1).null_count == 0
    if name not in IN_R:
        label = "statsmodels" if case.layout == "none" else "numba"
        rivals[label] = (
            references.with_statsmodels(table) if case.layout == "none" else references.with_numba(case, table)
        )
        theirs = rivals[label]()
    elif n <= R_LIMIT:
        rivals[IN_R[name]] = r_rival(IN_R[name], tmp_path)
        theirs = rivals[IN_R[name]] and csv.read_csv(tmp_path / "rival.csv")
    if theirs is not None:
        # A residual of a count near 1e9 has the rounding of its mean in it.
        difference = worst_difference(
            result.select([c for c in result.column_names if name != "huge-counts" or "mean" in c]), theirs
        )
        assert difference < (1e-4 if name in IN_R else 1e-6)
        note(difference=difference)
    del result, theirs
    race(lambda: fr.residuals(table, model, TARGETS, by=case.by), 5 if n > R_LIMIT else 15, **rivals)
    if n == SIZES[-1]:
        table = case.records(size(n // 10), seed=1)
        note({"seconds at a tenth": best(lambda: fr.residuals(table, model, TARGETS, by=case.by), 5)})
    options = ["--target", ",".join(TARGETS), *(["--by", case.by] if case.by else []), "-o", tmp_path / "out.parquet"]
    through_the_command_line(process, note, tmp_path, n, "residuals", *arguments, *options)


POISSON = Case("poisson", "log", **COUNTS)


def glmm_job(verb, n, folder):
    """A function that runs the verb, its records, and the arguments that give the command line the same."""
    table, model = POISSON.records(n, seed=2).drop_columns("b"), POISSON.model()
    table = table.append_column("replicate", [table["cluster"].to_numpy() // 50])
    arguments = save(folder, table, model)
    ours = {
        "summarize": lambda: fr.summarize(table, model),
        "check": lambda: fr.check(table, model),
        "simulate": lambda: fr.simulate(table, model, 5),
        "study": lambda: fr.study(arguments[0], model, tempfile.mkdtemp(dir=folder), by="replicate"),
    }
    return ours[verb], table, arguments


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("verb", ["summarize", "check", "simulate", "study"])
def test_verbs(verb, n, size, race, best, note, process, r_rival, tmp_path):
    if n == SIZES[-1]:
        tenth = glmm_job(verb, size(n // 10), tmp_path)[0]
        tenth()  # compiles
        note({"seconds at a tenth": best(tenth, 3)})
    ours, table, arguments = glmm_job(verb, size(n), tmp_path)
    result, rivals = ours(), {}
    if verb == "summarize":
        residuals = references.with_numba(POISSON, table)

        def sums():
            columns = [column.to_numpy() for column in residuals().columns]
            return [
                (columns[k + 2] @ columns[k + 2], columns[k + 1] @ columns[k + 1], columns[k + 1].mean())
                for k in (0, 3)
            ]

        assert np.allclose(result["pearson_chi2"], [row[0] for row in sums()], rtol=1e-8)
        rivals["numba"] = sums
    elif verb != "study" and n <= R_LIMIT:
        rivals["DHARMa" if verb == "check" else "lme4"] = r_rival(
            *(["dharma", tmp_path, "all"] if verb == "check" else ["simulate", tmp_path, 5])
        )
    del result
    race(ours, 1 if n > R_LIMIT and verb in ("check", "study") else 5, **rivals)
    options = {"simulate": ["--draws", 5], "study": ["--by", "replicate"]}.get(verb, [])
    if verb == "study" and n == SIZES[0]:  # each run needs a folder of its own, or it would only resume
        cache = str(tmp_path / "cache")
        note(
            {
                "cold command seconds": process(
                    FASTRESID, verb, *arguments, *options, "-o", tmp_path / "cold", FASTRESID_CACHE=cache
                )[0]
            }
        )
    output = tmp_path / ("out" if verb == "study" else "out.parquet")
    through_the_command_line(process, note, tmp_path, n * (verb != "study"), verb, *arguments, *options, "-o", output)


def nlme_job(verb, n):
    """A function that runs the verb, and its tables. For npde and vpc, n counts simulated rows."""
    if verb == "compare":
        tables = test_compare.candidates(n, "shuffled")
        return functools.partial(test_compare.with_fastresid, *tables), tables
    replicates = min(n // 20, 1000)
    tables = test_npde.simulated_study(n // replicates // 10 * 10, replicates)
    return functools.partial(getattr(fr, verb), *tables), tables


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("verb", ["compare", "npde", "vpc"])
def test_nlme_verbs(verb, n, size, race, best, note, process, tmp_path):
    if n == SIZES[-1]:
        note({"seconds at a tenth": best(nlme_job(verb, size(n // 10))[0], 5)})
    (ours, tables), rivals = nlme_job(verb, size(n)), {}
    result = ours()
    if verb == "compare":
        frames = [pl.from_arrow(table) for table in tables]
        rivals["polars"] = lambda: test_compare.with_polars(*frames)
        assert np.allclose(result[0], rivals["polars"]()[0], rtol=1e-10)
    elif verb == "npde":
        rivals["numpy"] = lambda: test_npde.loop_over_subjects(*tables)
        assert np.allclose(result.table["npde"], rivals["numpy"]()[1], atol=1e-9)
    race(ours, 5, **rivals)
    paths = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    for table, path in zip(tables, paths, strict=True):
        pq.write_table(table, path)
    options = ["--target", "population"] * (verb == "compare")
    through_the_command_line(process, note, tmp_path, n, verb, *paths, *options, "-o", tmp_path / "out.parquet")
