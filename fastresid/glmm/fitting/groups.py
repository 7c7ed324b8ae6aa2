"""Work that needs all of a group's records many times over: in lots of small groups, or by reading large ones again."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from fastresid.engine import stream
from fastresid.engine.binding.batch import OK, Batch
from fastresid.engine.binding.job import Job
from fastresid.engine.likelihood import maximum
from fastresid.engine.likelihood.sample import Sample
from fastresid.engine.likelihood.space import Space
from fastresid.glmm.totals import Totals, merge
from fastresid.io.values.labels import describe

R = TypeVar("R")
_LOT = 1 << 17  # records that are worked on side by side, in one thread
_ENTRIES = 1 << 20  # of their groups' information matrices


class Part(maximum.Part):
    """Some records of a batch. Its sample's `index` numbers the groups that are being worked on."""

    def __init__(self, batch: Batch, sample: Sample, index: np.ndarray) -> None:
        super().__init__(dataclasses.replace(sample, index=index))
        self.batch, self.groups = batch, sample.index  # those groups' numbers in the batch
        self.kept: dict[Any, Any] = {}  # for the next function, if the part is held in memory


Parts = Callable[[Callable[[Part], R]], Iterable[R]]  # what a function gives for each part of the groups' records


def summed(parts: Parts[Any]) -> maximum.Summed:
    add = functools.partial(jax.tree.map, np.add)
    return lambda function: functools.reduce(add, parts(function))


def in_lots(
    batch: Batch, sample: Sample, space: Space, work: Callable[[Parts[Any], np.ndarray], R], groups: int = _LOT
) -> list[tuple[np.ndarray, R]]:
    """For each lot of at most so many whole `groups`: their numbers, and `work` of their parts and statuses."""

    def one(lot: Callable[[], Sample]) -> tuple[np.ndarray, R]:
        own = lot()
        part = Part(batch, own, np.arange(len(own.index)))
        return own.index, work(lambda function: [function(part)], batch.status[own.index])

    return batch.job.runtime.map(one, sample.lots(_LOT, min(max(_ENTRIES // max(space.size, 1) ** 2, 1), groups)))


class LargeGroups:
    """The groups that span several batches. `pieces` has each batch's totals, and whether it is a part of one."""

    def __init__(self, job: Job, pieces: Sequence[tuple[Totals, bool]], sample: Callable[[Batch], Sample] = Sample.of):
        self._job, self._sample, self._rows = job, sample, dict[str, int]()
        is_large: list[bool] = []
        for totals, partial in pieces:
            if not partial:
                is_large += [False] * len(totals.statuses["group"])
            elif (name := describe(totals.labels, 0)) not in self._rows:
                self._rows[name] = len(self._rows)
                is_large.append(True)
        self.totals = merge(totals for totals, partial in pieces if partial) if self._rows else None
        # It puts the other groups' results, followed by those of the large ones, in the order of the records.
        self.order = np.argsort(np.argsort(is_large, kind="stable"))

    def parts(self, function: Callable[[Part], R]) -> list[R]:
        """Each call reads the records again."""
        assert self.totals is not None
        status = self.totals.status("group")

        def work(batch: Batch) -> list[R]:
            if not (batch.partial and batch.n and status[row := self._rows[batch.name(0)]] == OK):
                return []
            return [function(Part(batch, self._sample(batch), np.array([row])))]

        return stream.run(self._job, work, lambda found: [result for own in found for result in own])
