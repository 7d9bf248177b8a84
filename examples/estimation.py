"""Fits the theophylline study with and without system noise, and compares ways to measure the uncertainty."""

import pandas as pd

import pkfilter as pk

m = pk.Model()
ka, cl, v = m.lognormal("ka", 1, sd=0.3), m.lognormal("cl", 2, sd=0.3), m.lognormal("v", 20, sd=0.3)
gut, central = m.state("gut"), m.state("central")
m.sde(gut, drift=-ka * gut)
m.sde(central, drift=ka * gut - cl / v * central, diffusion=m.parameter("sigma", 5, lower=0))
m.observe("conc", pk.Normal(central / v, sd=m.parameter("add_sd", 1, lower=0)))
data = pk.datasets.theophylline()

fit = pk.fit(m, data, starts=4, seed=1)
print(fit, "\n\nEach start's result:", fit.starts.round(3).to_string(), sep="\n")

# A sandwich or bootstrap error far from the observed one says that the model misdescribes the variation.
errors = {method: pk.standard_errors(fit, method, replicates=50).se for method in ("observed", "sandwich", "bootstrap")}
print("\nStandard errors:", pd.DataFrame(errors).round(3), sep="\n")
print("\n95% intervals:", pk.intervals(fit, {"cl": "cl", "half-life": pk.log(2) * v / cl}).round(3), sep="\n")

rivals = {
    "system noise": fit,
    "no system noise": pk.fit(fit, data, fixed={"sigma": 0}, seed=1),
    "one volume for all": pk.fit(fit, data, fixed={"sigma": 0, "omega_v": 0}, seed=1),
}
print("\nRanked by AIC:", pk.compare(rivals).round(2).to_string(), sep="\n")

# The spread of separate fits includes their estimation error, so it tends to exceed the omegas.
print("\nSeparate fits of each subject:", pk.fit_subjects(fit, data, seed=1).summary.round(3), sep="\n")
