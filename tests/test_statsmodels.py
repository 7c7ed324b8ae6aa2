"""statsmodels fits, against statsmodels' own fitted values, which include the random effects, and residuals."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.discrete import truncated_model as cut
from statsmodels.othermod.betareg import BetaModel
from statsmodels.regression.mixed_linear_model import MixedLMParams

import fastresid as fr

pytestmark = pytest.mark.filterwarnings(
    "ignore::statsmodels.tools.sm_exceptions.ModelWarning", "error::fastresid.FastresidWarning"
)
F, L = sm.families, sm.families.links


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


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
    frame["spread"] = rng.negative_binomial(3, 3 / (3 + 2 * mean)) * (rng.random(n) > 0.15 * frame["w"])
    frame["odd"], frame["rate"] = hits % 2, rng.beta(3 * mean, 3)
    frame["claims"] = frame["positive"] * (frame["spread"] > 0)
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
        slow("claims", F.Tweedie(var_power=1.4), {"var_weights": "w"}),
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


@pytest.mark.parametrize("weighted", [False, True])
def test_least_squares(data, weighted):
    fit = (smf.wls("y ~ x + C(room)", data, weights=data.w) if weighted else smf.ols("y ~ x + C(room)", data)).fit()
    model, records = fr.from_statsmodels(fit)
    got = fr.residuals(records, model, "conditional")
    assert_allclose(got["conditional_mean"], fit.fittedvalues, atol=1e-10)
    assert_allclose(got["conditional_pearson_resid"], fit.resid_pearson, atol=1e-10)


def test_the_model_holds_the_coefficients(data):
    data = data.assign(x_w=1.0, fixed=data.y)
    fit = smf.glm("count ~ x + x:w + fixed + C(room)", data, family=F.Poisson(), exposure=data["size"]).fit()
    model, records = fr.from_statsmodels(fit, keep=["x", "x_w"])
    terms = ["1", "C_room_T.1", "C_room_T.2", "x", "x_w_", "fixed_"]
    assert dict(model.fixed) == dict(zip(terms, fit.params, strict=True))
    assert_allclose(records[model.offset], np.log(data.dropna()["size"]))
    assert_allclose(np.exp(records["fixed"]), fit.fittedvalues)


@pytest.mark.parametrize(
    "fit",
    [
        lambda d: poisson(d).fit_constrained("w = 0.1"),
        lambda d: smf.poisson("count ~ x + w", d).fit_constrained("w = 0.1", disp=0),
        lambda d: smf.ols("y ~ x + I(2 * x)", d).fit(),
    ],
)
def test_coefficients_that_were_not_all_free_stay_a_column(data, fit):
    fitted = fit(data.dropna())
    model, records = fr.from_statsmodels(fitted)
    assert (model.fixed, model.n_fixed) == ("fixed", 2)
    assert_allclose(fr.residuals(records, model, "conditional")["conditional_mean"], fitted.predict(), atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [smf.logit, smf.probit])
def test_binary_models(data, kind):
    data = data.dropna()
    fit = kind("odd ~ x", data, offset=data.w / 4).fit(disp=0)
    model, records = fr.from_statsmodels(fit)
    got = fr.residuals(records, model, "conditional")
    assert_allclose(got["conditional_mean"], fit.predict(), rtol=1e-10)
    assert_allclose(got["conditional_pearson_resid"], fit.resid_pearson, rtol=1e-10)


def counts(kind, data, steps=2000, **options):
    options = {key: value(data) if callable(value) else value for key, value in options.items()}
    return kind(data["spread"], sm.add_constant(data[["x"]]), **options).fit(method="nm", disp=0, maxiter=steps)


OFFSET, EXPOSURE = {"offset": lambda d: d.w.to_numpy() / 4}, {"exposure": lambda d: d["size"].to_numpy()}
INFLATION = {"exog_infl": lambda d: sm.add_constant(d[["w"]])}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "family"),
    [
        (sm.Poisson, OFFSET | EXPOSURE, "poisson"),
        (sm.NegativeBinomial, EXPOSURE, "nbinom2"),
        (sm.NegativeBinomial, {"loglike_method": "nb1"}, "nbinom1"),
        (sm.NegativeBinomial, {"loglike_method": "geometric"}, "nbinom2"),
        (sm.NegativeBinomialP, {}, "nbinom2"),
        (sm.NegativeBinomialP, {"p": 1}, "nbinom1"),
        (sm.NegativeBinomialP, {"p": 1.5}, "nbinom2"),
        (sm.GeneralizedPoisson, OFFSET, "genpois"),
        (sm.GeneralizedPoisson, {"p": 2}, "genpois"),
        (cut.TruncatedLFPoisson, OFFSET, "truncated_poisson"),
        (cut.TruncatedLFPoisson, {"truncation": -1}, "poisson"),
        (cut.TruncatedLFNegativeBinomialP, {}, "truncated_nbinom2"),
        (cut.TruncatedLFNegativeBinomialP, {"p": 1}, "truncated_nbinom1"),
        (cut.TruncatedLFGeneralizedPoisson, {}, "truncated_genpois"),
        (sm.ZeroInflatedPoisson, OFFSET | EXPOSURE, "poisson"),
        (sm.ZeroInflatedPoisson, INFLATION | {"inflation": "probit"}, "poisson"),
        (sm.ZeroInflatedNegativeBinomialP, INFLATION, "nbinom2"),
        (sm.ZeroInflatedGeneralizedPoisson, {}, "genpois"),
        (cut.HurdleCountModel, {}, "truncated_poisson"),
        (cut.HurdleCountModel, {"dist": "negbin"}, "truncated_nbinom2"),
        (cut.HurdleCountModel, {"dist": "negbin", "p": 1, "zerodist": "negbin"}, "truncated_nbinom1"),
    ],
    ids=lambda value: getattr(value, "__name__", None) or ("-".join(value) if isinstance(value, dict) else value),
)
def test_count_models(data, kind, options, family):
    """The moments are summed from the probabilities of the likelihood that was fitted."""
    data = data.dropna()
    fit = counts(kind, data, **options)
    model, records = fr.from_statsmodels(fit, keep="g", data=data)
    used = data[data["spread"] > 0] if family.startswith("truncated") and not model.zero_inflation else data
    assert (model.family, model.n_parameters, [term for term, _ in model.fixed]) == (
        family,
        len(fit.params),
        ["1", "x"],
    )
    assert (records["row_name"].to_pylist(), records["g"].to_pylist()) == (list(used.index), list(used.g))

    k = np.arange(int(len(used) < len(data)), 400)
    options = {key: value(used) if callable(value) else value for key, value in options.items()}
    if kind is cut.HurdleCountModel:
        p = np.asarray(fit.predict(which="prob", y_values=k)).T
    else:
        exog, params = sm.add_constant(used[["x"]]), np.asarray(fit.params)
        p = np.exp([loglikeobs(kind(np.full(len(used), count), exog, **options), params) for count in k])
    got = fr.residuals(records, model, "conditional", ["mean", "variance"])
    if family != "truncated_nbinom1":  # statsmodels' predicted mean is then not that of its own probabilities
        assert_allclose(got["conditional_mean"], fit.predict(), rtol=1e-9)
    assert_allclose(got["conditional_mean"], k @ p, rtol=1e-9)
    assert_allclose(got["conditional_variance"], k**2 @ p - (k @ p) ** 2, rtol=1e-8)


def loglikeobs(model, params):
    model._transparams = False  # fit() would leave it so
    return model.loglikeobs(params)


def test_a_truncated_fit_with_exposure_is_right_or_refused(data):
    fit = counts(cut.TruncatedLFPoisson, data.dropna(), **EXPOSURE)
    mu, y = fit.predict(which="mean-main"), fit.model.endog
    if np.isclose(fit.llf, np.sum(stats.poisson.logpmf(y, mu) - stats.poisson.logsf(0, mu))):
        assert_allclose(np.exp(fr.from_statsmodels(fit)[1]["fixed"]), mu)
    else:
        with pytest.raises(fr.FastresidError, match="Refit with offset"):
            fr.from_statsmodels(fit)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"exog_precision_formula": "w", "link": L.Probit()}])
def test_beta_regression(data, options):
    fit = BetaModel.from_formula("rate ~ x", data.dropna(), **options).fit(disp=0)
    model, records = fr.from_statsmodels(fit)
    got = fr.residuals(records, model, "conditional", ["mean", "variance"])
    assert_allclose([got["conditional_mean"], got["conditional_variance"]], fit.get_distribution().stats(), rtol=1e-10)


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
        lambda d, steps: counts(sm.NegativeBinomial, d, steps),
        lambda d, steps: counts(sm.ZeroInflatedPoisson, d, steps),
        lambda d, steps: counts(cut.TruncatedLFPoisson, d, steps),
        lambda d, steps: counts(cut.HurdleCountModel, d, steps),
        lambda d, steps: BetaModel.from_formula("rate ~ x", d).fit(disp=0, maxiter=steps),
    ],
    ids=[
        "irls",
        "optimiser",
        "no verdict",
        "constrained",
        "regularised",
        "mixed",
        "counts",
        "inflated",
        "truncated",
        "hurdle",
        "beta",
    ],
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
        (lambda d: smf.gls("y ~ x", d).fit(), "MixedLM, GLM, OLS"),
        (lambda d: smf.ols("y ~ x", d).fit_regularized(alpha=0.1), "what fit"),
        (lambda d: smf.poisson("count ~ x", d).fit_regularized(alpha=1, disp=0), "penalised"),
        (lambda d: counts(cut.TruncatedLFPoisson, d, truncation=1), "truncation=1"),
        (lambda d: smf.glm("y ~ x", d), "what fit"),
        (lambda d: smf.gee("y ~ x", "g", d).fit(), "MixedLM, GLM, OLS"),
        (lambda d: smf.glm("positive ~ x", d, family=F.Tweedie()).fit(), "var_power is 1, but"),
        (lambda d: smf.glm("positive ~ x", d, family=F.InverseGaussian(L.Log())).fit(), "InverseGaussian family"),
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
