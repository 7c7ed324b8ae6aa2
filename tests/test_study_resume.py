"""A resumed study gives the tables of a fresh one, whatever stopped or changed it."""

import json
import shutil
import sys
from pathlib import Path

import distributed
import pyarrow.parquet as pq
import pytest
from test_study import assert_same, replicate

import fastresid as fr
from fastresid.studies import folder, workers

MODEL = fr.GLMM("poisson", "y", {"1": 0.3, "x": 0.5}, [fr.RandomEffect("g", sd=0.8)])


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Four files of one replicate, named by relative paths. The last has a fault, whose message quotes its path."""
    monkeypatch.chdir(tmp_path)
    Path("records").mkdir()
    for rep in range(4):
        frame = replicate("a", rep)
        frame.assign(y=frame["y"] - 100 * (rep == 3)).to_csv(f"records/{rep}.csv", index=False)
    return lambda output="out", records="records", **options: fr.study(
        records, MODEL, output, by="rep", draws=0, **options
    )


@pytest.fixture
def client():
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    options |= {"processes": False, "protocol": "tcp://"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as connected:
        yield connected


def parts():
    return len(list(Path("out/parts").glob("*.parquet")))


def test_links_that_name_scenarios_are_swapped(tmp_path):
    (tmp_path / "records").mkdir()
    for name, rows in (("first", 60), ("second", 40)):
        (tmp_path / name).mkdir()
        replicate("a", 0)[:rows].drop(columns="scenario").to_csv(tmp_path / name / "task.csv", index=False)
    for targets, want in ((("first", "second"), [60, 40]), (("second", "first"), [40, 60])):
        for scenario, target in zip(("high", "low"), targets, strict=True):
            (link := tmp_path / "records" / f"scenario={scenario}").unlink(missing_ok=True)
            link.symlink_to(tmp_path / target)
        summary = fr.study(tmp_path / "records", MODEL, tmp_path / "out", by="scenario", replicate="rep", draws=0)[0]
        assert (summary["scenario"].to_pylist()[::2], summary["n_records"].to_pylist()[::2]) == (["high", "low"], want)


def test_messages_quote_the_path_that_was_given(study):
    study()
    Path("link").symlink_to("records")
    counts = []
    assert_same(study(records="link", progress=lambda done, _: counts.append(done)), study("fresh", "link"))
    assert counts == [3, 4]


def test_a_folder_from_version_0_1_0_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("study_0_1_0"), tmp_path / "study"))
    (part,) = Path("out/parts").iterdir()  # named after its file's place, so name it as if it had been written here
    part.rename(part.with_stem(f"{part.stem[:16]}-{folder._hash(str(Path('records.csv').resolve()))}"))
    assert pq.read_table("out/overview.parquet")["n_duplicate"].to_pylist() == [1]
    resumed, fresh = (
        fr.study("records.csv", "model.toml", output, by="rep", estimates="fits.csv", draws=0)
        for output in ("out", "fresh")
    )
    assert_same(resumed, fresh)
    assert pq.read_table("out/overview.parquet")["n_analysed"].to_pylist() == [3]
    assert json.loads(Path("out/study.json").read_text())["fastresid"] == fr.__version__


@pytest.mark.parametrize("where", ["here", "dask"])
def test_a_file_that_runs_out_of_memory_fails_alone(study, monkeypatch, request, where):
    options, verbs = {"client": request.getfixturevalue("client")} if where == "dask" else {}, workers.Plan.verbs

    def hungry(plan, path, *others):
        if path.name == "1.csv":
            raise MemoryError
        return verbs(plan, path, *others)

    with monkeypatch.context() as patch:
        patch.setattr(workers.Plan, "verbs", hungry)
        result = study(**options)
    assert (result.overview["n_analysed"][0].as_py(), result.overview["n_unreadable"][0].as_py(), parts()) == (2, 1, 3)
    assert result.summary["status"][-1].as_py().startswith("unreadable file: Memory ran out on records/1.csv.")
    assert_same(study(**options), study("fresh"))


@pytest.mark.parametrize("event", ["restart", "close", "scheduler"])
def test_a_restarted_or_lost_cluster_keeps_finished_parts(study, client, event):
    def disturb(done, total):
        if done == 1 and event == "restart":
            client.restart(wait_for_workers=False)
        elif done == 1:
            (client if event == "close" else client.cluster).close()

    with pytest.raises(fr.FastresidError, match="restarted or lost"):
        study(client=client, progress=disturb)
    assert 1 <= parts() < 4
    assert_same(study(), study("fresh"))


def test_a_worker_of_another_version_is_refused(study, client, monkeypatch):
    monkeypatch.setattr(fr, "__version__", "0.0.1")  # as the worker, a thread of this process, will find it
    with pytest.raises(fr.FastresidError, match=r"worker has fastresid 0\.0\.1"):
        study(client=client)
    assert parts() == 0


@pytest.mark.parametrize(("lacks", "message"), [(False, r"has fastresid 0\.0\.1"), (True, "cannot import fastresid")])
def test_an_unfit_worker_that_joins_later_is_refused(study, client, monkeypatch, lacks, message):
    client.cluster.scale(0)
    client.sync(client.cluster._correct_state)
    submit = client.submit

    def join_at_the_first_task(*task, **options):
        if lacks:
            monkeypatch.setitem(sys.modules, "fastresid", None)
        else:
            monkeypatch.setattr(fr, "__version__", "0.0.1")
        client.cluster.scale(1)
        return submit(*task, **options)

    monkeypatch.setattr(client, "submit", join_at_the_first_task)
    with pytest.raises(fr.FastresidError, match=message):
        study(client=client)
    assert parts() == 0
