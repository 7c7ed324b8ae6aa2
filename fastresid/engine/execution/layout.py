"""Cuts clusters into strips, and packs whole units of clusters into blocks of one shape."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fastresid.engine.device.runtime import padded
from fastresid.io.values.partition import Partition, run_numbers, stable_order

WIDTH = 8  # records in a strip
ALIGNMENT = 16  # XLA reads an array in place if it starts at a multiple of this, and otherwise copies it
_LOOK_BACK = 48  # units that a block may give up so that the next is aligned


def bucket(size: int, least: int) -> int:
    """`least`, or else the first of a few multiples of it that holds `size`: two to each doubling."""
    times = 1
    while times * least < size:
        times += max(1 << (times.bit_length() - 1) >> 1, 1)
    return times * least


def bounds_of(sizes: np.ndarray) -> np.ndarray:
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def ranks(sizes: np.ndarray) -> np.ndarray:
    """0, 1, ... within each of consecutive runs of these sizes."""
    bounds = bounds_of(sizes)
    return np.arange(bounds[-1]) - np.repeat(bounds[:-1], sizes)


def _nests(inner: Partition, outer: Partition) -> bool:
    return inner.count >= outer.count and bool(inner.constant(outer.codes).all())


def units_of(factors: Sequence[Partition], groups: Partition) -> Partition:
    """The outermost factor if the others nest in it, and otherwise the groups."""
    outer = min(factors, key=lambda factor: factor.count)
    return outer if all(factor is outer or _nests(factor, outer) for factor in factors) else groups


class Shape(NamedTuple):
    """The room in a block."""

    records: int
    strips: int = 0
    clusters: tuple[int, ...] = ()  # of each factor


class Block(NamedTuple):
    """A stretch of a layout's records, strips, clusters and units."""

    shape: Shape
    records: slice
    order: np.ndarray | None = None  # the layout's records; None if they are in the batch's own order
    strips: slice = slice(0)
    clusters: tuple[slice, ...] = ()
    units: slice = slice(0)

    @property
    def n(self) -> int:
        return int(self.records.stop - self.records.start)

    @property
    def rows(self) -> Any:
        """Its records' places in the batch."""
        return self.records if self.order is None else self.order[self.records]

    def take(self, tree: Any) -> Any:
        """Its part of each per-record array. A view runs on into the next block, whose records the kernel ignores."""

        def part(values: np.ndarray) -> np.ndarray:
            own = values[self.records.start :] if self.order is None else values.take(self.rows)
            return padded(own, self.shape.records)

        return jax.tree.map(lambda x: part(x) if x.ndim == 1 else x, tree)


def plain_blocks(n: int, size: int) -> list[Block]:
    """For work on single records, which needs no strips."""
    step = size - size % ALIGNMENT if n > size > ALIGNMENT else size
    return [Block(Shape(size), slice(start, min(start + step, n))) for start in range(0, n, step)]


@dataclasses.dataclass
class _Arranged:
    """One factor's clusters, sorted by unit."""

    order: np.ndarray | None  # None if they already are
    bounds: np.ndarray  # of each unit's clusters
    unit: np.ndarray | None  # of each cluster; None if each is its own unit
    codes: np.ndarray | None  # of each record, in the sorted numbering; None if `order` is

    @staticmethod
    def of(factor: Partition, units: Partition) -> "_Arranged":
        if factor is units:
            return _Arranged(None, np.arange(factor.count + 1), None, None)
        unit = units.at(factor.first)
        bounds = bounds_of(np.bincount(unit, minlength=units.count))
        if np.all(unit[1:] >= unit[:-1]):
            return _Arranged(None, bounds, unit, None)
        order = stable_order(unit)
        number = np.empty(factor.count, np.int32)
        number[order] = np.arange(factor.count)
        return _Arranged(order, bounds, unit[order], factor.spread(number))


def _usual_shape(factors: Sequence[Partition], size: int) -> tuple[int, Shape]:
    """The width of a strip, and the room. Small clusters leave more of their strips empty, and need more places."""
    mean = factors[0].n / factors[0].count
    others = tuple(size if factor.count * 8 > factor.n else size // 8 for factor in factors[1:])
    if mean < 2.5:
        return 1, Shape(size, size, (size * 3 // 4, *others))
    strips = size * (13 if mean < 12 else 6) // (WIDTH * (8 if mean < 12 else 5))
    return WIDTH, Shape(size, strips, (strips if mean < 12 else size // 16, *others))


class Layout:
    """Records sorted by the first factor's clusters. No cluster reaches across two parts of `units`."""

    def __init__(self, factors: Sequence[Partition], units: Partition, size: int) -> None:
        self.factors = [_Arranged.of(factor, units) for factor in factors]
        first, lead = factors[0], self.factors[0]
        self.order = first.order if lead.codes is None else stable_order(lead.codes)
        self.heads = first.first if lead.order is None else first.first[lead.order]  # a record of each cluster
        sizes = first.sizes if lead.order is None else first.sizes[lead.order]
        self._codes = [
            f.codes if a.codes is None else a.codes for f, a in zip(factors[1:], self.factors[1:], strict=True)
        ]
        self._outer = [codes[self.heads] if first.constant(codes).all() else None for codes in self._codes]
        self.width, self.usual = _usual_shape(factors, size)
        self._starts, self._strips = bounds_of(sizes), bounds_of((sizes + (self.width - 1)) // self.width)
        self.blocks = list(self._pack())

        last, count = self.blocks[-1], int(self._strips[-1])
        room = max(block.strips.start + block.shape.strips for block in (last, *self.blocks)) + 1
        self._owners = run_numbers(self._strips, room)
        self._bounds = np.arange(0, room * self.width, self.width, dtype=np.int32)
        self._bounds[:count] += (self._starts - self.width * self._strips).astype(np.int32).take(self._owners[:count])
        self._bounds[count:] = self._starts[-1]

    def _pack(self) -> Iterator[Block]:
        """As many whole units as fit in each. A unit too large for the usual shape gets a larger one to itself."""
        lead, usual = self.factors[0], self.usual
        cuts = [x if lead.unit is None else x[lead.bounds] for x in (self._starts, self._strips)]
        cuts += [factor.bounds for factor in self.factors]
        # A strip is read whole, even past the last record. With several factors, padding needs a unit of its own.
        spare = [self.width, 0, int(len(self.factors) > 1), *[0] * (len(self.factors) - 1)]
        rooms, low, count = [usual.records, usual.strips, *usual.clusters], 0, len(lead.bounds) - 1
        while low < count:
            fits = (
                cut.searchsorted(cut[low] + room - less, "right")
                for cut, room, less in zip(cuts, rooms, spare, strict=True)
            )
            high = max(int(min(fits)) - 1, low + 1)
            if low + 8 * _LOOK_BACK < high < count:
                high -= int((cuts[0][high : high - _LOOK_BACK : -1] % ALIGNMENT == 0).argmax())
            records, strips, *clusters = spans = [slice(int(cut[low]), int(cut[high])) for cut in cuts]
            sizes = [bucket(x.stop - x.start + less, room) for x, room, less in zip(spans, rooms, spare, strict=True)]
            yield Block(
                Shape(sizes[0], sizes[1], tuple(sizes[2:])),
                records,
                self.order,
                strips,
                tuple(clusters),
                slice(low, high),
            )
            low = high

    @property
    def is_usual(self) -> bool:
        return all(block.shape == self.usual for block in self.blocks)

    def strips(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """The bounds of a block's strips, and their clusters."""
        start, room = block.strips.start, block.shape.strips
        return self._bounds[start : start + room + 1], self._owners[start : start + room]

    @functools.cached_property
    def _lead_of_records(self) -> np.ndarray:
        return run_numbers(self._starts, max(block.records.start + block.shape.records for block in self.blocks))

    def of_strips(self, block: Block, k: int) -> np.ndarray | None:
        """The cluster in a further factor k of each strip, if the first factor nests in it."""
        outer = self._outer[k - 1] if k else None
        return None if outer is None else outer.take(self.strips(block)[1])

    def of_records(self, block: Block, k: int) -> np.ndarray:
        """The cluster in factor k of each record."""
        return (
            block.take(self._codes[k - 1]) if k else self._lead_of_records[block.records.start :][: block.shape.records]
        )

    def by_cluster(self, block: Block, k: int, values: np.ndarray | None) -> np.ndarray | None:
        """A block's part of an array with factor k's clusters on its last axis."""
        order, span = self.factors[k].order, block.clusters[k]
        return (
            None
            if values is None
            else padded(values[..., span if order is None else order[span]], block.shape.clusters[k], 0.0)
        )

    def units(self, block: Block, k: int) -> np.ndarray | None:
        """The unit of each of factor k's clusters; None if there is one factor."""
        if len(self.factors) == 1:
            return None
        unit, span = self.factors[k].unit, block.clusters[k]
        units = np.arange(span.start, span.stop) if unit is None else unit[span]
        return padded(
            (units - block.units.start).astype(np.int32), block.shape.clusters[k], block.shape.clusters[0] - 1
        )
