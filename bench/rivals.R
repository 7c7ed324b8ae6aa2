# Times R's packages on records that the benchmarks wrote. Usage: Rscript rivals.R JOB FOLDER [ARGUMENT...]
# Prints the seconds last, and leaves any results to compare in FOLDER/rival.csv. Fitting is never timed.
arguments <- commandArgs(TRUE)
folder <- arguments[2]
d <- as.data.frame(nanoparquet::read_parquet(file.path(folder, "records.parquet")))
best <- function(f, rounds = 3) min(replicate(rounds, system.time(f())[["elapsed"]]))
save <- function(mean) write.csv(data.frame(conditional_mean = mean), file.path(folder, "rival.csv"), row.names = FALSE)
quick_fit <- function(d) suppressMessages(lme4::glmer(y ~ eta + (1 | cluster), d, if (max(d$y) > 1) poisson else binomial, nAGQ = 0))

jobs <- list(
  dharma = function() {
    fit <- quick_fit(d)
    suppressMessages(library(DHARMa))
    best(function() {
      simulated <- simulateResiduals(fit)
      testDispersion(simulated, plot = FALSE)
      testUniformity(simulated, plot = FALSE)
      if (identical(arguments[3], "all")) list(testZeroInflation(simulated, plot = FALSE), testOutliers(simulated, type = "binomial", plot = FALSE))
    })
  },
  simulate = function() {
    fit <- quick_fit(d)
    best(function() simulate(fit, as.integer(arguments[3])))
  },
  # Modes at known parameters, by one evaluation of the Laplace deviance, and then the conditional residuals.
  lme4 = function() {
    suppressMessages(library(lme4))
    best(function() {
      frame <- lme4::glFormula(y ~ 0 + offset(eta) + (1 | cluster) + (1 | other), d, binomial)
      deviance <- do.call(lme4::mkGlmerDevfun, c(frame, list(control = lme4::glmerControl(tolPwrss = 1e-10))))
      deviance(c(cluster = 1, other = 0.5)[names(frame$reTrms$cnms)])
      fitted_mean <<- environment(deviance)$resp$mu
      (d$y - fitted_mean) / sqrt(fitted_mean * (1 - fitted_mean))
    }) -> seconds
    save(fitted_mean)
    seconds
  },
  # At each record's typical mean. mgcv has R's fastest density, and the tweedie package the CDF.
  tweedie = function() {
    mu <- exp(d$eta)
    own <- as.numeric(arguments[4:5])
    seconds <- best(function() {
      fitted_mean <<- switch(arguments[3],
        density = mgcv::ldTweedie(d$y, mu, p = own[2], phi = own[1])[, 1],
        quantile = qnorm(tweedie::ptweedie(d$y, mu = mu, phi = own[1], power = own[2]))
      )
    }, if (arguments[3] == "density") 3 else 1)
    save(fitted_mean)
    seconds
  },
  glmmtmb = function() {
    model <- jsonlite::read_json(file.path(folder, "model.json"))
    family <- switch(model$family, beta = glmmTMB::beta_family(), betabinomial = glmmTMB::betabinomial(), nbinom1 = glmmTMB::nbinom1(), poisson())
    formula <- if (is.null(d$trials)) y ~ 0 + offset(eta) + (1 | cluster) else cbind(y, trials - y) ~ 0 + offset(eta) + (1 | cluster)
    zero <- model$zero_inflation
    known <- c(if (!is.null(zero)) qlogis(zero) else log(c(model$precision, model$alpha)), log(model$random[[1]]$sd[[1]]))
    best(function() {
      setup <- glmmTMB::glmmTMB(formula, d, family, ziformula = if (is.null(zero)) ~0 else ~1, doFit = FALSE)
      objective <- glmmTMB::fitTMB(setup, doOptim = FALSE)
      objective$fn(known)
      b <- objective$env$last.par[objective$env$random]
      fitted_mean <<- family$linkinv(d$eta + b[as.integer(factor(d$cluster))]) * (1 - sum(zero))
    }, 1) -> seconds
    save(fitted_mean)
    seconds
  }
)
cat("\n", suppressWarnings(jobs[[arguments[1]]]()), "\n")
