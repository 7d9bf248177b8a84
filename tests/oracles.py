"""Answers by other routes than the library's: dense Gaussian algebra, quadrature and SciPy's solvers."""

import numpy as np
from scipy import special, stats


def assert_close(result, exact, subjects=None):
    """Within the Monte Carlo error, and the step bias that is allowed beside it."""
    allowed = 4 * result.mcse + 0.002 * (subjects or len(result.subjects))
    assert abs(result.value - exact) < allowed, f"{result.value} ± {result.mcse} is not {exact}"


def integrate(log_likelihood, log_density, reach, points=1201):
    """log ∫ exp(log_likelihood(η) + log_density(η)) dη over ±reach."""
    grid = np.linspace(-reach, reach, points)
    terms = np.array([log_likelihood(eta) for eta in grid]) + log_density(grid)
    return special.logsumexp(terms) + np.log(grid[1] - grid[0])


def effect_density(omega, df=np.inf):
    return stats.t(df, scale=omega * np.sqrt(1 - 2 / df)).logpdf


def gaussian(values, mean, covariance):
    root = np.linalg.cholesky(covariance)
    z = np.linalg.solve(root, values - mean)
    return -0.5 * z @ z - np.log(np.diag(root)).sum() - 0.5 * len(z) * np.log(2 * np.pi)


def samples(frame):
    """(times, values) for each subject."""
    return [(rows.TIME.to_numpy(), rows.DV.to_numpy()) for _, rows in frame[frame.EVID == 0].groupby("ID")]


def geometric_loglik(frame, dose, k=0.2, omega=0.3, sigma=0.2, log_sd=0.1, df=np.inf):
    """For `cases.geometric`, with one dose at time 0."""
    total = 0.0
    for t, y in samples(frame):
        covariance = sigma**2 * np.minimum.outer(t, t) + log_sd**2 * np.eye(len(t))

        def given(eta, t=t, y=y, covariance=covariance):
            return gaussian(np.log(y), np.log(dose) - (k * np.exp(eta) + sigma**2 / 2) * t, covariance)

        total += (integrate(given, effect_density(omega, df), 25 * omega) if omega else given(0)) - np.log(y).sum()
    return total


def ou_covariance(t, rate, sigma):
    """Of an Ornstein–Uhlenbeck path that is known at time 0."""
    apart, together = np.abs(np.subtract.outer(t, t)), np.add.outer(t, t)
    return sigma**2 / (2 * rate) * (np.exp(-rate * apart) - np.exp(-rate * together))
