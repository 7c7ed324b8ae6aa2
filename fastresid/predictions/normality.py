"""The usual tests that NPDE are standard normal."""

from typing import Any

import numpy as np

_SHAPIRO_LIMIT = 5000  # Royston's approximation holds up to here


def normality_tests(values: np.ndarray, below: np.ndarray, replicates: int) -> list[dict[str, Any]]:
    """below: the count of simulations that each value was made from."""
    from scipy import stats  # slow to import

    n = len(values)
    methods = {"mean": "t test", "variance": "chi-squared, two-sided", "distribution": "Shapiro-Wilk"}
    found: dict[str, tuple[float | None, float | None]] = dict.fromkeys(methods, (None, None))
    if n > 1:
        variance = values.var(ddof=1)
        tails = stats.chi2.cdf((n - 1) * variance, n - 1), stats.chi2.sf((n - 1) * variance, n - 1)
        found["variance"] = variance, 2 * min(tails)
    if n > 2 and np.ptp(values) > 0:
        found["mean"] = values.mean(), stats.ttest_1samp(values, 0).pvalue
        if n <= _SHAPIRO_LIMIT:
            found["distribution"] = tuple(stats.shapiro(values))
        else:
            # Under the model each of the K + 1 ranks is equally likely. Against a continuous normal, the steps alone
            # would reject a correct model with enough records.
            shares = np.cumsum(np.bincount(below, minlength=replicates + 1)) / n
            distance = np.abs(shares - np.arange(1, replicates + 2) / (replicates + 1)).max()
            found["distribution"] = distance, stats.kstwobign.sf(distance * np.sqrt(n))
            methods["distribution"] = "Kolmogorov-Smirnov on the ranks"
    p_values = [p for _, p in found.values() if p is not None]
    found["global"], methods["global"] = (None, min(1.0, 3 * min(p_values)) if p_values else None), "Bonferroni"
    return [
        {"test": test, "method": methods[test], "n_records": n, "statistic": statistic, "p_value": p}
        for test, (statistic, p) in found.items()
    ]
