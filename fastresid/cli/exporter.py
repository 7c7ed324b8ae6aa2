"""The command that prints the R exporter."""

from fastresid.model.exporter import script


def exporter() -> None:
    """Print the R script that exports fits from lm, glm, lme4, glmmTMB, nlme and mgcv.

    Save it with `fastresid exporter > fastresid.R`. Then in R: source("fastresid.R"); fastresid_export(fit, "out")
    """
    print(script(), end="")


COMMANDS = (exporter,)
