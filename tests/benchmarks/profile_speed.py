"""Times one profile on a simulated study of saturable elimination: python tests/benchmarks/profile_speed.py"""

import time

import pkfilter as pk


def saturable():
    m = pk.Model()
    ka, v, vmax = m.lognormal("ka", 1.5, sd=0.5), m.lognormal("v", 32, sd=0.2), m.lognormal("vmax", 25, sd=0.3)
    km, sigma = m.parameter("km", 4, lower=0), m.parameter("sigma", 0.15, lower=0)
    add_sd, prop_sd = m.parameter("add_sd", 0.05, lower=0), m.parameter("prop_sd", 0.05, lower=0)
    gut, central = m.state("gut"), m.state("central")
    conc = central / v
    m.sde(gut, drift=-ka * gut)
    m.sde(central, drift=ka * gut - vmax * conc / (km + conc), diffusion=sigma * central)
    m.observe("conc", pk.Normal(conc, sd=pk.sqrt(add_sd**2 + (prop_sd * conc) ** 2)))
    return m


def time_profile(name="sigma", subjects=50, seed=1):
    """The seconds that one profile takes, after the fit, and the profile."""
    model = saturable()
    design = pk.Design([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24], [pk.Dose(320)], subjects=subjects)
    fit = pk.fit(model, pk.simulate(model, design, seed=seed), seed=seed)
    began = time.perf_counter()
    profile = pk.profile(fit, name)
    return time.perf_counter() - began, profile


if __name__ == "__main__":
    for name in ("sigma", "km", "omega_vmax", "vmax / km"):
        seconds, profile = time_profile(name)
        print(f"{seconds:5.1f} s  {profile.evaluations:5,} evaluations  {profile.heading()}")
