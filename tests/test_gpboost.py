"""GPBoost fits, against GPBoost's own random effects and predictions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import fastresid as fr

gpb = pytest.importorskip("gpboost")
pytestmark = pytest.mark.filterwarnings("error::fastresid.FastresidWarning")
EXACT = {"matrix_inversion_method": "cholesky", "num_parallel_threads": 1}
TIGHT = {"delta_conv_mode_finding": 1e-14}


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(2), 300
    g, h, x = rng.permutation(n) % 20, rng.integers(0, 8, n), rng.normal(size=n)
    b = rng.normal(size=(3, 20)) / 2
    mu, size = np.exp(0.8 + 0.3 * x + b[0, g] + b[1, h] + b[2, g] * x / 2), rng.integers(3, 9, n)
    frame = pd.DataFrame(
        {"g": [f"g{k}" for k in g], "h": h, "one": 1.0, "x": x, "size": size, "half": np.arange(n) % 2}
    )
    frame["y"], frame["positive"] = np.log(mu) + rng.standard_t(4, n) / 2, rng.gamma(4, mu / 4)
    frame["count"], frame["rate"] = rng.negative_binomial(4, 4 / (4 + mu)), rng.beta(3 * mu, 6)
    frame["share"], frame["event"] = rng.binomial(size, frame["rate"]) / size, rng.binomial(1, frame["rate"])
    kept = rng.random(n) > 0.3
    frame["claims"], frame["visits"] = frame["positive"] * kept, rng.negative_binomial(4, 4 / (4 + 3 * mu)) * kept
    return frame


def fitted(data, likelihood="gaussian", outcome="y", groups=("g",), offset=None, params=None, **options):
    model = gpb.GPModel(likelihood=likelihood, group_data=data[list(groups)], **EXACT, **options)
    return model.fit(data[outcome], data[["one", "x"]], params=TIGHT | (params or {}), offset=offset)


def modes(records, model, factor, term="intercept"):
    """Each record's mode, solved again."""
    table = fr.summarize(records, model, "conditional", per_cluster=True).to_pandas()
    own = table[table["grouping"] == factor]
    return records.to_pandas().merge(own, how="left", on=factor.split(":"))[f"mode_{term}"]


def with_trials(data):
    return {"weights": data["size"].to_numpy(float)}


LIKELIHOODS = [
    ("gaussian_latent", "y"),
    ("gaussian_heteroscedastic", "y"),
    ("t", "y"),
    ("bernoulli_logit", "event"),
    ("bernoulli_probit", "event"),
    ("binomial_logit", "share"),
    ("binomial_probit", "share"),
    ("beta_binomial", "share"),
    ("beta", "rate"),
    ("poisson", "count"),
    ("nbinom2", "count"),
    ("nbinom1", "count"),
    ("gamma", "positive"),
    ("gamma_varying_shape", "positive"),
    ("tweedie", "claims"),
    ("tweedie_varying_dispersion", "claims"),
    ("hurdle_gamma", "claims"),
    ("hurdle_regression_gamma_varying_shape", "claims"),
    ("zero_inflated_poisson", "visits"),
    ("zero_inflated_negative_binomial", "visits"),
    ("zero_inflated_regression_negative_binomial_1", "visits"),
]


@pytest.mark.parametrize(
    ("likelihood", "outcome"), [("gaussian", "y"), *(pytest.param(*x, marks=pytest.mark.slow) for x in LIKELIHOODS)]
)
def test_likelihoods(data, likelihood, outcome):
    fit = fitted(data, likelihood, outcome, **(with_trials(data) if outcome == "share" else {}))
    model, records = fr.from_gpboost(fit)
    assert_allclose(modes(records, model, "g"), fit.predict_training_data_random_effects()["g"], atol=1e-6)
    # GPBoost predicts a new cluster, and a proportion as if from one trial.
    new = fit.predict(group_data_pred=np.full(len(data), "new"), X_pred=data[["one", "x"]], predict_var=True)
    if model.trials:
        records, model = records.drop_columns("outcome"), model.replace(trials=None)
    got = fr.residuals(records, model, "marginal", ["mean", "variance"])
    if likelihood == "t":  # GPBoost takes the squared scale for the variance
        scale, df = fit.get_aux_pars().iloc[0]
        new["var"] += stats.t(df, scale=scale).var() - scale**2
    if likelihood == "beta_binomial":  # GPBoost's own integral is a rough one
        (u, weights), eta = special.roots_hermitenorm(80), data[["one", "x"]] @ fit.get_coef().iloc[0]
        mu = (
            special.expit(np.add.outer(eta.to_numpy(), u * fit.get_cov_pars().iloc[0, 0] ** 0.5))
            @ weights
            / weights.sum()
        )
        new = {"mu": mu, "var": mu * (1 - mu)}
    assert_allclose(got["marginal_mean"], new["mu"], rtol=1e-6)
    assert_allclose(got["marginal_variance"], new["var"], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("likelihood", "outcome"), [("gaussian", "y"), ("poisson", "count")])
@pytest.mark.parametrize("dropped", [None, [True, False]])
def test_crossed_factors_with_a_slope_and_an_offset(data, likelihood, outcome, dropped):
    slope = {"group_rand_coef_data": data[["x"]], "ind_effect_group_rand_coef": [1]}
    offset = np.log(data["size"].to_numpy(float)) / 4
    fit = fitted(data, likelihood, outcome, ("g", "h"), offset, drop_intercept_group_rand_effect=dropped, **slope)
    model, records = fr.from_gpboost(fit, keep=["h", "x"], order="size", data=data)
    theirs = fit.predict_training_data_random_effects(offset=offset)
    assert [block.terms for block in model.random] == [("x",) if dropped else ("1", "x"), ("1",)]
    assert_allclose(modes(records, model, "g", "x"), theirs["g_rand_coef_x"], atol=1e-6)
    assert_allclose(modes(records, model, "h"), theirs["h"], atol=1e-6)
    assert dict(model.fixed) == dict(zip(["1", "x"], fit.get_coef().iloc[0], strict=True))


@pytest.mark.slow
def test_nested_factors_within_realisations_with_weights(data):
    data = data.assign(room=gpb.get_nested_categories(data["g"].to_numpy(), data["h"].to_numpy() % 3))
    fit = fitted(data, groups=("g", "room"), cluster_ids=data["half"], **with_trials(data))
    model, records = fr.from_gpboost(fit)
    theirs = fit.predict_training_data_random_effects()
    for name in ("g", "room"):
        assert_allclose(modes(records, model, f"cluster_ids:{name}"), theirs[name], atol=1e-6)


def boosted(data, likelihood, outcome):
    model = gpb.GPModel(likelihood=likelihood, group_data=data[["g"]], **EXACT)
    model.set_optim_params(TIGHT)
    options = {"verbose": -1, "num_threads": 1, "learning_rate": 0.05}
    return gpb.train(options, gpb.Dataset(data[["x"]], data[outcome]), gp_model=model, num_boost_round=10)


@pytest.mark.parametrize(("likelihood", "outcome"), [("gaussian", "y"), ("poisson", "count")])
def test_booster(data, likelihood, outcome, tmp_path):
    booster = boosted(data, likelihood, outcome)
    theirs = booster.predict(data[["x"]], group_data_pred=data[["g"]], pred_latent=True)
    model, records = fr.from_gpboost(booster)
    assert_allclose(records["fixed"], theirs["fixed_effect"])
    assert_allclose(modes(records, model, "g"), theirs["random_effect_mean"], atol=1e-6)
    assert (model.fixed, model.n_fixed, model.n_parameters) == ("fixed", None, None)
    with pytest.raises(fr.FastresidError, match="Give the Booster"):
        fr.from_gpboost(booster.gp_model)

    booster.save_model(str(tmp_path / "booster.json"))
    loaded = gpb.Booster(model_file=str(tmp_path / "booster.json"))
    with pytest.raises(fr.FastresidError, match="no longer holds its training"):
        fr.from_gpboost(loaded)
    model, records = fr.from_gpboost(loaded, fixed=theirs["fixed_effect"], outcome=data[outcome])
    assert_allclose(modes(records, model, "Group_1"), theirs["random_effect_mean"], atol=1e-6)


def test_a_saved_model_and_one_without_covariates_or_groups(data, tmp_path):
    fit = fitted(data, "nbinom2", "count")
    fit.save_model(str(tmp_path / "fit.json"))
    (model, records), (ours, again) = map(fr.from_gpboost, (fit, gpb.GPModel(model_file=str(tmp_path / "fit.json"))))
    assert_allclose(again["fixed"], records["fixed"])
    assert_allclose([*ours.random[0].sd, ours.parameters[0][1]], [*model.random[0].sd, model.parameters[0][1]])

    bare = gpb.GPModel(group_data=data["h"].to_numpy(), **EXACT).fit(data["y"])
    model, records = fr.from_gpboost(bare)
    assert_allclose(modes(records, model, "Group_1"), bare.predict_training_data_random_effects()["Group_1"])
    model, _ = fr.from_gpboost(gpb.GPModel(num_data=len(data), **EXACT).fit(data["y"], data[["one", "x"]]))
    assert (model.random, model.n_parameters) == ((), 3)


@pytest.mark.parametrize(
    ("likelihood", "outcome", "options", "count"),
    [
        ("t", "y", {}, 5),
        ("t_fix_df", "y", {}, 4),
        ("tweedie_fixed_p", "claims", {"likelihood_additional_param": 1.4}, 4),
        ("gamma", "positive", {"params": {"estimate_aux_pars": False}}, 3),
        ("gaussian", "y", {"params": {"estimate_cov_par_index": [1, 0]}}, 3),
    ],
)
def test_only_estimated_parameters_count(data, likelihood, outcome, options, count):
    assert fr.from_gpboost(fitted(data, likelihood, outcome, **options))[0].n_parameters == count


def test_a_fit_that_did_not_converge_is_warned_of(data):
    with pytest.warns(fr.FastresidWarning, match="did not converge"):
        fr.from_gpboost(fitted(data, params={"maxit": 1}))


@pytest.mark.parametrize(
    ("fit", "options", "words"),
    [
        (lambda d: d, {}, "Cannot convert a DataFrame"),
        (lambda d: gpb.GPModel(group_data=d[["g"]]), {}, "not been fitted"),
        (lambda d: fitted(d[:40], gp_coords=d[["x"]][:40]), {}, "Gaussian process"),
        (lambda d: fitted(d, "lognormal", "positive"), {}, "constant sd on the log scale"),
        (lambda d: fitted(d, "quasi_bernoulli_logit", "rate"), {}, "quasi_bernoulli_logit likelihood is not"),
        (lambda d: fitted(d, "poisson", "count", **with_trials(d)), {}, "multiply its log-likelihood"),
        (lambda d: fitted(d, "poisson", "count", likelihood_learning_rate=0.5), {}, "likelihood_learning_rate"),
        (lambda d: fitted(d, free_raw_data=True), {}, "free_raw_data=False"),
        (lambda d: fitted(d.assign(g=d["h"].where(d["h"] > 0))), {}, "'g' has missing labels"),
        (fitted, {"fixed": [1.0]}, "a number for each of the 300 rows"),
        (fitted, {"keep": "size"}, "Pass the table"),
        (fitted, {"keep": "size", "data": {"size": [1]}}, "but 300 were fitted"),
    ],
)
def test_refusals(data, fit, options, words):
    given = fit(data)
    with pytest.raises(fr.FastresidError, match=words):
        fr.from_gpboost(given, **options)
