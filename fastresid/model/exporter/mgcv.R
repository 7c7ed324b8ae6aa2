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
  terms <- stats::predict(fit, fit$model[rows, , drop = FALSE], type = "terms", newdata.guaranteed = TRUE)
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

from_mgcv <- function(fit) {
  if (!inherits(fit, "glm")) refuse_class("gamm") # whose `gam` is only a part of the model
  loadNamespace("mgcv") # for its methods, if the fit was read from a file
  name <- family_name(fit$family, c("gaussian", "binomial", "poisson", "nbinom2", "gamma", "beta", "tweedie", "t"))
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
  design <- stats::model.matrix(fit$pterms, frame, fit$contrasts)
  if (ncol(design) > fit$nsdf) design <- design[, -1, drop = FALSE] # drop.intercept = TRUE
  design <- do.call(cbind, c(list(design), lapply(fit$smooth[!penalised], mgcv::PredictMat, frame)))
  places <- c(seq_len(fit$nsdf), unlist(lapply(fit$smooth[!penalised], smooth_places)))
  colnames(design) <- names(fit$coefficients)[places]
  estimated <- which(!is.na(fit$coefficients[places]) & diag(fit$Vp)[places] > 0) # aliased ones are set to 0
  places <- places[estimated]

  predictor <- as.vector(fit$linear.predictors)
  n_fixed <- length(places) + sum(vapply(fit$smooth[penalised], function(smooth) smooth$null.space.dim, 0))
  free_scale <- name %in% c("gaussian", "gamma", "tweedie") && fit$scale.estimated
  progress <- fit$outer.info[["conv"]]
  c(outcome, list(
    family = name, link = fit$family$link, shared = shared, frame = frame, formula = fit$pterms,
    design = design[, estimated, drop = FALSE], beta = fit$coefficients[places],
    beta_errors = standard_errors(diag(fit$Vp)[places], length(places)),
    # This also takes in the rounding of covariates under discrete = TRUE.
    fixed = predictor - random_part(blocks), predictor = predictor, blocks = blocks,
    variances = function() gam_variances(fit, name, shared, fit$smooth[random], blocks),
    n_fixed = n_fixed, n_parameters = n_fixed + length(fit$sp) + free_scale + otherwise(fit$family$n.theta, 0),
    converged = !isFALSE(fit$converged) && (!is.character(progress) || progress == "full convergence")
  ))
}
