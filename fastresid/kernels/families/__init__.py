"""The families, one to a file."""

from fastresid.kernels.families.base import Family
from fastresid.kernels.families.beta import Beta
from fastresid.kernels.families.betabinomial import BetaBinomial
from fastresid.kernels.families.binomial import Binomial
from fastresid.kernels.families.gamma import Gamma
from fastresid.kernels.families.gaussian import Gaussian
from fastresid.kernels.families.inflated import ZeroInflated
from fastresid.kernels.families.nbinom1 import NegativeBinomial1
from fastresid.kernels.families.nbinom2 import NegativeBinomial2
from fastresid.kernels.families.poisson import Poisson

_LISTED = (Gaussian, Binomial, Poisson, NegativeBinomial2, NegativeBinomial1, Gamma, Beta, BetaBinomial)
FAMILIES: dict[str, Family] = {family.name: family() for family in _LISTED}
ZERO_INFLATED = {name: ZeroInflated(family) for name, family in FAMILIES.items() if family.discrete}
