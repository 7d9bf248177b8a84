"""A linear Gaussian model, whose every conditional law is known, and a one-compartment model."""

from types import SimpleNamespace

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

import pkfilter as pk

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def gaussian():
    """y = 2 + η + x + error, where x is an Ornstein–Uhlenbeck process from 0."""
    omega, rate, sigma, sd = 0.8, 0.5, 0.6, 0.3
    m = pk.Model()
    x = m.state("x")
    m.sde(x, drift=-m.parameter("rate", rate) * x, diffusion=m.parameter("sigma", sigma, lower=0))
    level = m.parameter("level", 2) + m.effect("level", omega)
    m.observe("y", pk.Normal(level + x, sd=m.parameter("sd", sd, lower=0)))

    def noise(s, t):
        s, t = np.asarray(s, float)[:, None], np.asarray(t, float)
        return sigma**2 / (2 * rate) * (np.exp(-rate * abs(s - t)) - np.exp(-rate * (s + t)))

    times = np.array([0.5, 1, 2, 4, 7])
    data = pk.simulate(m, pk.Design(times, subjects=12), seed=1)[["ID", "TIME", "DV"]]
    covariance = omega**2 + noise(times, times) + sd**2 * np.eye(len(times))
    centred = data["DV"].to_numpy().reshape(12, -1) - 2
    return SimpleNamespace(
        model=m, data=data, times=times, noise=noise, covariance=covariance, centred=centred, omega=omega, sd=sd
    )


@pytest.fixture(scope="session")
def bolus():
    """Makes a one-compartment model with an effect on clearance."""

    def make(law=None):
        m = pk.Model()
        cl, v = m.lognormal("cl", 4, sd=0.7, law=law), m.parameter("v", 30)
        central = m.state("central")
        m.sde(central, drift=-cl / v * central)
        m.observe("conc", pk.LogNormal(central / v, sd=m.parameter("sd", 0.15, lower=0)))
        return m

    return make


@pytest.fixture(scope="session")
def tangled():
    """Student-t effects, subgroups, occasions, steady state, censoring and a count, with one subject unobserved."""
    m = pk.Model()
    slow, _ = m.subgroups({"slow": 0.3, "fast": 0.7})
    cl = m.lognormal("cl", 5, sd=0.25, law=pk.StudentT(df=5)) * pk.exp(m.effect("cl", 0.15, per="OCC"))
    central = m.state("central")
    m.sde(central, drift=-cl * (1 - 0.4 * slow) / 20 * central, diffusion=m.parameter("sigma", 0.1) * central)
    m.observe("conc", pk.LogNormal(central / 20, sd=0.15), lloq=0.8)
    m.observe("events", pk.Poisson(central / 25))
    doses = [pk.Dose(100, every=12, steady_state=True), pk.Dose(100, time=12)]
    frame = pk.Design({"conc": [1, 5, 11, 14, 23], "events": [3, 16]}, doses, subjects=40).to_frame()
    data = pk.simulate(m, frame.assign(OCC=1 + (frame["TIME"] >= 12)), seed=3)
    data.loc[data["ID"] == 2, ["MDV", "CENS"]] = 1, 0
    return SimpleNamespace(model=m, data=data)
