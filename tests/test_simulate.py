import numpy as np
import oracle
import pytest
from scipy import stats
from test_invariance import in_small_pieces

import fastresid as fr


def drawn(data, model, draws, **options):
    return oracle.column(fr.simulate(data, model, draws, **options), "y").reshape(draws, -1)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        *(oracle.case(family, {}) for family in oracle.FAMILIES),
        oracle.case("genpois", {"phi": 0.3}),
        oracle.case("truncated_genpois", {"phi": 0.6}),
        oracle.case("truncated_nbinom2", {"theta": 0.05, "zero_inflation": 0.4}),
        oracle.case("gamma", {"zero_inflation": 0.4}),
    ],
)
def test_draws_follow_the_family(family, keys):
    model = oracle.model_of(family, random=[], **keys)
    largest = 14 if family in (*oracle.COMMON, "nbinom1", "gamma", "betabinomial", "lognormal", "genpois") else -9
    eta = np.array([-2, 0.4, 1.0] if family in ("beta", "ordbeta") else [-3, 0.4, 2.2, 2.4, 5, largest])
    n = np.array([1, 40, 300, 7, 2000, 5])[: len(eta)]
    y = drawn({"eta": eta, "n": n}, model, 20_000)
    for k in range(len(eta)):
        edges = np.unique(np.quantile(y[:, k], np.linspace(0.002, 0.998, 15), method="lower"))
        cdf = [sum(oracle.steps(model, edge, eta[k], n[k])[:2]) for edge in edges]
        assert np.abs((y[:, k, None] <= edges).mean(axis=0) - cdf).max() < stats.kstwo.isf(1e-4, 20_000), eta[k]


def test_weights_scale_and_zero_inflation():
    y = drawn({"eta": [0, 0], "w": [1, 4]}, fr.GLMM("gaussian", "y", "eta", sigma=2, weights="w"), 40_000)
    assert y.std(axis=0) == pytest.approx([2, 1], rel=0.015)
    y = drawn({"eta": [np.log(2)]}, fr.GLMM("gamma", "y", "eta", shape=4, link="log"), 40_000)
    assert (y.mean(), y.var()) == pytest.approx((2, 1), rel=0.03)
    y = drawn({"eta": [np.log(2)]}, fr.GLMM("poisson", "y", "eta", zero_inflation=0.25), 40_000)
    assert (y == 0).mean() == pytest.approx(0.25 + 0.75 * np.exp(-2), abs=0.008)


def test_new_clusters_have_the_models_covariance_and_the_same_ones_keep_their_modes():
    model = oracle.model_of("gaussian", (0.8, 0.5), ("1", "x"), -0.5)
    data = oracle.simulated(model, [2, 2])
    z = oracle.design(model.random[0], data)
    want = z @ oracle.covariance(model.random[0]) @ z.T * (data["g"][:, None] == data["g"]) + 0.49 * np.eye(4)
    assert np.cov(drawn(data, model, 40_000).T) == pytest.approx(want, abs=0.04)
    same = drawn(data, model, 40_000, clusters="same")
    assert same.mean(axis=0) == pytest.approx(
        oracle.column(fr.residuals(data, model, "conditional"), "conditional_mean"), abs=0.015
    )


def test_draws_repeat_and_depend_on_neither_blocks_nor_other_groups():
    model = oracle.model_of("nbinom2")
    data = oracle.simulated(model, [20] * 30, centre=2)
    data["rep"] = data["g"] // 10
    y = drawn(data, model, 4, by="rep")
    assert (y == in_small_pieces(lambda: drawn(data, model, 4, by="rep"))).all()
    assert (y[:2, 400:] == drawn({name: x[400:] for name, x in data.items()}, model, 2, by="rep")).all()
    assert (y != drawn(data, model, 4, by="rep", seed=1)).mean() > 0.5


def test_rows_with_a_missing_value_stay_null():
    table = fr.simulate({"eta": [0, None, 1], "g": [1, 1, 2]}, oracle.model_of("poisson"), 2).to_pydict()
    assert (table["draw"], table["row"]) == ([0, 0, 0, 1, 1, 1], [0, 1, 2] * 2)
    assert [y is None for y in table["y"]] == [False, True, False] * 2
