"""What a check reads from its columns, and what it says when there is nothing to say."""

import json

import numpy as np
import oracle
import pandas as pd
import polars as pl
import pytest
from scipy import special, stats
from test_check import CROSSED, POISSON, assert_level, by_name, replicates
from test_invariance import in_small_pieces

import fastresid as fr

GAMMA = oracle.model_of("gamma", 1.1, link="identity")


def arguments(folder, data, model):
    pd.DataFrame(data).to_csv(folder / "records.csv", index=False)
    (folder / "model.json").write_text(json.dumps(model.to_dict()))
    return "check", folder / "records.csv", "--model", folder / "model.json"


def gamma_records(groups, seed=0):
    """Effects that would give a negative mean do not occur."""
    rng, g = np.random.default_rng(seed), np.arange(groups * 100) // 4
    b = stats.truncnorm(-5 / 1.1, np.inf, scale=1.1).rvs(g[-1] + 1, rng)
    return {"rep": g // 25, "g": g, "eta": np.full(len(g), 5.0), "y": rng.gamma(3, (5 + b[g]) / 3)}


@pytest.mark.slow
def test_a_link_that_limits_the_effects_still_finds_outliers(tmp_path, cli):
    data = gamma_records(1)
    data["y"][[10, 50]] = 90
    row = by_name(fr.check(data, GAMMA, draws=99))["outliers"]
    assert (row["target"], row["status"], row["direction"]) == ("loo", "ok", "high") and row["p_value"] < 0.05
    assert {10, 50} <= set(fr.outliers(data, GAMMA)["row"].to_pylist())
    done = cli(*arguments(tmp_path, data, GAMMA), "--draws", 19, "--report", tmp_path / "a.html")
    assert done.status == 0 and "quantile_resid" in done.out and "<img" in (tmp_path / "a.html").read_text()


@pytest.mark.slow
def test_and_holds_its_level():
    assert_level(fr.check(gamma_records(200), GAMMA, by="rep", known=True, draws=39), 200)


@pytest.mark.slow
def test_outliers_that_were_not_counted_are_not_shown_as_none(tmp_path, cli):
    data = oracle.simulated(POISSON, [5] * 10)
    done = cli(
        *arguments(tmp_path, data | {"eta": data["eta"] + 800}, POISSON), "--known", "--report", tmp_path / "a.html"
    )
    assert done.status == 3
    for text in (done.out, (tmp_path / "a.html").read_text()):
        assert "Outliers were not counted (modes did not" in text and "expected by chance" not in text
        assert "No check could be computed" in text
    with pytest.warns(fr.FailedGroupsWarning, match="modes did not"):
        fr.outliers(data | {"eta": data["eta"] + 800}, POISSON, known=True)
    data = data | {"rep": data["g"] // 5, "eta": data["eta"] + 800 * (data["g"] < 5)}
    assert (
        "in the 1 of 2 groups that have a count"
        in cli(*arguments(tmp_path, data, POISSON), "--by", "rep", "--known").out
    )


@pytest.mark.slow
def test_a_run_in_which_every_check_is_skipped_does_not_pass(tmp_path, cli):
    done = cli(*arguments(tmp_path, oracle.simulated(CROSSED, [6] * 12), CROSSED), "--draws", 0, "--only", "trend")
    assert done.status == 3 and "every check was skipped" in done.err and "expected by chance" not in done.out


@pytest.mark.slow
def test_the_direction_follows_the_statistic():
    for model, count in ((POISSON, 100), (CROSSED, 20)):
        table = fr.check(replicates(model, count, [6] * 12, centre=1), model, by="rep", draws=39).to_pandas()
        calm = table.query("p_value > 0.05")
        assert (calm["direction"] == "high").tolist() == (calm["statistic"] > calm["expected"]).tolist()


@pytest.mark.parametrize("place", [0, 3, 19])
def test_a_code_for_missing_among_counts_is_an_outlier(place):
    model = POISSON.replace(order="t")
    data = oracle.simulated(model, [20] * 10)
    data["y"][place] = 99_999_999
    assert by_name(fr.check(data, model, draws=19))["outliers"]["p_value"] < 1e-50
    assert place in fr.outliers(data, model)["row"].to_pylist()


def test_a_name_selects_its_covariates_rows_too():
    data = oracle.simulated(CROSSED, [6] * 12)
    for only, want in [("trend", ["trend", "trend:w"]), ("slope", ["slope:w"]), ("trend:w", ["trend:w"])]:
        assert fr.check(data, POISSON, covariates="w", only=only)["check"].to_pylist() == want
    chosen = fr.check(data, CROSSED, only="cluster_spread", draws=0)["check"].to_pylist()
    assert chosen == ["cluster_spread:g", "cluster_spread:h"]


def test_numbers_beside_an_open_category_are_a_factor():
    data = oracle.simulated(POISSON, [6] * 100)
    parity = np.minimum(data["t"] // 140, 3)  # so that the early batches see only numbers
    options = {"covariates": "c", "only": "trend:c"}
    want = fr.check(data | {"c": np.array(list("abcd"))[parity]}, POISSON, **options).to_pylist()[0]
    data["c"] = np.array(["0", "1", "2", "3+"])[parity]
    for got in (fr.check(data, POISSON, **options), in_small_pieces(lambda: fr.check(data, POISSON, **options))):
        assert got.to_pylist()[0] == pytest.approx(want) and want["expected"] == 3
    doses = np.array(["placebo", "0.5", "1", "2"])[parity]
    assert fr.check(data | {"c": doses}, POISSON, **options)["expected"].to_pylist() == [3]
    with pytest.raises(fr.FastresidError, match="'c' has '1O' in row 0"):
        fr.check(data | {"c": ["1O", *map(str, 10 * parity[1:])]}, POISSON, **options)
    with pytest.raises(fr.FastresidError, match=r"'c' has '<0.1' in row 0.*other values are numbers"):
        fr.check(data | {"c": ["<0.1", *map(str, data["w"][1:])]}, POISSON, **options)


MONTHS = ["11", "12", "1", "2"]
ORDERS = {
    "pandas, text": lambda t: pd.Categorical.from_codes(t, MONTHS, ordered=True),
    "pandas, numbers": lambda t: pd.Categorical.from_codes(t, [11, 12, 1, 2], ordered=True),
    "pd.cut": lambda t: pd.cut(t * 5 + 1, [0, 5, 10, 15, 20]),
    "polars": lambda t: pl.Series(np.array(MONTHS)[t], dtype=pl.Enum(MONTHS)),
    "nanoseconds": lambda t: 1_700_000_000_000_000_000 + t,
    "nanoseconds as text": lambda t: (1_700_000_000_000_000_000 + t).astype(str),
    "dates as text": lambda t: np.array([f"2024-01-01T00:00:00.00000000{k}" for k in t]),
}


@pytest.mark.parametrize("saved", [False, True], ids=["memory", "file"])
@pytest.mark.parametrize("kind", ORDERS)
def test_the_order_is_the_declared_and_exact_one(kind, saved, tmp_path):
    model = oracle.model_of("gaussian", order="t")
    data = oracle.simulated(model, [4] * 20)
    data["t"] = np.tile([2, 0, 3, 1], 20)
    want = fr.residuals(data, model, "sequential", "mean")["sequential_mean"]
    frame = (pl if kind == "polars" else pd).DataFrame(data | {"t": ORDERS[kind](data["t"])})
    if saved and kind in ("pandas, numbers", "pd.cut"):  # Parquet keeps the order of text categories only
        frame.to_feather(tmp_path / "a")
    elif saved:
        (frame.write_parquet if kind == "polars" else frame.to_parquet)(tmp_path / "a")
    assert fr.residuals(tmp_path / "a" if saved else frame, model, "sequential", "mean")["sequential_mean"] == want


@pytest.mark.slow
def test_the_report_opens_with_the_findings_and_marks_their_rows(tmp_path, cli):
    data = oracle.simulated(oracle.model_of("nbinom2", theta=3), [6] * 40, centre=1.5)
    data |= {"<b>": np.where(data["h"] < 3, "<i>", "$b$")}
    done = cli(*arguments(tmp_path, data, POISSON), "--covariate", "w,<b>", "--report", tmp_path / "a.html")
    page, lead = (tmp_path / "a.html").read_text(), next(x for x in done.out.splitlines() if x.startswith("Lead"))
    assert lead.startswith("Lead: dispersion is high") and "Try nbinom2" in lead and "one covariate" in done.out
    assert page.index("240 records in 40 clusters of g") < page.index("Lead: dispersion") < page.index("<table")
    assert page.count('<tr class="flagged">') == done.out.count("Lead: ") + 1  # and the overall row
    assert page.count("<img") == 5 and "<i>" not in page and "trend:&lt;b&gt;" in page


@pytest.mark.slow
def test_a_report_sees_each_record_once_where_groups_span_batches(tmp_path):
    frame, options = replicates(POISSON, 2, [20] * 30), {"by": "rep", "draws": 19}
    fr.check(frame, POISSON, report=tmp_path / "a.html", **options)
    in_small_pieces(lambda: fr.check(frame, POISSON, report=tmp_path / "b.html", **options))
    for name in ("a.html", "b.html"):
        page = (tmp_path / name).read_text()
        assert "1,200 records in 60 clusters of g" in page and page.count("<img") == 5


def test_the_smooth_and_the_boxes_follow_the_residuals():
    rng = np.random.default_rng(0)
    x, arm = rng.uniform(-2, 2, 4000), np.arange(4000) % 2
    z = np.sin(x) + rng.normal(size=4000) * (1 + arm)
    table = {"sequential_quantile_resid": z, "x": x, "arm": np.array(["b", "a"])[arm]}
    curve, levels = fr.plot(table, "quantiles", x=["x", "arm"]).axes
    at, height = next(line for line in curve.lines if line.get_gid() == "trend").get_data()
    assert np.abs(height - np.sin(at)).max() < 0.25 and any(c.get_gid() == "band" for c in curve.collections)
    assert [label.get_text() for label in levels.get_xticklabels()] == ["a", "b"]
    heights = {round(box.get_center()[0]): box.get_height() for box in levels.patches}
    assert heights == pytest.approx({1: stats.iqr(z[arm == 1]), 2: stats.iqr(z[arm == 0])})


def test_tied_means_share_a_bin():
    model, rng = oracle.model_of("binomial", 4.0, trials=None, order="t"), np.random.default_rng(0)
    g, t = np.divmod(np.arange(8000), 4)
    data = {"g": g, "t": t, "eta": -0.4 * t}
    data["y"] = rng.random(8000) < special.expit(data["eta"] + rng.normal(0, 4, 2000)[g])
    band, points = fr.plot(data, "binned", model=model).axes[0].collections
    x, y = points.get_offsets().T
    assert np.sum(np.abs(x - 0.5) < 1e-3) == 1  # every first visit
    edge = band.get_paths()[0].vertices
    half = np.array([np.abs(edge[edge[:, 0] == place, 1]).max() for place in x])
    assert np.all(np.abs(y) < 1.7 * half)
