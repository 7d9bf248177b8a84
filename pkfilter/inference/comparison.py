"""`compare`: ranks fits to the same observations."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.errors import DataError, OptionError
from pkfilter.inference.arguments import between, reseeded
from pkfilter.inference.differences import Case, differences
from pkfilter.inference.result import Fit
from pkfilter.likelihood.problem import Problem


def compare(*fits: Any, names: Sequence[str] | None = None, mcse: float = 0.1, seed: int | None = None) -> pd.DataFrame:
    """A row for each fit, from the lowest AIC to the highest. `fits` may also be one mapping from names to fits.

    `delta_loglik`, `delta_aic` and `delta_bic` are relative to the first row. `delta_mcse` is the Monte Carlo error of
    `delta_loglik`, refined to `mcse` for every pair; that of the other two is twice it. `mcse` is the error of `loglik`
    alone, most of which the fits share. `seed` defaults to the first fit's, and is in the frame's `attrs`.
    """
    if len(fits) == 1 and isinstance(fits[0], Mapping):
        names, fits = names or list(fits[0]), tuple(fits[0].values())
    elif len(fits) == 1 and isinstance(fits[0], list | tuple):
        fits = tuple(fits[0])
    if len(fits) < 2:
        raise OptionError("compare needs two or more fits.")
    labels = [f"fit {i + 1}" for i in range(len(fits))] if names is None else list(names)
    if isinstance(names, str) or len(set(labels)) != len(fits) or len(labels) != len(fits):
        raise OptionError(f"names must be a list of {len(fits)} different names, one for each fit.")
    mcse, seed = between(mcse, "mcse", 0), reseeded(fits[0], seed).seed
    fits = tuple(reseeded(fit, seed) for fit in fits)
    for label, fit in zip(labels, fits, strict=True):
        _refuse_other_data(fits[0], fit, f"{labels[0]} and {label}")
        if not fit.converged:
            warnings.warn(f"{label} did not converge, so it may rank too low: {fit.failure}.", stacklevel=2)
    found = differences([_case(fit, fits[0], mcse) for fit in fits], "compare", mcse)
    sizes = np.array([fit.n_parameters for fit in fits])
    aic, bic = (cost * sizes - 2 * found.logliks for cost in (2, math.log(len(fits[0].problem.informative))))
    best = int(aic.argmin())
    columns = {
        "parameters": sizes,
        "loglik": found.logliks,
        "mcse": found.own_errors,
        "delta_loglik": found.logliks - found.logliks[best],
        "delta_mcse": found.errors[best],
        "aic": aic,
        "delta_aic": aic - aic[best],
        "bic": bic,
        "delta_bic": bic - bic[best],
        "converged": [fit.converged for fit in fits],
    }
    frame = pd.DataFrame(columns, pd.Index(labels, name="fit")).sort_values("aic", kind="stable")
    frame.attrs["seed"] = seed
    return frame


def _case(fit: Fit, first: Fit, mcse: float) -> Case:
    """With its subjects in the first fit's order, so that their errors pair up."""
    subjects = fit.data.subjects.astype(str).get_indexer(first.data.subjects[first.problem.informative].astype(str))
    options = replace(fit.options, effects="importance")  # a Laplace fit is ranked by its true likelihood
    return Case.planned(Problem(fit.spec, fit.data.take(subjects), options), fit.values, mcse / 2)


def _observations(fit: Fit) -> pd.DataFrame:
    table = fit.data
    columns = {"TIME": table.time, "DV": table.dv, "CENS": table.cens, "LIMIT": table.limit}
    frame = pd.DataFrame({"ID": table.subjects.astype(str).repeat(np.diff(table.offsets)), **columns})[table.observed]
    return frame.sort_values(list(frame.columns), ignore_index=True)


def _refuse_other_data(first: Fit, other: Fit, both: str) -> None:
    """Covariates and doses may be coded differently: a likelihood is a density of the observations alone."""
    one, two = _observations(first), _observations(other)
    advice = "Likelihoods can be compared only on the same observations, on the same scale."
    if len(one) != len(two):
        raise DataError(f"{both} are fits to different data, with {len(one):,} and {len(two):,} observations. {advice}")
    same = np.isclose(one.iloc[:, 1:], two.iloc[:, 1:], rtol=1e-9, atol=0, equal_nan=True).all(axis=1)
    if not (same := same & (one["ID"] == two["ID"])).all():
        row = one[~same].iloc[0]
        raise DataError(f"{both} are fits to different data: see subject {row['ID']} at time {row['TIME']:g}. {advice}")
