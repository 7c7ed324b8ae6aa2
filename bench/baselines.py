"""What a capable user would write for a random-intercept model: vectorised NumPy, and parallel Numba.

Each takes an Arrow table sorted by cluster and returns one. Quadrature has the fewest nodes that reach an absolute
error of 1e-10, and Newton steps stop at the accuracy that fastresid stops at.
"""

import numba
import numpy as np
import pyarrow as pa

INVERSE = {"logit": lambda x: 1 / (1 + np.exp(-x)), "cloglog": lambda x: -np.expm1(-np.exp(x))}

NAMES = [
    f"{target}_{kind}" for target in ("conditional", "marginal") for kind in ("mean", "response_resid", "pearson_resid")
]
STEP = 1e-5  # a last Newton step this short leaves an error near 1e-10


def nodes(sd, link="logit"):
    """The shorter of Gauss-Hermite and the trapezoid rule that meets the accuracy."""
    eta = np.linspace(-30, 30, 601)[:, None]

    def trapezoid(n, reach):
        z = np.linspace(-reach, reach, n)
        return z, np.exp(-z * z / 2)

    def mean(z, w):
        return INVERSE[link](eta + sd * z) @ w / w.sum()

    exact = mean(*trapezoid(2001, 12))
    for n in range(5, 200):
        for z, w in (np.polynomial.hermite_e.hermegauss(n), trapezoid(n, 6.3)):
            if np.abs(mean(z, w) - exact).max() < 1e-10:
                return sd * z, w / w.sum()
    raise ValueError(sd)


def bounds(labels):
    return np.concatenate([[0], np.flatnonzero(labels[1:] != labels[:-1]) + 1, [len(labels)]])


def numpy_arrays(y, eta, edges, sd, poisson, rule, b=None, marginal=True):
    sizes = np.diff(edges)

    def moments(x):
        mu = np.exp(x) if poisson else 1 / (1 + np.exp(-x))
        return mu, mu if poisson else mu * (1 - mu)

    if b is None:
        modes = np.zeros(len(sizes))
        for _ in range(100):
            mu, variance = moments(eta + np.repeat(modes, sizes))
            score = np.add.reduceat(y - mu, edges[:-1]) - modes / sd**2
            step = score / (np.add.reduceat(variance, edges[:-1]) + 1 / sd**2)
            modes += np.clip(step, -1.5, 1.5)
            if np.abs(step).max() < STEP:
                break
        b = np.repeat(modes, sizes)
    mu, variance = moments(eta + b)
    response = y - mu
    out = [mu, response, response / np.sqrt(variance)]
    if marginal:
        if poisson:
            mu = np.exp(eta + sd**2 / 2)
            variance = mu + mu * mu * np.expm1(sd**2)
        else:
            mu = np.zeros(len(y))
            for z, w in zip(*rule, strict=True):
                mu += w / (1 + np.exp(-z - eta))
            variance = mu * (1 - mu)
        response = y - mu
        out += [mu, response, response / np.sqrt(variance)]
    return out


def with_numpy(table, sd, poisson, rule, supplied=False, marginal=True):
    y, eta, cluster = (table[name].to_numpy() for name in ("y", "eta", "cluster"))
    out = numpy_arrays(
        y, eta, bounds(cluster), sd, poisson, rule, table["b"].to_numpy() if supplied else None, marginal
    )
    return pa.table(dict(zip(NAMES, out, strict=False)))


@numba.njit(fastmath=True, inline="always")
def _moments(x, poisson):
    mu = np.exp(x) if poisson else 1 / (1 + np.exp(-x))
    return mu, mu if poisson else mu * (1 - mu)


@numba.njit(fastmath=True, cache=True)
def mode(y, eta, low, high, sd, poisson):
    b = 0.0
    for _ in range(100):
        score, information = -b / sd**2, 1 / sd**2
        for i in range(low, high):
            mu, variance = _moments(eta[i] + b, poisson)
            score += y[i] - mu
            information += variance
        step = score / information
        b += min(max(step, -1.5), 1.5)
        if abs(step) < STEP:
            break
    return b


@numba.njit(fastmath=True, inline="always")
def marginal_moments(eta, sd, poisson, z, w):
    if poisson:
        mu = np.exp(eta + sd**2 / 2)
        return mu, mu + mu * mu * np.expm1(sd**2)
    mu = 0.0
    for k in range(len(z)):
        mu += w[k] / (1 + np.exp(-eta - z[k]))
    return mu, mu * (1 - mu)


@numba.njit(parallel=True, fastmath=True)
def _plain(y, eta, edges, given, sd, poisson, z, w, out):
    for c in numba.prange(len(edges) - 1):
        b = given[edges[c]] if len(given) else mode(y, eta, edges[c], edges[c + 1], sd, poisson)
        for i in range(edges[c], edges[c + 1]):
            mu, variance = _moments(eta[i] + b, poisson)
            out[0, i], out[1, i], out[2, i] = mu, y[i] - mu, (y[i] - mu) / np.sqrt(variance)
            if len(out) > 3:
                mu, variance = marginal_moments(eta[i], sd, poisson, z, w)
                out[3, i], out[4, i], out[5, i] = mu, y[i] - mu, (y[i] - mu) / np.sqrt(variance)


@numba.njit(parallel=True, fastmath=True, error_model="numpy")
def _tuned(y, eta, edges, sd, z, w, out):
    """Bernoulli-logit only, with fastresid's own trick: one exponential per record, and loops that vectorise."""
    factors = np.exp(-z)
    for c in numba.prange(len(edges) - 1):
        low, high = edges[c], edges[c + 1]
        odds, outcome, b = out[5, low:high], y[low:high], 0.0
        for i in range(high - low):
            odds[i] = np.exp(-eta[low + i])
        for _ in range(100):
            score, information, factor = -b / sd**2, 1 / sd**2, np.exp(-b)
            for i in range(high - low):
                mu = 1 / (1 + odds[i] * factor)
                score += outcome[i] - mu
                information += mu * (1 - mu)
            b += min(max(score / information, -1.5), 1.5)
            if abs(score / information) < STEP:
                break
        factor = np.exp(-b)
        for i in range(low, high):
            mu, marginal = 1 / (1 + out[5, i] * factor), 0.0
            for k in range(len(z)):
                marginal += w[k] / (1 + out[5, i] * factors[k])
            for row, m in ((0, mu), (3, marginal)):
                out[row, i], out[row + 1, i], out[row + 2, i] = m, y[i] - m, (y[i] - m) / np.sqrt(m * (1 - m))


def with_numba(table, sd, poisson, rule, supplied=False, marginal=True, tuned=False):
    y, eta, cluster = (table[name].to_numpy() for name in ("y", "eta", "cluster"))
    # The output comes from Arrow's pool, as fastresid's does, so that neither side pays more in page faults.
    rows = 6 if marginal else 3
    out = np.frombuffer(pa.allocate_buffer(8 * rows * len(y))).reshape(rows, -1)
    if tuned:
        _tuned(y, eta, bounds(cluster), sd, *rule, out)
    else:
        _plain(y, eta, bounds(cluster), table["b"].to_numpy() if supplied else eta[:0], sd, poisson, *rule, out)
    return pa.table(dict(zip(NAMES, out, strict=False)))
