"""Follows the ridge of the likelihood from the maximum until it has dropped by a cut-off.

Each step aims at a set rise in the signed root of the drop, goes where the quadratic model puts it, and re-optimises
there. Steps are taken on common random numbers, which hide their own error. So where a walk would end, or has come far,
the drop is measured again with independent draws, and the walk goes on from there if that changes the answer.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pkfilter.filters.grid import Floats
from pkfilter.inference.objective import Effort
from pkfilter.inference.quadratic import Course, Quadratic
from pkfilter.inference.terrain import HIGHER, OutOfReach, Terrain

_MOST_POINTS = 50
_MOST_FAILURES = 6
_RESUMPTIONS = 3
_CLOSE = 0.15  # to the cut-off, in log-likelihood; the model covers the rest
_TRUSTED = 0.4  # how far it may go for that
_REPLAN = 1.8  # the distance after which steps and proposals are chosen again
_FAR, _FARTHEST = 7.0, 24.0  # distances: a factor of 1,000, and nearly the end of a log scale
_LEVEL = 0.02  # the most that a flat profile changes in a unit of distance


class Visit(NamedTuple):
    """`drop` is NaN at a failed point, and `mcse` wherever no independent draws were taken."""

    values: Floats
    drop: float
    mcse: float = math.nan


class Trace(NamedTuple):
    """`end` has the values at the cut-off less its Monte Carlo error, at the cut-off, and at the cut-off plus it.

    A row is NaN if the profile does not get there. With the status "higher", it has those of a point above the maximum.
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
        origin, status, end = self.model, "failed", np.tile(self.model.point.values, (3, 1))
        for _ in range(_RESUMPTIONS):
            status, error = self._walk(origin)
            if status != "found":
                end = np.tile(self.model.point.values, (3, 1))
                break
            end = np.array([self._locate(self.cutoff + shift * error, origin) for shift in (-1, 0, 1)])
            # On a smooth surface, one step more shows that the curve crosses the cut-off and does not merely touch it.
            beyond = (
                self._aim(math.sqrt(2 * self.cutoff) + 0.4) if self.strides > 1 and not self.terrain.noise else None
            )
            if beyond is None or not self._advance(beyond) or self.drop > self.cutoff - 2 * error:
                break
            status = "failed"
        return Trace(status, end, self.visits, self.terrain.objective.effort.evaluations)

    @property
    def _progress(self) -> float:
        return self.model.progress(self.course)

    def _walk(self, origin: Quadratic) -> tuple[str, float]:
        """The status, and the Monte Carlo error of the last drop."""
        anchor, anchor_drop = self.model, self.drop
        start, last = origin.progress(self.course), math.sqrt(2 * self.cutoff)
        inside, outside, failures, haste = self._progress, math.inf, 0, 1.0
        for _ in range(_MOST_POINTS):
            before, drop_before, status = self.model, self.drop, None
            root = math.sqrt(2 * max(self.drop, 0))
            aim = root + last / self.strides
            aim = aim if aim < last * (1 - 0.4 / self.strides) and outside == math.inf else last
            wanted = self._aim(root + haste * (aim - root))
            if outside < math.inf and (wanted is None or not 0.02 < (wanted - inside) / (outside - inside) < 0.98):
                wanted = (inside + outside) / 2
            if outside == math.inf and wanted is not None and self._is_stuck(wanted):
                status = "bound"
                if not self.visits:
                    return status, 0.0
            elif wanted is None or not self._advance(wanted):
                if (failures := failures + 1) == _MOST_FAILURES:
                    break
                haste = 1.0
                self._refresh()
                continue
            # The model is slow to learn that a ridge is flat, so steps that cost far less than planned grow.
            is_cheap = self.drop - drop_before < 0.2 * (aim**2 - root**2) / 2 and self.drop < self.cutoff
            haste = min(3 * haste, 100) if is_cheap and outside == math.inf else 1.0
            # On a long or winding way, the curvature that was carried along can end a search too soon.
            is_stale = len(self.visits) - self._checked > self.strides + 2 or _distance(anchor, self.model) > _REPLAN
            if is_stale:
                self._refresh()
            inside, outside = (self._progress, outside) if self.drop < self.cutoff else (inside, self._progress)
            noise, narrow = self.terrain.noise, outside - inside < 1e-3 * (inside - start)  # a jump over the cut-off
            is_level = self._is_level_since(before, drop_before) or self._is_level_since(anchor, anchor_drop)
            if self._is_at_cutoff(_CLOSE) or narrow:
                status = status or "found"
            elif self.drop < self.cutoff and _distance(origin, self.model) > (_FAR if is_level else _FARTHEST):
                status = "flat"
            if status or is_stale or self.drop < -HIGHER - 3 * noise:
                try:
                    error, anchor, anchor_drop = self._check(), self.model, self.drop
                except OutOfReach as limit:
                    if is_level and limit.args[0] < self.cutoff:
                        return "flat", math.nan
                    self.visits[-1:] = [Visit(self.model.point.values, math.nan)]
                    break
                if not math.isfinite(self.drop):
                    break
                if self.drop < -HIGHER - 2 * error:
                    return "higher", error
                if status in ("bound", "flat") and self.drop < self.cutoff:
                    return status, error
                if status and (narrow or self._is_at_cutoff(2 * _CLOSE + 2 * noise)):
                    return "found", math.hypot(error, self.terrain.slack)
                inside, outside = (self._progress, math.inf) if self.drop < self.cutoff else (start, self._progress)
                haste = haste if outside == math.inf else 1.0
        return "failed", math.nan

    def _is_level_since(self, earlier: Quadratic, drop: float) -> bool:
        length = _distance(earlier, self.model)
        return length > 0.5 and abs(self.drop - drop) < _LEVEL * length + 3 * self.terrain.noise

    def _refresh(self) -> None:
        self.terrain, self.model = self.terrain.refreshed(self.model)
        if self.visits and (settled := self.terrain.settle(self.model, self.course)):
            self.model, self.drop = settled[0], self.terrain.top - settled[1]
            if not math.isnan(self.visits[-1].drop):
                self.visits[-1] = self.visits[-1]._replace(values=self.model.point.values, drop=self.drop)

    def _aim(self, root: float) -> float | None:
        """The progress at which the model expects this signed root."""
        gain = self.terrain.top - root**2 / 2 - self.model.height
        x = self.model.farthest(self.size * self.model.units, self.course, gain)
        return None if x is None else self.model.progress(self.course, x)

    def _is_stuck(self, wanted: float) -> bool:
        return wanted - self._progress < 1e-5 * min(self.size, 1) * self.model.error(self.course.progress)

    def _advance(self, wanted: float) -> bool:
        """Takes a step and re-optimises. A step that lands far below what the model promised is shortened first."""
        terrain, model, here = self.terrain, self.model, self._progress
        radius, x = 1.5 * self.size * model.units, None
        for attempt in range(4):
            x = model.best(radius, self.course, wanted)
            if x is not None:
                point = terrain.point(x, model)
                shortfall = model.height + max(model.gain(x), -self.cutoff) - point.total
                if shortfall < 3 + 3 * terrain.noise or (attempt == 3 and np.isfinite(shortfall)):
                    if settled := terrain.settle(terrain.model(x, point, model), self.course):
                        self.model, self.drop = settled[0], terrain.top - settled[1]
                        self.size = min(self.size * 2, 2.0) if not attempt else max(self.size / 2, 0.1)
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
        promised = self.terrain.top - self.drop - self.model.height
        purpose = (self.purpose, len(self.visits))
        reach = 2 * _CLOSE + 2 * self.terrain.noise

        def suffices(drop: float, error: float) -> bool:
            """Far from both the maximum and the cut-off, no decision needs a precise drop."""
            return 3 * error < min(abs(drop - self.cutoff) - reach, abs(drop + HIGHER))

        self.terrain, self.model, drop, error = self.terrain.check(self.model, purpose, self.mcse, suffices)
        correction, self.drop = drop - promised - self.drop, drop - promised
        recent = [i for i in range(self._checked, len(self.visits)) if not math.isnan(self.visits[i].drop)]
        if abs(correction) > 1:  # the old surface was wrong here, and may have been on the way
            self.visits[self._checked :] = [self.visits[i] for i in recent[-1:]]
            recent = list(range(self._checked, len(self.visits)))
        if recent and math.isfinite(correction):
            drops = np.sqrt(np.abs([self.visits[i].drop for i in recent])) + 1e-9
            for i, share in zip(recent, np.minimum(drops / drops[-1], 1), strict=True):
                self.visits[i] = Visit(self.visits[i].values, self.visits[i].drop + share * correction)
            self.visits[recent[-1]] = self.visits[recent[-1]]._replace(mcse=error)
        self._checked = len(self.visits)
        if reach + 2 * error < abs(correction) < math.inf:  # the ridge may have moved too
            self._refresh()
        return error

    def _is_at_cutoff(self, tolerance: float) -> bool:
        """A nearly level profile can be close to the cut-off and still far from crossing it."""
        is_close = abs(self.drop - self.cutoff) < tolerance
        return is_close and (self.drop >= self.cutoff or self._extrapolate(self.cutoff) is not None)

    def _extrapolate(self, drop: float) -> Floats | None:
        """The values at which the model expects `drop`, if they are close enough to trust it."""
        model, gain = self.model, self.terrain.top - drop - self.model.height
        if self.terrain.noise:  # a noisy gradient is a worse guide than the line from the maximum
            start = model.coordinates.x(self.terrain.summit.values)
            stretch = math.sqrt(max(drop, 0) / max(self.drop, 1e-9))
            return model.coordinates.values(start + stretch * (model.x - start)) if stretch < 1.3 else None
        x = model.farthest(_TRUSTED * model.units, self.course, gain)
        is_trusted = x is not None and abs(gain) < 4 * _CLOSE and model.gain(x) < gain + 0.01
        return model.coordinates.values(x) if is_trusted and x is not None else None

    def _locate(self, drop: float, origin: Quadratic) -> Floats:
        """The values at a drop close to the latest: by the model, or else between the points on either side."""
        if (values := self._extrapolate(drop)) is not None:
            return values
        visits = [Visit(origin.point.values, 0.0), *(visit for visit in self.visits if not math.isnan(visit.drop))]
        visits.sort(key=lambda visit: float(self.course.progress(visit.values)))
        for inner, outer in reversed(list(pairwise(visits))):
            if inner.drop < drop <= outer.drop:
                first, second = map(origin.coordinates.x, (inner.values, outer.values))
                return origin.coordinates.values(
                    first + (second - first) * (drop - inner.drop) / (outer.drop - inner.drop)
                )
        return np.full(len(origin.point.values), np.nan)


def _distance(first: Quadratic, second: Quadratic) -> float:
    """The longest move of any parameter, on a log scale."""
    coordinates, ends = first.coordinates, np.array([first.point.values, second.point.values])
    x = np.array([coordinates.x(values) for values in ends])
    moves = list(np.diff(np.where(np.isinf(coordinates.low), np.arcsinh(x), x), axis=0)[0])
    for axis in coordinates.axes:
        # Near a bound that can be reached the axis is linear, which would hide a ridge that runs into the bound.
        parameter = coordinates.spec.parameter(axis.name)
        gaps = np.abs(ends[:, coordinates.spec.names.index(axis.name)] - parameter.lower)
        if parameter.role == "plain" and not axis.is_variance and 0 < gaps.min() < math.inf:
            moves.append(math.log(gaps[1] / gaps[0]))
    return float(np.abs(moves).max())
