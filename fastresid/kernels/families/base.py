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
from fastresid.kernels.families.domains import Domain, Rule
from fastresid.kernels.links import UNIT, Link, Mean, Range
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


class Shares(NamedTuple):
    """The chances of a family's atoms, as an outcome that is none of them sees them."""

    below: Any
    rest: Any  # of no atom
    above: Any


class TwoPeaks(NamedTuple):
    log_mean: Array  # at the main peak
    precision: Array  # of that
    depth: Array  # no more than the second lies below the ceiling; infinite if there is none


class Family:
    """A subclass sets the attributes without a default, and writes the methods that are not implemented."""

    name: str
    support: Domain  # of the outcome
    means: Range  # that the inverse link may give
    parameters: Mapping[str, Domain] = domains.declare()  # by their keys in a model
    rules: tuple[Rule, ...] = ()  # that the parameters must obey together
    variance_rules: tuple[Rule, ...] = ()  # further ones, without which the variance is NaN
    link: str | None = "log"  # the default, if packages agree on one
    only_link: str | None = None  # if no other makes sense
    discrete: bool = True
    atoms: tuple[float, ...] = ()  # 0, and perhaps 1, if it has a chance of its own: see `shares`
    has_deviance: bool = True  # `log_ratio` is then minus half the scaled unit deviance
    fades: bool = False  # an outcome's probability may fall to exactly 0 at some mean, with a kink but no jump
    max_trials: float = math.inf  # for tail probabilities
    # Shortcuts, which a family may leave as they are:
    quadratic: bool = False  # its mean is the inverse link, and its variance a quadratic in that: see `curvature`
    concave: tuple[str, ...] = ()  # the links under which the log density is concave in the predictor
    canonical: str | None = None  # the link under which a record's score is its outcome less its expectation
    additive: bool = False  # a sum of outcomes has this distribution too, at the summed mean
    weight_power: float | None = None  # a weight w multiplies its first parameter by w to this power, if at all

    def __repr__(self) -> str:
        return self.name

    @property
    def has_trials(self) -> bool:
        return self.discrete and self.means == UNIT

    @property
    def has_steps(self) -> bool:
        """Whether its CDF has any, so that quantile residuals are randomised."""
        return self.discrete or bool(self.atoms)

    @property
    def has_zeros(self) -> bool:
        return self.has_steps and bool(self.support.holds(0.0))

    @property
    def core(self) -> "Family":
        """The family without its structural zeros."""
        return self

    def diluted(self, core: Moments, d: Data) -> Moments:
        """Its moments, from those of its core."""
        return core

    def outcomes(self, *, trials: bool) -> Domain:
        """The support, in a model with or without a column of trials."""
        return domains.BINARY if self.has_trials and not trials else self.support

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        raise NotImplementedError

    def moments(self, mu: Array, comp: Array, d: Data) -> Moments:
        """A family whose mean is not the inverse link overrides this, in place of writing `variance`."""
        return Moments(mu, comp, per_weight(self.variance(mu, comp, d), d))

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

    def width(self, d: Data) -> Any:
        """The change in the mean over which the log density keeps its shape, if the link does not set that."""
        return None

    def two_peaks(self, d: Data) -> TwoPeaks | None:
        """If a record's log density can have a second, lower peak in the mean."""
        return None

    def at_atom(self, d: Data) -> Array:
        return functools.reduce(jnp.logical_or, (d.y == atom for atom in self.atoms))

    def off_atoms(self, d: Data) -> Data:
        """With a harmless outcome in place of each atom, for a formula whose value there goes unused."""
        return d._replace(y=jnp.where(self.at_atom(d), 1.0 if self.discrete else 0.5, d.y))

    def shares(self, m: Mean, d: Data) -> Shares:
        return Shares(0.0, 1.0, 0.0)

    def tail(self, m: Mean, d: Data) -> Tail:
        """The smaller tail, as a ratio to the density. Neither the outcome nor the tail includes an atom."""
        raise NotImplementedError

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


def per_weight(variance: Array, d: Data) -> Array:
    return variance if d.weights is None else variance / d.weights


def log_likelihood(family: Family, m: Mean, d: Data) -> Array:
    """Of each record, weights included, up to terms free of the mean."""
    return weighted(log_ratio(family, m, d), d)


def without_weights(family: Family, d: Data) -> Data:
    """The data with any weights absorbed into the family's parameter, which gives them a distribution."""
    if d.weights is None or family.weight_power is None:
        return d
    name = next(iter(family.parameters))
    absorbed = {name: d.parameters[name] * d.weights**family.weight_power}
    return d._replace(parameters=d.parameters | absorbed, weights=None)


def has_one_mode(family: Family, link: Link) -> bool:
    """Whether every posterior of the random effects is sure to have a single mode."""
    return link.name in family.concave


def is_linear_gaussian(family: Family, link: Link) -> bool:
    """Every posterior is then normal."""
    return (family.name, link.name) == ("gaussian", "identity")
