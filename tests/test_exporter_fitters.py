"""Exports from stats, MASS, nlme and mgcv, and of glmmTMB's less common families, against each package's results."""

import jax
import numpy as np
import pandas as pd
import pytest
from exporter.running import assert_modes_match, cases, exported, parameters, read, run_r
from numpy.testing import assert_allclose

import fastresid as fr
from fastresid.kernels.families import FAMILIES
from fastresid.kernels.families.base import Data
from fastresid.kernels.links import LINKS

pytestmark = pytest.mark.slow
FITTERS, TMB_FAMILIES = cases("fitters.R"), cases("families.R")


@pytest.fixture(scope="module")
def fitters(tmp_path_factory):
    return run_r("fitters.R", tmp_path_factory.mktemp("fitters"))


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return run_r("families.R", tmp_path_factory.mktemp("families"))


@pytest.mark.parametrize("case", FITTERS)
def test_resolved_modes_and_residuals_match_the_fitter(fitters, case):
    records, model = exported(fitters, case)
    want, got = pd.read_csv(fitters / case / "expected.csv"), fr.residuals(records, model, "conditional")
    assert_allclose(got["conditional_mean"], want["mean"], rtol=1e-6, atol=1e-9)
    assert_allclose(got["conditional_pearson_resid"], want["pearson"], atol=1e-6)
    assert_modes_match(fitters / case, atol=1e-6)
    if not case.startswith(("gam", "bam")):  # mgcv counts effective degrees of freedom
        assert model.n_parameters == want["count"][0]


@pytest.mark.parametrize("case", FITTERS)
def test_coefficients_and_their_errors_are_those_of_the_summary(fitters, case):
    want = pd.read_csv(fitters / case / "coefficients.csv", index_col=0)
    assert_allclose(parameters(fitters / case)[: len(want)], want, rtol=1e-8)


@pytest.mark.parametrize(
    ("case", "counts"),
    [
        ("gam_gaussian", (4, 8)),  # 1, two levels and the line in s(time); three smoothing parameters and sigma
        ("gam_by", (5, 6)),  # 1, x and three unpenalised columns; sigma, since `sp` is given
        ("gam_nb", (2, 4)),
        ("gam_negbin", (2, 3)),
        ("gam_tw", (2, 5)),
        ("gam_scat", (2, 5)),
    ],
)
def test_a_gam_counts_unpenalised_coefficients_and_smoothing_parameters(fitters, case, counts):
    model = exported(fitters, case)[1]
    assert (model.n_fixed, model.n_parameters) == counts


def test_every_family_is_a_case():
    assert all(any(case.endswith(name) for case in cases("fits.R") + TMB_FAMILIES) for name in FAMILIES)


@pytest.mark.parametrize("case", TMB_FAMILIES)
def test_the_parameters_give_glmmtmbs_log_likelihood(families, case):
    path, model = exported(families, f"{case}/plain")
    records = read(path)
    values = model.distribution_parameters
    own = {key: records[value].to_numpy() if isinstance(value, str) else value for key, value in values.items()}
    with jax.enable_x64(True):
        mean = LINKS[model.link].mean(records.fixed.to_numpy())
        total = np.sum(jax.jit(model.distribution.log_density)(mean, Data(records.outcome.to_numpy(), own)))
    assert_allclose(total, float((families / case / "loglik.txt").read_text()), rtol=1e-8)


@pytest.mark.parametrize("case", TMB_FAMILIES)
def test_resolved_modes_and_means_match_glmmtmb(families, case):
    records, model = exported(families, case)
    want, got = pd.read_csv(families / case / "expected.csv"), fr.residuals(records, model, "conditional")
    assert_allclose(got["conditional_mean"], want["mean"], rtol=1e-6)
    assert len(got) - model.n_parameters == want["df"][0]
    assert_modes_match(families / case, atol=1e-6)


@pytest.mark.parametrize("case", [case for case in TMB_FAMILIES if not case.endswith(("varying", "inflated"))])
def test_a_refit_reaches_the_laplace_likelihood_of_glmmtmb(families, case):
    theirs = float((families / case / "laplace.txt").read_text()) if exported(families, case) else None
    assert fr.fit(families / case, method="laplace").summary["loglik"][0].as_py() == pytest.approx(theirs, abs=1e-4)
