"""Doses, whose times and sizes may differ by lane.

A pending event adds a size to one row: an amount to a state, or a rate to its inflow. It may repeat with a period,
which is how the past doses of a steady state carry on. Each takes three rows: next time, repeats left and size.
"""

import math
from typing import Any

from pkfilter.data.timeline import SAME_TIME, STEADY_STATE
from pkfilter.filters.machine import add_row, copy_rows, fill, run
from pkfilter.filters.records import Machine
from pkfilter.kernels.layout import (
    BIOAVAILABILITY,
    CLOCK,
    DURATION,
    FIRST_DOSING,
    FIRST_STATE,
    FLOW,
    INITIAL,
    KICK,
    LAG,
    LOST,
    NEXT_EVENT,
    RATE,
    STEP,
    STRIDE,
    TIME,
    TOLERANCE,
)
from pkfilter.kernels.linking import kernel, vectorised

INF = math.inf
NAN = math.nan
NO_STEADY_STATE = 2.0**-20  # marks LOST without making the path undefined
_BEFORE_BURN_IN = 0.03  # the accuracy of a periodic point that cycles with system noise will forget


@vectorised
def settle(m: Machine, first: int, goal: float) -> bool:
    """Applies the events from `first` on that have come due. Returns whether any lane has yet to reach `goal`."""
    lanes, at, count = m.lanes, m.at, m.at.count
    slack = SAME_TIME * (1 + abs(goal))
    fill(lanes, NEXT_EVENT, count, INF)
    kept = first
    for event in range(first, at.n_events):
        row, info = at.events + 3 * event, at.event_inputs + 2 * event
        target, period, waiting = int(m.inputs[info]), m.inputs[info + 1], 0
        for lane in range(count):
            due = lanes[row, lane] <= lanes[CLOCK, lane] + slack
            lanes[target, lane] += lanes[row + 2, lane] if due else 0.0
            left = lanes[row + 1, lane] - due
            time = lanes[row, lane] + period * due if left > 0 else INF
            lanes[row, lane], lanes[row + 1, lane] = time, left
            lanes[NEXT_EVENT, lane] = min(lanes[NEXT_EVENT, lane], time)
            waiting += left > 0
        if waiting and kept < event:
            copy_rows(lanes, at.events + 3 * kept, row, 3, count)
            m.inputs[at.event_inputs + 2 * kept], m.inputs[at.event_inputs + 2 * kept + 1] = target, period
        kept += waiting > 0
    at.n_events = kept
    earliest, behind = INF, 0
    for lane in range(count):
        earliest = min(earliest, lanes[NEXT_EVENT, lane])
        behind += lanes[CLOCK, lane] < goal
    at.earliest = earliest - slack
    return behind > 0


@kernel
def advance(m: Machine, program: int, first: int, goal: float) -> None:
    """Follows the drift to the time `goal`, through the events on the way."""
    m.inputs[TIME] = goal
    behind = True
    while behind:
        run(m, program)
        behind = m.at.earliest <= goal and (settle(m, first, goal) or m.at.earliest <= goal)


@kernel
def clear(m: Machine, time: float) -> None:
    """Sets the clocks, with no infusion running."""
    fill(m.lanes, CLOCK, m.at.count, time)
    fill(m.lanes, NEXT_EVENT, m.at.count, INF)
    for state in range(m.at.n_states):
        fill(m.lanes, m.at.inflows + state, m.at.count, 0.0)
    m.at.earliest = INF


@kernel
def schedule(m: Machine, op: Any, time: float, cycles: float, scale: float) -> None:
    """Queues `scale` times the dose of `op`, given at `time`.

    With `cycles` ≥ 0 it is instead an endless series, whose last dose comes that many intervals after `time`.
    """
    lanes, at, count, state = m.lanes, m.at, m.at.count, op.target
    infused = op.rate != 0 or op.duration > 0
    fill(lanes, CLOCK, count, time)
    if m.programs[FIRST_DOSING + state]:
        m.inputs[TIME] = op.time
        run(m, FIRST_DOSING + state)
    else:
        fill(lanes, LAG, count, 0.0)
        fill(lanes, BIOAVAILABILITY, count, 1.0)
    if at.n_events + 2 > at.most_events:  # only a lag or a duration of a thousand doses gets here
        at.n_events -= 2
        fill(lanes, FIRST_STATE, count, NAN)
    target = at.inflows + state if infused else FIRST_STATE + state
    period = op.interval if cycles >= 0 else 0.0
    for end in range(1 + infused):
        row, info = at.events + 3 * at.n_events, at.event_inputs + 2 * at.n_events
        m.inputs[info], m.inputs[info + 1] = target, period
        at.n_events += 1
        for lane in range(count):
            lag, amount = lanes[LAG, lane], op.value * lanes[BIOAVAILABILITY, lane]
            size, duration = amount, 0.0
            if op.rate > 0 or op.rate == -1:
                size = op.rate if op.rate > 0 else lanes[RATE, lane]
                duration = amount / size
                if op.value == 0 and cycles >= 0:
                    lag, duration = 0.0, period  # a constant infusion: each one ends as the next begins
            elif infused:
                duration = lanes[DURATION, lane] if op.rate == -2 else op.duration
                size = amount / duration
            if not (lag >= 0 and 0 <= size < INF and duration >= 0):
                lanes[FIRST_STATE + state, lane] = NAN
                lag, size, duration = 0.0, 0.0, 0.0
            wait, repeats = lag + end * duration, 1.0
            if cycles >= 0:
                late = min(math.floor(wait / period + 1e-10), 1e12)
                wait, repeats = max(wait - late * period, 0.0), late + cycles + (op.value > 0)
                lanes[target, lane] += (2 * end - 1) * late * size * scale if infused else 0.0
            lanes[row, lane] = time + wait if repeats > 0 else INF
            lanes[row + 1, lane], lanes[row + 2, lane] = repeats, (1 - 2 * end) * size * scale


@vectorised
def give(m: Machine, op: Any) -> None:
    if op.rate == 0 and op.duration == 0 and not m.programs[FIRST_DOSING + op.target]:
        for lane in range(m.at.count):
            m.lanes[FIRST_STATE + op.target, lane] += op.value
    else:
        schedule(m, op, op.time, -1.0, 1.0)
        settle(m, 0, op.time)


@kernel
def _newton_step(lanes: Any, n: int, base: int, lane: int, damping: float, precision: float) -> bool:
    """Moves one lane towards the fixed point of the cycle. Returns whether it is there.

    From `base`, the rows hold the point, the steps of the differences, and the images of the point and of each of its
    n neighbours. The damping keeps a conserved quantity where it is, and lets one that accumulates run away.
    """
    steps, image = base + n, base + 2 * n
    scale = 0.0
    for i in range(n):
        for j in range(n):
            row = image + n * (j + 1) + i
            lanes[row, lane] = (i == j) * (1 + damping) - (lanes[row, lane] - lanes[image + i, lane]) / lanes[
                steps + j, lane
            ]
        scale = max(scale, abs(lanes[image + i, lane]))
        lanes[FIRST_STATE + i, lane] = lanes[image + i, lane] - lanes[base + i, lane]
    for j in range(n):  # Gauss–Jordan. I − Jacobian is diagonally dominant where mass is conserved or lost.
        for i in range(n):
            factor = (i != j) * lanes[image + n * (j + 1) + i, lane] / lanes[image + n * (j + 1) + j, lane]
            for column in range(j, n):
                lanes[image + n * (column + 1) + i, lane] -= factor * lanes[image + n * (column + 1) + j, lane]
            lanes[FIRST_STATE + i, lane] -= factor * lanes[FIRST_STATE + j, lane]
    done = True
    for i in range(n):
        old, mapped = lanes[base + i, lane], lanes[image + i, lane]
        change = lanes[FIRST_STATE + i, lane] / lanes[image + n * (i + 1) + i, lane]
        if abs(change) * damping > 0.01 * abs(mapped - old) > 1e-10 * damping * scale and abs(change) > 1e3 * scale:
            lanes[LOST, lane] += NO_STEADY_STATE
        lanes[base + i, lane] = 0.1 * mapped if old > 0 and mapped > 0 and old + change < 0 else old + change
        done &= not abs(change) > precision * abs(old) + 1e-10 * scale or lanes[LOST, lane] % 1 > 0
    return done


@kernel
def _find_cycle(m: Machine, op: Any, scale: float, base: int) -> None:
    """Replaces the states by the point that one dosing interval, with no noise, maps to itself.

    Before a burn-in the interval has the kick of zero noise, whose Itô term can hold a state that the drift cannot.
    """
    lanes, at, count, n = m.lanes, m.at, m.at.count, m.at.n_moments
    first, tolerance = at.n_events, m.inputs[TOLERANCE]
    damping, precision = 1e-10 if at.is_linear else 1e-7, 3e-3 * math.sqrt(tolerance)
    has_kick = op.cycles > 0 and not at.is_linear and not at.is_euler
    if op.cycles > 0:
        m.inputs[TOLERANCE] = precision = _BEFORE_BURN_IN
    copy_rows(lanes, base, FIRST_STATE, n, count)
    for iteration in range(1 if at.is_linear else 40):
        for moved in range(-1, n):
            copy_rows(lanes, FIRST_STATE, base, n, count)
            for lane in range(count if moved >= 0 else 0):
                size = abs(lanes[base + 2 * n + moved, lane]) + abs(lanes[base + moved, lane])
                lanes[base + n + moved, lane] = (
                    size + op.value + 1 if at.is_linear else 1e-4 * size + 1e-8 * (op.value + 1)
                )
                lanes[FIRST_STATE + moved, lane] += lanes[base + n + moved, lane]
            # Every cycle chooses its drift steps afresh, or the map would change from one call to the next.
            fill(lanes, STRIDE, count, op.interval / 32)
            for row in range(FIRST_STATE + n, at.inflows):
                fill(lanes, row, count, 0.0)
            clear(m, op.time - op.interval)
            schedule(m, op, op.time - op.interval, 1.0, scale)
            for event in range(first, at.n_events):
                fill(lanes, at.events + 3 * event + 1, count, 1.0)
            settle(m, first, op.time - op.interval)
            for lane in range(count if iteration else 0):  # those that are done skip to the end
                lanes[CLOCK, lane] = op.time if lanes[base - 1, lane] else lanes[CLOCK, lane]
            if has_kick:
                advance(m, FLOW, first, op.time - op.interval / 2)
                for noise in range(at.n_noises):
                    fill(lanes, at.noises + noise, count, 0.0)
                m.inputs[STEP] = op.interval
                run(m, KICK)
            advance(m, FLOW, first, op.time)
            at.n_events = first
            copy_rows(lanes, base + n * (moved + 3), FIRST_STATE, n, count)
        done = True
        for lane in range(count):
            if iteration == 0 or lanes[base - 1, lane] == 0:
                lanes[base - 1, lane] = _newton_step(lanes, n, base, lane, damping, precision)
            done &= lanes[base - 1, lane] != 0
        if done:
            break
    m.inputs[TOLERANCE] = tolerance
    copy_rows(lanes, FIRST_STATE, base, n, count)


@kernel
def reach_steady_state(m: Machine, op: Any) -> None:
    """SS = 1 replaces the states. SS = 2 adds what the series of doses adds to the undosed steady state."""
    lanes, at, count, n = m.lanes, m.at, m.at.count, m.at.n_moments
    saved, adds = at.spare, op.kind != STEADY_STATE
    copy_rows(lanes, saved, FIRST_STATE, n, count)
    copy_rows(lanes, saved + n, at.inflows, at.n_states, count)
    for undosed in range(1 + adds):
        if adds:
            for noise in range(at.n_noises):
                fill(lanes, at.noises + noise, count, 0.0)
            run(m, INITIAL)
        _find_cycle(m, op, 1.0 - undosed, saved + 2 * n + 1)
        for state in range(at.n_states if adds else 0):
            add_row(lanes, saved + state, FIRST_STATE + state, count, 1.0 - 2 * undosed)
    if adds:
        copy_rows(lanes, FIRST_STATE, saved, n, count)
    copy_rows(lanes, at.inflows, saved + n, at.n_states, count)
    schedule(m, op, op.time, op.cycles, 1.0)
    settle(m, 0, op.time)
