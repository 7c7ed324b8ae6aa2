"""A block's one trip: inputs large enough for several tiles and blocks, and values that only the device reads."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import fastresid as fr
from fastresid.engine.device import runtime

TARGETS = ["conditional", "marginal"]
MODEL = fr.GLMM("binomial", "y", "eta", [fr.RandomEffect("g", sd=1.3)])


def records(sizes, seed=0):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(len(sizes)), sizes)
    eta = rng.normal(-0.5, 1.5, len(g))
    return {
        "g": g,
        "eta": eta,
        "y": 1.0 * (rng.random(len(g)) < special.expit(eta + rng.normal(0, 1.3, len(sizes))[g])),
    }


def means(data):
    """The conditional means by bisection of each cluster's score, and the marginal ones by Gauss-Hermite."""
    g, eta, y = data.values()
    b = np.zeros(g[-1] + 1)
    for step in 8 * 0.5 ** np.arange(45):
        b += step * np.sign(np.bincount(g, y - special.expit(eta + b[g])) - b / 1.3**2)
    nodes, weights = special.roots_hermitenorm(60)
    marginal = sum(w * special.expit(eta + 1.3 * x) for x, w in zip(nodes, weights / weights.sum(), strict=True))
    return {"conditional": special.expit(eta + b[g]), "marginal": marginal}


RAGGED = np.random.default_rng(1).integers(1, 40, 16_000)


@pytest.mark.parametrize("sizes", [RAGGED, np.insert(RAGGED, 9000, 20_000)], ids=["ragged", "one outgrows a tile"])
def test_records_and_sums_are_right_across_tiles_and_blocks(sizes):
    data = records(sizes)
    expected, data["rep"] = means(data), data["g"] // 1000
    assert len(data["g"]) > 2 * runtime.CPU_BLOCK
    got, summary = fr.residuals(data, MODEL, TARGETS, "mean"), fr.summarize(data, MODEL, by="rep")
    for k, (target, mean) in enumerate(expected.items()):
        assert_allclose(got[f"{target}_mean"], mean, rtol=0, atol=1e-9)
        chi2 = np.bincount(data["rep"], (data["y"] - mean) ** 2 / (mean * (1 - mean)))
        assert_allclose(summary["pearson_chi2"].to_numpy()[k::2], chi2, rtol=1e-8)


@pytest.mark.parametrize("row", [0, 20_000, 140_000, -1])
@pytest.mark.parametrize(
    "verb", [lambda data: fr.residuals(data, MODEL, TARGETS, "mean"), lambda data: fr.summarize(data, MODEL)]
)
@pytest.mark.parametrize(("column", "value"), [("y", 2.0), ("y", 0.5), ("eta", np.inf)])
def test_a_bad_value_is_refused_in_any_tile(column, value, verb, row):
    data = records(RAGGED)
    data[column][row] = value
    with pytest.raises(fr.FastresidError, match=f"Column '{column}' has {value:g} in row {row % len(data['g'])} "):
        verb(data)


@pytest.mark.parametrize("column", ["y", "eta"])
def test_a_missing_value_leaves_out_its_record_alone(column):
    data, row = records(RAGGED), 150_001
    expected = means({name: np.delete(values, row) for name, values in data.items()})["conditional"]
    data[column][row] = np.nan
    got = fr.residuals(data, MODEL, TARGETS, ["mean", "response"])["conditional_mean"]
    assert not got[row].is_valid
    assert_allclose(got.drop_null(), expected, rtol=0, atol=1e-9)


def test_a_result_is_not_written_over_by_the_next_call():
    first = fr.residuals(records(RAGGED), MODEL, TARGETS, "mean", threads=1)
    kept = first["conditional_mean"].to_numpy().copy()
    fr.residuals(records(RAGGED, seed=1), MODEL, TARGETS, "mean", threads=1)
    assert np.array_equal(first["conditional_mean"], kept)


def test_a_family_needs_no_quadratic_variance(monkeypatch):
    data = records(RAGGED[:20])
    model = MODEL.replace(family="poisson", link="log", random=[fr.RandomEffect("g", sd=0.5)])
    monkeypatch.setattr(type(model.distribution), "quadratic", False)
    got, mean = fr.residuals(data, model, "marginal", ["mean", "variance"]), np.exp(data["eta"] + 0.125)
    variance = mean + mean**2 * np.expm1(0.25)
    assert_allclose(got["marginal_mean"], mean, rtol=1e-6)
    assert_allclose(got["marginal_variance"], variance, rtol=1e-6)
    chi2 = fr.summarize(data, model, "marginal")["pearson_chi2"]
    assert_allclose(chi2, np.sum((data["y"] - mean) ** 2 / variance), rtol=1e-6)
