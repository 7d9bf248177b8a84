"""Models and studies that several tests and benchmarks share."""

import pandas as pd

import pkfilter as pk

TIMES = [0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24]


def saturable():
    """Oral dosing, Michaelis–Menten elimination and proportional system noise."""
    m = pk.Model()
    ka = m.lognormal("ka", 1.5, sd=0.5)
    volume = m.lognormal("v", 32, sd=0.2)
    vmax = m.lognormal("vmax", 25, sd=0.3)
    depot, body = m.state("gut"), m.state("central")
    level = body / volume
    cleared = vmax * level / (m.parameter("km", 4, lower=0) + level)
    m.sde(depot, -ka * depot)
    m.sde(body, ka * depot - cleared, m.parameter("sigma", 0.15, lower=0) * body)
    variance = m.parameter("add_sd", 0.05, lower=0) ** 2 + (m.parameter("prop_sd", 0.05, lower=0) * level) ** 2
    m.observe("conc", pk.Normal(level, sd=pk.sqrt(variance)))
    return m


def saturable_study(subjects=12, seed=1):
    return pk.simulate(saturable(), pk.Design(TIMES, pk.Dose(320), subjects), seed=seed)


def additive_theophylline():
    """A linear model, from rough start values."""
    m = pk.Model()
    ka, cl, volume = (m.lognormal(name, start, sd=0.3) for name, start in (("ka", 1), ("cl", 2), ("v", 20)))
    depot, body = m.state("gut"), m.state("central")
    m.sde(depot, -ka * depot)
    m.sde(body, ka * depot - cl / volume * body, m.parameter("sigma", 5, lower=0))
    m.observe("conc", pk.Normal(body / volume, sd=m.parameter("add_sd", 1, lower=0)))
    return m


def wandering_absorption():
    """Large noise on the absorption rate, for which a Gaussian guide fails."""
    m = pk.Model()
    cl, volume = m.lognormal("cl", 2.66, sd=0.27), m.lognormal("v", 32.7, sd=0.16)
    depot, body, wander = m.state("gut"), m.state("central"), m.state("wander")
    uptake = m.parameter("ka", 1.0, lower=0) * pk.exp(wander) * depot
    m.sde(wander, -wander, m.parameter("sigma", 3.0, lower=0))
    m.sde(depot, -uptake)
    m.sde(body, uptake - cl / volume * body)
    m.observe("conc", pk.Normal(body / volume, sd=m.parameter("add_sd", 0.32, lower=0)))
    return m


def geometric(law=None, omega=0.3, sigma=0.2, log_sd=0.1):
    """Proportional noise under a log-normal error. The filters see a nonlinear model, yet its logs are Gaussian."""
    m = pk.Model()
    rate = m.parameter("k", 0.2, lower=0) * (pk.exp(m.effect("k", omega, law)) if omega else 1)
    amount = m.state("amount")
    m.sde(amount, -rate * amount, m.parameter("sigma", sigma, lower=0) * amount)
    m.observe("conc", pk.LogNormal(amount, sd=m.parameter("log_sd", log_sd, lower=0)))
    return m


def events(*rows):
    """One subject's table from mappings. A row with AMT is a dose, and one without is a sample."""
    return pd.DataFrame([{"ID": 1, "EVID": int("AMT" in row), **row} for row in rows])
