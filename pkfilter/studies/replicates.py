"""One replicate of a study: simulate, fit and test. Its result is plain data, and depends on its seed alone."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pkfilter.data.design import Design
from pkfilter.data.reader import read_data
from pkfilter.data.table import EventTable
from pkfilter.errors import PkfilterError
from pkfilter.filters.simulation import simulate
from pkfilter.inference.intervals import intervals
from pkfilter.inference.objective import Effort
from pkfilter.inference.optimiser import maximise
from pkfilter.inference.ratio_test import test
from pkfilter.inference.refitting import as_fit, replicate_options
from pkfilter.inference.result import Fit
from pkfilter.likelihood.problem import Options, Problem
from pkfilter.model.expression import ZERO, leaf, substitute
from pkfilter.model.spec import Spec
from pkfilter.model.storage import plain_number
from pkfilter.model.values import resolve

Record = dict[str, Any]

# What a simulated data set can cause. Anything else, such as a lack of memory, says nothing about the design.
_FAILURES = (PkfilterError, ArithmeticError, ValueError)

# What a replicate's test would warn of is counted in the study's tables.
warnings.filterwarnings("ignore", category=UserWarning, module=__name__)


class Replicate(NamedTuple):
    name: str
    design: Design | EventTable
    number: int  # from 1


@dataclass(frozen=True, eq=False)
class Experiment:
    """What the replicates share. `fitted` has the start values, and `null` the values to test, if any."""

    truth: Spec
    fitted: Spec
    null: Mapping[str, float]
    level: float
    options: Options

    def options_of(self, number: int) -> Options:
        """Designs share the seed, so their subjects have the same effects and a comparison between them is sharper."""
        return replicate_options(self.options, "study", number)

    def problem(self, replicate: Replicate) -> Problem:
        options = self.options_of(replicate.number)
        return Problem(self.fitted, read_data(simulate(self.truth, replicate.design, seed=options.seed)), options)

    def __call__(self, replicate: Replicate) -> Record:
        record: Record = {"design": replicate.name, "replicate": replicate.number, "failure": None}
        step = "the simulation"
        self.options.check_device()  # its absence is no failure of the design
        try:
            problem, step = self.problem(replicate), "the fit"
            fit = as_fit(maximise(problem, resolve(self.fitted), Effort()))
            record |= _estimates(fit, self.level)
            if self.null and fit.converged:
                step = "the test"
                record |= _tested(fit, self.null)
        except _FAILURES as error:
            record["failure"] = f"{step} stopped: {error}"
        return record


def _estimates(fit: Fit, level: float) -> Record:
    names = list(fit.cov.index)
    table = intervals(fit, names, level)
    return {
        "failure": fit.failure,
        "loglik": plain_number(fit.loglik.value),
        **{column: [*map(plain_number, table[column])] for column in ("estimate", "se", "low", "high")},
        "on_bound": [name in fit.on_bound for name in names],
    }


def _tested(fit: Fit, null: Mapping[str, float]) -> Record:
    """Where the null law needs a bootstrap, each replicate adds one draw of it to a pool for its design."""
    result = test(fit, null, replicates=1, workers=1)
    if not result.null_fit.converged:
        return {"failure": f"under the null, {result.null_fit.failure}"}
    law = {"pvalue": result.pvalue} if result.replicates is None else {"null_statistic": result.replicates[0]}
    return {name: plain_number(value) for name, value in {"statistic": result.statistic, **law}.items()}


def no_noise(spec: Spec) -> dict[str, float]:
    """The null hypothesis of no system noise: 0 for each free parameter that switches a diffusion off there."""
    loadings = [loading for state in spec.states for _, loading in state.diffusion]
    null = {}
    for parameter in spec.parameters:
        if loadings and not parameter.fixed and parameter.role == "plain" and parameter.lower == 0:
            switched = substitute(loadings, {leaf("parameter", parameter.name): 0})
            if any(loading is ZERO for loading in switched):
                null[parameter.name] = 0.0
                loadings = [old for old, new in zip(loadings, switched, strict=True) if new is not ZERO]
    return null
