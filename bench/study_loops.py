"""A study's summaries as a user would write them. Usage: study_loops.py numpy|numba FOLDER"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def summaries_numpy(y, x, cluster, edges, b0, b1, sd, z, w):
    out = np.empty((len(b0), 7))
    for k in range(len(b0)):
        rows = slice(edges[k], edges[k + 1])
        outcome, eta, labels = y[rows], b0[k] + b1[k] * x[rows], cluster[rows]
        starts = np.flatnonzero(np.r_[True, labels[1:] != labels[:-1]])
        sizes, b = np.diff(np.r_[starts, len(labels)]), np.zeros(len(starts))
        for _ in range(100):
            p = 1 / (1 + np.exp(-eta - np.repeat(b, sizes)))
            score = np.add.reduceat(outcome - p, starts) - b / sd[k] ** 2
            step = score / (np.add.reduceat(p * (1 - p), starts) + 1 / sd[k] ** 2)
            b += np.clip(step, -1.5, 1.5)
            if np.abs(step).max() < 1e-5:
                break
        p = 1 / (1 + np.exp(-eta - np.repeat(b, sizes)))
        out[k, 6] = -2 * np.log(np.where(outcome > 0, p, 1 - p)).sum()
        for j, mean in ((0, p), (3, w @ (1 / (1 + np.exp(-eta - sd[k] * z[:, None]))))):
            r = outcome - mean
            out[k, j : j + 3] = (r * r / (mean * (1 - mean))).sum(), np.sqrt(r @ r / len(r)), r.mean()
    return out


def summaries_numba():
    global mode, numba  # as globals they let Numba cache the compiled code, and the NumPy run never imports them
    import numba
    from baselines import mode

    @numba.njit(parallel=True, fastmath=True, cache=True)
    def summaries(y, x, cluster, edges, b0, b1, sd, z, w):
        out = np.zeros((len(b0), 7))
        for k in numba.prange(len(b0)):
            rows = slice(edges[k], edges[k + 1])
            outcome, eta, labels, low = y[rows], b0[k] + b1[k] * x[rows], cluster[rows], 0
            for high in range(1, len(eta) + 1):
                if high < len(eta) and labels[high] == labels[low]:
                    continue
                b = mode(outcome, eta, low, high, sd[k], False)
                for i in range(low, high):
                    p, marginal = 1 / (1 + np.exp(-eta[i] - b)), 0.0
                    for j in range(len(z)):
                        marginal += w[j] / (1 + np.exp(-eta[i] - sd[k] * z[j]))
                    out[k, 6] -= 2 * np.log(p if outcome[i] > 0 else 1 - p)
                    for j, mean in ((0, p), (3, marginal)):
                        r = outcome[i] - mean
                        out[k, j] += r * r / (mean * (1 - mean))
                        out[k, j + 1] += r * r / len(eta)
                        out[k, j + 2] += r / len(eta)
                low = high
            out[k, 1], out[k, 4] = np.sqrt(out[k, 1]), np.sqrt(out[k, 4])
        return out

    return summaries


def main(engine, folder):
    fits = pq.read_table(folder / "fits.parquet")
    b0, b1, sd = (fits[name].to_numpy() for name in ("b0", "b1", "sd"))
    z, w = np.polynomial.hermite_e.hermegauss(28)  # 1e-10 up to the largest sd, 1.2
    summaries, out = summaries_numba() if engine == "numba" else summaries_numpy, []
    for file in sorted((folder / "records").iterdir()):
        table = pq.read_table(file)
        y, x, cluster, replicate = (table[name].to_numpy() for name in ("y", "x", "cluster", "replicate"))
        edges = np.flatnonzero(np.r_[True, replicate[1:] != replicate[:-1], True])
        rows = replicate[edges[:-1]]
        out.append(summaries(y, x, cluster, edges, b0[rows], b1[rows], sd[rows], z, w / w.sum()))
    out = np.concatenate(out)
    columns = {name: out[:, [j, j + 3]].ravel() for j, name in enumerate(("pearson_chi2", "rmse", "mean_resid"))}
    pq.write_table(pa.table(columns | {"conditional_deviance": out[:, 6].repeat(2)}), folder / f"{engine}.parquet")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
