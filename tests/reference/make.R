# Fits public data with lme4 and glmmTMB, and stores each fit with the values that R gives for it.
# Run from this folder: Rscript make.R
suppressMessages({ library(lme4); library(glmmTMB) })
options(digits = 17)
tight <- glmerControl(optimizer = "bobyqa", tolPwrss = 1e-13)

store <- function(name, fit, records, keys, variance, scale = 1) {
  tmb <- inherits(fit, "glmmTMB")
  covariances <- if (tmb) VarCorr(fit)$cond else VarCorr(fit)
  keys$random <- lapply(names(covariances), function(factor) {
    v <- covariances[[factor]]
    r <- attr(v, "correlation")
    block <- list(cluster = sub("\\.1$", "", factor), terms = I(rownames(v)), sd = I(unname(attr(v, "stddev"))))
    if (nrow(v) > 1) block$correlation <- I(r[upper.tri(r)])
    block
  })
  keys$fixed <- "eta"
  keys$n_fixed <- length(if (tmb) fixef(fit)$cond else fixef(fit))
  records$eta <- predict(fit, re.form = NA)
  records$mean <- fitted(fit)
  records$pearson <- residuals(fit, "pearson") / scale
  if (!tmb) records$deviance <- residuals(fit, "deviance") / scale
  # The marginal moments of the first records, by adaptive integration over the predictor's normal distribution.
  z <- getME(fit, "Z")
  b <- getME(fit, "b")
  g <- if (tmb) Matrix::Diagonal(length(b), covariances[[1]][1]) else sigma(fit)^2 * Matrix::tcrossprod(getME(fit, "Lambda"))
  sd <- sqrt(Matrix::rowSums((z %*% g) * z))
  for (i in 1:12) {
    average <- function(f) integrate(function(u) f(family(fit)$linkinv(records$eta[i] + sd[i] * u)) * dnorm(u), -12, 12, rel.tol = 1e-12)$value
    m <- average(identity)
    records[i, c("marginal_mean", "marginal_variance")] <- c(m, average(function(mu) variance(mu, i) + (mu - m)^2))
  }
  records[-(1:12), c("marginal_mean", "marginal_variance")] <- NA
  write.csv(records, paste0(name, ".csv"), row.names = FALSE, quote = FALSE)
  summary <- list(df = df.residual(fit), pearson_chi2 = sum(records$pearson^2))
  if (!tmb && length(covariances) == 1) {
    effects <- ranef(fit, condVar = TRUE)[[1]]
    summary$modes <- effects[[1]]
    summary$mode_sds <- sqrt(attr(effects, "postVar")[1, 1, ])
  }
  versions <- sapply(c("base", "lme4", "glmmTMB"), function(p) format(packageVersion(p)), simplify = FALSE)
  jsonlite::write_json(list(model = keys, summary = summary, versions = versions), paste0(name, ".json"), auto_unbox = TRUE, digits = NA)
}

fit <- glmer(cbind(incidence, size - incidence) ~ period + (1 | herd), cbpp, binomial, control = tight)
store("cbpp", fit, cbpp, list(family = "binomial", outcome = "incidence", trials = "size"), function(mu, i) mu * (1 - mu) / cbpp$size[i])

fit <- glmer(cbind(incidence, size - incidence) ~ period + (1 | herd), cbpp, binomial("cloglog"), control = tight)
keys <- list(family = "binomial", link = "cloglog", outcome = "incidence", trials = "size")
store("cbpp-cloglog", fit, cbpp, keys, function(mu, i) mu * (1 - mu) / cbpp$size[i])

sleep <- transform(sleepstudy, w = 1 + Days %% 3)
fit <- lmer(Reaction ~ Days + (Days | Subject), sleep, weights = w)
keys <- list(family = "gaussian", outcome = "Reaction", weights = "w", sigma = sigma(fit))
store("sleepstudy-weighted", fit, sleep, keys, function(mu, i) sigma(fit)^2 / sleep$w[i], sigma(fit))

fit <- lmer(diameter ~ 1 + (1 | plate) + (1 | sample), Penicillin)
keys <- list(family = "gaussian", outcome = "diameter", sigma = sigma(fit))
store("penicillin-crossed", fit, Penicillin, keys, function(mu, i) sigma(fit)^2, sigma(fit))

ticks <- grouseticks[c("TICKS", "YEAR", "BROOD", "LOCATION", "INDEX")]
fit <- glmer(TICKS ~ YEAR + (1 | BROOD) + (1 | LOCATION) + (1 | INDEX), ticks, poisson, control = tight)
store("grouseticks-nested", fit, ticks, list(family = "poisson", outcome = "TICKS"), function(mu, i) mu)

counts <- Salamanders[Salamanders$sample <= 2, c("count", "site", "mined")]
fit <- glmmTMB(count ~ mined + (1 | site), counts, nbinom1)
store("salamanders-nbinom1", fit, counts, list(family = "nbinom1", outcome = "count", alpha = sigma(fit)), function(mu, i) mu * (1 + sigma(fit)))

shares <- transform(sleepstudy, share = Reaction / 500)[c("share", "Days", "Subject")]
fit <- glmmTMB(share ~ Days + (1 | Subject), shares, beta_family("probit"))
keys <- list(family = "beta", link = "probit", outcome = "share", precision = sigma(fit))
store("sleepstudy-beta", fit, shares, keys, function(mu, i) mu * (1 - mu) / (1 + sigma(fit)))
