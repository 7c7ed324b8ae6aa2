"""Cuts clusters into strips, and packs whole units of clusters into blocks of one shape."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastresid.engine.partition import Partition, stable_order
from fastresid.engine.runtime import padded
from fastresid.kernels.segments import Strips


def bucket(size: int, least: int) -> int:
    """`least`, or else the first of a few sizes above it that holds `size`: two to each doubling."""
    capacity = least
    while capacity < size:
        capacity = capacity * 3 // 2 if capacity & (capacity - 1) == 0 and capacity > 1 else 1 << capacity.bit_length()
    return capacity


def bounds_of(sizes: np.ndarray) -> np.ndarray:
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def ranks(sizes: np.ndarray) -> np.ndarray:
    """0, 1, ... within each of consecutive runs of these sizes."""
    bounds = bounds_of(sizes)
    return np.arange(bounds[-1]) - np.repeat(bounds[:-1], sizes)


def nests(inner: Partition, outer: Partition) -> bool:
    return inner.count >= outer.count and bool(inner.constant(outer.codes).all())


class Block(NamedTuple):
    units: slice
    records: slice
    clusters: list[slice]  # for each factor
    strip_capacity: int
    capacities: list[int]  # clusters of each factor


@dataclasses.dataclass
class _Arranged:
    """One factor's clusters, sorted by unit."""

    order: np.ndarray | None  # None if they already are
    bounds: np.ndarray  # of each unit's clusters
    unit: np.ndarray | None  # of each cluster; None if each is its own unit
    codes: np.ndarray | None  # of each record, in the sorted numbering; None for the first factor if it is in order


class Layout:
    """Records sorted by the first factor's clusters. No cluster reaches across two parts of `units`."""

    def __init__(self, factors: Sequence[Partition], units: Partition, block: int) -> None:
        self.factors = [self._arrange(factor, units, k > 0) for k, factor in enumerate(factors)]
        lead = self.factors[0]
        self.order = factors[0].order if lead.codes is None else stable_order(lead.codes)
        self.sizes = factors[0].sizes if lead.order is None else factors[0].sizes[lead.order]
        self._starts = bounds_of(self.sizes)
        mean = factors[0].n / factors[0].count
        self.width = 1 if mean < 2.5 else 8
        self._strips = bounds_of(-(-self.sizes // self.width))
        self._strip_room = block // 2 if self.width == 1 else block // self.width
        # Work per cluster rivals work per record, so large clusters get fewer places.
        self._room = [self._strip_room // (1 if mean < 12 else 2)]
        self._room += [block if factor.count * 8 > factor.n else block // 8 for factor in factors[1:]]

    @staticmethod
    def _arrange(factor: Partition, units: Partition, coded: bool) -> _Arranged:
        if factor is units:
            return _Arranged(None, np.arange(factor.count + 1), None, None)
        unit = units.at(factor.first)
        bounds = bounds_of(np.bincount(unit, minlength=units.count))
        if np.all(unit[1:] >= unit[:-1]):
            return _Arranged(None, bounds, unit, factor.codes if coded else None)
        order = stable_order(unit)
        number = np.empty(factor.count, np.int32)
        number[order] = np.arange(factor.count)
        return _Arranged(order, bounds, unit[order], factor.spread(number))

    def blocks(self) -> list[Block]:
        """As many whole units as fit in each. A unit too large for the usual shape gets a larger one to itself."""
        lead, several = self.factors[0].bounds, len(self.factors) > 1
        edges = [self._strips[lead], *(factor.bounds for factor in self.factors)]
        rooms = [self._strip_room, self._room[0] - several, *self._room[1:]]  # padding needs a unit of its own
        blocks, low = [], 0
        while low < len(lead) - 1:
            fits = (
                np.searchsorted(edge, edge[low] + room, "right") - 1 for edge, room in zip(edges, rooms, strict=True)
            )
            high = max(int(min(fits)), low + 1)
            spans = [slice(int(edge[low]), int(edge[high])) for edge in edges]
            needs = [span.stop - span.start for span in spans]
            needs[1] += several
            strips, *clusters = (bucket(*pair) for pair in zip(needs, [self._strip_room, *self._room], strict=True))
            records = slice(int(self._starts[lead[low]]), int(self._starts[lead[high]]))
            blocks.append(Block(slice(low, high), records, spans[1:], strips, clusters))
            low = high
        return blocks

    def records(self, block: Block, values: np.ndarray) -> np.ndarray:
        """A block's part of a per-record array. What follows its records is masked."""
        size, count = (block.strip_capacity + 1) * self.width, block.records.stop - block.records.start
        return padded(
            values[block.records.start :] if self.order is None else values[self.order[block.records]],
            size,
            read=count + self.width,
        )

    def strips(self, block: Block) -> tuple[Strips, np.ndarray]:
        """A block's strips, and the cluster of each."""
        span = block.clusters[0]
        edges = self._strips[span.start : span.stop + 1]
        starts = (self._starts[span.start : span.stop + 1] - block.records.start).astype(np.int32)
        cluster = np.repeat(np.arange(len(edges) - 1, dtype=np.int32), np.diff(edges))
        first = (starts[:-1] - self.width * (edges[:-1] - edges[0]).astype(np.int32)).take(cluster)
        first += np.arange(0, self.width * len(cluster), self.width, dtype=np.int32)
        size = np.minimum(starts[1:].take(cluster) - first, self.width)
        first, size, cluster = (padded(x, block.strip_capacity, 0) for x in (first, size, cluster))
        return Strips(first, size), cluster


def units_of(factors: Sequence[Partition], groups: Partition) -> Partition:
    """The outermost factor if the others nest in it, and otherwise the groups."""
    outer = min(factors, key=lambda factor: factor.count)
    return outer if all(factor is outer or nests(factor, outer) for factor in factors) else groups
