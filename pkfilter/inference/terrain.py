"""The likelihood about a fit, as a profile explores it: optima under a constraint, and checks with fresh draws."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pkfilter.filters.grid import Floats
from pkfilter.inference.differences import Case, differences
from pkfilter.inference.newton import Position
from pkfilter.inference.objective import Effort, Objective
from pkfilter.inference.optimiser import begin_round
from pkfilter.inference.quadratic import Course, Quadratic
from pkfilter.inference.result import Fit
from pkfilter.inference.scaling import choose_coordinates
from pkfilter.likelihood.modes import search_widely
from pkfilter.likelihood.steps import PRECISION, choose_steps, refine
from pkfilter.likelihood.surface import Point, Surface
from pkfilter.likelihood.tuning import tune

_SETTLED = 0.01  # the gain that a step may still promise
_ITERATIONS = 40
_MOST_STEPS = 500
_GROWTH = 24  # of the work on resampling filters, for an error as small as that of the likelihood itself
HIGHER = 0.1  # what a point must gain to count as a better optimum


class OutOfReach(Exception):
    """A point needs too many time steps to be sampled. The argument is its drop by the Laplace approximation."""


@dataclass(frozen=True, eq=False)
class Terrain:
    """One surface of common random numbers. On it, the maximum has the log-likelihood `top`."""

    objective: Objective
    top: float
    summit: Case
    most_steps: float  # for the average subject

    @classmethod
    def around(cls, fit: Fit) -> tuple["Terrain", Quadratic, bool]:
        """The terrain, the model at its optimum next to the estimates, and whether that is truly higher than they."""
        position = begin_round(fit.problem, fit.values, None, Effort())
        objective, x, point = position.objective, position.x, position.point
        most_steps = max(_MOST_STEPS, 10 * point.modes.grid.n_steps.mean())
        terrain = cls(objective, point.total, Case(objective.surface.tuned, point.values), most_steps)
        start = Quadratic(
            objective.coordinates, x, point, point.total, position.scores.sum(axis=0), _curvature(fit, position)
        )
        model, height = terrain.settle(start) or (start, point.total)
        is_higher = height > point.total + HIGHER + terrain.noise
        if is_higher:  # a surface flatters its own optimum
            with suppress(OutOfReach):
                drop, error = terrain.check(
                    model, "summit", HIGHER / 2, lambda drop, error: abs(drop + HIGHER) > 3 * error
                )[2:]
                is_higher = drop < -HIGHER - 2 * error
        return replace(terrain, top=height), model, is_higher

    @property
    def noise(self) -> float:
        return self.objective.surface.noise

    @property
    def slack(self) -> float:
        """The log-likelihood that a search may leave behind because resampling makes its gradient noisy."""
        return 0.02 * len(self.objective.coordinates.axes) * bool(self.noise)

    def point(self, x: Floats, near: Quadratic) -> Point:
        values = near.coordinates.values(x)
        point = self.objective.surface.at(values, near.point.modes)
        self.objective.effort.add(1)
        if not near.coordinates.is_valid(values):
            point.subjects[:] = -np.inf
        return point

    def model(self, x: Floats, point: Point, near: Quadratic) -> Quadratic:
        gradient = self.objective.scores(x, point).sum(axis=0)
        return near.moved(x, point, gradient, self.noise)

    def settle(self, model: Quadratic, course: Course | None = None) -> tuple[Quadratic, float] | None:
        """Re-optimises without losing progress on `course`. Gives the last model and the maximum, if it succeeds."""
        least = model.progress(course) if course else 0.0
        size, allowed = 1.0, _SETTLED + self.slack
        for _ in range(_ITERATIONS):
            x = model.best(size * model.units, course, least)
            if x is None:
                return None
            if (promised := model.gain(x)) < allowed:
                return model, model.height + max(promised, 0) * (not self.noise)
            point, length = self.point(x, model), np.abs((x - model.x) / model.units).max()
            if point.total - model.height > 0.05 * promised - 4 * self.noise:
                model, size = self.model(x, point, model), min(2 * size, 2.0)
            else:
                size = length / 4
        return None

    def refreshed(self, model: Quadratic) -> tuple["Terrain", Quadratic]:
        """With coordinates and a curvature that suit the model's point, and owe nothing to the way there."""
        point = model.point
        objective = replace(self.objective, coordinates=choose_coordinates(point.modes, point.values))
        position = Position.of(objective, objective.coordinates.x(point.values), point)
        fresh = Quadratic(
            objective.coordinates, position.x, point, model.height, position.scores.sum(axis=0), position.metric
        )
        return replace(self, objective=objective), fresh

    def check(
        self, model: Quadratic, purpose: Any, mcse: float, suffices: Callable[[float, float], bool] | None = None
    ) -> tuple["Terrain", Quadratic, float, float]:
        """Plans a surface at the model's point, and measures the drop from the maximum with independent draws.

        Gives that terrain, the model on it, the drop and its Monte Carlo error. Both ends of the drop take the same
        time steps if they can, so that the steps' error cancels too. `suffices(drop, error)` can end the
        sampling before it reaches `mcse`.
        """
        values, (tuned, best) = model.point.values, self.summit
        problem = self.objective.surface.problem
        if self.noise:  # the Laplace value that judges the steps is rough here, and would ask for ever more
            modes, others = choose_steps(problem, values, problem.target, model.point.modes)
        else:
            modes, others = search_widely(model.point.modes, values)
            modes = refine(modes, values, problem.target)
        if modes.grid.n_steps.mean() > self.most_steps:
            coarse, fine = (problem.combine(values, each.laplace)[0].sum() for each in (model.point.modes, modes))
            raise OutOfReach(self.top - model.height + coarse - fine)
        if modes.grid is not tuned.sampler.modes.grid:
            regridded = tuned.sampler.modes.on(modes.grid).solve(best, PRECISION)
            if (np.abs(regridded.laplace - tuned.sampler.modes.laplace) < 0.5).all():
                tuned = replace(tuned, sampler=replace(tuned.sampler, modes=regridded))
            else:  # a mode was lost in the move, and the proposals with it
                tuned = Case.planned(problem, best, problem.target).tuned
        here = Case(tune(modes, others, values, purpose), values)
        resamples = max(each.sampler.particles.max() for each in (tuned, here.tuned)) > 1
        growth = _GROWTH * (problem.target / mcse) ** 2 if resamples else np.inf
        found = differences([Case(tuned, best), here], purpose, mcse, suffices, growth)
        drop, surface = float(found.logliks[0] - found.logliks[1]), Surface.of(here.tuned, "fit")
        objective, point = Objective(surface, model.coordinates, self.objective.effort), surface.at(values)
        terrain = Terrain(objective, point.total + drop, Case(tuned, best), self.most_steps)
        return terrain, replace(model, point=point, height=point.total), drop, float(found.errors[0, 1])


def _curvature(fit: Fit, position: Position) -> Floats:
    """The information that the fit has already measured, and the scores' stand-in where it has none."""
    coordinates, curvature = position.objective.coordinates, position.metric
    known = [name for name in coordinates.names if np.isfinite(fit.se[name])]
    if fit.confounded or fit.se_method != "observed" or not known:
        return curvature
    axes = np.isin(coordinates.names, known)
    jacobian = coordinates.jacobian(position.x)[[fit.spec.names.index(name) for name in known]][:, axes]
    units = np.outer(fit.se[known], fit.se[known])
    measured = jacobian.T @ (np.linalg.pinv(fit.cov.loc[known, known].to_numpy() / units) / units) @ jacobian
    curvature = np.diag(np.diag(curvature))
    curvature[np.ix_(axes, axes)] = measured + 1e-3 * np.eye(len(known))
    return curvature
