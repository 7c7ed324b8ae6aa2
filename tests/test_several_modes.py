"""Posteriors with several modes, against dense grids of SciPy's densities."""

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from test_predictive import assert_matches, v  # noqa: F401

import fastresid as fr
from fastresid.engine.device import runtime


def zeros(count, eta):
    return {
        "g": np.ones(count),
        "y": np.zeros(count),
        "eta": np.full(count, eta),
        "t": np.arange(count),
        "n": np.ones(count),
    }


def modes(data, model, term="intercept"):
    table = fr.summarize(data, model, "conditional", per_cluster=True)
    assert set(table["status"].to_pylist()) == {"ok"}
    return oracle.column(table, f"mode_{term}")


def log_likelihoods(model, data, shifts):
    """Of each cluster, for a column of shifts in the predictor at a time."""
    with np.errstate(all="ignore"):
        own = oracle.log_density(model, data["y"][:, None], data["eta"][:, None] + shifts, data["n"][:, None])
    return np.add.reduceat(
        np.nan_to_num(own, nan=-1e200, neginf=-1e200), np.flatnonzero(np.diff(data["g"], prepend=-1))
    )


def test_ten_zeros_take_the_highest_mode():
    model = oracle.model_of("poisson", 1.5, zero_inflation=0.1)
    assert modes(zeros(10, 3.0), model)[0] == pytest.approx(-4.48, abs=5e-3)
    assert_allclose(fr.residuals(zeros(10, 3.0), model, "conditional")["conditional_mean"], 0.204, atol=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sd", "keys", "truth"),
    [
        ("lognormal", 1.5, {"sigma": 0.5}, {}),
        ("lognormal", 2.0, {"sigma": 0.5}, {"sigma": 5.0}),
        ("lognormal", 0.3, {"sigma": 0.3}, {"sd": 1.5, "sigma": 1.0}),
        ("t", 3.0, {"sigma": 0.5, "df": 1}, {}),
    ],
)
def test_heavy_tails_and_records_with_two_peaks(family, sd, keys, truth):
    model = oracle.model_of(family, sd, **keys)
    data = oracle.simulated(oracle.model_of(family, **{"sd": sd} | keys | truth), [1, 2, 3, 6] * 400, centre=1, slope=1)
    b, grid = modes(data, model), np.linspace(-9, 9, 901)
    ours = log_likelihoods(model, data, b[data["g"], None])[:, 0] - b**2 / (2 * sd**2)
    assert (ours > (log_likelihoods(model, data, grid) - grid**2 / (2 * sd**2)).max(axis=1) - 1e-6).all()


@pytest.mark.slow
def test_a_beta_binomial_cluster_takes_the_highest_mode():
    model = oracle.model_of("betabinomial", 1.0, precision=10)
    data = {"g": [1] * 4, "eta": [-0.89, 3.99, -0.12, -0.21], "y": [9, 0, 6, 7], "n": [50] * 4}
    data, grid = {name: np.array(values) for name, values in data.items()}, np.linspace(-5, 0, 5001)
    want = grid[np.argmax(log_likelihoods(model, data, grid)[0] - grid**2 / 2)]
    assert modes(data, model)[0] == pytest.approx(want, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sd", "keys", "truth", "centre", "block"),
    [
        ("poisson", 1.5, {"zero_inflation": 0.1}, {}, 3, runtime.CPU_BLOCK),
        ("poisson", 0.5, {"zero_inflation": 0.001}, {"zero_inflation": 0.8}, 2.5, runtime.CPU_BLOCK),
        ("poisson", 0.8, {"zero_inflation": 0.03}, {"zero_inflation": 0.8}, 2.5, 4096),  # starts in float32
        ("poisson", 1.5, {"link": "sqrt"}, {}, 1, runtime.CPU_BLOCK),
    ],
)
def test_no_point_of_a_grid_is_higher(family, sd, keys, truth, centre, block, monkeypatch):
    monkeypatch.setattr(runtime, "CPU_BLOCK", block)
    model, grid = oracle.model_of(family, sd, **keys), np.linspace(-10, 6, 321)
    data = oracle.simulated(model.replace(**truth), [1, 2, 3, 4, 10] * 150, centre=centre, slope=1.5)
    heights, b = log_likelihoods(model, data, grid) - (grid / sd) ** 2 / 2, modes(data, model)
    peaks = (heights[:, 1:-1] > heights[:, 2:]) & (heights[:, 1:-1] > heights[:, :-2])
    assert np.sum(peaks.sum(axis=1) > 1) >= 5
    ours = log_likelihoods(model, data, b[data["g"], None])[:, 0] - (b / sd) ** 2 / 2
    assert np.all(ours > heights.max(axis=1) - 1e-9)


@pytest.mark.slow
def test_with_a_random_slope():
    model = oracle.model_of("poisson", (1.0, 1.0), ("1", "x"), zero_inflation=0.1)
    data = oracle.simulated(model.replace(zero_inflation=0.6), [1, 2, 3, 6] * 25, centre=2.5)
    grid = np.reshape(np.meshgrid(*[np.linspace(-6, 6, 61)] * 2), (2, -1))
    best = (log_likelihoods(model, data, grid[0] + data["x"][:, None] * grid[1]) - (grid**2).sum(0) / 2).max(axis=1)
    a, b = modes(data, model), modes(data, model, "x")
    ours = log_likelihoods(model, data, (a[data["g"]] + data["x"] * b[data["g"]])[:, None])[:, 0] - (a * a + b * b) / 2
    assert np.all(ours > best - 1e-9)


@pytest.mark.slow
def test_with_crossed_factors():
    # With the other factor's effects held near zero, the cluster of zeros is the one of ten above.
    random = [fr.RandomEffect("g", sd=1.5), fr.RandomEffect("h", sd=1e-3)]
    data = {"g": np.arange(30) // 10, "h": np.arange(30) % 7, "y": np.repeat([20, 0, 20], 10), "eta": np.full(30, 3)}
    found = modes(data, oracle.model_of("poisson", random=random, zero_inflation=0.1))
    assert_allclose(found[:3], [0, -4.48, 0], atol=1e-2)


@pytest.mark.slow
def test_integrals_cover_a_far_mode(v):  # noqa: F811
    model = oracle.model_of("poisson", 0.3, zero_inflation=0.05)
    assert fr.residuals(zeros(100, 4.0), model, "loo", "mean")["loo_mean"][-1].as_py() == pytest.approx(0.534, abs=5e-4)
    assert_matches(model, zeros(100, 4.0), ["loo", "sequential"], v, np.linspace(-22, 9, 1001))


@pytest.mark.slow
def test_a_mode_that_only_the_earlier_records_have(v):  # noqa: F811
    data = zeros(110, 4.0)
    data["y"][-1] = 55
    model = oracle.model_of("poisson", 0.3, zero_inflation=0.05)
    assert_matches(model, data, ["loo", "sequential"], v, np.linspace(-22, 9, 1001))
