"""What a study did not compute is never shown as a 0 or as success."""

import json

import pandas as pd
import pytest
from test_study import MODEL, replicate

import fastresid as fr
from fastresid.studies.figures import intervals

FITS = pd.DataFrame([(s, r) for s in "ab" for r in range(3)], columns=["scenario", "rep"]).assign(b0=0.3, b1=0.5, s=0.8)
KNOWN = fr.GLMM("poisson", "y", {"1": 0.3, "x": 0.5}, [fr.RandomEffect("g", sd=0.8)])


@pytest.fixture
def study(tmp_path):
    """In scenario a, `w` varies in one replicate only, so the others skip its checks."""
    (tmp_path / "records").mkdir()
    frames = [replicate(s, r).eval(f"w = x * {int(s == 'b' or r == 0)}") for s in "ab" for r in range(3)]
    pd.concat(frames).to_csv(tmp_path / "records" / "all.csv", index=False)
    return lambda model=MODEL, estimates=FITS, draws=0, **options: fr.study(
        tmp_path / "records", model, tmp_path / "out", by="scenario", replicate="rep", estimates=estimates,
        draws=draws, **options,
    )  # fmt: skip


def column(result, name):
    return result.overview[name].to_pylist()


def page(result, tmp_path):
    result.report(tmp_path / "report.html")
    return (tmp_path / "report.html").read_text()


def test_counts_that_nothing_could_reveal_are_null(study):
    result = study(KNOWN, None)
    for name in ("n_not_converged", "n_count_mismatch", "n_missing_records"):
        assert column(result, name) == [None, None]
    result = study(estimates=FITS.assign(converged=[False] * 3 + [True] * 3, n_records=[None] * 3 + [60] * 3))
    assert column(result, "n_not_converged") == [3, 0] and column(result, "n_missing_records") == [0, 0]
    assert column(result, "n_singular") == column(result, "n_count_mismatch") == [None, 0]


def test_rates_say_how_many_replicates_they_rest_on(study):
    result = study(covariates="w")
    assert column(result, "n_analysed") == [3, 3] and column(result, "trend:w_rejection_n") == [1, 3]
    assert column(result, "trend:w_rejection_mcse")[0] is None
    assert column(result, "cluster_spread_rejection_n") == [0, 0]


@pytest.mark.slow
def test_too_few_draws_to_reject_give_no_rate(study):
    result = study(
        KNOWN.replace(random=[*KNOWN.random, fr.RandomEffect("w", sd=0.1)]), None, target="typical", draws=19
    )
    assert column(result, "dispersion_rejection") == [None, None]
    assert column(result, "trend_rejection_n") == column(result, "outliers_rejection_n") == [3, 3]


def test_the_report_marks_what_is_absent(study, tmp_path):
    result = study(estimates=FITS.assign(converged=[False] * 3 + [True] * 3))
    text = page(result, tmp_path)
    assert "of which 1 had no replicate analysed" in text
    assert "Not computed for any replicate: cluster_spread_rejection" in text
    panel = intervals(result.overview, ["outliers_rejection"], "", 0.05).axes[0]
    assert [words.get_text() for words in panel.texts] == ["not computed"]
    assert column(result, "outliers_rejection") == [None, 0]
    assert panel.collections[0].get_segments()[1][:, 0] == pytest.approx([0, 4 / 7])  # Wilson's, for 0 of 3


def test_every_replicate_failed(study, tmp_path, cli):
    (tmp_path / "model.json").write_text(json.dumps(MODEL.to_dict()))
    FITS.assign(converged=False).to_csv(tmp_path / "fits.csv", index=False)
    inputs = [tmp_path / "records", "--model", tmp_path / "model.json", "--estimates", tmp_path / "fits.csv"]
    options = ["--by", "scenario", "--replicate", "rep", "--draws", 0, "--report", tmp_path / "report.html"]
    done = cli("study", *inputs, *options, "-o", tmp_path / "out")
    assert done.status == 3 and "No replicate was analysed" in done.err
    assert ["a", "dispersion_rejection", "-", "-", "0"] in [line.split() for line in done.out.splitlines()]
    assert "6 planned, 0 analysed, 6 failed" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_simulated_checks_without_draws(study):
    crossed = KNOWN.replace(random=[*KNOWN.random, fr.RandomEffect("w", sd=0.1)])
    assert column(study(crossed, None, target="typical"), "dispersion_rejection") == [None, None]


def test_files_whose_replicates_have_no_names(study, tmp_path):
    (tmp_path / "records" / "empty.csv").write_text("g,x,y,scenario,rep\n")
    (tmp_path / "records" / "scenario=a").mkdir()
    (tmp_path / "records" / "scenario=a" / "damaged.parquet").write_bytes(b"PAR1")
    with pytest.warns(fr.FastresidWarning, match=r"no records in .*empty\.csv"):
        result = study(KNOWN, None)
    assert column(result, "n_failed") == [None, 0]
    assert "6 planned, 6 analysed; some files could not be read" in page(result, tmp_path)
