"""Checks the GPU against the CPU and times both: python -m tests.benchmarks.gpu_speed

It ends with an error if the two disagree. A missed speed target is printed, and is no error.
"""

import argparse
import sys
import time
import warnings

import numpy as np

import pkfilter as pk
from tests import cases


def timed(call, **options):
    began = time.perf_counter()
    return call(**options), time.perf_counter() - began


def verdict(title, distance, limit, unit):
    agrees = bool(distance <= limit)
    print(f"{title}: the GPU is {distance:.2f} {unit} from the CPU: {'agrees' if agrees else 'DISAGREES'}", flush=True)
    return agrees


def same_likelihood(title, cpu, gpu):
    return verdict(title, abs(gpu.value - cpu.value) / np.hypot(cpu.mcse, gpu.mcse), 4, "Monte Carlo errors")


def race(title, call, target):
    """The GPU is timed on its second call, since the first may compile and allocates."""
    first = timed(call, device="cuda")[1]
    (gpu, fast), (cpu, slow) = timed(call, device="cuda"), timed(call, threads=1)
    print(f"{title}: one core {slow:.2f} s, GPU {fast:.2f} s (first call {first:.1f} s)")
    print(f"{title}: {slow / fast:.1f}×, target {target}×: {'met' if slow >= target * fast else 'missed'}")
    return cpu, gpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=1000, help="of the likelihood; the fit has ten times as many")
    parser.add_argument("--particles", type=int, default=256, help="of the bootstrap filter, for each draw")
    parser.add_argument("--draws", type=int, default=128, help="of the bootstrap filter, for each subject")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    model, checks = cases.saturable(), []

    for small, filter in ((model, "guided"), (model, "bootstrap"), (cases.additive_theophylline(), "auto")):
        data = pk.simulate(small, pk.Design(cases.TIMES, pk.Dose(320), 12), seed=1)
        gpu, cpu = (pk.loglik(small, data, filter=filter, mcse=0.2, seed=1, device=d) for d in ("cuda", "cpu"))
        checks.append(same_likelihood(cpu.method, cpu, gpu))

    title, data = f"bootstrap likelihood of {args.subjects:,}", cases.saturable_study(args.subjects)
    sizes = {"particles": args.particles, "draws": args.draws}
    cpu, gpu = race(title, lambda **where: pk.loglik(model, data, filter="bootstrap", seed=1, **sizes, **where), 100)
    checks.append(same_likelihood(title, cpu, gpu))

    title, data = f"guided fit of {10 * args.subjects:,}", cases.saturable_study(10 * args.subjects)
    cpu, gpu = race(title, lambda **where: pk.fit(model, data, filter="guided", seed=1, **where), 20)
    checks.append(same_likelihood(title, cpu.loglik, gpu.loglik))
    checks.append(verdict(title, (abs(gpu.params - cpu.params) / cpu.se).max(), 0.5, "standard errors"))
    sys.exit(0 if all(checks) else "The GPU and the CPU disagree.")


if __name__ == "__main__":
    try:
        main()
    except pk.OptionError as error:
        sys.exit(str(error))
