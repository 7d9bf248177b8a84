"""A likelihood surface in an optimiser's coordinates, with its derivatives by differences."""

from dataclasses import dataclass, field, replace

import numpy as np

from pkfilter.filters.grid import Floats
from pkfilter.inference.coordinates import Coordinates
from pkfilter.likelihood.surface import FOR_SLOPES, Point, Surface
from pkfilter.progress import Progress

_STEP, _LONGEST_STEP = 1e-4, 0.1
_WIDTH = 0.1  # of a long difference, in standard errors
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
    widths: Floats | float = _STEP  # of the differences along each axis
    _best: Point | None = None

    @property
    def has_noise(self) -> bool:
        """Whether it has a Monte Carlo error that is to be measured and reduced."""
        return not self.surface.problem.is_exact

    def on(self, surface: Surface) -> "Objective":
        return Objective(surface, self.coordinates, self.effort, self.precision, self.long_step, self.widths)

    def widened(self, metric: Floats) -> "Objective":
        """With differences that span the small jumps and spikes of a jagged surface."""
        return replace(self, widths=np.minimum(_WIDTH / np.sqrt(np.diag(metric)), _LONGEST_STEP))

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
        steps = np.maximum(self.widths, near_zero)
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
