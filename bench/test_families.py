"""The less common families against the Bernoulli job, and Tweedie's series against R's."""

import numpy as np
import pytest
from inputs import Case, save
from pyarrow import csv

import fastresid as fr

TARGETS, COUNTS, HURDLE = (
    ["conditional", "marginal"],
    {"centre": 1.0, "spread": 0.5, "sd": 0.7},
    ("zero_inflation", 0.3),
)
SHARES = {"sd": 0.6, "spread": 0.5}
CASES = {
    "tweedie": Case("tweedie", "log", (("phi", 1.5), ("power", 1.4)), **COUNTS),
    "t": Case("t", "identity", (("sigma", 0.8), ("df", 5.0))),
    "lognormal": Case("lognormal", "log", (("sigma", 1.5),), **COUNTS),
    "genpois": Case("genpois", "log", (("phi", 2.0),), **COUNTS),
    "ordbeta": Case("ordbeta", "logit", (("precision", 12.0), ("lower_cut", -2.5), ("upper_cut", 2.0)), **SHARES),
    "truncated-poisson": Case("truncated_poisson", "log", **COUNTS),
    "hurdle-poisson": Case("truncated_poisson", "log", (HURDLE,), **COUNTS),
    "hurdle-nbinom2": Case("truncated_nbinom2", "log", (("theta", 2.0), HURDLE), **COUNTS),
    "hurdle-nbinom1": Case("truncated_nbinom1", "log", (("alpha", 1.5), HURDLE), **COUNTS),
    "hurdle-genpois": Case("truncated_genpois", "log", (("phi", 2.0), HURDLE), **COUNTS),
    "hurdle-gamma": Case("gamma", "log", (("shape", 3.0), HURDLE), **COUNTS),
    "hurdle-beta": Case("beta", "logit", (("precision", 12.0), HURDLE), **SHARES),
    "hurdle-lognormal": Case("lognormal", "log", (("sigma", 1.5), HURDLE), **COUNTS),
}


@pytest.mark.parametrize("name", CASES)
def test_against_bernoulli(name, size, race, note):
    def job(case):
        table, model = case.records(size(4_000_000), seed=3), case.model()
        assert fr.residuals(table, model, TARGETS).column(-1).null_count == 0
        return lambda: fr.residuals(table, model, TARGETS)

    times = race(job(CASES[name]), bernoulli=job(Case()))
    note({"times bernoulli": times["fastresid"] / times["bernoulli"]})


@pytest.mark.parametrize(
    ("kind", "job", "n"), [("log_density", "density", 1_000_000), ("quantile", "quantile", 100_000)]
)
def test_tweedie(kind, job, n, size, race, note, r_rival, tmp_path):
    case = CASES["tweedie"]
    table, model = case.records(size(n), seed=3), case.model()
    few = table.slice(0, len(table) // 10)
    save(tmp_path, few, model)
    ours = fr.residuals(few, model, "typical", kind).column(-1).to_numpy()
    if seconds := r_rival("tweedie", tmp_path, job, *dict(case.keys).values()):
        theirs, judged = (
            csv.read_csv(tmp_path / "rival.csv").column(0).to_numpy(),
            (few["y"].to_numpy() > 0) & (ours < 5),
        )
        # R cuts the CDF's series short far out in the upper tail, where the tests hold ours to the whole sum.
        differs = np.abs(ours - theirs)[judged] > 1e-3
        assert not differs.any() or (kind == "quantile" and ours[judged][differs].min() > 2)
        note({"share that R has otherwise": differs.mean()})
    times = race(lambda: fr.residuals(table, model, "typical", kind, threads=1), R=seconds and 10 * seconds)
    note({"microseconds a record": 1e6 * times["fastresid"] / len(table)})
