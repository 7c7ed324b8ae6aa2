"""Slow, plain computations with SciPy and mpmath, which share no code with fastresid."""

import numpy as np
from scipy import special, stats

import fastresid as fr

INVERSE = {
    "identity": lambda x: x,
    "log": np.exp,
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda x: -np.expm1(-np.exp(x)),
    "inverse": lambda x: 1 / x,
    "sqrt": np.square,
}
FAMILIES = {
    "gaussian": {"link": "identity", "sigma": 0.7},
    "binomial": {"link": "logit", "trials": "n"},
    "poisson": {"link": "log"},
    "nbinom2": {"link": "log", "theta": 1.7},
    "nbinom1": {"link": "log", "alpha": 0.8},
    "gamma": {"link": "log", "shape": 3.0},
    "beta": {"link": "logit", "precision": 9.0},
    "betabinomial": {"link": "logit", "precision": 6.0, "trials": "n"},
}


def distribution(model, eta, n=1):
    """The SciPy distribution of outcomes at a predictor, without zero inflation."""
    mu = INVERSE[model.link](eta)
    (s,) = [value for _, value in model.parameters] or [None]
    n = n if model.trials else 1
    return {
        "gaussian": lambda: stats.norm(mu, s),
        "binomial": lambda: stats.binom(n, mu),
        "poisson": lambda: stats.poisson(mu),
        "nbinom2": lambda: stats.nbinom(s, s / (s + mu)),
        "nbinom1": lambda: stats.nbinom(mu / s, 1 / (1 + s)),
        "gamma": lambda: stats.gamma(s, scale=mu / s),
        "beta": lambda: stats.beta(mu * s, (1 - mu) * s),
        "betabinomial": lambda: stats.betabinom(n, mu * s, (1 - mu) * s),
    }[model.family]()


def log_density(model, y, eta, n=1):
    d = distribution(model, eta, n)
    value = d.logpmf(y) if hasattr(d, "logpmf") and hasattr(d.dist, "pmf") else d.logpdf(y)
    if zero := model.zero_inflation:
        value = np.logaddexp(np.log1p(-zero) + value, np.where(y == 0, np.log(zero), -np.inf))
    return value


def model_of(family, sd=0.8, terms=("1",), correlation=None, **keys):
    random = [fr.RandomEffect("g", terms=terms, sd=sd, correlation=correlation)]
    return fr.GLMM(family, "y", "eta", **({"random": random, "n_fixed": 2} | FAMILIES[family] | keys))


def covariance(block):
    sd, r = np.array(block.sd), np.eye(len(block.sd))
    r[np.tril_indices(len(sd), -1)] = block.correlation or 0
    return sd[:, None] * (r + r.T - np.eye(len(sd))) * sd


def design(block, data):
    return np.column_stack([np.ones(len(data["eta"])) if term == "1" else data[term] for term in block.terms])


def simulated(model, sizes, seed=0, centre=0.3, slope=0.5):
    """Records drawn from a model made by `model_of`, in clusters of these sizes."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(len(sizes)), sizes)
    data = {"g": g, "h": rng.integers(0, 7, len(g)), "t": np.arange(len(g)), "n": rng.integers(1, 12, len(g))}
    data |= {"x": rng.normal(size=len(g)), "w": rng.normal(size=len(g))}
    eta = data["eta"] = centre + slope * data["x"]
    for block in model.random:
        labels = data[block.cluster]
        b = rng.multivariate_normal(np.zeros(len(block.sd)), covariance(block), labels.max() + 1)
        eta = eta + (design(block, data) * b[labels]).sum(axis=1)
    y = distribution(model, eta, data["n"]).rvs(len(g), random_state=rng).astype(float)
    return data | {"y": y * (rng.random(len(g)) >= (model.zero_inflation or 0))}


def column(table, name):
    return table[name].to_numpy()
