"""`fit`: maximum likelihood."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.data.reader import read_data
from pkfilter.inference.objective import Effort
from pkfilter.inference.optimiser import Optimum, maximise
from pkfilter.inference.result import Fit
from pkfilter.inference.uncertainty import groups, invert
from pkfilter.likelihood.loglik import compute
from pkfilter.likelihood.problem import Options, Problem
from pkfilter.model.spec import as_spec
from pkfilter.model.values import resolve, with_values
from pkfilter.progress import Progress


def fit(
    model: Any,
    data: Any,
    params: Mapping[str, float] | None = None,
    *,
    fixed: Mapping[str, float] | None = None,
    **options: Any,
) -> Fit:
    """The maximum-likelihood estimates, searched from the model's values with `params` in place of some.

    `fixed` maps names to the values to hold them at. The other options, and `seed`, are those of `pk.loglik`.
    """
    problem = Problem(with_values(as_spec(model), params, fixed), read_data(data), Options.of(options))
    with Progress("fit", "evaluations") as progress:
        result = as_fit(maximise(problem, resolve(problem.spec), Effort(progress)))
    if not result.converged:
        warnings.warn(f"The fit did not converge: {result.failure}.", stacklevel=2)
    return result


def as_fit(optimum: Optimum) -> Fit:
    """Adds standard errors, and a log-likelihood from draws that the search has not seen."""
    position = optimum.position
    objective, values = position.objective, position.point.values
    problem, coordinates = objective.surface.problem, objective.coordinates
    spec = problem.spec
    estimated = [i for i, parameter in enumerate(spec.parameters) if not parameter.fixed]
    names = [spec.names[i] for i in estimated]
    jacobian = coordinates.jacobian(position.x)[estimated][:, ~position.on_bound]
    inverse = invert(optimum.information)
    affected = inverse.affects(jacobian)
    on_bound = [name for name, there in zip(coordinates.names, position.on_bound, strict=True) if there]
    on_bound = [name for name, row in zip(names, jacobian, strict=True) if name in on_bound or not row.any()]
    covariance = jacobian @ inverse.covariance @ jacobian.T
    blind, bound = affected.any(axis=1), np.isin(names, on_bound)
    covariance[blind | bound] = covariance[:, blind | bound] = np.nan
    covariance[blind, blind] = np.inf
    parameters = tuple(replace(p, value=float(value)) for p, value in zip(spec.parameters, values, strict=True))
    return Fit(
        spec=replace(spec, parameters=parameters),
        data=problem.table,
        options=problem.options,
        loglik=compute(problem, values, "fresh", position.point.modes)[0],
        cov=pd.DataFrame(covariance, names, names),
        on_bound=tuple(on_bound),
        confounded=groups(names, affected),
        n_parameters=len(position.x),
        evaluations=objective.effort.evaluations,
        failure=optimum.failure,
    )
