"""Simulated inputs for the benchmarks, drawn with NumPy alone."""

import dataclasses
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import special

import fastresid as fr

INVERSE = {
    "identity": lambda x: x,
    "log": np.exp,
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda x: -np.expm1(-np.exp(x)),
    "inverse": np.reciprocal,
    "sqrt": np.square,
}


def _progeny(rng, first, rate):
    """All the generations of a branching process, which is a generalised Poisson count."""
    total, alive, young = first.copy(), np.arange(len(first)), first
    while len(alive := alive[young > 0]):
        young = rng.poisson(rate * young[young > 0])
        total[alive] += young
    return total


def _tweedie(rng, mu, phi, power):
    parts = rng.poisson(mu ** (2 - power) / (phi * (2 - power)))
    return rng.gamma(parts * (2 - power) / (power - 1), phi * (power - 1) * mu ** (power - 1))


@dataclasses.dataclass(frozen=True)
class Case:
    family: str = "binomial"
    link: str = "logit"
    keys: tuple = ()
    sd: float = 1.0
    centre: float = -0.5
    spread: float = 1.0  # of the fixed predictor
    sizes: tuple = (1, 39)  # of clusters
    layout: str = "intercept"  # or none, slope, nested, crossed, text, shuffled, groups

    def model(self):
        second = [fr.RandomEffect("other", sd=0.5)] * (self.layout in ("nested", "crossed"))
        first = fr.RandomEffect("cluster", sd=self.sd)
        if self.layout == "slope":
            first = fr.RandomEffect("cluster", ["1", "x"], [self.sd, 0.4], 0.3)
        random = [] if self.layout == "none" else [first, *second]
        return fr.GLMM(self.family, "y", "eta", random, link=self.link, n_fixed=2, **dict(self.keys))

    @property
    def by(self):
        return "replicate" if self.layout == "groups" else None

    def records(self, n, seed=0):
        rng = np.random.default_rng(seed)
        low, high = (min(size, n) for size in self.sizes)
        sizes = rng.integers(low, high + 1, int(2.2 * n / (low + high)) + 50 * (high < n) + 1)
        cluster = np.repeat(np.arange(len(sizes)), sizes)[:n]
        x, u = rng.normal(size=n), rng.normal(size=(2, len(sizes)))
        columns = {"cluster": cluster, "eta": self.centre + self.spread * x}
        b = self.sd * u[0][cluster] * (self.layout != "none")
        if self.layout == "slope":
            columns["x"] = rng.normal(size=n)
            b += 0.4 * (0.3 * u[0] + np.sqrt(0.91) * u[1])[cluster] * columns["x"]
        if self.layout in ("nested", "crossed"):
            columns["other"] = cluster // 10 if self.layout == "nested" else rng.integers(0, int(n**0.5), n)
            b += rng.normal(0, 0.5, columns["other"].max() + 1)[columns["other"]]
        if self.layout == "groups":  # a hundred records each
            columns["replicate"] = np.arange(n) // 100
        columns["y"] = self._outcomes(rng, INVERSE[self.link](columns["eta"] + b), columns).astype(np.float64)
        table = pa.table(columns | {"b": b})
        if self.layout == "text":
            labels = pa.array([f"site-{k * 7919 % 1000003:07d}" for k in range(len(sizes))])
            table = table.set_column(0, "cluster", labels.take(cluster))
        return table.take(rng.permutation(n)) if self.layout == "shuffled" else table

    def _outcomes(self, rng, mu, columns):
        keys, n = dict(self.keys), 1
        if "trials" in keys:
            n = rng.integers(1, 30, len(mu))
            columns["trials"] = n.astype(np.float64)
        s = keys.get("sigma") or keys.get("theta") or keys.get("alpha") or keys.get("shape") or keys.get("precision")
        s = s or keys.get("phi")
        draw = {
            "gaussian": lambda mu: rng.normal(mu, s),
            "binomial": lambda mu: rng.binomial(n, mu),
            "poisson": rng.poisson,
            "nbinom2": lambda mu: rng.poisson(rng.gamma(s, mu / s)),
            "nbinom1": lambda mu: rng.poisson(rng.gamma(mu / s, s)),
            "genpois": lambda mu: _progeny(rng, rng.poisson(mu / s**0.5), 1 - s**-0.5),
            "gamma": lambda mu: rng.gamma(s, mu / s),
            "lognormal": lambda mu: rng.lognormal(np.log(mu * mu / np.hypot(mu, s)), np.log1p((s / mu) ** 2) ** 0.5),
            "tweedie": lambda mu: _tweedie(rng, mu, s, keys["power"]),
            "t": lambda mu: mu + s * rng.standard_t(keys["df"], len(mu)),
            "beta": lambda mu: rng.beta(mu * s, (1 - mu) * s).clip(1e-12, 1 - 1e-12),
            "betabinomial": lambda mu: rng.binomial(n, rng.beta(mu * s, (1 - mu) * s)),
        }[self.family.removeprefix("truncated_").replace("ordbeta", "beta")]
        y = draw(mu)
        while self.family.startswith("truncated_") and len(zeros := np.flatnonzero(y == 0)):
            y[zeros] = draw(mu[zeros])
        if self.family == "ordbeta":
            latent = special.logit(mu) + rng.logistic(size=len(mu))
            y = np.where(latent < keys["lower_cut"], 0, np.where(latent > keys["upper_cut"], 1, y))
        return y * (rng.random(len(mu)) >= keys.get("zero_inflation", 0))


def save(folder, table, model):
    """The arguments that give the command line these records and this model."""
    pq.write_table(table, folder / "records.parquet", use_dictionary=False)
    (folder / "model.json").write_text(json.dumps(model.to_dict()))
    return [folder / "records.parquet", "--model", folder / "model.json"]


def worst_difference(ours, theirs):
    """Over the columns that both have: absolute below 1, and relative above."""
    shared = [name for name in theirs.column_names if name in ours.column_names]
    assert shared
    pairs = ((ours[name].to_numpy(), theirs[name].to_numpy()) for name in shared)
    return float(max(np.max(np.abs(a - b) / np.maximum(np.abs(b), 1)) for a, b in pairs))
