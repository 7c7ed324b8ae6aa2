# ---- lme4 ----

# With a free scale, glmer's value of it gives the modes, but is far from the sd of the population.
check_glmer_modes <- function(fit, family, weights) {
  part <- function(name) lme4::getME(fit, name)
  mu <- part("mu")
  score <- otherwise(weights, 1) * (part("y") - mu) * family$mu.eta(family$linkfun(mu)) / family$variance(mu)
  u <- part("u")
  if (sum((as.vector(part("Lambdat") %*% (part("Zt") %*% score)) - u)^2) > 0.01 * sum(u^2) + 1e-12) {
    refuse("this glmer fit's modes do not follow from its variances. Fit the model with glmmTMB.")
  }
}

# glmmTMB's name for one of the covariance structures of lme4 2.0.
lme4_kind <- function(structure) {
  kinds <- if (isTRUE(attr(structure, "hom"))) c("homdiag", "homcs", "ar1") else c("diag", "cs", "hetar1")
  kinds[match(class(structure)[1], paste0("Covariance.", c("diag", "cs", "ar1")))]
}

from_lme4 <- function(fit) {
  part <- function(name) lme4::getME(fit, name)
  family <- stats::family(fit)
  name <- family_name(family, glm_families)
  frame <- stats::model.frame(fit)
  outcome <- glm_outcome(name, frame, part("y"))
  free_scale <- name %in% c("gaussian", "gamma")
  sigma <- if (free_scale) stats::sigma(fit) else 1
  shared <- if (name == "nbinom2") list(theta = environment(family$aic)$.Theta) else scale_parameter(name, sigma^2)
  conditional_only <- lme4::isGLMM(fit) && free_scale
  if (conditional_only) check_glmer_modes(fit, family, outcome$weights)

  # lme4 shrinks the modes with sigma * Lambda, which for glmer is not what every version's VarCorr prints.
  root <- part("Lambdat")
  terms <- part("cnms")
  starts <- part("Gp")
  covariances <- lapply(seq_along(terms), function(k) {
    own <- starts[k] + seq_along(terms[[k]])
    sigma^2 * crossprod(as.matrix(root[own, own, drop = FALSE]))
  })
  blocks <- lapply(random_blocks(terms, part("flist"), part("Z"), as.vector(part("b")), covariances), with_values)
  for (k in seq_along(blocks)) blocks[[k]]$kind <- lme4_kind(attr(fit, "reCovs")[[k]])

  design <- part("X")
  fixed <- as.vector(design %*% part("beta")) + part("offset")
  formula <- tryCatch(stats::terms(fit), error = function(e) NULL) # a fit built from lme4's modules may have none
  if (!is.null(attr(design, "scaled:scale"))) { # autoscale = TRUE, which fixef() and vcov() undo
    design <- stats::model.matrix(formula, frame, attr(design, "contrasts"))[, colnames(design), drop = FALSE]
  }
  progress <- fit@optinfo$conv
  c(outcome, list(
    family = name, link = family$link, shared = shared, frame = frame, formula = formula,
    design = design, beta = lme4::fixef(fit),
    beta_errors = standard_errors(diag(as.matrix(stats::vcov(fit, correlation = FALSE))), ncol(design)),
    fixed = fixed, predictor = if (lme4::isGLMM(fit)) fit@resp$eta else part("mu"), blocks = blocks,
    n_fixed = ncol(design), n_parameters = stats::nobs(fit) - stats::df.residual(fit),
    conditional_only = conditional_only, converged = all(progress$opt == 0, progress$lme4$code == 0)
  ))
}
