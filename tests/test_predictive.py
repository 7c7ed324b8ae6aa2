"""Quantile residuals and held-out targets, against SciPy's CDFs and dense grids."""

import itertools

import mpmath as mp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import fastresid as fr
from fastresid.engine.binding import keys
from fastresid.engine.heldout import integrate

KINDS = ["mean", "variance", "quantile"]
CASES = [oracle.case(family, {}) for family in oracle.FAMILIES]
CASES += [
    oracle.case(f, {"zero_inflation": 0.3})
    for f in ("poisson", "truncated_nbinom2", "gamma", "beta", "lognormal", "tweedie")
]


@pytest.fixture
def v(monkeypatch):
    """Fixes where in its step a discrete outcome falls, so that the residual has one right value."""
    monkeypatch.setattr(keys.Keys, "uniforms", lambda self, purpose: np.full(len(self.records(purpose)), 0.3))
    return 0.3


def log_tails(model, y, eta, n, v):
    with np.errstate(all="ignore"):
        if model.family in ("gaussian", "gamma", "beta", "lognormal") and not model.zero_inflation:
            d = oracle.distribution(model, eta, n)
            return d.logcdf(y), d.logsf(y)
        below, at, above = oracle.steps(model, y, eta, n)
        return np.log(below + v * at), np.log(above + (1 - v) * at)


def score(lower, upper):
    return special.ndtri_exp(lower) if lower < upper else -special.ndtri_exp(upper)


def on_grid(model, data, target, v, axis):
    """Mean, variance and quantile residual of each record, with u on the product of this grid."""
    block = model.random[0]
    u = np.array(list(itertools.product(axis, repeat=len(block.sd))))
    eta = data["eta"][:, None] + oracle.design(block, data) @ np.linalg.cholesky(oracle.covariance(block)) @ u.T
    with np.errstate(all="ignore"):
        own = np.nan_to_num(
            oracle.log_density(model, data["y"][:, None], eta, data["n"][:, None]), nan=-1e200, neginf=-1e200
        )
    out, zero = [], model.zero_inflation or 0
    for i, (y, n) in enumerate(zip(data["y"], data["n"], strict=True)):
        others = {"marginal": data["t"] < 0, "loo": data["t"] != data["t"][i], "sequential": data["t"] < data["t"][i]}[
            target
        ]
        log_weight = special.log_softmax(
            own[others & (data["g"] == data["g"][i])].sum(axis=0) - (u * u).sum(axis=1) / 2
        )
        near = np.maximum(log_weight, log_weight + own[i] - (log_weight + own[i]).max()) > -70
        log_weight, x, scale = log_weight[near], eta[i, near], n if model.trials else 1
        mean, variance = oracle.distribution(model, x, n).stats()
        first = (1 - zero) * np.exp(log_weight) @ mean
        second = np.exp(log_weight) @ ((1 - zero) * (variance + (mean - first) ** 2) + zero * first**2)
        tails = (special.logsumexp(log_weight + tail) for tail in log_tails(model, y, x, n, v))
        out.append((first / scale, second / scale**2, score(*tails)))
    return np.transpose(out)


def assert_matches(model, data, targets, v, axis):
    model = model.replace(order="t")
    table = fr.residuals(data, model, targets, KINDS)
    for target in targets:
        mean, variance, z = on_grid(model, data, target, v, axis)
        assert_allclose(table[f"{target}_mean"], mean, rtol=1e-5, atol=1e-9, err_msg=target)
        assert_allclose(table[f"{target}_variance"], variance, rtol=2e-5, err_msg=target)
        assert_allclose(table[f"{target}_quantile_resid"], z, atol=5e-4, rtol=0, err_msg=target)


@pytest.mark.parametrize(("family", "keys"), [*CASES, oracle.case("genpois", {"phi": 0.6})])
def test_quantiles_at_a_known_mean(family, keys, v):
    model = oracle.model_of(family, 1.5, **keys)
    data = oracle.simulated(
        model, [3] * 60, slope=2.5 if family in (*oracle.COMMON, "nbinom1", "gamma", "betabinomial") else 1.0
    )
    if family == "beta":
        data["y"] = np.where(data["y"] > 0, np.clip(data["y"], 1e-12, 1 - 1e-12), 0 if keys else 1e-12)
    if keys.get("phi", 1) < 1:  # the typical mean would make large counts impossible
        data["eta"] = np.log(data["y"] + np.abs(data["w"]))
    want = np.array([score(*log_tails(model, *row, v)) for row in zip(data["y"], data["eta"], data["n"], strict=True)])
    got = oracle.column(fr.residuals(data, model, "typical", "quantile"), "typical_quantile_resid")
    assert np.isfinite(got).all()
    assert_allclose(got[np.abs(want) < 35], want[np.abs(want) < 35], atol=1e-4, rtol=0)


@pytest.mark.parametrize("mean", [0.01, 3.7, 40, 2500, 1e4, 1e9])
def test_quantiles_of_small_and_huge_counts(mean, v):
    spread = np.array([-4, -2, -0.3, -0.001, 0, 0.01, 1, 4])
    for model, n in [
        (oracle.model_of("poisson"), 1),
        (oracle.model_of("nbinom2", theta=5 * mean), 1),
        (oracle.model_of("nbinom2", theta=0.02), 1),
        (oracle.model_of("binomial"), np.ceil(3 * mean)),
    ]:
        eta = special.logit(mean / n) if model.trials else np.log(mean)
        y = np.unique(
            np.clip(np.round(mean + spread * oracle.distribution(model, eta, n).std()), 0, n if model.trials else None)
        )
        got = fr.residuals({"y": y, "eta": y * 0 + eta, "n": y * 0 + n, "g": y}, model, "typical", "quantile")
        assert_allclose(got["typical_quantile_resid"], [score(*log_tails(model, k, eta, n, v)) for k in y], atol=1e-4)


def test_worked_steps_and_far_tails(v):
    def z(family, y, eta, n=1, **keys):
        data = {"y": [y], "eta": [eta], "n": [n], "g": [1]}
        return fr.residuals(data, oracle.model_of(family, **keys), "typical", "quantile")["typical_quantile_resid"][
            0
        ].as_py()

    assert stats.norm.cdf(z("binomial", 3, special.logit(0.2), 10)) == pytest.approx(
        0.7 * 0.67779953 + 0.3 * 0.87912612
    )
    assert 41.462819 < z("poisson", 200, 0.0) < 41.590454
    assert z("poisson", 0, np.log(1e6)) == pytest.approx(special.ndtri_exp(np.log(v) - 1e6))
    assert z("binomial", 1, -800.0) == pytest.approx(-special.ndtri_exp(np.log(1 - v) - 800))
    assert z("gaussian", 700.0, 0.0) == pytest.approx(1000)
    tail = mp.log(mp.gammainc(3, 3e4, regularized=True))
    assert z("gamma", 1e4, 0.0) == pytest.approx(-special.ndtri_exp(float(tail)))


def test_structural_zeros_lie_below_a_count_far_under_its_mean(v):
    model = oracle.model_of("poisson", 0.05, zero_inflation=0.3)
    data = {"g": [1, 2, 3, 4], "y": [1.0] * 4, "eta": np.log([40, 150, 1000, 5000])}
    table = fr.residuals(data, model, ["typical", "sequential"], "quantile")
    for target in ("typical", "sequential"):
        assert_allclose(table[f"{target}_quantile_resid"], stats.norm.ppf(0.3), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys", "outcomes"),
    [
        *(
            ("tweedie", {"phi": phi, "power": power}, [0, 1e-6, 0.05, 1, 3, 80])
            for phi in (0.01, 30)
            for power in (1.02, 1.5, 1.97)
        ),
        *(("t", {"df": df}, [-1e6, -30, 0, 0.01, 2, 1e3]) for df in (0.3, 1, 40, 1e9)),
        *(("lognormal", {"sigma": sigma}, [1e-9, 0.05, 1, 1.1, 1e3]) for sigma in (0.01, 100)),
        *(("genpois", {"phi": phi}, [0, 1, 2, 55, 400]) for phi in (1, 1.001, 40)),
        *(("ordbeta", {"precision": precision}, [0, 1e-9, 0.3, 0.999, 1]) for precision in (0.1, 5e3)),
        ("truncated_poisson", {}, [1, 2, 3, 7, 55, 400]),
        *(("truncated_nbinom2", {"theta": theta}, [1, 2, 3, 55, 400]) for theta in (0.001, 50)),
        *(("truncated_nbinom1", {"alpha": alpha}, [1, 2, 3, 55, 400]) for alpha in (0.01, 200)),
        ("gamma", {"zero_inflation": 0.3, "shape": 500}, [0, 1e-3, 1, 50]),
    ],
)
def test_both_tails_at_extreme_parameters(family, keys, outcomes, v):
    model = oracle.model_of(family, **keys)
    y, eta = np.array(list(itertools.product(outcomes, [-12, -3, 0, 1, 4, 6]))).T
    want = np.array([score(*log_tails(model, *row, 1, v)) for row in zip(y, eta, strict=True)])
    got = fr.residuals({"y": y, "eta": eta, "g": y}, model, "typical", "quantile")["typical_quantile_resid"].to_numpy()
    near = np.abs(want) < 35  # SciPy underflows beyond
    assert_allclose(got[near], want[near], atol=1e-4, rtol=0)
    assert (got[~near] * np.sign(want[~near]) > 34.9).all()


ALL = ["marginal", "loo", "sequential"]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("poisson", {}),
        ("poisson", {"sd": 2.0}),
        ("gaussian", {}),
        *(
            pytest.param(*case.values, marks=pytest.mark.slow)
            for case in CASES
            if case.values[1] or case.values[0] not in ("poisson", "gaussian")
        ),
        pytest.param("binomial", {"trials": None, "sd": 4.0}, marks=pytest.mark.slow),
    ],
)
def test_one_term(family, keys, v):
    model = oracle.model_of(family, **keys)
    targets = ALL if family in ("poisson", "gaussian", "binomial") else ALL[1:]
    assert_matches(model, oracle.simulated(model, [1, 2, 7, 40], seed=3), targets, v, np.linspace(-11, 13, 2401))


@pytest.mark.slow
def test_counts_that_become_impossible_at_a_small_mean(v):
    model = oracle.model_of("genpois", phi=0.6, order="t")
    data = oracle.simulated(model, [1, 2, 12], seed=3)
    table = fr.residuals(data, model, ALL[1:], KINDS)
    for target in ALL[1:]:
        mean, variance, z = on_grid(model, data, target, v, np.linspace(-7, 7, 1401))
        assert_allclose([table[f"{target}_mean"], table[f"{target}_variance"]], [mean, variance], rtol=2e-3)
        assert_allclose(table[f"{target}_quantile_resid"], z, atol=1e-3, rtol=0)


def test_large_counts_from_a_badly_fitting_model(v):
    data = oracle.simulated(oracle.model_of("nbinom2", theta=60), [1, 2, 9], centre=7)
    assert_matches(oracle.model_of("poisson"), data, ALL, v, np.linspace(-7, 9, 16001))


def test_a_long_cluster_that_drifts(v):
    model = oracle.model_of("poisson")
    data = oracle.simulated(model, [300], centre=2)
    data["eta"] = data["eta"] + np.linspace(-1, 1, 300)
    assert_matches(model, data, ALL[1:], v, np.linspace(-7, 9, 4001))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "terms", "nodes"), [("poisson", 2, 161), ("gaussian", 2, 121), ("binomial", 3, 41)])
def test_correlated_terms(family, terms, nodes, v):
    model = oracle.model_of(family, (0.8, 0.5, 0.4)[:terms], ("1", "x", "w")[:terms], [0.4, -0.2, 0.3][: 2 * terms - 3])
    data = oracle.simulated(model, [1, 6], seed=2, centre=1)
    assert_matches(model, data, ALL[1:], v, np.linspace(-8, 9, nodes) if terms == 2 else np.linspace(-6.5, 6.5, nodes))


def test_a_far_outlier_in_a_new_cluster(v):
    # With so large a count the CDF is a step in u, and the residual is the u at which the mean equals the count.
    data = {"y": [1e12, 1e12], "eta": [0.0, 0.0], "g": [1, 1], "t": [0, 1]}
    got = fr.residuals(data, oracle.model_of("poisson", 0.1, order="t"), ["marginal", "sequential"], "quantile")
    want = optimize.brentq(lambda u: np.exp(0.1 * u) - 1e12, 0, 500)
    assert_allclose(got["marginal_quantile_resid"], want, atol=1e-3)
    assert_allclose(got["sequential_quantile_resid"], [want, 0], atol=1e-2)


def test_an_integral_that_cannot_be_done_fails_its_group(monkeypatch):
    monkeypatch.setattr(integrate, "NODES", {1: (48, 48, 48)})
    model = oracle.model_of("binomial", 25.0, trials=None)
    with pytest.warns(fr.FailedGroupsWarning, match="inexact"):
        got = fr.residuals(oracle.simulated(model, [3] * 3), model, "loo", KINDS)
    assert got["loo_mean"].null_count == 9


def test_order_follows_the_column_and_is_random_without_one():
    model = oracle.model_of("gaussian")
    data = oracle.simulated(model, [4] * 300)

    def first(model, data, **options):
        got = oracle.column(fr.residuals(data, model, "sequential", KINDS, **options), "sequential_mean")
        return np.flatnonzero(got == data["eta"]) % 4

    assert set(first(model.replace(order="t"), data | {"t": -data["t"]})) == {3}
    assert set(first(model.replace(order="t"), data | {"t": data["t"] % 4 // 2})) == {0, 1}
    assert stats.chisquare(np.bincount(first(model, data))).pvalue > 0.001
    assert (first(model, data) == first(model, data)).all() and (first(model, data) != first(model, data, seed=1)).any()


@pytest.mark.parametrize(
    ("keys", "target", "kind", "message"),
    [
        ({"weights": "n"}, "typical", "quantile", "no distribution"),
        ({"random": [fr.RandomEffect("g", sd=1), fr.RandomEffect("h", sd=1)]}, "loo", "mean", "one grouping factor"),
        ({"sd": [1] * 4, "terms": ["1", "x", "w", "n"]}, "sequential", "mean", "at most 3"),
        ({"link": "identity"}, "sequential", "mean", "no sequential expectation"),
        ({"order": "word"}, "sequential", "mean", "order is unknown"),
    ],
)
def test_refused(keys, target, kind, message):
    data = oracle.simulated(oracle.model_of("poisson"), [2]) | {"word": ["week 2", "week 10"]}
    with pytest.raises(fr.FastresidError, match=message):
        fr.residuals(data, oracle.model_of("poisson", **keys), target, kind)


def test_a_quantile_alone_is_accurate_on_its_coarser_grid(v):
    # The first record's step is narrow, and the later counts drag the grid's fine part far from it.
    model = oracle.model_of("poisson", 1.0, order="t")
    data = oracle.simulated(oracle.model_of("nbinom2", 2.0, theta=0.5), [1, 2, 3, 5, 10, 30] * 25, centre=3)
    got = oracle.column(fr.residuals(data, model, "sequential", "quantile"), "sequential_quantile_resid")
    first = (np.diff(data["g"], prepend=-1) > 0) & (data["y"] < 300)
    want = on_grid(model, {name: x[first] for name, x in data.items()}, "sequential", v, np.linspace(-9, 11, 2001))[2]
    assert_allclose(got[first], want, atol=5e-4, rtol=0)
