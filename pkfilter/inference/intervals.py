"""`intervals`: confidence intervals from a fit's standard errors, on scales that keep them within bounds."""

import math
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtri

from pkfilter.inference.arguments import between, reseeded
from pkfilter.inference.quantities import Quantity, as_quantities
from pkfilter.inference.result import Fit
from pkfilter.model.spec import Parameter

_STEP = 1e-3  # in standard errors


def intervals(fit: Fit, names: Any = None, level: float = 0.95) -> pd.DataFrame:
    """By name: `estimate`, `se`, `low`, `high` and `method`. `names` takes what `pk.profile` does.

    After a bootstrap these are percentile intervals. Otherwise they are Wald intervals: on the log of the distance from
    a single bound, on the logit between two, and on 1/df. A derived quantity has its standard error by the delta
    method. A parameter on its bound has no Wald interval, and one end is NaN: profile it.
    """
    fit, level = reseeded(fit, None), between(level, "level", 0, 1)
    rows = {quantity.name: _row(fit, quantity, level) for quantity in as_quantities(fit.spec, names)}
    return pd.DataFrame.from_dict(rows, orient="index", columns=["estimate", "se", "low", "high", "method"])


def _row(fit: Fit, quantity: Quantity, level: float) -> tuple[float, float, float, float, str]:
    value, name = float(quantity(fit.values)), quantity.parameter
    parameter = fit.spec.parameter(name) if name else Parameter(quantity.name, value)
    if any(_moves(fit, quantity, name) for group in fit.confounded for name in group):
        return value, math.inf, parameter.lower, parameter.upper, "not identified"
    if name in fit.on_bound:
        low, high = (end if math.isclose(value, end, abs_tol=0.011) else math.nan for end in _limits(parameter))
        return value, math.nan, low, high, "on its bound"
    if fit.bootstrap is not None:
        kept = fit.bootstrap[fit.bootstrap["converged"]].reindex(columns=fit.spec.names).fillna(fit.params)
        sample = np.sort(quantity(kept.to_numpy(float))) if len(kept) else np.array([np.nan])
        low, high = np.quantile(sample, [(1 - level) / 2, (1 + level) / 2], method="inverted_cdf")
        return value, fit.se[name] if name else pd.Series(sample).std(), low, high, "percentile"
    error = fit.se[name] if name else _delta_error(fit, quantity)
    (low, high), scale = _wald(parameter, value, error * ndtri((1 + level) / 2) * np.array([-1, 1]))
    return value, error, low, high, f"Wald{scale}"


def _limits(parameter: Parameter) -> tuple[float, float]:
    return parameter.lower, parameter.upper


def _wald(parameter: Parameter, value: float, offsets: np.ndarray) -> tuple[np.ndarray, str]:
    lower, upper = _limits(parameter)
    with np.errstate(divide="ignore", over="ignore"):
        if parameter.role == "df":
            return np.clip(1 / np.maximum(1 / value - offsets / value**2, 0), lower, upper), ", reciprocal"
        if math.isfinite(lower) and math.isfinite(upper):
            share, width = (value - lower) / (upper - lower), upper - lower
            return lower + width * expit(logit(share) + offsets / (width * share * (1 - share))), ", logit"
        if math.isfinite(bound := lower if math.isfinite(lower) else upper):
            return bound + (value - bound) * np.exp(offsets / (value - bound)), ", log"
    return value + offsets, ""


def _moves(fit: Fit, quantity: Quantity, name: str) -> bool:
    nudged = fit.params.mask(fit.params.index == name, 1.001 * fit.params + 1e-9)
    return bool(quantity(nudged.to_numpy()) != quantity(fit.values))


def _delta_error(fit: Fit, quantity: Quantity) -> float:
    """With the parameters that are on their bounds held there."""
    errors = fit.se[np.isfinite(fit.se) & (fit.se > 0)]
    if errors.empty:
        return math.nan
    steps = _STEP * errors.to_numpy()[:, None] * np.eye(len(fit.values))[fit.params.index.get_indexer(errors.index)]
    slopes = (quantity(fit.values + steps) - quantity(fit.values - steps)) / (2 * _STEP * errors)
    return float(np.sqrt(max(slopes @ fit.cov.loc[errors.index, errors.index] @ slopes, 0)))
