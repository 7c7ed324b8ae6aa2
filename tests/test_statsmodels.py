"""statsmodels fits, against statsmodels' own fitted values, which include the random effects, and residuals."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.regression.mixed_linear_model import MixedLMParams

import fastresid as fr

pytestmark = pytest.mark.filterwarnings(
    "ignore::statsmodels.tools.sm_exceptions.ModelWarning", "error::fastresid.FastresidWarning"
)
F, L = sm.families, sm.families.links


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(1), 160
    g, room, x = rng.permutation(n) % 16, rng.integers(0, 3, n), rng.normal(size=n)
    size, mean = rng.integers(3, 9, n), np.exp(0.5 + 0.3 * x)
    hits = rng.binomial(size, mean / (1 + mean))
    b = rng.normal(size=(5, 16))
    frame = pd.DataFrame({"g": [f"g{k}" for k in g], "room": room, "x": x, "size": size, "hits": hits})
    frame["y"] = x + b[0, g] + b[1, g] * x + b[2 + room, g] + rng.normal(size=n)
    frame["count"], frame["positive"] = rng.poisson(mean * size), rng.gamma(4, mean / 4)
    frame["misses"], frame["share"], frame["w"] = size - hits, hits / size, rng.uniform(0.5, 2, n)
    frame.loc[[4, 50], "x"] = np.nan
    return frame.set_index(np.arange(n)[::-1] + 1000)


@pytest.mark.parametrize(
    "random",
    [
        {"re_formula": "~x"},
        {"re_formula": "~1", "vc_formula": {"slope": "0 + x"}},
        {"re_formula": "~1", "vc_formula": {"room": "0 + C(room)"}},
    ],
    ids=["correlated", "independent", "nested"],
)
def test_mixed_model(data, random):
    fit = smf.mixedlm("y ~ x + C(room, Sum)", data, groups="g", missing="drop", **random).fit()
    model, records = fr.from_statsmodels(fit, keep="w", order="size", data=data)
    got = fr.residuals(records, model, "conditional")
    assert_allclose(got["conditional_mean"], fit.fittedvalues, atol=1e-8)
    assert_allclose(got["conditional_pearson_resid"], fit.resid / np.sqrt(fit.scale), atol=1e-8)
    assert records["row_name"].to_pylist() == list(data.dropna().index)
    assert records["w"].to_pylist() == list(data.dropna().w)
    assert model.order == "size"


def test_mixed_model_from_arrays(data):
    data = data.dropna()
    exog = sm.add_constant(data.x.to_numpy())
    fit = sm.MixedLM(data.y.to_numpy(), exog, data.g.to_numpy(), exog_re=exog).fit()
    model, records = fr.from_statsmodels(fit)
    assert_allclose(fr.residuals(records, model, "conditional")["conditional_mean"], fit.fittedvalues, atol=1e-8)
    with pytest.raises(fr.FastresidError, match="Pass the pandas data frame"):
        fr.from_statsmodels(fit, keep="x")


@pytest.mark.parametrize(
    ("outcome", "family", "columns"),
    [
        ("y", F.Gaussian(), {"var_weights": "w"}),
        ("hits + misses", F.Binomial(), {}),
        ("share", F.Binomial(L.Probit()), {"var_weights": "size"}),
        ("count", F.Poisson(), {"exposure": "size", "offset": "w"}),
        ("count", F.NegativeBinomial(alpha=0.4), {}),
        ("positive", F.Gamma(L.Log()), {}),
    ],
)
def test_glm(data, outcome, family, columns):
    extra = {key: data[name] for key, name in columns.items()}
    fit = smf.glm(f"{outcome} ~ x + C(room)", data, family=family, **extra).fit()
    model, records = fr.from_statsmodels(fit, keep="g")
    got = fr.residuals(records, model, "conditional")
    assert_allclose(got["conditional_mean"], fit.fittedvalues, rtol=1e-10)
    assert_allclose(got["conditional_pearson_resid"], fit.resid_pearson / np.sqrt(fit.scale), atol=1e-10)
    assert records["g"].to_pylist() == list(data.dropna().g)
    assert model.n_fixed == 4


def poisson(data):
    return smf.glm("count ~ x + w", data, family=F.Poisson())


@pytest.mark.filterwarnings("ignore:.*full_output:FutureWarning")
@pytest.mark.parametrize(
    "fit",
    [
        lambda d, steps: poisson(d).fit(maxiter=steps),
        lambda d, steps: poisson(d).fit(method="bfgs", max_start_irls=0, maxiter=steps),
        lambda d, steps: poisson(d).fit(method="bfgs", max_start_irls=0, maxiter=steps, full_output=False),
        lambda d, steps: poisson(d).fit_constrained("w = 0.1", maxiter=steps),
        lambda d, steps: poisson(d).fit_regularized(alpha=0.01, refit=True, cnvrg_tol=1e-3, maxiter=steps),
        lambda d, steps: smf.mixedlm("y ~ x", d, groups="g").fit(method="nm", maxiter=steps),
    ],
    ids=["irls", "optimiser", "no verdict", "constrained", "regularised", "mixed"],
)
def test_only_a_fit_that_did_not_converge_is_warned_of(data, fit):
    fr.from_statsmodels(fit(data.dropna(), 200))
    stopped = fit(data.dropna(), 1)
    with pytest.warns(fr.FastresidWarning, match="did not converge"):
        fr.from_statsmodels(stopped)


def test_a_covariance_held_at_zero_is_not_a_parameter(data):
    free = MixedLMParams.from_components(np.ones(2), np.eye(2))
    fit = smf.mixedlm("y ~ x", data.dropna(), groups="g", re_formula="~x").fit(free=free)
    assert fr.from_statsmodels(fit)[0].n_parameters == 5  # two coefficients, two sds and sigma


def without_data(fit):
    fit.remove_data()
    return fit


@pytest.mark.parametrize(
    ("fit", "words"),
    [
        (lambda d: smf.ols("y ~ x", d).fit(), "MixedLM or GLM"),
        (lambda d: smf.glm("y ~ x", d), "what fit"),
        (lambda d: smf.gee("y ~ x", "g", d).fit(), "MixedLM or GLM"),
        (lambda d: smf.glm("positive ~ x", d, family=F.Tweedie()).fit(), "Tweedie family"),
        (lambda d: smf.glm("share ~ x", d, family=F.Binomial(L.Cauchy())).fit(), "Cauchy link"),
        (lambda d: smf.glm("count ~ x", d, family=F.Poisson()).fit(scale="X2"), "quasi-likelihood"),
        (lambda d: smf.glm("y ~ x", d, freq_weights=d["size"]).fit(), "freq_weights"),
        (lambda d: smf.mixedlm("y ~ 1", d, groups="g", vc_formula={"two": "0 + x + w"}).fit(), "several effects"),
        (lambda d: sm.MixedLM(d.y.values, d[["x"]].values, d.room.values).fit_regularized(), "Refit the selected"),
        (lambda d: without_data(poisson(d).fit()), "before calling remove_data"),
    ],
)
def test_refusals(data, fit, words):
    fitted = fit(data.dropna())
    with pytest.raises(fr.FastresidError, match=words):
        fr.from_statsmodels(fitted)
