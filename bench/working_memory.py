"""Run by the benchmarks: loads records, then computes on them or merely holds an output of the same size."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import fastresid as fr

folder, verb = sys.argv[1:3]
model = fr.load_model(f"{folder}/model.json")
table = pa.Table.from_batches(pq.ParquetFile(f"{folder}/records.parquet").iter_batches(columns=["cluster", "eta", "y"]))
fr.residuals(table.slice(0, 100), model, "typical")
if verb == "residuals":
    for _ in range(int(sys.argv[3]) if sys.argv[3:] else 1):
        fr.residuals(table, model, ["conditional", "marginal"])
elif verb == "check":
    out = fr.check(table, model, draws=int(sys.argv[3]) if sys.argv[3].isdigit() else None)
elif verb == "hold":
    out = np.ones((7, len(table)))
