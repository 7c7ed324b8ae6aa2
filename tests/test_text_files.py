"""Tables as people save them give the clean file's result, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastresid as fr
from fastresid.io import text
from fastresid.io.sources import UnreadableFile, open_source
from fastresid.io.values.columns import Role

SAVED = Path(__file__).with_name("saved_by_r")
PLAIN = "site,dose,y\nZürich,0.5,3\nSão Paulo,1.25,\n,100000,0\nZürich,-2,7\n"
TABLE = {"site": ["Zürich", "São Paulo", None, "Zürich"], "dose": [0.5, 1.25, 1e5, -2], "y": [3, None, 0, 7]}
ROLES = {"site": Role.LABEL, "dose": Role.NUMBER, "y": Role.NUMBER}
BODY = PLAIN.split("\n", 1)[1]
SEMICOLONS = PLAIN.replace(",", ";").replace(".", ",")
ALIGNED = '  site        dose   y\n  Zürich       0.5   3 \n  "São Paulo" 1.25  NA\n\tNA\t1.0E+05\t0\n  Zürich -2   7\n'
POISSON = {"family": "poisson", "outcome": "y", "fixed": {"1": 0.0}}


@pytest.fixture
def save(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(text, "PIECE", 64)


def read(path, roles=ROLES, **options):
    return open_source(path, **options).read(roles).to_pydict()


FORMS = {
    "plain": PLAIN,
    "no final line break": PLAIN.rstrip(),
    "excel": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "old mac": PLAIN.replace("\n", "\r"),
    "excel in german": "sep=;\r\n" + SEMICOLONS.replace("100000", "100.000"),
    "thousands": PLAIN.replace("100000", '"100,000"'),
    "quoted decimal commas": PLAIN.replace("0.5", '"0,5"').replace("1.25", '"1,25"'),
    "sas": PLAIN.replace("1.25,", "1.25,.").replace(",100000", " ,1E5").replace("site,dose,y", "SITE,DOSE,Y"),
    "tabs": PLAIN.replace(",", "\t"),
    "tabs and decimal commas": SEMICOLONS.replace(";", "\t"),
    "semicolons and points": PLAIN.replace(",", ";"),
    "bars": PLAIN.replace(",", "|"),
    "aligned": ALIGNED,
    "aligned under a title": "Doses by site\n\n" + ALIGNED,
    "title": "Trial 12, final data\n\n" + PLAIN,
    "title from a spreadsheet": "Trial,12,\n,,\n" + PLAIN,
    "title above semicolons": "Doses, by site, in mg\n" + SEMICOLONS,
    "comments": "# doses, by site, in mg\n" + PLAIN,
    "empty rows": "\n" + PLAIN.replace("\n", "\n\n,,\n,,\n"),
    "rows of blanks": PLAIN.replace("\n", "\n  \n,\n"),
    "padded header": " Site , DOSE,y \n" + BODY,
    "padded cells": PLAIN.replace(",", " , "),
    "everything quoted": re.sub(r"[^,\n]+", r'"\g<0>"', PLAIN.replace("\n,", "\nNA,")),
    "empty columns": PLAIN.replace("\n", ",,\n"),
    "delimiter after each row": "site,dose,y\n" + BODY.replace("\n", ",\n"),
    "delimiter after the header": "site,dose,y,\n" + BODY,
    "typeset minus": PLAIN.replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_table(save, form):
    assert read(save(FORMS[form])) == TABLE


@pytest.mark.parametrize("name", ["write.csv", "write.csv2", "write.table", "write.table-tabs"])
def test_files_saved_by_r(name):
    roles = ROLES | {"flag": Role.NUMBER, "code": Role.LABEL}
    want = TABLE | {"flag": [True, False, None, True], "code": ["NA", "a b ", None, "007"]}
    assert read(SAVED / f"{name}.txt", roles) == want


def test_r_files_give_the_plain_result_and_a_missing_cluster_is_no_cluster(save):
    model = POISSON | {"random": [{"cluster": "site", "sd": 0.5}]}
    want = fr.summarize(save(PLAIN), model, "typical")
    assert want.select(["n_records", "n_missing", "n_clusters"]).to_pylist() == [
        {"n_records": 2, "n_missing": 2, "n_clusters": 1}
    ]
    for path in SAVED.glob("*.txt"):
        assert fr.summarize(path, model, "typical") == want


@pytest.mark.parametrize(("suffix", "compress"), [("gz", gzip.compress), ("bz2", bz2.compress)])
def test_compressed(save, suffix, compress):
    packed = compress(PLAIN.encode())
    assert read(save(packed, f"table.csv.{suffix}")) == TABLE
    with pytest.raises(UnreadableFile, match="Cannot read"):
        read(save(packed[:-6], f"cut.csv.{suffix}"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encodings(save, encoding):
    path = save(PLAIN.encode(encoding))
    assert read(path, encoding=encoding) == TABLE
    with pytest.raises(UnreadableFile, match="--encoding"):
        read(path)


def test_a_late_decoding_error_names_the_option(save):
    with pytest.raises(UnreadableFile, match="--encoding"):
        read(save(("site,dose,y\n" + "a,1,2\n" * 500 + "é,1,2\n").encode("cp1252")))
    with pytest.raises(fr.FastresidError, match="Unknown encoding 'klingon'"):
        read(save(PLAIN), encoding="klingon")


def test_the_encoding_option_serves_records_and_estimates(cli, save):
    records, estimates = (
        save("site;y\né;2\né;6\n".encode("cp1252")),
        save("Fits\nsite;b\né;0,0\n".encode("cp1252"), "e"),
    )
    model = save('family = "poisson"\noutcome = "y"\n[fixed]\n1 = "b"\n', "model.toml")
    out = records.with_name("out.parquet")
    options = ["--by", "site", "--estimates", estimates, "--target", "typical", "--encoding", "cp1252", "-o", out]
    assert cli("summarize", records, "--model", model, *options).status == 0
    assert pq.read_table(out).select(["site", "pearson_chi2"]).to_pydict() == {"site": ["é"], "pearson_chi2": [26]}


@pytest.mark.parametrize(
    "labels", [("007", "7"), ("1.1", "1.10"), ("12345678901234567890", "12345678901234567891"), ("0x10", "16")]
)
@pytest.mark.parametrize("late", [0, 200])
def test_labels_keep_their_spelling(save, small_pieces, labels, late):
    cells = [labels[1]] * late + list(labels)
    path = save("id,y\n" + "".join(f"{cell},1\n" for cell in cells))
    assert read(path, {"id": Role.LABEL})["id"] == cells
    model = POISSON | {"random": [{"cluster": "id", "sd": 0.5}]}
    assert fr.summarize(path, model, "typical")["n_clusters"].to_pylist() == [2]


def test_plain_labels_become_numbers(save):
    roles = {"id": Role.LABEL, "dose": Role.LABEL, "time": Role.VALUE, "code": Role.VALUE}
    got = read(save("id;dose;time;code\n0;0,5;1,50;01\n-3;2;2,00;10\n"), roles)
    assert got == {"id": [0, -3], "dose": [0.5, 2], "time": [1.5, 2], "code": ["01", "10"]}


@pytest.mark.parametrize("role", list(Role))
@pytest.mark.parametrize("row", ["1,1.5\n", "1;1,5\n", "1;1.5\n", "1\t1,5\n"])
def test_first_fraction_after_megabytes(save, role, row):
    unsure = role != Role.NUMBER and "\t" in row  # nothing says that a label or a kept column holds numbers
    want = ["2", "1,5"] if unsure else [2, 1.5]
    lines = f"id{row[1]}x\n" + f"1234567890123456{row[1]}2\n" * 250_000 + row
    column = open_source(save(lines)).read({"x": role})["x"]
    assert (len(column), column[-2:].to_pylist()) == (250_001, want)


@pytest.mark.parametrize("separators", [",.", ";,"])
def test_a_junk_cell_is_named_by_row_and_value(save, small_pieces, separators):
    lines = "y|x\n" + "1|0_5\n" * 150 + "1|n.d.\n" + "1|2_5\n"
    path = save(lines.translate(str.maketrans("|_", separators)))
    assert read(path, {"x": Role.NUMBER})["x"] == ["0.5"] * 150 + ["n.d.", "2.5"]
    with pytest.raises(fr.FastresidError, match=r"'x' has 'n\.d\.' in row 150"):
        fr.summarize(path, POISSON | {"fixed": {"x": 1.0}}, "typical")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (PLAIN[:-3], r"row 3 \(counting from 0\) has 2 cells, but the header has 3: 'Zürich,-2'"),
        (PLAIN + BODY * 50 + "a,1,2,3\n", "row 204 .* has 4 cells"),
        (PLAIN + '"São Pa', "quote is never closed"),
        (PLAIN + BODY * 50 + "\0" * 20, "NUL bytes"),
        (b"\x89PNG\0\0\x1a", "not plain text"),
        ("\n \n", "no header"),
        ('site,dose,y\na,"1,250",1\n', "'dose' has '1,250', which could hold a decimal mark or a thousands separator"),
        ("site;dose;y\na;1.250;1\n", "'dose' has '1.250', which could"),
        ("site;dose;y\na;1.250;1\na;0.5;1\na;0,5;1,5\na;2,5;1\n", "'dose' has '1.250', which could"),
        ("site,dose,y\na,0,5,1\na,1,5,2\n", "3 names but its rows have 4 cells"),
        ("site,dose,y\na,0,5,1,5\nb,1,5,2,5\n", "has 5 cells, but the header has 3"),
        ("y\n1,5\n2,5\n", "1 names but its rows have 2 cells"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "binary",
)
def test_damage_and_ambiguity_are_named(save, small_pieces, content, words):
    with pytest.raises(UnreadableFile, match=words):
        read(save(content))


def test_an_open_quote_is_refused_without_holding_the_file(save, small_pieces, monkeypatch):
    monkeypatch.setattr(text, "MAX_ROW", 1 << 10)
    with pytest.raises(UnreadableFile, match="a row is longer than"):
        read(save(PLAIN + BODY * 50 + '"' + BODY * 50))


def test_a_very_wide_file(save):
    lines = ["site name," + ",".join(f"column_{k}" for k in range(15_000)), "a b," + ",".join(map(str, range(15_000)))]
    assert read(save("\n".join(lines)), {"column_14000": Role.NUMBER}) == {"column_14000": [14_000]}


def test_other_refusals(save):
    with pytest.raises(UnreadableFile, match="Save it as CSV or Parquet"):
        read(save("PK", "book.xlsx"))
    with pytest.raises(fr.FastresidError, match="2 columns that could be 'y'"):
        read(save("site,dose,y,y\na,1,2,3\n"))


def test_pieces_stream_with_only_the_wanted_columns(save, small_pieces):
    pieces = open_source(save(PLAIN + BODY * 500 + "cut")).tables({"y": Role.NUMBER})
    first = next(pieces)  # long before the damage is reached
    assert first.column_names == ["y"]
    assert 0 < len(first) < 10
    with pytest.raises(UnreadableFile):
        list(pieces)


def test_files_may_lack_columns_only_with_gaps(save):
    paths = [save("replicate,converged\n1,FALSE\n", "a.csv"), save("replicate,converged,sd\n2,TRUE,0.5\n", "b.csv")]
    roles = {"replicate": Role.LABEL, "sd": Role.NUMBER}
    assert read(paths, roles, gaps=True) == {"replicate": [1, 2], "sd": [None, 0.5]}
    with pytest.raises(fr.FastresidError, match=r"No column 'sd' in .*a\.csv"):
        read(paths, roles)
    with pytest.raises(fr.FastresidError, match="No column 'sigma'"):
        read(paths, {"sigma": Role.NUMBER}, gaps=True)


@pytest.mark.parametrize(
    ("cells", "keys", "words"),
    [
        ("-1,5,0", {}, "'y' has -1 in row 1"),
        ("1.5,5,0", {}, r"'y' has 1\.5 in row 1"),
        ("6,5,0", {"family": "binomial", "trials": "n"}, "'y' has 6 in row 1.*'n'"),
        ("1,5,Inf", {"fixed": "x"}, "'x' has inf in row 1"),
        ("1,5,0", {"random": [{"cluster": "period", "sd": -1}]}, "sd of 'period' is -1"),
        (
            "1,5,0",
            {"random": [{"cluster": "period", "terms": ["1", "x", "n"], "sd": [1] * 3, "correlation": [1, 1, -1]}]},
            r"correlation of 'period' is \[1.0, 1.0, -1.0\]",
        ),
        ("1,5,0", {"fixed": {"peroid": 1}}, "Did you mean 'period'"),
        ("1,5,0", {"family": "poison"}, "Did you mean 'poisson'"),
        ("1,5,0", {"ofset": "x"}, "Did you mean 'offset'"),
        ("1,5,0", {"fixed": {"period[2]": 1, "period[22]": 1}}, "'22' occurs nowhere.*Did you mean '2'"),
        ("1,5,0", {"fixed": {"period2": 1}}, r"write 'period\[2\]'"),
    ],
)
def test_bad_values_and_names_in_a_file(save, cells, keys, words):
    with pytest.raises(fr.FastresidError, match=words):
        fr.summarize(save(f"period,y,n,x\n1,0,5,0\n2,{cells}\n"), POISSON | keys, "typical")


LABELS = st.text('ab07é ,;\t"\n', max_size=6).map(lambda middle: f"x{middle}x") | st.from_regex(
    r"[0-9]{1,21}", fullmatch=True
)


@given(
    rows=st.lists(st.tuples(LABELS, st.floats(allow_nan=False), st.integers(0, 99)), min_size=1, max_size=30),
    delimiter=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    piece=st.integers(1, 200),
)
def test_what_python_writes_comes_back_however_it_is_cut(
    tmp_path, monkeypatch, rows, delimiter, ending, quoting, piece
):
    monkeypatch.setattr(text, "PIECE", piece)
    rows, out = [("a", 0.5, 1), *rows], io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator=ending, quoting=quoting).writerows([list(ROLES), *rows])
    (path := tmp_path / "table.csv").write_bytes(out.getvalue().encode())
    assert list(zip(*read(path).values(), strict=True)) == rows


@given(st.lists(st.from_regex(r"[-+0-9.ex]{1,4}|[0-9]{1,20}", fullmatch=True).filter(lambda s: s != "."), min_size=1))
def test_labels_are_equal_only_if_spelt_alike(tmp_path, small_pieces, cells):
    (path := tmp_path / "table.csv").write_text("id,y\n" + "".join(f"{cell},1\n" for cell in cells))
    assert open_source(path).read({"id": Role.LABEL})["id"].cast(pa.string()).to_pylist() in (
        cells,
        [cell.removesuffix(".0") for cell in cells],
    )


def test_a_quote_inside_a_cell_is_a_character(save, small_pieces):
    labels = ['5" pot', *"abcdefghijklmnopqrstuvwxyz", "two\nlines"]
    path = save("id,y\n" + "".join(f'"{x}",1\n' if "\n" in x else f"{x},1\n" for x in labels * 3))
    assert read(path, {"id": Role.LABEL})["id"] == labels * 3


def test_labels_written_as_floats_match_whole_numbers_in_another_file(tmp_path):
    (tmp_path / "a.csv").write_text("id,y\n3,1\n4,1\n")
    (tmp_path / "b.csv").write_text("id,y\n3.0,1\n4.5,1\n")
    assert read(tmp_path, {"id": Role.LABEL})["id"] == [3, 4, 3, 4.5]


def test_keys_and_values_above_the_header_are_no_records(tmp_path):
    path, table = tmp_path / "a.csv", "g,v,y,eta,x\n" + "1,2,3,4,5\n" * 4
    for preamble in ("Study,ABC\nDate,2020-01-01\nN,120\n", "Study,ABC\nN,120\nSite,Oslo\nDose,5\n"):
        path.write_text(preamble + table)
        assert read(path, {"y": Role.NUMBER}) == {"y": [3] * 4}
    for records in ("g,y\na,1\n", "g,dv\na,1\n", "site,count\na,1\nb,2\n"):
        path.write_text(records + table)
        with pytest.raises(UnreadableFile, match="looks like data"):
            open_source(path)
