"""Structural zeros: added to a family's own zeros, or as a hurdle before a family that has none."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from fastresid.kernels.draws import Draws
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Data, Family, Moments, Shares, TwoPeaks, log_ratio
from fastresid.kernels.links import Mean
from fastresid.kernels.numerics.elementary import exp, log, log1p, log_add
from fastresid.kernels.numerics.tails import Tail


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


class _StructuralZeros(Family):
    """An outcome is a structural zero with probability `zero_inflation`, and otherwise comes from `base`."""

    has_deviance = False
    atoms = (0.0,)

    def __init__(self, base: Family) -> None:
        self.base, self.name, self.support, self.means = base, base.name, base.support, base.means
        self.link, self.max_trials, self.discrete = base.link, base.max_trials, base.discrete
        self.parameters = {**base.parameters, "zero_inflation": domains.PROBABILITY}

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"zero-inflated {self.base!r}"

    @property
    def core(self) -> Family:
        return self.base

    def diluted(self, core: Moments, d: Data) -> Moments:
        zero = d.parameters["zero_inflation"]
        variance = (1 - zero) * (core.variance + zero * core.mean * core.mean)
        return Moments((1 - zero) * core.mean, zero + (1 - zero) * core.comp, variance)

    def moments(self, mu: Array, comp: Array, d: Data) -> Moments:
        return self.diluted(self.base.moments(mu, comp, d), d)

    def width(self, d: Data) -> Any:
        return self.base.width(d)

    def shares(self, m: Mean, d: Data) -> Shares:
        zero, own = d.parameters["zero_inflation"], self.base.shares(m, d)
        return Shares(zero + (1 - zero) * own.below, (1 - zero) * own.rest, (1 - zero) * own.above)

    def tail(self, m: Mean, d: Data) -> Tail:
        return self.base.tail(m, d)

    def draw(self, mu: Array, comp: Array, d: Data, draws: Draws) -> Array:
        y = self.base.draw(mu, comp, d, draws)
        return jnp.where(draws.uniform() < d.parameters["zero_inflation"], 0.0, y)


class ZeroInflated(_StructuralZeros):
    """The base has zeros too. Its `log_constant` is 0 at those, so there its `log_ratio` is a log probability."""

    @staticmethod
    def _or_structural(log_value: Any, d: Data) -> Array:
        zero = d.parameters["zero_inflation"]
        return jnp.where(d.y == 0, _log_plus(zero / (1 - zero), log_value), log_value)

    def log_ratio(self, m: Mean, d: Data) -> Array:
        return self._or_structural(log_ratio(self.base, m, d), d)

    def log_constant(self, d: Data) -> Any:
        return self.base.log_constant(d) + log1p(-d.parameters["zero_inflation"])

    def ceiling(self, d: Data) -> Any:
        return self._or_structural(jnp.asarray(self.base.ceiling(d), d.y.dtype), d)

    def levels_off(self, d: Data) -> Array:
        return d.y == 0


class Hurdle(_StructuralZeros):
    """The base has no zeros, so a zero says nothing about the mean."""

    def __init__(self, base: Family) -> None:
        super().__init__(base)
        self.support, self.concave = domains.or_zero(base.support), base.concave

    def two_peaks(self, d: Data) -> TwoPeaks | None:
        own = self.base.two_peaks(self.off_atoms(d))
        return own and own._replace(precision=jnp.where(d.y == 0, 0.0, own.precision))

    def log_ratio(self, m: Mean, d: Data) -> Array:
        return jnp.where(d.y == 0, 0.0, log_ratio(self.base, m, self.off_atoms(d)))

    def log_constant(self, d: Data) -> Any:
        zero = d.parameters["zero_inflation"]
        positive = self.base.log_constant(self.off_atoms(d)) + log1p(-zero)
        return jnp.where(d.y == 0, log(jnp.where(d.y == 0, zero, 1.0)), positive)

    def ceiling(self, d: Data) -> Any:
        return jnp.where(d.y == 0, 0.0, jnp.asarray(self.base.ceiling(self.off_atoms(d)), d.y.dtype))
