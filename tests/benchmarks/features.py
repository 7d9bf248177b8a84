"""Times each feature at its defaults, warm: python -m tests.benchmarks.features [WORD ...]

Only the lines whose names hold one of the words are run.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import pkfilter as pk
from tests import cases

SINGLE = pk.Design(cases.TIMES, pk.Dose(320), 50)


def oral(law=None, groups=False, occasions=False, lag=False, lloq=None, transits=0):
    m = pk.Model()
    shift = m.parameter("shift", -1.0) * m.subgroups({"poor": 0.3, "rest": 0.7})[0] if groups else 0
    shift += m.effect("cl", 0.2, per="OCC") if occasions else 0
    ka, cl, v = m.lognormal("ka", 1.2 * (transits + 1), 0.4), m.lognormal("cl", 4, 0.3, law), m.lognormal("v", 30, 0.2)
    chain, inflow = [m.state(f"depot{i}") for i in range(transits + 1)], 0
    if lag:
        m.dosing(chain[0], lag=m.lognormal("lag", 0.4, 0.3))
    for depot in chain:
        m.sde(depot, inflow - ka * depot)
        inflow = ka * depot
    central = m.state("central")
    m.sde(central, inflow - cl * pk.exp(shift) / v * central, m.parameter("sigma", 0.1, lower=0) * central)
    m.observe("conc", pk.Normal(central / v, sd=m.parameter("add_sd", 0.3, lower=0)), lloq=lloq)
    return m


def target_mediated():
    m = pk.Model()
    baseline = m.lognormal("baseline", 60, 0.3)
    drug, target, bound = m.state("drug"), m.state("target", baseline), m.state("bound")
    binding = 20 * drug * target - 2 * bound
    m.sde(drug, -m.lognormal("k", 0.08, 0.3) * drug - binding, m.parameter("sigma", 0.05, lower=0) * drug)
    m.sde(target, 0.1 * (baseline - target) - binding)
    m.sde(bound, binding - m.parameter("internalised", 0.02, lower=0) * bound)
    m.observe("total", pk.LogNormal(drug + bound, sd=m.parameter("log_sd", 0.1, lower=0)))
    return m


def two_occasions():
    frame = pk.Design([1, 3, 8, 23, 25, 27, 32, 47], [pk.Dose(320), pk.Dose(320, 24)], 50).to_frame()
    return frame.assign(OCC=1 + (frame.TIME >= 24))


STUDIES = {
    "plain": (oral, SINGLE),
    "Student-t": (lambda: oral(pk.StudentT(df=4)), SINGLE),
    "mixture": (lambda: oral(groups=True), SINGLE),
    "occasions": (lambda: oral(occasions=True), two_occasions()),
    "censoring": (lambda: oral(lloq=2), SINGLE),
    "steady state": (oral, pk.Design(cases.TIMES, pk.Dose(320, every=24, steady_state=True), 50)),
    "saturable steady state": (cases.saturable, pk.Design(cases.TIMES, pk.Dose(100, every=24, steady_state=True), 50)),
    "random lag": (lambda: oral(lag=True), SINGLE),
    "8 states": (lambda: oral(transits=6), SINGLE),
    "stiff": (target_mediated, SINGLE),
    "a year of doses": (
        oral,
        pk.Design(np.arange(1, 13) * 720 - np.tile([23, 20, 12, 1], 3), pk.Dose(320, every=24, count=365), 10),
    ),
    "2,000 observations": (oral, pk.Design(np.arange(1, 2001) * 4.1, pk.Dose(320, every=24, count=342))),
}


def seconds(function, *arguments, **options):
    began = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - began, result


def main(words, folder):
    def wanted(name):
        return not words or any(word in name for word in words)

    for name, (make, design) in STUDIES.items():
        if wanted(name):
            m = make()
            data = pk.read_data(pk.simulate(m, design, seed=1))
            pk.loglik(m, data, draws=32)
            (once, _), (whole, fit) = seconds(pk.loglik, m, data, seed=1), seconds(pk.fit, m, data, seed=1)
            print(f"{name:<22} loglik {once:7.3f} s   fit {whole:6.2f} s   {fit.failure or 'converged'}", flush=True)
    m, big = oral(), SINGLE.with_subjects(91_000)
    pk.simulate(m, SINGLE, seed=1).to_csv(folder / "study.csv", index=False)
    fit = pk.fit(m, folder / "study.csv", seed=1)
    command = [sys.executable, "-m", "pkfilter"]
    flags = [folder / "study.csv", "--absorption", "oral", "--noise", "proportional", "--seed", "1"]
    if wanted("read a million rows"):
        pk.simulate(m, big, seed=1)[["ID", "TIME", "AMT", "DV"]].to_csv(folder / "big.csv", index=False)
    for name, work in {
        "simulate a million rows": lambda: pk.simulate(m, big, seed=1),
        "read a million rows": lambda: pk.read_data(folder / "big.csv"),
        "profile": lambda: pk.profile(fit, "sigma"),
        "test": lambda: pk.test(fit, {"sigma": 0}),
        "information": lambda: pk.information(m, SINGLE, seed=1),
        "predictive check": lambda: pk.vpc(fit, seed=1),
        "residuals": lambda: pk.residuals(fit, seed=1),
        "smoothing": lambda: pk.smooth(fit, seed=1),
        "report": lambda: fit.report(folder / "report.html"),
        "command: --help": lambda: subprocess.run([*command, "--help"], capture_output=True, check=True),
        "command: loglik": lambda: subprocess.run([*command, "loglik", *flags], capture_output=True, check=True),
        "command: fit": lambda: subprocess.run([*command, "fit", *flags], capture_output=True, check=True, cwd=folder),
    }.items():
        if wanted(name):
            print(f"{name:<24} {seconds(work)[0]:7.2f} s", flush=True)


if __name__ == "__main__":
    os.environ["PKFILTER_PROGRESS"] = "0"
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], Path(scratch))
