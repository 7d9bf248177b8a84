"""Chooses time steps whose bias stays below the Monte Carlo error.

The Laplace value has no noise, so its change when the steps are halved measures their error, which falls as the square
of the step. Each gap's share of the determinant shows where that error arises.
"""

from dataclasses import replace

import numpy as np

from pkfilter.filters.grid import Floats, Grid, even_grid, graded_grid
from pkfilter.filters.timescales import measure, noisy_states, with_burn_in
from pkfilter.likelihood.modes import Modes, search_widely, start_modes
from pkfilter.likelihood.problem import Problem

PRECISION = 1e-4
_FIRST_TOLERANCE = 3e-4
_TIGHTEST_TOLERANCE = 1e-9
_DENSITY = 2.0
_ROUNDS = 6


def choose_steps(problem: Problem, values: Floats, bias: float, start: Modes | None = None) -> tuple[Modes, Modes]:
    """Modes on a grid whose error in the total is estimated to be under `bias`, and the tasks' lesser modes.

    `start` gives effects to search from.
    """
    modes = _first_modes(problem, values, start)
    if (problem.table.ss == 1).any() and problem.has_particles:
        modes = _first_modes(problem, values, modes)  # the burn-in, now for each subject's own half-life
    modes, others = search_widely(modes, values)
    return refine(modes, values, bias), others


def refine(modes: Modes, values: Floats, bias: float) -> Modes:
    """The modes on a grid with more steps, and a tighter tolerance, as far as `bias` needs them."""
    problem, layout = modes.problem, modes.problem.compiled.layout
    refines = problem.options.dt is None and bool(layout.has_steps)
    for _ in range(_ROUNDS if refines or (layout.is_adaptive and not layout.is_euler) else 0):
        grid, settled = _next_grid(modes, values, bias, refines)
        if grid is not modes.grid:
            modes = modes.on(grid).solve(values, 10 * PRECISION)
        if settled:
            break
    return modes


def _first_modes(problem: Problem, values: Floats, start: Modes | None) -> Modes:
    timeline, layout, dt = problem.timeline, problem.compiled.layout, problem.options.dt
    grid = even_grid(timeline, layout, _FIRST_TOLERANCE, dt or np.inf)
    if layout.has_steps and noisy_states(problem.binding.spec) and (dt is None or problem.table.ss.any()):
        normals = np.zeros((problem.table.n_subjects, problem.d.max()))
        if start is not None:
            normals[problem.subject] = start.effects
        scales = measure(problem.compiled, timeline, values, problem.launcher(grid).threads, normals)
        grid = even_grid(with_burn_in(timeline, scales, True), layout, _FIRST_TOLERANCE, dt or np.inf)
        grid = grid if dt else graded_grid(grid, scales.memory, _DENSITY)
    modes = start_modes(problem, grid, problem.tasks)
    return (modes if start is None else replace(modes, effects=start.effects)).solve(values, PRECISION)


def _next_grid(modes: Modes, values: Floats, bias: float, refines: bool) -> tuple[Grid, bool]:
    """A better grid, and whether it is close enough to this one for its predicted error to be trusted."""
    problem, grid = modes.problem, modes.grid
    weights = problem.combine(values, modes.laplace)[1]
    allowed = bias / np.sqrt(len(problem.informative))

    def change(other: Modes) -> Floats:
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(weights * (other.laplace - modes.laplace), posinf=0, neginf=0)

    if problem.compiled.layout.is_adaptive and grid.tolerance > _TIGHTEST_TOLERANCE:
        drift = change(modes.on(replace(grid, tolerance=grid.tolerance / 30)).solve(values, 1.0, 1))
        if max(abs(drift.sum()), np.sqrt((drift**2).sum())) > (0.3 if refines else 0.1) * bias:
            return replace(grid, tolerance=grid.tolerance / 10), False
    if not refines:
        return grid, True
    finer = modes.on(grid.with_steps(2 * grid.steps)).solve(values, PRECISION, 2)
    total = change(finer) * 4 / 3
    operations, task = modes.operations, np.repeat(problem.tasks, np.diff(grid.timeline.offsets)[problem.subject])
    steps = grid.steps[operations]
    gap = np.repeat(np.arange(len(operations)), steps)
    coarse = np.bincount(gap, modes.terms, len(steps))
    fine = np.bincount(np.repeat(gap, 2 - ~grid.is_gap[operations][gap]), finer.terms, len(steps))
    pushed = np.bincount(gap, 0.5 * (modes.paths**2).sum(axis=1), len(steps))
    # An error in a gap's variance changes its determinant, and in proportion the cost of the noise that it holds.
    with np.errstate(all="ignore"):
        local = np.abs(fine - coarse) * 4 / 3 * (1 + np.minimum(pushed / np.maximum(fine, coarse), 10))
    local = np.nan_to_num(local, posinf=0) * weights[task] * grid.is_gap[operations] + 1e-12
    size = np.sqrt(np.bincount(task, local**2))
    local *= np.maximum(np.abs(total) / size, 0.5)[task]
    size = np.sqrt(np.bincount(task, local**2))
    # Errors of one sign add up over subjects, and then each must be smaller.
    systematic = abs((total * np.minimum(allowed / size, 1)).sum())
    allowed *= min(1.0, bias / max(systematic, 1e-300))
    # The fewest steps for which Σ (local / factor²)² is allowed² have factor ∝ (local² / steps)^(1/5).
    shape = (local**2 / np.maximum(steps, 1)) ** 0.2
    factor = shape * ((np.bincount(task, local**2 / shape**4) / allowed**2) ** 0.25)[task]
    wanted = np.zeros(len(grid.steps))
    np.maximum.at(wanted, operations, np.clip(factor, 1, 8) * steps)
    return grid.with_steps(wanted - 0.2), bool(factor.max() < 6)
