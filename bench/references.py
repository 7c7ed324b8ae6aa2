"""Parallel Numba for the main job in other families, links and layouts, with Polars to code and sort labels."""

import functools
import math

import numba
import numpy as np
import polars as pl
import pyarrow as pa
import statsmodels.api as sm
from baselines import NAMES, STEP, bounds, nodes

inline = numba.njit(fastmath=True, inline="always")


@functools.cache
def _kernel(family, link):
    """Compiled for one family and link, as if written for them."""
    canonical = (family, link) in (("binomial", "logit"), ("poisson", "log"), ("gaussian", "identity"))
    tolerance = STEP if canonical or family == "nbinom2" else 1e-9  # Fisher scoring converges only linearly otherwise
    limit = 1e300 if link == "identity" else 1.5

    @inline
    def inverse(x):
        if link == "logit":
            mu = 1 / (1 + math.exp(-x))
            return mu, mu * (1 - mu)
        if link == "probit":
            return 0.5 * math.erfc(-x / math.sqrt(2)), math.exp(-x * x / 2) / math.sqrt(2 * math.pi)
        if link == "cloglog":
            e = math.exp(x)
            return -math.expm1(-e), e * math.exp(-e)
        if link == "log":
            return math.exp(x), math.exp(x)
        return (x * x, 2 * x) if link == "sqrt" else (1 / x, -1 / (x * x)) if link == "inverse" else (x, 1.0)

    @inline
    def variance(mu, square, s):
        """Given E[mu] and E[mu^2]. `s` is the family's parameter, or the trials."""
        if family == "binomial":
            return (mu - square) / s + 1e-300
        if family == "gaussian":
            return s * s
        return mu if family == "poisson" else mu + square / s if family == "nbinom2" else square / s

    @inline
    def marginal(x, sd, s, z, w):
        if link == "identity":
            return x, x * x + sd * sd
        if link == "log":
            mu = math.exp(x + sd * sd / 2)
            return mu, mu * mu * math.exp(sd * sd)
        if link == "sqrt":
            return x * x + sd * sd, x**4 + 6 * (x * sd) ** 2 + 3 * sd**4
        if link == "probit" and s == 1:
            return inverse(x / math.sqrt(1 + sd * sd))[0], 0.0
        mu = square = 0.0
        for k in range(len(z)):
            value = inverse(x + sd * z[k])[0]
            mu, square = mu + w[k] * value, square + w[k] * value * value
        return mu, square

    @numba.njit(parallel=True, fastmath=True, error_model="numpy")
    def run(y, eta, x, scale, edges, g, z, w, out):
        slope, precision = len(x) > 0, np.linalg.inv(g)
        for c in numba.prange(len(edges) - 1):
            a = b = 0.0
            for _ in range(200):
                h00, h01, h11 = precision[0, 0], precision[0, 1], precision[1, 1]
                g0, g1 = -h00 * a - h01 * b, -h01 * a - h11 * b
                for i in range(edges[c], edges[c + 1]):
                    t = x[i] if slope else 0.0
                    mu, rate = inverse(eta[i] + a + b * t)
                    weight = rate / variance(mu, mu * mu, scale[i])
                    score, information = (y[i] - mu) * weight, rate * weight
                    if family == "nbinom2":  # Fisher scoring can cycle there, so this is the observed information
                        information *= (y[i] + scale[i]) / (mu + scale[i])
                    g0, h00 = g0 + score, h00 + information
                    if slope:
                        g1, h01, h11 = g1 + score * t, h01 + information * t, h11 + information * t * t
                da, db = (
                    (h11 * g0 - h01 * g1) / (h00 * h11 - h01 * h01),
                    (h00 * g1 - h01 * g0) / (h00 * h11 - h01 * h01),
                )
                size = max(abs(da), abs(db))
                a, b = a + da * min(1, limit / (size + 1e-30)), b + db * min(1, limit / (size + 1e-30))
                if size < tolerance or link == "identity" and canonical:  # noqa: RUF021
                    break
            for i in numba.prange(edges[c], edges[c + 1]):
                t = x[i] if slope else 0.0
                mu = inverse(eta[i] + a + b * t)[0]
                out[0, i], out[1, i], out[2, i] = (
                    mu,
                    y[i] - mu,
                    (y[i] - mu) / math.sqrt(variance(mu, mu * mu, scale[i])),
                )
                mu, square = marginal(eta[i], math.sqrt(g[0, 0] + t * (2 * g[0, 1] + t * g[1, 1])), scale[i], z, w)
                total = variance(mu, square, scale[i]) + square - mu * mu
                out[3, i], out[4, i], out[5, i] = mu, y[i] - mu, (y[i] - mu) / math.sqrt(total)

    return run


def with_numba(case, table):
    """A function that does the job. Choosing the nodes is left outside it."""
    slope = case.layout == "slope"
    g = np.array([[1, 0.12], [0.12, 0.16]]) if slope else np.diag([case.sd**2, 1.0])
    widest = float(np.sqrt(g[0, 0] + 0.24 * 5 + 0.16 * 25)) if slope else case.sd
    z, w = nodes(widest, case.link) if case.link in ("logit", "cloglog") else np.polynomial.hermite_e.hermegauss(10)
    z, w, kernel = z / widest if case.link in ("logit", "cloglog") else z, w / w.sum(), _kernel(case.family, case.link)

    def run():
        frame, order = table, None
        if case.layout == "shuffled":
            frame = pl.from_arrow(table).select("cluster", "eta", "y").with_row_index().sort("cluster").to_arrow()
            order = frame["index"].to_numpy()
        if case.layout in ("text", "groups"):
            keys = pl.from_arrow(frame.select(["cluster", "replicate"][: 1 + bool(case.by)]))
            changed = keys.select(pl.any_horizontal(pl.all().ne_missing(pl.all().shift()))).to_series()
            edges = np.append(changed.arg_true().to_numpy(), len(frame)).astype(np.int64)
        else:
            edges = bounds(frame["cluster"].to_numpy())
        y, eta = frame["y"].to_numpy(), frame["eta"].to_numpy()
        scale = np.broadcast_to(next(iter(dict(case.model().parameters).values()), 1.0), len(y))
        if "trials" in frame.column_names:
            scale = frame["trials"].to_numpy()
            y = y / scale
        out = np.frombuffer(pa.allocate_buffer(48 * len(y))).reshape(6, -1)
        kernel(y, eta, frame["x"].to_numpy() if slope else eta[:0], scale, edges, g, z, w, out)
        result = pa.table(dict(zip(NAMES, out, strict=True)))
        if order is None:
            return result
        back = np.empty_like(order)
        back[order] = np.arange(len(order), dtype=order.dtype)
        return pl.from_arrow(result)[back].to_arrow()

    return run


def with_statsmodels(table):
    """A GLM's residuals, from statsmodels' own family functions. Both targets are the same there."""

    def run():
        family, y = sm.families.Poisson(), table["y"].to_numpy()
        mu = family.fitted(table["eta"].to_numpy())
        return pa.table(dict(zip(NAMES, [mu, y - mu, (y - mu) / np.sqrt(family.variance(mu))] * 2, strict=True)))

    return run
