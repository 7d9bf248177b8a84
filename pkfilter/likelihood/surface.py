"""The log-likelihood as a deterministic function of the parameters, with common random numbers throughout.

Proposals and guides follow the parameters: each evaluation finds the modes again, and a nearby one starts from
those. The estimate is then smooth, and its differences have little Monte Carlo error. Where a
filter resamples, nearby values weigh the same surviving paths again, which gives the score by Fisher's identity.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pkfilter.data.binding import Indices
from pkfilter.filters.grid import Floats
from pkfilter.filters.records import LINEAGES, SLOTS
from pkfilter.kernels.random import SOBOL_POINTS
from pkfilter.likelihood.faults import LOST_LIMIT
from pkfilter.likelihood.following import follow
from pkfilter.likelihood.laplace import laplace_effects
from pkfilter.likelihood.modes import Modes
from pkfilter.likelihood.problem import Problem
from pkfilter.likelihood.sampling import Sampler, batches, capped, log_means
from pkfilter.likelihood.steps import choose_steps, refine
from pkfilter.likelihood.tuning import Tuned, plain_sampler, tune

PRECISION = 1e-8  # of a mode, as the gain that is left
FOR_SLOPES = 1e-4  # over a short way, one Gauss–Newton step is right to first order
_EVEN = 0.5  # a relative variance of the weights
_DRAWS_PER_VARIANCE = 400  # leaves the score an error of about 0.05 of its own spread
_SMALL_STUDY = 400_000  # lane-steps: a small study costs little, and its likelihood has long, flat ridges
_LARGE_STUDY = 1e7
_FEW_STEPS = 2000
_FILTERS_PER_VARIANCE = 128


@dataclass(frozen=True, eq=False)
class Point:
    """The surface at `values`. `subjects` has the log-likelihood of each informative subject."""

    values: Floats
    modes: Modes
    tasks: Floats
    subjects: Floats
    lineages: tuple[NDArray[np.int32], Indices] | None = None
    shifts: Floats | None = None  # what turns the log weight of a replayed lineage into that of its draw

    @property
    def total(self) -> float:
        """−inf where the model fails."""
        total = float(self.subjects.sum())
        return total if np.isfinite(total) else -np.inf


@dataclass(frozen=True, eq=False)
class Surface:
    """Each task takes `count` draws, in replicates of `size`."""

    tuned: Tuned
    size: Indices
    count: Indices
    purpose: Any

    @classmethod
    def rough_and_ready(cls, modes: Modes) -> "Surface":
        """Few draws from the Laplace approximation and the shared guide: enough to find the way from a poor start."""
        draws, nothing = np.full(len(modes.tasks), 32), np.zeros(len(modes.tasks))
        tuned = Tuned(replace(plain_sampler(modes), passes=0 * draws), nothing, nothing, modes.take(modes.tasks[:0]))
        return cls(tuned, draws, draws, "approach")

    @classmethod
    def plan(
        cls, problem: Problem, values: Floats, start: Modes | None = None, purpose: Any = "fit", effort: float = 1
    ) -> "Surface":
        """Steps, proposals and draws that suit `values`. Another `purpose` gives independent draws."""
        # A step error of δ in the total moves the estimates by about 3δ / √observations standard errors, and by no more
        # than δ. Finer steps are taken if cheap.
        bias = problem.target * max(2, 0.015 * problem.table.n_observations**0.5 / problem.default_target)
        modes, others = choose_steps(problem, values, bias, start)
        if modes.launcher.cost.sum() < _FEW_STEPS:
            finer = refine(modes, values, problem.target / 2)
            modes = finer if finer.launcher.cost.sum() < 1.5 * _FEW_STEPS else modes
        return cls.of(tune(modes, others, values, "plan", smooth=True), purpose, effort)

    @classmethod
    def of(cls, tuned: Tuned, purpose: Any, effort: float = 1) -> "Surface":
        problem, single = tuned.sampler.modes.problem, tuned.sampler.particles == 1
        options = problem.options
        effort *= np.clip((problem.default_target / problem.target) ** 2, 0.25, 64)
        cost, fewest = tuned.sampler.cost(), np.where(tuned.sampler.traces(), 64, 128)
        least = np.clip(_SMALL_STUDY / cost.sum(), fewest, 1024)
        filters = np.clip(_LARGE_STUDY / cost.sum(), 32, _FILTERS_PER_VARIANCE)
        wanted = np.where(single, np.clip(_DRAWS_PER_VARIANCE * tuned.residual, least, 4096), 0)
        wanted = np.maximum(wanted * min(1.0, _LARGE_STUDY / 2 / max(float(wanted @ cost), 1)), fewest)
        wanted = np.where(single, wanted, filters * np.clip(tuned.variance, 0.5, 4)) * effort
        wanted = np.full(len(wanted), options.draws) if options.draws else wanted
        size = np.clip(2 ** np.round(np.log2(wanted)), 32, 2 * SOBOL_POINTS).astype(np.int64)
        size = np.where(single, size, SLOTS)
        return cls(tuned, size, size * np.maximum(np.round(wanted / size), 1).astype(np.int64), purpose)

    @property
    def problem(self) -> Problem:
        return self.modes.problem

    @property
    def modes(self) -> Modes:
        return self.tuned.sampler.modes

    @property
    def is_smooth(self) -> bool:
        """Whether no filter resamples."""
        return bool((self.tuned.sampler.particles == 1).all())

    @property
    def work(self) -> float:
        """The lane-steps of one evaluation."""
        return float(self.count @ self.tuned.sampler.cost())

    def larger(self, factor: int) -> "Surface":
        """With `factor` times the draws, a power of two."""
        size = np.where(self.tuned.sampler.particles == 1, np.minimum(self.size * factor, 2 * SOBOL_POINTS), self.size)
        return replace(self, size=size, count=self.count * factor)

    @property
    def unguided_share(self) -> float:
        """The share of the tasks whose paths are too far from Gaussian for the guide."""
        return float((self.tuned.sampler.strength < 1).mean())

    @property
    def noise(self) -> float:
        """The standard deviation of the jumps that resampling puts in the total."""
        return float(np.sqrt((self.tuned.variance / self.count)[self.tuned.sampler.particles > 1].sum()))

    def at(self, values: Floats, start: Modes | None = None) -> Point:
        """The surface at `values`, with the modes searched from `start`.

        The mode of an irregular posterior may jump. It keeps the planned
        individual parameters instead, from which the one Gauss–Newton step of sampling follows `values` smoothly.
        """
        planned, irregular = self.modes, self.tuned.sampler.is_irregular
        moving, held = np.flatnonzero(~irregular), np.flatnonzero(irregular)
        if len(held):
            modes = planned.put(moving, (start or planned).take(moving).solve(values, PRECISION))
            modes = modes.put(held, follow(planned.take(held), planned.values, values, 0 * held))
        else:
            modes = (start or planned).solve(values, PRECISION)
        if len(failed := moving[~np.isfinite(modes.laplace[moving])]) and start is not None:
            modes = modes.put(failed, planned.take(failed).solve(values, PRECISION))
        return self.sample(values, modes)

    def sample(self, values: Floats, modes: Modes) -> Point:
        """The surface at `values`, whose `modes` are known."""
        sampler, tasks = replace(self.tuned.sampler, modes=modes), self.problem.tasks
        resampled = (sampler.particles > 1) & (self.problem.options.effects == "importance")
        logliks = np.empty(len(tasks))
        logliks[~resampled] = self._weigh(sampler, values[None], tasks[~resampled])[0]
        if not resampled.any():
            return Point(values, modes, logliks, self.problem.combine(values, logliks)[0])
        tasks, keys = tasks[resampled], self.problem.keys(self.purpose)[resampled]
        size, count = self.size[tasks], self.count[tasks]
        draws = sampler.draw(values, tasks, keys, size, count, keep=("lineages",))
        logliks[tasks] = np.where(draws.lost > LOST_LIMIT, np.nan, log_means(draws.log_weights, count))
        lineages = (draws.lineages, draws.lineage_starts)
        again = sampler.draw(values, tasks, keys, size, count, replay=lineages).log_weights
        with np.errstate(invalid="ignore"):
            shifts = np.nan_to_num(
                np.repeat(draws.log_weights, LINEAGES) - again, nan=-np.inf, posinf=-np.inf, neginf=-np.inf
            )
        return Point(values, modes, logliks, self.problem.combine(values, logliks)[0], lineages, shifts)

    def around(self, point: Point, values: Floats, precision: float = FOR_SLOPES) -> Floats:
        """[variant, subject]: the log-likelihoods at `values` [variant, parameter], each close to `point`."""
        sampler, tasks = replace(self.tuned.sampler, modes=point.modes), self.problem.tasks
        resampled = (sampler.particles > 1) & (point.lineages is not None)
        logliks = np.empty((len(values), len(tasks)))
        logliks[:, ~resampled] = self._weigh(sampler, values, tasks[~resampled], point.values, precision)
        if point.lineages is not None and point.shifts is not None:
            tasks, keys = tasks[resampled], self.problem.keys(self.purpose)[resampled]
            size, count, own = self.size[tasks], self.count[tasks], sampler.take(tasks)
            entries = np.arange(len(tasks))
            for row, variant in enumerate(values):
                moved = replace(own, modes=follow(own.modes, point.values, variant, 0 * entries))
                again = moved.draw(variant, entries, keys, size, count, replay=point.lineages).log_weights
                with np.errstate(invalid="ignore"):
                    weights = np.nan_to_num(again + point.shifts, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
                logliks[row, tasks] = log_means(weights, count * LINEAGES)
        return self.problem.combine(values, logliks)[0]

    def bends(self, point: Point, values: Floats) -> Floats:
        """Like `around`, for second differences.

        A record that resamples only because it is long takes these from its Laplace value, which has no noise.
        """
        sampler = self.tuned.sampler
        long = np.flatnonzero((sampler.particles > 1) & (sampler.strength == 1))
        if not len(long) or self.unguided_share:
            return self.around(point, values, 10 * PRECISION)
        rest = np.setdiff1d(self.problem.tasks, long)
        logliks = np.empty((len(values), len(point.tasks)))
        logliks[:, rest] = self._weigh(replace(sampler, modes=point.modes), values, rest, point.values, 10 * PRECISION)
        base = point.modes.take(long).solve(point.values, PRECISION / 100)
        for part in np.array_split(np.arange(len(values)), -(-len(values) // 16)):
            variants = base.take(np.tile(np.arange(len(long)), len(part)))
            found = variants.solve(values, PRECISION / 100, variant=np.repeat(part, len(long))).laplace
            logliks[np.ix_(part, long)] = point.tasks[long] + found.reshape(len(part), -1) - base.laplace
        return self.problem.combine(values, logliks)[0]

    def _weigh(
        self,
        sampler: Sampler,
        values: Floats,
        tasks: Indices,
        old: Floats | None = None,
        precision: float = FOR_SLOPES,
    ) -> Floats:
        """[variant, task], with no replay. With `old` values, the modes of irregular posteriors follow from there."""
        problem, keys = self.problem, self.problem.keys(self.purpose)
        entries, variant = np.tile(tasks, len(values)), np.repeat(np.arange(len(values)), len(tasks))
        logliks, by_laplace = np.empty(len(entries)), problem.options.effects == "laplace"
        size, count = self.size[entries], self.count[entries]
        if problem.is_exact:
            size, count = np.full(len(entries), 32), np.ones(len(entries), np.int64)
        irregular = sampler.is_irregular[entries]
        is_uneven = problem.has_particles or problem.has_kinks or self.tuned.variance.max() > _EVEN
        for part in batches(count + 8 * problem.d[entries] ** 2, irregular):
            follows = old is not None and irregular[part[0]]
            own, chosen, given = sampler, entries[part], None
            offsets = np.zeros(len(part))
            if by_laplace or follows:
                own, chosen = sampler.take(chosen), np.arange(len(part))
            if by_laplace:
                offsets, centres = laplace_effects(own.modes, values, variant[part])
                given = np.repeat(centres, count[part], axis=0)
            elif follows:
                own = replace(own, modes=follow(own.modes, old, values, variant[part]))
            draws = own.draw(
                values,
                chosen,
                keys[entries[part]],
                size[part],
                count[part],
                variant=variant[part],
                given=given,
                precision=None if irregular[part[0]] else precision,
            )
            means = (
                capped(draws.log_weights, count[part])[0] if is_uneven else log_means(draws.log_weights, count[part])
            )
            logliks[part] = np.where(draws.lost > LOST_LIMIT, np.nan, means + offsets)
        return logliks.reshape(len(values), len(tasks))
