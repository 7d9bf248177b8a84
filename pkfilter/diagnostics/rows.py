"""Event tables made from the rows of another: chosen rows, and rows added between them for a fine time grid."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.data import names
from pkfilter.data.binding import Binding, Indices
from pkfilter.data.limits import MAX_ROWS, check_size
from pkfilter.data.table import EventTable
from pkfilter.data.timeline import DOSE, OBSERVE, SAME_TIME, START, Timeline, build_timeline, ragged_range
from pkfilter.filters.grid import Floats

AFTER_DOSE = 100 * SAME_TIME  # relative: a row at the very time of an implied dose would come before it
_LEAST_IN_A_GAP = 4


def take_rows(table: EventTable, rows: Indices, sizes: Indices, subjects: pd.Index, **changed: Any) -> EventTable:
    """The table whose subject i has the next `sizes[i]` of `rows`, with some fields `changed`."""
    arrays = {field.name: getattr(table, field.name) for field in fields(table) if field.name != "offsets"}
    parts: dict[str, Any] = {}
    parts |= {name: array[rows] for name, array in arrays.items() if isinstance(array, np.ndarray | pd.Categorical)}
    parts |= {"covariates": table.covariates.take(rows).reset_index(drop=True), "position": np.arange(len(rows))}
    return replace(table, subjects=subjects, offsets=np.concatenate([[0], np.cumsum(sizes)]), **parts | changed)


def whole_timeline(binding: Binding) -> Timeline:
    return build_timeline(binding, False, np.ones(len(binding.table), bool))


def time_after_dose(binding: Binding) -> Floats:
    """By row, counting implied doses; NaN before the first dose and after a reset."""
    timeline = whole_timeline(binding)
    kind, time = timeline.operations["kind"], timeline.operations["time"]
    dosed = (kind >= DOSE) & (kind < OBSERVE)
    latest = np.maximum.accumulate(np.where(dosed | (kind == START), np.arange(len(kind)), 0))
    return np.where(dosed[latest], time - time[latest], np.nan)[timeline.recorded]


def refined(binding: Binding, points: int, since: float = -np.inf) -> EventTable:
    """The table with about `points` more rows (EVID 2) for each subject, in the gaps that end after `since`.

    They leave the model's paths as they were. There is one on each side of every dose and at the end of an infusion,
    and they crowd after a dose, where a path changes fastest.
    """
    table, timeline = binding.table, whole_timeline(binding)
    ops = timeline.operations
    gaps = np.flatnonzero((ops["span"] > 0) & (ops["time"] > since))
    span, subject = ops["span"][gaps], timeline.subject[gaps]
    share = np.sqrt(span) / np.bincount(subject, np.sqrt(span))[subject]
    counts = np.maximum(np.round(points * share), _LEAST_IN_A_GAP).astype(np.int64)
    check_size("rows in the fine time grid", len(table) + counts.sum() + len(gaps), MAX_ROWS)
    dosed = (ops["kind"] >= DOSE) & (ops["kind"] < OBSERVE)
    moment = np.cumsum((ops["span"] > 0) | (ops["kind"] == START))  # operations at one time share a number
    follows_dose = np.bincount(moment, dosed)[moment[gaps - 1]] > 0
    gap, done = np.repeat(gaps, counts + 1), ragged_range(counts + 1) / np.repeat(counts, counts + 1)
    elapsed = ops["span"][gap] * done ** np.repeat(1 + follows_dose, counts + 1)
    elapsed += (done == 0) * AFTER_DOSE * (1 + np.abs(ops["time"][gap]))
    time = np.where(done == 1, ops["time"][gap], np.minimum(ops["time"][gap - 1] + elapsed, ops["time"][gap]))
    wanted = np.where(done == 0, np.repeat(follows_dose, counts + 1), (done < 1) | dosed[gap])
    ending, ends = _ends(timeline)
    gap, time = np.append(gap[wanted], ending), np.append(time[wanted], ends)
    gap, time = gap[time >= since], time[time >= since]

    following = np.searchsorted(timeline.recorded, gap)
    rows, times = np.concatenate([following, np.arange(len(table))]), np.concatenate([time, table.time])
    added = np.arange(len(rows)) < len(following)
    order = np.lexsort((times, ~added, rows))
    rows, times, added = rows[order], times[order], added[order]
    # An added row takes the covariates of the row that follows, but for those that are carried forward.
    covariates = table.covariates.take(rows).reset_index(drop=True)
    earlier = np.maximum(rows - added, table.offsets[binding.subject[rows]])
    forward = [c.column for c in binding.spec.columns if c.carry == "forward"]
    for name in forward + [block.per for block in binding.spec.blocks if block.per]:
        if column := names.find(name, covariates.columns.tolist()):
            covariates[column] = table.covariates[column].to_numpy()[earlier]
    blank = {"evid": 2, "observed": False, "ss": 0, "addl": 0, "cens": 0}
    changed = {name: np.where(added, value, getattr(table, name)[rows]) for name, value in blank.items()}
    sizes = np.bincount(binding.subject[rows])
    return take_rows(table, rows, sizes, table.subjects, time=times, covariates=covariates, **changed)


def _ends(timeline: Timeline) -> tuple[Indices, Floats]:
    """The gaps in which infusions of known length end, and the times at which they do."""
    ops = timeline.operations
    with np.errstate(all="ignore"):
        length = np.where(ops["rate"] > 0, ops["value"] / ops["rate"], ops["duration"])
    infusions = np.flatnonzero((ops["kind"] >= DOSE) & (ops["kind"] < OBSERVE) & (length > 0))
    episode, time = np.cumsum(ops["kind"] == START), (ops["time"] + length)[infusions]
    gap = np.minimum(np.searchsorted(episode + 1j * ops["time"], episode[infusions] + 1j * time), len(ops) - 1)
    inside = (episode[gap] == episode[infusions]) & (ops["time"][gap] > time)
    return gap[inside], time[inside]
