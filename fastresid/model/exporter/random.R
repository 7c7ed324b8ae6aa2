# ---- Random effects as records and estimates ----

# A short random effect has a column of the records for each term, and an estimate for each sd and correlation.
is_short <- function(block) length(block$terms) <= 16

short_terms <- function(block) {
  ifelse(block$terms == "(Intercept)", "1", make.names(safe_name(block$terms), unique = TRUE))
}

add_random_columns <- function(records, block) {
  records <- add_column(records, block$cluster, sub("^$", "(blank)", levels(block$labels))[block$labels])
  terms <- if (is_short(block)) short_terms(block)
  for (j in which(terms != "1")) records <- add_column(records, terms[j], block$values[[j]])
  records
}

# A long random effect is usually the levels of one factor, which then needs only its own column.
long_terms <- function(block, frame, records, reserved) {
  design <- vapply(block$values, rep_len, numeric(nrow(frame)), nrow(frame))
  colnames(design) <- block$terms
  factors <- names(frame)[vapply(names(frame), function(name) any(startsWith(block$terms, name)), NA)]
  design_terms(design, lapply(factors, function(name) as.list(frame)[name]), records, reserved)
}

# For each sd and correlation, the first one that the covariance structure makes equal to it, or NA if it is zero.
# This goes by the structure and not by the values, so that every replicate gets the same model file.
first_equals <- function(block) {
  q <- length(block$terms)
  pairs <- upper.tri(diag(q))
  kind <- if (is_short(block) || is.null(block$kind) || is.na(block$kind)) "us" else block$kind
  sd <- if (kind %in% c("ar1", "ou", "exp", "gau", "mat", "homdiag", "homcs", "homtoep")) rep(1, q) else seq_len(q)
  class <- switch(kind,
    diag = , homdiag = rep(NA, sum(pairs)),
    cs = , homcs = rep(1, sum(pairs)),
    ar1 = , hetar1 = , toep = , homtoep = (col(pairs) - row(pairs))[pairs],
    ou = , exp = , gau = , mat = signif(block$distances[pairs], 12),
    seq_len(sum(pairs))
  )
  c(sd, q + match(class, class, incomparables = NA))
}

# Adds a block to the model, and its distinct sds and correlations to the estimates and the parameters.
add_random <- function(out, block, terms, errors) {
  q <- length(terms)
  cluster <- block$cluster
  first <- first_equals(block)
  values <- sds_and_correlations(block$covariance)
  # A term that does not vary has no correlations, so each value is read from a pair that has one, if any has.
  known <- which(!is.nan(values) | seq_along(values) <= q)
  shared <- values[known][match(first, first[known], incomparables = NA)]
  shared[is.na(shared) & seq_along(shared) > q] <- 0
  if (any(abs(shared - values) > 1e-8 * pmax(1, abs(values)), na.rm = TRUE)) {
    refuse("the covariance of ", cluster, " does not have the pattern of ", block$kind, ". Use at most 16 terms.")
  }
  own <- which(first == seq_along(first))
  paired <- function(x, sep) outer(x, x, paste, sep = sep)[upper.tri(block$covariance)]
  words <- sub("^1$", "intercept", terms)
  wanted <- c(sprintf("sd_%s_%s", cluster, words), sprintf("cor_%s_%s", cluster, paired(words, "_")))[own]
  named <- utils::tail(make.unique(c(names(out$estimates), wanted)), length(wanted))
  out$estimates[named] <- as.list(shared[own])
  titles <- c(sprintf("sd(%s|%s)", terms, cluster), sprintf("cor(%s|%s)", paired(terms, ","), cluster))
  out$parameters <- add_parameters(out$parameters, titles[own], shared[own], errors[own])
  named <- named[match(first, own)]
  keys <- list(cluster = cluster, terms = terms, sd = named[1:q], correlation = named[-(1:q)][!is.na(first[-(1:q)])])
  out$random <- c(out$random, list(keys))
  out
}
