"""Replicates to fit, drawn with NumPy alone, and R's fits of them."""

import dataclasses
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import special


@dataclasses.dataclass(frozen=True)
class Design:
    family: str = "binomial"
    clusters: int = 200
    size: int = 5
    centre: float = -0.5
    sd: float = 1.0
    correlation: float | None = None  # with a random slope of sd 0.5
    crossed: int = 0  # levels of a second factor, of sd 0.5
    theta: float = 2.0

    @property
    def formula(self):
        return f"y ~ x + ({'1' if self.correlation is None else '1 + x'} | g)" + " + (1 | h)" * bool(self.crossed)

    def records(self, count, seed=0):
        rng, shape = np.random.default_rng(seed), (count, self.clusters, self.size)
        x, (u, w) = rng.normal(size=shape), rng.normal(size=(2, count, self.clusters, 1))
        replicate, g, _ = np.indices(shape, np.int32)
        columns, eta = {"replicate": replicate, "g": g, "x": x}, self.centre + 0.5 * x + self.sd * u
        if self.correlation is not None:
            eta += 0.5 * (self.correlation * u + np.sqrt(1 - self.correlation**2) * w) * x
        if self.crossed:
            columns["h"] = rng.integers(0, self.crossed, shape)
            eta += rng.normal(0, 0.5, (count, self.crossed))[replicate, columns["h"]]
        columns["y"] = (
            1.0
            * {
                "binomial": lambda: rng.random(shape) < special.expit(eta),
                "poisson": lambda: rng.poisson(np.exp(eta)),
                "nbinom2": lambda: rng.poisson(rng.gamma(self.theta, np.exp(eta) / self.theta)),
                "gaussian": lambda: rng.normal(eta),
            }[self.family]()
        )
        return pa.table({name: values.ravel() for name, values in columns.items()})

    def in_r(self, records, folder, package, nodes=1, cores=1):
        """The seconds, and a row for each replicate: its log-likelihood and estimates, or NaN."""
        pq.write_table(records, folder / "records.parquet")
        command = [
            "Rscript",
            Path(__file__).with_name("fits.R"),
            folder,
            package,
            self.formula,
            self.family,
            nodes,
            cores,
        ]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return float(done.stdout.split()[-1]), np.loadtxt(folder / f"{package}.csv", delimiter=",", ndmin=2)
