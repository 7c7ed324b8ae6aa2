"""Worked values, missing records, groups and estimates."""

import jax
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import fastresid as fr
from fastresid.engine.device import cache

ALL = ["mean", "variance", "response", "pearson", "deviance"]


def one(family, y, eta, kinds=ALL, target="typical", sd=None, **keys):
    data = {"y": [y], "eta": [eta], "n": [keys.pop("n", 1)], "g": [1]}
    model = fr.GLMM(family, "y", "eta", [] if sd is None else [fr.RandomEffect("g", sd=sd)], **keys)
    row = fr.residuals(data, model, target, kinds).to_pylist()[0]
    return {name.split("_")[1]: value for name, value in row.items() if name.startswith(target)}


def logit(p):
    return np.log(p / (1 - p))


def test_poisson_zero():
    got = one("poisson", 0, np.log(0.4))
    assert (got["pearson"], got["deviance"]) == pytest.approx((-0.632456, -0.894427), abs=1e-6)


@pytest.mark.parametrize("p", [0.01, 0.3, 0.9])
def test_bernoulli_pearson_has_mean_zero_and_variance_one(p):
    low, high = (one("binomial", y, logit(p))["pearson"] for y in (0, 1))
    assert (low, high) == pytest.approx((-np.sqrt(p / (1 - p)), np.sqrt((1 - p) / p)), rel=1e-13)
    assert ((1 - p) * low + p * high, (1 - p) * low**2 + p * high**2) == pytest.approx((0, 1), abs=1e-13)


def test_binomial_proportions():
    got = one("binomial", 3, logit(0.2), n=10, trials="n")
    want = {"mean": 0.2, "variance": 0.016, "response": 0.1, "pearson": 0.79056942, "deviance": 0.75056722}
    assert got == pytest.approx(want, abs=1e-8)
    for p in (np.nextafter(0.03, 0), 0.03, np.nextafter(0.03, 1)):
        assert abs(one("binomial", 3, logit(p), n=100, trials="n")["deviance"]) < 1e-14


def test_far_tails_are_not_clamped():
    assert set(one("binomial", 0, -800.0).values()) == {0}
    got = one("binomial", 1, -40.0)
    assert (got["pearson"], got["deviance"]) == pytest.approx((np.exp(20), 8.9442719), rel=1e-8)
    assert one("binomial", 1, 40.0)["response"] == pytest.approx(np.exp(-40), rel=1e-12, abs=0)
    assert one("binomial", 1, -800.0)["deviance"] == pytest.approx(40)


def test_a_huge_count_keeps_its_digits():
    assert one("poisson", 1e9, np.log(1e9) + 1e-9)["deviance"] == pytest.approx(-3.16228e-5, rel=1e-4)


def test_zero_inflation():
    assert one("poisson", 0, np.log(2), ["pearson"], zero_inflation=0.25)["pearson"] == pytest.approx(-1)


def test_nbinom2_and_gamma_deviances():
    want = 2 * (7 * np.log(7 / 3) - 9 * np.log(9 / 5))
    assert one("nbinom2", 7, np.log(3), theta=2)["deviance"] == pytest.approx(np.sqrt(want), rel=1e-13)
    want = 2 * 4 * (0.5 - 1 - np.log(0.5))
    assert one("gamma", 1, np.log(2), shape=4, link="log")["deviance"] == pytest.approx(-np.sqrt(want), rel=1e-13)


def test_the_offset_enters_the_marginal_mean():
    model = fr.GLMM("poisson", "y", {"1": 0}, [fr.RandomEffect("g", sd=0.5)], offset="o")
    row = fr.residuals({"y": [3], "g": [1], "o": [np.log(10)]}, model, ["typical", "marginal"]).to_pylist()[0]
    assert (row["typical_mean"], row["marginal_mean"]) == pytest.approx((10, 11.331484530668))


def test_an_integral_that_does_not_exist():
    model = oracle.model_of("gamma", 1.0, link="inverse")
    data = {"y": [1.0, 2.0, 3.0], "eta": [0.5] * 3, "g": [1] * 3}
    assert fr.residuals(data, model, "conditional")["conditional_mean"].null_count == 0
    for verb in (fr.residuals, fr.summarize):
        with pytest.raises(fr.FastresidError, match="no marginal expectation"):
            verb(data, model, "marginal")
    assert [status[:8] for status in fr.summarize(data, model)["status"].to_pylist()] == ["ok", "skipped:"]


@pytest.mark.parametrize(("sd", "correlation"), [((0, 0), None), ((1, 1), 1)])
def test_marginal_is_typical_where_nothing_varies(sd, correlation):
    model = oracle.model_of("binomial", sd, ("1", "x"), correlation, trials=None)
    row = fr.residuals({"y": [1], "eta": [0.7], "x": [-1], "g": [1]}, model, ["typical", "marginal"]).to_pylist()[0]
    assert row["marginal_pearson_resid"] == pytest.approx(row["typical_pearson_resid"], rel=1e-14)


GAPPY = {"y": [1, None, 3], "eta": [1.0, 2.0, 2.0]}


@pytest.mark.parametrize(
    "records",
    [
        GAPPY,
        pd.DataFrame(GAPPY),
        pl.DataFrame({"y": [1, np.nan, 3], "eta": GAPPY["eta"]}, strict=False),
        pa.table({"y": [9, 1, None, 3, 9], "eta": [0.0, 1, 2, 2, 0]}).slice(1, 3),
        pa.table({"y": pa.chunked_array([[1], [], [None, 3]], pa.int8()), "eta": pa.chunked_array([[1.0, 2], [2.0]])}),
    ],
    ids=["dict", "pandas", "polars", "sliced", "chunked"],
)
def test_missing_outcomes(records):
    model = fr.GLMM("gaussian", "y", "eta", sigma=1)
    assert fr.residuals(records, model, "conditional")["conditional_response_resid"].to_pylist() == [0, None, 1]
    summary = fr.summarize(records, model).to_pylist()[0]
    assert (summary["n_records"], summary["n_missing"], summary["df_rule"]) == (2, 1, "records")


def test_terms():
    data = {"y": [0] * 4, "arm": ["a", "b:c", "(0,5]", "a"], "dose": [1.0, 2.0, 2.0, 0.5], "x": [1, 2, 3, 4]}
    fixed = {"(Intercept)": 1, "arm[b:c]": 10, "arm[(0,5]]": 20, "arm[a]:x": 100, "x:x": 0.5, "dose[2]:arm[b:c]": 1000}
    got = fr.residuals(data, fr.GLMM("gaussian", "y", fixed, sigma=1), "typical")
    assert got["typical_mean"].to_pylist() == [101.5, 1013, 25.5, 409]


@pytest.mark.parametrize(("rule", "df"), [("records", 151), ("fixed", 149), ("parameters", 144), (None, 144)])
def test_df_rules(rule, df):
    model = oracle.model_of("nbinom2", (1, 1), ("1", "x"), 0.2, zero_inflation=0.1)
    data = oracle.simulated(model, [151])
    row = fr.summarize(data, model, "typical", df_rule=rule).to_pylist()[0]
    response = data["y"] - 0.9 * np.exp(data["eta"])
    assert (row["df"], row["dispersion"], row["deviance"]) == (df, row["pearson_chi2"] / df, None)
    assert (row["rmse"], row["mean_resid"]) == pytest.approx((np.sqrt(np.mean(response**2)), response.mean()))


def test_groups_take_their_own_estimates_and_fail_alone():
    parts = [
        pd.DataFrame(oracle.simulated(oracle.model_of("poisson"), [20] * 5, seed)).assign(rep=seed) for seed in range(6)
    ]
    estimates = {"rep": ["5", "0", "1", "2", "4", "4"], "b0": [0.1, 0.3, None, 0.2, 0, 0], "s": [0.5, 1, 1, -1, 1, 1]}
    model = fr.GLMM("poisson", "y", {"1": "b0", "x": 0.5}, [fr.RandomEffect("g", sd="s")])
    got = fr.summarize(pd.concat(parts), model, by="rep", estimates=estimates).to_pandas()
    starts = ["ok", "missing estimates", "invalid estimates", "missing estimates", "duplicate", "ok"]
    assert [status.split(":")[0] for status in got["status"][::2]] == starts
    assert got["rmse"].isna().tolist() == [status != "ok" for status in got["status"]]
    for rep, b0, s in [(0, 0.3, 1), (5, 0.1, 0.5)]:
        alone = fr.summarize(parts[rep], fr.GLMM("poisson", "y", {"1": b0, "x": 0.5}, [fr.RandomEffect("g", sd=s)]))
        assert_allclose(got[got["rep"] == rep]["pearson_chi2"], alone["pearson_chi2"], rtol=1e-12)


def test_parameters_from_the_records():
    data = {"y": [1, 1], "rep": [1, 2], "b0": [0.0, 3.0], "s": [1.0, 4.0]}
    model = fr.GLMM("gaussian", "y", {"1": "b0"}, sigma="s")
    assert fr.residuals(data, model, "typical", by="rep")["typical_pearson_resid"].to_pylist() == [1, -0.5]
    with pytest.raises(fr.FastresidError, match=r"'b0'.*constant within a group"):
        fr.residuals(data, model, "typical")
    with pytest.raises(fr.FastresidError, match="'s' is a column of both"):
        fr.residuals(data, model, "typical", by="rep", estimates={"rep": [1, 2], "s": [1, 1]})


def test_a_cluster_with_no_usable_record_keeps_its_row():
    data = {"y": [1, None, 2, 4], "eta": [0.0] * 4, "g": ["a", "b", "c", None]}
    got = fr.summarize(data, oracle.model_of("poisson"), "typical", per_cluster=True).to_pydict()
    assert (got["g"], got["n_records"], got["n_missing"]) == (["a", "b", "c"], [1, 0, 1], [0, 1, 0])


def test_new_sizes_reuse_kernels_and_leave_jax_settings_alone():
    model = oracle.model_of("poisson")
    for clusters in (3, 30_000):  # there are two shapes of block
        fr.residuals(oracle.simulated(model, [20] * clusters), model, ["conditional", "marginal"])
    before = len(cache._compiled)
    for clusters in (1, 50, 700, 3000, 40_000):
        fr.residuals(oracle.simulated(model, [20] * clusters), model, ["conditional", "marginal"])
    assert len(cache._compiled) == before
    assert not jax.config.jax_enable_x64


def test_a_group_with_no_usable_record_or_an_overflowing_mean_is_named():
    data = {"rep": [1, 2, 3, 4], "g": [1] * 4, "y": [1] * 4, "eta": [0, np.nan, 0, 0], "s": [1, 1, 20, 40]}
    with pytest.warns(fr.FailedGroupsWarning, match="(?s)rep=2: missing records.*rep=4: overflow"):
        got = fr.residuals(data, oracle.model_of("poisson", "s"), "marginal", by="rep")["marginal_pearson_resid"]
    assert got.to_pylist()[1:] == [None, pytest.approx(0, abs=1e-80), None]


def test_supplied_modes_matter_only_to_the_conditional_target():
    model = oracle.model_of("poisson", random=[fr.RandomEffect("g", sd=0.8, modes="b")])
    data = {"g": [1, 2], "y": [1, 1], "eta": [0.0, 0.0], "b": [0.0, np.nan]}
    assert fr.summarize(data, model, "marginal")["n_records"].to_pylist() == [2]
    draws = fr.simulate(data, model, 2)
    assert draws["y"].null_count == 0 and "b" not in draws.column_names
