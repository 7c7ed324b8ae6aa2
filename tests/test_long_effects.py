"""Random effects of many terms, against dense computations on each cluster's own covariance."""

import json

import numpy as np
import oracle
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from oracle import column
from pyarrow import csv
from scipy import linalg, optimize

import fastresid as fr

slow = pytest.mark.slow


def ar1(q, rho=0.7, sd=0.6, *, dense=False, **keys):
    rows, columns = np.tril_indices(q, -1)
    terms = [f"z{k}" if dense else f"time[{k}]" for k in range(q)]
    return fr.RandomEffect("g", terms, sd * np.linspace(0.8, 1.2, q), rho ** (rows - columns), **keys)


def model_of(family, *random, **keys):
    return fr.GLMM(family, "y", "eta", random, order="t", **oracle.FAMILIES[family] | keys)


def design(block, data):
    def values(term):
        if term.startswith("time["):
            return data["time"] == int(term[5:-1])
        return np.ones(len(data["t"])) if term == "1" else data[term]

    return np.column_stack([values(term) for term in block.terms]).astype(float)


def simulated(model, sizes, seed=0):
    """Times are drawn at random, so a cluster lacks some and repeats others."""
    rng, q, n = np.random.default_rng(seed), len(model.random[0].terms), int(np.sum(sizes))
    g = np.repeat(np.arange(len(sizes)), sizes)
    data = {"g": g, "h": rng.integers(0, 7, n), "site": g // 5, "t": np.arange(n), "time": rng.permutation(n) % q}
    data |= {term: rng.normal(size=n) / np.sqrt(q) for term in model.random[0].terms if term.startswith("z")}
    eta = data["eta"] = rng.normal(0.8, 0.4, n)
    for block in model.random:
        b = rng.multivariate_normal(np.zeros(len(block.sd)), oracle.covariance(block), data[block.cluster].max() + 1)
        eta = eta + (design(block, data) * b[data[block.cluster]]).sum(axis=1)
    y = oracle.distribution(model, eta, 5).rvs(n, random_state=rng).astype(float)
    return data | {"n": np.full(n, 5), "y": y * (rng.random(n) >= (model.zero_inflation or 0))}


def clusters(model, data):
    """The rows and terms of each."""
    z = design(model.random[0], data)
    return [(rows, z[rows]) for rows in (np.flatnonzero(data["g"] == g) for g in range(data["g"].max() + 1))]


def modes_and_sds(model, data):
    """By weighted least squares among the records, which needs no root or inverse of the covariance."""
    cov, modes, sds = oracle.covariance(model.random[0]), [], []
    for rows, z in clusters(model, data):
        y, eta, b = data["y"][rows], data["eta"][rows], np.zeros(len(cov))
        for step in [0.3] * 10 + [1] * 10 if model.family == "poisson" else [1]:
            mu = oracle.INVERSE[model.link](eta + z @ b)
            weight = mu if model.family == "poisson" else np.ones(len(y))
            noise = 1 / mu if model.family == "poisson" else weight * dict(model.parameters)["sigma"] ** 2
            gain = linalg.solve(z @ cov @ z.T + np.diag(noise), z @ cov).T
            b += step * (gain @ (z @ b + (y - mu) / weight) - b)
        modes.append(b)
        sds.append(np.sqrt(np.diag(cov - gain @ z @ cov)))
    return np.array(modes), np.array(sds)


def held_out(model, data):
    """The standardised residuals of a linear Gaussian model."""
    cov, sigma = oracle.covariance(model.random[0]), dict(model.parameters)["sigma"]
    out = {target: np.empty(len(data["y"])) for target in ("sequential", "loo", "marginal")}
    for rows, z in clusters(model, data):
        v, r = z @ cov @ z.T + sigma**2 * np.eye(len(rows)), (data["y"] - data["eta"])[rows]
        out["sequential"][rows] = linalg.solve_triangular(np.linalg.cholesky(v), r, lower=True)
        out["loo"][rows] = linalg.solve(v, r) / np.sqrt(np.diag(linalg.inv(v)))
        out["marginal"][rows] = r / np.sqrt(np.diag(v))
    return out


def effects(table, block, prefix="mode"):
    return np.column_stack([column(table, f"{prefix}_{term}") for term in block.terms])


def assert_modes(table, model, data):
    modes, sds = modes_and_sds(model, data)
    assert_allclose(effects(table, model.random[0]), modes, rtol=0, atol=1e-8)
    assert_allclose(effects(table, model.random[0], "mode_sd"), sds, rtol=1e-7)


SIZES = np.random.default_rng(0).integers(1, 100, 40)


def test_modes_and_sds_of_64_times():
    model = model_of("poisson", ar1(64))
    data = simulated(model, SIZES[:6])
    assert_modes(fr.summarize(data, model, "typical", per_cluster=True), model, data)


@slow
@pytest.mark.parametrize(
    ("family", "block", "sizes"),
    [
        ("gaussian", ar1(64, dense=True), SIZES),
        ("poisson", ar1(64, rho=1.0), SIZES),
        ("poisson", ar1(5), np.tile([1, 2, 3], 30)),
        ("gaussian", ar1(17, dense=True), np.tile(SIZES, 18)),
    ],
    ids=["dense", "singular", "tiny clusters", "several tiles"],
)
def test_modes_and_sds(family, block, sizes):
    model = model_of(family, block)
    data = simulated(model, sizes)
    assert_modes(fr.summarize(data, model, "conditional", per_cluster=True), model, data)


@slow
@pytest.mark.parametrize(
    ("block", "sigma"),
    [(ar1(64), 0.7), (ar1(64, rho=1.0), 0.7), (ar1(9, dense=True), 0.7), (ar1(64), 0.01)],
    ids=["times", "singular", "dense", "little noise"],
)
def test_gaussian_residuals_given_other_records(block, sigma):
    model = model_of("gaussian", block, sigma=sigma)
    data = simulated(model, SIZES[:15])
    expected, order = held_out(model, data), np.random.default_rng(1).permutation(len(data["y"]))
    got = fr.residuals(pa.table(data).take(order), model, list(expected), ["pearson", "quantile"])
    for target, values in expected.items():
        assert_allclose(got[f"{target}_pearson_resid"], values[order], rtol=0, atol=1e-7)
        assert_allclose(got[f"{target}_quantile_resid"], values[order], rtol=0, atol=1e-7)


@slow
def test_each_group_has_its_own_2016_correlations():
    models = [model_of("gaussian", ar1(64, rho)) for rho in (0.2, 0.9, -0.5)]
    parts = [simulated(model, SIZES[:12], seed) for seed, model in enumerate(models)]
    records = pa.concat_tables(pa.table(part | {"rep": 0 * part["g"] + k}) for k, part in enumerate(parts))
    values = np.array([model.random[0].correlation for model in models])
    estimates = {f"r{k}": x for k, x in enumerate(values.T)}
    named = model_of("gaussian", ar1(64).replace(correlation=list(estimates)))
    keys = {"by": "rep", "estimates": estimates | {"rep": np.arange(3)}}
    table = fr.summarize(records, named, "conditional", per_cluster=True, **keys)
    got, n = fr.residuals(records, named, ["sequential", "marginal"], "pearson", **keys), len(parts[0]["y"])
    for k, (model, part) in enumerate(zip(models, parts, strict=True)):
        assert_modes(table.slice(12 * k, 12), model, part)
        for target in ("sequential", "marginal"):
            assert_allclose(got[f"{target}_pearson_resid"][k * n :][:n], held_out(model, part)[target], atol=1e-8)


@slow
@pytest.mark.parametrize(
    ("other", "q", "sizes"),
    [("h", 20, SIZES), ("site", 20, SIZES), ("h", 64, [6] * 1100), ("h", 64, [2] * 1100)],
    ids=["crossed", "nested", "pooled", "pooled and second"],
)
def test_modes_beside_a_second_factor_are_stationary(other, q, sizes):
    model = model_of("poisson", ar1(q), fr.RandomEffect(other, sd=0.5))
    data = simulated(model, sizes)
    mean = column(fr.residuals(data, model, "conditional", "mean"), "conditional_mean")
    eta = data["eta"].copy()
    for block in model.random:  # at the mode, the effects are their covariance times their score
        z, labels = design(block, data), data[block.cluster]
        score = np.zeros((labels.max() + 1, z.shape[1]))
        np.add.at(score, labels, z * (data["y"] - mean)[:, None])
        eta += (z * (score @ oracle.covariance(block))[labels]).sum(axis=1)
    assert_allclose(np.log(mean), eta, rtol=0, atol=1e-6)


@slow
@pytest.mark.parametrize("rho", [0.7, 1.0])
def test_supplied_modes_are_used_and_doubted(rho):
    model = model_of("poisson", ar1(64, rho))
    data = simulated(model, SIZES)
    modes = modes_and_sds(model, data)[0]
    columns = {f"b{k}": x[data["g"]] for k, x in enumerate(modes.T)}
    given = model_of("poisson", ar1(64, rho, modes=list(columns)))
    assert_modes(fr.summarize(data | columns, given, "conditional", per_cluster=True), model, data)
    with pytest.warns(fr.FastresidWarning, match="far from stationary"):
        fr.summarize(data | columns | {"b3": columns["b3"] + 1}, given, "conditional", per_cluster=True)


@slow
def test_no_zero_is_better_explained_the_other_way():
    """A zero is either inflated or has a low effect, and each choice is a mode."""
    model = model_of("poisson", ar1(32, rho=0.5, sd=2), zero_inflation=0.05)
    data = simulated(model.replace(zero_inflation=0.2), [32] * 6)
    data |= {"eta": data["eta"] + 2.2, "y": 9 * data["y"]}
    modes = effects(fr.summarize(data, model, "typical", per_cluster=True), model.random[0])
    precision = linalg.inv(oracle.covariance(model.random[0]))

    def depth(b, y, eta, z):
        eta = np.minimum(eta + z @ b, 50)
        mu = np.exp(eta)
        zero = np.logaddexp(np.log(0.05), np.log(0.95) - mu)
        score = np.where(y == 0, -0.95 * mu * np.exp(-mu - zero), y - mu)
        return b @ precision @ b / 2 - np.where(y == 0, zero, y * eta - mu).sum(), precision @ b - score @ z

    for (rows, z), b in zip(clusters(model, data), modes, strict=True):
        y, eta, _ = own = data["y"][rows], data["eta"][rows], z
        for start in (b + z[i] * (to - eta[i] - z[i] @ b) for i in np.flatnonzero(y == 0) for to in (-1, 3)):
            assert optimize.minimize(depth, start, own, "L-BFGS-B", jac=True).fun > depth(b, *own)[0] - 1e-6


@slow
def test_simulated_clusters_have_the_covariance():
    model = model_of("gaussian", ar1(64), sigma=0.1)
    data = {"g": np.repeat([0, 1], 64), "time": np.arange(128) % 64, "t": np.arange(128), "eta": np.zeros(128)}
    y = column(fr.simulate(data, model, 10_000), "y").reshape(-1, 128)
    expected = np.kron(np.eye(2), oracle.covariance(model.random[0])) + 0.01 * np.eye(128)
    assert_allclose(y.T @ y / len(y), expected, atol=0.035)  # over four standard errors


@slow
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_checks_pass_the_true_model_and_flag_a_wrong_one(family):
    model = model_of(family, ar1(24))
    data = simulated(model, [24] * 40)
    table = fr.check(data, model, draws=99, known=True)
    assert np.nanmin(column(table, "p_value")) > 0.005
    assert np.nanmin(column(fr.check(data, model_of(family, ar1(24, sd=0.1)), draws=99, known=True), "p_value")) < 0.03


@slow
def test_a_check_writes_its_report(cli, tmp_path):
    model = model_of("poisson", ar1(24))
    csv.write_csv(pa.table(simulated(model, [24] * 40)), tmp_path / "records.csv")
    (tmp_path / "model.json").write_text(json.dumps(model.to_dict()))
    done = cli(
        "check", tmp_path / "records.csv", "--model", tmp_path / "model.json", "--report", tmp_path / "check.html"
    )
    assert done.status == 0, done.err
    assert "time[23]" in (tmp_path / "check.html").read_text()


def test_too_many_terms_are_refused():
    with pytest.raises(fr.FastresidError, match="has 65 terms; give from 1 to 64"):
        ar1(65)
    with pytest.raises(fr.FastresidError, match="of 'g' have 65 terms together; give at most 64"):
        model_of("poisson", ar1(64), fr.RandomEffect("g", sd=1))
    model_of("poisson", *(fr.RandomEffect("g", [f"x{k}_{j}" for j in range(16)], [1] * 16) for k in range(5)))
