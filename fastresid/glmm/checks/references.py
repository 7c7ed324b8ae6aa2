"""Judges the record checks: against exact references for sequential residuals, or else against simulations.

Estimates fitted to the same data pull most statistics towards their expectation, which only makes a check cautious.
Where they can push one into a tail, the reference allows for the number of parameters.
"""

import numpy as np
from scipy import special

from fastresid.glmm.checks import records, trend
from fastresid.glmm.checks.evidence import LARGEST, Evidence, Sums, Verdict, monte_carlo

NO_NUMBERS = "the covariate has no numbers"


def _at_least(k: np.ndarray, n: np.ndarray, p: np.ndarray | float) -> np.ndarray:
    """The binomial's upper tail, for k and n that need not be whole. NaN past the top of its range."""
    return np.where(k > 1e-9, special.betainc(np.maximum(k, 1e-9), n - k + 1, p), 1.0)


def _zeros(observed: np.ndarray, mean: np.ndarray, variance: np.ndarray, weighted: np.ndarray) -> Verdict:
    """Against the shifted binomial with the same three moments, which unlike a normal holds when zeros are rare."""
    variance = np.maximum(variance, 1e-300)
    p = np.clip(weighted / variance, 1e-9, 1 - 1e-9)
    n = variance / (p * (1 - p))
    excess = observed - mean
    tails = _at_least(n * (1 - p) - excess, n, 1 - p), _at_least(n * p + excess, n, p)
    # That binomial ends where the true count does not. Bennett's inequality takes over there.
    size = np.abs(excess)
    bound = np.exp(size - (variance + size) * np.log1p(size / variance))
    below, above = (np.where(tail > 0, tail, bound) for tail in tails)
    return Verdict(observed, mean, below, above)


def _unlikely_zeros(excess: np.ndarray, variance: np.ndarray, third: np.ndarray) -> np.ndarray:
    """The upper tail of the shifted and scaled Poisson with the same three moments."""
    unit = np.maximum(third, 1e-6 * variance + 1e-300) / np.maximum(variance, 1e-300)
    mean = variance / unit**2
    count = mean + excess / unit
    return np.where((count > 0) & (variance > 0), special.gammainc(np.maximum(count, 1e-300), mean), 1.0)


def _either_zeros(count: Verdict, unlikely: np.ndarray) -> Verdict:
    """Too many or too few zeros in all, or too many where they are unlikely, each at half the level."""
    return Verdict(count.statistic, count.expected, 2 * count.below, np.minimum(2 * count.above, unlikely))


def _either(count: Verdict, largest: np.ndarray) -> Verdict:
    """Many outliers or one gross one, each at half the level."""
    return Verdict(count.statistic, count.expected, None, np.minimum(2 * np.minimum(count.above, largest), 1.0))


def exact(evidence: Evidence, parameters: np.ndarray) -> dict[str, Verdict]:
    """For residuals that are independent N(0, 1) at the true parameters."""
    design, (lot,) = evidence
    value = {name: x[0] for name, x in records.statistics(design, lot).items()}
    sums, n = {key: x[..., 0, :] for key, x in lot.items()}, design["n",]
    # The sum of squares is chi-squared on n at the true parameters, and on no less than n - p at estimates.
    df, squares = np.maximum(n - parameters, 1), sums["squares",]
    out = {"dispersion": Verdict(squares / df, 1.0, special.chdtr(df, squares), special.chdtrc(n, squares))}
    out["uniformity"] = _chi_squared(value["uniformity"], records.SMOOTH_ORDER)
    if "zeros" in value:
        out["zeros"] = _either_zeros(_zeros(*sums["zeros",]), _unlikely_zeros(*sums["unlikely zeros",]))
    count = Verdict(
        value["outliers"], n * records.OUTLIER_RATE, None, _at_least(value["outliers"], n, records.OUTLIER_RATE)
    )
    out["outliers"] = _either(count, -np.expm1(n * np.log1p(-2 * special.ndtr(-value[LARGEST]))))
    for name in records.trend_names(design):
        out[name] = _chi_squared(value[name], trend.explained(design, lot, name)[1])
    for _, name in (key for key in design if key[0] == "slopes"):
        above = special.chdtrc(design["slopes", name], sums["slope", name])
        out[f"slope:{name}"] = Verdict(value[f"slope:{name}"], 1.0, None, above)
    if "serial" in value:  # each estimate can move the sum of products by about one, as in Durbin and Watson's bounds
        total, sd = sums["serial",][0], np.sqrt(sums["serial",][1])
        below, above = (special.ndtr((sign * total + parameters) / sd) for sign in (1, -1))
        out["serial"] = Verdict(value["serial"], 0.0, below, above)
    return _skip_empty(out, design, lot)


def _chi_squared(statistic: np.ndarray, df: np.ndarray | int) -> Verdict:
    return Verdict(statistic, df, None, special.chdtrc(df, np.maximum(statistic, 0)))


def simulated(evidence: Evidence, parameters: np.ndarray) -> dict[str, Verdict]:
    """For conditional residuals, against those of simulated data whose modes were solved afresh."""
    design, last = evidence.design, {}

    def statistics(lot: Sums) -> Sums:
        last.update(lot)
        return records.statistics(design, lot)

    allowance = {"dispersion": parameters / np.maximum(design["n",], 1)}
    out = monte_carlo(evidence.draws, statistics, allowance)
    out["outliers"] = _either(out["outliers"], out.pop(LARGEST).above)
    if "zeros" in out:
        excess, count = out.pop("excess zeros"), out["zeros"].statistic
        total = Verdict(count, count - excess.statistic + excess.expected, excess.below, excess.above)
        out["zeros"] = _either_zeros(total, out.pop("unlikely zeros").above)
    for name in out.keys() - {"dispersion", "zeros", "serial"}:
        out[name].below = None
    return _skip_empty(out, design, last)


def _skip_empty(out: dict[str, Verdict], design: Sums, lot: Sums) -> dict[str, Verdict]:
    for name in records.trend_names(design):
        what = "the covariate" if ":" in name else "the fixed predictor"
        out[name].skip(trend.explained(design, lot, name)[1] < 1, f"{what} does not vary")
    for _, name in (key for key in design if key[0] == "slopes"):
        out[f"slope:{name}"].skip(design["numbers", name] == 0, NO_NUMBERS)
        out[f"slope:{name}"].skip(design["slopes", name] == 0, "the covariate does not vary within clusters")
    if "serial" in out:
        out["serial"].skip(design["pairs",] == 0, "no cluster has two records")
    return out
