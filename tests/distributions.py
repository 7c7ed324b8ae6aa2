"""The distributions that SciPy lacks, by brute force from their definitions.

Each has SciPy's `stats` and `rvs`; `log_density`; and `steps`, the chances below, at and above an outcome.
"""

import numpy as np
from scipy import special, stats


class FromSciPy:
    def __init__(self, frozen):
        self.frozen, self.discrete = frozen, hasattr(frozen.dist, "pmf")

    def __getattr__(self, name):
        return getattr(self.frozen, name)

    def log_density(self, y):
        return self.logpmf(y) if self.discrete else self.logpdf(y)

    def steps(self, y):
        if not self.discrete:
            return self.cdf(y), 0.0, self.sf(y)
        if self.dist.name != "betabinom":
            return self.cdf(y - 1), self.pmf(y), self.sf(y)
        k = np.arange(self.args[0] + 1).reshape(-1, *[1] * np.ndim(self.args[1]))  # SciPy gets this sf by subtraction
        return tuple((self.pmf(k) * side).sum(axis=0) for side in (k < y, k == y, k > y))


class Lognormal(FromSciPy):
    def __init__(self, mu, sigma):
        variance = np.log1p((sigma / mu) ** 2)
        super().__init__(stats.lognorm(np.sqrt(variance), scale=mu * np.exp(-variance / 2)))

    def stats(self):
        """SciPy's own variance subtracts 1 from an exponential."""
        return self.mean(), self.mean() ** 2 * np.expm1(self.args[0] ** 2)


def _leading(values, *arrays):
    return values.reshape(-1, *[1] * np.broadcast(*arrays).ndim)


class Tweedie:
    def __init__(self, mu, phi, power):
        self.mu, self.phi, self.power = mu, phi, power
        self.count, self.shape = mu ** (2 - power) / phi / (2 - power), (2 - power) / (power - 1)
        self.scale = phi * (power - 1) * mu ** (power - 1)

    def _parts(self, y):
        most = np.max(y) ** (2 - self.power) / self.phi / (2 - self.power)
        n = _leading(np.arange(1.0, most + 12 * most**0.5 + 40), y, self.mu)
        return n, stats.poisson(self.count), stats.gamma(n * self.shape, scale=self.scale)

    def log_density(self, y):
        n, number, total = self._parts(y)
        return np.where(y > 0, special.logsumexp(number.logpmf(n) + total.logpdf(y + (y == 0)), axis=0), -self.count)

    def steps(self, y):
        (n, number, total), zero = self._parts(y), np.exp(-self.count)
        below, above = ((number.pmf(n) * tail(y)).sum(axis=0) for tail in (total.cdf, total.sf))
        # Far below the mean, the upper tail lies in more parts than were summed.
        return below + zero * (y > 0), zero * (y == 0), np.where(below + zero < 0.5, 1 - below - zero, above)

    def stats(self):
        return self.mu, self.phi * self.mu**self.power

    def rvs(self, size, random_state):
        return random_state.gamma(random_state.poisson(self.count, size) * self.shape, self.scale)


class OrderedBeta:
    def __init__(self, mu, precision, lower_cut, upper_cut):
        eta, self.beta = special.logit(mu), stats.beta(mu * precision, (1 - mu) * precision)
        self.zero, self.one = special.expit(lower_cut - eta), special.expit(eta - upper_cut)
        self.between = np.where(
            eta < 0, special.expit(eta - lower_cut) - self.one, special.expit(upper_cut - eta) - self.zero
        )

    def log_density(self, y):
        inside = np.log(self.between) + self.beta.logpdf(np.where(y % 1, y, 0.5))
        return np.where(y == 0, np.log(self.zero), np.where(y == 1, np.log(self.one), inside))

    def steps(self, y):
        below = self.zero * (y > 0) + self.between * self.beta.cdf(y)
        return below, self.zero * (y == 0) + self.one * (y == 1), self.one * (y < 1) + self.between * self.beta.sf(y)

    def stats(self):
        mean, variance = self.beta.stats()
        first = self.one + self.between * mean
        return first, self.zero * first**2 + self.one * (1 - first) ** 2 + self.between * (
            variance + (mean - first) ** 2
        )

    def rvs(self, size, random_state):
        u, inside = random_state.random(size), self.beta.rvs(size, random_state=random_state)
        return np.where(u < self.zero, 0.0, np.where(u > 1 - self.one, 1.0, inside.clip(1e-300, 1 - 1e-16)))


class GeneralisedPoisson:
    def __init__(self, mu, phi):
        self.mu, self.phi, self.rate, self.spread = mu, phi, mu / phi**0.5, 1 - phi**-0.5

    def _log_term(self, k):
        bracket = self.rate + self.spread * k
        value = np.log(self.rate) + special.xlogy(k - 1, np.abs(bracket)) - bracket - special.gammaln(k + 1)
        return np.where((bracket > 0) | (k == 1), value, -np.inf)

    def _table(self, most):
        k = _leading(np.arange(most + 12 * (most * self.phi) ** 0.5 + 40 * self.phi**1.5 + 30), self.mu)
        return k, np.exp(self.log_density(k))

    def log_density(self, y):
        if self.phi >= 1:
            return self._log_term(y)
        total = np.exp(self._log_term(_leading(np.arange(200.0), self.mu))).sum(axis=0)
        return self._log_term(y) - np.log(np.where(self.mu < 50, total, 1.0))

    def steps(self, y):
        k, chances = self._table(y)
        below, at, above = ((chances * side).sum(axis=0) for side in (k < y, k == y, k > y))
        return below, at, np.where(self.mu > y + 1, 1 - below - at, above)

    def stats(self):
        if self.phi >= 1:
            return self.mu, self.mu * self.phi
        k, chances = self._table(50)
        mean = (k * chances).sum(axis=0)
        variance = ((k - mean) ** 2 * chances).sum(axis=0)
        return np.where(self.mu < 50, mean, self.mu), np.where(self.mu < 50, variance, self.mu * self.phi)

    def rvs(self, size, random_state):
        return (self._table(np.max(self.mu))[1].cumsum(axis=0) < random_state.random(size)).sum(axis=0)


class Truncated:
    def __init__(self, whole):
        self.whole, self.zero, self.positive = whole, *whole.steps(0)[1:]

    def log_density(self, y):
        return self.whole.log_density(y) - np.log(self.positive)

    def steps(self, y):
        below = sum(np.exp(self.log_density(k)) for k in range(1, int(y)))
        return below, *(chance / self.positive for chance in self.whole.steps(y)[1:])

    def stats(self):
        mean, variance = self.whole.stats()
        return mean / self.positive, variance / self.positive - self.zero * (mean / self.positive) ** 2

    def rvs(self, size, random_state):
        y = np.zeros(size)
        while not y.all():
            y = np.where(y > 0, y, self.whole.rvs(size, random_state=random_state))
        return y
