"""Log-likelihoods of the same subjects under several models, sampled until their differences are precise.

The models share their random numbers, so most of the error cancels. Independent replicates measure what is left, and
further draws go to the subjects that have most of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pkfilter.filters.grid import Floats
from pkfilter.kernels.random import SOBOL_POINTS
from pkfilter.likelihood.estimate import estimate
from pkfilter.likelihood.problem import Problem
from pkfilter.likelihood.sampling import normalised
from pkfilter.likelihood.steps import refine
from pkfilter.likelihood.surface import Surface
from pkfilter.likelihood.tuning import Tuned, improve

_REPLICATES = 8
_ROUNDS = 6
_UNEVEN = 3.0  # the relative variance of one draw, above which its proposal is refitted
_AIM = 0.75  # of the variance allowed
_MOST_WORK = 1e11  # lane-steps for 25 subjects: some minutes
_MOST_DRAWS = 2**17  # for one subject in one replicate


class Case(NamedTuple):
    """Parameter values, and a sampler whose modes are at them."""

    tuned: Tuned
    values: Floats

    @classmethod
    def planned(cls, problem: Problem, values: Floats, bias: float) -> "Case":
        """With time steps whose error in the total is under `bias`."""
        tuned = estimate(problem, values, "case").tuned
        modes = refine(tuned.sampler.modes, values, bias)
        return cls(replace(tuned, sampler=replace(tuned.sampler, modes=modes)), values)


@dataclass(frozen=True, eq=False)
class Differences:
    """By case, the log-likelihood; and by pair of cases, the Monte Carlo error of their difference."""

    logliks: Floats
    own_errors: Floats
    errors: Floats


def differences(
    cases: Sequence[Case],
    purpose: Any,
    target: float,
    suffices: Callable[[float, float], bool] | None = None,
    growth: float = np.inf,
) -> Differences:
    """Every difference to the Monte Carlo standard error `target`, as far as the limits on work allow.

    It stops sooner if `suffices` accepts the first case less the last, and that difference's error. The work grows
    at most `growth`-fold from the first round.
    """
    surfaces = [Surface.of(case.tuned, purpose) for case in cases]
    draws = np.max([_first_draws(surface) for surface in surfaces], axis=0)
    runs, more = list[Floats](), _REPLICATES
    budget = min(_MOST_WORK * max(1, len(draws) / 25), growth * _REPLICATES * _work(surfaces, draws))
    for round_ in range(_ROUNDS):
        runs += [_replicate(cases, surfaces, draws, (purpose, round_, number)) for number in range(more)]
        logliks, weights = normalised(np.stack(runs, axis=-1))
        # To first order, the error of the log of a mean is the mean's relative error.
        own = weights.var(axis=-1, ddof=1) / len(runs)
        paired = (weights[:, None] - weights[None]).var(axis=-1, ddof=1) / len(runs)
        totals = (logliks + own / 2).sum(axis=1)  # the log of a mean falls short by half its variance
        excess = paired.sum(axis=-1).max() / target**2
        affordable = budget / (len(runs) * _work(surfaces, draws))
        if excess <= 1 or affordable < 1.5 or round_ == _ROUNDS - 1:
            break
        if suffices and suffices(float(totals[0] - totals[-1]), float(np.sqrt(paired[0, -1].sum()))):
            break
        wanted = min(excess / _AIM, affordable)
        spread = paired.max(axis=(0, 1)) * len(runs) * draws
        spread = np.sqrt(spread + 0.2 * np.median(spread))  # a few replicates can make a subject look too precise
        ideal = spread * spread.sum() * wanted / (excess * _REPLICATES * target**2)
        grown = 2 ** np.round(np.log2(np.clip(ideal, draws, np.minimum(64 * draws, _MOST_DRAWS)))).astype(np.int64)
        uneven = own * len(runs) * draws > _UNEVEN
        if wanted > 4 and uneven.any() and round_ < 2:
            # More draws from a proposal that misses part of a posterior are slow to help.
            surfaces = [_refitted(*each, (purpose, round_)) for each in zip(cases, surfaces, uneven, strict=True)]
            draws, runs, more = np.where(uneven.any(axis=0), 4 * draws, draws), [], _REPLICATES
        elif wanted > 4 and grown.sum() > 1.5 * draws.sum():
            draws, runs, more = grown, [], _REPLICATES
        else:
            more = int(np.ceil(min(len(runs) * (wanted - 1), 8 * _REPLICATES)))
    return Differences(totals, np.sqrt(own.sum(axis=1)), np.sqrt(paired.sum(axis=-1)))


def _first_draws(surface: Surface) -> np.ndarray:
    """By subject, a power of two: a quarter of what an optimiser takes, since there are several replicates."""
    single = np.where(surface.tuned.sampler.particles == 1, surface.count, 0)
    most = single.reshape(-1, surface.problem.n_groups).max(axis=1)
    return 2 ** np.round(np.log2(np.clip(most / 4, 32, _MOST_DRAWS))).astype(np.int64)


def _refitted(case: Case, surface: Surface, subjects: np.ndarray, purpose: Any) -> Surface:
    tuned = replace(surface.tuned, variance=surface.tuned.variance.copy())
    tasks = np.flatnonzero(np.repeat(subjects, surface.problem.n_groups))
    return Surface.of(improve(tuned, case.values, tasks, purpose), purpose)


def _sized(surface: Surface, draws: np.ndarray) -> Surface:
    count, single = np.repeat(draws, surface.problem.n_groups), surface.tuned.sampler.particles == 1
    size = np.where(single, np.minimum(count, 2 * SOBOL_POINTS), surface.size)
    return replace(surface, size=size, count=size * -(-count // size))


def _work(surfaces: Sequence[Surface], draws: np.ndarray) -> float:
    return 1 + sum(float(_sized(surface, draws).count @ surface.tuned.sampler.cost()) for surface in surfaces)


def _replicate(cases: Sequence[Case], surfaces: Sequence[Surface], draws: np.ndarray, purpose: Any) -> Floats:
    """[case, subject]."""
    drawn = [replace(_sized(surface, draws), purpose=purpose) for surface in surfaces]
    return np.array([each.sample(case.values, each.modes).subjects for case, each in zip(cases, drawn, strict=True)])
