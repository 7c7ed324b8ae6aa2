"""Simulates outcomes for a batch, several draws at a time. The draws of a lot are laid end to end."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fastresid.engine.binding.batch import Batch, Grouping
from fastresid.engine.binding.job import Job
from fastresid.engine.device.runtime import per_record
from fastresid.engine.execution.blocks import Columns, Load, Sums, finish
from fastresid.io.values.partition import Partition
from fastresid.kernels import draws, stages
from fastresid.kernels.block import Stage
from fastresid.kernels.families.base import Data
from fastresid.kernels.scene import Cargo, Drawn

MAX_DRAWS = 1_000_000
_ATTEMPTS = 200  # at effects that give valid means


def keys_of_copies(keys: np.ndarray, copies: np.ndarray, terms: int = 1) -> np.ndarray:
    """For each term, the keys of these draws. A draw owns a part of its key's stream, which its terms divide."""
    of_terms = np.arange(terms, dtype=np.uint64).reshape(-1, *[1] * copies.ndim) * draws.STRETCH
    return (keys + draws.advance((copies.astype(np.uint64) << 20) + of_terms)).ravel()


def draw_keys(keys: np.ndarray, lot: range, terms: int = 1) -> np.ndarray:
    """For each term, the keys of each draw in turn."""
    return keys_of_copies(keys, np.arange(lot.start, lot.stop)[:, None], terms)


def lots(count: int, records: int, job: Job) -> Iterator[range]:
    """The draws in lots that fill a block or two, so memory does not grow with their number."""
    size = max(job.fewer(int(1.95 * job.runtime.block)) // max(records, 1), 1)
    return (range(start, min(start + size, count)) for start in range(0, count, size))


def repeated(tree: Any, times: int) -> Any:
    return tree if times == 1 else per_record(lambda x: np.tile(x, times), tree)


def to_draw(job: Job, data: Data, eta: np.ndarray, keys: np.ndarray, lot: range) -> Load:
    """Records whose outcomes the device will draw, at predictors of shape (draws, records)."""
    d = repeated(data._replace(y=None), len(lot))
    return Load(job, Cargo(d._replace(y=Drawn(draw_keys(keys, lot), eta.ravel())), eta.ravel()), hoist=False)


def outcomes(load: Load, times: int) -> np.ndarray:
    """(draws, records)."""
    last = Columns(Stage(stages.outcome_records), None, 1, len(load.records.eta))
    finish(load, last)
    return last.values[0].reshape(times, -1)


def totals(load: Load, clusters: Partition, times: int) -> np.ndarray:
    """(draws, clusters): the outcomes stay on the device."""
    last = Sums(Stage(stages.outcome_sums), None, clusters.repeated(times))
    finish(load, last)
    return last.totals().reshape(times, -1)


def new_effects(batch: Batch, factor: Grouping, keys: np.ndarray, lot: range) -> np.ndarray:
    """(terms, draws, clusters), from the random-effects distribution."""
    keys = draw_keys(keys, lot, len(factor.z))
    u = batch.job.runtime.over_records(draws.normals, (), len(keys), keys)
    return batch.cluster_roots(factor).times(u.reshape(len(factor.z), len(lot), -1))


def valid_predictors(
    job: Job, fixed: np.ndarray, factors: Sequence[Any], keys: list[np.ndarray], draw: Callable[[int, np.ndarray], Any]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Predictors with new effects, and any records whose mean stays invalid although their clusters draw again.

    `draw` gives a factor's effects, from its number and its clusters' keys.
    """
    domain, effects = job.link.domains.get(job.family.means), [draw(k, own) for k, own in enumerate(keys)]
    for _ in range(_ATTEMPTS):
        eta = sum((factor.shift(own) for factor, own in zip(factors, effects, strict=True)), fixed)
        if domain is None or not factors or not (invalid := (eta <= domain[0]) | (eta >= domain[1])).any():
            return eta, None
        keys = [draws.mix(own) for own in keys]
        effects = [np.where(factors[k].clusters.max(invalid), draw(k, own), effects[k]) for k, own in enumerate(keys)]
    return eta, invalid


class NewClusters:
    """Draws of a batch's records with random effects drawn afresh."""

    def __init__(self, batch: Batch, purpose: str) -> None:
        self._batch, self._keys = batch, batch.keys.records(purpose)
        self._cluster_keys = [batch.keys.clusters(factor.name, purpose) for factor in batch.factors]

    def _predictors(self, lot: range) -> np.ndarray:
        """(draws, records)."""
        batch = self._batch

        def effects(k: int, keys: np.ndarray) -> np.ndarray:
            return new_effects(batch, batch.factors[k], keys, lot)

        fixed = np.broadcast_to(batch.eta, (len(lot), batch.n))
        eta, invalid = valid_predictors(batch.job, fixed, batch.factors, self._cluster_keys, effects)
        if invalid is not None:
            words = "invalid mean: hardly any random effects give a valid one in {}".format
            batch.fail(batch.reasons(np.logical_or.reduce(invalid), lambda record: words(batch.locate(record))))
        return eta

    def load(self, lot: range) -> Load:
        return to_draw(self._batch.job, self._batch.distribution, self._predictors(lot), self._keys, lot)

    def outcomes(self, lot: range) -> np.ndarray:
        """(draws, records)."""
        return outcomes(self.load(lot), len(lot))
