"""The observed information, by differences along axes on which a guess at it is round."""

from dataclasses import replace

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
    directions = np.linalg.inv(np.linalg.cholesky(guess[np.ix_(free, free)]))
    axes, problem = np.eye(len(x))[free], objective.surface.problem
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
    cross = _Cross(objective, x, point, directions @ axes, _SHORT * (1 if both_sides or problem.has_kinks else 0.5))
    is_noisy = objective.is_noisy and not problem.is_exact
    if is_noisy and objective.surface.is_smooth and (noise := cross.noise()) > _NOISY:
        # Long steps span small jumps. They do nothing for uneven weights, and err where the surface is not quadratic.
        longer = _Cross(objective, x, point, directions @ axes, _LONG)
        if longer.noise() < noise - _NOISY:
            cross, both_sides = longer, len(axes) <= _MOST_AXES
    bends = cross.sharpened(cross.bends(both_sides)) if is_noisy else cross.bends(both_sides)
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

    def sharpened(self, bends: Floats) -> Floats:
        """`bends` with its weakest direction measured again on more draws, if noise may hide the curvature there."""
        sizes, mixes = np.linalg.eigh(bends)
        offsets = mixes.T @ self.offsets
        if sizes[0] > _WEAK:
            return bends
        weakest = _Cross(self.objective, self.x, self.point, offsets[:1] / self.step, self.step)
        if sizes[0] > -_NEGLIGIBLE and weakest.noise() < max(_DOUBTFUL * sizes[0], _NEGLIGIBLE):
            return bends
        larger = self.objective.on(self.objective.surface.larger(_SHARPER))
        point = larger.surface.sample(self.point.values, self.point.modes)
        pairs = np.vstack([offsets[:1], offsets[0] + offsets[1:], offsets[0] - offsets[1:]])
        even = np.sum(self._sides(larger, point, pairs), axis=(0, 2)) / self.step**2
        turned = np.diag(sizes)
        turned[0] = turned[:, 0] = [-even[0], *(even[len(sizes) :] - even[1 : len(sizes)]) / 4]
        return mixes @ turned @ mixes.T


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
