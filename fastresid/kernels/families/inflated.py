"""Zero inflation, for any discrete family."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from fastresid.kernels.draws import Draws
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Data, Family, Moments, log_ratio
from fastresid.kernels.links import Mean
from fastresid.kernels.numerics.elementary import exp, log, log1p, log_add


@jax.custom_jvp
def _log_plus(odds: Any, log_value: Array) -> Array:
    """log(odds + exp(log_value)), with a slope in the odds even where they are 0."""
    return log_add(log(odds), log_value)


@functools.partial(_log_plus.defjvp, symbolic_zeros=True)
def _log_plus_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (odds, log_value), (d_odds, d_log) = primals, tangents
    d_log = jnp.zeros_like(log_value) if isinstance(d_log, SymbolicZero) else d_log
    value, change = jax.jvp(lambda x: log_add(log(odds), x), (log_value,), (d_log,))
    if isinstance(d_odds, SymbolicZero):
        return value, change
    # Short of overflow, or odds that stand still would turn the other slopes into NaN.
    return value, change + d_odds * exp(jnp.minimum(-value, 0.98 * math.log(jnp.finfo(value.dtype).max)))


class ZeroInflated(Family):
    """An outcome is a structural zero with probability `zero_inflation`, and otherwise comes from `base`."""

    has_deviance = False

    def __init__(self, base: Family) -> None:
        self.base, self.name, self.support, self.means = base, base.name, base.support, base.means
        self.link, self.max_trials, self.quadratic = base.link, base.max_trials, base.quadratic
        self.parameters = {**base.parameters, "zero_inflation": domains.PROBABILITY}

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"zero-inflated {self.base!r}"

    @staticmethod
    def _odds(d: Data) -> Any:
        zero = d.parameters["zero_inflation"]
        return zero / (1 - zero)

    @staticmethod
    def _diluted(base: Moments, d: Data) -> Moments:
        zero = d.parameters["zero_inflation"]
        variance = (1 - zero) * (base.variance + zero * base.mean * base.mean)
        return Moments((1 - zero) * base.mean, zero + (1 - zero) * base.comp, variance)

    def moments(self, mu: Array, comp: Array, d: Data) -> Moments:
        return self._diluted(self.base.moments(mu, comp, d), d)

    def averaged(self, mu: Array, comp: Array, spread: Array, d: Data) -> Moments:
        return self._diluted(self.base.averaged(mu, comp, spread, d), d)

    def _or_structural(self, log_value: Any, d: Data) -> Array:
        """The base's `log_constant` is 0 at a count of 0, so there its `log_ratio` is a log probability."""
        return jnp.where(d.y == 0, _log_plus(self._odds(d), log_value), log_value)

    def log_ratio(self, m: Mean, d: Data) -> Array:
        return self._or_structural(log_ratio(self.base, m, d), d)

    def log_constant(self, d: Data) -> Any:
        return self.base.log_constant(d) + log1p(-d.parameters["zero_inflation"])

    def ceiling(self, d: Data) -> Any:
        return self._or_structural(jnp.asarray(self.base.ceiling(d), d.y.dtype), d)

    def levels_off(self, d: Data) -> Array:
        return d.y == 0

    def tails(self, m: Mean, d: Data, v: Any, log_weight: Any, dtype: Any) -> tuple[Array, Array]:
        lower, upper = self.base.tails(m, d, v, log_weight, dtype)
        structural = jnp.asarray(self._odds(d), dtype) * self.base.whole(d, log_weight, dtype)
        below, above = (jnp.asarray(x, dtype) for x in (jnp.where(d.y > 0, 1.0, v), jnp.where(d.y > 0, 0.0, 1 - v)))
        return lower + below * structural, upper + above * structural

    def draw(self, mu: Array, comp: Array, d: Data, draws: Draws) -> Array:
        y = self.base.draw(mu, comp, d, draws)
        return jnp.where(draws.uniform() < d.parameters["zero_inflation"], 0.0, y)
