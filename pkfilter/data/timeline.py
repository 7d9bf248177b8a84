"""Each subject's rows as the one list of operations that simulation and every filter carry out."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pkfilter.data.binding import Binding, Indices

WAIT, START, DOSE, STEADY_STATE, ADD_STEADY_STATE, OBSERVE = range(6)

OPERATION = np.dtype(
    [
        ("kind", "i4"),
        ("target", "i4"),  # a dose's state; an observation's density
        ("row", "i8"),
        ("record", "i8"),  # its rank among its subject's recorded operations, or −1
        ("before", "i4"),  # the context on the way here
        ("context", "i4"),  # the context of the operation itself
        ("time", "f8"),
        ("span", "f8"),  # the time since the last operation
        ("value", "f8"),  # an amount or an observed value
        ("lower", "f8"),  # a censored value lies between lower and upper
        ("upper", "f8"),
        ("rate", "f8"),
        ("duration", "f8"),
        ("interval", "f8"),
        ("cycles", "f8"),  # dosing intervals between the start of a steady state and its row
    ]
)
SAME_TIME = 1e-11  # relative: a computed time, such as 3 × 0.1, meets a written one


@dataclass(frozen=True, eq=False)
class Timeline:
    """Subject `i` has the operations `offsets[i]:offsets[i + 1]`.

    A context is a row of `contexts`: the covariates, then the slot of each block of effects.
    """

    binding: Binding
    operations: NDArray[Any]
    offsets: Indices
    contexts: NDArray[np.float64]
    endpoint: Indices  # by row of the table
    most_doses: int  # for one subject

    @cached_property
    def subject(self) -> Indices:
        """By operation."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    @cached_property
    def recorded(self) -> Indices:
        """The operations whose states are recorded."""
        return np.flatnonzero(self.operations["record"] >= 0)

    @cached_property
    def n_records(self) -> Indices:
        return self.count(self.operations["record"] >= 0)

    @cached_property
    def n_observations(self) -> Indices:
        return self.count(self.operations["kind"] == OBSERVE)

    @cached_property
    def n_steady_states(self) -> Indices:
        kind = self.operations["kind"]
        return self.count((kind == STEADY_STATE) | (kind == ADD_STEADY_STATE))

    @cached_property
    def has_steady_state(self) -> bool:
        return bool(self.n_steady_states.any())

    def count(self, weights: NDArray[Any]) -> Indices:
        """The sum over each subject's operations."""
        return np.bincount(self.subject, weights, len(self.offsets) - 1).astype(np.int64)


def ragged_range(counts: Indices) -> Indices:
    """0 … n − 1 for each n in `counts`, joined."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def build_timeline(
    binding: Binding, weigh: bool, record: NDArray[np.bool_], burn_in: NDArray[np.float64] | None = None
) -> Timeline:
    """The operations that reach the rows in `record`, and that weigh the observations if asked.

    `burn_in` is, by subject, how long system noise must act before a steady-state row to reach its periodic law.
    """
    table, subject = binding.table, binding.subject
    time, n = table.time, len(table)
    first = np.zeros(n, bool)
    first[table.offsets[:-1]] = True
    wipes = (table.evid >= 3) | (table.ss == 1)
    opens = first | wipes
    weighed = table.observed & weigh
    sampled = (weighed | record) & (table.evid == 0)

    # An episode runs from one fresh start to the next. Nothing after its last wanted row matters.
    episode = np.cumsum(opens) - 1
    last = np.maximum.reduceat(np.where(weighed | record, np.arange(n), -1), np.flatnonzero(opens))[episode]
    live = np.arange(n) <= last
    contexts, before, own = _contexts(binding, binding.covariates(live, sampled), opens)
    endpoint, state = binding.endpoint(sampled), binding.dose_state
    doses = binding.is_dose & live

    # Each piece is (the row that it precedes or is, its own row, kind, time). Pieces at one row apply in this order.
    pieces: list[tuple[Indices, Indices, Any, NDArray[np.float64]]] = []
    if (repeated := np.flatnonzero(doses & (table.addl > 0))).size:
        fitting = (time[last[repeated]] - time[repeated]) // table.ii[repeated]
        counts = np.minimum(table.addl[repeated], fitting).astype(np.int64)
        rows = np.repeat(repeated, counts)
        times = time[rows] + table.ii[rows] * (ragged_range(counts) + 1)
        just_after = times + SAME_TIME * (1 + np.abs(times))
        anchors = np.searchsorted(episode + 1j * time, episode[rows] + 1j * just_after)
        order = np.flatnonzero(anchors <= last[rows])
        order = order[np.argsort(times[order], kind="stable")]
        pieces.append((anchors[order], rows[order], DOSE, np.maximum(times[order], time[anchors[order] - 1])))
    steady = np.flatnonzero(doses & (table.ss == 1))
    interval, cycles, start = table.ii.copy(), np.zeros(n, np.int64), _start_times(binding, first, wipes)
    if table.ss.any():
        burn = np.zeros(n) if burn_in is None else burn_in[subject]
        interval = np.where(table.amt == 0, np.maximum(burn, 24.0), interval)  # a constant infusion has no period
        cycles[steady] = np.ceil(burn[steady] / interval[steady])
        start -= cycles * interval
    rows = np.flatnonzero(opens & live)
    pieces.append((rows, rows, START, start[rows]))
    for i, block in enumerate(binding.spec.blocks):
        if block.df is not None and weigh:  # the Student-t correction weighs like an observation, once per occasion
            _, rows = np.unique((subject * binding.n_effects.max() + binding.slots[:, i])[live], return_index=True)
            rows = np.flatnonzero(live)[rows]
            anchors = np.flatnonzero(live)[np.searchsorted(subject[live], subject[rows])]
            pieces.append((anchors, rows, -1 - i, start[anchors]))
    pieces.append((steady, steady, STEADY_STATE, start[steady]))
    rows = np.repeat(steady, cycles[steady])
    pieces.append((rows, rows, WAIT, start[rows] + ragged_range(cycles[steady]) * interval[rows]))
    changes = (before != own) | (before != np.roll(before, -1))
    rows = np.flatnonzero(live & (doses | weighed | record | changes))
    kinds = np.select([weighed, doses & (table.ss == 0), doses & (table.ss == 2)], [OBSERVE, DOSE, ADD_STEADY_STATE])
    pieces.append((rows, rows, kinds[rows], time[rows]))

    anchors = np.concatenate([piece[0] for piece in pieces])
    order = np.argsort(anchors, kind="stable")
    is_row = order >= len(order) - len(rows)
    anchors, rows = anchors[order], np.concatenate([piece[1] for piece in pieces])[order]
    times = np.concatenate([piece[3] for piece in pieces])[order]
    kind = np.concatenate([np.broadcast_to(piece[2], len(piece[0])) for piece in pieces])[order]
    offsets = np.searchsorted(anchors, table.offsets)
    ops = np.zeros(len(order), OPERATION)
    ops["row"], ops["time"], ops["before"], ops["context"] = rows, times, before[anchors], own[rows]
    ops["span"][1:] = np.where(kind[1:] == START, 0, np.maximum(np.diff(times), 0))
    ops["kind"] = np.where(kind < 0, OBSERVE, kind)
    density = 2 * endpoint + (table.cens != 0)
    ops["target"] = np.where(kind == OBSERVE, density[rows], state[rows])
    ops["target"][kind < 0] = 2 * len(binding.spec.endpoints) - 1 - kind[kind < 0]
    ops["value"] = np.where(weighed, table.dv, table.amt)[rows]
    ops["rate"], ops["duration"] = table.rate[rows], table.dur[rows]
    ops["interval"], ops["cycles"] = interval[rows], cycles[rows]
    if weigh and table.cens.any():
        _censor(binding, endpoint, ops)
    recorded = is_row & record[rows]
    rank = np.concatenate([[0], np.cumsum(recorded)])
    ops["record"] = np.where(recorded, rank[:-1] - rank[offsets[subject[anchors]]], -1)
    dosing = np.bincount(subject[anchors], (kind >= DOSE) & (kind < OBSERVE), minlength=1)
    return Timeline(binding, ops, offsets, contexts, endpoint, int(dosing.max()))


def _start_times(binding: Binding, first: NDArray[np.bool_], wipes: NDArray[np.bool_]) -> NDArray[np.float64]:
    time, start = binding.table.time, binding.spec.start
    if start is None:
        return np.where(wipes | binding.is_dose, time, np.minimum(time, 0))
    if isinstance(start, str):
        return time.copy()
    binding.refuse(first & (time < start), f"Rows come before the model's start at time {start:g}.")
    return np.where(wipes, time, start)


def _contexts(
    binding: Binding, covariates: NDArray[np.float64], opens: NDArray[np.bool_]
) -> tuple[NDArray[np.float64], Indices, Indices]:
    """The distinct contexts, and for each row the one that leads up to it and its own."""
    spec = binding.spec
    both = np.repeat(np.hstack([covariates, binding.slots]), 2, axis=0)
    forward = [column.carry == "forward" for column in spec.columns] + [b.per is not None for b in spec.blocks]
    later = 2 * np.flatnonzero(~opens)
    for column in np.flatnonzero(forward):
        both[later, column] = both[later - 1, column]
    new = np.concatenate([[True], (both[1:] != both[:-1]).any(axis=1)])
    number = np.cumsum(new) - 1
    return np.ascontiguousarray(both[new]), number[::2], number[1::2]


def _censor(binding: Binding, endpoint: Indices, ops: NDArray[Any]) -> None:
    table = binding.table
    allowed = np.array([e.law.censorable for e in binding.spec.endpoints])[endpoint]
    binding.refuse(table.observed & (table.cens != 0) & ~allowed, "A censored row needs pk.Custom(..., cdf=...).")
    limit = np.where(np.isnan(table.limit), np.where(table.cens > 0, -np.inf, np.inf), table.limit)
    ops["lower"] = np.where(table.cens > 0, limit, table.dv)[ops["row"]]
    ops["upper"] = np.where(table.cens > 0, table.dv, limit)[ops["row"]]
