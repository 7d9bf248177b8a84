"""Elementary functions in terms of arithmetic and bit operations, so that they run in vector registers.

A call into the C library would take one lane at a time. These are accurate to a few units in the last place.
The bit operations are "power_of_two" (of a whole number), "exponent" and "mantissa" (in [1, 2)).
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from pkfilter.model.expression import Expr, apply, as_expr
from pkfilter.model.functions import abs, floor, maximum, minimum, sqrt, where

INF = math.inf
_LN2_HEAD = math.floor(math.log(2) * 2**32) / 2**32  # exact when multiplied by an exponent
_LN2_REST = 1.9082149292705877e-10
_PI_HEAD = math.floor(math.pi * 2**25) / 2**25
_PI_REST = math.pi - _PI_HEAD + math.sin(math.pi)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Σ coefficients[k] x^k. The even and odd halves are separate chains, which the processor overlaps."""
    square = x * x
    even, odd = as_expr(0), as_expr(0)
    for coefficient in reversed(coefficients[::2]):
        even = even * square + coefficient
    for coefficient in reversed(coefficients[1::2]):
        odd = odd * square + coefficient
    return even + x * odd


@cache
def _fitted(function: Callable[..., Any], degree: int) -> list[float]:
    """The coefficients of the polynomial that interpolates `function` at Chebyshev points of [−1, 1]."""
    return list(np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebinterpolate(function, degree)))


def exp(x: Expr) -> Expr:
    """Results below 1e-307 are zero."""
    k = floor(x * (1 / math.log(2)) + 0.5)
    rest = x - k * _LN2_HEAD - k * _LN2_REST
    value = polynomial(rest, [2 / math.factorial(n) for n in range(13)]) * apply("power_of_two", k - 1)
    return where(x < -707, 0, where(x > 709.78, INF, value))


def expm1(x: Expr) -> Expr:
    return where(abs(x) < 0.35, x * polynomial(x, [1 / math.factorial(n) for n in range(1, 14)]), exp(x) - 1)


def log(x: Expr) -> Expr:
    """e log 2 + 2 atanh((m − 1)/(m + 1)), for x = m 2^e with m near 1."""
    tiny = x < 1e-300
    scaled = where(tiny, x * 2.0**100, x)
    mantissa = apply("mantissa", scaled)
    high = mantissa > math.sqrt(2)
    mantissa = where(high, mantissa / 2, mantissa)
    s = (mantissa - 1) / (mantissa + 1)
    exponent = apply("exponent", scaled) + high - where(tiny, 100, 0)
    value = exponent * math.log(2) + s * polynomial(s * s, [2 / (2 * n + 1) for n in range(10)])
    return where((x > 0) & (x < INF), value, where(x == 0, -INF, where(x < 0, math.nan, x)))


def log1p(x: Expr) -> Expr:
    rounded = 1 + x
    return where((rounded == 1) | (x == INF), x, log(rounded) * (x / (rounded - 1)))


def power(base: Expr, exponent: Expr) -> Expr:
    if exponent.op == "constant" and math.fabs(exponent.value) <= 16 and (2 * exponent.value).is_integer():
        n = exponent.value
        if n < 0:
            return 1 / power(base, -exponent)
        if n in (0, 0.5, 1):
            return {0: as_expr(1), 0.5: sqrt(base), 1: base}[n]
        half = as_expr(max(n // 2, 1))
        return power(base, half) * power(base, exponent - half)
    sign = where(floor(exponent) == exponent, 1 - 2 * (exponent - 2 * floor(exponent / 2)), math.nan)
    return where(exponent == 0, 1, exp(exponent * log(abs(base))) * where(base < 0, sign, 1))


def _shifted_sine(x: Expr, shift: float) -> Expr:
    """sin(x + shift π)."""
    k = floor(x * (1 / math.pi) + (shift + 0.5))
    rest = x - (k - shift) * _PI_HEAD - (k - shift) * _PI_REST
    series = polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(11)])
    return rest * series * (1 - 2 * (k - 2 * floor(k / 2)))


def lgamma(x: Expr) -> Expr:
    """Stirling's series, after a shift that takes small arguments past 10."""
    small = x < 10
    z = where(small, x + 10, x)
    series = polynomial(1 / (z * z), [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360]) / z
    rising = where(small, math.prod((x + n for n in range(1, 10)), start=x), 1)
    value = (z - 0.5) * log(z) - z + 0.5 * math.log(2 * math.pi) + series - log(rising)
    return where(x < 0, math.nan, where(x == INF, INF, value))


def _scaled_tail(position: np.ndarray) -> np.ndarray:
    from scipy.special import erfcx

    t = (position + 1) / 2
    return erfcx(3 / t - 3) / (2 * t)


def log_ndtr(x: Expr) -> Expr:
    """Φ(−|x|) = exp(−x²/2) t P(t), where t = 3/(3 + |x|/√2) and P is smooth on [0, 1]."""
    t = 3 / (3 + abs(x) / math.sqrt(2))
    scaled = t * polynomial(2 * t - 1, _fitted(_scaled_tail, 21))
    return where(x < 0, log(scaled) - 0.5 * x * x, log1p(-scaled * exp(-0.5 * x * x)))


_QUANTILE_SHIFT = 2.0
_QUANTILE_RANGE = (math.sqrt(_QUANTILE_SHIFT), math.sqrt(_QUANTILE_SHIFT + 31 * math.log(2)))


def _quantile_ratio(position: np.ndarray) -> np.ndarray:
    from scipy.special import erfinv

    root = np.interp(position, [-1, 1], _QUANTILE_RANGE)
    x = np.sqrt(-np.expm1(_QUANTILE_SHIFT - root**2))
    return math.sqrt(2) * erfinv(x) / x


def _log_of_mantissa(position: np.ndarray) -> np.ndarray:
    return np.log((position + 3) / 2)


def normal_quantile(x: Expr) -> Expr:
    """Φ⁻¹((1 + x)/2) for |x| ≤ 1 − 2⁻³², to 1e-6: x times a polynomial in √(2 − log(1 − x²))."""
    low, high = _QUANTILE_RANGE
    inside = 1 - x * x
    fraction = polynomial(2 * apply("mantissa", inside) - 3, _fitted(_log_of_mantissa, 7))
    root = sqrt(_QUANTILE_SHIFT - apply("exponent", inside) * math.log(2) - fraction)
    return x * polynomial(root * (2 / (high - low)) - (high + low) / (high - low), _fitted(_quantile_ratio, 15))


def clip(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    return minimum(maximum(x, low), high)


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "pow": power,
    "sin": lambda x: _shifted_sine(x, 0),
    "cos": lambda x: _shifted_sine(x, 0.5),
    "lgamma": lgamma,
    "log_ndtr": log_ndtr,
}
