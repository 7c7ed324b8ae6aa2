"""The checks' scores for some groups, a piece at a time, on as many quadrature nodes as they need."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import pyarrow as pa

from fastresid.engine.binding.job import Job
from fastresid.engine.binding.keys import as_uniforms
from fastresid.engine.execution.layout import bounds_of
from fastresid.engine.likelihood.rules import LADDERS
from fastresid.glmm.checks.faults.base import Check, View
from fastresid.glmm.checks.faults.outliers import listing, most_extreme
from fastresid.glmm.checks.records import Piece, Records
from fastresid.glmm.checks.reference import Columns
from fastresid.io.values.partition import Partition

R = TypeVar("R")
Each = Callable[[Callable[[Records], R]], list[R]]  # what a function gives for each part of the groups' records
# The nodes on each axis, by terms: the fewest that are tried, and then a likelihood's own.
_NODES = {terms: (*fewest, *LADDERS[terms][1:]) for terms, fewest in {1: (4, 7), 2: (3, 5), 3: (3,)}.items()}
_ROUGH_NODES = {1: 5, 2: 3, 3: 3}  # where the means are simulated, and so need not be exact
_PIECE = 60_000  # records, which fill a block
_TRIED, _FIRST_RUNGS = 256, 3  # the fewest units on which the nodes are chosen, and the rules that are tried first
_BIAS, _NOISE = 0.01, 0.02  # the error that a rule may have, in sds: in the total of all units, and in one
_GAIN = 3.0  # in accuracy from one rule to the next, at the least
_LEAST_SD = 0.01  # that a unit's score is taken to have


class Observed(NamedTuple):
    """With a row for each group."""

    scores: np.ndarray
    unconverged: np.ndarray  # clusters whose modes were not found
    sums: list[Any]  # each check's description
    outliers: list[pa.Table]


class Scoring:
    """If `whole`, units are not simulated apart: each copy is of a group's whole data."""

    def __init__(self, job: Job, checks: Sequence[Check], each: Each[Any], count: int, *, known: bool, whole: bool):
        self._job, self._checks, self.each = job, checks, each
        self._count, self._known, self.whole = count, known, whole
        self.has_effects, self._tails = bool(job.model.random), any(check.tails for check in checks)
        # Each group's place on the ladder. Simulated scores need only the right spread, and so fewer nodes.
        self._rungs, self.rough_rungs = np.zeros((2, count), int)
        self.own, self.columns = 0, list[Columns]()

    def _ladder(self, records: Records) -> Sequence[int]:
        terms = len(records.sample.factors[records.lead].z) if records.sample.factors else 0
        return (1,) if terms not in _NODES else (_ROUGH_NODES[terms],) if self.whole else _NODES[terms]

    def _scores(self, view: View) -> np.ndarray:
        """(parts, scores)."""
        scores, columns = [] if self._known else view.own_scores(), []
        self.own = len(scores)
        for check, inputs in zip(self._checks, view.piece.inputs, strict=True):
            tested, given = check.scores(view, inputs)
            start = len(scores)
            columns.append(Columns(check, start, start + len(given), start + len(given) + len(tested)))
            scores += [*given, *tested]
        self.columns = columns
        return np.array(scores, float).reshape(len(scores), view.parts.count).T

    def over(
        self, records: Records, units: np.ndarray, rungs: np.ndarray, work: Callable[[Piece, np.ndarray, int], R]
    ) -> Iterator[R]:
        """`work` on pieces of these units, with their places among them and their nodes."""
        ladder, size, tasks = self._ladder(records), self._job.fewer(_PIECE), []
        rungs = np.minimum(rungs[records.rows[units]], len(ladder) - 1)
        for rung in np.unique(rungs).tolist():
            places = np.flatnonzero(rungs == rung)
            starts = bounds_of(records.units.sizes[units[places]])
            count = -(-starts[-1] // size)
            count += count % 2 * (starts[-1] > size // 4)  # so that two threads share even a little work
            even = -(-starts[-1] // count)
            tasks += [(own, ladder[rung]) for own in np.split(places, np.flatnonzero(np.diff(starts[:-1] // even)) + 1)]
        return self._job.runtime.stream(
            lambda task: work(records.piece(units[task[0]]), *task), tasks, lambda _: len(tasks) == 1
        )

    def choose_nodes(self, units: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """The fewest for which finer ones change no total. Gives the groups for which the finest still do."""
        if self.whole or not self.has_effects:
            return np.zeros(self._count, bool)
        going, rough, rates = wanted.copy(), wanted.copy(), np.maximum(_TRIED, 4 * np.sqrt(units)) / units
        top = len(_NODES[sum(len(effect.terms) for effect in self._job.model.random)]) - 1

        def tried(rungs: Sequence[int], records: Records) -> list[tuple[np.ndarray, np.ndarray]]:
            chosen = np.flatnonzero(going[records.rows] & (as_uniforms(records.unit_keys) < rates[records.rows]))

            def work(piece: Piece, places: np.ndarray, _: int) -> tuple[np.ndarray, np.ndarray]:
                nodes = [self._ladder(records)[rung] for rung in rungs]
                scores = self._job.runtime.map(functools.partial(self.of_units, piece), nodes)
                return piece.sample.index, np.stack(scores, axis=1)

            return list(self.over(records, chosen, self._rungs, work))

        rungs = range(_FIRST_RUNGS)
        while found := list(itertools.chain(*self.each(functools.partial(tried, rungs)))):
            groups, scores = (np.concatenate(x) for x in zip(*found, strict=True))
            scores = np.nan_to_num(scores, posinf=0, neginf=0)
            errors, finest = scores[:, :-1] - scores[:, -1:], scores[:, -1:]
            bias, noise, squares = (self._by_group(groups, x) for x in (errors, errors**2, finest**2 + _LEAST_SD**2))
            # Rules converge fast, so the finest is taken to err far less than the one before it.
            bias, noise = (np.append(x, x[:, -1:] / _GAIN**2, axis=1) for x in (bias**2, noise))
            is_near = (noise <= _NOISE**2 * squares).all(axis=2)
            is_exact = is_near & (bias <= _BIAS**2 * squares * np.minimum(rates, 1)[:, None, None]).all(axis=2)
            for chosen, open_, fits in ((self.rough_rungs, rough, is_near), (self._rungs, going, is_exact)):
                chosen[open_] = (rungs[0] + fits.argmax(axis=1))[open_]
                open_ &= ~fits.any(axis=1)
            if not going.any() or rungs[-1] == top:
                break
            rungs = range(rungs[-1], min(rungs[-1] + 2, top) + 1)
        return going

    def _by_group(self, groups: np.ndarray, values: np.ndarray) -> np.ndarray:
        totals = np.zeros((self._count, *values.shape[1:]))
        np.add.at(totals, groups, values)
        return totals

    def observed(self, wanted: np.ndarray, listed: int | None, also: Callable[[Records], None]) -> Observed | None:
        def work(piece: Piece, places: np.ndarray, nodes: int) -> Observed:
            units = piece.sample.groups
            starts = np.flatnonzero(np.diff(piece.sample.index, prepend=-1))
            view = View(piece, Partition(np.append(units.first[starts], units.n)), nodes, tails=self._tails)

            def placed(values: np.ndarray) -> np.ndarray:
                out = np.zeros((self._count, *values.shape[1:]), values.dtype)
                out[piece.sample.index[starts]] = values
                return out

            sums = [check.describe(view, inputs) for check, inputs in zip(self._checks, piece.inputs, strict=True)]
            outliers = [listing(view, listed)] if self._tails and listed != 0 else []
            return Observed(
                placed(self._scores(view)), placed(view.unconverged()), jax.tree.map(placed, sums), outliers
            )

        def joined(first: Observed, second: Observed) -> Observed:
            sums = [check.joined(a, b) for check, a, b in zip(self._checks, first.sums, second.sums, strict=True)]
            outliers = first.outliers + second.outliers
            outliers = [most_extreme(outliers, listed)] if len(outliers) > 64 else outliers
            return Observed(first.scores + second.scores, first.unconverged + second.unconverged, sums, outliers)

        def of_part(records: Records) -> list[Observed]:
            also(records)
            units = np.flatnonzero(wanted[records.rows])
            return [functools.reduce(joined, self.over(records, units, self._rungs, work))] if len(units) else []

        found = list(itertools.chain(*self.each(of_part)))
        return functools.reduce(joined, found) if found else None

    def of_units(self, piece: Piece, nodes: int) -> np.ndarray:
        """(units, scores), with NaN where a mode was not found."""
        view = View(piece, piece.sample.groups, nodes, tails=self._tails)
        scores = self._scores(view)
        scores[view.unconverged() > 0] = np.nan
        return scores
