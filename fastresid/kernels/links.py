"""Links: the mean at a linear predictor, and its moments when the predictor is normal."""

import functools
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fastresid.kernels.numerics import quadrature
from fastresid.kernels.numerics.elementary import exp, expm1, log, log1p, namespace
from fastresid.kernels.numerics.special import LOG_ROOT_2PI, normal_tails, ordered

Range = tuple[float, float]
REAL, POSITIVE, UNIT = (-math.inf, math.inf), (0.0, math.inf), (0.0, 1.0)
_INVALID_MASS = 6.3613409  # normal scores beyond this hold 1e-10 of the mass


class Mean(NamedTuple):
    """A mean and one minus it, each with its logarithm. The compiler drops the parts that go unused."""

    mu: Array
    comp: Array
    log_mu: Array
    log_comp: Array

    @staticmethod
    def of(mu: Array) -> "Mean":
        return Mean(mu, 1 - mu, log(mu), log1p(-mu))


class Link:
    name: ClassVar[str]
    uses_exp: ClassVar[bool] = False  # the mean is rational in exp(eta), which loops can then compute once
    bends: ClassVar[bool] = False  # the mean changes shape within a unit of eta, whatever the outcome's scale
    monotone: ClassVar[bool] = True
    integrated: ClassVar[bool] = False  # its moments are those of a probability, and dear enough to tabulate
    domains: ClassVar[dict[Range, Range]] = {}  # for a range of means, the predictors that give it, if not all do

    def __repr__(self) -> str:
        return self.name

    def inverse(self, eta: Array, exp_eta: Array | None) -> Mean:
        raise NotImplementedError

    def of_mean(self, mu: np.ndarray) -> np.ndarray:
        """The link itself, on the host. It only starts a fit, so it may be rough."""
        raise NotImplementedError

    def slopes(self, eta: Array, m: Mean) -> tuple[Any, Any, Any]:
        """Derivatives of mu, log_mu and log_comp in eta."""
        raise NotImplementedError

    def moments(self, eta: Array, exp_eta: Array | None, sd: Array, spread: bool) -> quadrature.LinkMoments:
        """E[mu], 1 - E[mu] and Var(mu) for a normal predictor. The last is needed only if `spread`."""
        raise NotImplementedError

    def mean(self, eta: Array, exp_eta: Array | None = None) -> Mean:
        """The mean, with derivatives that survive both tails."""
        return _mean(self, eta, exp_eta)

    def limits(self, means: Range) -> bool:
        """Whether some predictors give no mean in that range."""
        return means in self.domains

    def margin(self, eta: Array, means: Range) -> Array | None:
        """How far eta lies inside the predictors that give a mean in that range; None if all do."""
        if means not in self.domains:
            return None
        low, high = self.domains[means]
        return namespace(eta).minimum(eta - low, high - eta)

    def invalid(self, eta: Any, sd: Any, means: Range) -> Any:
        """The records that have no such mean, or with `sd` none over 1e-10 of a normal predictor; None if none can."""
        margin = self.margin(eta, means)
        return None if margin is None else ~(margin > (0.0 if sd is None else _INVALID_MASS * sd))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _mean(link: Link, eta: Array, exp_eta: Array | None) -> Mean:
    return link.inverse(eta, exp_eta)


@_mean.defjvp
def _mean_jvp(link: Link, primals: Any, tangents: Any) -> tuple[Mean, Mean]:
    m = _mean(link, *primals)
    mu, log_mu, log_comp = (slope * tangents[0] for slope in link.slopes(primals[0], m))
    return m, Mean(mu, -mu, log_mu, log_comp)


class Identity(Link):
    name = "identity"
    domains: ClassVar = {POSITIVE: POSITIVE, UNIT: UNIT}

    def inverse(self, eta: Array, exp_eta: Array | None) -> Mean:
        return Mean.of(eta)

    def of_mean(self, mu: np.ndarray) -> np.ndarray:
        return mu

    def slopes(self, eta: Array, m: Mean) -> tuple[Any, Any, Any]:
        return 1.0, 1 / m.mu, -1 / m.comp

    def moments(self, eta: Array, exp_eta: Array | None, sd: Array, spread: bool) -> quadrature.LinkMoments:
        return eta, 1 - eta, sd * sd * jnp.ones_like(eta)


class Log(Link):
    name = "log"
    uses_exp = bends = True
    domains: ClassVar = {UNIT: (-math.inf, 0.0)}

    def inverse(self, eta: Array, exp_eta: Array | None) -> Mean:
        comp = -expm1(eta)
        return Mean(exp(eta) if exp_eta is None else exp_eta, comp, eta, log(comp))

    def of_mean(self, mu: np.ndarray) -> np.ndarray:
        return np.log(mu)

    def slopes(self, eta: Array, m: Mean) -> tuple[Any, Any, Any]:
        return m.mu, 1.0, -m.mu / m.comp

    def moments(self, eta: Array, exp_eta: Array | None, sd: Array, spread: bool) -> quadrature.LinkMoments:
        m = self.mean(eta + sd * sd / 2, None if exp_eta is None else exp_eta * exp(sd * sd / 2))
        return m.mu, m.comp, m.mu * m.mu * expm1(sd * sd)


class Logit(Link):
    name = "logit"
    uses_exp = bends = integrated = True

    def inverse(self, eta: Array, exp_eta: Array | None) -> Mean:
        if exp_eta is None:
            odds = exp(-jnp.abs(eta))
            large = 1 / (1 + odds)
            mu, comp = ordered(eta < 0, odds * large, large)
        else:
            comp = 1 / (1 + exp_eta)
            mu, odds = exp_eta * comp, jnp.where(eta < 0, exp_eta, 1 / exp_eta)
        shared = log1p(odds)
        return Mean(mu, comp, jnp.minimum(eta, 0.0) - shared, jnp.minimum(-eta, 0.0) - shared)

    def of_mean(self, mu: np.ndarray) -> np.ndarray:
        return np.log(mu / (1 - mu))

    def slopes(self, eta: Array, m: Mean) -> tuple[Any, Any, Any]:
        return m.mu * m.comp, m.comp, -m.mu

    def moments(self, eta: Array, exp_eta: Array | None, sd: Array, spread: bool) -> quadrature.LinkMoments:
        return quadrature.logit_moments(eta, sd, spread)


class Probit(Link):
    name = "probit"
    bends = integrated = True

    def inverse(self, eta: Array, exp_eta: Array | None) -> Mean:
        return Mean(*normal_tails(eta))

    def of_mean(self, mu: np.ndarray) -> np.ndarray:
        return np.log(mu / (1 - mu)) / 1.7

    def slopes(self, eta: Array, m: Mean) -> tuple[Any, Any, Any]:
        log_density = -0.5 * eta * eta - LOG_ROOT_2PI
        return exp(log_density), exp(log_density - m.log_mu), -exp(log_density - m.log_comp)

    def moments(self, eta: Array, exp_eta: Array | None, sd: Array, spread: bool) -> quadrature.LinkMoments:
        return quadrature.probit_moments(eta, sd, spread)


class Cloglog(Link):
    name = "cloglog"
    bends = integrated = True

    def inverse(self, eta: Array, exp_eta: Array | None) -> Mean:
        hazard = exp(jnp.minimum(eta, 0.98 * math.log(jnp.finfo(eta.dtype).max)))
        mu, comp = -expm1(-hazard), exp(-hazard)
        return Mean(mu, comp, jnp.where(eta < -40, eta, jnp.where(eta < 0, log(mu), log1p(-comp))), -hazard)

    def of_mean(self, mu: np.ndarray) -> np.ndarray:
        return np.log(-np.log1p(-mu))

    def slopes(self, eta: Array, m: Mean) -> tuple[Any, Any, Any]:
        slope, rare = -m.log_comp * m.comp, eta < -40
        return slope, jnp.where(rare, 1.0, slope / jnp.where(rare, 1.0, m.mu)), m.log_comp

    def moments(self, eta: Array, exp_eta: Array | None, sd: Array, spread: bool) -> quadrature.LinkMoments:
        return quadrature.cloglog_moments(eta, sd, spread)


class Inverse(Link):
    name = "inverse"
    monotone = False
    domains: ClassVar = {POSITIVE: POSITIVE, UNIT: (1.0, math.inf)}

    def inverse(self, eta: Array, exp_eta: Array | None) -> Mean:
        return Mean.of(1 / eta)

    def of_mean(self, mu: np.ndarray) -> np.ndarray:
        return 1 / mu

    def slopes(self, eta: Array, m: Mean) -> tuple[Any, Any, Any]:
        return -m.mu * m.mu, -m.mu, m.mu * m.mu / m.comp

    def moments(self, eta: Array, exp_eta: Array | None, sd: Array, spread: bool) -> quadrature.LinkMoments:
        # Fourteen Gauss-Hermite nodes stay within 6.1 sd, short of the pole wherever the target is allowed.
        nodes, weights = np.polynomial.hermite_e.hermegauss(14)
        changes = [-sd * z / (eta + sd * z) for z in nodes]
        first, second = (sum(w * c**k for w, c in zip(weights / weights.sum(), changes, strict=True)) for k in (1, 2))
        mu = (1 + first) / eta
        return mu, 1 - mu, (second - first * first) / (eta * eta)

    def limits(self, means: Range) -> bool:
        return True

    def margin(self, eta: Array, means: Range) -> Array | None:
        return abs(eta) if means == REAL else super().margin(eta, means)


class Sqrt(Link):
    name = "sqrt"
    monotone = False
    domains: ClassVar = {UNIT: (-1.0, 1.0)}

    def inverse(self, eta: Array, exp_eta: Array | None) -> Mean:
        return Mean.of(eta * eta)

    def of_mean(self, mu: np.ndarray) -> np.ndarray:
        return np.sqrt(mu)

    def slopes(self, eta: Array, m: Mean) -> tuple[Any, Any, Any]:
        return 2 * eta, 2 / eta, -2 * eta / m.comp

    def moments(self, eta: Array, exp_eta: Array | None, sd: Array, spread: bool) -> quadrature.LinkMoments:
        mu = eta * eta + sd * sd
        return mu, 1 - mu, 2 * sd * sd * (mu + eta * eta)


LINKS: dict[str, Link] = {link.name: link() for link in (Identity, Log, Logit, Probit, Cloglog, Inverse, Sqrt)}
