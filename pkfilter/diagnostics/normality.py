"""Tests of one endpoint's residuals against independent standard normal numbers."""

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri, stdtr

from pkfilter.diagnostics.bins import bin_numbers
from pkfilter.filters.grid import Floats

MEANINGS = {
    "mean": "the mean is not 0: the predictions are off",
    "sd": "the SD is not 1: the model's variability is off",
    "trend": "the mean changes over time, which points to the structural model",
    "lag": "neighbours are correlated, which points to missing system noise or structure",
    "shape": "the shape is not normal: look at outliers and the error law",
}
_TWO_SIDED = np.array([name in ("mean", "sd", "lag") for name in MEANINGS])


def check_normality(residuals: Floats, times: Floats, subjects: np.ndarray) -> dict[str, float]:
    """Summaries and p-values of `residuals[0]`.

    Further rows are the residuals of simulated studies, which then give each test its null mean and SD. NPDE need
    that: they are uncorrelated but not independent, since a subject's effects also set the size of its noise.
    """
    from scipy.stats import shapiro

    z, n = residuals.astype(float), residuals.shape[1]
    centred = z - z.mean(axis=1, keepdims=True)
    squares = (centred**2).sum(axis=1)
    bins = pd.get_dummies(bin_numbers(times)).to_numpy(float)
    trend = ((centred @ bins) ** 2 / bins.sum(axis=0)).sum(axis=1)
    neighbours = subjects[1:] == subjects[:-1]
    with np.errstate(all="ignore"):
        lag = (centred[:, 1:] * centred[:, :-1])[:, neighbours].sum(axis=1) / neighbours.sum() / (squares / n)
        # Shapiro and Wilk's p-value holds up to 5,000 values.
        shape = [shapiro(row[:: n // 5000 + 1]).pvalue if n > 2 and np.ptp(row) else np.nan for row in z]
        scores = np.column_stack(
            [
                z.mean(axis=1) * np.sqrt(n),
                _chi_square_score(squares, n - 1),
                _chi_square_score(trend, bins.shape[1] - 1),
                lag * np.sqrt(neighbours.sum()),
                -ndtri(np.clip(shape, 1e-300, 1 - 1e-9)),
            ]
        )
        own, null = scores[0], scores[1:]
        if len(null):
            own = (own - null.mean(axis=0)) / null.std(axis=0, ddof=1)
        own = np.where(_TWO_SIDED, np.abs(own), own)
        p = (1 + _TWO_SIDED) * (stdtr(len(null) - 1, -own) if len(null) else ndtr(-own))
        summary = {"n": n, "mean": z[0].mean(), "sd": np.sqrt(squares[0] / (n - 1)), "lag_1": lag[0]}
    return summary | {f"p_{name}": value for name, value in zip(MEANINGS, p, strict=True)}


def _chi_square_score(statistic: Floats, df: int) -> Floats:
    """Wilson and Hilferty's standard normal equivalent."""
    return (np.cbrt(statistic / df) - 1 + 2 / (9 * df)) / np.sqrt(2 / (9 * df)) if df else statistic * np.nan
