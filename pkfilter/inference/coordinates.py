"""The free parameters as a point x in a box, every point of which is a valid model.

| Parameter | x |
|---|---|
| strictly positive, or with a bound at which the model fails | the log of the distance to the bound |
| a standard deviation | log(1 + (θ/s)²)/2: linear in the variance near zero, where the slope in θ vanishes |
| any other with one bound | asinh(distance/s) |
| with two bounds, or none | linear |
| df | −2 log(1 − 2/df): 0 for the normal law, and linear in the log of an SD that diverges towards df = 2 |
| correlations | partial correlations |
| shares | the fraction of what the earlier ones leave |
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pkfilter.filters.grid import Floats
from pkfilter.model.evaluate import evaluate_all
from pkfilter.model.expression import Expr
from pkfilter.model.laws import Law, LocationScale
from pkfilter.model.spec import Block, Parameter, Spec
from pkfilter.model.values import correlation_matrix

_REACH = 30.0  # of an unbounded log scale, either way
_MOST_CORRELATION = 0.999
LEAST_DF = 2.01


class Axis(NamedTuple):
    name: str
    to_value: Callable[[Any], Any]
    to_x: Callable[[Any], Any]
    low: float
    high: float
    is_variance: bool = False


def standard_deviations(spec: Spec) -> list[str]:
    """The parameters from 0 up whose sign does not matter to the likelihood, so that it is flat at zero."""
    laws = [e.law for e in spec.endpoints] + [s.initial for s in spec.states if isinstance(s.initial, Law)]
    spreads = [law.arguments[1] for law in laws if isinstance(law, LocationScale)]
    loadings = [dict(state.diffusion) for state in spec.states]
    covariances = [sum(a[m] * b[m] for m in a if m in b) for a in loadings for b in loadings]
    signed = {*spreads, *(loading for each in loadings for loading in each.values())}
    exprs = [e for e in spec.expressions if e not in signed] + [s.drift for s in spec.states]
    exprs += (
        [law.centre for law in laws] + [abs(sd) for sd in spreads] + [c for c in covariances if isinstance(c, Expr)]
    )
    candidates = [p.name for p in spec.parameters if p.role == "plain" and p.lower == 0]
    generator, points = np.random.default_rng(0), dict[Expr, Any]()

    def lookup(symbol: Expr) -> Any:
        """Row 0 is the same few random points throughout, and row i + 1 has the sign of candidate i reversed."""
        if symbol not in points:
            flipped = [symbol.op == "parameter" and name == symbol.name for name in [None, *candidates]]
            points[symbol] = np.where(flipped, -1.0, 1.0)[:, None] * generator.uniform(0.2, 1.0, 4)
        return points[symbol]

    same = np.ones(len(candidates), bool)
    for value in evaluate_all(exprs, lookup):
        if np.ndim(value):
            same &= np.isclose(value[1:], value[0], rtol=1e-9, atol=0, equal_nan=True).all(axis=1)
    uncorrelated = [name for block in spec.blocks if not block.correlations for name in block.omegas]
    return uncorrelated + [name for name, even in zip(candidates, same, strict=True) if even]


def _tail_weight(df: Any) -> Any:
    return np.abs(2 * np.log1p(-2 / df))


def _axis(parameter: Parameter, value: float, scale: float | None, is_sd: bool, is_open: bool) -> Axis:
    name, lower, upper = parameter.name, parameter.lower, parameter.upper
    if parameter.role == "df":
        ends = (_tail_weight(upper), _tail_weight(max(lower, LEAST_DF)))
        return Axis(name, lambda x: 2 / np.abs(np.expm1(-x / 2)), _tail_weight, *ends)
    if parameter.role in ("corr", "share"):
        ends = (-_MOST_CORRELATION, _MOST_CORRELATION) if parameter.role == "corr" else (0.0, 1.0)
        return Axis(name, lambda x: x, lambda x: x, *ends)
    if np.isinf(lower) and np.isinf(upper):
        unit = scale or abs(value) or 1.0
        return Axis(name, lambda x: unit * x, lambda v: v / unit, -np.inf, np.inf)
    bound, sign = (lower, 1.0) if np.isfinite(lower) else (upper, -1.0)
    room, distance = upper - lower, abs(value - bound)
    if (parameter.role == "positive" or is_open) and distance > 0:
        start = float(np.log(distance))
        high = min(start + _REACH, np.log(room))
        return Axis(name, lambda x: bound + sign * np.exp(x), lambda v: np.log(abs(v - bound)), start - _REACH, high)
    s = scale or 0.3 * distance or min(0.1, 0.1 * room)
    if is_sd:
        high = min(_REACH, np.log1p((room / s) ** 2) / 2)
        return Axis(name, lambda x: s * np.sqrt(np.expm1(2 * x)), lambda v: np.log1p((v / s) ** 2) / 2, 0.0, high, True)
    high = min(_REACH, np.arcsinh(room / s))
    return Axis(name, lambda x: bound + sign * s * np.sinh(x), lambda v: np.arcsinh(abs(v - bound) / s), 0.0, high)


@dataclass(frozen=True, eq=False)
class Coordinates:
    """`base` holds the values of the parameters that are not free."""

    spec: Spec
    base: Floats
    axes: tuple[Axis, ...]

    @classmethod
    def at(cls, spec: Spec, values: Floats, scales: Mapping[str, float], open_: Collection[str]) -> "Coordinates":
        """Scaled for use near `values`. `scales` overrides s, and the bounds of those in `open_` cannot be reached."""
        sds = standard_deviations(spec)
        implied = {shares[-1] for mixture in spec.mixtures if (shares := _free_shares(spec, mixture))}
        axes = [
            _axis(p, value, scales.get(p.name), p.name in sds, p.name in open_)
            for p, value in zip(spec.parameters, values, strict=True)
            if not p.fixed and p.name not in implied
        ]
        return cls(spec, values, tuple(axes))

    @property
    def names(self) -> list[str]:
        return [axis.name for axis in self.axes]

    @property
    def low(self) -> Floats:
        return np.array([axis.low for axis in self.axes])

    @property
    def high(self) -> Floats:
        return np.array([axis.high for axis in self.axes])

    def values(self, x: Floats) -> Floats:
        """[..., parameter] from [..., axis]."""
        spec, position = self.spec, self.spec.names.index
        x = np.clip(x, self.low, self.high)
        values = np.broadcast_to(self.base, (*x.shape[:-1], len(self.base))).copy()
        with np.errstate(divide="ignore"):
            for i, axis in enumerate(self.axes):
                parameter = spec.parameters[position(axis.name)]
                values[..., position(axis.name)] = np.clip(axis.to_value(x[..., i]), parameter.lower, parameter.upper)
        for mixture in spec.mixtures:
            if columns := [position(name) for name in _free_shares(spec, mixture)]:
                left = self.base[columns].sum()
                for column in columns[:-1]:
                    values[..., column] *= left
                    left = left - values[..., column]
                values[..., columns[-1]] = left
        for block in spec.blocks:
            self._convert_correlations(block, values, to_partial=False)
        return values

    def x(self, values: Floats) -> Floats:
        spec, values = self.spec, values.copy()
        for block in spec.blocks:
            self._convert_correlations(block, values, to_partial=True)
        for mixture in spec.mixtures:
            columns = [spec.names.index(name) for name in _free_shares(spec, mixture)]
            values[columns] /= np.maximum(np.cumsum(values[columns][::-1])[::-1], 1e-300)
        with np.errstate(divide="ignore"):
            return np.clip([axis.to_x(values[spec.names.index(axis.name)]) for axis in self.axes], self.low, self.high)

    def _convert_correlations(self, block: Block, values: Floats, to_partial: bool) -> None:
        """Builds the Cholesky factor row by row. Effects with held correlations go first, where those are free."""
        columns = {(i, j): self.spec.names.index(name) for i, j, name in block.correlations}
        held = [pair for pair, column in columns.items() if self.spec.parameters[column].fixed]
        if len(held) == len(columns):
            return
        order = sorted(range(len(block.names)), key=lambda i: -sum(i in pair for pair in held))
        root = np.zeros((*values.shape[:-1], len(order), len(order)))
        for row, a in enumerate(order):
            left = np.ones(values.shape[:-1])
            for earlier, b in enumerate(order[:row]):
                pair = (min(a, b), max(a, b))
                value, known = values[..., columns[pair]], (root[..., row, :] * root[..., earlier, :]).sum(axis=-1)
                unit = np.sqrt(left) * root[..., earlier, earlier]
                partial = np.clip((value - known) / unit, -0.9999, 0.9999) if to_partial or pair in held else value
                root[..., row, earlier], left = partial * np.sqrt(left), left * (1 - partial**2)
                if pair not in held:
                    values[..., columns[pair]] = partial if to_partial else known + partial * unit
            root[..., row, row] = np.sqrt(left)

    def is_valid(self, values: Floats) -> bool:
        """False where several held correlations leave no matrix for the free ones."""
        named = dict(zip(self.spec.names, values, strict=True))
        return all(np.linalg.eigvalsh(correlation_matrix(b, named))[0] > 0 for b in self.spec.blocks if b.correlations)

    def jacobian(self, x: Floats) -> Floats:
        """[parameter, axis]."""
        steps = 1e-6 * np.eye(len(x))
        up, down = np.minimum(x + steps, self.high), np.maximum(x - steps, self.low)
        with np.errstate(invalid="ignore"):
            return np.nan_to_num((self.values(up) - self.values(down)).T / np.diag(up - down), posinf=0, neginf=0)


def _free_shares(spec: Spec, mixture: tuple[str, ...]) -> list[str]:
    return [f"share_{name}" for name in mixture if not spec.parameter(f"share_{name}").fixed]
