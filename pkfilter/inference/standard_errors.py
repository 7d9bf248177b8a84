"""Standard errors that do not rest on the model being true: the sandwich, and a bootstrap of subjects."""

import warnings
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from pkfilter.data.regimen import counted
from pkfilter.errors import OptionError, PkfilterError
from pkfilter.filters.grid import Floats
from pkfilter.inference.arguments import one_of, reseeded
from pkfilter.inference.objective import Effort
from pkfilter.inference.optimiser import begin_round, maximise
from pkfilter.inference.quantities import estimated
from pkfilter.inference.refitting import in_order, replicate_options, uncertainty
from pkfilter.inference.result import Fit
from pkfilter.likelihood.problem import Problem

METHODS = ("observed", "sandwich", "bootstrap")


def standard_errors(
    fit: Fit,
    method: str = "observed",
    *,
    replicates: int = 200,
    seed: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
) -> Fit:
    """The same fit, with `se` and `cov` by another method.

    "observed" inverts the observed information H. "sandwich" is H⁻¹ S H⁻¹, where S is the spread of the subjects'
    scores. "bootstrap" refits `replicates` resamples of the subjects, and keeps their estimates in `.bootstrap`.
    `seed` defaults to the fit's.
    """
    fit, method = reseeded(fit, seed), one_of(method, "method", METHODS)
    if method == fit.se_method == "observed" or not fit.n_parameters:
        return fit
    subjects = len(fit.problem.informative)
    if method != "observed" and subjects < 2:
        raise OptionError(f"The {method} compares subjects, and needs at least two with observations.")
    if method == "bootstrap":
        return _bootstrap(fit, counted(replicates, "replicates", 2), executor, workers or fit.options.threads)
    position = begin_round(fit.problem, fit.values, None, Effort())
    free = ~position.on_bound
    information = position.information()
    spread = None
    if method == "sandwich":
        centred = (position.scores - position.scores.mean(axis=0))[:, free]
        spread = centred.T @ centred * subjects / (subjects - 1)
    return replace(fit, **uncertainty(position, information, spread), se_method=method, bootstrap=None)


def _bootstrap(fit: Fit, replicates: int, executor: Executor | None, workers: int | None) -> Fit:
    results = in_order(partial(_refit, fit), range(replicates), executor, workers, "bootstrap", "resamples")
    values, converged = map(np.array, zip(*results, strict=True))
    estimates = pd.DataFrame(values, columns=fit.spec.names)[estimated(fit.spec)]
    if not converged.all():
        warnings.warn(
            f"{(~converged).sum()} of {replicates} resamples did not converge, and the standard errors leave them out. "
            "They are in .bootstrap.",
            stacklevel=3,
        )
    kept = estimates[converged]
    cov = kept.cov()
    # A search along a ridge stays where it starts, which would make a confounded parameter look precise.
    blind = np.isinf(kept).any() | kept.columns.isin([name for group in fit.confounded for name in group])
    bound = kept.columns.isin(fit.on_bound)  # there the bootstrap is not consistent
    cov.loc[blind | bound] = cov.loc[:, blind | bound] = np.nan
    cov = cov.mask(np.diag(blind & ~bound), np.inf)
    return replace(fit, cov=cov, se_method="bootstrap", bootstrap=estimates.assign(converged=converged))


def _refit(fit: Fit, number: int) -> tuple[Floats, bool]:
    options, subjects = replicate_options(fit.options, "resample", number), fit.problem.informative
    chosen = np.random.default_rng(options.seed).choice(subjects, len(subjects))
    table = fit.data.take(chosen, labels=np.arange(1, len(chosen) + 1))
    try:
        optimum = maximise(Problem(fit.spec, table, options), fit.values, Effort())
    except PkfilterError:
        return np.full(len(fit.values), np.nan), False
    return optimum.position.point.values, optimum.failure is None
