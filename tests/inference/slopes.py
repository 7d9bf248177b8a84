"""A random slope with Brownian noise and assay error, whose likelihood is that of a multivariate normal law."""

from functools import cache

import numpy as np
import pandas as pd
from scipy.optimize import brentq, minimize
from scipy.stats import chi2, multivariate_normal

import pkfilter as pk

TIMES = np.array([1.0, 2.0, 4.0, 8.0])
TRUTH = {"beta": 1.0, "omega_slope": 0.5, "sigma": 0.4, "add_sd": 0.3}


def model():
    m = pk.Model()
    slope = m.parameter("beta", 1.0) + m.effect("slope", sd=0.5)
    z = m.state("z")
    m.sde(z, drift=slope, diffusion=m.parameter("sigma", 0.4, lower=0))
    m.observe("y", pk.Normal(z, sd=m.parameter("add_sd", 0.3, lower=0)))
    return m


def law(p, times=TIMES):
    spread = p["omega_slope"] ** 2 * np.outer(times, times) + p["sigma"] ** 2 * np.minimum.outer(times, times)
    return multivariate_normal(p["beta"] * times, spread + (p["add_sd"] ** 2 + 1e-9) * np.eye(len(times)))


def frame(y, times=TIMES):
    ids = np.repeat(np.arange(1, len(y) + 1), len(times))
    return pd.DataFrame({"ID": ids, "TIME": np.tile(times, len(y)), "DV": np.ravel(y)})


@cache
def study(subjects=40, seed=1, **truth):
    """The observations [subject, time], and their fit."""
    y = law(TRUTH | truth).rvs(subjects, random_state=np.random.default_rng(seed))
    return y, pk.fit(model(), frame(y), seed=seed)


def maximum(y, held=None, tie=lambda p: p):
    """The exact maximum and its parameters, with some `held`. `tie` sets those that depend on the others."""
    free = [name for name in TRUTH if name not in (held or {})]

    def params(x):
        return tie(dict(zip(free, x, strict=True)) | (held or {}))

    found = minimize(lambda x: -law(params(x)).logpdf(y).sum(), [TRUTH[name] for name in free])
    return -found.fun, {name: value if name == "beta" else abs(value) for name, value in params(found.x).items()}


def exact_end(y, profile_at, inner, outer, level=0.95, df=1):
    floor = maximum(y)[0] - chi2.ppf(level, df) / 2
    return brentq(lambda value: profile_at(value) - floor, inner, outer, xtol=1e-4)


def oral(bioavailability=False, df=None, corr=None):
    m = pk.Model()
    law = None if df is None else pk.StudentT(df=m.parameter("df", df))
    eta_cl, eta_v = m.effects({"cl": 0.3, "v": 0.2}, corr=corr, law=law)
    cl, v = m.parameter("cl", 3, lower=0) * pk.exp(eta_cl), m.parameter("v", 30, lower=0) * pk.exp(eta_v)
    amount = m.state("amount")
    if bioavailability:
        m.dosing(amount, bioavailability=m.parameter("f", 0.7, lower=0))
    m.sde(amount, drift=-cl / v * amount)
    m.observe("conc", pk.Normal(amount / v, sd=m.parameter("add_sd", 0.3, lower=0)))
    return m


def dosed_fit(m, subjects=30, seed=1):
    design = pk.Design([0.5, 2, 4, 8, 12], [pk.Dose(300)], subjects=subjects)
    return pk.fit(m, pk.simulate(m, design, seed=seed), seed=seed)


def two_groups():
    m = pk.Model()
    high, _ = m.subgroups({"high": 0.3, "low": 0.7})
    z = m.state("z", initial=m.parameter("mean", 0.0) + m.parameter("shift", 3.0) * high)
    m.sde(z, drift=0)
    m.observe("y", pk.Normal(z, sd=m.parameter("sd", 1.0, lower=0)))
    return m


def two_humps():
    """The mean is a³ − 3a + 2: at a = −1 it has a peak of 4, which a search from there cannot leave."""
    m = pk.Model()
    a = m.parameter("a", -1.2)
    z = m.state("z", initial=a**3 - 3 * a + 2)
    m.sde(z, drift=0)
    m.observe("y", pk.Normal(z, sd=m.parameter("sd", 1.0, lower=0)))
    return m
