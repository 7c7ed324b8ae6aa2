"""The numbers behind the plots of a checked model. All groups are pooled, each under its own estimates."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from fastresid.engine import stream
from fastresid.engine.binding.batch import OK, Batch
from fastresid.engine.binding.job import Job
from fastresid.engine.execution import sampling
from fastresid.engine.targets import evaluate
from fastresid.errors import FastresidError, choose
from fastresid.glmm.checks.faults.dispersion import is_binary
from fastresid.glmm.checks.plots import conditional, departures
from fastresid.glmm.requests import TARGETS, column_name, lacks_held_out
from fastresid.io.sources import open_source
from fastresid.io.values.columns import Role, decoded, is_text
from fastresid.io.values.numbers import as_numbers

DRAWS = 39  # the range of 39 simulations is a 95% band
_MOST_TERMS = 6  # of one factor, whose effects are drawn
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
    tallies: dict[Any, np.ndarray]  # with a row for each draw; but for quantiles, the observed comes first
    cluster_scale: str = ""
    clusters: dict[str, int] = dataclasses.field(default_factory=dict)  # of each factor

    def numbers(self, *names: str) -> list[np.ndarray]:
        """Some columns, over the records that have them all."""
        for name in set(names) - set(self.columns):
            raise FastresidError(f"This plot needs the kind {name!r}. Ask `residuals` for it, or give model=.")
        values = [as_numbers(self.columns[name])[0] for name in names]
        present = functools.reduce(np.logical_and, map(np.isfinite, values))
        if not present.any():
            raise FastresidError("No record has a residual to plot.")
        return values if present.all() else [x[present] for x in values]


def _as_drawn(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text that holds only numbers, as numbers."""
    numbers, is_word = as_numbers(column)
    return column if is_word is not None and is_word.any() else pa.chunked_array([numbers])


class Gatherer:
    """Takes what the plots need from one batch after another, in any order and from any thread."""

    def __init__(self, job: Job, covariates: list[str]) -> None:
        self._job, self._covariates, self._lock = job, covariates, threading.Lock()
        limited = job.link.limits(job.family.means)
        self._exact = not job.model.random or (lacks_held_out(job.model) is None and not limited)
        self._target = "sequential" if self._exact else "conditional"
        self._mean_target = self._target if self._exact or limited else "marginal"
        self._binary = is_binary(job)
        self.clear()

    def clear(self) -> None:
        self._tables, self._tallies, self._clusters = dict[int, pa.Table](), dict[Any, Any](), dict[str, int]()

    def _counts(self, batch: Batch, usable: np.ndarray) -> np.ndarray:
        lots = map(sampling.NewClusters(batch, "checking").outcomes, sampling.lots(DRAWS, batch.n, self._job))
        outcomes = (y[:, usable] for own in ([batch.data.y[None]], lots) for y in own)
        return _histograms((np.searchsorted(COUNT_EDGES, y, "right") - 1 for y in outcomes), len(COUNT_EDGES))

    def _of_clusters(
        self, batch: Batch, usable: np.ndarray, values: dict[str, Any]
    ) -> Iterator[tuple[Any, np.ndarray]]:
        """Each tally's key with the next of its rows. Conditional residuals go into `values`."""
        kept = [usable[factor.clusters.first] for factor in batch.factors]
        for lot in departures.departures(batch, DRAWS):
            for factor, own, chosen in zip(batch.factors, lot, kept, strict=True):
                yield ("clusters", factor.name), sketch([own[:, chosen]])
        sds = [
            batch.cluster_roots(own, np.linalg.norm(own.root, axis=2)[..., None])[:][..., 0].T for own in batch.factors
        ]
        for k, (effects, quantiles) in enumerate(
            conditional.observed_and_simulated(batch, DRAWS, quantiles=not self._exact)
        ):
            for factor, modes, sd, chosen in zip(batch.factors, effects, sds, kept, strict=True):
                for term, b, own in zip(factor.terms[:_MOST_TERMS], modes, sd, strict=False):
                    yield ("effects", f"{term or 1} | {factor.name}"), sketch([(b / own)[:, chosen & (own > 0)]])
            if quantiles is not None and k:
                yield "quantile", sketch([quantiles[:, usable]])
            elif quantiles is not None:
                values["quantile"] = quantiles[0]

    def __call__(self, batch: Batch) -> None:
        if not batch.n:
            return
        batch = dataclasses.replace(batch, status=batch.status.copy())  # what cannot be drawn fails no check
        kinds = ["mean", "response", "pearson"] * self._binary + ["quantile"] * self._exact
        values, invalid = evaluate(batch, [self._mean_target], kinds)[self._mean_target]
        values["fitted"] = evaluate(batch, ["typical"], ["mean"])["typical"].values["mean"]
        usable = batch.groups.spread((batch.status[batch.live] == OK) & ~np.isin(batch.live, list(invalid)))
        rows = collections.defaultdict[Any, list[np.ndarray]](list)
        if self._job.family.discrete and not self._binary:
            rows["counts"].append(self._counts(batch, usable))
        for key, more in self._of_clusters(batch, usable, values) if batch.factors else ():
            rows[key].append(more)
        covariates = {f"covariate {name}": decoded(batch.in_use(batch.table[name])) for name in self._covariates}
        with self._lock:
            self._tables[batch.start] = pa.table(values | covariates).filter(usable)
            for key, parts in rows.items():
                self._tallies[key] = self._tallies.get(key, 0) + np.concatenate(parts)
            for factor in batch.factors:
                self._clusters[factor.name] = self._clusters.get(factor.name, 0) + factor.clusters.count

    def read(self) -> Displays:
        """From a pass of its own, at the model's values."""

        def finish(done: Iterable[None]) -> Displays:
            self.clear()
            collections.deque(done, 0)
            return self.displays()

        return stream.run(self._job, self, finish)

    def displays(self) -> Displays:
        tables = [self._tables[start] for start in sorted(self._tables)]
        whole = pa.concat_tables(tables) if tables else pa.table({})
        columns = dict(zip(whole.column_names, whole.columns, strict=True))
        covariates = {name: columns.pop(f"covariate {name}") for name in self._covariates if tables}
        covariates = {name: _as_drawn(x) if is_text(x.type) else x for name, x in covariates.items()}
        tallies, scale = {key: x for key, x in self._tallies.items() if x.any()}, departures.scale_name(self._job)
        return Displays(self._target, columns, covariates, "typical", self._mean_target, tallies, scale, self._clusters)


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
