"""Sends records to the device a block at a time, and gathers what comes back."""

import collections
import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fastresid.engine.binding.batch import Unsound
from fastresid.engine.binding.job import Job
from fastresid.engine.execution.layout import Block, Layout, plain_blocks, units_of
from fastresid.io.values.partition import Partition
from fastresid.kernels import block as kernel
from fastresid.kernels.block import Extent, Recipe, Stage
from fastresid.kernels.modes import Found, Solver
from fastresid.kernels.numerics.matrices import is_long
from fastresid.kernels.numerics.segments import combined
from fastresid.kernels.posterior import Factor
from fastresid.kernels.scene import Cargo, Finished
from fastresid.memory import pooled
from fastresid.model.covariance import Roots

_CHUNK = 1024  # records: a larger part is summed in pieces, so that it fits the usual block
_LONG_SHARE = 4  # the tiles and blocks of a long effect are so many times smaller
# For each device, the columns of a few finished blocks. Writing over them spares fresh arrays' page faults.
_spent: dict[Any, collections.deque[list[Any]]] = collections.defaultdict(lambda: collections.deque(maxlen=6))


class Load(NamedTuple):
    """Records on their way to the device."""

    job: Job
    records: Cargo
    hoist: bool  # whether exp(eta) is safe from overflow
    limits: tuple[float, float] = (np.nan, np.nan)  # on eta, if the values are taken on trust


class Effect(NamedTuple):
    """One factor as the solver sees it. Clusters are on the last axis."""

    clusters: Partition
    z: Sequence[np.ndarray | None]
    root: Roots
    start: np.ndarray | None = None  # u, if not zero
    given: np.ndarray | None = None  # the effects for the last stage to use, if not those that are found


class Columns:
    """A last stage that gives some values for each record, and some flags for each block."""

    by_record = needs_order = True
    sizes = None

    def __init__(self, stage: Stage, inputs: Any, columns: int, n: int) -> None:
        self.stage, self._inputs, self.flags = stage, inputs, list[Any]()
        self.values = [pooled(n) for _ in range(columns)]

    def clear(self) -> None:
        self.flags.clear()

    def inputs(self, block: Block) -> Any:
        return block.take(self._inputs)

    def collect(self, layout: Layout | None, block: Block, finished: Finished) -> None:
        for whole, part in zip(self.values, finished.by_record, strict=True):
            whole[block.spans.records] = part[: block.n]
        self.flags.append(finished.added)


class Sums:
    """A last stage that gives some sums for each cluster, which are then added up for each of `parts`.

    Every cluster that it is run on must lie within one part.
    """

    by_record = False
    values: Sequence[np.ndarray] = ()  # by record, if a subclass keeps any
    sizes: tuple[int, int, int] | None = None  # as `Layout` takes them, if the stage needs others than the usual

    def __init__(self, stage: Stage, inputs: Any, parts: Partition, *, needs_order: bool = False) -> None:
        self.stage, self._inputs, self.parts, self.flags = stage, inputs, parts, list[Any]()
        self.needs_order = needs_order  # whether the stage takes the modes to the records in order, or only in strips
        self._pieces: dict[int, tuple[np.ndarray, Any]] = {}

    def clear(self) -> None:
        self.flags.clear()
        self._pieces.clear()

    @property
    def clusters(self) -> Partition:
        """What to cut into strips, when the stage is run without the modes."""
        return self.parts.in_pieces(_CHUNK)

    def inputs(self, block: Block) -> Any:
        return block.take(self._inputs)

    def collect(self, layout: Layout | None, block: Block, finished: Finished) -> None:
        assert layout is not None
        heads = layout.heads[block.spans.clusters[0]]
        sums = jax.tree.map(lambda x: x[: len(heads)], finished.by_cluster)
        if self.parts.count == 1:  # added here, they need not be kept
            heads, sums = heads[:1], combined(lambda x: x.sum(keepdims=True), lambda x: x.max(keepdims=True), sums)
        self._pieces[block.spans.records.start] = heads, sums
        self.flags.append(finished.added)

    def totals(self) -> Any:
        """Each of the stage's sums, for each part."""
        heads, sums = zip(*(self._pieces[start] for start in sorted(self._pieces)), strict=True)
        part, count = self.parts.at(np.concatenate(heads)), self.parts.count

        def largest(*pieces: np.ndarray) -> np.ndarray:
            out = np.zeros(count)
            np.maximum.at(out, part, np.concatenate(pieces))
            return out

        return combined(lambda *pieces: np.bincount(part, np.concatenate(pieces), count), largest, *sums)


Finisher = Columns | Sums


def _layout(
    job: Job, factors: list[Partition], terms: list[int], units: Partition, last: Finisher | None, *, dear: bool = False
) -> Layout:
    """In the smallest usual block that will do. `dear` work on few records is worth one that is smaller still."""
    if last is not None and last.sizes:
        return Layout(factors, terms, units, *last.sizes)
    runtime, share = job.runtime, _LONG_SHARE if is_long(max(terms)) else 1
    size, large = runtime.block_for(units.n), runtime.block // share
    sizes = [size // 8, size] if dear and units.n < size else [size]
    for smaller in sizes if size < large else ():
        if (layout := Layout(factors, terms, units, smaller, smaller)).is_usual:
            return layout
    return Layout(factors, terms, units, large, runtime.tile(runtime.block) // share)


def _reused(count: int, block: Block, device: Any) -> list[Any] | None:
    """So many arrays for a block of several tiles to write into: an earlier block's, if some fit."""
    if block.tiles == 1 or not count:
        return None
    size, spent = block.tiles * block.room.records, _spent[device]
    with contextlib.suppress(IndexError):  # another thread may take the last
        for _ in range(len(spent)):
            if len(columns := spent.pop()) == count and len(columns[0]) == size:
                return columns
            spent.appendleft(columns)
    return [pooled(size) for _ in range(count)]


def _send(
    load: Load, layout: Layout | None, block: Block, solver: Solver | None, factors: list[Factor], last: Finisher | None
) -> list[Found]:
    job, limits = load.job, np.array(load.limits)
    extent = Extent(block.cuts, limits) if layout is None else Extent(block.cuts, limits, *layout.strips(block))
    width = 0 if layout is None else layout.width
    recipe = Recipe(
        job.family, job.link, load.hoist, block.room, block.tiles, width, solver, last.stage if last else None
    )
    spent = _reused(len(last.values), block, job.runtime.device) if last else None
    arguments = extent, block.take(load.records), factors, last and last.inputs(block)
    on_device = job.runtime.start(kernel.run, (recipe,), spent, *arguments, donate=True)
    results = job.runtime.fetch(on_device)
    if results.unsound:
        raise Unsound
    if last is not None:
        last.collect(layout, block, results.finished)
    found = results.factors
    if spent:
        del results  # while its views last, the columns cannot be donated
        _spent[job.runtime.device].append(on_device.finished.by_record)
    return found


def finish(load: Load, last: Finisher) -> None:
    """Runs a last stage alone, in place of any earlier run. Any modes are in the load's conditional predictor."""
    n, runtime = len(load.records.eta), load.job.runtime
    layout = None
    last.clear()
    if isinstance(last, Sums):
        clusters = last.clusters
        layout = _layout(load.job, [clusters], [0], clusters, last)
    size = runtime.block_for(n)
    blocks = plain_blocks(n, size, runtime.tile(size)) if layout is None else layout.blocks
    runtime.map(lambda block: _send(load, layout, block, None, [], last), blocks)


def solve(
    load: Load, effects: Sequence[Effect], groups: Partition, solver: Solver, last: Finisher | None = None
) -> tuple[list[Found], bool]:
    """What the solver finds for each factor, and whether the last stage could share the trip.

    Values by record cannot if the records were sorted for it: spreading the modes costs less than sorting all back.
    Nor can they from an outsize block, which would hold them all at once.
    """

    def merit(k: int) -> tuple[bool, bool, int]:
        clusters = effects[k].clusters
        return clusters.n >= 4 * clusters.count, clusters.grouped, clusters.count

    ranking = sorted(range(len(effects)), key=merit, reverse=True)  # the first is cut into strips
    effects, runtime = [effects[k] for k in ranking], load.job.runtime
    partitions, terms = [effect.clusters for effect in effects], [len(effect.z) for effect in effects]
    layout = _layout(load.job, partitions, terms, units_of(partitions, groups), last, dear=solver.task == "search")
    if last is not None and last.by_record and not (layout.order is None and layout.is_usual):
        last = None
    # Elsewhere a start in float32 would not repay its compiling.
    rough = layout.size == runtime.block and runtime.device.platform == "cpu" and len(effects) == 1
    solver = solver._replace(rough=rough and solver.task == "climb")

    def factor(block: Block, k: int) -> Factor:
        effect, of_strips = effects[k], layout.of_strips(block, k)
        in_order = k > 0 and (of_strips is None or (last is not None and last.needs_order))
        root = layout.roots(block, k, effect.root)
        start, given = (layout.by_cluster(block, k, x) for x in (effect.start, effect.given))
        of_records = layout.of_records(block, k) if in_order else None
        return Factor(of_strips, of_records, block.terms(effect.z), root, layout.units(block, k), start, given)

    def run(block: Block) -> list[Found]:
        found = _send(load, layout, block, solver, [factor(block, k) for k in range(len(effects))], last)
        sizes = [span.stop - span.start for span in block.spans.clusters]
        return [Found(*(None if x is None else x[..., :n] for x in own)) for own, n in zip(found, sizes, strict=True)]

    results = []
    for parts, arranged in zip(zip(*runtime.map(run, layout.blocks), strict=True), layout.factors, strict=True):
        found = parts[0] if len(parts) == 1 else jax.tree.map(lambda *x: np.concatenate(x, axis=-1), *parts)
        back = None if arranged.order is None else np.argsort(arranged.order)
        results.append(found if back is None else jax.tree.map(lambda x, back=back: x[..., back], found))
    return [results[ranking.index(k)] for k in range(len(effects))], last is not None
