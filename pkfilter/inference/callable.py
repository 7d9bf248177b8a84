"""`Likelihood`: the negative log-likelihood as a plain function, for the user's own optimiser."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.blas import one_blas_thread
from pkfilter.data.reader import read_data
from pkfilter.errors import OptionError
from pkfilter.filters.grid import Floats
from pkfilter.inference.newton import finish
from pkfilter.inference.objective import Effort, Objective
from pkfilter.inference.optimiser import approach, begin_round
from pkfilter.inference.refitting import as_fit
from pkfilter.inference.result import Fit
from pkfilter.inference.scaling import choose_coordinates
from pkfilter.likelihood.modes import start_modes
from pkfilter.likelihood.problem import Options, Problem
from pkfilter.likelihood.steps import choose_steps, refine
from pkfilter.likelihood.surface import Point, Surface
from pkfilter.likelihood.tuning import tune
from pkfilter.model.spec import as_spec
from pkfilter.model.values import resolve, with_values

IMPOSSIBLE = 1e12  # the value where the likelihood is zero: optimisers back away from it, and stop at infinity
_PRECISION = 1e-12
_EFFORT = 2


class Likelihood:
    """A smooth, deterministic negative log-likelihood of `x`. Every `x` within `bounds` is a valid model.

    Its time steps suit both the start and a first estimate of the optimum, and its proposals follow `x`. Where a filter
    has to resample, `smooth` is False: values then jump by their Monte Carlo error, and `gradient` is still right.
    """

    errordef = 0.5

    def __init__(
        self,
        model: Any,
        data: Any,
        params: Mapping[str, float] | None = None,
        *,
        fixed: Mapping[str, float] | None = None,
        **options: Any,
    ) -> None:
        spec = with_values(as_spec(model), params, fixed)
        self._problem = problem = Problem(spec, read_data(data), Options.of(options))
        start, self._effort = resolve(spec), Effort()
        near, modes = approach(problem, start, self._effort)
        modes, others = choose_steps(problem, near, problem.target / 4, modes)
        grid = refine(modes.solve(start, 1e-4), start, problem.target / 2).grid
        modes = modes.on(grid if problem.options.dt else grid.with_steps(np.maximum(grid.steps, 3))).solve(near, 1e-6)
        self._surface = Surface.of(tune(modes, others, near, "plan", smooth=True), "callable", _EFFORT)
        self._coordinates = choose_coordinates(modes, near)
        self._last: Point | None = None
        self.names = self._coordinates.names
        self.x0 = self._coordinates.x(start)
        self.bounds = [(float(axis.low), float(axis.high)) for axis in self._coordinates.axes]
        self.smooth = self._surface.is_smooth
        self.seed = problem.options.seed

    def _checked(self, x: Any) -> Floats:
        x = np.asarray(x, float)
        if x.shape != self.x0.shape or not np.isfinite(x).all():
            raise OptionError(f"x must be {len(self.x0)} finite numbers, one for each of {', '.join(self.names)}.")
        return np.clip(x, self._coordinates.low, self._coordinates.high)

    @one_blas_thread()
    def _point(self, x: Floats) -> Point:
        """Modes are searched from the same two places every time, so that the value depends on x alone."""
        values, planned = self._coordinates.values(x), self._surface.modes
        if self._last is None or not np.array_equal(values, self._last.values):
            starts = (planned, start_modes(self._problem, planned.grid, planned.tasks))
            modes, other = (start.solve(values, 1e-2) for start in starts)
            better = np.flatnonzero(other.laplace > modes.laplace + 1)
            modes = modes.put(better, other.take(better)).solve(values, _PRECISION, 200)
            self._last = self._surface.sample(values, modes)
            self._effort.add(1)
        return self._last

    def __call__(self, x: Any) -> float:
        point = self._point(self._checked(x))
        return min(-point.total, IMPOSSIBLE) if self._coordinates.is_valid(point.values) else IMPOSSIBLE

    @one_blas_thread()
    def gradient(self, x: Any) -> Floats:
        x = self._checked(x)
        objective = Objective(self._surface, self._coordinates, self._effort, _PRECISION, long_step=0.002)
        return -objective.slopes(x, self._point(x))[0].sum(axis=0)

    def params(self, x: Any) -> pd.Series:
        """Every parameter's value at x."""
        return pd.Series(self._coordinates.values(self._checked(x)), self._problem.spec.names)

    def x(self, params: Mapping[str, float]) -> Floats:
        """The point with these values, and the start values for the rest."""
        return self._coordinates.x(resolve(self._problem.spec, params))

    def result(self, x: Any) -> Fit:
        """The fit at x, with standard errors. It has converged if x is a maximum."""
        point = self._point(self._checked(x))
        position = begin_round(self._problem, point.values, point.modes, self._effort)
        found = finish(position)[0]
        gain = found.position.point.total - position.point.total
        if gain > 0.05 + 3 * position.objective.surface.noise or found.failure:
            found = replace(found, failure=found.failure or f"a log-likelihood higher by {gain:.2g} lies nearby")
        information = position.information()
        return as_fit(replace(found, position=position, information=information))
