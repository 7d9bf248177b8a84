"""Is there system noise in a simulated study, and can the study tell vmax from km? Writes two PNG files here."""

import pkfilter as pk

m = pk.Model()
ka, v, vmax = m.lognormal("ka", 1.5, sd=0.5), m.lognormal("v", 32, sd=0.2), m.lognormal("vmax", 25, sd=0.3)
km, sigma = m.parameter("km", 4, lower=0), m.parameter("sigma", 0.1, lower=0)
gut, central = m.state("gut"), m.state("central")
conc = central / v
m.sde(gut, drift=-ka * gut)
m.sde(central, drift=ka * gut - vmax * conc / (km + conc), diffusion=sigma * central)
m.observe("conc", pk.Normal(conc, sd=m.parameter("add_sd", 0.2, lower=0)))

design = pk.Design([0.5, 1, 2, 4, 6, 9, 12, 18], [pk.Dose(320)], subjects=30)
fit = pk.fit(m, pk.simulate(m, design, seed=1), seed=1)
print(fit, end="\n\n")

# sigma = 0 lies on a bound, so the null law is a mixture and not χ²(1).
print(pk.test(fit, {"sigma": 0}), end="\n\n")

# vmax and km move together: each is vague alone, and the clearance at low concentrations is better known.
profiles = pk.profile(fit, {"sigma": "sigma", "km": "km", "vmax / km": vmax / km})
print(profiles)
profiles.plot().savefig("profiles.png", dpi=150)
pk.profile(fit, ("vmax", "km")).plot().savefig("contour.png", dpi=150)
