"""Visual predictive checks, and the alignment of simulations that npde shares."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nlme_tables import ROOT, SIMULATED, VARYING_KA, nonmem, refused, replicates, rows_of
from pytest import approx

import fastresid as fr
from fastresid.predictions import simulations

EDGES = [0, 0.4, 1, 3, 6, 10, 25]
NUMBERS = ["observed", "simulated_low", "simulated_median", "simulated_high"]
TWO = {"ID": [1, 1], "TIME": [1, 2], "DV": [5, 6]}


def medians(observed, simulated, **options):
    return fr.vpc(observed, simulated, percentiles=[50], **options).table["simulated_median"].to_pylist()


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("plain", {}),
        ("stratified", {"stratify": "heavy"}),
        ("corrected", {"prediction_corrected": True}),
        ("other", {"percentiles": [10, 50, 90], "interval": 0.95}),
        ("censored", {"lloq": 2}),
    ],
)
def test_agrees_with_r(case, options):
    observed = pd.read_csv(VARYING_KA).eval("heavy = (WT > 70) * 1")
    found = fr.vpc(observed, SIMULATED, bins=EDGES, **options).table.to_pandas()
    expected = pd.read_csv(ROOT / "tests/predictive/vpc.csv").query("case == @case")
    order = ["heavy"] * (case == "stratified") + ["bin_low", "statistic"]
    found, expected = (table.sort_values(order)[NUMBERS].to_numpy() for table in (found, expected))
    assert found == approx(expected, abs=1e-9, rel=0, nan_ok=True)


def test_percentiles_are_type_7():
    observed = {"ID": [1, 2, 3, 4], "TIME": [1] * 4, "DV": [1, 2, 3, 4]}
    result = fr.vpc(observed, replicates(observed, [[1] * 4, [2] * 4]), percentiles=[25])
    assert result.table["observed"].to_pylist() == [1.75]
    assert "type 7" in result.facts["Percentiles"]


def test_a_row_count_that_divides_is_not_enough():
    simulated = {"ID": [1] * 6, "TIME": [0, 1, 2] * 2, "DV": [0, 4, 5, 0, 6, 9]}
    for check in (fr.vpc, fr.npde):
        with refused("record 1 of replicate 1, expected ID=1, TIME=1 but found ID=1, TIME=0"):
            check(TWO, simulated)
    assert medians(TWO, simulated | {"EVID": [1, 0, 0] * 2}) == [5, 7]


@pytest.mark.parametrize("form", ["memory", "titles", "one title", "labels only"])
def test_subjects_in_any_order_repeated_15_times(tmp_path, form):
    observed = {"ID": [10, 2, 3], "TIME": [1, 1, 1], "DV": [1, 2, 3]}
    each = [observed | {"DV": [k] * 3, "RES": [0] * 3} for k in range(15)]
    simulated = {name: np.concatenate([table[name] for table in each]) for name in each[0]}
    if form != "memory":
        simulated = nonmem(tmp_path / "sim", *([simulated] if form == "one title" else each), title="title" in form)
    result = fr.vpc(observed, simulated)
    assert "15 replicates" in result.facts["Simulations"]
    assert result.table["simulated_median"].to_pylist() == [7] * 3


@pytest.mark.parametrize("rows", [[0, 1, 2, 3], [1, 2, 3], [1, 3]])
def test_rows_that_are_no_observations_may_be_there_or_not(rows):
    observed = {"ID": [1] * 4, "TIME": [0, 1 / 3, 2, 3], "DV": [0, 5, None, 6], "AMT": [9, 0, 0, 0]}
    printed = rows_of(observed | {"TIME": [0, 0.33333, 2, 3]}, rows)
    assert medians(observed, replicates(printed, np.array([[0, 1, 2, 3], [0, 3, 4, 5]])[:, rows])) == [2, 4]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"TIME": [1, 2, 1, 2, 1, 2.5]}, "record 2 of replicate 3, expected ID=1, TIME=2 but found ID=1, TIME=2.5"),
        ({"ID": ["1", "1", "x", "1", "1", "1"]}, "record 1 of replicate 2"),
        ({"REP": [1, 2, 2, 2, 3, 3]}, "start of another replicate"),
        ({"REP": [1, 1, 1, 1, 2, 2]}, "holds the observed rows 2 times"),
        ({"MDV": [0, 0, 0, 0, 0, 1]}, "replicate 3.*the end of the table"),
        ({"MDV": [0, 0, 1, 1, 1, 1]}, "one replicate"),
        ({"MDV": [1] * 6}, "no simulated observations"),
        ({"DV": [1, 2, 3, np.nan, 5, 6]}, "nan in replicate 2 at ID=1, TIME=2"),
        ({"DV": [5, 6] * 3}, "give the same 'DV'"),
    ],
)
def test_faulty_simulations(change, words):
    with refused(words):
        fr.vpc(TWO, replicates(TWO, [[1, 2], [3, 4], [5, 6]]) | change)


@given(st.integers(1, 25), st.integers(2, 9), st.integers(1, 60), st.integers(1, 5), st.integers(0, 99))
def test_any_batch_size_agrees_with_numpy(monkeypatch, n, k, batch, bins, seed):
    monkeypatch.setattr(simulations, "_PIECE_ROWS", batch)
    random = np.random.default_rng(seed)
    observed = {"ID": np.arange(n), "TIME": random.integers(0, 9, n), "DV": random.normal(size=n)}
    values = random.normal(size=(k, n))
    table = fr.vpc(observed, replicates(observed, values, MDV=np.zeros(n * k)), bins=bins, percentiles=[30]).table
    assert sum(table["n_records"].to_pylist()) == n and len(table) <= bins
    for row in table.to_pylist():
        inside = (observed["TIME"] >= row["bin_low"]) & (observed["TIME"] <= row["bin_high"])
        band = np.percentile(np.percentile(values[:, inside], 30, axis=1), [5, 50, 95])
        assert [row[name] for name in NUMBERS] == approx([np.percentile(observed["DV"][inside], 30), *band])


def test_automatic_bins_keep_sampling_times_whole():
    random = np.random.default_rng(0)
    time = np.repeat([1, 2, 4, 8, 12], [33, 27, 30, 34, 26]) + random.uniform(-0.2, 0.2, 150)
    observed = {"ID": np.arange(150), "TIME": time, "DV": time}
    table = fr.vpc(observed, replicates(observed, random.random((2, 150))), bins=5, percentiles=[50]).table
    assert table["n_records"].to_pylist() == [33, 27, 30, 34, 26]


def test_default_bins_follow_scattered_nominal_times_and_only_those():
    random = np.random.default_rng(0)
    for time, counts in [
        (np.tile([0.25, 0.5, 1, 2, 4, 8, 12, 24], 30) * random.normal(1, 0.04, 240), [30] * 8),
        (np.linspace(0, 24, 240), pytest.approx([24] * 10, abs=10)),
    ]:
        observed = {"ID": np.arange(240) // 8, "TIME": time, "DV": random.random(240)}
        table = fr.vpc(observed, replicates(observed, random.random((2, 240))), percentiles=[50]).table
        assert table["n_records"].to_pylist() == counts


@pytest.mark.parametrize("verb", [fr.vpc, fr.npde])
def test_replicates_that_copy_the_outcome_are_refused(verb):
    with pytest.raises(fr.FastresidError, match="simulated:observed=NAME"):
        verb(TWO, replicates(TWO, [[1, 2]] * 5))


def test_records_outside_the_bins_are_counted():
    result = fr.vpc(TWO, replicates(TWO, [[1, 2], [3, 4]]), bins=[0, 1])
    assert result.table["observed"].to_pylist() == [5] * 3
    assert result.notes == ["1 observations lie outside the bins, and are left out."]


def test_each_candidate_is_corrected_by_its_own_predictions():
    values = [[1, 3], [2, 6]]
    tables = {"a": replicates(TWO, values, PRED=[1, 3] * 2), "b": replicates(TWO, values, PRED=[2] * 4)}
    table = fr.vpc(TWO, tables, bins=1, percentiles=[100], prediction_corrected=True).table
    assert (table["observed"].to_pylist(), table["simulated_median"].to_pylist()) == ([10, 6], [3, 4.5])


def test_endpoints_are_strata():
    result = fr.vpc(TWO | {"DVID": [1, 2]}, replicates(TWO, [[1, 2], [3, 4]]), bins=1, percentiles=[50])
    assert result.table.select(["endpoint", "observed"]).to_pydict() == {"endpoint": [1, 2], "observed": [5, 6]}
    assert result.plot(endpoint=2).get_suptitle().endswith("endpoint 2")


@pytest.mark.parametrize(
    ("columns", "options", "words"),
    [
        ({"BLQ": [1, 0]}, {}, "cannot count as measured"),
        ({}, {"lloq": 1, "prediction_corrected": True}, "not both"),
        ({"LLOQ": [1, 2]}, {"lloq": "LLOQ"}, "limits of 1 and 2"),
        ({}, {"prediction_corrected": True}, "no population prediction"),
        ({"PRED": [-1, 2]}, {"prediction_corrected": True}, "PRED of -1"),
        ({}, {"bins": [2, 1]}, "increasing"),
        ({}, {"bins": [7, 8]}, "No record is within"),
        ({}, {"bins": 10**9}, "from 1 to 200"),
        ({}, {"percentiles": [101]}, "between 0 and 100"),
        ({}, {"interval": 95}, "between 0 and 1"),
    ],
)
def test_refusals(columns, options, words):
    with refused(words):
        fr.vpc(TWO | columns, replicates(TWO, [[1, 2], [3, 4]]), **options)


def test_candidates_share_bins_and_axes():
    wide = pd.read_csv(SIMULATED).eval("DV = 3 * DV")
    result = fr.vpc(VARYING_KA, {"fit": SIMULATED, "wide": wide}, bins=EDGES)
    left, right = result.plot().axes
    assert (left.get_xlim(), left.get_ylim()) == (right.get_xlim(), right.get_ylim())
    rows = result.table.to_pandas().query("model == 'wide' and statistic == 'p95'")
    boxes = np.array([box.get_bbox().extents for box in right.patches if box.get_gid() == "band p95"])
    assert boxes == approx(rows[["bin_low", "simulated_low", "bin_high", "simulated_high"]].to_numpy())
    assert left.get_ylim()[1] > rows.simulated_high.max() and rows.outside.all()
    (line,) = (line for line in right.lines if line.get_gid() == "p95")
    assert line.get_ydata().tolist() == rows.observed.tolist()


def test_command(cli, tmp_path):
    outputs = ["-o", tmp_path / "vpc.csv", "--report", tmp_path / "vpc.html"]
    done = cli(
        "vpc", VARYING_KA, SIMULATED, "--bins", "0,2,25", "--lloq", "2", "--column", "simulated:replicate=REP", *outputs
    )
    assert done.status == 0
    assert pd.read_csv(tmp_path / "vpc.csv").statistic.tolist() == ["p5", "p50", "p95", "below_lloq"] * 2
    assert (tmp_path / "vpc.html").read_text("utf-8").count("<img") == 2


def test_the_simulated_model_corrects_both_sides():
    def largest(observed, simulated):
        return fr.vpc(observed, simulated, bins=1, percentiles=[100], prediction_corrected=True).table["observed"][0]

    simulated = replicates(TWO, [[1, 2], [3, 4]], PRED=[1, 3] * 2)
    assert not fr.vpc(TWO | {"PRED": [1, 3.0001]}, simulated, prediction_corrected=True).notes
    assert largest(TWO | {"PRED": [3, 1]}, simulated).as_py() == 10
    varied = simulated | {"PRED": [1.5, 2.5, 0.5, 3.5]}
    assert largest(TWO | {"PRED": [3, 1]}, varied).as_py() == 12
    assert largest(TWO, varied).as_py() == 10


@pytest.mark.parametrize("check", [fr.vpc, fr.npde])
def test_endpoints_that_only_the_simulations_name_are_not_pooled(check):
    with refused("several endpoints.*'DVID'"):
        check(TWO, replicates(TWO, [[1, 2], [3, 4]], DVID=[1, 2] * 2))


def test_censored_simulations_are_not_taken_as_measured():
    observed = {"ID": [1, 1, 2, 2], "TIME": [1, 2, 1, 2], "DV": [3.0, 2.0, 4.0, 1.5]}
    simulated = {name: values * 5 for name, values in observed.items()} | {"CENS": [0, 0, 0, 1] * 5}
    with pytest.raises(fr.FastresidError, match="look censored"):
        fr.vpc(observed, simulated)
