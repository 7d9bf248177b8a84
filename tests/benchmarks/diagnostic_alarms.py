"""How often the diagnostics report a fault, under the true model and under one with a compartment too few.

Run as `python -m tests.benchmarks.diagnostic_alarms [studies]`. Each check aims at 1% under the true model.
"""

import sys

import pandas as pd

import pkfilter as pk

CHECKS = (pk.residuals, pk.npde, pk.system_noise)


def main(studies):
    design = pk.Design([0.25, 0.5, 1, 2, 4, 8, 12, 24], pk.Dose(100), subjects=25)
    one = pk.compartment_model(1, noise="proportional", error="lognormal", start={"sigma": 0.15, "log_sd": 0.1})
    two = pk.compartment_model(2, error="lognormal", start={"cl": 4, "v": 15, "q2": 12, "v2": 45, "log_sd": 0.08})
    rows = []
    for seed in range(studies):
        right, wrong = pk.simulate(one, design, seed=seed), pk.simulate(two, design, seed=seed)
        cases = {"true model": (one, right), "a compartment too few": (pk.fit(one, wrong, seed=seed), wrong)}
        for name, (model, data) in cases.items():
            results = {check.__name__: check(model, data, seed=seed) for check in CHECKS}
            z = results["residuals"].table["residual"]
            alarms = {check: bool(result.faults) for check, result in results.items()}
            rows.append({"case": name, **alarms, "mean": z.mean(), "mean square": (z**2).mean()})
    print(pd.DataFrame(rows).groupby("case").mean().to_string())


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
