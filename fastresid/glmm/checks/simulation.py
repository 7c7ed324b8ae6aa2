"""Simulates copies of some groups' units, in rounds, until each group has enough for its p-values."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastresid.engine.binding.keys import as_uniforms
from fastresid.engine.execution.layout import ranks
from fastresid.glmm.checks.records import Piece, Records, new_scores
from fastresid.glmm.checks.reference import Simulated
from fastresid.glmm.checks.scoring import Scoring
from fastresid.kernels.draws import mix

_FIRST_UNITS, _FIRST_COPIES = 3000, 512  # that are simulated at first, unless `draws` is given
_FIRST_RECORDS = 500_000  # large units start with fewer
_MOST_UNITS, _MOST_SCORES = 1 << 19, 1 << 24  # that are held for one group
_MOST_COPIES = 8192  # of whole data sets, unless `draws` asks for more
_UNITS_A_DRAW, _FEWEST_UNITS = 16, 1024
_PLANNED = 1 << 19  # copies of units at a time
# Clusters with large effects rule the scores' variances, so most others are passed over. Beyond each of these sizes
# of a standardised effect, twice as many are kept. That leaves about one in `_THINNING`.
_SIZES, _THINNING = np.array([1.0, 1.5, 2.0]), 4.5


class Case(Protocol):
    pending: list[Any]

    def weigh(self, simulated: Simulated, *, last: bool) -> float: ...


class _Drawn(NamedTuple):
    """A row for each simulated unit."""

    key: np.ndarray  # of its unit
    copy: np.ndarray
    importance: np.ndarray
    repeats: np.ndarray
    scores: np.ndarray


def _copies(rates: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """How many each unit gets. Where that would be less than one, some units get one."""
    return np.where(rates < 1, as_uniforms(keys) < rates, np.ceil(rates)).astype(int)


def _repeats(records: Records, units: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """How many copies each of these is to stand for; 0 if it is passed over."""
    keys, terms = records.cluster_keys(0, records.units.first)[units], len(records.sample.factors[0].z)
    size = np.sqrt((new_scores(records.sample.job, keys, copies, terms) ** 2).mean(axis=0))
    repeats = 1 << (len(_SIZES) - np.searchsorted(_SIZES, size))
    return repeats * ((mix(keys).view(np.int64) + copies) % repeats == 0)


class _Rounds:
    def __init__(self, scoring: Scoring, *, thinned: bool) -> None:
        self._scoring, self._thinned = scoring, thinned
        self._held = collections.defaultdict[int, list[_Drawn]](list)

    def _pieces(self, records: Records, keys: np.ndarray, first: np.ndarray, counts: np.ndarray) -> Iterator[Any]:
        """So many copies of each unit, numbered from `first`, with their groups. `keys` are the records'."""
        units = np.arange(records.units.count).repeat(counts)
        copies = first[units] + ranks(counts)
        repeats = _repeats(records, units, copies) if self._thinned else np.ones(len(units), int)
        units, copies, repeats = (x[repeats > 0] for x in (units, copies, repeats))

        def work(piece: Piece, places: np.ndarray, nodes: int) -> list[tuple[int, _Drawn]]:
            piece.simulate(copies[places], keys[piece.records])
            own, scores = units[places], self._scoring.of_units(piece, nodes)
            drawn = _Drawn(records.unit_keys[own], copies[places], records.importance[own], repeats[places], scores)
            bounds = np.flatnonzero(np.diff(groups := records.rows[own], prepend=-1, append=-1))
            return [
                (groups[a], self._summed([_Drawn(*(x[a:b] for x in drawn))])) for a, b in itertools.pairwise(bounds)
            ]

        found = self._scoring.over(records, units, self._scoring.rough_rungs, work) if len(units) else ()
        return itertools.chain.from_iterable(found)

    def _summed(self, parts: list[_Drawn]) -> _Drawn:
        """As one. If whole data sets are simulated, each is a row."""
        drawn = parts[0] if len(parts) == 1 else _Drawn(*map(np.concatenate, zip(*parts, strict=True)))
        if not self._scoring.whole:
            return drawn
        order = np.argsort(drawn.copy, kind="stable")
        copies, starts = np.unique(drawn.copy[order], return_index=True)
        ones = np.ones(len(copies), int)
        return _Drawn(ones, copies, ones, ones, np.add.reduceat(drawn.scores[order], starts))

    def add(self, old: np.ndarray, new: np.ndarray) -> None:
        """The copies that raise each group's rate, in copies for each unit, from `old` to `new`."""

        def of_part(records: Records) -> dict[int, _Drawn]:
            importance = 1.0 if self._scoring.whole else records.importance
            first, last = (_copies(rates[records.rows] * importance, records.unit_keys) for rates in (old, new))
            more, found = last - first, collections.defaultdict[int, list[_Drawn]](list)
            if more.any():
                keys, own = np.empty(records.sample.n, np.uint64), records.of_units(np.flatnonzero(more))
                keys[own], step = records.record_keys(own), max(_PLANNED // int(np.count_nonzero(more)), 1)
                for done in range(0, more.max(), step):
                    for row, drawn in self._pieces(records, keys, first + done, np.clip(more - done, 0, step)):
                        found[row].append(drawn)
            return {row: self._summed(parts) for row, parts in found.items()}

        for found in self._scoring.each(of_part):
            for row, drawn in found.items():
                self._held[row].append(drawn)

    def of_group(self, row: int, rate: float) -> Simulated:
        self._held[row] = [drawn := self._summed(self._held[row])]
        order = np.argsort(mix(drawn.key.view(np.uint64)) + drawn.copy.view(np.uint64))
        rates, repeats = rate * drawn.importance[order], drawn.repeats[order]
        weights = repeats / np.where(rates < 1, rates, np.ceil(rates))
        return Simulated(drawn.scores[order], weights, repeats, self._scoring.whole)


def simulate_until_settled(
    scoring: Scoring, cases: Mapping[int, Case], units: np.ndarray, records: np.ndarray, draws: int | None
) -> None:
    """`units` and `records` are each group's numbers of them."""
    width, thinned = max(scoring.columns[-1].end, 1), scoring.has_effects and not scoring.whole
    per_unit = (_THINNING if thinned else 1.0) / units
    most = min(_MOST_UNITS, _MOST_SCORES / width) * per_unit
    if scoring.whole:
        rates = np.full(len(units), float(draws or max(_FIRST_COPIES, 8 * width)))
        most = np.full(len(units), float(draws or _MOST_COPIES))
    elif draws is None:
        first = np.clip(_FIRST_RECORDS * units / records, _FIRST_COPIES, _FIRST_UNITS)
        rates = np.maximum(first, 64 * width) * per_unit
    else:
        rates = np.maximum(np.minimum(units, _UNITS_A_DRAW) * draws, _FEWEST_UNITS) * per_unit
    done, rounds = np.zeros(len(units)), _Rounds(scoring, thinned=thinned)
    while pending := [row for row, case in cases.items() if case.pending]:
        rates = np.where(np.isin(np.arange(len(units)), pending), np.minimum(rates, most), done)
        rounds.add(done, rates)
        done = rates.copy()
        for row in pending:
            last = draws is not None or rates[row] >= most[row]
            more = cases[row].weigh(rounds.of_group(row, rates[row]), last=last)
            rates[row] *= 2 ** (np.clip(np.ceil(4 * np.log2(more) + 0.5), 1, 12) / 4)
