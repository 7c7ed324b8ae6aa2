"""Pairs the records of two tables by label, time and occurrence, with plain sorts of 64-bit words."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastresid.io.values.partition import Partition
from fastresid.predictions.reading.precision import Precision
from fastresid.threads import in_chunks, in_threads


class SortKeys(NamedTuple):
    """What each record of a table is sorted and paired by."""

    group: np.ndarray  # a code for the labels, below 2³¹
    time: np.ndarray

    def take(self, index: np.ndarray) -> "SortKeys":
        return SortKeys(self.group.take(index), self.time.take(index))

    def followed_by(self, other: "SortKeys") -> "SortKeys":
        return SortKeys(np.concatenate([self.group, other.group]), np.concatenate([self.time, other.time]))


def group_codes(labels: Sequence[Sequence[pa.Array]], sizes: Sequence[int]) -> list[np.ndarray]:
    """From each table's label columns, which have no nulls, codes that mean the same in all tables."""
    if len(labels[0]) == 1 and labels[0][0].type == pa.int64():  # small integers are their own codes
        values = [columns[0].to_numpy() for columns in labels]
        if all(v.min() >= 0 and v.max() < 2**31 for v in values):
            return values
    columns = [pa.concat_arrays(parts) for parts in zip(*labels, strict=True)]
    return np.split(Partition.of(columns, sum(sizes)).codes, np.cumsum(sizes)[:-1])


def _sort(keys: SortKeys) -> tuple[np.ndarray, SortKeys]:
    """A stable sort by group and time. The group, the leading bits of the time and the position share one word."""
    n = len(keys.group)
    place_bits = n.bit_length()
    time_bits = min(63 - place_bits - int(keys.group.max()).bit_length(), 50)
    low, high = keys.time.min(), keys.time.max()
    words = keys.group.astype(np.int64)
    words <<= time_bits
    if high - low > 1e-280:
        scaled = keys.time - low
        scaled *= ((1 << time_bits) - 1) / (high - low)
        words |= scaled.astype(np.int64)
    words <<= place_bits
    words |= np.arange(n)
    words.sort()
    order = words & ((1 << place_bits) - 1)
    words >>= place_bits
    time = keys.time.take(order)
    tied = words[1:] == words[:-1]
    if np.any(tied & (time[1:] < time[:-1])):  # times too close for their leading bits to tell apart
        close = np.flatnonzero(np.append(tied, False) | np.append(False, tied))
        mended = close[np.lexsort((time[close], words[close]))]
        order[close], time[close] = order[mended], time[mended]
    words >>= time_bits
    return order, SortKeys(words, time)


def _equal(a: SortKeys, b: SortKeys) -> tuple[np.ndarray, np.ndarray]:
    """Positions in sorted a and b that pair: among equal keys, the k-th of a with the k-th of b."""
    # NumPy orders complex numbers by their real part first, so one search serves both parts of the key.
    ours, theirs = in_threads(lambda keys: np.column_stack(keys).view(complex)[:, 0], (a, b))

    def pairs(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        needles = ours[rows]
        low, high = np.searchsorted(theirs, needles[0]), np.searchsorted(theirs, needles[-1], "right")
        places = low + np.searchsorted(theirs[low:high], needles)  # a stretch that stays in cache
        nearby = ours[max(rows.start - 1, 0) : rows.stop]
        if np.any(nearby[1:] == nearby[:-1]):
            places += np.arange(rows.start, rows.stop) - np.searchsorted(ours, needles)
        found = np.flatnonzero((places < high) & (theirs.take(places, mode="clip") == needles))
        return rows.start + found, places[found]

    in_a, in_b = zip(*in_chunks(pairs, len(ours)), strict=True)
    return np.concatenate(in_a), np.concatenate(in_b)


def _near(a: SortKeys, b: SortKeys, precision: Precision) -> tuple[np.ndarray, np.ndarray]:
    """The same, among runs of times that only rounding separates."""
    order, both = _sort(a.followed_by(b))
    later = precision.differ(both.time[1:], both.time[:-1])
    run = np.zeros(len(order), np.int32)
    np.cumsum(later | (both.group[1:] != both.group[:-1]), out=run[1:])
    from_a = order < len(a.group)
    runs_a = run[from_a]
    count_a, count_b = (np.bincount(runs, minlength=run[-1] + 1) for runs in (runs_a, run[~from_a]))
    occurrence = np.arange(len(runs_a)) - (np.cumsum(count_a) - count_a)[runs_a]
    paired = occurrence < count_b[runs_a]
    place_in_b = ((np.cumsum(count_b) - count_b)[runs_a] + occurrence)[paired]
    return order[from_a][paired], order[~from_a][place_in_b] - len(a.group)


def others(taken: np.ndarray, n: int) -> np.ndarray:
    """The positions below n that are not taken."""
    free = np.ones(n, bool)
    free[taken] = False
    return np.flatnonzero(free)


def partners(a: SortKeys, b: SortKeys, precision: Precision) -> np.ndarray:
    """For each record of a, its position in b, or -1. Equal times pair first, then those that rounding explains."""
    (order_a, a), (order_b, b) = in_threads(_sort, (a, b))
    found = np.full(len(order_a), -1)
    if np.array_equal(a.group, b.group) and not precision.differ(a.time, b.time).any():
        found[order_a] = order_b
        return found
    in_a, in_b = _equal(a, b)
    found[order_a[in_a]] = order_b[in_b]
    rest_a, rest_b = others(in_a, len(order_a)), others(in_b, len(order_b))
    if len(rest_a) and len(rest_b):
        in_a, in_b = _near(a.take(rest_a), b.take(rest_b), precision)
        in_a, in_b = rest_a[in_a], rest_b[in_b]
        near = ~precision.differ(a.time[in_a], b.time[in_b])  # a run of close neighbours may have distant ends
        found[order_a[in_a[near]]] = order_b[in_b[near]]
    return found
