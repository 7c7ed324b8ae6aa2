# Exports random effects of more than 16 terms, alone and in a task.

set.seed(3)
series <- function(q) {
  e <- expand.grid(visit = seq_len(q), g = factor(1:12))
  e$y <- as.vector(replicate(12, arima.sim(list(ar = 0.7), q))) + rnorm(nrow(e), 0, 0.7)
  transform(e, time = factor(visit), place = numFactor(visit^1.5))[-c(5, 30), ]
}
e <- series(18)
fits <- alist(
  ar1 = glmmTMB(y ~ visit + ar1(0 + time | g), series(40)),
  ou = glmmTMB(y ~ ou(0 + place | g), e),
  exp = glmmTMB(y ~ exp(0 + numFactor(visit) | g), e),
  cs = glmmTMB(y ~ cs(0 + time | g), e),
  diag = glmmTMB(y ~ diag(0 + time | g), e)
)
for (name in names(fits)) {
  fit <- suppressWarnings(eval(fits[[name]]))
  suppressWarnings(fastresid_export(fit, name))
  write.csv(data.frame(mean = fitted(fit)), file.path(name, "expected.csv"))
  write.csv(ranef(fit, condVar = FALSE)$cond$g, file.path(name, "modes-g.csv"))
  task <- fastresid_task(file.path(name, "task"), 1, format = "csv")
  task$add(fit, replicate = 1)
  task$close()
}
