"""Families: the distribution of an outcome given its mean."""

import functools
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from fastresid.kernels.links import POSITIVE, REAL, UNIT, Link, Mean, Range
from fastresid.kernels.numerics import tails
from fastresid.kernels.numerics.elementary import log, log1p, log_add, reciprocal
from fastresid.kernels.numerics.special import LOG_ROOT_2PI, digamma_gap, divergence, mills, stirling


class Data(NamedTuple):
    """What a family needs of each record besides its mean. A part is an array, one number, or None if unused."""

    y: Any
    trials: Any = None  # None means one, so that Bernoulli models compile to their own simpler code
    scale: Any = None  # the family's parameter
    weights: Any = None
    zero: Any = None  # probability of a structural zero

    @property
    def n(self) -> Any:
        return 1.0 if self.trials is None else self.trials


class Source(Protocol):
    """Independent draws, one for each record."""

    def normal(self) -> Any: ...
    def gamma(self, shape: Any) -> Any: ...
    def beta(self, a: Any, b: Any) -> tuple[Any, Any]: ...  # with its complement
    def poisson(self, mean: Any) -> Any: ...
    def binomial(self, n: Any, p: Any, comp: Any) -> Any: ...


class Family:
    name: ClassVar[str]
    means: ClassVar[Range]
    parameter: ClassVar[str | None] = None  # the model key that holds Data.scale
    link: ClassVar[str | None] = "log"  # the default, if packages agree on one
    discrete: ClassVar[bool] = True
    has_deviance: ClassVar[bool] = True  # `log_ratio` is then minus half the scaled unit deviance
    additive: ClassVar[bool] = False  # a sum of outcomes has this distribution too, at the summed mean
    weight_power: ClassVar[float | None] = None  # a weight w multiplies the parameter by w to this power, if at all
    max_trials: ClassVar[float] = float("inf")  # for tail probabilities
    concave: ClassVar[tuple[str, ...]] = ()  # the links under which the log density is concave in the predictor

    def __repr__(self) -> str:
        return self.name

    @property
    def has_trials(self) -> bool:
        return self.discrete and self.means == UNIT

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        """Of the outcome, as a proportion if there are trials. Always a quadratic in the mean."""
        raise NotImplementedError

    def curvature(self, d: Data) -> Any:
        """The coefficient of mu^2 in the variance."""
        return 0.0

    def log_ratio(self, m: Mean, d: Data) -> Array:
        """The log density less `log_constant`."""
        raise NotImplementedError

    def change(self, m: Mean, dm: Mean, d: Data) -> Array | None:
        """In `log_ratio` for a small change in the mean, if that is much cheaper written out than derived."""
        return None

    def log_constant(self, d: Data) -> Any:
        """The part of the log density that is free of the mean. Zero for a count of 0."""
        raise NotImplementedError

    def ceiling(self, d: Data) -> Any:
        """A value that `log_ratio` exceeds at no mean. The default rests on a deviance, or on a probability's 1."""
        return 0.0 if self.has_deviance else -self.log_constant(d)

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        raise NotImplementedError

    def draw(self, mu: Any, comp: Any, d: Data, source: Source) -> Any:
        raise NotImplementedError


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_ratio(family: Family, m: Mean, d: Data) -> Array:
    return family.log_ratio(m, d)


@_log_ratio.defjvp
def _log_ratio_jvp(family: Family, primals: Any, tangents: Any) -> tuple[Array, Array]:
    m, d = primals
    if (change := family.change(m, tangents[0], d)) is None:
        return jax.jvp(lambda m: family.log_ratio(m, d), (m,), tangents[:1])
    return _log_ratio(family, m, d), change


def log_likelihood(family: Family, m: Mean, d: Data) -> Array:
    """Of each record, zero inflation and weights included, up to terms free of the mean. It has slopes in that only."""
    return _inflated_and_weighted(_log_ratio(family, m, d), d)


def _inflated_and_weighted(value: Array, d: Data) -> Array:
    if d.zero is not None:
        value = jnp.where(d.y == 0, log_add(log(d.zero / (1 - d.zero)), value), value)
    return value if d.weights is None else d.weights * value


def likelihood_ceiling(family: Family, d: Data) -> Array:
    """A value that `log_likelihood` exceeds at no mean."""
    return _inflated_and_weighted(jnp.asarray(family.ceiling(d), d.y.dtype), d)


def has_one_mode(family: Family, link: Link, d: Data) -> bool:
    """Whether every posterior of the random effects is sure to have a single mode."""
    return link.name in family.concave and d.zero is None


def is_linear_gaussian(family: Family, link: Link) -> bool:
    """Every posterior is then normal."""
    return (family.name, link.name) == ("gaussian", "identity")


def _poisson_peak(k: Any) -> Array:
    """The log probability of k at a Poisson mean of k. Binomial and beta densities are ratios of these."""
    safe = jnp.where(k > 0, k, 1.0)
    return jnp.where(k > 0, -LOG_ROOT_2PI - 0.5 * log(safe) - stirling(safe), 0.0)


def _binomial_peak(a: Any, b: Any) -> Array:
    return _poisson_peak(a) + _poisson_peak(b) - _poisson_peak(a + b)


def _binomial_divergence(a: Any, b: Any, m: Mean) -> Array:
    """Half the deviance of a successes and b failures."""
    n = a + b
    return divergence(a, n * m.mu, log(n) + m.log_mu) + divergence(b, n * m.comp, log(n) + m.log_comp)


def _log_beta(a: Any, b: Any, x: Mean) -> Array:
    """log(x^a (1 - x)^b / B(a, b)), accurate however large a and b are."""
    peak = 0.5 * log(a * b / (a + b)) - LOG_ROOT_2PI + stirling(a + b) - stirling(a) - stirling(b)
    return peak - _binomial_divergence(a, b, x)


def _share(a: Any, b: Any) -> Mean:
    """a / (a + b)."""
    mu, comp = a / (a + b), b / (a + b)
    return Mean(mu, comp, log(mu), log(comp))


class Gaussian(Family):
    name, means, parameter, link, discrete = "gaussian", REAL, "sigma", "identity", False
    weight_power = -0.5
    concave = ("identity",)

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return d.scale * d.scale * jnp.ones_like(mu)

    def log_ratio(self, m: Mean, d: Data) -> Array:
        return -0.5 * ((d.y - m.mu) / d.scale) ** 2

    def log_constant(self, d: Data) -> Any:
        return -LOG_ROOT_2PI - log(d.scale)

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        return d.y < m.mu, d.scale * mills(jnp.abs(d.y - m.mu) / d.scale)

    def draw(self, mu: Any, comp: Any, d: Data, source: Source) -> Any:
        return mu + d.scale * source.normal()


class Binomial(Family):
    name, means, link = "binomial", UNIT, "logit"
    concave = ("logit", "probit", "cloglog", "log", "identity")

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return mu * comp / d.n

    def curvature(self, d: Data) -> Any:
        return -1 / d.n

    def log_ratio(self, m: Mean, d: Data) -> Array:
        if d.trials is None:
            return jnp.where(d.y > 0, m.log_mu, m.log_comp)
        return -_binomial_divergence(d.y, d.n - d.y, m)

    def log_constant(self, d: Data) -> Any:
        return 0.0 if d.trials is None else _binomial_peak(d.y, d.n - d.y)

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        if d.trials is None:
            return jnp.broadcast_to(d.y == 0, m.mu.shape), jnp.zeros_like(m.mu)
        return tails.count_tail(d.y, d.n - d.y, m.mu, m.comp, trials=True)

    def draw(self, mu: Any, comp: Any, d: Data, source: Source) -> Any:
        return source.binomial(d.n, mu, comp)


class Poisson(Family):
    name, means = "poisson", POSITIVE
    additive = True
    concave = ("log", "identity")

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return mu

    def log_ratio(self, m: Mean, d: Data) -> Array:
        return -divergence(d.y, m.mu, m.log_mu)

    def log_constant(self, d: Data) -> Any:
        return _poisson_peak(d.y)

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        return tails.poisson_tail(d.y, m.mu, m.log_mu)

    def draw(self, mu: Any, comp: Any, d: Data, source: Source) -> Any:
        return source.poisson(mu)


class NegativeBinomial2(Family):
    name, means, parameter = "nbinom2", POSITIVE, "theta"
    concave = ("log",)

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return mu + mu * mu / d.scale

    def curvature(self, d: Data) -> Any:
        return 1 / d.scale

    def log_ratio(self, m: Mean, d: Data) -> Array:
        total = m.mu + d.scale
        share = Mean(m.mu / total, d.scale / total, m.log_mu - log(total), -log1p(m.mu / d.scale))
        return -_binomial_divergence(d.y, d.scale, share)

    def change(self, m: Mean, dm: Mean, d: Data) -> Array:
        return d.scale * (d.y - m.mu) * reciprocal(m.mu + d.scale) * dm.log_mu

    def log_constant(self, d: Data) -> Any:
        return _binomial_peak(d.y, d.scale) - log1p(d.y / d.scale)

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        return tails.count_tail(d.y, d.scale, *_share(m.mu, d.scale)[:2], trials=False)

    def draw(self, mu: Any, comp: Any, d: Data, source: Source) -> Any:
        return source.poisson(mu / d.scale * source.gamma(d.scale))


class NegativeBinomial1(Family):
    name, means, parameter, has_deviance = "nbinom1", POSITIVE, "alpha", False

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return mu * (1 + d.scale)

    def log_ratio(self, m: Mean, d: Data) -> Array:
        size = jnp.maximum(m.mu / d.scale, 1e-100)
        positive = _log_beta(jnp.maximum(d.y, 1.0), size, _share(d.scale, 1.0))
        return jnp.where(d.y > 0, positive, -size * log1p(d.scale))

    def change(self, m: Mean, dm: Mean, d: Data) -> Array:
        size = jnp.maximum(m.mu / d.scale, 1e-100)
        return (digamma_gap(size, size + d.y, d.y) - log1p(d.scale)) * (dm.mu * (1 / d.scale))

    def log_constant(self, d: Data) -> Any:
        return -log(jnp.maximum(d.y, 1.0))

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        return tails.count_tail(d.y, jnp.maximum(m.mu / d.scale, 1e-100), *_share(d.scale, 1.0)[:2], trials=False)

    def draw(self, mu: Any, comp: Any, d: Data, source: Source) -> Any:
        return source.poisson(d.scale * source.gamma(mu / d.scale))


class Gamma(Family):
    name, means, parameter, link, discrete = "gamma", POSITIVE, "shape", None, False
    weight_power = 1.0
    concave = ("log", "inverse")

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return mu * mu / d.scale

    def curvature(self, d: Data) -> Any:
        return 1 / d.scale

    def log_ratio(self, m: Mean, d: Data) -> Array:
        return -d.scale * divergence(1.0, d.y / m.mu, log(d.y) - m.log_mu)

    def log_constant(self, d: Data) -> Any:
        return _poisson_peak(d.scale) + log(d.scale / d.y)

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        lower, ratio = tails.beta_tail(d.scale, tails.HUGE, *_share(d.scale * d.y / m.mu, tails.HUGE)[:2])
        return lower, ratio * d.y

    def draw(self, mu: Any, comp: Any, d: Data, source: Source) -> Any:
        return mu / d.scale * source.gamma(d.scale)


def _shapes(m: Mean, d: Data) -> tuple[Array, Array]:
    """The two shapes of a beta distribution with this mean and precision."""
    return jnp.maximum(m.mu * d.scale, 1e-100), jnp.maximum(m.comp * d.scale, 1e-100)


class Beta(Family):
    name, means, parameter, link, discrete, has_deviance = "beta", UNIT, "precision", "logit", False, False

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return mu * comp / (1 + d.scale)

    def curvature(self, d: Data) -> Any:
        return -1 / (1 + d.scale)

    def log_ratio(self, m: Mean, d: Data) -> Array:
        return _log_beta(*_shapes(m, d), Mean.of(d.y))

    def change(self, m: Mean, dm: Mean, d: Data) -> Array:
        a, b = _shapes(m, d)
        gap = digamma_gap(a, b, b - a)
        return dm.mu * d.scale * (log(d.y / (1 - d.y)) + gap)

    def log_constant(self, d: Data) -> Any:
        return -log(d.y * (1 - d.y))

    def ceiling(self, d: Data) -> Any:
        return 0.5 * log(d.scale / 4) - LOG_ROOT_2PI

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        lower, ratio = tails.beta_tail(*_shapes(m, d), d.y, 1 - d.y)
        return lower, ratio * d.y * (1 - d.y)

    def draw(self, mu: Any, comp: Any, d: Data, source: Source) -> Any:
        return source.beta(mu * d.scale, comp * d.scale)[0]


class BetaBinomial(Family):
    name, means, parameter, link, has_deviance = "betabinomial", UNIT, "precision", "logit", False
    max_trials = 100_000

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return -mu * comp * self.curvature(d)

    def curvature(self, d: Data) -> Any:
        return -(d.n + d.scale) / (d.n * (1 + d.scale))

    def log_ratio(self, m: Mean, d: Data) -> Array:
        # Likelihood times prior over posterior holds at any probability; at the posterior mean nothing cancels.
        a, b = _shapes(m, d)
        failures = d.n - d.y
        x = _share(a + d.y, b + failures)
        return _log_beta(a, b, x) - _log_beta(a + d.y, b + failures, x) - _binomial_divergence(d.y, failures, x)

    def change(self, m: Mean, dm: Mean, d: Data) -> Array:
        a, b = _shapes(m, d)
        return dm.mu * d.scale * (digamma_gap(a, a + d.y, d.y) - digamma_gap(b, b + (d.n - d.y), d.n - d.y))

    def log_constant(self, d: Data) -> Any:
        return _binomial_peak(d.y, d.n - d.y)

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        return tails.beta_binomial_tail(d.y, d.n, *_shapes(m, d))

    def draw(self, mu: Any, comp: Any, d: Data, source: Source) -> Any:
        return source.binomial(d.n, *source.beta(mu * d.scale, comp * d.scale))


FAMILIES: dict[str, Family] = {family.name: family() for family in Family.__subclasses__()}
