"""What the reports of compare, npde and vpc contain."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure

from fastresid.errors import listing
from fastresid.predictions.block import Block
from fastresid.predictions.figures import fits, predictive
from fastresid.predictions.normalised import normalised
from fastresid.predictions.reading.records import holder_of
from fastresid.report.page import write_report

if TYPE_CHECKING:
    from fastresid.predictions.compare import Comparison
    from fastresid.predictions.npde import Npde
    from fastresid.predictions.vpc import Vpc

_TREND = "The orange line joins the means of bins with about equally many records."


def _figures(block: Block, covariates: Sequence[str], options: dict[str, Any]) -> Iterator[tuple[str, Figure]]:
    for x in (*(["time"] if block.time_table else []), "prediction", *covariates):
        yield f"{block.title(f'Residuals against {x}')}. {_TREND}", fits.residuals(block, x)
    yield f"{block.title('Observed against predicted')}, on equal axes with the identity line.", fits.observed(block)
    if block.subject_table:
        yield (
            f"{block.title(f'Residuals by {block.cluster_word}')}, in one order. Dashes mark the means.",
            fits.clusters(block),
        )
        caption = f"{block.title('Individual fits')}, with the same {block.cluster_word}s for every candidate."
        yield caption, fits.draw(block, "individuals", **options)
    if any(normalised(table, target) for target in block.targets for table in block.tables):
        caption = "Each model divides by its own yardstick, so a narrower cloud does not mean a better fit."
        yield f"{block.title('Normalised residuals under raw ones')}. {caption}", fits.raw_and_normalised(block)


def _limits(block: Block) -> str:
    low, high = fits.value_limits(block)
    return block.title(f"residuals ±{fits.residual_limits(block)[1]:.4g}, outcomes {low:.4g} to {high:.4g}")


def comparison_page(
    result: "Comparison", path: str | os.PathLike[str], covariates: Sequence[str], **options: Any
) -> None:
    first = result.blocks[0]
    for name in covariates:
        holder_of(name, first.tables)
    facts = result.facts | {"Limits": "shared by all candidates and targets: " + "; ".join(map(_limits, result.blocks))}
    figures = (figure for block in result.blocks for figure in _figures(block, covariates, options))
    write_report(path, f"Comparison of {listing(first.names, 6)}", facts, result.shown(), result.notes, figures)


def npde_page(result: "Npde", path: str | os.PathLike[str]) -> None:
    captions = {
        "time": f"NPDE against time, with lines at 0 and ±1.96. {_TREND}",
        "prediction": f"NPDE against the mean of the simulations. {_TREND}",
        "distribution": "NPDE against the standard normal distribution, which they follow under a correct model.",
    }
    figures = (
        (caption, result.plot(name, endpoint=endpoint))
        for endpoint in result.endpoints
        for name, caption in captions.items()
        if name != "time" or result.time is not None
    )
    title = "Normalised prediction distribution errors"
    write_report(
        path, title, result.facts, {"Tests": result.tests}, result.notes, figures, facts_heading="What was checked"
    )


def vpc_page(result: "Vpc", path: str | os.PathLike[str]) -> None:
    captions = {"percentiles": "Observed percentiles against the bands of the simulated ones. Each box spans a bin."}
    if result.limits is not None:
        captions["below_lloq"] = "The share of records below the limit of quantification."
    figures = (
        (caption, predictive.vpc(result, name, endpoint, strata))
        for endpoint in result.endpoints
        for strata in predictive.pages_of_strata(result, endpoint)
        for name, caption in captions.items()
    )
    write_report(
        path, "Visual predictive check", result.facts, {"Statistics by bin": result.table}, result.notes, figures
    )
