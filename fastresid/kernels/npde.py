"""Ranks of observations among their simulations, before and after decorrelation (Brendel and others 2006)."""

import jax
import jax.numpy as jnp

# A record is taken as determined by the subject's earlier ones if they leave less than this share of its variance.
_SINGULAR = 1e-10


def _eliminate(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """D and L⁻¹ of L D L', by row operations. L is the Cholesky factor but for a positive scale of each column.

    JAX's own factorisations call LAPACK, which is not set up in a process that only loads compiled kernels.
    """
    size = matrices.shape[-1]

    def step(k: jax.Array, rows: jax.Array) -> jax.Array:
        multiples = jnp.where(jnp.arange(size) > k, rows[:, :, k] / rows[:, k, k, None], 0.0)
        return rows - multiples[..., None] * rows[:, k, None]

    identity = jnp.broadcast_to(jnp.eye(size, dtype=matrices.dtype), matrices.shape)
    rows = jax.lax.fori_loop(0, size - 1, step, jnp.concatenate([matrices, identity], axis=-1))
    return jnp.diagonal(rows, axis1=1, axis2=2), rows[..., size:]


def ranks(simulated: jax.Array, observed: jax.Array, real: jax.Array) -> tuple[jax.Array, ...]:
    """For a block of subjects, padded to one size where `real` is false.

    simulated: (replicates, subjects, records). observed, real: (subjects, records).
    Returns how many simulations lie strictly below each observation, the same after whitening with the lower
    Cholesky factor of the subject's simulated covariance, the simulated means, and which covariances are singular.
    """
    replicates, _, size = simulated.shape
    # Whitening is linear, so the mean cancels from the comparison: only the sign of L⁻¹(simulated - observed) counts.
    gaps = jnp.where(real[..., None], jnp.moveaxis(simulated, 0, -1) - observed[..., None], 0.0)
    mean = gaps.sum(axis=-1) / replicates
    centred = gaps - mean[..., None]
    identity = jnp.eye(size, dtype=gaps.dtype)
    products = jnp.einsum("sik,sjk->sij", centred, centred) + jnp.where(real[..., None], 0.0, identity)
    squares = jnp.diagonal(products, axis1=1, axis2=2)
    pivots, inverse = _eliminate(products)
    free = pivots > _SINGULAR * squares
    varies = squares > replicates * (1e-12 * mean) ** 2  # beyond the rounding of the mean
    singular = ~jnp.all(free & varies, axis=-1) | (real.sum(axis=-1) >= replicates)
    whitened = jnp.einsum("sij,sjk->sik", inverse, gaps)
    below = [jnp.sum(values < 0, axis=-1, dtype=jnp.int32) for values in (gaps, whitened)]
    return *below, observed + mean, singular
