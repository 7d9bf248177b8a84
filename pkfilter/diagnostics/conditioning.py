"""Draws of effects and paths given some observations, recorded at rows that need not be observed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pkfilter.blas import one_blas_thread
from pkfilter.data.binding import Indices
from pkfilter.data.timeline import OBSERVE, Timeline, build_timeline
from pkfilter.diagnostics.case import Case
from pkfilter.errors import ModelError
from pkfilter.filters.grid import Floats, Grid
from pkfilter.filters.paths import Paths
from pkfilter.likelihood.estimate import meet_target
from pkfilter.likelihood.faults import explain
from pkfilter.likelihood.posterior import Posterior, draw_posterior
from pkfilter.likelihood.problem import Problem
from pkfilter.likelihood.steps import PRECISION, choose_steps
from pkfilter.likelihood.tuning import Tuned, tune
from pkfilter.model.functions import abs, maximum

_ERROR = 0.05  # of one subject's log-likelihood
_FINER_AHEAD = 6
_LEAST_SD = 1e-4  # of the size of an endpoint's values


@dataclass(frozen=True, eq=False)
class Recording(Problem):
    """A problem that records the rows in `record`, and samples the subjects with no observations too."""

    record: NDArray[np.bool_]

    def __post_init__(self) -> None:
        """Paths can be drawn given no observation at all."""

    @cached_property
    def timeline(self) -> Timeline:
        return build_timeline(self.binding, True, self.record)

    @cached_property
    def informative(self) -> Indices:
        return np.arange(self.table.n_subjects)


@dataclass(frozen=True, eq=False)
class Conditioned:
    tuned: Tuned
    values: Floats
    logliks: Floats  # by subject

    def draws(self, count: int) -> Iterator[tuple[Posterior, Paths]]:
        for part in draw_posterior(self.tuned, self.values, count, paths=True):
            assert part.paths is not None
            yield part, part.paths


def with_paths(case: Case) -> Case:
    """The case on a filter that draws paths, which a Kalman filter does not.

    A Kalman filter also allows an assay with no error. Paths can only meet such values if they have a little room.
    """
    if not (case.spec.is_stochastic and case.problem.compiled.is_kalman):
        return case
    endpoints = []
    for i, endpoint in enumerate(case.spec.endpoints):
        size = np.abs(case.table.dv[case.observed][case.endpoint == i]).max(initial=0) or 1.0
        (centre, sd, *rest), floor = endpoint.law.arguments, _LEAST_SD * 10.0 ** np.floor(np.log10(size))
        endpoints.append(replace(endpoint, law=endpoint.law.of([centre, maximum(abs(sd), floor), *rest])))
    return Case(replace(case.spec, endpoints=tuple(endpoints)), case.table, replace(case.options, filter="guided"))


@one_blas_thread()
def condition(case: Case, record: NDArray[np.bool_]) -> Conditioned:
    """Tunes a sampler for each subject given its observations. Raises where the model cannot produce them."""
    problem, values = Recording(case.spec, case.table, case.options, record), case.values
    target = _ERROR * np.sqrt(case.table.n_subjects)
    modes, others = choose_steps(problem, values, target / 2)
    if problem.compiled.layout.has_steps and problem.options.dt is None:
        modes = modes.on(_finer_ahead(modes.grid)).solve(values, PRECISION)
    found = meet_target(tune(modes, others, values, "diagnostics"), values, "diagnostics", target)
    if faults := explain(found.tuned.sampler.modes, values, found.loglik, found.tally.lost):
        raise ModelError(faults[0])
    return Conditioned(found.tuned, values, problem.combine(values, found.loglik)[0])


def _finer_ahead(grid: Grid) -> Grid:
    """More steps after a subject's last observation, where no likelihood shows their error."""
    timeline = grid.timeline
    seen = np.cumsum(timeline.operations["kind"] == OBSERVE)
    ahead = (seen == seen[timeline.offsets[1:] - 1][timeline.subject]) & (timeline.operations["kind"] != OBSERVE)
    return grid.with_steps(np.where(ahead, _FINER_AHEAD, 1) * grid.steps)
