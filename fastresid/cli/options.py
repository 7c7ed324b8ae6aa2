"""Arguments and options that several commands share."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastresid.errors import FastresidError
from fastresid.settings import Settings

Records = Annotated[
    list[str],
    Argument(help="An exported fit's folder; or Parquet, Arrow or CSV files, folders or globs.", show_default=False),
]
Model = Annotated[
    Path | None,
    Option("--model", "-m", metavar="FILE", help="The fitted model, as TOML or JSON. An exported fit has its own."),
]
By = Annotated[list[str] | None, Option(metavar="COLUMN", help="Columns that divide the records into separate fits.")]
Estimates = Annotated[
    list[str] | None, Option(metavar="FILE", help="A table with each group's estimates: a file, folder or glob.")
]
Output = Annotated[
    Path | None,
    Option("--output", "-o", metavar="OUT", help="Write .parquet, .arrow, .csv or .tsv instead of printing."),
]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a self-contained page with figures.")]
Seed = Annotated[int, Option(metavar="N", help="Seed of the random numbers.")]
Covariate = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="Also test these for a trend, a variance and a random slope.")
]
Draws = Annotated[int, Option(metavar="N", help="Simulations behind the checks of each replicate.")]
Known = Annotated[bool, Option("--known", help="Test the parameters as given, and do not refit.")]
Device = Annotated[str, Option(metavar="auto|cpu|gpu", help="Where to compute; auto takes a GPU if JAX sees one.")]
Threads = Annotated[int | None, Option(metavar="N", help="By default Slurm's allocation, or else all usable CPUs.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="Of text files that are not UTF-8, such as cp1252.")]


def listed(values: list[str] | None) -> list[str] | None:
    """A list option, whether repeated or joined by commas."""
    return None if values is None else [item.strip() for value in values for item in value.split(",") if item.strip()]


def own_process(settings: Settings) -> Settings:
    """Applies them as only the owner of a process may, and returns them. This must precede JAX's start."""
    import pyarrow as pa

    from fastresid.resources import thread_count

    count = thread_count(settings.threads)
    pa.set_cpu_count(count)
    os.environ["PJRT_NPROC"] = str(count)
    if settings.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"  # leaves a shared GPU untouched
    return settings


def fit_inputs(records: list[str], model: Path | None, output: Path | None) -> list[str | Path]:
    """The places that hold the records and the model. An output that would join an exported fit's is refused."""
    from fastresid.io.exports import find_export

    export = find_export(records, model_given=model is not None)
    if export and output and not output.is_file():  # one that exists is refused as an input
        export.refuse_as_output(output)
    return [*(export.parts if export else records), *([model] if model else [])]


def check_outputs(inputs: Iterable[str | Path | None], output: Path | None, report: Path | None = None) -> None:
    """Refuse, before any work, outputs that cannot be written, or would replace an input or each other."""
    from fastresid.io.files import list_files
    from fastresid.io.write import check_output, refuse_replacing, same_file

    places = [place for place in inputs if place]
    for path, table in ((output, True), (report, False)):
        if path is not None:
            check_output(path, table=table)
            refuse_replacing(path, list_files(places) if path.exists() else [])
    if output and report and same_file(output, report):
        raise FastresidError(f"{output} cannot be both the table and the report. Give them different names.")
