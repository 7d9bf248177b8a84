"""Spends draws on the tasks that need them until the total has the Monte Carlo error asked for."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pkfilter.blas import one_blas_thread
from pkfilter.data.binding import Indices
from pkfilter.filters.grid import Floats
from pkfilter.filters.records import SLOTS
from pkfilter.likelihood.adaptation import POLISH_DRAWS, polish
from pkfilter.likelihood.allocation import (
    LEAST_DRAWS,
    affordable,
    allocate,
    evenness,
    first_draws,
    forecast,
    least_replicates,
    replicate_sizes,
)
from pkfilter.likelihood.laplace import laplace_effects
from pkfilter.likelihood.modes import Modes
from pkfilter.likelihood.problem import Problem
from pkfilter.likelihood.sampling import Sampler, batches
from pkfilter.likelihood.steps import choose_steps
from pkfilter.likelihood.tally import Tally
from pkfilter.likelihood.tuning import Tuned, repair, tune
from pkfilter.progress import Progress

_BIAS_SHARE = 0.8  # of the Monte Carlo error, for the time steps before their error is taken out
_FIRST_AIM, _AIM = 0.6, 0.8  # of the variance allowed, from the pilot and from a full round
_FAR_SHORT = 2.0  # times the variance allowed
_ROUNDS = 12
_DEAR = 1e8  # lane-steps


@dataclass(frozen=True, eq=False)
class Estimate:
    """By task."""

    tuned: Tuned
    tally: Tally
    loglik: Floats

    @property
    def variance(self) -> Floats:
        return self.tally.variance


@one_blas_thread()
def estimate(problem: Problem, values: Floats, purpose: Any, start: Modes | None = None) -> Estimate:
    """The likelihood of every task, from draws that nothing else has used."""
    modes, others = choose_steps(problem, values, _BIAS_SHARE * problem.target, start, corrected=True)
    return meet_target(tune(modes, others, values, purpose), values, purpose, problem.target)


def meet_target(tuned: Tuned, values: Floats, purpose: Any, target: float) -> Estimate:
    """Samples until the total has the standard error `target`.

    Giving more draws to a task because its own weights look uneven would dilute its high values and keep its low ones.
    So the pilot shares out the draws, a first round that falls far short is dropped, and later ones add to all alike.
    """
    problem = tuned.sampler.modes.problem
    options, n, goal = problem.options, len(problem.tasks), target**2
    offsets, centres = laplace_effects(tuned.sampler.modes, values) if options.effects == "laplace" else (0, None)
    exact = ((problem.d == 0) | (centres is not None)) & (not problem.has_particles)
    fixed = options.draws or (1 if options.particles and not options.mcse and not problem.d.any() else None)
    if fixed == 1 and not problem.d.any():
        tuned, fixed = _islands(tuned)
    shares = np.maximum(problem.combine(values, tuned.sampler.modes.laplace)[1], 0.01)
    if not fixed and centres is None:
        dear = allocate(tuned.sampler, forecast(tuned) * shares**2, _FIRST_AIM * goal) > POLISH_DRAWS / 2
        tuned = replace(
            tuned, sampler=polish(tuned.sampler, values, np.flatnonzero(dear & (tuned.variance > 1)), purpose)
        )
    planned = fixed or first_draws(tuned.sampler, forecast(tuned) * shares**2, _FIRST_AIM * goal)
    wanted, repairs = np.where(exact, 1, planned), np.zeros(n, np.int64)
    with Progress("likelihood", "draws") as progress:
        tally = Tally.empty(n)
        for round_ in range(_ROUNDS):
            _top_up(tuned.sampler, tally, values, wanted, (purpose, round_), centres, exact, bool(fixed), progress)
            shares = problem.combine(values, tally.loglik + offsets)[1] * (np.isfinite(tally.shift) & ~exact)
            own = tally.variance * shares**2 / goal
            # One weight that holds much of the total, in a heavy tail, says that the proposal missed something.
            heavy = (tally.ess < 0.1 * tally.draws) & (tally.pareto_k > 0.7) | (tally.ess < 0.02 * tally.draws)
            heavy &= (repairs < 2) & (shares > 1e-3)
            if fixed or round_ == _ROUNDS - 1 or (own.sum() <= 1 and not heavy.any()):
                break
            uneven = tally.draws / tally.ess
            tuned = repair(tuned, values, np.flatnonzero(heavy), np.flatnonzero(repairs), uneven, (purpose, round_))
            repairs += heavy
            afresh = heavy | (shares > 0) & (round_ == 0 and own.sum() > _FAR_SHORT)
            if afresh.any():
                guess = forecast(tuned)
                seen = tally.variance * tally.draws / evenness(tuned.sampler, tally.size)
                per_draw = 0.6 * np.where(heavy, 2 * guess, seen) + 0.4 * guess
                planned = allocate(tuned.sampler, per_draw * shares**2, _AIM * goal)
                # Dear work is done in stages, since a forecast from so few draws may be three times too high.
                staged = planned // 3 + 1 if planned @ tuned.sampler.cost() > _DEAR and not heavy.any() else planned
                wanted = np.where(afresh, staged, tally.draws)
                tally.replicates[afresh] = 0
            else:
                # The exception is one task among many that alone holds much of the variance.
                boost = np.clip(own / max(0.05, 20 / n), 1, 8)
                factor = np.clip((own / boost).sum() / _AIM, 1, 3)
                wanted = affordable(tuned.sampler, tally.draws * np.where(shares > 0, boost * factor, 1.0))
                if (wanted <= tally.draws).all():
                    break
    return Estimate(tuned, tally, tally.loglik + offsets - tuned.sampler.modes.step_errors)


def _islands(tuned: Tuned) -> tuple[Tuned, int]:
    """One large filter as several smaller ones, whose spread gives the Monte Carlo error."""
    particles = tuned.sampler.particles
    parts = int(np.clip(particles.min() // 256, 2, 8))
    return replace(tuned, sampler=replace(tuned.sampler, particles=np.maximum(particles // parts, 1))), parts


def _top_up(
    sampler: Sampler,
    tally: Tally,
    values: Floats,
    wanted: Indices,
    purpose: Any,
    centres: Floats | None,
    exact: np.ndarray,
    fixed: bool,
    progress: Progress,
) -> None:
    """Adds replicates to `tally` until each task has the draws wanted. One with none yet may take a new size."""
    problem = sampler.modes.problem
    single = sampler.particles == 1
    least = least_replicates(problem)
    wanted = wanted if fixed else np.where(single & ~exact, np.maximum(wanted, LEAST_DRAWS), wanted)
    size = replicate_sizes(sampler, wanted, (problem.d > 0) & (centres is None))
    tasks = np.flatnonzero(wanted > tally.draws)
    renewed = tasks[tally.replicates[tasks] == 0]
    tally.size[renewed], tally.replicates[renewed], tally.sums[renewed] = size[renewed], 0, 0
    floor = np.where(
        exact, 1, 2 if fixed else np.where(tally.size == SLOTS, max(least // 2, 4), np.maximum(least, 8 * ~single))
    )
    more = np.maximum(-(-wanted // tally.size), floor) - tally.replicates
    count, keys = (more * tally.size)[tasks], problem.keys(*purpose)
    progress.extend(int(count.sum()))
    for batch in batches(count, most=int(np.clip(2e8 / sampler.cost(tasks).mean(), 1, 2**21)) if len(tasks) else 1):
        part = tasks[batch]
        given = None if centres is None else np.repeat(centres[part], count[batch], axis=0)
        draws = sampler.draw(values, part, keys[part], tally.size[part], count[batch], given=given, keep=("controls",))
        tally.add(part, more[part], draws)
        tally.lost[part] = draws.lost
        progress.advance(int(count[batch].sum()))
