"""What a family is: the distribution of an outcome, given the inverse link's value and the family's parameters."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from fastresid.kernels.draws import Draws
from fastresid.kernels.families import domains
from fastresid.kernels.families.domains import Domain
from fastresid.kernels.links import UNIT, Link, Mean, Range
from fastresid.kernels.numerics.elementary import once
from fastresid.kernels.numerics.tails import Tail


class Data(NamedTuple):
    """What a family needs of each record besides its mean. A part is an array, one number, or None if unused."""

    y: Any
    parameters: dict[str, Any]  # by name
    trials: Any = None  # None means one, so that Bernoulli models compile to their own simpler code
    weights: Any = None  # they divide the variance

    @property
    def n(self) -> Any:
        return 1.0 if self.trials is None else self.trials


class Moments(NamedTuple):
    """Of an outcome, as a proportion if there are trials."""

    mean: Array
    comp: Array  # one less the mean, with its own digits
    variance: Array


class Family:
    """A subclass sets the attributes without a default, and writes the methods that are not implemented."""

    name: str
    support: Domain  # of the outcome
    means: Range  # that the inverse link may give
    parameters: Mapping[str, Domain] = domains.declare()  # by their keys in a model
    link: str | None = "log"  # the default, if packages agree on one
    discrete: bool = True
    has_deviance: bool = True  # `log_ratio` is then minus half the scaled unit deviance
    max_trials: float = math.inf  # for tail probabilities
    # Shortcuts, which a family may leave as they are:
    quadratic: bool = False  # its mean is the inverse link, and its variance a quadratic in that: see `curvature`
    concave: tuple[str, ...] = ()  # the links under which the log density is concave in the predictor
    canonical: str | None = None  # the link under which a record's score is its outcome less its expectation
    additive: bool = False  # a sum of outcomes has this distribution too, at the summed mean
    weight_power: float | None = None  # a weight w multiplies its one parameter by w to this power, if at all

    def __repr__(self) -> str:
        return self.name

    @property
    def has_trials(self) -> bool:
        return self.discrete and self.means == UNIT

    def outcomes(self, *, trials: bool) -> Domain:
        """The support, in a model with or without a column of trials."""
        return domains.BINARY if self.has_trials and not trials else self.support

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        raise NotImplementedError

    def moments(self, mu: Array, comp: Array, d: Data) -> Moments:
        """A family whose mean is not the inverse link overrides this, in place of writing `variance`."""
        variance = self.variance(mu, comp, d)
        return Moments(mu, comp, variance if d.weights is None else variance / d.weights)

    def curvature(self, d: Data) -> Any:
        """The coefficient of mu^2 in a quadratic variance."""
        return 0.0

    def averaged(self, mu: Array, comp: Array, spread: Array, d: Data) -> Moments:
        """A quadratic family's moments, where the inverse link has mean `mu` and variance `spread`."""
        gain = 1 + self.curvature(d) / (1.0 if d.weights is None else d.weights)
        at_mean = self.moments(mu, comp, d)
        return at_mean._replace(variance=at_mean.variance + gain * spread)

    def log_ratio(self, m: Mean, d: Data) -> Array:
        """The log density less `log_constant`."""
        raise NotImplementedError

    def log_constant(self, d: Data) -> Any:
        """The part of the log density that is free of the mean."""
        raise NotImplementedError

    def log_density(self, m: Mean, d: Data) -> Array:
        """With every constant. It is differentiable in the mean and in each parameter."""
        return log_ratio(self, m, d) + self.log_constant(d)

    def change(self, m: Mean, dm: Mean, d: Data) -> Array | None:
        """In `log_ratio` for a small change in the mean, if that is much cheaper written out than derived."""
        return None

    def ceiling(self, d: Data) -> Any:
        """A value that `log_ratio` exceeds at no mean. The default rests on a deviance, or on a probability's 1."""
        return 0.0 if self.has_deviance else -self.log_constant(d)

    def levels_off(self, d: Data) -> Array | None:
        """The records whose log density falls ever faster and then abruptly turns flat; None if none does."""
        return None

    def tail(self, m: Mean, d: Data) -> Tail:
        """The smaller tail, as a ratio to the density."""
        raise NotImplementedError

    def tails(self, m: Mean, d: Data, v: Any, log_weight: Any, dtype: Any) -> tuple[Array, Array]:
        """Both tails, times exp(log_weight - log_constant). The uniform `v` places a discrete outcome in its step."""
        density = jnp.exp((log_weight + finite(self.log_ratio(m, d))).astype(dtype))
        is_lower, ratio = self.tail(m, d)
        near = jnp.where(density > 0, density * once(ratio.astype(dtype)), 0.0)
        step = density if self.discrete else 0.0
        far = jnp.maximum(self.whole(d, log_weight, dtype) - near - step, 0.0)
        lower, upper = jnp.where(is_lower, near, far), jnp.where(is_lower, far, near)
        if self.discrete:
            lower = jnp.where(d.y > 0, lower, 0.0) + jnp.asarray(v, dtype) * step
            upper = (jnp.where(d.y < d.n, upper, 0.0) if self.has_trials else upper) + jnp.asarray(1 - v, dtype) * step
        return lower, upper

    def whole(self, d: Data, log_weight: Any, dtype: Any) -> Array:
        """A probability of 1 on the scale of `tails`, kept short of overflow."""
        largest = 0.85 * math.log(jnp.finfo(dtype).max)
        return jnp.exp(jnp.minimum(jnp.asarray(log_weight - self.log_constant(d), dtype), largest))

    def draw(self, mu: Array, comp: Array, d: Data, draws: Draws) -> Array:
        raise NotImplementedError


FLOOR = -1e100  # stands in for the logarithm of zero, so that differences stay numbers


def finite(log_value: Array) -> Array:
    return jnp.where(log_value > FLOOR, log_value, FLOOR)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def log_ratio(family: Family, m: Mean, d: Data) -> Array:
    """The family's own, with `change` for its slope when only the mean moves."""
    return family.log_ratio(m, d)


def _log_ratio_jvp(family: Family, primals: Any, tangents: Any) -> tuple[Array, Array]:
    m, d = primals
    only_mean = all(isinstance(t, SymbolicZero) for t in jax.tree.leaves(tangents[1]))
    dm, dd = jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype) if isinstance(t, SymbolicZero) else t, tangents)
    if not only_mean:
        return jax.jvp(
            lambda m, p: family.log_ratio(m, d._replace(parameters=p)), (m, d.parameters), (dm, dd.parameters)
        )
    if (change := family.change(m, dm, d)) is None:
        return jax.jvp(lambda m: family.log_ratio(m, d), (m,), (dm,))
    return log_ratio(family, m, d), change


log_ratio.defjvp(_log_ratio_jvp, symbolic_zeros=True)


def weighted(value: Any, d: Data) -> Array:
    return value if d.weights is None else d.weights * value


def log_likelihood(family: Family, m: Mean, d: Data) -> Array:
    """Of each record, weights included, up to terms free of the mean."""
    return weighted(log_ratio(family, m, d), d)


def without_weights(family: Family, d: Data) -> Data:
    """The data with any weights absorbed into the family's parameter, which gives them a distribution."""
    if d.weights is None or family.weight_power is None:
        return d
    ((name, value),) = d.parameters.items()
    return d._replace(parameters={name: value * d.weights**family.weight_power}, weights=None)


def has_one_mode(family: Family, link: Link) -> bool:
    """Whether every posterior of the random effects is sure to have a single mode."""
    return link.name in family.concave


def is_linear_gaussian(family: Family, link: Link) -> bool:
    """Every posterior is then normal."""
    return (family.name, link.name) == ("gaussian", "identity")
