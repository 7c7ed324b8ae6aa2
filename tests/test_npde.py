import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nlme_tables import ROOT, SIMULATED, VARYING_KA, refused, replicates, rows_of
from pytest import approx
from scipy import stats

import fastresid as fr

K = 200  # as in the Theoph simulation, so that kernels are shared


def study(random, ids, replicates=K):
    """Observations, and simulations from the same model: a subject's effect plus noise."""
    ids = np.asarray(ids)
    values = 2 * random.normal(size=(replicates + 1, ids.max() + 1))[:, ids] + random.normal(
        size=(replicates + 1, len(ids))
    )
    return {"ID": ids, "TIME": np.arange(len(ids)), "DV": values[0]}, values[1:]


@pytest.fixture(scope="module")
def theoph():
    return fr.npde(VARYING_KA, SIMULATED)


def test_agrees_with_r(theoph):
    expected = pd.read_csv(ROOT / "tests/predictive/npde.csv")
    assert pa.table(theoph).column_names[:2] == ["ID", "TIME"]
    for kind in ("npd", "npde"):
        assert theoph.table[kind].to_numpy() == approx(expected[kind].to_numpy(), abs=1e-9, rel=0)
    p = pd.read_csv(ROOT / "tests/predictive/tests.csv").p_value.tolist()
    assert theoph.tests["p_value"].to_pylist() == approx([*p, min(3 * min(p), 1)], rel=1e-6)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=12), st.integers(0, 1000))
def test_interleaved_subjects_of_any_size_follow_the_definition(ids, seed):
    observed, values = study(np.random.default_rng(seed), ids)
    expected = np.empty(len(ids))
    for rows in (observed["ID"] == subject for subject in set(ids)):
        lower = np.linalg.cholesky(np.atleast_2d(np.cov(values[:, rows].T)))
        both = np.linalg.solve(lower, (np.vstack([observed["DV"], values])[:, rows] - values[:, rows].mean(axis=0)).T)
        expected[rows] = stats.norm.ppf(np.clip((both[:, 1:] < both[:, :1]).mean(axis=1), 0.5 / K, 1 - 0.5 / K))
    assert fr.npde(observed, replicates(observed, values)).table["npde"].to_numpy() == approx(expected, abs=1e-9)


def test_ties_are_not_below_and_extremes_are_kept_finite():
    observed = {"ID": [1, 2, 3], "DV": [50, -1, 999]}
    table = fr.npde(observed, replicates(observed, np.repeat(np.arange(K), 3).reshape(K, 3))).table
    assert table["npd"].to_pylist() == table["npde"].to_pylist() == approx(stats.norm.ppf([0.25, 0.0025, 0.9975]))


@pytest.mark.parametrize("fault", ["constant", "duplicate"])
def test_a_singular_subject_fails_alone(cli, tmp_path, fault):
    observed, values = study(np.random.default_rng(0), [1, 1, 2, 2, 3])
    sound = fr.npde(observed, replicates(observed, values)).table.to_pandas()
    values[:, 3] = 0.1 if fault == "constant" else 3 * values[:, 2]
    pd.DataFrame(observed).to_parquet(tmp_path / "obs.parquet")
    pd.DataFrame(replicates(observed, values)).to_parquet(tmp_path / "sim.parquet")
    done = cli("npde", tmp_path / "obs.parquet", tmp_path / "sim.parquet", "-o", tmp_path / "out.parquet")
    assert done.status == 3 and "ID=2: singular" in done.err
    table = pd.read_parquet(tmp_path / "out.parquet")
    assert (table.status != "ok").tolist() == table.npde.isna().tolist() == [False, False, True, True, False]
    assert table.npde.dropna().tolist() == sound.npde[[0, 1, 4]].tolist() and table.npd.notna().all()


def test_too_few_replicates_are_singular():
    observed, values = study(np.random.default_rng(0), [1, 1, 1], 3)
    with pytest.warns(fr.FailedGroupsWarning, match="more replicates"):
        result = fr.npde(observed, replicates(observed, values))
    assert result.table["npde"].null_count == 3 and result.tests["p_value"].null_count == 4


def test_the_tests_pass_a_right_model_and_reject_a_wrong_one():
    observed, values = study(np.random.default_rng(1), np.repeat(np.arange(3000), 2))
    simulated = replicates(observed, values)
    right = fr.npde(observed, simulated).tests.to_pylist()
    assert right[2]["method"].startswith("Kolmogorov") and right[3]["p_value"] > 0.01
    for change, test in ((observed["DV"] + 0.5, 0), (observed["DV"] * 1.2, 1), (observed["DV"] * 1.2, 2)):
        assert fr.npde(observed | {"DV": change}, simulated).tests["p_value"][test].as_py() < 1e-6


def test_the_excess_variance_from_few_replicates_is_noted():
    observed, values = study(np.random.default_rng(4), np.repeat(np.arange(2000), 12))
    result = fr.npde(observed, replicates(observed, values))
    assert "variance near 1.06" in result.notes[0]
    assert result.tests["statistic"][1].as_py() == approx(1.065, abs=0.03)


def test_censored_outcomes_are_never_taken_as_measured():
    observed, values = study(np.random.default_rng(2), np.repeat(np.arange(600), 4))
    simulated, low = replicates(observed, values), observed["DV"] < -1
    marked = observed | {"DV": np.where(low, -1, observed["DV"]), "CENS": low}
    with refused("censored observations.*--lloq"):
        fr.npde(marked, simulated)
    with refused("above --lloq"):
        fr.npde(marked, simulated, lloq=-2)
    result = fr.npde(marked, simulated, lloq=-1)
    assert result.table["imputed"].to_pylist() == low.tolist()
    assert np.array_equal(simulated["DV"], values.ravel())
    for kind in ("npd", "npde"):  # a third are censored, and the scores are still standard normal
        scores = result.table[kind].to_numpy()
        assert (scores.mean(), scores.std()) == approx((0, 1), abs=0.07)
    assert result.table == fr.npde(observed, simulated, lloq=-1).table  # what stands in for them does not matter
    assert result.table != fr.npde(marked, simulated, lloq=-1, seed=1).table


def test_endpoints_are_tested_apart():
    observed, values = study(np.random.default_rng(3), np.repeat(np.arange(20), 2))
    result = fr.npde(observed | {"DVID": np.resize([1, 2], 40)}, replicates(observed, values))
    assert result.tests["n_records"].to_pylist() == [20] * 8
    assert result.tests["statistic"][4].as_py() == approx(result.table["npde"].to_numpy()[1::2].mean())


def test_subjects_are_needed_and_limited():
    observed, values = study(np.random.default_rng(0), [0] * 1025, 2)
    with refused("over 1,024 observations"):
        fr.npde(observed, replicates(observed, values))
    with refused("no subject"):
        fr.npde(rows_of({"TIME": observed["TIME"], "DV": observed["DV"]}, [0]), replicates(observed, values))


@pytest.mark.parametrize(("name", "x"), [("time", "TIME"), ("prediction", "simulated_mean")])
def test_plots_show_every_value(theoph, name, x):
    points = theoph.plot(name).axes[0].collections[0].get_offsets()
    assert points.tolist() == theoph.table.select([x, "npde"]).to_pandas().to_numpy().tolist()


def test_command(cli, tmp_path):
    done = cli("npde", VARYING_KA, SIMULATED, "--report", tmp_path / "page.html")
    assert done.status == 0 and "200 replicates" in done.out and "Shapiro-Wilk" in done.out
    assert (tmp_path / "page.html").read_text("utf-8").count("<img") == 3


def test_a_second_process_runs_the_cached_kernel(tmp_path, theoph):
    command = [sys.executable, "-m", "fastresid", "npde", VARYING_KA, SIMULATED, "-o", tmp_path / "out.parquet"]
    for _ in range(2):
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"FASTRESID_CACHE": str(tmp_path)})
    assert pd.read_parquet(tmp_path / "out.parquet").npde.tolist() == theoph.table["npde"].to_pylist()
