# Fits and exports one model for each case, and stores what the fitting package itself reports.

tight <- glmerControl(tolPwrss = 1e-12, calc.derivs = FALSE)

fits <- alist(
  lmer_slopes = lmer(normal ~ splines::ns(x, 3) * f + (x + I(f == 1) | g), d, weights = w, contrasts = sums, na.action = na.exclude),
  lmer_crossed = lmer(normal ~ x + (1 | h) + (1 | g / f), d, subset = time > 1.1),
  glmer_cbind = glmer(cbind(hits, size - hits) ~ x + f + (1 | g), d, binomial, tight, contrasts = sums),
  glmer_proportion = glmer(hits / size ~ x + (1 | g), d, binomial, tight, weights = size),
  glmer_poisson = glmer(count ~ x + offset(log(time)) + (1 | g), d, poisson, tight, offset = w / 10),
  glmer_nbinom2 = glmer(count ~ x + (1 | g), d, MASS::negative.binomial(2.5), tight),
  glmer_gamma = glmer(positive ~ x + (1 | g), d, Gamma("log"), tight, na.action = na.exclude),
  glmer_gaussian = glmer(positive ~ x + (1 | g), d, gaussian("log"), tight),
  tmb_gaussian = glmmTMB(normal ~ x + (1 | g), d, dispformula = ~f, na.action = na.exclude),
  tmb_binomial = glmmTMB(factor(hit) ~ x + (1 | g), d, binomial, weights = size),
  tmb_poisson = glmmTMB(inflated ~ x + (1 | g), d, poisson, ziformula = ~x, offset = log(time)),
  tmb_nbinom2 = glmmTMB(count ~ poly(time, 2) + x + I(2 * x) + (1 | g), d, nbinom2),
  tmb_nbinom1 = glmmTMB(count ~ x + f + (1 | g), d, nbinom1, contrasts = sums),
  tmb_gamma = glmmTMB(positive ~ x + (1 | g), d, Gamma("log")),
  tmb_beta = glmmTMB(share ~ x + (1 | g), d, beta_family()),
  tmb_betabinomial = glmmTMB(cbind(hits, size - hits) ~ x + (1 | g), d, betabinomial),
  tmb_reml = glmmTMB(normal ~ x + f + (1 | g), d, REML = TRUE),
  tmb_mapped = glmmTMB(normal ~ x + f + (1 | g), d, map = list(beta = factor(c(1, NA, 2, 2))), sparseX = c(cond = TRUE)),
  tmb_reduced = glmmTMB(normal ~ rr(x | g, 1), d),
  tmb_unstored = glmmTMB(normal ~ (x | g), d, control = glmmTMBControl(full_cor = FALSE)),
  tmb_smooth = glmmTMB(wavy ~ s(time), d),
  tmb_smooths = glmmTMB(wavy ~ s(time, k = 20) + s(w), d),
  tmb_smooths_mixed = glmmTMB(wavy ~ s(time) + (1 | g) + s(w), d, dispformula = ~ s(x, k = 4))
)
# The first glmmTMB that is known to fit these. An older one skips them.
needs <- c(tmb_unstored = "1.1.14", tmb_smooth = "1.1.9", tmb_smooths = "1.1.9", tmb_smooths_mixed = "1.1.14")
fits <- fits[!names(fits) %in% names(needs)[packageVersion("glmmTMB") < needs]]

store <- function(name) {
  fit <- suppressMessages(eval(fits[[name]]))
  fastresid_export(fit, name, format = if (name %in% c("lmer_slopes", "tmb_poisson")) "csv")
  tmb <- inherits(fit, "glmmTMB")
  kept <- function(x) as.vector(na.omit(x))
  mean <- kept(fitted(fit))
  pearson <- kept(residuals(fit, "pearson"))
  family <- family(fit)$family
  # These leave the dispersion parameter out, unless a dispformula makes it vary.
  if (family %in% c("Gamma", "gaussian") && !is.na(sigma(fit))) pearson <- pearson / sigma(fit)
  if (tmb && packageVersion("glmmTMB") < "1.1.14" && family %in% c("gaussian", "beta")) {
    # Older versions get these two wrong.
    scale <- kept(predict(fit, type = "disp"))
    pearson <- kept(residuals(fit)) / if (family == "beta") sqrt(mean * (1 - mean) / (1 + scale)) else scale
  }
  if (family == "betabinomial") {
    # glmmTMB divides by the binomial variance, so take the variance from the definition.
    size <- rowSums(model.response(fit$frame))
    pearson <- kept(residuals(fit)) / sqrt(mean * (1 - mean) * (size + sigma(fit)) / (size * (1 + sigma(fit))))
  }
  # Four coefficients and two sds, of which df.residual() counts only the sds before glmmTMB 1.1.10.
  df <- if (name == "tmb_reml") nobs(fit) - 6 else df.residual(fit)
  write.csv(data.frame(mean, pearson, df, loglik = as.vector(logLik(fit))), file.path(name, "expected.csv"))
  if (name == "tmb_reduced") return() # ranef() gives its latent scores
  modes <- if (tmb) ranef(fit, condVar = FALSE)$cond else ranef(fit, condVar = FALSE)
  for (factor in names(modes)) write.csv(modes[[factor]], file.path(name, paste0("modes-", sub(":", "_", factor), ".csv")))
}
invisible(lapply(names(fits), store))
