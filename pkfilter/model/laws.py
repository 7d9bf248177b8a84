"""The laws of observations and of initial states. Each is defined here once, for filters, simulation and residuals.

A law is a function of its `features`: the few numbers through which the model reaches the density.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from pkfilter.errors import ModelError
from pkfilter.model import student
from pkfilter.model.evaluate import evaluate
from pkfilter.model.expression import ONE, Expr, Term, as_expr, largest_parts, leaf, loop, substitute
from pkfilter.model.functions import abs, exp, expm1, floor, lgamma, log, log1p, log_ndtr, maximum, minimum, where

INF = math.inf
OBSERVED = leaf("observed")


class Law:
    """The distribution of one observation, given the state."""

    arguments: tuple[Expr, ...]
    labels: tuple[str, ...]
    discrete = False
    censorable = True
    normals = 0  # the standard normal numbers that make one draw of an initial state; 0 where it cannot be one

    @classmethod
    def of(cls, arguments: Sequence[Expr]) -> Self:
        """The law with exactly these arguments."""
        law = cls.__new__(cls)
        law.arguments = tuple(arguments)
        return law

    def __repr__(self) -> str:
        parts = (f"{label}={value!r}" for label, value in zip(self.labels, self.arguments, strict=False))
        return f"{type(self).__name__}({', '.join(parts)})"

    @property
    def centre(self) -> Expr:
        """What `predict` reports: the mean, or the median of a log-normal law."""
        return self.arguments[0]

    @property
    def features(self) -> tuple[Expr, ...]:
        return self.arguments

    def log_density(self, y: Expr, features: Sequence[Expr]) -> Expr:
        raise NotImplementedError

    def log_between(self, lower: Expr, upper: Expr, features: Sequence[Expr]) -> Expr:
        """log P(lower < Y < upper). Either end may be infinite."""
        raise NotImplementedError

    def scales(self, features: Sequence[Expr]) -> list[Expr]:
        """For each feature, a distance over which the log density is close to quadratic."""
        raise NotImplementedError

    def information(self, y: Expr, features: Sequence[Expr]) -> list[Expr]:
        """For each feature, a positive stand-in for the curvature of the log density."""
        raise NotImplementedError

    def quantile(self, probability: Any, features: Sequence[Any]) -> Any:
        """The inverse distribution function, on NumPy values."""
        raise NotImplementedError

    def from_normals(self, z: Sequence[Expr]) -> Expr:
        """A draw, as a function of standard normal numbers."""
        raise NotImplementedError


class LocationScale(Law):
    """transform(Y) = location + |sd| × a symmetric variable of variance 1. The features begin (location, sd)."""

    def transform(self, y: Expr) -> Expr:
        return y

    def log_standard(self, z: Expr, features: Sequence[Expr]) -> Expr:
        return -0.5 * z * z - 0.5 * math.log(2 * math.pi)

    def log_upper_tail(self, z: Expr, features: Sequence[Expr]) -> Expr:
        return log_ndtr(-z)

    def log_density(self, y: Expr, features: Sequence[Expr]) -> Expr:
        residual, sd = self.transform(y) - features[0], abs(features[1])
        point_mass = where(residual == 0, INF, -INF)
        return where(sd == 0, point_mass, self.log_standard(residual / sd, features) - log(sd))

    def log_between(self, lower: Expr, upper: Expr, features: Sequence[Expr]) -> Expr:
        ends = [self.transform(lower), self.transform(upper)]
        a, b = (where(abs(end) == INF, end, (end - features[0]) / abs(features[1])) for end in ends)
        # By symmetry, work in the upper tail, where neither probability rounds to 1.
        near, far = (self.log_upper_tail(where(a + b < 0, -other, end), features) for end, other in ((a, b), (b, a)))
        return where(near == -INF, -INF, near + log(-expm1(far - near)))

    def scales(self, features: Sequence[Expr]) -> list[Expr]:
        return [abs(features[1]), abs(features[1]), *(0.1 * extra for extra in features[2:])]

    def information(self, y: Expr, features: Sequence[Expr]) -> list[Expr]:
        return [1 / features[1] ** 2, 2 / features[1] ** 2]

    def quantile(self, probability: Any, features: Sequence[Any]) -> Any:
        from scipy.special import ndtri

        return features[0] + np.abs(features[1]) * ndtri(probability)

    def from_normals(self, z: Sequence[Expr]) -> Expr:
        return self.arguments[0] + self.arguments[1] * z[0]


def _checked_sd(sd: Term) -> Expr:
    value = as_expr(sd)
    if value.op == "constant" and not value.value >= 0:
        raise ModelError(f"sd is a standard deviation and cannot be {value.value:g}.")
    return value


class Normal(LocationScale):
    """Y = mean + sd × N(0, 1)."""

    labels = ("mean", "sd")
    normals = 1

    def __init__(self, mean: Term, sd: Term) -> None:
        self.arguments = (as_expr(mean), _checked_sd(sd))


class LogNormal(LocationScale):
    """Y = median × exp(sd × N(0, 1)). Where the median is not positive, Y is 0."""

    labels = ("median", "sd")
    normals = 1

    def __init__(self, median: Term, sd: Term) -> None:
        self.arguments = (as_expr(median), _checked_sd(sd))

    @property
    def features(self) -> tuple[Expr, ...]:
        return self.transform(self.arguments[0]), self.arguments[1]

    def transform(self, y: Expr) -> Expr:
        return log(y if y.op == "exp" else maximum(y, 0))

    def log_density(self, y: Expr, features: Sequence[Expr]) -> Expr:
        return where(y > 0, super().log_density(y, features) - self.transform(y), -INF)

    def quantile(self, probability: Any, features: Sequence[Any]) -> Any:
        return np.exp(super().quantile(probability, features))

    def from_normals(self, z: Sequence[Expr]) -> Expr:
        return self.arguments[0] * exp(self.arguments[1] * z[0])


class StudentT(LocationScale):
    """A Student-t law whose standard deviation is `sd`. With `df` alone, it is the law of random effects."""

    labels = ("mean", "sd", "df")
    normals = 2

    def __init__(self, mean: Term | None = None, sd: Term | None = None, *, df: Term) -> None:
        degrees = as_expr(df)
        if degrees.op == "constant" and not degrees.value > 2:
            raise ModelError(f"df must be above 2 for the variance to exist, but it is {degrees.value:g}.")
        if (mean is None) != (sd is None):
            raise ModelError("StudentT takes mean, sd and df for an observation, or df alone for a random effect.")
        self.arguments = (degrees,) if sd is None else (as_expr(mean), _checked_sd(sd), degrees)

    def __repr__(self) -> str:
        return super().__repr__() if len(self.arguments) > 1 else f"StudentT(df={self.df!r})"

    @property
    def df(self) -> Expr:
        return self.arguments[-1]

    def log_standard(self, z: Expr, features: Sequence[Expr]) -> Expr:
        scale = student.matched_scale(features[2])
        return student.log_density(z / scale, features[2]) - log(scale)

    def log_upper_tail(self, z: Expr, features: Sequence[Expr]) -> Expr:
        return student.log_upper_tail(z / student.matched_scale(features[2]), features[2])

    def information(self, y: Expr, features: Sequence[Expr]) -> list[Expr]:
        mean, sd, df = features
        reweighted = (1 + 1 / df) / ((1 - 2 / df) * sd**2 + (y - mean) ** 2 / df)
        return [reweighted, 2 / (1 + 3 / df) / sd**2, as_expr(0)]

    def quantile(self, probability: Any, features: Sequence[Any]) -> Any:
        return features[0] + np.abs(features[1]) * student.quantile(probability, features[2])

    def from_normals(self, z: Sequence[Expr]) -> Expr:
        t = z[0] * student.stretch(z[0] ** 2 + z[1] ** 2, self.df)
        return super().from_normals([t * student.matched_scale(self.df)])


class Poisson(Law):
    """A count with mean `rate`."""

    labels = ("rate",)
    discrete = True

    def __init__(self, rate: Term) -> None:
        self.arguments = (as_expr(rate),)

    def log_density(self, y: Expr, features: Sequence[Expr]) -> Expr:
        rate = features[0]
        mass = where((y == 0) & (rate >= 0), 0, y * log(rate)) - rate - lgamma(y + 1)
        return where((y >= 0) & (floor(y) == y), mass, -INF)

    def log_between(self, lower: Expr, upper: Expr, features: Sequence[Expr]) -> Expr:
        rate = features[0]
        first, last = maximum(floor(lower) + 1, 0), -floor(-upper) - 1
        peak = minimum(maximum(floor(rate), first), last)

        def beside(name: str, direction: int, end: Expr) -> Expr:
            """The sum of the masses on one side of the largest, relative to it."""

            def add(values: list[Expr]) -> list[Expr]:
                count, mass, total = values
                mass = mass * (rate / (count + 1) if direction > 0 else count / rate)
                return [count + direction, mass, total + mass]

            return loop(name, [peak, 1, 0], lambda v: (direction * (end - v[0]) > 0) & (v[1] > 1e-17), add)[2]

        total = self.log_density(peak, features) + log1p(beside("above", 1, last) + beside("below", -1, first))
        return where(first <= last, total, -INF)

    def scales(self, features: Sequence[Expr]) -> list[Expr]:
        return [features[0]]

    def information(self, y: Expr, features: Sequence[Expr]) -> list[Expr]:
        return [1 / features[0]]

    def quantile(self, probability: Any, features: Sequence[Any]) -> Any:
        from scipy.stats import poisson

        return poisson.ppf(probability, features[0])


class Bernoulli(Law):
    """1 with probability `p`, else 0."""

    labels = ("p",)
    discrete = True

    def __init__(self, p: Term) -> None:
        self.arguments = (as_expr(p),)

    def log_density(self, y: Expr, features: Sequence[Expr]) -> Expr:
        return where((y == 0) | (y == 1), self.log_between(y - 0.5, y + 0.5, features), -INF)

    def log_between(self, lower: Expr, upper: Expr, features: Sequence[Expr]) -> Expr:
        p = features[0]
        mass = ((lower < 0) & (upper > 0)) * (1 - p) + ((lower < 1) & (upper > 1)) * p
        return where((p >= 0) & (p <= 1), log(mass), math.nan)

    def scales(self, features: Sequence[Expr]) -> list[Expr]:
        return [features[0] * (1 - features[0])]

    def information(self, y: Expr, features: Sequence[Expr]) -> list[Expr]:
        return [1 / self.scales(features)[0]]

    def quantile(self, probability: Any, features: Sequence[Any]) -> Any:
        return np.where((features[0] >= 0) & (features[0] <= 1), probability > 1 - features[0], np.nan)


class Custom(Law):
    """A law from any normalised log density, written as a function of the observed value `y`.

    `centre` is a typical value: `predict` reports it, and simulation searches around it. The density is zero outside
    `support`. A `discrete` law lives on the whole numbers. Censored rows need `cdf`, a function giving P(Y ≤ y).
    """

    labels = ("centre", "log_density")

    def __init__(
        self,
        log_density: Callable[[Expr], Term],
        centre: Term,
        support: tuple[float, float] = (-INF, INF),
        discrete: bool = False,
        cdf: Callable[[Expr], Term] | None = None,
    ) -> None:
        if not callable(log_density) or not as_expr(log_density(OBSERVED)).uses("observed"):
            raise ModelError("Custom takes a function of the observed value, such as lambda y: -abs(y - conc) / b.")
        if not support[0] < support[1]:
            raise ModelError(f"support is (lowest, highest), but it is {support!r}.")
        parts = (centre, log_density(OBSERVED), *support, bool(discrete), *([cdf(OBSERVED)] if cdf else []))
        self.arguments = tuple(map(as_expr, parts))

    @property
    def discrete(self) -> bool:  # type: ignore[override]
        return self.arguments[4] is ONE

    @property
    def censorable(self) -> bool:  # type: ignore[override]
        return len(self.arguments) > 5

    @property
    def features(self) -> tuple[Expr, ...]:
        parts = largest_parts([self.arguments[1], *self.arguments[5:]], lambda e: not e.uses("observed"))
        return self.centre, *(part for part in parts if part is not self.centre)

    def _at(self, formula: Expr, y: Expr, features: Sequence[Expr]) -> Expr:
        known = {old: new for old, new in zip(self.features, features, strict=True) if old.leaves}
        return substitute([formula], {OBSERVED: y, **known})[0]

    def log_density(self, y: Expr, features: Sequence[Expr]) -> Expr:
        inside = (y >= self.arguments[2]) & (y <= self.arguments[3]) & ((floor(y) == y) | (not self.discrete))
        return where(inside, self._at(self.arguments[1], y, features), -INF)

    def log_between(self, lower: Expr, upper: Expr, features: Sequence[Expr]) -> Expr:
        def cdf(y: Expr) -> Expr:
            inside = self._at(self.arguments[5], y, features)
            return where((y < self.arguments[2]) | (y == -INF), 0, where(y >= self.arguments[3], 1, inside))

        return log(cdf(-floor(-upper) - 1) - cdf(floor(lower)) if self.discrete else cdf(upper) - cdf(lower))

    def scales(self, features: Sequence[Expr]) -> list[Expr]:
        return [abs(feature) * 0.1 + 1e-6 for feature in features]

    def information(self, y: Expr, features: Sequence[Expr]) -> list[Expr]:
        """2/δ², for the δ at which the second difference of the log density is 2. That holds at a kink too."""

        def width(i: int) -> Expr:
            def adjust(values: list[Expr]) -> list[Expr]:
                left, delta = values
                ends = (
                    self.log_density(y, [*features[:i], features[i] + x, *features[i + 1 :]]) for x in (delta, -delta)
                )
                bend = 2 * self.log_density(y, features) - sum(ends)
                factor = where(bend < INF, minimum(maximum(2 / maximum(bend, 1e-9), 0.01), 100), 0.1)
                return [left - 1, delta * factor ** (left / 32)]

            return loop("width", [16, self.scales(features)[i]], lambda values: values[0] > 0, adjust)[1]

        return [2 / width(i) ** 2 for i in range(len(features))]

    def quantile(self, probability: Any, features: Sequence[Any]) -> Any:
        from pkfilter.model.inversion import invert_density

        slots = [leaf("feature", i) for i in range(len(features))]
        formula = self.log_density(OBSERVED, slots)

        def log_density(y: Any, values: Sequence[Any]) -> Any:
            return evaluate(formula, lambda symbol: y if symbol is OBSERVED else values[symbol.name])

        support = (self.arguments[2].value, self.arguments[3].value)
        return invert_density(log_density, probability, features, support, self.discrete)


LAWS: dict[str, type[Law]] = {law.__name__: law for law in (Normal, LogNormal, StudentT, Poisson, Bernoulli, Custom)}
