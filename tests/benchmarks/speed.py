"""pkfilter and its peers side by side: python -m tests.benchmarks.speed [PART ...]

It needs `particles`. The other peers run where they are named: --pypomp PYTHON and --rscript RSCRIPT.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np

import pkfilter as pk
from tests import cases
from tests.benchmarks import design_speed, profile_speed
from tests.benchmarks.peers import with_particles as peer

PEERS = Path(__file__).parent / "peers"
PSM_SECONDS = 68  # a quoted figure: PSM is in no registry that the benchmark installs from
FIRST_FIT = """
import time
import pkfilter as pk
m, data = pk.Model(), pk.datasets.theophylline()
began = time.perf_counter()
ka, cl, v = m.lognormal("ka", 1, 0.3), m.lognormal("cl", 2, 0.3), m.lognormal("v", 20, 0.3)
gut, central = m.state("gut"), m.state("central")
m.sde(gut, -ka * gut)
m.sde(central, ka * gut - cl / v * central)
m.observe("conc", pk.Normal({} * central / v, sd=m.parameter("sd", 1, lower=0)))
assert pk.fit(m, data, seed=1).converged
print(time.perf_counter() - began)
"""


def report(work, ours, theirs, target, unit="s"):
    """`target` is the least that theirs / ours should be."""
    verdict = "met" if theirs / ours >= target else "MISSED"
    print(
        f"{work:<62}{ours:>9.3g} {theirs:>9.3g} {unit:<3}{theirs / ours:>9.3g}× {target:>7.3g}×  {verdict}", flush=True
    )


def timed(function, runs=3, clock=time.perf_counter):
    """The median seconds of warm runs, and their results. `function` takes a seed."""
    function(runs)
    seconds, results = [], []
    for seed in range(runs):
        began = clock()
        results.append(function(seed))
        seconds.append(clock() - began)
    return float(np.median(seconds)), results


def last_line(*command, **environment):
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def variance_by_time(function, runs):
    """Variance × mean CPU seconds over seeds, the mean value, and those seconds."""
    function(runs)
    began = time.process_time()
    values = [function(seed) for seed in range(runs)]
    seconds = (time.process_time() - began) / runs
    return np.var(values, ddof=1) * seconds, np.mean(values), seconds


@cache
def script_seconds():
    """One run of the `particles` script on 12 subjects: the unit of several targets."""
    study = cases.saturable_study()
    return timed(lambda seed: peer.loglik(peer.Saturable, study, seed))[0]


def bootstrap(options):
    m = pk.Model()
    gut, level = m.state("gut"), m.state("level")
    m.sde(gut, -1.5 * gut)
    m.sde(level, (1.5 * gut - 25 * level / (4 + abs(level))) / 32, 0.1 * level)
    m.observe("y", pk.Normal(level, sd=pk.sqrt(0.04 + 0.01 * level**2)))
    frame, per_step = pk.simulate(m, pk.Design(cases.TIMES, pk.Dose(320)), seed=1), 1e9 / (480 * 10_000)
    settings = {"filter": "bootstrap", "scheme": "euler", "dt": 0.05, "particles": 10_000, "threads": 1}
    ours, results = timed(lambda seed: pk.loglik(m, frame, seed=seed, **settings).value, 30, time.process_time)
    theirs, values = timed(lambda seed: peer.loglik(peer.Euler, frame, seed, 10_000, 1.0), 9, time.process_time)
    assert abs(np.mean(results) - np.mean(values)) < 0.1
    report("Workload F, a particle-step; particles", ours * per_step, theirs * per_step, 8, "ns")
    for bits, target in ((64, 8), (32, 4)) if options.pypomp else ():
        data = json.dumps([cases.TIMES, frame.DV.dropna().tolist()])
        theirs, value = last_line(options.pypomp, PEERS / "with_pypomp.py", str(bits), data)
        assert abs(np.mean(results) - value) < 0.2
        report(f"Workload F, a particle-step; pypomp in float{bits}", ours * per_step, theirs * per_step, target, "ns")


def likelihood(options):
    for name, m, frame, kind, mcse, runs, target in (
        *(
            (
                f"Saturable, study {n}",
                cases.saturable(),
                cases.saturable_study(seed=n),
                peer.Saturable,
                0.02,
                100,
                10_000,
            )
            for n in (1, 2, 3)
        ),
        (
            "Wandering absorption",
            cases.wandering_absorption(),
            pk.datasets.theophylline(),
            peer.Absorption,
            0.05,
            40,
            100,
        ),
    ):
        ours, value, _ = variance_by_time(lambda seed: pk.loglik(m, frame, mcse=mcse, threads=1, seed=seed).value, runs)  # noqa: B023
        theirs, their_value, seconds = variance_by_time(lambda seed: peer.loglik(kind, frame, seed), 40)  # noqa: B023
        report(f"{name}, variance × CPU time; particles", ours, theirs, target)
        print(f"    mean values {value:.3f} and {their_value:.3f}; the script's variance {theirs / seconds:.2g}")


def fits(options):
    data, m = pk.datasets.theophylline(), cases.additive_theophylline()
    report(
        "Theophylline fit, additive noise; PSM (quoted)", timed(lambda s: pk.fit(m, data, seed=s))[0], PSM_SECONDS, 100
    )
    study = cases.saturable_study(100)
    seconds = timed(lambda seed: pk.fit(cases.saturable(), study, seed=seed))[0]
    report("Saturable fit of 100 subjects; 10 runs of the script", seconds, 10 * script_seconds(), 1)
    if not options.rscript:
        return
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(path := Path(folder) / "study.csv", index=False)
        first, warm = last_line(options.rscript, PEERS / "with_nlmixr2.R", path)
        seconds = timed(lambda seed: pk.fit(m, data, fixed={"sigma": 0}, seed=seed))[0]
        report("Theophylline fit, no noise, warm; nlmixr2", seconds, warm, 4)
        for work, scale, target in (
            ("First fit after installing, empty cache", 1, 2),
            ("First fit of a new model", 1.001, 2),
            ("First fit in a new process, warm cache", 1.001, 4),
        ):
            report(
                f"{work}; nlmixr2",
                last_line(sys.executable, "-c", FIRST_FIT.format(scale), PKFILTER_CACHE=folder),
                first,
                target,
            )


def studies(options):
    for work, seconds, runs in (
        ("A profile", profile_speed.time_profile()[0], 30),
        ("Expected information", design_speed.time_information()[0], 10),
        ("The best 5 times of 25", design_speed.time_optimize_design()[0], 300),
    ):
        report(f"{work}, 50 subjects; {runs} runs of the script", seconds, runs * script_seconds(), 1)


def scaling(options):
    m = cases.saturable()

    def seconds(table, **settings):
        return timed(lambda seed: pk.loglik(m, table, seed=seed, **settings))[0]

    small, large = (pk.read_data(cases.saturable_study(n)) for n in (500, 5000))
    report("Two threads, 500 subjects; one thread", seconds(small, threads=2), seconds(small, threads=1), 1.8)
    report("5,000 subjects at defaults; 11 × 500", seconds(large), 11 * seconds(small), 1)
    report("5,000 subjects at fixed draws; 11 × 500", seconds(large, draws=256), 11 * seconds(small, draws=256), 1)
    for what, design in (
        ("observations", lambda n: pk.Design(np.arange(1, n + 1) * 4.1, pk.Dose(200, every=24, count=n // 5))),
        ("doses", lambda n: pk.Design(np.linspace(3, 24 * n - 5, 20), pk.Dose(200, every=24, count=n))),
    ):
        tables = [pk.simulate(m, design(n), seed=1) for n in (200, 2000)]
        short, long = (seconds(table, draws=64, particles=128) for table in tables)
        report(f"2,000 {what} at fixed particles; 11 × 200", long, 11 * short, 1)
        short, long = (seconds(table, draws=64, particles=128, dt=2) for table in tables)
        report("The same at a fixed dt", long, 11 * short, 1)
    script = """
import resource, pkfilter as pk
from tests import cases
pk.loglik(cases.saturable(), cases.saturable_study(10_000))
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)
"""
    report("Memory for 10,000 subjects; 1 GB", last_line(sys.executable, "-c", script), 1, 1, "GB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (bootstrap, likelihood, fits, studies, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--pypomp", help="a Python that has pypomp")
    parser.add_argument("--rscript", help="an Rscript that has nlmixr2")
    arguments = parser.parse_args()
    os.environ["PKFILTER_PROGRESS"] = "0"
    print(f"{'Work; against':<62}{'pkfilter':>9} {'other':>9}{'ratio':>14} {'target':>8}")
    for name in arguments.parts or parts:
        parts[name](arguments)
