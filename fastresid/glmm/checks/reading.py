"""What the flagged checks may mean: which lead comes first, how large it is, and what to try."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import special

from fastresid.glmm.checks.faults.base import LEVEL, Test, Verdict
from fastresid.glmm.checks.faults.outliers import OUTLIER
from fastresid.io.values.labels import describe
from fastresid.io.values.partition import Partition
from fastresid.model.glmm import GLMM


class _Lead(NamedTuple):
    """In the texts, {x} is the covariate or the grouping factor, {effect} the effect and {detail} the detail."""

    size: str
    high: str  # what to try
    low: str = ""


_LEADS = {
    "dispersion": _Lead(
        "the variance is {effect:.3g} times the model's",
        "{wider}, or a random effect for each record",
        "genpois or another family that allows less spread, and look for repeated records",
    ),
    "uniformity": _Lead("about {effect:.1%} of the outcomes are out of place", "another family or link"),
    "zeros": _Lead(
        "there are {effect:.3g} times as many zeros as the model expects",
        "zero inflation or a hurdle",
        "a truncated or hurdle family, and ask whether zeros were left out",
    ),
    "outliers": _Lead(
        "there are {effect:.3g} times as many extreme records as expected, or one is gross",
        "a look at the listed records, or a family with heavier tails",
    ),
    "trend": _Lead(
        "a curve would move the predictor by about {effect:.2g}",
        "a curve or an interaction among the terms, or another link",
    ),
    "trend:": _Lead("it would move the predictor by about {effect:.2g}", "{x} as a term, or a curve in it"),
    "slope:": _Lead("the effect of {x} may vary {detail}, with an sd of about {effect:.2g}", "a random slope for {x}"),
    "serial": _Lead(
        "neighbours in time have a correlation of {effect:.2g}",
        "a slope or an ar1 effect in time",
        "the last outcome as a term, since outcomes may compensate for each other",
    ),
    "spatial": _Lead(
        "near sites have a correlation of {effect:.2g}", "a smooth in the coordinates, or an effect for regions"
    ),
    "variance": _Lead(
        "against the model's, the variance is {effect:.3g} times as large at high means as at low ones",
        "a family whose variance grows faster with the mean",
        "a family whose variance grows more slowly with the mean",
    ),
    "variance:": _Lead(
        "the variance differs {effect:.3g}-fold with {x}", "a dispersion model in {x}", "a dispersion model in {x}"
    ),
    "effects": _Lead(
        "about {effect:.1%} of the clusters are out of place",
        "a covariate that tells the clusters apart, or another link",
    ),
    "cluster_spread": _Lead("the sd may be {effect:+.2g} from the one given", "a larger sd", "a smaller sd"),
    "cluster_extremes": _Lead(
        "a cluster lies {effect:.3g} standard deviations out ({detail})", "a look at that cluster, and a fit without it"
    ),
}
_WIDER = {"poisson": "nbinom2", "truncated_poisson": "truncated_nbinom2", "binomial": "betabinomial"}
# Many faults show in these. Their evidence is discounted, so that a check for one fault comes first if it is as strong.
_VAGUE = {"uniformity": 0.7, "variance": 0.8, "outliers": 0.5, "cluster_extremes": 0.8}
_NEAR = 0.5  # standard errors: estimates that lie nearer to the exact fit are not worth a word
CAUTIONS = (
    f"A lead is a reason to look, and does not tell the cause. One fault often raises several, and chance alone flags "
    f"{LEVEL:.0%} of checks, which the overall p-value allows for.",
    "No flag is no proof of fit. On many records a slight fault is flagged too, so read its effect.",
)


def _evidence(name: str, verdict: Verdict, tests: dict[str, Test]) -> float:
    """About what the fault's own parameters would add to the log-likelihood, less their cost."""
    test, trend = tests.get(name), tests.get("trend:" + name.partition(":")[2])
    if test is None or name.startswith("effects"):  # one outlying cluster makes much of that statistic
        square, df = special.ndtri(max(verdict.p_value, 1e-300) / 2) ** 2, 1.0
    elif verdict.echo and trend:  # a slope that all clusters share makes each cluster's look large
        square, df = max(test.statistic - verdict.echo * trend.statistic, 0.0) ** 2, 1.0
    else:
        square, df = (test.statistic**2, 1) if test.signed else (test.statistic, test.expected)
    return float((square - df - df * np.log(max(square / df, 1.0))) * _VAGUE.get(name.partition(":")[0], 1.0))


def ranked(verdicts: dict[str, Verdict], tests: dict[str, Test]) -> dict[str, Verdict]:
    """With the flagged ones numbered, from the strongest."""
    flagged = [name for name, verdict in verdicts.items() if verdict.p_value <= LEVEL]
    flagged.sort(key=lambda name: -round(_evidence(name, verdicts[name], tests), 4))
    return verdicts | {name: verdicts[name]._replace(lead=k) for k, name in enumerate(flagged, 1)}


def _worded(row: dict[str, Any], model: GLMM) -> tuple[str, str]:
    """How large a flagged check's departure is, and what to try."""
    stem, colon, x = row["check"].partition(":")
    lead = _LEADS.get(stem + colon) or _LEADS[stem]
    fields = {"x": x, "effect": row["effect"], "detail": row["detail"] or "unnamed"}
    fields["wider"] = _WIDER.get(model.family, "a larger dispersion")
    size = "its size could not be told" if row["effect"] is None else lead.size.format(**fields)
    return size, (lead.low if row["direction"] == "low" else lead.high).format(**fields)


def _quoted(p_value: float) -> str:
    """Smaller ones lie beyond the simulations, and only their size can be trusted."""
    return f"p = {p_value:.2g}" if p_value >= 1e-4 else "p < 0.0001"


def _of_one(rows: list[dict[str, Any]], model: GLMM) -> list[str]:
    lines, by_name = [], {row["check"]: row for row in rows}
    flagged = sorted((row for row in rows if row["lead"]), key=lambda row: row["lead"])
    if (p := by_name.get("overall", {}).get("p_value")) is not None:
        found = "evidence against" if p <= LEVEL else "no clear evidence against"
        chance = " The leads below may be chance." if flagged and p > LEVEL else ""
        lines.append(f"Taken together, the checks give {found} the model ({_quoted(p)}).{chance}")
    for row in flagged:
        size, remedy = _worded(row, model)
        lines.append(f"Lead: {row['check']} is {row['direction']} ({_quoted(row['p_value'])}): {size}. Try {remedy}.")
    distance, detail = (by_name.get("estimates", {}).get(key) for key in ("statistic", "detail"))
    if distance is not None and (distance > _NEAR or "no standard error" in str(detail)):
        lines.append(f"The estimates lie up to {distance:.2g} standard errors from the exact fit: {detail}.")
    return lines


def _of_groups(table: pa.Table, model: GLMM) -> list[str]:
    """Leads that come first in most groups come first."""
    tested = dict(zip(*table.group_by("check").aggregate([("p_value", "count")]).to_pydict().values(), strict=True))
    flagged = table.filter(pc.less_equal(table["p_value"], LEVEL))
    flagged = flagged.append_column("first", pc.equal(flagged["lead"], 1))
    counts = flagged.group_by(["check", "direction"], use_threads=False).aggregate(
        [("first", "sum"), ([], "count_all")]
    )
    lines = []
    for row in sorted(counts.to_pylist(), key=lambda row: (row["check"] != "overall", -(row["first_sum"] or 0))):
        share = f"in {row['count_all']:,} of {tested[row['check']]:,} groups"
        if row["check"] == "overall":
            lines.append(f"Taken together, the checks give evidence against the model {share}.")
        else:
            remedy = _worded(row | {"effect": None, "detail": None}, model)[1]
            lines.append(
                f"Lead: {row['check']} is {row['direction']} {share}, and first in {row['first_sum']:,}. Try {remedy}."
            )
    return lines


def findings(table: pa.Table, model: GLMM) -> list[str]:
    """In plain words: the verdict on the whole, and then the leads from the strongest."""
    if table["p_value"].null_count == len(table):
        return ["No check could be computed, so nothing here speaks for the model."]
    return _of_one(table.to_pylist(), model) if len(table["check"].unique()) == len(table) else _of_groups(table, model)


def basis(model: GLMM, *, known: bool) -> str:
    """What the model was judged at."""
    if known:
        return "The parameters are taken as known, and are tested as given."
    words = "The model is judged at its maximum-likelihood fit, and the p-values allow for the estimation."
    if isinstance(model.fixed, str):
        words += (
            f" It has no terms of its own, so the column {model.fixed} stands as one covariate beside an intercept."
        )
    return words


def outlier_note(table: pa.Table, listed: int) -> str:
    """Words to go above a list of so many outliers. Only the groups whose outliers were counted have a say."""
    asked = table.filter(pc.equal(table["check"], "outliers"))
    rows = asked.filter(asked["statistic"].is_valid())
    if not len(rows):
        heading = f"The most extreme records, with quantile residuals beyond {OUTLIER:.2f}:" if listed else ""
        return f"Outliers were not counted ({asked['status'][0]}). {heading}".strip() if len(asked) else heading
    found, expected = (pc.sum(rows[name]).as_py() for name in ("statistic", "expected"))
    among = f", in the {len(rows):,} of {len(asked):,} groups that have a count" if len(rows) < len(asked) else ""
    count = f"{found:,.0f}" if found > 99 or found == round(found) else f"{found:.1f}, counting discrete ones in part"
    chance = f"{expected:,.{0 if expected > 99 else 2}f} expected by chance"
    shown = " The most extreme:" if listed else ""
    return f"Records with a quantile residual beyond {OUTLIER:.2f}{among}: {count}, against {chance}.{shown}"


def untested(table: pa.Table, by: list[str]) -> dict[str, str]:
    """The groups in which no check has a p-value, each with the first reason."""
    groups = Partition.of([table[name] for name in by], len(table))
    rows = groups.first[groups.sum(table["p_value"].is_valid().to_numpy()) == 0].tolist()
    statuses = (table["status"][row].as_py() for row in rows)
    return {
        describe(table.select(by), row): status.replace("skipped: ", "every check was skipped: ", 1)
        for row, status in zip(rows, statuses, strict=True)
    }
