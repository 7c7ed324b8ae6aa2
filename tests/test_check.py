"""The checks hold their level, find what they are for, and say when they are empty."""

import numpy as np
import oracle
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from test_invariance import in_small_pieces

import fastresid as fr
from fastresid.glmm.checks.zeros import count_verdict

POISSON = oracle.model_of("poisson", 1.0)
CROSSED = POISSON.replace(random=[fr.RandomEffect("g", sd=0.7), fr.RandomEffect("h", sd=0.5)])


def replicates(model, count, sizes, **options):
    frame = pd.DataFrame(oracle.simulated(model, sizes * count, **options))
    return frame.assign(rep=frame["g"] // len(sizes), g=frame["g"] % len(sizes))


def rejection(table):
    frame = table.to_pandas().query("status == 'ok'")
    return (frame["p_value"] <= 0.05).groupby(frame["check"]).mean()


def assert_level(table, count):
    rates = rejection(table)
    assert len(rates) >= 5 and rates.max() <= stats.binom.isf(0.001, count, 0.05) / count, rates


def by_name(table):
    return {row["check"]: row for row in table.to_pylist()}


@pytest.mark.parametrize("family", ["poisson", "gaussian"])
def test_level_at_the_true_parameters(family):
    model = oracle.model_of(family, order="t")
    table = fr.check(replicates(model, 600, [2, 5, 12] * 6), model, by="rep", covariates="w", known=True, draws=39)
    assert_level(table, 600)
    exact = table.to_pandas().query("check in ('dispersion', 'trend', 'slope:w')")
    assert all(stats.kstest(p, "uniform").pvalue > 0.001 for _, p in exact.groupby("check")["p_value"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        *((family, {}) for family in ("tweedie", "t", "lognormal", "genpois", "ordbeta", "truncated_poisson")),
        *(
            (f, {"zero_inflation": 0.3})
            for f in ("truncated_nbinom2", "truncated_nbinom1", "gamma", "beta", "lognormal")
        ),
        ("truncated_genpois", {"phi": 0.7}),
    ],
)
def test_level_under_each_family(family, keys):
    model = oracle.model_of(family, 0.6, **keys)
    frame = replicates(model, 400, [2, 5, 12] * 3)
    if family == "beta":  # NumPy's draws round to 1
        frame["y"] = frame["y"].clip(upper=1 - 1e-16)
    table = fr.check(frame, model, by="rep", known=True, draws=39)
    assert all(status == "ok" or status.startswith("skipped: the outcome") for status in table["status"].to_pylist())
    assert_level(table, 400)
    exact = table.to_pandas().query("check in ('dispersion', 'uniformity', 'trend')")
    assert all(stats.kstest(p, "uniform").pvalue > 0.0001 for _, p in exact.groupby("check")["p_value"])


def test_level_with_rows_sorted_by_outcome():
    frame = replicates(POISSON, 300, [8] * 15).sort_values(["rep", "g", "y"])
    assert_level(fr.check(frame, POISSON, by="rep", draws=39), 300)


def test_level_of_simulate_then_check_in_a_loop_without_by():
    draws = fr.simulate(oracle.simulated(POISSON, [4] * 25, centre=-1.5), POISSON, 100)
    tables = [fr.check(draws.slice(100 * k, 100), POISSON, draws=19) for k in range(100)]
    assert_level(pa.concat_tables(tables), 100)
    p = [by_name(table)["dispersion"]["statistic"] * 97 for table in tables]
    assert stats.kstest(p, stats.chi2(100).cdf).pvalue > 0.001  # shared uniforms would shrink the spread


@pytest.mark.slow
def test_crossed_factors_by_simulation():
    frames = [pd.DataFrame(oracle.simulated(CROSSED, [6] * 12, seed, centre=1)).assign(rep=seed) for seed in range(100)]
    table = fr.check(pd.concat(frames), CROSSED, by="rep", draws=39)
    assert_level(table, 100)
    assert min(table["p_value"].to_pylist()) >= 1 / 40
    assert {"cluster_spread:g", "cluster_extremes:h"} < set(table["check"].to_pylist())
    wide = oracle.simulated(oracle.model_of("nbinom2", random=CROSSED.random), [10] * 30, centre=2)
    row = by_name(fr.check(wide, CROSSED, draws=99))["dispersion"]
    assert (row["target"], row["p_value"], row["direction"]) == ("conditional", 0.02, "high")


def maximum_likelihood(frame):
    """Of a Poisson random-intercept model in clusters of five, by a dense grid."""
    y, x = (frame[name].to_numpy().reshape(-1, 5) for name in ("y", "x"))
    u = np.linspace(-6, 6, 121)

    def loss(p):
        eta = p[0] + p[1] * x
        own = y.sum(1)[:, None] * p[2] * u - np.exp(eta).sum(1)[:, None] * np.exp(p[2] * u) - u * u / 2
        return -(y * eta).sum() - special.logsumexp(own, axis=1).sum()

    return dict(zip(("b0", "b1", "s"), optimize.minimize(loss, [0, 0.5, 1], tol=1e-3).x, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "truth", [POISSON, oracle.model_of("nbinom2", 1.0, theta=10)], ids=["correct", "overdispersed"]
)
def test_level_and_power_at_estimates(truth):
    frame = replicates(truth, 100, [5] * 200, centre=0)
    estimates = pd.DataFrame([maximum_likelihood(part) | {"rep": rep} for rep, part in frame.groupby("rep")])
    model = fr.GLMM("poisson", "y", {"1": "b0", "x": "b1"}, [fr.RandomEffect("g", sd="s")])
    table = fr.check(frame, model, by="rep", estimates=estimates, draws=39)
    if truth is POISSON:
        assert_level(table, 100)
    else:
        assert rejection(table)["dispersion"] >= stats.binom.ppf(0.01, 100, 0.7) / 100


def test_overdispersion_behind_large_random_effects():
    data = oracle.simulated(oracle.model_of("nbinom2", 2.0, theta=2), [30] * 10, centre=np.log(100), slope=0)
    rows = by_name(fr.check(data, oracle.model_of("poisson", 2.0)))
    assert rows["dispersion"]["p_value"] < 1e-10 and rows["dispersion"]["direction"] == "high"
    assert rows["trend"]["status"] == "skipped: the fixed predictor does not vary"


def test_each_fault_is_found_by_its_check():
    data = oracle.simulated(POISSON, [10] * 150, centre=1)

    def row(name, data, model=POISSON, **options):
        found = by_name(fr.check(data, model, **options))[name]
        assert found["p_value"] < 0.01, found
        return found

    assert (
        row("zeros", oracle.simulated(POISSON.replace(zero_inflation=0.1), [10] * 150, centre=1))["direction"] == "high"
    )
    row("trend", data | {"eta": data["eta"] + 0.1 * data["x"] ** 2})
    row(
        "trend:arm",
        data | {"arm": np.where(data["h"] < 3, "a", "b"), "eta": data["eta"] + 0.2 * (data["h"] < 3)},
        covariates="arm",
    )
    row(
        "slope:w",
        oracle.simulated(oracle.model_of("poisson", (1, 0.3), ("1", "w")), [10] * 150, centre=1),
        covariates="w",
    )
    row("serial", data | {"eta": data["eta"] + 0.4 * np.sin(data["t"] * 0.6)}, POISSON.replace(order="t"))
    assert row("cluster_spread", data, oracle.model_of("poisson", 2.0))["direction"] == "low"
    row("cluster_extremes", data | {"eta": data["eta"] - 7 * (data["g"] == 4)})
    data["y"][77] += 300
    assert row("outliers", data)["expected"] == 1.5
    assert fr.outliers(data, POISSON).slice(0, 1).select(["row", "g"]).to_pylist() == [{"row": 77, "g": 7}]


def test_empty_checks_are_skipped_with_a_reason():
    gaussian = oracle.model_of("gaussian", n_fixed=24)
    data = oracle.simulated(gaussian, [8] * 10)
    assert "sigma was fitted" in by_name(fr.check(data, gaussian))["dispersion"]["status"]
    assert by_name(fr.check(data, gaussian, known=True))["dispersion"]["status"] == "ok"
    bernoulli = oracle.model_of("binomial", trials=None)
    rows = by_name(fr.check(oracle.simulated(bernoulli, [8] * 10), bernoulli, known=True, draws=0))
    assert [name for name, row in rows.items() if row["p_value"] is not None] == ["uniformity", "outliers", "trend"]


def test_statistics_are_those_of_the_sequential_residuals():
    model = POISSON.replace(order="t")
    data = oracle.simulated(model, [10] * 30)
    z = oracle.column(fr.residuals(data, model, "sequential", "quantile"), "sequential_quantile_resid")
    rows = by_name(fr.check(data, model, covariates="w"))
    curve = np.polyval(np.polyfit(data["w"], z, 3), data["w"])
    legendre = [special.eval_legendre(k, 2 * stats.norm.cdf(z) - 1).sum() ** 2 * (2 * k + 1) / 300 for k in range(1, 5)]
    want = {"dispersion": z @ z / 297, "trend:w": 300 * curve.var(), "uniformity": sum(legendre)}
    assert {name: rows[name]["statistic"] for name in want} == pytest.approx(want, rel=1e-4)
    only = by_name(fr.check(data, model, only="dispersion"))
    assert {name: row["statistic"] for name, row in only.items()} == {"dispersion": pytest.approx(z @ z / 297)}


@pytest.mark.parametrize("chances", [[0.001] * 100, [0.999] * 60, [0.002] * 40 + [0.998] * 40, np.linspace(0, 1, 30)])
def test_the_zeros_reference_holds_its_level_when_zeros_are_rare_or_sure(chances):
    p, k = np.array(chances), np.arange(len(chances) + 1.0)
    with np.errstate(all="ignore"):
        values = count_verdict(k, p.sum(), (p * (1 - p)).sum(), (p * p * (1 - p)).sum()).p_value
    assert stats.poisson_binom(p).pmf(k)[values <= 0.05].sum() <= 0.05
    assert values.min() < 1e-6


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
        assert_allclose(
            got[["statistic", "expected", "p_value"]], want[["statistic", "expected", "p_value"]], rtol=1e-7
        )
