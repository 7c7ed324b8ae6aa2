"""Which rows are records, and which records are the same."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nlme_tables import fit, nonmem, refused, rows_of
from pytest import approx

import fastresid as fr


def compare(a, b=None, **options):
    return fr.compare({"A": a, "B": a if b is None else b}, "population", **options)


def count(*tables, **options):
    return compare(*tables, **options).summary["n_records"][0].as_py()


def test_flags_outrank_a_residual_of_zero(tmp_path):
    table = fit([0, 0, 5], [9, 9, 5], EVID=[1, 0, 0], MDV=[1, 1, 0], RES=[0, 0, 0])
    result = compare(nonmem(tmp_path / "tab", table))
    assert result.summary.select(["n_records", "rmse"]).to_pylist()[0] == {"n_records": 1, "rmse": 0}
    assert result.left_out["reason"].to_pylist() == ["dose or reset", "marked MDV or EVID 2"] * 2


def test_without_flags_unscored_rows_or_else_doses_are_left_out(tmp_path):
    scored = nonmem(tmp_path / "tab", fit([0, 4, 5, -3], [9, 4, 6, 0.98], RES=[0, 0, -1, 0], CWRES=[0, 0.1, -1, 0]))
    result = compare(scored, fit([0, 4, 5, None], [9, 4, 6, 1], AMT=[100, 0, None, 0]))
    assert result.summary["rmse"].to_pylist() == approx([0.5**0.5] * 2)
    assert result.left_out["n_rows"].to_pylist() == [1, 1, 1, 1]
    assert "1 not scored (outcome and residuals all 0); 1 given no residual" in result.notes[0]


def test_outside_nonmem_a_perfect_prediction_is_kept():
    assert count(fit([0, 8, 4], [3, 8, 3], RES=[0, 0, 1])) == 2


def test_doubtful_nonmem_tables_are_refused(tmp_path):
    bare = nonmem(tmp_path / "bare", fit([0, 2], [1, 1]))
    with refused("may be a dose.*Add MDV"):
        compare(bare)
    assert count(bare, fit([0, 2], [1, 1], MDV=[0, 0])) == 2
    assert count(bare, fit([0, 2], [1, 1], MDV=[1, 0]), match="common") == 1
    with refused("may be a dose"):
        compare(nonmem(tmp_path / "logs", fit([-30, 1, -30, 2, -30, 3], [1] * 6, ID=[1, 1, 2, 2, 3, 3])))
    with refused("1 observations with residuals of 0.*--censored"):
        compare(nonmem(tmp_path / "m3", fit([5, 2], [0.9, 1], MDV=[0, 0], RES=[0, 1])))


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"CENS": [0, 0, -1]}, {}),
        ({"blq": [False, False, True], "MDV": [0, 0, 1]}, {}),
        ({"LOW": [0, 0, 1]}, {"censored": "LOW"}),
        ({"TYPE": [1, 1, 2]}, {"censored": "TYPE=2"}),
        ({"LIMIT": [1, 1, 2]}, {"lloq": "LIMIT"}),
        ({}, {"lloq": 4}),
    ],
)
def test_a_record_censored_in_one_is_left_out_of_all(columns, options):
    marked = rows_of(fit([5, 4, 0.5], [4, 3, 0.99], **columns), [2, 0, 1])
    result = compare(fit([5, 4, 0.25], [3, 2, 7]), marked, **options)
    assert result.summary["rmse"].to_pylist() == [2, 1]
    assert result.left_out["reason"].to_pylist() == ["censored in any candidate"] * 2
    assert count(fit([5, 4], [3, 2]), marked, **options) == 2


def test_a_missing_prediction_is_a_missing_record():
    with refused("A has 1 missing from B: ID=1, TIME=2"):
        compare(fit([1, 2], [1, 1]), fit([1, 2], [1, None]))
    with refused("'PRED' of B has the value inf"):
        compare(fit([1, 2], [1, 1]), fit([1, 2], [1, np.inf]))


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_values_match_to_their_printed_precision(tmp_path, order):
    table = fit([1 / 3, 123456.7, 2], [1, 1, 1], TIME=[0.333333, 12.3455, 12.3465], MDV=[0] * 3)
    printed = nonmem(tmp_path / "tab", table)
    assert count(rows_of(table, order), printed) == 3
    with refused("missing from"):
        compare(rows_of(table | {"TIME": [0.333343, 12.3455, 12.3465]}, order), printed)
    with refused("'DV' differs.* 1 of 3 records.*2.0001 in A and 2 in B"):
        compare(rows_of(table | {"DV": [1 / 3, 123456.7, 2.0001]}, order), printed)


@given(st.integers(0, 1000))
def test_rounded_times_match_among_missing_records(seed):
    random = np.random.default_rng(seed)
    time = np.array([float(f"{t:.6g}") for t in 10 + random.permutation(200) / 100 + random.random(200) / 200])
    exact = fit(np.arange(200), np.zeros(200), ID=random.integers(0, 5, 200), TIME=time)
    rounded = exact | {"TIME": [float(f"{t:.5g}") for t in time + random.uniform(-4e-5, 4e-5, 200)]}
    assert count(rows_of(exact, np.arange(190)), rows_of(rounded, np.arange(199, 4, -1)), match="common") == 185


def test_fixed_decimals_and_single_precision_match_but_round_numbers_do_not():
    exact = fit([0.123456789, 17.987654321], [1, 1])
    assert count(exact, exact | {"DV": [0.123, 17.988]}) == count(exact, exact | {"DV": np.float32(exact["DV"])}) == 2
    with refused("differs"):
        compare(exact, exact | {"DV": [0, 18]})


def test_another_unit_is_named():
    with refused("B looks like a multiple of A's, 1000 times"):
        compare(fit([1.5, 0, 7], [1] * 3), fit([1500, 0, 7000], [1] * 3))


@pytest.mark.parametrize(
    ("columns", "key"),
    [
        ({"ROW": [100000, 100001]}, "ROW"),
        ({"ID": [100000, 100001], "TIME": [1, 1]}, None),
        ({"ID": [100000, 100001], "TIME": [2, 1]}, None),
    ],
)
def test_keys_that_nonmem_rounded_together_are_ambiguous(tmp_path, columns, key):
    table = fit([1, 2], [1, 1], MDV=[0, 0]) | columns
    with refused("ambiguous.*FORMAT"):
        compare(nonmem(tmp_path / "narrow", table), key=key)
    assert count(nonmem(tmp_path / "wide", table, digits=9), key=key) == 2


def test_only_in_nonmem_is_a_returning_id_a_new_subject(tmp_path):
    table = fit([1, 2, 3], [1] * 3, ID=[7, 8, 7], TIME=[1, 1, 1], MDV=[0] * 3)
    titled = nonmem(tmp_path / "tab", table)
    for result in (compare(titled), compare(table, titled)):
        assert result.subjects["subject"].to_pylist() == ["7", "8", "7 (2)"] * 2
        assert "returns after another ID" in result.notes[0]
    assert compare(nonmem(tmp_path / "untitled", table, title=False)).subjects["subject"].to_pylist() == [7, 8] * 2


def test_labels_match_across_types_and_cases(tmp_path):
    (path := tmp_path / "a.csv").write_text("id,Time,dv,pred\n007,1,1,0\n7,1,2,0\n")
    assert compare(path).summary["n_subjects"].to_pylist() == [2, 2]
    assert (
        count(fit([1, 2], [0, 0], ID=["10", "9"], TIME=[1, 1]), fit([2, 1], [0, 0], ID=[9.0, 10.0], TIME=[1, 1])) == 2
    )


def test_endpoints_are_never_pooled():
    table = fit([1, 100, 2, 200], [2, 110, 3, 190], TIME=[1, 1, 2, 2], DVID=[1, 2, 1, 2])
    unlabelled = {name: values for name, values in table.items() if name != "DVID"}
    for other in (rows_of(table, [3, 2, 1, 0]), unlabelled):
        summary = compare(other, table).summary.sort_by("endpoint")
        assert (summary["endpoint"].to_pylist(), summary["rmse"].to_pylist()) == (list("1122"), [1, 1, 10, 10])
    assert compare(table, rows_of(table, [0, 1, 2]), match="common").summary["n_dropped"].to_pylist() == [0, 0, 1, 0]
    with refused("several endpoints"):
        compare(table, lloq=1.5)


def test_an_endpoint_that_one_candidate_lacks_is_dropped_in_sight():
    table = fit([1, 100], [2, 110], DVID=[1, 2])
    result = compare(table, rows_of(table, [0]), match="common")
    assert result.dropped["endpoint"].to_pylist() == [2]
    assert "1 not in every candidate" in result.notes[0]
    assert "No record of endpoint 2" in result.notes[-1]


def test_one_endpoint_may_have_another_compartment_in_each_model():
    assert count(fit([1, 2], [0, 0], CMT=[1, 1]), fit([1, 2], [0, 0], CMT=[2, 2])) == 2


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"DV": [1], "PRED": [1]}, "never by position"),
        (fit([1, 2], [1, 1], ID=[1, None]), "'ID' of A has no value in row 1"),
        (fit([1, 2], [1, 1], TIME=[1, np.nan]), "'TIME' of A has no value"),
        (fit(["1", "<0.5"], [1, 1]), "'DV'.*'<0.5' in row 1"),
        (fit([1], [1], MDV=[1]), "no observations"),
        (fit([], []), "no observations"),
        (fit([1], [1], CENS=[1]), "Every record is censored"),
    ],
)
def test_unusable_tables(table, words):
    with refused(words):
        compare(table)


def test_a_simulation_is_no_candidate(tmp_path):
    with refused("holds 2 tables"):
        compare(nonmem(tmp_path / "sim", fit([1], [1]), fit([2], [1])))


# The last two times are too close for the leading bits that the sort looks at first.
_KEYS = st.tuples(st.sampled_from([-5, 0, 3, 2**40]), st.sampled_from([0, 0.5, 1e15, 1.2345678912e-6, 1.2345678923e-6]))


@settings(max_examples=150)
@given(st.lists(st.lists(_KEYS, max_size=12), min_size=2, max_size=4), st.sampled_from([1, 3, 100]))
def test_matching_agrees_with_a_dictionary(monkeypatch, lists, chunk):
    monkeypatch.setattr("fastresid.threads.CHUNK", chunk)
    tables, records = [], []
    for keys in lists:
        seen, own = collections.Counter(), []
        for key in [*keys, (1, 1.2345678934e-6)]:
            seen[key] += 1
            own.append((*key, seen[key]))
        ids, times, occurrences = zip(*own, strict=True)
        tables.append({"ID": ids, "TIME": np.array(times), "DV": occurrences, "PRED": np.arange(len(own))})
        records.append(own)
    common = [record for record in records[0] if all(record in own for own in records)]
    result = fr.compare(tables, "population", match="common")
    assert result.records["population_mean"].to_pylist() == [own.index(r) for own in records for r in common]
    assert result.dropped.num_rows == sum(len(own) - len(common) for own in records)
