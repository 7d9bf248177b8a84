"""The programs that steer the noise towards the observations, and that give each draw a guide of its own.

A subject's shared guide (`filters.guide`) is linear in the effects. A draw does better by tracing the likeliest path at
its own effects, with the tangents of each segment, and running the information filter back along that. The variables
of a segment are its kick's noise and the random states before that kick.
"""

from collections.abc import Sequence
from itertools import count

from pkfilter.kernels import flows
from pkfilter.kernels import layout as at
from pkfilter.kernels.flows import Matrix, Vector, finite_or_zero
from pkfilter.kernels.layout import Layout, row, rows, scalar, stored
from pkfilter.kernels.lowering import Program
from pkfilter.kernels.maths import clip
from pkfilter.model.expression import ZERO, Expr, as_expr, substitute
from pkfilter.model.functions import abs, log, maximum, sqrt, where
from pkfilter.model.spec import dot

_WIDTH = 1e-5  # of a forward difference, relative


def own_rows(noises: int, states: int) -> tuple[int, int, int]:
    """The numbers of rows that steer one kick, that describe one segment, and that `OwnGuide` has in all."""
    size = noises + states
    future = states * (states + 3) // 2
    steering = size + size * (size + 3) // 2 - future
    segment = steering + future + states * size
    return (steering, segment, segment + future) if states else (0, 0, 0)


def _deviations(states: Vector, centres: Vector, in_logs: Sequence[bool]) -> Vector:
    """From the nominal path. Both forms agree to first order, so the linearisation serves either."""
    return [
        where(middle > 0, middle * log(maximum(x * (1 / middle), 1e-3)), x - middle) if logs else x - middle
        for x, middle, logs in zip(states, centres, in_logs, strict=True)
    ]


def _steer(layout: Layout, centres: Vector, roots: Matrix, shifts: Vector, deviations: Vector) -> Program:
    """Turns standard normal noise into the guide's, for which roots × offsets = shifts + N(0, I).

    LOG_RATIO gains the density of every lane's noise under the guide, whether the lane follows it or not.
    """
    k, nominal = layout.n_noises, scalar(at.NOMINAL) > 0
    noise, offsets = rows(layout.noises, k), [ZERO] * k + deviations
    ratio, scale = row(at.LOG_RATIO), as_expr(1)
    for j in reversed(range(k)):
        sd, reach = 1 / roots[j][j], 8 + 2 * abs(centres[j])
        mean = centres[j] + sd * (shifts[j] - dot(roots[j][j + 1 :], offsets[j + 1 :]))
        mean = clip(finite_or_zero(mean), -reach, reach)
        noise[j] = where(nominal, mean, where(row(at.GUIDE) > 0, mean + sd * noise[j], noise[j]))
        offsets[j], scale = noise[j] - centres[j], scale * roots[j][j]
        ratio = ratio + 0.5 * (noise[j] ** 2 - ((noise[j] - mean) * roots[j][j]) ** 2)
    return {at.LOG_RATIO: ratio + log(scale), **stored(layout.noises, noise)}


def shared_guide(layout: Layout, states: Vector, in_logs: Sequence[bool]) -> list[Program | None]:
    """The programs STEER and LOOK_AHEAD, on one kick's rows of `filters.guide.backward`."""
    k, size = layout.n_noises, layout.n_noises + len(states)
    if not k:
        return [None, None]
    centres, *block = ([scalar(at.FIRST_GUIDE + i * size + j) for j in range(size)] for i in range(size + 1))
    shifts, deviations = rows(layout.shifts, size), _deviations(states, centres[k:], in_logs)
    slopes = [shift - 0.5 * dot(r[k:], deviations) for shift, r in zip(shifts[k:], block[k:], strict=True)]
    return [_steer(layout, centres, block, shifts, deviations), {at.TWIST: finite_or_zero(dot(deviations, slopes))}]


class OwnGuide:
    """The rows from `layout.own`: a segment's nominal point, its [Q | q] and its tangents, then the future's [V | v].

    `states` are the random ones. `floors` has the size of each below which a difference stops shrinking with it.
    """

    def __init__(self, layout: Layout, states: Vector, floors: Vector, in_logs: Sequence[bool]) -> None:
        self.layout, self.states, self.in_logs = layout, states, in_logs
        self.noise, place = rows(layout.noises, layout.n_noises), count(layout.own)
        self.size = size = len(self.noise) + len(states)
        sizes = [abs(x) + floor for x, floor in zip(states, floors, strict=True)]
        self.widths = {x: _WIDTH * where(extent > 0, extent, 1) for x, extent in zip(states, sizes, strict=True)}

        def triangle(n: int) -> Matrix:
            return [[ZERO if j < i else row(next(place)) for j in range(n + 1)] for i in range(n)]

        self.point, self.square = [row(next(place)) for _ in range(size)], triangle(size)
        self.tangents = [[row(next(place)) for _ in range(size)] for _ in states]
        self.future = triangle(len(states))

    def slopes(self, exprs: Vector, variable: Expr) -> Vector:
        width = self.widths.get(variable, as_expr(_WIDTH))
        moved = substitute(exprs, {variable: variable + width})
        return [(new - old) * (1 / width) for new, old in zip(moved, exprs, strict=True)]

    def open(self, moved: Vector) -> Program:
        """Starts a segment with the kick that takes the states to `moved`."""
        variables = self.noise + self.states
        tangents = flows.transpose([self.slopes(moved, variable) for variable in variables])
        blank = [[ZERO] * (self.size + 1)] * self.size
        return _assign([self.point, *self.square, *self.tangents], [variables, *blank, *tangents])

    def carry(self, transition: Matrix) -> Program:
        return _assign(self.tangents, flows.product(transition, self.tangents))

    def note(self, described: Sequence[tuple[Expr, Expr, Expr]]) -> Program:
        """Adds an observation, from the value, slope and curvature of each feature of its density."""
        square = self.square
        for feature, slope, curvature in described:
            change = flows.times(flows.transpose(self.tangents), [self.slopes([feature], x)[0] for x in self.states])
            pull = [*(curvature * c for c in change), slope]
            square = [flows.plus(line, pull, c) for line, c in zip(square, change, strict=True)]
        return _assign(self.square, square)

    def look_back(self) -> Program:
        """One step of `filters.guide.backward`, in every lane."""
        k, r, columns = len(self.noise), len(self.states), flows.transpose(self.tangents)
        pulled = flows.product(flows.symmetric([line[:r] for line in self.future]), self.tangents)
        pulled = [[*line, own[r]] for line, own in zip(pulled, self.future, strict=True)]
        added = zip(self.square, flows.product(columns, pulled), strict=True)
        square = [[finite_or_zero(x) for x in flows.plus(a, b)] for a, b in added]
        for i in range(k):
            square[i][-1] = square[i][-1] - self.point[i]
            pivot = sqrt(maximum(square[i][i] + 1, 1))
            square[i] = [pivot if j == i else x * (1 / pivot) for j, x in enumerate(square[i])]
            square[i + 1 :] = [flows.plus(square[j], square[i], -square[i][j]) for j in range(i + 1, self.size)]
        kept = _assign([*self.square[:k], *self.future], [*square[:k], *(line[k:] for line in square[k:])])
        return {**kept, at.GAIN: sum((0.5 * line[-1] ** 2 for line in square[:k]), row(at.GAIN))}

    def steer(self) -> Program:
        deviations = _deviations(self.states, self.point[len(self.noise) :], self.in_logs)
        roots, shifts = [line[:-1] for line in self.square], [line[-1] for line in self.square]
        return _steer(self.layout, self.point, roots, shifts, deviations)


def _assign(targets: Matrix, values: Matrix) -> Program:
    """The program that writes `values` to the rows in `targets`, whose zeros stand for entries that are not kept."""
    pairs = (pair for lines in zip(targets, values, strict=True) for pair in zip(*lines, strict=True))
    return {target.name: value for target, value in pairs if target is not ZERO}
