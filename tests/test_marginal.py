"""Marginal moments against mpmath and closed forms, and the array functions under JAX's transformations."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import fastresid as fr
from fastresid.engine.execution import direct

TAILS = {
    "logit": (lambda x: 1 / (1 + mp.exp(-x)), lambda x: 1 / (1 + mp.exp(x))),
    "probit": (mp.ncdf, lambda x: mp.ncdf(-x)),
    "cloglog": (lambda x: -mp.expm1(-mp.exp(min(x, 9))), lambda x: mp.exp(-mp.exp(min(x, 9)))),
}
LOG_TAILS = {
    "logit": lambda x: (special.log_expit(x), special.log_expit(-x)),
    "probit": lambda x: (special.log_ndtr(x), special.log_ndtr(-x)),
    "cloglog": lambda x: (
        np.where(x < -40, x, np.log(-np.expm1(-np.exp(np.clip(x, -40, 9))))),
        -np.exp(np.minimum(x, 9)),
    ),
}


@pytest.mark.parametrize(
    ("link", "eta", "sd", "mean"),
    [
        ("logit", 1, 2, 0.64772643852587),
        ("logit", -3, 10, 0.38391056883628),
        ("logit", -30, 3, 8.4234631797726e-12),
        ("logit", 0.5, 25, 0.5079574335064),
        ("cloglog", -1, 3, 0.44410752633147),
        ("log", np.log(10), 0.5, 11.331484530668),
    ],
)
def test_worked_values(link, eta, sd, mean):
    assert fr.marginal_mean(eta, sd, link=link) == pytest.approx(mean, rel=2e-11, abs=0)


@pytest.mark.parametrize("link", TAILS)
def test_means_against_mpmath(link):
    for eta, sd in [(-30, 0.3), (-30, 5.5), (-30, 25), (-7, 1), (-0.2, 0.05), (0.3, 4), (2, 1.3), (30, 25), (3, 400)]:
        breaks = sorted(
            {*range(-18, 19, 2), *((x - eta) / sd for x in (-40, -12, -4, 0, 4, 12) if abs(x - eta) < 18 * sd)}
        )
        scale = float(fr.marginal_mean(eta, sd, link))  # mpmath's tolerance is absolute
        integrand = lambda z: TAILS[link][0](eta + sd * z) * mp.npdf(z) / scale  # noqa: B023, E731
        want = float(mp.quad(integrand, breaks, method="gauss-legendre") * scale)
        assert abs(scale - want) < 1e-11 and abs(scale / want - 1) < 1e-8, (eta, sd)


def dense_moments(link, eta, sd):
    """The mean, its complement, and the variance of a proportion of 1,000 trials."""
    want = []
    for e, s in zip(eta, sd, strict=True):
        z = np.arange(-39, 39, min(0.04, 0.2 / s))
        p, q = LOG_TAILS[link](e + s * z)
        weight = special.log_softmax(-z * z / 2)
        mean, complement, product = (np.exp(weight + x).sum() for x in (p, q, p + q))
        small = np.exp(p if mean < 0.5 else q)
        want.append((mean, complement, product / 1000 + np.exp(weight) @ (small - min(mean, complement)) ** 2))
    return np.transpose(want)


@pytest.mark.parametrize("link", TAILS)
def test_both_tails_and_the_variance_over_the_whole_range(link):
    eta, sd = (a.ravel() for a in np.meshgrid(np.linspace(-30, 30, 25) + 0.1, [1e-3, 0.2, 0.45, 1, 1.1, 2, 4, 9, 25]))
    mean, complement, variance = dense_moments(link, eta, sd)
    for got, expected in [
        (fr.marginal_mean(eta, sd, link), mean),
        (fr.residual(1, eta, "binomial", link, "response", sd), complement),
        (fr.marginal_variance(eta, sd, "binomial", link, trials=1000), variance),
    ]:
        assert_allclose(got, expected, rtol=0, atol=1e-10)
        assert_allclose(got, expected, rtol=1e-6, atol=1e-280)


@pytest.mark.slow
@pytest.mark.parametrize("link", TAILS)
def test_many_records_with_one_sd_are_interpolated_as_accurately(link, monkeypatch):
    used, prepared = [], direct._prepared
    monkeypatch.setattr(direct, "_prepared", lambda *job: used.append(prepared(*job)) or used[-1])
    for sd, low, high, inside in [(0, -5, 2, 1), (0.3, -5, 2, 1), (1, -7, 4, 1), (4, -20, 20, 1), (1, -30, 6, 0)]:
        eta = np.random.default_rng(0).uniform(low, high, 300_000)
        data = {"g": np.arange(len(eta)), "eta": eta, "y": np.full(len(eta), 1000), "n": np.full(len(eta), 1000)}
        model = fr.GLMM("binomial", "y", "eta", [fr.RandomEffect("g", sd=sd)], link=link, trials="n")
        got = fr.residuals(data, model, "marginal", ["mean", "response", "variance"])[:150]
        assert (used[-1][1].approximation is not None) == (inside or link == "logit")  # its ratio holds everywhere
        for column, expected in zip(got.columns[-3:], dense_moments(link, eta[:150], [sd or 1e-9] * 150), strict=True):
            assert_allclose(column, expected, rtol=0, atol=1e-10)
            assert_allclose(column, expected, rtol=1e-6, atol=1e-280)


@pytest.mark.parametrize(
    ("family", "link"),
    [*(oracle.case(f, keys["link"]) for f, keys in oracle.FAMILIES.items()), ("gamma", "inverse"), ("poisson", "sqrt")],
)
def test_law_of_total_variance(family, link):
    model = oracle.model_of(family, link=link)
    zero = (
        0.2 if family in ("poisson", "nbinom2", "betabinomial", "truncated_nbinom2", "tweedie", "lognormal") else None
    )
    keys = dict(model.parameters)
    n, sd = 7 if model.trials else 1, 0.1 if link == "inverse" else 0.6

    def moment(k):
        def integrand(z):
            mean, variance = oracle.distribution(model, 1.2 + sd * z, n).stats()
            return (mean if k == 1 else variance + mean**2) * stats.norm.pdf(z)

        return (1 - (zero or 0)) * integrate.fixed_quad(integrand, -9, 9, n=100)[0] / n**k

    got = fr.marginal_variance(1.2, sd, family, link, trials=n if model.trials else None, zero_inflation=zero, **keys)
    assert got == pytest.approx(moment(2) - moment(1) ** 2, rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["truncated_poisson", "truncated_nbinom1", "tweedie", "ordbeta"])
def test_moments_of_a_family_that_is_not_quadratic(family):
    eta, z = np.linspace(-6, 6, 13), np.linspace(-9, 17, 5001)
    for sd, copies in itertools.product([0.0, 0.3, 1.0, 3.0], [1, 3000]):  # many records take a table
        model = oracle.model_of(family, sd)
        mean, variance = oracle.distribution(
            model, np.clip(eta[:, None] + sd * z, -25, 25 if family == "ordbeta" else None)
        ).stats()
        weights = special.softmax(-z * z / 2)
        first = mean @ weights
        data = {"eta": np.tile(eta, copies), "y": np.ones(13 * copies), "g": np.arange(13 * copies)}
        got = fr.residuals(data, model, "marginal", ["mean", "variance"]).slice(0, 13)
        assert_allclose(got["marginal_mean"], first, rtol=1e-9)
        assert_allclose(got["marginal_variance"], (variance + (mean - first[:, None]) ** 2) @ weights, rtol=1e-8)
    with pytest.warns(fr.FailedGroupsWarning, match="sd is too large to integrate over"):
        fr.residuals(
            {"eta": [0], "y": [1], "g": [1]}, oracle.model_of(family, 301 if family == "ordbeta" else 15), "marginal"
        )


@pytest.mark.slow
def test_array_functions_under_jit_vmap_and_grad():
    eta, sd = np.array([-2.0, 0.0, 1.0]), 2.0
    slope = [integrate.quad(lambda z, e=e: stats.logistic.pdf(e + sd * z) * stats.norm.pdf(z), -9, 9)[0] for e in eta]
    assert_allclose(jax.jit(jax.vmap(jax.grad(fr.marginal_mean), (0, None)))(jnp.asarray(eta), sd), slope, rtol=1e-5)
    assert_allclose(jax.vmap(jax.jit(fr.marginal_mean), (0, None))(eta, sd), fr.marginal_mean(eta, sd), rtol=1e-6)
    with jax.enable_x64(True):
        assert jax.grad(fr.marginal_mean, 1)(0.3, 0.5, "log") == pytest.approx(0.5 * np.exp(0.3 + 0.125), rel=1e-12)
        square = jax.jit(jax.grad(lambda x: fr.residual(3.0, x, "poisson", kind="deviance") ** 2))
        assert square(0.2) == pytest.approx(2 * (np.exp(0.2) - 3), rel=1e-12)
    assert not jax.config.jax_enable_x64


def test_array_functions_broadcast_and_refuse():
    got = fr.marginal_mean([[0.0], [np.nan]], [0.0, 1.0], "log")
    assert_allclose(got, [[1, np.exp(0.5)], [np.nan, np.nan]])
    with pytest.raises(fr.FastresidError, match="sd has the value -1"):
        fr.marginal_mean(0, -1)
    with pytest.raises(fr.FastresidError, match="invalid mean"):
        fr.marginal_mean(0.5, 1, "inverse")
