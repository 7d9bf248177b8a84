"""Times one profile on a simulated study of saturable elimination: python -m tests.benchmarks.profile_speed"""

import time

import pkfilter as pk
from tests.cases import saturable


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
