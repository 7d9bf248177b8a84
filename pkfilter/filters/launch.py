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
from pkfilter.errors import OptionError
from pkfilter.filters.entry import compiled_entry
from pkfilter.filters.grid import Floats, Grid
from pkfilter.filters.records import (
    JOB,
    LANES,
    LINEAGES,
    N_SUMMARIES,
    SLOTS,
    Anchors,
    Course,
    Output,
    Proposals,
)
from pkfilter.filters.scratch import Needs, Sizes, plan_scratch
from pkfilter.kernels.compiler import Compiled
from pkfilter.kernels.random import sobol_points

Jobs = NDArray[Any]

_CACHED_TAPE = 2**18  # numbers; a longer one is shared by fewer draws in a pass
_WIDTH = 16  # a multiple of every vector width
_SEARCH_STEPS = 40  # for each column of the Jacobian, in the search for a nonlinear steady state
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
        timeline, layout = self.grid.timeline, self.compiled.layout
        searches = timeline.n_steady_states * (layout.n_moments + 1) * (1 if layout.is_linear else _SEARCH_STEPS)
        return self.grid.n_steps + np.diff(timeline.offsets) + searches + 2

    def jobs(self, subjects: Indices, **fields: Any) -> Jobs:
        """One job for each subject, which does nothing but what `fields` ask for."""
        jobs = self._idle_jobs[subjects]
        for name, value in fields.items():
            jobs[name] = value
        return jobs

    @cached_property
    def _idle_jobs(self) -> Jobs:
        timeline = self.grid.timeline
        jobs = np.zeros(len(timeline.offsets) - 1, JOB)
        defaults = dict.fromkeys(("anchor", "terms", "effects", "lineages", "records"), -1) | {
            "subject": np.arange(len(jobs)),
            "first": timeline.offsets[:-1],
            "last": timeline.offsets[1:],
            "d": timeline.binding.n_effects,
            "epochs": timeline.n_observations + 1,
            "n_records": timeline.n_records,
            "tolerance": self.grid.tolerance,
            "size": 1,
            "particles": 1,
        }
        for name, value in defaults.items():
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
        drawing = (jobs["stop"] - jobs["start"]) * self._draw_cost(jobs)
        passes = np.minimum(jobs["iterations"], 4) + (jobs["anchor"] >= 0)
        work = np.cumsum(drawing + self.cost[jobs["subject"]] * (48 * passes + _WIDTH))
        threads = int(min(self.threads, len(jobs), 1 + work[-1] // _WORTH_A_THREAD))
        chunk = min(_LONGEST_CHUNK, work[-1] / (1 if threads == 1 else 16 * threads))
        cuts = [0, *(np.flatnonzero(np.diff((work - 1) // chunk)) + 1).tolist(), len(jobs)]
        sizes, turn, cancelled = self.sizes(jobs), itertools.count(), list[bool]()

        def work_through() -> None:
            with sizes.scratch() as own:
                arguments = (jobs, np.ascontiguousarray(values), self.compiled.addresses, shared, own)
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

    def _draw_cost(self, jobs: Jobs) -> Indices:
        return self.cost[jobs["subject"]] * np.where(jobs["replay"], LINEAGES, jobs["particles"] + jobs["traces"])

    def sizes(self, jobs: Jobs, width: int = _WIDTH, draws: int = LANES) -> Sizes:
        """What one thread needs for any of `jobs`, with up to `draws` single paths in a pass."""
        timeline, subjects = self.grid.timeline, jobs["subject"]
        linearised = subjects[jobs["anchor"] >= 0]
        most = (
            jobs["d"],
            np.where(jobs["replay"], LINEAGES, jobs["particles"]),
            jobs["anchor"] >= 0,
            self.grid.n_steps[linearised],
            timeline.n_observations[linearised],
            self.grid.n_steps[subjects[jobs["traces"] > 0]],
            jobs["epochs"][jobs["lineages"] >= 0],
        )
        needs = Needs(*(int(array.max(initial=0)) for array in most))
        while draws > 32 and draws * needs.traced_steps * self.compiled.layout.n_segment_rows > _CACHED_TAPE:
            draws //= 2
        return plan_scratch(self.compiled, needs, timeline.most_doses, timeline.has_steady_state, width, draws)
