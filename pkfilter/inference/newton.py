"""The end of a search: Newton steps on the observed information, which also decide whether it converged."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import lsq_linear

from pkfilter.filters.grid import Floats
from pkfilter.inference.curvature import observed_information, sharpened
from pkfilter.inference.objective import Objective
from pkfilter.likelihood.surface import Point

_CONVERGED = 2e-3  # the gain that a Newton step may still promise: a distance of 0.06 standard errors
_ACCEPTED = 0.02  # the same after all the steps, as on a ridge: 0.2 standard errors
_SNAP = 5e-3  # a parameter whose bound is this close in log-likelihood is put on it
_STEADY, _STEADY_IF_RESAMPLED = 0.03, 0.1  # the Monte Carlo error wanted for an estimate, in standard errors
_JAGGED = 0.08  # one at which differences get longer
_ROUGH = 0.12  # one, on average, at which a search is mostly noise
_MOST_DRAWS = 16  # times those of the search
_MOST_WORK = 1.5e6  # lane-steps in one evaluation, beyond which an error 2.5 times as large is accepted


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

    def moved(self, x: Floats, point: Point | None = None, objective: Objective | None = None) -> "Position":
        """A position close enough to keep this one's metric."""
        objective = objective or self.objective
        point = point or objective.point(x)
        return Position(objective, x, point, objective.scores(x, point), self.metric)

    @property
    def on_bound(self) -> np.ndarray:
        coordinates = self.objective.coordinates
        return (self.x <= coordinates.low) | (self.x >= coordinates.high)

    @cached_property
    def _second_scores(self) -> Floats:
        objective = self.objective
        other = objective.on(replace(objective.surface, purpose="noise"))
        return other.scores(self.x, other.surface.at(self.point.values, self.point.modes))

    def noise(self, curvature: Floats) -> tuple[Floats, float]:
        """The squared Monte Carlo errors of the free estimates, in standard errors, and the gain that they promise.

        They come from a second gradient, with independent draws.
        """
        free = ~self.on_bound
        if not free.any() or not self.objective.has_noise:
            return np.zeros(1), 0.0
        differences = (self._second_scores - self.scores)[:, free]
        covariance = np.linalg.inv(curvature[np.ix_(free, free)])
        # Subjects' errors are independent, so each is a replicate, and half its square estimates its variance.
        shifts = differences @ covariance
        gain = max(float((shifts * differences).sum()) / 4, 0 if len(differences) > 3 else 0.005 * free.sum())
        return (shifts**2).sum(axis=0) / 2 / np.diag(covariance), gain

    def widened(self) -> "Position":
        """With longer differences, if short ones are noisy."""
        is_short = self.objective.surface.is_smooth and not np.ndim(self.objective.widths)
        if not is_short or self.noise(self.metric)[0].max() < _JAGGED**2:
            return self
        return self.moved(self.x, self.point, self.objective.widened(self.metric))

    @property
    def is_rough(self) -> bool:
        """Whether the weights are so uneven that the surface needs many times its draws."""
        return self.objective.surface.is_smooth and self.noise(self.metric)[0].mean() > _ROUGH**2

    def first_information(self) -> Floats:
        """Among the axes that are not on a bound, and good enough for Newton steps."""
        return observed_information(self.objective, self.x, self.point, self.metric, ~self.on_bound)

    def information(self, first: Floats | None = None) -> Floats:
        """The same, good enough for standard errors."""
        first = self.first_information() if first is None else first
        return sharpened(self.objective, self.x, self.point, self.metric, ~self.on_bound, first)


@dataclass(frozen=True, eq=False)
class Optimum:
    """`information` is among the axes that are not on a bound. `failure` says why it did not converge, if so."""

    position: Position
    information: Floats
    failure: str | None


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
    return position if x is position.x else position.moved(x, point)


def _newton_step(position: Position, curvature: Floats) -> tuple[Floats, float]:
    """The best step within the box under a quadratic model, and its gain."""
    coordinates, gradient = position.objective.coordinates, position.scores.sum(axis=0)
    root = np.linalg.cholesky(curvature)
    bounds = (np.maximum(coordinates.low - position.x, -1), np.minimum(coordinates.high - position.x, 1))
    step = lsq_linear(root.T, np.linalg.solve(root, gradient), bounds, method="bvls").x
    return step, float(gradient @ step - step @ curvature @ step / 2)


def _steadied(position: Position, curvature: Floats) -> tuple[Position, float, int]:
    """The position with enough draws for the estimates to be steady.

    Also returns the gain which their noise alone promised before, and the factor by which the draws grew.
    """
    objective, surface = position.objective, position.objective.surface
    errors, noise = position.noise(curvature)
    wanted = errors.max() / (_STEADY if surface.is_smooth else _STEADY_IF_RESAMPLED) ** 2
    affordable = max(_MOST_WORK / surface.work, min(wanted / 6, 6 * _MOST_WORK / surface.work))
    if surface.problem.options.filter == "bootstrap":  # its gradient is far noisier, and its user has chosen to wait
        affordable = max(affordable, 40 * _MOST_WORK / surface.work)
    factor = int(2 ** np.round(np.log2(np.clip(min(wanted, affordable), 1, _MOST_DRAWS))))
    if factor == 1 or surface.problem.options.draws:
        return position, noise, 1
    larger = objective.on(surface.larger(factor))
    return position.moved(position.x, objective=larger), noise, factor


def finish(position: Position) -> tuple[Optimum, Point]:
    """Newton steps from close to the optimum, and where to go on from if they fail."""
    position = start = _snap(position).widened()
    objective, origin, free = position.objective, position.x, ~position.on_bound
    surface, information = objective.surface, position.first_information()
    # In the metric's own scale, a direction with no curvature is given a little, so that a ridge counts as a top.
    # Axes on a bound keep the metric's relation to the others.
    order, n = np.argsort(~free, kind="stable"), int(free.sum())
    whole = np.linalg.cholesky(position.metric[np.ix_(order, order)])
    root = whole[:n, :n].copy()
    sizes, directions = np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, information).T))
    whole[:, :n] = whole[:, :n] @ directions * np.sqrt(np.maximum(np.abs(sizes), 0.05))
    curvature = np.empty_like(whole)
    curvature[np.ix_(order, order)] = whole @ whole.T
    position, noise, factor = _steadied(position, curvature)
    objective, allowed = position.objective, _CONVERGED + (2 if surface.is_smooth else 8) * noise / factor
    for attempt in range(5):
        step, gain = _newton_step(position, curvature)
        if gain < _CONVERGED / 4 or (gain < allowed and attempt):
            break
        for fraction in (1, 0.3, 0.1):
            x = np.clip(position.x + fraction * step, objective.coordinates.low, objective.coordinates.high)
            point = objective.point(x)
            if point.total > position.point.total - 2e-3 - 3 * surface.noise:
                position = position.moved(x, point)
                break
        else:
            break
    # The squared distance moved, in standard errors, beyond what the noise of the search explains.
    moved = (position.x - origin) @ curvature @ (position.x - origin) - 6 * noise
    failure, onward = None, position.point
    if gain > max(allowed, _ACCEPTED):
        failure = f"a Newton step still promises a gain of {gain:.2g}"
    elif moved > (1 if surface.is_smooth else 3):
        failure = "the estimates kept moving after the information was computed"
    elif sizes.min(initial=1) < -0.2 and surface.is_smooth:
        across = np.zeros(len(origin))
        across[free] = 0.5 * np.linalg.solve(root.T, directions[:, 0])
        box = objective.coordinates.low, objective.coordinates.high
        sides = (objective.point(np.clip(position.x + sign * across, *box)) for sign in (1, -1))
        if (side := max(sides, key=lambda point: point.total)).total > position.point.total + _ACCEPTED + noise:
            failure, onward = "the estimates are at a saddle point", side
    if (position.on_bound == free).any() or (failure is None and surface.is_smooth and moved > 0.04):
        # The search's own draws are enough for second differences, and may be far fewer.
        start = position if factor == 1 else position.moved(position.x, objective=objective.on(surface))
        information = start.first_information()
    information = information if failure else start.information(information)
    return Optimum(position, information, failure), onward
