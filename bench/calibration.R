# Fits each replicate for calibration.py. Usage: Rscript calibration.R FOLDER FAMILY METHOD [DHARMA_TEST REPLICATES]
arguments <- commandArgs(TRUE)
family <- arguments[2]
method <- arguments[3]
records <- as.data.frame(nanoparquet::read_parquet(file.path(arguments[1], "records.parquet")))
formula <- if (family == "binomial") cbind(y, trials - y) ~ x + (1 | g) else y ~ x + (1 | g)
if (!is.null(records$h)) formula <- update(formula, . ~ . + (1 | h))
control <- lme4::glmerControl(optimizer = "bobyqa", calc.derivs = FALSE)

one <- function(d) {
  fit <- switch(family,
    gaussian = lme4::lmer(formula, d, REML = FALSE),
    nbinom2 = glmmTMB::glmmTMB(formula, d, glmmTMB::nbinom2, se = FALSE),
    lme4::glmer(formula, d, if (family == "poisson") poisson else binomial, control, nAGQ = if (method == "ml") 25 else 1)
  )
  beta <- if (family == "nbinom2") glmmTMB::fixef(fit)$cond else lme4::fixef(fit)
  variances <- if (family == "nbinom2") glmmTMB::VarCorr(fit)$cond else lme4::VarCorr(fit)
  row <- data.frame(replicate = d$replicate[1], b0 = beta[[1]], b1 = beta[[2]], sd = sqrt(variances$g[1]), scale = sigma(fit))
  row$sd_h <- sqrt(sum(variances$h[1]))
  if (!is.na(arguments[4])) {
    for (version in c("default", "conditional")) {
      row[[version]] <- NA
      if (row$replicate >= as.integer(arguments[5])) next
      simulated <- if (version == "default") DHARMa::simulateResiduals(fit) else DHARMa::simulateResiduals(fit, re.form = NULL)
      test <- getExportedValue("DHARMa", arguments[4])
      row[[version]] <- (if (arguments[4] == "testQuantiles") test(simulated, d$x, plot = FALSE) else test(simulated, plot = FALSE))$p.value
    }
  }
  row
}
rows <- lapply(split(records, records$replicate), function(d) suppressWarnings(suppressMessages(one(d))))
write.csv(do.call(rbind, rows), file.path(arguments[1], paste0(method, ".csv")), row.names = FALSE)
