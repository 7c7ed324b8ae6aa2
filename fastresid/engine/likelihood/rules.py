"""Quadrature rules for a posterior, in its own sds: a ladder of them, each finer and wider than the last."""

import functools
import math
from typing import NamedTuple

import numpy as np

from fastresid.kernels.numerics.special import LOG_ROOT_2PI
from fastresid.memory import pooled

# The nodes on each axis, by terms and rung. The first rung only leads a fit to where the others start.
LADDERS = {
    1: (4, 11, 16, 24, 36, 56, 90, 150, 260, 480, 1000, 2000, 4000),
    2: (3, 7, 10, 14, 20, 29, 42, 62, 92, 140, 200, 280),
    3: (3, 5, 7, 10, 14, 19, 26, 35, 47, 62, 78),
}
_PLACES = {1: 1 << 12, 2: 1 << 16, 3: 1 << 18}  # in a table, so that all of a ladder's rules share a kernel
_MOST_HERMITE = 100  # with more nodes, Gauss-Hermite's weights would underflow, and its rule is nearly even anyway
_EVEN = 3.5  # a wide rule is nearly even within this many sds, and geometric beyond


class Rule(NamedTuple):
    table: np.ndarray  # (1 + terms, places): log weights, and then places
    nodes: np.int32


def _product(places: np.ndarray, weights: np.ndarray, terms: int) -> Rule:
    """On every axis, without the corners that lie further out than the ends do."""
    index = np.indices((len(places),) * terms).reshape(terms, -1)
    evenness = np.linspace(-1, 1, len(places))[index]
    index = index[:, (evenness**2).sum(axis=0) <= 1 + (12 / len(places)) ** 2 / 2]
    table = pooled((1 + terms, _PLACES[terms]))
    table[0, : index.shape[1]] = (np.log(weights) - LOG_ROOT_2PI)[index].sum(axis=0)
    table[1:, : index.shape[1]] = places[index]
    return Rule(table, np.int32(index.shape[1]))


@functools.lru_cache(16)
def normal(terms: int, nodes: int) -> Rule:
    """For a posterior that is roughly normal."""
    if nodes > _MOST_HERMITE:
        step = math.pi / math.sqrt(nodes)
        return _product((np.arange(nodes) - (nodes - 1) / 2) * step, np.full(nodes, step), terms)
    places, weights = np.polynomial.hermite_e.hermegauss(nodes)
    return _product(places, weights * np.exp(places * places / 2), terms)


@functools.lru_cache(16)
def wide(terms: int, nodes: int, reach: float) -> Rule:
    """For one that may have other modes, up to `reach` sds away."""
    end = math.asinh(reach / _EVEN)
    nodes = min(math.ceil(2 * end * math.sqrt(nodes) * (1.5 if terms == 1 else 1.2) + nodes), LADDERS[terms][-1])
    t, step = np.linspace(-end, end, nodes, retstep=True)
    return _product(_EVEN * np.sinh(t), _EVEN * np.cosh(t) * step, terms)
