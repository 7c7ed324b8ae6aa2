"""The checks hold their level, give one answer, and say when they are empty."""

from pathlib import Path

import numpy as np
import oracle
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from test_invariance import in_small_pieces

import fastresid as fr

CBPP = Path(__file__).parents[1] / "data" / "cbpp"
POISSON = oracle.model_of("poisson", 1.0)
CROSSED = POISSON.replace(random=[fr.RandomEffect("g", sd=0.7), fr.RandomEffect("h", sd=0.5)])
NUMBERS = ["statistic", "expected", "p_value", "effect"]


def replicates(model, count, sizes, **options):
    frame = pd.DataFrame(oracle.simulated(model, sizes * count, **options))
    return frame.assign(rep=frame["g"] // len(sizes), g=frame["g"] % len(sizes))


def rejection(table):
    frame = table.to_pandas().dropna(subset="p_value")
    return (frame["p_value"] <= 0.05).groupby(frame["check"]).mean()


def assert_level(table, count):
    rates = rejection(table)
    assert len(rates) >= 5 and rates.max() <= stats.binom.isf(0.001, count, 0.05) / count, rates


def assert_uniform(table, names):
    rows = table.to_pandas().dropna(subset="p_value")
    for name in names:
        assert stats.kstest(rows["p_value"][rows["check"] == name], "uniform").pvalue > 0.0002, name


def by_name(table):
    return {row["check"]: row for row in table.to_pylist()}


@pytest.mark.parametrize("known", [True, False], ids=["known", "fitted"])
@pytest.mark.parametrize("family", ["poisson", pytest.param("gaussian", marks=pytest.mark.slow)])
def test_level(family, known):
    model = oracle.model_of(family, order="t")
    table = fr.check(replicates(model, 300, [2, 5, 12] * 6), model, by="rep", covariates="w", known=known, draws=39)
    assert_level(table, 300)
    assert_uniform(table, ["trend", "slope:w", "serial", "variance:w", *["cluster_spread", "effects"] * known])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        *((family, {}) for family in ("tweedie", "t", "lognormal", "ordbeta", "truncated_poisson")),
        *((f, {"zero_inflation": 0.3}) for f in ("poisson", "truncated_nbinom2", "truncated_nbinom1", "gamma", "beta")),
        ("lognormal", {"zero_inflation": 0.3}),
        ("genpois", {}),
        ("truncated_genpois", {}),
    ],
)
def test_level_under_each_family(family, keys):
    model = oracle.model_of(family, 0.6, **keys)
    frame = replicates(model, 200, [2, 5, 12] * 3, seed=int(family == "beta"))
    if family == "beta":  # NumPy's draws round to 1
        frame["y"] = frame["y"].clip(upper=1 - 1e-16)
    table = fr.check(frame, model, by="rep", known=True, draws=39)
    assert all(status == "ok" or status.startswith("skipped: the ") for status in table["status"].to_pylist())
    assert_level(table, 200)
    assert_uniform(table, ["dispersion", "uniformity", "trend"])


@pytest.mark.slow
def test_level_with_many_coefficients():
    """Each of 12 coefficients takes a degree of freedom from 60 records, which lowers their spread."""
    frame = replicates(oracle.model_of("poisson", random=[]), 400, [60], centre=2).assign(f=lambda f: f["t"] % 11)
    model = fr.GLMM("poisson", "y", {"1": 2, "x": 0.5} | {f"f[{k}]": 0 for k in range(1, 11)})
    table = fr.check(frame, model, by="rep", draws=99)
    assert_level(table, 400)
    assert abs(table.to_pandas().query("check == 'dispersion'")["effect"].mean() - 1) < 0.04


@pytest.mark.slow
def test_level_where_few_of_many_clusters_are_simulated():
    table = fr.check(replicates(POISSON, 40, [3] * 20_000), POISSON, by="rep", draws=99)
    assert_level(table, 40)
    assert_uniform(table, ["dispersion", "uniformity", "zeros", "trend", "variance", "effects"])


def test_level_of_simulate_then_check_in_a_loop_without_by():
    draws = fr.simulate(oracle.simulated(POISSON, [4] * 25, centre=-0.5), POISSON, 60)
    table = pa.concat_tables([fr.check(draws.slice(100 * k, 100), POISSON, draws=19) for k in range(60)])
    assert_level(table, 60)


@pytest.mark.slow
def test_crossed_factors_by_simulation():
    frames = [pd.DataFrame(oracle.simulated(CROSSED, [6] * 12, seed, centre=1)).assign(rep=seed) for seed in range(100)]
    table = fr.check(pd.concat(frames), CROSSED, by="rep", draws=39)
    assert_level(table, 100)
    assert {"cluster_spread:g", "cluster_extremes:h", "effects:g"} < set(table["check"].to_pylist())
    wide = oracle.simulated(oracle.model_of("nbinom2", random=CROSSED.random), [10] * 30, centre=2)
    row = by_name(fr.check(wide, CROSSED, draws=99))["dispersion"]
    assert (row["p_value"], row["direction"], row["lead"]) == (0.02, "high", 1)


@pytest.mark.slow
def test_one_answer_whatever_the_seed():
    p = np.array([fr.check(CBPP, seed=seed)["p_value"].drop_null() for seed in range(12)])
    assert (np.ptp(p, axis=0) <= np.maximum(0.03, p.mean(axis=0) / 3)).all() and np.ptp(p, axis=0).max() > 0


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (POISSON.replace(order="visit"), {}),
        (oracle.model_of("poisson", random=[]), {}),
        pytest.param(CROSSED, {"coordinates": ["h", "visit"]}, marks=pytest.mark.slow),
    ],
    ids=["mixed", "plain", "crossed"],
)
def test_the_order_of_rows_changes_nothing(model, options):
    """Many records are alike, and many share a time."""
    frame = pd.DataFrame(oracle.simulated(model, [8] * 20)).round({"eta": 0, "w": 0})
    frame = frame.assign(visit=frame["t"] % 3, arm=np.array(list("abc"))[frame["h"] % 3])
    first, second = (
        fr.check(rows, model, covariates=["w", "arm"], draws=99, **options).to_pandas()
        for rows in (frame, frame.sample(frac=1, random_state=0))
    )
    assert first["status"].tolist() == second["status"].tolist() and first["p_value"].count() >= 8
    assert_allclose(first[NUMBERS], second[NUMBERS], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "model", [POISSON.replace(order="t"), oracle.model_of("poisson", random=[])], ids=["mixed", "plain"]
)
def test_batches_and_neighbours_change_nothing(model):
    frame = replicates(POISSON, 3, [20] * 30).assign(arm=lambda f: np.where(f["t"] % 600 < 400, "a", "b"))
    frame.loc[::50, "y"] = None
    options = {"by": "rep", "covariates": ["t", "arm"], "draws": 19}
    whole = fr.check(frame, model, **options).to_pandas()
    pieces = in_small_pieces(lambda: fr.check(frame, model, **options)).to_pandas()
    alone = fr.check(frame.query("rep == 2"), model, **options).to_pandas()
    for got, want in ((pieces, whole), (alone, whole.query("rep == 2"))):
        assert got["status"].tolist() == want["status"].tolist()
        assert_allclose(got[NUMBERS], want[NUMBERS], rtol=1e-4, atol=1e-6)


def test_the_model_is_judged_at_its_fit_whatever_was_supplied():
    data = oracle.simulated(POISSON, [6] * 60)
    fit = fr.fit(data, "y ~ x + (1 | g)", "poisson")
    sd, error = (fit.parameters[name][-1].as_py() for name in ("estimate", "std_error"))
    wrong = fit.model.replace(random=[fr.RandomEffect("g", sd=0.5)])
    at_fit, supplied = by_name(fr.check(fit)), by_name(fr.check(data, wrong))
    assert at_fit["estimates"]["statistic"] < 0.01 and at_fit["estimates"]["p_value"] is None
    assert supplied["estimates"]["statistic"] == pytest.approx((sd - 0.5) / error, rel=1e-3)
    assert supplied["estimates"]["direction"] == "low" and "sd(1|g) is 0.5" in supplied["estimates"]["detail"]
    for name, row in at_fit.items():
        assert supplied[name]["p_value"] == pytest.approx(row["p_value"], abs=1e-3)
    spread = by_name(fr.check(data, wrong, known=True))["cluster_spread"]
    assert spread["p_value"] < 1e-3 and (spread["direction"], spread["expected"]) == ("high", 0.5)


def test_a_model_that_cannot_be_refitted_is_judged_as_supplied_and_says_so():
    data = oracle.simulated(POISSON, [6] * 30)
    data["y"][data["h"] == 0] = 0
    model = POISSON.replace(fixed={"1": 0.3, "x": 0.5, "none": -20}, n_fixed=None)
    rows = by_name(fr.check(data | {"none": 1.0 * (data["h"] == 0)}, model, draws=39))
    assert "judged as supplied" in rows["estimates"]["status"] and "separation" in rows["estimates"]["status"]
    assert rows["dispersion"]["p_value"] > 0.01


def test_statistics_without_random_effects_are_the_textbook_scores():
    """Dean's (1992) test of dispersion on small counts, and Rao's for a factor."""
    rng, arm = np.random.default_rng(1), np.arange(6000) % 3
    data = {
        "y": rng.poisson(np.array([0.2, 0.21, 0.22])[arm]),
        "eta": np.zeros(6000),
        "arm": np.array(list("abc"))[arm],
    }
    rows, mean = by_name(fr.check(data, fr.GLMM("poisson", "y", "eta"), covariates="arm")), data["y"].mean()
    rao = 2000 * ((np.bincount(arm, data["y"]) / 2000 - mean) ** 2).sum() / mean
    assert rows["trend:arm"]["p_value"] == pytest.approx(stats.chi2.sf(rao, 2), abs=0.03)
    dean = ((data["y"] - mean) ** 2 - data["y"]).sum() / np.sqrt(2 * 6000 * mean**2)
    assert rows["dispersion"]["p_value"] == pytest.approx(2 * stats.norm.sf(abs(dean)), abs=0.04)
    assert rows["dispersion"]["effect"] == pytest.approx(data["y"].var() / mean, abs=0.002)


def test_outliers_are_judged_by_the_rest_of_their_cluster():
    data = oracle.simulated(POISSON, [10] * 30)
    data["y"][13] += 14
    u, others = np.linspace(-8, 8, 4001), (data["g"] == 1) & (np.arange(300) != 13)
    log_weights = (
        stats.poisson.logpmf(data["y"][others, None], np.exp(data["eta"][others, None] + u)).sum(0) - u * u / 2
    )
    own = stats.poisson(np.exp(data["eta"][13] + u))
    tail = special.softmax(log_weights) @ (own.sf(data["y"][13]) + own.pmf(data["y"][13]) / 2)
    found = fr.outliers(data, POISSON, known=True).to_pylist()[0]
    assert found["row"] == 13 and found["quantile_resid"] == pytest.approx(stats.norm.isf(tail), rel=0.05)


def test_empty_checks_are_skipped_with_a_reason():
    data = oracle.simulated(POISSON, [1] * 80)
    data |= {"arm": np.array(list("ab"))[data["g"] % 2]}
    rows = by_name(fr.check(data, POISSON.replace(order="t"), covariates="arm", draws=0))
    assert "sd was fitted" in rows["cluster_spread"]["status"] and "does not vary within" in rows["slope:arm"]["status"]
    assert "no cluster has two" in rows["serial"]["status"] and rows["trend:arm"]["status"] == "ok"


@pytest.mark.slow
def test_and_so_are_those_that_the_family_leaves_empty():
    gaussian = oracle.model_of("gaussian", n_fixed=24)
    data = oracle.simulated(gaussian, [8] * 10)
    assert "sigma was fitted" in by_name(fr.check(data, gaussian))["dispersion"]["status"]
    assert by_name(fr.check(data, gaussian, known=True))["dispersion"]["status"] == "ok"
    bernoulli = oracle.model_of("binomial", trials=None)
    rows = by_name(fr.check(oracle.simulated(bernoulli, [3] * 200), bernoulli))
    tested = [name for name, row in rows.items() if row["p_value"] is not None]
    assert tested == ["trend", "effects", "overall"]


@pytest.mark.slow
@pytest.mark.xfail(reason="a mode that lies on a kink of the density does not converge", raises=AssertionError)
def test_an_underdispersed_truncated_count_can_be_checked():
    model = oracle.model_of("truncated_genpois", 0.6, phi=0.7)
    table = fr.check(replicates(model, 40, [2, 5, 12] * 3), model, by="rep", known=True, draws=39, only="dispersion")
    assert set(table["status"].to_pylist()) == {"ok"}
