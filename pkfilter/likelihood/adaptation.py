"""Fits the proposals for the effects to the posteriors, by rounds of drawing."""

from dataclasses import replace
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
    laplace_mixtures,
    mode_mixtures,
    refit,
)
from pkfilter.likelihood.modes import Modes
from pkfilter.likelihood.recentring import recentred
from pkfilter.likelihood.sampling import Sampler, batches, normalised

_SETTLED = 0.7  # a relative variance of the weights above which a moved proposal becomes a mixture
_NOISY = 1.2  # one below which a filter's own noise makes its few draws too little to improve on a proposal
_ADAPTATIONS = 6
POLISH_DRAWS = 4096
_MOST_EFFECTS_FOR_A_MIXTURE = 8
_MOST_EFFECTS_FOR_A_QUADRATIC = 20


def fit_proposals(
    sampler: Sampler, others: Modes, values: Floats, tasks: Indices, purpose: Any, thorough: bool
) -> tuple[Sampler, Floats]:
    """The sampler with new proposals for `tasks`, and the relative variance of their weights.

    With `thorough` they become mixtures even if one normal law seems to do, as they do at kinks and second modes.
    """
    problem, variance = sampler.modes.problem, np.zeros(len(sampler.particles))
    counts = np.where(sampler.particles[tasks] > 1, 96, 1024) * (1 + problem.d[tasks] // 8)
    for batch in batches(counts * problem.d[tasks], counts, problem.d[tasks], most=2**19):
        chosen, count = tasks[batch], int(counts[batch[0]])
        start, uneven = mode_mixtures(sampler.modes, others, chosen), np.arange(len(chosen))
        if problem.has_particles:
            single = sampler.particles[chosen[0]] == 1
            main, variance[chosen] = _recentre(sampler, values, chosen, count // 4 if single else count, purpose)
            start.means[:] += main.means[:, :1]
            start.covariances[:, 0] = main.covariances[:, 0]
            sampler = _proposing(sampler, chosen, _proposals(start, sampler, chosen))
            irregular = np.isin(chosen, others.tasks) | thorough | problem.has_kinks
            uneven = np.flatnonzero(single & irregular | (variance[chosen] > (_SETTLED if single else 3 * _NOISY)))
        if len(rest := chosen[uneven]):
            sampler, variance[rest] = _adapt(sampler, values, rest, start.take(uneven), count, purpose)
    return sampler, variance[tasks]


def polish(sampler: Sampler, values: Floats, tasks: Indices, purpose: Any) -> Sampler:
    """Refits the proposals of `tasks` as mixtures, to so many draws that their far ridges show. For dear work."""
    d = sampler.modes.problem.d
    tasks = tasks[(sampler.particles[tasks] == 1) & (d[tasks] > 0) & (d[tasks] <= _MOST_EFFECTS_FOR_A_MIXTURE)]
    for batch in batches(POLISH_DRAWS * d[tasks], d[tasks], most=2**19):
        chosen = tasks[batch]
        current = Proposals(*(array[sampler.proposal[chosen]] for array in sampler.proposals))
        log_weights, _, points = _try(sampler, values, chosen, current, POLISH_DRAWS, (purpose, "polish"))
        if (alive := np.isfinite(log_weights.max(axis=1))).any():
            new = refit(points[alive], log_weights[alive], FITTED, sampler.modes.effects.shape[1])
            sampler = _proposing(sampler, chosen[alive], _proposals(new, sampler, chosen[alive]))
    return sampler


def _proposals(mixtures: Mixtures, sampler: Sampler, tasks: Indices) -> Proposals:
    return as_proposals(mixtures, sampler.modes.problem.d[tasks])


def _proposing(sampler: Sampler, tasks: Indices, new: Proposals) -> Sampler:
    """With one of the `new` proposals for each of `tasks`."""
    proposals = Proposals(*(np.concatenate(pair) for pair in zip(sampler.proposals, new, strict=True)))
    rows = len(sampler.proposals.slots) + np.arange(len(tasks))
    return replace(sampler, proposals=proposals).changed(tasks, proposal=rows)


def _try(
    sampler: Sampler, values: Floats, tasks: Indices, proposals: Proposals, count: int, purpose: Any
) -> tuple[Floats, Floats, Floats]:
    """[task, draw]: log weights, controls, and the effects in the coordinates of the Laplace approximation."""
    modes, size = sampler.modes, min(count, 512) if sampler.particles[tasks[0]] == 1 else SLOTS
    keys, d = modes.problem.keys(*purpose)[tasks], modes.problem.d[tasks[0]]
    draws = _proposing(sampler, tasks, proposals).draw(values, tasks, keys, size, count, keep=("effects", "controls"))
    offsets = draws.effects.reshape(len(tasks), count, -1) - modes.frames[tasks, None, :, -1]
    points = (offsets @ modes.frames[tasks, :, :-1].swapaxes(1, 2))[:, :, :d]
    return draws.log_weights.reshape(-1, count), draws.controls.reshape(-1, count), points


def _recentre(sampler: Sampler, values: Floats, tasks: Indices, count: int, purpose: Any) -> tuple[Mixtures, Floats]:
    """Like `_adapt`, with one normal law and few draws. Each task keeps the best that it tried."""
    d = int(sampler.modes.problem.d[tasks[0]])
    best = trying = laplace_mixtures(len(tasks), sampler.modes.effects.shape[1])
    variance, active = np.full(len(tasks), np.inf), np.arange(len(tasks))
    for round_ in range(_ADAPTATIONS if d <= _MOST_EFFECTS_FOR_A_QUADRATIC else 0):
        chosen, enough = tasks[active], _SETTLED * (round_ > 0) if sampler.particles[tasks[0]] == 1 else _NOISY
        proposals = _proposals(trying, sampler, chosen)
        log_weights, controls, points = _try(sampler, values, chosen, proposals, count, (purpose, "move", round_))
        new = normalised(log_weights)[1].var(axis=1)
        # Far off, one draw has all the weight wherever the proposal is, and the variance says nothing.
        better = (new < variance[active]) | (variance[active] > count / 20)
        for kept, tried in zip(best, trying, strict=True):
            kept[active[better]] = tried[better]
        going = better & (new > enough) & ((new < 0.7 * variance[active]) | (new > count / 20))
        variance[active[better]] = new[better]
        going &= np.isfinite(log_weights.max(axis=1))
        if not going.any():
            break
        trying = recentred(trying.take(going), points[going], log_weights[going], controls[going])
        active = active[going]
    return best, variance


def _adapt(
    sampler: Sampler, values: Floats, tasks: Indices, mixtures: Mixtures, count: int, purpose: Any
) -> tuple[Sampler, Floats]:
    """Rounds of drawing and refitting, for tasks with equally many effects, and the variance in each one's last."""
    single = sampler.particles[tasks[0]] == 1
    several = single and sampler.modes.problem.d[tasks[0]] <= _MOST_EFFECTS_FOR_A_MIXTURE
    fitted = _proposals(explorers(mixtures) if several else mixtures, sampler, tasks)
    variance, active = np.zeros(len(tasks)), np.arange(len(tasks))
    for round_ in range(_ADAPTATIONS if single else _ADAPTATIONS // 2):
        trying = Proposals(*(array[active] for array in fitted))
        log_weights, _, points = _try(sampler, values, tasks[active], trying, count, (purpose, "adapt", round_))
        before, variance[active] = variance[active], normalised(log_weights)[1].var(axis=1)
        alive = np.isfinite(log_weights.max(axis=1))
        alive &= several | (variance[active] > _NOISY)
        if alive.any():
            new = refit(points[alive], log_weights[alive], FITTED if several else 1, mixtures.means.shape[2])
            for kept, array in zip(fitted, _proposals(new, sampler, tasks[active[alive]]), strict=True):
                kept[active[alive]] = array
        changing = (variance[active] > 0.8) & (np.abs(variance[active] - before) > 0.2 * before)
        active = active[alive & (changing | (several and round_ < 2))]
        if not len(active):
            break
    return _proposing(sampler, tasks, fitted), variance
