"""Chooses time steps whose bias stays below the Monte Carlo error.

The Laplace value has no noise, so its change when the steps are halved measures their error, which falls as the square
of the step. Each gap's share of the determinant shows where that error arises. What is left on the final grid is known
too, and is taken out of a reported likelihood.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from pkfilter.filters.grid import Floats, Grid, even_grid, graded_grid
from pkfilter.filters.timescales import Timescales, measure, still_paths, with_burn_in
from pkfilter.likelihood.modes import Modes, search_widely, start_modes
from pkfilter.likelihood.problem import Problem

PRECISION = 1e-4
_FIRST_TOLERANCE = 1e-3
_CURVATURE_TOLERANCE = 1e-6  # for second differences in the effects, which magnify the kinks of adaptive steps
_TIGHTEST_TOLERANCE = 1e-9
_DENSITY = 2.0
_SHARPEST = 30.0
_ROUNDS = 6
_ITERATIONS = 200
_MOST_GROWTH = 4
_DRIFT_SHARE = 0.25
_CORRECTION_GAIN = 4.0  # many small errors of one sign extrapolate well, so subtraction removes most


def choose_steps(
    problem: Problem, values: Floats, bias: float, start: Modes | None = None, corrected: bool = False
) -> tuple[Modes, Modes]:
    """Modes on a grid whose error in the total is estimated to be under `bias`, and the tasks' lesser modes.

    `start` gives effects to search from. With `corrected`, the caller will subtract the modes' `step_errors`.
    """
    precision = _precision(problem, bias)
    modes = _first_modes(problem, values, start, precision)
    if (problem.table.ss == 1).any() and problem.compiled.layout.has_steps and _is_noisy(problem):
        modes = _first_modes(problem, values, modes, precision, measure(modes.likeliest_paths(values)))
    modes, others = search_widely(modes, values, precision)
    return refine(modes, values, bias, corrected), others


def _precision(problem: Problem, bias: float) -> float:
    """The determinant changes in proportion to the distance from the mode, the root of the gain that is left."""
    checked = problem.options.dt is None and problem.compiled.layout.has_steps
    return min(bias**2 / len(problem.informative) / 50, PRECISION) if checked else PRECISION


def refine(modes: Modes, values: Floats, bias: float, corrected: bool = False) -> Modes:
    """Solved `modes`, on a grid with a tighter tolerance and more steps, as far as `bias` needs them."""
    problem, layout = modes.problem, modes.problem.compiled.layout
    precision, shares = _precision(problem, bias), problem.combine(values, modes.laplace)[1]
    adds_steps = problem.options.dt is None and layout.has_steps
    # The drift's error is measured with that of the steps, and two thirds of it are subtracted with theirs.
    allowed = _DRIFT_SHARE * bias * (3 if corrected and adds_steps else 1)
    while layout.is_adaptive and not layout.is_euler and modes.grid.tolerance > _TIGHTEST_TOLERANCE:
        tighter = replace(modes, launcher=problem.launcher(replace(modes.grid, tolerance=modes.grid.tolerance / 10)))
        if _size(shares * _change(tighter.solve(values, np.inf).laplace, modes.laplace)) < allowed:
            break
        modes = tighter.solve(values, precision, _ITERATIONS)
    if not adds_steps:
        return modes
    discount = np.clip(len(problem.informative) / 12, 1, _CORRECTION_GAIN) if corrected else 1.0
    modes, errors = _add_steps(modes, values, shares, bias, discount)
    return replace(modes.solve(values, precision, _ITERATIONS) if problem.has_kinks else modes, step_errors=errors)


def _change(new: Floats, old: Floats) -> Floats:
    with np.errstate(invalid="ignore"):
        change = new - old
    return np.where(np.isfinite(change), change, 0.0)


def _size(errors: Floats, discount: float = 1.0) -> float:
    """Errors of one sign add up. Those of mixed signs need not cancel at other parameter values."""
    return max(abs(float(errors.sum())) / discount, float(np.linalg.norm(errors)))


def _add_steps(modes: Modes, values: Floats, shares: Floats, bias: float, discount: float) -> tuple[Modes, Floats]:
    """The modes on a grid that is fine enough, and by task the error that is left.

    A mode on a kink has a determinant that jumps from search to search, so there grids are compared at held effects.
    """
    problem = modes.problem
    held, precision = problem.has_kinks, _precision(problem, bias)

    def solved(start: Modes, held: bool = held) -> Modes:
        return start.solve(values, precision, _ITERATIONS, held=held)

    allowed, strikes = bias / np.sqrt(len(problem.informative)), np.zeros(len(shares))
    earlier: tuple[Any, Any] = (np.inf, np.inf)
    modes = solved(modes) if held else modes
    for _ in range(_ROUNDS):
        halved = replace(modes.grid.with_steps(2 * modes.grid.steps), tolerance=modes.grid.tolerance / 10)
        finer = solved(modes.on(halved))
        errors, steps = _change(modes.laplace, finer.laplace) * 4 / 3, modes.grid.n_steps[problem.subject]
        # A difference that more steps do not shrink comes from a second mode, and is left alone.
        strikes += (steps > 1.5 * earlier[0]) & (np.abs(errors) > 0.7 * earlier[1])
        earlier, heeded = (steps, np.abs(errors)), strikes < 2
        if _size(shares * errors * heeded, discount) < bias / 2:
            return modes, errors * heeded
        limit, grid = modes.laplace - errors, _next_grid(modes, finer, errors, shares * heeded, allowed)
        # The limit is itself known to about a tenth of the error that it was extrapolated from, and cannot
        # judge a grid that is finer than those two.
        if _size(shares * errors * heeded) >= 10 * bias or grid.steps.sum() > finer.grid.steps.sum():
            modes = solved(solved(finer.on(grid), False)) if held else solved(finer.on(grid))
            continue
        modes = solved(finer.on(grid))
        left = _change(modes.laplace, limit) * heeded
        if (size := _size(shares * left, discount)) < bias:
            return modes, left
        allowed *= np.clip(0.8 * bias / size, 0.25, 1)
    return modes, 0 * shares


def _is_noisy(problem: Problem) -> bool:
    return bool(problem.binding.spec.random_states(starts=False))


def _first_modes(
    problem: Problem, values: Floats, start: Modes | None, precision: float, scales: Timescales | None = None
) -> Modes:
    """With no `scales` yet, one dosing interval stands in for the burn-in of a steady state."""
    timeline, layout, dt = problem.timeline, problem.compiled.layout, problem.options.dt
    tolerance = _CURVATURE_TOLERANCE if problem.is_exact and problem.d.any() else _FIRST_TOLERANCE
    grid = even_grid(timeline, layout, tolerance, dt or np.inf)
    if layout.has_steps and _is_noisy(problem) and (dt is None or problem.table.ss.any()):
        timeline = with_burn_in(timeline, 1e-9 if scales is None else scales.longest, True)
        if scales is None:
            normals = np.zeros((problem.table.n_subjects, problem.d.max()))
            if start is not None:
                normals[problem.subject] = start.effects
            scales = measure(still_paths(problem.compiled, timeline, values, problem.launcher(grid).threads, normals))
        grid = even_grid(timeline, layout, tolerance, dt or np.inf)
        grid = grid if dt else _first_grid(grid, scales.memory)
    modes = start_modes(problem, grid, problem.tasks)
    if problem.options.filter == "bootstrap" and layout.is_euler and not problem.d.any():
        return replace(modes, values=values)  # no guide, proposal or step needs them
    modes = (modes if start is None else replace(modes, effects=start.effects)).solve(values, precision, _ITERATIONS)
    if scales is None or dt is not None or not ((precise := _precision_times(modes)) < scales.memory).any():
        return modes
    return modes.on(_first_grid(grid, np.minimum(scales.memory, precise))).solve(values, precision, _ITERATIONS)


def _first_grid(grid: Grid, memory: Floats) -> Grid:
    """Where memory is very short, as in a stiff model, steps lengthen faster. Their error then asks for any more."""
    graded = graded_grid(grid, memory, _DENSITY)
    return graded.with_steps(np.minimum(graded.steps, 3 + graded.steps // 4))


def _precision_times(modes: Modes) -> Floats:
    """By recorded operation, a step length whose noise is some times the error of the observation that it ends at.

    The guide's last correction comes half a step before the value, and must then be right to within that error.
    """
    grid, operations = modes.grid, modes.operations
    timeline, steps = grid.timeline, grid.steps[operations]
    ends = grid.boundaries(operations)
    last = (np.cumsum(steps) - 1)[grid.is_gap[operations]]
    operations = operations[grid.is_gap[operations]]
    lengths = (ends[last + 1] - ends[last]) * timeline.operations["span"][operations]
    times = np.full(len(grid.steps), np.inf)
    with np.errstate(all="ignore"):
        np.fmin.at(times, operations, _SHARPEST * lengths / np.expm1(2 * np.abs(modes.terms[last])))
    return times[timeline.recorded]


def _next_grid(modes: Modes, finer: Modes, errors: Floats, shares: Floats, allowed: float) -> Grid:
    """The grid with the fewest steps on which each task's error is predicted to be `allowed`."""
    problem, grid = modes.problem, modes.grid
    operations, task = modes.operations, np.repeat(problem.tasks, np.diff(grid.timeline.offsets)[problem.subject])
    steps, is_gap = grid.steps[operations], grid.is_gap[operations]
    gap = np.repeat(np.arange(len(operations)), steps)
    coarse = np.bincount(gap, modes.terms, len(steps))
    fine = np.bincount(np.repeat(gap, 1 + is_gap[gap]), finer.terms, len(steps))
    pushed = np.bincount(gap, 0.5 * (modes.paths**2).sum(axis=1), len(steps))
    # An error in a gap's variance changes its determinant, and in proportion the cost of the noise that it holds.
    with np.errstate(all="ignore"):
        local = np.abs(fine - coarse) * 4 / 3 * (1 + np.minimum(pushed / np.maximum(fine, coarse), 10))
    local = np.nan_to_num(local, posinf=0) * is_gap + 1e-12
    local *= (np.maximum(np.abs(errors) / np.sqrt(np.bincount(task, local**2)), 0.5) * shares + 1e-20)[task]
    # Σ (local / factor²)² = allowed² takes the fewest steps with factor ∝ (local² / steps)^(1/5).
    shape = (local**2 / np.maximum(steps, 1)) ** 0.2
    factor = shape * ((np.bincount(task, local**2 / shape**4) / allowed**2) ** 0.25)[task]
    wanted = np.zeros(len(grid.steps))
    np.maximum.at(wanted, operations, np.clip(factor, 1, _MOST_GROWTH) * steps)
    return grid.with_steps(wanted - 0.2)
