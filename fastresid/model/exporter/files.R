# ---- Files ----

digits <- function(x) sprintf("%.17g", x)
quoted <- function(x) sprintf('"%s"', gsub('(["\\\\])', "\\\\\\1", x))
toml_numbers <- function(x) tolower(sub("NA", "nan", digits(x)))

# A long array is wrapped, so that the file can still be read in an editor.
toml_array <- function(cells, wrap) {
  if (!wrap) return(paste0("[", paste(cells, collapse = ", "), "]"))
  rows <- vapply(split(cells, (seq_along(cells) - 1) %/% 5), paste, "", collapse = ", ")
  c("[", paste0("  ", rows, ","), "]")
}

# The lines of model.toml. `cell` spells the name of an estimate, and `coefficients` are spelt already.
# Without them, the fixed predictor is the column `fixed`.
model_text <- function(fit, cell, coefficients = NULL) {
  line <- function(key, cells) if (length(cells)) c(paste(key, "=", cells[1]), cells[-1])
  top <- function(key, value) {
    line(key, if (isTRUE(value)) "true" else if (key %in% fit$numbers) cell(value) else quoted(value))
  }
  block <- function(keys) {
    array <- function(key, cells) if (length(cells)) line(key, toml_array(cells, wrap = !is_short(keys)))
    c(
      "", "[[random]]", line("cluster", quoted(keys$cluster)), array("terms", quoted(keys$terms)),
      array("sd", cell(keys$sd)), array("correlation", cell(keys$correlation))
    )
  }
  keys <- fit$keys
  table <- NULL
  if (!is.null(coefficients) && !is.null(fit$table)) {
    keys$fixed <- NULL
    keys$offset <- fit$table$offset
    # The comments also tell apart two replicates that differ only in a reference level.
    references <- sprintf("# reference level: %s", fit$table$references)
    table <- c("", "[fixed]", paste(quoted(fit$table$terms), "=", coefficients), references)
  }
  enc2utf8(unlist(c(Map(top, names(keys), keys), table, lapply(fit$random, block)), use.names = FALSE))
}

# Readers skip names that start with a dot, so they never see half a file.
write_whole <- function(path, write, replace = TRUE) {
  dir.create(dirname(path), showWarnings = FALSE, recursive = TRUE)
  temporary <- tempfile(paste0(".", basename(path), Sys.info()[["nodename"]]), dirname(path))
  on.exit(unlink(temporary))
  # A full disk is only a warning to R, when the file is closed.
  tryCatch(write(temporary), warning = function(w) refuse("cannot write ", path, ": ", conditionMessage(w)))
  # Unlike renaming, linking fails if another process came first. Not every file system has links.
  if (!replace && (suppressWarnings(file.link(temporary, path)) || file.exists(path))) return(path)
  if (!file.rename(temporary, path)) refuse("cannot write ", path, ".")
  path
}

write_lines <- function(lines, path, ...) write_whole(path, function(to) writeLines(lines, to, useBytes = TRUE), ...)

csv_cells <- function(x) {
  if (is.character(x)) {
    distinct <- unique(x)
    cells <- paste0('"', gsub('"', '""', enc2utf8(distinct), fixed = TRUE), '"')
    replace(cells, is.na(distinct), "NA")[match(x, distinct)]
  } else if (is.double(x) && !isTRUE(all(x == round(x) & abs(x) < 2^31))) {
    digits(x)
  } else {
    sprintf(if (is.logical(x)) "%s" else "%d", x)
  }
}

table_writer <- function(format) {
  if (!is.null(format) && !format %in% c("parquet", "csv")) refuse('format must be "parquet" or "csv".')
  installed <- function(package) requireNamespace(package, quietly = TRUE)
  package <- if (!identical(format, "csv")) Find(installed, c("nanoparquet", "arrow"))
  if (is.null(package) && identical(format, "parquet")) refuse('Parquet needs install.packages("nanoparquet").')
  function(columns, stem) {
    unlink(paste0(stem, if (is.null(package)) ".parquet" else ".csv"), expand = FALSE)
    if (is.null(package)) {
      rows <- do.call(paste, c(unname(lapply(columns, csv_cells)), sep = ","))
      write_lines(c(paste(csv_cells(names(columns)), collapse = ","), rows), paste0(stem, ".csv"))
    } else {
      write_parquet <- getExportedValue(package, "write_parquet")
      write_whole(paste0(stem, ".parquet"), function(to) write_parquet(list2DF(columns), to))
    }
  }
}

export <- function(fit, dir, keep = NULL, order = NULL, data = NULL, format = NULL) {
  fit <- describe(fit, keep, order, data)
  if (!fit$converged) warning("fastresid: the fit did not converge, and is exported as it stands.", call. = FALSE)
  write_table <- table_writer(format)
  dir <- path.expand(dir)
  number <- function(names) toml_numbers(as.double(fit$estimates[names]))
  text <- model_text(fit, number, toml_numbers(fit$coefficients$estimate))
  invisible(c(
    records = write_table(fit$records, file.path(dir, "records")),
    model = write_lines(text, file.path(dir, "model.toml")),
    parameters = write_table(Map(c, fit$coefficients, fit$parameters), file.path(dir, "parameters"))
  ))
}
