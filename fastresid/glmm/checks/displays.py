"""The numbers behind the plots of a checked model. All groups are pooled, each under its own estimates."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from fastresid.engine import stream
from fastresid.engine.binding.batch import OK, Batch
from fastresid.engine.execution import sampling
from fastresid.engine.targets import evaluate
from fastresid.errors import FastresidError, choose
from fastresid.glmm.checks import clusters, resampling
from fastresid.glmm.checks.check import Checker
from fastresid.glmm.requests import TARGETS, column_name
from fastresid.io.sources import open_source
from fastresid.io.values.columns import Role, decoded, is_text
from fastresid.io.values.numbers import as_numbers

DRAWS = 39  # the range of 39 simulations is a 95% band
COUNT_EDGES = np.unique(np.ceil(np.r_[0:40, 40 * 1.2 ** np.arange(200)]))
_CELLS, _WIDTH, _LINEAR = 1 << 15, 1 / 300, 1e-9


def _histograms(lots: Iterable[np.ndarray], cells: int) -> np.ndarray:
    return np.array([np.bincount(row, minlength=cells) for lot in lots for row in lot])


def sketch(lots: Iterable[np.ndarray]) -> np.ndarray:
    """For each draw, a histogram in cells a third of a percent wide. Unlike sorted values, these add across batches."""
    cells = (np.clip(np.arcsinh(np.nan_to_num(lot) / _LINEAR) / _WIDTH + _CELLS / 2, 0, _CELLS - 1) for lot in lots)
    return _histograms((lot.astype(int) for lot in cells), _CELLS)


def order_statistics(sketches: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """(draws, ranks), with ranks from 0."""
    cells = np.array([np.searchsorted(np.cumsum(row), ranks, "right") for row in sketches])
    return _LINEAR * np.sinh((cells + 0.5 - _CELLS / 2) * _WIDTH)


@dataclasses.dataclass
class Displays:
    target: str  # of the quantile residuals
    columns: dict[str, pa.ChunkedArray]  # by record: of "quantile", "fitted", "mean", "response", "pearson"
    covariates: dict[str, pa.ChunkedArray]
    fitted_target: str
    mean_target: str  # of the mean and of its response and Pearson residuals
    tallies: dict[Any, np.ndarray]  # with a row for each draw; for counts and clusters, the observed first
    cluster_scale: str = ""

    def numbers(self, *names: str) -> list[np.ndarray]:
        """Some columns, over the records that have them all."""
        for name in set(names) - set(self.columns):
            raise FastresidError(f"This plot needs the kind {name!r}. Ask `residuals` for it, or give model=.")
        values = [as_numbers(self.columns[name])[0] for name in names]
        present = functools.reduce(np.logical_and, map(np.isfinite, values))
        if not present.any():
            raise FastresidError("No record has a residual to plot.")
        return values if present.all() else [x[present] for x in values]


class _LacksSequential(Exception):
    pass


def from_model(checker: Checker) -> Displays:
    """A plot has one target, so if any group has no sequential residuals, all show their conditional ones."""
    try:
        return _pooled(checker, exact=checker.exact)
    except _LacksSequential:
        return _pooled(checker, exact=False)


def _as_drawn(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text that holds only numbers, as numbers."""
    numbers, is_word = as_numbers(column)
    return column if is_word is not None and is_word.any() else pa.chunked_array([numbers])


def _pooled(checker: Checker, *, exact: bool) -> Displays:
    job = checker.job
    binary = job.family.has_trials and not job.model.trials
    target = "sequential" if exact else "conditional"
    mean_target = target if exact or job.link.limits(job.family.means) else "marginal"

    def work(batch: Batch) -> tuple[pa.Table, dict[Any, np.ndarray]] | None:
        if not batch.n:
            return None
        if exact and checker.lack_sequential(batch).any():
            raise _LacksSequential
        kinds = ["mean", "response", "pearson"] if binary else []
        values, invalid = evaluate(batch, [mean_target], [*kinds, "quantile"] if exact else kinds)[mean_target]
        if not exact:
            values["quantile"] = resampling.observed_residuals(batch, exact=False, zeros=False).z[0]
        values["fitted"] = evaluate(batch, ["typical"], ["mean"])["typical"].values["mean"]
        usable = batch.groups.spread((batch.status[batch.live] == OK) & ~np.isin(batch.live, list(invalid)))
        tallies: dict[Any, np.ndarray] = {}
        batch = dataclasses.replace(batch, status=batch.status.copy())  # simulated data fail no group
        if not exact:
            tallies["quantile"] = sketch(lot.z[:, usable] for lot in resampling.simulated_residuals(batch, DRAWS))
        if job.family.discrete and not binary:
            lots = map(sampling.NewClusters(batch, "checking").outcomes, sampling.lots(DRAWS, batch.n, job))
            cells = (
                np.searchsorted(COUNT_EDGES, y[:, usable], "right") - 1
                for ys in ([batch.data.y[None]], lots)
                for y in ys
            )
            tallies["counts"] = _histograms(cells, len(COUNT_EDGES))
        for lot in clusters.departures(batch, DRAWS) if batch.factors else ():
            for factor, d in zip(batch.factors, lot, strict=True):
                key, more = ("clusters", factor.name), sketch([d[:, usable[factor.clusters.first]]])
                tallies[key] = np.concatenate([tallies.get(key, more[:0]), more])
        covariates = {f"covariate {name}": decoded(batch.in_use(batch.table[name])) for name in checker.covariates}
        return pa.table(values | covariates).filter(usable), tallies

    def finish(pieces: Iterable[tuple[pa.Table, dict[Any, np.ndarray]] | None]) -> Displays:
        tables, tallies = [], dict[Any, np.ndarray]()
        for table, more in filter(None, pieces):
            tables.append(table)
            tallies = {key: tallies.get(key, 0) + value for key, value in more.items()}
        whole = pa.concat_tables(tables) if tables else pa.table({})
        columns = dict(zip(whole.column_names, whole.columns, strict=True))
        covariates = {name: columns.pop(f"covariate {name}") for name in checker.covariates if tables}
        covariates = {name: _as_drawn(x) if is_text(x.type) else x for name, x in covariates.items()}
        return Displays(target, columns, covariates, "typical", mean_target, tallies, clusters.scale_name(job))

    return stream.run(job, work, finish)


def from_table(table: Any, target: str | None, covariates: list[str], kind: str) -> Displays:
    """From the result of `residuals`. Unless a target is named, the last that has this kind."""
    source = open_source(table, "the residuals")
    having = [name for name in TARGETS if source.has(column_name(name, kind))]
    target = choose("target", target, TARGETS) if target else (having or ["sequential"])[-1]
    names = {key: column_name(target, key) for key in ("quantile", "mean", "response", "pearson")}
    fitted = "typical" if source.has("typical_mean") else target
    names = {key: name for key, name in (names | {"fitted": f"{fitted}_mean"}).items() if source.has(name)}
    read = source.read(dict.fromkeys([*names.values(), *covariates], Role.VALUE)) if names else pa.table({})
    columns = {key: read[name] for key, name in names.items()}
    return Displays(target, columns, {name: read[name] for name in covariates if names}, fitted, target, {})
