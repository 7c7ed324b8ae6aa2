# ---- Many fits in one folder ----

# One list of columns from many. A column that a piece lacks, as a failed fit lacks estimates, is filled with NA.
stacked <- function(pieces) {
  names <- unique(unlist(lapply(pieces, names)))
  filled <- lapply(pieces, function(piece) {
    replace(unname(piece[names]), !names %in% names(piece), list(rep(NA, length(piece[[1]]))))
  })
  stats::setNames(.mapply(function(...) unlist(list(...), use.names = FALSE), filled, NULL), names)
}

# What the fits of one folder must have in common: all but the fixed part.
without_fixed <- function(lines) {
  headers <- lines %in% c("[fixed]", "[[random]]")
  section <- c("top", lines[headers])[cumsum(headers) + 1]
  lines[nzchar(lines) & section != "[fixed]" & !(section == "top" & grepl("^(fixed|offset) = ", lines))]
}

# Returns the folder's model file, once it serves this fit too. The first fit writes it with its own fixed terms. A fit
# with other terms puts the column `fixed` in their place, which every fit has. No task ever goes back from that.
agree_on_model <- function(dir, known, with_terms, with_column) {
  path <- file.path(dir, "model.toml")
  if (is.null(known)) {
    earlier <- length(list.files(file.path(dir, "records"))) > 0 # whose terms are unknown
    if (!file.exists(path)) write_lines(if (earlier) with_column else with_terms, path, replace = FALSE)
    known <- readLines(path, encoding = "UTF-8")
  }
  if (identical(known, with_terms) || identical(known, with_column)) return(known)
  if (!identical(without_fixed(known), without_fixed(with_column))) {
    refuse("this fit needs another model file than ", path, ". Give each model its own folder.")
  }
  write_lines(with_column, path)
  message("fastresid: the fits differ in their fixed terms, so ", path, " now names the column `fixed`.")
  with_column
}

task <- function(dir, id, keep = NULL, order = NULL, format = NULL, rows = 1e6) {
  id <- base::format(id, scientific = FALSE)
  if (length(id) != 1 || !grepl("^[[:alnum:]._-]+$", id)) refuse("id must be one number or word, unique to the task.")
  write_table <- table_writer(format)
  dir.create(dir, showWarnings = FALSE, recursive = TRUE)
  dir <- normalizePath(dir, mustWork = TRUE)
  stem <- paste0("task-", id, "-part-")
  # A task that is run again replaces its own files.
  old <- list.files(file.path(dir, c("records", "estimates")), full.names = TRUE)
  unlink(old[startsWith(basename(old), stem)], expand = FALSE)
  records <- estimates <- list()
  held <- files <- 0
  model <- label_names <- NULL

  flush <- function() {
    if (!length(estimates)) return(invisible())
    name <- paste0(stem, files + 1)
    if (length(records)) write_table(stacked(records), file.path(dir, "records", name))
    write_table(stacked(estimates), file.path(dir, "estimates", name))
    records <<- estimates <<- list()
    held <<- 0
    files <<- files + 1
    invisible()
  }

  add <- function(.fit, ..., data = NULL) {
    labels <- lapply(list(...), plain)
    if (is.null(names(labels)) || !all(nzchar(names(labels))) || any(lengths(labels) != 1) || anyNA(labels)) {
      refuse("label each fit with single named values, as in add(fit, scenario = \"a\", replicate = 1).")
    }
    if (is.null(label_names)) label_names <<- names(labels)
    if (!setequal(names(labels), label_names)) refuse("label every fit with ", toString(label_names), ".")
    with_labels <- function(columns, n) {
      both <- intersect(names(labels), names(columns))
      if (length(both)) refuse("the label '", both[1], "' is also a column. Rename it.")
      c(lapply(labels, rep, n), columns)
    }
    # The fit is evaluated here, so an error in fitting is recorded and the loop goes on.
    fit <- tryCatch(.fit, error = identity)
    if (inherits(fit, "try-error")) fit <- attr(fit, "condition")
    if (is.null(fit) || inherits(fit, "condition")) {
      failure <- if (is.null(fit)) "no fit" else conditionMessage(fit)
      message("fastresid: ", paste0(names(labels), "=", labels, collapse = ", "), " failed: ", failure)
      row <- list(converged = FALSE, n_records = 0L, error = failure)
    } else {
      fit <- describe(fit, keep, order, data, names(labels))
      words <- sub("^1$", "intercept", fit$coefficients$parameter)
      b <- free_names(sprintf("b_%s", words), names(labels))
      se <- free_names(sprintf("se_%s", words), names(labels))
      model <<- agree_on_model(dir, model, model_text(fit, quoted, quoted(b)), model_text(fit, quoted))
      n <- length(fit$records$outcome)
      row <- list(converged = fit$converged, n_records = n, error = NA_character_)
      coefficients <- stats::setNames(c(fit$coefficients$estimate, fit$coefficients$std_error), c(b, se))
      row <- c(row, lapply(fit$estimates, as.double), as.list(coefficients))
      records[[length(records) + 1]] <<- with_labels(fit$records, n)
      held <<- held + n * max(1, length(fit$records) / 25) # wide records fill the memory sooner
    }
    estimates[[length(estimates) + 1]] <<- with_labels(row, 1)
    if (held >= rows) flush()
    invisible(row$converged)
  }

  list(add = add, close = flush)
}
