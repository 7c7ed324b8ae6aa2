"""Approximates marginal moments at one sd, and checks the result against the quadrature."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from fastresid.engine.device.runtime import Runtime
from fastresid.kernels.approximations import DEGREE, PER_UNIT, PIECES, REACH, Logarithms, Piecewise, Rational
from fastresid.kernels.families.base import Data, Family
from fastresid.kernels.links import Link
from fastresid.kernels.marginal import log_moments
from fastresid.kernels.residuals import link_moments

_ABSOLUTE, _RELATIVE, _IN_LOGARITHMS = 1e-11, 1e-8, 1e-10
_DEGREES = (7, 11, 15, 20)  # of a ratio; a higher one would cost more than the pieces
_WIDEST = 2.0  # no such ratio serves a larger sd


class Approximation(NamedTuple):
    form: Piecewise | Rational | Logarithms
    low: float  # it holds between these predictors
    high: float


def _allowed(tail: np.ndarray) -> np.ndarray:
    return np.minimum(_ABSOLUTE, _RELATIVE * np.abs(tail))


# Each piece is fitted at Chebyshev's nodes, and tested at its ends, where the error is largest.
_PLACES = np.append(np.polynomial.chebyshev.chebpts1(DEGREE + 1), [-1, 1]) / 2
_STARTS = np.arange(PIECES) / PER_UNIT - REACH
_ETA = _STARTS[:, None] + (_PLACES + 0.5) / PER_UNIT


def _fitted(form: type[Piecewise | Logarithms], values: np.ndarray, allowed: Any) -> Approximation:
    """To the values of some functions at `_ETA`, with the error that is `allowed` at each piece's ends."""
    powers = np.vander(_PLACES, DEGREE + 1)
    coefficients = np.einsum("kn,fpn->fpk", np.linalg.inv(powers[:-2]), values[..., :-2])
    error = np.einsum("nk,fpk->fpn", powers[-2:], coefficients) - values[..., -2:]
    failed = _STARTS[~np.all(np.abs(error) < allowed, axis=(0, 2))]
    low, high = failed[failed < 0].max(initial=-np.inf) + 1 / PER_UNIT, failed[failed >= 0].min(initial=REACH)
    return Approximation(form(coefficients.reshape(len(values), -1)), max(low, -REACH), high)


def _piecewise(runtime: Runtime, link: Link, sd: float, spread: bool) -> Approximation:
    found = runtime.over_records(link_moments, (link, spread), _ETA.size, _ETA.ravel(), np.float64(sd))
    mu, comp, *variance = (x.reshape(_ETA.shape) for x in found)
    values = np.stack([np.where(mu[:, :1] < 0.5, mu, -comp), *variance])
    return _fitted(Piecewise, values, _allowed(values[0, :, -2:]))


def _rational(sd: float) -> Approximation | None:
    """The logit's smaller tail is x times the sum of w f / (1 + f x) over a fine rule. A few terms can do as well.

    As in model reduction, the rule is projected on its terms at a few x, each put where the error is then worst.
    """
    z = np.arange(-9.0, 9.0 + sd, 0.1)
    f, w = np.exp(sd * z), np.exp(-z * z / 2) / np.exp(-z * z / 2).sum()
    x = np.exp(np.linspace(-30, 0, 301))[:, None]

    def tail_and_slope(shares: np.ndarray, factors: np.ndarray) -> np.ndarray:
        return np.stack([(x * shares / (1 + factors * x) ** power).sum(axis=1) for power in (1, 2)])

    exact = tail_and_slope(w * f, f)
    errors, matched = exact, []
    for _ in range(max(_DEGREES)):
        matched.append(np.argmax(np.abs(errors[0]) / _allowed(exact[0])))
        basis = np.linalg.qr((np.sqrt(w * f) / (1 + f * x[matched])).T)[0]
        factors, vectors = np.linalg.eigh(basis.T * f @ basis)
        shares = (np.sqrt(w * f) @ basis @ vectors) ** 2
        errors = tail_and_slope(shares, factors) - exact
        if len(matched) in _DEGREES and factors[0] > 0 and (np.abs(errors) < _allowed(exact[0])).all():
            above = sum(share * _product(np.delete(factors, k)) for k, share in enumerate(shares))
            return Approximation(Rational(np.stack([np.append(above, 0.0), _product(factors)])), -math.inf, math.inf)
    return None


def _product(factors: np.ndarray) -> np.ndarray:
    """The coefficients of the product of 1 + f x."""
    return polynomial.polyfromroots(-factors)[::-1]


@functools.lru_cache(16)
def approximate(runtime: Runtime, link: Link, sd: float, spread: bool) -> Approximation:
    rational = _rational(sd) if link.name == "logit" and sd <= _WIDEST else None
    return rational or _piecewise(runtime, link, sd, spread)


@functools.lru_cache(16)
def tabulate(runtime: Runtime, family: Family, link: Link, sd: float, parameters: tuple[float, ...]) -> Approximation:
    """For a family that is not quadratic, with one value of each parameter."""
    d = Data(None, dict(zip(family.parameters, map(np.float64, parameters), strict=True)))
    found = runtime.over_records(log_moments, (family, link), _ETA.size, d, _ETA.ravel(), np.float64(sd))
    return _fitted(Logarithms, np.reshape(found, (-1, *_ETA.shape)), _IN_LOGARITHMS)
