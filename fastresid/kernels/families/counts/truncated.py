"""Counts that are never zero. With structural zeros added, they make a hurdle model."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fastresid.kernels.draws import Draws
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Data, Family, Moments, log_ratio, per_weight
from fastresid.kernels.links import Mean
from fastresid.kernels.numerics.elementary import exp, expm1, log, log1p, once
from fastresid.kernels.numerics.tails import Tail

_RARE = 1e-8  # where counts above 1 are so rare, the first term of a series gives the variance more digits


class Truncatable(Family):
    """A family that writes these two methods also comes as `truncated_<name>`."""

    concave_if_truncated: tuple[str, ...] = ()

    def log_zero(self, mu: Array, d: Data) -> Array:
        """The log probability of a zero."""
        raise NotImplementedError

    def draw_positive(self, mu: Array, d: Data, draws: Draws) -> Array:
        raise NotImplementedError


def time_left(log_zero: Array, draws: Draws) -> Array:
    """Of a unit of time, after the first event of a Poisson process that is known to have one.

    A count that is a sum over such events is then the first one's part, and an ordinary count for the time left.
    """
    return jnp.where(log_zero < 0, jnp.maximum(1 - log1p(draws.uniform() * expm1(log_zero)) / log_zero, 0.0), 0.0)


def positive_negative_binomial(size: Any, odds: Any, draws: Draws) -> Array:
    """Its mean before truncation is size times odds. Each event adds a logarithmic count (Kemp 1981)."""
    rate = log1p(odds)
    first = jnp.floor(1 - log(draws.uniform()) / log1p(1 / expm1(rate * draws.uniform())))
    return first + draws.poisson(odds * draws.gamma(jnp.maximum(size * time_left(-size * rate, draws), 1e-300)))


@jax.custom_jvp
def _odds(log_chance: Array) -> Array:
    """In float32, which only starts a search, without the slow expm1."""
    if log_chance.dtype == jnp.float64:
        return once(1 / expm1(-log_chance))
    return once(1 / jnp.where(log_chance > -0.01, log_chance * (log_chance / 2 - 1), exp(-log_chance) - 1))


_odds.defjvps(lambda dx, odds, _: dx * odds * (1 + odds))


class Truncated(Family):
    """The inverse link gives the mean of `base`, before its zeros are removed."""

    support = domains.POSITIVE_COUNT
    has_deviance = False

    def __init__(self, base: Truncatable) -> None:
        self.base, self.name, self.means = base, f"truncated_{base.name}", base.means
        self.parameters, self.concave, self.fades = base.parameters, base.concave_if_truncated, base.fades

    def moments(self, mu: Array, comp: Array, d: Data) -> Moments:
        mu = jnp.maximum(mu, jnp.finfo(mu.dtype).tiny ** 0.5)
        whole = self.base.moments(mu, comp, d._replace(weights=None))
        zero_odds = _odds(self.base.log_zero(mu, d))
        mean, spread = whole.mean * (1 + zero_odds), whole.variance / whole.mean - whole.mean * zero_odds
        # E[y (y - 1)] / (2 E[y]), which is the chance of a 2 if that is rare
        two = jnp.maximum((whole.variance - whole.mean) / whole.mean + whole.mean, 0.0) / 2
        mean, spread = jnp.where(two < _RARE, 1 + two, mean), jnp.where(two < _RARE, two, spread)
        return Moments(mean, 1 - mean, per_weight(mean * spread, d))

    def log_ratio(self, m: Mean, d: Data) -> Array:
        return log_ratio(self.base, m, d) - log(-expm1(self.base.log_zero(m.mu, d)))

    def change(self, m: Mean, dm: Mean, d: Data) -> Array:
        log_zero, rise = jax.jvp(lambda mu: self.base.log_zero(mu, d), (m.mu,), (dm.mu,))
        return jax.jvp(lambda m: log_ratio(self.base, m, d), (m,), (dm,))[1] + rise * _odds(log_zero)

    def log_constant(self, d: Data) -> Any:
        return self.base.log_constant(d)

    def tail(self, m: Mean, d: Data) -> Tail:
        lower, ratio = self.base.tail(m, d)
        zero = exp(self.base.log_zero(m.mu, d) - self.base.log_density(m, d))
        return lower, jnp.where(lower, jnp.where(d.y > 1, jnp.maximum(ratio - zero, 0.0), 0.0), ratio)

    def draw(self, mu: Array, comp: Array, d: Data, draws: Draws) -> Array:
        return self.base.draw_positive(mu, d, draws)
