"""Fits, against dense grids, closed forms, lme4 and glmmTMB."""

from pathlib import Path

import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from test_invariance import in_small_pieces
from test_likelihood import on_grid

import fastresid as fr

ROOT = Path(__file__).parents[1]
CBPP, SLEEP, REFERENCE = ROOT / "data/cbpp/records.csv", ROOT / "data/sleepstudy/records.csv", ROOT / "tests/reference"
HERDS = "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)"
slow = pytest.mark.slow


def numbers(fit, name="estimate"):
    return fit.parameters[name].to_numpy()


def summary(fit):
    return fit.summary.to_pylist()[0]


# Quadrature values are from dense grids, Laplace's from glmmTMB, and the Gaussian ones from lme4.
KNOWN = [
    (
        CBPP,
        HERDS,
        "binomial",
        "quadrature",
        -91.983369,
        [-1.399230, -0.991404, -1.127819, -1.579471, 0.647518],
        [0.233512, 0.306768, 0.326768, 0.427595, 0.180525],
    ),
    (CBPP, HERDS, "binomial", "laplace", -92.026282, [-1.398532, -0.992332, -1.128671, -1.580314, 0.642262], []),
    pytest.param(
        ROOT / "fastresid/examples/toenail/records.csv",
        "severe ~ treatment * time + (1 | patient)",
        "binomial",
        "quadrature",
        -625.397516,
        [-1.618285, -0.160772, -0.391002, -0.136790, 4.006585],
        [0.434269, 0.583938, 0.044380, 0.068013, 0.379870],
        marks=slow,
    ),
    pytest.param(
        SLEEP,
        "Reaction ~ Days + (Days | Subject)",
        "gaussian",
        "exact",
        -875.969672,
        [251.405105, 10.467286, 23.78056, 5.71683, 0.08132, 25.59182],
        [6.632, 1.502],
        marks=slow,
    ),
    pytest.param(
        REFERENCE / "grouseticks.csv",
        "TICKS ~ factor(YEAR) + cHEIGHT + (1 | BROOD) + (1 | LOCATION)",
        "poisson",
        "laplace",
        -987.938154,
        [0.466868, 1.165572, -0.977929, -2.354610, 0.769649, 0.574146],
        [],
        marks=slow,
    ),
    (
        REFERENCE / "penicillin-crossed.csv",
        "diameter ~ (1 | plate) + (1 | sample)",
        "gaussian",
        "exact",
        -166.094174,
        [22.972222, 0.845572, 1.770646, 0.549932],
        [],
    ),
]


@pytest.mark.parametrize(("records", "formula", "family", "method", "loglik", "estimates", "std_errors"), KNOWN)
def test_known_fits(records, formula, family, method, loglik, estimates, std_errors):
    fit = fr.fit(records, formula, family, method="laplace" if formula == HERDS and method == "laplace" else "auto")
    assert_allclose(numbers(fit), estimates, atol=1e-4, rtol=0)
    assert_allclose(numbers(fit, "std_error")[: len(std_errors)], std_errors, rtol=1e-3)
    want = {"method": method, "singular": False, "status": "ok", "n_parameters": len(estimates)}
    want |= {"loglik": pytest.approx(loglik, abs=1e-5), "aic": pytest.approx(2 * (len(estimates) - loglik))}
    assert {key: summary(fit)[key] for key in want} == want


def test_reml_gives_the_analysis_of_variance_in_a_balanced_design():
    y = np.random.default_rng(0).normal(size=(7, 4)) + np.arange(7)[:, None]
    data = {"y": y.ravel(), "g": np.arange(28) // 4}
    within, between = y.var(axis=1, ddof=1).mean(), y.mean(axis=1).var(ddof=1)
    fit = fr.fit(data, "y ~ (1 | g)", "gaussian", reml=True)
    assert_allclose(numbers(fit), [y.mean(), np.sqrt(between - within / 4), np.sqrt(within)], rtol=1e-6)
    assert numbers(fit, "std_error")[0] == pytest.approx(np.sqrt(between / 7), rel=1e-4)
    assert numbers(fr.fit(data, "y ~ 1", "gaussian", reml=True))[1] == pytest.approx(y.std(ddof=1))


def test_reml_matches_lme4():
    fit = fr.fit(SLEEP, "Reaction ~ Days + (Days | Subject)", "gaussian", reml=True)
    assert summary(fit)["loglik"] == pytest.approx(-1743.6283 / 2, abs=1e-4)
    assert_allclose(numbers(fit, "std_error")[:2], [6.824597, 1.545790], rtol=1e-4)


@slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        *((family, {}) for family in ("nbinom2", "gamma", "t", "tweedie", "ordbeta")),
        ("poisson", {"zero_inflation": 0.3}),
        ("binomial", {"link": "cloglog", "trials": None}),
    ],
)
def test_the_estimates_are_a_dense_grids_maximum_and_its_curvature_gives_their_errors(family, keys):
    truth = oracle.model_of(family, **keys)
    data = oracle.simulated(truth, [3, 11] * 15, seed=4)
    fit = fr.fit(data, truth.replace(fixed={"1": 0.0, "x": 0.0}))
    top, errors = numbers(fit), numbers(fit, "std_error")

    def loglik(steps):
        b0, b1, sd, *own = top + steps * errors
        model = oracle.model_of(family, sd, **keys | dict(zip(truth.distribution_parameters, own, strict=True)))
        return on_grid(model, data | {"eta": b0 + b1 * data["x"]}, np.linspace(-7, 7, 141)).sum()

    assert summary(fit)["loglik"] == pytest.approx(loglik(0), abs=2e-5)
    steps, level = 0.01 * np.eye(len(top)), loglik(0)
    assert_allclose([(loglik(a) - loglik(-a)) / 0.02 for a in steps], 0, atol=1e-3)
    bends = np.zeros((len(top), len(top)))
    for j, k in zip(*np.tril_indices(len(top)), strict=True):
        bends[j, k] = bends[k, j] = (2 * level - loglik(steps[j] + steps[k]) - loglik(-steps[j] - steps[k])) / 1e-4
    information = (bends - bends.diagonal()[:, None] / 4 - bends.diagonal() / 4) / 2
    assert_allclose(np.linalg.inv(information).diagonal() ** 0.5, 1, rtol=1e-3)


def replicates(count=6, clusters=25):
    frame = pd.DataFrame(oracle.simulated(oracle.model_of("poisson"), [6] * clusters * count))
    return frame.assign(rep=frame["g"] // clusters, g=frame["g"] % clusters)


FORMULA = "y ~ x + (1 | g)"


def test_a_group_gets_the_same_fit_alone_among_others_shuffled_and_streamed():
    frame = replicates(3, 60)

    def fitted(frame):
        table = fr.fit(frame, FORMULA, "poisson", by="rep").parameters.to_pandas()
        return table.sort_values(["rep", "parameter"])[["estimate", "std_error"]].to_numpy()

    want = fitted(frame)
    assert_allclose(fitted(frame[frame["rep"] == 1]), want[3:6], atol=1e-9)
    assert_allclose(fitted(frame.sample(frac=1, random_state=0)), want, atol=1e-9)
    assert_allclose(in_small_pieces(lambda: fitted(frame)), want, atol=2e-5)


def test_a_streamed_nested_fit_by_reml():
    data = oracle.simulated(oracle.model_of("gaussian"), [5] * 150)
    data["h"] = data["g"] // 5

    def fitted():
        return numbers(fr.fit(data, "y ~ x + (1 | h / g)", "gaussian", reml=True))

    assert_allclose(in_small_pieces(fitted), fitted(), atol=1e-5)


def test_each_group_fails_alone_with_its_reason():
    frame = replicates()
    frame.loc[frame["rep"] == 1, "x"] = 3.0
    frame.loc[frame["rep"] == 2, "y"] = 0
    frame.loc[frame["rep"] == 3, "x"] = 1.0 * ((frame["y"] == 0) & (frame["g"] < 3))
    frame.loc[frame["rep"] == 4, "y"] = np.nan
    with pytest.warns(fr.FailedGroupsWarning, match="No result for 4 groups"):
        fit = fr.fit(frame, FORMULA, "poisson", by="rep")
    status = fit.summary["status"].to_pylist()
    assert [own.split(":")[0] for own in status] == [
        "ok",
        "rank deficient",
        "separation",
        "separation",
        "missing records",
        "ok",
    ]
    assert "'x'" in status[1] and "'x'" in status[3]
    assert np.isnan(numbers(fit).reshape(6, 3)[1:5]).all()
    assert "6 groups: 2 fitted" in repr(fit)
    assert [own == "ok" for own in fr.loglik(fit)["status"].to_pylist()] == [own == "ok" for own in status]
    with pytest.raises(fr.FastresidError, match=r"cannot be fitted \(separation"):
        fr.fit(frame[frame["rep"] == 3], FORMULA, "poisson")


def test_a_variance_at_zero_is_a_singular_result():
    data = {"g": np.arange(40) // 4, "y": np.tile([1.0, 2, 3, 6], 10), "x": np.tile([0.0, 0, 1, 1], 10)}
    fit = fr.fit(data, FORMULA, "poisson")
    assert summary(fit)["singular"] and "Singular" in repr(fit)
    assert_allclose(numbers(fit), [np.log(1.5), np.log(3), 0], atol=1e-7)
    assert fit.model.random[0].sd == (0.0,)
    assert_allclose(numbers(fit, "std_error"), [np.sqrt(1 / 30), np.sqrt(1 / 30 + 1 / 90), np.nan], rtol=1e-4)


def test_a_level_of_incomplete_rows_alone_is_left_out():
    frame = replicates(1).assign(arm=lambda frame: np.where(frame["x"] > 0, "b", "a"))
    frame.loc[0, ["arm", "y"]] = "c", np.nan
    fit = fr.fit(frame, "y ~ arm + (1 | g)", "poisson")
    assert (fit.parameters["parameter"].to_pylist(), summary(fit)["n_missing"]) == (["1", "arm[b]", "sd(1|g)"], 1)
    assert fr.loglik(fit)["status"].to_pylist() == ["ok"]


@slow
@pytest.mark.parametrize("method", ["auto", "laplace"])
def test_a_negative_binomial_fitted_to_poisson_counts_ends_at_the_poisson(method):
    frame = replicates(100)
    poisson, wider = (fr.fit(frame, FORMULA, f, by="rep", method=method) for f in ("poisson", "nbinom2"))
    gain = wider.summary["loglik"].to_numpy() - poisson.summary["loglik"].to_numpy()
    assert gain.min() > -1e-4
    vast = wider.estimates["theta"].to_numpy() > 1e5
    assert vast.sum() > 30 and np.all(np.array(wider.summary["singular"])[vast])


def test_parameters_that_cannot_be_told_apart_fail():
    data = oracle.simulated(oracle.model_of("gaussian"), [1] * 50)
    with pytest.raises(fr.FastresidError, match="not identified"):
        fr.fit(data, FORMULA, "gaussian", reml=True)


def test_the_scale_and_origin_of_the_data_do_not_matter():
    frame = pd.read_csv(SLEEP)
    formula = "Reaction ~ Days + (Days | Subject)"
    want = fr.fit(frame, formula, "gaussian", reml=True)
    got = fr.fit(
        frame.assign(Reaction=frame["Reaction"] * 1e6 + 1e9, Days=frame["Days"] + 2020), formula, "gaussian", reml=True
    )
    assert_allclose(numbers(got)[[1, 3, 5]], 1e6 * numbers(want)[[1, 3, 5]], rtol=1e-5)


def test_a_fit_serves_every_verb(tmp_path):
    frame = replicates(2)
    fit = fr.fit(frame, FORMULA, "poisson", by="rep")
    apart = (frame, fit.model), {"by": "rep", "estimates": fit.estimates}
    assert fr.check(fit, draws=19) == fr.check(*apart[0], **apart[1], draws=19)
    assert fr.summarize(fit)["df"].to_pylist() == [147] * 4
    assert_allclose(fr.loglik(fit)["loglik"], fit.summary["loglik"], atol=1e-5)
    assert len(fr.residuals(fit, target="conditional")) == len(fr.simulate(fit, draws=1)) == len(frame)
    assert fr.plot(fit, "qq").axes
    fr.check(fit, draws=19, report=tmp_path / "check.html")
    assert "dispersion" in (tmp_path / "check.html").read_text()
    assert_allclose(numbers(fr.fit(frame, fit.model, by="rep")), numbers(fit), atol=1e-6)


def test_a_fixed_column_is_one_covariate():
    frame = replicates(1)
    with pytest.warns(fr.FastresidWarning, match="one covariate"):
        fit = fr.fit(frame, oracle.model_of("poisson", 0.0))
    assert fit.parameters["parameter"].to_pylist() == ["1", "eta", "sd(1|g)"]
    assert summary(fit)["loglik"] == pytest.approx(summary(fr.fit(frame, FORMULA, "poisson"))["loglik"], abs=1e-5)


def test_the_command_writes_a_folder_that_the_others_take(cli, tmp_path):
    replicates(2).to_csv(records := tmp_path / "records.csv")
    folder, formula = tmp_path / "fit", ["--formula", FORMULA, "--family", "poisson"]
    assert cli("fit", records, *formula, "--by", "rep", "-o", folder).status == 0
    assert_allclose(fr.loglik(folder)["loglik"], pd.read_parquet(folder / "summary.parquet")["loglik"], atol=1e-5)
    assert cli("check", folder, "--covariate", "w", "--draws", 0).status == 0
    done = cli("fit", records, *formula, "-o", folder)
    assert "sd(1|g)" in done.out and not (folder / "estimates").exists()
    assert cli("loglik", folder).out.split()[:5] == ["n_records", "n_missing", "loglik", "method", "status"]
    assert "also an input" in cli("fit", folder, "-o", folder).err
    assert cli("summarize", folder, "-o", folder / "summary.parquet").status == 0
    assert "would be lost" in cli("fit", records, *formula, "-o", folder).err
    assert "would be lost" in cli("fit", records, *formula, "-o", tmp_path).err


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (FORMULA, {}, "needs a `family`"),
        (FORMULA, {"family": "poisson", "reml": True}, "REML is for Gaussian"),
        (oracle.model_of("poisson"), {"family": "poisson"}, "goes with a formula"),
        ("y ~ factor(t) + (1 | g)", {"family": "poisson"}, "over 500 levels"),
        ("y ~ (1 | t) + (x | half) + (1 | other)", {"family": "poisson"}, "the likelihood allows 6,000"),
    ],
)
def test_refused(model, options, message):
    frame = replicates(100)
    with pytest.raises(fr.FastresidError, match=message):
        fr.fit(frame.assign(half=frame["t"] // 3, other=frame["t"] % 7), model, **options)
