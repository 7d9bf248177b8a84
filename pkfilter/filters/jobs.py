"""A job: find one subject's mode, weigh draws around it, or both."""

import math
from typing import Any

from numba import uint64

from pkfilter.filters.bridges import plan_bridges
from pkfilter.filters.guide import (
    FRAME,
    MODE,
    MODE_SCALES,
    NEWTON_STEP,
    SCALES,
    SEGMENT,
    TRIAL,
    WIDTHS,
    backward,
    n_path_variables,
)
from pkfilter.filters.machine import fill, use_lanes
from pkfilter.filters.particles import keep_lineages, weigh
from pkfilter.filters.proposal import log_add, propose
from pkfilter.filters.records import (
    FITTED_SLOTS,
    GAINS,
    GIVEN,
    LAPLACE,
    LINEAGES,
    LINEARISE,
    LOST_PATHS,
    SAMPLE,
    SLOTS,
    TRACE,
    Anchors,
    Course,
    Machine,
    Output,
    Proposals,
    Tape,
)
from pkfilter.filters.tracing import look_back
from pkfilter.filters.walker import walk
from pkfilter.kernels.layout import (
    GAIN,
    GUIDE,
    LOG_INPUT,
    LOG_ODDS,
    LOG_RATIO,
    LOG_WEIGHT,
    LOST,
    TOLERANCE,
    TWIST,
    WIDE_ODDS,
)
from pkfilter.kernels.linking import kernel, vectorised
from pkfilter.kernels.native import exp
from pkfilter.kernels.random import derive

INF = math.inf
_LONGEST_STEP = 2.0  # in prior standard deviations
_HELD_WIDTH = 0.05  # of the differences in held effects, which may sit on a kink
_MOST_GAIN = 8.0  # that one draw adds to GAINS
_MOST_GROWTH = 3.0  # of a state in one step: multiplicative noise overshoots, onto a plateau with modes of its own


@kernel
def _spread(m: Machine, job: Any, tape: Tape, anchors: Anchors, fraction: float) -> None:
    """Prepares a linearising pass at the accepted point plus `fraction` of the Gauss–Newton step."""
    lanes, at, size = m.lanes, m.at, n_path_variables(m.at)
    use_lanes(at, 1 + 2 * (size + job.d))
    at.stage, at.fraction, at.objective, at.n_notes = LINEARISE, fraction, 0.0, 0
    for j in range(size + job.d):
        tape.vectors[WIDTHS, j], tape.vectors[SCALES, j] = 1.0, 0.0
    for i in range(job.d):
        step = fraction * tape.vectors[NEWTON_STEP, i] if fraction > 0 else 0.0
        value, width = tape.vectors[MODE, i] + step, anchors.widths[job.anchor, i] if job.iterations == 0 else 1e-4
        width = _HELD_WIDTH if job.held else width
        tape.vectors[TRIAL, i], tape.vectors[WIDTHS, size + i] = value, width
        fill(lanes, at.offsets + i, at.count, step)
        fill(lanes, at.effects + i, at.count, value)
        lanes[at.effects + i, 2 * (size + i) + 1] += width
        lanes[at.effects + i, 2 * (size + i) + 2] -= width
        at.objective -= 0.5 * value * value


@kernel
def find_mode(m: Machine, job: Any, course: Course, tape: Tape, anchors: Anchors, out: Output, ancestors: Any) -> float:
    """Gauss–Newton steps on the effects and the noise together. Returns the Laplace value."""
    at, d, size = m.at, job.d, n_path_variables(m.at)
    kicks = 0
    for index in range(job.first, job.last if at.n_noises else 0):
        kicks += course.steps[index]
    for i in range(d):
        tape.vectors[MODE, i] = anchors.modes[job.anchor, i]
    for kick in range(kicks):
        for j in range(at.n_noises):
            tape.nominal[at.side, kick, j] = anchors.paths[job.path + kick, j]
    best, gain, determinant, fraction, stuck = -INF, 0.0, 0.0, 0.0, False
    for iteration in range(job.iterations + 2):
        _spread(m, job, tape, anchors, fraction)
        walk(m, job, course, tape, out, ancestors)
        value = at.objective + m.lanes[LOG_WEIGHT, 0]
        # Along the step the objective is close to a parabola, whose top is at `ideal`.
        ideal = gain * fraction**2 / (2 * gain * fraction - (value - best)) if fraction > 0 else 1.0
        for state in range(at.n_states if at.n_noises and fraction > 0 else 0):
            if tape.vectors[SCALES, state] > _MOST_GROWTH * tape.vectors[MODE_SCALES, state] > 0:
                value, ideal = -INF, 0.4 * fraction
        if fraction > 0 and not value > best:
            stuck = fraction * gain < job.precision or iteration >= job.iterations
            fraction = 0.0 if stuck else ideal if ideal > 0.1 * fraction else 0.1 * fraction
            continue
        best, at.side = value, 1 - at.side
        for state in range(at.n_states):
            tape.vectors[MODE_SCALES, state] = tape.vectors[SCALES, state]
        for i in range(d):
            tape.vectors[MODE, i] = tape.vectors[TRIAL, i]
        gain, determinant = backward(at, tape, d, 1.0, anchors.terms, job.terms)
        for i in range(d if job.held else 0):
            tape.vectors[NEWTON_STEP, i] = 0.0
            gain -= 0.5 * tape.square[SEGMENT, size + i, size + d] ** 2
        if stuck or not gain > job.precision or not abs(best) < INF or iteration >= job.iterations:
            break
        # Far above a value with a proportional error the density is flat, and whole steps are much too short.
        fraction = (
            1.0 if 0.8 < ideal < 1.6 else 4 * fraction if ideal < 0 else min(max(ideal, 0.3 * fraction), 4 * fraction)
        )
        for i in range(d):
            fraction = min(fraction, _LONGEST_STEP / abs(tape.vectors[NEWTON_STEP, i]))
    found = abs(best + gain + determinant) < INF
    for i in range(d):
        for j in range(d + 1):
            tape.square[FRAME, i, j] = tape.square[FRAME, i, j] if found else 1.0 * (i == j)
    if job.stop == 0:
        for kick in range(kicks):
            for j in range(at.n_noises):
                anchors.paths[job.path + kick, j] = tape.nominal[at.side, kick, j]
        for i in range(d):
            anchors.modes[job.anchor, i] = tape.vectors[MODE, i]
            for j in range(d):
                anchors.frames[job.anchor, i, j] = tape.square[FRAME, i, j]
            anchors.frames[job.anchor, i, anchors.frames.shape[2] - 1] = tape.square[FRAME, i, d]
    return best + min(gain, 1.0) - determinant if found else -INF


@vectorised
def sample(
    m: Machine, job: Any, course: Course, tape: Tape, proposals: Proposals, out: Output, ancestors: Any
) -> tuple[float, float]:
    """Writes the log weight of each draw, or in a replay of each lineage. Returns LOST_PATHS and GAINS."""
    lanes, at, d = m.lanes, m.at, job.d
    single = job.particles == 1
    per_pass = min(job.size, at.per_pass) if single else 1
    lost, gains, traces = 0.0, 0.0, job.traces if at.guided else 0
    log_prior_share, fitted_share = (-INF, 1.0) if job.source == GIVEN else (-math.log(SLOTS), FITTED_SLOTS / SLOTS)
    for block in range(job.start, job.stop, per_pass):
        draws = min(per_pass, job.stop - block)
        paths = draws if single else LINEAGES if job.replay else job.particles
        use_lanes(at, paths)
        at.block, at.key = block, derive(job.key, uint64(block // job.size))
        if job.source == GIVEN:
            fill(lanes, GUIDE, at.count, 1.0)
            fill(lanes, LOG_ODDS, at.count, 0.0)
            fill(lanes, WIDE_ODDS, at.count, -INF)
            for i in range(d):
                for lane in range(at.count):
                    lanes[at.effects + i, lane] = out.effects[job.effects + block + min(lane, draws - 1), i]
        else:
            propose(m, job, course.sobol, out.lineages, proposals, tape.square)
            for lane in range(draws if job.effects >= 0 else 0):
                for i in range(d):
                    out.effects[job.effects + block + lane, i] = lanes[at.effects + i, lane]
        for i in range(d if at.guided else 0):
            for lane in range(at.count):
                lanes[at.offsets + i, lane] = lanes[at.effects + i, lane] - tape.vectors[MODE, i]
        for done in range(traces + 1):
            at.stage, at.has_own = TRACE if done < traces else SAMPLE, done > 0
            walk(m, job, course, tape, out, ancestors)
            if done < traces:
                look_back(m, tape)
        for lane in range(draws if traces else 0):
            gains += lanes[GUIDE, lane] * (lanes[GAIN, lane] if lanes[GAIN, lane] < _MOST_GAIN else _MOST_GAIN)
        undefined = 0
        for lane in range(paths):
            undefined += lanes[LOST, lane] >= 1
        for lane in range(paths if undefined else 0):
            if lanes[LOST, lane] >= 1:  # a draw far in the tail counts for no more than its prior mass
                lost += min(1.0, exp(-lanes[LOG_ODDS, lane])) * draws / paths
        if single:
            first = job.draws + block
            for i in range(draws):
                fitted = lanes[LOG_ODDS, i] + lanes[LOG_RATIO, i]
                density = log_add(fitted, lanes[WIDE_ODDS, i] + lanes[LOG_RATIO, i], log_prior_share)
                out.log_weights[first + i] = lanes[LOG_WEIGHT, i] - density if lanes[LOG_WEIGHT, i] > -INF else -INF
                lanes[LOG_INPUT, i] = exp(lanes[LOG_INPUT, i] + fitted - density) / fitted_share
            for i in range(draws if len(out.controls) else 0):
                out.controls[first + i] = lanes[LOG_INPUT, i]
            continue
        density = log_add(lanes[LOG_ODDS, 0], lanes[WIDE_ODDS, 0], log_prior_share)
        if job.replay:
            for lane in range(LINEAGES):
                weight = lanes[LOG_WEIGHT, lane] - lanes[LOG_RATIO, lane] - density
                out.log_weights[job.draws + block * LINEAGES + lane] = weight
            continue
        fill(lanes, TWIST, at.count, 0.0)
        out.log_weights[job.draws + block] = weigh(m, paths)[0] - density
        if len(out.controls):
            out.controls[job.draws + block] = math.exp(lanes[LOG_ODDS, 0] - density) / fitted_share
        if job.lineages >= 0:
            keep_lineages(m, job, ancestors, out.lineages)
    return lost, gains


@kernel
def run_job(
    m: Machine,
    index: int,
    jobs: Any,
    values: Any,
    course: Course,
    tape: Tape,
    anchors: Anchors,
    proposals: Proposals,
    out: Output,
    ancestors: Any,
) -> None:
    at, job = m.at, jobs[index]
    for i in range(at.n_values):
        m.inputs[at.values + i] = values[job.values, i]
    m.inputs[TOLERANCE] = job.tolerance
    at.guided, at.n_bridges = 0, 0
    if job.anchor >= 0:
        laplace = out.summaries[index, LAPLACE] = find_mode(m, job, course, tape, anchors, out, ancestors)
        at.guided = laplace > -INF and job.strength > 0 and at.n_noises > 0 and job.stop > 0
    if at.guided:
        if job.strength < 1:
            backward(at, tape, job.d, job.strength, anchors.terms, -1)
        plan_bridges(at, tape, job.strength)
        for state in range(at.n_states):
            m.inputs[at.scales + state] = tape.vectors[MODE_SCALES, state]
    out.summaries[index, LOST_PATHS], out.summaries[index, GAINS] = sample(
        m, job, course, tape, proposals, out, ancestors
    )
