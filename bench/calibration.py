"""The level and power of `check`, as Markdown tables. Usage: python bench/calibration.py [TABLE]...

The tables are power, known, fitted and dharma. The last needs R.
"""

import subprocess
import sys
import tempfile
import warnings
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

import fastresid as fr


class Design(NamedTuple):
    family: str
    clusters: int
    size: int
    intercept: float = 0.0
    replicates: int = 600
    other: str | None = None  # a second factor, crossed or nested


USUAL = Design("poisson", 200, 5)
DESIGNS = {
    "Poisson, 200 x 5": Design("poisson", 200, 5),
    "Poisson, 8 x 5": Design("poisson", 8, 5, 1.0),
    "Poisson, sparse, 250 x 2": Design("poisson", 250, 2, -2.0),
    "Poisson, mean 150, 12 x 50": Design("poisson", 12, 50, 5.0),
    "Poisson, 50,000 x 3": Design("poisson", 50_000, 3, replicates=100),
    "Negative binomial, 60 x 10": Design("nbinom2", 60, 10, 1.0),
    "Binomial of 10, 15 x 4": Design("binomial", 15, 4),
    "Bernoulli, 250 x 4": Design("bernoulli", 250, 4),
    "Bernoulli, sparse, 12 x 50": Design("bernoulli", 12, 50, -2.5),
    "Gaussian, 100 x 3": Design("gaussian", 100, 3),
    "Gaussian, 8 x 4": Design("gaussian", 8, 4),
    "Poisson, crossed, 20 x 10": Design("poisson", 20, 10, 0.5, 300, "crossed"),
    "Poisson, nested, 20 x 3 x 3": Design("poisson", 60, 3, 0.5, 300, "nested"),
}
FAULTS = {  # our check, and DHARMa's test
    "negative binomial, theta 10": ("dispersion", "testDispersion"),
    "4% structural zeros": ("zeros", "testZeroInflation"),
    "random slope of sd 0.2": ("slope", "testDispersion"),
    "0.07 x²": ("trend", "testQuantiles"),
    "effects from a gamma(4)": ("effects", None),
    "effects ±0.9 + N(0, 0.436²)": ("effects", None),
}
ORDER = ["overall", "dispersion", "uniformity", "zeros", "outliers", "trend", "slope", "serial", "variance", "effects"]
ORDER = ["flagged", *ORDER, "extremes", "spread", "first lead", "DHARMa, conditional"]


def simulate(name, design):
    rng, shape = np.random.default_rng(zlib.crc32(name.encode())), (design.replicates, design.clusters, design.size)
    x, b = rng.normal(size=shape), rng.normal(size=(*shape[:2], 1))
    if name.startswith("effects"):
        b = (rng.gamma(4, size=b.shape) - 4) / 2 if "gamma" in name else rng.choice([-0.9, 0.9], b.shape) + 0.436 * b
    eta = design.intercept + 0.5 * x + b + 0.07 * x * x * ("x²" in name)
    eta += 0.2 * x * rng.normal(size=b.shape) * ("slope" in name)
    replicate, g, t = np.indices(shape)
    h = t if design.other == "crossed" else g // 3
    if design.other:
        eta += rng.normal(0, 0.5, (shape[0], h.max() + 1))[replicate, h]
    if design.family == "gaussian":
        y = rng.normal(eta)
    elif design.family in ("binomial", "bernoulli"):
        y = rng.binomial(10 if design.family == "binomial" else 1, special.expit(eta))
    else:
        theta = 2 if design.family == "nbinom2" else 10 if "theta" in name else None
        y = rng.poisson(np.exp(eta) * (rng.gamma(theta, 1 / theta, shape) if theta else 1))
        y *= rng.random(shape) >= 0.04 * ("zeros" in name)
    columns = {"replicate": replicate, "g": g, "h": h, "t": t, "x": x, "y": y * 1.0}
    return pd.DataFrame({key: values.ravel() for key, values in columns.items()}).assign(trials=10.0)


def true_model(design):
    random = [fr.RandomEffect("g", sd=1), *[fr.RandomEffect("h", sd=0.5)] * bool(design.other)]
    keys = {"gaussian": {"sigma": 1}, "nbinom2": {"theta": 2}, "binomial": {"trials": "trials"}}.get(design.family, {})
    family = "binomial" if design.family == "bernoulli" else design.family
    return fr.GLMM(family, "y", {"1": design.intercept, "x": 0.5}, random, order="t", **keys)


def checked(name, design, *, known=False):
    """Unless they are known, the estimates that are supplied are Laplace's."""
    frame, model, options = simulate(name, design), true_model(design), {"covariates": "x", "draws": 250}
    if known:
        return fr.check(frame, model, by="replicate", known=True, **options).to_pandas()
    with warnings.catch_warnings(action="ignore", category=fr.FailedGroupsWarning):
        return fr.check(fr.fit(frame, model, by="replicate", method="laplace"), **options).to_pandas()


def rates(rows):
    """Percent flagged. Rows with one name before the colon are pooled, and those that were mostly skipped left out."""
    rows = rows.dropna(subset="p_value")
    flagged = (rows["p_value"] <= 0.05).groupby(rows["check"].str.split(":").str[0], sort=False)
    return 100 * flagged.mean()[flagged.size() >= 80]


def show(title, rows):
    table = pd.DataFrame(rows).T.rename(columns=lambda name: name.removeprefix("cluster_"))
    table = table[sorted(table.columns, key=ORDER.index)]
    print(f"\n{title}\n\n| | {' | '.join(table.columns)} |\n|{'---|' * (len(table.columns) + 1)}")
    for name, row in table.iterrows():
        print(f"| {name} | {' | '.join('-' if np.isnan(value) else f'{value:.1f}' for value in row)} |", flush=True)


def power(name):
    rows, check = checked(name, USUAL), FAULTS[name][0]
    first = rows.query("lead == 1")["check"].str.startswith(check)
    return {"flagged": rates(rows)[check], "overall": rates(rows)["overall"], "first lead": 100 * first.mean()}


def dharma(name):
    with tempfile.TemporaryDirectory() as folder:
        simulate(name, USUAL).query("replicate < 200").to_parquet(Path(folder, "records.parquet"))
        command = ["Rscript", Path(__file__).with_suffix(".R"), folder, FAULTS[name][1]]
        return {"DHARMa, conditional": float(subprocess.run(command, check=True, capture_output=True).stdout)}


def main(tables):
    if "power" in tables:
        show("Power, in percent", {name: power(name) for name in FAULTS})
    for table in (table for table in ("known", "fitted") if table in tables):
        levels = {name: rates(checked(name, design, known=table == "known")) for name, design in DESIGNS.items()}
        show(f"Percent of correct models flagged: {table}", levels)
    if "dharma" in tables:
        show("DHARMa's power", {name: dharma(name) for name, (_, test) in FAULTS.items() if test})


if __name__ == "__main__":
    main(sys.argv[1:] or ["power", "known", "fitted", "dharma"])
