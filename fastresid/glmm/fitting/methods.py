"""How a model's likelihood is computed."""

from fastresid.engine.binding.batch import Batch
from fastresid.engine.likelihood.laplace import MAX_CROSSED, crowded
from fastresid.engine.likelihood.rules import LADDERS
from fastresid.engine.likelihood.sample import Sample
from fastresid.errors import FastresidError, choose
from fastresid.glmm.requests import require_distribution
from fastresid.kernels.families.base import is_linear_gaussian
from fastresid.kernels.links import LINKS
from fastresid.model.glmm import GLMM


def takes_quadrature(model: GLMM) -> bool:
    return len(model.factors) < 2 and sum(len(effect.terms) for effect in model.random) <= max(LADDERS)


def is_linear(model: GLMM) -> bool:
    return is_linear_gaussian(model.distribution, LINKS[model.link])


def chosen_method(model: GLMM, method: str) -> str:
    """The name of the method that will be used. Where there is a closed form, both of the others give it."""
    choose("method", method, ("auto", "quadrature", "laplace"))
    require_distribution(model, "likelihoods")
    if is_linear(model) or not model.random:
        return "exact"
    if method == "quadrature" and not takes_quadrature(model):
        raise FastresidError(f"Quadrature needs one grouping factor of at most {max(LADDERS)} terms. Use laplace.")
    return "quadrature" if method != "laplace" and takes_quadrature(model) else "laplace"


def refuse_crowded(batch: Batch, sample: Sample) -> None:
    for group, count in crowded(sample).items() if len(sample.factors) > 1 else ():
        raise FastresidError(
            f"{batch.name(group) or 'The model'} has {count:,} linked random effects outside its largest factor, and "
            f"the likelihood allows {MAX_CROSSED:,}. Drop a factor or a slope."
        )
