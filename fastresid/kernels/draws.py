"""Random draws that are pure functions of a 64-bit key, so no result depends on blocks, threads or files."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fastresid.kernels.numerics.elementary import exp, log, log1p, once
from fastresid.kernels.numerics.segments import apart, take
from fastresid.kernels.numerics.special import log_rise, signed_score
from fastresid.kernels.numerics.tails import HUGE

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
INVERSION_LIMIT = 10.0  # of a count's mean; transformed rejection is valid from here up
_ATTEMPTS = 200  # of a rejection sampler; each succeeds more often than not
_PER_ATTEMPT = 4  # places in a key's stream
STRETCH = _PER_ATTEMPT * (_ATTEMPTS + 1)  # of a key's stream, for one random variable
_QUEUE = 32  # records that take turns in one lane: the bits of a mask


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
    return signed_score(u < 0.5, log(jnp.where(u < 0.5, u, 1 - u)))


def log_gamma(key: Array, counter: Any, shape: Array) -> Array:
    """The logarithm of a standard gamma variable, by Marsaglia and Tsang (2000). NaN if it is rejected."""
    d = jnp.where(shape < 1, shape + 1, shape) - 1 / 3
    x = normal(key, counter)
    c = x / jnp.sqrt(9 * d)
    log_v = 3 * log1p(c)
    accept = log(uniform(key, counter + 1)) < x * x / 2 + d * (log_v - c * (3 + c * (3 + c)))
    return jnp.where(
        accept, log(d) + log_v + jnp.where(shape < 1, log(uniform(key, counter + 2)) / shape, 0.0), jnp.nan
    )


class _Inversion(NamedTuple):
    tried: Any  # counts
    chance: Array  # of the next
    left: Array  # of the uniform
    passed: Array  # counts whose chances it has outlasted


def count_by_inversion(key: Array, counter: Any, n: Array, p: Array) -> Array:
    """Binomial, with p at most one half. NaN where the mean is too large for this method."""
    u, odds, small = uniform(key, counter), p / (1 - p), n * p < INVERSION_LIMIT

    def terms(state: _Inversion) -> _Inversion:
        k, term, left, count = state
        for step in range(8):
            left -= term
            count += left > 0
            term *= (n - (k + step)) * odds * (1 / (k + step + 1))
        return _Inversion(k + 8, term, left, count)

    start = _Inversion(0.0, exp(n * log1p(-p)), jnp.where(small, u, 0.0), jnp.zeros_like(u))
    count = lax.while_loop(lambda state: (state.tried < 64) & jnp.any(state.left > 0), terms, start).passed
    return jnp.where(small, jnp.minimum(count, n), jnp.nan)


def count_by_rejection(key: Array, counter: Any, n: Array, p: Array) -> Array:
    """Binomial, with p at most one half, by Hörmann's (1993) transformed rejection. NaN if it is rejected."""
    u, sd = uniform(key, counter) - 0.5, jnp.sqrt(n * p * (1 - p))
    b, inside = 1.15 + 2.53 * sd, 0.5 - jnp.abs(u)
    a = -0.0873 + 0.0248 * b + 0.01 * p
    k = jnp.floor((2 * a / inside + b) * u + n * p + 0.5)

    # The density relative to the mode's, as two ratios of factorials: one for successes and one for failures.
    mode = jnp.floor((n + 1) * p)
    ratio = (k - mode) * log(p * (n - mode + 1) / ((1 - p) * (mode + 1)))
    ratio -= log_rise(mode + 1, k - mode) + log_rise(n - mode + 1, mode - k)
    height = uniform(key, counter + 1) * (2.83 + 5.1 / b) * sd / (a / (inside * inside) + b)
    accept = (k >= 0) & (k <= n) & (log(height) <= ratio)
    return jnp.where(accept, k, jnp.nan)


class _Queues(NamedTuple):
    waiting: Array  # for each lane, a bit for each of its records that still needs a value
    attempts: Array  # that the record at its head has made
    values: Array


def _until_accepted(attempt: Callable[..., Array], keys: Array, counter: int, values: Array, *args: Any) -> Array:
    """`values`, with each NaN replaced by that record's first accepted attempt.

    A loop over all records would repeat them all until the unluckiest succeeds. So each lane works through a queue of
    records, where luck evens out. A record's attempts follow its own counter, so its draw is the same in any company.
    """
    size, lanes = len(keys), -(-len(keys) // _QUEUE)
    values, lane = jnp.pad(values, (0, lanes * _QUEUE - size)), jnp.arange(lanes, dtype=jnp.int32)
    possible = functools.reduce(jnp.logical_and, map(jnp.isfinite, args), jnp.isnan(values[:size]))
    rows = jnp.pad(possible, (0, lanes * _QUEUE - size)).reshape(_QUEUE, lanes)
    waiting = functools.reduce(jnp.bitwise_or, (row.astype(jnp.uint32) << np.uint32(k) for k, row in enumerate(rows)))

    def serve(queues: _Queues) -> _Queues:
        head = queues.waiting & -queues.waiting
        place = jnp.minimum(lax.population_count(head - 1).astype(jnp.int32), _QUEUE - 1) * lanes + lane
        key, *own = (
            apart(take(x, jnp.minimum(place, size - 1)), lane[0] > place[0]) if jnp.ndim(x) else x
            for x in (keys, *args)
        )
        value = once(attempt(key, counter + _PER_ATTEMPT * queues.attempts, *own))
        over = ~jnp.isnan(value) | (queues.attempts == _ATTEMPTS)
        values = queues.values.at[jnp.where(head > 0, place, len(queues.values))].set(value, mode="drop")
        return _Queues(
            jnp.where(over, queues.waiting ^ head, queues.waiting), jnp.where(over, 0, queues.attempts + 1), values
        )

    start = _Queues(waiting, jnp.zeros(lanes, jnp.uint64), values)
    return lax.while_loop(lambda queues: jnp.any(queues.waiting > 0), serve, start).values[:size]


def inside(y: Array, high: float = np.inf) -> Array:
    """A draw that lies strictly between 0 and `high`, but may have been rounded to either."""
    return jnp.clip(y, np.finfo(float).tiny, np.nextafter(high, 0))


class Draws:
    """Independent draws, one for each key. Each call takes the next stretch of the keys' streams."""

    def __init__(self, keys: Array, real: Array) -> None:
        self._keys, self.real, self._used = keys, real, 0

    def _counter(self) -> Any:
        start, self._used = self._used, self._used + STRETCH
        return np.array([start], np.uint64)

    def uniform(self) -> Array:
        return uniform(self._keys, self._counter())

    def normal(self) -> Array:
        return normal(self._keys, self._counter())

    def _log_gamma(self, shape: Any) -> Array:
        """As a logarithm, since a draw of small shape would underflow."""
        return _until_accepted(log_gamma, self._keys, self._counter(), jnp.where(self.real, jnp.nan, 0.0), shape)

    def gamma(self, shape: Any) -> Array:
        return exp(self._log_gamma(shape))

    def beta(self, a: Any, b: Any) -> tuple[Array, Array]:
        """With its complement."""
        odds = exp(self._log_gamma(a) - self._log_gamma(b))
        return 1 / (1 + 1 / odds), 1 / (1 + odds)

    def _count(self, n: Any, p: Array) -> Array:
        counter, p = self._counter(), once(jnp.where(self.real, p, 0.0))
        counts = jnp.where(self.real, count_by_inversion(self._keys, counter, n, p), 0.0)
        return _until_accepted(count_by_rejection, self._keys, counter + _PER_ATTEMPT, counts, n, p)

    def poisson(self, mean: Array) -> Array:
        """Past 1e30 a count differs from its mean by less than rounding."""
        return jnp.where(mean < 1e30, self._count(jnp.float64(HUGE), jnp.where(mean < 1e30, mean, 0) / HUGE), mean)

    def binomial(self, n: Any, p: Array, comp: Array) -> Array:
        """`n` is None for a single trial."""
        if n is None:
            return (self.uniform() < p).astype(p.dtype)
        count = self._count(n, jnp.minimum(p, comp))
        return jnp.where(p <= comp, count, n - count)


def normals(keys: Array) -> Array:
    """One for each key."""
    return Draws(keys, jnp.bool_(True)).normal()
