"""Follows the ridge of the likelihood from the maximum until it has dropped by a cut-off.

Each step aims at a set rise in the signed root of the drop, goes where the quadratic model puts it, and re-optimises
there. Steps are taken on common random numbers, which hide their own error. So where a walk would end, or has come far,
the drop is measured again with independent draws, and the walk goes on from there if that changes the answer.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from pkfilter.filters.grid import Floats
from pkfilter.inference.objective import Effort
from pkfilter.inference.quadratic import Course, Quadratic
from pkfilter.inference.terrain import HIGHER, Terrain

_MOST_POINTS = 50
_MOST_FAILURES = 6
_CLOSE = 0.15  # to the cut-off, in log-likelihood; the model covers the rest
_REPLAN = 3.0  # the distance after which steps and proposals are chosen again
_FAR, _FARTHEST = 7.0, 24.0  # distances: a factor of 1,000, and nearly the end of a log scale
_LEVEL = 0.02  # the change over a long step on a flat profile


class Visit(NamedTuple):
    """`drop` is NaN at a failed point, and `mcse` wherever no independent draws were taken."""

    values: Floats
    drop: float
    mcse: float = math.nan


class Trace(NamedTuple):
    """`end` has the values at the cut-off less its Monte Carlo error, at the cut-off, and at the cut-off plus it.

    With the status "higher", it has those of a point above the maximum.
    """

    status: str
    end: Floats
    visits: list[Visit]
    evaluations: int


@dataclass(eq=False)
class Walk:
    """One side of a profile, in about `strides` steps. `model` is at its latest point."""

    terrain: Terrain
    model: Quadratic
    course: Course
    cutoff: float
    strides: int
    mcse: float
    purpose: Any
    drop: float = 0.0
    size: float = 1.0
    visits: list[Visit] = field(default_factory=list)
    _checked: int = 0  # how many visits have been corrected by independent draws

    def trace(self) -> Trace:
        self.terrain = replace(self.terrain, objective=replace(self.terrain.objective, effort=Effort()))
        status, error = self._walk()
        end = np.tile(self.model.point.values, (3, 1))
        if status == "found":
            end = np.array([self._extrapolate(self.cutoff + shift * error) for shift in (-1, 0, 1)])
            if self.strides > 1 and (beyond := self._aim(math.sqrt(2 * self.cutoff) + 0.4)) is not None:
                self._advance(beyond)  # so that the curve is seen to cross the cut-off
        return Trace(status, end, self.visits, self.terrain.objective.effort.evaluations)

    @property
    def _progress(self) -> float:
        return float(self.course.progress(self.model.x))

    def _walk(self) -> tuple[str, float]:
        """The status, and the Monte Carlo error of the last drop."""
        origin, start, last = self.model.x, self._progress, math.sqrt(2 * self.cutoff)
        inside, outside, failures = start, math.inf, 0
        for _ in range(_MOST_POINTS):
            before, drop_before, status = self.model, self.drop, None
            root = math.sqrt(2 * max(self.drop, 0)) + last / self.strides
            wanted = self._aim(root if root < last * (1 - 0.4 / self.strides) and outside == math.inf else last)
            if outside < math.inf and (wanted is None or not 0.02 < (wanted - inside) / (outside - inside) < 0.98):
                wanted = (inside + outside) / 2
            if outside == math.inf and wanted is not None and self._is_stuck(wanted):
                status = "bound"
                if not self.visits:
                    return status, 0.0
            elif wanted is None or not self._advance(wanted):
                if (failures := failures + 1) == _MOST_FAILURES:
                    break
                continue
            terrain, x = self.terrain, self.model.x
            inside, outside = (self._progress, outside) if self.drop < self.cutoff else (inside, self._progress)
            narrow = outside - inside < 1e-3 * (inside - start)  # the profile jumps over the cut-off
            is_level = abs(self.drop - drop_before) < _LEVEL + 3 * terrain.noise and terrain.distance(x, before.x) > 0.9
            if abs(self.drop - self.cutoff) < _CLOSE + terrain.noise or narrow:
                status = status or "found"
            elif self.drop < self.cutoff and terrain.distance(x, origin) > (_FAR if is_level else _FARTHEST):
                status = "flat"
            if status or terrain.distance(x, terrain.anchor) > _REPLAN or self.drop < -HIGHER - 3 * terrain.noise:
                error = self._check()
                if not math.isfinite(self.drop):
                    break
                if self.drop < -HIGHER - 2 * error:
                    return "higher", error
                if status in ("bound", "flat") and self.drop < self.cutoff:
                    return status, error
                if status and (narrow or abs(self.drop - self.cutoff) < 2 * _CLOSE + terrain.noise):
                    return "found", error
                inside, outside = (self._progress, math.inf) if self.drop < self.cutoff else (start, self._progress)
        return "failed", math.nan

    def _aim(self, root: float) -> float | None:
        """The progress at which the model expects this signed root."""
        gain = self.terrain.top - root**2 / 2 - self.model.point.total
        x = self.model.farthest(self.terrain.radius(self.model.x, self.size), self.course, gain)
        return None if x is None else float(self.course.progress(x))

    def _is_stuck(self, wanted: float) -> bool:
        return wanted - self._progress < 1e-5 * min(self.size, 1) * self.model.error(self.course.progress)

    def _advance(self, wanted: float) -> bool:
        """Takes a step and re-optimises. A step that lands far below what the model promised is shortened first."""
        terrain, model, here = self.terrain, self.model, self._progress
        radius, x = terrain.radius(model.x, 1.5 * self.size), None
        for attempt in range(4):
            x = model.best(radius, self.course, wanted)
            if x is not None:
                point = terrain.point(x, model)
                shortfall = model.point.total + model.gain(x) - point.total
                if shortfall < 3 + 3 * terrain.noise or (attempt == 3 and np.isfinite(shortfall)):
                    if settled := terrain.settle(terrain.model(x, point, model), self.course):
                        self.model, self.drop = settled[0], terrain.top - settled[1]
                        self.size = min(self.size * 2, 3.0) if not attempt else max(self.size / 2, 0.1)
                        self.visits.append(Visit(self.model.point.values, self.drop))
                        return True
                    break
                if not np.isfinite(shortfall):
                    self.visits.append(Visit(point.values, math.nan))
            wanted, radius = (here + wanted) / 2, radius if x is None else 0.6 * radius
        if x is not None and np.isfinite(point.total):
            self.visits.append(Visit(point.values, math.nan))
        self.size /= 3
        return False

    def _check(self) -> float:
        """Measures the drop with independent draws, and spreads the correction over the steps since the last time."""
        promised = self.terrain.top - self.drop - self.model.point.total
        purpose = (self.purpose, len(self.visits))
        self.terrain, self.model, drop, error = self.terrain.check(self.model, purpose, self.mcse)
        correction, self.drop = drop - promised - self.drop, drop - promised
        recent = [i for i in range(self._checked, len(self.visits)) if not math.isnan(self.visits[i].drop)]
        if recent and math.isfinite(correction):
            drops = np.sqrt(np.abs([self.visits[i].drop for i in recent])) + 1e-9
            for i, share in zip(recent, np.minimum(drops / drops[-1], 1), strict=True):
                self.visits[i] = Visit(self.visits[i].values, self.visits[i].drop + share * correction)
            self.visits[recent[-1]] = self.visits[recent[-1]]._replace(mcse=error)
        self._checked = len(self.visits)
        return error

    def _extrapolate(self, drop: float) -> Floats:
        """The values at which the model puts a drop close to the latest. At a jump, those of the latest point."""
        model, x = self.model, None
        if abs(self.drop - self.cutoff) < 2 * _CLOSE + self.terrain.noise:
            gain = self.terrain.top - drop - model.point.total
            x = model.farthest(self.terrain.radius(model.x, 2.0), self.course, gain)
        return model.coordinates.values(model.x if x is None else x)
