"""Targets and kinds: their names, and which combinations exist."""

from collections.abc import Iterable, Sequence

from fastresid.engine.heldout.integrate import NODES
from fastresid.engine.targets import HELD_OUT
from fastresid.errors import FastresidError, choose, names
from fastresid.kernels.families import FAMILIES
from fastresid.model.glmm import GLMM

TARGETS = {
    "conditional": "at each cluster's estimated random effects: how well the observed clusters are fitted",
    "typical": "at random effects of zero: how far records lie from the typical cluster",
    "marginal": "averaged over the random effects: how well a new cluster is predicted",
    "loo": "given the cluster's other records: whether a record surprises, without its own pull on its cluster",
    "sequential": "given the cluster's earlier records: under the model, quantile residuals are independent N(0, 1)",
}
KINDS = ("mean", "variance", "response", "pearson", "deviance", "quantile", "log_density")


def column_name(target: str, kind: str) -> str:
    return f"{target}_{kind}" if kind in ("mean", "variance", "log_density") else f"{target}_{kind}_resid"


def check_targets(model: GLMM, target: str | Sequence[str] | None) -> list[str]:
    targets = names(target)
    if not targets:
        raise FastresidError(f"Name a target: {', '.join(TARGETS)}.")
    for name in targets:
        if name == "population":
            raise FastresidError(
                "For a GLMM, 'population' could mean 'typical' (random effects at zero) or 'marginal' "
                "(averaged over them). Name one of those."
            )
        if name == "individual":
            raise FastresidError("For a GLMM, the individual prediction is called 'conditional'. Use that name.")
        if choose("target", name, TARGETS) not in ("conditional", "typical"):
            require_population(model, f"{name} predictions")
        if name in HELD_OUT:
            if reason := lacks_held_out(model):
                raise FastresidError(f"The {name} target needs {reason}. Use the conditional or marginal target.")
            require_distribution(model, f"{name} predictions")
    return targets


def lacks_held_out(model: GLMM) -> str | None:
    """What the loo and sequential targets need that this model lacks, if anything."""
    if len(model.factors) > 1:
        return f"one grouping factor, and the model has {len(model.factors)}"
    terms = sum(len(block.terms) for block in model.random)
    if terms > max(NODES) and (model.family, model.link) != ("gaussian", "identity"):
        return f"at most {max(NODES)} random terms, and the model has {terms}"
    return None


def require_distribution(model: GLMM, what: str) -> None:
    if model.weights and model.distribution.weight_power is None:
        raise FastresidError(
            f"The weights in {model.weights!r} give a {model.family} outcome a variance but no distribution, so there "
            f"are no {what}. Remove them from the model, or use Pearson residuals."
        )


NO_POPULATION = (
    "the model's sds reproduce glmer's modes but are not the population's (conditional_only). Refit it with glmmTMB"
)


def require_population(model: GLMM, what: str) -> None:
    """Refuse work that integrates over the random effects, or draws them, if their distribution is not known."""
    if model.conditional_only:
        raise FastresidError(f"There are no {what}: {NO_POPULATION}, or use the conditional target.")


def lacks(model: GLMM, target: str, kind: str) -> str | None:
    """Why this kind does not exist for the target and model; None if it does."""
    if kind == "deviance":
        if target not in ("conditional", "typical"):
            return "only the conditional and typical targets have a deviance"
        if not FAMILIES[model.family].has_deviance:
            return f"the {model.family} family has no unit deviance"
        if model.zero_inflation:
            return "a zero-inflated model has no unit deviance"
    return None


def check_kinds(model: GLMM, targets: Sequence[str], kind: str | Sequence[str]) -> list[str]:
    kinds = [choose("kind", name, KINDS) for name in names(kind)]
    if not kinds:
        raise FastresidError(f"Name a kind: {', '.join(KINDS)}.")
    if "quantile" in kinds:
        require_distribution(model, "quantile residuals")
    if "log_density" in kinds:
        require_distribution(model, "log densities")
    for target in targets:
        for name in kinds:
            if reason := lacks(model, target, name):
                raise FastresidError(f"There is no {target} {name} residual: {reason}. Ask for another kind or target.")
    return kinds


def refuse_clashes(copied: Iterable[str], made: Iterable[str]) -> None:
    for name in sorted(set(copied) & set(made)):
        raise FastresidError(f"The column {name!r} has the name of a result. Rename it in the input.")
