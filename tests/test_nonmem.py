import contextlib
import gzip
import warnings
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nlme_tables import nonmem, refused

import fastresid as fr
from fastresid.io import nonmem as reader
from fastresid.io.fortran import read_fixed
from fastresid.io.values.columns import Role

TABLE = {"ID": [1, 1, 2], "TIME": [0, 0.5, 12], "DV": [0, -17.3, 1.25e-7]}
PLAIN = b"TABLE NO.  1\n ID          DV\n  1.0000E+00  2.5000E+00\n  2.0000E+00 -3.5000E-01\n"


def read(path, *extra, **options):
    source = reader.open_table(path, "the table", **options)
    return source.read(dict.fromkeys([*source.names, *extra], Role.NUMBER)).to_pydict()


@pytest.fixture
def written(tmp_path):
    def write(data, name="sdtab1"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
@pytest.mark.parametrize("title", [True, False])
def test_separators_whatever_the_extension(tmp_path, separator, title):
    assert read(nonmem(tmp_path / "table.csv", TABLE, separator=separator, title=title)) == TABLE


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.replace(b"\n", b"\r\n"),
        PLAIN.replace(b"\n", b"  \n"),
        PLAIN.replace(b"\n", b"\n\n"),
        PLAIN.rstrip(),
        b"\xef\xbb\xbf" + PLAIN,
        PLAIN.replace(b" ID          DV", b'"ID" "DV"'),
        PLAIN.replace(b"  2.0000E+00", b" ID          DV\n  2.0000E+00"),
        PLAIN.replace(b"E+", b"D+"),
        b"TABLE NO. 2\nID DV\n1 2.5\n2 -.35\n",
    ],
)
def test_variants_read_alike(written, data):
    assert read(written(data), reader.TABLE) == {"ID": [1, 2], "DV": [2.5, -0.35], reader.TABLE: [1, 1]}


def test_compressed(written):
    assert read(written(gzip.compress(PLAIN), "sdtab1.gz"))["DV"] == [2.5, -0.35]


def test_three_digit_exponents_lack_their_letter(written):
    data = PLAIN.replace(b"2.5000E+00", b"1.2345-101").replace(b"3.5000E-01", b"9.0000+100")
    assert read(written(data))["DV"] == [1.2345e-101, -9e100]


def test_a_column_that_is_appended_again_counts_once(written):
    assert read(written(b"TABLE NO.  1\n DV ID DV\n 3.0E+00 1.0E+00 3.0E+00\n")) == {"DV": [3], "ID": [1]}


@pytest.mark.parametrize("title", [True, False])
def test_missing_labels_must_be_given(tmp_path, title):
    path = nonmem(tmp_path / "tab", TABLE, title=title, labels=False)
    with refused("3 columns and no labels.*--labels"):
        read(path)
    with refused("3 columns and 2 labels"):
        read(path, labels=["ID", "DV"])
    assert read(path, labels=list(TABLE)) == TABLE


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (PLAIN.replace(b"2.5000E+00", b"**********"), r"'DV'.*'\*+'.*FORMAT"),
        (PLAIN + b"  3.0000E+00\n", "'3.0000E[+]00'.* not a row of 2 numbers"),
        (PLAIN + b"  3.0000E+00  1.5000E+0", "middle of a line"),
        (PLAIN + b"TABLE NO.  2\n ID CL\n 1.0E+00 2.0E+00\n", "'ID'.*no number"),
        (b"TABLE NO.  1\n ID DV\n", "no rows"),
        (PLAIN + b"1" * 3_000_000, "line of over"),
        (PLAIN.replace(b"DV", b"\xb5g"), "--encoding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_refused(written, data, words):
    with refused(words):
        read(written(data))


def test_final_estimates_are_of_the_last_step(written):
    step = (
        b"TABLE NO. %d: Method\n ITERATION THETA1 SIGMA(1,1) %s\n 0 1.0E+00 1.0E+00 9.5\n -1000000000 %s 4.0E-02 3.5\n"
    )
    path = written(step % (1, b"SAEMOBJ", b"2.0E+00") + step % (2, b"OBJ", b"3.0E+00") + b" -1000000001 1 1 0\n")
    estimates = reader.final_estimates(path)
    assert (estimates["THETA1"], estimates["SIGMA(1,1)"]) == (3, 0.04)
    with refused("no ITERATION"):
        reader.final_estimates(written(PLAIN))


@given(
    st.lists(
        st.lists(st.floats(-1e90, 1e90, width=64).map(lambda x: round(x, 50)), min_size=1, max_size=9),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from([" ", ","]),
    st.integers(5, 200),
)
def test_any_block_size_gives_the_printed_values(tmp_path, monkeypatch, tables, separator, block):
    monkeypatch.setattr(reader, "_PIECE", block)
    path = nonmem(tmp_path / "sim", *({"EVID": np.arange(len(t)), "DV": t} for t in tables), separator=separator)
    found = read(path, reader.TABLE)
    assert found["DV"] == [float(f"{value:.4E}") for table in tables for value in table]
    assert found[reader.TABLE] == [k for k, table in enumerate(tables, 1) for _ in table]


_VALID = b"TABLE NO.  1\n ID TIME DV PRED MDV\n" + b"".join(
    b"  %d.0000E+00  %d.0000E+00  2.5000E+00  2.0000E+00  0.0000E+00\n" % (k // 2, k) for k in range(4)
)
_PIECES = [
    b"\n",
    b"\r",
    b" ",
    b",",
    b"\t",
    b"-",
    b"E",
    b"99",
    b"NaN",
    b"inf",
    b'"',
    b"\0",
    b"\xff",
    b"TABLE NO.",
    b"ID",
]


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.integers(0, len(_VALID)), st.integers(0, 40), st.sampled_from(_PIECES) | st.binary(max_size=6)),
        max_size=5,
    )
)
def test_any_damage_gives_a_result_or_a_refusal(written, edits):
    data = _VALID
    for at, length, piece in edits:
        data = data[:at] + piece + data[at + length :]
    path = written(data)
    with contextlib.suppress(fr.FastresidError), warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", fr.FastresidWarning)
        first, second = fr.compare({"a": path, "b": path}, "population").summary["rmse"].to_pylist()
        assert first == second >= 0


@given(st.lists(st.floats(1e-17, 1e25) | st.floats(-1e25, -1e-17) | st.just(0.0), min_size=2, max_size=40), st.data())
def test_the_fixed_format_reads_as_python_does_or_not_at_all(values, data):
    cells = [b"%12.4E" % value for value in values[: len(values) // 2 * 2]]
    text = np.frombuffer(b"".join(a + b + b"\n" for a, b in zip(cells[::2], cells[1::2], strict=True)), np.uint8).copy()
    assert read_fixed(text, 2, [0, 1]).T.ravel().tolist() == list(map(float, cells))
    text[data.draw(st.integers(0, len(text) - 1))] = data.draw(st.sampled_from(b" -+.ED*/:0\xff"))
    if (found := read_fixed(text, 2, [0, 1])) is not None:
        assert found.T.ravel().tolist() == list(map(float, text.tobytes().split()))


def test_a_zipped_table_is_read_and_a_rewritten_one_refused(tmp_path):
    path = nonmem(tmp_path / "a.tab", {"ID": [1, 1], "DV": [2.5, 3.5]})
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(path, "a.tab")
    assert reader.open_table(tmp_path / "a.zip", "it").read({"DV": Role.NUMBER})["DV"].to_pylist() == [2.5, 3.5]
    source = reader.open_table(path, "it")
    nonmem(path, {"ID": [1], "DV": [9.0]})
    with refused("changed while it was in use"):
        source.read({"DV": Role.NUMBER})
