"""Each task's most likely effects and path, with the Laplace approximation there."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pkfilter.data.binding import Indices
from pkfilter.data.timeline import ragged_range
from pkfilter.filters.grid import Floats, Grid
from pkfilter.filters.launch import NO_OUTPUT, Launcher
from pkfilter.filters.paths import Paths, as_paths, value_rows
from pkfilter.filters.records import LAPLACE, Anchors
from pkfilter.likelihood.problem import Problem

ITERATIONS = 60
_START_DISTANCE = 2.5  # of other starting points, in prior standard deviations
_STARTED_EFFECTS = 10
_PROBED_TASKS = 2
_RANDOM_STARTS = 24
_FAR_WORSE = 8.0  # than the median subject, in log-likelihood for each root of the observations
_HEADING_BACK = 0.5  # a gain left at which a search shows whether it leads to the known mode


@dataclass(frozen=True, eq=False)
class Modes:
    """Entry i is for `tasks[i]`. Its noise is the rows `starts[i]:starts[i + 1]` of `paths`."""

    problem: Problem
    launcher: Launcher
    tasks: Indices
    effects: Floats  # [entry, effect], as standard normal numbers
    paths: Floats
    frames: Floats  # see Anchors
    laplace: Floats
    terms: Floats  # by row of `paths`, the kick's share of the log determinant
    values: Floats | None = None  # the parameter values that they were found at
    step_errors: Floats | float = 0.0  # by task, the Laplace value less its limit for short steps, where that is known

    @property
    def grid(self) -> Grid:
        return self.launcher.grid

    @cached_property
    def subjects(self) -> Indices:
        return self.problem.subject[self.tasks]

    @cached_property
    def starts(self) -> Indices:
        return np.concatenate([[0], np.cumsum(self.grid.n_steps[self.subjects] * self.problem.has_particles)])

    @cached_property
    def operations(self) -> Indices:
        """The operations of every entry, joined."""
        offsets = self.grid.timeline.offsets
        lengths = np.diff(offsets)[self.subjects]
        return np.repeat(offsets[self.subjects], lengths) + ragged_range(lengths)

    @cached_property
    def factors(self) -> Floats:
        """R⁻¹, which turns standard normal numbers into deviations from the centre."""
        return np.asarray(np.linalg.inv(self.frames[:, :, :-1]), np.float64)

    @cached_property
    def anchors(self) -> Anchors:
        """For sampling. Differences as wide as the posterior smooth over kinks, such as a lag that passes a sample."""
        widths = 0.5 * np.sqrt((self.factors**2).sum(axis=2))
        return Anchors(self.effects, widths, self.paths, self.frames, self.terms)

    def scattered(self, count: int, entries: Any = slice(None)) -> Floats:
        """[entry, point, effect]: draws from the Laplace approximation, from the same normal numbers for each."""
        normals = np.random.default_rng(0).standard_normal((count, self.effects.shape[1]))
        return self.frames[entries, None, :, -1] + normals @ self.factors[entries].swapaxes(1, 2)

    def _rows(self, entries: Indices) -> Indices:
        lengths = np.diff(self.starts)[entries]
        return np.repeat(self.starts[entries], lengths) + ragged_range(lengths)

    def take(self, entries: Indices) -> "Modes":
        rows = self._rows(entries)
        by_entry = {name: getattr(self, name)[entries] for name in ("tasks", "effects", "frames", "laplace")}
        return replace(self, **by_entry, paths=self.paths[rows], terms=self.terms[rows])

    def put(self, entries: Indices, other: "Modes") -> "Modes":
        """With the `entries` replaced by those of `other`, which has the same grid."""
        changed, rows = {}, self._rows(entries)
        for name in ("effects", "frames", "laplace", "paths", "terms"):
            changed[name] = getattr(self, name).copy()
            changed[name][rows if name in ("paths", "terms") else entries] = getattr(other, name)
        return replace(self, **changed)

    def solve(
        self,
        values: Floats,
        precision: float,
        iterations: int = ITERATIONS,
        variant: Indices | int = 0,
        held: bool = False,
    ) -> "Modes":
        """The modes at `values[variant]`, searched from these until a step would gain less than `precision`.

        With `held`, the effects stay where they are.
        """
        problem, (n, d) = self.problem, self.effects.shape
        frames = np.zeros((n, d, d + 1))
        frames[:] = np.eye(d, d + 1)
        effects, paths, terms = self.effects.copy(), self.paths.copy(), np.zeros(len(self.paths))
        jobs = self.launcher.jobs(
            self.subjects,
            values=variant * problem.n_groups + problem.group[self.tasks],
            anchor=np.arange(n),
            path=self.starts[:-1],
            terms=self.starts[:-1],
            iterations=iterations,
            precision=precision,
            held=held,
        )
        summaries = self.launcher.run(
            jobs, value_rows(problem.spec, values), Anchors(effects, effects, paths, frames, terms)
        )
        return replace(
            self, effects=effects, paths=paths, frames=frames, laplace=summaries[:, LAPLACE], terms=terms, values=values
        )

    def likeliest_paths(self, values: Floats) -> Paths:
        """Each entry's path at its mode, recorded at the observations."""
        problem, rows = self.problem, value_rows(self.problem.spec, values)
        counts, groups = self.grid.timeline.n_records[self.subjects], problem.group[self.tasks]
        records = np.empty((counts.sum(), problem.compiled.layout.n_moments + 2))
        jobs = self.launcher.jobs(
            self.subjects,
            values=groups,
            anchor=np.arange(len(counts)),
            path=self.starts[:-1],
            records=np.cumsum(counts) - counts,
        )
        self.launcher.run(jobs, rows, Anchors(*map(np.copy, self.anchors)), out=NO_OUTPUT._replace(records=records))
        return as_paths(self.launcher, self.subjects, records, self.effects, rows[groups])

    def on(self, grid: Grid) -> "Modes":
        """The same effects and Brownian paths on another grid, as a place to search from."""
        moved = start_modes(self.problem, grid, self.tasks)
        if len(self.paths) and grid.timeline is self.grid.timeline:
            old, new = self.grid.boundaries(self.operations), grid.boundaries(self.operations)
            for j, noise in enumerate(np.nan_to_num(self.paths.T, posinf=0, neginf=0)):
                brownian = np.concatenate([[0], np.cumsum(noise * np.sqrt(np.diff(old)))])
                moved.paths[:, j] = np.diff(np.interp(new, old, brownian)) / np.sqrt(np.diff(new))
        return replace(moved, effects=self.effects, frames=self.frames, laplace=self.laplace)


def start_modes(problem: Problem, grid: Grid, tasks: Indices) -> Modes:
    """No effects and no noise."""
    d, kicks = int(problem.d.max()), grid.n_steps[problem.subject[tasks]].sum() * problem.has_particles
    paths = np.zeros((kicks, problem.compiled.layout.n_noises))
    frames = np.tile(np.eye(d, d + 1), (len(tasks), 1, 1))
    effects, laplace = np.zeros((len(tasks), d)), np.zeros(len(tasks))
    return Modes(problem, problem.launcher(grid), tasks, effects, paths, frames, laplace, np.zeros(kicks))


def search_widely(modes: Modes, values: Floats, precision: float = 1e-2) -> tuple[Modes, Modes]:
    """Searches again from points along each axis. Returns each task's best mode, and its other modes that matter.

    Tasks with no mode yet are searched, and those that fit worst. If a second mode turns up, as when absorption and
    elimination can swap, all are. So they are where heavy tails or kinks make modes likely, or a search is cheap.
    """
    problem = modes.problem
    modes, tasks = _rescued(modes, values, precision), np.flatnonzero(problem.d)
    if not len(tasks):
        return modes, modes.take(tasks)
    is_plain = not (problem.spec.degrees_of_freedom or problem.has_kinks)
    if is_plain and problem.has_particles and len(tasks) > _PROBED_TASKS:
        pushed = np.diff(np.concatenate([[0], np.cumsum(np.nan_to_num(modes.paths**2).sum(axis=1))])[modes.starts])
        expected = problem.d + problem.has_particles * problem.timeline.n_observations[problem.subject]
        oddness = ((modes.effects**2).sum(axis=1) + pushed - expected) / np.sqrt(2 * np.maximum(expected, 1))
        oddness = np.where(np.isfinite(modes.laplace), oddness, np.inf)[tasks]
        odd = oddness > 4
        odd[np.argsort(-oddness)[:_PROBED_TASKS]] = True
        best, others, found = _search(modes, values, tasks[odd], precision)
        if not found or odd.all():
            return best, others
    return _search(modes, values, tasks, precision)[:2]


def _rescued(modes: Modes, values: Floats, precision: float) -> Modes:
    """Searches from random paths too, for the tasks that fit far worse than the rest. Their paths may be trapped."""
    problem = modes.problem
    counts = problem.timeline.n_observations[problem.subject]
    best = np.repeat(modes.laplace.reshape(-1, problem.n_groups).max(axis=1), problem.n_groups)
    with np.errstate(invalid="ignore"):
        tasks = np.flatnonzero(np.median(best / counts) * counts - best > _FAR_WORSE * np.sqrt(counts))
    if not len(tasks) or not problem.has_particles:
        return modes
    trials = start_modes(problem, modes.grid, np.repeat(tasks, _RANDOM_STARTS))
    # Every task gets the same numbers, so that the order of the subjects changes nothing.
    kicks = np.diff(trials.starts)
    noise = np.random.default_rng(0).standard_normal((kicks.max(), _RANDOM_STARTS, trials.paths.shape[1]))
    trials.paths[:] = 1.5 * noise[ragged_range(kicks), np.repeat(np.arange(len(kicks)) % _RANDOM_STARTS, kicks)]
    trials = trials.solve(values, precision)
    winners = trials.laplace.reshape(len(tasks), -1).argmax(axis=1) + _RANDOM_STARTS * np.arange(len(tasks))
    better = trials.laplace[winners] > modes.laplace[tasks] + 1
    return modes.put(tasks[better], trials.take(winners[better]))


def _search(modes: Modes, values: Floats, tasks: Indices, precision: float) -> tuple[Modes, Modes, bool]:
    counts = 2 * np.minimum(modes.problem.d[tasks], _STARTED_EFFECTS)
    owner, start = np.repeat(tasks, counts), ragged_range(counts)
    trials = start_modes(modes.problem, modes.grid, owner)
    trials.effects[np.arange(len(owner)), start // 2] = _START_DISTANCE * (1 - 2 * (start % 2))

    def apart(first: Modes, entries: Indices, points: Floats) -> np.ndarray:
        frames = first.frames[entries]
        return (np.einsum("tij,tj->ti", frames[:, :, :-1], points - frames[:, :, -1]) ** 2).sum(axis=1) > 6

    for wanted in (_HEADING_BACK, precision):
        trials = trials.solve(values, wanted)
        elsewhere = apart(modes, trials.tasks, trials.frames[:, :, -1]) | ~np.isfinite(modes.laplace[trials.tasks])
        if not (alive := np.isfinite(trials.laplace) & elsewhere).any():
            return modes, modes.take(tasks[:0]), False
        trials = trials.take(np.flatnonzero(alive))
    # Pool the old modes with the new, and let each task keep the distinct ones in order of mass.
    concerned = np.unique(trials.tasks)
    old, new = modes.take(concerned), trials
    names = ("tasks", "effects", "paths", "frames", "laplace", "terms")
    joined: dict[str, Any] = {name: np.concatenate([getattr(old, name), getattr(new, name)]) for name in names}
    pool = replace(old, **joined)
    pool = pool.take(np.lexsort((-pool.laplace, pool.tasks)))
    leaders = np.searchsorted(pool.tasks, concerned)
    open_ = pool.laplace > pool.laplace[leaders][np.searchsorted(concerned, pool.tasks)] - 12
    kept: list[Indices] = []
    while open_.any() and len(kept) < 4:
        entries = np.flatnonzero(open_)
        owners, first = np.unique(pool.tasks[entries], return_index=True)
        kept.append(entries[first])
        rival = entries[first][np.searchsorted(owners, pool.tasks[entries])]
        open_[entries] = apart(pool, rival, pool.frames[entries, :, -1])
    others = pool.take(np.sort(np.concatenate([tasks[:0], *kept[1:]])))
    return modes.put(concerned, pool.take(leaders)), others, True
