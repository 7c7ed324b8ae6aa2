"""The fixed design, the standard errors and the long random effects that the R exporter writes."""

import pandas as pd
import pytest
from exporter.running import assert_modes_match, cases, exported, parameters, read, run_r
from numpy.testing import assert_allclose

import fastresid as fr


@pytest.fixture(scope="module")
def designs(tmp_path_factory):
    return run_r("designs.R", tmp_path_factory.mktemp("designs"))


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return run_r("long.R", tmp_path_factory.mktemp("long"))


TERMS = {
    "products": ["1", "f[2]", "f[3]", "x", "flag[TRUE]", "f[2]:x", "f[3]:x", "flag[FALSE]:w", "flag[TRUE]:w", "x:w"],
    "cells": [f"f[{f}]:flag[{flag}]" for flag in ("FALSE", "TRUE") for f in (1, 2, 3)],
    "bands": ["1", "band[(1,1.5]]", "band[(1.5,2]]", "quoted[c:\\ d, e]:x", "quoted[plain]:x", 'quoted[say "b"]:x'],
    "numerals": ["1", "dose[0.5]", "dose[1e+05]"],
    "unreadable": ["1", "odda_b", "oddNA"],
    "bases": [
        *["1", "poly_time_2_1", "poly_time_2_2", "log_w", "flag[TRUE]", "rank.L", "rank.Q", "log_w:flag[TRUE]"],
        "my_x:factor_hit[0]",
    ],
    "summed": ["1", "f1", "f2", "flag[TRUE]"],
    "aliased": ["1", "twin[TRUE]", "hc", "hd", "he", "hf"],
    "named": ["1", *(f"outcome_1[{level}]" for level in "bcdef")],
    "many_levels": ["1", *(f"wide[{level}]" for level in range(2, 111))],
    "many_columns": None,
    "empty": None,
    "mapped": ["1", "f2_f3"],
    "sparse": ["1", "x", "f[2]", "f[3]", "x:f[2]", "x:f[3]"],
}


@pytest.mark.parametrize("form", ["", "csv"])
@pytest.mark.parametrize("case", cases("designs.R"))
def test_the_fixed_terms_give_the_fitted_values(designs, case, form):
    records, model = exported(designs / case, form)
    want, table = pd.read_csv(designs / case / "expected.csv")["mean"], parameters(designs / case / form)
    assert_allclose(fr.residuals(records, model, "conditional")["conditional_mean"], want, atol=1e-9)
    assert_allclose(read(records).fixed, want, atol=1e-9)
    assert len(table) == model.n_fixed + 1 == model.n_parameters
    assert model.offset == ("offset" if case in ("named", "mapped") else None)
    if TERMS[case] is None:
        assert model.fixed == "fixed" and len(read(records).columns) == 3
    else:
        assert list(dict(model.fixed)) == list(table.index[:-1]) == TERMS[case]
        assert_allclose(list(dict(model.fixed).values()), table.estimate[:-1], rtol=1e-12)


@pytest.mark.parametrize(
    ("case", "names"),
    [
        ("lmer", ["sd(1|g)", "sd(x|g)", "cor(1,x|g)", "sigma"]),
        ("lme", ["sd(1|g)", "sd(x|g)", "cor(1,x|g)", "sigma"]),
        ("negbin", ["theta"]),
        ("tmb", ["sd(1|g)", "zero_inflation", "theta"]),
        ("tmb_reml", ["sd(1|g)", "zero_inflation", "theta"]),
        ("gam", ["sd(1|g)", "sigma"]),
    ],
)
def test_parameters_have_the_packages_standard_errors(designs, case, names):
    got, want = parameters(designs / case), pd.read_csv(designs / case / "expected.csv", index_col=0)
    assert list(got.index) == ["1", "x", *names]
    assert_allclose(got.estimate, want.estimate, rtol=1e-8)
    assert_allclose(got.std_error, want.std_error, rtol=1e-5)  # the delta method takes differences of 1e-6


@pytest.mark.parametrize("method", ["GCV.Cp", "REML"])
def test_an_aliased_column_of_a_gam_is_dropped_as_lm_drops_it(designs, method):
    model = exported(designs, method)[1]
    assert (list(dict(model.fixed)), model.n_fixed, model.offset) == (["1", "x"], 2, None)
    assert_allclose(parameters(designs / method)[:2], pd.read_csv(designs / method / "expected.csv", index_col=0))


@pytest.mark.parametrize(
    ("name", "fixed"),
    [
        ("same", {"1": "b_intercept", "x": "b_x", "f[2]": "b_f[2]", "f[3]": "b_f[3]"}),
        ("labels", {"1": "b_intercept", "x_1": "b_x_1_1", "f[2]": "b_f[2]", "f[3]": "b_f[3]"}),
        ("ordered", {"1": "b_intercept"} | {f"h_1[{level}]": f"b_h_1[{level}]" for level in "bcdef"}),
        ("parameter", {"1": "b_intercept", "sigma_1": "b_sigma_1"}),
        *((name, "fixed") for name in ("levels", "references", "aliases", "formulas", "released")),
    ],
)
def test_a_loop_has_fixed_terms_unless_its_fits_differ_in_them(designs, name, fixed):
    model, want = (
        fr.load_model(designs / name / "model.toml"),
        pd.read_csv(designs / "loops.csv").query("name == @name"),
    )
    assert model.to_dict()["fixed"] == fixed
    options = {"by": "replicate", "estimates": designs / name / "estimates"}
    got = fr.summarize(designs / name / "records", model, "conditional", **options).to_pandas().sort_values("replicate")
    assert_allclose(got.rmse**2 * got.n_records, want.rss, rtol=1e-9)
    assert list(got.df) == list(want.df)


@pytest.mark.parametrize("name", ["same", "released"])
def test_a_loops_estimates_have_coefficients_and_standard_errors(designs, name):
    row = pd.concat(map(read, (designs / name / "estimates").iterdir())).set_index("replicate").loc[2]
    got = [[row[f"b_{term}"], row[f"se_{term}"]] for term in ("intercept", "x", "f[2]", "f[3]")]
    assert_allclose(got, pd.read_csv(designs / "coefficients.csv", index_col=0), rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "distinct"), [("ar1", 40), ("ou", 154), ("exp", 18), ("cs", 19), ("diag", 18)])
def test_a_long_random_effect_is_one_factor_and_its_distinct_estimates(long, case, distinct):
    records, model = exported(long, case)
    want, task = pd.read_csv(long / case / "expected.csv")["mean"], long / case / "task"
    assert_allclose(fr.residuals(records, model, "conditional")["conditional_mean"], want, atol=1e-6)
    assert_modes_match(long / case, atol=1e-6)
    assert len(read(records).columns) <= 6
    got = fr.residuals(
        task / "records", task / "model.toml", "conditional", by="replicate", estimates=task / "estimates"
    )
    assert_allclose(got["conditional_mean"], want, atol=1e-6)
    (estimates,) = (task / "estimates").iterdir()
    assert sum(name.startswith(("sd_", "cor_")) for name in read(estimates)) == distinct
