"""Approximates a link's marginal moments at one sd, and checks the result against the quadrature."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from fastresid.engine.device.runtime import Runtime
from fastresid.kernels.approximations import DEGREE, PER_UNIT, PIECES, REACH, Piecewise, Rational
from fastresid.kernels.links import Link
from fastresid.kernels.residuals import link_moments

_ABSOLUTE, _RELATIVE = 1e-11, 1e-8
_DEGREES = (8, 12, 18)  # of a ratio; a higher one would cost more than the pieces
_WIDEST = 3.0  # no such ratio serves a larger sd


class Approximation(NamedTuple):
    form: Piecewise | Rational
    low: float  # it holds between these predictors
    high: float


def _close(error: np.ndarray, tail: np.ndarray) -> np.ndarray:
    return np.abs(error) < np.minimum(_ABSOLUTE, _RELATIVE * np.abs(tail))


def _piecewise(runtime: Runtime, link: Link, sd: float, spread: bool) -> Approximation:
    """Each piece is fitted at Chebyshev's nodes, and tested at its ends, where the error is largest."""
    places = np.append(np.polynomial.chebyshev.chebpts1(DEGREE + 1), [-1, 1]) / 2
    starts = np.arange(PIECES) / PER_UNIT - REACH
    eta = starts[:, None] + (places + 0.5) / PER_UNIT
    found = runtime.over_records(link_moments, (link, spread), eta.size, eta.ravel(), np.float64(sd))
    mu, comp, *variance = (x.reshape(eta.shape) for x in found)
    values = np.stack([np.where(mu[:, :1] < 0.5, mu, -comp), *variance])

    powers = np.vander(places, DEGREE + 1)
    coefficients = np.einsum("kn,fpn->fpk", np.linalg.inv(powers[:-2]), values[..., :-2])
    error = np.einsum("nk,fpk->fpn", powers[-2:], coefficients) - values[..., -2:]
    failed = starts[~np.all(_close(error, values[0, :, -2:]), axis=(0, 2))]
    low, high = failed[failed < 0].max(initial=-np.inf) + 1 / PER_UNIT, failed[failed >= 0].min(initial=REACH)
    return Approximation(Piecewise(coefficients.reshape(len(values), -1)), max(low, -REACH), high)


def _rational(sd: float) -> Approximation | None:
    """The logit's smaller tail is x times the sum of w / (x + pole) over a fine rule. A few poles can do as well.

    They come from projecting the rule on the span of its terms at all x, as in model reduction, and so are positive.
    """
    z = np.arange(-9.0, 9.0 + sd, 0.05)
    poles, weights = np.exp(-sd * z), np.exp(-z * z / 2) / np.exp(-z * z / 2).sum()
    x = np.append(0.0, np.exp(np.linspace(-30, 0, 301)))[:, None]
    terms = np.sqrt(weights) / (x + poles)
    scaled = terms * np.sqrt(poles + x.clip(0, 1e-300))
    basis = np.linalg.svd(
        (scaled / np.linalg.norm(scaled, axis=1, keepdims=True) * (x + 1e-3) ** 0.25).T, full_matrices=False
    )[0]
    for degree in _DEGREES:
        # With pole = 1 / f the sum is that of w f / (1 + f x).
        factors, vectors = np.linalg.eigh(basis[:, :degree].T / poles @ basis[:, :degree])
        shares = (np.sqrt(weights / poles) @ basis[:, :degree] @ vectors) ** 2
        errors = [
            (shares / (1 + factors * x) ** k).sum(1) - (weights / poles / (1 + x / poles) ** k).sum(1) for k in (1, 2)
        ]
        exact = terms @ np.sqrt(weights)
        if factors[0] > 0 and np.all(
            np.abs(errors) < np.minimum(_ABSOLUTE / np.maximum(x[:, 0], 1e-300), _RELATIVE * exact)
        ):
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
