"""Guided noise, drawn one gap between observations at a time, with tails to suit the observation that ends it.

A path's weight depends mostly on where it stands at each observation. So one number for each gap sets that, and a
chain of plane rotations shares it out among the gap's kicks, as a Brownian bridge would. These numbers take the best
Sobol coordinates. A cubic gives them the skew and the heavy tails that a Gaussian guide lacks, and weighs them for it.
"""

import math
from typing import Any

from pkfilter.filters.guide import (
    ADJOINT,
    CURVATURE,
    FIRST_CHANGE,
    IS_FIRST,
    ONE_SIDED,
    OWNER,
    SKEWNESS,
    n_path_variables,
)
from pkfilter.filters.records import Machine, Tape
from pkfilter.kernels.layout import BRIDGE, LOG_INPUT, LOG_WEIGHT
from pkfilter.kernels.linking import kernel, vectorised
from pkfilter.kernels.native import log

# The columns of Tape.bridges. A kick that opens no gap has the rank −1. A cosine and a sine follow for each noise.
RANK, SKEW, TAIL, FIRST_TURN = range(4)
_LEAST_SHARE = 0.02  # of a gap's last noise, so that the rotations follow the parameters smoothly
_MOST_SKEW = 0.15
_TAIL, _ONE_SIDED_TAIL = 0.012, 0.15


@kernel
def plan_bridges(at: Any, tape: Tape, strength: float) -> None:
    """Carries each observation's gradient back through its gap, under the shared guide."""
    pull, bridges, noises, size = tape.vectors[ADJOINT], tape.bridges, at.n_noises, n_path_variables(at)
    note, spread, skewness, one_sided = at.n_notes - 1, 0.0, 0.0, 0.0
    at.n_bridges = 0
    for kick in range(at.kick - 1, -1, -1):
        seen = 0
        for j in range(size):
            total = 0.0
            for state in range(at.n_states if at.n_bridges else 0):
                total += tape.jacobians[kick + 1, state, j] * pull[size + noises + state]
            pull[j] = total
        while note >= 0 and tape.notes[note, OWNER] == kick + 1:
            if tape.notes[note, IS_FIRST]:
                weight = math.sqrt(strength * tape.notes[note, CURVATURE])
                for j in range(size):
                    pull[j] = (pull[j] if seen else 0.0) + weight * tape.notes[note, FIRST_CHANGE + j]
                skewness = 0.0 if seen else tape.notes[note, SKEWNESS] / math.sqrt(strength)
                one_sided, seen = max(one_sided if seen else 0.0, tape.notes[note, ONE_SIDED]), 1
            note -= 1
        for i in range(noises):
            pull[i] /= tape.guide[kick, i, i]
            for j in range(i + 1, size):
                pull[j] -= pull[i] * tape.guide[kick, i, j]
        if seen:
            at.n_bridges += 1
        elif at.n_bridges:
            bridges[kick + 1, RANK] = -1
        for i in range(noises - 1, -1, -1):
            cosine, sine, whole = 0.0, 1.0, math.sqrt(spread * spread + pull[i] * pull[i])
            if seen and i == noises - 1:
                cosine, sine, spread = 1.0, 0.0, _LEAST_SHARE + (pull[i] if abs(pull[i]) < math.inf else 0.0)
            elif 0 < whole < math.inf:
                cosine, sine, spread = pull[i] / whole, spread / whole, whole
            bridges[kick, FIRST_TURN + 2 * i], bridges[kick, FIRST_TURN + 2 * i + 1] = cosine, sine
        for j in range(size):
            pull[size + j] = pull[j]
        # The square of the spread is the share of the variance at the observation that the observation removes.
        share = min(max(spread, -1.0), 1.0)
        skew = skewness * share * share * share / 6
        skew /= math.sqrt(1 + (skew / _MOST_SKEW) * (skew / _MOST_SKEW))
        bridges[kick, RANK], bridges[kick, SKEW] = at.n_bridges - 1, skew
        bridges[kick, TAIL] = skew * skew / 2 + (_TAIL + _ONE_SIDED_TAIL * one_sided) * share * share


@vectorised
def open_bridge(m: Machine, skew: float, tail: float) -> None:
    """Bends the normal numbers in the row BRIDGE by a cubic, which rises everywhere since skew² < 3 tail."""
    lanes = m.lanes
    for lane in range(m.at.count):
        z = lanes[BRIDGE, lane]
        bent = z - skew + z * z * (skew + tail * z)
        gain = log(1 + z * (2 * skew + 3 * tail * z)) + 0.5 * (z * z - bent * bent)
        lanes[BRIDGE, lane] = bent
        lanes[LOG_WEIGHT, lane] += gain
        lanes[LOG_INPUT, lane] += gain


@vectorised
def turn(m: Machine, row: int, cosine: float, sine: float) -> None:
    """Gives the normal numbers in `row` their share of the bridge."""
    lanes = m.lanes
    for lane in range(m.at.count):
        whole, own = lanes[BRIDGE, lane], lanes[row, lane]
        lanes[row, lane], lanes[BRIDGE, lane] = cosine * whole + sine * own, sine * whole - cosine * own
