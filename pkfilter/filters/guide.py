"""The Gaussian approximation to a subject's path and effects, and the guide that it gives.

A pass with one nominal lane and two neighbours for each variable linearises every segment by central differences.
A backward information filter then gives a Gauss–Newton step, the Laplace value, and at each kick the law of its noise
given the state, the effects and all later observations.
"""

import math
from typing import Any

from pkfilter.filters.machine import add_row, fill, run
from pkfilter.filters.records import Machine, Tape
from pkfilter.kernels.layout import FIRST_GUIDE, FIRST_STATE, STEER, STRIDE
from pkfilter.kernels.linking import kernel

# The rows of Tape.vectors.
WIDTHS, SCALES, MODE_SCALES, MODE, TRIAL, NEWTON_STEP, ADJOINT, N_VECTORS = range(8)
# The matrices of Tape.square.
SEGMENT, FUTURE, FRAME = range(3)
EARLIER = FUTURE  # during a pass: the slopes of the states at the last kick, in the effects
# The columns of Tape.notes.
OWNER, IS_FIRST, ONE_SIDED, SKEWNESS, SLOPE, CURVATURE, FIRST_CHANGE = range(7)
INF = math.inf


@kernel
def n_path_variables(at: Any) -> int:
    """The number of variables in (ξ, x). With no noise the path follows from the effects, and there are none."""
    return at.n_noises + at.n_states if at.n_noises else 0


@kernel
def differentiate(m: Machine, tape: Tape, d: int, row: int, slopes: Any, first: int) -> None:
    """Writes the slopes of a row in the current segment's variables to `slopes`, from `first` on.

    The neighbours in the effects keep their own paths, since a dose may be pending in one and have landed in another.
    So their differences include what the effects did to the states before the segment, which is taken out.
    """
    noises, size = m.at.n_noises, n_path_variables(m.at)
    for j in range(size + d):
        slope = _difference(m.lanes, tape, row, j)
        for state in range(size - noises if j >= size and m.at.kick else 0):
            slope -= slopes[first + noises + state] * tape.square[EARLIER, state, j]
        slopes[first + j] = slope


@kernel
def _difference(lanes: Any, tape: Tape, row: int, variable: int) -> float:
    slope = (lanes[row, 2 * variable + 1] - lanes[row, 2 * variable + 2]) / (2 * tape.vectors[WIDTHS, variable])
    return slope if abs(slope) < INF else 0.0


@kernel
def load_guide(m: Machine, tape: Tape, d: int, rows: int, fraction: float) -> None:
    """Hands the first `rows` of the current kick's guide to the programs, with linear terms at each lane's effects."""
    at, size = m.at, n_path_variables(m.at)
    for j in range(size):
        m.inputs[FIRST_GUIDE + j] = tape.nominal[at.side, at.kick, j]
    for i in range(rows):
        for j in range(size):
            m.inputs[FIRST_GUIDE + (i + 1) * size + j] = tape.guide[at.kick, i, j]
        fill(m.lanes, at.shifts + i, at.count, fraction * tape.guide[at.kick, i, size + d])
        for j in range(d):
            add_row(m.lanes, at.shifts + i, at.offsets + j, at.count, -tape.guide[at.kick, i, size + j])


@kernel
def open_segment(m: Machine, tape: Tape, d: int) -> None:
    """At a kick: closes the last segment, chooses the nominal noise, and spreads the lanes around the nominal one."""
    lanes, at, count, kick = m.lanes, m.at, m.at.count, m.at.kick
    noises, size = at.n_noises, n_path_variables(at)
    for state in range(at.n_states):
        row = FIRST_STATE + state
        differentiate(m, tape, d, row, tape.jacobians[kick, state], 0)
        reach = abs(lanes[row, 0])
        for j in range(noises):
            reach = max(reach, abs(tape.jacobians[kick, state, j]))
        tape.vectors[SCALES, state] = max(tape.vectors[SCALES, state], reach)
    for state in range(at.n_states):
        for j in range(size, size + d):
            tape.square[EARLIER, state, j] = _difference(lanes, tape, FIRST_STATE + state, j)
    for row in range(STRIDE, at.inflows):
        fill(lanes, row, 1 + 2 * size, lanes[row, 0])
    if at.fraction > 0:
        load_guide(m, tape, d, noises, at.fraction)
        run(m, STEER)
    for j in range(noises):
        fill(
            lanes, at.noises + j, count, lanes[at.noises + j, 0] if at.fraction > 0 else tape.nominal[at.side, kick, j]
        )
    for j in range(size):
        row = at.noises + j if j < noises else FIRST_STATE + j - noises
        value, width = lanes[row, 0], 1e-3
        if j < noises:
            at.objective -= 0.5 * value * value
        else:
            width = 1e-4 * (abs(value) + m.inputs[at.floors + j - noises] * tape.vectors[SCALES, j - noises])
            width = width if width > 0 else 1e-4
        tape.nominal[1 - at.side, kick, j], tape.vectors[WIDTHS, j] = value, width
        lanes[row, 2 * j + 1] += width
        lanes[row, 2 * j + 2] -= width


@kernel
def note_observation(m: Machine, tape: Tape, d: int) -> None:
    """Notes how each feature of a density depends on the current segment's variables."""
    lanes, at = m.lanes, m.at
    for feature in range(at.n_features):
        note, row = at.n_notes, at.features + 2 + 3 * feature
        differentiate(m, tape, d, row, tape.notes[note], FIRST_CHANGE)
        tape.notes[note, OWNER], tape.notes[note, IS_FIRST] = at.kick, feature == 0
        tape.notes[note, ONE_SIDED], tape.notes[note, SKEWNESS] = lanes[at.features, 0], lanes[at.features + 1, 0]
        tape.notes[note, SLOPE], tape.notes[note, CURVATURE] = lanes[row + 1, 0], lanes[row + 2, 0]
        at.n_notes += feature == 0 or lanes[row + 1, 0] != 0 or lanes[row + 2, 0] != 0


@kernel
def eliminate(square: Any, first: int, last: int, variables: int) -> tuple[float, float]:
    """Cholesky steps on the upper triangle of [Q | q] that integrate out the variables first:last.

    Their rows become [R | r], with R δ = r + N(0, I). Returns the gain |r|²/2 and log det R.
    """
    gain, determinant = 0.0, 1.0
    for i in range(first, last):
        # Every pivot is at least 1, from the prior; less is rounding error.
        pivot = math.sqrt(max(square[SEGMENT, i, i], 1.0))
        square[SEGMENT, i, i] = pivot
        for j in range(i + 1, variables + 1):
            square[SEGMENT, i, j] *= 1 / pivot
        for j in range(i + 1, variables):
            for k in range(j, variables + 1):
                square[SEGMENT, j, k] -= square[SEGMENT, i, j] * square[SEGMENT, i, k]
        gain += 0.5 * square[SEGMENT, i, variables] ** 2
        determinant *= pivot
    return gain, math.log(determinant)


@kernel
def backward(at: Any, tape: Tape, d: int, strength: float, terms: Any, first_term: int) -> tuple[float, float]:
    """Writes a guide for the likelihood to the power `strength`, and at full strength the frame of the effects.

    At each kick, the guide's first rows are [R | r] for its noise, and the rest are [V | v] for the states, where
    v δ − δ V δ / 2 is the look-ahead. Returns the gain that a full Gauss–Newton step predicts, and the log of the
    root determinant of the precision.
    """
    square, jacobians = tape.square, tape.jacobians
    noises, size = at.n_noises, n_path_variables(at)
    variables, states, note = size + d, size - noises, at.n_notes - 1
    gain, determinant = 0.0, 0.0
    for i in range(variables):
        for j in range(variables + 1):
            square[SEGMENT, i, j] = 0.0
    for segment in range(at.kick, -1, -1):
        if segment < at.kick:
            # SEGMENT holds the look-ahead over (x, u) at the segment's end. With F = d(x, u)/d(ξ, x, u), FUTURE becomes
            # V F, and then SEGMENT becomes Fᵀ V F.
            for i in range(noises, variables):
                for j in range(variables + 1):
                    square[FUTURE, i, j] = square[SEGMENT, min(i, j), max(i, j)] if j >= size else 0.0
                for state in range(states):
                    weight = square[SEGMENT, min(i, noises + state), max(i, noises + state)]
                    for j in range(variables):
                        square[FUTURE, i, j] += weight * jacobians[segment, state, j]
            for i in range(variables):
                for j in range(i, variables + 1):
                    square[SEGMENT, i, j] = square[FUTURE, i, j] if i >= size else 0.0
                for state in range(states):
                    for j in range(i, variables + 1):
                        square[SEGMENT, i, j] += jacobians[segment, state, i] * square[FUTURE, noises + state, j]
        while note >= 0 and tape.notes[note, OWNER] == segment:
            for i in range(variables):
                change = strength * tape.notes[note, FIRST_CHANGE + i]
                square[SEGMENT, i, variables] += change * tape.notes[note, SLOPE]
                change *= tape.notes[note, CURVATURE]
                for j in range(i, variables):
                    square[SEGMENT, i, j] += change * tape.notes[note, FIRST_CHANGE + j]
            note -= 1
        first, last = (0, noises) if segment else (size, variables)
        for i in range(first, last):
            square[SEGMENT, i, i] += 1.0
            value = tape.nominal[at.side, segment - 1, i] if segment else tape.vectors[MODE, i - size]
            square[SEGMENT, i, variables] -= value
        more, log_root = eliminate(square, first, last, variables)
        gain, determinant = gain + more, determinant + log_root
        for i in range(size if segment else 0):
            for j in range(variables + 1):
                tape.guide[segment - 1, i, j] = square[SEGMENT, min(i, j), max(i, j)]
        if segment and first_term >= 0:
            terms[first_term + segment - 1] = log_root
    for i in range(d - 1 if strength == 1 else -1, -1, -1):
        step = square[SEGMENT, size + i, variables]
        for j in range(d):
            square[FRAME, i, j] = square[SEGMENT, size + i, size + j] if j >= i else 0.0
            step -= square[FRAME, i, j] * tape.vectors[NEWTON_STEP, j] if j > i else 0.0
        tape.vectors[NEWTON_STEP, i] = step / square[FRAME, i, i]
        square[FRAME, i, d] = tape.vectors[MODE, i] + tape.vectors[NEWTON_STEP, i]
    return gain, determinant
