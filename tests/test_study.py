"""A study accounts for every replicate, and gives the same tables however it is run."""

import json
import os
import signal
import subprocess
import sys
import time

import distributed
import jax
import numpy as np
import oracle
import pandas as pd
import pyarrow.parquet as pq
import pytest

import fastresid as fr
from fastresid.studies import workers

MODEL = fr.GLMM("poisson", "y", {"1": "b0", "x": "b1"}, [fr.RandomEffect("g", sd="s")])
OPTIONS = {"by": ["scenario", "rep"], "replicate": "rep", "draws": 19}
TABLES = ("summary", "checks", "overview")


def replicate(scenario, rep):
    data = oracle.simulated(oracle.model_of("poisson"), [5] * 12, seed=rep + 100 * (scenario == "b"))
    return pd.DataFrame(data)[["g", "x", "y"]].assign(scenario=scenario, rep=rep)


def save(folder, task, frames):
    frame = pd.concat(frames)
    frame.to_parquet(folder / f"task{task}.parquet") if task % 2 else frame.to_csv(
        folder / f"task{task}.csv", index=False
    )


@pytest.fixture
def study(tmp_path):
    """Two scenarios of twelve replicates in six files, and a function that runs the study."""
    (tmp_path / "records").mkdir()
    for task in range(6):
        save(tmp_path / "records", task, [replicate("ab"[task // 3], task % 3 * 4 + k) for k in range(4)])
    labels = pd.DataFrame([(s, r) for s in "ab" for r in range(12)], columns=["scenario", "rep"])
    labels.assign(b0=0.3, b1=0.5, s=0.8, converged=True, n_records=60).to_csv(tmp_path / "fits.csv", index=False)
    (tmp_path / "model.json").write_text(json.dumps(MODEL.to_dict()))

    def run(output="out", model=MODEL, **options):
        return fr.study(
            tmp_path / "records", model, tmp_path / output, estimates=tmp_path / "fits.csv", **OPTIONS | options
        )

    run.arguments = [
        "study",
        tmp_path / "records",
        "--model",
        tmp_path / "model.json",
        "--estimates",
        tmp_path / "fits.csv",
    ]
    run.arguments += ["--by", "scenario,rep", "--replicate", "rep", "--draws", "19", "-o", tmp_path / "out"]
    return run


@pytest.fixture
def computed(monkeypatch):
    """The files whose parts get computed."""
    files, compute = [], workers.compute
    monkeypatch.setattr(workers, "compute", lambda *job: files.append(job[2].name) or compute(*job))
    return files


def assert_same(a, b):
    """To the last bit, but on a GPU, whose sums come in no fixed order."""
    for name in TABLES:
        frames = (getattr(study, name).to_pandas() for study in (a, b))
        pd.testing.assert_frame_equal(*frames, check_exact=jax.default_backend() == "cpu", rtol=1e-6)


def stored(folder):
    return [pq.read_table(folder / f"{name}.parquet") for name in TABLES]


def test_the_tables_are_those_of_summarize_and_check(study, tmp_path):
    result = study()
    assert stored(tmp_path / "out") == list(result)
    options = {"by": OPTIONS["by"], "estimates": tmp_path / "fits.csv"}
    for got, want in (
        (result.summary, fr.summarize(tmp_path / "records", MODEL, **options)),
        (result.checks, fr.check(tmp_path / "records", MODEL, draws=19, **options)),
    ):
        pd.testing.assert_frame_equal(got.select(want.column_names).to_pandas(), want.to_pandas(), rtol=1e-10)
    row = result.overview.to_pylist()[1]
    ratios = result.summary.to_pandas().query("scenario == 'b' and target == 'marginal'")["dispersion"]
    assert (row["marginal_dispersion"], row["marginal_dispersion_mcse"]) == pytest.approx((ratios.mean(), ratios.sem()))
    rate = (result.checks.to_pandas().query("scenario == 'b' and check == 'zeros'")["p_value"] <= 0.05).mean()
    assert (row["zeros_rejection"], row["zeros_rejection_mcse"]) == pytest.approx(
        (rate, np.sqrt(rate * (1 - rate) / 12))
    )
    assert json.loads((tmp_path / "out" / "study.json").read_text())["format"] == 1


def test_every_replicate_is_accounted_for(study, tmp_path, cli):
    clean = study("clean")
    fits = pd.read_csv(tmp_path / "fits.csv")
    fits.loc[0, "converged"], fits.loc[1, "b1"], fits.loc[2, "s"], fits.loc[3, "n_records"] = False, None, -1, 61
    fits.loc[12, "s"] = 0
    pd.concat([fits.drop(4), fits[-1:].assign(rep=12)]).to_csv(tmp_path / "fits.csv", index=False)
    records = tmp_path / "records"
    bad = replicate("a", 9)
    bad.loc[7, "y"] = -3
    save(records, 2, [replicate("a", 8), bad, replicate("a", 10), replicate("a", 11), replicate("a", 8)])
    save(records, 7, [replicate("a", 5)])
    (records / "task5.parquet").write_bytes((records / "task5.parquet").read_bytes()[:900])
    (records / "task8.csv").write_text("g,x,y,scenario,rep\n")

    done = cli(*study.arguments, "--report", tmp_path / "out" / "report.html")
    assert done.status == 3 and "n_not_converged" in done.out and "rep=9" in done.err
    summary, checks, overview = (table.to_pandas() for table in stored(tmp_path / "out"))
    want = [
        "not converged",
        "missing estimates",
        "invalid estimates",
        "count mismatch",
        "missing estimates",
        "duplicate",
    ]
    want += ["ok", "ok", "duplicate", "invalid records", "ok", "ok"] + ["ok"] * 8 + ["missing records"] * 5
    assert summary["status"][::2].str.split(":").str[0].tolist() == [*want, "unreadable file"]
    assert len(checks) == 26 * 11 and checks.query("check == 'overall'")["p_value"].count() == 12
    np.testing.assert_array_equal(
        overview[["n_planned", "n_analysed", "n_failed", "n_singular", "n_unreadable"]],
        [[12, 4, 8, 0, 0], [13, 8, 5, 1, 0], [0, 0, np.nan, np.nan, 1]],
    )
    good = "scenario == 'a' and rep in (6, 7, 10, 11)"
    assert checks.query(good)["p_value"].tolist() == pytest.approx(
        clean.checks.to_pandas().query(good)["p_value"].tolist(), nan_ok=True
    )
    assert "Simulation study" in (tmp_path / "out" / "report.html").read_text()


def test_shards_then_a_merge(study, tmp_path, computed):
    for k in range(4):
        study(shard=f"{k}/4")
        assert len(computed) == [2, 4, 5, 6][k]
    assert not (tmp_path / "out" / "summary.parquet").exists()
    merged = study()
    assert len(computed) == 6
    assert_same(merged, study("whole", threads=1))
    with pytest.warns(fr.FastresidWarning, match="analysed nothing: there are more shards than files"):
        empty = study(shard=(7, 8))
    assert len(empty.summary) == 0
    with pytest.raises(fr.FastresidError, match="no replicate to report on"):
        empty.report(tmp_path / "report.html")


def test_only_stale_parts_are_done_again(study, tmp_path, computed):
    def redone(**options):
        computed.clear()
        study(**options)
        return sorted(computed)

    assert len(redone()) == 6 and redone() == []
    file = tmp_path / "records" / "task0.csv"
    file.touch()
    assert redone() == []
    before = file.stat()
    file.write_text(file.read_text().replace("\n0,", "\n1,", 1))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert redone() == ["task0.csv"]
    fits = pd.read_csv(tmp_path / "fits.csv")
    fits.loc[5, "b0"] = 0.4
    fits.to_csv(tmp_path / "fits.csv", index=False)
    assert redone() == ["task1.parquet"]
    part = next((tmp_path / "out" / "parts").iterdir())
    part.write_bytes(part.read_bytes()[:-20])
    assert len(redone()) == 1
    for change in ({"seed": 1}, {"draws": 0}, {"model": MODEL.replace(n_parameters=5)}):
        assert len(redone(**change)) == 6
    assert redone() == []


def test_sigterm_leaves_the_folder_resumable(study, tmp_path, computed):
    whole = study("whole", draws=3000)
    command = [sys.executable, "-m", "fastresid", *map(str, study.arguments), "--draws", "3000", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while process.poll() is None and not list(tmp_path.glob("out/parts/*.parquet")):
            time.sleep(0.002)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 143
    assert not list(tmp_path.glob("out/**/*.tmp"))
    computed.clear()
    assert_same(study(draws=3000), whole)
    assert 0 < len(computed) < 6


def test_dask_with_a_worker_killed_midway(study):
    whole, killed = study("whole"), []
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:

        def kill(done, total):
            if done == 1:
                killed.append(next(iter(client.run(os.getpid).values())))
                os.kill(killed[0], signal.SIGKILL)

        assert_same(study(client=cluster.scheduler_address, progress=kill), whole)
    assert killed


def test_a_records_folder_may_hold_the_estimates_and_the_output(study, tmp_path):
    (tmp_path / "fits.csv").rename(tmp_path / "records" / "fits.csv")
    arguments = (tmp_path / "records", MODEL, tmp_path / "records" / "out")
    first, second = (fr.study(*arguments, estimates=tmp_path / "records" / "fits.csv", **OPTIONS) for _ in range(2))
    assert first == second and set(first.summary["status"].to_pylist()) == {"ok"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicate": None}, "--replicate"),
        ({"shard": "4/4"}, "I from 0"),
        ({"model": MODEL.replace(outcome="yy")}, "Did you mean 'y'"),
        ({"target": "population"}, "typical"),
    ],
)
def test_refused_before_anything_is_written(study, tmp_path, options, message):
    with pytest.raises(fr.FastresidError, match=message):
        study(**options)
    assert not (tmp_path / "out").exists()


def test_other_peoples_files_and_later_formats_are_left_alone(study, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "summary.parquet").write_text("mine")
    with pytest.raises(fr.FastresidError, match="no study wrote"):
        study()
    (tmp_path / "out" / "study.json").write_text('{"format": 2}')
    with pytest.raises(fr.FastresidError, match="format 2"):
        study()
    assert (tmp_path / "out" / "summary.parquet").read_text() == "mine"


def test_faults_within_a_file_stay_with_their_replicate(tmp_path):
    frames = [
        replicate("a", rep).assign(t=np.arange(60) * 1.0, w=np.arange(60) % 7.0).astype(object) for rep in range(7)
    ]
    frames[1].loc[3, "w"], frames[2].loc[3, "w"], frames[3].loc[3, "t"] = np.inf, "oops", "late"
    pd.concat([frames[4][:25], *frames, frames[6]]).to_csv(tmp_path / "records.csv", index=False)
    model = fr.GLMM("poisson", "y", {"1": 0.3, "x": 0.5}, [fr.RandomEffect("g", sd=0.8)], order="t")
    result = fr.study(tmp_path / "records.csv", model, tmp_path / "out", by="rep", covariates="w", draws=np.int64(0))
    rows = result.checks.to_pandas().query("check == 'trend:w'")
    assert rows["status"].str.split(":").str[0].tolist() == [
        "ok",
        *["invalid records"] * 3,
        "duplicate",
        "ok",
        "duplicate",
    ]
    assert rows["expected"].dropna().tolist() == [3, 3]


def test_labels_agree_across_formats_and_folders(tmp_path):
    for rep, tau in enumerate([0.5, 1.0, 1.0]):
        (tmp_path / "records" / f"rep={rep}").mkdir(parents=True)
        save(tmp_path / "records" / f"rep={rep}", rep, [replicate("a", rep).drop(columns="rep").assign(tau=tau)])
    fits = {"tau": [0.5, 1, 1, 1], "rep": [0, 1, 2, 3], "b0": [0.3] * 4, "b1": [0.5] * 4, "s": [0.8] * 4}
    result = fr.study(tmp_path / "records", MODEL, tmp_path / "out", by="tau", replicate="rep", estimates=fits, draws=0)
    assert (result.overview["n_planned"].to_pylist(), result.overview["n_analysed"].to_pylist()) == ([1, 3], [1, 2])
    (tmp_path / "records" / "rep=1" / "task1.parquet").write_bytes(b"PAR1")
    result = fr.study(tmp_path / "records", MODEL, tmp_path / "again", by="rep", estimates=fits, draws=0)
    statuses = [status.split(":")[0] for status in result.summary["status"].to_pylist()[::2]]
    assert (
        statuses == ["ok", "unreadable file", "ok", "missing records"] and result.overview["n_planned"][0].as_py() == 4
    )
