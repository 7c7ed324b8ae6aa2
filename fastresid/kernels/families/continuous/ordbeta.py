"""Kubinec's ordered beta distribution: a beta variable, unless two cuts on the logit scale make it 0 or 1."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from fastresid.kernels.draws import Draws
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Data, Family, Moments, Shares, per_weight
from fastresid.kernels.families.continuous.beta import Beta
from fastresid.kernels.links import UNIT, Mean
from fastresid.kernels.numerics import tails
from fastresid.kernels.numerics.elementary import exp, expm1, log, reciprocal

_BETA, _CUT = Beta(), domains.between(-300, 300)


def _totals(mu: Array, comp: Array, d: Data) -> tuple[Array, Array]:
    """`comp` over the first is the chance of lying below the lower cut, and over the second, below the upper."""
    return comp + mu * exp(-d.parameters["lower_cut"]), comp + mu * exp(-d.parameters["upper_cut"])


def _gap(d: Data) -> Any:
    """exp(-lower_cut) - exp(-upper_cut)."""
    return exp(-d.parameters["upper_cut"]) * expm1(d.parameters["upper_cut"] - d.parameters["lower_cut"])


def _shares(mu: Array, comp: Array, d: Data) -> Shares:
    lower, upper = map(reciprocal, _totals(mu, comp, d))
    return Shares(comp * lower, mu * comp * _gap(d) * lower * upper, mu * exp(-d.parameters["upper_cut"]) * upper)


class OrderedBeta(Family):
    name = "ordbeta"
    support = domains.between(0, 1)
    means = UNIT
    parameters = domains.declare(
        precision=domains.POSITIVE, lower_cut=_CUT.fitted(-2.0, -40, 40), upper_cut=_CUT.fitted(2.0, -40, 40)
    )
    rules = (domains.Rule("lower_cut", "below upper_cut", lambda p: p["lower_cut"] >= p["upper_cut"]),)
    link = only_link = "logit"
    discrete = False
    atoms = (0.0, 1.0)
    has_deviance = False

    def shares(self, m: Mean, d: Data) -> Shares:
        return _shares(m.mu, m.comp, d)

    def moments(self, mu: Array, comp: Array, d: Data) -> Moments:
        zero, between, one = _shares(mu, comp, d)
        mean, rest = between * mu + one, between * comp + zero
        within = _BETA.variance(mu, comp, d) + (zero * mu - one * comp) ** 2
        return Moments(mean, rest, per_weight(zero * mean * mean + one * rest * rest + between * within, d))

    def log_ratio(self, m: Mean, d: Data) -> Array:
        lower, upper = _totals(m.mu, m.comp, d)
        not_one, not_zero = m.log_comp - log(lower), m.log_mu - log(upper)
        between = not_one + not_zero + log(_gap(d)) + _BETA.log_ratio(m, self.off_atoms(d))
        return jnp.where(d.y == 0, not_one, jnp.where(d.y == 1, not_zero - d.parameters["upper_cut"], between))

    def change(self, m: Mean, dm: Mean, d: Data) -> Array:
        lower, upper = (m.comp * reciprocal(total) for total in _totals(m.mu, m.comp, d))
        of_cuts = jnp.where(d.y < 1, lower - 1, 0.0) + jnp.where(d.y > 0, upper, 0.0)
        of_beta = jnp.where(self.at_atom(d), 0.0, _BETA.change(m, dm, self.off_atoms(d)))
        return of_cuts * (dm.log_mu - dm.log_comp) + of_beta

    def log_constant(self, d: Data) -> Any:
        return jnp.where(self.at_atom(d), 0.0, _BETA.log_constant(self.off_atoms(d)))

    def ceiling(self, d: Data) -> Any:
        most_between = jnp.tanh((d.parameters["upper_cut"] - d.parameters["lower_cut"]) / 4)
        return jnp.where(self.at_atom(d), 0.0, _BETA.ceiling(d) + log(most_between))

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        return _BETA.tail(m, d)

    def draw(self, mu: Array, comp: Array, d: Data, draws: Draws) -> Array:
        (zero, between, _), u = _shares(mu, comp, d), draws.uniform()
        return jnp.where(u < zero, 0.0, jnp.where(u < zero + between, _BETA.draw(mu, comp, d, draws), 1.0))
