"""The commands that rest on the likelihood."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fastresid.cli import options as o
from fastresid.cli.glmm import warn_of_status
from fastresid.cli.terminal import deliver
from fastresid.errors import FastresidError
from fastresid.settings import Settings

Method = Annotated[str, Option(metavar="auto|quadrature|laplace", help="auto takes the most exact that there is.")]


def fit(
    records: o.Records,
    formula: Annotated[str | None, Option(metavar="TEXT", help="As in lme4: 'y ~ x + arm + (1 | g)'.")] = None,
    family: Annotated[str | None, Option(metavar="NAME", help="With a formula: poisson, binomial, gaussian...")] = None,
    link: Annotated[str | None, Option(metavar="NAME", help="With a formula, if not the family's default.")] = None,
    trials: Annotated[str | None, Option(metavar="COLUMN", help="With a formula: a binomial's trials.")] = None,
    weights: Annotated[str | None, Option(metavar="COLUMN", help="With a formula: they divide the variance.")] = None,
    order: Annotated[str | None, Option(metavar="COLUMN", help="With a formula: time, for later checks.")] = None,
    zero_inflation: Annotated[bool, Option("--zero-inflation", help="With a formula: add structural zeros.")] = False,
    model: Annotated[Path | None, Option("--model", "-m", metavar="FILE", help="A model to start from.")] = None,
    by: o.By = None,
    method: Method = "auto",
    reml: Annotated[bool, Option("--reml", help="Restricted maximum likelihood, for a Gaussian model.")] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="Write a folder that the other commands take.")
    ] = None,
    device: o.Device = "auto",
    threads: o.Threads = None,
    encoding: o.Encoding = None,
) -> None:
    """Maximum-likelihood estimates and their standard errors."""
    settings = o.own_process(Settings(device, threads, encoding))
    if formula is not None and (model or "~" not in formula):
        raise FastresidError("Give either --model, or a --formula such as 'y ~ x + (1 | g)'.")
    from fastresid.glmm.fitting.fit import fit
    from fastresid.glmm.fitting.folder import check_folder, write_fit
    from fastresid.io.files import list_files

    if output is not None:
        check_folder(output, list_files(o.fit_inputs(records, model, None)))
    keys: dict[str, Any] = {"link": link, "trials": trials, "weights": weights, "order": order}
    keys |= {"zero_inflation": zero_inflation, "by": o.listed(by), "method": method, "reml": reml}
    fitted = fit(records, formula or model, family, **keys, **settings._asdict())
    if output is not None:
        write_fit(output, fitted, settings)
    print(fitted)


def loglik(
    records: o.Records,
    model: o.Model = None,
    method: Method = "auto",
    per_cluster: Annotated[bool, Option("--per-cluster", help="One row for each cluster.")] = False,
    by: o.By = None,
    estimates: o.Estimates = None,
    output: o.Output = None,
    device: o.Device = "auto",
    threads: o.Threads = None,
    encoding: o.Encoding = None,
) -> None:
    """The marginal log-likelihood of a model as it is given."""
    settings = o.own_process(Settings(device, threads, encoding))
    o.check_outputs([*o.fit_inputs(records, model, output), *(estimates or [])], output)
    from fastresid.glmm.fitting.loglik import loglik

    shared: dict[str, Any] = {"by": o.listed(by), "estimates": estimates} | settings._asdict()
    table = loglik(records, model, method=method, per_cluster=per_cluster, **shared)
    deliver(table, output)
    warn_of_status(table, table.column_names[: table.column_names.index("n_records")])


COMMANDS = (fit, loglik)
