"""Simulated copies of a study's observations, censored as the real ones were."""

from dataclasses import dataclass

import numpy as np

from pkfilter.data.binding import Indices
from pkfilter.data.limits import check_size
from pkfilter.data.regimen import counted
from pkfilter.diagnostics.case import Case
from pkfilter.filters.grid import Floats
from pkfilter.filters.launch import Launcher
from pkfilter.filters.paths import Paths, record_paths
from pkfilter.kernels.random import derive_all, stream, subject_keys
from pkfilter.likelihood.sampling import batches
from pkfilter.progress import Progress

ENTRIES_AT_ONCE = 2**20
_MOST_VALUES = 100_000_000


@dataclass(frozen=True, eq=False)
class Replicates:
    """[copy, observation]. Copy 0 is the study itself. A censored value stands just beyond its limit."""

    values: Floats
    sides: np.ndarray  # 1 below a limit, −1 above one and else 0, as in CENS


def replicate(case: Case, count: int, purpose: str) -> Replicates:
    count, observed, table = counted(count, "replicates", least=20), case.observed, case.table
    check_size("values to simulate", count * len(observed), _MOST_VALUES)
    values, lloq = np.empty((count + 1, len(observed))), np.empty(len(observed))
    values[0] = table.dv[observed]
    sizes, informative = np.diff(table.offsets), np.unique(case.binding.subject[observed])
    with Progress(purpose, "subjects", len(informative)) as progress:
        for batch in batches(sizes[informative] * count, most=ENTRIES_AT_ONCE):
            part = case.on(table.take(informative[batch]))
            first = np.searchsorted(observed, table.offsets[informative[batch[0]]])
            number = first + np.cumsum(part.table.observed) - 1
            at_once = max(4 * ENTRIES_AT_ONCE // int(sizes[informative[batch]].max()), 1)
            for done in range(0, count, at_once):
                result = part.simulate(min(at_once, count - done), purpose, done)
                sampled = part.table.observed[result.paths.rows]
                columns = number[result.paths.rows[sampled]]
                values[1 + done + result.replicate[sampled], columns] = result.values[sampled]
                lloq[columns] = result.limits[sampled]
            progress.advance(len(batch))
    return _censored(case, values, lloq)


def _censored(case: Case, values: Floats, lloq: Floats) -> Replicates:
    """A row that is not censored, and has no stated limit, takes the nearest limit that its value did not cross."""
    cens, dv, (lower, upper) = case.table.cens[case.observed], values[0].copy(), case.bounds
    sides = np.zeros(values.shape, np.int8)
    for side in (1, -1):  # the upper limit is the lower one of the negated values
        limit, far = np.full(len(dv), -np.inf), np.where(cens == side, lower if side > 0 else -upper, -np.inf)
        for endpoint in np.unique(case.endpoint[cens == side]):
            own = case.endpoint == endpoint
            seen = np.unique(np.append(side * dv[own & (cens == side)], -np.inf))
            limit[own] = seen[np.searchsorted(seen, side * dv[own], side="right") - 1]
        if side > 0:
            limit = np.where((cens != 1) & (lloq <= dv), lloq, limit)
        hidden = (side * values < limit) & (side * values > far) & (sides == 0)
        hidden[0] = cens == side
        np.copyto(values, side * np.nextafter(limit, -np.inf), where=hidden)
        sides[hidden] = side
    return Replicates(values, sides)


def run_again(launcher: Launcher, paths: Paths, normals: Floats, *purpose: object) -> Paths:
    """The subjects and subgroups of `paths` at the effects `normals`, with the noise of `purpose`."""
    binding = paths.binding
    subject: Indices = binding.subject[paths.rows[np.searchsorted(paths.path, np.arange(len(normals)))]]
    labels = np.column_stack([subject, paths.values[:, len(binding.spec.names) :]])
    first = np.flatnonzero(np.append(True, (labels[1:] != labels[:-1]).any(axis=1)))
    keys = derive_all(subject_keys(binding.table.subjects)[subject[first]], stream(*purpose))
    keys = derive_all(keys, first - np.searchsorted(subject, subject[first]))
    counts = np.diff(first, append=len(normals))
    return record_paths(launcher, paths.values[first], subject[first], np.arange(len(first)), normals, counts, keys)
