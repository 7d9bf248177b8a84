"""Maximises the likelihood with SciPy, in rounds.

A round holds its time steps, proposals and random numbers still, and runs SLSQP in coordinates that the subjects'
scores make round. The first uses few draws. Rounds end when one gains little, so the last was planned at the optimum.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from pkfilter.errors import ModelError
from pkfilter.filters.grid import Floats
from pkfilter.inference.newton import Optimum, Position, finish
from pkfilter.inference.objective import Effort, Objective
from pkfilter.inference.reweighting import Reweighted, dear_axes
from pkfilter.inference.scaling import choose_coordinates
from pkfilter.likelihood.estimate import estimate
from pkfilter.likelihood.faults import explain
from pkfilter.likelihood.modes import Modes
from pkfilter.likelihood.problem import Problem
from pkfilter.likelihood.steps import choose_steps
from pkfilter.likelihood.surface import Point, Surface

Observer = Callable[[Floats], None]

_ROUNDS = 12
_MOST_FAILURES = 4
_SHALLOW = 1.0  # in log-likelihood
_BOX = 4.0  # how far one round may move along an axis
_REWEIGHTED_BOX = 1.5  # the same in standard errors, on reweighted draws
_DEAR = 3e6  # lane-steps in one evaluation, beyond which very uneven weights call for reweighted draws
_MOST_DEAR_AXES = 4  # more are seldom all well determined, and a quadratic in them then misleads
_SETTLED = 1.0  # a round that gains less was planned close enough to its end


def climb(
    position: Position,
    tolerance: float,
    iterations: int = 100,
    observer: Observer | None = None,
    reach: Floats | float = _BOX,
) -> tuple[Floats, Point]:
    """SLSQP from `position`, until an iteration gains less than `tolerance`. No axis moves by over `reach`."""
    objective, start = position.objective, position.x
    coordinates = objective.coordinates
    low, high = np.maximum(coordinates.low, start - reach), np.minimum(coordinates.high, start + reach)
    rounding = np.linalg.inv(np.linalg.cholesky(position.metric)).T
    visited: dict[bytes, Point] = {}
    best = (start, position.point)

    def place(z: Floats) -> Floats:
        x = np.clip(start + rounding @ z, low, high)
        return np.where(x - low < 1e-9, low, np.where(high - x < 1e-9, high, x))

    def loss(z: Floats) -> float:
        point = objective.point(place(z)) if z.any() else position.point
        visited.clear()
        visited[z.tobytes()] = point
        return min(position.point.total - point.total, 1e10)

    def gradient(z: Floats) -> Floats:
        nonlocal best
        x = place(z)
        point = visited.get(z.tobytes()) or objective.point(x)
        scores = objective.scores(x, point) if z.any() else position.scores
        if point.total > best[1].total:
            best = (x, point)
            if observer:
                observer(point.values)
        return -rounding.T @ scores.sum(axis=0)

    walls = np.vstack([rounding, -rounding])
    room = np.concatenate([start - low, high - start])
    constraints: list[dict] = [{"type": "ineq", "fun": lambda z: room + walls @ z, "jac": lambda z: walls}]
    options = {"ftol": tolerance, "maxiter": iterations}
    z = minimize(loss, 0 * start, jac=gradient, method="SLSQP", constraints=constraints, options=options).x
    last = visited.get(z.tobytes())
    return (place(z), last) if last and last.total > best[1].total else best


def approach(
    problem: Problem, values: Floats, effort: Effort, observer: Observer | None = None
) -> tuple[Floats, Modes]:
    """Parameter values near the optimum, and the modes there, from a start that may be poor."""
    modes = choose_steps(problem, values, 10 * problem.target)[0]
    for _ in range(_ROUNDS):
        objective = Objective(Surface.rough_and_ready(modes), choose_coordinates(modes, values), effort)
        start = objective.coordinates.x(values)
        if not len(start) or objective.point(start).total == -np.inf:
            break
        x, point = climb(Position.of(objective, start), 0.02, observer=observer)
        values, modes = point.values, point.modes
        if np.abs(x - start).max() < 0.99 * _BOX:
            break
        modes = choose_steps(problem, values, 10 * problem.target, modes)[0]
    return values, modes


def begin_round(
    problem: Problem, values: Floats, modes: Modes | None, effort: Effort, closely: bool = False
) -> Position:
    """A surface and coordinates planned at `values`. Raises if the likelihood there is zero or undefined."""
    surface = Surface.plan(problem, values, modes)
    objective = Objective(surface, choose_coordinates(surface.modes, values, closely), effort)
    x = objective.coordinates.x(values)
    point = objective.point(x)
    if point.total == -np.inf:
        found = estimate(problem, values, "start")
        causes = explain(found.tuned.sampler.modes, values, found.loglik, found.tally.lost)
        raise ModelError(" ".join(["The likelihood is zero at the start values.", *causes]))
    return Position.of(objective, x, point)


def _escape(position: Position) -> Point | None:
    """A higher point, if there is one beyond a shallow dip next to an SD of zero."""
    objective, gradient = position.objective, position.scores.sum(axis=0)
    coordinates, free, metric = objective.coordinates, ~position.on_bound, position.metric
    leaps = np.minimum(np.sqrt(np.diag(np.linalg.inv(metric))), 1)  # a standard error
    for axis in np.flatnonzero((position.x == 0) & (gradient * leaps > -_SHALLOW)):
        if coordinates.axes[axis].is_variance:
            x = position.x.copy()
            x[axis] = leaps[axis]
            x[free] -= leaps[axis] * np.linalg.solve(metric[np.ix_(free, free)], metric[free, axis])
            x = np.clip(x, coordinates.low, coordinates.high)
            point = objective.point(x)
            if point.total > position.point.total - _SHALLOW:
                point = climb(position.moved(x, point), 0.01, 5)[1]
                if point.total > position.point.total + 0.02 + 2 * objective.surface.noise:
                    return point
    return None


def _climb_reweighted(
    position: Position, dear: np.ndarray, observer: Observer | None
) -> tuple[Position, Floats, Point]:
    """The position on a stand-in of many draws, and the end of a climb from there as far as that holds."""
    start = Position.of(Reweighted(position, dear), position.x)
    errors = np.sqrt(np.diag(np.linalg.inv(position.metric)))
    return start, *climb(start, 5e-3, 15, observer, np.minimum(_REWEIGHTED_BOX * errors, 1))


def maximise(
    problem: Problem, values: Floats, effort: Effort, observer: Observer | None = None, near: bool = False
) -> Optimum:
    """The optimum, searched from `values`. With `near`, they are known to be close to it."""
    modes = None
    if not near:
        values, modes = approach(problem, values, effort, observer)
    optimum, failures, is_rough = None, 0, False
    can_reweigh = problem.options.effects == "importance" and not problem.options.draws
    for round_ in range(_ROUNDS):
        position = begin_round(problem, values, modes, effort, closely=failures >= _MOST_FAILURES // 2)
        surface = position.objective.surface
        if not len(position.x):
            return Optimum(position, np.zeros((0, 0)), None)
        is_dear = surface.is_smooth and surface.work > _DEAR and can_reweigh
        if is_rough and is_dear and (dear := dear_axes(position)).sum() <= _MOST_DEAR_AXES:
            position, x, point = _climb_reweighted(position, dear, observer)
        else:
            tolerance = 1e-3 if round_ else 0.1 if is_dear else 5e-3
            x, point = climb(position, max(tolerance, surface.noise), 15 if surface.is_smooth else 8, observer)
        values, modes = point.values, point.modes
        is_settled = point.total - position.point.total < _SETTLED + 2 * surface.noise
        if is_settled or is_dear:
            position = position.moved(x, point)
        if is_dear and not is_rough and (is_rough := (position := position.widened()).is_rough):
            continue
        if is_settled:
            optimum, onward = finish(position)
            failures += 1
            if optimum.failure is None and failures < _MOST_FAILURES and (better := _escape(optimum.position)):
                values, modes = better.values, better.modes
                optimum = replace(optimum, failure="a higher likelihood lies away from a bound")
                continue
            if optimum.failure is None or failures == _MOST_FAILURES:
                return optimum
            values, modes = onward.values, onward.modes
    if optimum is not None:
        return optimum
    position = Position.of(position.objective, x, point)
    return Optimum(position, position.information(), f"the likelihood was still rising after {_ROUNDS} rounds")
