"""All that happens to a block in its one trip to the device: draws, validation, modes, and a last stage.

The last stage belongs to whoever asked. It gets a `Scene`, and returns only what should go back to the host.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fastresid.kernels import modes
from fastresid.kernels.draws import Draws
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Data, Family
from fastresid.kernels.links import POSITIVE, UNIT, Link
from fastresid.kernels.numerics import matrices, segments
from fastresid.kernels.numerics.elementary import exp
from fastresid.kernels.posterior import Factor, Posterior, exp_effects
from fastresid.kernels.residuals import Predictor


class Stage(NamedTuple):
    """A block's last stage: `function(*static, scene, inputs)`."""

    function: Callable[..., Any]
    static: tuple[Any, ...] = ()


class Plan(NamedTuple):
    """What a block's kernel is compiled for, besides the shapes of its arrays."""

    family: Family
    link: Link
    hoist: bool  # exp(eta) may be taken once, and shared by all steps and targets
    tile: int  # records, for work that is faster a few at a time
    width: int  # of a strip
    clusters: int  # the room for those that are cut into strips
    solver: modes.Solver | None
    stage: Stage | None


class Drawn(NamedTuple):
    """In place of outcomes: what they are to be drawn from."""

    keys: Any
    eta: Any


class Records(NamedTuple):
    d: Data
    eta: Any  # the fixed predictor
    conditional: Any = None  # the predictor at the modes, if the block has no factors to give them


class Extent(NamedTuple):
    """The host passes views of a whole batch's arrays, which run on past the block and count from the batch's start."""

    counts: Any  # the block's records, its first record, and each factor's first cluster
    limits: Any  # on eta, if the host has not looked at the values; else NaN
    bounds: Any = None  # of the strips
    owners: Any = None  # the cluster of each strip


class Scene:
    """A block after its modes are known. Its records can be taken in order, or in strips to be summed."""

    def __init__(self, plan: Plan, extent: Extent, records: Records, factors: list[Factor]) -> None:
        self.plan, self.family, self.link, self.count = plan, plan.family, plan.link, extent.counts[0]
        self.real, self.never = jnp.arange(len(records.eta), dtype=jnp.int32) < self.count, self.count < 0
        if isinstance(records.d.y, Drawn):
            records = records._replace(d=records.d._replace(y=self._draw(records.d)))
        self.records, self.exp_eta = records, segments.apart(exp(records.eta), self.never) if plan.hoist else None
        self.effects: list[Array] = []  # for each factor, (terms, clusters)
        if extent.bounds is not None:
            self._bounds = jnp.minimum(extent.bounds - extent.counts[1], self.count)
            self.owners = jnp.clip(extent.owners - extent.counts[2], 0, plan.clusters - 1)
            self.filled = segments.in_strips(self._bounds, plan.width, ())[1]
        self.factors = [_from_zero(factor, extent.counts[2 + k]) for k, factor in enumerate(factors)]

    def _draw(self, d: Data) -> Array:
        m = self.link.mean(d.y.eta)
        # A group with an invalid mean has failed already, but its draws must still end.
        mu, comp = (jnp.clip(x, *self.family.means) for x in (m.mu, m.comp))
        y = self.family.draw(mu, comp, d, Draws(d.y.keys, self.real))
        if not self.family.discrete and self.family.means in (POSITIVE, UNIT):  # round into the open support
            y = jnp.clip(y, np.finfo(float).tiny, np.nextafter(self.family.means[1], 0))
        return segments.apart(y, self.never)

    def in_strips(self, tree: Any) -> Any:
        """Each per-record array as (width, strips). `filled` says which slots hold a record."""
        return segments.in_strips(self._bounds, self.plan.width, tree)[0]

    def factors_in_strips(self) -> list[Factor]:
        def arranged(k: int, f: Factor) -> Factor:
            cluster = self.owners if k == 0 else self.in_strips(f.of_record) if f.cluster is None else f.cluster
            return f._replace(cluster=cluster, z=self.in_strips(f.z))

        return [arranged(k, factor) for k, factor in enumerate(self.factors)]

    def by_cluster(self, values: list[Array]) -> list[Array]:
        """The sums of arrays in strips."""
        return segments.sums([jnp.where(self.filled, x, 0.0) for x in values], self.owners, self.plan.clusters)

    def typical(self, *, strips: bool) -> Predictor:
        at = Predictor(self.records.eta, self.exp_eta)
        return self.in_strips(at) if strips else at

    def conditional(self, *, strips: bool) -> Predictor:
        if self.records.conditional is not None:
            return Predictor(self.in_strips(self.records.conditional) if strips else self.records.conditional)
        at = self.typical(strips=strips)
        factors = self.factors_in_strips() if strips else [f._replace(cluster=f.of_record) for f in self.factors]
        if not factors:
            return at
        eta = at.eta + segments.apart(segments.spread([(f.z, f.cluster) for f in factors], self.effects), self.never)
        if at.exp_eta is None or len(factors) > 1 or not factors[0].is_intercept:
            return Predictor(eta)
        return Predictor(eta, at.exp_eta * exp_effects(self.effects[0][0], factors[0].cluster, self.never))


def _from_zero(factor: Factor, first: Array) -> Factor:
    def counted(index: Array | None) -> Array | None:
        return None if index is None else jnp.clip(index - first, 0, factor.root.shape[-1] - 1)

    return factor._replace(cluster=counted(factor.cluster), of_record=counted(factor.of_record))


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


class Results(NamedTuple):
    unsound: Array  # if so, the rest means nothing
    factors: list[modes.Found]
    finished: Any  # what the last stage gave


def run(plan: Plan, extent: Extent, records: Records, factors: list[Factor], inputs: Any) -> Results:
    scene, found = Scene(plan, extent, records, factors), []
    unsound = jnp.bool_(False) if isinstance(records.d.y, Drawn) else _unsound(scene, extent.limits)
    if plan.solver is not None:
        d, at = scene.in_strips(scene.records.d), scene.typical(strips=True)
        post = Posterior.of(plan.family, plan.link, d, at.eta, at.exp_eta, scene.filled, scene.factors_in_strips())
        found = modes.solve(plan.solver, post, give_up=unsound)
        scene.effects = [
            matrices.times(f.root, own.u) if f.given is None else f.given for f, own in zip(factors, found, strict=True)
        ]
    finished = None if plan.stage is None else plan.stage.function(*plan.stage.static, scene, inputs)
    return Results(unsound, found, jax.tree.map(jnp.asarray, finished))
