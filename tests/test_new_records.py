"""Means and variances of records that have no outcome, against closed forms and dense grids."""

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import fastresid as fr
from fastresid.engine import stream

MOMENTS = ["mean", "variance"]
POISSON = oracle.model_of("poisson")
NEW = {"g": [1, 1, 2], "eta": [0.0, 1.0, -1.0]}


def with_gaps(model, sizes=(6, 3, 2, 40)):
    """The third cluster has no outcome at all, and the others lack some. The rows are shuffled."""
    data = oracle.simulated(model, sizes)
    data["y"][(data["g"] == 2) | (data["t"] % 4 == 1)] = np.nan
    order = np.random.default_rng(0).permutation(len(data["y"]))
    return {name: values[order] for name, values in data.items()}


@pytest.mark.parametrize("outcome", [{}, {"y": [None, None, None]}, {"y": [2, np.nan, 0]}])
def test_typical_and_marginal_need_no_outcome(outcome):
    got = fr.residuals(NEW | outcome, POISSON, ["typical", "marginal"], MOMENTS)
    typical = np.exp(NEW["eta"])
    effect = stats.lognorm(0.8, scale=typical)
    assert_allclose([got["typical_mean"], got["typical_variance"]], [typical, typical])
    assert_allclose([got["marginal_mean"], got["marginal_variance"]], [effect.mean(), effect.mean() + effect.var()])
    assert ("y" in got.column_names) == bool(outcome)


def test_with_residuals_a_record_without_outcome_is_missing():
    data, model = {"y": [1, None, 3], "eta": [1.0, 2.0, 2.0]}, fr.GLMM("gaussian", "y", "eta", sigma=1)
    assert fr.residuals(data, model, "typical")["typical_response_resid"].to_pylist() == [0, None, 1]
    assert fr.summarize(data, model, "typical").select(["n_records", "n_missing"]).to_pylist() == [
        {"n_records": 2, "n_missing": 1}
    ]
    assert fr.residuals(data, model, "typical", "mean")["typical_mean"].to_pylist() == [1, 2, 2]


@pytest.mark.parametrize(
    "family", ["poisson", "gaussian", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gamma", "beta"))]
)
def test_appended_records_are_predicted_from_their_clusters(family):
    model = oracle.model_of(family, order="t")
    data, targets = with_gaps(model), ["conditional", "loo", "sequential"]
    got, seen = fr.residuals(data, model, targets, MOMENTS), ~np.isnan(data["y"])
    alone = fr.residuals({name: values[seen] for name, values in data.items()}, model, targets, MOMENTS)
    for name in alone.column_names[3:]:
        assert_allclose(oracle.column(got, name)[seen], alone[name], rtol=1e-9)
    grid = np.linspace(-8, 8, 4001)
    for i in np.flatnonzero(~seen):
        row, given = got.slice(i, 1).to_pylist()[0], seen & (data["g"] == data["g"][i])

        def log_posterior(b, given=given):
            own = oracle.log_density(model, data["y"][given, None], data["eta"][given, None] + b)
            return own.sum(axis=0) + stats.norm.logpdf(b, scale=0.8)

        weights, at = special.softmax(log_posterior(grid)), oracle.distribution(model, data["eta"][i] + grid)
        mean = weights @ at.mean()
        variance = weights @ (at.var() + (at.mean() - mean) ** 2)
        assert_allclose([row["loo_mean"], row["loo_variance"]], [mean, variance], rtol=1e-6)
        assert row["sequential_mean"] is None
        if given.any():
            mode = optimize.minimize_scalar(lambda b: -log_posterior(b)[0], (-1, 1)).x
            moments = oracle.distribution(model, data["eta"][i] + mode).stats()
            assert_allclose([row["conditional_mean"], row["conditional_variance"]], moments, atol=1e-6)
        else:
            assert row["conditional_mean"] is row["conditional_variance"] is None


@pytest.mark.slow
def test_crossed_factors_with_a_slope():
    random = [fr.RandomEffect("g", ["1", "x"], [0.8, 0.5], [0.3]), fr.RandomEffect("h", sd=0.4)]
    model = oracle.model_of("gaussian", random=random)
    data = with_gaps(model)
    seen, covariance = ~np.isnan(data["y"]), 0
    for block in random:
        z, labels = oracle.design(block, data), data[block.cluster]
        covariance += z @ oracle.covariance(block) @ z.T * (labels[:, None] == labels)
    total = covariance[np.ix_(seen, seen)] + 0.7**2 * np.eye(seen.sum())
    blup = data["eta"] + covariance[:, seen] @ np.linalg.solve(total, (data["y"] - data["eta"])[seen])
    got = oracle.column(fr.residuals(data, model, "conditional", "mean"), "conditional_mean")
    assert_allclose(got, np.where(data["g"] == 2, np.nan, blup), atol=1e-7)


def test_batches_and_groups_change_nothing(monkeypatch):
    data = oracle.simulated(POISSON, [5] * 120)
    data["y"][(data["t"] % 5 == 4) | (data["g"] // 60 == 1)] = np.nan
    data["rep"] = data["g"] // 100
    arguments = (data, POISSON, ["conditional", "marginal", "loo"], MOMENTS)
    whole = fr.residuals(*arguments, by="rep")
    monkeypatch.setattr(stream, "BATCH", 128)
    cut = fr.residuals(*arguments, by="rep")
    assert whole["conditional_mean"].null_count == 300
    for name in whole.column_names:
        assert_allclose(oracle.column(cut, name), oracle.column(whole, name), rtol=1e-9)
    with pytest.warns(fr.FailedGroupsWarning, match="1 group:\n  rep=1"):
        fr.residuals(data, POISSON, "conditional", MOMENTS, by="rep")


def test_supplied_modes_need_no_outcome():
    model = POISSON.replace(random=[fr.RandomEffect("g", sd=0.8, modes="b")])
    got = fr.residuals(NEW | {"b": [0.5, 0.5, -2.0]}, model, "conditional", MOMENTS)
    assert_allclose(got["conditional_mean"], np.exp([0.5, 1.5, -3]))
    with pytest.raises(fr.FastresidError, match="constant within a cluster"):
        fr.residuals(NEW | {"b": [0.5, 0.0, -2.0], "y": [2, None, 0]}, model, "conditional", MOMENTS)


def test_new_records_need_not_have_every_level():
    fixed = {"arm[b]": 1.0, "arm[c]": 2.0}

    def mean(arms, fixed):
        return fr.residuals({"arm": arms}, fr.GLMM("poisson", "y", fixed), "typical", MOMENTS)["typical_mean"]

    assert_allclose(mean(["c"], fixed), np.exp([2]))
    assert_allclose(mean(["a", "c"], fixed | {"arm[a]": 0}), np.exp([0, 2]))
    with pytest.raises(fr.FastresidError, match=r"give arm\[a\] a coefficient of 0"):
        mean(["a", "c"], fixed)


def test_refusals():
    with pytest.raises(fr.FastresidError, match=r"No column 'y'.*only for the kinds mean and variance"):
        fr.residuals(NEW, POISSON, "marginal")
    for target in ("conditional", "loo", "sequential"):
        with pytest.raises(fr.FastresidError, match=f"The {target} target needs observed outcomes"):
            fr.residuals(NEW, POISSON, target, "mean")
    with pytest.raises(fr.FastresidError, match="has -1 in row 0"):
        fr.residuals(NEW | {"y": [-1, None, 0]}, POISSON, "typical", "mean")
