"""Uniformity: Neyman's smooth test of the residuals' whole distribution."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erf

from fastresid.glmm.checks.evidence import Check, Residuals, Verdict, chi_squared
from fastresid.kernels.numerics.elementary import once

ORDER = 4


class Uniformity(Check):
    name = "uniformity"

    @staticmethod
    def terms(residuals: Residuals, inputs: None) -> list[Any]:
        """The powers of a score that is uniform between -1 and 1."""
        u = once(erf(residuals.z * jnp.sqrt(0.5)))
        return [u**k for k in range(1, ORDER + 1)]

    def statistics(self, design: np.ndarray, sums: list[np.ndarray]) -> list[np.ndarray]:
        n = np.maximum(design, 1)
        m1, m2, m3, m4 = (total / n for total in sums)
        legendre = (m1, (3 * m2 - 1) / 2, (5 * m3 - 3 * m1) / 2, (35 * m4 - 30 * m2 + 3) / 8)
        return [n * sum((2 * k + 1) * mean**2 for k, mean in enumerate(legendre, 1))]

    def exact(self, design: np.ndarray, sums: list[np.ndarray], parameters: np.ndarray) -> Verdict:
        return chi_squared(self.statistics(design, sums)[0], ORDER)
