"""Cuts clusters into strips, and packs whole units of clusters into blocks of one shape."""

import bisect
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fastresid.engine.device.runtime import padded
from fastresid.io.values.partition import Partition, stable_order
from fastresid.kernels.block import Axes
from fastresid.kernels.numerics.matrices import is_long
from fastresid.memory import pooled
from fastresid.model.covariance import Roots

WIDTH = 8  # records in a strip
TILES = 16  # in a block that has several
ALIGNMENT = 16  # XLA reads an array in place if it starts at a multiple of this, and otherwise copies it
_LOOK_BACK = 48  # units that a block may give up so that the next is aligned
_UNITS_IN_A_TILE = 10  # fewer would leave too much of it empty, so a block is then one large tile
_ENTRIES = 32  # of a long effect's matrices, for each record that a tile has room for
_CROWDED = 4  # times its usual entries: a larger block holds one matrix for all its clusters


def bucket(size: int, least: int) -> int:
    """`least`, or else the first of a few multiples of it that holds `size`: two to each doubling."""
    times = 1
    while times * least < size:
        times += max(1 << (times.bit_length() - 1) >> 1, 1)
    return times * least


def bounds_of(sizes: np.ndarray) -> np.ndarray:
    bounds = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=bounds[1:])
    return bounds


def ranks(sizes: np.ndarray) -> np.ndarray:
    """0, 1, ... within each of consecutive runs of these sizes."""
    bounds = bounds_of(sizes)
    return np.arange(bounds[-1]) - np.repeat(bounds[:-1], sizes)


def _run_numbers(bounds: np.ndarray, length: int) -> np.ndarray:
    """0, 1, ... repeated over runs with these bounds. None is empty, and the last goes on to `length`."""
    numbers = pooled(length, np.int32)
    numbers[:] = 0
    numbers[bounds[1:-1]] = 1
    return numbers.cumsum(out=numbers)


def _nests(inner: Partition, outer: Partition) -> bool:
    return inner.count >= outer.count and bool(inner.constant(outer.codes).all())


def units_of(factors: Sequence[Partition], groups: Partition) -> Partition:
    """The outermost factor if the others nest in it, and otherwise the groups."""
    outer = min(factors, key=lambda factor: factor.count)
    return outer if all(factor is outer or _nests(factor, outer) for factor in factors) else groups


class Block(NamedTuple):
    """Consecutive tiles that go to the device together."""

    room: Axes  # in each tile
    tiles: int  # that it has room for
    cuts: np.ndarray  # (tiles + 1, axes): where each starts, in the order of the leaves of `room`
    spans: Axes  # a slice for each axis
    order: np.ndarray | None  # the layout's records; None if they are in the batch's own order

    @staticmethod
    def of(room: Axes, tiles: int, cuts: list[list[int]], order: np.ndarray | None = None) -> "Block":
        records, *others = map(slice, cuts[0], cuts[-1])
        spans = Axes(records, others[0], others[1], tuple(others[2:])) if others else Axes(records)
        return Block(room, tiles, np.array(cuts + cuts[-1:] * (tiles + 1 - len(cuts)), np.int32), spans, order)

    @property
    def n(self) -> int:
        return int(self.spans.records.stop - self.spans.records.start)

    @property
    def rows(self) -> Any:
        """Its records' places in the batch."""
        return self.spans.records if self.order is None else self.order[self.spans.records]

    def take(self, tree: Any) -> Any:
        """Its part of each per-record array. A view runs on into the next block, whose records the kernel ignores."""
        size, read = self.tiles * self.room.records, self.n + self.room.records

        def part(values: np.ndarray) -> np.ndarray:
            own = values[self.spans.records.start :] if self.order is None else values.take(self.rows)
            return padded(own, size, read=read)

        return jax.tree.map(lambda x: part(x) if x.ndim == 1 else x, tree)

    def terms(self, z: Sequence[np.ndarray | None]) -> Any:
        """Its part of a factor's terms, as `Factor.z` holds them."""
        if not is_long(len(z)):
            return self.take(tuple(z))
        dtype = np.result_type(*{x.dtype for x in z if x is not None})
        out, rows = pooled((len(z), self.tiles * self.room.records), dtype), self.rows
        for row, x in zip(out, z, strict=True):
            row[: self.n], row[self.n :] = 1 if x is None else x[rows], 0
        return out


def plain_blocks(n: int, size: int, tile: int) -> list[Block]:
    """For work on single records, which needs no strips."""
    cuts, tiles = [[start] for start in (*range(0, n, tile), n)], 1 if tile == size else TILES
    return [Block.of(Axes(tile), tiles, cuts[k : k + tiles + 1]) for k in range(0, len(cuts) - 1, tiles)]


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


def _most_clusters(terms: int, size: int) -> int:
    """In a tile of so many records. Each cluster has matrices of terms^2 entries."""
    return max(_ENTRIES * size // (terms * terms), 2) if is_long(terms) else size


def _usual_room(factors: Sequence[Partition], terms: Sequence[int], size: int, whole: int) -> tuple[int, Axes]:
    """The width of a strip, and the room. Small clusters leave more of their strips empty, and need more places."""
    if whole:
        return whole, Axes(size, size // whole, size, (size // whole,))
    mean = factors[0].n / factors[0].count
    others = tuple(size if factor.count * 8 > factor.n else size // 8 for factor in factors[1:])
    width = 1 if mean < 2.5 else WIDTH
    strips = size if width == 1 else size * 13 // (8 * WIDTH) if mean < 12 else size * 6 // (5 * WIDTH)
    places = zip((strips if mean < 12 else size // 16, *others), terms, strict=True)
    return width, Axes(size, strips, size, tuple(min(count, _most_clusters(q, size)) for count, q in places))


class Layout:
    """Records sorted by the first factor's clusters. No cluster reaches across two parts of `units`.

    Where there is one factor and no cluster is larger, `whole` may give the strips a width. Each is then a cluster.
    """

    def __init__(
        self, factors: Sequence[Partition], terms: Sequence[int], units: Partition, size: int, tile: int, whole: int = 0
    ) -> None:
        self.factors = [_Arranged.of(factor, units) for factor in factors]
        first, lead = factors[0], self.factors[0]
        self.order = first.order if lead.codes is None else stable_order(lead.codes)
        self.heads = first.first if lead.order is None else first.first[lead.order]  # a record of each cluster
        sizes = first.sizes if lead.order is None else first.sizes[lead.order]
        others = zip(factors[1:], self.factors[1:], strict=True)
        self._codes = [factor.codes if arranged.codes is None else arranged.codes for factor, arranged in others]
        tile = tile if units.n * _UNITS_IN_A_TILE <= tile * units.count else size
        self.width, self.usual = _usual_room(factors, terms, tile, whole)
        self.size, self._whole, self._tiles = (
            size,
            _usual_room(factors, terms, size, whole)[1],
            1 if tile == size else TILES,
        )

        starts, strips = bounds_of(sizes), bounds_of((sizes + (self.width - 1)) // self.width)
        edges = [x if lead.unit is None else x[lead.bounds] for x in (starts, strips)]
        self.blocks = list(self._pack([*edges, np.arange(units.count + 1), *(each.bounds for each in self.factors)]))
        count, length = int(strips[-1]), max(b.spans.strips.start + b.tiles * b.room.strips for b in self.blocks) + 1
        self._owners = _run_numbers(strips, length)
        self._bounds = np.arange(0, length * self.width, self.width, dtype=np.int32)
        self._bounds[:count] += (starts - self.width * strips).astype(np.int32).take(self._owners[:count])
        self._bounds[count:] = starts[-1]
        nests = [first.constant(codes).all() for codes in self._codes]
        self._outer = [
            x[self.heads].take(self._owners) if ok else None for x, ok in zip(self._codes, nests, strict=True)
        ]

    def _pack(self, edges: list[np.ndarray]) -> Iterator[Block]:
        """As many whole units as fit in each tile. `edges` holds, for each axis, where each unit starts.

        A unit too large for a tile gets a block that is one large tile, and larger than usual if need be.
        """
        views = [edge.data for edge in edges]  # memory views are far quicker to search than arrays are
        # A strip is read whole, even past the last record. With several factors, padding needs a unit of its own.
        spare = [self.width, 0, 0, int(len(self.factors) > 1), *[0] * (len(self.factors) - 1)]

        def reach(low: int, room: Axes) -> int:
            high = len(views[0])
            for view, size, less in zip(views, (*room[:3], *room.clusters), spare, strict=True):
                high = bisect.bisect_right(view, view[low] + size - less, low, high)
            return high - 1

        low, count = 0, len(edges[0]) - 1
        while low < count:
            cuts, room = [low], self.usual
            while len(cuts) <= self._tiles and (high := reach(cuts[-1], room)) > cuts[-1]:
                cuts.append(high)
            tiles = self._tiles if len(cuts) > 1 else 1
            if len(cuts) == 1:
                cuts.append(max(reach(low, self._whole), low + 1))
                needs = (view[cuts[1]] - view[low] + less for view, less in zip(views, spare, strict=True))
                sizes = list(map(bucket, needs, (*self._whole[:3], *self._whole.clusters)))
                room = Axes(sizes[0], sizes[1], sizes[2], tuple(sizes[3:]))
            if cuts[-2] + 4 * _LOOK_BACK < cuts[-1] < count:
                aligned = (k for k in range(cuts[-1], cuts[-1] - _LOOK_BACK, -1) if views[0][k] % ALIGNMENT == 0)
                cuts[-1] = next(aligned, cuts[-1])
            yield Block.of(room, tiles, [[view[cut] for view in views] for cut in cuts], self.order)
            low = cuts[-1]

    @property
    def is_usual(self) -> bool:
        """Whether no unit is too large for a block."""
        return all(block.room in (self.usual, self._whole) for block in self.blocks)

    def strips(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """The bounds of a block's strips, and their clusters."""
        start, size = block.spans.strips.start, block.tiles * block.room.strips
        return self._bounds[start : start + size + 1], self._owners[start : start + size]

    def of_strips(self, block: Block, k: int) -> np.ndarray | None:
        """The cluster in a further factor k of each strip, if the first factor nests in it."""
        outer = self._outer[k - 1] if k else None
        return None if outer is None else outer[block.spans.strips.start :][: block.tiles * block.room.strips]

    def of_records(self, block: Block, k: int) -> np.ndarray:
        """The cluster in a further factor k of each record."""
        return block.take(self._codes[k - 1])

    def _clusters(self, block: Block, k: int) -> Any:
        order, span = self.factors[k].order, block.spans.clusters[k]
        return span if order is None else order[span]

    def roots(self, block: Block, k: int, roots: Roots) -> np.ndarray:
        """As `Factor.root`. An outsize block is one unit, whose clusters are of one group and so have one root."""
        q, places, clusters = roots.shape[1], block.room.clusters[k], self._clusters(block, k)
        if is_long(q) and places > _CROWDED * _most_clusters(q, self.size):
            return roots.only(clusters)[:1].transpose(1, 2, 0)
        return padded(roots[clusters].transpose(1, 2, 0), block.tiles * places, read=0)

    def by_cluster(self, block: Block, k: int, values: np.ndarray | None) -> np.ndarray | None:
        """A block's part of an array with factor k's clusters on its last axis."""
        size = block.tiles * block.room.clusters[k]
        return None if values is None else padded(values[..., self._clusters(block, k)], size, read=0)

    def units(self, block: Block, k: int) -> np.ndarray | None:
        """The unit of each of factor k's clusters; None if there is one factor."""
        if len(self.factors) == 1:
            return None
        unit, span = self.factors[k].unit, block.spans.clusters[k]
        units = np.arange(span.start, span.stop) if unit is None else unit[span]
        return padded(units.astype(np.int32), block.tiles * block.room.clusters[k], read=0)
