"""All that happens to a block in its one trip to the device: draws, validation, modes, and a last stage.

A block is a row of tiles, each of whole units, which are done one after another. A tile is small enough to stay in a
CPU's cache, and a block large enough that Python's share of the time is slight. On a GPU a block is one tile.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fastresid.kernels import modes
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Family
from fastresid.kernels.links import Link
from fastresid.kernels.numerics import matrices, segments
from fastresid.kernels.posterior import Factor
from fastresid.kernels.scene import Cargo, Drawn, Finished, Scene


class Stage(NamedTuple):
    """A last stage, `function(*static, scene, inputs)`. It belongs to whoever asked, and chooses what goes back."""

    function: Callable[..., Finished]
    static: tuple[Any, ...] = ()


class Axes(NamedTuple):
    """A value for each kind of thing that a tile holds a stretch of."""

    records: Any
    strips: Any = None
    units: Any = None
    clusters: tuple[Any, ...] = ()  # of each factor


class Recipe(NamedTuple):
    """What a block's kernel is compiled for, besides the shapes of its arrays."""

    family: Family
    link: Link
    hoist: bool  # exp(eta) may be taken once, and shared by all steps and targets
    room: Axes  # in a tile
    tiles: int  # at most
    width: int  # of a strip
    solver: modes.Solver | None
    stage: Stage | None


class Extent(NamedTuple):
    """The host passes views of a whole batch's arrays, which run on past the block and count from the batch's start."""

    cuts: Any  # (tiles + 1, axes): where each tile starts. Unused tiles are empty.
    limits: Any  # on eta, if the host has not looked at the values; else NaN
    bounds: Any = None  # of the strips
    owners: Any = None  # the cluster of each strip


class Results(NamedTuple):
    unsound: Any  # if so, the rest means nothing
    factors: list[modes.Found]
    finished: Finished


def _unsound(scene: Scene, limits: Array) -> Array:
    """Whether some value is missing or not allowed, among those that the host has taken on trust."""
    family, (d, eta, _) = scene.family, scene.records
    sound = [eta > limits[0], eta < limits[1], family.outcomes(trials=d.trials is not None).holds(d.y)]
    sound += [domain.holds(x) for key, domain in family.parameters.items() if (x := d.parameters[key]).ndim]
    if d.trials is not None:
        sound += [domains.COUNT.holds(d.trials), d.trials > 0, d.y <= d.trials]
    if d.weights is not None:
        sound.append(domains.POSITIVE.holds(d.weights))
    return segments.anywhere(scene.real & ~functools.reduce(jnp.logical_and, sound)) & (limits[0] < limits[1])


def _stretch(tree: Any, start: Array, size: int, *, ndim: int | None = 1) -> Any:
    """Of each array with `ndim` axes, along its last."""

    def part(x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, start, size, -1, allow_negative_indices=False)

    return jax.tree.map(lambda x: part(x) if ndim in (None, x.ndim) and x.shape[-1] > size else x, tree)


class _Tile:
    """Where a tile lies: `first` in the batch's numbering, and `offset` in the block's arrays."""

    def __init__(self, recipe: Recipe, cuts: Array, number: Array) -> None:
        axes, self._recipe = jax.tree.structure(recipe.room), recipe
        first, after = (
            lax.dynamic_index_in_dim(cuts, k, keepdims=False, allow_negative_indices=False)
            for k in (number, number + 1)
        )
        self.first, self.offset, self.count = (
            jax.tree.unflatten(axes, list(x)) for x in (first, first - cuts[0], after - first)
        )

    def records(self, tree: Any) -> Any:
        return _stretch(tree, self.offset.records, self._recipe.room.records)

    def _cluster_numbers(self, index: Array | None, k: int) -> Any:
        return None if index is None else jnp.clip(index - self.first.clusters[k], 0, self._recipe.room.clusters[k] - 1)

    def strips(self, extent: Extent) -> segments.Strips:
        room, start = self._recipe.room, self.offset.strips
        bounds = jnp.minimum(_stretch(extent.bounds, start, room.strips + 1) - self.first.records, self.count.records)
        owners = self._cluster_numbers(_stretch(extent.owners, start, room.strips), 0)
        bounds, owners = (segments.apart(x, start < 0) for x in (bounds, owners))
        return segments.Strips(bounds, owners, self._recipe.width, room.clusters[0])

    def factor(self, f: Factor, k: int) -> Factor:
        """Places beyond the tile's clusters get no variance, and with several factors a unit of their own."""
        room = self._recipe.room
        own = _stretch((f.root, f.start, f.given, f.unit), self.offset.clusters[k], room.clusters[k], ndim=None)
        real = jnp.arange(room.clusters[k], dtype=jnp.int32) < self.count.clusters[k]
        root = f.root if f.is_pooled else jnp.where(real, own[0], 0.0)
        start, given = jax.tree.map(lambda x: jnp.where(real, x, 0.0), own[1:3])
        unit = None if f.unit is None else jnp.where(real, own[3] - self.first.units, room.clusters[0] - 1)
        of_strips = self._cluster_numbers(_stretch(f.cluster, self.offset.strips, room.strips), k)
        of_record = self._cluster_numbers(self.records(f.of_record), k)
        z = _stretch(f.z, self.offset.records, room.records, ndim=None)
        return Factor(of_strips, of_record, z, root, unit, start, given)


def _run_tile(
    recipe: Recipe, number: Array, extent: Extent, records: Cargo, factors: list[Factor], inputs: Any
) -> Results:
    tile, found = _Tile(recipe, extent.cuts, number), []
    strips = None if extent.bounds is None else tile.strips(extent)
    factors = [tile.factor(factor, k) for k, factor in enumerate(factors)]
    scene = Scene(
        recipe.family, recipe.link, tile.records(records), tile.count.records, strips, factors, hoist=recipe.hoist
    )
    unsound = jnp.bool_(False) if isinstance(records.d.y, Drawn) else _unsound(scene, extent.limits)
    if recipe.solver is not None:
        found = modes.solve(recipe.solver, scene.posterior(), give_up=unsound)
        pairs, scene.u = zip(factors, found, strict=True), [own.u for own in found]
        scene.effects = [matrices.times(f.root, own.u) if f.given is None else f.given for f, own in pairs]
    stage = recipe.stage
    return Results(
        unsound, found, Finished() if stage is None else stage.function(*stage.static, scene, tile.records(inputs))
    )


def run(recipe: Recipe, spent: Any, extent: Extent, records: Cargo, factors: list[Factor], inputs: Any) -> Results:
    """`spent` is an earlier block's values by record, whose memory is written over: fresh arrays must be zeroed."""
    if recipe.tiles == 1:
        return _run_tile(recipe, jnp.int32(0), extent, records, factors, inputs)
    run_tile = jax.jit(functools.partial(_run_tile, recipe))  # so that finding the shapes does not trace it again

    def step(number: Array, whole: Results) -> Results:
        part, offset = run_tile(number, extent, records, factors, inputs), _Tile(recipe, extent.cuts, number).offset
        (old, new), at = (whole.finished, part.finished), offset.clusters
        finished = Finished(
            by_record=_written(old.by_record, new.by_record, offset.records),
            by_cluster=_written(old.by_cluster, new.by_cluster, at[0]) if at else None,
            added=jax.tree.map(jnp.add, old.added, new.added),
        )
        found = [_written(*each) for each in zip(whole.factors, part.factors, at, strict=False)]
        return Results(whole.unsound | part.unsound, found, finished)

    def zeros(tree: Any, times: int) -> Any:
        return jax.tree.map(lambda x: jnp.zeros((*x.shape[:-1], x.shape[-1] * times), x.dtype), tree)

    _, found, (by_record, by_cluster, added) = run_tile.eval_shape(jnp.int32(0), extent, records, factors, inputs)
    finished = Finished(spent or zeros(by_record, recipe.tiles), zeros(by_cluster, recipe.tiles), zeros(added, 1))
    used = jnp.sum(extent.cuts[1:, 0] > extent.cuts[:-1, 0], dtype=jnp.int32)
    return lax.fori_loop(jnp.int32(0), used, step, Results(jnp.bool_(False), zeros(found, recipe.tiles), finished))


def _written(whole: Any, part: Any, offset: Array) -> Any:
    """What a tile writes past its own end, the next overwrites."""
    write = functools.partial(
        lax.dynamic_update_slice_in_dim, start_index=offset, axis=-1, allow_negative_indices=False
    )
    return jax.tree.map(write, whole, part)
