"""Maximises the likelihood with SciPy, in rounds.

A round holds its time steps, proposals and random numbers still, and runs SLSQP in coordinates that the subjects'
scores make round. The first uses few draws. Rounds end when one gains little, so the last was planned at the optimum.
Newton steps on the observed information then finish the climb, and decide whether it converged.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import lsq_linear, minimize

from pkfilter.errors import ModelError
from pkfilter.filters.grid import Floats
from pkfilter.inference.objective import Effort, Objective
from pkfilter.inference.scaling import choose_coordinates
from pkfilter.likelihood.estimate import estimate
from pkfilter.likelihood.faults import explain
from pkfilter.likelihood.modes import Modes
from pkfilter.likelihood.problem import Problem
from pkfilter.likelihood.steps import choose_steps
from pkfilter.likelihood.surface import Point, Surface

Observer = Callable[[Floats], None]

_ROUNDS = 12
_BOX = 4.0  # how far one round may move along an axis
_SETTLED = 1.0  # a round that gains less was planned close enough to its end
_CONVERGED = 2e-3  # the gain that a Newton step may still promise: a distance of 0.06 standard errors
_SNAP = 5e-3  # a parameter whose bound is this close in log-likelihood is put on it


@dataclass(frozen=True, eq=False)
class Position:
    """A point of an objective, with its scores [subject, axis] and a positive stand-in for the information."""

    objective: Objective
    x: Floats
    point: Point
    scores: Floats
    metric: Floats

    @classmethod
    def of(cls, objective: Objective, x: Floats, point: Point | None = None) -> "Position":
        point = point or objective.point(x)
        scores, diagonal = objective.slopes(x, point)
        return cls(objective, x, point, scores, objective.preconditioner(scores, diagonal))

    @property
    def on_bound(self) -> np.ndarray:
        coordinates = self.objective.coordinates
        return (self.x <= coordinates.low) | (self.x >= coordinates.high)


@dataclass(frozen=True, eq=False)
class Optimum:
    """`information` is among the axes that are not on a bound. `failure` says why it did not converge, if so."""

    position: Position
    information: Floats
    failure: str | None


def climb(
    position: Position,
    tolerance: float,
    iterations: int = 100,
    observer: Observer | None = None,
    constraint: Callable[[Floats], float] | None = None,
) -> tuple[Floats, Point]:
    """SLSQP from `position`, until an iteration gains less than `tolerance`. `constraint(values)` is held at 0."""
    objective, start = position.objective, position.x
    coordinates = objective.coordinates
    low, high = np.maximum(coordinates.low, start - _BOX), np.minimum(coordinates.high, start + _BOX)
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
        if point.total > best[1].total or constraint:
            best = (x, point)
            if observer:
                observer(point.values)
        return -rounding.T @ scores.sum(axis=0)

    walls = np.vstack([rounding, -rounding])
    room = np.concatenate([start - low, high - start])
    constraints: list[dict] = [{"type": "ineq", "fun": lambda z: room + walls @ z, "jac": lambda z: walls}]
    if constraint:
        constraints.append({"type": "eq", "fun": lambda z: constraint(coordinates.values(place(z)))})
    options = {"ftol": tolerance, "maxiter": iterations}
    z = minimize(loss, 0 * start, jac=gradient, method="SLSQP", constraints=constraints, options=options).x
    last = visited.get(z.tobytes())
    return (place(z), last) if last and (last.total > best[1].total or constraint) else best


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


def begin_round(problem: Problem, values: Floats, modes: Modes | None, effort: Effort) -> Position:
    """A surface and coordinates planned at `values`. Raises if the likelihood there is zero or undefined."""
    surface = Surface.plan(problem, values, modes)
    objective = Objective(surface, choose_coordinates(surface.modes, values), effort)
    x = objective.coordinates.x(values)
    point = objective.point(x)
    if point.total == -np.inf:
        found = estimate(problem, values, "start")
        causes = explain(found.tuned.sampler.modes, values, found.loglik, found.tally.lost)
        raise ModelError(" ".join(["The likelihood is zero at the start values.", *causes]))
    return Position.of(objective, x, point)


def maximise(
    problem: Problem, values: Floats, effort: Effort, observer: Observer | None = None, near: bool = False
) -> Optimum:
    """The optimum, searched from `values`. With `near`, they are known to be close to it."""
    modes = None
    if not near:
        values, modes = approach(problem, values, effort, observer)
    optimum = None
    for round_ in range(_ROUNDS):
        position = begin_round(problem, values, modes, effort)
        surface = position.objective.surface
        if not len(position.x):
            return Optimum(position, np.zeros((0, 0)), None)
        x, point = climb(
            position, max(1e-3 if round_ else 5e-3, surface.noise), 15 if surface.is_smooth else 6, observer
        )
        values, modes = point.values, point.modes
        if point.total - position.point.total < _SETTLED + 2 * surface.noise:
            optimum = finish(Position.of(position.objective, x, point))
            if optimum.failure is None:
                return optimum
            values, modes = optimum.position.point.values, optimum.position.point.modes
    if optimum is not None:
        return optimum
    position = Position.of(position.objective, x, point)
    information = position.objective.information(x, point, position.metric, ~position.on_bound)
    return Optimum(position, information, f"the likelihood was still rising after {_ROUNDS} rounds")


def _snap(position: Position) -> Position:
    """Moves onto their bounds the parameters that the likelihood cannot tell from there."""
    objective, x, point = position.objective, position.x, position.point
    nearest = np.where(
        x - objective.coordinates.low < objective.coordinates.high - x,
        objective.coordinates.low,
        objective.coordinates.high,
    )
    with np.errstate(invalid="ignore"):
        close = (x != nearest) & (np.abs(x - nearest) * np.sqrt(np.diag(position.metric)) < 0.15)
    for axis in np.flatnonzero(close):
        trial = np.where(np.arange(len(x)) == axis, nearest, x)
        if (there := objective.point(trial)).total > position.point.total - _SNAP - objective.surface.noise:
            x, point = trial, there
    return position if x is position.x else Position.of(objective, x, point)


def _newton_step(position: Position, curvature: Floats) -> tuple[Floats, float]:
    """The best step within the box under a quadratic model, and its gain."""
    coordinates, gradient = position.objective.coordinates, position.scores.sum(axis=0)
    root = np.linalg.cholesky(curvature)
    bounds = (np.maximum(coordinates.low - position.x, -1), np.minimum(coordinates.high - position.x, 1))
    step = lsq_linear(root.T, np.linalg.solve(root, gradient), bounds, method="bvls").x
    return step, float(gradient @ step - step @ curvature @ step / 2)


def finish(position: Position) -> Optimum:
    """Newton steps from close to the optimum."""
    position = _snap(position)
    objective, origin, free = position.objective, position.x, ~position.on_bound
    surface = objective.surface
    information = objective.information(origin, position.point, position.metric, free)
    # In the metric's own scale, a direction with no curvature is given a little, so that a ridge counts as a top.
    root = np.linalg.cholesky(position.metric[np.ix_(free, free)])
    sizes, directions = np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, information).T))
    curvature = np.diag(np.diag(position.metric))
    curvature[np.ix_(free, free)] = root @ directions * np.maximum(np.abs(sizes), 0.05) @ (root @ directions).T
    allowed = _CONVERGED + 0.02 * len(origin) * surface.resampled_share**0.5
    for attempt in range(5):
        step, gain = _newton_step(position, curvature)
        if gain < allowed / 10 or (gain < allowed and attempt):
            break
        for fraction in (1, 0.3, 0.1):
            x = np.clip(position.x + fraction * step, objective.coordinates.low, objective.coordinates.high)
            point = objective.point(x)
            if point.total > position.point.total - 2e-3 - 3 * surface.noise:
                position = Position.of(objective, x, point)
                break
        else:
            break
    moved = position.x - origin
    failure = None
    if gain > max(allowed, 0.01):
        failure = f"a Newton step still promises a gain of {gain:.2g}"
    elif (position.on_bound == free).any() or moved @ curvature @ moved > (0.1 if surface.is_smooth else 2):
        failure = "the estimates kept moving after the information was computed"
    elif sizes.min(initial=1) < -0.2 and surface.is_smooth:
        failure = "the estimates are at a saddle point"
        x = origin.copy()
        x[free] += np.linalg.solve(root.T, directions[:, 0])
        position = Position.of(objective, np.clip(x, objective.coordinates.low, objective.coordinates.high))
    if (position.on_bound == free).any():
        information = objective.information(position.x, position.point, position.metric, ~position.on_bound)
    return Optimum(position, information, failure)
