# Exports fixed designs of many kinds, standard errors, and loops whose fits differ in their fixed part.

d <- transform(na.omit(d), flag = size > 7, band = cut(w, c(0, 1, 1.5, 2)), outcome = h, rank = ordered(f))
d$odd <- c("NA", "", "a]:b")[d$f]
d$quoted <- c("plain", 'say "b"', "c:\\ d, e")[d$f]
d$dose <- factor(c(1e-4, 0.5, 1e5)[d$f])
d$`my x` <- d$time
d$twin <- d$h == "b"
d$wide <- gl(110, 1, nrow(d))

fits <- alist(
  products = lm(normal ~ f * x + flag + flag:w + x:w, d),
  cells = lm(normal ~ 0 + f:flag, d),
  bands = lm(normal ~ band + quoted:x, d),
  numerals = lm(normal ~ dose, d),
  unreadable = lm(normal ~ odd, d),
  bases = lm(normal ~ poly(time, 2) + log(w) * flag + rank + `my x`:factor(hit), d),
  summed = lm(normal ~ f + flag, d, contrasts = sums),
  aliased = lm(normal ~ twin + h, d),
  named = lm(normal ~ outcome + offset(w), d),
  many_levels = lm(normal ~ wide, d),
  many_columns = lm(normal ~ wide, d, contrasts = list(wide = "contr.sum")),
  empty = lm(normal ~ 0 + offset(w), d),
  mapped = glmmTMB(normal ~ x + f, d, map = list(beta = factor(c(1, NA, 2, 2))), start = list(beta = c(0, 0.4, 0, 0))),
  sparse = glmmTMB(normal ~ x * f, d, sparseX = c(cond = TRUE))
)
for (name in names(fits)) {
  fit <- eval(fits[[name]])
  fastresid_export(fit, name)
  fastresid_export(fit, file.path(name, "csv"), format = "csv")
  write.csv(data.frame(mean = fitted(fit)), file.path(name, "expected.csv"))
}

# Standard errors as each package prints them, or from its intervals, which are symmetric on a transformed scale.
width <- function(interval, transform) (transform(interval[, 2]) - transform(interval[, 1])) / (2 * qnorm(0.975))
store <- function(fit, name, estimate, std_error) {
  fastresid_export(fit, name)
  write.csv(cbind(estimate, std_error), file.path(name, "expected.csv"))
}
fit <- lmer(normal ~ x + (x | g), d)
spread <- as.data.frame(VarCorr(fit))$sdcor
store(fit, "lmer", c(fixef(fit), spread), c(coef(summary(fit))[, 2], spread * NA))

fit <- MASS::glm.nb(count ~ x, d)
store(fit, "negbin", c(coef(fit), fit$theta), c(coef(summary(fit))[, 2], fit$SE.theta))

fit <- nlme::lme(normal ~ x, d, ~ x | g)
limits <- nlme::intervals(fit)
limits <- rbind(as.matrix(limits$reStruct$g), limits$sigma)
errors <- limits[, 2] * width(abs(limits[, -2]), log)
errors[3] <- (1 - limits[3, 2]^2) * width(limits[3, -2, drop = FALSE], atanh)
store(fit, "lme", c(fixef(fit), limits[, 2]), c(summary(fit)$tTable[, 2], errors))

for (reml in c(FALSE, TRUE)) {
  fit <- glmmTMB(inflated ~ x + (1 | g), d, nbinom2, ziformula = ~1, REML = reml)
  own <- summary(fit$sdr, "fixed")
  own <- own[c(which(rownames(own) == "theta"), grep("^betazi", rownames(own)), grep("^betad", rownames(own))), ]
  values <- c(exp(own[1, 1]), plogis(own[2, 1]), exp(own[3, 1]))
  errors <- own[, 2] * values * c(1, 1 - values[2], 1)
  store(fit, if (reml) "tmb_reml" else "tmb", c(fixef(fit)$cond, values), c(coef(summary(fit))$cond[, 2], errors))
}

fit <- mgcv::gam(normal ~ x + s(g, bs = "re"), data = d, method = "REML")
invisible(capture.output(limits <- mgcv::gam.vcomp(fit)))
if (is.list(limits)) limits <- limits$vc
store(fit, "gam", c(coef(fit)[1:2], limits[, 1]), c(summary(fit)$se[1:2], limits[, 1] * width(limits[, -1], log)))

plain <- coef(summary(lm(normal ~ x, d)))
for (method in c("GCV.Cp", "REML")) {
  fastresid_export(mgcv::gam(normal ~ x + I(2 * x), data = d, method = method), method)
  write.csv(plain[, 1:2], file.path(method, "expected.csv"))
}

# Each loop is two tasks, which are open at once.
expected <- NULL
loop <- function(name, first, second, ..., labels = list()) {
  tasks <- lapply(1:2, function(id) fastresid_task(name, id, format = if (name == "levels") "csv", ...))
  fits <- list(first, second, first, second)
  for (r in 1:4) {
    do.call(tasks[[c(1, 2, 2, 1)[r]]]$add, c(list(fits[[r]], replicate = r), labels))
    expected <<- rbind(expected, data.frame(name, rss = deviance(fits[[r]]), df = df.residual(fits[[r]]) - 1))
  }
  for (task in tasks) task$close()
}
full <- lm(normal ~ x + f, d)
other <- lm(wavy ~ x + f, d)
loop("same", full, other, keep = c("x", "f"))
write.csv(coef(summary(other))[, 1:2], "coefficients.csv")
loop("levels", full, update(full, subset = f != 3))
loop("references", update(full, subset = f != 1), update(full, subset = f != 2))
loop("aliases", lm(normal ~ x + w, d), lm(normal ~ x + w, transform(d, w = 2 * x)))
loop("formulas", full, lm(normal ~ poly(w, 2) + offset(time), d))
loop("labels", full, other, labels = list(x = 1, b_x_1 = 0.5, se_intercept = "a"))
loop("ordered", lm(normal ~ h, d), lm(wavy ~ h, d), order = "h")
d$sigma <- d$x
loop("parameter", lm(normal ~ sigma, d), lm(wavy ~ sigma, d))
dir.create("released")
writeLines(con = "released/model.toml", c(
  'family = "gaussian"', 'link = "identity"', 'outcome = "outcome"', 'fixed = "fixed"', 'n_fixed = "n_fixed"',
  'n_parameters = "n_parameters"', 'sigma = "sigma"'
))
loop("released", full, other)
write.csv(expected, "loops.csv")
