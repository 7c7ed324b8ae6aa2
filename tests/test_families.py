"""Each family's log density, its derivatives and its moments, against textbook formulas in mpmath and SciPy."""

import functools
import importlib
import itertools
import pkgutil
from typing import NamedTuple

import jax
import mpmath as mp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose

from fastresid.kernels import families
from fastresid.kernels.families import FAMILIES, ZERO_INFLATED
from fastresid.kernels.families.base import Data, Family
from fastresid.kernels.links import LINKS

DIGITS, STEP = 60, "1e-22"  # central differences then keep some 25 digits, after all that cancels
# Compiling takes most of the time. The engine compiles for a CPU without the simplifier too.
QUICK = {"xla_backend_optimization_level": 0, "xla_disable_hlo_passes": "algsimp"}
VAST = 1e300  # a slope in the zero inflation, where that is 0, may be beyond float64
PARAMETERS = {
    "zero_inflation": (0.0, 1e-6, 0.3, 0.999),
    "power": (1.05, 1.5, 1.95),
    "phi": (0.3, 1.0, 8.0, 300.0),
    "lower_cut": (-8.0, 0.0),
    "upper_cut": (0.01, 3.0),
}
SCALES = (1e-3, 0.4, 1.0, 8.0, 1e5)  # of any other parameter; Stirling's series takes over at 8
PREDICTORS = (-9.0, -1.0, 0.0, 2.0, 9.0)
INVERSE = {"identity": lambda x: x, "log": mp.exp, "logit": lambda x: 1 / (1 + mp.exp(-x))}


def log_beta(a, b):
    return mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)


def log_choose(n, y):
    return -mp.log(n + 1) - log_beta(y + 1, n - y + 1)


def negative_binomial(y, mu, size):
    return log_choose(y + size - 1, y) + size * mp.log(size / (size + mu)) + y * mp.log(mu / (size + mu))


def gamma(y, n, mu, shape):
    return shape * mp.log(shape * y / mu) - shape * y / mu - mp.log(y) - mp.loggamma(shape)


def beta(y, n, mu, precision):
    a, b = mu * precision, (1 - mu) * precision
    return (a - 1) * mp.log(y) + (b - 1) * mp.log(1 - y) - log_beta(a, b)


def betabinomial(y, n, mu, precision):
    a, b = mu * precision, (1 - mu) * precision
    return log_choose(n, y) + log_beta(a + y, b + n - y) - log_beta(a, b)


def student(y, n, mu, sigma, df):
    return (
        -(df + 1) / 2 * mp.log(1 + ((y - mu) / sigma) ** 2 / df) - log_beta(df / 2, 0.5) - mp.log(sigma * mp.sqrt(df))
    )


def lognormal(y, n, mu, sigma):
    variance = mp.log(1 + (sigma / mu) ** 2)
    return -((mp.log(y / mu) + variance / 2) ** 2) / variance / 2 - mp.log(y * mp.sqrt(2 * mp.pi * variance))


def genpois(y, n, mu, phi):
    rate, spread = mu / mp.sqrt(phi), 1 - 1 / mp.sqrt(phi)

    def term(k):
        bracket = rate + spread * k
        return rate * bracket ** (k - 1) * mp.exp(-bracket) / mp.factorial(k) if bracket > 0 or k == 1 else 0

    return mp.log(term(y) / (mp.fsum(map(term, range(41))) if rate + spread * 40 < 0 else 1))


def tweedie(y, n, mu, phi, power):
    count, scale = mu ** (2 - power) / phi / (2 - power), phi * (power - 1) * mu ** (power - 1)
    return -count - y / scale + (tweedie_series(y, phi, power) if y else 0)


@functools.cache
def tweedie_series(y, phi, power):
    shape, likely = (2 - power) / (power - 1), y ** (2 - power) / phi / (2 - power)
    log_z = mp.log(likely) + shape * mp.log(shape * likely)
    counts = range(max(int(likely - 14 * likely**0.5), 1), int(likely + 14 * likely**0.5) + 40)
    return mp.log(mp.fsum(mp.exp(k * log_z - mp.loggamma(k + 1) - mp.loggamma(k * shape)) for k in counts) / y)


def ordbeta(y, n, mu, precision, lower_cut, upper_cut):
    above = [1 / (1 + mp.exp(cut) * (1 - mu) / mu) for cut in (lower_cut, upper_cut)]
    if y in (0, 1):
        return mp.log(above[1] if y else 1 - above[0])
    return mp.log(above[0] - above[1]) + beta(y, n, mu, precision)


def truncated(whole):
    return lambda y, *others, **keys: whole(y, *others, **keys) - mp.log(-mp.expm1(whole(mp.mpf(0), *others, **keys)))


LOG_DENSITIES = {
    "gaussian": lambda y, n, mu, sigma: -(((y - mu) / sigma) ** 2) / 2 - mp.log(sigma * mp.sqrt(2 * mp.pi)),
    "binomial": lambda y, n, mu: log_choose(n, y) + y * mp.log(mu) + (n - y) * mp.log(1 - mu),
    "poisson": lambda y, n, mu: y * mp.log(mu) - mu - mp.loggamma(y + 1),
    "nbinom2": lambda y, n, mu, theta: negative_binomial(y, mu, theta),
    "nbinom1": lambda y, n, mu, alpha: negative_binomial(y, mu, mu / alpha),
    "gamma": gamma,
    "beta": beta,
    "betabinomial": betabinomial,
    "t": student,
    "lognormal": lognormal,
    "genpois": genpois,
    "tweedie": tweedie,
    "ordbeta": ordbeta,
}
LOG_DENSITIES |= {
    f"truncated_{name}": truncated(LOG_DENSITIES[name]) for name in ("poisson", "nbinom2", "nbinom1", "genpois")
}
OUTCOMES = dict.fromkeys(["gaussian", "t"], (-3.0, 0.0, 2.0, 50.0)) | dict.fromkeys(
    ["gamma", "lognormal"], (1e-5, 1.0, 7.5, 8e3)
)
OUTCOMES |= {"beta": (1e-5, 0.27, 0.5, 1 - 1e-5), "ordbeta": (0.0, 1e-5, 0.5, 1.0), "tweedie": (0.0, 1e-5, 1.0, 300.0)}
COUNTS = (0.0, 1.0, 8.0, 8000.0)
SUCCESSES = ((0.0, 1.0), (1.0, 1.0), (0.0, 12.0), (6.0, 12.0), (12.0, 12.0), (1300.0, 5000.0))  # with their trials


class Case(NamedTuple):
    family: Family
    trials: bool

    def __str__(self):
        return repr(self.family).replace(" ", "-") + "-bernoulli" * (self.family.has_trials and not self.trials)

    @property
    def link(self):
        return oracle.FAMILIES[self.family.name]["link"]


EVERY = [*FAMILIES.values(), *ZERO_INFLATED.values()]
CASES = [Case(f, f.has_trials) for f in EVERY] + [Case(f, False) for f in EVERY if f.name == "binomial"]
cases = pytest.mark.parametrize(
    "case", [pytest.param(case, marks=oracle.case(case.family.name).marks) for case in CASES], ids=str
)


@functools.cache
def points(case):
    """Outcomes, trials, and the arguments to differentiate in: each at a grid of edges, then at seeded values."""
    family, rng = case.family, np.random.default_rng(0)
    outcomes = [(y, 1.0) for y in sorted({0.0, *OUTCOMES.get(family.name, COUNTS)}) if family.support.holds(y)]
    if family.has_trials:
        outcomes = SUCCESSES if case.trials else SUCCESSES[:2]
    grids = {"eta": PREDICTORS} | {name: PARAMETERS.get(name, SCALES) for name in family.parameters}
    rows = [(*outcome, *rest) for outcome, *rest in itertools.product(outcomes, *grids.values())]
    draw = {"eta": lambda: rng.normal(0, 2), "zero_inflation": rng.random, "power": lambda: rng.uniform(1.1, 1.9)}
    draw |= {"phi": lambda: rng.lognormal(0, 1) + 0.05, "lower_cut": lambda: -rng.random(), "upper_cut": rng.random}
    for outcome in list(outcomes) * 5:
        rows.append((*outcome, *(draw.get(name, lambda: rng.lognormal(0, 3))() for name in grids)))
    y, n, *values = np.array(rows).T
    at, possible = dict(zip(grids, values, strict=True)), np.ones(len(y), bool)
    if oracle.has_hurdle(family.name):
        possible &= (y > 0) | (at.get("zero_inflation", 0) > 0)
    if "genpois" in family.name:
        possible &= (y < 2) | (np.exp(at["eta"]) + (np.sqrt(at["phi"]) - 1) * y > 0)
    y, n, *values = np.array(rows)[possible].T
    return y, n, dict(zip(grids, values, strict=True))


@functools.cache
def expected(case):
    """The log density, and its central difference in each argument."""
    y, n, arguments = points(case)

    @functools.cache
    def uninflated(y, n, eta, **parameters):
        return LOG_DENSITIES[case.family.name](mp.mpf(y), mp.mpf(n), INVERSE[case.link](eta), **parameters)

    def log_density(y, n, zero_inflation=0, **others):
        value = -mp.inf if y == 0 and oracle.has_hurdle(case.family.name) else uninflated(y, n, **others)
        if y == 0 and zero_inflation:
            return mp.log(zero_inflation + (1 - zero_inflation) * mp.exp(value))
        return value + mp.log(1 - zero_inflation)

    def row(y, n, *values):
        at = dict(zip(arguments, map(mp.mpf, values), strict=True))
        value, slopes = log_density(y, n, **at), []
        for name, x in at.items():
            step = mp.mpf(STEP)
            if name == "zero_inflation" and y == 0 and x == 0:  # the step must be small beside the chance of a zero
                step *= mp.exp(value)
            slopes.append(
                (log_density(y, n, **at | {name: x + step}) - log_density(y, n, **at | {name: x - step})) / (2 * step)
            )
        return [float(mp.re(x)) for x in (value, *slopes)]

    with mp.workdps(DIGITS):
        value, *slopes = np.array(list(map(row, y, n, *arguments.values()))).T
    return value, dict(zip(arguments, slopes, strict=True))


@functools.cache
def computed(case):
    """One kernel for each case. The predictor alone takes another path than all arguments together do."""

    def everything(y, n, arguments):
        def data(parameters):
            return Data(y, parameters, n if case.trials else None)

        def log_density(moved):
            parameters = arguments | moved
            mean = LINKS[case.link].mean(parameters.pop("eta"))
            return case.family.log_density(mean, data(parameters))

        def grad(moved):
            return jax.grad(lambda moved: log_density(moved).sum())(moved)

        def jvp(moved):
            def along(direction):
                tangents = {name: x * np.ones(len(y)) for name, x in zip(moved, direction, strict=True)}
                return jax.jvp(log_density, (moved,), (tangents,))[1]

            return dict(zip(moved, jax.vmap(along)(np.eye(len(moved))), strict=True))

        mean, alone = LINKS[case.link].mean(arguments["eta"]), {"eta": arguments["eta"]}
        return {
            "value": log_density({}),
            "log ratio": case.family.log_ratio(mean, data(arguments)),
            "ceiling": case.family.ceiling(data(arguments)),
            "jvp": jvp(arguments),
            "jvp alone": jvp(alone),
            "grad": grad(arguments),
            "grad alone": grad(alone),
            "moments": case.family.moments(mean.mu, mean.comp, data(arguments)),
        }

    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, jax.jit(everything, compiler_options=QUICK)(*points(case)))


@cases
def test_log_density(case):
    assert_allclose(computed(case)["value"], expected(case)[0], rtol=1e-11, atol=1e-12, equal_nan=False)


@cases
@pytest.mark.parametrize("mode", ["jvp", "jvp alone", "grad", "grad alone"])
def test_derivatives(case, mode):
    y, n, arguments = points(case)
    for name, got in computed(case)[mode].items():
        want = expected(case)[1][name]
        # A scale's slope is judged in its logarithm, so that a zero cannot pass for the slope in a large one.
        # Terms of up to 1e7 cancel in it, which leaves a rounding error of 1e-9 or so.
        unit, atol = (
            (1.0, 1e-9) if name in ("eta", "zero_inflation", "lower_cut", "upper_cut") else (arguments[name], 1e-8)
        )
        close = np.isclose(got * unit, want * unit, rtol=1e-8, atol=atol)
        wrong = ~(np.isfinite(got) & (close | (np.minimum(got, want) > VAST)))
        table = np.column_stack([y, n, *arguments.values(), got, want])[wrong]
        assert not wrong.any(), f"in {name}; y, n, {', '.join(arguments)}, got, want:\n{table[:8]}"


@cases
def test_moments(case):
    _, n, arguments = points(case)
    parameters = dict(arguments)
    mu, zero = oracle.INVERSE[case.link](parameters.pop("eta")), parameters.pop("zero_inflation", 0.0)
    rows = (dict(zip(parameters, row, strict=True)) for _, *row in zip(mu, *parameters.values(), strict=True))
    found = [
        oracle.at_mean(case.family.name, *at, **row).stats() for *at, row in zip(mu, n.astype(int), rows, strict=True)
    ]
    mean, variance = np.transpose(found)
    if case.family.name == "t":  # its mean is its centre, even where the integral does not converge
        mean, variance = mu, np.where(variance < np.inf, variance, np.nan)
    mean, variance = mean / n, variance / n**2
    got = computed(case)["moments"]
    # SciPy's negative binomial takes a probability near 1, which costs it digits.
    rtol = 1e-6 if case.family.name.endswith("nbinom2") else 1e-10
    assert_allclose(got.mean, (1 - zero) * mean, rtol=rtol)
    assert_allclose(got.comp, 1 - got.mean, rtol=1e-12, atol=1e-15)
    between = zero * (1 - zero) * mean**2  # by the law of total variance
    rounding = 1e-15 * case.family.name.startswith("truncated")  # where 1 is the only count possible
    assert_allclose(got.variance, (1 - zero) * variance + between, rtol=rtol, atol=rounding)


@cases
def test_no_mean_rises_above_the_ceiling(case):
    assert (computed(case)["log ratio"] <= computed(case)["ceiling"] + 1e-9).all()


def test_the_lognormal_ceiling_is_near_its_peak():
    y, mu = np.logspace(-12, 4, 33)[:, None], np.logspace(-14, 4.1, 200_001)
    peak = oracle.at_mean("lognormal", mu, 1, sigma=1.0).logpdf(y).max(axis=1) + np.log(y[:, 0] * np.sqrt(2 * np.pi))
    with jax.enable_x64(True):
        room = np.asarray(FAMILIES["lognormal"].ceiling(Data(y[:, 0], {"sigma": 1.0}))) - peak
    assert room.min() > 0 and room[y[:, 0] < 1e3].max() < 0.11


def test_every_family_is_listed():
    modules = [
        importlib.import_module(m.name) for m in pkgutil.walk_packages(families.__path__, f"{families.__name__}.")
    ]
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type) and issubclass(x, Family)}
    assert (
        {x.name for x in classes if hasattr(x, "name")} <= set(FAMILIES) == set(LOG_DENSITIES) == set(oracle.FAMILIES)
    )
    assert set(FAMILIES) - set(ZERO_INFLATED) == {"gaussian", "t", "ordbeta"}
