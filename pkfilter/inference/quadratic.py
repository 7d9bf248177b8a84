"""A quadratic model of the log-likelihood about one point, which plans the steps of a profile.

Questions to the model cost no evaluation of the likelihood. Its curvature is handed from point to point, and corrected
on the way by BFGS updates.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from pkfilter.filters.grid import Floats
from pkfilter.inference.coordinates import Coordinates
from pkfilter.likelihood.surface import Point

Function = Callable[[Floats], Floats]  # [...] from [..., parameter]
_STEP = 1e-6
_SLACK = 1e-3  # in standard errors, or in log-likelihood


class Course(NamedTuple):
    """A way through the parameters, on which `progress` grows and `drift`, if there is one, stays zero."""

    progress: Function
    drift: Function | None = None


def slope(function: Function, x: Floats, coordinates: Coordinates) -> Floats:
    """The gradient in x, by differences that stay in the box."""
    steps = _STEP * np.maximum(np.abs(x), 1)
    steps = np.where(x + steps <= coordinates.high, steps, -steps)
    here, *there = function(coordinates.values(np.vstack([x, x + np.diag(steps)])))
    with np.errstate(invalid="ignore"):
        return np.nan_to_num((np.array(there) - here) / steps, posinf=0, neginf=0)


@dataclass(frozen=True, eq=False)
class Quadratic:
    """`curvature` is minus the Hessian, and positive definite. `radius` limits a move along each axis."""

    coordinates: Coordinates
    x: Floats
    point: Point
    height: float  # the log-likelihood at x
    gradient: Floats
    curvature: Floats

    def gain(self, x: Floats) -> float:
        step = x - self.x
        return float(self.gradient @ step - step @ self.curvature @ step / 2)

    def progress(self, course: Course, x: Floats | None = None) -> float:
        return float(course.progress(self.coordinates.values(self.x if x is None else x)))

    def moved(self, x: Floats, point: Point, gradient: Floats, noise: float) -> "Quadratic":
        """The model about another point, by Powell's damped update. Values jump by `noise` where filters resample."""
        step, turn, curvature = x - self.x, self.gradient - gradient, self.curvature
        expected = curvature @ step
        if (length := step @ expected) > (0.5 if noise else 2e-4):  # a shorter step shows only the gradient's error
            if step @ turn < 0.2 * length:
                turn = expected + (turn - expected) * 0.8 * length / (length - step @ turn)
            curvature = curvature + np.outer(turn, turn) / (step @ turn) - np.outer(expected, expected) / length
            curvature = curvature + np.diag(1e-9 * np.abs(np.diag(curvature)))
        # The gradient does not jump, so its integral along the step is the better guide to the height.
        integral = self.height + (self.gradient + gradient) @ step / 2
        height = float(np.clip(integral, point.total - 4 * noise, point.total + 4 * noise))
        return Quadratic(self.coordinates, x, point, height, gradient, curvature)

    def error(self, function: Function) -> float:
        """The standard error of a function, with each axis held to a few units."""
        gradient = slope(function, self.inside, self.coordinates)
        return float(np.sqrt(gradient @ self.covariance @ gradient)) or 1.0

    @property
    def units(self) -> Floats:
        """A long step along each axis: 1 on a log scale, and as much in proportion on a linear one."""
        return np.where(np.isinf(self.coordinates.low), np.maximum(np.abs(self.x), 1), 1)

    @property
    def covariance(self) -> Floats:
        return np.asarray(np.linalg.inv(self.curvature + np.diag(0.1 / self.units**2)), float)

    def best(self, radius: Floats, course: Course | None = None, least: float = 0.0) -> Floats | None:
        """The highest point with a progress of `least` or more. None if there is none within `radius`."""
        constraints = [] if course is None else [self._constraint("ineq", course.progress, least), *self._on(course)]
        return self._solve(self._model(0.0), constraints, radius)

    def farthest(self, radius: Floats, course: Course, gain: float) -> Floats | None:
        """The point of most progress among those that gain `gain`, which is usually negative."""
        constraints = [self._model(gain), *self._on(course)]
        progress = self._constraint("ineq", course.progress, self.progress(course))
        return self._solve(progress, constraints, radius)

    @property
    def inside(self) -> Floats:
        """x, but just off the bounds, where a standard deviation has an infinite slope."""
        margin = np.minimum(0.05 / np.sqrt(np.diag(self.curvature)), 0.05)
        return np.clip(self.x, self.coordinates.low + margin, self.coordinates.high - margin)

    def _on(self, course: Course) -> list[dict[str, Any]]:
        return [] if course.drift is None else [self._constraint("eq", course.drift, 0.0)]

    def _model(self, gain: float) -> dict[str, Any]:
        return {
            "type": "ineq",
            "fun": lambda x: self.gain(x) - gain,
            "jac": lambda x: self.gradient - self.curvature @ (x - self.x),
        }

    def _constraint(self, kind: str, function: Function, level: float) -> dict[str, Any]:
        unit, values = self.error(function), self.coordinates.values
        return {
            "type": kind,
            "fun": lambda x: np.nan_to_num((function(values(x)) - level) / unit, nan=-1e6, posinf=1e6, neginf=-1e6),
            "jac": lambda x: slope(function, x, self.coordinates) / unit,
        }

    def _solve(self, aim: dict[str, Any], constraints: list[dict[str, Any]], radius: Floats) -> Floats | None:
        """Maximises `aim` by SLSQP, along axes scaled by their curvature."""
        low, high = (
            np.maximum(self.coordinates.low, self.x - radius),
            np.minimum(self.coordinates.high, self.x + radius),
        )
        units = np.minimum(1 / np.sqrt(np.diag(self.curvature)), radius)

        def place(z: Floats) -> Floats:
            return np.clip(self.x + units * z, low, high)

        def scaled(given: dict[str, Any], sign: int = 1) -> dict[str, Any]:
            return given | {
                "fun": lambda z: sign * float(given["fun"](place(z))),
                "jac": lambda z: sign * given["jac"](place(z)) * units,
            }

        loss, bounds = scaled(aim, -1), np.column_stack([low - self.x, high - self.x]) / units[:, None]
        z = minimize(
            loss["fun"],
            (np.clip(self.inside, low, high) - self.x) / units,
            jac=loss["jac"],
            method="SLSQP",
            bounds=bounds,
            constraints=[scaled(constraint) for constraint in constraints],
            options={"ftol": 1e-8, "maxiter": 200},
        ).x
        x = np.where(z < bounds[:, 0] + 1e-6, low, np.where(z > bounds[:, 1] - 1e-6, high, place(z)))
        misses = [abs(c["fun"](x)) if c["type"] == "eq" else -c["fun"](x) for c in constraints]
        return x if np.isfinite(x).all() and max(misses, default=0) < _SLACK else None
