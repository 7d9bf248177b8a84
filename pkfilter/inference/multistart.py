"""Searches from several starts, for likelihoods with more than one maximum."""

import math
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.data.regimen import counted
from pkfilter.errors import OptionError, PkfilterError
from pkfilter.filters.grid import Floats
from pkfilter.inference.coordinates import Coordinates
from pkfilter.inference.objective import Effort
from pkfilter.inference.optimiser import maximise
from pkfilter.inference.refitting import as_fit, in_order
from pkfilter.inference.result import Fit
from pkfilter.kernels.random import stream
from pkfilter.likelihood.problem import Problem
from pkfilter.model.values import resolve

_SCATTER = 1.5  # along each axis: on a log scale, a factor of 4.5 either way
_MOST_STARTS = 10_000


def best_of_starts(problem: Problem, starts: Any, executor: Executor | None, workers: int | None) -> Fit:
    """The best fit, with every search's result in `starts`. The first search is from the model's own values."""
    search = partial(_search, (problem.spec, problem.table, replace(problem.options, threads=None)))
    points = [resolve(problem.spec), *_further_starts(problem, starts)]
    results = list(in_order(search, points, executor, workers or problem.options.threads, "fit", "starts"))
    fits = {number: result for number, result in enumerate(results) if isinstance(result, Fit)}
    if not fits:
        raise results[0]
    top = max((fit.loglik for fit in fits.values()), key=lambda loglik: loglik.value)
    # Among fits that Monte Carlo error cannot tell from the highest, choosing by value would only select that error.
    tied = [fit for fit in fits.values() if fit.loglik.value >= top.value - 3 * math.hypot(top.mcse, fit.loglik.mcse)]
    best = next((fit for fit in tied if fit.converged), tied[0])
    index = pd.RangeIndex(len(points), name="start")
    summaries = pd.DataFrame([(f.loglik.value, f.loglik.mcse) for f in fits.values()], list(fits), ["loglik", "mcse"])
    table = pd.concat([summaries, pd.DataFrame([f.params for f in fits.values()], list(fits))], axis=1).reindex(index)
    table["converged"] = [number in fits and fits[number].converged for number in index]
    return replace(best, options=problem.options, starts=table, evaluations=sum(f.evaluations for f in fits.values()))


def _search(parts: tuple[Any, ...], values: Floats) -> Fit | PkfilterError:
    try:
        return as_fit(maximise(Problem(*parts), values, Effort()))
    except PkfilterError as error:
        return error


def _further_starts(problem: Problem, starts: Any) -> list[Floats]:
    """The user's own, or a Latin hypercube about the model's values."""
    spec, values = problem.spec, resolve(problem.spec)
    if isinstance(starts, list | tuple) and all(isinstance(start, Mapping | pd.Series) for start in starts):
        held = [parameter.fixed for parameter in spec.parameters]
        points = [resolve(spec, start) for start in starts]
        if any(not np.allclose(point[held], values[held]) for point in points):
            raise OptionError("A start cannot change a fixed parameter. Use fixed= for that.")
        return points
    if counted(starts, "starts, unless it is a list of start values,") > _MOST_STARTS:
        raise OptionError(f"starts can be at most {_MOST_STARTS:,}.")
    coordinates = Coordinates.at(spec, values, {}, ())
    if not coordinates.axes:
        return []
    x, margin = coordinates.x(values), 0.1 * np.minimum(coordinates.high - coordinates.low, 3)
    low, high = (np.clip(x + s * _SCATTER, coordinates.low + margin, coordinates.high - margin) for s in (-1, 1))
    from scipy.stats import qmc  # slow to import

    cube = qmc.LatinHypercube(len(x), seed=stream(problem.options.seed, "starts")).random(starts - 1)
    return list(coordinates.values(low + cube * (high - low)))
