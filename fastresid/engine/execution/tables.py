"""Tabulates a link's marginal moments at one sd, and finds how far the table can be trusted."""

import functools
from typing import NamedTuple

import numpy as np

from fastresid.engine.device.runtime import Runtime
from fastresid.kernels.links import Link
from fastresid.kernels.residuals import moments
from fastresid.kernels.tables import DEGREE, PER_UNIT, PIECES, REACH

_ABSOLUTE, _RELATIVE = 1e-11, 1e-8


class Table(NamedTuple):
    coefficients: np.ndarray
    low: float  # it holds between these predictors
    high: float


@functools.lru_cache(16)
def tabulate(runtime: Runtime, link: Link, sd: float, spread: bool) -> Table:
    """Each piece is fitted at Chebyshev's nodes, and tested at its ends, where the error is largest."""
    places = np.append(np.polynomial.chebyshev.chebpts1(DEGREE + 1), [-1, 1]) / 2
    starts = np.arange(PIECES) / PER_UNIT - REACH
    eta = starts[:, None] + (places + 0.5) / PER_UNIT
    found = runtime.over_records(moments, (link, spread), eta.size, eta.ravel(), np.float64(sd))
    mu, comp, *variance = (x.reshape(eta.shape) for x in found)
    values = np.stack([np.where(mu[:, :1] < 0.5, mu, -comp), *variance])

    powers = np.vander(places, DEGREE + 1)
    coefficients = np.einsum("kn,fpn->fpk", np.linalg.inv(powers[:-2]), values[..., :-2])
    error = np.abs(np.einsum("nk,fpk->fpn", powers[-2:], coefficients) - values[..., -2:])
    failed = starts[~np.all(error < np.minimum(_ABSOLUTE, _RELATIVE * np.abs(values[0, :, -2:])), axis=(0, 2))]
    low, high = failed[failed < 0].max(initial=-np.inf) + 1 / PER_UNIT, failed[failed >= 0].min(initial=REACH)
    return Table(coefficients.reshape(len(values), -1), max(low, -REACH), high)
