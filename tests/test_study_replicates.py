"""No sound replicate is discarded, and no replicate changes another."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from test_study import replicate

import fastresid as fr
from fastresid.glmm.checks.check import Checker

RANDOM = [fr.RandomEffect("g", sd=0.8)]
POISSON = fr.GLMM("poisson", "y", {"1": 0.3, "x": 0.5}, RANDOM)
BERNOULLI = POISSON.replace(family="binomial", link="logit")
ARMS = POISSON.replace(fixed={"1": 0.3, "x": 0.5, "arm[b]": 0.1, "arm[c]": 0.2})


@pytest.fixture
def run(tmp_path):
    def study(frames, model, **options):
        pd.concat(frames).to_csv(tmp_path / "records.csv", index=False)
        return fr.study(tmp_path / "records.csv", model, tmp_path / "out", by="rep", draws=0, **options)

    return study


def statuses(result):
    return [status.split(":")[0] for status in result.summary["status"].to_pylist()[::2]]


def visits(replicates, count, clusters):
    """Rows visit by visit, and a standard normal effect for each row's cluster."""
    rep, visit, g = np.indices((replicates, count, clusters)).reshape(3, -1)
    effects = np.random.default_rng(0).normal(size=(replicates, clusters))[rep, g]
    return pd.DataFrame({"rep": rep, "visit": visit, "g": g, "x": 0.0}), effects


@pytest.mark.slow
def test_independent_rare_events_are_no_duplicates(tmp_path):
    frame, effects = visits(2000, 20, 10)
    frame["y"] = np.random.default_rng(1).binomial(1, expit(-3 + effects))
    for task, records in frame.groupby(frame["rep"] // 100):  # small files share the other tests' kernels
        records.to_parquet(tmp_path / f"{task}.parquet")
    result = fr.study(tmp_path, BERNOULLI.replace(fixed={"1": -3.0}), tmp_path / "out", by="rep", draws=0)
    assert result.overview.select(["n_analysed", "n_duplicate"]).to_pylist() == [{"n_analysed": 2000, "n_duplicate": 0}]


@pytest.mark.parametrize("kind", ["common", "large sd", "steep", "omitted term", "rounded", "capped", "no clusters"])
@pytest.mark.slow
def test_a_design_may_repeat_on_purpose(run, kind):
    rng, (frame, effects) = np.random.default_rng(2), visits(200, 8, 10)
    dose = rng.normal(size=(200, 4, 10))[frame["rep"], frame["visit"] % 4, frame["g"]]  # the same in both periods
    x, y, model = {
        "common": (0.0, rng.binomial(1, expit(4 + effects)), BERNOULLI),
        "large sd": (frame["g"] / 7, rng.binomial(1, expit(20 * effects)), BERNOULLI),
        "steep": (dose, rng.binomial(1, expit(effects + 30 * dose)), BERNOULLI),
        "omitted term": (0.0, rng.binomial(1, expit(effects + 12 * (frame["visit"] % 2) - 6)), BERNOULLI),
        "rounded": (dose, np.round(20 + 2 * effects + 2 * dose + rng.normal(0, 0.01, len(dose))), POISSON),
        "capped": (0.0, np.minimum(rng.poisson(np.exp(3 + effects)), 5), POISSON),
        "no clusters": (0.0, rng.binomial(1, expit(20 * effects)), BERNOULLI.replace(random=[])),
    }[kind]
    assert run([frame.assign(x=x, y=y)], model).overview["n_duplicate"].to_pylist() == [0]


def test_a_replicate_written_twice_fails_where_there_is_proof(run):
    rng, (frame, effects) = np.random.default_rng(3), visits(1, 30, 10)
    noisy = frame.assign(y=rng.binomial(1, expit(effects / 2)))
    sparse = frame.assign(rep=1, y=(frame.index == 3) * 1)
    periods = [noisy.assign(rep=2), noisy.assign(rep=2, visit=noisy["visit"] + 30)]
    frames = [noisy, noisy, sparse, sparse, *periods]
    assert statuses(run(frames, BERNOULLI, covariates="visit")) == ["duplicate", "ok", "ok"]
    for counts, want in (([300, 300, 600], ["duplicate", "count mismatch", "ok"]), ([600] * 3, ["ok"] * 3)):
        assert statuses(run(frames, BERNOULLI, estimates={"rep": [0, 1, 2], "n_records": counts})) == want


def test_unlabelled_records_in_two_files_are_no_duplicates(tmp_path):
    for rep in range(2):
        frame = replicate("a", rep)
        frame.assign(rep=frame["rep"].where(frame.index > 0)).to_csv(tmp_path / f"{rep}.csv", index=False)
    result = fr.study(tmp_path / "*.csv", POISSON, tmp_path / "out", by="rep", draws=0)
    assert statuses(result) == ["ok", "ok", "missing label", "missing label"]


def arms(rep, labels):
    return replicate("a", rep).assign(arm=np.resize(list(labels), 60))


def test_one_replicates_levels_do_not_refuse_the_study(run):
    sound = [arms(0, "abc"), arms(1, "ab")]
    alone = run(sound, ARMS).summary
    with pytest.warns(fr.FastresidWarning, match=r"differ in the reference level of 'arm' \('a', 'A'\)"):
        result = run([*sound, arms(2, "Abc"), arms(3, "bC"), arms(4, "abC")], ARMS)
    assert statuses(result) == ["ok", "ok", "ok", "invalid records", "invalid records"]
    assert result.summary["rmse"][:4].to_pylist() == pytest.approx(alone["rmse"].to_pylist(), rel=1e-10)


def test_a_level_may_be_in_the_records_that_were_lost(run):
    with pytest.raises(fr.FastresidError, match="'c' occurs nowhere"):
        run([arms(0, "ab")], ARMS)
    with pytest.warns(fr.FastresidWarning, match="may be in the records that are missing"):
        assert statuses(run([arms(0, "ab")], ARMS, estimates={"rep": [0, 1]})) == ["ok", "missing records"]


def test_a_refused_replicate_leaves_the_rest_of_its_file(run, monkeypatch):
    """The replicates' rows alternate, and messages still give their places in the file."""
    frames = [pd.concat(replicate("a", rep) for rep in range(5)).sort_index(kind="stable").reset_index(drop=True)]
    frames[0].loc[13, "y"] = -1
    before, check = run(frames, POISSON, seed=1), Checker.batch

    def refuse_the_second(self, batch):
        if 1 in batch.labels["rep"].take(batch.live).to_pylist():
            raise fr.FastresidError("Not this one.")
        return check(self, batch)

    monkeypatch.setattr(Checker, "batch", refuse_the_second)
    result = run(frames, POISSON, seed=2)
    assert statuses(result) == ["ok", "invalid records", "ok", "invalid records", "ok"]
    got, want = result.summary.to_pandas(), before.summary.to_pandas()
    assert got.loc[2, ["status", "n_records"]].tolist() == ["invalid records: Not this one.", 60]
    pd.testing.assert_frame_equal(got.query("rep != 1"), want.query("rep != 1"), rtol=1e-10)


def test_a_replicate_whose_order_is_text_fails_alone(run):
    words = pd.concat([replicate("a", 1)] * 2).assign(x=np.arange(120) / 120, t="late")
    result = run([replicate("a", 0).assign(t=np.arange(60)), words], POISSON.replace(order="t"))
    assert statuses(result) == ["ok", "invalid records"]


@pytest.mark.parametrize(("count", "clusters"), [(3, 30), (2, 60), (6, 20)])
def test_unrounded_outcomes_prove_a_repeat(run, count, clusters):
    frame, effects = visits(1, count, clusters)
    y = 10 * frame["visit"] + 5 * effects + np.random.default_rng(4).normal(size=len(frame))
    exact = frame.assign(x=20.0 * frame["visit"], y=y)
    rounded = exact.assign(rep=1, y=y.round(1))
    model = fr.GLMM("gaussian", "y", {"x": 0.5}, RANDOM, sigma=1)
    assert statuses(run([exact, exact, rounded, rounded], model)) == ["duplicate", "ok"]
