"""Cuts clusters into strips, and packs whole units of clusters into blocks of one shape."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastresid.engine.device.runtime import padded
from fastresid.io.values.partition import Partition, stable_order


def bucket(size: int, least: int) -> int:
    """`least`, or else the first of a few sizes above it that holds `size`: two to each doubling."""
    while least * 3 // 2 < size:
        least *= 2
    return least if size <= least else least * 3 // 2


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
    codes: np.ndarray | None  # of each record, in the sorted numbering; None if `order` is


class Layout:
    """Records sorted by the first factor's clusters. No cluster reaches across two parts of `units`."""

    def __init__(self, factors: Sequence[Partition], units: Partition, block: int) -> None:
        self.factors = [self._arrange(factor, units) for factor in factors]
        lead = self.factors[0]
        self.order = factors[0].order if lead.codes is None else stable_order(lead.codes)
        self.sizes = factors[0].sizes if lead.order is None else factors[0].sizes[lead.order]
        self._starts = bounds_of(self.sizes)
        heads = factors[0].first if lead.order is None else factors[0].first[lead.order]
        self._codes = [
            f.codes if a.codes is None else a.codes for f, a in zip(factors[1:], self.factors[1:], strict=True)
        ]
        self._outer = [codes[heads] if factors[0].constant(codes).all() else None for codes in self._codes]
        mean = factors[0].n / factors[0].count
        self.width = 1 if mean < 2.5 else 8
        counts = -(-self.sizes // self.width)
        self._strips = bounds_of(counts)
        self._owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        lengths = np.full(len(self._owners) + 1, self.width, np.int32)
        lengths[0], lengths[self._strips[1:]] = 0, self.sizes - self.width * (counts - 1)
        self._strip_bounds = np.cumsum(lengths, dtype=np.int32)
        self._strip_room = block // 2 if self.width == 1 else block // self.width
        # Work per cluster rivals work per record, so large clusters get fewer places.
        self._room = [self._strip_room // (1 if mean < 12 else 2)]
        self._room += [block if factor.count * 8 > factor.n else block // 8 for factor in factors[1:]]

    @staticmethod
    def _arrange(factor: Partition, units: Partition) -> _Arranged:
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

    def is_usual(self, block: Block) -> bool:
        return (block.strip_capacity, block.capacities) == (self._strip_room, self._room)

    def records(self, block: Block, values: np.ndarray) -> np.ndarray:
        """A block's part of a per-record array. What follows its records is masked."""
        size, count = (block.strip_capacity + 1) * self.width, block.records.stop - block.records.start
        return padded(
            values[block.records.start :] if self.order is None else values.take(self.order[block.records]),
            size,
            read=count + self.width,
        )

    def strips(self, block: Block) -> tuple[np.ndarray, list[np.ndarray]]:
        """The bounds of a block's strips, and each factor's clusters: by strip where that will do, else by record."""
        span, room = block.clusters[0], block.strip_capacity
        low, high = self._strips[span.start], self._strips[span.stop]
        bounds = self._strip_bounds[low : high + 1] - np.int32(block.records.start)
        owners = self._owners[low:high]
        clusters = [padded(owners - np.int32(span.start), room, 0)]
        for codes, outer, own in zip(self._codes, self._outer, block.clusters[1:], strict=True):
            clusters.append(
                (self.records(block, codes) if outer is None else padded(outer[owners], room)) - np.int32(own.start)
            )
        return padded(bounds, room + 1, bounds[-1]), clusters


def units_of(factors: Sequence[Partition], groups: Partition) -> Partition:
    """The outermost factor if the others nest in it, and otherwise the groups."""
    outer = min(factors, key=lambda factor: factor.count)
    return outer if all(factor is outer or nests(factor, outer) for factor in factors) else groups
