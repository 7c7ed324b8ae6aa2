# Fits glmmTMB's less common families with a random effect, and without one for an exact log-likelihood.

set.seed(2)
d <- na.omit(d)
d <- transform(d,
  amount = positive * (count > 0), heavy = log(positive) + rt(nrow(d), 2.5), some = count + 1,
  bounded = ifelse(share < 0.3, 0, ifelse(share > 0.85, 1, share)), part = share * (inflated > 0)
)

fits <- alist(
  tweedie = fit(amount, tweedie),
  tweedie_inflated = fit(amount * (inflated > 0), tweedie, ziformula = ~1, dispformula = ~f),
  t = fit(heavy, t_family),
  t_varying = fit(heavy, t_family, dispformula = ~f),
  lognormal = fit(positive, lognormal),
  lognormal_hurdle = fit(amount, lognormal, ziformula = ~1, dispformula = ~f),
  genpois = fit(count, genpois),
  genpois_varying = fit(count, genpois, dispformula = ~f),
  ordbeta = fit(bounded, ordbeta),
  ordbeta_varying = fit(bounded, ordbeta, dispformula = ~f),
  truncated_poisson = fit(some, truncated_poisson),
  truncated_nbinom2 = fit(inflated, truncated_nbinom2, ziformula = ~x, dispformula = ~f),
  truncated_nbinom1 = fit(inflated, truncated_nbinom1, ziformula = ~1),
  truncated_genpois = fit(inflated, truncated_genpois, ziformula = ~1),
  gamma_hurdle = fit(amount, ziGamma("log"), ziformula = ~1, dispformula = ~f),
  beta_hurdle = fit(part, beta_family, ziformula = ~x)
)
# Before 1.1.14 some of these are missing, or have not been checked.
if (packageVersion("glmmTMB") < "1.1.14") fits <- fits[c("tweedie", "genpois", "truncated_poisson")]

for (name in names(fits)) {
  fit <- function(y, family, ...) {
    formula <- eval(bquote(.(substitute(y)) ~ x))
    list(plain = glmmTMB(formula, d, family, ...), mixed = glmmTMB(update(formula, ~ . + (1 | g)), d, family, ...))
  }
  both <- eval(fits[[name]])
  fastresid_export(both$plain, file.path(name, "plain"))
  writeLines(sprintf("%.17g", logLik(both$plain)), file.path(name, "loglik.txt"))
  fastresid_export(both$mixed, name)
  writeLines(sprintf("%.17g", -both$mixed$fit$objective), file.path(name, "laplace.txt"))
  write.csv(ranef(both$mixed, condVar = FALSE)$cond$g, file.path(name, "modes-g.csv"))
  mean <- fitted(both$mixed)
  if (startsWith(name, "ordbeta")) { # for which fitted() is the mean of the beta part alone
    cuts <- qlogis(family_params(both$mixed))
    above <- plogis(qlogis(mean) - cuts[2])
    mean <- above + (plogis(qlogis(mean) - cuts[1]) - above) * mean
  }
  write.csv(data.frame(mean, df = df.residual(both$mixed)), file.path(name, "expected.csv"))
}
