"""One pass of a block of lanes over a subject's timeline: the time stepper of simulation and of every filter.

A step follows the drift for half its length, applies its noise as a kick, and follows the drift again (Strang
splitting). An Euler step is a kick at its start that includes the drift.
"""

from typing import Any

from pkfilter.data.timeline import ADD_STEADY_STATE, DOSE, OBSERVE, START, STEADY_STATE
from pkfilter.filters.bridges import FIRST_TURN, RANK, SKEW, TAIL, open_bridge, turn
from pkfilter.filters.dosing import advance, clear, give, reach_steady_state
from pkfilter.filters.guide import load_guide, n_path_variables, note_observation, open_segment
from pkfilter.filters.machine import enter, fill, run
from pkfilter.filters.particles import draw_normals, resample
from pkfilter.filters.records import LINEAGES, LINEARISE, SAMPLE, TRACE, Course, Machine, Output, Tape
from pkfilter.filters.tracing import keep_segment, load_segment
from pkfilter.kernels.layout import (
    BRIDGE,
    DESCRIBE,
    FIRST_STATE,
    INITIAL,
    KICK,
    LOG_INPUT,
    LOG_RATIO,
    LOG_WEIGHT,
    LOOK_AHEAD,
    LOST,
    LOWER,
    MOVE,
    NOMINAL,
    NOTE,
    PER_DENSITY,
    STEER,
    STEER_OWN,
    STEP,
    STRIDE,
    TIME,
    TRACED,
    TWIST,
    UPPER,
    VALUE,
    WEIGH,
)
from pkfilter.kernels.linking import kernel


@kernel
def draw_noise(m: Machine, job: Any, sobol: Any, tape: Tape, lineages: Any) -> None:
    """The standard normal numbers of a kick. Dimensions go to the effects, then the bridges, then the rest."""
    at, bridges = m.at, tape.bridges
    if at.guided and bridges[at.kick, RANK] >= 0:
        draw_normals(m, job, sobol, lineages, BRIDGE, job.d + int(bridges[at.kick, RANK]))
        open_bridge(m, bridges[at.kick, SKEW], bridges[at.kick, TAIL])
    for j in range(at.n_noises):
        sine = bridges[at.kick, FIRST_TURN + 2 * j + 1] if at.guided else 1.0
        if sine:
            draw_normals(m, job, sobol, lineages, at.noises + j, job.d + at.n_bridges + at.kick * at.n_noises + j)
        else:
            fill(m.lanes, at.noises + j, at.count, 0.0)
        if at.guided:
            turn(m, at.noises + j, bridges[at.kick, FIRST_TURN + 2 * j], sine)


@kernel
def choose_noise(m: Machine, job: Any, sobol: Any, tape: Tape, lineages: Any, ancestors: Any) -> None:
    """Fills the noise rows for the next kick, resampling first if an observation has come since the last."""
    at = m.at
    if at.stage == LINEARISE:
        open_segment(m, tape, job.d)
    else:
        resamples = at.fresh and job.particles > 1 and not job.replay
        if at.stage == TRACE and at.kick:
            keep_segment(m, tape, at.kick - 1, at.n_segment_rows)
        if at.has_own:
            load_segment(m, tape, at.kick, at.n_steering_rows)
        elif at.guided:
            load_guide(m, tape, job.d, n_path_variables(at) if resamples else at.n_noises, 1.0)
        if resamples:
            if at.guided:
                run(m, LOOK_AHEAD)
            resample(m, job, ancestors)
        at.epoch += at.fresh
        at.fresh = 0
        if at.stage == SAMPLE:
            draw_noise(m, job, sobol, tape, lineages)
        if at.guided:
            run(m, STEER_OWN if at.has_own else STEER)
    at.kick += 1


@kernel
def record(m: Machine, job: Any, records: Any, rank: int) -> None:
    """Writes the states of the job's draws or, where it has none, those of the nominal lane."""
    at, paths = m.at, LINEAGES if job.replay else 1
    first, last = (at.block * paths, job.stop * paths) if job.stop else (0, 1)
    for lane in range(min(at.count, last - first)):
        row = job.records + (first + lane) * job.n_records + rank
        for state in range(at.n_moments):
            records[row, state] = m.lanes[FIRST_STATE + state, lane]
        records[row, at.n_moments], records[row, at.n_moments + 1] = m.lanes[LOG_WEIGHT, lane], m.lanes[LOST, lane]


@kernel
def walk(m: Machine, job: Any, course: Course, tape: Tape, out: Output, ancestors: Any) -> None:
    """Carries the lanes, whose effects are set, through the job's operations."""
    at, traced = m.at, TRACED if m.at.stage == TRACE else 0
    m.inputs[NOMINAL] = at.stage != SAMPLE
    at.context, at.kick, at.epoch, at.fresh = -1, 0, 0, 0
    for row in (LOG_WEIGHT, LOG_RATIO, LOG_INPUT, LOST, TWIST):
        fill(m.lanes, row, at.count, 0.0)
    for row in range(STRIDE, at.inflows):
        fill(m.lanes, row, at.count, 0.0)
    for index in range(job.first, job.last):
        op, steps, growth = course.operations[index], course.steps[index], course.growth[index]
        enter(m, course.contexts, op.before if op.span > 0 else op.context)
        time = op.time - op.span
        h = op.span / max(steps, 1) if growth == 1 else op.span * (1 - growth) / (1 - growth**steps)
        for step in range(steps + 1):
            goal = op.time if step == steps else time if at.is_euler else time + h / 2
            if op.span > 0 and (at.n_events or not at.is_euler):
                advance(m, MOVE + traced, 0, goal)
            m.inputs[TIME], m.inputs[STEP] = goal, h
            if step < steps and at.n_noises:
                choose_noise(m, job, course.sobol, tape, out.lineages, ancestors)
            if step < steps and op.span > 0:
                run(m, KICK + traced)
            time, h = time + h, h * growth
        enter(m, course.contexts, op.context)
        if op.kind == START:
            at.n_events = 0
            clear(m, op.time)
            for j in range(0 if steps else at.n_noises):
                fill(m.lanes, at.noises + j, at.count, 0.0)
            run(m, INITIAL + traced)
        elif op.kind == DOSE:
            give(m, op)
        elif op.kind == STEADY_STATE or op.kind == ADD_STEADY_STATE:
            reach_steady_state(m, op)
        elif op.kind == OBSERVE:
            m.inputs[VALUE], m.inputs[LOWER], m.inputs[UPPER] = op.value, op.lower, op.upper
            density = at.densities + PER_DENSITY * op.target
            if at.stage == LINEARISE:
                run(m, density + DESCRIBE)
                note_observation(m, tape, job.d)
            run(m, density + (NOTE if traced else WEIGH))
            at.fresh = 1
        if op.record >= 0 and job.records >= 0 and (at.stage == SAMPLE or not job.stop):
            record(m, job, out.records, op.record)
