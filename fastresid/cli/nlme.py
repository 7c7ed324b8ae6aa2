"""The commands that take tables of predictions or simulations."""

from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fastresid.cli import options as o
from fastresid.cli.declarations import declare, number, number_or_name
from fastresid.cli.terminal import print_notes, print_table, say
from fastresid.errors import FastresidError, choose
from fastresid.settings import Settings

if TYPE_CHECKING:
    import pyarrow as pa

    from fastresid.predictions.compare import Comparison

_TABLES = ("summary", "differences", "subjects", "strata", "normalised", "records", "dropped", "left_out")


def _many(metavar: str, words: str) -> Any:
    return Option(metavar=metavar, help=words, show_default=False)


Observed = Annotated[str, Argument(help="The table of observations.", show_default=False)]
Key = Annotated[list[str] | None, _many("COLUMN", "Columns that identify a record, in place of ID, TIME and endpoint.")]
Stratify = Annotated[list[str] | None, _many("COLUMN", "Columns whose combinations are also shown apart.")]
Column = Annotated[
    list[str] | None,
    _many(
        "[NAME:]ROLE=COLUMN",
        "The column of subject, time, observed, trials, endpoint, replicate or a target. "
        "endpoint=none says that there is one endpoint, dose=none that no row is a dose, "
        "and merged=none that each long ID is one subject.",
    ),
]
Labels = Annotated[list[str] | None, _many("[NAME:]A,B,...", "All column names of a NONMEM table that has none.")]
Logged = Annotated[list[str] | None, _many("NAME", "Tables whose outcomes and predictions are natural logs already.")]
Censored = Annotated[
    str | None, _many("COLUMN[=VALUE]", "What marks censored records, besides CENS, BLQ, BQL and censored.")
]
Lloq = Annotated[str | None, _many("NUMBER|COLUMN", "Outcomes below this limit are censored.")]
Units = Annotated[str | None, _many("TEXT", "Units of the outcome, for the labels.")]
TimeUnits = Annotated[str | None, _many("TEXT", "Units of time, for the labels.")]


def _prepare(tables: Mapping[str, Any], output: Path | None, report: Path | None) -> None:
    o.check_outputs([place for table in tables.values() for place in (table.data, table.estimates)], output, report)


def _show(
    facts: Mapping[str, str], tables: Mapping[str, "pa.Table"], notes: Iterable[str], *, quiet: bool = False
) -> None:
    """With `quiet` the main result went to a file, and the notes are messages."""
    print_notes(f"{name}: {fact}" for name, fact in facts.items() if not quiet)
    for heading, table in tables.items():
        if len(table):
            print_notes(["", heading])
            print_table(table)
    if quiet:
        for note in notes:
            say(f"note: {note}")
    else:
        print_notes(["", *notes])


def compare(
    tables: Annotated[list[str], Argument(metavar="[NAME=]TABLE...", help="Two or more tables of predictions.")],
    target: Annotated[list[str], _many("T", "population or individual; for a GLMM conditional, typical or marginal.")],
    match: Annotated[str, Option(metavar="exact|common", help="Refuse differing records, or intersect.")] = "exact",
    scale: Annotated[str, Option(metavar="linear|log", help="The one scale of all residuals.")] = "linear",
    key: Key = None,
    stratify: Stratify = None,
    output: o.Output = None,
    table: Annotated[str, Option(metavar="NAME", help=f"What to print or write: {', '.join(_TABLES)}.")] = "summary",
    report: o.Report = None,
    censored: Censored = None,
    lloq: Lloq = None,
    logged: Logged = None,
    error: Annotated[
        list[str] | None,
        _many(
            "[NAME:]PART=VALUE,...",
            "An error model: additive=SD, proportional=SD, combine=sum|variance, estimates=EXT.",
        ),
    ] = None,
    column: Column = None,
    labels: Labels = None,
    covariate: Annotated[list[str] | None, _many("COLUMN", "In the report, also draw residuals against these.")] = None,
    subjects: Annotated[list[str] | None, _many("ID", "In the report, draw these subjects' fits.")] = None,
    free_y: Annotated[bool, Option("--free-y", help="In the report, give each individual fit its own range.")] = False,
    units: Units = None,
    time_units: TimeUnits = None,
    threads: o.Threads = None,
    encoding: o.Encoding = None,
) -> None:
    """Compare fits on the same records, scale and target."""
    o.own_process(Settings(threads=threads))
    from fastresid.io.write import write_both
    from fastresid.predictions.compare import compare

    candidates = declare(tables, columns=column, labels=labels, logged=o.listed(logged), errors=error)
    choose("table", table, _TABLES)
    _prepare(candidates, output, report)
    if not report and (covariate or subjects or free_y):
        raise FastresidError("--covariate, --subjects and --free-y shape the report. Add --report FILE.html.")
    shared = _shared(key, censored=censored, lloq=lloq, units=units, time_units=time_units, encoding=encoding)
    result = compare(candidates, o.listed(target), match=match, scale=scale, stratify=o.listed(stratify), **shared)
    if not (chosen := getattr(result, table)).num_columns:
        raise FastresidError(f"This comparison has no {table} table. It needs --stratify, an ID column or --error.")
    drawing = {"free_y": free_y} | ({"subjects": o.listed(subjects)} if subjects else {})
    shown = result.shown()  # before anything is written, since a table may yet be refused
    write_both(output, chosen, report, lambda path: result.report(path, o.listed(covariate), **drawing))
    if output:  # what was dropped is never hidden
        _show({}, {words: t for words, t in shown.items() if t is result.dropped}, result.notes, quiet=True)
    else:
        _show(result.facts, shown if table == "summary" else {table.capitalize(): chosen}, result.notes)


def _shared(
    key: list[str] | None,
    *,
    censored: str | None,
    lloq: str | None,
    units: str | None,
    time_units: str | None,
    encoding: str | None,
) -> dict[str, Any]:
    limit = None if lloq is None else number_or_name(lloq)
    return dict(key=o.listed(key), censored=censored, lloq=limit, units=units, time_units=time_units, encoding=encoding)


def npde(
    observed: Observed,
    simulated: Annotated[str, Argument(help="Replicates of the observed rows.", show_default=False)],
    output: o.Output = None,
    report: o.Report = None,
    key: Key = None,
    censored: Censored = None,
    lloq: Lloq = None,
    seed: o.Seed = 0,
    logged: Logged = None,
    column: Column = None,
    labels: Labels = None,
    units: Units = None,
    time_units: TimeUnits = None,
    device: o.Device = "auto",
    threads: o.Threads = None,
    encoding: o.Encoding = None,
) -> None:
    """Normalised prediction distribution errors, from simulations.

    For --column, --labels and --logged, the tables are called observed and simulated.
    """
    o.own_process(Settings(device, threads))
    tables = declare(
        [f"observed={observed}", f"simulated={simulated}"], columns=column, labels=labels, logged=o.listed(logged)
    )
    _prepare(tables, output, report)
    from fastresid.io.write import write_both
    from fastresid.predictions.npde import npde

    shared = _shared(key, censored=censored, lloq=lloq, units=units, time_units=time_units, encoding=encoding)
    result = npde(*tables.values(), seed=seed, device=device, threads=threads, **shared)
    write_both(output, result.table, report, result.report)
    shown = ({} if output else {"Observations": result.table}) | {"Tests of the NPDE": result.tests}
    _show(result.facts, shown, result.notes, quiet=bool(output))


def vpc(
    observed: Observed,
    simulated: Annotated[
        list[str], Argument(metavar="[NAME=]SIMULATED...", help="Replicates of the observed rows, for each candidate.")
    ],
    stratify: Stratify = None,
    bins: Annotated[str | None, _many("N|EDGE,EDGE,...", "The number of bins, or their edges.")] = None,
    x: Annotated[str | None, Option("--x", metavar="COLUMN", help="The column to bin, in place of time.")] = None,
    percentiles: Annotated[str, Option(metavar="P,...", help="The percentiles to check.")] = "5,50,95",
    interval: Annotated[float, Option(metavar="SHARE", help="The share of replicates that a band covers.")] = 0.9,
    prediction_corrected: Annotated[
        bool, Option("--prediction-corrected", help="Scale outcomes by their bin's median PRED over their own.")
    ] = False,
    output: o.Output = None,
    report: o.Report = None,
    key: Key = None,
    censored: Censored = None,
    lloq: Lloq = None,
    logged: Logged = None,
    column: Column = None,
    labels: Labels = None,
    units: Units = None,
    time_units: TimeUnits = None,
    threads: o.Threads = None,
    encoding: o.Encoding = None,
) -> None:
    """Visual predictive check: observed percentiles against simulated bands.

    For --column, --labels and --logged, the first table is called observed, and a lone second one also simulated.
    """
    o.own_process(Settings(threads=threads))
    from fastresid.io.write import write_both
    from fastresid.predictions.vpc import vpc

    tables = declare([f"observed={observed}", *simulated], columns=column, labels=labels, logged=o.listed(logged))
    _prepare(tables, output, report)
    result = vpc(
        tables.pop("observed"),
        tables,
        bins=None if bins is None else int(bins[:20]) if bins.isdecimal() else _numbers("--bins", bins),
        x=x,
        stratify=o.listed(stratify),
        percentiles=_numbers("--percentiles", percentiles),
        interval=interval,
        prediction_corrected=prediction_corrected,
        **_shared(key, censored=censored, lloq=lloq, units=units, time_units=time_units, encoding=encoding),
    )
    write_both(output, result.table, report, result.report)
    _show(result.facts, {} if output else {"Statistics by bin": result.table}, result.notes, quiet=bool(output))


def _numbers(option: str, text: str) -> list[float]:
    return [number(option, item) for item in text.split(",")]


def theoph_comparison() -> "Comparison":
    """Two fits of R's Theoph data that ship with the package."""
    from fastresid.predictions.compare import compare

    folder = resources.files("fastresid") / "examples" / "theoph"
    tables = {name: str(folder / f"{name}.csv") for name in ("common_ka", "varying_ka")}
    return compare(tables, ["population", "individual"], units="mg/L", time_units="h")


def demo_comparison() -> None:
    result = theoph_comparison()
    print_notes(["Theophylline in 12 subjects, fitted with nlme: one absorption rate for all, or one for each", ""])
    summary = result.summary.select(["model", "target", "n_records", "rmse", "mae", "mean_resid"])
    differences = result.differences.select(["model", "reference", "target", "mse_difference", "mse_se"])
    _show(result.facts, {"Summary": summary, "Paired differences, clustered by subject": differences}, result.notes)


COMMANDS = (compare, npde, vpc)
