# Fits two models to R's Theoph data, and writes their predictions to fastresid/examples/theoph/.
# Run from the repository root: Rscript data/theoph/fit.R
library(nlme)

data <- with(Theoph, data.frame(ID = as.integer(as.character(Subject)), TIME = Time, DV = conc, DOSE = Dose, WT = Wt))

# One compartment, with first-order absorption and elimination.
first_order <- function(dose, time, lke, lka, lcl) {
  ke <- exp(lke)
  ka <- exp(lka)
  dose * ke * ka / (exp(lcl) * (ka - ke)) * (exp(-ke * time) - exp(-ka * time))
}

# Clearance varies between subjects in both models, and the absorption rate only in the second.
fit_with <- function(random) {
  nlme(DV ~ first_order(DOSE, TIME, lke, lka, lcl), data,
    fixed = lke + lka + lcl ~ 1, random = random, groups = ~ID, start = c(-2.4, 0.5, -3.2)
  )
}
fits <- list(common_ka = fit_with(lcl ~ 1), varying_ka = fit_with(pdDiag(lka + lcl ~ 1)))

# Rows with EVID 2 have no outcome. They trace each subject's profile between the samples.
grid <- merge(unique(data[c("ID", "DOSE", "WT")]), data.frame(TIME = c(seq(0.15, 3.3, 0.35), 4.4, 6, 8, 10.5, 14, 17, 20)))
rows <- rbind(cbind(data, EVID = 0), cbind(grid, DV = NA, EVID = 2))
rows <- rows[order(rows$ID, rows$TIME), c("ID", "TIME", "EVID", "DV", "WT", "DOSE")]

for (name in names(fits)) {
  fit <- fits[[name]]
  out <- cbind(rows, PRED = predict(fit, rows, level = 0), IPRED = predict(fit, rows, level = 1))
  out$IWRES <- (out$DV - out$IPRED) / fit$sigma
  path <- file.path("fastresid/examples/theoph", paste0(name, ".csv"))
  write.csv(signif(out, 7), path, row.names = FALSE, quote = FALSE, na = "")
  rmse <- sqrt(colMeans(residuals(fit, level = 0:1)^2))
  cat(sprintf("%s: sigma %.7f, population RMSE %.7f, individual RMSE %.7f\n", name, fit$sigma, rmse[1], rmse[2]))
}

# 200 replicates of the study under the second fit, for npde and vpc.
set.seed(1)
fit <- fits$varying_ka
sds <- as.numeric(VarCorr(fit)[1:2, "StdDev"])
simulated <- do.call(rbind, lapply(1:200, function(k) {
  b <- fixef(fit)
  mean <- first_order(data$DOSE, data$TIME, b[1], rnorm(12, b[2], sds[1])[data$ID], rnorm(12, b[3], sds[2])[data$ID])
  data.frame(REP = k, ID = data$ID, TIME = data$TIME, DV = round(rnorm(nrow(data), mean, fit$sigma), 3))
}))
write.csv(simulated, gzfile("data/theoph/simulated.csv.gz"), row.names = FALSE, quote = FALSE)
cat(R.version.string, "nlme", format(packageVersion("nlme")), "\n")
