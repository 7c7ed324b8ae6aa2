# ---- The columns of a design matrix as fastresid's terms ----

column_name <- function(x) make.names(gsub("_.", ".", safe_name(x), fixed = TRUE))
is_factor <- function(x) is.factor(x) || is.character(x) || is.logical(x)

# `wanted`, with _1, _2 and so on after any name that is taken.
free_names <- function(wanted, taken) utils::tail(make.unique(c(unique(taken), wanted), sep = "_"), length(wanted))

# Whether fastresid reads these levels back as they are, from a term and from a CSV file.
readable_levels <- function(levels) {
  numbers <- suppressWarnings(as.double(levels))
  !anyNA(levels) && all(validUTF8(enc2utf8(levels))) && !anyDuplicated(numbers[!is.na(numbers)]) &&
    !any(levels %in% c("", "NA", ".", "NaN", "nan", "#N/A", "<NA>") | nchar(levels, "bytes") > 200) &&
    !any(grepl("^\\s|\\s$|[[:cntrl:]]|\\]\\s*:", levels))
}

# For each term of a formula, its variables in the frame, under the names that R puts in those of the design.
formula_products <- function(formula, frame) {
  involved <- attr(formula, "factors")
  if (!length(involved)) return(list())
  variables <- as.list(frame)[vapply(as.list(attr(formula, "variables"))[-1], deparse1, "")]
  names(variables) <- rownames(involved)
  lapply(seq_len(ncol(involved)), function(k) variables[involved[, k] > 0])
}

# The columns of `design` that are exactly a product of these variables, with a level of each factor, and those levels.
# R's names only suggest the columns, since sum contrasts, for one, are named like levels.
match_product <- function(variables, design) {
  if (!all(vapply(variables, function(x) length(x) == nrow(design) && is.atomic(x) && !anyNA(x), NA))) return(NULL)
  factors <- vapply(variables, is_factor, NA)
  labels <- lapply(variables[factors], as.character)
  if (!all(vapply(lapply(labels, unique), readable_levels, NA))) return(NULL)
  cell <- rep(1, nrow(design)) # the first row with the same levels
  for (own in labels) {
    pair <- cell * as.double(nrow(design)) + match(own, own)
    cell <- match(pair, pair)
  }
  first <- unique(cell)
  levels <- lapply(variables, function(x) if (is_factor(x)) as.character(x[first]))
  places <- match(do.call(paste, c(unname(Map(paste0, names(variables), levels)), sep = ":")), colnames(design))
  found <- !is.na(places)
  # Of a factor's main effect, fastresid lets only one level lack a coefficient.
  main_effect <- identical(unname(factors), TRUE)
  if (!any(found) || anyDuplicated(places[found]) || (main_effect && sum(!found) > 1)) return(NULL)

  place <- places[match(cell, first)]
  rows <- which(!is.na(place))
  value <- Reduce(`*`, lapply(variables[!factors], as.double), rep(1, nrow(design)))[rows]
  nonzero <- sum(design[, places[found], drop = FALSE] != 0)
  if (!isTRUE(all(design[cbind(rows, place[rows])] == value) && nonzero == sum(value != 0))) return(NULL)
  list(places = places[found], levels = lapply(levels, `[`, found), reference = if (main_effect) levels[[1]][!found])
}

same_values <- function(old, new) {
  if (is.double(new)) return(is.numeric(old) && identical(as.double(old), new))
  !is.double(old) && identical(as.character(old), as.character(new))
}

# The name for a column of the records: its own, unless that is reserved or holds other values.
name_for <- function(name, values, records, reserved) {
  candidate <- name
  k <- 0
  while (candidate %in% reserved || (candidate %in% names(records) && !same_values(records[[candidate]], values))) {
    candidate <- paste0(name, "_", k <- k + 1)
  }
  candidate
}

# A term for each column of `design`, and the records with the columns that those need: a product's own variables where
# they give its columns, and otherwise the columns themselves. If that takes more than `limit`, `records` is NULL.
design_terms <- function(design, products, records, reserved, limit = Inf) {
  room <- limit + length(records)
  add <- function(name, values) {
    name <- column_name(name)
    if (length(records) > room) return(name) # `values` is never computed
    name <- name_for(name, values, records, reserved)
    if (is.null(records[[name]])) records[[name]] <<- values
    name
  }
  terms <- rep(NA_character_, ncol(design))
  references <- character()
  for (j in which(colnames(design) == "(Intercept)")) if (all(design[, j] == 1)) terms[j] <- "1"
  for (variables in products) {
    found <- match_product(variables, design)
    if (is.null(found) || !all(is.na(terms[found$places]))) next
    columns <- Map(add, names(variables), lapply(variables, function(x) if (is_factor(x)) plain(x) else as.double(x)))
    pieces <- Map(function(column, x) if (is.null(x)) column else paste0(column, "[", x, "]"), columns, found$levels)
    terms[found$places] <- do.call(paste, c(unname(pieces), sep = ":"))
    references <- c(references, sprintf("%s[%s]", columns[[1]], found$reference))
  }
  for (j in which(is.na(terms))) terms[j] <- add(colnames(design)[j], as.double(design[, j]))
  usable <- length(records) <= room && !anyDuplicated(terms)
  list(terms = make.unique(terms, sep = "_"), references = references, records = if (usable) records)
}
