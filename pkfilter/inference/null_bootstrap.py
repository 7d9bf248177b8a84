"""The null law of a likelihood ratio, from studies simulated under the null."""

import math
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from pkfilter.data.reader import read_data
from pkfilter.errors import PkfilterError
from pkfilter.filters.grid import Floats
from pkfilter.filters.simulation import simulate
from pkfilter.inference.differences import Case, differences
from pkfilter.inference.newton import Optimum
from pkfilter.inference.objective import Effort
from pkfilter.inference.optimiser import maximise
from pkfilter.inference.refitting import in_order, replicate_options
from pkfilter.inference.result import Fit
from pkfilter.likelihood.problem import Problem
from pkfilter.model.values import resolve

_REPLICATES = 199
_ENOUGH = 10  # replicates beyond the statistic, after which a p-value is plainly not small
_REPLICATE_ERROR = 0.15


@dataclass(frozen=True, eq=False)
class NullReplicate:
    """The statistic of one study simulated under the null."""

    fit: Fit
    null_fit: Fit
    released: tuple[str, ...]

    def __call__(self, number: int) -> float:
        fit, null = self.fit, self.null_fit.spec
        options = replicate_options(fit.options, "null", number)
        try:
            frame = simulate(null, fit.data, seed=options.seed, dt=options.dt, scheme=options.scheme)
            table = read_data(frame)
            restricted = maximise(Problem(null, table, options), resolve(null), Effort())
            # At the null itself the parameters that dropped out have no slope, so the search starts where the fit is.
            start = np.where(np.isin(null.names, self.released), fit.values, restricted.position.point.values)
            start = np.where([p.role in ("share", "corr") for p in null.parameters], fit.values, start)
            free = maximise(Problem(fit.spec, table, options), start, Effort())
            found = differences([_case(free), _case(restricted)], "test", _REPLICATE_ERROR)
        except PkfilterError:
            return math.nan
        return float(np.maximum(2 * (found.logliks[0] - found.logliks[1]), 0))


def _case(optimum: Optimum) -> Case:
    tuned, point = optimum.position.objective.surface.tuned, optimum.position.point
    return Case(replace(tuned, sampler=replace(tuned.sampler, modes=point.modes)), point.values)


def null_statistics(
    trial: NullReplicate, statistic: float, replicates: int | None, executor: Executor | None, workers: int | None
) -> Floats:
    """Every statistic reaches 0, so that needs no replicates unless they were asked for."""
    sample: list[float] = []
    numbers = range(replicates or _REPLICATES * (statistic > 0))
    for value in in_order(trial, numbers, executor, workers, "bootstrap", "replicates"):
        sample.append(value)
        if replicates is None and (~np.less(sample, statistic)).sum() == _ENOUGH:
            break
    return np.array(sample)


def bootstrap_pvalue(sample: Floats, statistic: float, is_sequential: bool) -> tuple[float, float]:
    """With its binomial error. Stopping early leaves it valid (Besag and Clifford, 1991)."""
    reached, count = int((~(sample < statistic)).sum()), len(sample)
    pvalue = reached / count if is_sequential and reached == _ENOUGH else (reached + 1) / (count + 1)
    return pvalue, math.sqrt(pvalue * (1 - pvalue) / max(count, 1))
