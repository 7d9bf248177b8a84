"""The smallest operations on a thread's lanes."""

from typing import Any

from pkfilter.filters.records import Machine
from pkfilter.kernels.layout import INDIVIDUAL
from pkfilter.kernels.linking import kernel, vectorised
from pkfilter.kernels.native import call_program


@kernel
def run(m: Machine, program: int) -> None:
    call_program(m.programs[program], m.lanes, m.at.count, m.inputs)


@kernel
def use_lanes(at: Any, count: int) -> None:
    at.count = (count + at.width - 1) // at.width * at.width


@vectorised
def fill(lanes: Any, row: int, count: int, value: float) -> None:
    for lane in range(count):
        lanes[row, lane] = value


@vectorised
def copy_rows(lanes: Any, target: int, source: int, rows: int, count: int) -> None:
    for row in range(rows):
        for lane in range(count):
            lanes[target + row, lane] = lanes[source + row, lane]


@vectorised
def add_row(lanes: Any, target: int, source: int, count: int, factor: float) -> None:
    if factor != 0:
        for lane in range(count):
            lanes[target, lane] += factor * lanes[source, lane]


@kernel
def enter(m: Machine, contexts: Any, context: int) -> None:
    """Takes up the covariates and the occasion of `context`."""
    at = m.at
    if context == at.context:
        return
    at.context = context
    for i in range(at.n_covariates):
        m.inputs[at.covariates + i] = contexts[context, i]
    row = at.normals
    for block in range(at.n_blocks):
        size, slot = int(m.inputs[at.floors + at.n_states + block]), int(contexts[context, at.n_covariates + block])
        copy_rows(m.lanes, row, at.effects + slot, size, at.count)
        row += size
    run(m, INDIVIDUAL)
