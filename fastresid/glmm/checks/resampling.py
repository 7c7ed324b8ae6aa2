"""From simulated units to the totals of whole data sets, and from those to tail probabilities."""

import functools

import numpy as np
from scipy import special

_TIE = 1e-6  # discrete outcomes tie, and rounding must not decide


@functools.lru_cache(64)
def _permutation(size: int, turn: int) -> np.ndarray:
    return np.random.default_rng([size, turn]).permutation(size).astype(np.int32)


def _shuffled(length: int, size: int, turn: int) -> np.ndarray:
    """So many places in an array, in a random order, and each as often as the next."""
    places = _permutation(1 << (max(length, size) - 1).bit_length(), turn)
    if len(places) == length == size:
        return places
    return places[:size] % length if length < size else places[places < length][:size]


def _sums(values: np.ndarray, pool: np.ndarray, count: int, size: int) -> np.ndarray:
    """`size` sums, each of `count` rows drawn from the pool. Sums of 2, 4, 8, ... rows are made from each other."""
    total = np.zeros((size, values.shape[1]), values.dtype)
    for level in range(count.bit_length()):
        if level > 1 and len(pool) == size:
            values = values + values.take(_shuffled(size, size, 2 * level - 1), axis=0)
        elif level:
            halves = pool[_shuffled(len(pool), 2 * max(size, len(pool) // 2), 2 * level - 1)].reshape(2, -1)
            values, pool = values.take(halves[0], axis=0) + values.take(halves[1], axis=0), np.arange(halves.shape[1])
        if count >> level & 1:
            total += values.take(pool[_shuffled(len(pool), size, 2 * level)], axis=0)
    return total


def resampled(scores: np.ndarray, weights: np.ndarray, repeats: np.ndarray, size: int) -> np.ndarray:
    """(scores, size): totals of whole data sets, with exactly the mean and the variance that the units give them."""
    totals, single, shares = np.zeros((size, scores.shape[1]), np.float32), scores.astype(np.float32), weights / repeats
    for share in np.unique(shares):
        pool = np.flatnonzero(shares == share).repeat(repeats[shares == share])
        totals += _sums(single, pool, max(round(len(pool) * share), 1), size)
    totals = np.ascontiguousarray(totals.T)
    totals -= totals.mean(axis=1, keepdims=True, dtype=float)
    scale = np.sqrt(
        np.einsum("i,ij,ij->j", weights, scores, scores)
        / np.maximum(np.einsum("ij,ij->i", totals, totals) / size, 1e-30)
    )
    return totals * scale[:, None].astype(np.float32)


class Tails:
    """Of a statistic, from its draws.

    If `smooth`, a tail is that of the shifted gamma with their first three moments, kept within a standard error of
    the share of draws. So it is steadier than that share, and goes on past the last draw.
    """

    def __init__(self, draws: np.ndarray, *, smooth: bool) -> None:
        self._draws, self._smooth = draws, smooth
        self._mean, self._sd = float(draws.mean()), max(float(draws.std()), 1e-30)
        z = (draws - self._mean) / self._sd
        skew = float((z * z * z).mean())
        self._skew = skew if abs(skew) > 1e-2 else 1e-2

    def beyond(self, x: float, side: int = 1) -> float:
        count, size = int(np.count_nonzero(side * (self._draws - x) >= -_TIE * (1 + abs(x)))), len(self._draws)
        if not self._smooth:
            return (count + 1) / (size + 1)
        # Wilson and Hilferty's cube root
        z = 6 / self._skew * (np.cbrt(1 + self._skew / 2 * (x - self._mean) / self._sd) - 1) + self._skew / 6
        error = np.sqrt(count * (1 - count / size))
        return float(np.clip(special.ndtr(-side * z), (count - error) / size, (count + error + 1) / size))

    def own_p_values(self, *, both_sides: bool) -> np.ndarray:
        """Of each draw among the others."""
        size = len(self._draws)
        above = np.empty(size, np.float32)
        above[np.argsort(self._draws)] = np.arange(size - 0.5, 0, -1) / size
        return 2 * np.minimum(above, 1 - above) if both_sides else above
