"""The drift step: how states move between two noise kicks.

A linear drift is solved exactly by a matrix exponential. Any other takes adaptive steps of an L-stable Rosenbrock
method, each lane at its own pace, so stiff models and draws far in a tail need no special care.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pkfilter.kernels.algebra import Algebra
from pkfilter.kernels.maths import clip
from pkfilter.model.expression import TIME, ZERO, Expr, apply, as_expr, leaf, loop, rewrite, substitute, walk
from pkfilter.model.functions import abs, maximum, minimum, sqrt, truncate_roots, where
from pkfilter.model.spec import dot

Vector = list[Expr]
Matrix = list[Vector]

_TAYLOR_TERMS = 12  # at a norm of 1/2 the rest is 2e-14
_MOST_STEPS = 200_000


def transpose(a: Matrix) -> Matrix:
    return [list(column) for column in zip(*a, strict=True)]


def times(a: Matrix, x: Sequence[Expr]) -> Vector:
    return [dot(row, x) for row in a]


def product(a: Matrix, b: Matrix) -> Matrix:
    return [times(transpose(b), row) for row in a]


def plus(a: Sequence[Expr], b: Sequence[Expr], factor: Expr | float = 1) -> Vector:
    return [x + factor * y for x, y in zip(a, b, strict=True)]


def symmetric(a: Matrix) -> Matrix:
    """The upper triangle, mirrored, so that the lower one is never computed."""
    return [[a[min(i, j)][max(i, j)] for j in range(len(a))] for i in range(len(a))]


def spread(transition: Matrix, covariance: Matrix, noise: Matrix) -> Matrix:
    """transition × covariance × transitionᵀ + noise."""
    moved = product(product(transition, covariance), transpose(transition))
    return symmetric([plus(a, b) for a, b in zip(moved, noise, strict=True)])


def finite_or_zero(expr: Expr) -> Expr:
    return where(abs(expr) < math.inf, expr, 0)


def exponential(a: Matrix, inflow: Vector, intensity: Matrix, span: Expr) -> tuple[Matrix, Vector, Matrix]:
    """Φ = exp(a span), ∫ exp(a s) inflow ds and ∫ exp(a s) intensity exp(a s)ᵀ ds, by a series and then doubling."""
    n = len(a)
    norm = as_expr(0)
    for row in a:
        norm = maximum(norm, sum(map(abs, row), as_expr(0)))
    noisy = any(entry is not ZERO for row in intensity for entry in row)
    doublings = clip(apply("exponent", norm * (2 if noisy else 1) * span + 1e-300) + 2, 0, 200)
    step = span * apply("power_of_two", -doublings)
    small = [[entry * step for entry in row] for row in a]
    identity = [[as_expr(i == j) for j in range(n)] for i in range(n)]
    transition, gain, noise = ([[ZERO] * n] * n, [ZERO] * n, [[ZERO] * n] * n)
    for k in range(_TAYLOR_TERMS, -1, -1):
        factor = 1 / math.factorial(k)
        change = product(small, transition)
        transition = [plus(row, unit, factor) for row, unit in zip(change, identity, strict=True)]
        gain = plus(times(small, gain), inflow, factor / (k + 1))
        half = product(small, noise)
        pairs = zip(half, transpose(half), intensity, strict=True)
        noise = symmetric([plus(plus(x, y), source, factor / (k + 1)) for x, y, source in pairs])
    cells = [entry for row in transition for entry in row] + [x * step for row in (gain, *noise) for x in row]
    # Structural zeros stay out of the loop, and the covariance is carried once.
    live = [i for i, x in enumerate(cells) if x is not ZERO and (i < n * n + n or (i - n * n - n) // n <= i % n)]

    def unpack(values: Sequence[Expr]) -> tuple[Matrix, Vector, Matrix]:
        known = dict(zip(live, values, strict=True))
        rows = [[known.get(i * n + j, ZERO) for j in range(n)] for i in range(2 * n + 1)]
        return rows[:n], rows[n], symmetric(rows[n + 1 :])

    def double(values: list[Expr]) -> list[Expr]:
        phi, v, q = unpack(values[n + 1 :])
        squared, losses = product(phi, phi), []
        # Φᵢᵢ − 1 is carried too, since beside a much faster rate a slow one is lost in the rounding of Φᵢᵢ.
        for i, loss in enumerate(values[1 : n + 1]):
            losses.append(sum((phi[i][j] * phi[j][i] for j in range(n) if j != i), loss * (2 + loss)))
            squared[i][i] = where(losses[i] > -0.5, 1 + losses[i], squared[i][i])
        flat = [x for row in (*squared, plus(v, times(phi, v)), *spread(phi, q, q)) for x in row]
        return [values[0] - 1, *losses, *(flat[i] for i in live)]

    start = [doublings, *(change[i][i] for i in range(n)), *(cells[i] for i in live)]
    return unpack(loop("doubling", start, lambda v: v[0] > 0, double)[n + 1 :])


# RODAS4 (Hairer and Wanner): order 4 with an embedded order 3, L-stable and stiffly accurate.
_GAMMA = 0.25
_FIFTH = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950)
_POSITIONS = (
    (),
    (1.544,),
    (0.9466785280815826, 0.2557011698983284),
    (3.314825187068521, 2.896124015972201, 0.9986419139977817),
    _FIFTH,
    (*_FIFTH, 1.0),
)
_COUPLINGS = (
    (),
    (-5.6688,),
    (-2.430093356833875, -0.2063599157091915),
    (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160),
    (8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136, -6.058818238834054),
)
_TIMES = (0.0, 0.386, 0.21, 0.63, 1.0, 1.0)
_TIME_SLOPES = (0.25, -0.1043, 0.1035, -0.0362, 0.0, 0.0)
_TANGENT_WEIGHTS = (0, 0, -2, 5, -2)  # of the powers of 1/(1 − γz), whose sum is within 0.02 of exp(z) for z < 0
_MIDDLE = leaf("middle")


def _factor(matrix: Matrix) -> Matrix:
    """L and U, with the diagonal inverted. Flows between compartments are diagonally dominant: nothing is pivoted."""
    lu = [list(row) for row in matrix]
    for k in range(len(lu)):
        lu[k][k] = 1 / lu[k][k]
        for row in lu[k + 1 :]:
            row[k] = row[k] * lu[k][k]
            row[k + 1 :] = plus(row[k + 1 :], lu[k][k + 1 :], -row[k])
    return lu


def _solve(lu: Matrix, right: Vector) -> Vector:
    x = list(right)
    for i in range(len(x)):
        x[i] = x[i] - dot(lu[i][:i], x[:i])
    for i in reversed(range(len(x))):
        x[i] = (x[i] - dot(lu[i][i + 1 :], x[i + 1 :])) * lu[i][i]
    return x


class Rosenbrock:
    """Adaptive steps for d states = (drift + inflow) dt."""

    class Progress(NamedTuple):
        states: Vector
        peaks: Vector  # the largest size so far of each state, which scales its absolute tolerance
        stride: Expr  # the step to try next

    def __init__(self, states: Vector, drift: Vector, floors: Sequence[float]) -> None:
        self.states, self.floors = states, floors
        self.switches: Vector = []
        drift = rewrite(drift, self._hold_switch)
        algebra = Algebra([*states, TIME])
        self.drift = [truncate_roots(algebra.tidy(f)) for f in drift]
        slopes = [[truncate_roots(algebra.derivative(f, x)) for x in (*states, TIME)] for f in drift]
        # A root has an infinite slope at zero. The error control copes with a zero in its place.
        rough = any(part.op == "max" for part in walk(self.drift))
        self.slopes = [[finite_or_zero(x) if rough else x for x in row] for row in slopes]

    def _hold_switch(self, expr: Expr) -> Expr:
        """Steps end where the time crosses a threshold, and each step sees one side of it."""
        if expr.op in ("lt", "le") and any(arg is TIME for arg in expr.args):
            threshold = expr.args[expr.args[0] is TIME]
            if not threshold.uses("state", "time"):
                self.switches.append(threshold)
                return substitute([expr], {TIME: _MIDDLE})[0]
        return expr

    def step(self, x: Vector, inflow: Vector, time: Expr, h: Expr) -> tuple[Vector, Vector]:
        """The states after one step, and the estimate of their error."""
        n, inverse = len(x), 1 / h

        def at(formulas: Vector, point: Vector, when: Expr) -> Vector:
            return self._at(formulas, point, when, time + h / 2)

        slopes = [at(row, x, time) for row in self.slopes]
        lu = _factor([[(i == j) / _GAMMA * inverse - slopes[i][j] for j in range(n)] for i in range(n)])
        stages: Matrix = []
        point = x
        for positions, couplings, when, slope in zip(_POSITIONS, _COUPLINGS, _TIMES, _TIME_SLOPES, strict=True):
            earlier = transpose(stages) or [[]] * n
            if positions[:-1] == _FIFTH:
                point = plus(point, stages[-1])
            else:
                point = [sum((a * k for a, k in zip(positions, ks, strict=True)), x[i]) for i, ks in enumerate(earlier)]
            b = plus(plus(at(self.drift, point, time + when * h), inflow), [row[n] for row in slopes], slope * h)
            stages.append(_solve(lu, plus(b, [dot(couplings, ks) for ks in earlier], inverse)))
        return plus(point, stages[-1]), stages[-1]

    def _at(self, formulas: Vector, point: Vector, when: Expr, middle: Expr) -> Vector:
        return substitute(formulas, {**dict(zip(self.states, point, strict=True)), TIME: when, _MIDDLE: middle})

    def _carry(self, tangents: Matrix, tracked: Sequence[int], middle: Vector, time: Expr, h: Expr) -> Matrix:
        """Each tangent times exp(hJ), with J at the `middle` of a step: to second order, and L-stable."""
        slopes = [self._at([self.slopes[i][j] for j in tracked], middle, time, time) for i in tracked]
        lu = _factor([[(i == j) - _GAMMA * h * x for j, x in enumerate(row)] for i, row in enumerate(slopes)])
        carried = []
        for tangent in tangents:
            powers = [tangent]
            for _ in _TANGENT_WEIGHTS:
                powers.append(_solve(lu, powers[-1]))
            carried.append(times(transpose(powers[1:]), [as_expr(weight) for weight in _TANGENT_WEIGHTS]))
        return carried

    def advance(
        self, start: Progress, inflow: Vector, time: Expr, span: Expr, tolerance: Expr, tracked: Sequence[int]
    ) -> tuple[Progress, Matrix]:
        """The states after `span`, or NaN where they blow up, and roughly the Jacobian among the `tracked` ones.

        The result is continuous in the parameters, which optimisers need: a step that just fails is retried at just
        under its length, against a limit that has been eased a little.
        """
        n, r = len(self.states), len(tracked)

        def square(values: Vector) -> Matrix:
            return [values[2 * n + i * r :][:r] for i in range(r)]

        def attempt(values: list[Expr]) -> list[Expr]:
            x, peaks, (left, stride, ease, count) = values[:n], values[n : 2 * n], values[-4:]
            now, h = time + (span - left), minimum(left, stride)
            for switch in self.switches:
                h = where(switch - now > 1e-12 * (1 + abs(now)), minimum(h, switch - now), h)
            new, errors = self.step(x, inflow, now, h)
            sizes = [maximum(abs(after), abs(before)) for before, after in zip(x, new, strict=True)]
            tops = [maximum(size, peak) for size, peak in zip(sizes, peaks, strict=True)]
            least = 1e-8 * sum(tops, as_expr(1e-280))
            units = [
                1 / (size + floor * top + least) for size, floor, top in zip(sizes, self.floors, tops, strict=True)
            ]
            # A long, stiff step can land on an unstable root beyond zero, and estimate no error there.
            crossed = [maximum(-before * after, 0) * unit for before, after, unit in zip(x, new, units, strict=True)]
            error = dot(plus(list(map(abs, errors)), crossed, 20 * tolerance), units)
            room = sqrt(tolerance / error)
            passed = room * ease >= 1
            longer = maximum(h * minimum(0.9 * sqrt(room), 6), stride - h)
            shorter = h * maximum(0.05, room * ease)
            middle = [0.5 * (before + after) for before, after in zip(x, new, strict=True)]
            tangents = [t for row in self._carry(square(values), tracked, middle, now + h / 2, h) for t in row]
            return [
                *(where(passed, a, b) for a, b in zip([*new, *tops, *tangents, left - h], values, strict=False)),
                where(passed, longer, shorter),
                where(passed, 1, 1.1 * ease),
                count + 1,
            ]

        def active(values: list[Expr]) -> Expr:
            left, stride, ease, count = values[-4:]
            return (left > 0) & (ease < 30) & (count < _MOST_STEPS) & (left - stride < left) & alive

        alive = sum(map(abs, start.states), as_expr(0)) < math.inf
        identity = [as_expr(i == j) for i in range(r) for j in range(r)]
        first: list[Expr | float] = [*start.states, *start.peaks, *identity, span, minimum(start.stride, 1e9), 1, 0]
        end = loop("steps", first, active, attempt)
        states = [where(end[-4] > 0, math.nan, x) for x in end[:n]]
        return self.Progress(states, end[n : 2 * n], end[-3]), transpose(square(end))
