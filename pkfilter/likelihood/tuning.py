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
from pkfilter.filters.records import SLOTS, Proposals
from pkfilter.likelihood.mixtures import (
    FITTED,
    Mixtures,
    as_proposals,
    explorers,
    laplace_proposals,
    mode_mixtures,
    refit,
)
from pkfilter.likelihood.modes import Modes
from pkfilter.likelihood.sampling import Sampler, batches, normalised

_PILOT = 128
_UNEVEN = 1.0  # the relative variance of the weights above which a proposal is refitted
_SUSPECT = 0.4  # the same in a model whose posteriors are often far from normal
_FAR_TRACE = 0.2  # a mean gain above which one pass leaves the draws' own guides too far off
_IDLE_TRACE = 0.05  # one, over the weights' variance, below which the shared guide does as well
_GUIDE_FAILS = 2.5  # the variance of the log weights, at fixed effects, above which paths are resampled
_GUIDE_IN_DOUBT = 0.5  # the same where a refitted proposal has not helped
_GUIDE_SUSPECT = 0.15  # the same where it fails for many other subjects
_MANY = 0.15
_LARGE = 4000  # steps in all, beyond which an optimiser cannot afford to resample where it need not
_STILL_UNEVEN, _HOPELESS = 6.0, 60.0  # relative variances after refitting
_FILTER_VARIANCE = 0.3  # wanted for the log-likelihood of one draw's filter
_CONTESTANTS = {"auto": (1.0, 0.2, 0.0), "guided": (1.0, 0.2), "bootstrap": (0.0,)}
_CONTEST_RUNS = 12
_LEAST_PARTICLES, _MOST_PARTICLES = 32, 2**16
_ADAPTATIONS = 6
_MOST_EFFECTS_FOR_A_MIXTURE = 8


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
        spread[tasks] = _spread(log_weights[:, fitted], controls[:, fitted])
    suspect = not problem.has_particles and (tuned.variance > _UNEVEN).mean() > 0.05
    uneven = _SUSPECT if suspect else _UNEVEN * (0.7 if smooth else 1)
    poor = (tuned.variance > uneven) | (spread > _GUIDE_FAILS) | ~np.isfinite(modes.laplace)
    poor[others.tasks] = True
    tasks = np.flatnonzero(poor)
    failing, is_large = tasks[:0], tuned.sampler.cost().sum() > _LARGE
    if problem.has_particles and len(tasks):
        failing = tasks[_path_variance(tuned.sampler, values, tasks, purpose) > _GUIDE_FAILS]
        if smooth and (len(failing) <= 2 * _MANY * n or n < 4 or is_large):
            failing = tasks[:0]
        elif len(failing) > _MANY * n:
            failing = np.flatnonzero(_path_variance(tuned.sampler, values, problem.tasks, purpose) > _GUIDE_SUSPECT)
    tuned = improve(
        improve(tuned, values, failing, purpose, resample=True), values, np.setdiff1d(tasks, failing), purpose
    )
    if not problem.has_particles:
        return tuned
    single = tuned.sampler.particles == 1
    stubborn = np.flatnonzero(single & (tuned.variance > _STILL_UNEVEN))
    if len(stubborn):
        stubborn = stubborn[_path_variance(tuned.sampler, values, stubborn, purpose) > _GUIDE_IN_DOUBT]
    if len(stubborn) > _MANY * n and not (smooth and is_large):
        rest = np.flatnonzero(single)
        stubborn = rest[_path_variance(tuned.sampler, values, rest, purpose) > _GUIDE_SUSPECT]
    elif smooth:
        stubborn = stubborn[tuned.variance[stubborn] > _HOPELESS]
    return improve(tuned, values, stubborn, purpose, resample=True)


def improve(tuned: Tuned, values: Floats, tasks: Indices, purpose: Any, resample: bool = False) -> Tuned:
    """Refits the proposals of `tasks`. With `resample`, each of their draws first gets a particle filter."""
    if not len(tasks):
        return tuned
    sampler, problem, variance = tuned.sampler, tuned.sampler.modes.problem, tuned.variance.copy()
    changed = np.isin(problem.tasks, tasks)
    if resample and problem.has_particles:
        sampler, variance[tasks] = _hold_contest(sampler, values, tasks, purpose), _FILTER_VARIANCE
    if problem.options.effects == "importance":
        # Where the user has fixed the effort, filters are too dear to spend on trials.
        tasks = tasks[(problem.d[tasks] > 0) & ((sampler.particles[tasks] == 1) | (problem.options.draws is None))]
        counts = np.where(sampler.particles[tasks] > 1, 96, 1024) * (1 + problem.d[tasks] // 6)
        for batch in batches(counts * problem.d[tasks], counts, problem.d[tasks], most=2**19):
            chosen = tasks[batch]
            start = mode_mixtures(sampler.modes, tuned.others, chosen)
            sampler, variance[chosen] = _adapt(sampler, values, chosen, start, int(counts[batch[0]]), purpose)
    return replace(tuned, sampler=sampler, variance=variance, residual=np.where(changed, variance, tuned.residual))


def repair(tuned: Tuned, values: Floats, tasks: Indices, refitted: Indices, purpose: Any) -> Tuned:
    """For `tasks` with rare, heavy weights: a better guide and proposal, or resampling if those have failed."""
    doubted = np.intersect1d(tasks, refitted)
    tuned = replace(tuned, sampler=tuned.sampler.changed(tasks, passes=tuned.sampler.passes[tasks] + 1))
    if tuned.sampler.modes.problem.has_particles and len(doubted):
        single = tuned.sampler.changed(doubted, strength=1.0, particles=1)
        doubted = doubted[_path_variance(single, values, doubted, purpose) > _GUIDE_IN_DOUBT]
    return improve(improve(tuned, values, doubted, purpose, True), values, np.setdiff1d(tasks, doubted), purpose)


def _path_variance(sampler: Sampler, values: Floats, tasks: Indices, purpose: Any) -> Floats:
    """The variance of the log weight over guided paths, typically, at effects drawn from the Laplace approximation."""
    modes, points, paths = sampler.modes, 8, 16
    normals = np.random.default_rng(0).standard_normal((points, modes.effects.shape[1]))
    effects = modes.frames[tasks, None, :, -1] + normals @ modes.factors[tasks].swapaxes(1, 2)
    given = np.repeat(effects.reshape(len(tasks) * points, -1), paths, axis=0)
    keys = modes.problem.keys(purpose, "guide")[tasks]
    draws = sampler.draw(
        values, tasks, keys, points * paths, points * paths, given=given, paired=False, keep=("controls",)
    )
    shape = (len(tasks), points, paths)
    return np.median(_spread(draws.log_weights.reshape(shape), draws.controls.reshape(shape)), axis=1)


def _spread(log_weights: Floats, controls: Floats) -> Floats:
    """Their variance along the last axis, from two quantiles. The tails of bridges are meant to weigh little."""
    tenth = round(0.1 * log_weights.shape[-1] + 0.1)
    with np.errstate(all="ignore"):
        ordered = np.sort([log_weights, log_weights - np.log(controls)])
        widths = np.fmin.reduce(ordered[..., -tenth] - ordered[..., tenth - 1])
    return np.where(np.isnan(widths), np.inf, (widths / 2.6) ** 2)


def _hold_contest(sampler: Sampler, values: Floats, tasks: Indices, purpose: Any) -> Sampler:
    """Runs each kind of filter repeatedly at the centre of the effects, and sizes the best."""
    problem, asked = sampler.modes.problem, sampler.modes.problem.options.particles
    strengths = np.array(_CONTESTANTS[problem.options.filter])
    if asked is not None and len(strengths) == 1:
        return sampler.changed(tasks, strength=strengths[0], particles=asked)
    particles = 128
    while len(tasks):
        runs = sampler.take(np.repeat(tasks, len(strengths)))
        entries = np.arange(len(runs.strength))
        runs = runs.changed(entries, strength=np.tile(strengths, len(tasks)), particles=particles)
        keys = problem.keys(purpose, "contest", particles)[runs.modes.tasks]
        given = np.repeat(runs.modes.frames[:, :, -1], _CONTEST_RUNS, axis=0)
        logs = runs.draw(values, entries, keys, 1, _CONTEST_RUNS, given=given).log_weights
        logs = logs.reshape(len(tasks), len(strengths), _CONTEST_RUNS)
        with np.errstate(invalid="ignore"):
            variance = np.nan_to_num(logs.var(axis=2, ddof=1), nan=1e30, posinf=1e30) + 1e-9
            # An unbiased filter that falls short of another has missed paths: its true variance is that much larger.
            level = normalised(logs)[0]
            shortfall = (level - np.sqrt(variance / _CONTEST_RUNS)).max(axis=1, keepdims=True) - level
            variance = variance + 2 * np.nan_to_num(np.maximum(shortfall - np.sqrt(variance / _CONTEST_RUNS), 0))
        # So few runs hide the heavy tail of a doubtful guide at full strength, so the tempered one is favoured.
        winner = (variance * np.where(strengths == 1, 4, np.where(strengths == 0, 1.5, 1))).argmin(axis=1)
        best = variance[np.arange(len(tasks)), winner]
        wanted = np.clip(
            np.ceil(particles * np.minimum(best, 1e3) / _FILTER_VARIANCE / 16) * 16, _LEAST_PARTICLES, _MOST_PARTICLES
        )
        dead = ~np.isfinite(logs).any(axis=(1, 2))
        sampler = sampler.changed(tasks, strength=strengths[winner], particles=asked or np.where(dead, 256, wanted))
        particles *= 8
        tasks = tasks[(best > 2) & (asked is None) & (particles <= np.where(dead, 2048, 8192))]
    return sampler


def _adapt(
    sampler: Sampler, values: Floats, tasks: Indices, mixtures: Mixtures, count: int, purpose: Any
) -> tuple[Sampler, Floats]:
    """Rounds of drawing and refitting, for tasks with equally many effects, and the variance in each one's last."""
    modes, d = sampler.modes, int(sampler.modes.problem.d[tasks[0]])
    single = sampler.particles[tasks[0]] == 1
    several = single and d <= _MOST_EFFECTS_FOR_A_MIXTURE
    fitted = as_proposals(explorers(mixtures) if several else mixtures, np.full(len(tasks), d))
    variance, active = np.zeros(len(tasks)), np.arange(len(tasks))
    for round_ in range(_ADAPTATIONS if single else _ADAPTATIONS // 2):
        chosen = tasks[active]
        trying = replace(sampler, proposals=fitted).changed(chosen, proposal=active)
        keys = modes.problem.keys(purpose, "adapt", round_)[chosen]
        draws = trying.draw(values, chosen, keys, 512 if single else SLOTS, count, keep=("effects",))
        log_weights = draws.log_weights.reshape(len(chosen), count)
        before, variance[active] = variance[active], normalised(log_weights)[1].var(axis=1)
        offsets = draws.effects.reshape(len(chosen), count, -1) - modes.frames[chosen, None, :, -1]
        points = (offsets @ modes.frames[chosen, :, :-1].swapaxes(1, 2))[:, :, :d]
        alive = np.isfinite(log_weights.max(axis=1))
        # A filter's own noise makes few draws too little to improve on a proposal that is already good.
        alive &= several | (variance[active] > 1.2)
        if alive.any():
            new = refit(points[alive], log_weights[alive], FITTED if several else 1, offsets.shape[2])
            for kept, array in zip(fitted, as_proposals(new, np.full(alive.sum(), d)), strict=True):
                kept[active[alive]] = array
        changing = (variance[active] > 0.8) & (np.abs(variance[active] - before) > 0.2 * before)
        active = active[alive & (changing | (several and round_ < 2))]
        if not len(active):
            break
    proposals = Proposals(*(np.concatenate(pair) for pair in zip(sampler.proposals, fitted, strict=True)))
    rows = len(sampler.proposals.slots) + np.arange(len(tasks))
    return replace(sampler, proposals=proposals).changed(tasks, proposal=rows), variance
