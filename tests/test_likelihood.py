"""Log-likelihoods and log densities, against dense grids and plain linear algebra."""

import itertools

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from test_invariance import in_small_pieces

import fastresid as fr

SIZES = [1, 2, 7, 20, 3]
AXIS = np.linspace(-9, 9, 1201)


def on_grid(model, data, axis=AXIS):
    """Each cluster's log-likelihood."""
    effect = model.random[0]
    u = np.array(list(itertools.product(axis, repeat=len(effect.sd))))
    eta = data["eta"][:, None] + oracle.design(effect, data) @ np.linalg.cholesky(oracle.covariance(effect)) @ u.T
    with np.errstate(all="ignore"):
        own = np.nan_to_num(
            oracle.log_density(model, data["y"][:, None], eta, data["n"][:, None]), nan=-1e200, neginf=-1e200
        )
    joint = np.add.reduceat(own, np.flatnonzero(np.diff(data["g"], prepend=-1))) - (u * u).sum(axis=1) / 2
    return special.logsumexp(joint, axis=1) + len(effect.sd) * np.log((axis[1] - axis[0]) / np.sqrt(2 * np.pi))


def loadings(model, data):
    """What each standard normal score adds to each record."""
    parts = []
    for effect in model.random:
        member = data[effect.cluster][:, None] == np.unique(data[effect.cluster])
        own = oracle.design(effect, data) @ np.linalg.cholesky(oracle.covariance(effect))
        parts.append((member[:, :, None] * own[:, None]).reshape(len(own), -1))
    return np.hstack(parts)


def poisson_laplace(model, data):
    a, y = loadings(model, data), data["y"]

    def mean(u):
        return np.exp(data["eta"] + a @ u)

    def precision(u):
        return np.eye(len(u)) + a.T * mean(u) @ a

    def depth(u):
        return u @ u / 2 - stats.poisson.logpmf(y, mean(u)).sum()

    options = {"jac": lambda u: u - a.T @ (y - mean(u)), "hess": precision, "method": "trust-exact", "tol": 1e-9}
    u = optimize.minimize(depth, np.zeros(a.shape[1]), **options).x
    return -depth(u) - np.linalg.slogdet(precision(u))[1] / 2


def total(data, model, **options):
    (row,) = fr.loglik(data, model, **options).to_pylist()
    assert row["status"] == "ok"
    return row["loglik"], row["method"]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        *(oracle.case(family, {}) for family in oracle.FAMILIES),
        ("binomial", {"sd": 6.0}),
        pytest.param("poisson", {"zero_inflation": 0.3, "sd": 2.0}, marks=pytest.mark.slow),
    ],
)
def test_each_cluster_and_its_sequential_densities(family, keys):
    model = oracle.model_of(family, **keys)
    data = oracle.simulated(model, SIZES, seed=3)
    want = on_grid(model, data)
    assert_allclose(fr.loglik(data, model, per_cluster=True)["loglik"], want, atol=1e-7, rtol=0)
    if family in ("poisson", "gaussian", "tweedie", "ordbeta"):
        densities = fr.residuals(data, model, "sequential", "log_density")["sequential_log_density"]
        assert_allclose(np.bincount(data["g"], densities), want, atol=2e-6, rtol=0)


def test_the_log_density_under_each_target():
    model = oracle.model_of("poisson")
    data = oracle.simulated(model, SIZES)
    data["y"][5] = 400
    got = fr.residuals(data, model, ["conditional", "typical", "marginal", "loo"], ["mean", "log_density"])
    for target in ("conditional", "typical"):
        assert_allclose(
            got[f"{target}_log_density"], stats.poisson.logpmf(data["y"], got[f"{target}_mean"]), rtol=1e-11
        )
    axis, rows = np.linspace(-9, 12, 8001), np.arange(len(data["y"]))
    assert_allclose(got["marginal_log_density"], on_grid(model, data | {"g": rows}, axis), atol=1e-5)
    without = [on_grid(model, {key: x[rows != k] for key, x in data.items()}, axis).sum() for k in rows]
    assert_allclose(got["loo_log_density"], on_grid(model, data, axis).sum() - without, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "terms", "nodes"), [("poisson", 2, 201), ("binomial", 3, 55)])
def test_correlated_terms(family, terms, nodes):
    model = oracle.model_of(family, (0.8, 0.5, 0.4)[:terms], ("1", "x", "w")[:terms], [0.4, -0.2, 0.3][: 2 * terms - 3])
    data = oracle.simulated(model, [1, 6], seed=2)
    value, method = total(data, model)
    assert (value, method) == (
        pytest.approx(on_grid(model, data, np.linspace(-7, 7, nodes)).sum(), abs=1e-6),
        "quadrature",
    )


@pytest.mark.slow
def test_modes_that_lie_far_apart_both_count():
    model = oracle.model_of("t", 10.0, sigma=0.5, df=3)
    data = {"g": np.zeros(4), "y": np.array([-12, -12.1, 11, 11.2]), "eta": np.zeros(4), "n": np.ones(4)}
    assert total(data, model)[0] == pytest.approx(on_grid(model, data, np.linspace(-8, 8, 8001))[0], abs=1e-6)


SLOPE = fr.RandomEffect("g", ("1", "x"), (0.8, 0.5), -0.4)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("family", ["gaussian", pytest.param("poisson", marks=pytest.mark.slow)])
def test_several_factors(family, nested):
    model = oracle.model_of(family, random=[SLOPE, fr.RandomEffect("h", ("1", "w"), (0.6, 0.3), 0.2)])
    data = oracle.simulated(model, SIZES * 4)
    data["h"] = data["g"] % 3 if nested else data["h"]
    order = np.random.default_rng(1).permutation(len(data["g"]))
    data = {name: values[order] for name, values in data.items()}
    if family == "poisson":
        assert total(data, model) == (pytest.approx(poisson_laplace(model, data), abs=1e-7), "laplace")
        return

    def normal(data):
        a = loadings(model, data)
        return stats.multivariate_normal(data["eta"], a @ a.T + 0.49 * np.eye(len(a))).logpdf(data["y"])

    assert total(data, model) == (pytest.approx(normal(data), abs=1e-9), "exact")
    if not nested:
        with pytest.raises(fr.FastresidError, match="crossed"):
            fr.loglik(data, model, per_cluster=True)
    for row in fr.loglik(data, model, per_cluster=True).to_pylist() if nested else ():
        assert row["loglik"] == pytest.approx(normal({k: x[data["h"] == row["h"]] for k, x in data.items()}))


def test_groups_missing_values_and_batches():
    model = oracle.model_of("poisson", "s")
    data = oracle.simulated(oracle.model_of("poisson"), [9] * 120)
    data["rep"], data["y"][3] = data["g"] // 40, np.nan
    options = {"by": "rep", "estimates": {"rep": [0, 1], "s": [0.5, 0.0]}}
    for table in (fr.loglik(data, model, **options), in_small_pieces(lambda: fr.loglik(data, model, **options))):
        first, second, third = table.to_pylist()
        own = [{key: x[(data["rep"] == rep) & (data["y"] >= 0)] for key, x in data.items()} for rep in (0, 1)]
        assert (first["n_missing"], first["loglik"]) == (
            1,
            pytest.approx(on_grid(oracle.model_of("poisson", 0.5), own[0]).sum()),
        )
        assert second["loglik"] == pytest.approx(stats.poisson.logpmf(own[1]["y"], np.exp(own[1]["eta"])).sum())
        assert third["loglik"] is None and third["status"].startswith("missing estimates")


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({"weights": "n"}, {}, "no distribution"),
        ({"conditional_only": True}, {}, "Refit it"),
        ({"random": [SLOPE, fr.RandomEffect("h", sd=1)]}, {"method": "quadrature"}, "one grouping factor"),
        ({}, {"method": "lapalce"}, "Did you mean 'laplace'"),
    ],
)
def test_refused(keys, options, message):
    with pytest.raises(fr.FastresidError, match=message):
        fr.loglik(oracle.simulated(oracle.model_of("poisson"), [2]), oracle.model_of("poisson", **keys), **options)
