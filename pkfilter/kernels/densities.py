"""What the guides need to know of an observation's density, near a path."""

import math
from collections.abc import Callable, Sequence

from pkfilter.kernels.flows import Vector, finite_or_zero
from pkfilter.model.expression import ZERO, Expr, as_expr, substitute
from pkfilter.model.functions import maximum, sqrt
from pkfilter.model.laws import Custom, Law

_SCALING = 0.02  # the step of a third difference, in the log of the states


class Density:
    """The log density of `y`, or of the interval `bounds` if it is censored, as a function of the law's features."""

    def __init__(self, law: Law, features: Vector, y: Expr, bounds: tuple[Expr, Expr] | None) -> None:
        self.features, self.censored = features, bounds is not None
        self.at: Callable[[Vector], Expr] = lambda values: (
            law.log_density(y, values) if bounds is None else law.log_between(*bounds, values)
        )
        self.value = self.at(features)
        # The value, slope and curvature of each feature that is random.
        self.described: list[tuple[Expr, Expr, Expr]] = []
        for i, (feature, scale, known) in enumerate(
            zip(features, law.scales(features), law.information(y, features), strict=True)
        ):
            if feature.uses("state", "normal", "row"):
                h = 1e-3 * scale
                up, down = (self.at([*features[:i], feature + step, *features[i + 1 :]]) for step in (h, -h))
                slope, bend = (up - down) * (0.5 / h), (2 * self.value - up - down) * (0.5 / h) ** 2 * 4
                if self.censored or not isinstance(law, Custom):
                    known = maximum(bend, 0 if self.censored else known)
                self.described.append((feature, finite_or_zero(slope), finite_or_zero(known)))

    def one_sidedness(self, states: Vector) -> Expr:
        """From 0 to 1: how nearly the density is flat on one side, as it is when censored or close to zero.

        It changes slowly, or the Monte Carlo error would bend with the parameters, and spoil standard errors.
        """
        if self.censored:
            return as_expr(1)
        at_zero = self.at(substitute(self.features, dict.fromkeys(states, 0.0)))
        return finite_or_zero(1 / (1 + (maximum(self.value - at_zero, 0) / 10) ** 2))

    def skewness(self, in_logs: Sequence[Expr]) -> Expr:
        """The third derivative along the log of the states `in_logs`, in units of the first feature's error."""
        if not any(feature.leaves & set(in_logs) for feature in self.features):
            return ZERO

        def scaled(exprs: Vector, steps: int) -> Vector:
            return substitute(exprs, {x: x * math.exp(steps * _SCALING) for x in in_logs})

        odd = [self.at(scaled(self.features, steps)) - self.at(scaled(self.features, -steps)) for steps in (1, 2)]
        feature, _, curvature = self.described[0]
        unit = (scaled([feature], 1)[0] - feature) * sqrt(curvature)
        return finite_or_zero((0.5 * odd[1] - odd[0]) / unit**3)
