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
    problem, (n, d) = modes.problem, modes.effects.shape
    spec, binding = problem.binding.spec, problem.binding
    parts = largest_parts(spec.expressions, lambda expr: not expr.uses("state", "time", "observed"))
    parts = [part for part in parts if part.uses("effect")]
    if not parts or not n or old is None:
        return modes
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
    before = ((slopes * units) ** 2).sum(axis=2) + 1e-100
    effects, values = modes.effects, value_rows(spec, new)[variant * problem.n_groups + group]
    for _ in range(2):
        here, slopes = linearised(individual(values, effects))
        slopes = np.clip(slopes * units, -1e3, 1e3) * (units < 1e99)
        ridge = _RIDGE * before + 1e-12
        pull = np.einsum("tip,tp->ti", slopes, (goal - here) * units[:, 0]) - ridge * (effects - modes.effects)
        step = np.linalg.solve(slopes @ slopes.swapaxes(1, 2) + ridge[:, None] * np.eye(d), pull[..., None])[..., 0]
        effects = effects + np.clip(step, -10, 10)
    # Differences keep their width in the individual parameters too.
    stretch = np.sqrt((before + ridge) / ((slopes**2).sum(axis=2) + ridge))
    frames = modes.frames.copy()
    frames[:, :, :-1] /= np.minimum(stretch, 4)[:, None]
    return replace(modes, effects=effects, frames=frames)
