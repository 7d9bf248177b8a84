"""Paths at given effects, recorded at the rows of a table: the ground of simulation and of checks."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pkfilter.data.binding import Binding, Indices
from pkfilter.data.timeline import ragged_range
from pkfilter.errors import ModelError
from pkfilter.filters.grid import Floats
from pkfilter.filters.launch import NO_OUTPUT, Launcher
from pkfilter.filters.records import GIVEN, LANES
from pkfilter.model.evaluate import Lookup, evaluate_all
from pkfilter.model.expression import Expr, leaf
from pkfilter.model.spec import Spec


def subgroup_table(spec: Spec) -> Floats:
    """[combination of subgroups, indicator]. A model with no mixture has one, empty, combination."""
    choices = itertools.product(*(np.eye(len(mixture)) for mixture in spec.mixtures))
    return np.array([np.concatenate([[], *choice]) for choice in choices])


def subgroup_shares(spec: Spec, values: Floats) -> Floats:
    """[..., combination], for parameter values [..., parameter]."""
    shares = values[..., None, [spec.names.index(f"share_{name}") for name in spec.subgroup_names]]
    return np.where(subgroup_table(spec) > 0, shares, 1.0).prod(axis=-1)


def value_rows(spec: Spec, values: Floats) -> Floats:
    """What jobs read: row v × combinations + c has the parameter values v and the indicators of combination c."""
    values = np.atleast_2d(values)
    if not spec.mixtures:
        return np.array(values, float)
    groups = subgroup_table(spec)
    return np.hstack([np.repeat(values, len(groups), axis=0), np.tile(groups, (len(values), 1))])


@dataclass(frozen=True, eq=False)
class Paths:
    """Entry i is path `path[i]` at the table's row `rows[i]`. A path has `normals` and a row of `values`."""

    binding: Binding
    path: Indices
    rows: Indices
    states: Floats  # [entry, state]
    log_weights: Floats  # of the observations up to and including the row
    lost: Floats  # a whole number counts undefined densities; a fraction marks a missing steady state
    normals: Floats  # [path, effect]
    values: Floats  # [path, parameter or subgroup indicator]

    def lookup(self, entries: Any = slice(None), states: Floats | None = None) -> Lookup:
        """Gives `evaluate` every leaf of the model at the entries. `states` has the state as its last axis."""
        states = self.states[entries] if states is None else states
        path = self.path[entries]
        return leaf_values(self.binding, self.rows[entries], self.values, self.normals, path, states, path)

    def evaluate(self, exprs: list[Expr], entries: Any = slice(None)) -> list[Floats]:
        shape = self.rows[entries].shape
        return [np.broadcast_to(value, shape) for value in evaluate_all(exprs, self.lookup(entries))]

    def refuse_undefined(self) -> None:
        """Raises where a path has no value."""
        for bad, problem in (
            (self.lost % 1 > 0, "has no steady state: a state grows without bound under repeated doses"),
            (~np.isfinite(self.states).all(axis=1), f"is undefined: {UNDEFINED}"),
        ):
            if bad.any():
                raise ModelError(f"The path of {place(self.binding, self.rows[bad.argmax()])} {problem}.")


UNDEFINED = (
    "it blew up, or took the logarithm of a negative number or 0/0, or a lag, bioavailability, duration, rate or "
    "probability is out of range"
)


def place(binding: Binding, row: Any) -> str:
    table = binding.table
    return f"subject {table.subjects[binding.subject[row]]} at time {table.time[row]:g} ({table.where(row)})"


def leaf_values(
    binding: Binding,
    rows: Indices,
    values: Floats,
    normals: Floats,
    path: Any,
    states: Floats | None = None,
    chosen: Any = ...,
) -> Lookup:
    """A lookup at the table's `rows`, whose effects come from `normals[path]` on each row's occasion.

    Parameters come from `values[chosen]`.
    """
    spec = binding.spec
    positions = {leaf("parameter", name): i for i, name in enumerate(spec.names)}
    positions |= {leaf("subgroup", name): len(spec.names) + i for i, name in enumerate(spec.subgroup_names)}
    members = {name: (b, i) for b, block in enumerate(spec.blocks) for i, name in enumerate(block.names)}

    def lookup(symbol: Expr) -> Any:
        if symbol in positions:
            return values[..., positions[symbol]][chosen]
        if symbol.op == "state" and states is not None:
            return states[..., [state.name for state in spec.states].index(symbol.name)]
        if symbol.op == "covariate":
            return binding.covariate(symbol.name)[rows]
        if symbol.op == "time":
            return binding.table.time[rows]
        b, i = members[symbol.name]
        if symbol.op == "normal":
            return normals[path, binding.slots[rows, b] + i]
        return evaluate_all([spec.blocks[b].effects[i]], lookup)[0]

    return lookup


def record_paths(
    launcher: Launcher,
    values: Floats,
    subjects: Indices,
    value_row: Any,
    normals: Floats,
    counts: Any = 1,
    keys: NDArray[np.uint64] | int = 0,
) -> Paths:
    """Runs `counts[i]` unguided paths of `subjects[i]` at `values[value_row[i]]`, one for each row of `normals`."""
    counts = np.broadcast_to(counts, subjects.shape)
    first = np.cumsum(counts) - counts
    entries = counts * launcher.grid.timeline.n_records[subjects]
    jobs = launcher.jobs(subjects, values=value_row, source=GIVEN, key=keys, stop=counts, draws=first, effects=first)
    jobs["size"], jobs["records"] = np.maximum(-(-counts // LANES) * LANES, 1), np.cumsum(entries) - entries
    records = np.empty((entries.sum(), launcher.compiled.layout.n_moments + 2))
    out = NO_OUTPUT._replace(log_weights=np.empty(len(normals)), effects=np.ascontiguousarray(normals), records=records)
    launcher.run(split_jobs(jobs, 16 * LANES), values, out=out)
    path_values = values[np.repeat(np.broadcast_to(value_row, subjects.shape), counts)]
    return as_paths(launcher, np.repeat(subjects, counts), records, normals, path_values)


def as_paths(launcher: Launcher, subjects: Indices, records: Floats, normals: Floats, values: Floats) -> Paths:
    """The records of one path for each of `subjects`, in order."""
    timeline = launcher.grid.timeline
    lengths = timeline.n_records[subjects]
    path = np.repeat(np.arange(len(subjects)), lengths)
    starts = np.cumsum(timeline.n_records) - timeline.n_records
    rows = timeline.operations["row"][timeline.recorded][starts[subjects][path] + ragged_range(lengths)]
    states = records[:, : launcher.compiled.layout.n_states]
    return Paths(timeline.binding, path, rows, states, records[:, -2], records[:, -1], normals, values)


def split_jobs(jobs: NDArray[Any], draws: Any) -> NDArray[Any]:
    """The same work, in jobs of at most `draws` draws."""
    pieces = np.maximum(-(-jobs["stop"] // draws), 1)
    if pieces.max(initial=1) == 1:
        return jobs
    jobs, draws = np.repeat(jobs, pieces), np.repeat(np.broadcast_to(draws, pieces.shape), pieces)
    jobs["start"] = ragged_range(pieces) * draws
    jobs["stop"] = np.minimum(jobs["start"] + draws, jobs["stop"])
    return jobs
