"""What every search shares: turning an optimum into a fit, and running many searches."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.filters.grid import Floats
from pkfilter.inference.newton import Optimum, Position
from pkfilter.inference.quantities import estimated
from pkfilter.inference.result import Fit
from pkfilter.inference.uncertainty import Ridges, find_ridges, groups, invert, is_weak, moves_along
from pkfilter.kernels.random import stream
from pkfilter.likelihood.loglik import compute
from pkfilter.likelihood.problem import Options
from pkfilter.workers import run_all

_SUBJECTS_PER_AXIS = 4  # with so many, the scores' outer product is not singular by chance


def as_fit(optimum: Optimum) -> Fit:
    """Adds standard errors, and a log-likelihood from draws that the search has not seen."""
    position = optimum.position
    objective, values = position.objective, position.point.values
    problem = objective.surface.problem
    spec = problem.spec
    parameters = tuple(replace(p, value=float(value)) for p, value in zip(spec.parameters, values, strict=True))
    return Fit(
        spec=replace(spec, parameters=parameters),
        data=problem.table,
        options=problem.options,
        loglik=compute(problem, values, "fresh", position.point.modes)[0],
        n_parameters=len(position.x),
        evaluations=objective.effort.evaluations,
        failure=optimum.failure,
        **uncertainty(position, optimum.information),
    )


def uncertainty(position: Position, information: Floats, spread: Floats | None = None) -> dict[str, Any]:
    """A fit's `cov`, `on_bound` and `confounded`. Given the `spread` of the total score, `cov` is the sandwich."""
    coordinates = position.objective.coordinates
    names = estimated(coordinates.spec)
    whole, free = coordinates.jacobian(position.x)[np.isin(coordinates.spec.names, names)], ~position.on_bound
    jacobian, ridges = whole[:, free], _ridges(position, information)
    if ridges is None:
        inverse = invert(information)
        affected = inverse.affects(jacobian)
    else:
        inverse = invert(information, ridges=ridges.among(free), second=ridges.product[np.ix_(free, free)])
        affected = np.hstack([inverse.affects(jacobian), moves_along(whole, ridges.directions, ridges.scales)])
    on_bound = [name for name, there in zip(coordinates.names, position.on_bound, strict=True) if there]
    on_bound = [name for name, row in zip(names, jacobian, strict=True) if name in on_bound or not row.any()]
    lever = jacobian @ inverse.covariance
    covariance = lever @ jacobian.T if spread is None else lever @ spread @ lever.T
    blind, bound = affected.any(axis=1), np.isin(names, on_bound)
    covariance[blind | bound] = covariance[:, blind | bound] = np.nan
    covariance[blind, blind] = np.inf
    return {
        "cov": pd.DataFrame(covariance, names, names),
        "on_bound": tuple(on_bound),
        "confounded": groups(names, affected),
    }


def _ridges(position: Position, information: Floats) -> Ridges | None:
    """Looks for ridges with new draws, if there may be one and the subjects are enough to show it."""
    (subjects, size), objective = position.scores.shape, position.objective
    if not objective.surface.is_smooth and not is_weak(information):
        return None
    are_many = subjects >= _SUBJECTS_PER_AXIS * size
    if subjects < size + 2 or not (is_weak(information) or (are_many and is_weak(position.scores.T @ position.scores))):
        return None
    other = objective.on(replace(objective.surface, purpose="ridges"))
    again = other.slopes(position.x, other.surface.at(position.point.values, position.point.modes))[0]
    curvature, free = np.diag(np.diag(position.metric)), ~position.on_bound
    curvature[np.ix_(free, free)] = information
    return find_ridges(position.scores, again, curvature, not are_many)


def replicate_options(options: Options, *purpose: Any) -> Options:
    """With a seed of its own, and the threads that its worker has."""
    return replace(options, seed=stream(options.seed, *purpose) % 2**32, threads=None)


def in_order(
    function: Callable[[Any], Any],
    items: Iterable[Any],
    executor: Executor | None,
    workers: int | None,
    title: str,
    unit: str,
) -> Iterator[Any]:
    """Results in the items' order, so that where a caller stops does not depend on the workers."""
    waiting, due = {}, 0
    results: Any = run_all(function, items, executor=executor, workers=workers, title=title, unit=unit)
    with closing(results):
        for index, result in results:
            waiting[index] = result
            while due in waiting:
                yield waiting.pop(due)
                due += 1
