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
from pkfilter.likelihood.sampling import Sampler, batches, pareto_k
from pkfilter.likelihood.steps import choose_steps
from pkfilter.likelihood.tuning import Tuned, improve, tune
from pkfilter.progress import Progress

_BIAS_SHARE = 0.5  # of the Monte Carlo error, for the time steps
_AIM = 0.8  # of the variance allowed
_ROUNDS = 12
_MOST_WORK = 4e10  # lane-steps in one round, times the square of (default error / error asked for): minutes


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
    bias = _BIAS_SHARE * problem.target
    modes, others = choose_steps(problem, values, bias, start)
    tuned = tune(modes, others, values, purpose)
    if problem.options.dt is None and problem.compiled.layout.has_steps:
        tuned = check_steps(tuned, values, purpose, problem.target)
    return meet_target(tuned, values, problem.tasks, purpose, problem.target)


def meet_target(tuned: Tuned, values: Floats, tasks: Indices, purpose: Any, target: float) -> Estimate:
    """Samples `tasks` until their sum has the standard error `target`. Other tasks get a log-likelihood of 0."""
    problem = tuned.sampler.modes.problem
    options, n = problem.options, len(problem.tasks)
    offsets, centres = laplace_effects(tuned.sampler.modes, values) if options.effects == "laplace" else (0, None)
    tally, chosen = Tally.empty(n), np.isin(problem.tasks, tasks)
    tally.replicates[~chosen], tally.sums[~chosen] = 1, (1, 1, 0, 0, 1)
    exact = ((problem.d == 0) | (centres is not None)) & (not problem.has_particles)
    fixed = options.draws or (1 if options.particles and not options.mcse and not problem.d.any() else None)
    if fixed and fixed < 8 and not problem.d.any():
        tuned, fixed = _islands(tuned, fixed)
    # Antithetic Sobol points have a fraction of the variance of independent ones.
    variance = np.where(tuned.sampler.particles == 1, 0.3, 1.0) * np.maximum(tuned.variance, 0.01)
    shares = problem.combine(values, np.nan_to_num(tuned.sampler.modes.laplace, neginf=-1e30))[1]
    wanted = (
        _allocate(tuned.sampler, variance * shares**2 * chosen, target, 0 * tally.draws)
        if not fixed
        else np.full(n, fixed)
    )
    wanted, retuned = np.where(exact, 1, np.maximum(wanted, 1)) * chosen, np.zeros(n, np.int64)
    with Progress("likelihood", "draws") as progress:
        for round_ in range(_ROUNDS):
            _top_up(
                tuned.sampler, tally, values, wanted, (purpose, "draws", round_), centres, exact, bool(fixed), progress
            )
            shares = problem.combine(values, tally.loglik + offsets)[1]
            matters = np.isfinite(tally.shift) & ~exact & chosen
            variance = tally.variance * shares**2 * matters
            # One weight that holds much of the total, in a heavy tail, says that the proposal missed something.
            heavy = (tally.ess < 0.2 * tally.draws) & (tally.pareto_k > 0.7) | (tally.ess < 0.02 * tally.draws)
            heavy &= matters & (retuned < 2) & (shares > 1e-3) & (not fixed)
            if fixed or (variance.sum() <= target**2 and not heavy.any()):
                break
            per_draw = np.maximum(variance * tally.draws, 0.05 * (tally.draws / tally.ess - 1) * shares**2 * matters)
            wanted = _allocate(tuned.sampler, per_draw, target, tally.draws)
            for again in range(2):
                retune = np.flatnonzero(heavy & (retuned == again))
                tuned = improve(tuned, values, retune, (purpose, round_), resample=again > 0)
                tally.replicates[retune], wanted[retune] = 0, 1
            retuned += heavy
            if (wanted <= tally.draws).all():
                break
    return Estimate(tuned, tally, (tally.loglik + offsets) * chosen)


def _islands(tuned: Tuned, filters: int) -> tuple[Tuned, int]:
    """A few large filters as more, smaller ones, whose spread gives the Monte Carlo error."""
    particles = tuned.sampler.particles
    parts = int(np.clip(particles.min() // 256, 2, 8)) if filters == 1 else 1
    return replace(tuned, sampler=replace(tuned.sampler, particles=np.maximum(particles // parts, 1))), filters * parts


def _allocate(sampler: Sampler, per_draw: Floats, target: float, have: Indices) -> Indices:
    """The draws that bring Σ per_draw / draws to the target at least cost, given those that tasks already have."""
    cost = sampler.cost()
    free, ideal = per_draw > 0, np.zeros(len(have))
    for _ in range(4):
        room = _AIM * target**2 - (per_draw / np.maximum(have, 1))[~free].sum()
        ideal = np.sqrt(per_draw / cost) * np.sqrt(per_draw * cost)[free].sum() / max(room, 0.1 * target**2)
        free = free & (ideal > have)
    scale = max(1.0, len(have) / 25, (0.05 / target) ** 2)
    ideal *= min(1.0, _MOST_WORK * scale / max((ideal * cost).sum(), 1))
    return np.maximum(np.minimum(np.ceil(ideal), MAX_DRAWS), have).astype(np.int64)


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
    """Adds replicates to `tally`. A task that needs many more starts afresh, since larger ones are more efficient."""
    problem = sampler.modes.problem
    single = sampler.particles == 1
    # Few subjects need more replicates each, for the error of the total to be well estimated.
    least = 8 if len(problem.informative) > 3 else 16
    size = np.clip(2 ** np.floor(np.log2(np.maximum(wanted / least, 1))), 32, 2 * SOBOL_POINTS).astype(np.int64)
    size = np.where(single, size, np.where((problem.d > 0) & (centres is None), SLOTS, 1))
    fresh = (tally.replicates == 0) | (size > 2 * tally.size)
    tasks = np.flatnonzero(wanted > tally.draws)
    renewed = tasks[fresh[tasks]]
    tally.size[renewed], tally.replicates[renewed], tally.sums[renewed] = size[renewed], 0, 0
    floor = np.where(exact, 1, 2 if fixed else np.where(tally.size == SLOTS, least // 2, least))
    more = np.maximum(-(-wanted // tally.size), floor) - tally.replicates
    count, keys = (more * tally.size)[tasks], problem.keys(*purpose)
    progress.extend(int(count.sum()))
    for batch in batches(count, most=int(np.clip(2e8 / sampler.cost(tasks).mean(), 1, 2**21)) if len(tasks) else 1):
        part = tasks[batch]
        given = None if centres is None else np.repeat(centres[part], count[batch], axis=0)
        draws = sampler.draw(values, part, keys[part], tally.size[part], count[batch], given=given)
        _add(tally, part, more[part], draws.log_weights)
        tally.lost[part] = draws.lost
        progress.advance(int(count[batch].sum()))


def _add(tally: Tally, tasks: Indices, replicates: Indices, log_weights: Floats) -> None:
    size = tally.size[tasks]
    count = size * replicates
    first = np.cumsum(count) - count
    top = np.maximum.reduceat(log_weights, first)
    shift = np.where(tally.replicates[tasks] == 0, top, tally.shift[tasks])
    with np.errstate(all="ignore"):
        weights = np.exp(np.minimum(log_weights - np.repeat(shift, count), 300))
    if not np.isfinite(shift).all():
        weights[np.repeat(~np.isfinite(shift), count)] = 1.0
    sizes = np.repeat(size, replicates)
    means = np.add.reduceat(weights, np.cumsum(sizes) - sizes) / sizes
    logs = np.log(np.maximum(means, 1e-3 * np.repeat(np.add.reduceat(weights, first) / count, replicates) + 1e-300))
    tally.sums[tasks, :4] += np.add.reduceat(
        np.stack([means, means**2, logs, logs**2], axis=1), np.cumsum(replicates) - replicates
    )
    tally.sums[tasks, 4] += np.add.reduceat(weights**2, first)
    # The tail is judged on a run of draws whose length many tasks share.
    length = np.minimum(2 ** np.floor(np.log2(count)), 8192).astype(np.int64)
    for value in np.unique(length[count >= tally.draws[tasks]]):
        alike = (length == value) & (count >= tally.draws[tasks])
        tally.pareto_k[tasks[alike]] = pareto_k(weights[first[alike, None] + np.arange(value)])
    tally.shift[tasks] = shift
    tally.replicates[tasks] += replicates


def check_steps(tuned: Tuned, values: Floats, purpose: Any, target: float) -> Tuned:
    return tuned
