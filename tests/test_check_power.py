"""Each planted fault is found by its own check, comes first among the leads, and has about its true size."""

import numpy as np
import oracle
import pandas as pd
import pytest
from scipy import special, stats
from test_check import CROSSED, POISSON, by_name, rejection, replicates

import fastresid as fr


def planted(shift=lambda data, rng: 0, draw=lambda data, rng, mean: rng.poisson(mean), effects=None):
    rng, data = np.random.default_rng(5), oracle.simulated(POISSON, [10] * 300, centre=1)
    data |= {"arm": np.where(data["h"] < 3, "a", "b"), "east": data["g"] % 20, "north": data["g"] // 20}
    b = rng.normal(size=300) if effects is None else effects(rng)
    return data | {"y": draw(data, rng, np.exp(data["eta"] + b[data["g"]] + shift(data, rng)))}


def in_time(data, rng):
    noise = rng.normal(0, 0.2, len(data["t"]) + 3)
    return noise[3:] + noise[2:-1] + noise[1:-2] + noise[:-3]


def gamma_mixture(theta):
    return lambda data, rng, mean: rng.poisson(mean * rng.gamma(theta(data), 1 / theta(data), len(mean)))


# For each check: its fault, and the range that its effect must lie in.
FAULTS = {
    "dispersion": ({"draw": gamma_mixture(lambda data: 10)}, 1.4, 2.4),
    "zeros": ({"draw": lambda data, rng, mean: rng.poisson(mean) * (rng.random(len(mean)) > 0.05)}, 1.05, 1.4),
    "trend": ({"shift": lambda data, rng: 0.07 * data["x"] ** 2}, 0.07, 0.14),  # the sd of 0.07 x² is 0.1
    "trend:arm": ({"shift": lambda data, rng: 0.2 * (data["h"] < 3)}, 0.07, 0.13),
    "slope:w": ({"shift": lambda data, rng: rng.normal(0, 0.15, 300)[data["g"]] * data["w"]}, 0.11, 0.2),
    "slope:arm": ({"shift": lambda data, rng: rng.normal(0, 0.25, 600)[2 * data["g"] + (data["h"] < 3)]}, 0.18, 0.33),
    "effects": ({"effects": lambda rng: rng.choice([-0.9, 0.9], 300) + rng.normal(0, 0.4, 300)}, 0.05, 0.4),
    "cluster_extremes": ({"effects": lambda rng: np.r_[0, 0, 0, 0, 6, rng.normal(size=295)]}, 4, 8),
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_found_by_its_check(name):
    fault, low, high = FAULTS[name]
    row = by_name(fr.check(planted(**fault), POISSON, covariates=["w", "arm"], draws=99))[name]
    assert row["p_value"] < 0.01 and (row["lead"], row["direction"]) == (1, "high") and low < row["effect"] < high, row
    assert row["detail"] == {"cluster_extremes": "g=4", "slope:w": "by g", "slope:arm": "by g"}.get(name)


def test_correlation_in_time():
    row = by_name(fr.check(planted(in_time), POISSON.replace(order="t"), draws=99))["serial"]
    assert row["p_value"] < 1e-4 and row["direction"] == "high" and 0.05 < row["effect"] < 0.5


def test_a_gross_count_is_an_outlier():
    data = planted()
    data["y"][77] += 300
    row = by_name(fr.check(data, POISSON, draws=0))["outliers"]
    assert row["p_value"] < 1e-20 and row["expected"] == 3
    assert fr.outliers(data, POISSON).slice(0, 1).select(["row", "g"]).to_pylist() == [{"row": 77, "g": 7}]


@pytest.mark.slow
def test_correlation_in_space_with_repeated_sites():
    options = {"coordinates": ["east", "north"], "only": "spatial", "draws": 199}
    wavy = planted(lambda data, rng: np.sin(data["east"] / 3) * np.cos(data["north"] / 3))
    assert by_name(fr.check(wavy, POISSON, **options))["spatial"]["p_value"] == 1 / 200
    frame = replicates(POISSON, 100, [4] * 30).assign(east=lambda f: f["g"] % 6, north=lambda f: f["g"] // 6)
    assert stats.kstest(fr.check(frame, POISSON, by="rep", **options)["p_value"], "uniform").pvalue > 0.001
    with pytest.raises(fr.FastresidError, match=r"'arm' has '[ab]', but coordinates must be numbers"):
        fr.check(wavy, POISSON, coordinates="arm")


def test_overdispersion_behind_large_random_effects():
    data = oracle.simulated(oracle.model_of("nbinom2", 2.0, theta=2), [30] * 10, centre=np.log(100), slope=0)
    rows = by_name(fr.check(data, oracle.model_of("poisson", 2.0)))
    assert (
        rows["dispersion"]["p_value"] < 1e-10 and rows["dispersion"]["lead"] == 1 and rows["overall"]["p_value"] < 1e-5
    )
    assert rows["trend"]["status"] == "skipped: the fixed predictor does not vary"


@pytest.mark.slow
def test_a_variance_that_differs_by_arm():
    data = planted(draw=lambda data, rng, mean: rng.normal(np.log(mean), np.where(data["arm"] == "a", 1.0, 1.6)))
    row = by_name(fr.check(data, oracle.model_of("gaussian"), covariates="arm"))["variance:arm"]
    assert (row["lead"], row["detail"]) == (1, "b against a") and row["effect"] == pytest.approx(2.56, rel=0.2)
    data = planted(draw=gamma_mixture(lambda data: np.where(data["arm"] == "a", 2, 8)))
    row = by_name(fr.check(data, oracle.model_of("nbinom2"), covariates="arm"))["variance:arm"]
    assert (row["lead"], row["detail"]) == (1, "a against b")


@pytest.mark.slow
def test_modes_do_not_hide_a_covariate_of_the_clusters():
    data = oracle.simulated(CROSSED, [14] * 60)
    rng, data["kind"] = np.random.default_rng(0), data["g"] % 2
    shift = 0.7 * data["kind"] + rng.normal(0, 0.5, 60)[data["g"]] + rng.normal(0, 0.5, 7)[data["h"]]
    data["y"] = rng.poisson(np.exp(data["eta"] + shift))
    row = by_name(fr.check(data, CROSSED, covariates="kind"))["trend:kind"]
    assert row["p_value"] < 0.001 and row["lead"] == 1


@pytest.mark.slow
def test_skewed_errors_are_found_about_as_often_as_by_shapiro_and_wilk():
    rng, rep = np.random.default_rng(0), np.arange(200).repeat(32)
    frame = pd.DataFrame({"rep": rep, "eta": 0.0, "y": rng.gamma(2, size=len(rep))})
    theirs = np.mean([stats.shapiro(y).pvalue <= 0.05 for y in frame["y"].to_numpy().reshape(-1, 32)])
    assert (
        rejection(fr.check(frame, fr.GLMM("gaussian", "y", "eta", sigma=1), by="rep", draws=250))["uniformity"]
        > theirs - 0.1
    )


@pytest.mark.slow
def test_power_at_estimates():
    frame = replicates(oracle.model_of("nbinom2", 1.0, theta=10), 100, [5] * 200, centre=0)
    table = fr.check(frame, POISSON, by="rep", covariates="x", draws=99)
    assert rejection(table)["dispersion"] >= 0.92
    assert (table.to_pandas().query("lead == 1")["check"] == "dispersion").mean() >= 0.8


@pytest.mark.slow
def test_laplace_estimates_show_in_their_own_row_and_in_no_other():
    rng, g = np.random.default_rng(0), np.arange(3000).repeat(4)
    x = rng.normal(size=len(g))
    data = {"g": g, "x": x, "y": rng.random(len(g)) < special.expit(0.5 * x + rng.normal(0, 2, 3000)[g])}
    rows = by_name(fr.check(fr.fit(data, "y ~ x + (1 | g)", "binomial", method="laplace")))
    assert rows["estimates"]["statistic"] > 2 and rows["estimates"]["direction"] == "low"
    assert "sd(1|g)" in rows["estimates"]["detail"] and rows["overall"]["p_value"] > 0.05
