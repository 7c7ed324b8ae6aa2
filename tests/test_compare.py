"""The numbers of a comparison, and its command."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from nlme_tables import COMMON_KA, ROOT, VARYING_KA, fit, nonmem, refused
from pytest import approx

import fastresid as fr
from fastresid.cli.nlme import demo_comparison

THEOPH = {"common": COMMON_KA, "varying": VARYING_KA}


def rmse(candidates, target="population", **options):
    return fr.compare(candidates, target, **options).summary["rmse"].to_pylist()


@pytest.mark.parametrize("form", [dict, pa.table, pd.DataFrame, pl.DataFrame])
def test_worked_comparison(form):
    a, b = fit([5, 8, 4, 10], [5.5, 8.0, 3.0, 11.0]), fit([5, 8, 4, 10], [6.0, 7.5, 2.5, 10.5])
    result = fr.compare({"A": form(a), "B": form(b)}, target="population")
    first, second = result.summary.to_pylist()
    expected = {"model": "A", "target": "population", "scale": "linear", "n_records": 4, "n_dropped": 0}
    assert first.items() >= (expected | {"rmse": 0.75, "mae": 0.625, "mean_resid": -0.125}).items()
    assert second["rmse"] == approx(0.968246, abs=5e-7)
    assert result.records["population_response_resid"].to_pylist() == [-0.5, 0, 1, -1, -1, 0.5, 1.5, -0.5]


def test_worked_comparison_with_a_missing_record():
    tables = {"A": fit([3] * 5, [2.8, 2.7, 2.9, 2.6, 1.0]), "B": fit([3] * 4, [2.5, 2.6, 2.4, 2.5])}
    with refused(r"A has 1 missing from B: ID=1, TIME=5\nUse --match common"):
        rmse(tables)
    result = fr.compare(tables, "population", match="common")
    assert result.summary["rmse"].to_pylist() == approx([0.273861, 0.504975], abs=5e-7)
    assert result.summary["n_dropped"].to_pylist() == [1, 0]
    (row,) = result.dropped.to_pylist()
    assert (row["model"], row["time"], row["population_response_resid"], row["missing_from"]) == ("A", 5, 2, "B")


def test_worked_comparison_with_two_targets():
    a, b = fit([4, 7, 5], [3, 5, 4], IPRED=[3.8, 6.5, 4.8]), fit([4, 7, 5], [3.5, 6, 4.5], IPRED=[3.9, 6.6, 4.9])
    result = fr.compare({"A": a, "B": b}, ["population", "individual"])
    assert result.summary["rmse"].to_pylist() == approx([1.414214, 0.707107, 0.331662, 0.244949], abs=5e-7)
    assert result.summary["target"].to_pylist() == ["population"] * 2 + ["individual"] * 2
    assert ["in-sample" in note for note in result.notes] == [True]
    assert fr.compare({"A": a, "B": b}, "population").notes == []
    with refused("cannot stand in for the population"):
        rmse({"A": a, "B": fr.Candidate(b, columns={"population": "IPRED"})})
    del b["PRED"]
    with refused(r"no population prediction \(PRED"):
        rmse({"A": a, "B": b})
    with refused("Name a target"):
        fr.compare({"A": a, "B": a})


def test_theoph_agrees_with_nlme_and_changes_rank():
    result = fr.compare(THEOPH, ["population", "individual"])
    # As printed by data/theoph/fit.R, from nlme's own residuals.
    assert result.summary["rmse"].to_pylist() == approx([1.4460826, 1.4702594, 1.0843464, 0.6463695], abs=2e-7)
    assert "(population: common < varying; individual: varying < common)" in result.notes[0]


def test_subjects_strata_and_clustered_errors_agree_with_pandas_and_statsmodels():
    random = np.random.default_rng(1)
    data = pd.DataFrame({"ID": random.integers(0, 15, 90), "TIME": random.random(90), "DV": random.normal(size=90)})
    data["ARM"] = np.where(data.ID % 2, "odd", "even")
    a, b = (data.assign(PRED=random.normal(data.ID / 10)) for _ in range(2))
    result = fr.compare({"a": a, "b": b.drop(columns="ARM")[::-1]}, "population", stratify="ARM")
    ra, rb = a.DV - a.PRED, b.DV - b.PRED
    for table, label, by in ((result.subjects, "subject", data.ID), (result.strata, "ARM", data.ARM)):
        found = table.to_pandas().query("model == 'b'").set_index(label).sort_index()
        assert found.rmse.tolist() == approx(np.sqrt((rb**2).groupby(by).mean()).tolist())
        assert found.mae.tolist() == approx(rb.abs().groupby(by).mean().tolist())
        assert found.mean_resid.tolist() == approx(rb.groupby(by).mean().tolist())
    assert result.summary["subject_rmse"][0].as_py() == approx(np.sqrt((ra**2).groupby(data.ID).mean().mean()))
    (row,) = result.differences.to_pylist()
    for name, difference in (("mse", rb**2 - ra**2), ("mae", rb.abs() - ra.abs())):
        ols = sm.OLS(difference.to_numpy(), np.ones(90)).fit(cov_type="cluster", cov_kwds={"groups": data.ID})
        assert (row[f"{name}_difference"], row[f"{name}_se"]) == approx((ols.params[0], ols.bse[0]))


def test_one_subject_has_no_standard_error():
    result = fr.compare([fit([1, 2], [1, 1]), fit([1, 2], [2, 4])], "population")
    assert result.differences.select(["mse_difference", "mse_se"]).to_pylist() == [
        {"mse_difference": 2, "mse_se": None}
    ]


def test_log_scale():
    linear, logged = fit([1, 10], [2, 5]), fit([0, 2.3026], np.log([2, 5]))
    with refused("B looks like the log of A's.*--logged B"):
        rmse({"A": linear, "B": logged})
    tables = {"A": linear, "B": fr.Candidate(logged, scale="log")}
    assert rmse(tables, scale="log") == approx([np.log(2)] * 2)
    assert rmse(tables) == approx([np.sqrt(13)] * 2)
    with refused("'PRED' of B has the value 0 in row 1.*no logarithm"):
        rmse({"A": linear, "B": fit([1, 10], [2, 0])}, scale="log")
    with refused("which of them is on the log scale"):
        rmse({"A": linear, "B": fr.Candidate(linear, scale="log")})


@pytest.mark.parametrize(
    ("model", "sd", "words"),
    [
        ({"additive": 2}, [2, 2], "(y - f) / 2"),
        ({"proportional": 0.5}, [2, 4], "(y - f) / (0.5 |f|)"),
        ({"additive": 3, "proportional": 0.5, "combine": "sum"}, [5, 7], "(y - f) / (3 + 0.5 |f|)"),
        ({"additive": 3, "proportional": 0.5, "combine": "variance"}, [13**0.5, 5], "(y - f) / sqrt(3² + (0.5 f)²)"),
    ],
)
def test_error_models_name_their_denominator(model, sd, words):
    table = fit([5, 6], [0, 0], IPRED=[4, 8], IWRES=[-1, 3])
    result = fr.compare({"own": fr.Candidate(table, **model), "other": table}, "individual")
    expected = np.array([1, -2]) / sd
    assert result.records["individual_normalised_resid"].to_pylist() == approx([*expected, -1, 3])
    assert result.normalised["definition"].to_pylist() == [words, "imported IWRES, sign reversed"]
    assert result.normalised["epsilon_shrinkage"].to_pylist() == [approx(1 - np.sqrt(np.mean(expected**2))), None]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"additive": 1, "proportional": 1}, "two forms"),
        ({"additive": -1}, "cannot be negative"),
        ({"proportional": 0.1}, "no variance there"),
        ({"additive": "THETA1"}, "estimates"),
    ],
)
def test_faulty_error_models(model, words):
    table = fit([5, 6], [0, 0], IPRED=[0, 8])
    with refused(words):
        fr.compare([fr.Candidate(table, **model), table], "individual")


def test_monolix_columns(tmp_path):
    header = "id,time,effect,popPred_medianCOV,popPred,indivPred_SAEM,indivPred_mode,indWRes_SAEM,indWRes_mode"
    (path := tmp_path / "predictions.txt").write_text(f"{header}\n1#1,2,10,1,6,7,8,0.3,0.2\n")
    saem = fr.Candidate(path, columns={"individual": "indivPred_SAEM"})
    result = fr.compare({"mode": path, "saem": saem}, ["population", "individual"])
    assert result.summary["rmse"].to_pylist() == [4, 4, 2, 3]
    assert result.normalised["mean"].to_pylist() == [0.2, 0.3]


@pytest.fixture(scope="module")
def herds():
    return fr.residuals(ROOT / "data/cbpp/records.csv", ROOT / "data/cbpp/model.toml", ["typical", "marginal"])


def test_binomial_residual_tables_compare_as_proportions(herds):
    expected = np.sqrt(np.mean(herds["marginal_response_resid"].to_numpy() ** 2))
    without = herds.drop_columns(["marginal_response_resid", "typical_response_resid"]).to_pandas()
    named = fr.Candidate(without, columns={"observed": "incidence", "trials": "size"})
    result = fr.compare({"a": herds, "b": herds.to_pandas()[::-1], "c": named}, "marginal")
    assert result.summary["rmse"].to_pylist() == approx([expected] * 3, rel=1e-12)
    assert result.facts["Subjects"] == "15, by column herd"
    assert set(result.normalised["definition"].to_pylist()) == {"imported marginal_pearson_resid"}


def test_the_outcome_is_recognised_from_pearson_residuals_but_never_guessed(herds):
    pearson = herds.drop_columns(["marginal_response_resid", "typical_response_resid"])
    assert rmse([pearson, herds], "marginal") == rmse([herds, herds], "marginal")
    with refused("Cannot tell which column.*observed=NAME"):
        rmse([herds.select(["row", "herd", "incidence", "size", "marginal_mean"]), herds], "marginal")


def test_rows_match_only_where_clusters_and_outcomes_agree(herds):
    frame = herds.to_pandas()
    with refused("'herd' differs.*row=0"):
        rmse([herds, frame.assign(herd=frame.herd + 1)], "marginal")
    with refused("outcome 'incidence' differs"):
        rmse([herds, frame.assign(row=[1, 0, *range(2, len(frame))])], "marginal")
    with refused("'typical'.*'marginal'"):
        rmse([herds, herds], "population")
    with refused("no conditional prediction"):
        rmse([herds, herds], "conditional")


def test_command(cli, tmp_path):
    done = cli("compare", COMMON_KA, f"mine={VARYING_KA}", "--target", "population,individual", "--stratify", "WT")
    assert done.status == 0
    assert all(words in done.out for words in ("common_ka", "mine", "1.44608", "By stratum", "in-sample", "204 marked"))
    out = tmp_path / "out.csv"
    done = cli("compare", COMMON_KA, VARYING_KA, "--target", "individual", "--table", "subjects", "-o", out)
    assert (done.status, done.out, len(pd.read_csv(out))) == (0, "", 24)
    assert "in-sample" in done.err


def test_declarations_on_the_command_line(cli, tmp_path):
    a = nonmem(tmp_path / "a.tab", {"ID": [1, 1], "MDV": [0, 0], "DV": [1, 10], "F": [2, 5]}, labels=False)
    b = nonmem(tmp_path / "b.tab", {"ID": [1], "MDV": [0], "DV": [0], "IPRED": [1]})
    (ext := tmp_path / "b.ext").write_text("TABLE NO. 1\n ITERATION SIGMA(1,1)\n -1000000000 4.0E+00\n")
    options = ["--labels", "a:ID,MDV,DV,F", "--column", "a:individual=F", "--logged", "b", "--match", "common"]
    options += ["--error", f"b:additive=SIGMA(1,1),estimates={ext}", "--table", "normalised", "-o", tmp_path / "n.csv"]
    done = cli("compare", a, b, "--target", "individual", *options)
    assert pd.read_csv(tmp_path / "n.csv")["mean"].tolist() == [-0.5]
    assert "Dropped records" in done.out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--target", "populaton"], "Did you mean 'population'"),
        (["--scale", "log"], "no logarithm"),
        (["--stratify", "WGT"], "Did you mean 'WT'"),
        (["--covariate", "AGE"], "'AGE'"),
        (["--subjects", "99"], "No subject 99"),
        (["--logged", "nobody"], "Unknown table"),
        (["--key", "ID"], "ambiguous"),
        (["--lloq", "nan"], "finite"),
        (["--table", "strata"], "--stratify"),
        (["--error", "0.3"], "pairs"),
    ],
)
def test_a_refusal_leaves_the_outputs_alone(cli, tmp_path, options, words):
    (out := tmp_path / "out.csv").write_text("before")
    outputs = ["-o", out, "--report", tmp_path / "page.html"]
    done = cli("compare", COMMON_KA, VARYING_KA, "--target", "population", *outputs, *options)
    assert (done.status, done.out, out.read_text(), list(tmp_path.iterdir())) == (2, "", "before", [out])
    assert words in done.err


def test_demo(capsys):
    demo_comparison()
    assert "0.64637" in capsys.readouterr().out


def test_needs_neither_jax_nor_matplotlib():
    code = "import sys, fastresid; fastresid.compare(sys.argv[1:], 'population'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, COMMON_KA, VARYING_KA], text=True).split()
    assert "fastresid.predictions" in loaded
    assert not {"jax", "matplotlib"} & set(loaded)


def test_cluster_labels_restart_in_each_by_group(herds):
    one = herds.to_pandas()
    frame = pd.concat([one, one], ignore_index=True).assign(row=range(2 * len(one)))
    frame.insert(1, "replicate", np.repeat([1, 2], len(one)))
    frame.insert(1, "scenario", "a")
    result = fr.compare({"a": frame, "b": frame[::-1]}, "marginal")
    assert result.facts["Subjects"] == "30, by column replicate:herd"
    assert result.subjects["subject"][0].as_py() == "1:1"
    assert result.plot("clusters").axes
    for name, count in (("replicate", 2), ("scenario:herd", 15)):
        named = fr.Candidate(frame, columns={"subject": name})
        assert fr.compare([named, named], "marginal").summary["n_subjects"].to_pylist() == [count] * 2


def test_a_crossed_factor_does_not_split_the_clusters(herds):
    frame = herds.to_pandas()
    frame.insert(2, "period", frame.groupby("herd").cumcount())
    assert fr.compare([frame, frame], "marginal").facts["Subjects"] == "15, by column herd"


def test_bql_marks_censoring_and_a_mark_that_fits_no_row_warns():
    table = fit([1, 2, 3], [9, 2, 3], BQL=[1, 0, 0], TYPE=[1, 1, 2])
    assert rmse([table, table], "population") == [0, 0]
    with pytest.warns(fr.FastresidWarning, match="no row whose TYPE is '3'"):
        fr.compare([table, table], "population", censored="TYPE=3")


def test_no_individual_prediction_of_monolix_stands_in_for_the_population():
    table = fit([1, 2], [2, 2], indivPred_SAEM=[1, 2])
    with refused("cannot stand in"):
        fr.compare([table, fr.Candidate(table, columns={"population": "indivPred_SAEM"})], "population")


def test_a_cell_that_is_no_number_names_its_file_once(tmp_path):
    (path := tmp_path / "a.csv").write_text("ID,TIME,DV,PRED\n1,1,<LOQ,1\n1,2,2,2\n")
    with refused("'<LOQ'") as error:
        fr.compare({"a": path, "b": path}, "population")
    assert str(error.value).count("a.csv") == 1
