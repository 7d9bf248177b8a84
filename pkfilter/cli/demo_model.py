"""Two models of theophylline after one oral dose, in hours, litres and milligrams.

Fit one with: pkfilter fit theophylline.csv --model model.py:constant
"""

import pkfilter as pk


def model() -> pk.Model:
    """The log of the absorption rate wanders in time, as an Ornstein-Uhlenbeck process."""
    m = pk.Model()
    cl, v = m.lognormal("cl", 2.66, sd=0.27), m.lognormal("v", 32.7, sd=0.16)
    gut, central, wander = m.state("gut"), m.state("central"), m.state("wander")
    absorbed = m.parameter("ka", 1.0, lower=0) * pk.exp(wander) * gut
    m.sde(gut, drift=-absorbed)
    m.sde(central, drift=absorbed - cl / v * central)
    m.sde(wander, drift=-wander, diffusion=m.parameter("sigma", 0.5, lower=0))
    m.observe("conc", pk.Normal(central / v, sd=m.parameter("add_sd", 0.32, lower=0)))
    return m


def constant() -> pk.Model:
    """The usual model, with no system noise: each subject has an absorption rate of their own, which never changes."""
    return pk.compartment_model(1, "first_order", error="additive")
