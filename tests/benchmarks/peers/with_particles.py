"""The likelihoods as one would write them for `particles`: vectorised NumPy, with the effects as static states."""

import numpy as np
import particles

from tests.oracles import samples


def log_normal(y, mean, variance):
    return -0.5 * ((y - mean) ** 2 / variance + np.log(2 * np.pi * variance))


class Subject(particles.FeynmanKac):
    def __init__(self, times, values, dose, generator):
        super().__init__(len(times))
        self.gaps, self.values, self.dose, self.generator = np.diff(times, prepend=0), values, dose, generator

    def M0(self, N):
        return self.M(0, np.column_stack(self.start(N)))

    def effect(self, typical, sd, n):
        return typical * np.exp(sd * self.generator.standard_normal(n))


class Saturable(Subject):
    """`cases.saturable`, in 22 Strang steps with the gut in closed form."""

    def start(self, n):
        effects = self.effect(1.5, 0.5, n), self.effect(32, 0.2, n), self.effect(25, 0.3, n)
        return np.full(n, self.dose), np.zeros(n), *effects

    def M(self, t, xp):
        gut, central, ka, v, vmax = np.ascontiguousarray(xp.T)
        steps = 4 if self.gaps[t] > 6 else 2
        h, half_saturated = self.gaps[t] / steps / 2, 4 * v
        decay = np.exp(-ka * h / 2)
        for half in range(2 * steps):
            early = ka * gut
            middle, gut = early * decay, gut * decay * decay
            k1 = early - vmax * central / (half_saturated + central)
            k2 = middle - vmax * (x := central + h / 2 * k1) / (half_saturated + x)
            k3 = middle - vmax * (x := central + h / 2 * k2) / (half_saturated + x)
            k4 = middle * decay - vmax * (x := central + h * k3) / (half_saturated + x)
            central = central + h / 6 * (k1 + 2 * (k2 + k3) + k4)
            if half % 2 == 0:
                central *= np.exp(0.15 * np.sqrt(2 * h) * self.generator.standard_normal(len(v)) - 0.15**2 * h)
        return np.column_stack([gut, central, ka, v, vmax])

    def logG(self, t, xp, x):
        level = x[:, 1] / x[:, 3]
        return np.nan_to_num(log_normal(self.values[t], level, 0.05**2 * (1 + level**2)), nan=-np.inf)


class Absorption(Subject):
    """`cases.wandering_absorption`, in 8 steps a gap, with exact flows and exact steps of the wandering rate."""

    def start(self, n):
        v = self.effect(32.7, 0.16, n)
        return np.full(n, self.dose), np.zeros(n), np.zeros(n), self.effect(2.66, 0.27, n) / v, v

    def M(self, t, xp):
        gut, central, wander, k, v = np.ascontiguousarray(xp.T)
        h = self.gaps[t] / 8
        for step in range(9):
            span, ka = h / 2 if step in (0, 8) else h, np.exp(wander)
            emptied, kept = np.exp(-ka * span), np.exp(-k * span)
            gut, central = gut * emptied, central * kept + gut * ka / (ka - k) * (kept - emptied)
            if step < 8:
                wander = wander * np.exp(-h) + 3 * np.sqrt(-np.expm1(-2 * h) / 2) * self.generator.standard_normal(
                    len(v)
                )
        return np.column_stack([gut, central, wander, k, v])

    def logG(self, t, xp, x):
        return log_normal(self.values[t], x[:, 1] / x[:, 4], 0.32**2)


class Euler(Subject):
    """Workload F: one subject with no effects, in Euler steps of 0.05 h."""

    def start(self, n):
        return np.full(n, self.dose), np.zeros(n)

    def M(self, t, xp):
        gut, level = np.ascontiguousarray(xp.T)
        for _ in range(round(self.gaps[t] / 0.05)):
            noise = (0.1 * 0.05**0.5) * level * self.generator.standard_normal(len(gut))
            level = level + (1.5 * gut - 25 * level / (4 + np.abs(level))) * (0.05 / 32) + noise
            gut = gut * (1 - 1.5 * 0.05)
        return np.column_stack([gut, level])

    def logG(self, t, xp, x):
        return log_normal(self.values[t], x[:, 1], 0.04 + 0.01 * x[:, 1] ** 2)


def loglik(kind, frame, seed, size=20_000, threshold=0.5):
    generator, total = np.random.default_rng(seed), 0.0
    for (times, values), dose in zip(samples(frame), frame.AMT[frame.EVID == 1], strict=True):
        smc = particles.SMC(fk=kind(times, values, dose, generator), N=size, ESSrmin=threshold, collect="off")
        smc.run()
        total += smc.logLt
    return total
