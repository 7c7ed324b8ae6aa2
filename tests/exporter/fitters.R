# Fits and exports models from stats, MASS, nlme and mgcv, and stores what each package itself reports.

library(nlme)
library(mgcv)
d$k <- factor(d$size > 7)
d$heavy <- d$normal + rt(n, 3)
d$amount <- d$positive * (d$count > 0)
whole <- na.omit(d)
exact <- gam.control(epsilon = 1e-12)

fits <- alist(
  lm_weighted = lm(normal ~ x * f + I(2 * x) + offset(time), d, weights = w, na.action = na.exclude),
  lm_frameless = lm(normal ~ poly(time, 2) + f, d, offset = w, subset = size > 4, model = FALSE, contrasts = sums),
  lm_aov = aov(normal ~ f * h, d),
  glm_factor = glm(factor(hit) ~ x + f, binomial, d, na.action = na.exclude, y = FALSE),
  glm_matrix = glm(cbind(hits, size - hits) ~ x, binomial("probit"), d, model = FALSE),
  glm_proportion = glm(hits / size ~ x, binomial, d, weights = size),
  glm_poisson = glm(count ~ x + offset(log(time)), poisson, d, offset = w / 10),
  glm_gamma = glm(positive ~ x, Gamma("log"), d, weights = w),
  glm_theta = glm(count ~ x, MASS::negative.binomial(2), d),
  glm_nb = MASS::glm.nb(count ~ x + offset(log(time)), d),
  lme_slopes = lme(normal ~ poly(time, 2) + f, d, ~ x | g, subset = size > 4, na.action = na.exclude, contrasts = sums),
  lme_nested = lme(normal ~ x, whole, list(g = pdDiag(~x), f = ~1), keep.data = FALSE),
  lme_twice = lme(normal ~ x, whole, list(g = ~1, g = ~ 0 + x)),
  lme_symmetric = lme(normal ~ x, whole, list(g = pdCompSymm(~ 0 + f)), method = "ML"),
  lme_blocked = lme(normal ~ x, whole, list(g = pdBlocked(list(~x, pdIdent(~ 0 + k))))),
  lme_strata = lme(normal ~ x, d, ~ 1 | g, weights = varIdent(form = ~ 1 | f), na.action = na.omit),
  lme_power = lme(positive ~ x, whole, ~ 1 | g, weights = varComb(varExp(form = ~x), varFixed(~w))),
  gam_gaussian = gam(wavy ~ f + s(time) + s(g, bs = "re") + s(g, x, bs = "re"), data = d, weights = w, method = "REML", na.action = na.exclude),
  gam_by = gam(normal ~ s(time, k = 4, fx = TRUE) + x + s(g, by = k, bs = "re", sp = 0.7), data = d),
  gam_pair = gam(normal ~ te(time, w, k = 3) + s(h, f, bs = "re") + s(g, by = x, bs = "re"), data = d, method = "ML"),
  gam_binomial = gam(cbind(hits, size - hits) ~ s(x) + s(g, bs = "re"), binomial, d, control = exact),
  gam_gamma = gam(positive ~ x + s(g, bs = "re"), Gamma("log"), d, method = "REML", control = exact),
  gam_nb = gam(count ~ x + s(g, bs = "re"), nb, d, offset = log(time), control = exact),
  gam_negbin = gam(count ~ x + s(g, bs = "re"), negbin(2), d, control = exact),
  gam_tw = gam(amount ~ x + s(g, bs = "re"), tw, d, control = exact),
  gam_tweedie = gam(amount ~ x + s(g, bs = "re"), Tweedie(1.4), d, weights = w, control = exact),
  gam_betar = gam(share ~ x + s(g, bs = "re"), betar, d, control = exact),
  gam_scat = gam(heavy ~ x + s(g, bs = "re"), scat, d, control = exact),
  bam_gaussian = bam(wavy ~ s(time) + s(g, bs = "re") + offset(x), data = d, weights = w),
  bam_discrete = bam(count ~ s(time) + x + s(g, bs = "re") + offset(log(w)), poisson, d, discrete = 20, na.action = na.exclude, control = exact),
  bam_pair = bam(normal ~ s(log(time)) + s(h, f, bs = "re") + s(g, x, bs = "re"), data = d, discrete = TRUE)
)

# Under each cluster's name in the export, a matrix with a row for each cluster.
lme_modes <- function(fit) {
  modes <- if (is.data.frame(ranef(fit))) list(ranef(fit)) else ranef(fit)
  if (length(modes) == 1) return(list(g = modes[[1]]))
  if (identical(names(modes)[2], "f")) return(list(g = modes[[1]], g_f = modes[[2]]))
  list(g = do.call(cbind, fit$coefficients$random))
}

gam_modes <- function(fit) {
  modes <- list()
  for (smooth in Filter(function(smooth) inherits(smooth, "random.effect"), fit$smooth)) {
    rows <- whole
    rows$x <- 1
    if (!is.null(smooth$by.level)) rows$k[] <- smooth$by.level
    effect <- predict(fit, rows, "terms")
    factors <- setdiff(smooth$term, "x")
    cluster <- paste(factors, collapse = "_")
    labels <- do.call(paste, c(rows[factors], sep = ":"))
    modes[[cluster]] <- cbind(modes[[cluster]], tapply(effect[, smooth$label], labels, mean))
  }
  modes
}

for (name in names(fits)) {
  fit <- eval(fits[[name]])
  fastresid_export(fit, name, format = if (name %in% c("lm_weighted", "lme_nested")) "csv")
  kept <- function(x) as.vector(na.omit(x))
  mean <- kept(fitted(fit))
  additive <- inherits(fit, "gam")
  mixed <- inherits(fit, "lme")
  pearson <- kept(residuals(fit, type = "pearson"))
  # Only lme's include the scale, and glm estimates one for a known theta that the model does not have.
  if (additive) {
    pearson <- pearson / sqrt(if (isTRUE(fit$reml.scale > 0)) fit$reml.scale else fit$sig2)
  } else if (name == "glm_gamma") {
    pearson <- pearson / sqrt(summary(fit)$dispersion)
  } else if (startsWith(name, "lm_")) {
    pearson <- pearson / sigma(fit)
  }
  write.csv(data.frame(mean, pearson, count = attr(logLik(fit), "df")), file.path(name, "expected.csv"))
  table <- if (additive) {
    summary(fit)$p.table
  } else if (mixed) {
    summary(fit, adjustSigma = FALSE)$tTable
  } else {
    coef(if (name == "lm_aov") summary.lm(fit) else summary(fit))
  }
  write.csv(table[, 1:2, drop = FALSE], file.path(name, "coefficients.csv"))
  modes <- if (additive) gam_modes(fit) else if (mixed) lme_modes(fit)
  for (cluster in names(modes)) write.csv(modes[[cluster]], file.path(name, paste0("modes-", cluster, ".csv")))
}
