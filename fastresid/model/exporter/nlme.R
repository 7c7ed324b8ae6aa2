# ---- nlme::lme ----

# The variables of the fitted rows, with the contrasts that were used. lme() keeps its data, but no model frame.
lme_variables <- function(fit) {
  home <- environment(fit$terms)
  data <- otherwise(fit$data, eval(fit$call$data, home))
  formula <- nlme::asOneFormula(stats::formula(fit$modelStruct), fit$terms, nlme::getGroupsFormula(fit))
  environment(formula) <- home
  variables <- stats::model.frame(formula, data, na.action = stats::na.pass)
  variables <- droplevels(variables[match(rownames(fit$fitted), rownames(variables)), , drop = FALSE])
  for (name in intersect(names(fit$contrasts), names(variables))) {
    attr(variables[[name]], "contrasts") <- fit$contrasts[[name]]
  }
  structure(variables, terms = NULL)
}

# From the outermost level inwards, as fit$groups is ordered. The reStruct runs the other way.
lme_covariances <- function(structures, sigma) lapply(rev(unclass(structures)), function(pd) sigma^2 * as.matrix(pd))

lme_blocks <- function(fit, variables) {
  structures <- fit$modelStruct$reStruct
  z <- stats::model.matrix(structures, variables)
  columns <- rev(split(seq_len(ncol(z)), rep(seq_along(structures), attr(z, "ncols"))))
  covariances <- lme_covariances(structures, fit$sigma)
  factors <- rev(names(structures))
  kinds <- c(pdIdent = "homdiag", pdDiag = "diag", pdCompSymm = "homcs")
  lapply(seq_along(factors), function(k) {
    # A factor that is named twice, for independent effects, is still one set of clusters.
    level <- match(factors[k], factors)
    labels <- fit$groups[[level]]
    cluster <- safe_name(paste(unique(factors[seq_len(level)]), collapse = "_"))
    check_terms(cluster, length(columns[[k]]))
    modes <- fit$coefficients$random[[k]]
    rows <- match(levels(labels), rownames(fit$coefficients$random[[level]]))
    list(
      cluster = cluster, labels = labels, terms = colnames(modes), modes = t(modes)[, rows],
      values = lapply(columns[[k]], function(j) as.vector(z[, j])), covariance = covariances[[k]],
      kind = unname(kinds[class(structures[[length(factors) + 1 - k]])[1]])
    )
  })
}

# apVar is the covariance of the absolute covariances' parameters, with each general one as a pdNatural, and log(sigma).
lme_variances <- function(fit) {
  natural <- function(pd) {
    if (inherits(pd, "pdBlocked")) for (j in seq_along(pd)) pd[[j]] <- natural(pd[[j]])
    if (inherits(pd, "pdSymm") && attr(fit$apVar, "natural")) nlme::pdNatural(pd) else pd
  }
  model <- fit$modelStruct
  estimates <- dispersion_values(fit$sigma, lme_covariances(model$reStruct, fit$sigma))
  for (k in seq_along(model$reStruct)) model$reStruct[[k]] <- natural(model$reStruct[[k]])
  at <- attr(fit$apVar, "Pars")
  values <- function(moved) {
    structures <- nlme::`coef<-`(model$reStruct, value = moved[seq_along(stats::coef(model$reStruct))])
    sigma <- if ("lSigma" %in% names(at)) exp(moved[["lSigma"]]) else fit$sigma
    dispersion_values(sigma, lme_covariances(structures, 1))
  }
  if (is_close(values(at), estimates)) delta_variances(values, at, fit$apVar)
}

from_nlme <- function(fit) {
  loadNamespace("nlme") # for its methods, if the fit was read from a file
  model <- fit$modelStruct
  if (!is.null(model$corStruct)) {
    refuse(
      "the residual correlation ", class(model$corStruct)[1], " is not supported. ",
      "Remove it, or fit it as a random effect with glmmTMB's ar1(), ou(), cs() or exp()."
    )
  }
  # The lme inside a gamm has smooths for random effects, or a working response and weights for data.
  working <- all(c("zz", "invwt") %in% c(all.vars(fit$terms), all.vars(stats::formula(model)$varStruct)))
  if (working || any(vapply(model$reStruct, inherits, NA, c("pdIdnot", "pdTens")))) refuse_class("gamm")
  lost <- function(...) refuse_lost_data("`data` and keep.data = TRUE")
  beta <- fit$coefficients$fixed
  tryCatch(error = lost, {
    variables <- lme_variables(fit)
    frame <- stats::model.frame(fit$terms, variables)
    design <- stats::model.matrix(fit$terms, frame, fit$contrasts[names(fit$contrasts) %in% names(frame)])
    fixed <- as.vector(design %*% beta)
  })
  blocks <- lme_blocks(fit, variables)
  y <- numeric_response(frame)
  predictor <- fit$fitted[, ncol(fit$fitted)]
  same_y <- is_close(y, predictor + fit$residuals[, ncol(fit$fitted)])
  if (!same_y || !is_close(fixed + random_part(blocks), predictor)) lost()
  others <- setdiff(names(variables), names(frame))
  frame[others] <- variables[others]
  list(
    family = "gaussian", link = "identity", y = y, shared = list(sigma = fit$sigma), frame = frame, formula = fit$terms,
    weights = if (!is.null(model$varStruct)) (fit$sigma / attr(fit$residuals, "std"))^2,
    design = design, beta = beta, beta_errors = standard_errors(diag(fit$varFix), length(beta)),
    fixed = fixed, predictor = predictor, blocks = blocks, variances = function() lme_variances(fit),
    # lme() stops with an error unless it converges, and keeps no trace if returnObject overrides that.
    n_fixed = length(beta), n_parameters = attr(stats::logLik(fit), "df"), converged = TRUE
  )
}
