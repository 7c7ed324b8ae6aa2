"""Conditional modes, checked against the gradient of SciPy's log densities."""

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import fastresid as fr
from fastresid.engine.device import runtime

SIZES = [1, 2, 40, 9, 17, 8, 3, 25, 16, 30]


def assert_stationary(model, data, tolerance=1e-6):
    """At the modes, b = G Z' score, which also holds for a singular G."""
    table = fr.summarize(data, model, "conditional", per_cluster=True).to_pandas()
    assert set(table["status"]) == {"ok"}
    eta, found = data["eta"], []
    for block in model.random:
        rows = table[table["grouping"] == block.cluster].sort_values(block.cluster)
        codes = np.unique(data[block.cluster], return_inverse=True)[1]
        b = rows[["mode_intercept" if term == "1" else f"mode_{term}" for term in block.terms]].to_numpy()
        eta = eta + (oracle.design(block, data) * b[codes]).sum(axis=1)
        found.append((block, codes, b))
    h = 1e-5
    score = np.subtract(*(oracle.log_density(model, data["y"], eta + d, data["n"]) for d in (h, -h))) / (2 * h)
    for block, codes, b in found:
        sums = np.column_stack([np.bincount(codes, z * score) for z in oracle.design(block, data).T])
        assert_allclose(b, sums @ oracle.covariance(block), atol=tolerance)


@pytest.mark.parametrize("family", oracle.EVERY)
def test_every_family(family):
    model = oracle.model_of(family)
    assert_stationary(model, oracle.simulated(model, SIZES))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys", "centre"),
    [
        ("poisson", {"zero_inflation": 0.3}, 1.5),
        ("binomial", {"link": "probit", "sd": 3.0}, 0),
        ("poisson", {"link": "sqrt"}, 5),
        ("gamma", {"link": "inverse", "sd": 0.3}, 3),
    ],
)
def test_other_links_and_zero_inflation(family, keys, centre):
    model = oracle.model_of(family, **keys)
    assert_stationary(model, oracle.simulated(model, SIZES, centre=centre))


@pytest.mark.parametrize(("sd", "correlation"), [((0.8, 0.5), -0.4), ((1, 1), 1.0), ((0.7, 0), 0.0)])
def test_slopes_and_singular_covariances(sd, correlation):
    model = oracle.model_of("poisson", sd, ("1", "x"), correlation)
    assert_stationary(model, oracle.simulated(model, SIZES), 1e-5)


@pytest.mark.parametrize("nested", [False, True])
def test_two_factors_on_shuffled_rows(nested):
    model = oracle.model_of("poisson", random=[fr.RandomEffect("g", sd=0.8), fr.RandomEffect("h", sd=1.5)])
    data = oracle.simulated(model, SIZES * 3)
    data["h"] = data["g"] % 4 if nested else data["h"]
    order = np.random.default_rng(1).permutation(len(data["g"]))
    assert_stationary(model, {name: values[order] for name, values in data.items()}, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys"), [("gamma", {}), ("betabinomial", {}), ("nbinom2", {"terms": ("1", "x"), "sd": (0.8, 0.5)})]
)
def test_full_blocks_start_in_float32_and_end_as_exactly(family, keys, monkeypatch):
    model = oracle.model_of(family, **keys)
    data = oracle.simulated(model, SIZES)
    want = fr.residuals(data, model, "conditional", "mean")["conditional_mean"]
    monkeypatch.setattr(runtime, "CPU_BLOCK", 4096)
    assert_stationary(model, data, 1e-5)
    assert_allclose(fr.residuals(data, model, "conditional", "mean")["conditional_mean"], want, rtol=1e-9)


def test_gaussian_slopes_that_the_data_barely_tell_apart():
    model = fr.GLMM("gaussian", "y", "eta", fr.RandomEffect("g", ["1", "x"], [1, 1]), sigma=1e-6)
    got = fr.residuals({"g": [1], "x": [1], "y": [2], "eta": [0]}, model, "conditional", "pearson").column(-1)
    assert got[0].as_py() == pytest.approx(2e-6 / (2 + 1e-12), abs=1e-8)
    beyond_float64 = fr.summarize(
        {"g": [1], "x": [0.7], "y": [1.3], "eta": [0]}, model.replace(sigma=1e-9), "conditional"
    )
    assert beyond_float64["status"][0].as_py() != "ok" or beyond_float64["pearson_chi2"][0].as_py() < 1e-6


def test_units_larger_than_a_block(monkeypatch):
    monkeypatch.setattr(runtime, "CPU_BLOCK", 256)
    monkeypatch.setattr(runtime, "GPU_BLOCK", 256)
    model = oracle.model_of("poisson")
    assert_stationary(model, oracle.simulated(model, [30, 700, 20, 20]), 1e-5)


@pytest.mark.parametrize(("y", "eta", "sd"), [(1e9, 0, 1), (0, 60, 2), (5, -250, 10), (1e15, 3, 0.01), (3, 650, 30)])
@pytest.mark.parametrize("block", [256, runtime.CPU_BLOCK])
def test_counts_far_from_the_start(y, eta, sd, block, monkeypatch):
    monkeypatch.setattr(runtime, "CPU_BLOCK", block)
    data = {"g": [0] * 20, "y": [y] * 20, "eta": [eta] * 20}
    got = fr.summarize(data, oracle.model_of("poisson", sd), "conditional", per_cluster=True)["mode_intercept"][0]
    want = optimize.brentq(lambda b: 20 * (y - np.exp(eta + b)) - b / sd**2, -700, 50 - eta, xtol=1e-13, maxiter=500)
    assert got.as_py() == pytest.approx(want, abs=1e-8)


def test_a_start_with_an_invalid_mean_heals():
    model = oracle.model_of("gamma", 1.0, link="inverse")
    data = oracle.simulated(model.replace(random=[]), SIZES, centre=2, slope=0.2)
    assert_stationary(model, data | {"eta": data["eta"] - 2.1}, 1e-5)


def test_a_cluster_without_a_mode_fails_its_group_alone():
    # All counts are zero under the identity link, so the likelihood climbs to the edge of the valid means.
    data = {"rep": [1] * 20 + [2] * 20, "g": [7] * 40, "y": [0] * 20 + [2] * 20, "eta": [1.0] * 40}
    model = oracle.model_of("poisson", link="identity")
    with pytest.warns(fr.FailedGroupsWarning, match="rep=1: modes did not converge.*g=7"):
        table = fr.residuals(data, model, "conditional", "mean", by="rep")
    assert table["conditional_mean"].is_null().to_pylist() == [True] * 20 + [False] * 20


def test_supplied_modes_are_used_and_doubted():
    model = oracle.model_of("poisson")
    data = oracle.simulated(model, SIZES)
    solved = fr.summarize(data, model, "conditional", per_cluster=True)
    data["b"] = oracle.column(solved, "mode_intercept")[data["g"]]
    supplied = model.replace(random=[fr.RandomEffect("g", sd=0.8, modes="b")])
    again = fr.summarize(data, supplied, "conditional", per_cluster=True)
    assert_allclose(again["mode_sd_intercept"], solved["mode_sd_intercept"], rtol=1e-12)

    data["b"] = data["b"] + (data["g"] == 2)
    with pytest.warns(fr.FastresidWarning, match="g=2.*far from stationary"):
        assert_allclose(
            fr.residuals(data, supplied, "conditional")["conditional_mean"], np.exp(data["eta"] + data["b"])
        )
    with pytest.raises(fr.FastresidError, match="constant within a cluster"):
        fr.residuals(data | {"b": data["x"]}, supplied, "conditional")


def test_blocks_on_the_same_clusters_are_one_uncorrelated_factor():
    joint = oracle.model_of("poisson", (0.8, 0.5), ("1", "x"))
    apart = joint.replace(random=[fr.RandomEffect("g", sd=0.8), fr.RandomEffect("g", ["x"], sd=0.5)])
    data = oracle.simulated(joint, SIZES)
    assert_allclose(*(fr.residuals(data, m, "conditional")["conditional_mean"] for m in (joint, apart)), rtol=1e-10)
