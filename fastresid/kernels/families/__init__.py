"""The families, one to a file."""

from fastresid.kernels.families.base import Family
from fastresid.kernels.families.continuous.beta import Beta
from fastresid.kernels.families.continuous.gamma import Gamma
from fastresid.kernels.families.continuous.gaussian import Gaussian
from fastresid.kernels.families.continuous.lognormal import Lognormal
from fastresid.kernels.families.continuous.ordbeta import OrderedBeta
from fastresid.kernels.families.continuous.student import Student
from fastresid.kernels.families.continuous.tweedie import Tweedie
from fastresid.kernels.families.counts.betabinomial import BetaBinomial
from fastresid.kernels.families.counts.binomial import Binomial
from fastresid.kernels.families.counts.genpois import GeneralisedPoisson
from fastresid.kernels.families.counts.nbinom1 import NegativeBinomial1
from fastresid.kernels.families.counts.nbinom2 import NegativeBinomial2
from fastresid.kernels.families.counts.poisson import Poisson
from fastresid.kernels.families.counts.truncated import Truncatable, Truncated
from fastresid.kernels.families.inflated import Hurdle, ZeroInflated
from fastresid.kernels.links import REAL

_LISTED: list[Family] = [
    Gaussian(),
    Binomial(),
    Poisson(),
    NegativeBinomial2(),
    NegativeBinomial1(),
    GeneralisedPoisson(),
    Gamma(),
    Lognormal(),
    Tweedie(),
    Student(),
    Beta(),
    OrderedBeta(),
    BetaBinomial(),
]
_TRUNCATED = [Truncated(family) for family in _LISTED if isinstance(family, Truncatable)]
FAMILIES: dict[str, Family] = {family.name: family for family in (*_LISTED, *_TRUNCATED)}
ZERO_INFLATED: dict[str, Family] = {
    name: ZeroInflated(family) if family.has_zeros else Hurdle(family)
    for name, family in FAMILIES.items()
    if family.means != REAL and 1 not in family.atoms
}
