# Exports lme4 and glmmTMB fits for fastresid. `fastresid exporter` prints this file.
#
#   fastresid_export(fit, "out")           # out/model.toml, and out/records.parquet or .csv
#
#   task <- fastresid_task("study", id)    # study/model.toml, study/records/ and study/estimates/
#   for (r in 1:100) task$add(glmer(...), scenario = "a", replicate = r)
#   task$close()
#
# Both take `keep` and `order`, which name columns of the model frame or of `data`.

.fastresid <- local({
  refuse <- function(...) stop("fastresid: ", ..., call. = FALSE)
  is_whole <- function(x) all(abs(x - round(x)) < 1e-6)
  safe_name <- function(x) gsub("^_|_$", "", gsub("[^[:alnum:]._]+", "_", x))
  digits <- function(x) sprintf("%.17g", x)

  # ---- Each package's fit, in fastresid's parameterisation ----

  check_family <- function(name, family, known) {
    if (!name %in% known) refuse("the ", family$family, " family is not supported. Use ", toString(known), ".")
    links <- c("identity", "log", "logit", "probit", "cloglog", "inverse", "sqrt")
    if (!family$link %in% links) refuse("the ", family$link, " link is not supported. Use ", toString(links), ".")
  }

  # One entry for each random term. In both packages its columns of Z, like its modes, run cluster by cluster.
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

  from_lme4 <- function(fit) {
    part <- function(name) lme4::getME(fit, name)
    family <- stats::family(fit)
    name <- sub("^negative binomial.*", "nbinom2", tolower(family$family))
    check_family(name, family, c("gaussian", "binomial", "poisson", "nbinom2", "gamma"))
    frame <- stats::model.frame(fit)
    sigma <- if (name %in% c("gaussian", "gamma")) stats::sigma(fit) else 1
    y <- part("y")
    trials <- NULL
    weights <- stats::model.weights(frame)
    if (name == "binomial" && is.matrix(frame[[1]])) {
      y <- frame[[1]][, 1]
      trials <- rowSums(frame[[1]])
    } else if (name == "binomial" && !is.null(weights) && is_whole(weights)) {
      y <- y * weights
      trials <- weights
      weights <- NULL
    }

    # lme4 shrinks the modes with sigma * Lambda, which for glmer is not what every version's VarCorr prints.
    root <- part("Lambdat")
    # With a free scale, glmer's value of it gives the modes, but is far from the sd of the population.
    conditional_only <- lme4::isGLMM(fit) && name %in% c("gaussian", "gamma")
    if (conditional_only) {
      mu <- part("mu")
      prior <- if (is.null(weights)) 1 else weights
      score <- prior * (y - mu) * family$mu.eta(family$linkfun(mu)) / family$variance(mu)
      u <- part("u")
      if (sum((as.vector(root %*% (part("Zt") %*% score)) - u)^2) > 0.01 * sum(u^2) + 1e-12) {
        refuse("this glmer fit's modes do not follow from its variances. Fit the model with glmmTMB.")
      }
    }
    terms <- part("cnms")
    starts <- part("Gp")
    covariances <- lapply(seq_along(terms), function(k) {
      own <- starts[k] + seq_along(terms[[k]])
      sigma^2 * crossprod(as.matrix(root[own, own, drop = FALSE]))
    })
    progress <- fit@optinfo$conv
    list(
      family = name, link = family$link, frame = frame, y = y, trials = trials, weights = weights,
      fixed = as.vector(part("X") %*% part("beta")) + part("offset"),
      predictor = if (lme4::isGLMM(fit)) fit@resp$eta else part("mu"),
      shared = switch(name,
        gaussian = list(sigma = sigma),
        gamma = list(shape = sigma^-2),
        nbinom2 = list(theta = environment(family$aic)$.Theta)
      ),
      blocks = random_blocks(terms, part("flist"), part("Z"), as.vector(part("b")), covariances),
      n_fixed = length(part("beta")), n_parameters = stats::nobs(fit) - stats::df.residual(fit),
      conditional_only = conditional_only, converged = all(progress$opt == 0, progress$lme4$code == 0)
    )
  }

  # Which of a glmmTMB formula's random terms are smooths. Each is fitted as the effects of one dummy cluster.
  smooth_terms <- function(random) {
    for (info in random$smooth_info) {
      if (inherits(info$sm, c("random.effect", "fs.interaction"))) {
        refuse("the smooth ", info$sm$label, " is a random effect. Write it as one, as in (1 | g).")
      }
    }
    names(random$cnms) == "dummy" & vapply(random$cnms, `[`, "", 1) == "dummy1"
  }

  from_glmmtmb <- function(fit) {
    family <- stats::family(fit)
    name <- tolower(family$family)
    scales <- c(
      gaussian = "sigma", binomial = NA, poisson = NA, nbinom2 = "theta", nbinom1 = "alpha", gamma = "shape",
      beta = "precision", betabinomial = "precision"
    )
    check_family(name, family, names(scales))
    random <- fit$modelInfo$reTrms
    if (!all(smooth_terms(random$zi), smooth_terms(random$disp))) {
      refuse("random effects in ziformula or dispformula are not supported. Keep them in the main formula.")
    }
    if (!is.null(fit$modelInfo$map[["b"]])) refuse("random effects that `map` fixes or ties are not supported. Free b.")

    # predict() and VarCorr() run the model as it stands in this environment, which the caller's fit shares.
    state <- fit$obj$env
    data <- state$data
    best <- state$last.par.best
    on.exit(list2env(list(data = data, last.par.best = best), state))
    estimated <- state$last.par.best <- fit$fit$parfull # which collect = TRUE resets
    for (k in seq_along(data$terms)) state$data$terms[[k]]$fullCor <- 1 # undoes full_cor = FALSE
    state$data$yobs[is.na(data$yobs)] <- 0 # or predict() loses a row for each outcome that na.pass kept
    fit$frame <- structure(fit$frame, na.action = NULL) # or predict() pads the rows that na.exclude dropped
    predicted <- function(type) as.vector(stats::predict(fit, type = type))

    parameters <- state$parList(par = estimated)
    formulas <- fit$modelInfo$allForm
    constant <- function(formula) identical(formula[[length(formula)]], 1)
    shared <- own <- list()

    inflated <- length(parameters$betazi) > 0
    if (inflated && name %in% c("gaussian", "gamma", "beta")) {
      refuse("zero inflation is supported for count families only, not ", name, ".")
    }
    if (inflated) {
      zero <- predicted("zprob")
      if (constant(formulas$ziformula)) shared$zero_inflation <- zero[1] else own$zero_inflation <- zero
    }
    if (!is.na(key <- scales[[name]])) {
      if (identical(formulas$dispformula[[2]], 0)) refuse("dispformula = ~0 leaves no residual variance to diagnose.")
      convert <- function(sigma) if (name == "gamma") sigma^-2 else sigma
      if (constant(formulas$dispformula)) {
        shared[[key]] <- convert(stats::sigma(fit))
      } else {
        # The predictor's scale has changed between versions, and predict() knows which is in force.
        own[[key]] <- convert(predicted("disp"))
      }
    }

    y <- data$yobs
    trials <- NULL
    has_trials <- name %in% c("binomial", "betabinomial")
    if (has_trials && (is.matrix(fit$frame[[1]]) || !is.null(stats::model.weights(fit$frame)))) trials <- data$size
    if (any(data$weights != 1)) {
      # A 0 or 1 counted w times is 0 or w successes in w trials, but only for the plain binomial.
      if (name != "binomial" || inflated || is.matrix(fit$frame[[1]]) || !is_whole(data$weights)) {
        refuse(
          "glmmTMB's weights multiply the log-likelihood and are not precisions, so they define no distribution. ",
          "Use dispformula for unequal variances, and cbind(successes, failures) for trials."
        )
      }
      y <- y * data$weights
      trials <- data$weights
    }

    blocks <- random_blocks(random$cond$cnms, random$cond$flist, data$Z, parameters[["b"]], glmmTMB::VarCorr(fit)$cond)
    # The modes of an rr() term are latent scores, which its loadings turn into effects.
    loadings <- fit$obj$report(estimated)$fact_load
    for (k in which(lengths(loadings) > 0)) {
      scores <- matrix(blocks[[k]]$modes, nrow(loadings[[k]]))[seq_len(ncol(loadings[[k]])), , drop = FALSE]
      blocks[[k]]$modes <- as.vector(loadings[[k]] %*% scores)
    }
    smooth <- smooth_terms(random$cond)
    fixed <- as.vector(glmmTMB::getME(fit, "X") %*% parameters[["beta"]]) + data$offset
    for (block in blocks[smooth]) fixed <- fixed + as.vector(block$z %*% block$modes)
    list(
      family = name, link = family$link, frame = fit$frame, y = y, trials = trials, shared = shared, own = own,
      fixed = fixed, predictor = predicted("link"), blocks = blocks[!smooth],
      # Counted here, since df.residual() omits a REML fit's coefficients before glmmTMB 1.1.10.
      n_fixed = sum(names(estimated) == "beta"), n_parameters = sum(!names(estimated) %in% c("b", "bzi", "bdisp")),
      conditional_only = FALSE, converged = fit$fit$convergence == 0 && !isFALSE(fit$sdr$pdHess)
    )
  }

  # ---- Records, model keys and estimates ----

  add_column <- function(columns, name, values) {
    if (!is.null(columns[[name]]) && !identical(columns[[name]], values)) {
      refuse("two different columns would be called '", name, "'. Rename that variable.")
    }
    columns[[name]] <- values
    columns
  }

  # Adds each term's value in every record. Values come from Z, whatever contrasts or bases made them.
  with_values <- function(block) {
    q <- length(block$terms)
    if (q > 16) refuse("the random effect of ", block$cluster, " has ", q, " terms, and at most 16 are supported.")
    slope <- function(j) as.vector(block$z %*% rep(as.double(seq_len(q) == j), nlevels(block$labels)))
    block$values <- lapply(seq_len(q), function(j) if (block$terms[j] == "(Intercept)") 1 else slope(j))
    block
  }

  # The export must be the model that was fitted: with the fit's modes, it has to give the fit's linear predictor.
  check_predictor <- function(parts) {
    rebuilt <- parts$fixed
    for (block in parts$blocks) {
      modes <- matrix(block$modes, ncol = length(block$terms), byrow = TRUE)
      for (j in seq_along(block$terms)) rebuilt <- rebuilt + block$values[[j]] * modes[as.integer(block$labels), j]
    }
    if (!isTRUE(max(abs(rebuilt - parts$predictor)) <= 1e-6 * max(abs(parts$predictor), abs(parts$fixed)))) {
      refuse(
        "this fit's linear predictor is not a fixed part plus the effects of each record's own clusters, as happens ",
        "with gamm4 and with multiple membership. Use plain random terms, and fit smooths with glmmTMB's s()."
      )
    }
  }

  add_random <- function(out, blocks) {
    for (k in seq_along(blocks)) {
      block <- blocks[[k]]
      cluster <- block$cluster
      covariance <- block$covariance
      q <- length(block$terms)
      if (!identical(dim(covariance), c(q, q))) refuse("the covariance structure of ", cluster, " is not supported.")
      out$records <- add_column(out$records, cluster, sub("^$", "(blank)", levels(block$labels))[block$labels])
      terms <- ifelse(block$terms == "(Intercept)", "1", make.names(safe_name(block$terms), unique = TRUE))
      for (j in which(terms != "1")) out$records <- add_column(out$records, terms[j], block$values[[j]])

      sd <- sqrt(diag(covariance))
      pairs <- upper.tri(covariance) # by columns, which is the lower triangle by rows
      correlation <- ifelse(outer(sd, sd) > 0, covariance / outer(sd, sd), 0)[pairs]
      words <- sub("^1$", "intercept", terms)
      both <- outer(words, words, paste, sep = "_")[pairs]
      wanted <- c(sprintf("sd_%s_%s", cluster, words), sprintf("cor_%s_%s", cluster, both))
      named <- utils::tail(make.unique(c(names(out$estimates), wanted)), length(wanted))
      out$estimates[named] <- as.list(c(sd, correlation))
      out$random[[k]] <- list(cluster = cluster, terms = terms, sd = named[1:q], correlation = named[-(1:q)])
    }
    out
  }

  # Keys that name an estimate stay names here; a single fit's file gets the numbers.
  describe <- function(fit, keep, order, data) {
    parts <- if (inherits(fit, "glmmTMB")) {
      from_glmmtmb(fit)
    } else if (inherits(fit, c("lmerMod", "glmerMod"))) {
      from_lme4(fit)
    } else {
      refuse("cannot export a ", class(fit)[1], ". Give a fit from lmer, glmer, glmer.nb or glmmTMB.")
    }
    parts$blocks <- lapply(parts$blocks, with_values)
    check_predictor(parts)
    y <- as.vector(parts$y)
    if (!parts$family %in% c("gaussian", "gamma", "beta")) {
      if (!is_whole(c(y, parts$trials))) refuse("a ", parts$family, " outcome must be a whole count, of whole trials.")
      y <- round(y)
    }
    rows <- attr(parts$frame, "row.names")
    columns <- list(outcome = y, trials = parts$trials, weights = parts$weights, fixed = parts$fixed)
    columns <- lapply(c(Filter(Negate(is.null), columns), parts$own), as.double)
    estimates <- c(parts[c("n_fixed", "n_parameters")], parts$shared)
    keys <- c(names(columns), names(estimates))
    out <- list(
      keys = c(list(family = parts$family, link = parts$link), stats::setNames(as.list(keys), keys), order = order),
      records = c(list(row_name = rows), columns), estimates = estimates, random = list(), converged = parts$converged
    )
    if (parts$conditional_only) out$keys$conditional_only <- TRUE
    out <- add_random(out, parts$blocks)

    if (!is.null(data)) {
      places <- match(rows, attr(data, "row.names"))
      if (anyNA(places)) refuse("`data` lacks row ", rows[is.na(places)][1], ". Give the data that were fitted.")
    }
    for (name in setdiff(c(keep, order), unlist(lapply(out$random, `[`, c("cluster", "terms"))))) {
      values <- if (name %in% names(parts$frame)) parts$frame[[name]] else if (!is.null(data)) data[[name]][places]
      if (is.null(values) || NCOL(values) > 1) refuse("the fit has no plain column '", name, "'. Pass `data` that has.")
      out$records <- add_column(out$records, name, plain(values, ranks = identical(name, order)))
    }
    out
  }

  plain <- function(x, ranks = FALSE) {
    if (is.numeric(x) || is.logical(x)) as.vector(x) else if (ranks) as.vector(xtfrm(x)) else as.character(x)
  }

  # ---- Files ----

  model_text <- function(fit, numbers) {
    line <- function(key, value, many = FALSE) {
      if (isTRUE(value)) return(paste(key, "= true"))
      known <- numbers & value %in% names(fit$estimates) & !key %in% c("cluster", "terms", "order")
      text <- paste0('"', gsub('(["\\\\])', "\\\\\\1", value), '"')
      text[known] <- tolower(sub("NA", "nan", digits(unlist(fit$estimates[value[known]]))))
      if (length(value)) paste(key, "=", if (many) paste0("[", paste(text, collapse = ", "), "]") else text)
    }
    block <- function(keys) c("", "[[random]]", Map(line, names(keys), keys, names(keys) != "cluster"))
    enc2utf8(unlist(c(Map(line, names(fit$keys), fit$keys), lapply(fit$random, block)), use.names = FALSE))
  }

  # Readers skip names that start with a dot, so they never see half a file.
  write_whole <- function(path, write) {
    dir.create(dirname(path), showWarnings = FALSE, recursive = TRUE)
    temporary <- tempfile(paste0(".", basename(path), Sys.info()[["nodename"]]), dirname(path))
    on.exit(unlink(temporary))
    # A full disk is only a warning to R, when the file is closed.
    tryCatch(write(temporary), warning = function(w) refuse("cannot write ", path, ": ", conditionMessage(w)))
    if (!file.rename(temporary, path)) refuse("cannot write ", path, ".")
    path
  }

  write_lines <- function(lines, path) write_whole(path, function(to) writeLines(lines, to, useBytes = TRUE))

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

  # One list of columns from many. A failed fit has no estimates, so its row is filled with NA.
  stacked <- function(pieces) {
    names <- unique(unlist(lapply(pieces, names)))
    cells <- function(piece, name) if (is.null(piece[[name]])) NA else piece[[name]]
    sapply(names, function(name) unlist(lapply(pieces, cells, name), use.names = FALSE), simplify = FALSE)
  }

  export <- function(fit, dir, keep = NULL, order = NULL, data = NULL, format = NULL) {
    fit <- describe(fit, keep, order, data)
    if (!fit$converged) warning("fastresid: the fit did not converge, and is exported as it stands.", call. = FALSE)
    records <- table_writer(format)(fit$records, file.path(path.expand(dir), "records"))
    invisible(c(records = records, model = write_lines(model_text(fit, TRUE), file.path(dir, "model.toml"))))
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

    check_model <- function(text) {
      path <- file.path(dir, "model.toml")
      if (is.null(model)) {
        if (!file.exists(path)) write_lines(text, path)
        model <<- readLines(path, encoding = "UTF-8")
      }
      if (!identical(text, model)) {
        refuse("this fit needs another model file than ", path, ". Give each model its own folder.")
      }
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
        fit <- describe(fit, keep, order, data)
        check_model(model_text(fit, FALSE))
        n <- length(fit$records$outcome)
        row <- list(converged = fit$converged, n_records = n, error = NA_character_)
        row <- c(row, lapply(fit$estimates, as.double))
        records[[length(records) + 1]] <<- with_labels(fit$records, n)
        held <<- held + n
      }
      estimates[[length(estimates) + 1]] <<- with_labels(row, 1)
      if (held >= rows) flush()
      invisible(row$converged)
    }

    list(add = add, close = flush)
  }

  list(export = export, task = task)
})

fastresid_export <- .fastresid$export
fastresid_task <- .fastresid$task
