# ---- glmmTMB ----

# Each family, with fastresid's name for what sigma() reports.
tmb_scales <- c(
  gaussian = "sigma", binomial = NA, poisson = NA, nbinom2 = "theta", nbinom1 = "alpha", genpois = "phi",
  gamma = "shape", beta = "precision", betabinomial = "precision", ordbeta = "precision", tweedie = "phi", t = "sigma",
  lognormal = "sigma", truncated_poisson = NA, truncated_nbinom2 = "theta", truncated_nbinom1 = "alpha",
  truncated_genpois = "phi"
)

tmb_scale <- function(name, sigma) stats::setNames(list(if (name == "gamma") sigma^-2 else sigma), tmb_scales[[name]])
tmb_parameters <- function(fit) fit$obj$env$parList(par = fit$fit$parfull)
tmb_constant <- function(fit, formula) identical(rev(as.list(fit$modelInfo$allForm[[formula]]))[[1]], 1)

# Which of a glmmTMB formula's random terms are smooths. Each is fitted as the effects of one dummy cluster.
smooth_terms <- function(random) {
  for (info in random$smooth_info) {
    if (inherits(info$sm, c("random.effect", "fs.interaction"))) {
      refuse("the smooth ", info$sm$label, " is a random effect. Write it as one, as in (1 | g).")
    }
  }
  names(random$cnms) == "dummy" & vapply(random$cnms, `[`, "", 1) == "dummy1"
}

# predict() and VarCorr() run the model as it stands in an environment that the caller's fit shares.
with_tmb_state <- function(fit, work) {
  state <- fit$obj$env
  before <- mget(c("data", "last.par", "last.par.best"), state, ifnotfound = list(NULL))
  on.exit(list2env(before, state))
  state$last.par.best <- fit$fit$parfull # which collect = TRUE resets
  for (k in seq_along(state$data$terms)) state$data$terms[[k]]$fullCor <- 1 # undoes full_cor = FALSE
  state$data$yobs[is.na(state$data$yobs)] <- 0 # or predict() loses a row for each outcome that na.pass kept
  fit$frame <- structure(fit$frame, na.action = NULL) # or predict() pads the rows that na.exclude dropped
  work(fit)
}

# The family's parameters that are the same for every record.
tmb_shared <- function(fit, name) {
  parameters <- tmb_parameters(fit)
  psi <- unname(otherwise(parameters[["psi"]], parameters[["thetaf"]])) # its earlier name
  c(
    if (tmb_constant(fit, "ziformula")) list(zero_inflation = stats::plogis(unname(parameters$betazi))),
    if (!is.na(tmb_scales[[name]]) && tmb_constant(fit, "dispformula")) tmb_scale(name, unname(stats::sigma(fit))),
    switch(name,
      tweedie = list(power = 1 + stats::plogis(psi)),
      t = list(df = exp(psi)),
      ordbeta = list(lower_cut = psi[1], upper_cut = psi[2])
    )
  )
}

tmb_outcome <- function(fit, name, inflated) {
  data <- fit$obj$env$data
  counted <- is.matrix(fit$frame[[1]])
  if (all(data$weights == 1)) {
    has_trials <- name %in% c("binomial", "betabinomial") && (counted || !is.null(stats::model.weights(fit$frame)))
    return(list(y = data$yobs, trials = if (has_trials) data$size))
  }
  # A 0 or 1 counted w times is 0 or w successes in w trials, but only for the plain binomial.
  if (name != "binomial" || inflated || counted || !is_whole(data$weights)) {
    refuse(
      "glmmTMB's weights multiply the log-likelihood and are not precisions, so they define no distribution. ",
      "Use dispformula for unequal variances, and cbind(successes, failures) for trials."
    )
  }
  list(y = data$yobs * data$weights, trials = data$weights)
}

tmb_blocks <- function(fit) {
  random <- fit$modelInfo$reTrms$cond
  modes <- tmb_parameters(fit)[["b"]]
  blocks <- random_blocks(random$cnms, random$flist, fit$obj$env$data$Z, modes, glmmTMB::VarCorr(fit)$cond)
  loadings <- fit$obj$report(fit$fit$parfull)$fact_load
  for (k in seq_along(blocks)) {
    structure <- fit$modelInfo$reStruc$condReStruc[[k]]
    blocks[[k]]$kind <- names(structure$blockCode)
    blocks[[k]]$distances <- if (length(structure$times)) as.matrix(stats::dist(structure$times)) else structure$dist
  }
  # The modes of an rr() term are latent scores, which its loadings turn into effects.
  for (k in which(lengths(loadings) > 0)) {
    scores <- matrix(blocks[[k]]$modes, nrow(loadings[[k]]))[seq_len(ncol(loadings[[k]])), , drop = FALSE]
    blocks[[k]]$modes <- as.vector(loadings[[k]] %*% scores)
  }
  blocks
}

# A column for each estimated coefficient. Those that `map` ties share one, and those that it fixes have none.
tmb_design <- function(design, map) {
  if (is.null(map)) return(design)
  tied <- design %*% outer(as.character(map), levels(map), function(own, level) as.double(!is.na(own) & own == level))
  colnames(tied) <- unname(vapply(split(colnames(design), map), paste, "", collapse = "+"))
  tied
}

tmb_variances <- function(fit, name, smooth) {
  at <- fit$sdr$par.fixed
  wanted <- c("theta", "psi", "thetaf", if (tmb_constant(fit, "ziformula")) "betazi")
  if (tmb_constant(fit, "dispformula")) wanted <- c(wanted, "betadisp", "betad")
  own <- names(at) %in% wanted
  values <- function(moved) {
    fit$fit$par[names(fit$fit$par) %in% wanted] <- moved
    fit$fit$parfull[names(fit$fit$parfull) %in% wanted] <- moved
    with_tmb_state(fit, function(fit) dispersion_values(tmb_shared(fit, name), glmmTMB::VarCorr(fit)$cond[!smooth]))
  }
  delta_variances(values, at[own], fit$sdr$cov.fixed[own, own, drop = FALSE])
}

from_glmmtmb <- function(fit) {
  loadNamespace("glmmTMB") # for its methods, if the fit was read from a file
  family <- stats::family(fit)
  name <- family_name(family, sub("^gamma$", "Gamma", sub("^(beta|t)$", "\\1_family", names(tmb_scales))))
  random <- fit$modelInfo$reTrms
  if (!all(smooth_terms(random$zi), smooth_terms(random$disp))) {
    refuse("random effects in ziformula or dispformula are not supported. Keep them in the main formula.")
  }
  if (!is.null(fit$modelInfo$map[["b"]])) refuse("random effects that `map` fixes or ties are not supported. Free b.")
  parameters <- tmb_parameters(fit)
  inflated <- length(parameters$betazi) > 0
  if (inflated && name %in% c("gaussian", "t", "ordbeta")) {
    refuse("zero inflation of the ", name, " family is not supported. Remove ziformula.")
  }
  scaled <- !is.na(tmb_scales[[name]])
  if (scaled && identical(fit$modelInfo$allForm$dispformula[[2]], 0)) {
    refuse("dispformula = ~0 leaves no residual variance to diagnose. Remove it.")
  }
  outcome <- tmb_outcome(fit, name, inflated)

  # The scale of the dispersion's predictor has changed between versions, and predict() knows which is in force.
  predicted <- function(type) with_tmb_state(fit, function(fit) as.vector(stats::predict(fit, type = type)))
  own <- c(
    if (inflated && !tmb_constant(fit, "ziformula")) list(zero_inflation = predicted("zprob")),
    if (scaled && !tmb_constant(fit, "dispformula")) tmb_scale(name, predicted("disp"))
  )
  blocks <- with_tmb_state(fit, tmb_blocks)
  smooth <- smooth_terms(random$cond)
  design <- glmmTMB::getME(fit, "X")
  fixed <- as.vector(design %*% parameters[["beta"]]) + fit$obj$env$data$offset
  for (block in blocks[smooth]) fixed <- fixed + as.vector(block$z %*% block$modes)

  estimated <- fit$fit$parfull
  beta <- estimated[names(estimated) == "beta"]
  report <- fit$sdr # under REML, it lists the coefficients among the random effects
  is_beta <- names(c(report$par.fixed, report$par.random)) == "beta"
  c(outcome, list(
    family = name, link = family$link, shared = tmb_shared(fit, name), own = own, frame = fit$frame,
    formula = fit$modelInfo$terms$cond$fixed, design = tmb_design(design, fit$obj$env$map[["beta"]]), beta = beta,
    beta_errors = standard_errors(c(diag(report$cov.fixed), report$diag.cov.random)[is_beta], length(beta)),
    fixed = fixed, predictor = predicted("link"), blocks = lapply(blocks[!smooth], with_values),
    variances = function() tmb_variances(fit, name, smooth),
    # Counted here, since df.residual() omits a REML fit's coefficients before glmmTMB 1.1.10.
    n_fixed = length(beta), n_parameters = sum(!names(estimated) %in% c("b", "bzi", "bdisp")),
    converged = fit$fit$convergence == 0 && !isFALSE(report$pdHess)
  ))
}
