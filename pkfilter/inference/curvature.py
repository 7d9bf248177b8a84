"""The observed information, by differences along axes on which a guess at it is round."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from pkfilter.filters.grid import Floats
from pkfilter.inference.objective import Objective
from pkfilter.likelihood.surface import Point, Surface

_SHORT, _LONG = 0.1, 0.4  # steps, in standard errors
_WIDE = 1.0  # the same, where resampling makes the gradient noisy
_NOISY = 0.08  # a relative Monte Carlo error of the curvature, about that which long steps may add
_PROBED = 4  # directions along which it is measured
_WEAK = 0.4  # a curvature, over the guess at it
_DOUBTFUL, _NEGLIGIBLE = 0.2, 0.01  # an error of such a curvature, over itself and over the guess
_SHARPER = 8  # times the draws
_MANY, _MOST_AXES = 40, 14
_FEW = 0.25  # while no more of the subjects defeat the guide, their replayed paths give the curvature well enough


def observed_information(objective: Objective, x: Floats, point: Point, guess: Floats, free: np.ndarray) -> Floats:
    """Among the `free` axes."""
    if not free.any():
        return np.zeros((0, 0))
    directions, axes, problem = _round(guess, free), np.eye(len(x))[free], objective.surface.problem
    if objective.surface.unguided_share > _FEW:
        if problem.options.filter != "bootstrap":
            return _from_gradients(objective, x, directions @ axes, axes)
        # Second differences of a bootstrap filter are mostly noise, and every filter has the same likelihood.
        problem = replace(problem, options=replace(problem.options, filter="auto", particles=None, draws=None))
        other = objective.on(Surface.plan(problem, point.values))
        return observed_information(other, x, other.point(x), guess, free)
    # With many subjects the likelihood is nearly quadratic, and the mixed differences can do with one side.
    # With many parameters they have to.
    both_sides = (len(point.subjects) < _MANY or problem.has_kinks) and len(axes) <= _MOST_AXES
    step = _SHORT * (1 if both_sides or problem.has_kinks else 0.5)
    cross = _steadiest(objective, x, point, directions @ axes, step)
    both_sides |= cross.step == _LONG and len(axes) <= _MOST_AXES
    return _on_axes(cross.bends(both_sides), directions)


def sharpened(
    objective: Objective, x: Floats, point: Point, guess: Floats, free: np.ndarray, information: Floats
) -> Floats:
    """`information` with its weakest direction measured again on more draws, if noise may hide the curvature there."""
    surface, directions = objective.surface, _round(guess, free)
    sizes, mixes = np.linalg.eigh(directions @ information @ directions.T)
    if sizes.min(initial=np.inf) > _WEAK or not objective.has_noise or surface.unguided_share > _FEW:
        return information
    directions, axes = mixes.T @ directions, np.eye(len(x))[free]
    weakest = _steadiest(objective, x, point, directions[:1] @ axes, _SHORT)
    if sizes[0] > -_NEGLIGIBLE and weakest.noise < max(_DOUBTFUL * sizes[0], _NEGLIGIBLE):
        return information
    larger = objective.on(surface.larger(_SHARPER))
    pairs = np.vstack([directions[:1], directions[0] + directions[1:], directions[0] - directions[1:]])
    cross = _Cross(larger, x, larger.surface.sample(point.values, point.modes), pairs @ axes, weakest.step)
    even, bends = (cross.up + cross.down).sum(axis=1) / cross.step**2, np.diag(sizes)
    bends[0] = bends[:, 0] = [-even[0], *(even[len(sizes) :] - even[1 : len(sizes)]) / 4]
    return _on_axes(bends, directions)


def _round(guess: Floats, free: np.ndarray) -> Floats:
    """[direction, free axis]: steps of one standard error, by the guess."""
    return np.asarray(np.linalg.inv(np.linalg.cholesky(guess[np.ix_(free, free)])), np.float64)


def _on_axes(bends: Floats, directions: Floats) -> Floats:
    return np.asarray(np.linalg.solve(directions, np.linalg.solve(directions, bends).T), np.float64)


class _Cross:
    """The surface a `step` to either side of x along each of `directions`."""

    def __init__(self, objective: Objective, x: Floats, point: Point, directions: Floats, step: float) -> None:
        self.objective, self.step, self.offsets, coordinates = objective, step, step * directions, objective.coordinates
        # Close to a bound the cross moves inward, since shorter steps would show only noise.
        margin = 2 * np.abs(self.offsets).max(axis=0)
        self.x = np.clip(x, coordinates.low + margin, coordinates.high - margin)
        self.point = point if (self.x == x).all() else objective.surface.at(coordinates.values(self.x), point.modes)
        self.up, self.down = self._sides(objective, self.point, self.offsets)

    def _changes(self, objective: Objective, point: Point, offsets: Floats) -> Floats:
        """The centre is weighed again too, since a search for the modes that had stalled may go on."""
        changes = objective.changes(self.x, point, np.vstack([0 * self.x, offsets]), True)
        changes = np.nan_to_num(changes, posinf=0, neginf=0)
        return changes[1:] - changes[0]

    def _sides(self, objective: Objective, point: Point, offsets: Floats) -> list[Floats]:
        return np.split(self._changes(objective, point, np.vstack([offsets, -offsets])), 2)

    @cached_property
    def noise(self) -> float:
        """The Monte Carlo error of the curvature along a direction, from independent draws."""
        other = self.objective.on(replace(self.objective.surface, purpose="noise"))
        point = other.surface.sample(self.point.values, self.point.modes)
        errors = sum(self._sides(other, point, self.offsets[-_PROBED:])) - (self.up + self.down)[-_PROBED:]
        return float(np.sqrt((errors**2).sum(axis=1).mean() / 2)) / self.step**2

    def bends(self, both_sides: bool) -> Floats:
        """The information among the directions."""
        i, j = np.triu_indices(len(self.offsets), 1)
        even, odd = (self.up + self.down).sum(axis=1), (self.up - self.down).sum(axis=1)
        information, offsets = np.diag(-even), self.offsets[i] + self.offsets[j]
        if not len(i):
            return information / self.step**2
        if both_sides:
            mixed = np.sum(self._sides(self.objective, self.point, offsets), axis=(0, 2))
        else:
            mixed = 2 * self._changes(self.objective, self.point, offsets).sum(axis=1) - odd[i] - odd[j]
        information[i, j] = information[j, i] = (even[i] + even[j] - mixed) / 2
        return information / self.step**2


def _steadiest(objective: Objective, x: Floats, point: Point, directions: Floats, step: float) -> _Cross:
    """The cross with this `step`, or with a long one if that is much less noisy.

    Long steps span small jumps. They do nothing for uneven weights, and err where the surface is not quadratic.
    """
    cross = _Cross(objective, x, point, directions, step)
    if not (objective.has_noise and objective.surface.is_smooth and cross.noise > _NOISY):
        return cross
    longer = _Cross(objective, x, point, directions, _LONG)
    return longer if longer.noise < cross.noise - _NOISY else cross


def _from_gradients(objective: Objective, x: Floats, directions: Floats, axes: Floats) -> Floats:
    """From gradients a standard error apart along each of `directions`."""
    moves, turns, coordinates = [], [], objective.coordinates
    for direction in _WIDE * directions:
        direction = direction / max(1.0, 2 * np.abs(direction).max())
        ends = [np.clip(x + sign * direction, coordinates.low, coordinates.high) for sign in (1, -1)]
        up, down = (objective.scores(end, objective.point(end)).sum(axis=0) for end in ends)
        moves.append(axes @ (ends[0] - ends[1]))
        turns.append(axes @ (down - up))
    information = np.linalg.lstsq(np.array(moves), np.array(turns), rcond=None)[0]
    return (information + information.T) / 2
