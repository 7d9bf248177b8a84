"""What one CUDA thread does: it finds its arrays in the packed memory, and runs one piece of a job."""

from collections.abc import Callable, Sequence
from typing import Any

from pkfilter.filters.jobs import run_job
from pkfilter.filters.records import Anchors, Course, Machine, Output, Proposals, Tape
from pkfilter.gpu.packing import WARP, Kinds

# A target supplies these, and `run`, `exp` and `log`.
private_copy: Any = None  # (records, index) → an array of that one record, in the thread's own registers
open_course: Any = None  # (memory, first byte, thread in its warp, places) → the arrays of a group
open_work: Any = None
open_proposals: Any = None
open_anchors: Any = None
open_output: Any = None
open_scratch: Any = None
open_tape: Any = None

_GROUPS = {"course": 1, "work": 1, "proposals": 1, "anchors": 1, "output": 1, "scratch": WARP, "tape": WARP}


def openers(kinds: Sequence[Kinds], opener: Callable[[Kinds, int], Any]) -> dict[str, Any]:
    """The `open_` functions, each made by `opener` from a group's kinds and the spacing of its elements."""
    return {f"open_{name}": opener(own, spacing) for (name, spacing), own in zip(_GROUPS.items(), kinds, strict=True)}


def run_piece(thread: int, piece: int, resident: Any, exchange: Any, scratch: Any, per_warp: int, places: Any) -> None:
    """A piece is a job and a range of its draws. It has its own row of the summaries."""
    jobs, pieces, values, programs, cursors, first_inputs = open_work(exchange, 0, 0, places[1])
    start, member = thread // WARP * per_warp, thread % WARP
    lanes, inputs, ancestors = open_scratch(scratch, start, member, places[5])
    for i in range(len(first_inputs)):
        inputs[i] = first_inputs[i]
    own = private_copy(jobs, pieces[piece, 0])
    job, out = own[0], open_output(exchange, 0, 0, places[4])
    job.start, job.stop = pieces[piece, 1], pieces[piece, 2]
    run_job(
        Machine(lanes, inputs, programs, private_copy(cursors, 0)[0]),
        0,
        own,
        values,
        Course(*open_course(resident, 0, 0, places[0])),
        Tape(*open_tape(scratch, start, member, places[6])),
        Anchors(*open_anchors(exchange, 0, 0, places[3])),
        Proposals(*open_proposals(exchange, 0, 0, places[2])),
        Output(out[0][piece:], *out[1:]),
        ancestors,
    )
