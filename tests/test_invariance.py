"""No result depends on how the input is chunked, cut, ordered or labelled."""

import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastresid as fr
from fastresid.engine import stream
from fastresid.engine.device import runtime

MODEL = oracle.model_of("poisson")
TARGETS = ["conditional", "marginal"]
sizes = st.lists(st.integers(1, 60), min_size=1, max_size=40)
seeds = st.integers(0, 2**16)


def numbers(table):
    return np.array(
        [table[name].to_numpy() for name in table.column_names if name.endswith(("_mean", "_resid", "chi2"))]
    )


def in_small_pieces(function):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "CPU_BLOCK", 256)
        patch.setattr(runtime, "GPU_BLOCK", 256)
        patch.setattr(stream, "BATCH", 256)
        return function()


@pytest.mark.slow
@given(sizes, seeds, st.sampled_from(["sorted", "shuffled", "returning"]), st.sampled_from([None, 3, 17]))
def test_chunks_and_block_size(sizes, seed, arrangement, per_group):
    frame = pd.DataFrame(oracle.simulated(MODEL, sizes, seed))
    frame.loc[frame.index % 41 == 40, "y"] = None
    frame["rep"], frame["g"] = frame["g"] // (per_group or 99), frame["g"] % (per_group or 99)
    frame = {
        "sorted": frame,
        "shuffled": frame.sample(frac=1, random_state=seed),
        "returning": frame.iloc[np.r_[1 : len(frame), 0]],
    }[arrangement]
    table, by = pa.Table.from_pandas(frame, preserve_index=False), per_group and "rep"
    chunked = pa.Table.from_batches(table.to_batches(1 + seed % 97))
    for verb in (fr.residuals, fr.summarize):
        whole, pieces = (
            verb(table, MODEL, TARGETS, by=by),
            in_small_pieces(lambda v=verb: v(chunked, MODEL, TARGETS, by=by)),
        )
        assert_allclose(numbers(pieces), numbers(whole), rtol=1e-9, atol=1e-9)
        others = [name for name in whole.column_names if not pa.types.is_floating(whole[name].type)]
        assert pieces.select(others) == whole.select(others)


LABELS = {
    "text": lambda g: pa.array([f"c{k}" for k in g]),
    "sparse": lambda g: pa.array(g * -(10**15)),
    "float": lambda g: pa.array(g / 8),
    "date": lambda g: pa.array(g.astype("datetime64[D]")),
    "dictionary": lambda g: pa.array(g.astype(str)).dictionary_encode(),
    "polars": lambda g: pl.Series(g.astype(str)),
    "categorical": lambda g: pl.Series(g.astype(str), dtype=pl.Categorical),
}


@given(sizes, seeds, st.sampled_from(list(LABELS)))
def test_row_order_and_labels(sizes, seed, kind):
    data = oracle.simulated(MODEL, sizes, seed)
    order = np.random.default_rng(seed).permutation(sum(sizes))
    other = {name: values[order] for name, values in data.items()} | {"g": LABELS[kind](data["g"][order])}
    got = in_small_pieces(lambda: fr.residuals(other, MODEL, TARGETS))
    assert_allclose(numbers(got), numbers(fr.residuals(data, MODEL, TARGETS))[:, order], rtol=1e-9, atol=1e-9)
    assert got["row"].to_pylist() == list(range(len(order)))


def test_ordered_input_streams_in_bounded_batches(monkeypatch):
    seen, bind = [], stream.bind
    monkeypatch.setattr(stream, "bind", lambda *piece, **how: seen.append(len(piece[1])) or bind(*piece, **how))
    data = oracle.simulated(MODEL, [20] * 200)
    for by in (None, "rep"):
        seen.clear()
        in_small_pieces(lambda by=by: fr.summarize(data | {"rep": data["g"] // 45, "g": 999 - data["g"]}, MODEL, by=by))
        assert sum(seen) == 4000 and max(seen) <= 256


def test_input_that_cannot_stream_or_fit_is_refused(monkeypatch):
    monkeypatch.setattr(stream, "memory_limit", lambda: 1e5)
    data = oracle.simulated(MODEL, [20] * 200)
    with pytest.raises(fr.FastresidError, match="Sort them by g"):
        in_small_pieces(lambda: fr.summarize(data | {"g": data["h"]}, MODEL))


def test_a_late_failure_fails_the_whole_of_a_long_group():
    data = {"g": np.arange(2000) // 20, "y": np.r_[np.full(1980, 2), np.zeros(20)], "eta": np.ones(2000)}
    with pytest.warns(fr.FailedGroupsWarning):
        got = in_small_pieces(lambda: fr.residuals(data, MODEL.replace(link="identity"), "conditional", "mean"))
    assert got["conditional_mean"].null_count == 2000


def test_folders_globs_and_hive_partitions(tmp_path):
    parts = [pd.DataFrame(oracle.simulated(MODEL, [20] * 3, seed)) for seed in range(11)]
    for k, part in enumerate(parts):
        folder = tmp_path / f"rep={k}"
        folder.mkdir()
        writers = [part.to_parquet, part.to_feather, lambda path, part=part: part.to_csv(path, index=False)]
        writers[k % 3](folder / f"part.{['parquet', 'arrow', 'csv'][k % 3]}")
    (tmp_path / "_SUCCESS").touch()
    want = fr.summarize(pd.concat([part.assign(rep=k) for k, part in enumerate(parts)]), MODEL, by="rep")
    for place in (tmp_path, f"{tmp_path}/*/part.*"):
        got = fr.summarize(place, MODEL, by="rep")
        assert got["rep"] == want["rep"]
        assert_allclose(numbers(got), numbers(want), rtol=1e-12)


def test_columns_that_are_not_needed_are_not_read(tmp_path):
    data = oracle.simulated(MODEL, [20])
    want = fr.summarize(data, MODEL)
    assert fr.summarize(pd.DataFrame(data).assign(junk=object()), MODEL) == want
    pq.write_table(pa.table(data | {"junk": [[1]] * 20}), tmp_path / "a.parquet")
    assert fr.summarize(tmp_path / "a.parquet", MODEL) == want
