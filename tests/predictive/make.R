# Reference values for npde and vpc. Run from the repository root: Rscript tests/predictive/make.R
# Made with R 4.5.3 and vpc 1.2.4.
obs <- subset(read.csv("fastresid/examples/theoph/varying_ka.csv"), EVID == 0)
sim <- read.csv("data/theoph/simulated.csv.gz")
obs$HEAVY <- as.integer(obs$WT > 70)
sim$HEAVY <- obs$HEAVY
sim$PRED <- obs$PRED
save <- function(table, name) write.csv(table, file.path("tests/predictive", name), row.names = FALSE, na = "")

# NPDE from its definition, one subject at a time.
values <- matrix(sim$DV, nrow(obs))
k <- ncol(values)
normal <- function(y, simulated) qnorm(pmin(pmax(rowMeans(simulated < y), 1 / (2 * k)), 1 - 1 / (2 * k)))
npde <- unsplit(lapply(split(seq_len(nrow(obs)), obs$ID), function(i) {
  lower <- t(chol(cov(t(values[i, ]))))
  whiten <- function(x) forwardsolve(lower, x - rowMeans(values[i, ]))
  normal(whiten(obs$DV[i]), whiten(values[i, ]))
}), obs$ID)
save(data.frame(npd = normal(obs$DV, values), npde), "npde.csv")
chi2 <- pchisq((length(npde) - 1) * var(npde), length(npde) - 1)
save(data.frame(p_value = c(t.test(npde)$p.value, 2 * min(chi2, 1 - chi2), shapiro.test(npde)$p.value)), "tests.csv")

columns <- list(id = "ID", idv = "TIME", dv = "DV", pred = "PRED")
run <- function(f, ...) {
  f(sim = sim, obs = obs, obs_cols = columns, sim_cols = c(columns, sim = "REP"), software = "nonmem",
    bins = c(0, 0.4, 1, 3, 6, 10, 25), vpcdb = TRUE, ...)
}
long <- function(case, db, names) {
  do.call(rbind, lapply(names(names), function(p) {
    band <- db$vpc_dat[paste0("q", p, c(".low", ".med", ".up"))]
    heavy <- if (case == "stratified") as.character(db$vpc_dat$strat) else NA
    data.frame(case, heavy, bin_low = db$vpc_dat$bin_min, statistic = names[[p]], observed = db$aggr_obs[[paste0("obs", p)]],
      simulated_low = band[[1]], simulated_median = band[[2]], simulated_high = band[[3]], row.names = NULL)
  }))
}
three <- c("5" = "p5", "50" = "p50", "95" = "p95")
save(rbind(
  long("plain", run(vpc::vpc), three),
  long("stratified", run(vpc::vpc, stratify = "HEAVY"), three),
  long("corrected", run(vpc::vpc, pred_corr = TRUE), three),
  long("other", run(vpc::vpc, pi = c(0.1, 0.9), ci = c(0.025, 0.975)), c("5" = "p10", "50" = "p50", "95" = "p90")),
  long("censored", run(vpc::vpc, lloq = 2), three),
  long("censored", run(vpc::vpc_cens, lloq = 2), c("50" = "below_lloq"))
), "vpc.csv")
