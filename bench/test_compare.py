"""Matching and summarising two candidates, reading NONMEM tables, and the report."""

import sys

import nonmem_files
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastresid as fr
from fastresid.io.nonmem import open_table
from fastresid.io.values.columns import Role


def candidates(n, arrangement="aligned"):
    """Two fits of n records, ten to a subject, each at its own time."""
    random = np.random.default_rng(0)
    subject, time = np.arange(n) // 10, 2.4 * (np.arange(n) % 10 + random.random(n))
    typical = 10 * np.exp(-0.1 * time)
    individual = typical * random.lognormal(0, 0.3, n // 10 + 1)[subject]
    records = {"ID": subject, "TIME": time, "DV": individual * random.lognormal(0, 0.2, n)}
    a, b = (pa.table(records | {"PRED": typical * bias, "IPRED": individual * bias}) for bias in (1, 1.1))
    if arrangement == "shuffled":
        b = b.take(random.permutation(n))
    if arrangement == "incomplete":
        b = b.filter(random.random(n) > 0.01)
    return a, b


def with_fastresid(a, b):
    result = fr.compare({"a": a, "b": b}, "population", match="common")
    return result.summary["rmse"].to_numpy(), result.subjects["mae"].to_numpy(), result.differences["mse_se"][0].as_py()


def from_sums(sums):
    """The same results, from each subject's count and sums."""
    n, difference = sums["n"], sums["square_b"] - sums["square_a"]
    deviations = difference - n * difference.sum() / n.sum()
    error = np.sqrt(len(n) / (len(n) - 1) * np.sum(deviations**2)) / n.sum()
    rmse = [np.sqrt(sums[f"square_{model}"].sum() / n.sum()) for model in "ab"]
    return rmse, np.concatenate([sums[f"absolute_{model}"] / n for model in "ab"]), error


def with_pandas(a, b):
    both = a.merge(b, on=["ID", "TIME"], suffixes=("_a", "_b"))
    assert both.DV_a.equals(both.DV_b)
    columns = {"ID": both.ID}
    for model in "ab":
        residual = both.DV_a - both[f"PRED_{model}"]
        columns |= {f"plain_{model}": residual, f"absolute_{model}": residual.abs(), f"square_{model}": residual**2}
    groups = pd.DataFrame(columns, copy=False).groupby("ID", sort=False)
    return from_sums({name: column.to_numpy() for name, column in groups.sum().assign(n=groups.size()).items()})


def with_polars(a, b):
    both = a.lazy().join(b.lazy(), on=["ID", "TIME"], suffix="_b")
    sums = {"n": pl.len(), "agree": (pl.col("DV") == pl.col("DV_b")).all()}
    for model, column in (("a", "PRED"), ("b", "PRED_b")):
        r = pl.col("DV") - pl.col(column)
        sums |= {f"plain_{model}": r.sum(), f"absolute_{model}": r.abs().sum(), f"square_{model}": (r * r).sum()}
    found = both.group_by("ID").agg(**sums).collect()
    assert found["agree"].all()
    return from_sums({column.name: column.to_numpy() for column in found})


@pytest.mark.parametrize("arrangement", ["aligned", "shuffled", "incomplete"])
def test_compare(race, size, arrangement):
    tables = [table.drop_columns("IPRED").combine_chunks() for table in candidates(size(10_000_000), arrangement)]
    frames, polars = [table.to_pandas() for table in tables], [pl.from_arrow(table) for table in tables]
    ours = with_fastresid(*tables)
    for theirs in (with_pandas(*frames), with_polars(*polars)):
        for mine, other in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(np.sort(mine, axis=None), np.sort(other, axis=None), rtol=1e-9)
    race(lambda: with_fastresid(*tables), pandas=lambda: with_pandas(*frames), polars=lambda: with_polars(*polars))


def test_read_nonmem(race, size, tmp_path):
    random, n = np.random.default_rng(0), size(1_000_000)
    names = ["TIME", "AMT", "WT", "MDV", "IPRED", "IWRES", "CWRES", "DV", "PRED", "RES", "WRES"]
    columns = {"ID": np.arange(n) // 20} | {name: random.normal(3, 5, n) for name in names}
    path = nonmem_files.write(tmp_path / "sdtab1", columns)

    def ours():
        return open_table(path, "the table").read(dict.fromkeys(columns, Role.NUMBER))

    def theirs():
        return pd.read_csv(path, sep=r"\s+", skiprows=1, dtype=float)

    np.testing.assert_allclose(ours().to_pandas(), theirs(), rtol=1e-15)
    race(ours, pandas=theirs)


def test_report(process, note, size, tmp_path):
    paths, page = [tmp_path / "a.parquet", tmp_path / "b.parquet"], tmp_path / "report.html"
    for table, path in zip(candidates(size(10_000_000)), paths, strict=True):
        pq.write_table(table, path)
    options = ["--target", "population,individual", "--error", "proportional=0.2", "--report", page]
    seconds, peak = process(sys.executable, "-m", "fastresid", "compare", *paths, *options)
    note({"seconds": seconds, "peak MB": peak, "page MB": page.stat().st_size / 1e6})
    assert page.stat().st_size < 5e6
