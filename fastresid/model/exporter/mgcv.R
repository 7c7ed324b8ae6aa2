# ---- mgcv::gam and bam ----

smooth_places <- function(smooth) smooth$first.para:smooth$last.para

# Without a factor, a bs = "re" term has no clusters, and is a penalised slope.
is_random_smooth <- function(smooth, frame) {
  inherits(smooth, "random.effect") && length(smooth$S) > 0 && !all(vapply(frame[smooth$term], is.numeric, NA))
}

gam_shared <- function(fit, name, dispersion) {
  family <- fit$family
  theta <- if (inherits(family, "extended.family")) family$getTheta(TRUE)
  if (name == "tweedie") {
    power <- otherwise(theta, environment(family$variance)$p)
    if (power <= 1 || power >= 2) refuse("a Tweedie power of ", power, " is not supported. Use poisson or Gamma.")
    return(list(phi = dispersion, power = power))
  }
  if (!name %in% c("gaussian", "gamma") && dispersion != 1) {
    refuse("a ", name, " family whose scale is not 1 defines no distribution. Remove `scale`.")
  }
  switch(name,
    nbinom2 = list(theta = otherwise(theta, environment(family$variance)$.Theta)),
    beta = list(precision = theta),
    t = list(sigma = theta[2], df = theta[1]),
    scale_parameter(name, dispersion)
  )
}

# The clusters are the combinations of a term's factors, and the slope is the product of its numbers and its `by`.
gam_block <- function(smooth, fit, dispersion) {
  penalty <- smooth$S[[1]]
  independent <- length(smooth$S) == 1 && all(diag(penalty) == penalty[1]) && sum(penalty != 0) == nrow(penalty)
  if (!independent || !is.null(fit$call$min.sp)) {
    refuse("the random effect ", smooth$label, " has a penalty of its own. Remove `xt` or `min.sp`.")
  }
  variables <- as.list(fit$model[smooth$term])
  is_slope <- vapply(variables, is.numeric, NA)
  slopes <- variables[is_slope]
  if (smooth$by != "NA") {
    by <- fit$model[[smooth$by]]
    slopes[[paste0(smooth$by, smooth$by.level)]] <- if (is.factor(by)) by == smooth$by.level else by
  }
  # With discrete = TRUE the term is a tensor product, in whose coefficients the last factor varies fastest.
  labels <- interaction(variables[!is_slope], sep = ":", lex.order = inherits(smooth, "tensor.smooth"))
  list(
    cluster = safe_name(paste(smooth$term[!is_slope], collapse = "_")), labels = labels,
    terms = if (length(slopes)) paste(names(slopes), collapse = ":") else "(Intercept)",
    values = list(Reduce(`*`, lapply(slopes, as.double), 1)), modes = fit$coefficients[smooth_places(smooth)],
    covariance = matrix(dispersion / (otherwise(fit$full.sp, fit$sp)[[smooth$first.sp]] * penalty[1]))
  )
}

# The smooths are taken as what the random effects leave of the predictor, so those are checked apart, on some rows.
check_gam_blocks <- function(fit, smooths, blocks) {
  rows <- unique(round(seq(1, nrow(fit$model), length.out = 100)))
  some <- structure(fit$model[rows, , drop = FALSE], na.action = NULL) # or predict() pads rows that na.exclude dropped
  terms <- stats::predict(fit, some, type = "terms", newdata.guaranteed = TRUE)
  for (k in seq_along(blocks)) {
    label <- smooths[[k]]$label
    own <- random_part(blocks[k])
    if (length(own) != nrow(fit$model) || !is_close(own[rows], terms[, label], fit$linear.predictors)) {
      refuse("the term ", label, " is not one effect for each record's cluster. Give it plain columns.")
    }
  }
}

# gam.vcomp() gives 95% intervals for the logarithms of the sds, if a likelihood chose them.
gam_variances <- function(fit, name, shared, smooths, blocks) {
  utils::capture.output(table <- mgcv::gam.vcomp(fit))
  if (is.list(table)) table <- table$vc
  rows <- c(rep(if (name == "gaussian") "scale" else NA, length(shared)), vapply(smooths, `[[`, "", "label"))
  table <- table[match(rows, rownames(table)), , drop = FALSE]
  values <- dispersion_values(shared, lapply(blocks, `[[`, "covariance"))
  (values * log(table[, "upper"] / table[, "lower"]) / (2 * stats::qnorm(0.975)))^2
}

gam_aliases <- function(fit) length(fit$coefficients) - otherwise(fit$rank, length(fit$coefficients))

# The design, coefficients and standard errors of the parametric terms and these smooths.
gam_design <- function(fit, smooths) {
  design <- stats::model.matrix(fit$pterms, fit$model, fit$contrasts)
  if (ncol(design) > fit$nsdf) design <- design[, -1, drop = FALSE] # drop.intercept = TRUE
  design <- do.call(cbind, c(list(design), lapply(smooths, mgcv::PredictMat, fit$model)))
  places <- c(seq_len(fit$nsdf), unlist(lapply(smooths, smooth_places)))
  colnames(design) <- names(fit$coefficients)[places]
  beta <- fit$coefficients[places]
  covariance <- fit$Vp[places, places, drop = FALSE]
  # Some of mgcv's methods set an aliased coefficient to 0, and others share its effect out. Both become as in lm().
  if (gam_aliases(fit) > 0) {
    weights <- qr.coef(qr(design), design)
    kept <- !is.na(diag(weights))
    weights <- weights[kept, , drop = FALSE]
    design <- design[, kept, drop = FALSE]
    beta <- as.vector(weights %*% replace(beta, is.na(beta), 0))
    covariance <- weights %*% covariance %*% t(weights)
  }
  list(design = design, beta = beta, beta_errors = standard_errors(diag(covariance), length(beta)))
}

from_mgcv <- function(fit) {
  if (!inherits(fit, "glm")) refuse_class("gamm") # whose `gam` is only a part of the model
  loadNamespace("mgcv") # for its methods, if the fit was read from a file
  name <- family_name(fit$family, c("gaussian", "binomial", "poisson", "nb", "Gamma", "betar", "tw", "scat"))
  if (isTRUE(fit$AR1.rho != 0)) refuse("the residual correlation `rho` is not supported. Remove it.")
  if (!is.null(fit$paraPen) || !is.null(fit$call[["H"]])) {
    refuse("penalties from paraPen or H are not supported. Write random effects as s(g, bs = \"re\").")
  }
  frame <- fit$model
  # betar() moves outcomes of 0 and 1 inwards, and fits those.
  outcome <- glm_outcome(name, frame, if (name == "beta") fit$y else numeric_response(frame))
  if (name %in% c("beta", "t") && any(outcome$weights != 1)) {
    refuse("the weights of betar and scat multiply the log-likelihood, so they define no distribution. Remove them.")
  }
  # The scale that was estimated together with the smoothing parameters, as in gam.vcomp().
  dispersion <- if (isTRUE(is.finite(fit$reml.scale))) fit$reml.scale else fit$sig2
  shared <- gam_shared(fit, name, dispersion)

  random <- vapply(fit$smooth, is_random_smooth, NA, frame)
  penalised <- vapply(fit$smooth, function(smooth) length(smooth$S) > 0, NA)
  blocks <- lapply(fit$smooth[random], gam_block, fit, dispersion)
  if (any(random)) check_gam_blocks(fit, fit$smooth[random], blocks)
  predictor <- as.vector(fit$linear.predictors)
  unpenalised <- gam_design(fit, fit$smooth[!penalised])
  # The part of a smooth that its penalty leaves free counts too, and an aliased coefficient does not.
  free <- vapply(fit$smooth, function(s) if (length(s$S)) s$null.space.dim else length(smooth_places(s)), 0)
  n_fixed <- fit$nsdf + sum(free) - gam_aliases(fit)
  free_scale <- name %in% c("gaussian", "gamma", "tweedie") && fit$scale.estimated
  progress <- fit$outer.info[["conv"]]
  c(outcome, unpenalised, list(
    family = name, link = fit$family$link, shared = shared, frame = frame, formula = fit$pterms,
    # This also takes in the rounding of covariates under discrete = TRUE.
    fixed = predictor - random_part(blocks), predictor = predictor, blocks = blocks,
    variances = function() gam_variances(fit, name, shared, fit$smooth[random], blocks),
    n_fixed = n_fixed, n_parameters = n_fixed + length(fit$sp) + free_scale + otherwise(fit$family$n.theta, 0),
    converged = !isFALSE(fit$converged) && (!is.character(progress) || progress == "full convergence")
  ))
}
