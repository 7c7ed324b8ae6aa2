"""Slow, plain computations with SciPy and mpmath, which share no code with fastresid."""

import distributions
import numpy as np
import pytest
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
    "genpois": {"link": "log", "phi": 2.2},
    "lognormal": {"link": "log", "sigma": 0.9},
    "tweedie": {"link": "log", "phi": 1.3, "power": 1.4},
    "t": {"link": "identity", "sigma": 0.7, "df": 4.5},
    "ordbeta": {"link": "logit", "precision": 7.0, "lower_cut": -1.5, "upper_cut": 2.0},
}
FAMILIES |= {f"truncated_{name}": FAMILIES[name] for name in ("poisson", "nbinom2", "nbinom1", "genpois")}
COMMON = ("gaussian", "binomial", "poisson", "nbinom2")


def case(family, *others):
    """Arguments for a test. Each family compiles its own kernels, so only the common ones are in the quick tests."""
    return pytest.param(family, *others, marks=() if family in COMMON else pytest.mark.slow)


EVERY = list(map(case, FAMILIES))


def at_mean(family, mu, n, **parameters):
    """The distribution of outcomes where the inverse link is `mu`."""
    if family.startswith("truncated_"):
        return distributions.Truncated(at_mean(family.removeprefix("truncated_"), mu, n, **parameters))
    found = {
        "gaussian": lambda mu, sigma: stats.norm(mu, sigma),
        "binomial": lambda mu: stats.binom(n, mu),
        "poisson": stats.poisson,
        "nbinom2": lambda mu, theta: stats.nbinom(theta, theta / (theta + mu)),
        "nbinom1": lambda mu, alpha: stats.nbinom(mu / alpha, 1 / (1 + alpha)),
        "gamma": lambda mu, shape: stats.gamma(shape, scale=mu / shape),
        "beta": lambda mu, precision: stats.beta(mu * precision, (1 - mu) * precision),
        "betabinomial": lambda mu, precision: stats.betabinom(n, mu * precision, (1 - mu) * precision),
        "genpois": distributions.GeneralisedPoisson,
        "lognormal": distributions.Lognormal,
        "tweedie": distributions.Tweedie,
        "t": lambda mu, sigma, df: stats.t(df, mu, sigma),
        "ordbeta": distributions.OrderedBeta,
    }[family](mu, **parameters)
    return distributions.FromSciPy(found) if isinstance(found, stats.distributions.rv_frozen) else found


def distribution(model, eta, n=1):
    """Of outcomes at a predictor, without zero inflation."""
    return at_mean(model.family, INVERSE[model.link](eta), n if model.trials else 1, **dict(model.parameters))


def has_hurdle(family):
    return family in ("gamma", "beta", "lognormal") or family.startswith("truncated_")


def steps(model, y, eta, n=1):
    """The chances below, at and above one outcome, zero inflation included."""
    zero, hurdle = model.zero_inflation or 0, y == 0 and has_hurdle(model.family)
    own = np.multiply.outer([0, 0, 1], np.ones_like(eta)) if hurdle else distribution(model, eta, n).steps(y)
    return [(1 - zero) * chance + zero * side for chance, side in zip(own, (y > 0, y == 0, 0), strict=True)]


def log_density(model, y, eta, n=1):
    value = distribution(model, eta, n).log_density(y)
    if has_hurdle(model.family):
        value = np.where(y == 0, -np.inf, value)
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
