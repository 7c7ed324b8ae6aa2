"""Tables whose rows, columns or order could mislead compare, npde and vpc."""

import io

import numpy as np
import pandas as pd
import pytest
from nlme_tables import ROOT, fit, nonmem, refused, replicates
from pytest import approx

import fastresid as fr

FOLDER = ROOT / "tests/faults"


def frame(name):
    return pd.read_csv(FOLDER / name, sep=r"\s+", skiprows=1)


def compare(table, target="population", **options):
    table = FOLDER / table if isinstance(table, str) else table
    return fr.compare({"a": table, "b": table}, target, **options)


def scores(table, **options):
    first = compare(table, **options).summary.to_pylist()[0]
    return first["n_records"], approx(first["rmse"], abs=5e-7)


def simulated(observed, count=20):
    noise = np.random.default_rng(0).normal(size=(count, len(observed["DV"])))
    return replicates(observed, np.asarray(observed["DV"]) + noise)


def test_records_below_the_limit_stay_in_predictive_checks():
    tables = FOLDER / "below_limit.tab", FOLDER / "below_limit_sim.tab"
    rows = fr.vpc(*tables, lloq=1).table.to_pandas().query("statistic == 'below_lloq'")
    assert (rows.n_records.sum(), rows.observed.tolist()) == (12, [0, 0.5])
    imputed = fr.npde(*tables, lloq=1).table["imputed"].to_numpy()
    assert (len(imputed), imputed.sum()) == (12, 3)
    assert len(fr.npde(*tables, lloq=0.5).table) == 12  # they carry the limit itself
    with refused("3 rows with an outcome but residuals of 0.*--censored"):
        fr.vpc(*tables)
    assert scores("below_limit.tab")[0] == 9


@pytest.mark.parametrize("check", [fr.vpc, fr.npde])
def test_censored_records_that_look_like_doses_must_be_marked(check):
    table = fit([-30, 5, 0.5] * 2, [0, 4, 0.9] * 2, ID=[1, 1, 1, 2, 2, 2], CWRES=[0, 1, 0] * 2, TYPE=[0, 1, 2] * 2)
    with refused("--censored"):
        check(table, simulated(table), lloq=1)
    assert check(table, simulated(table), lloq=1, censored="TYPE=2").facts["Records"].startswith("4 obs")
    assert scores(table) == (2, 1)


def test_a_censored_outcome_of_zero_is_not_lost_as_a_missed_sample():
    table = fit([5, 0], [4, 0.9], AMT=[0, 0], RES=[1, 0])
    with refused("simulates it as an observation.*--censored"):
        fr.vpc(table, simulated(table), lloq=1)
    assert fr.vpc(table, replicates(table, [[4, 0], [6, 0]]), lloq=1).facts["Records"].startswith("1 obs")


def test_a_subject_with_a_likelihood_record_keeps_its_others():
    assert scores("likelihood_subject.tab") == (5, 0.741620)
    assert compare("likelihood_subject.tab").summary["n_subjects"].to_pylist() == [2, 2]
    marked = frame("likelihood_subject.tab")
    unmarked = marked.drop(columns="BLQ")
    with refused("3 observations with residuals of 0.*--censored"):
        compare(unmarked)
    assert scores(unmarked, lloq=1) == (5, 0.741620)
    assert fr.compare([unmarked, marked], "population").summary["n_records"].to_pylist() == [5, 5]
    with refused("doses or observations.*MDV"):
        compare(marked.drop(columns="AMT"))


def test_amt_shows_the_observations_where_all_residuals_are_zero():
    assert scores("all_residuals_zero.tab")[0] == 6
    with refused("missed samples or outcomes of 0"):
        compare(fit([0, 1, 0], [0.3, 0.4, 0.5], AMT=[0] * 3, RES=[0] * 3))


def test_amt_that_is_carried_forward_marks_no_dose():
    assert scores(fit([0, 5, 3], [0, 4, 4], AMT=[9] * 3, RES=[0, 1, -1])) == (2, 1)


def test_a_residual_rounded_to_zero_is_a_residual():
    result = compare(fit([5, 3, 2], [4, 3.1, 3], CWRES=[1.23, 0, -0.87]))
    assert result.summary["n_records"].to_pylist() == result.normalised["n_records"].to_pylist() == [3, 3]


def test_placeholders_are_no_normalised_residuals():
    result = compare("placeholder_cwres.tab")
    assert result.normalised.select(["n_records", "rms"]).to_pylist()[0] == {"n_records": 3, "rms": 1}
    assert result.records["population_normalised_resid"].to_pylist()[:5] == [-1, -1, -1, None, None]
    assert not len(compare("all_residuals_zero.tab").normalised)


def test_a_missed_sample_is_no_outcome_of_zero():
    assert scores("missed_sample.tab") == (5, 0.632456)


def test_monolix_chart_data():
    assert scores("monolix_chart.txt") == (5, 0.741620)
    assert scores("monolix_chart.txt", target="individual") == (5, 0.167332)


def test_endpoints_under_other_names_are_not_pooled(cli):
    both = approx([0.707107] * 2 + [7.071068] * 2, abs=5e-7)
    assert compare("two_endpoints.csv").summary["rmse"].to_pylist() == both
    assert "IVAR" in compare("two_endpoints.csv").facts["Records"]
    path, table = FOLDER / "two_endpoints.tab", frame("two_endpoints.tab")
    for arranged in (path, table.sort_values(["FLAG", "ID"]), table.sort_values(["ID", "FLAG"])):
        with refused("'FLAG' tells those records apart.*endpoint=FLAG"):
            compare(arranged)
    for check in (fr.vpc, fr.npde):
        with refused("'FLAG'"):
            check(path, simulated(table))
    assert len(fr.vpc(path, simulated(table), stratify="FLAG").table)
    assert compare(fr.Candidate(path, columns={"endpoint": "FLAG"})).summary["rmse"].to_pylist() == both
    assert "5.02" in cli("compare", f"a={path}", f"b={path}", "--target=population", "--column=endpoint=none").out


def test_assays_occasions_and_doses_explain_a_repeated_time():
    table = frame("two_endpoints.tab")
    assert scores(table.assign(PRED=table.TIME))[0] == scores(table.rename(columns={"FLAG": "OCC"}))[0] == 12
    assert scores(frame("two_occasions.tab").assign(TRT=[1] * 4 + [2] * 4))[0] == 6


def test_a_renamed_outcome_is_found_but_never_guessed():
    assert scores("renamed_dv.tab") == (6, 0.707107)
    table = frame("renamed_dv.tab")
    with refused("no outcome"):
        compare(table.drop(columns="CONC"))
    table = table.rename(columns={"CONC": "LNDV"})
    draws = pd.DataFrame(simulated(table.assign(DV=table.LNDV))).rename(columns={"DV": "LNDV"})
    assert fr.vpc(table, draws).facts["Records"].startswith("6 obs")


def curves(table):
    (line,) = (line for line in fr.plot(table, "individuals", target="population").axes[0].lines[1:])
    y = np.append(line.get_ydata(), np.nan)
    return [piece[:-1].tolist() for piece in np.split(y, np.flatnonzero(np.isnan(y)) + 1)[:-1]]


def test_no_line_crosses_a_reset_or_a_long_gap():
    table = frame("two_occasions.tab")
    records = table.query("EVID == 0").drop(columns="EVID")
    later = records.assign(TIME=[1, 4, 12, 169, 172, 180])
    for form in (FOLDER / "two_occasions.tab", table.assign(TIME=range(8)), records, later):
        assert curves(form) == [[10, 6.5, 2.5], [30, 19.5, 7.5]]
    assert len(curves(records.assign(TIME=[24, 8, 4, 2, 1, 0.5]))) == 1


def test_simulations_in_any_order_are_matched_within_each_replicate(monkeypatch):
    observed, path = FOLDER / "observed.csv", FOLDER / "sorted_by_subject_sim.csv"
    table = pd.read_csv(path)
    ordered = table.sort_values(["REP", "ID", "TIME"])
    assert fr.vpc(observed, {"s": path}).table == fr.vpc(observed, {"s": ordered}).table
    monkeypatch.setattr("fastresid.predictions.regroup._PIECE_ROWS", 30)
    shuffled = table.sample(frac=1, random_state=0)
    assert fr.npde(observed, shuffled).table["npd"] == fr.npde(observed, ordered).table["npd"]
    with refused("REP=4 .* has 11 rows in place of 12"):
        fr.vpc(observed, table.drop(3))
    with refused("REP=4 .* lacks ID=1, TIME=1"):
        fr.vpc(observed, table.assign(TIME=table.TIME.mask(table.index == 3, 2)))
    with refused("cannot tell all records apart"):
        fr.vpc(observed, shuffled.drop(columns="TIME"))


@pytest.mark.parametrize("check", [fr.vpc, fr.npde])
@pytest.mark.parametrize("lloq", [None, 1, 100])
def test_right_censoring_is_refused(check, lloq):
    table = fit([5, 50], [4, 60], CENS=[0, -1])
    with refused("-1.*right censoring"):
        check(table, simulated(table), lloq=lloq)


def test_ids_longer_than_their_format_are_refused(tmp_path):
    path = nonmem(tmp_path / "tab", fit([1, 2], [1, 1], ID=[100001, 100002], ROW=[1, 2], MDV=[0, 0]))
    for key in (None, "ROW"):
        with refused("ambiguous.*FORMAT"):
            compare(path, key=key)


def test_dollar_signs_stay_text(tmp_path):
    odd = "$THETA_$OMEGA"
    table = fit([1, 2], [2, 4], ID=[odd, odd], DVID=[odd, "b"])
    fr.vpc(table, simulated(table)).report(tmp_path / "page.html")
    for name in ("individuals", "clusters"):
        figure = fr.plot(table, name, endpoint=odd)
        figure.savefig(io.BytesIO(), dpi=30)
        assert odd in figure.get_suptitle()
    figure.axes[0].tick_params(reset=True)  # the tick labels are made anew, under the default settings
    figure.savefig(io.BytesIO(), dpi=30, bbox_inches="tight")
    assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == [odd]


def says_absent(figure):
    return all(any(text.get_gid() == "absent" for text in panel.texts) for panel in figure.axes)


def test_what_was_not_computed_is_said():
    table = fit([1, 2, 3], [1, 2, 3], WT=[np.inf] * 3)
    assert says_absent(fr.plot(table, "residuals", x="WT"))
    with pytest.warns(fr.FailedGroupsWarning):
        result = fr.npde(table, simulated(table, 3))
    assert "3 of the observations have no NPDE" in result.facts["Records"]
    assert says_absent(result.plot()) and says_absent(result.plot("distribution"))
    check = fr.vpc(table, simulated(table), lloq=100, bins=1)
    assert check.facts["Outside"].endswith("3 more could not be computed") and says_absent(check.plot())


def test_imputed_outcomes_alone_pass_no_test():
    table = fit([1, 2, 3, 4], [0] * 4, ID=[1, 2, 3, 4])
    with refused("Every observation.*censored"):
        fr.npde(table, simulated(table), lloq=100)
    table |= {"DVID": [1, 1, 1, 2], "LLOQ": [100, 100, 100, 0]}
    assert fr.npde(table, simulated(table), lloq="LLOQ").tests["p_value"][:4].null_count == 4


def columns_of(table):
    return {name: table[name].tolist() for name in table}


def test_endpoints_in_blocks_of_a_titled_table(tmp_path):
    table = frame("two_endpoints.tab").sort_values(["ID", "FLAG", "TIME"]).assign(EVID=0)
    with refused("'FLAG' tells"):
        compare(nonmem(tmp_path / "blocks", columns_of(table)))
    reset = fit([1, 2, 0, 3, 4], [1, 2, 0, 5, 6], TIME=[1, 2, 0, 1, 2], EVID=[0, 0, 3, 0, 0], FLAG=[1, 1, 2, 2, 2])
    assert scores(nonmem(tmp_path / "reset", reset))[0] == 4


def test_endpoints_with_fractions_for_codes_or_pred_in_their_name():
    table = frame("two_endpoints.tab")
    with refused("'FLAG' tells"):
        compare(halves := table.assign(FLAG=table.FLAG + 0.5))
    assert len(compare(fr.Candidate(halves, columns={"endpoint": "FLAG"})).summary) == 4
    with refused("'DRUG_PREDNISOLONE' tells"):
        compare(table.rename(columns={"FLAG": "DRUG_PREDNISOLONE"}))
    assert scores(table.assign(CL=table.ID + table.FLAG / 7).drop(columns="FLAG"))[0] == 12


def test_a_key_explains_repeats_unless_it_only_numbers_them():
    table = frame("two_endpoints.tab").rename(columns={"FLAG": "TRT"}).assign(ROW=range(12))
    assert scores(table, key=["ID", "TRT", "TIME"])[0] == 12
    with refused("'TRT' tells"):
        compare(table, key="ROW")


@pytest.mark.parametrize("residuals", [{}, {"RES": [0] * 3}])
def test_a_table_may_be_declared_to_have_no_doses(tmp_path, residuals):
    path = nonmem(tmp_path / "tab", table := fit([0, 2, 0], [1] * 3) | residuals)
    with refused("--column dose=none"):
        compare(path)
    declared = fr.Candidate(path, columns={"dose": "none"})
    assert scores(declared) == (3, 1)
    draws = nonmem(tmp_path / "sim", *(table | {"DV": [k % 2, k, 0]} for k in range(5)))
    assert fr.vpc(declared, draws, bins=1, percentiles=[100]).table["observed"].to_pylist() == [2]
    with refused("cannot name a column"):
        compare(fr.Candidate(path, columns={"dose": "DV"}))


def test_long_ids_need_a_declaration_only_if_they_may_have_merged(tmp_path):
    table = fit([1] * 6, [2] * 6, ID=np.repeat([101000, 102000, 103000], 2), TIME=[1, 2] * 3, MDV=[0] * 6)
    assert scores(nonmem(tmp_path / "tab", table)) == (6, 1)
    for time in ([1, 2, 3, 4, 5, 6], [1, 2, 1, 1, 1, 2], [2, 3, 2, 1, 2, 3]):
        with refused("--column merged=none"):
            compare(path := nonmem(tmp_path / "tab", table | {"TIME": time}))
        assert scores(fr.Candidate(path, columns={"merged": "none"})) == (6, 1)
