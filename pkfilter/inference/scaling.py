"""Looks at the likelihood near each bound, to choose coordinates that suit it."""

from dataclasses import replace

import numpy as np

from pkfilter.filters.grid import Floats
from pkfilter.inference.coordinates import Coordinates, standard_deviations
from pkfilter.likelihood.modes import Modes

_SUBJECTS = 24
_NOTICEABLE = 1.5  # half of a change in log-likelihood, summed without sign over subjects, that is beyond doubt
_TOWARDS_ZERO = 10.0 ** np.arange(1, -3.1, -0.5)
_LADDER = 10.0 ** np.arange(-6, 6.1, 0.5)


def choose_coordinates(modes: Modes, values: Floats, closely: bool = False) -> Coordinates:
    """A bound at which the model fails is kept out of reach. A parameter that sits at its bound, or so near that the
    likelihood can hardly tell, is scaled by the distance at which it can. Variances that stand in for each other then
    lie on a straight ridge.

    With `closely`, one that is off its bound keeps its own distance as the scale. That suits a narrow peak, such as
    one tiny value gives an additive error."""
    problem, spec = modes.problem, modes.problem.spec
    subjects = np.unique(np.linspace(0, len(problem.informative) - 1, _SUBJECTS).astype(np.int64))
    tasks = (subjects[:, None] * problem.n_groups + np.arange(problem.n_groups)).ravel()
    noticeable = _NOTICEABLE * np.sqrt(len(subjects) / len(problem.informative))

    def laplace(changes: list[tuple[int, float]]) -> Floats:
        variants = np.tile(values, (len(changes), 1))
        for row, (column, value) in enumerate(changes):
            variants[row, column] = value
        trials = modes.take(np.tile(tasks, len(changes)))
        found = trials.solve(variants, 1e-2, 6, np.repeat(np.arange(len(changes)), len(tasks))).laplace
        return problem.combine(variants, found.reshape(len(changes), -1))[0]

    free = [(i, p) for i, p in enumerate(spec.parameters) if not p.fixed and p.role in ("plain", "omega")]
    if not free:
        return Coordinates.at(spec, values, {}, ())
    ends = [p.lower if np.isfinite(p.lower) else p.upper if np.isfinite(p.upper) else 0.0 for _, p in free]
    here, *there = laplace([(0, values[0]), *((i, end) for (i, _), end in zip(free, ends, strict=True))])
    usable = np.isfinite(here)
    scales, floors, open_ = {}, {}, []
    for (i, parameter), end, at_end in zip(free, ends, there, strict=True):
        if not np.isfinite(at_end[usable]).all():
            open_.append(parameter.name)
            if problem.has_particles and parameter.name in standard_deviations(spec) and values[i] > 0:
                # Paths cannot meet a value that has no error, but the likelihood may level off on the way there.
                trials = values[i] * _TOWARDS_ZERO
                levels = laplace([(i, trial) for trial in trials])[:, usable]
                with np.errstate(invalid="ignore"):
                    level = np.abs(levels - levels[-1]).sum(axis=1) < noticeable / 5
                if level[-3:].all():
                    floors[parameter.name] = trials[level.argmax()]
        elif not (closely and values[i] != end) and np.abs(at_end[usable] - here[usable]).sum() < 2 * noticeable:
            sign = -1.0 if end == parameter.upper else 1.0
            distances = _LADDER[(parameter.upper - parameter.lower > _LADDER) & (abs(values[i] - end) < _LADDER)]
            if len(distances):
                moved = laplace([(i, end + sign * distance) for distance in distances])
                shown = ~(np.abs(moved[:, usable] - at_end[usable]).sum(axis=1) < 2 * noticeable)
                scales[parameter.name] = distances[shown.argmax()] if shown.any() else None
    found = {name: float(scale) for name, scale in scales.items() if scale}
    raised = tuple(replace(p, lower=float(floors[p.name])) if p.name in floors else p for p in spec.parameters)
    found |= {name: 3 * float(floor) for name, floor in floors.items()}
    return Coordinates.at(replace(spec, parameters=raised), values, found, set(open_) - set(floors))
