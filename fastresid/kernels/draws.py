"""Random draws that are pure functions of a 64-bit key, so no result depends on blocks, threads or files.

A rejection sampler makes one attempt and gives NaN where it fails: a loop would run as long as its slowest lane.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fastresid.kernels.numerics.elementary import log, log1p, once
from fastresid.kernels.numerics.special import stirling
from fastresid.kernels.quantile import score

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
INVERSION_LIMIT = 10.0  # of a count's mean; transformed rejection is valid from here up


def mix(x: Any) -> Any:
    """Scrambles uint64 arrays of NumPy or JAX one to one, with SplitMix64's constants (Steele, Lea and Flood 2014)."""
    x = x + _GOLDEN
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def advance(counter: Any) -> Any:
    """What to add to a key to move that far along its stream."""
    return counter * _GOLDEN


def uniform(key: Array, counter: Any) -> Array:
    """Strictly between 0 and 1."""
    bits = mix(key + advance(counter)) >> np.uint64(12) | np.uint64(0x3FF0000000000000)
    return once(lax.bitcast_convert_type(bits, jnp.float64) - (1 - 2.0**-53))


def normal(key: Array, counter: Any) -> Array:
    u = uniform(key, counter)
    return score(u < 0.5, log(jnp.where(u < 0.5, u, 1 - u)))


def log_gamma(key: Array, counter: Any, shape: Array) -> Array:
    """The logarithm of a standard gamma variable, by Marsaglia and Tsang (2000). A small shape would underflow."""
    d = jnp.where(shape < 1, shape + 1, shape) - 1 / 3
    x = normal(key, counter)
    c = x / jnp.sqrt(9 * d)
    log_v = 3 * log1p(c)
    accept = log(uniform(key, counter + 1)) < x * x / 2 + d * (log_v - c * (3 + c * (3 + c)))
    return jnp.where(
        accept, log(d) + log_v + jnp.where(shape < 1, log(uniform(key, counter + 2)) / shape, 0.0), jnp.nan
    )


def count_by_inversion(key: Array, counter: Any, n: Array, p: Array) -> Array:
    """Binomial, with p at most one half. NaN where the mean is too large for this method."""
    u, odds, small = uniform(key, counter), p / (1 - p), n * p < INVERSION_LIMIT

    def terms(state: Any) -> Any:
        k, term, left, count = state
        for step in range(8):
            left -= term
            count += left > 0
            term *= (n - (k + step)) * odds * (1 / (k + step + 1))
        return k + 8, term, left, count

    start = (0.0, jnp.exp(n * log1p(-p)), jnp.where(small, u, 0.0), jnp.zeros_like(u))
    count = lax.while_loop(lambda state: (state[0] < 64) & jnp.any(state[2] > 0), terms, start)[3]
    return jnp.where(small, jnp.minimum(count, n), jnp.nan)


def _log_rise(x: Array, step: Array) -> Array:
    """log(gamma(x + step) / gamma(x) / x^step)."""
    return (x + step - 0.5) * log1p(step / x) - step + stirling(x + step) - stirling(x)


def count_by_rejection(key: Array, counter: Any, n: Array, p: Array) -> Array:
    """Binomial, with p at most one half, by Hörmann's (1993) transformed rejection."""
    u, sd = uniform(key, counter) - 0.5, jnp.sqrt(n * p * (1 - p))
    b, inside = 1.15 + 2.53 * sd, 0.5 - jnp.abs(u)
    a = -0.0873 + 0.0248 * b + 0.01 * p
    k = jnp.floor((2 * a / inside + b) * u + n * p + 0.5)

    # The density relative to the mode's, as two ratios of factorials: one for successes and one for failures.
    mode = jnp.floor((n + 1) * p)
    ratio = (k - mode) * log(p * (n - mode + 1) / ((1 - p) * (mode + 1)))
    ratio -= _log_rise(mode + 1, k - mode) + _log_rise(n - mode + 1, mode - k)
    height = uniform(key, counter + 1) * (2.83 + 5.1 / b) * sd / (a / (inside * inside) + b)
    accept = (k >= 0) & (k <= n) & (log(height) <= ratio)
    return jnp.where(accept, k, jnp.nan)
