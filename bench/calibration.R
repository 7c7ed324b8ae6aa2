# The percentage of replicates that a test of DHARMa rejects, for calibration.py. Usage: Rscript calibration.R FOLDER TEST
arguments <- commandArgs(TRUE)
records <- as.data.frame(nanoparquet::read_parquet(file.path(arguments[1], "records.parquet")))
control <- lme4::glmerControl(optimizer = "bobyqa", calc.derivs = FALSE)
test <- getExportedValue("DHARMa", arguments[2])

one <- function(d) {
  fit <- lme4::glmer(y ~ x + (1 | g), d, poisson, control, nAGQ = 25)
  simulated <- DHARMa::simulateResiduals(fit, re.form = NULL)
  (if (arguments[2] == "testQuantiles") test(simulated, d$x, plot = FALSE) else test(simulated, plot = FALSE))$p.value
}
p <- sapply(split(records, records$replicate), function(d) suppressWarnings(suppressMessages(one(d))))
cat(100 * mean(p <= 0.05, na.rm = TRUE))
