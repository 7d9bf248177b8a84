"""A likelihood surface in an optimiser's coordinates, with its derivatives by differences."""

from dataclasses import dataclass, field, replace

import numpy as np

from pkfilter.filters.grid import Floats
from pkfilter.inference.coordinates import Coordinates
from pkfilter.likelihood.surface import FOR_SLOPES, Point, Surface
from pkfilter.progress import Progress

_STEP = 1e-4
_CURVATURE_STEP = 0.1  # in standard errors
_WIDE_STEP = 1.0  # the same, where resampling makes the gradient noisy
_MANY, _MOST_AXES = 40, 14
_FEW = 0.25  # while no more of the subjects defeat the guide, their replayed paths give the curvature well enough
_LEAST_INFORMATION = 0.3  # keeps the first steps along a flat axis to a few units


@dataclass(eq=False)
class Effort:
    """Counts the likelihood evaluations of one piece of work, and shows them."""

    progress: Progress | None = None
    evaluations: int = 0

    def add(self, count: int, best: float | None = None) -> None:
        self.evaluations += count
        if self.progress:
            self.progress.advance(count, None if best is None else f"log-likelihood {best:.2f}")


@dataclass(eq=False)
class Objective:
    surface: Surface
    coordinates: Coordinates
    effort: Effort = field(default_factory=Effort)
    precision: float = FOR_SLOPES  # of the modes in a difference
    long_step: float = 0.01  # in a variance at zero
    _best: Point | None = None

    def point(self, x: Floats) -> Point:
        """The surface at x, with modes searched from those of the best point so far."""
        values = self.coordinates.values(x)
        if self._best is not None and np.array_equal(values, self._best.values):
            return self._best
        point = self.surface.at(values, self._best.modes if self._best else None)
        if not self.coordinates.is_valid(values):
            point.subjects[:] = -np.inf
        if self._best is None or point.total > self._best.total:
            self._best = point
        self.effort.add(1, self._best.total)
        return point

    def changes(self, x: Floats, point: Point, offsets: Floats, second_order: bool = False) -> Floats:
        """[offset, subject]: how each log-likelihood changes from x to x + offset."""
        self.effort.add(len(offsets))
        values = self.coordinates.values(x + offsets)
        found = (
            self.surface.bends(point, values) if second_order else self.surface.around(point, values, self.precision)
        )
        with np.errstate(invalid="ignore"):
            return found - point.subjects

    def steps(self, x: Floats) -> Floats:
        """Signed steps for differences, which stay in the box.

        Monte Carlo error is linear in a standard deviation, so near zero its slope in the variance is unbounded. There
        the step is long.
        """
        coordinates = self.coordinates
        near_zero = np.array([axis.is_variance for axis in coordinates.axes]) * (self.long_step - x / 4)
        steps = np.maximum(_STEP, near_zero)
        return np.where(x + 2 * steps <= coordinates.high, steps, -steps)

    def scores(self, x: Floats, point: Point) -> Floats:
        """[subject, axis], by forward differences, and to second order where the step is long."""
        steps = self.steps(x)
        return self._differences(x, point, steps, np.abs(steps) > 30 * _STEP)[0]

    def slopes(self, x: Floats, point: Point) -> tuple[Floats, Floats]:
        """The scores to second order, and the diagonal of the observed information."""
        steps = np.where(
            [axis.is_variance for axis in self.coordinates.axes], np.minimum(x / 50, 30 * _STEP), 30 * _STEP
        )
        steps = np.maximum(np.abs(self.steps(x)), steps)
        steps = np.where(x + 2 * steps <= self.coordinates.high, steps, -steps)
        return self._differences(x, point, steps, np.ones(len(x), bool))

    def _differences(self, x: Floats, point: Point, first: Floats, twice: np.ndarray) -> tuple[Floats, Floats]:
        inside = (x - first >= self.coordinates.low) & (x - first <= self.coordinates.high)
        second = np.where(inside, -first, 2 * first)
        changes = self.changes(x, point, np.vstack([np.diag(first), np.diag(second)[twice]]))
        changes = np.nan_to_num(changes, posinf=0, neginf=0)
        slopes = changes[: len(x)].T / first
        bends = np.zeros_like(slopes)
        bends[:, twice] = (changes[len(x) :].T / second[twice] - slopes[:, twice]) / (second - first)[twice]
        return slopes - bends * first, -2 * bends.sum(axis=0)

    def preconditioner(self, scores: Floats, diagonal: Floats) -> Floats:
        """A positive stand-in for the information: the scores' outer product, as far as there are subjects for it."""
        subjects, size = scores.shape
        trust = (subjects - 1) / (subjects + size / 2)
        centred = scores - scores.mean(axis=0)
        outer = centred.T @ centred
        own = np.abs(diagonal) if self.surface.is_smooth or subjects < size else np.diag(outer)
        return trust * outer + np.diag((1 - trust) * own + _LEAST_INFORMATION)

    def information(self, x: Floats, point: Point, guess: Floats, free: np.ndarray) -> Floats:
        """The observed information among the `free` axes, by differences along axes on which `guess` is round."""
        directions = np.linalg.inv(np.linalg.cholesky(guess[np.ix_(free, free)]))
        axes = np.eye(len(x))[free]
        problem = self.surface.problem
        if self.surface.unguided_share > _FEW:
            if problem.options.filter != "bootstrap":
                return self._wide_information(x, directions @ axes, axes)
            # Second differences of a bootstrap filter are mostly noise, and every filter has the same likelihood.
            problem = replace(problem, options=replace(problem.options, filter="auto", particles=None, draws=None))
            other = Objective(Surface.plan(problem, point.values), self.coordinates, self.effort)
            return other.information(x, other.point(x), guess, free)
        # With many subjects the likelihood is nearly quadratic, and the mixed differences can do with one side.
        # With many parameters they have to.
        both_sides = (len(point.subjects) < _MANY or problem.has_kinks) and len(axes) <= _MOST_AXES
        steps = directions * _CURVATURE_STEP * (1 if both_sides or problem.has_kinks else 0.5)
        # Close to a bound the stencil moves inward, since shorter steps would show only noise.
        margin = 2 * np.abs(steps @ axes).max(axis=0, initial=0)
        centre = np.clip(x, self.coordinates.low + margin, self.coordinates.high - margin)
        if (centre != x).any():
            x, point = centre, self.surface.at(self.coordinates.values(centre), point.modes)
        i, j = np.triu_indices(len(steps), 1)
        offsets = np.vstack([steps, steps[i] + steps[j]]) @ axes
        changes = self.changes(x, point, np.vstack([offsets, -offsets[: None if both_sides else len(steps)]]), True)
        up, down = np.split(np.nan_to_num(changes.sum(axis=1), posinf=0, neginf=0), [len(offsets)])
        if not both_sides:
            odd = up[: len(steps)] - down
            down = np.concatenate([down, up[len(steps) :] - odd[i] - odd[j]])
        bends = -(up + down)
        information = np.diag(bends[: len(steps)])
        information[i, j] = information[j, i] = (bends[len(steps) :] - bends[i] - bends[j]) / 2
        return np.asarray(np.linalg.solve(steps, np.linalg.solve(steps, information).T), np.float64)

    def _wide_information(self, x: Floats, directions: Floats, axes: Floats) -> Floats:
        """From gradients a standard error apart along each of `directions`."""
        moves, turns = [], []
        for direction in _WIDE_STEP * directions:
            direction = direction / max(1.0, 2 * np.abs(direction).max())
            ends = [np.clip(x + sign * direction, self.coordinates.low, self.coordinates.high) for sign in (1, -1)]
            up, down = (self.scores(end, self.point(end)).sum(axis=0) for end in ends)
            moves.append(axes @ (ends[0] - ends[1]))
            turns.append(axes @ (down - up))
        information = np.linalg.lstsq(np.array(moves), np.array(turns), rcond=None)[0]
        return (information + information.T) / 2
