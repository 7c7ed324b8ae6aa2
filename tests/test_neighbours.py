"""Any group, beside any broken neighbour, equals that group alone, in every verb."""

import itertools
import tempfile
import warnings
from pathlib import Path

import numpy as np
import oracle
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fastresid as fr

MODEL = fr.GLMM("poisson", "y", {"1": "b0", "x": 0.5}, [fr.RandomEffect("g", sd="s")], order="t")
CROSSED = MODEL.replace(random=[*MODEL.random, fr.RandomEffect("h", sd=0.5)])
LEVELS = np.array([f"level {k}" for k in range(300)])
# What each does to the neighbour's records, and to its estimates.
BREAKS = {
    "overflow": ({}, {"b0": 800.0}),
    "underflow": ({}, {"b0": -800.0}),
    "huge sd": ({}, {"s": 1e160}),
    "no sd": ({}, {"s": np.nan}),
    "negative sd": ({}, {"s": -1.0}),
    "no outcomes": ({"y": np.nan}, {}),
    "huge counts": ({"y": 1e300}, {}),
    "huge covariate": ({"w": np.resize([1.7e308, 1e308, -1e308], 300)}, {}),
    "no covariate": ({"w": np.nan, "arm": None}, {}),
    "numbers among text": ({"arm": np.arange(300).astype(str)}, {}),
    "other levels": ({"arm": np.resize(LEVELS[:200], 300)}, {}),
    "one cluster": ({"g": 0}, {}),
}
# These refuse the whole input, but for a study.
INVALID = {
    "negative count": ({"y": -1.0}, {}),
    "too many levels": ({"arm": LEVELS}, {}),
    "words for times": ({"t": LEVELS}, {}),
    "words among numbers": ({"w": ["oops", *np.linspace(0, 1, 299)]}, {}),
    "placeholder": ({"g": "n/a"}, {}),
    "infinite predictor": ({"x": np.inf}, {}),
}


def inputs(fault, seed, arrangement):
    """Records and estimates of a sound replicate, number 1, between two broken ones."""
    frames = [pd.DataFrame(oracle.simulated(oracle.model_of("poisson"), [6] * 50, seed + k)) for k in range(3)]
    frames = [frame.assign(rep=k, arm=np.where(frame["h"] < 3, "a", "b")) for k, frame in enumerate(frames)]
    in_records, in_estimates = (BREAKS | INVALID)[fault]
    records = pd.concat([frames[0].assign(**in_records), frames[1], frames[2].assign(**in_records)])
    sound = {"b0": 0.3, "s": 0.8}
    estimates = pd.DataFrame([sound | in_estimates, sound, sound | in_estimates]).assign(rep=range(3))
    return records.sort_index(kind="stable") if arrangement == "interleaved" else records, estimates


def study(records, model, **options):
    with tempfile.TemporaryDirectory() as folder:
        records.to_csv(Path(folder, "records.csv"), index=False)
        found = fr.study(Path(folder, "records.csv"), model, Path(folder, "out"), **CHECKING, **options)
    return pd.concat([table.to_pandas().drop(columns="file") for table in found[:2]])


def as_frame(verb, *arguments, **settings):
    return lambda records, model, **options: verb(records, model, *arguments, **settings, **options).to_pandas()


CHECKING = {"covariates": ["w", "arm"], "draws": 19}
VERBS = {
    "residuals": as_frame(fr.residuals, ["conditional", "typical", "marginal"]),
    "held out": as_frame(fr.residuals, ["loo", "sequential"], ["mean", "variance", "quantile"]),
    "summarize": as_frame(fr.summarize),
    "clusters": as_frame(fr.summarize, per_cluster=True),
    "check": as_frame(fr.check, **CHECKING),
    "outliers": as_frame(fr.outliers),
    "simulate": as_frame(fr.simulate, 2),
    "simulate the same clusters": as_frame(fr.simulate, 2, "same"),
    "study": study,
}


def assert_as_if_alone(verb, model, records, estimates):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fr.FailedGroupsWarning)
        alone, beside = (
            VERBS[verb](x, model, by="rep", estimates=estimates) for x in (records.query("rep == 1"), records)
        )
    alone, beside = (
        x.query("rep == 1").drop(columns="row", errors="ignore").reset_index(drop=True) for x in (alone, beside)
    )
    assert verb == "outliers" or len(alone)
    assert "status" not in alone or alone["status"].str.match("ok|skipped: ").all()
    pd.testing.assert_frame_equal(beside, alone, check_dtype=False, rtol=1e-5, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(("verb", "fault"), [*itertools.product(VERBS, BREAKS), *itertools.product(["study"], INVALID)])
def test_every_verb_beside_every_fault(verb, fault):
    assert_as_if_alone(verb, MODEL, *inputs(fault, 0, "in order"))


@pytest.mark.slow
@settings(max_examples=30)
@example("check", "overflow", 0, "in order", CROSSED)
@given(
    st.sampled_from(list(VERBS)),
    st.sampled_from(list(BREAKS)),
    st.integers(0, 2**16),
    st.sampled_from(["in order", "interleaved"]),
    st.sampled_from([MODEL, CROSSED]),
)
def test_any_data_and_arrangement(verb, fault, seed, arrangement, model):
    assert_as_if_alone(verb, MODEL if verb == "held out" else model, *inputs(fault, seed, arrangement))


@pytest.mark.slow
def test_a_neighbour_whose_effects_can_give_an_invalid_mean():
    model = fr.GLMM("gamma", "y", {"1": "b0"}, [fr.RandomEffect("g", sd="s")], link="identity", shape=3, order="t")
    records, estimates = inputs("overflow", 0, "in order")
    records, estimates = records.assign(y=records["y"] + 3), estimates.assign(b0=[2, 6, 2])
    table = fr.check(records, model, by="rep", estimates=estimates, only="uniformity", draws=19)
    assert table["status"].to_pylist() == ["ok"] * 3
    alone = fr.check(records.query("rep == 1"), model, by="rep", estimates=estimates, only="uniformity", draws=19)
    assert table["statistic"][1].as_py() == pytest.approx(alone["statistic"][0].as_py())


def test_each_group_has_its_own_allowance_of_levels():
    frame = pd.DataFrame(oracle.simulated(oracle.model_of("poisson"), [6] * 202))
    frame = frame.assign(rep=frame["g"] // 2, arm=LEVELS[frame["g"] // 2 * 2 + frame["t"] % 2])
    table = fr.check(frame, oracle.model_of("poisson"), by="rep", covariates="arm", only="trend:arm")
    assert table["expected"].to_pylist() == [1] * 101
