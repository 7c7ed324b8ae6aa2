# ---- lm, glm and MASS::glm.nb ----

# The response as glm() models it: a factor's first level is failure, and a matrix gives a proportion.
numeric_response <- function(frame) {
  y <- frame[[1]]
  if (is.factor(y)) y <- y != levels(y)[1]
  if (NCOL(y) == 2) y <- y[, 1] / pmax(rowSums(y), 1)
  as.double(y)
}

from_stats <- function(fit) {
  linear <- !inherits(fit, "glm")
  estimated_theta <- inherits(fit, "negbin")
  family <- if (linear) stats::gaussian() else fit$family
  name <- family_name(family, glm_families)
  lost <- function(...) refuse_lost_data("model = TRUE")
  frame <- otherwise(fit[["model"]], tryCatch(stats::model.frame(fit), error = lost))
  design <- tryCatch(stats::model.matrix(fit$terms, frame, fit$contrasts), error = lost)
  if (!identical(dim(design), c(length(fit$residuals), length(fit$coefficients)))) lost()
  estimated <- !is.na(fit$coefficients)
  design <- design[, estimated, drop = FALSE]
  beta <- as.double(fit$coefficients[estimated])
  fixed <- as.vector(design %*% beta) + as.vector(otherwise(fit$offset, 0))
  predictor <- if (linear) fit$fitted.values else fit$linear.predictors
  y <- numeric_response(frame)
  if (is.null(fit[["model"]])) {
    weights <- otherwise(if (linear) fit$weights else fit$prior.weights, rep(1, length(y)))
    trials <- if (NCOL(frame[[1]]) == 2) rowSums(frame[[1]]) else rep(1, length(y))
    fitted_y <- fit$fitted.values + fit$residuals * family$mu.eta(predictor)
    same_weights <- is_close(trials * otherwise(stats::model.weights(frame), 1), weights)
    if (!same_weights || !is_close(y * weights, fitted_y * weights) || !is_close(fixed, predictor)) lost()
  }

  # Called by name, since the methods of aov print something else, and those of MASS may not be loaded.
  report <- if (!linear) suppressWarnings(stats::summary.glm(fit, dispersion = if (estimated_theta) 1))
  dispersion <- if (linear) stats::deviance(fit) / fit$df.residual else report$dispersion
  unscaled <- function() if (linear) stats::summary.lm(fit)$cov.unscaled else report$cov.unscaled
  shared <- scale_parameter(name, dispersion)
  n_parameters <- length(beta) + length(shared) + estimated_theta
  if (name == "nbinom2") shared <- list(theta = otherwise(fit[["theta"]], environment(family$variance)$.Theta))
  c(glm_outcome(name, frame, y), list(
    family = name, link = family$link, shared = shared, frame = frame, formula = fit$terms,
    design = design, beta = beta, beta_errors = standard_errors(dispersion * diag(unscaled()), length(beta)),
    fixed = fixed, predictor = predictor, blocks = list(),
    variances = if (estimated_theta) function() fit$SE.theta^2,
    n_fixed = length(beta), n_parameters = n_parameters, converged = linear || (fit$converged && is.null(fit$th.warn))
  ))
}
