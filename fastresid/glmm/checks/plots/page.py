"""The report of `check`: what was checked, the findings in plain words, and then the table and figures."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow.compute as pc
from matplotlib.figure import Figure

from fastresid.engine.binding.batch import OK
from fastresid.glmm.checks import reading
from fastresid.glmm.checks.check import Checked, Checker
from fastresid.glmm.checks.faults.base import LEVEL
from fastresid.glmm.checks.plots import figures
from fastresid.glmm.checks.plots.displays import Displays, Gatherer
from fastresid.model.glmm import GLMM
from fastresid.report.page import write_report

_EFFECTS = (
    "An effect is a ratio for dispersion, variance, zeros and outliers; a correlation for serial and spatial; an sd of "
    "the predictor for trend and slope; a share that is out of place for uniformity and effects; and a distance in "
    "standard deviations for cluster_extremes and estimates."
)
_SHOWN = ("check", "p_value", "lead", "direction", "effect", "statistic", "expected", "detail")


def _figures(found: Displays) -> Iterator[tuple[str, Figure]]:
    if not len(found.columns.get("quantile", ())):
        return
    kinds = {key[0] for key in found.tallies}
    yield "Under the model the points follow the band. It is pointwise, so a few may leave it.", figures.qq(found)
    yield "Under the model the curves' bands hold zero, and the boxes are alike.", figures.quantiles(found)
    if "response" in found.columns:
        yield "Under the model each share lies near the diagonal, within the band.", figures.calibration(found)
    if "counts" in found.tallies:
        yield "A bar that ends below zero is a count that is seen too often.", figures.rootogram(found)
    if "effects" in kinds:
        yield "Estimated effects are shrunken, so the band need not be straight.", figures.effects(found)
    if "clusters" in kinds:
        yield "Sorted cluster means, and where those of simulated clusters fall.", figures.cluster_means(found)


def _formula(model: GLMM) -> str:
    terms = [model.fixed] if isinstance(model.fixed, str) else model.terms
    terms = terms + [f"offset({model.offset})"] * bool(model.offset)
    for effect in model.random:
        bar = "||" if len(effect.terms) > 1 and not effect.correlation else "|"
        terms.append(f"({' + '.join(effect.terms)} {bar} {effect.cluster})")
    outcome = f"{model.outcome} of {model.trials}" if model.trials else model.outcome
    return f"{outcome} ~ {' + '.join(terms) or 0}"


def _facts(checker: Checker, checked: Checked, found: Displays) -> dict[str, str]:
    job, table = checker.job, checked.table
    clusters = [f"{count:,} clusters of {name}" for name, count in found.clusters.items()]
    size = f"{checked.records:,} records" + (f" in {' and '.join(clusters)}" if clusters else "")
    size += f"; {checked.missing:,} more lack a value" if checked.missing else ""
    facts = {"Model": _formula(job.model), "Family": f"{job.family!r}, with the {job.link} link", "Data": size}
    if job.by:
        groups, empty = len(table) // len(checker.targets), len(reading.untested(table, job.by))
        facts["Groups"] = f"{groups:,} by {', '.join(job.by)}, of which {groups - empty:,} have results"
        facts["Groups"] += "; the figures pool them"
    return facts | {"Basis": reading.basis(job.model, known=checker.known)}


def checked_with_page(checker: Checker) -> tuple[Checked, Callable[[Path], None]]:
    """The checks, and a function that writes their page. Its figures come from the same pass over the records."""
    gatherer = Gatherer(checker.job, checker.covariates)
    checked = checker.run(gatherer)

    def write(path: Path) -> None:
        job, table, found = checker.job, checked.table, gatherer.displays()
        has_result = pc.equal(table["status"], OK)
        shown, others = table.filter(has_result).select([*job.by, *_SHOWN]), table.filter(pc.invert(has_result))
        tables = {"Checks": shown, "The most extreme records": checked.outliers}
        tables["Checks without a result"] = others.select([*job.by, "check", "status"])
        draws = "" if checker.draws is None else f", with {checker.draws:,} draws"
        notes = [
            *reading.CAUTIONS,
            _EFFECTS,
            reading.outlier_note(table, 0),
            f"The simulations used seed {job.seed}{draws}.",
        ]
        write_report(
            path,
            "Checks of a fitted model",
            _facts(checker, checked, found),
            tables,
            filter(None, notes),
            _figures(found),
            facts_heading="What was checked",
            findings=reading.findings(table, job.model),
            flagged={"Checks": shown["p_value"].to_numpy() <= LEVEL},
        )

    return checked, write
