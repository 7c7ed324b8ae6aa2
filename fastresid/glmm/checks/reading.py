"""What a flagged check may mean, and the cautions that go with every result."""

import pyarrow as pa
import pyarrow.compute as pc

from fastresid.glmm.checks.evidence import LEVEL
from fastresid.glmm.checks.outliers import OUTLIER
from fastresid.io.values.labels import describe
from fastresid.io.values.partition import Partition

_CAUSES = {
    ("dispersion", "high"): "overdispersion, a missing covariate or random effect, or excess zeros",
    ("dispersion", "low"): "underdispersion, or repeated records",
    ("uniformity", "high"): "the wrong family or link",
    ("zeros", "high"): "zero inflation, or overdispersion",
    ("zeros", "low"): "zeros left out of the data, or underdispersion",
    ("outliers", "high"): "errors in the data, or tails heavier than the family's",
    ("trend", "high"): "a missing term or curve, or the wrong link",
    ("slope", "high"): "a missing random slope, or overdispersion",
    ("serial", "high"): "correlation in time, or a missing trend or slope in time",
    ("serial", "low"): "outcomes that alternate or compensate",
    ("cluster_spread", "high"): "too small an sd, or a missing cluster-level covariate",
    ("cluster_spread", "low"): "too large an sd, or random effects that are not normal",
    ("cluster_extremes", "high"): "an outlying cluster, or random effects with heavy tails",
}
CAUTIONS = (
    "Estimates are treated as known: their uncertainty is not carried into the p-values.",
    "A small p-value is a lead, not a verdict. Biased estimates, such as Laplace's on sparse data, can cause any of "
    f"them, and chance alone flags up to {LEVEL:.0%} of checks.",
    "A check that raises no flag is not proof of fit. References allow for fitting, so a p-value can be exactly 1.",
)


def leads(table: pa.Table) -> list[str]:
    """A line for each check and direction that some group flags."""
    rows = table.select(["check", "direction", "p_value"]).drop_null()
    tested = dict(zip(*rows.group_by("check").aggregate([([], "count_all")]).to_pydict().values(), strict=True))
    flagged = rows.filter(rows["p_value"].to_numpy() <= LEVEL)
    lines = [] if len(rows) else ["No check could be computed, so nothing here speaks for the model."]
    for row in flagged.group_by(["check", "direction"], use_threads=False).aggregate([([], "count_all")]).to_pylist():
        name, direction = row["check"], row["direction"]
        share = f" in {row['count_all']:,} of {tested[name]:,} groups" if tested[name] > 1 else ""
        causes = _CAUSES[name.split(":")[0], direction]
        lines.append(f"Lead: {name} is {direction}{share}. Possible causes: {causes}; or biased estimates.")
    return lines


def outlier_note(table: pa.Table, listed: int) -> str:
    """Words to go above a list of so many outliers. Only the groups whose outliers were counted have a say."""
    asked = table.filter(pc.equal(table["check"], "outliers"))
    rows = asked.filter(asked["statistic"].is_valid())
    if not len(rows):
        heading = f"The most extreme records, with quantile residuals beyond {OUTLIER:.2f}:" if listed else ""
        return f"Outliers were not counted ({asked['status'][0]}). {heading}".strip() if len(asked) else heading
    found, expected = (pc.sum(rows[name]).as_py() for name in ("statistic", "expected"))
    among = f", in the {len(rows):,} of {len(asked):,} groups that have a count" if len(rows) < len(asked) else ""
    shown = "." if not listed else ":" if listed >= found else f". The {listed} most extreme:"
    chance = f"{expected:,.{0 if expected > 99 else 2}f} expected by chance"
    return f"Records with a quantile residual beyond {OUTLIER:.2f}{among}: {found:,.0f}, against {chance}{shown}"


def untested(table: pa.Table, by: list[str]) -> dict[str, str]:
    """The groups in which no check has a p-value, each with the first reason."""
    groups = Partition.of([table[name] for name in by], len(table))
    rows = groups.first[groups.sum(table["p_value"].is_valid().to_numpy()) == 0].tolist()
    statuses = (table["status"][row].as_py() for row in rows)
    return {
        describe(table.select(by), row): status.replace("skipped: ", "every check was skipped: ", 1)
        for row, status in zip(rows, statuses, strict=True)
    }
