"""Simulates outcomes for a batch, several draws at a time."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastresid.engine.binding.batch import Batch, Grouping
from fastresid.engine.binding.job import Job
from fastresid.engine.device.runtime import Runtime, per_record
from fastresid.kernels import draws
from fastresid.kernels.families import Data
from fastresid.kernels.links import POSITIVE, UNIT
from fastresid.kernels.numerics.tails import HUGE
from fastresid.kernels.residuals import means

MAX_DRAWS = 1_000_000
_ATTEMPTS = 200  # each succeeds more often than not


def draw_keys(keys: np.ndarray, span: range) -> np.ndarray:
    """The keys of each draw in turn. A draw owns a stretch of its key's stream."""
    return (keys + draws.advance(np.arange(span.start, span.stop, dtype=np.uint64)[:, None] << 20)).ravel()


def spans(count: int, records: int, runtime: Runtime) -> Iterator[range]:
    """The draws in lots that fill a few blocks, so memory does not grow with their number."""
    lot = max(2 * runtime.block // max(records, 1), 1)
    return (range(start, min(start + lot, count)) for start in range(0, count, lot))


@dataclasses.dataclass
class Sampler:
    """Independent draws, one for each key."""

    runtime: Runtime
    keys: np.ndarray
    used: int = 0

    def _run(self, kernel: Callable[..., Any], rows: Any, *args: Any) -> np.ndarray:
        keys = self.keys[rows]
        return self.runtime.over_records(
            kernel, (), len(keys), keys, np.uint64(self.used), *args, light=kernel is draws.uniform
        )

    def _next(self, kernel: Callable[..., Any], *args: Any, retry: Any = None) -> np.ndarray:
        """Each record tries again on its own counter until it succeeds, so its draw is the same in any company."""
        start, args = self.used, tuple(np.asarray(arg, np.float64) for arg in args)
        values = self._run(kernel, slice(None), *args)
        rows = np.flatnonzero(np.isnan(values) if retry else [])
        for _ in range(_ATTEMPTS):
            if not len(rows):
                break
            self.used += 4
            values[rows] = again = self._run(retry, rows, *(arg[rows] if arg.ndim else arg for arg in args))
            rows = rows[np.isnan(again)]
        self.used = start + 4 * (_ATTEMPTS + 1)
        return values

    def uniform(self) -> np.ndarray:
        return self._next(draws.uniform)

    def normal(self) -> np.ndarray:
        return self._next(draws.normal)

    def _log_gamma(self, shape: Any) -> np.ndarray:
        return self._next(draws.log_gamma, shape, retry=draws.log_gamma)

    def gamma(self, shape: Any) -> np.ndarray:
        return np.exp(self._log_gamma(shape))

    def beta(self, a: Any, b: Any) -> tuple[np.ndarray, np.ndarray]:
        odds = np.exp(self._log_gamma(a) - self._log_gamma(b))
        return 1 / (1 + 1 / odds), 1 / (1 + odds)

    def _count(self, n: Any, p: Any) -> np.ndarray:
        return self._next(draws.count_by_inversion, n, p, retry=draws.count_by_rejection)

    def poisson(self, mean: Any) -> np.ndarray:
        """Past 1e30 a count differs from its mean by less than rounding."""
        return np.where(mean < 1e30, self._count(HUGE, np.where(mean < 1e30, mean, 0) / HUGE), mean)

    def binomial(self, n: Any, p: Any, comp: Any) -> np.ndarray:
        if np.ndim(n) == 0 and n == 1:
            return (self.uniform() < p).astype(np.float64)
        count = self._count(n, np.minimum(p, comp))
        return np.where(p <= comp, count, n - count)


def tiled(tree: Any, times: int) -> Any:
    return tree if times == 1 else per_record(lambda x: np.tile(x, times), tree)


def outcomes(job: Job, data: Data, eta: np.ndarray, keys: np.ndarray, span: range) -> np.ndarray:
    """(draws, records), at predictors of that shape."""
    family, d = job.family, tiled(data._replace(y=None), len(span))
    sampler = Sampler(job.runtime, draw_keys(keys, span))
    mu, comp = job.runtime.over_records(means, (family, job.link), eta.size, eta.ravel(), light=True)
    with np.errstate(all="ignore"):
        y = family.draw(mu, comp, d, sampler)
    if d.zero is not None:
        y[sampler.uniform() < d.zero] = 0
    if not family.discrete and family.means in (POSITIVE, UNIT):  # round into the open support, not onto its edge
        y = np.clip(y, np.finfo(float).tiny, np.nextafter(family.means[1], 0))
    return y.reshape(eta.shape)


def new_effects(batch: Batch, factor: Grouping, keys: np.ndarray, span: range) -> np.ndarray:
    """(terms, draws, clusters), from the random-effects distribution."""
    sampler = Sampler(batch.job.runtime, draw_keys(keys, span))
    u = np.stack([sampler.normal().reshape(len(span), -1) for _ in factor.z])
    return np.einsum("ijc,jdc->idc", batch.cluster_roots(factor), u)


def _valid_predictors(batch: Batch, cluster_keys: list[np.ndarray], span: range) -> np.ndarray:
    """(draws, records), at new effects. A cluster whose effects give an invalid mean draws them again."""
    factors, domain = batch.factors, batch.job.link.domains.get(batch.job.family.means)
    effects = [new_effects(batch, factor, keys, span) for factor, keys in zip(factors, cluster_keys, strict=True)]
    for _ in range(_ATTEMPTS):
        eta = sum(map(Grouping.shift, factors, effects), np.broadcast_to(batch.eta, (len(span), batch.n)))
        if domain is None or not factors or not (invalid := (eta <= domain[0]) | (eta >= domain[1])).any():
            return eta
        cluster_keys = [draws.mix(keys) for keys in cluster_keys]
        effects = [
            np.where(factor.clusters.max(invalid), new_effects(batch, factor, keys, span), old)
            for factor, keys, old in zip(factors, cluster_keys, effects, strict=True)
        ]
    words = "invalid mean: hardly any random effects give a valid one in {}".format
    batch.fail(batch.reasons(np.logical_or.reduce(invalid), lambda record: words(batch.locate(record))))
    return eta


def new_cluster_outcomes(batch: Batch, purpose: str) -> Callable[[range], np.ndarray]:
    """A function from some draws to their outcomes, (draws, records), with random effects drawn afresh."""
    keys, data = batch.keys.records(purpose), batch.distribution
    cluster_keys = [batch.keys.clusters(factor, purpose) for factor in batch.factors]

    def draw(span: range) -> np.ndarray:
        return outcomes(batch.job, data, _valid_predictors(batch, cluster_keys, span), keys, span)

    return draw
