"""Spends draws on the tasks that need them until the total has the Monte Carlo error asked for."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pkfilter.data.binding import Indices
from pkfilter.filters.grid import Floats
from pkfilter.filters.records import SLOTS
from pkfilter.kernels.random import SOBOL_POINTS
from pkfilter.likelihood.laplace import laplace_effects
from pkfilter.likelihood.modes import Modes
from pkfilter.likelihood.problem import MAX_DRAWS, Problem
from pkfilter.likelihood.sampling import Draws, Sampler, batches, pareto_k
from pkfilter.likelihood.steps import choose_steps
from pkfilter.likelihood.tuning import Tuned, repair, tune
from pkfilter.progress import Progress

_BIAS_SHARE = 0.8  # of the Monte Carlo error, for the time steps before their error is taken out
_FIRST_AIM, _AIM = 0.6, 0.8  # of the variance allowed, from the pilot and from a full round
_FAR_SHORT = 2.0  # times the variance allowed
_LEAST_SIZE, _LEAST_DRAWS = 32, 256
_ROUNDS = 12
_DEAR = 1e8  # lane-steps
_MOST_WORK = 4e10  # lane-steps, some minutes' worth, for 25 subjects at the default error; in proportion beyond


@dataclass(frozen=True, eq=False)
class Tally:
    """By task, sums over independent replicates. Weights are relative to exp(`shift`)."""

    size: Indices  # draws in a replicate
    replicates: Indices
    shift: Floats
    sums: Floats  # [task, (means, squared means, logs of means, their squares, squared weights)]
    pareto_k: Floats
    lost: Floats

    @classmethod
    def empty(cls, n: int) -> "Tally":
        return cls(np.ones(n, np.int64), np.zeros(n, np.int64), np.zeros(n), np.zeros((n, 5)), np.zeros(n), np.zeros(n))

    @property
    def draws(self) -> Indices:
        return self.size * self.replicates

    @property
    def ess(self) -> Floats:
        return (self.sums[:, 0] * self.size) ** 2 / self.sums[:, 4]

    @property
    def variance(self) -> Floats:
        """Of the log of the mean. The spread of the replicates' logs takes over where a few replicates dominate."""
        n, (first, second, logs, squares, _) = self.replicates, self.sums.T
        spread = np.maximum(second * n / first**2 - 1, (squares - logs**2 / n) / n)
        return np.maximum(spread, 0) / np.maximum(n - 1, 1)

    @property
    def loglik(self) -> Floats:
        """The log of the mean weight, with the second-order correction for the bias of that log."""
        return self.shift + np.log(self.sums[:, 0] / self.replicates) + np.minimum(self.variance, 1) / 2


@dataclass(frozen=True, eq=False)
class Estimate:
    """By task."""

    tuned: Tuned
    tally: Tally
    loglik: Floats

    @property
    def variance(self) -> Floats:
        return self.tally.variance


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
    planned = fixed or _first_draws(tuned.sampler, _forecast(tuned) * shares**2, _FIRST_AIM * goal)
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
            tuned = repair(tuned, values, np.flatnonzero(heavy), np.flatnonzero(repairs), (purpose, round_))
            repairs += heavy
            afresh = heavy | (shares > 0) & (round_ == 0 and own.sum() > _FAR_SHORT)
            if afresh.any():
                guess = _forecast(tuned)
                seen = tally.variance * tally.draws / _evenness(tuned.sampler, tally.size)
                per_draw = 0.6 * np.where(heavy, 2 * guess, seen) + 0.4 * guess
                planned = _allocate(tuned.sampler, per_draw * shares**2, _AIM * goal)
                # Dear work is done in stages, since a forecast from so few draws may be three times too high.
                staged = planned // 3 + 1 if planned @ tuned.sampler.cost() > _DEAR and not heavy.any() else planned
                wanted = np.where(afresh, staged, tally.draws)
                tally.replicates[afresh] = 0
            else:
                # The exception is one task among many that alone holds much of the variance.
                boost = np.clip(own / max(0.05, 20 / n), 1, 8)
                factor = np.clip((own / boost).sum() / _AIM, 1, 3)
                wanted = _affordable(tuned.sampler, tally.draws * np.where(shares > 0, boost * factor, 1.0))
                if (wanted <= tally.draws).all():
                    break
    return Estimate(tuned, tally, tally.loglik + offsets - tuned.sampler.modes.step_errors)


def _islands(tuned: Tuned) -> tuple[Tuned, int]:
    """One large filter as several smaller ones, whose spread gives the Monte Carlo error."""
    particles = tuned.sampler.particles
    parts = int(np.clip(particles.min() // 256, 2, 8))
    return replace(tuned, sampler=replace(tuned.sampler, particles=np.maximum(particles // parts, 1))), parts


def _forecast(tuned: Tuned) -> Floats:
    """Draws × variance in the smallest replicates. Antithetic Sobol points have a fraction of independent ones'."""
    return np.where(tuned.sampler.particles == 1, 0.25, 1.0) * tuned.residual


def _evenness(sampler: Sampler, size: Any) -> Floats:
    """The further factor on that in replicates of `size`: typical of smooth weights."""
    return np.where(sampler.particles == 1, np.clip(size / _LEAST_SIZE, 1, 32) ** -0.25, 1.0)


def _least_replicates(problem: Problem) -> int:
    """Few subjects need more each, for the error of the total to be well estimated."""
    return 4 if len(problem.informative) >= 8 else 8 if len(problem.informative) >= 4 else 16


def _allocate(sampler: Sampler, per_draw: Floats, variance: float) -> Indices:
    """The draws that give the total `variance` at least cost."""
    cost, evenness = sampler.cost(), np.ones(len(per_draw))
    for _ in range(2):
        draws = np.sqrt(evenness * per_draw / cost) * np.sqrt(evenness * per_draw * cost).sum() / variance
        evenness = _evenness(sampler, draws / _least_replicates(sampler.modes.problem) / 1.5)
    return _affordable(sampler, draws)


def _first_draws(sampler: Sampler, per_draw: Floats, variance: float) -> Indices:
    """The draws planned from the pilot, if they are few. Else a small round first measures the need."""
    draws = _allocate(sampler, per_draw, variance)
    return draws if (draws * sampler.particles).mean() <= 16 * _LEAST_DRAWS else np.ones_like(draws)


def _affordable(sampler: Sampler, draws: Any) -> Indices:
    problem = sampler.modes.problem
    budget = _MOST_WORK * max(1.0, len(draws) / 25) * max(1.0, (problem.default_target / problem.target) ** 2)
    return np.clip(np.ceil(draws * min(1.0, budget / max(float(draws @ sampler.cost()), 1))), 1, MAX_DRAWS).astype(
        np.int64
    )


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
    least = _least_replicates(problem)
    wanted = wanted if fixed else np.where(single & ~exact, np.maximum(wanted, _LEAST_DRAWS), wanted)
    size = np.clip(2 ** np.floor(np.log2(np.maximum(wanted / least, 1))), _LEAST_SIZE, 2 * SOBOL_POINTS).astype(
        np.int64
    )
    size = np.where(single, size, np.where((problem.d > 0) & (centres is None), SLOTS, 1))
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
        _add(tally, part, more[part], draws)
        tally.lost[part] = draws.lost
        progress.advance(int(count[batch].sum()))


def _add(tally: Tally, tasks: Indices, replicates: Indices, draws: Draws) -> None:
    size, log_weights = tally.size[tasks], draws.log_weights
    count = size * replicates
    first = np.cumsum(count) - count
    top = np.maximum.reduceat(log_weights, first)
    shift = np.where(tally.replicates[tasks] == 0, top, tally.shift[tasks])
    with np.errstate(all="ignore"):
        weights = np.exp(np.minimum(log_weights - np.repeat(shift, count), 300))
    if not np.isfinite(shift).all():
        weights[np.repeat(~np.isfinite(shift), count)] = 1.0
    controls = np.where(np.repeat(np.isfinite(shift), count) & np.isfinite(draws.controls), draws.controls, 1.0)
    sizes = np.repeat(size, replicates)
    means, controls = (np.add.reduceat(x, np.cumsum(sizes) - sizes) / sizes for x in (weights, controls))
    # The defensive draws make even a perfect proposal's weights uneven. The controls share that error, and remove it.
    first_replicate = np.cumsum(replicates) - replicates
    level = np.repeat(np.add.reduceat(means, first_replicate) / np.add.reduceat(controls, first_replicate), replicates)
    means -= level * (controls - 1)
    logs = np.log(np.maximum(means, 1e-3 * level + 1e-300))
    tally.sums[tasks, :4] += np.add.reduceat(np.stack([means, means**2, logs, logs**2], axis=1), first_replicate)
    tally.sums[tasks, 4] += np.add.reduceat(weights**2, first)
    # The tail is judged on a run of draws whose length many tasks share.
    length = np.minimum(2 ** np.floor(np.log2(count)), 8192).astype(np.int64)
    for value in np.unique(length[count >= tally.draws[tasks]]):
        alike = (length == value) & (count >= tally.draws[tasks])
        tally.pareto_k[tasks[alike]] = pareto_k(weights[first[alike, None] + np.arange(value)])
    tally.shift[tasks] = shift
    tally.replicates[tasks] += replicates
