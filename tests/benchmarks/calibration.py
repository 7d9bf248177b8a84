"""Calibration over simulated studies of 50 subjects: python -m tests.benchmarks.calibration [--replicates 500].

A run that is stopped resumes from its checkpoint. Delete that file after a change to the code.
"""

import argparse

import numpy as np
import pandas as pd

import pkfilter as pk
from pkfilter.workers import cluster
from tests.benchmarks.design_speed import DESIGN
from tests.cases import saturable

JUDGED = ["ka", "v", "vmax", "km", "sigma"]


def calibrate(replicates, subjects, checkpoint, executor=None):
    """The study, and a frame by parameter. `se_ratio` near 1 with poor coverage points at the sample, not the code."""
    model, design = saturable(), DESIGN.with_subjects(subjects)
    study = pk.study(model, design, replicates=replicates, null={}, checkpoint=checkpoint, executor=executor, seed=1)
    table, predicted = study.table.loc["design"], pk.information(model, design, simulations=20_000, seed=1).table
    with np.errstate(divide="ignore", invalid="ignore"):
        log_spread = np.log(study.estimates).std()
    columns = {
        "relative_bias": table["bias"] / table["true"],
        "predicted_se": predicted["se"],
        "spread_ratio": predicted["se"] / table["sd"],
        "ratio_mcse": predicted["se"] * table["sd_mcse"] / table["sd"] ** 2,
        "log_spread_ratio": predicted["rse"] / log_spread,
        "se_ratio": predicted["se"] / table["median_se"],
    }
    return study, table[["true", "coverage", "coverage_mcse", "on_bound", "sd"]].join(pd.DataFrame(columns))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=500)
    parser.add_argument("--subjects", type=int, default=50, help="a miss that a larger study cures is the sample's")
    parser.add_argument("--checkpoint", default="calibration.jsonl")
    parser.add_argument("--scheduler", help="the address of a Dask scheduler")
    arguments = parser.parse_args()
    with cluster(arguments.scheduler) as executor:
        study, table = calibrate(arguments.replicates, arguments.subjects, arguments.checkpoint, executor)
    print(table.round(3).to_string(), *study.remarks(), sep="\n")
    converged, judged = study.designs["converged"].iloc[0], table.loc[JUDGED]
    print(f"converged: {converged:.1%} (at least 99%: {'met' if converged >= 0.99 else 'MISSED'})")
    targets = {
        "coverage of 92% to 98%": judged["coverage"].between(0.92, 0.98),
        "predicted spread within 15%": judged["spread_ratio"].between(0.85, 1.15),
        "the same on the log scale": judged["log_spread_ratio"].between(0.85, 1.15),
    }
    for target, met in targets.items():
        print(f"{target}: {'met' if met.all() else 'MISSED for ' + ', '.join(met.index[~met])}")


if __name__ == "__main__":
    main()
