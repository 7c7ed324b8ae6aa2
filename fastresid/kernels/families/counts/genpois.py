"""Consul and Jain's generalised Poisson distribution, with variance mu phi.

P(y) = rate (rate + spread y)^(y - 1) exp(-rate - spread y) / y!, with rate = mu / sqrt(phi) = mu (1 - spread).
With phi below 1 the counts end where that bracket turns negative. If only a few are left, these terms do not quite add
up to 1, and are divided by their sum.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fastresid.kernels.draws import Draws
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Data, Moments, per_weight
from fastresid.kernels.families.counts.truncated import Truncatable
from fastresid.kernels.families.saddlepoint import poisson_peak
from fastresid.kernels.links import POSITIVE, Mean
from fastresid.kernels.numerics.elementary import exp, expm1, log, log1p, reciprocal
from fastresid.kernels.numerics.segments import anywhere
from fastresid.kernels.numerics.special import divergence
from fastresid.kernels.numerics.tails import Tail

_FEW = 24  # with more possible counts than this, the terms add up to 1 within 2e-9 at the least phi
_EDGE = 1e-9  # of the bracket: past it a spring pulls the mean back to where the outcome is possible
_MOST_TERMS = 2_000_000
_NEARLY_NORMAL = 1e5  # mu / phi, past which a draw is a corrected normal one, with an error of 1e-7 in its CDF


class _Shape(NamedTuple):
    rate: Array
    spread: Any

    @staticmethod
    def of(mu: Array, d: Data) -> "_Shape":
        scale = 1 / jnp.sqrt(d.parameters["phi"])
        return _Shape(mu * scale, 1 - scale)

    def log_term(self, k: Any, log_factorial: Any) -> Array:
        """Without its factor of `rate`."""
        bracket = self.rate + self.spread * k
        value = (k - 1) * log(jnp.where(bracket > 0, bracket, 1.0)) - bracket - log_factorial
        return jnp.where((bracket > 0) | (k == 1), value, -jnp.inf)

    @property
    def has_few(self) -> Array:
        return self.rate + self.spread * _FEW < 0

    def few_sums(self, powers: int) -> list[Array]:
        """The sums of the terms of positive counts times each power of the count, if any record `has_few`."""

        def add(k: Array, sums: list[Array]) -> list[Array]:
            k = k.astype(self.rate.dtype)
            term = self.rate * exp(self.log_term(k, lax.lgamma(k + 1)))
            return [total + term * k**power for power, total in enumerate(sums)]

        zeros = [jnp.zeros_like(self.rate)] * powers
        return lax.cond(
            anywhere(jnp.ravel(self.has_few)), lambda: lax.fori_loop(1, _FEW + 1, add, zeros), lambda: zeros
        )

    def log_total(self) -> Array:
        return log1p(jnp.where(self.has_few, self.few_sums(1)[0] + expm1(-self.rate), 0.0))


class _Walk(NamedTuple):
    steps: Any
    k: Array
    log_factorial: Array
    total: Array
    going: Array


def _log_factorial(k: Array) -> Array:
    return k * log(jnp.maximum(k, 1.0)) - k - poisson_peak(k)


def _walked(step: Any, k: Array, total: Array, going: Array) -> _Walk:
    start = _Walk(jnp.int32(0), k, _log_factorial(k), total, going)
    return lax.while_loop(lambda walk: (walk.steps < _MOST_TERMS) & jnp.any(walk.going), step, start)


class GeneralisedPoisson(Truncatable):
    name = "genpois"
    support = domains.COUNT
    means = POSITIVE
    parameters = domains.declare(phi=domains.between(0.05, 1e4).fitted(1.5, 0.05, 1e4))
    has_deviance = False
    fades = True

    def moments(self, mu: Array, comp: Array, d: Data) -> Moments:
        shape = _Shape.of(mu, d)
        positive, first, second = shape.few_sums(3)
        total = jnp.where(shape.has_few, positive + exp(-shape.rate), 1.0)
        mean = jnp.where(shape.has_few, first / total, mu)
        variance = jnp.where(shape.has_few, second / total - mean * mean, mu * d.parameters["phi"])
        return Moments(mean, 1 - mean, per_weight(variance, d))

    def log_zero(self, mu: Array, d: Data) -> Array:
        shape = _Shape.of(mu, d)
        return -shape.rate - shape.log_total()

    def log_ratio(self, m: Mean, d: Data) -> Array:
        shape = _Shape.of(m.mu, d)
        bracket, log_rate = shape.rate + shape.spread * d.y, m.log_mu - 0.5 * log(d.parameters["phi"])
        safe = jnp.where((bracket > 0) & (d.y > 1), bracket, 1.0)
        several = jnp.where(bracket > 0, log_rate - log(safe) - divergence(d.y, safe, log(safe)), -jnp.inf)
        return jnp.where(d.y > 1, several, d.y * (log_rate + 1) - bracket) - shape.log_total()

    def change(self, m: Mean, dm: Mean, d: Data) -> Array:
        shape = _Shape.of(m.mu, d)
        bracket = shape.rate + shape.spread * d.y
        inside = (bracket > _EDGE) | (shape.spread >= 0)
        pull = jnp.where(inside, reciprocal(jnp.where(inside & (d.y > 1), bracket, 1.0)), (2 - bracket / _EDGE) / _EDGE)
        score = jnp.where(d.y > 0, 1 + (d.y - 1) * pull * shape.rate, 0.0) - shape.rate
        rescaling = jax.jvp(lambda rate: shape._replace(rate=rate).log_total(), (shape.rate,), (shape.rate,))[1]
        return (score - rescaling) * dm.log_mu

    def log_constant(self, d: Data) -> Any:
        return poisson_peak(d.y)

    def tail(self, m: Mean, d: Data) -> Tail:
        shape, lower = _Shape.of(m.mu, d), d.y < m.mu
        y, slowness = jnp.broadcast_to(d.y, lower.shape), 1 + 4 * d.parameters["phi"]  # of the upper tail's decay
        own = shape.log_term(y, _log_factorial(y))

        def step(walk: _Walk) -> _Walk:
            k = walk.k + jnp.where(lower, -1.0, 1.0)
            log_factorial = walk.log_factorial + (k - walk.k) * log(jnp.maximum(k, walk.k))
            term = jnp.where(walk.going, exp(shape.log_term(k, log_factorial) - own), 0.0)
            going = (k > 0) & (term * slowness > 1e-8 * (1 + walk.total))
            return _Walk(walk.steps + 1, k, log_factorial, walk.total + term, going)

        walk = _walked(step, y, jnp.zeros_like(y), jnp.isfinite(own) & ((y > 0) | ~lower))
        return lower, jnp.where(walk.going | ~jnp.isfinite(own), jnp.nan, walk.total)

    def _inverted(self, mu: Array, d: Data, draws: Draws, *, least: float) -> Array:
        """A draw of at least 0 or 1, by adding up the terms until they pass a uniform."""
        shape, sd = _Shape.of(mu, d), jnp.sqrt(mu * d.parameters["phi"])
        mass = exp(shape.log_total()) * (-expm1(self.log_zero(mu, d)) if least else 1.0)
        goal, walks = draws.uniform() * mass / shape.rate, mu < _NEARLY_NORMAL * d.parameters["phi"]

        def step(walk: _Walk) -> _Walk:
            term = exp(shape.log_term(walk.k, walk.log_factorial))
            going = walk.going & (walk.total + term < goal) & ((walk.k < mu) | (term > 1e-17 * walk.total))
            going &= (shape.rate + shape.spread * (walk.k + 1) > 0) | (walk.k == 0)
            return _Walk(walk.steps + 1, walk.k + going, walk.log_factorial + log(walk.k + 1), walk.total + term, going)

        first = jnp.maximum(jnp.floor(mu - 12 * sd), least)
        count = _walked(step, first, jnp.zeros_like(mu), walks & draws.real & (mu > 0)).k
        z, (_, spread) = draws.normal(), shape
        skew, kurtosis = (1 + 2 * spread) / (1 - spread) ** 2 / sd, (1 + spread * (8 + 6 * spread)) / (1 - spread) ** 4
        z += skew * (z * z - 1) / 6 + z * (kurtosis / sd**2 * (z * z - 3) / 24 - skew**2 * (2 * z * z - 5) / 36)
        return jnp.where(walks, count, jnp.where(mu < math.inf, jnp.round(mu + sd * z), mu))

    def draw(self, mu: Array, comp: Array, d: Data, draws: Draws) -> Array:
        return self._inverted(mu, d, draws, least=0.0)

    def draw_positive(self, mu: Array, d: Data, draws: Draws) -> Array:
        return self._inverted(mu, d, draws, least=1.0)
