"""Tests the guide, and where it fails finds the best particle filter: fully guided, tempered or bootstrap."""

from typing import Any

import numpy as np

from pkfilter.data.binding import Indices
from pkfilter.filters.grid import Floats
from pkfilter.likelihood.modes import Modes
from pkfilter.likelihood.sampling import Sampler, normalised

FILTER_VARIANCE = 0.3  # wanted for the log-likelihood of one draw's filter
_CONTESTANTS = {"auto": (1.0, 0.2, 0.0), "guided": (1.0, 0.2), "bootstrap": (0.0,)}
_CONTEST_RUNS = 12
_LEAST_PARTICLES, _MOST_PARTICLES = 32, 2**16


def path_variance(
    sampler: Sampler, values: Floats, tasks: Indices, purpose: Any, around: Modes | None = None
) -> Floats:
    """The variance of the log weight over guided paths, typically, at effects drawn from the Laplace approximation.

    That is the one at each task's best mode, unless `around` gives another for each.
    """
    modes, points, paths = sampler.modes, 8, 16
    effects = modes.scattered(points, tasks) if around is None else around.scattered(points)
    given = np.repeat(effects.reshape(len(tasks) * points, -1), paths, axis=0)
    keys = modes.problem.keys(purpose, "guide")[tasks]
    draws = sampler.draw(
        values, tasks, keys, points * paths, points * paths, given=given, paired=False, keep=("controls",)
    )
    shape = (len(tasks), points, paths)
    return np.median(log_spread(draws.log_weights.reshape(shape), draws.controls.reshape(shape)), axis=1)


def log_spread(log_weights: Floats, controls: Floats) -> Floats:
    """Their variance along the last axis, from two quantiles. The tails of bridges are meant to weigh little."""
    tenth = round(0.1 * log_weights.shape[-1] + 0.1)
    with np.errstate(all="ignore"):
        ordered = np.sort([log_weights, log_weights - np.log(controls)])
        widths = np.fmin.reduce(ordered[..., -tenth] - ordered[..., tenth - 1])
    return np.where(np.isnan(widths), np.inf, (widths / 2.6) ** 2)


def hold_contest(sampler: Sampler, values: Floats, tasks: Indices, purpose: Any, unguided: bool = False) -> Sampler:
    """Runs each kind of filter repeatedly at the centre of the effects, and sizes the best.

    With `unguided`, the bootstrap filter is the one entrant, unless the user has ruled it out.
    """
    problem, asked = sampler.modes.problem, sampler.modes.problem.options.particles
    strengths = np.array(_CONTESTANTS[problem.options.filter])[-1 if unguided else 0 :]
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
            np.ceil(particles * np.minimum(best, 1e3) / FILTER_VARIANCE / 16) * 16, _LEAST_PARTICLES, _MOST_PARTICLES
        )
        dead = ~np.isfinite(logs).any(axis=(1, 2))
        sampler = sampler.changed(tasks, strength=strengths[winner], particles=asked or np.where(dead, 256, wanted))
        particles *= 8
        tasks = tasks[(best > 2) & (asked is None) & (particles <= np.where(dead, 2048, 8192))]
    return sampler
