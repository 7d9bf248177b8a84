"""Can a sampling schedule tell between-subject variation, system noise and assay error apart?

Predicts the precision of two schedules, finds better times for the sparse one, and checks all three by simulating and
refitting. It writes three plots and a checkpoint to the current folder. If it is stopped, the next run resumes.
"""

import argparse

import pkfilter as pk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--replicates", type=int, default=20, help="simulated studies for each design")
parser.add_argument("--effort", type=float, default=0.25, help="of the search for times, from 0.1")
arguments = parser.parse_args()

m = pk.Model()
cl, v = m.lognormal("cl", 3, sd=0.3), m.lognormal("v", 30, sd=0.2)
central = m.state("central")
m.sde(central, drift=-cl / v * central, diffusion=m.parameter("sigma", 0.08, lower=0) * central)
m.observe("conc", pk.LogNormal(central / v, sd=m.parameter("log_sd", 0.1, lower=0)))

rich = pk.Design([0.5, 1, 2, 4, 6, 8, 12, 24], pk.Dose(100), subjects=20)
sparse = pk.Design([1, 2, 4, 24], pk.Dose(100), subjects=40)

expected = pk.information(m, sparse, seed=1)
print(pk.information(m, rich, seed=1), expected, sep="\n\n", end="\n\n")
expected.plot().savefig("information.png")

grid = [0.5, 1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24]
best = pk.optimize_design(m, sparse, candidates=grid, parameters="sigma", effort=arguments.effort, seed=1)
print(best, end="\n\n")
best.plot().savefig("optimal_times.png")

designs = {"rich": rich, "sparse": sparse, "optimised": best.design}
result = pk.study(m, designs, replicates=arguments.replicates, checkpoint="schedule_study.jsonl", seed=1)
print(result)
result.plot().savefig("study.png")
