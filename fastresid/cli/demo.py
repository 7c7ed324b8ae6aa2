"""`fastresid demo`."""

import time
from pathlib import Path

from fastresid.cli import options as o
from fastresid.cli.terminal import print_table
from fastresid.settings import Settings

_CLUSTERS = 200_000


def demo(device: o.Device = "auto", threads: o.Threads = None) -> None:
    """Diagnose a real fit, compare two others, and time four million simulated records."""
    settings = o.own_process(Settings(device, threads))
    import numpy as np

    import fastresid as fr
    from fastresid.cli import glmm, nlme
    from fastresid.engine.device.runtime import Runtime

    print("1. Toenail infection (De Backer et al. 1998): a logistic model with a random intercept of sd 4, from lme4\n")
    example = Path(__file__).parents[1] / "examples" / "toenail"
    glmm.summarize([str(example / "records.csv")], example / "model.toml", **settings._asdict())
    print("\n2. ", end="")
    nlme.demo_comparison()

    rng = np.random.default_rng(0)
    cluster = np.repeat(np.arange(_CLUSTERS), rng.integers(1, 40, _CLUSTERS))
    eta = rng.normal(-0.5, 1, len(cluster))
    y = rng.logistic(eta + rng.normal(size=_CLUSTERS)[cluster]) > 0
    records = {"cluster": cluster, "eta": eta, "y": y.astype(np.float64)}
    model = fr.GLMM("binomial", "y", "eta", [fr.RandomEffect("cluster", sd=1.0)])
    print(f"\n3. {len(y):,} simulated binary records: modes solved, conditional and marginal residuals\n")
    targets, seconds = ["conditional", "marginal"], []
    for _ in range(2):  # the first run also compiles or loads the kernels
        start = time.perf_counter()
        # `take` copies the rows, so that the rest of the result is freed before the next run.
        head = fr.residuals(records, model, targets, **settings._asdict())[:3].take([0, 1, 2])
        seconds.append(time.perf_counter() - start)
    print_table(head)
    runtime = Runtime(settings)
    where = f"the {runtime.device.platform.upper()} with {runtime.threads} threads"
    print(f"\nThroughput: {len(y) / seconds[1] / 1e6:.1f} million records per second on {where}", end=" ")
    print(f"({seconds[1]:.2f} s; the first run took {seconds[0]:.2f} s).")


COMMANDS = (demo,)
