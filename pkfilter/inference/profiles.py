"""`profile`: likelihood intervals for parameters and derived quantities, and contours for pairs."""

import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtri

from pkfilter.blas import one_blas_thread
from pkfilter.errors import OptionError
from pkfilter.inference.arguments import between, reseeded
from pkfilter.inference.coordinates import Coordinates
from pkfilter.inference.newton import Optimum
from pkfilter.inference.objective import Effort
from pkfilter.inference.optimiser import begin_round, maximise
from pkfilter.inference.profile_results import Contour, Profile, Profiles, Sides
from pkfilter.inference.quadratic import Course, Function, Quadratic, slope
from pkfilter.inference.quantities import Quantity, as_quantities, is_several
from pkfilter.inference.refitting import as_fit, in_order
from pkfilter.inference.result import Fit
from pkfilter.inference.terrain import Terrain
from pkfilter.inference.tracing import Trace, Walk
from pkfilter.model.spec import Spec

_STRIDES = 3
_RAYS = 16
_RESTARTS = 3

Route = tuple[tuple[Quantity, ...], float]  # one quantity and a sign, or two and an angle


@one_blas_thread()
def profile(
    fit: Fit,
    name: Any = None,
    level: float = 0.95,
    *,
    mcse: float | None = None,
    seed: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
) -> Any:
    """The profile likelihood, with the other parameters re-optimised, and its interval by the χ² cut-off.

    `name` is a parameter, a formula such as "log(2) * v / cl", an expression of the model, or a function of the
    parameters' Series; these give a `Profile`. A list of them, a mapping from names to them, or None for every
    parameter gives `Profiles`. A tuple of two gives their `Contour`.

    `mcse` is the Monte Carlo error wanted for the drop in log-likelihood at each end: by default 0.05, and 0.1 on a
    contour or where filters resample. `seed` defaults to the fit's.
    """
    fit, level = reseeded(fit, seed), between(level, "level", 0, 1)
    quantities, is_pair = as_quantities(fit.spec, name), isinstance(name, tuple)
    is_dear = is_pair or (fit.loglik.subjects["particles"] > 1).any()
    mcse = (0.1 if is_dear else 0.05) if mcse is None else between(mcse, "mcse", 0)
    if is_pair and len(quantities) != 2:
        raise OptionError("A tuple asks for the contour of two quantities. For several profiles, pass a list.")
    routes: list[Route] = [((quantity,), sign) for quantity in quantities for sign in (-1, 1)]
    if is_pair:
        routes = [(tuple(quantities), 2 * math.pi * ray / _RAYS) for ray in range(_RAYS)]
    cutoff, better, evaluations = float(chdtri(1 + is_pair, 1 - level)) / 2, None, 0
    for restart in range(_RESTARTS + 1):
        traces = _trace_all(_Tracer(fit, cutoff, mcse), routes, executor, workers or fit.options.threads)
        evaluations += sum(trace.evaluations for trace in traces.values())
        higher = next((trace.end[1] for trace in traces.values() if trace.status == "higher"), None)
        if higher is None or restart == _RESTARTS:
            break
        fit = better = _refit(fit, higher)
    if better is not None:
        warnings.warn("The profile found a better optimum, and is taken about it. That fit is .better.", stacklevel=2)
    lost = Trace("failed", np.tile(fit.values, (3, 1)), [], 0)
    ordered = [traces[i] if i in traces and traces[i].status != "higher" else lost for i in range(len(routes))]
    if is_pair:
        return _contour(fit, quantities, ordered, level, better, evaluations)
    found = {
        quantity.name: _profile(fit, quantity, ordered[2 * i : 2 * i + 2], level, cutoff, better)
        for i, quantity in enumerate(quantities)
    }
    return Profiles(found) if is_several(name) else found[quantities[0].name]


def _refit(fit: Fit, higher: np.ndarray) -> Fit:
    """A search that does not converge may end below its start, and then the fit stays at that start."""
    optimum = maximise(fit.problem, higher, Effort())
    if (
        optimum.failure is not None
        and optimum.position.objective.surface.at(higher).total > optimum.position.point.total
    ):
        at = begin_round(fit.problem, higher, None, optimum.position.objective.effort)
        optimum = Optimum(at, at.information(), optimum.failure)
    return as_fit(optimum)


def _trace_all(
    tracer: Callable[[Route], Trace], routes: list[Route], executor: Executor | None, workers: int | None
) -> dict[int, Trace]:
    """By position, up to the first route that finds a higher point."""
    traces = {}
    for index, trace in enumerate(in_order(tracer, routes, executor, workers, "profile", "sides")):
        traces[index] = trace
        if trace.status == "higher":
            break
    return traces


@dataclass(frozen=True, eq=False)
class _Tracer:
    """Walks routes from the maximum, which each process prepares once."""

    fit: Fit
    cutoff: float
    mcse: float

    @cached_property
    def centre(self) -> tuple[Terrain, Quadratic, bool]:
        return Terrain.around(replace(self.fit, options=replace(self.fit.options, threads=None)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "centre"}

    def __call__(self, route: Route) -> Trace:
        (terrain, model, is_higher), (quantities, heading) = self.centre, route
        if is_higher:
            return Trace("higher", np.tile(model.point.values, (3, 1)), [], 0)
        measures = [_measure(model.coordinates, quantity) for quantity in quantities]
        if len(measures) == 1:
            course, strides = Course(lambda values: heading * measures[0](values)), _STRIDES
        else:
            course, strides = _ray(model, measures, heading), 1
        purpose = ("profile", *(quantity.name for quantity in quantities), heading)
        return Walk(terrain, model, course, self.cutoff, strides, self.mcse, purpose).trace()


def _measure(coordinates: Coordinates, quantity: Quantity) -> Function:
    """A function that rises with the quantity: its own axis, if it has one, since that has no infinite slope."""
    name = quantity.parameter
    if name is None or coordinates.spec.parameter(name).role in ("corr", "share"):
        return quantity
    axis = coordinates.axes[coordinates.names.index(name)]
    with np.errstate(divide="ignore"):
        first, last = axis.to_value(np.array([axis.low, axis.high]))
    sign = 1 if last > first else -1
    return lambda values: sign * axis.to_x(quantity(values))


def _ray(model: Quadratic, measures: list[Function], angle: float) -> Course:
    """A straight line from the maximum, in a plane where the model's contours are circles."""
    slopes = np.array([slope(measure, model.inside, model.coordinates) for measure in measures])
    covariance = slopes @ model.covariance @ slopes.T
    errors = np.sqrt(np.diag(covariance))
    if not errors.all() or abs(covariance[0, 1]) > (1 - 1e-9) * errors.prod():
        raise OptionError("One of the pair determines the other, or is constant, so they have no contour.")
    turn = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]]).round(12)
    along, across = turn @ np.linalg.inv(np.linalg.cholesky(covariance))

    def offsets(values: np.ndarray) -> np.ndarray:
        return np.stack([measure(values) for measure in measures], axis=-1) - origin

    origin = np.array([measure(model.point.values) for measure in measures])
    return Course(lambda values: offsets(values) @ along, lambda values: offsets(values) @ across)


def _end(spec: Spec, quantity: Quantity, trace: Trace, sign: int) -> tuple[float, float]:
    """An end of the interval and its Monte Carlo error. Only a side that was found ends at a point of the walk."""
    if trace.status == "failed":
        return math.nan, math.nan
    before, value, after = map(float, quantity(trace.end))
    if trace.status == "found":
        return value, math.inf if math.isnan(after) else abs(after - before) / 2
    parameter = spec.parameter(quantity.parameter) if quantity.parameter else None
    limit = sign * math.inf if parameter is None else parameter.upper if sign > 0 else parameter.lower
    # The search stops just short of a bound at which the model has no meaning, such as df = 2.
    return (limit if trace.status == "flat" or abs(value - limit) < 0.011 else value), 0.0


def _profile(
    fit: Fit, quantity: Quantity, traces: Sequence[Trace], level: float, cutoff: float, better: Fit | None
) -> Profile:
    ends, errors = zip(*(_end(fit.spec, quantity, *side) for side in zip(traces, (-1, 1), strict=True)), strict=True)
    visits = [(fit.values, 0.0, 0.0), *traces[0].visits, *traces[1].visits]
    values, drops, mcse = map(np.array, zip(*visits, strict=True))
    order = np.argsort(quantity(values), kind="stable")
    columns = {"value": quantity(values), "loglik": fit.loglik.value - drops, "drop": drops, "mcse": mcse}
    return Profile(
        name=quantity.name,
        estimate=float(quantity(fit.values)),
        level=level,
        cutoff=cutoff,
        interval=Sides(*ends),
        status=Sides(*(trace.status for trace in traces)),
        mcse=Sides(*errors),
        table=pd.DataFrame(columns).take(order).reset_index(drop=True),
        params=pd.DataFrame(values[order], columns=fit.spec.names),
        better=better,
        evaluations=sum(trace.evaluations for trace in traces),
        seed=fit.seed,
    )


def _contour(
    fit: Fit, pair: list[Quantity], traces: list[Trace], level: float, better: Fit | None, evaluations: int
) -> Contour:
    ends, status = np.array([trace.end for trace in traces]), [trace.status for trace in traces]
    failed = np.where(np.array(status) == "failed", np.nan, 0.0)
    points = [quantity(ends) + failed[:, None] for quantity in pair]
    columns = [(quantity.name, point[:, 1]) for quantity, point in zip(pair, points, strict=True)]
    with np.errstate(invalid="ignore"):
        columns += [(f"mcse_{q.name}", np.abs(p[:, 2] - p[:, 0]) / 2) for q, p in zip(pair, points, strict=True)]
    table = pd.concat([pd.Series(column, name=name) for name, column in [*columns, ("status", status)]], axis=1)
    estimate = pd.Series({quantity.name: float(quantity(fit.values)) for quantity in pair})
    return Contour(estimate, level, table, better, evaluations, fit.seed)
