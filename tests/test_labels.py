"""A label is one label however files type it, codes keep their spelling, and factors keep their order."""

import datetime as dt
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastresid as fr
from fastresid.io import files, text
from fastresid.io.sources import open_source
from fastresid.io.values.columns import Role
from fastresid.io.values.labels import stray_labels
from fastresid.io.write import write_tables

FLAT = {"family": "poisson", "outcome": "y", "fixed": {"1": 0.0}}
MODEL = FLAT | {"random": [{"cluster": "id", "sd": 0.5}]}
DAY, NOON = dt.datetime(2024, 1, 5), dt.datetime(2024, 1, 5, 12)


def save(folder, *columns):
    """A file for each column of ids: a CSV for cells in a string, and Parquet for an array."""
    folder.mkdir(exist_ok=True)
    for k, ids in enumerate(columns):
        if isinstance(ids, str):
            (folder / f"{k}.csv").write_text("id,y\n" + "".join(f"{cell},1\n" for cell in ids.split("|")))
        else:
            pq.write_table(pa.table({"id": ids, "y": [1] * len(ids)}), folder / f"{k}.parquet")
    return folder


def moment(value, unit, zone=None):
    return pa.array([value], pa.timestamp(unit, zone))


def cluster_sizes(records):
    return fr.summarize(records, MODEL, "conditional", per_cluster=True)["n_records"].to_pylist()


ALIKE = {
    "long id": ("12345678907", "12345678907.0"),
    "long id from R": ("100000000000", "1e+11"),
    "ms and ns": (moment(NOON, "ms"), moment(NOON, "ns")),
    "date and timestamp": (pa.array([DAY.date()]), moment(DAY, "us")),
    "timestamp and text": (moment(DAY, "ns"), "2024-01-05"),
    "zones": (moment(NOON, "ms", "UTC"), moment(NOON, "ns", "Europe/Paris")),
    "float widths": (pa.array([0.1], pa.float32()), pa.array([0.1])),
    "decimal and integer": (pa.array([Decimal("7.00")]), "7"),
    "decimal and float": (pa.array([Decimal("0.10")]), pa.array([0.1])),
    "truths": (pa.array([True]), "TRUE"),
}


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("case", ALIKE)
def test_one_label_in_two_types_is_one_cluster(tmp_path, case, step):
    assert cluster_sizes(save(tmp_path, *ALIKE[case][::step])) == [2]


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("case", ALIKE)
def test_estimates_match_a_label_of_another_type(tmp_path, case, step):
    records, estimates = (save(tmp_path / str(k), ids) for k, ids in enumerate(ALIKE[case][::step]))
    table = fr.residuals(records, FLAT | {"fixed": {"1": "b"}}, "typical", by="id", estimates=with_b(estimates))
    assert table["typical_mean"].to_pylist() == pytest.approx([np.e])


def with_b(folder):
    """The folder's column `y`, which is 1, as the estimate `b`."""
    return open_source(folder).read({"id": Role.LABEL, "y": Role.NUMBER}).rename_columns(["id", "b"])


def test_numbers_beside_a_text_id(tmp_path):
    assert cluster_sizes(save(tmp_path / "a", pa.array([12345678907.0]), "12345678907|x")) == [2, 1]
    records, estimates = save(tmp_path / "r", "7|x"), with_b(save(tmp_path / "e", "7.0|x"))
    table = fr.residuals(records, FLAT | {"fixed": {"1": "b"}}, "typical", by="id", estimates=estimates)
    assert table["typical_mean"].to_pylist() == pytest.approx([np.e] * 2)


@pytest.mark.parametrize(
    "columns",
    [
        ("7.0", "7|x"),
        ("7.0|y", "7|x"),
        ("7|x|7.0",),
        ("1e+05|x", "100000"),
        ("TRUE", "True"),
        ("2024-01-05", "2024-01-05 00:00:00"),
        (pa.array([7]), pa.array(["7.0", "x"])),
        (pa.array([1.5]), "1.50"),
        (pa.array([0.1], pa.float32()), pa.array([float(np.float32(0.1))])),
        (pa.array([16777217.0], pa.float32()), pa.array([16777217])),
        (moment(NOON, "ms"), moment(NOON, "ms", "Europe/Paris")),
        (pa.array([DAY.date()]), "05/01/2024"),
        ("7.00", "7"),
        ("7", "7.0000E+00"),
        ("007", pa.array([7])),
        (pa.array([7]), "007"),
        ("007|120", "7|120"),
        ("7", pa.array(["007"])),
    ],
    ids=range(18),
)
def test_labels_that_may_be_one_are_refused(tmp_path, columns):
    with pytest.raises(fr.FastresidError, match=r"Column 'id' .*(may be one label|cannot be matched)"):
        cluster_sizes(save(tmp_path, *columns))


def test_a_row_of_totals_is_no_cluster(tmp_path):
    with pytest.raises(fr.FastresidError, match="'id' has 'Total' in row 2"):
        cluster_sizes(save(tmp_path, "1|2|Total"))


def test_twins_in_memory_are_refused():
    with pytest.raises(fr.FastresidError, match=r"both '7' and '7\.0'"):
        cluster_sizes({"id": ["7", "x", "7.0"], "y": [1, 1, 1]})


@pytest.mark.parametrize("piece", [32, 1 << 20])
@pytest.mark.parametrize(
    ("cells", "sizes"),
    [("x" + "|7.0" * 40, [1, 40]), ("7|" * 20 + "7.0", [21]), ("007|1.10" + "|7|1.1" * 20 + "|2.0", [1, 1, 20, 20, 1])],
    ids=["text first", "floats last", "codes"],
)
def test_clusters_do_not_depend_on_where_a_file_is_cut(tmp_path, monkeypatch, piece, cells, sizes):
    monkeypatch.setattr(text, "PIECE", piece)
    assert cluster_sizes(save(tmp_path, cells)) == sizes


@pytest.mark.parametrize(
    ("cells", "batch", "want"), [("1|None|Low", ["1", "None"], [False, False]), ("1|2|None", ["None"], [True])]
)
def test_a_batch_can_be_judged_by_the_whole_column(tmp_path, cells, batch, want):
    source = open_source(save(tmp_path, cells))
    assert stray_labels(pa.chunked_array([batch]), lambda: source.distinct("id")).tolist() == want


@pytest.mark.parametrize("piece", [32, 1 << 20])
@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["250.10", *["401.9"] * 30, "250.1"], str),
        ([*["250"] * 30, "250.0"], str),
        (["008.45", "401.9"], str),
        (["V10.3", *["250.10"] * 30], str),
        (["1.50", "2.25", "3", "0.125", "1e+05"] * 9, float),
    ],
    ids=["trailing zero", "point zero", "leading zero", "letter", "measurements"],
)
def test_kept_codes_are_as_spelt_and_measurements_are_numbers(tmp_path, monkeypatch, piece, cells, kind):
    monkeypatch.setattr(text, "PIECE", piece)
    table = fr.residuals(save(tmp_path, "|".join(cells)), FLAT, "typical", keep="id")
    assert table["id"].to_pylist() == list(map(kind, cells))


def test_kept_codes_in_two_files_and_a_kept_predictor(tmp_path):
    save(tmp_path, "2.10", "2.1")
    assert fr.residuals(tmp_path, FLAT, "typical", keep="id")["id"].to_pylist() == ["2.10", "2.1"]
    assert fr.residuals(tmp_path, FLAT | {"fixed": "id"}, "typical", keep="id")["id"].to_pylist() == [2.1, 2.1]


PLACES = [None, None, 2, 3, 0, 1, 2, 0]
FACTORS = {
    "text": (["nov", "dec", "jan", "feb", "unused"], ["nov", "dec", "jan", "feb", "unused"]),
    "integers": ([11, 12, 1, 2], [11, 12, 1, 2]),
    "mixed": ([2, 1, 0, "3+"], ["2", "1", "0", "3+"]),
    "intervals": (pd.cut([1], [0, 2, 10, 20, 100]).categories, ["(0, 2]", "(2, 10]", "(10, 20]", "(20, 100]"]),
}


def frame(labels):
    codes = [-1 if place is None else place for place in PLACES]
    return pd.DataFrame({"t": pd.Categorical.from_codes(codes, FACTORS[labels][0], ordered=True), "y": 1, "id": 1})


def enum():
    levels = FACTORS["text"][1]
    return pl.DataFrame({"t": pl.Series([k if k is None else levels[k] for k in PLACES], dtype=pl.Enum(levels))})


def assert_ordered(data, levels, places=PLACES):
    column = open_source(data).read({"t": Role.ORDER})["t"]
    assert column.type.ordered
    assert all(chunk.dictionary.to_pylist() == levels for chunk in column.chunks)
    assert column.combine_chunks().indices.to_pylist() == places


@pytest.mark.parametrize("labels", FACTORS)
def test_ordered_factors_from_pandas(labels):
    assert_ordered(frame(labels), FACTORS[labels][1])


def test_ordered_factors_from_polars_and_arrow():
    assert_ordered(enum(), FACTORS["text"][1])
    assert_ordered({"t": enum()["t"]}, FACTORS["text"][1])
    assert_ordered(pa.table(frame("intervals")), FACTORS["intervals"][1])


@pytest.mark.parametrize("labels", ["text", "integers", "intervals"])
def test_ordered_factors_in_arrow_files(tmp_path, labels):
    for name in "ab":
        frame(labels).to_feather(tmp_path / f"{name}.arrow", chunksize=2)
    assert_ordered(tmp_path, FACTORS[labels][1], PLACES * 2)


def test_intervals_in_a_file_need_no_pandas(tmp_path):
    frame("intervals").to_feather(tmp_path / "a.arrow")
    code = """import sys
from fastresid.io.sources import Role, open_source
print(open_source(sys.argv[1]).read({"t": Role.ORDER})["t"].chunk(0).dictionary.to_pylist())"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path], check=True, capture_output=True, text=True)
    assert done.stdout.strip() == str(FACTORS["intervals"][1])


def test_ordered_factors_over_row_groups_and_writers(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_ROWS", 3)
    frame("text").to_parquet(tmp_path / "a.parquet", row_group_size=2)
    frame("text").to_parquet(tmp_path / "b.parquet")
    enum().write_parquet(tmp_path / "c.parquet", row_group_size=2)
    enum().lazy().sink_parquet(tmp_path / "d.parquet", row_group_size=3)
    enum().write_ipc(tmp_path / "e.arrow")
    assert_ordered(tmp_path, FACTORS["text"][1], PLACES * 5)


def test_an_order_that_is_lost_or_disputed_is_refused(tmp_path):
    frame("integers").to_parquet(integers := tmp_path / "integers.parquet")
    frame("text").to_parquet(plain := tmp_path / "plain.parquet", use_dictionary=False)
    for path in (integers, plain):
        with pytest.raises(fr.FastresidError, match="does not hold its order"):
            open_source(path).read({"t": Role.ORDER})
    assert fr.residuals(integers, FLAT, "typical", keep="t")["t"].to_pylist()[2:4] == [1, 2]

    one = frame("text")
    other = one.assign(t=one["t"].cat.reorder_categories(FACTORS["text"][0][::-1]))
    paths = [tmp_path / f"{name}.parquet" for name in "abc"]
    for data, path in zip([one, other, one.astype({"t": "str"})], paths, strict=True):
        data.to_parquet(path)
    for data in (paths[:2], paths[::2], paths[::-2], pa.concat_tables([pa.table(one), pa.table(other)])):
        with pytest.raises(fr.FastresidError, match="same ordered levels"):
            open_source(data).read({"t": Role.ORDER})
    assert len(open_source(paths).read({"t": Role.LABEL})) == 24


def test_an_order_that_is_also_a_factor_of_the_model_stays_ordered(tmp_path):
    frame("text").to_parquet(tmp_path / "a.parquet")
    model = MODEL | {"order": "t", "fixed": {f"t[{level}]": 0.1 for level in ("dec", "jan", "feb")}}
    assert fr.simulate(tmp_path, model, 1)["t"].type.ordered


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "arrows", "csv"])
@pytest.mark.parametrize("labels", ["integers", "intervals"])
def test_a_kept_order_is_written(tmp_path, labels, suffix):
    frame(labels).to_feather(tmp_path / "in.arrow", chunksize=3)
    table = fr.residuals(tmp_path / "in.arrow", MODEL | {"order": "t"}, "typical", keep="t")
    write_tables(out := tmp_path / f"out.{suffix}", [table[:2], table[2:]])
    levels = FACTORS[labels][1]
    if suffix == "csv":
        assert open_source(out).read({"t": Role.ORDER})["t"].to_pylist()[2:] == [levels[k] for k in PLACES[2:]]
    else:
        assert_ordered(out, list(map(str, levels)) if suffix == "parquet" else levels)


@pytest.mark.parametrize("piece", [32, 1 << 20])
def test_nanoseconds_arrive_as_integers(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(text, "PIECE", piece)
    times = [*[None] * 9, 5, 2**60 + 1, 2**60 + 2, -(2**60) - 1]
    save(tmp_path, "|".join("NA" if time is None else str(time) for time in times), pa.array(times))
    column = open_source(tmp_path).read({"id": Role.VALUE})["id"]
    assert (column.type, column.to_pylist()) == (pa.int64(), times * 2)


def test_codes_that_one_file_tells_apart_stay_apart(tmp_path):
    assert sorted(cluster_sizes(save(tmp_path, "007|7|1.1|1.10|1E2", pa.array([8, 100])))) == [1] * 7


def test_only_the_order_column_needs_its_order(tmp_path):
    for name, levels in (("a", [1, 2]), ("b", [2, 1, 3])):
        factor = pd.Categorical([1, 2] * 5, levels, ordered=True)
        pd.DataFrame({"id": name, "y": range(10), "time": factor, "PRED": 1.0}).to_parquet(tmp_path / f"{name}.parquet")
    assert "trend:time" in fr.check(tmp_path, MODEL, covariates="time", only="trend", draws=0)["check"].to_pylist()
    assert fr.compare({"a": tmp_path, "b": tmp_path}, "population").summary["n_records"].to_pylist() == [20, 20]
    with pytest.raises(fr.FastresidError, match="does not hold its order"):
        fr.residuals(tmp_path, MODEL | {"order": "time"}, "sequential")
