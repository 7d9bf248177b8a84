"""Models for these tests, and the closed form of the random slope's information."""

import time

import numpy as np
import pandas as pd

import pkfilter as pk


def random_slope(**law):
    """Y(t) is normal, with mean beta t and covariance omega² s t + sigma² min(s, t) + add_sd² [s = t]."""
    m = pk.Model()
    slope = m.parameter("beta", 1.0) + m.effect("slope", sd=0.5, **law)
    z = m.state("z")
    m.sde(z, drift=slope, diffusion=m.parameter("sigma", 0.2, lower=0))
    m.observe("y", pk.Normal(z, sd=m.parameter("add_sd", 0.1, lower=0)))
    return m


def level():
    """Independent normal samples, whose estimates are the sample's mean and SD."""
    m = pk.Model()
    z = m.state("z", initial=m.parameter("mean", 3.0))
    m.sde(z, drift=0)
    m.observe("y", pk.Normal(z, sd=m.parameter("sd", 2.0, lower=0)))
    return m


def slope_information(times, omega=0.5, sigma=0.2, add_sd=0.1, in_variances=False):
    """One subject's, for beta, omega_slope, sigma and add_sd: μ′ᵀ Σ⁻¹ μ′ + tr(Σ⁻¹ Σ′ Σ⁻¹ Σ′) / 2."""
    t, sds = np.array(times, float), np.array([omega, sigma, add_sd])
    parts = np.array([np.outer(t, t), np.minimum.outer(t, t), np.eye(len(t))])
    precision = np.linalg.inv(np.tensordot(sds**2, parts, 1))
    slopes = precision @ parts * (1 if in_variances else 2 * sds[:, None, None])
    information = np.zeros((4, 4))
    information[0, 0], information[1:, 1:] = t @ precision @ t, np.einsum("aij,bji->ab", slopes, slopes) / 2
    return information


def errors_of(information):
    return np.sqrt(np.diag(np.linalg.inv(information)))


def assert_same_study(one, other):
    for part in ("table", "designs", "estimates", "se", "fits"):
        pd.testing.assert_frame_equal(getattr(one, part), getattr(other, part), check_exact=True)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
