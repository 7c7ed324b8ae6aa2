"""Limits and points are read back from the figures."""

import io
import re

import matplotlib
import numpy as np
import pytest
from nlme_tables import COMMON_KA, ROOT, VARYING_KA, fit, refused
from pytest import approx

import fastresid as fr


def drawn(panel, gid):
    (artist,) = (child for child in panel.get_children() if child.get_gid() == gid)
    return np.asarray(artist.get_offsets() if hasattr(artist, "get_offsets") else artist.get_xydata()).tolist()


def shared(panels):
    """The limits of panels that all have the same."""
    (limits,) = {(panel.get_xlim(), panel.get_ylim()) for panel in panels}
    return limits


@pytest.fixture(scope="module")
def pair():
    columns = {"ID": ["b", "b", "a"], "WT": [70, 70, 50], "SEX": ["f", "f", "m"]}
    tables = {"near": fit([4, 7, 5], [3, 8, 5], **columns), "far": fit([4, 7, 5], [44, 6, 3], **columns)}
    return fr.compare(tables, "population", units="mg/L", time_units="h")


@pytest.mark.parametrize(
    ("x", "near", "far"),
    [
        (None, [1, 2, 3], [1, 2, 3]),
        ("prediction", [3, 8, 5], [44, 6, 3]),
        ("wt", [70, 70, 50], [70, 70, 50]),
        ("SEX", [1, 1, 2], [1, 1, 2]),
    ],
)
def test_residuals_share_limits_that_hold_every_point(pair, x, near, far):
    left, right = pair.plot("residuals", x=x).axes
    assert np.transpose(drawn(left, "records")).tolist() == [near, [1, -1, 0]]
    assert np.transpose(drawn(right, "records")).tolist() == [far, [-40, 1, 2]]
    (low, high), (bottom, top) = shared([left, right])
    assert low < min(near + far) and high > max(near + far) and bottom == -top < -40
    assert [y for _, y in drawn(left, "zero")] == [0, 0]
    assert (left.get_title(), left.get_ylabel()) == ("near: population", "Observed - predicted (mg/L)")


def test_records_without_the_covariate_are_counted():
    (panel,) = fr.plot(fit([1, 2, 3, 4], [0] * 4, WT=[50, np.inf, None, 70]), "residuals", x="WT").axes
    assert (drawn(panel, "records"), panel.get_xlabel()) == ([[50, 1], [70, 4]], "WT (2 records have none)")


def test_the_trend_follows_the_means():
    time = np.linspace(0, 10, 400)
    figure = fr.plot(fit(2 * time + np.resize([1, -1], 400), time, TIME=time), "residuals")
    x, y = np.transpose(drawn(figure.axes[0], "trend"))
    assert len(x) > 5 and y == approx(x, abs=0.05)


def test_observed_has_equal_axes_and_the_identity(pair):
    panels = pair.plot("observed").axes
    xlim, ylim = shared(panels)
    assert xlim == ylim and xlim[0] < 3 and xlim[1] > 44 and panels[1].get_aspect() == 1
    assert drawn(panels[1], "records") == [[44, 4], [6, 7], [3, 5]]
    assert drawn(panels[0], "identity") == [[xlim[0]] * 2, [xlim[1]] * 2]


def test_clusters_keep_one_order(pair):
    panels = pair.plot("clusters").axes
    shared(panels)
    assert [label.get_text() for label in panels[1].get_xticklabels()] == ["b", "a"]
    assert drawn(panels[1], "trend") == [[1, -19.5], [2, 2]]


def test_individual_fits():
    result = fr.compare([COMMON_KA, VARYING_KA], "individual")
    figure = result.plot("individuals", subjects=3)
    models, subjects = zip(*(panel.get_title().split("\nsubject ") for panel in figure.axes), strict=True)
    assert models == ("common_ka",) * 3 + ("varying_ka",) * 3 and subjects[:3] == subjects[3:]
    pooled = (result.subjects.to_pandas().set_index("subject").rmse ** 2).groupby(level=0).sum()
    assert (int(subjects[0]), int(subjects[2])) == (pooled.idxmin(), pooled.idxmax())
    assert "3 of 12 subjects, evenly spaced" in figure.legends[0].get_title().get_text()
    shared(figure.axes)
    free = result.plot("individuals", subjects=[9, "1"], free_y=True)
    assert [panel.get_title().split()[-1] for panel in free.axes] == ["9", "1", "9", "1"]
    assert "not comparable" in free.get_suptitle() and free.axes[0].get_ylim() != free.axes[1].get_ylim()


def test_profiles_pass_through_prediction_rows_of_their_own_endpoint():
    table = fit([0, 4, 0, 0, 2, 50], [0, 3, 9, 77, 1, 60], EVID=[1, 0, 2, 2, 0, 0], DVID=[1, 1, 1, 2, 1, 2])
    (panel,) = fr.plot(table, "individuals", endpoint=1).axes
    assert drawn(panel, "population") == [[2, 3], [3, 9], [5, 1]]
    assert drawn(panel, "records") == [[2, 4], [5, 2]]
    with refused("never pooled.*1, 2"):
        fr.plot(table, "individuals")


def test_normalised_residuals_sit_under_raw_ones():
    table = fit([5, 6], [0, 0], IPRED=[4, 8])
    panels = fr.compare([fr.Candidate(table, additive=0.5), table], "individual").plot("normalised").axes
    assert (drawn(panels[0], "records"), drawn(panels[2], "records")) == ([[1, 1], [2, -2]], [[1, 2], [2, -4]])
    assert [panel.get_title() for panel in panels[2:]] == ["(y - f) / 0.5", "none declared or imported"]


def test_a_density_counts_every_record_and_shows_the_outlier():
    random = np.random.default_rng(0)
    time, outcome = random.random(300_000), random.normal(size=300_000)
    outcome[-5] = 60
    table = {"TIME": time, "DV": outcome, "PRED": np.zeros(300_000)}
    panel = fr.plot(table, "residuals").axes[0]
    points = drawn(panel, "records")
    assert [time[-5], 60] in points and len(points) < 2000
    assert panel.images[0].get_array().sum() + len(points) == 300_000
    (panel,) = fr.plot(table | {"ID": np.ones(300_000)}, "individuals").axes
    assert [time[-5], 60] in drawn(panel, "records") and "of 300,000 records" in panel.get_title()


@pytest.mark.parametrize("name", ["residuals", "observed", "clusters", "individuals", "normalised"])
def test_a_glmm_gets_the_same_displays(name):
    table = fr.residuals(ROOT / "data/cbpp/records.csv", ROOT / "data/cbpp/model.toml", ["typical", "marginal"])
    panel = fr.plot(table, name, target="marginal").axes[0]
    y = [y for _, y in drawn(panel, "records")]
    proportions = table["incidence"].to_numpy() / table["size"].to_numpy()
    expected = proportions if name in ("observed", "individuals") else table["marginal_response_resid"].to_numpy()
    assert set(np.round(y, 9)) <= set(np.round(expected, 9)) and len(y) >= (1 if name == "individuals" else 56)
    assert "proportion" in panel.get_ylabel()


def test_unknown_names_are_refused(pair):
    with refused("Did you mean 'residuals'"):
        fr.plot(COMMON_KA, "residual")
    with refused("no option 'ylim'"):
        pair.plot("residuals", ylim=(0, 1))
    with refused("No candidate has normalised"):
        pair.plot("normalised")


def test_labels_stay_text_and_settings_stay_put():
    before, odd = dict(matplotlib.rcParams), r"$\nope{$"
    result = fr.compare({odd: fit([1], [2], ID=[odd]), "b": fit([1], [1], ID=[odd])}, "population", units=odd)
    figure = result.plot("clusters")
    figure.savefig(io.BytesIO(), dpi=30)  # would raise if the label were parsed
    assert figure.axes[0].get_title() == f"{odd}: population"
    assert dict(matplotlib.rcParams) == before


def test_the_report_is_self_contained_and_escaped(tmp_path):
    odd = "<script>x</script>"
    table = fit([1, 2], [2, 4], ID=[odd, "b"], **{"<i>_": [odd, odd]})
    fr.compare({odd: table, "b": table}, "population", stratify="<i>_").report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "<script" not in page and "<i>" not in page and "&lt;script&gt;" in page
    assert re.findall("<dt>(.*?)</dt>", page) == ["Records", "Subjects", "Scale", "Target", "Residual", "Limits"]
    assert page.index("<dl>") < page.index("<table>") < page.index("<img")
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 5
