"""Fits each task's sampler to its posterior, and notices where the guide fails.

The first choice is one guided path per draw, with effects from the Laplace approximation. Where a pilot run has uneven
weights, the proposal for the effects is refitted. Where the paths are at fault, each draw gets a particle filter with
resampling, and a contest decides how far that filter trusts the guide: fully, in part, or not at all.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pkfilter.data.binding import Indices
from pkfilter.filters.grid import Floats
from pkfilter.likelihood.adaptation import fit_proposals
from pkfilter.likelihood.contest import FILTER_VARIANCE, hold_contest, log_spread, path_variance
from pkfilter.likelihood.mixtures import laplace_proposals
from pkfilter.likelihood.modes import Modes
from pkfilter.likelihood.sampling import Sampler, batches, normalised
from pkfilter.model.laws import Custom, StudentT

_PILOT = 128
_UNEVEN = 1.0  # the relative variance of the weights above which a proposal is refitted
_SUSPECT = 0.4  # the same in a model whose posteriors are often far from normal
_FAR_TRACE = 0.2  # a mean gain above which one pass leaves the draws' own guides too far off
_IDLE_PASS = 0.002  # one that is left for a further pass, below which that is not worth its cost
_MOST_PASSES = 4
_OFF_COURSE = 0.5  # one at a lesser mode, in the last pass, above which its paths are missed
_IDLE_TRACE = 0.05  # one, over the weights' variance, below which the shared guide does as well
_GUIDE_FAILS = 2.5  # the variance of the log weights, at fixed effects, above which paths are resampled
_GUIDE_MISLEADS = 0.8  # the same for an optimiser, if that holds for many subjects
_GUIDE_IN_DOUBT = 0.5  # the same where a refitted proposal has not helped
_GUIDE_SUSPECT = 0.15  # the same where it fails for many other subjects
_GUIDE_FORKS = 0.05  # the same where errors may have heavy tails
_MANY = 0.15
_NEGLIGIBLE = 5.0  # a lesser mode's shortfall in log mass
_LARGE = 4000  # steps in all, beyond which an optimiser cannot afford to resample where it need not
_STILL_UNEVEN, _HOPELESS = 6.0, 60.0  # relative variances after refitting
_PATHS_MISSED = 300.0


@dataclass(frozen=True, eq=False)
class Tuned:
    """A sampler for every task, and the relative variance of one draw's weight under it.

    `residual` is the part of that which the weight's control leaves.
    """

    sampler: Sampler
    variance: Floats
    residual: Floats
    others: Modes


def plain_sampler(modes: Modes) -> Sampler:
    """One guided path per draw, with effects from the Laplace approximation."""
    n, d = modes.effects.shape
    dimensions, proposal = np.unique(modes.problem.d, return_inverse=True)
    return Sampler(modes, laplace_proposals(tuple(dimensions), d), proposal, np.ones(n), *np.ones((2, n), np.int64))


def tune(modes: Modes, others: Modes, values: Floats, purpose: Any, smooth: bool = False) -> Tuned:
    """With `smooth`, for an optimiser, resampling is a last resort, and proposals are refitted sooner."""
    problem, options = modes.problem, modes.problem.options
    n, d = modes.effects.shape
    tuned = Tuned(plain_sampler(modes), np.zeros(n), np.zeros(n), others)
    if not problem.has_particles and not d:
        return tuned
    if problem.has_particles and (options.filter == "bootstrap" or options.particles is not None):
        return improve(tuned, values, problem.tasks, purpose, resample=True)
    spread, fitted = np.zeros(n), slice(_PILOT * 3 // 8)
    for tasks in batches(np.full(n, _PILOT)):
        draws = tuned.sampler.draw(
            values, tasks, problem.keys(purpose, "pilot")[tasks], _PILOT, _PILOT, keep=("controls",)
        )
        log_weights, controls = (array.reshape(len(tasks), _PILOT) for array in (draws.log_weights, draws.controls))
        weights = normalised(log_weights)[1]
        tuned.variance[tasks] = weights.var(axis=1)
        tuned.residual[tasks] = (weights - controls).var(axis=1)
        idle = draws.gains < np.minimum(_IDLE_TRACE * tuned.residual[tasks], _FAR_TRACE / 8)
        tuned.sampler.passes[tasks] = np.where(idle, 0, 1 + (draws.gains > _FAR_TRACE))
        # A guide that misses rare, heavy paths shows no large weights, but it does show many small ones.
        spread[tasks] = log_spread(log_weights[:, fitted], controls[:, fitted])
    _count_passes(tuned.sampler, values, purpose)
    suspect = not problem.has_particles and (tuned.variance > _UNEVEN).mean() > 0.05
    uneven = _SUSPECT if suspect else _UNEVEN * (0.7 if smooth else 1)
    poor = (tuned.variance > uneven) | (spread > _GUIDE_FAILS) | ~np.isfinite(modes.laplace)
    poor[others.tasks] = True
    tasks = np.flatnonzero(poor)
    failing, is_large = tasks[:0], tuned.sampler.cost().sum() > _LARGE
    # Under a heavy-tailed error the path may heed or ignore each value, and a guide finds one of those ways alone.
    may_fork = any(isinstance(endpoint.law, StudentT | Custom) for endpoint in problem.spec.endpoints)
    if problem.has_particles and len(tested := problem.tasks if may_fork else tasks):
        limit = _GUIDE_FORKS if may_fork else _GUIDE_MISLEADS if smooth else _GUIDE_FAILS
        failing = tested[path_variance(tuned.sampler, values, tested, purpose) > limit]
        if smooth and not may_fork and (len(failing) <= 2 * _MANY * n or n < 4 or is_large):
            failing = tasks[:0]
        elif len(failing) > _MANY * n and not may_fork:
            failing = np.flatnonzero(path_variance(tuned.sampler, values, problem.tasks, purpose) > _GUIDE_SUSPECT)
    if problem.has_particles:
        failing = np.union1d(failing, _reach_other_modes(tuned, values, purpose))
    tuned = improve(
        improve(tuned, values, failing, purpose, resample=True), values, np.setdiff1d(tasks, failing), purpose
    )
    if not problem.has_particles:
        return tuned
    single = tuned.sampler.particles == 1
    stubborn = np.flatnonzero(single & (tuned.variance > _STILL_UNEVEN))
    if len(stubborn):
        stubborn = stubborn[path_variance(tuned.sampler, values, stubborn, purpose) > _GUIDE_IN_DOUBT]
    if len(stubborn) > _MANY * n and not (smooth and is_large):
        rest = np.flatnonzero(single)
        stubborn = rest[path_variance(tuned.sampler, values, rest, purpose) > _GUIDE_SUSPECT]
    elif smooth:
        stubborn = stubborn[tuned.variance[stubborn] > _HOPELESS]
    return improve(tuned, values, stubborn, purpose, resample=True)


def _count_passes(sampler: Sampler, values: Floats, purpose: Any) -> None:
    """For tasks whose first pass has far to go: adds passes until one more would gain next to nothing."""
    tasks, keys = np.flatnonzero(sampler.traces() > 1), sampler.modes.problem.keys(purpose, "passes")
    for passes in range(2, _MOST_PASSES + 1):
        if len(tasks):
            sampler.passes[tasks] = passes
            idle = sampler.draw(values, tasks, keys[tasks], 64, 64).gains < _IDLE_PASS
            sampler.passes[tasks[idle]], tasks = passes - 1, tasks[~idle]


def _reach_other_modes(tuned: Tuned, values: Floats, purpose: Any) -> Indices:
    """Adds tracing passes until the guide serves the lesser modes too. Returns the tasks for which it never does."""
    sampler, others = tuned.sampler, tuned.others
    others = others.take(np.flatnonzero(others.laplace > sampler.modes.laplace[others.tasks] - _NEGLIGIBLE))
    for passes in (1, 2, 3, 5, 8):
        if not len(tasks := others.tasks):
            return tasks
        sampler.passes[tasks] = np.maximum(sampler.passes[tasks], passes)
        keys = sampler.modes.problem.keys(purpose, "others")[tasks]
        gains = sampler.draw(values, tasks, keys, 32, 1, given=others.effects).gains
        others = others.take(np.flatnonzero((gains > _OFF_COURSE) | (sampler.traces(tasks) == 0)))
    tasks = others.tasks
    return tasks[path_variance(sampler, values, tasks, purpose, others) > _GUIDE_MISLEADS] if len(tasks) else tasks


def improve(
    tuned: Tuned,
    values: Floats,
    tasks: Indices,
    purpose: Any,
    resample: bool = False,
    thorough: bool = False,
    unguided: bool = False,
) -> Tuned:
    """Refits the proposals of `tasks`. With `resample`, each of their draws first gets a particle filter."""
    if not len(tasks):
        return tuned
    sampler, problem, variance = tuned.sampler, tuned.sampler.modes.problem, tuned.variance.copy()
    changed = np.isin(problem.tasks, tasks)
    if resample and problem.has_particles:
        sampler, variance[tasks] = hold_contest(sampler, values, tasks, purpose, unguided), FILTER_VARIANCE
    # Where the user has fixed the effort, filters are too dear to spend on trials.
    tasks = tasks[(problem.d[tasks] > 0) & ((sampler.particles[tasks] == 1) | (problem.options.draws is None))]
    if problem.options.effects == "importance":
        sampler, variance[tasks] = fit_proposals(sampler, tuned.others, values, tasks, purpose, thorough)
    return replace(tuned, sampler=sampler, variance=variance, residual=np.where(changed, variance, tuned.residual))


def repair(tuned: Tuned, values: Floats, tasks: Indices, refitted: Indices, seen: Floats, purpose: Any) -> Tuned:
    """For `tasks` with rare, heavy weights: a better guide and proposal, or resampling if those have failed.

    `seen` is the relative variance of each task's weights. A huge one shows paths that the guide never takes.
    """
    doubted = np.intersect1d(tasks, refitted)
    missed = doubted[(seen[doubted] > _PATHS_MISSED) & tuned.sampler.modes.problem.has_particles]
    tuned = replace(tuned, sampler=tuned.sampler.changed(tasks, passes=tuned.sampler.passes[tasks] + 1))
    if tuned.sampler.modes.problem.has_particles and len(doubted):
        single = tuned.sampler.changed(doubted, strength=1.0, particles=1)
        doubted = doubted[path_variance(single, values, doubted, purpose) > _GUIDE_IN_DOUBT]
    tuned = improve(tuned, values, np.setdiff1d(doubted, missed), purpose, resample=True)
    tuned = improve(tuned, values, missed, purpose, resample=True, unguided=True)
    return improve(tuned, values, np.setdiff1d(tasks, np.union1d(doubted, missed)), purpose, thorough=True)
