"""Runs jobs on threads. Every job is independent, so the number of threads cannot change a result."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pkfilter.data.binding import Indices
from pkfilter.data.timeline import ADD_STEADY_STATE, STEADY_STATE
from pkfilter.errors import OptionError
from pkfilter.filters.bridges import FIRST_TURN
from pkfilter.filters.entry import compiled_entry
from pkfilter.filters.grid import Floats, Grid
from pkfilter.filters.guide import FIRST_CHANGE, N_VECTORS
from pkfilter.filters.records import (
    CURSOR,
    JOB,
    LANES,
    LINEAGES,
    N_SUMMARIES,
    SLOTS,
    Anchors,
    Course,
    Output,
    Proposals,
    Tape,
)
from pkfilter.kernels.compiler import Compiled
from pkfilter.kernels.random import sobol_points

Jobs = NDArray[Any]

_WIDTH = 16  # a multiple of every vector width
_MOST_EVENTS = 2048
_WORTH_A_THREAD = 30_000  # in lane-steps, of about 5 ns each
_LONGEST_CHUNK = 10_000_000  # which bounds the wait after Ctrl-C

NO_ANCHORS = Anchors(np.zeros((0, 0)), np.zeros((0, 0)), np.zeros((0, 0)), np.zeros((0, 0, 0)), np.zeros(0))
NO_PROPOSALS = Proposals(np.zeros((1, SLOTS), np.int64), np.zeros((1, 1, 0, 1)))
NO_OUTPUT = Output(
    np.zeros((0, N_SUMMARIES)), np.zeros(0), np.zeros(0), np.zeros((0, 0)), np.zeros(0, np.int32), np.zeros((0, 0))
)


def resolve_threads(threads: int | None) -> int:
    """The number asked for, else PKFILTER_THREADS, else every core that this process may use."""
    if threads is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        setting = os.environ.get("PKFILTER_THREADS", "")
        return int(setting) if setting.isdecimal() and int(setting) else cores or 1
    if isinstance(threads, bool) or not isinstance(threads, int | np.integer) or not 1 <= threads <= 1024:
        raise OptionError(f"threads must be a whole number from 1 to 1024, not {threads!r}.")
    return int(threads)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(1024, "pkfilter")


@dataclass(frozen=True, eq=False)
class Launcher:
    """A compiled model on a grid."""

    compiled: Compiled
    grid: Grid
    threads: int

    @cached_property
    def course(self) -> Course:
        timeline = self.grid.timeline
        return Course(timeline.operations, self.grid.steps, self.grid.growth, timeline.contexts, sobol_points())

    @cached_property
    def cost(self) -> Indices:
        """By subject, the work of one path."""
        return self.grid.n_steps + np.diff(self.grid.timeline.offsets) + 2

    def jobs(self, subjects: Indices, **fields: Any) -> Jobs:
        """One job for each subject, which does nothing but what `fields` ask for."""
        timeline = self.grid.timeline
        jobs = np.zeros(len(subjects), JOB)
        defaults = dict.fromkeys(("anchor", "terms", "effects", "lineages", "records"), -1) | {
            "subject": subjects,
            "first": timeline.offsets[subjects],
            "last": timeline.offsets[subjects + 1],
            "d": timeline.binding.n_effects[subjects],
            "epochs": timeline.n_observations[subjects] + 1,
            "n_records": timeline.n_records[subjects],
            "tolerance": self.grid.tolerance,
            "size": 1,
            "particles": 1,
        }
        for name, value in (defaults | fields).items():
            jobs[name] = value
        return jobs

    def run(
        self,
        jobs: Jobs,
        values: Floats,
        anchors: Anchors = NO_ANCHORS,
        proposals: Proposals = NO_PROPOSALS,
        out: Output = NO_OUTPUT,
    ) -> Floats:
        """Runs the jobs, which write to `anchors` and `out`, and returns their summaries."""
        summaries = np.zeros((len(jobs), N_SUMMARIES))
        if not len(jobs):
            return summaries
        shared = tuple(map(tuple, (self.course, anchors, proposals, out._replace(summaries=summaries))))
        paths = (jobs["stop"] - jobs["start"]) * np.where(jobs["replay"], LINEAGES, jobs["particles"] + jobs["traces"])
        passes = np.minimum(jobs["iterations"], 4) + (jobs["anchor"] >= 0)
        work = np.cumsum(self.cost[jobs["subject"]] * (paths + 48 * passes + _WIDTH))
        threads = int(min(self.threads, len(jobs), 1 + work[-1] // _WORTH_A_THREAD))
        chunk = min(_LONGEST_CHUNK, work[-1] / (1 if threads == 1 else 16 * threads))
        cuts = [0, *(np.flatnonzero(np.diff((work - 1) // chunk)) + 1).tolist(), len(jobs)]
        sizes, turn, cancelled = self.sizes(jobs), itertools.count(), list[bool]()

        def work_through() -> None:
            arguments = (jobs, np.ascontiguousarray(values), self.compiled.addresses, shared, self.scratch(sizes))
            entry = compiled_entry((0, 0, *arguments))
            while not cancelled and (i := next(turn)) < len(cuts) - 1:
                entry(cuts[i], cuts[i + 1], *arguments)

        helpers = [_pool(os.getpid()).submit(work_through) for _ in range(threads - 1)]
        try:
            work_through()
        finally:
            cancelled.append(True)
        for helper in helpers:
            helper.result()
        return summaries

    @cached_property
    def _has_steady_state(self) -> bool:
        kind = self.grid.timeline.operations["kind"]
        return bool(((kind == STEADY_STATE) | (kind == ADD_STEADY_STATE)).any())

    def sizes(self, jobs: Jobs, width: int = _WIDTH, draws: int = LANES) -> "Sizes":
        """What one thread needs for any of `jobs`, with `draws` single paths in a pass."""
        layout, d = self.compiled.layout, int(jobs["d"].max())
        guided = layout.n_noises + layout.n_states if layout.n_noises else 0
        linearised = jobs["subject"][jobs["anchor"] >= 0]
        n = layout.n_moments
        cursor = dict(layout._asdict(), width=width, per_pass=draws, effects=layout.n_rows, floors=layout.n_inputs)
        cursor |= {"offsets": layout.n_rows + d, "spare": layout.n_rows + 2 * d}
        cursor["events"] = cursor["spare"] + (n * (n + 5) + 2 if self._has_steady_state else 2)
        cursor["most_events"] = min(2 * self.grid.timeline.most_doses + 2, _MOST_EVENTS)
        cursor["event_inputs"] = layout.n_inputs + layout.n_states + layout.n_blocks
        particles = int(np.where(jobs["replay"], LINEAGES, jobs["particles"]).max())
        lanes = max(draws, particles, 1 + 2 * (guided + d) if len(linearised) else 0)
        segments = int(self.grid.n_steps[linearised].max(initial=0)) * (guided > 0) + 1
        notes = int(self.grid.timeline.n_observations[linearised].max(initial=0)) * layout.n_features + 1
        traced = int(self.grid.n_steps[jobs["subject"][jobs["traces"] > 0]].max(initial=0))
        variables = guided + d + 1
        return Sizes(
            cursor=np.array([tuple(cursor.get(name, 0) for name in CURSOR.names or ())], CURSOR),
            inputs=np.concatenate([self.compiled.floors, [len(block.names) for block in self.compiled.spec.blocks]]),
            n_inputs=cursor["event_inputs"] + 2 * cursor["most_events"],
            lanes=(cursor["events"] + 3 * cursor["most_events"], -(-lanes // width) * width),
            ancestors=(int(jobs["epochs"][jobs["lineages"] >= 0].max(initial=0)) + 1, max(particles, LINEAGES) + 1),
            tape=Tape(
                jacobians=(segments, layout.n_states, variables),
                notes=(notes, FIRST_CHANGE + variables),
                nominal=(2, segments, guided),
                guide=(segments, guided, variables),
                bridges=(segments, FIRST_TURN + 2 * layout.n_noises),
                own=(traced, layout.n_segment_rows, draws),
                square=(3, variables, variables),
                vectors=(N_VECTORS, max(variables + guided, layout.n_states)),
            ),
        )

    def scratch(self, sizes: "Sizes") -> tuple[Any, ...]:
        # Rows start on cache lines, and an odd number of lines apart so that they do not evict each other.
        rows, stride = sizes.lanes[0], sizes.lanes[1] + 8
        memory = np.empty(rows * stride + 8)
        skip = -memory.__array_interface__["data"][0] % 64 // 8
        inputs = np.zeros(sizes.n_inputs)
        first = self.compiled.layout.n_inputs
        inputs[first : first + len(sizes.inputs)] = sizes.inputs
        lanes = memory[skip : skip + rows * stride].reshape(rows, stride)
        return lanes, inputs, sizes.cursor.copy(), np.empty(sizes.ancestors, np.int32), tuple(map(np.zeros, sizes.tape))


@dataclass(frozen=True)
class Sizes:
    """The shapes of a thread's scratch arrays, with its cursor and the inputs that never change."""

    cursor: NDArray[Any]
    inputs: Floats
    n_inputs: int
    lanes: tuple[int, int]
    ancestors: tuple[int, int]
    tape: Tape
