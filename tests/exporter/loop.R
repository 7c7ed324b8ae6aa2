# Runs two tasks of a small study, and tries the fits that must be refused.
# Run by test_exporter.py in an empty folder, with lme4, glmmTMB and the exporter loaded.

draw <- function(replicate) {
  set.seed(replicate)
  d <- data.frame(g = gl(12, 5), x = rnorm(60), visit = 5:1, site = c("NA", 'a "b", c', "x "))
  d$y <- rpois(60, exp(1 + 0.5 * d$x + rnorm(12)[d$g]))
  d$x[seq_len(replicate)] <- NA
  d
}
fit_one <- function(d, ...) glmer(y ~ x + (1 | g), d, poisson, glmerControl(tolPwrss = 1e-12, ...))

expected <- NULL
for (format in list(NULL, "csv")) {
  folder <- if (is.null(format)) "default" else format
  stale <- fastresid_task(folder, 1, rows = 1, format = "csv")
  for (r in 1:4) stale$add(NULL, scenario = "stale", replicate = r)
  stale$close()

  task <- fastresid_task(folder, 1, keep = "site", order = "visit", format = format, rows = 100)
  for (r in 1:3) {
    d <- draw(r)
    task$add(fit <- fit_one(d), scenario = "a", replicate = r, data = d)
    expected <- rbind(expected, data.frame(folder, r, chi2 = sum(residuals(fit, "pearson")^2), df = df.residual(fit)))
  }
  task$add(stop("it broke"), scenario = "a", replicate = 4)
  task$add(suppressWarnings(fit_one(d, optCtrl = list(maxfun = 3))), scenario = "a", replicate = 5, data = d)
  task$close()

  hopeless <- fastresid_task(folder, 0, format = format)
  hopeless$add(try(stop("no luck"), silent = TRUE), scenario = "b", replicate = 1)
  hopeless$close()
}
write.csv(expected, "expected.csv")

d <- transform(draw(1), w = 1:3, hit = as.numeric(y > 2))
task <- fastresid_task("gamma", 1)
task$add(glmer(y + 1 ~ x + (1 | g), d, Gamma("log")), replicate = 1)
task$close()

# Exporting leaves a fit as it was, and keeps a row whose outcome is missing.
gap <- glmmTMB(replace(y, 2, NA) ~ (1 | g), d, dispformula = ~visit, na.action = na.pass)
before <- gap$obj$env$data
fastresid_export(gap, "gap", format = "csv")
stopifnot(identical(gap$obj$env$data, before))

# As gamm4 does, this fits another Z than its formula says: each record also belongs to a second cluster.
shared_membership <- function() {
  parts <- lFormula(y ~ (1 | g), d)
  parts$reTrms$Zt <- parts$reTrms$Zt + 0.5 * parts$reTrms$Zt[12:1, ]
  deviance <- do.call(mkLmerDevfun, parts)
  mkMerMod(environment(deviance), optimizeLmer(deviance), parts$reTrms, parts$fr)
}
refused <- alist(
  weights = fastresid_export(glmmTMB(y ~ x, d, weights = w), "no"),
  counted = fastresid_export(glmmTMB(factor(hit) ~ x, d, binomial, ziformula = ~1, weights = w), "no"),
  family = fastresid_export(glmmTMB(y ~ x, d[d$y > 0, ], truncated_poisson), "no"),
  link = fastresid_export(glmer(hit ~ x + (1 | g), d, binomial("cauchit")), "no"),
  inflation = fastresid_export(glmmTMB(y ~ x, d, poisson, ziformula = ~ (1 | g)), "no"),
  hurdle = fastresid_export(glmmTMB(y ~ x, d, ziGamma("log"), ziformula = ~1), "no"),
  terms = fastresid_export(glmmTMB(y ~ diag(0 + gl(20, 1, 60) | g), d), "no"),
  membership = fastresid_export(shared_membership(), "no"),
  tied = fastresid_export(glmmTMB(y ~ (1 | g), d, map = list(b = gl(6, 2))), "no"),
  disguised = if (packageVersion("glmmTMB") >= "1.1.14") fastresid_export(glmmTMB(y ~ s(g, bs = "re"), d), "no"),
  class = fastresid_export(lm(y ~ x, d), "no"),
  column = fastresid_export(fit, "no", keep = "site"),
  model = fastresid_task("csv", 9)$add(lmer(y ~ x + (1 | g), d), replicate = 1),
  labels = fastresid_task("csv", 9)$add(fit, 1)
)
messages <- sapply(refused, function(call) tryCatch(toString(suppressWarnings(eval(call))), error = conditionMessage))
write.csv(data.frame(messages), "refusals.csv")
