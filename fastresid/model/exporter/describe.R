# ---- A fit as records, model keys and estimates ----

refuse_class <- function(class) {
  remedy <- switch(class,
    mlm = , maov = , manova = "Fit each outcome by itself.",
    aovlist = "Write its Error() strata as random effects in lmer.",
    gamm = "Use gam or bam, with s(g, bs = \"re\") for random effects.",
    glmmPQL = "It has no likelihood, so use glmer or glmmTMB.",
    gls = "Use lm with weights, lme, or glmmTMB with dispformula.",
    nlme = , nlmerMod = , nls = , gnls = "It is not linear, so save its predictions for `fastresid gof`.",
    "Give a fit from lm, glm, glm.nb, lmer, glmer, glmer.nb, glmmTMB, lme, gam or bam."
  )
  refuse("cannot export a ", class, " fit. ", remedy)
}

read_fit <- function(fit) {
  if (inherits(fit, "glmmTMB")) return(from_glmmtmb(fit))
  if (inherits(fit, c("lmerMod", "glmerMod"))) return(from_lme4(fit))
  # Only the first class counts, since many other models inherit from these.
  switch(class(fit)[1],
    lm = , aov = , glm = , negbin = from_stats(fit),
    lme = from_nlme(fit),
    gam = , bam = from_mgcv(fit),
    refuse_class(class(fit)[1])
  )
}

# The export must be the model that was fitted: with the fit's modes, it has to give the fit's linear predictor.
check_predictor <- function(parts) {
  if (!is_close(parts$fixed + random_part(parts$blocks), parts$predictor, c(parts$predictor, parts$fixed))) {
    refuse(
      "this fit's linear predictor is not a fixed part plus the effects of each record's own clusters, as happens ",
      "with gamm4 and with multiple membership. Use plain random terms, and fit smooths with gam or glmmTMB."
    )
  }
}

plain <- function(x, ranks = FALSE) {
  if (is.numeric(x) || is.logical(x)) as.vector(x) else if (ranks) as.vector(xtfrm(x)) else as.character(x)
}

add_column <- function(columns, name, values) {
  if (!is.null(columns[[name]]) && !identical(columns[[name]], values)) {
    refuse("two different columns would be called '", name, "'. Rename that variable.")
  }
  columns[[name]] <- values
  columns
}

add_parameters <- function(table, names, estimates, errors) {
  rows <- list(parameter = as.character(names), estimate = as.double(estimates), std_error = as.double(errors))
  if (is.null(table)) rows else Map(c, table, rows)
}

outcome_columns <- function(parts) {
  y <- as.vector(parts$y)
  if (!parts$family %in% c("gaussian", "gamma", "beta", "ordbeta", "tweedie", "t", "lognormal")) {
    if (!is_whole(c(y, parts$trials))) refuse("a ", parts$family, " outcome must be a whole count, of whole trials.")
    y <- round(y)
  }
  columns <- list(outcome = y, trials = parts$trials, weights = parts$weights, fixed = parts$fixed)
  lapply(c(Filter(Negate(is.null), columns), parts$own), as.double)
}

add_kept <- function(records, names, order, frame, data) {
  if (!is.null(data)) {
    rows <- records$row_name
    places <- match(rows, attr(data, "row.names"))
    if (anyNA(places)) refuse("`data` lacks row ", rows[is.na(places)][1], ". Give the data that were fitted.")
  }
  for (name in names) {
    values <- if (name %in% names(frame)) frame[[name]] else if (!is.null(data)) data[[name]][places]
    if (is.null(values) || NCOL(values) > 1) refuse("the fit has no plain column '", name, "'. Pass `data` that has.")
    records <- add_column(records, name, plain(values, ranks = identical(name, order)))
  }
  records
}

# Adds the coefficients, and `table`: what the model file needs in place of the column `fixed`, if the design is kept.
add_fixed <- function(out, parts, reserved) {
  products <- formula_products(parts$formula, parts$frame)
  found <- design_terms(parts$design, products, out$records, reserved, limit = 100)
  out$coefficients <- add_parameters(NULL, found$terms, parts$beta, parts$beta_errors)
  if (is.null(found$records) || !length(found$terms)) return(out)
  out$records <- found$records
  out$table <- list(terms = found$terms, references = found$references)
  # Whatever the coefficients leave: offsets, penalised smooths, and coefficients that were held fixed.
  offset <- parts$fixed - as.vector(parts$design %*% parts$beta)
  if (max(abs(offset)) > 1e-11 * max(abs(parts$predictor), abs(parts$fixed))) {
    name <- out$table$offset <- name_for("offset", offset, out$records, reserved)
    if (is.null(out$records[[name]])) out$records[[name]] <- offset
  }
  out
}

# Keys that name an estimate stay names here; a single fit's file gets the numbers. A fit in a task has `labels`.
describe <- function(fit, keep, order, data, labels = NULL) {
  parts <- read_fit(fit)
  check_predictor(parts)
  columns <- outcome_columns(parts)
  estimates <- c(parts[c("n_fixed", "n_parameters")], parts$shared)
  keys <- c(names(columns), names(estimates))
  out <- list(
    keys = c(list(family = parts$family, link = parts$link), stats::setNames(as.list(keys), keys), order = order),
    records = c(list(row_name = attr(parts$frame, "row.names")), columns), estimates = estimates,
    numbers = names(estimates), random = list(), converged = parts$converged
  )
  if (isTRUE(parts$conditional_only)) out$keys$conditional_only <- TRUE
  for (block in parts$blocks) {
    if (!identical(dim(block$covariance), rep(length(block$terms), 2))) {
      refuse("the covariance structure of ", block$cluster, " is not supported.")
    }
    out$records <- add_random_columns(out$records, block)
  }
  written <- c(lapply(parts$blocks, `[[`, "cluster"), lapply(Filter(is_short, parts$blocks), short_terms))
  out$records <- add_kept(out$records, setdiff(c(keep, order), unlist(written)), order, parts$frame, data)

  # Columns from here on give way to names that are in use. A task has no use for the other standard errors.
  single <- is.null(labels)
  reserved <- if (!single) c(labels, names(estimates))
  sizes <- c(length(parts$shared), vapply(parts$blocks, function(block) choose(length(block$terms) + 1, 2), 0))
  errors <- standard_errors(if (single && !is.null(parts$variances)) parts$variances(), sum(sizes))
  errors <- split(errors, factor(rep(seq_along(sizes), sizes), seq_along(sizes)))
  out$parameters <- add_parameters(NULL, NULL, NULL, NULL)
  for (k in seq_along(parts$blocks)) {
    block <- parts$blocks[[k]]
    long <- if (!is_short(block)) long_terms(block, parts$frame, out$records, reserved)
    out$records <- otherwise(long$records, out$records)
    out <- add_random(out, block, otherwise(long$terms, short_terms(block)), errors[[k + 1]])
  }
  out$parameters <- add_parameters(out$parameters, names(parts$shared), unlist(parts$shared), errors[[1]])
  add_fixed(out, parts, reserved)
}
