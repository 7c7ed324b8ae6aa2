# ---- What the readers of fits share ----
#
# Each from_*() function returns the parts of a fit, in fastresid's parameterisation:
#   family, link, y, trials, weights   the distribution and the outcome
#   shared, own                        the family's parameters: one for all records, or one for each
#   frame, formula                     the fitted rows' variables, and the terms object of the fixed part
#   design, beta, beta_errors          the columns whose coefficients were estimated, those, and their standard errors
#   fixed, predictor                   the linear predictor without and with the random effects
#   blocks                             for each random effect: cluster, labels, terms, values, modes, covariance, kind
#   variances                          optionally, a function that gives the sampling variances of dispersion_values()
#   n_fixed, n_parameters, converged, and optionally conditional_only

refuse <- function(...) stop("fastresid: ", ..., call. = FALSE)
is_whole <- function(x) all(abs(x - round(x)) < 1e-6)
is_close <- function(x, y, size = y) length(x) == length(y) && isTRUE(all(abs(x - y) <= 1e-6 * max(abs(size))))
safe_name <- function(x) gsub("^_|_$", "", gsub("[^[:alnum:]._]+", "_", x))
otherwise <- function(x, default) if (is.null(x)) default else x

glm_families <- c("gaussian", "binomial", "poisson", "negative.binomial", "Gamma")

# fastresid's name for a family. `known` has the fitter's functions for the families that can be exported.
family_name <- function(family, known) {
  translated <- function(x) {
    switch(tolower(x),
      "negative binomial" = , negative.binomial = , nb = "nbinom2",
      "beta regression" = , betar = , beta_family = "beta",
      "scaled t" = , scat = , t_family = "t",
      tw = "tweedie",
      tolower(x)
    )
  }
  said <- trimws(sub("[(].*", "", family$family[1])) # as in "Negative Binomial(1.5)"
  name <- translated(said)
  if (startsWith(name, "quasi")) {
    refuse("the ", said, " family defines no distribution. For overdispersion, use glmmTMB's nbinom1 or betabinomial.")
  }
  if (!name %in% vapply(known, translated, "")) {
    refuse("the ", said, " family is not supported. Use ", toString(known), ".")
  }
  links <- if (name == "ordbeta") "logit" else c("identity", "log", "logit", "probit", "cloglog", "inverse", "sqrt")
  if (!family$link %in% links) refuse("the ", family$link, " link is not supported. Use ", toString(links), ".")
  name
}

# The outcome of a fitter that reads its response and weights as glm() does. A binomial `y` is a proportion.
glm_outcome <- function(name, frame, y) {
  weights <- stats::model.weights(frame)
  if (name == "binomial" && NCOL(frame[[1]]) == 2) {
    list(y = frame[[1]][, 1], trials = rowSums(frame[[1]]), weights = weights)
  } else if (name == "binomial" && !is.null(weights) && is_whole(weights)) {
    list(y = y * weights, trials = weights)
  } else {
    list(y = y, weights = weights)
  }
}

# The parameter of a family whose variance is a multiple of `dispersion`.
scale_parameter <- function(name, dispersion) {
  switch(name, gaussian = list(sigma = sqrt(dispersion)), gamma = list(shape = 1 / dispersion))
}

# The random effects of lme4 or glmmTMB. In both, a term's columns of Z, like its modes, run cluster by cluster.
random_blocks <- function(terms, factors, z, modes, covariances) {
  factors <- factors[attr(factors, "assign")]
  sizes <- lengths(terms) * vapply(factors, nlevels, 0)
  lapply(seq_along(terms), function(k) {
    own <- sum(sizes[seq_len(k - 1)]) + seq_len(sizes[k])
    list(
      cluster = safe_name(names(factors)[k]), labels = factors[[k]], terms = terms[[k]],
      z = z[, own, drop = FALSE], modes = modes[own], covariance = covariances[[k]]
    )
  })
}

check_terms <- function(cluster, q) {
  if (q > 64) refuse("the random effect of ", cluster, " has ", q, " terms, and at most 64 are supported. Use fewer.")
}

# Adds each term's value in every record. Values come from Z, whatever contrasts or bases made them.
with_values <- function(block) {
  q <- length(block$terms)
  check_terms(block$cluster, q)
  slope <- function(j) as.vector(block$z %*% rep(as.double(seq_len(q) == j), nlevels(block$labels)))
  block$values <- lapply(seq_len(q), function(j) if (block$terms[j] == "(Intercept)") 1 else slope(j))
  block
}

# What the blocks add to each record's linear predictor, at the fit's own modes.
random_part <- function(blocks) {
  total <- 0
  for (block in blocks) {
    modes <- matrix(block$modes, ncol = length(block$terms), byrow = TRUE)
    for (j in seq_along(block$terms)) total <- total + block$values[[j]] * modes[as.integer(block$labels), j]
  }
  total
}

# The sds, then the lower triangle of correlations by rows. A term that does not vary has NaN for these.
sds_and_correlations <- function(covariance) {
  sd <- sqrt(diag(covariance))
  unname(c(sd, (covariance / outer(sd, sd))[upper.tri(covariance)]))
}

# Every parameter but the coefficients, as one vector.
dispersion_values <- function(shared, covariances) unname(unlist(c(shared, lapply(covariances, sds_and_correlations))))

# A fit is exported even if its standard errors cannot be had. They are then NA.
standard_errors <- function(variances, n) {
  errors <- tryCatch(suppressWarnings(sqrt(as.vector(variances))), error = function(e) NULL)
  if (length(errors) == n) replace(errors, !is.finite(errors), NA) else rep(NA_real_, n)
}

# The variances of f(at) by the delta method. A value that does not move was not estimated, and has none.
delta_variances <- function(f, at, covariance, step = 1e-6) {
  centre <- f(at)
  slopes <- vapply(seq_along(at), function(j) (f(replace(at, j, at[j] + step)) - centre) / step, centre)
  slopes <- matrix(slopes, length(centre))
  replace(rowSums((slopes %*% covariance) * slopes), rowSums(slopes != 0) == 0, NA)
}

# For a fit that keeps no copy of its data, which are then looked up again by name.
refuse_lost_data <- function(remedy) {
  refuse("the data of this fit have changed or are gone. Refit it with ", remedy, ".")
}
