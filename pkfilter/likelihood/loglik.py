"""`loglik`: the population log-likelihood, with its Monte Carlo error."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.data.reader import read_data
from pkfilter.filters.grid import Floats
from pkfilter.likelihood.estimate import Estimate, estimate
from pkfilter.likelihood.faults import explain
from pkfilter.likelihood.problem import Options, Problem
from pkfilter.model.spec import as_spec
from pkfilter.model.values import resolve, with_values


@dataclass(frozen=True, eq=False)
class LogLikelihood:
    """A log-likelihood with every constant included, and its Monte Carlo standard error.

    `subjects` has, by ID, `loglik` and `mcse`; the `ess` and `pareto_k` of the importance weights; and the `draws`,
    `particles` per draw and time `steps` that were used. `problems` names what the model cannot produce.
    """

    value: float
    mcse: float
    method: str
    subjects: pd.DataFrame = field(repr=False)
    seed: int
    problems: tuple[str, ...] = ()

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        return "\n".join([f"log-likelihood {self.value:.3f} ± {self.mcse:.3f} ({self.method})", *self.problems])

    __repr__ = __str__


def loglik(
    model: Any,
    data: Any,
    params: Mapping[str, float] | None = None,
    *,
    mcse: float | None = None,
    filter: str = "auto",
    effects: str = "importance",
    particles: int | None = None,
    draws: int | None = None,
    dt: float | None = None,
    scheme: str = "splitting",
    threads: int | None = None,
    device: str = "cpu",
    seed: int | None = None,
) -> LogLikelihood:
    """The log-likelihood of `data` at the model's values, with `params` in place of some.

    `mcse` is the Monte Carlo standard error wanted for the total, by default max(0.05, 0.01 √subjects). `filter` is
    "auto", "bootstrap" or "guided", and `effects` is "importance" or "laplace". The library chooses `particles` (per
    draw), `draws` (per subject) and `dt` unless they are given. `scheme="euler"` takes Euler–Maruyama steps of `dt`.
    `device="cuda"` runs the filters on a GPU.
    """
    given = {"mcse": mcse, "filter": filter, "effects": effects, "particles": particles, "draws": draws, "dt": dt}
    options = Options.of({**given, "scheme": scheme, "threads": threads, "device": device, "seed": seed})
    spec = with_values(as_spec(model), params)
    spec = with_values(spec, fixed={p.name: 0 for p in spec.parameters if p.value == 0 and p.role == "plain"})
    result = compute(Problem(spec, read_data(data), options), resolve(spec), "loglik")[0]
    for problem in result.problems:
        warnings.warn(problem, stacklevel=2)
    return result


def compute(problem: Problem, values: Floats, purpose: Any, start: Any = None) -> tuple[LogLikelihood, Estimate]:
    found = estimate(problem, values, purpose, start)
    sampler, tally = found.tuned.sampler, found.tally
    problems = explain(sampler.modes, values, found.loglik, tally.lost)
    by_subject, shares = problem.combine(values, found.loglik)
    groups = (len(by_subject), problem.n_groups)
    variance = (found.variance * shares**2).reshape(groups).sum(axis=1)
    main = np.arange(groups[0]) * groups[1] + shares.reshape(groups).argmax(axis=1)
    columns = {
        "loglik": by_subject,
        "mcse": np.sqrt(variance),
        "ess": tally.ess[main] * np.isfinite(by_subject),
        "pareto_k": tally.pareto_k[main],
        "draws": tally.draws[main],
        "particles": sampler.particles[main],
        "steps": sampler.modes.grid.n_steps[problem.informative],
    }
    table = np.zeros((problem.table.n_subjects, len(columns)))
    table[problem.informative] = np.column_stack(list(columns.values()))
    subjects = pd.DataFrame(table, problem.table.subjects, list(columns))
    error, options = float(np.sqrt(variance.sum())), problem.options
    if error > 1.2 * problem.target and not options.draws and not options.particles:
        worst = subjects["mcse"].idxmax()
        problems += (
            f"The Monte Carlo error stopped at {error:.3g}, above {problem.target:.3g}; subject {worst} has most.",
        )
    return LogLikelihood(float(by_subject.sum()), error, _method(found), subjects, options.seed, problems), found


def _method(found: Estimate) -> str:
    sampler = found.tuned.sampler
    problem = sampler.modes.problem
    if not problem.has_particles:
        path = "exact Kalman filter" if problem.compiled.is_kalman else "exact path, no system noise"
    else:
        used = {"guided": (sampler.strength > 0).any(), "bootstrap": (sampler.strength == 0).any()}
        path = " and ".join(name for name in used if used[name]) + " particle filter"
        path += ", Euler steps" * (problem.options.scheme == "euler")
    if not problem.d.any():
        return path
    return path + ("; Laplace approximation" if problem.options.effects == "laplace" else "; importance sampling")
