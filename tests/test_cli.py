"""The commands that take a model: their outputs, exit statuses and messages."""

from pathlib import Path

import numpy as np
import oracle
import pandas as pd
import pyarrow.parquet as pq
import pytest

import fastresid as fr

CBPP = Path(__file__).parents[1] / "data" / "cbpp"
FIT = (CBPP / "records.csv", "--model", CBPP / "model.toml")


@pytest.mark.parametrize(
    ("suffix", "read"), [("csv", pd.read_csv), ("parquet", pd.read_parquet), ("arrow", pd.read_feather)]
)
def test_output_formats_hold_the_python_result(cli, tmp_path, suffix, read):
    out = tmp_path / f"out.{suffix}"
    assert cli("residuals", *FIT, "--target", "conditional,marginal", "--keep", "period", "-o", out) == (0, "", "")
    want = fr.residuals(FIT[0], FIT[2], ["conditional", "marginal"], keep="period").to_pandas()
    pd.testing.assert_frame_equal(read(out), want, check_dtype=False, rtol=1e-14)
    assert list(want.columns[:6]) == ["row", "herd", "incidence", "size", "period", "conditional_mean"]


def test_printed_results_explain_themselves(cli):
    out = cli("summarize", *FIT).out
    assert "1.23683" in out and "marginal: averaged over" in out and "falls below 1 in correct models" in out
    out = cli("check", *FIT, "--draws", 19).out
    for words in (
        "Taken together",
        "maximum-likelihood fit",
        "does not tell the cause",
        "no proof of fit",
        "expected by chance",
    ):
        assert words in out
    assert "The first 60 of 112 rows" in cli("simulate", *FIT, "--draws", 2).out


@pytest.mark.parametrize(
    "verb", [["residuals", "--target", "typical"], ["summarize"], ["check"], ["simulate", "--clusters", "same"]]
)
@pytest.mark.parametrize("fault", ["value", "truncated"])
def test_refused_input_leaves_the_output_alone(cli, tmp_path, verb, fault):
    records, out = tmp_path / "records.parquet", tmp_path / "out.csv"
    pd.read_csv(FIT[0]).replace({"incidence": {12: 99}}).to_parquet(records)
    if fault == "truncated":
        records.write_bytes(records.read_bytes()[:-50])
    out.write_text("earlier")
    done = cli(*verb, records, *FIT[1:], "-o", out)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert ("'incidence' has 99" if fault == "value" else "Cannot read") in done.err
    assert out.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["summarize", "nowhere.csv", *FIT[1:]], "No file or folder"),
        (["summarize", FIT[0], "--model", "nowhere.toml"], "Cannot read the model file"),
        (["summarize", FIT[0], "--model", FIT[0]], "records.csv"),
        (["summarize", *FIT, "-o", "out.xlsx"], ".parquet, .arrow"),
        (["summarize", *FIT, "-o", FIT[0]], "also an input"),
        (["summarize", *FIT, "--df-rule", "effective"], "Unknown df rule"),
        (["check", *FIT, "--draws", "-1"], "draws is -1"),
    ],
)
def test_refused_arguments(cli, arguments, words):
    done = cli(*arguments)
    assert done.status == 2 and words in done.err


@pytest.mark.parametrize("verb", [["residuals", "--target", "typical"], ["summarize"], ["check", "--draws", "0"]])
def test_failed_groups_exit_3_and_are_named(cli, tmp_path, verb):
    pd.read_csv(FIT[0]).assign(rep=lambda f: np.where(f["herd"] < 8, "[red]one\x1b", "two")).to_csv(tmp_path / "r.csv")
    (tmp_path / "e.csv").write_text("rep,s\ntwo,0.6\n")
    (tmp_path / "m.toml").write_text(FIT[2].read_text().replace("sd = 0.64226143209299957", 'sd = "s"'))
    options = ["--model", tmp_path / "m.toml", "--by", "rep", "--estimates", tmp_path / "e.csv"]
    done = cli(*verb, tmp_path / "r.csv", *options)
    assert done.status == 3 and "rep=[red]one\\x1b: missing estimates" in done.err
    assert "[red]one\\x1b" in done.out and "\x1b" not in done.out + done.err


def test_text_that_a_spreadsheet_would_run_is_made_inert(cli, tmp_path):
    labels = ["=1+1", "@x", "-3", "+cmd|x", "-1+2", "a=b"]
    pd.read_csv(FIT[0]).assign(note=np.resize(labels, 56)).to_parquet(tmp_path / "r.parquet")
    for name in ("out.csv", "out.parquet"):
        cli(
            "residuals",
            tmp_path / "r.parquet",
            *FIT[1:],
            "--target",
            "typical",
            "--keep",
            "note",
            "-o",
            tmp_path / name,
        )
    assert pd.read_csv(tmp_path / "out.csv")["note"][:6].tolist() == ["'=1+1", "'@x", "-3", "'+cmd|x", "'-1+2", "a=b"]
    assert pq.read_table(tmp_path / "out.parquet")["note"][:6].to_pylist() == labels


def drawn(figure, gid):
    return next(artist for artist in figure.findobj(lambda artist: artist.get_gid() == gid))


@pytest.mark.slow
def test_plots_of_a_checked_model(cli, tmp_path):
    model = oracle.model_of("poisson", order="t")
    data = oracle.simulated(model, [10] * 30)
    table = fr.residuals(data, model, "sequential", ["mean", "response", "pearson", "quantile"], keep="w")
    z = oracle.column(table, "sequential_quantile_resid")
    for figure in (fr.plot(table, "qq"), fr.plot(data, "qq", model=model)):
        np.testing.assert_allclose(drawn(figure, "records").get_offsets()[:, 1], np.sort(z), atol=1e-3)
    points = drawn(fr.plot(table, "quantiles", x="w").axes[1], "records").get_offsets()
    np.testing.assert_array_equal(points, np.column_stack([data["w"], z]))
    assert np.all(np.diff(drawn(fr.plot(table, "binned"), "records").get_offsets()[:, 0]) > 0)

    bars = fr.plot(data, "rootogram", model=model).axes[0].containers[0]
    np.testing.assert_allclose([bar.get_height() ** 2 for bar in bars[:4]], np.bincount(data["y"].astype(int))[:4])
    totals = [np.bincount(data["g"], values) + 0.5 for values in (data["y"], np.exp(data["eta"]))]
    points = drawn(fr.plot(data, "cluster_means", model=model), "records").get_offsets()
    np.testing.assert_allclose(points[:, 1], np.sort(np.log(totals[0] / totals[1])), rtol=0.003)
    with pytest.raises(fr.FastresidError, match="model="):
        fr.plot(table, "rootogram")

    assert cli("check", *FIT, "--draws", 19, "--report", tmp_path / "check.html").status == 0
    assert (tmp_path / "check.html").read_text().count("<img") == 5
