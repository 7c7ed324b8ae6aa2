"""The level and power of `check`, as Markdown tables. Needs R. Usage: python bench/calibration.py FOLDER

FOLDER keeps R's fits, which take most of the time, so that a rerun only repeats the checks.
"""

import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize, special

import fastresid as fr

KNOWN, FITTED, WITH_DHARMA = 2000, 300, 200  # replicates
DESIGNS = {  # family, clusters, their size, intercept
    "Poisson, 200 x 5": ("poisson", 200, 5, 0.0),
    "Poisson, sparse, 250 x 2": ("poisson", 250, 2, -2.0),
    "Poisson, mean 150, 12 x 50": ("poisson", 12, 50, 5.0),
    "Negative binomial, 60 x 10": ("nbinom2", 60, 10, 1.0),
    "Binomial of 10, 80 x 5": ("binomial", 80, 5, 0.0),
    "Bernoulli, 250 x 2": ("bernoulli", 250, 2, 0.0),
    "Bernoulli, sparse, 12 x 50": ("bernoulli", 12, 50, -2.5),
    "Gaussian, 100 x 2": ("gaussian", 100, 2, 0.0),
    "Gaussian, 12 x 50": ("gaussian", 12, 50, 0.0),
    "Poisson, crossed, 20 x 10": ("crossed", 20, 10, 0.5),
}
FAULTS = {  # our check, DHARMa's test, replicates
    "none": ("zeros", "testZeroInflation", WITH_DHARMA),
    "overdispersion": ("dispersion", "testDispersion", 1000),
    "zero inflation": ("zeros", "testZeroInflation", FITTED),
    "missing slope": ("slope:x", "testDispersion", WITH_DHARMA),
    "missing curve": ("trend", "testQuantiles", WITH_DHARMA),
}


def simulate(name, design, replicates, fault=None):
    family, clusters, size, intercept = design
    rng, shape = np.random.default_rng(zlib.crc32(f"{name} {replicates}".encode())), (replicates, clusters, size)
    x = rng.normal(size=shape)
    eta = intercept + 0.5 * x + rng.normal(size=(*shape[:2], 1))
    eta += {"missing slope": 0.2 * x * rng.normal(size=(*shape[:2], 1)), "missing curve": 0.07 * x * x}.get(fault, 0)
    if family == "crossed":
        eta += rng.normal(0, 0.5, (replicates, 1, size))
    if family == "gaussian":
        y = rng.normal(eta)
    elif family in ("binomial", "bernoulli"):
        y = rng.binomial(10 if family == "binomial" else 1, special.expit(eta))
    else:
        theta = 2 if family == "nbinom2" else 10 if fault == "overdispersion" else None
        y = rng.poisson(np.exp(eta) * (rng.gamma(theta, 1 / theta, shape) if theta else 1))
        y *= rng.random(shape) >= 0.04 * (fault == "zero inflation")
    replicate, g, t = np.indices(shape).reshape(3, -1)
    frame = pd.DataFrame({"replicate": replicate, "g": g, "t": t, "x": x.ravel(), "y": y.ravel() * 1.0, "trials": 10.0})
    return frame.assign(h=t) if family == "crossed" else frame


def model_of(family):
    random = [fr.RandomEffect("g", sd="sd"), *[fr.RandomEffect("h", sd="sd_h")] * (family == "crossed")]
    keys = {"gaussian": {"sigma": "scale"}, "nbinom2": {"theta": "scale"}, "binomial": {"trials": "trials"}}.get(
        family, {}
    )
    name = {"bernoulli": "binomial", "crossed": "poisson"}.get(family, family)
    return fr.GLMM(name, "y", {"1": "b0", "x": "b1"}, random, order="t", **keys)


def negative_binomial_ml(frame, size):
    """On a dense grid, since lme4's quadrature does not estimate theta."""
    y, x = (frame[name].to_numpy().reshape(-1, size, 1) for name in ("y", "x"))
    u = np.linspace(-5, 5, 67)

    def loss(p):
        eta, theta = p[0] + p[1] * x + p[2] * u, np.exp(p[3])
        own = (y * eta - (y + theta) * np.log(theta + np.exp(eta))).sum(axis=1) - u * u / 2
        constant = special.gammaln(y + theta) - special.gammaln(theta) + theta * p[3]
        return -special.logsumexp(own, axis=1).sum() - constant.sum()

    b0, b1, sd, log_theta = optimize.minimize(loss, [1, 0.5, 1, 0.7], tol=1e-3).x
    return {"replicate": frame["replicate"].iloc[0], "b0": b0, "b1": b1, "sd": abs(sd), "scale": np.exp(log_theta)}


def fits(folder, frame, design, method, *dharma):
    folder.mkdir(parents=True, exist_ok=True)
    if not (path := folder / f"{method}.csv").exists():
        if (design[0], method) == ("nbinom2", "ml"):
            pd.DataFrame([negative_binomial_ml(part, design[2]) for _, part in frame.groupby("replicate")]).to_csv(path)
        else:
            frame.to_parquet(folder / "records.parquet")
            family = "poisson" if design[0] == "crossed" else design[0]
            subprocess.run(
                ["Rscript", Path(__file__).with_suffix(".R"), folder, family, method, *map(str, dharma)], check=True
            )
    return pd.read_csv(path)


def rates(frame, family, estimates, **options):
    table = fr.check(frame, model_of(family), by="replicate", estimates=estimates, covariates="x", draws=99, **options)
    rows = table.to_pandas().query("check != 'trend:x'")
    assert rows["status"].str.match("ok|skipped").all(), rows["status"].unique()
    rows = rows.dropna(subset="p_value")
    found = 100 * (rows["p_value"] <= 0.05).groupby(rows["check"], sort=False).mean()
    return found.groupby(found.index.str.split(":").str[0], sort=False).max()  # the worse of two factors


def show(title, rows):
    table = pd.DataFrame(rows).T
    table = table[[*max(rows.values(), key=len).keys()]]
    print(f"\n{title}\n\n| | {' | '.join(table.columns)} |\n|{'---|' * (len(table.columns) + 1)}")
    for name, row in table.iterrows():
        print(f"| {name} | {' | '.join('-' if np.isnan(value) else f'{value:.1f}' for value in row)} |", flush=True)


def main(folder):
    power = {}
    for fault, (name, test, replicates) in FAULTS.items():
        design = DESIGNS["Poisson, 200 x 5"]
        frame = simulate(fault, design, replicates, fault)
        found = fits(folder / fault, frame, design, "ml", test, WITH_DHARMA)
        theirs = {
            f"DHARMa, {version}": 100 * (found[version].dropna() <= 0.05).mean()
            for version in ("default", "conditional")
        }
        power[f"{fault} (`{name}`, `{test}`)"] = {
            "fastresid": rates(frame, "poisson", found)[name.split(":")[0]]
        } | theirs
    show("Power, in percent", power)

    levels = {"true": {}, "ml": {}, "laplace": {}}
    for name, design in DESIGNS.items():
        family, count = design[0], KNOWN // (4 if design[0] == "crossed" else 1)
        truth = {
            "replicate": range(count),
            "b0": design[3],
            "b1": 0.5,
            "sd": 1,
            "sd_h": 0.5,
            "scale": 1 + (family == "nbinom2"),
        }
        levels["true"][name] = rates(simulate(name, design, count), family, pd.DataFrame(truth), known=True)
        frame = simulate(name, design, FITTED)
        for method in {"gaussian": ["ml"], "crossed": ["laplace"]}.get(family, ["ml", "laplace"]):
            levels[method][name] = rates(frame, family, fits(folder / name, frame, design, method))
    for method, rows in levels.items():
        show(f"Percent of correct models rejected: {method}", rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
