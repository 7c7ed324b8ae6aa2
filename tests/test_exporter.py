"""The R exporter, against what lme4 and glmmTMB report for the same fits. These run real R."""

import re

import numpy as np
import pandas as pd
import pytest
from exporter.running import assert_modes_match, cases, exported, run_r
from numpy.testing import assert_allclose

import fastresid as fr
from fastresid.io.sources import open_source
from fastresid.io.values.columns import Role

CASES = cases("fits.R")


@pytest.fixture(scope="module")
def fits(tmp_path_factory):
    return run_r("fits.R", tmp_path_factory.mktemp("fits"))


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    return run_r("loop.R", tmp_path_factory.mktemp("loop"))


def test_the_command_prints_the_script(cli):
    done = cli("exporter")
    assert (done.status, done.err) == (0, "")
    assert "\nfastresid_export <- " in done.out
    assert done.out.isascii()  # so that it survives any terminal's encoding


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_resolved_modes_and_residuals_match_the_package(fits, case):
    records, model = exported(fits, case)
    assert not any(block.modes for block in model.random)
    want, got = pd.read_csv(fits / case / "expected.csv"), fr.residuals(records, model, "conditional")
    assert_allclose(got["conditional_mean"], want["mean"], rtol=1e-6)
    assert_allclose(got["conditional_pearson_resid"], want["pearson"], atol=1e-6)
    assert len(got) - model.n_parameters == want["df"][0]
    assert bool(model.conditional_only) == (case in ("glmer_gamma", "glmer_gaussian"))
    if case != "tmb_reduced":  # for which R reports latent scores, and not modes
        assert_modes_match(fits / case, atol=1e-6)


@pytest.mark.parametrize("case", ["tmb_smooth", "tmb_smooths", "tmb_smooths_mixed"])
def test_a_smooth_is_part_of_the_fixed_predictor(fits, case):
    records, model = exported(fits, case)
    assert [block.cluster for block in model.random] == (["g"] if case == "tmb_smooths_mixed" else [])
    got, want = fr.residuals(records, model, "marginal").to_pandas(), pd.read_csv(fits / case / "expected.csv")["mean"]
    if model.random:
        modes = pd.read_csv(fits / case / "modes-g.csv", index_col=0).iloc[:, 0]
        want -= modes[got.g.astype(int)].to_numpy()
    assert_allclose(got.marginal_mean, want, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "tmb_gaussian",
        "tmb_binomial",
        "tmb_poisson",
        "tmb_nbinom2",
        "tmb_nbinom1",
        "tmb_gamma",
        "tmb_beta",
        "tmb_betabinomial",
    ],
)
def test_a_refit_reaches_the_laplace_likelihood_of_glmmtmb(fits, case):
    ours = fr.fit(fits / case, method="laplace").summary["loglik"][0].as_py()
    theirs = pd.read_csv(fits / case / "expected.csv")["loglik"][0]
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_coefficients_that_map_fixes_or_ties_are_not_counted(fits):
    assert exported(fits, "tmb_mapped")[1].n_fixed == 2


def test_a_missing_outcome_keeps_its_row(loop):
    assert list(pd.read_csv(loop / "gap" / "records.csv").outcome.isna()) == [row == 1 for row in range(60)]


@pytest.mark.parametrize(
    "work",
    [
        lambda *given: fr.residuals(*given, "marginal"),
        lambda *given: fr.residuals(*given, "loo"),
        lambda *given: fr.summarize(*given, "sequential"),
        lambda *given: fr.summarize(*given, "marginal"),
        lambda *given: fr.check(*given),
        lambda *given: fr.simulate(*given, clusters="new"),
    ],
)
def test_nothing_is_integrated_over_the_sd_of_a_glmer_fit_with_a_free_scale(fits, work):
    with pytest.raises(fr.FastresidError, match="Refit it with glmmTMB"):
        work(*exported(fits, "glmer_gamma"))


def test_a_task_of_such_fits_is_summarised_without_the_marginal_target_and_is_no_study(loop, tmp_path):
    given, options = (loop / "gamma" / "records", loop / "gamma" / "model.toml"), {"by": "replicate"}
    options["estimates"] = loop / "gamma" / "estimates"
    summary = fr.summarize(*given, **options).to_pandas().set_index("target")
    assert summary.status["conditional"] == "ok"
    assert re.match("skipped.*glmmTMB", summary.status["marginal"]) and np.isnan(summary.rmse["marginal"])
    with pytest.raises(fr.FastresidError, match="Refit it with glmmTMB"):
        fr.study(*given, tmp_path / "out", **options)


@pytest.mark.parametrize("folder", ["default", "csv"])
def test_a_loop_gives_records_and_a_row_of_estimates_for_every_fit(loop, folder):
    study, by = loop / folder, ["scenario", "replicate"]
    names = dict.fromkeys([*by, "error"], Role.LABEL) | dict.fromkeys(["converged", "n_records"], Role.NUMBER)
    assert [tuple(row.values()) for row in open_source(study / "estimates").read(names).to_pylist()] == [
        ("b", 1, "no luck", False, 0),
        ("a", 1, None, True, 59),
        ("a", 2, None, True, 58),
        ("a", 3, None, True, 57),
        ("a", 4, "it broke", False, 0),
        ("a", 5, None, False, 57),
    ]
    files = sorted((study / "records").iterdir())
    held = [set(open_source(file).read({"replicate": Role.LABEL})["replicate"].to_pylist()) for file in files]
    assert held == [{1, 2}, {3, 5}]

    estimates = open_source(study / "estimates", gaps=True)
    got = fr.summarize(study / "records", study / "model.toml", "conditional", by=by, estimates=estimates)
    want = pd.read_csv(loop / "expected.csv").query("folder == @folder")
    assert_allclose(got["pearson_chi2"][:3], want.chi2, rtol=1e-8)
    assert got["df"][:3].to_pylist() == list(want.df)


@pytest.mark.parametrize("folder", ["default", "csv"])
def test_kept_columns_follow_the_fitted_rows(loop, folder):
    roles = {"row_name": Role.LABEL, "visit": Role.ORDER, "site": Role.LABEL}
    kept = open_source(loop / folder / "records").read(roles)[:3].to_pydict()
    assert kept == {"row_name": [2, 3, 4], "visit": [4, 3, 2], "site": ['a "b", c', "x ", "NA"]}
    assert fr.load_model(loop / folder / "model.toml").order == "visit"


def test_csv_keeps_every_digit(loop):
    for name, column in [("records", "fixed"), ("estimates", "sd_g_intercept")]:
        a, b = (open_source(loop / f / name, gaps=True).read({column: Role.NUMBER}) for f in ("default", "csv"))
        assert a.to_pydict() == b.to_pydict()


REFUSALS = {
    "weights": "multiply the log-likelihood",
    "counted": "multiply the log-likelihood",
    "family": "compois family is not supported",
    "link": "cauchit link is not supported",
    "inflation": "random effects in ziformula",
    "zeros": "zero inflation of the gaussian family",
    "terms": "65 terms, and at most 64",
    "membership": "each record's own clusters",
    "tied": "`map` fixes or ties",
    "disguised": "s(g) is a random effect",
    "class": "cannot export a data.frame fit. Give a fit from lm",
    "subclass": "cannot export a rlm fit",
    "mlm": "mlm fit. Fit each outcome by itself",
    "quasi": "quasipoisson family defines no distribution. For overdispersion, use",
    "inverse": "inverse.gaussian family is not supported. Use gaussian",
    "changed": "changed or are gone. Refit it with model = TRUE",
    "gone": "changed or are gone. Refit it with model = TRUE",
    "correlation": "residual correlation corAR1 is not supported. Remove it",
    "gls": "gls fit. Use lm with weights",
    "nlme": "nlme fit. It is not linear",
    "pql": "glmmPQL fit. It has no likelihood",
    "gamm": "gamm fit. Use gam or bam",
    "gamm_gam": "gamm fit. Use gam or bam",
    "gamm_lme": "gamm fit. Use gam or bam",
    "gamm_pql": "gamm fit. Use gam or bam",
    "location": "gaulss family is not supported",
    "scale": "scale is not 1 defines no distribution",
    "rho": "residual correlation `rho` is not supported",
    "scat": "weights of betar and scat multiply the log-likelihood",
    "penalty": "s(g) has a penalty of its own",
    "parapen": "penalties from paraPen or H are not supported",
    "column": "no plain column 'site'",
    "model": "Give each model its own folder",
    "labels": "single named values",
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals(loop, case):
    message = pd.read_csv(loop / "refusals.csv", index_col=0).messages[case]
    if case == "disguised" and pd.isna(message):
        pytest.skip("this glmmTMB cannot fit the case")
    assert REFUSALS[case] in message
    assert not (loop / "no").exists()
