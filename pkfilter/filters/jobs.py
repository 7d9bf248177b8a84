"""A job: find one subject's mode, weigh draws around it, or both."""

import math
from typing import Any

from numba import uint64

from pkfilter.filters.guide import (
    FRAME,
    MODE,
    MODE_SCALES,
    NEWTON_STEP,
    SCALES,
    TRIAL,
    WIDTHS,
    backward,
    n_path_variables,
)
from pkfilter.filters.machine import fill
from pkfilter.filters.particles import keep_lineages, weigh
from pkfilter.filters.proposal import log_add, propose
from pkfilter.filters.records import (
    GIVEN,
    LAPLACE,
    LINEAGES,
    LINEARISE,
    LOST_SHARE,
    REMAINING_GAIN,
    SAMPLE,
    Anchors,
    Course,
    Machine,
    Output,
    Proposals,
    Tape,
)
from pkfilter.filters.walker import walk
from pkfilter.kernels.layout import (
    GUIDE,
    LOG_ODDS,
    LOG_RATIO,
    LOG_WEIGHT,
    LOST,
    TEMPERED_RATIO,
    TOLERANCE,
    TWIST,
    WIDE_ODDS,
)
from pkfilter.kernels.native import exp, kernel, part
from pkfilter.kernels.random import derive

INF = math.inf
_TEMPERING = 0.35
_LONGEST_STEP = 2.0  # in prior standard deviations
_MOST_GROWTH = 3.0  # of a state in one step: multiplicative noise overshoots, onto a plateau with modes of its own


@kernel
def _use_lanes(at: Any, count: int) -> None:
    at.count = (count + at.width - 1) // at.width * at.width


@kernel
def _spread(m: Machine, job: Any, tape: Tape, anchors: Anchors, fraction: float) -> None:
    """Prepares a linearising pass at the accepted point plus `fraction` of the Gauss–Newton step."""
    lanes, at, size = m.lanes, m.at, n_path_variables(m.at)
    _use_lanes(at, 1 + 2 * (size + job.d))
    at.stage, at.fraction, at.objective, at.n_roots = LINEARISE, fraction, 0.0, 0
    fill(lanes, GUIDE, at.count, 1.0)
    for j in range(size + job.d):
        tape.slopes[0, j], tape.vectors[WIDTHS, j], tape.vectors[SCALES, j] = 0.0, 1.0, 0.0
    for i in range(job.d):
        step = fraction * tape.vectors[NEWTON_STEP, i] if fraction > 0 else 0.0
        value, width = tape.vectors[MODE, i] + step, anchors.widths[job.anchor, i] if job.iterations == 0 else 1e-4
        tape.vectors[TRIAL, i], tape.vectors[WIDTHS, size + i] = value, width
        fill(lanes, at.offsets + i, at.count, step)
        fill(lanes, at.effects + i, at.count, value)
        lanes[at.effects + i, 2 * (size + i) + 1] += width
        lanes[at.effects + i, 2 * (size + i) + 2] -= width
        at.objective -= 0.5 * value * value


@part
def find_mode(
    m: Machine, job: Any, course: Course, tape: Tape, anchors: Anchors, out: Output, ancestors: Any
) -> tuple[float, float]:
    """Gauss–Newton steps on the effects and the noise together. Returns the Laplace value and the gain left."""
    at, d = m.at, job.d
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
        gain, determinant = backward(at, tape, d, 1.0, 0, anchors.terms, job.terms)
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
    return (best + min(gain, 1.0) - determinant if found else -INF), gain


@part
def sample(
    m: Machine, job: Any, course: Course, tape: Tape, proposals: Proposals, out: Output, ancestors: Any
) -> float:
    """Writes the log weight of each draw, or in a replay of each lineage. Returns the share of paths lost."""
    lanes, at, d = m.lanes, m.at, job.d
    single = job.particles == 1
    per_pass = min(job.size, at.per_pass) if single else 1
    lost = 0.0
    at.stage = SAMPLE
    for block in range(job.start, job.stop, per_pass):
        draws = min(per_pass, job.stop - block)
        paths = draws if single else LINEAGES if job.replay else job.particles
        _use_lanes(at, paths)
        at.block, at.key = block, derive(job.key, uint64(block // job.size))
        log_prior_share = -INF
        if job.source == GIVEN:
            fill(lanes, GUIDE, at.count, 1.0)
            fill(lanes, LOG_ODDS, at.count, 0.0)
            fill(lanes, WIDE_ODDS, at.count, -INF)
            for i in range(d):
                for lane in range(at.count):
                    lanes[at.effects + i, lane] = out.effects[job.effects + block + min(lane, draws - 1), i]
        else:
            log_prior_share = math.log(propose(m, job, course.sobol, out.lineages, proposals, tape.square))
            for lane in range(draws if job.effects >= 0 else 0):
                for i in range(d):
                    out.effects[job.effects + block + lane, i] = lanes[at.effects + i, lane]
        for i in range(d if at.guides else 0):
            for lane in range(at.count):
                lanes[at.offsets + i, lane] = lanes[at.effects + i, lane] - tape.vectors[MODE, i]
        walk(m, job, course, tape, out, ancestors)
        undefined = 0
        for lane in range(paths):
            undefined += lanes[LOST, lane] >= 1
        for lane in range(paths if undefined else 0):
            if lanes[LOST, lane] >= 1:  # a draw far in the tail counts for no more than its prior mass
                lost += min(1.0, exp(-lanes[LOG_ODDS, lane])) * draws / paths
        if single:
            first = uint64(job.draws + block)
            for i in range(uint64(draws)):
                density = log_add(
                    lanes[LOG_ODDS, i] + lanes[LOG_RATIO, i],
                    lanes[WIDE_ODDS, i] + lanes[TEMPERED_RATIO, i],
                    log_prior_share,
                )
                out.log_weights[first + i] = lanes[LOG_WEIGHT, i] - density if lanes[LOG_WEIGHT, i] > -INF else -INF
            continue
        density = log_add(lanes[LOG_ODDS, 0], lanes[WIDE_ODDS, 0], log_prior_share)
        if job.replay:
            for lane in range(LINEAGES):
                weight = lanes[LOG_WEIGHT, lane] - lanes[LOG_RATIO, lane] - density
                out.log_weights[job.draws + block * LINEAGES + lane] = weight
            continue
        fill(lanes, TWIST, at.count, 0.0)
        out.log_weights[job.draws + block] = weigh(m, paths)[0] - density
        if job.lineages >= 0:
            keep_lineages(m, job, ancestors, out.lineages)
    return lost / max(job.stop - job.start, 1)


@part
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
    at.guides = 0
    if job.anchor >= 0:
        laplace, gain = find_mode(m, job, course, tape, anchors, out, ancestors)
        out.summaries[index, LAPLACE], out.summaries[index, REMAINING_GAIN] = laplace, gain
        if laplace > -INF and job.strength > 0 and at.n_noises and job.stop:
            at.guides = 2 if job.particles == 1 and job.source != GIVEN else 1
        for copy in range(1 if job.strength == 1 else 0, at.guides):
            backward(at, tape, job.d, job.strength * (_TEMPERING if copy else 1.0), copy, anchors.terms, -1)
    out.summaries[index, LOST_SHARE] = sample(m, job, course, tape, proposals, out, ancestors)
