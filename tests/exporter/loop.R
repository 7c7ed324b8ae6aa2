# Runs two tasks of a small study, and tries the fits that must be refused.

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
# A fit without a model frame, whose data are then changed.
forgetful <- function(change) {
  e <- d
  fit <- lm(y ~ x, e, model = FALSE)
  eval(change)
  fit
}
additive <- mgcv::gamm(y ~ s(x), data = d, random = list(g = ~1))
refused <- alist(
  weights = fastresid_export(glmmTMB(y ~ x, d, weights = w), "no"),
  counted = fastresid_export(glmmTMB(factor(hit) ~ x, d, binomial, ziformula = ~1, weights = w), "no"),
  family = fastresid_export(glmmTMB(y ~ 1, d[1:8, ], compois, control = glmmTMBControl(optCtrl = list(iter.max = 1))), "no"),
  link = fastresid_export(glmer(hit ~ x + (1 | g), d, binomial("cauchit")), "no"),
  inflation = fastresid_export(glmmTMB(y ~ x, d, poisson, ziformula = ~ (1 | g)), "no"),
  zeros = fastresid_export(glmmTMB(y ~ x, d, ziformula = ~1), "no"),
  terms = fastresid_export(glmmTMB(y ~ ar1(0 + gl(65, 1, 130) | gl(2, 65)), data.frame(y = rnorm(130))), "no"),
  membership = fastresid_export(shared_membership(), "no"),
  tied = fastresid_export(glmmTMB(y ~ (1 | g), d, map = list(b = gl(6, 2))), "no"),
  disguised = if (packageVersion("glmmTMB") >= "1.1.14") fastresid_export(glmmTMB(y ~ s(g, bs = "re"), d), "no"),
  class = fastresid_export(d, "no"),
  subclass = fastresid_export(MASS::rlm(y ~ x, d), "no"),
  mlm = fastresid_export(lm(cbind(y, w) ~ x, d), "no"),
  quasi = fastresid_export(glm(y ~ x, quasipoisson, d), "no"),
  inverse = fastresid_export(glm(y + 1 ~ 1, inverse.gaussian, d), "no"),
  changed = fastresid_export(forgetful(quote(e$y[9] <- 99)), "no"),
  gone = fastresid_export(forgetful(quote(rm(e))), "no"),
  correlation = fastresid_export(nlme::lme(y ~ 1, d, ~ 1 | g, nlme::corAR1()), "no"),
  gls = fastresid_export(nlme::gls(y ~ 1, d), "no"),
  nlme = fastresid_export(nlme::nlme(y ~ a, d, a ~ 1, a ~ 1 | g, start = 3), "no"),
  pql = fastresid_export(MASS::glmmPQL(y ~ 1, ~ 1 | g, poisson, d, verbose = FALSE), "no"),
  gamm = fastresid_export(additive, "no"),
  gamm_gam = fastresid_export(additive$gam, "no"),
  gamm_lme = fastresid_export(additive$lme, "no"),
  gamm_pql = fastresid_export(mgcv::gamm(y ~ x, list(g = ~1), family = poisson, data = d)$lme, "no"),
  location = fastresid_export(mgcv::gam(list(y ~ x, ~1), mgcv::gaulss(), d), "no"),
  scale = fastresid_export(mgcv::gam(y ~ x, poisson, d, scale = -1), "no"),
  rho = fastresid_export(mgcv::bam(y ~ s(x), data = d, rho = 0.5), "no"),
  scat = fastresid_export(mgcv::gam(y ~ x, mgcv::scat(), d, weights = w), "no"),
  penalty = fastresid_export(mgcv::gam(y ~ s(g, bs = "re", xt = list(S = diag(1:12), rank = 12)), data = d), "no"),
  parapen = fastresid_export(mgcv::gam(y ~ x, data = d, paraPen = list(x = list(diag(1)))), "no"),
  column = fastresid_export(fit, "no", keep = "site"),
  model = fastresid_task("csv", 9)$add(lmer(y ~ x + (1 | g), d), replicate = 1),
  labels = fastresid_task("csv", 9)$add(fit, 1)
)
messages <- sapply(refused, function(call) tryCatch(toString(suppressWarnings(eval(call))), error = conditionMessage))
write.csv(data.frame(messages), "refusals.csv")
