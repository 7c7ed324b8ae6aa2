# The data that the other scripts fit: shuffled, and with some values missing.

set.seed(1)
n <- 240
d <- data.frame(g = gl(24, 10), h = factor(sample(letters[1:6], n, TRUE)), f = gl(3, 1, n), x = rnorm(n))
d <- transform(d, size = sample(4:12, n, TRUE), w = runif(n, 0.5, 2), time = runif(n, 1, 3))
eta <- with(d, 0.3 + 0.4 * x + 0.2 * (f == 2) + rnorm(24, 0, 0.7)[g])
p <- rbeta(n, 8 * plogis(eta), 8 * plogis(-eta))
d <- transform(d,
  normal = eta + rnorm(24, 0, 0.5)[g] * x + rnorm(24, 0, 0.5)[g] * (f == 1) + rnorm(6)[h] + rnorm(n, 0, 0.5),
  count = rnbinom(n, 3, mu = time * exp(eta)), positive = rgamma(n, 5, 5 / exp(eta)),
  share = p, hits = rbinom(n, size, p), hit = rbinom(n, 1, p)
)
d$inflated <- d$count * rbinom(n, 1, 0.75)
d$wavy <- with(d, eta + 2 * sin(4 * time) + cos(4 * w) + rnorm(n, 0, 0.5))
d$x[c(3, 77)] <- NA
d$g[150] <- NA
d <- d[sample(n), ]
sums <- list(f = "contr.sum")
