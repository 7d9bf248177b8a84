"""The tape of the draws' own guides, whose arithmetic is in `kernels.guides`."""

from pkfilter.filters.machine import fill, run
from pkfilter.filters.records import Machine, Tape
from pkfilter.kernels.layout import GAIN, LOOK_BACK
from pkfilter.kernels.linking import kernel, vectorised


@vectorised
def keep_segment(m: Machine, tape: Tape, kick: int, rows: int) -> None:
    lanes, own, first, count = m.lanes, tape.own, m.at.own, m.at.count
    for row in range(rows):
        for lane in range(count):
            own[kick, row, lane] = lanes[first + row, lane]


@vectorised
def load_segment(m: Machine, tape: Tape, kick: int, rows: int) -> None:
    lanes, own, first, count = m.lanes, tape.own, m.at.own, m.at.count
    for row in range(rows):
        for lane in range(count):
            lanes[first + row, lane] = own[kick, row, lane]


@kernel
def look_back(m: Machine, tape: Tape) -> None:
    """After a tracing pass, whose last segment is still in the lanes: turns each segment into its kick's guide."""
    at = m.at
    fill(m.lanes, GAIN, at.count, 0.0)
    for row in range(at.own + at.n_segment_rows, at.normals):
        fill(m.lanes, row, at.count, 0.0)
    for kick in range(at.kick - 1, -1, -1):
        load_segment(m, tape, kick, at.n_segment_rows if kick < at.kick - 1 else 0)
        run(m, LOOK_BACK)
        keep_segment(m, tape, kick, at.n_steering_rows)
