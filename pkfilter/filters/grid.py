"""The time steps of a timeline."""

import numbers
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pkfilter.data.binding import Indices
from pkfilter.data.timeline import START, Timeline, ragged_range
from pkfilter.errors import OptionError
from pkfilter.kernels.layout import Layout

Floats = NDArray[np.float64]
MAX_STEPS = 2_000_000  # for one subject


@dataclass(frozen=True, eq=False)
class Grid:
    """The gap before operation i has `steps[i]` steps, whose lengths shrink geometrically by `taper[i]` in all.

    A random initial state counts as one step of its operation. `tolerance` is that of the adaptive drift steps.
    """

    timeline: Timeline
    steps: Indices
    taper: Floats
    tolerance: float

    @cached_property
    def growth(self) -> Floats:
        return self.taper ** (1 / np.maximum(self.steps, 1))

    @cached_property
    def n_steps(self) -> Indices:
        """By subject."""
        return self.timeline.count(self.steps)

    @cached_property
    def is_gap(self) -> NDArray[np.bool_]:
        return (self.steps > 0) & (self.timeline.operations["span"] > 0)

    def with_steps(self, steps: NDArray[Any]) -> "Grid":
        """The grid with `steps`, rounded up, in each gap."""
        steps = np.where(self.is_gap, np.clip(np.ceil(steps - 1e-9), 1, MAX_STEPS + 1), self.steps)
        grid = replace(self, steps=steps.astype(np.int64))
        if grid.n_steps.max() > MAX_STEPS:
            label = self.timeline.binding.table.subjects[grid.n_steps.argmax()]
            raise OptionError(f"Subject {label} needs over {MAX_STEPS:,} time steps, the limit. Use a larger dt.")
        return grid

    def boundaries(self, operations: Indices) -> Floats:
        """Where the steps of `operations` end, on a scale on which the nth of them runs from n to n + 1."""
        steps = self.steps[operations]
        taper, done = np.repeat(self.taper[operations], steps), (ragged_range(steps) + 1) / np.repeat(steps, steps)
        with np.errstate(invalid="ignore"):
            inside = np.where(taper == 1, done, (1 - taper**done) / (1 - taper))
        return np.concatenate([[0.0], np.repeat(np.arange(len(steps)), steps) + inside])


def check_scheme(scheme: str, dt: float | None) -> None:
    if scheme not in ("splitting", "euler"):
        raise OptionError(f"scheme is 'splitting' or 'euler', not {scheme!r}.")
    if dt is not None and not (isinstance(dt, numbers.Real) and 0 < dt < np.inf):
        raise OptionError(f"dt must be a positive number, not {dt!r}.")
    if scheme == "euler" and dt is None:
        raise OptionError("scheme='euler' reproduces another tool's steps, so it needs their length as dt.")


def even_grid(timeline: Timeline, layout: Layout, tolerance: float, dt: float = np.inf) -> Grid:
    """Equal steps in each gap, none longer than `dt`."""
    ops = timeline.operations
    steps = (ops["span"] > 0) * layout.has_steps + (ops["kind"] == START) * layout.has_random_start
    grid = Grid(timeline, steps.astype(np.int64), np.ones(len(ops)), tolerance)
    return grid if dt == np.inf else grid.with_steps(ops["span"] / dt)


def graded_grid(grid: Grid, memory: Floats, density: float) -> Grid:
    """Steps that lengthen with the distance to the next recorded row, since the path forgets older noise.

    `memory` is, for each recorded operation, the time over which it does. A step is about (memory + distance)/density.
    """
    timeline = grid.timeline
    span, recorded = timeline.operations["span"], timeline.recorded
    following = np.minimum(np.searchsorted(recorded, np.arange(len(span))), len(recorded) - 1)
    clock = np.cumsum(span)
    distance = np.maximum(clock[recorded[following]] - clock, 0)
    whole = np.diff(clock[recorded], prepend=0)[following]
    near = np.clip(memory[following], 1e-5 * whole, 3 * whole) + distance
    with np.errstate(invalid="ignore"):
        taper = np.where(grid.is_gap, near / (near + span), 1.0)
    return replace(grid, taper=np.where(taper < 0.999, taper, 1.0)).with_steps(-density * np.log(taper))
