"""A cheap stand-in for the surface near one point, made from many draws, for likelihoods with very uneven weights.

A typical value, an SD of the effects or a covariate's coefficient acts only through the law of the individual
parameters. Draws made at one value of it serve for the others, with new weights and no new paths. In the remaining
parameters, each task's log-likelihood is the quadratic through a stencil of such samples.
"""

from dataclasses import dataclass, replace

import numpy as np

from pkfilter.filters.grid import Floats
from pkfilter.inference.newton import Position
from pkfilter.inference.objective import Objective
from pkfilter.likelihood.following import transport
from pkfilter.likelihood.modes import Modes
from pkfilter.likelihood.sampling import capped
from pkfilter.likelihood.surface import Point, Surface

_STENCIL = 0.15  # its steps, in standard errors
_LONGEST_STEP = 0.3
_MOST_SHIFT = 0.5  # the mean square of the change in a log weight, for a standard error
_MOST_SAMPLES, _MOST_FACTOR = 128, 16  # in surfaces' worth of draws, for the whole stencil and for one of its points
_MOST_NUMBERS = 4e7  # that the samples hold
_TEST_DRAWS = 8
_SLACK = 3.0  # in log-likelihood, for the noise of the surface


@dataclass(frozen=True, eq=False)
class _Sample:
    """Weighted draws of the effects at `x`."""

    x: Floats
    modes: Modes
    logliks: Floats
    weights: list[Floats]  # by task; each sums to 1
    effects: list[Floats]

    @classmethod
    def draw(cls, surface: Surface, x: Floats, point: Point) -> "_Sample":
        problem, count = surface.problem, surface.count
        draws = replace(surface.tuned.sampler, modes=point.modes).draw(
            point.values, problem.tasks, problem.keys(surface.purpose), surface.size, count, keep=("effects",)
        )
        logliks, weights = capped(draws.log_weights, count)
        cuts = np.cumsum(count)[:-1]
        return cls(x, point.modes, logliks, np.split(weights, cuts), np.split(draws.effects, cuts))

    def at(self, old: Floats, new: Floats) -> Floats:
        """[variant, task]: the log-likelihoods, from draws made at the values `old`, at each row of `new`."""
        matrices, shifts = transport(self.modes, old, new)
        d = shifts.shape[-1]
        i, j = np.triu_indices(d)
        # The log of a draw's new weight, over its old one, is a quadratic in its effects.
        bends = (np.eye(d) - matrices.swapaxes(2, 3) @ matrices)[..., i, j] / (1 + (i == j))
        coefficients = np.concatenate([-np.einsum("vtij,vti->vtj", matrices, shifts), bends], axis=2)
        logliks = self.logliks + np.linalg.slogdet(matrices)[1] - 0.5 * (shifts**2).sum(axis=2)
        for task, (weights, effects) in enumerate(zip(self.weights, self.effects, strict=True)):
            ratios = np.hstack([effects, effects[:, i] * effects[:, j]]) @ coefficients[:, task].T
            logliks[:, task] += np.log(weights @ np.exp(np.minimum(ratios, 300, out=ratios), out=ratios) + 1e-300)
        return logliks


class Reweighted(Objective):
    """The objective near `position`, of whose axes the `dear` ones need new paths."""

    def __init__(self, position: Position, dear: np.ndarray) -> None:
        objective, x, point, metric = position.objective, position.x, position.point, position.metric
        super().__init__(objective.surface, objective.coordinates, objective.effort)
        coordinates, surface, self.dear = objective.coordinates, objective.surface, dear
        # The stencil is round in the dear axes' covariance, and takes the other axes along as the likelihood does.
        covariance = np.linalg.inv(metric)[self.dear]
        directions = _STENCIL * np.linalg.solve(np.linalg.cholesky(covariance[:, self.dear]), covariance)
        self.directions = directions / np.maximum(np.abs(directions).max(axis=1, keepdims=True) / _LONGEST_STEP, 1)
        i, j = np.triu_indices(len(directions), 1)
        offsets = np.vstack([0 * x, self.directions, -self.directions, self.directions[i] + self.directions[j]])
        self.origin = np.clip(x, coordinates.low - offsets.min(axis=0), coordinates.high - offsets.max(axis=0))
        stencil = self.origin + offsets
        self.interpolation = np.linalg.inv(self._terms(stencil))
        room = min(_MOST_SAMPLES, _MOST_NUMBERS / surface.count.sum() / (point.modes.effects.shape[1] + 1))
        larger = surface.larger(2 ** int(np.log2(np.clip(room / len(stencil), 1, _MOST_FACTOR))))
        self.samples = [_Sample.draw(larger, at, surface.at(coordinates.values(at), point.modes)) for at in stencil]
        self.plain, self.level = objective, self._subjects(x[None]).sum() - point.total
        self.effort.add(len(stencil))

    @property
    def has_noise(self) -> bool:
        return False

    def _along(self, x: Floats) -> Floats:
        """[point, direction]: the steps that take the dear axes from the origin to x."""
        return np.linalg.solve(self.directions[:, self.dear].T, (x - self.origin)[:, self.dear].T).T

    def _terms(self, x: Floats) -> Floats:
        """[point, term] of a quadratic in those."""
        t = np.hstack([np.ones((len(x), 1)), self._along(x)])
        i, j = np.triu_indices(t.shape[1])
        return t[:, i] * t[:, j]

    def _tasks(self, x: Floats) -> Floats:
        """[point, task]."""
        values, shares = self.coordinates.values, self._terms(x) @ self.interpolation
        aside = (x - self.origin - self._along(x) @ self.directions) * ~self.dear
        found = [sample.at(values(sample.x), values(sample.x + aside)) for sample in self.samples]
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(np.einsum("ps,spt->pt", shares, found), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

    def _subjects(self, x: Floats) -> Floats:
        return self.surface.problem.combine(self.coordinates.values(x), self._tasks(x))[0]

    def point(self, x: Floats) -> Point:
        """Where the stand-in promises much more than the surface itself shows, it is lowered to that."""
        point, subjects = self.plain.point(x), self._subjects(x[None])[0]
        excess = subjects.sum() - point.total - self.level - _SLACK
        return replace(point, subjects=subjects - (excess / len(subjects) if excess > 0 else 0))

    def changes(self, x: Floats, point: Point, offsets: Floats, second_order: bool = False) -> Floats:
        found = self._subjects(np.vstack([x, x + offsets]))
        with np.errstate(invalid="ignore"):
            return found[1:] - found[0]


def dear_axes(position: Position) -> np.ndarray:
    """Those along which no small move of the effects undoes a step of a standard error. Unguided paths test that."""
    surface, coordinates, point = position.objective.surface, position.objective.coordinates, position.point
    steps = np.minimum(1 / np.sqrt(np.diag(position.metric)), _LONGEST_STEP)
    variants = coordinates.values(position.x + np.diag(np.where(position.x + steps <= coordinates.high, steps, -steps)))
    modes, tasks = point.modes, surface.problem.tasks
    sampler = replace(surface.tuned.sampler, modes=modes).changed(tasks, strength=0.0)
    effects = modes.scattered(_TEST_DRAWS)

    def log_weights(values: Floats, given: Floats) -> Floats:
        given, keys = given.reshape(len(tasks) * _TEST_DRAWS, -1), surface.problem.keys("absorbed")
        return sampler.draw(values, tasks, keys, 32, _TEST_DRAWS, given=given).log_weights

    before, absorbed = log_weights(point.values, effects), []
    for values, matrices, shifts in zip(variants, *transport(modes, point.values, variants), strict=True):
        moved = effects @ matrices.swapaxes(1, 2) + shifts[:, None]
        with np.errstate(invalid="ignore"):
            left, whole = (
                np.nan_to_num(np.abs(log_weights(values, given) - before) / (1 + np.abs(before)), posinf=0).sum()
                for given in (moved, effects)
            )
        shift = ((moved**2 - effects**2).sum(axis=2) ** 2).mean() / 4
        absorbed.append(left <= 3e-3 * whole and shift < _MOST_SHIFT)
    return ~np.array(absorbed)
