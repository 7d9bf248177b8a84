"""`fit_subjects`: each subject on its own, with no population, for comparison with the mixed-effects fit."""

import math
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.data.binding import Binding
from pkfilter.data.reader import read_data
from pkfilter.data.table import EventTable
from pkfilter.display import Tabular
from pkfilter.errors import PkfilterError
from pkfilter.inference.nulls import idle_parameters
from pkfilter.inference.objective import Effort
from pkfilter.inference.optimiser import maximise
from pkfilter.inference.quantities import estimated
from pkfilter.inference.refitting import as_fit, in_order
from pkfilter.inference.result import Fit
from pkfilter.likelihood.problem import Options, Problem
from pkfilter.model.expression import leaf, substitute
from pkfilter.model.spec import Spec, as_spec
from pkfilter.model.values import resolve, with_values


@dataclass(frozen=True, eq=False, repr=False)
class SubjectFits(Tabular):
    """By ID: the estimates `params`, their `se`, and in `outcomes` the `loglik`, its `mcse` and a `status`.

    The status is "converged", "not identified", "no observations", or why the search failed. `table` joins `params` and
    `outcomes`, and `fits` has each subject's own fit.
    """

    params: pd.DataFrame
    se: pd.DataFrame
    outcomes: pd.DataFrame
    fits: Mapping[Any, Fit]
    seed: int

    @property
    def table(self) -> pd.DataFrame:  # type: ignore[override]
        return pd.concat([self.params, self.outcomes], axis=1)

    @property
    def summary(self) -> pd.DataFrame:
        """By parameter, over the converged searches that identify it. `sd_log` includes the estimates' own error."""
        converged = [label for label, fit in self.fits.items() if fit.converged]
        kept = self.params.mask(np.isinf(self.se)).loc[converged]
        with np.errstate(invalid="ignore"):
            logs = np.log(kept.where(kept > 0)).std().mask((kept <= 0).any())
            return pd.DataFrame({"subjects": kept.count(), "median": kept.median(), "sd": kept.std(), "sd_log": logs})

    def heading(self) -> str:
        return f"Separate fits of {len(self.params):,} subjects"


def fit_subjects(
    model: Any,
    data: Any,
    params: Mapping[str, float] | None = None,
    *,
    fixed: Mapping[str, float] | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    **options: Any,
) -> SubjectFits:
    """Fits the model to each subject alone, with every effect at zero and in the largest subgroup.

    One subject cannot tell a covariate's coefficient from the parameter that it scales, so hold such coefficients with
    `fixed`. The other options are those of `pk.fit`.
    """
    table, chosen = read_data(data), Options.of(options)
    spec = _without_population(with_values(as_spec(model), params, fixed), table)
    subjects = Problem(spec, table, chosen).informative
    search = partial(_search, spec, replace(chosen, threads=None))
    tables = (table.take([subject]) for subject in subjects)
    found = in_order(search, tables, executor, workers or chosen.threads, "fit", "subjects")
    results = dict(zip(table.subjects[subjects], found, strict=True))
    fits = {label: result for label, result in results.items() if isinstance(result, Fit)}
    values, errors = (
        pd.DataFrame([getattr(fit, part) for fit in fits.values()], list(fits), spec.names, float)
        .reindex(table.subjects)
        .loc[:, estimated(spec)]
        for part in ("params", "se")
    )
    outcomes = [_outcome(results.get(label)) for label in table.subjects]
    return SubjectFits(
        values, errors, pd.DataFrame(outcomes, table.subjects, ["loglik", "mcse", "status"]), fits, chosen.seed
    )


def _without_population(spec: Spec, table: EventTable) -> Spec:
    typical = {leaf("effect", name): 0 for name in spec.effect_names}
    for mixture in spec.mixtures:
        largest = max(mixture, key=lambda name: spec.parameter(f"share_{name}").value)
        typical |= {leaf("subgroup", name): name == largest for name in mixture}
    own = tuple(p for p in spec.parameters if p.role not in ("omega", "corr", "share"))
    spec = replace(spec, parameters=own, blocks=(), mixtures=()).map(lambda expr: substitute([expr], typical)[0])
    return with_values(
        spec, fixed={name: spec.parameter(name).value for name in idle_parameters(Binding(spec, table), {})}
    )


def _search(spec: Spec, options: Options, table: EventTable) -> Fit | str:
    try:
        return as_fit(maximise(Problem(spec, table, options), resolve(spec), Effort()))
    except PkfilterError as error:
        return str(error)


def _outcome(result: Fit | str | None) -> tuple[float, float, str]:
    if not isinstance(result, Fit):
        return (0.0, 0.0, "no observations") if result is None else (math.nan, math.nan, result)
    status = result.failure or ("not identified" if result.confounded else "converged")
    return result.loglik.value, result.loglik.mcse, status
