"""Moves the effects so that each subject's individual parameters stay put when the population's change.

If clearance is cl × exp(η), doubling cl takes log 2 from η. A path linearised there is the same path as before, so its
approximation follows the parameters smoothly even where the posterior has kinks.
"""

from dataclasses import replace

import numpy as np

from pkfilter.data.binding import Indices
from pkfilter.filters.grid import Floats
from pkfilter.filters.paths import leaf_values, value_rows
from pkfilter.likelihood.modes import Modes
from pkfilter.model.evaluate import evaluate_all
from pkfilter.model.expression import largest_parts, walk

_WIDTH = 1e-3
_RIDGE = 1e-5  # an effect whose SD falls to a few thousandths of what it was stops following


def follow(modes: Modes, old: Floats | None, new: Floats, variant: Indices) -> Modes:
    """`modes`, found at the values `old`, for the values `new[variant]`."""
    if old is None:
        return modes
    effects, matrices = _match(modes, old, new, variant, 2)
    # Differences keep their width in the individual parameters too.
    frames = modes.frames.copy()
    frames[:, :, :-1] /= np.clip(np.abs(np.einsum("tii->ti", matrices)), 1e-3, 4)[:, None]
    return replace(modes, effects=effects, frames=frames)


def transport(modes: Modes, old: Floats, new: Floats) -> tuple[Floats, Floats]:
    """[variant, entry, ...]: A and b, such that the effects A u + b at a row of `new` act as u does at `old`."""
    n, d = modes.effects.shape
    tiled = replace(modes, tasks=np.tile(modes.tasks, len(new)), effects=np.tile(modes.effects, (len(new), 1)))
    effects, matrices = _match(tiled, old, new, np.repeat(np.arange(len(new)), n), 4)
    shifts = effects - np.einsum("tij,tj->ti", matrices, tiled.effects)
    return matrices.reshape(len(new), n, d, d), shifts.reshape(len(new), n, d)


def _match(modes: Modes, old: Floats, new: Floats, variant: Indices, iterations: int) -> tuple[Floats, Floats]:
    """The moved effects, and their Jacobian in the old ones."""
    problem, (n, d) = modes.problem, modes.effects.shape
    spec, binding = problem.binding.spec, problem.binding
    parts = largest_parts(spec.expressions, lambda expr: not expr.uses("state", "time", "observed"))
    parts = [part for part in parts if part.uses("effect")]
    if not parts or not n:
        return modes.effects, np.tile(np.eye(d), (n, 1, 1))
    rows = problem.occasion_rows[modes.subjects][:, None]
    group = problem.group[modes.tasks]
    stencil = _WIDTH * np.vstack([np.zeros((1, d)), np.eye(d)])

    def individual(values: Floats, effects: Floats) -> Floats:
        """[entry, point of the stencil, part and occasion]."""
        points = (effects[:, None] + stencil).reshape(-1, d)
        lookup = leaf_values(binding, rows, values[:, None, None], points, np.arange(len(points)).reshape(n, -1, 1))
        shape = (n, d + 1, rows.shape[2])
        return np.concatenate([np.broadcast_to(value, shape) for value in evaluate_all(parts, lookup)], axis=2)

    def linearised(table: Floats) -> tuple[Floats, Floats]:
        with np.errstate(all="ignore"):
            table = np.nan_to_num(np.where(multiplies, np.log(np.abs(table)), table), posinf=0, neginf=0)
        return table[:, 0], (table[:, 1:] - table[:, :1]) / _WIDTH

    start = individual(value_rows(spec, old)[group], modes.effects)
    multiplies = np.repeat(
        [any(e.op == "exp" for e in walk([part]) if e.uses("effect")) for part in parts], rows.shape[2]
    )
    goal, slopes = linearised(start)
    units = 1 / (np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-100)
    before = slopes * units * (units < 1e99)
    ridge = _RIDGE * (before**2).sum(axis=2) + 1e-12
    effects, values = modes.effects, value_rows(spec, new)[variant * problem.n_groups + group]
    for _ in range(iterations):
        here, slopes = linearised(individual(values, effects))
        slopes = np.clip(slopes * units, -1e3, 1e3) * (units < 1e99)
        pull = np.einsum("tip,tp->ti", slopes, (goal - here) * units[:, 0]) - ridge * (effects - modes.effects)
        normal = slopes @ slopes.swapaxes(1, 2) + ridge[:, None] * np.eye(d)
        effects = effects + np.clip(np.linalg.solve(normal, pull[..., None])[..., 0], -10, 10)
    return effects, np.linalg.solve(normal, slopes @ before.swapaxes(1, 2) + ridge[:, None] * np.eye(d))
