"""Which files are read, that they are whole, and that outputs harm neither the inputs nor each other."""

import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

import fastresid as fr
from fastresid.io import text
from fastresid.io.files import list_files
from fastresid.io.sources import open_source
from fastresid.io.values.columns import Role
from fastresid.io.write import write_tables

CBPP = Path(__file__).parents[1] / "data" / "cbpp"
MODEL = CBPP / "model.toml"
Y = {"y": Role.NUMBER}


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    shutil.copy(CBPP / "records.csv", tmp_path / "data")
    return tmp_path / "data"


def count(records):
    return fr.summarize(records, MODEL, "typical")["n_records"][0].as_py()


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "csv", "tsv"])
@pytest.mark.parametrize(
    "verb",
    [
        "residuals --target typical --keep period,position",
        "simulate --draws 1",
        "summarize --per-cluster",
        "check --draws 0",
    ],
)
def test_a_result_among_the_records_is_refused(cli, data, verb, suffix):
    out = data / f"out.{suffix}"
    assert cli(*verb.split(), data, "-m", MODEL, "-o", out).status == 0
    for records in (data, data / "*", [data / "records.csv", out]):
        with pytest.raises(fr.FastresidError, match=f"out.{suffix} has .* `fastresid {verb.split()[0]}`"):
            count(records)
    if verb.startswith(("residuals", "simulate")):
        assert count(out) == 56


def test_one_table_in_two_formats_is_refused(data):
    pq.write_table(csv.read_csv(data / "records.csv"), data / "records.parquet")
    with pytest.raises(fr.FastresidError, match="one table in two formats"):
        count(data)


def test_every_other_result_is_known(cli, data, tmp_path):
    theoph = Path(fr.__file__).parent / "examples" / "theoph"
    observed, simulated = theoph / "varying_ka.csv", CBPP.parent / "theoph" / "simulated.csv.gz"
    both = fr.compare([theoph / "common_ka.csv", observed], "individual", stratify="DOSE")
    names = ("summary", "differences", "subjects", "strata", "normalised", "records", "dropped", "left_out")
    results = [getattr(both, name) for name in names]
    for table in [*results, fr.npde(observed, simulated).table, fr.vpc(observed, simulated).table]:
        write_tables(data / "out.parquet", [table])
        with pytest.raises(fr.FastresidError, match="columns of a result"):
            open_source(data)
    (data / "out.parquet").unlink()
    assert cli("study", data, "-m", MODEL, "--replicate", "herd", "--draws", 0, "-o", data / "study").status in (0, 3)
    for file in list_files([data / "study"]):
        with pytest.raises(fr.FastresidError, match="columns of a result"):
            open_source([data / "records.csv", file])


def test_a_folder_of_results_is_records_only_if_they_are_simulations(cli, data, tmp_path):
    for verb in ("simulate --draws 1", "residuals --target typical --keep period,position"):
        (folder := tmp_path / verb.split()[0]).mkdir()
        for name in ("a.csv", "b.parquet"):
            cli(*verb.split(), data, "-m", MODEL, "-o", folder / name)
    assert count(tmp_path / "simulate") == 112
    assert len(open_source(tmp_path / "residuals").read({"typical_mean": Role.NUMBER})) == 112
    with pytest.raises(fr.FastresidError, match="fastresid residuals"):
        count(tmp_path / "residuals")


@pytest.mark.parametrize(
    ("pattern", "want"),
    [
        ("**/*.parquet", "a.parquet x=1/b.parquet"),
        ("**", "a.parquet e/f.R notes.txt x=1/b.parquet"),
        ("*", "a.parquet notes.txt x=1/b.parquet"),
        ("*/", "x=1/b.parquet"),
        ("*/*.parquet", "x=1/b.parquet"),
        ("_temporary/*.parquet", "_temporary/c.parquet"),
        ("**/_t*/*", "_temporary/c.parquet"),
        ("_*.parquet", "_d.parquet"),
        ("*.txt", "notes.txt"),
    ],
)
def test_globs_skip_only_hidden_names(tmp_path, pattern, want):
    top = tmp_path / "_spark"
    for name in ("a.parquet", "x=1/b.parquet", "_temporary/c.parquet", "_d.parquet", "_metadata", "notes.txt", "e/f.R"):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).touch()
    assert list_files([f"{top}/{pattern}"]) == [top / name for name in want.split()]


@pytest.mark.parametrize("pattern", ["", "/**/*.csv"])
def test_a_folder_with_two_loops(data, pattern):
    for name in ("one", "two"):
        (data / name).symlink_to(data)
    code = "import sys; from fastresid.io.files import list_files; print(*list_files(sys.argv[1:]))"
    done = subprocess.run([sys.executable, "-c", code, f"{data}{pattern}"], capture_output=True, text=True, timeout=30)
    assert done.stdout.strip() == str(data / "records.csv")


@pytest.mark.parametrize("suffix", ["csv", "parquet", "arrow", "arrows"])
def test_a_zip_of_one_file_is_read(tmp_path, suffix):
    write_tables(inner := tmp_path / f"records.{suffix}", [csv.read_csv(CBPP / "records.csv")])
    with zipfile.ZipFile(path := tmp_path / "records.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(inner, f"trial/{inner.name}")
        archive.writestr(f"__MACOSX/trial/._{inner.name}", "")
    assert count(path) == 56
    whole = path.read_bytes()
    for damaged in (whole[:-30], whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]):
        (tmp_path / "damaged.zip").write_bytes(damaged)
        with pytest.raises(fr.FastresidError, match="Cannot read"):
            count(tmp_path / "damaged.zip")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("more.csv", "y\n1\n")
    with pytest.raises(fr.FastresidError, match="holds 2 files"):
        count(path)


@pytest.mark.parametrize(
    "above",
    ["id,y\n1,2\n3,4\n", "id,y\na,2\n", "id,y\na,NA\n", "site,n\na,2\n", "1,2\n", "id;y\n1;2\n", "# id,y\na,2\n"],
)
def test_records_above_a_second_header_are_refused(tmp_path, above):
    (path := tmp_path / "table.csv").write_text(above + "id,y,x\n" + "5,6,7\n" * 9)
    with pytest.raises(fr.FastresidError, match="above it looks like data"):
        open_source(path).read(Y)


def test_a_flipped_bit_fails_its_page_checksum(tmp_path):
    path, table = tmp_path / "table.parquet", pa.table({"y": [0.5, 1.25, 3.0] * 20})
    pq.write_table(table, path, compression="none", use_dictionary=False, write_page_checksum=True)
    assert open_source(path).read(Y) == table
    content = bytearray(path.read_bytes())
    content[300] ^= 1
    path.write_bytes(content)
    with pytest.raises(fr.FastresidError, match="damaged"):
        open_source(path).read(Y)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "arrow"])
@pytest.mark.parametrize("when", ["during", "between"])
def test_a_file_that_is_rewritten_is_refused(tmp_path, monkeypatch, suffix, when):
    monkeypatch.setattr(text, "PIECE", 64)
    path, other = tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}"
    for file, y in ((path, 1.5), (other, 2.5)):
        write_tables(file, [pa.table({"y": [y] * 100})] * 3)
    source = open_source(path)
    pieces = source.tables(Y)
    assert next(pieces) if when == "during" else list(pieces)
    path.write_bytes(other.read_bytes())
    with pytest.raises(fr.FastresidError, match="changed while it was in use"):
        list(pieces) if when == "during" else source.read(Y)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("study data -m out/m.toml -o out --report out/m.toml", "also an input"),
        ("study data -m out/m.toml -o out --report to_model", "also an input"),
        ("study data -m out/m.toml -o linked", "also an input"),
        ("study data -m out/m.toml -o out --report out/summary.parquet", "study itself writes"),
        ("study data -m out/m.toml -o new --report new/study.json", "study itself writes"),
        ("study data -m out/m.toml -o new --report new", "study itself writes"),
        ("study data -m out/m.toml -o out --report out/parts/a.html", "study itself writes"),
        ("check data -m out/m.toml -o x.csv --report x.csv", "both the table and the report"),
        ("check data -m out/m.toml -o x.csv --report to_x", "both the table and the report"),
    ],
)
def test_outputs_that_collide_are_refused(cli, data, tmp_path, monkeypatch, command, words):
    monkeypatch.chdir(tmp_path)
    for folder in ("out", "linked"):
        Path(folder).mkdir()
    shutil.copy(MODEL, "out/m.toml")
    Path("linked/study.json").write_text('{"format": 1}')
    for link, target in {"to_model": "out/m.toml", "to_x": "x.csv", "linked/checks.parquet": "out/m.toml"}.items():
        Path(link).symlink_to(tmp_path / target)
    before = sorted(tmp_path.rglob("*"))
    done = cli(*command.split(), "--by", "herd", "--draws", 0)
    assert done.status == 2 and words in done.err
    assert sorted(tmp_path.rglob("*")) == before and Path("out/m.toml").read_text() == MODEL.read_text()


def test_check_writes_both_files_or_neither(cli, data, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "")

    monkeypatch.setattr("fastresid.io.write._writer", full_disk)
    done = cli("check", data, "-m", MODEL, "--draws", 0, "-o", tmp_path / "x.csv", "--report", tmp_path / "x.html")
    assert done.status == 2 and list(tmp_path.iterdir()) == [data]


@pytest.mark.parametrize(("handler", "status", "left"), [("SIG_DFL", 128 + signal.SIGHUP, []), ("SIG_IGN", 0, ["out"])])
def test_a_hangup_leaves_no_temporary_file(tmp_path, handler, status, left):
    code = f"""import pathlib, signal, sys
from fastresid import cli
from fastresid.io.write import atomic
def run():
    with atomic(pathlib.Path(sys.argv[1])):
        signal.raise_signal(signal.SIGHUP)
signal.signal(signal.SIGHUP, signal.{handler})
cli.run = run
cli.main()"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "out"]).returncode == status
    assert [path.name for path in tmp_path.iterdir()] == left


def test_a_glob_reads_text_files_and_a_folder_zipped_ones(data):
    shutil.copy(data / "records.csv", data / "b.txt")
    with zipfile.ZipFile(data / "c.csv.zip", "w") as archive:
        archive.write(data / "records.csv", "c.csv")
    assert (count(data), count(data / "*")) == (112, 168)


@pytest.mark.parametrize("target", ["", "records.csv"])
def test_links_that_label_one_file_differently_are_refused(tmp_path, data, target):
    def link(folder):
        (top / folder / target).parent.mkdir(parents=True, exist_ok=True)
        (top / folder / target).symlink_to(data / target)

    top = tmp_path / "links"
    link("latest")
    link("scenario=a")
    assert list_files([top]) == [top / "scenario=a/records.csv"]
    link("scenario=b")
    with pytest.raises(fr.FastresidError, match="label its rows differently"):
        list_files([top])
