"""Says why a subject's likelihood is zero or undefined."""

import numpy as np

from pkfilter.errors import ModelError
from pkfilter.filters.grid import Floats
from pkfilter.filters.paths import UNDEFINED, Paths, place, record_paths, value_rows
from pkfilter.likelihood.modes import Modes
from pkfilter.model.laws import LocationScale

LOST_LIMIT = 0.005  # the share of undefined paths that may count as impossible ones
_PATHS = 512
_MOST_EXPLAINED = 20


def explain(modes: Modes, values: Floats, loglik: Floats, lost: Floats) -> tuple[str, ...]:
    """One sentence for each subject that the model cannot produce. Raises where the model itself is at fault."""
    problem = modes.problem
    total = problem.combine(values, loglik)[0]
    if (broken := np.flatnonzero(np.isnan(loglik) | (loglik == np.inf) | (lost > LOST_LIMIT))).size:
        return (_examine(modes, values, int(broken[0]), must_raise=True),)
    impossible = np.flatnonzero(total == -np.inf)[:_MOST_EXPLAINED]
    return tuple(_examine(modes, values, int(i) * problem.n_groups, must_raise=False) for i in impossible)


def _examine(modes: Modes, values: Floats, task: int, must_raise: bool) -> str:
    problem = modes.problem
    normals = np.random.default_rng(0).standard_normal((_PATHS, modes.effects.shape[1]))
    normals[::2] = modes.frames[task, :, -1] + normals[::2] @ modes.factors[task].T
    subject, rows = problem.subject[[task]], value_rows(problem.spec, values)
    paths = record_paths(modes.launcher, rows, subject, problem.group[task], normals, _PATHS)
    weights, lost = paths.log_weights.reshape(_PATHS, -1), paths.lost.reshape(_PATHS, -1) >= 1
    ended = ~np.isfinite(weights).any(axis=0) | (weights == np.inf).any(axis=0)
    last = int(ended.argmax()) if ended.any() else weights.shape[1] - 1
    if lost[:, last].any() and (must_raise or lost[:, last].mean() > LOST_LIMIT):
        where = place(problem.binding, paths.rows[lost.any(axis=0).argmax()])
        raise ModelError(f"For {where}, {lost[:, last].mean():.1%} of the paths are undefined: {UNDEFINED}.")
    where = place(problem.binding, paths.rows[last])
    if _has_zero_sd(paths, last, modes.grid.timeline.endpoint[paths.rows[last]]) or (weights[:, last] == np.inf).any():
        raise ModelError(
            f"The error SD is zero for {where}, so its value has no density. "
            "Add an additive error term, or leave the row out with MDV = 1."
        )
    if must_raise:
        raise ModelError(f"Some paths of subject {problem.table.subjects[subject[0]]} are undefined: {UNDEFINED}.")
    return f"The model cannot produce the value {problem.table.dv[paths.rows[last]]:g} of {where}."


def _has_zero_sd(paths: Paths, record: int, endpoint: int) -> bool:
    law = paths.binding.spec.endpoints[endpoint].law
    entries = np.arange(record, len(paths.rows), len(paths.rows) // _PATHS)
    return isinstance(law, LocationScale) and bool((paths.evaluate([law.features[1]], entries)[0] == 0).all())
