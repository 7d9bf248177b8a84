"""The Student-t law as a radial stretch of the normal one.

A standard normal vector u of length r maps to t = u ρ/r, with ρ² = ν (exp(r²/ν) − 1). In two dimensions t is exactly
Student-t; in others its density is off by the mild factor `log_correction`. Every random effect is thus a function of
standard normal numbers, and ν = ∞ is the identity.
"""

import math
from typing import Any

import numpy as np

from pkfilter.model.expression import Expr, Term, as_expr
from pkfilter.model.functions import abs, exp, expm1, lgamma, log, log1p, sqrt, where

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(20)


def _ratio(value: Expr, x: Expr) -> Expr:
    """value / x, where that tends to 1 at x = 0."""
    return where(abs(x) < 1e-300, 1, value / x)


def matched_scale(df: Expr) -> Expr:
    """The scale at which the variance is 1."""
    return sqrt(1 - 2 / df)


def stretch(squared_length: Expr, df: Expr) -> Expr:
    """ρ / r."""
    x = squared_length / df
    return sqrt(_ratio(expm1(x), x))


def squared_radius(squared_t: Term, df: Expr) -> Expr:
    """r² for a given ρ²: the inverse of the stretch."""
    x = squared_t / df
    return squared_t * _ratio(log1p(x), x)


def log_constant(df: Expr, dimensions: int) -> Expr:
    """The log of the t density at zero over the normal density there."""
    exact = lgamma((df + dimensions) / 2) - lgamma(df / 2) - dimensions / 2 * log(df / 2)
    return where(df > 1e5, dimensions * (dimensions - 2) / 4 / df, exact)


def log_correction(squared_length: Expr, df: Expr, dimensions: int) -> Expr:
    """The log of the density that u must have for t to be Student-t, over the standard normal density."""
    x = squared_length / df
    return log_constant(df, dimensions) + (dimensions - 2) / 2 * log(_ratio(-expm1(-x), x))


def log_density(t: Expr, df: Expr) -> Expr:
    return log_constant(df, 1) - 0.5 * math.log(2 * math.pi) - (1 + 1 / df) / 2 * squared_radius(t * t, df)


def log_upper_tail(t: Expr, df: Expr) -> Expr:
    """log P(T > t), by Gauss–Legendre quadrature over r, where the integrand is nearly normal."""
    r2 = squared_radius(t * t, df)
    start = sqrt(r2)
    half_width = 25 / (sqrt(r2 + 50) + start)
    total = as_expr(0)
    for position, weight in zip(_NODES, _WEIGHTS, strict=True):
        offset = half_width * (1 + position)
        x = (start + offset) ** 2 / df
        total = total + weight * exp(-offset * (start + offset / 2)) / sqrt(_ratio(-expm1(-x), x))
    tail = log_constant(df, 1) - 0.5 * math.log(2 * math.pi) - r2 / 2 + log(total * half_width)
    tail = where(abs(t) == math.inf, -math.inf, tail)
    return where(t < 0, log1p(-exp(tail)), tail)


def quantile(probability: Any, df: Any) -> Any:
    """A quantile of the variance-matched law."""
    from scipy.special import stdtrit

    return stdtrit(df, probability) * np.sqrt(1 - 2 / df)
