"""How often a fit fails, or ends below lme4's or glmmTMB's, on 2,000 hard replicates.

Usage: python bench/hard_fits.py FOLDER. It prints the table of docs/fitting.md.
R's fits are kept in the folder, and used again.
"""

import collections
import sys
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
from replicates import Design

import fastresid as fr

COUNT, MARGIN = 200, 1e-3
DESIGNS = {
    "Binary, 4% events": Design(clusters=50, size=4, centre=-3.7),
    "Binary, 4 clusters": Design(clusters=4, size=15),
    "Binary, sd 0.05": Design(clusters=30, sd=0.05),
    "Binary, sd 4": Design(clusters=40, sd=4.0),
    "Binary, correlation 0.98": Design(clusters=25, size=10, correlation=0.98),
    "Poisson, sparse": Design("poisson", 30, 4, centre=-3.0, sd=1.5),
    "Poisson, sd 4": Design("poisson", 20, 4, centre=-1.0, sd=4.0),
    "Poisson, crossed, sd 0.1": Design("poisson", 6, 8, centre=0.5, sd=0.1, crossed=5),
    "Gaussian, correlation 0.99": Design("gaussian", 8, 5, correlation=0.99),
    "Negative binomial, 6 clusters": Design("nbinom2", 6, 8, centre=0.5, sd=0.1, theta=10.0),
}


def in_r(design, records, folder, package):
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / f"{package}.csv").exists():
        design.in_r(records, folder, package)
    return np.loadtxt(folder / f"{package}.csv", delimiter=",")


def at_their_estimates(fit, theirs, method):
    """Our log-likelihood there, so that both are on one scale."""
    columns = dict(zip(fit.estimates.column_names[3:], np.nan_to_num(theirs[:, 1:].T), strict=True))
    estimates = pa.table({"replicate": np.arange(len(theirs))} | columns)
    values = fr.loglik(fit, estimates=estimates, method=method)["loglik"].to_numpy()
    return np.where(np.isnan(theirs[:, 0]), np.nan, values)


def compared(design, records, rivals, method):
    fit = fr.fit(records, design.formula, design.family, by="replicate", method=method)
    ours, status = fit.summary["loglik"].to_numpy(), fit.summary["status"].to_pylist()
    best = np.fmax(*(at_their_estimates(fit, theirs, method) for theirs in rivals))
    failures = collections.Counter(reason.partition(":")[0] for reason in status if reason != "ok")
    return fit, best - ours, ", ".join(f"{count} {reason}" for reason, count in failures.items()) or "0"


if __name__ == "__main__":
    warnings.simplefilter("ignore", fr.FailedGroupsWarning)
    print("| design | singular | failed | below | Laplace: failed | below | lme4, glmmTMB: failed | below |")
    print("|---" * 8 + "|")
    for number, (name, design) in enumerate(DESIGNS.items()):
        records = design.records(COUNT, seed=number)
        rivals = [in_r(design, records, Path(sys.argv[1], str(number)), package) for package in ("lme4", "glmmTMB")]
        (fit, gap, failed), (laplace, laplace_gap, laplace_failed) = (
            compared(design, records, rivals, method) for method in ("auto", "laplace")
        )
        ours = laplace.summary["loglik"].to_numpy()
        cells = [name, fit.summary["singular"].to_pylist().count(True), failed, (gap > MARGIN).sum()]
        cells += [laplace_failed, (laplace_gap > MARGIN).sum(), ", ".join(str(np.isnan(x[:, 0]).sum()) for x in rivals)]
        cells.append(", ".join(str((at_their_estimates(laplace, x, "laplace") < ours - MARGIN).sum()) for x in rivals))
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
