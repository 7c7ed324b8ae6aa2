"""Tweedie's compound Poisson distribution, with variance phi mu^power: a Poisson number of gamma parts, added up.

Its density and tails are series over the number of parts (Dunn and Smyth 2005).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fastresid.kernels.draws import Draws, inside
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Data, Family, Shares
from fastresid.kernels.families.saddlepoint import poisson_peak, share
from fastresid.kernels.links import POSITIVE, Mean
from fastresid.kernels.numerics import tails
from fastresid.kernels.numerics.elementary import exp, expm1, forwards, log, log1p, log_add
from fastresid.kernels.numerics.special import divergence

_MOST_TERMS = 20_000
_DENSITY_DEPTH, _TAIL_DEPTH = 34.0, 20.0  # a series ends at a term this far below its sum, in logarithms


class _Parts(NamedTuple):
    expected: Array  # number of them
    shape: Any  # of each

    @staticmethod
    def of(log_mu: Array, phi: Any, power: Any) -> "_Parts":
        return _Parts(exp((2 - power) * log_mu) / (phi * (2 - power)), (2 - power) / (power - 1))


class _Series(NamedTuple):
    terms: Any
    n: Array
    step: Array  # up at first, and then down from the start
    log_sum: Array
    going: Array


def _log_series(log_term: Callable[[Array], Array], likely: _Parts, depth: float) -> Array:
    """Outwards from the `likely` number of parts, given the outcome.

    Where the terms form a broad bell, every so many of them add up to the same, so large counts cost no more.
    """
    count, shape = lax.stop_gradient(likely)
    first, sd = jnp.maximum(jnp.round(count), 1.0), jnp.sqrt(count / (1 + shape))
    stride = jnp.where(count * (1 + shape) > 60, jnp.maximum(jnp.floor(sd / 1.3), 1.0), 1.0)

    def add(series: _Series) -> _Series:
        term = log_term(series.n)
        log_sum = jnp.where(series.going, log_add(series.log_sum, term), series.log_sum)
        ends = ~(term > log_sum - depth)
        turns = ends & (series.step > 0)
        n = jnp.where(turns, first - stride, series.n + series.step)
        going = series.going & (turns | ~ends) & (n >= 1)
        return _Series(
            series.terms + 1, jnp.where(going, n, first), jnp.where(turns, -stride, series.step), log_sum, going
        )

    start = _Series(jnp.int32(0), first, stride, jnp.full_like(first, -jnp.inf), jnp.isfinite(count))
    end = lax.while_loop(lambda series: (series.terms < _MOST_TERMS) & jnp.any(series.going), add, start)
    return jnp.where(end.going, jnp.nan, end.log_sum + log(stride))


@forwards
def _log_peak(y: Array, phi: Array, power: Array) -> Array:
    """The log density of a positive outcome at a mean that equals it."""
    likely = count, shape = _Parts.of(log(y), phi, power)
    log_count = log(count)

    def log_term(n: Array) -> Array:
        peaks = poisson_peak(n) + poisson_peak(n * shape) + log(n * shape)
        return peaks - (1 + shape) * divergence(n, count, log_count)

    return _log_series(log_term, likely, _DENSITY_DEPTH) - log(y)


class Tweedie(Family):
    name = "tweedie"
    support = domains.NOT_NEGATIVE
    means = POSITIVE
    parameters = domains.declare(
        phi=domains.POSITIVE.fitted(lambda mean, variance: variance / mean**1.5),
        power=domains.Domain("strictly between 1 and 2", lambda x: (x > 1) & (x < 2)).fitted(1.5, 1.001, 1.999),
    )
    discrete = False
    atoms = (0.0,)
    concave = ("log",)
    weight_power = -1.0

    @staticmethod
    def _parts(log_mu: Array, d: Data) -> _Parts:
        return _Parts.of(log_mu, d.parameters["phi"], d.parameters["power"])

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return d.parameters["phi"] * exp(d.parameters["power"] * log(mu))

    def log_ratio(self, m: Mean, d: Data) -> Array:
        log_y, power = log(self.off_atoms(d).y), d.parameters["power"]
        count, shape = self._parts(log_y, d)
        above, below = (divergence(1.0, exp(x), x) for x in ((k - power) * (m.log_mu - log_y) for k in (2, 1)))
        return -jnp.where(d.y > 0, count * (above + shape * below), self._parts(m.log_mu, d).expected)

    def change(self, m: Mean, dm: Mean, d: Data) -> Array:
        return (d.y - m.mu) * exp((1 - d.parameters["power"]) * m.log_mu) * (1 / d.parameters["phi"]) * dm.log_mu

    def log_constant(self, d: Data) -> Any:
        arguments = jnp.broadcast_arrays(self.off_atoms(d).y, d.parameters["phi"], d.parameters["power"])
        return jnp.where(d.y > 0, _log_peak(*arguments), 0.0)

    def shares(self, m: Mean, d: Data) -> Shares:
        count = self._parts(m.log_mu, d).expected
        return Shares(exp(-count), -expm1(-count), 0.0)

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        count, shape = self._parts(m.log_mu, d)
        lower, scaled = d.y * self.shares(m, d).rest < m.mu, d.y / m.mu * count * shape
        log_count, log_scaled, place = log(count), log(scaled), share(scaled, tails.HUGE)[:2]

        def log_term(n: Array) -> Array:
            total = n * shape
            is_lower, ratio = tails.beta_tail(total, tails.HUGE, *place)
            near = poisson_peak(total) - divergence(total, scaled, log_scaled) + log(total * ratio)
            side = jnp.where(is_lower == lower, near, log1p(-jnp.minimum(exp(near), 1.0)))
            return poisson_peak(n) - divergence(n, count, log_count) + side

        likely = _Parts(jnp.broadcast_to(self._parts(log(d.y), d).expected, lower.shape), shape)
        return lower, exp(_log_series(log_term, likely, _TAIL_DEPTH) - self.log_density(m, d))

    def draw(self, mu: Array, comp: Array, d: Data, draws: Draws) -> Array:
        count, shape = self._parts(log(mu), d)
        n = draws.poisson(count)
        total = mu / (count * shape) * draws.gamma(jnp.maximum(n, 1.0) * shape)
        return jnp.where(n > 0, inside(total), 0.0)
