"""Carries given states from one observation to the next under given noise, on the filters' own steps.

The walker draws its own noise and starts at a subject's first row. Here it is handed three changed programs. INITIAL
and KICK first replace the noise by the caller's, and the density of the row to start from sets the states. The rows
before that one are walked with no noise, which restores the infusions and lagged doses that are still pending.

The caller's numbers travel in each lane's effect rows: a count of the kicks so far, the states, then the noise.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numba
import numpy as np
from numba import types

from pkfilter.data.timeline import OBSERVE
from pkfilter.filters.grid import Floats
from pkfilter.filters.launch import NO_OUTPUT, Launcher
from pkfilter.filters.records import GIVEN, LANES
from pkfilter.kernels.layout import FIRST_STATE, INITIAL, KICK, Layout
from pkfilter.kernels.native import call_program
from pkfilter.kernels.views import viewed

_PROGRAM = types.void(types.CPointer(types.float64), types.int64, types.int64, types.CPointer(types.float64))


@cache
def _with_given_noise(program: int, layout: Layout, counter: int) -> Any:
    noises, n_noises, n_inputs = layout.noises, layout.n_noises, layout.n_inputs
    first = counter + 1 + layout.n_moments

    @numba.cfunc(_PROGRAM)
    def wrapped(memory: Any, stride: int, count: int, inputs: Any) -> None:
        kick = int(numba.carray(memory, (first, stride))[counter, 0])
        lanes = numba.carray(memory, (first + n_noises * (max(kick, 0) + 1), stride))
        if lanes[noises, 0] != 0:  # the walker clears the noise where it takes no step
            for lane in range(count):
                for j in range(n_noises):
                    lanes[noises + j, lane] = lanes[first + kick * n_noises + j, lane] if kick >= 0 else 0.0
            lanes[counter, 0] += 1
        call_program(program, viewed(lanes), count, viewed(numba.carray(inputs, n_inputs)))  # type: ignore[call-arg]

    return wrapped


@cache
def _set_states(moments: tuple[int, ...], counter: int) -> Any:
    chosen, n_rows = np.array(moments, np.int64), counter + 2 + max(moments, default=0)

    @numba.cfunc(_PROGRAM)
    def program(memory: Any, stride: int, count: int, inputs: Any) -> None:
        lanes = numba.carray(memory, (n_rows, stride))
        for moment in chosen:
            for lane in range(count):
                lanes[FIRST_STATE + moment, lane] = lanes[counter + 1 + moment, lane]

    return program


@dataclass(frozen=True, eq=False)
class Stepper:
    """`launcher` has one subject, recorded at every row. `random` lists the states that the caller carries."""

    launcher: Launcher
    random: list[int]

    @cached_property
    def _given(self) -> Launcher:
        compiled = self.launcher.compiled
        layout, addresses = compiled.layout, compiled.addresses.copy()
        counter = layout.n_rows + int(self.launcher.grid.timeline.binding.n_effects[0])
        for program in (INITIAL, KICK):
            if layout.n_noises and addresses[program]:
                addresses[program] = _with_given_noise(int(addresses[program]), layout, counter).address
        covariances = range(layout.n_states, layout.n_moments)
        addresses[layout.densities] = _set_states((*self.random, *covariances), counter).address
        return replace(self.launcher, compiled=replace(compiled, addresses=addresses))

    def kicks(self, start: int, end: int) -> int:
        """The number of steps after the operation `start`, up to `end`."""
        return int(self.launcher.grid.steps[start + 1 : end + 1].sum())

    def move(
        self, start: int, end: int, values: Floats, groups: Any, normals: Floats, states: Floats, noise: Floats
    ) -> Floats:
        """The moments [particle, moment] at the operation `end`, from the random `states` at `start`.

        With `start` = −1 paths begin at the model's initial state. `noise` is [particle, kick × motion].
        """
        launcher = self._given
        grid, layout = launcher.grid, launcher.compiled.layout
        operations, steps = grid.timeline.operations.copy(), grid.steps.copy()
        operations["record"] = -1
        operations["record"][end] = 0
        if start >= 0:
            operations["kind"][start], operations["target"][start] = OBSERVE, 0
        if not layout.is_euler:  # Euler's drift needs its steps even without noise
            steps[: start + 1] = 0
        moments = np.zeros((len(normals), layout.n_moments))
        moments[:, self.random] = states
        counter = np.full(len(normals), -steps[: start + 1].sum())
        order = np.argsort(groups, kind="stable")
        given = np.column_stack([normals, counter, moments, noise])[order]
        present, counts = np.unique(groups, return_counts=True)
        first = np.cumsum(counts) - counts
        places = {"draws": first, "effects": first, "records": first, "n_records": 1, "d": given.shape[1]}
        jobs = launcher.jobs(0 * present, values=present, source=GIVEN, last=end + 1, stop=counts, size=LANES, **places)
        records = np.empty((len(order), layout.n_moments + 2))
        out = NO_OUTPUT._replace(log_weights=np.empty(len(order)), effects=given, records=records)
        walk = replace(
            launcher, grid=replace(grid, steps=steps, timeline=replace(grid.timeline, operations=operations))
        )
        walk.run(jobs, values, out=out)
        moments[order] = records[:, :-2]
        return moments
