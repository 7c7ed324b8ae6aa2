"""Which records share a label."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.io.values.columns import decoded
from fastresid.memory import pooled
from fastresid.threads import in_chunks


def flat(column: pa.ChunkedArray | pa.Array) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _integers(array: pa.Array) -> np.ndarray | None:
    return array.to_numpy() if pa.types.is_integer(array.type) and not array.null_count else None


def changes(column: pa.ChunkedArray | pa.Array) -> np.ndarray:
    """Whether each label may differ from the one before it."""
    array = flat(column)
    array = array.indices if pa.types.is_dictionary(array.type) else array
    if pa.types.is_null(array.type):
        return np.zeros(max(len(array) - 1, 0), bool)
    if (values := _integers(array)) is not None:
        return values[1:] != values[:-1]
    after, before = array[1:], array[:-1]
    differs = pc.not_equal(after, before)
    if array.null_count:
        differs = pc.coalesce(differs, pc.xor(after.is_null(), before.is_null()))
    return differs.to_numpy(zero_copy_only=False)


def _encode(labels: pa.Array) -> tuple[np.ndarray, int]:
    """Codes from 0 for the labels, and a bound on them."""
    if pa.types.is_dictionary(labels.type) and len(labels.dictionary) <= len(labels) and not labels.null_count:
        codes, bound = _encode(labels.dictionary)
        return codes[labels.indices.to_numpy()], bound
    labels = decoded(labels)
    if (values := _integers(labels)) is not None:
        low, high = int(values.min()), int(values.max())
        if high - low <= 4 * len(values) and high < 2**63:  # dense integers need no hashing
            return np.subtract(values, low, dtype=np.int64, casting="unsafe"), high - low + 1
    if pa.types.is_floating(labels.type):
        labels = pc.add(labels, 0.0)  # -0 and 0 are one label
    encoded = pc.dictionary_encode(labels, null_encoding="encode")
    return encoded.indices.fill_null(0).to_numpy().astype(np.int64), max(len(encoded.dictionary), 1)


def _rises(values: np.ndarray) -> bool:
    return bool((values[1:] > values[:-1]).all())


def gathered(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    """values[index] for valid indices, in threads and without the copy that NumPy makes of a 32-bit index."""
    out = pooled(len(index), values.dtype)
    list(in_chunks(lambda rows: values.take(index[rows], out=out[rows], mode="wrap"), len(index)))
    return out


def stable_order(codes: np.ndarray) -> np.ndarray:
    """As a stable argsort, but several times faster: positions ride in the low bits of a plain sort."""
    keys = pooled(len(codes), np.int64)

    def pack(rows: slice) -> None:
        np.left_shift(codes[rows], 32, out=keys[rows], dtype=np.int64)
        keys[rows] |= np.arange(rows.start, rows.stop)

    list(in_chunks(pack, len(codes)))
    keys.sort()
    keys &= 0xFFFFFFFF
    return keys


class Partition:
    """Records divided into `count` parts, numbered in order of first appearance.

    It is held as runs of equal labels, so input that is already grouped needs nothing per record.
    """

    def __init__(
        self, bounds: np.ndarray, run_codes: np.ndarray | None = None, first: np.ndarray | None = None
    ) -> None:
        self._bounds, self._run_codes = bounds, run_codes
        self.n = int(bounds[-1])
        self.first = bounds[:-1] if first is None else first  # each part's first record
        self.count = len(self.first)
        self.grouped = run_codes is None  # whether each part is one run

    @staticmethod
    def of(columns: Sequence[Any], n: int, within: "Partition | None" = None) -> "Partition":
        """By the labels in `columns` together, which restart in each part of `within`."""
        if not columns or not n:
            return within or Partition(np.array([0, n] if n else [0]))
        columns = [flat(column) for column in columns]
        edge = np.empty(n + 1, bool)
        edge[1:n], edge[::n] = functools.reduce(np.logical_or, map(changes, columns)), True
        if within is not None:
            edge[within._bounds] = True
        (bounds,) = edge.nonzero()
        heads, runs = bounds[:-1], len(bounds) - 1
        if (values := _integers(columns[0])) is not None and _rises(values.take(heads)):
            return Partition(bounds)
        parts = [_encode(column if runs == n else column.take(heads)) for column in columns]
        if within is not None and within.count > 1:
            parts.insert(0, (within.codes[heads].astype(np.int64), within.count))
        codes, bound = parts[0]
        for more, size in parts[1:]:
            codes, bound = codes * size + more, bound * size
            if bound > 4 * runs:
                codes, bound = _encode(pa.array(codes))
        if _rises(codes):
            return Partition(bounds)
        first = np.full(bound, runs, np.int32)
        first[codes[::-1]] = np.arange(runs - 1, -1, -1, dtype=np.int32)  # the last write wins
        first = np.sort(first[first < runs])
        if len(first) == runs:
            return Partition(bounds)
        number = np.empty(bound, np.int32)
        number[codes[first]] = np.arange(len(first))
        return Partition(bounds, gathered(number, codes), heads[first])

    @functools.cached_property
    def _run_sizes(self) -> np.ndarray:
        return self._bounds[1:] - self._bounds[:-1]

    @functools.cached_property
    def codes(self) -> np.ndarray:
        """Each record's part."""
        codes = np.arange(self.count, dtype=np.int32) if self._run_codes is None else self._run_codes
        return codes if len(codes) == self.n else np.repeat(codes, self._run_sizes)

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return self._run_sizes if self.grouped else np.bincount(self.codes, minlength=self.count)

    @functools.cached_property
    def order(self) -> np.ndarray | None:
        """The records sorted by part; None if they already are."""
        return None if self.grouped else stable_order(self.codes)

    def ranks(self) -> np.ndarray:
        """Each record's position within its part."""
        ranks = np.arange(self.n) - np.repeat(np.cumsum(self.sizes) - self.sizes, self.sizes)
        if self.order is not None:
            ranks[self.order] = ranks.copy()
        return ranks

    def at(self, rows: np.ndarray) -> np.ndarray:
        """The part of some records."""
        if self.grouped and len(rows) * self.count.bit_length() < self.n:
            return np.searchsorted(self._bounds, rows, "right") - 1
        return self.codes[rows]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """A value per part, repeated for its records. Here and below, records and parts are on the last axis."""
        if self.grouped:
            return values if self.count == self.n else np.repeat(values, self.sizes, axis=-1)
        return (
            gathered(values, self.codes)
            if values.ndim == 1 and values.dtype != object
            else values.take(self.codes, axis=-1)
        )

    def reduce(self, operation: np.ufunc, values: np.ndarray, dtype: Any = None) -> np.ndarray:
        if not self.n:
            return values.astype(dtype or values.dtype)
        if self.order is None:
            return operation.reduceat(values, self.first, axis=-1, dtype=dtype)
        return operation.reduceat(values[..., self.order], np.cumsum(self.sizes) - self.sizes, axis=-1, dtype=dtype)

    def sum(self, values: np.ndarray) -> np.ndarray:
        if self.grouped or values.ndim > 1:
            return self.reduce(np.add, values, np.float64)
        return np.bincount(self.codes, values, self.count)

    def max(self, values: np.ndarray) -> np.ndarray:
        return self.reduce(np.maximum, values)

    def only(self, rows: np.ndarray) -> tuple["Partition", np.ndarray]:
        """The partition of some records, and for each of its parts the number that it has here."""
        codes = self.at(rows)
        parts = Partition.of([pa.array(codes)], len(rows))
        return parts, codes[parts.first]

    def in_pieces(self, most: int) -> "Partition":
        """With each part that has more than so many records cut into several."""
        if self.sizes.max() <= most:
            return self
        if self.grouped:
            return Partition(np.union1d(self._bounds, np.arange(0, self.n, most)))
        return Partition.of([pa.array(self.ranks() // most)], self.n, self)

    def repeated(self, times: int) -> "Partition":
        """For the records laid end to end that many times, with parts of their own each time."""

        def shifted(values: np.ndarray, step: int) -> np.ndarray:
            return (values + step * np.arange(times, dtype=values.dtype)[:, None]).ravel()

        codes = None if self._run_codes is None else shifted(self._run_codes, self.count)
        bounds = np.append(shifted(self._bounds[:-1], self.n), self.n * times)
        return Partition(bounds, codes, shifted(self.first, self.n))

    def constant(self, values: np.ndarray) -> np.ndarray:
        """Whether each record has the value of its part's first record."""
        if self.grouped and self.n:  # neighbours tell, without a copy, when all is well
            same = np.ones(self.n, bool)
            np.equal(values[1:], values[:-1], out=same[1:])
            same[self.first] = True
            if same.all():
                return same
        return values == self.spread(values[self.first])

    def first_where(self, rows: np.ndarray) -> dict[int, int]:
        """For each part with a record in the mask `rows`, the first such record."""
        positions = np.flatnonzero(rows)
        parts, first = np.unique(self.at(positions), return_index=True)
        return dict(zip(parts.tolist(), positions[first].tolist(), strict=True))
