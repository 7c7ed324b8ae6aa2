"""The command that prints the R exporter."""

from importlib import resources


def exporter() -> None:
    """Print the R script that exports lme4 and glmmTMB fits.

    Save it with `fastresid exporter > fastresid.R`. Then in R: source("fastresid.R"); fastresid_export(fit, "out")
    """
    print(resources.files("fastresid.model").joinpath("export.R").read_text(encoding="utf-8"), end="")


COMMANDS = (exporter,)
