"""Writes a small simulation study to the current folder: records/, fits.csv and model.toml."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

rng = np.random.default_rng(1)
Path("records").mkdir(exist_ok=True)
replicate, cluster, _ = np.indices((10, 40, 5)).reshape(3, -1)
fits = []
for task, scenario in enumerate(["correct", "correct", "overdispersed", "overdispersed"]):
    numbers, x = replicate + 10 * (task % 2), rng.normal(size=len(cluster))
    mean = np.exp(0.5 + 0.5 * x + rng.normal(0, 0.8, (10, 40))[replicate, cluster])
    y = rng.poisson(mean * (rng.gamma(4, 1 / 4, len(x)) if scenario == "overdispersed" else 1))
    table = pa.table({"scenario": [scenario] * len(y), "replicate": numbers, "cluster": cluster, "x": x, "y": y})
    pq.write_table(table, f"records/task{task}.parquet")
    # A real study has each fit's estimates here. The true values stand in for them.
    estimates = {"b0": 0.5, "b1": 0.5, "sd": 0.8, "converged": True, "n_records": 200}
    fits += [{"scenario": scenario, "replicate": number} | estimates for number in np.unique(numbers)]

csv.write_csv(pa.Table.from_pylist(fits), "fits.csv")
Path("model.toml").write_text(
    'family = "poisson"\noutcome = "y"\n\n[fixed]\n"1" = "b0"\nx = "b1"\n\n[[random]]\ncluster = "cluster"\nsd = "sd"\n'
)
