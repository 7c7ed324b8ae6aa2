"""A fit's folder as one argument, against the same files named one by one."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import fastresid as fr

CBPP = Path(__file__).parents[1] / "data" / "cbpp"
APART = (CBPP / "records.csv", CBPP / "model.toml")


@pytest.fixture
def fit(tmp_path):
    folder = shutil.copytree(CBPP, tmp_path / "fit")
    (folder / "parameters.csv").write_text("parameter,estimate,std_error\n1,-1.4,0.2\n")
    return folder


@pytest.fixture
def task(tmp_path):
    """Two fits of cbpp, laid out as the exporter's task does."""
    folder, records = tmp_path / "task", pd.read_csv(APART[0])
    for part in ("records", "estimates"):
        (folder / part).mkdir(parents=True)
    lines = ['sd = ["s"]' if line.startswith("sd") else line for line in APART[1].read_text().splitlines()]
    (folder / "model.toml").write_text("\n".join(lines))
    for rep, sd in ((1, 0.4), (2, 0.9)):
        records.assign(arm="a", rep=rep).to_csv(folder / "records" / f"{rep}.csv", index=False)
        (folder / "estimates" / f"{rep}.csv").write_text(f"arm,rep,converged,n_records,s\na,{rep},TRUE,56,{sd}\n")
    return folder


@pytest.mark.parametrize(
    ("verb", "options"),
    [
        (fr.residuals, {"target": "conditional"}),
        (fr.summarize, {}),
        pytest.param(fr.check, {"draws": 0}, marks=pytest.mark.slow),
        (fr.outliers, {}),
        (fr.simulate, {"draws": 2}),
    ],
)
def test_each_verb_takes_the_folder(fit, verb, options):
    assert verb(fit, **options).equals(verb(*APART, **options))


@pytest.mark.slow
def test_plot_takes_the_folder(fit):
    ours, theirs = fr.plot(fit, "qq"), fr.plot(APART[0], "qq", model=APART[1])
    assert [a.get_xydata().tolist() for a in ours.axes[0].lines] == [
        a.get_xydata().tolist() for a in theirs.axes[0].lines
    ]


def test_a_task_gives_its_labels_and_estimates(task, tmp_path, cli):
    apart = {"records": task / "records", "model": task / "model.toml", "by": ["arm", "rep"]}
    assert fr.summarize(task).equals(fr.summarize(**apart, estimates=task / "estimates"))
    assert fr.summarize(task, by="rep").column_names[:2] == ["rep", "target"]
    other = {"arm": ["a", "a"], "rep": [1, 2], "s": [0.1, 0.2]}
    assert fr.summarize(task, estimates=other).equals(fr.summarize(**apart, estimates=other))
    assert cli("summarize", task, "--per-cluster").status == 0
    for _ in range(2):
        assert cli("study", task, "--replicate", "rep", "--draws", 0, "-o", task).status == 0
    study = fr.study(task, output=tmp_path / "out", replicate="rep", draws=0)
    assert study.overview.select(["arm", "n_analysed"]).to_pylist() == [{"arm": "a", "n_analysed": 2}]


def test_a_given_model_wins(fit):
    model = fr.load_model(APART[1]).replace(n_parameters=0)
    assert fr.summarize(fit, model)["df"].to_pylist() == [56, 56]


def test_beside_a_model_a_plain_folder_is_all_its_tables(fit):
    (fit / "parameters.csv").unlink()
    shutil.copy(APART[0], fit / "more.csv")
    assert fr.summarize(fit, APART[1])["n_records"].to_pylist() == [112, 112]


def test_a_result_in_the_folder_is_not_read_next_time(fit, cli):
    for _ in range(2):
        assert cli("residuals", fit, "--target", "conditional", "-o", fit / "residuals.csv").status == 0
        assert len(pd.read_csv(fit / "residuals.csv")) == 56


@pytest.mark.parametrize(
    "arguments",
    [
        ("summarize", "fit", "-o", "fit/records.csv"),
        ("summarize", "fit", "-o", "fit/records.parquet"),
        ("summarize", "fit", "-o", "fit/parameters.csv"),
        ("check", "fit", "--report", "fit/model.toml"),
        ("simulate", "task", "-o", "task/records/3.csv"),
        ("summarize", "task", "-o", "task/estimates/1.csv"),
        ("study", "task", "--replicate", "rep", "-o", "task/estimates"),
        ("study", "task", "--replicate", "rep", "-o", "out", "--report", "task/model.toml"),
    ],
)
def test_an_output_neither_replaces_nor_joins_the_fit(fit, task, tmp_path, monkeypatch, cli, arguments):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    monkeypatch.chdir(tmp_path)
    before, done = contents(), cli(*arguments)
    assert (done.status, contents()) == (2, before)
    assert "Choose another name" in done.err


def test_refusals(fit, cli):
    for call, words in [
        (lambda: fr.check(APART[0]), "There is no model. Give `model`"),
        (lambda: fr.check({"y": [1]}), "There is no model"),
        (lambda: fr.check(fit.parent), "is not an exported fit"),
        (lambda: fr.check(fit.with_name("fti")), "No file or folder matches"),
        (lambda: fr.residuals(fit), "Name a target"),
        (lambda: fr.residuals(fit, "loo"), "Write target='loo'"),
        (lambda: fr.summarize(fit, ["loo"]), "Write target="),
        (lambda: fr.study(fit), "output="),
    ]:
        with pytest.raises(fr.FastresidError, match=words):
            call()
    (fit / "records.parquet").touch()
    assert "holds both records.parquet and records.csv" in cli("check", fit).err
