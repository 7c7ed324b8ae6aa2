"""Posterior means of what a fault in the model would show in.

Given its random effects, each of these terms has a known mean under the model. So has its posterior mean, which is the
score for one more parameter. None needs a random number or an order of the records.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fastresid.kernels.families.base import Data, Family, Shares, finite
from fastresid.kernels.likelihood.tile import Tile
from fastresid.kernels.numerics import segments
from fastresid.kernels.numerics.elementary import exp, log
from fastresid.kernels.numerics.special import ordered, signed_score
from fastresid.kernels.quantile import shares_beside, smaller_tail
from fastresid.kernels.scene import Finished, Scene

OUTLIER_RATE = 0.001  # in both tails together
_SATURATION = 5.0  # a count's information past which it gains no weight, so that no few records rule a sum
_ZERO_CAP = 0.02  # the score for zero inflation weights a zero by the inverse of its chance; capped, it has moments
_LEAST_LOG = -600.0  # of a density that is divided by


class Terms(NamedTuple):
    """By record. A residual is the slope of the log density in the predictor, scaled to a variance of about 1."""

    slope: Any  # unscaled
    residual: Any
    spread: Any  # the residual's square less what the family expects of it
    curvature: Any  # the part of `spread` that is not the square
    tilt: Any  # `spread` times what the random effects add to the predictor
    own: Any  # the slope in each of the family's parameters
    zero: Any = None  # the score for zero inflation
    zero_chance: Any = None
    smooth: Any = None  # two Legendre polynomials of the CDF at the outcome, averaged over its step
    score: Any = None  # the normal score of the CDF at the middle of that step, as the other records predict it
    beyond: Any = None  # the share of that step which lies in the outliers' tails


class Shapes(NamedTuple):
    """By cluster, of the standardised effects u."""

    products: Any  # the lower triangle of u u' less the identity, row by row
    bumps: Any  # for each term, an odd and an even function that together tell other shapes from the normal


class Pairs(NamedTuple):
    """Each record adds its residual to a cell, and meets the total of a cell. A cell lies within one cluster."""

    put: Any  # how many places back its own cell's first record lies
    put_weight: Any
    get: Any  # likewise for the cell that it meets
    get_weight: Any


class _Node(NamedTuple):
    u: Array
    eta: Array
    exp_eta: Any
    log_ratio: Array
    height: Array  # of each cluster's log posterior


def _node(tile: Tile, u: Array) -> _Node:
    eta, exp_eta = tile.predictor(u)
    log_ratio = tile.by_record(tile.density(exp_eta, constant=False), eta)
    return _Node(u, eta, exp_eta, log_ratio, tile.sums(log_ratio) - sum(x * x for x in u) / 2)


def _averaged(tile: Tile, rule: Any, mode: _Node, terms: Callable[[_Node], tuple[Any, Any]]) -> tuple[Any, Any]:
    """The posterior means of a tree by slot and a tree by cluster."""
    if tile.post is None:
        return terms(mode)

    def plus(weight: Array, totals: Any, values: Any) -> Any:
        return jax.tree.map(lambda total, x: total + jnp.where(weight > 0, weight * x, 0.0), totals, values)

    def add(totals: Any, u: Array, log_weight: Array) -> Any:
        node = _node(tile, u)
        weight = segments.apart(exp(finite(node.height - mode.height + log_weight)), tile.scene.never)
        by_slot, by_cluster = terms(node)
        return totals[0] + weight, plus(tile.at_strips(weight), totals[1], by_slot), plus(weight, totals[2], by_cluster)

    start = jax.tree.map(lambda x: jnp.zeros(x.shape), (mode.height, *jax.eval_shape(terms, mode)))
    mass, by_slot, by_cluster = tile.over_nodes(rule, add, start)
    share = tile.at_strips(1 / mass)
    return jax.tree.map(lambda x: x * share, by_slot), jax.tree.map(lambda x: x / mass, by_cluster)


def _mode(tile: Tile) -> _Node:
    return _node(tile, tile.scene.u[0] if tile.post else jnp.zeros((0, 1)))


def _scale(tile: Tile, node: _Node) -> Array:
    """The square of what turns a slope into a residual. Any function of the predictor would be valid."""
    family, ones = tile.scene.family.core, jnp.ones_like(node.eta)
    if not family.quadratic:
        return ones
    m, change = jax.jvp(lambda eta: tile.scene.link.mean(eta, node.exp_eta), (node.eta,), (ones,))
    variance = family.moments(m.mu, m.comp, tile.d).variance
    scale = variance / (change.mu * change.mu + (_SATURATION * variance if family.discrete else 0.0))
    return segments.apart(jnp.where((scale > 0) & (scale < jnp.inf), scale, 1 / _SATURATION), tile.scene.never)


class _Tails(NamedTuple):
    """Each over the density, whose posterior mean is then what the other records predict."""

    lower: Array  # to the middle of the step
    upper: Array
    whole: Array


def _has_step(tile: Tile) -> Any:
    family = tile.scene.family
    return 1.0 if family.discrete else jnp.where(family.at_atom(tile.d), 1.0, 0.0) if family.atoms else 0.0


def _cdf(tile: Tile, node: _Node, log_constant: Array) -> tuple[list[Array], _Tails]:
    family, never, step = tile.scene.family, tile.scene.never, _has_step(tile)
    m = tile.scene.link.mean(node.eta, node.exp_eta)
    density = segments.apart(exp(jnp.maximum(finite(node.log_ratio) + log_constant, _LEAST_LOG)), never)
    is_lower, ratio = smaller_tail(family, m, tile.d)
    shares, whole = shares_beside(family, m, tile.d) or Shares(0.0, 1.0, 0.0), segments.apart(1 / density, never)
    near = segments.apart(jnp.where(is_lower, -1.0, 1.0) * (jnp.maximum(ratio, 1e-300) + step / 2), never)
    lower, upper = ordered(near < 0, jnp.abs(near), jnp.maximum(shares.rest * whole - jnp.abs(near), step / 2))
    tails = _Tails(lower + shares.below * whole, upper + shares.above * whole, whole)
    centre, square = segments.apart(2 * tails.lower * density - 1, never), (step * density) ** 2
    return [3**0.5 * centre, 5**0.5 / 2 * (3 * centre * centre + square - 1)], tails


def _extremeness(tile: Tile, tails: _Tails, log_density: Array) -> tuple[Array, Array]:
    tail, step = jnp.minimum(tails.lower, tails.upper), _has_step(tile)
    log_tail = log(tail) - log(tails.whole) + jnp.minimum(log_density - _LEAST_LOG, 0.0)
    room = OUTLIER_RATE / 2 * tails.whole - tail
    beyond = jnp.where(step > 0, jnp.clip(room + 0.5, 0.0, 1.0), room > 0)
    return signed_score(tails.lower < tails.upper, jnp.minimum(log_tail, log(0.5))), beyond


def shapes_of(u: Any, exp: Callable[[Any], Any] = exp) -> Shapes:
    """The bumps are bounded, and smooth enough for few nodes. Each has mean 0 for a standard normal u."""
    bells = [exp(x * x * -0.25) for x in u]
    products = [u[j] * u[k] - (j == k) for j in range(len(u)) for k in range(j + 1)]
    odd = [x * (bell - (2 / 3) ** 1.5) for x, bell in zip(u, bells, strict=True)]
    even = [bell - (2 / 3) ** 0.5 * (1 - (x * x - 1) / 6) for x, bell in zip(u, bells, strict=True)]
    return Shapes(products, [4.179 * x for x in odd] + [17.14 * x for x in even])  # scaled to a variance of 1


def given_terms(family: Family, d: Data, *, tails: bool) -> Terms:
    """0 for each array that `posterior_means` gives by record, in their order."""
    terms = Terms(0, 0, 0, 0, 0, [0] * len(d.parameters))
    if family.has_zeros and not (family.has_trials and d.trials is None):
        terms = terms._replace(zero=0, zero_chance=0)
    return terms._replace(smooth=[0, 0], score=0, beyond=0) if tails else terms


def posterior_means(tails: bool, scene: Scene, rule: Any) -> Finished:
    """A last stage that gives `Terms` and `Shapes`. Only with `tails` does it give those that need the CDF."""
    tile = Tile(scene, tuple(scene.records.d.parameters), whole=False)
    family, keys, mode = scene.family, range(1, len(tile.keys) + 1), _mode(tile)
    constant = tile.density(None, constant=True)
    log_constant = tile.by_record(constant, mode.eta) if tails else None
    has_zeros = given_terms(family, tile.d, tails=tails).zero is not None
    at_zero = tile.d._replace(y=jnp.zeros_like(tile.d.y))
    zero_constant = segments.apart(jnp.asarray(family.log_constant(at_zero)), scene.never) if has_zeros else 0.0

    def terms(node: _Node) -> tuple[Any, Shapes]:
        density, scale = tile.density(node.exp_eta, constant=False), _scale(tile, node)
        slope, bend = tile.by_record(density, node.eta, 0), tile.by_record(density, node.eta, 0, 0)
        spread, own = scale * (slope * slope + bend), [tile.by_record(density, node.eta, k) for k in keys]
        tilt = spread * (node.eta - tile.typical.eta)
        found = Terms(slope, slope * jnp.sqrt(scale), spread, scale * bend, tilt, own)
        if has_zeros:
            log_chance = family.log_ratio(scene.link.mean(node.eta, node.exp_eta), at_zero) + zero_constant
            chance = segments.apart(exp(finite(log_chance)), scene.never)
            found = found._replace(zero=((tile.d.y == 0) - chance) / (chance + _ZERO_CAP), zero_chance=chance)
        if log_constant is not None:
            smooth, held_out = _cdf(tile, node, log_constant)
            found = found._replace(smooth=smooth, score=held_out)
        return found, shapes_of(node.u)

    found, shapes = _averaged(tile, rule, mode, terms)
    own = [x + tile.by_record(constant, mode.eta, k) for k, x in zip(keys, found.own, strict=True)]
    found = found._replace(own=own)
    if log_constant is not None:
        score, beyond = _extremeness(tile, found.score, finite(mode.log_ratio) + log_constant)
        found = found._replace(score=score, beyond=beyond)
    return Finished(by_record=scene.strips.restore(jax.tree.leaves(found), len(scene.records.eta)), by_cluster=shapes)


def pair_means(scene: Scene, inputs: tuple[Any, Pairs]) -> Finished:
    """A last stage that gives, by record, the posterior mean of its residual times the total that it meets."""
    tile, (rule, pairs), count = Tile(scene, (), whole=False), inputs, len(scene.records.eta)
    pairs, slots = scene.strips.arrange(pairs), scene.strips.slots()
    put, get = (segments.apart(jnp.clip(slots - back, 0, count - 1), scene.never) for back in (pairs.put, pairs.get))

    def terms(node: _Node) -> tuple[Array, None]:
        residual = tile.by_record(tile.density(node.exp_eta, constant=False), node.eta, 0) * jnp.sqrt(
            _scale(tile, node)
        )
        added = segments.apart(jnp.where(scene.strips.filled, residual * pairs.put_weight, 0.0), scene.never)
        return residual * segments.take(segments.scatter_add(added, put, count), get), None

    products = _averaged(tile, rule, _mode(tile), terms)[0] * pairs.get_weight
    return Finished(by_record=scene.strips.restore([products], count))
