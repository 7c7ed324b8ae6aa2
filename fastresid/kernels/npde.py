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
    # Whitening is linear, so any origin serves the comparison. The first replicate is near the mean, and needs no pass.
    shifted = jnp.where(real[..., None], jnp.moveaxis(simulated - simulated[0], 0, -1), 0.0)
    mean = shifted.sum(axis=-1) / replicates
    products = jnp.einsum("sik,sjk->sij", shifted, shifted) - replicates * mean[:, :, None] * mean[:, None, :]
    products += jnp.where(real[..., None], 0.0, jnp.eye(size, dtype=shifted.dtype))
    squares = jnp.diagonal(products, axis1=1, axis2=2)
    pivots, inverse = _eliminate(products)
    free = pivots > _SINGULAR * squares
    varies = squares > replicates * (1e-12 * (simulated[0] + mean - observed)) ** 2
    singular = ~jnp.all(free & (varies | ~real), axis=-1) | (real.sum(axis=-1) >= replicates)
    gap = jnp.where(real, observed - simulated[0], 0.0)
    whitened = jnp.einsum("sij,sjk->sik", inverse, shifted), jnp.einsum("sij,sj->si", inverse, gap)
    counts = (jnp.where(values < own[..., None], 1.0, 0.0).sum(axis=-1) for values, own in ((shifted, gap), whitened))
    return *(count.astype(jnp.int32) for count in counts), simulated[0] + mean, singular
