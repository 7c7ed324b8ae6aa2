import jax
import mpmath as mp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose

from fastresid.kernels.families.base import Data
from fastresid.kernels.links import LINKS
from fastresid.kernels.numerics import elementary, special

X = np.exp(np.random.default_rng(0).uniform(-25, 25, 60))


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True), mp.workdps(60):
        yield


def exact(function, values):
    return [float(function(mp.mpf(x))) for x in values]


def stirling(x):
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


def test_logarithms():
    x = np.concatenate([X, 1 + X[X < 1], [1e-300, 1e300]])
    assert_allclose(jax.jit(elementary.log)(x), exact(mp.log, x), rtol=1e-15)
    x = np.concatenate([X, -X[X < 1]])
    assert_allclose(jax.jit(elementary.log1p)(x), exact(mp.log1p, x), rtol=1e-15)
    assert_allclose(jax.jit(elementary.log)(np.array([0, np.inf, -1, np.nan])), [-np.inf, np.inf, np.nan, np.nan])


def test_exponentials():
    x = np.concatenate([X[X < 700], -X[X < 700], np.linspace(-707, 709.7, 60)])
    assert_allclose(jax.jit(elementary.exp)(x), exact(mp.exp, x), rtol=5e-16)
    assert_allclose(jax.jit(elementary.expm1)(x), exact(mp.expm1, x), rtol=5e-16)
    x = np.array([-np.inf, -800, 709.8, np.inf, np.nan])
    assert_allclose(jax.jit(elementary.exp)(x), [0, 0, np.inf, np.inf, np.nan])
    assert_allclose(jax.jit(elementary.expm1)(x), [-1, -1, np.inf, np.inf, np.nan])


def test_stirling_error_and_digamma():
    assert_allclose(jax.jit(special.stirling)(X), exact(stirling, X), rtol=1e-13, atol=1e-14)
    assert_allclose(
        jax.jit(special.digamma_gap)(X, X + 3, 3.0), exact(lambda x: mp.digamma(x + 3) - mp.digamma(x), X), rtol=1e-12
    )


def test_normal_tails():
    x = np.concatenate([np.linspace(-37, 37, 60), [0, -500, 1e5]])
    lower, _, log_lower, _ = jax.jit(special.normal_tails)(x)
    assert_allclose(lower, exact(mp.ncdf, x), rtol=3e-13)
    assert_allclose(log_lower, exact(lambda x: mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(mp.ncdf(x)), x), rtol=3e-13)


@pytest.mark.parametrize("name", oracle.EVERY)
def test_log_densities(name):
    model = oracle.model_of(name)
    data = oracle.simulated(model, [200])
    d = Data(data["y"], dict(model.distribution_parameters), data["n"] * 1.0 if model.trials else None)
    got = jax.jit(lambda d, eta: model.distribution.log_density(LINKS[model.link].mean(eta), d))(d, data["eta"])
    assert_allclose(got, oracle.log_density(model, data["y"], data["eta"], data["n"]), rtol=1e-11, atol=1e-12)


def test_trigamma():
    slope = jax.vmap(jax.grad(lambda x: special.digamma_gap(1.0, x, x - 1)))
    assert_allclose(jax.jit(slope)(X), exact(lambda x: mp.psi(1, x), X), rtol=1e-7)
