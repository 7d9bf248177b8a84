"""Weighted draws of each subject's effects and path, given its data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pkfilter.data.binding import Indices
from pkfilter.filters.grid import Floats
from pkfilter.filters.paths import Paths, as_paths, value_rows
from pkfilter.filters.records import LINEAGES, SLOTS
from pkfilter.likelihood.sampling import batches, log_means
from pkfilter.likelihood.tuning import Tuned


@dataclass(frozen=True, eq=False)
class Posterior:
    """Draws for some subjects, each subject's together. A subject's `weights` sum to 1."""

    subject: Indices  # its position in the table
    group: Indices  # the row of `subgroup_table`
    weights: Floats
    normals: Floats  # [draw, effect]
    values: Floats  # [draw, parameter or subgroup indicator]
    paths: Paths | None  # path i is draw i, at the rows that the timeline records


def draw_posterior(
    tuned: Tuned, values: Floats, draws: int = 1024, paths: bool = False, purpose: Any = "posterior"
) -> Iterator[Posterior]:
    """About `draws` for each informative subject and subgroup, in batches of subjects that fit in memory.

    A Kalman filter has no paths, and records its filtered means instead. For paths, tune with filter="guided".
    """
    sampler = tuned.sampler
    problem, launcher = sampler.modes.problem, sampler.modes.launcher
    size = int(np.clip(2 ** np.round(np.log2(draws)), 64, 8192))
    load = (
        size * problem.n_groups * (1 + problem.d.max() + paths * launcher.grid.timeline.n_records[problem.informative])
    )
    for batch in batches(load * np.ones(len(problem.informative), np.int64), most=2**22):
        tasks = (batch[:, None] * problem.n_groups + np.arange(problem.n_groups)).ravel()
        keys, keep = problem.keys(purpose), ("effects", "records") if paths else ("effects",)
        parts = []
        for task_set in (tasks[sampler.particles[tasks] == 1], tasks[sampler.particles[tasks] > 1]):
            if len(task_set):
                parts.append((task_set, *_draw(tuned, values, task_set, keys[task_set], size, keep)))
        task = np.concatenate([np.repeat(part[0], len(part[1]) // len(part[0])) for part in parts])
        log_weights, normals, records = (np.concatenate([part[i] for part in parts]) for i in (1, 2, 3))
        order = np.argsort(task, kind="stable")
        if paths and len(parts) > 1:
            lengths = launcher.grid.timeline.n_records[problem.subject[task]]
            records = records[np.argsort(np.repeat(task, lengths), kind="stable")]
        task, log_weights, normals = task[order], log_weights[order], normals[order]
        counts = np.bincount(task)[tasks]
        logliks = log_means(log_weights, counts)
        with np.errstate(invalid="ignore"):
            weights = np.exp(log_weights - np.repeat(logliks, counts))
        weights = np.nan_to_num(weights) * np.repeat(problem.combine(values, logliks)[1] / counts, counts)
        subject, group = problem.subject[task], problem.group[task]
        rows = value_rows(problem.spec, values)[group]
        yield Posterior(
            subject,
            group,
            weights,
            normals,
            rows,
            as_paths(launcher, subject, records, normals, rows) if paths else None,
        )


def _draw(
    tuned: Tuned, values: Floats, tasks: Indices, keys: Any, size: int, keep: tuple[str, ...]
) -> tuple[Floats, ...]:
    sampler = tuned.sampler
    if sampler.particles[tasks[0]] == 1:
        drawn = sampler.draw(values, tasks, keys, size, size, keep=keep)
        return drawn.log_weights, drawn.effects, drawn.records
    count = max(size // 4, SLOTS)
    drawn = sampler.draw(values, tasks, keys, SLOTS, count, keep=("effects", "lineages"))
    if "records" not in keep:
        return drawn.log_weights, drawn.effects, drawn.records
    again = sampler.draw(
        values, tasks, keys, SLOTS, count, keep=("records",), replay=(drawn.lineages, drawn.lineage_starts)
    )
    return np.repeat(drawn.log_weights, LINEAGES), np.repeat(drawn.effects, LINEAGES, axis=0), again.records
