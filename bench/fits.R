# Fits each replicate of FOLDER/records.parquet. Usage: Rscript fits.R FOLDER PACKAGE FORMULA FAMILY [NODES] [CORES]
# Writes FOLDER/PACKAGE.csv, with the log-likelihood and then the estimates in fastresid's order, and prints the seconds.
arguments <- commandArgs(TRUE)
package <- arguments[2]
formula <- as.formula(arguments[3])
family <- arguments[4]
numbers <- as.integer(c(arguments[-(1:4)], 1, 1))
d <- as.data.frame(nanoparquet::read_parquet(file.path(arguments[1], "records.parquet")))
suppressMessages(suppressWarnings(library(package, character.only = TRUE)))

fitted <- function(d) {
  if (package == "glmmTMB") return(glmmTMB(formula, d, get(family)))
  if (family == "gaussian") return(lmer(formula, d, REML = FALSE))
  if (family == "nbinom2") glmer.nb(formula, d, nAGQ = numbers[1]) else glmer(formula, d, family, nAGQ = numbers[1])
}

described <- function(fit) {
  own <- function(x) if (package == "glmmTMB") x$cond else x
  random <- own(VarCorr(fit))[intersect(all.vars(formula), names(own(VarCorr(fit))))]
  spread <- lapply(random, function(x) c(attr(x, "stddev"), attr(x, "correlation")[upper.tri(x)]))
  scale <- if (package == "lme4" && family == "nbinom2") getME(fit, "glmer.nb.theta") else sigma(fit)
  unname(c(logLik(fit), own(fixef(fit)), unlist(spread), if (family %in% c("gaussian", "nbinom2")) scale))
}

one <- function(d) tryCatch(suppressMessages(suppressWarnings(described(fitted(d)))), error = function(e) NA)
replicates <- split(d, d$replicate)
if (nrow(d) < 1e4 * length(replicates)) invisible(one(replicates[[1]])) # the first call loads code
seconds <- system.time(rows <- parallel::mclapply(replicates, one, mc.cores = numbers[2]))[["elapsed"]]
table <- do.call(rbind, lapply(rows, `length<-`, max(lengths(rows))))
write.table(table, file.path(arguments[1], paste0(package, ".csv")), sep = ",", na = "nan", row.names = FALSE, col.names = FALSE)
cat("\n", seconds, "\n")
