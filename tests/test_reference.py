"""Agreement with lme4 and glmmTMB. reference/make.R stores their values."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastresid as fr

CASES = sorted(Path(__file__).with_name("reference").glob("*.json"))


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(path, marks=[pytest.mark.slow] * path.stem.endswith(("beta", "nbinom1", "cloglog")))
        for path in CASES
    ],
    ids=lambda path: path.stem,
)
def test_matches_r(case):
    stored, records = json.loads(case.read_text()), case.with_suffix(".csv")
    model, want = fr.GLMM(**stored["model"]), pd.read_csv(records)
    kinds = ["response", "pearson"] + ["deviance"] * ("deviance" in want)
    got = fr.residuals(records, model, "conditional", kinds).to_pandas()
    observed = want[model.outcome] / (want[model.trials] if model.trials else 1)
    assert_allclose(observed - got["conditional_response_resid"], want["mean"], rtol=1e-6)
    for kind in kinds[1:]:
        assert_allclose(got[f"conditional_{kind}_resid"], want[kind], atol=1e-5)

    got = fr.residuals(records, model, "marginal", ["mean", "variance"]).to_pandas()
    for name in ("marginal_mean", "marginal_variance"):
        assert_allclose(got[name][:12], want[name][:12], rtol=1e-9)

    summary = fr.summarize(records, model, "conditional").to_pylist()[0]
    assert summary["df"] == stored["summary"]["df"]
    assert summary["pearson_chi2"] == pytest.approx(stored["summary"]["pearson_chi2"], rel=1e-6)


@pytest.mark.parametrize("name", ["cbpp", "sleepstudy-weighted"])
def test_modes_and_their_sds_match_ranef(name):
    case = next(path for path in CASES if path.stem == name)
    stored = json.loads(case.read_text())
    clusters = fr.summarize(case.with_suffix(".csv"), stored["model"], "conditional", per_cluster=True)
    assert_allclose(clusters["mode_intercept"], stored["summary"]["modes"], atol=1e-6)
    assert_allclose(clusters["mode_sd_intercept"], stored["summary"]["mode_sds"], rtol=1e-6)
    assert np.sum(clusters["pearson_chi2"]) == pytest.approx(stored["summary"]["pearson_chi2"], rel=1e-6)
