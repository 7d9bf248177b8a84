"""Draws of the effects from a mixture proposal, and their importance weights."""

import math
from typing import Any

from pkfilter.filters.guide import FRAME
from pkfilter.filters.machine import add_row, fill
from pkfilter.filters.particles import draw_normals
from pkfilter.filters.records import SLOTS, Machine, Proposals
from pkfilter.kernels.layout import GUIDE, LOG_ODDS, WIDE_ODDS
from pkfilter.kernels.linking import kernel, vectorised
from pkfilter.kernels.native import exp, log

INF = math.inf


@vectorised
def _solve(lanes: Any, target: int, frame: Any, d: int, count: int) -> None:
    """Replaces the rows z by centre + R⁻¹ z, for a frame [R | centre]."""
    for i in range(d - 1, -1, -1):
        for j in range(i + 1, d):
            add_row(lanes, target + i, target + j, count, -frame[i, j])
        scale = 1 / frame[i, i]
        for lane in range(count):
            lanes[target + i, lane] *= scale
    for i in range(d):
        for lane in range(count):
            lanes[target + i, lane] += frame[i, d]


@kernel
def _combine(shape: Any, frame: Any, d: int, combined: Any) -> None:
    """The frame, in u, of a component whose `shape` is given in the coordinates of `frame`."""
    for i in range(d - 1, -1, -1):
        offset = shape[i, shape.shape[1] - 1]
        for j in range(i, d):
            offset -= frame[i, j] * (combined[j, d] - frame[j, d]) if j > i else 0.0
            combined[i, j] = 0.0
            for k in range(i, j + 1):
                combined[i, j] += shape[i, k] * frame[k, j]
        combined[i, d] = frame[i, d] + offset / frame[i, i]


@vectorised
def propose(m: Machine, job: Any, sobol: Any, lineages: Any, proposals: Proposals, square: Any) -> None:
    """Sets each lane's effects, and LOG_ODDS to log Σ share × density / prior over the fitted components.

    WIDE_ODDS is the same for the wide one. With one path per draw, the draws from the prior are unguided too.
    """
    lanes, at, count, d = m.lanes, m.at, m.at.count, job.d
    member, work, frame = at.spare, at.spare + 1, square[0]
    position = at.block % job.size
    for lane in range(count):
        draw = position if job.particles > 1 else position + 2 * (lane - count // 2 * (2 * lane >= count))
        lanes[member, lane] = proposals.slots[job.proposal, int(draw * (SLOTS / job.size))]
        lanes[GUIDE, lane] = job.particles > 1 or lanes[member, lane] > 0
    for i in range(d):
        draw_normals(m, job, sobol, lineages, at.effects + i, i)
    for weighing in range(2):
        for component in range(1, proposals.shapes.shape[1]):
            share = 0.0
            for slot in range(SLOTS):
                share += (proposals.slots[job.proposal, slot] == component) / SLOTS
            if share == 0:
                break
            _combine(proposals.shapes[job.proposal, component], square[FRAME], d, frame)
            if not weighing:
                for i in range(d):
                    fill(lanes, at.offsets + i, count, 0.0)
                    add_row(lanes, at.offsets + i, at.effects + i, count, 1.0)
                _solve(lanes, at.offsets, frame, d, count)
                for i in range(d):
                    for lane in range(count):
                        if lanes[member, lane] == component:
                            lanes[at.effects + i, lane] = lanes[at.offsets + i, lane]
                continue
            constant = math.log(share)
            fill(lanes, member, count, 0.0)
            for i in range(d):
                constant += math.log(frame[i, i])
                shift = 0.0
                for j in range(i, d):
                    shift -= frame[i, j] * frame[j, d]
                fill(lanes, work, count, shift)
                for j in range(i, d):
                    add_row(lanes, work, at.effects + j, count, frame[i, j])
                for lane in range(count):
                    lanes[member, lane] += 0.5 * (lanes[at.effects + i, lane] ** 2 - lanes[work, lane] ** 2)
            if component <= 2:
                odds = LOG_ODDS if component == 2 else WIDE_ODDS
                fill(lanes, odds, count, constant)
                add_row(lanes, odds, member, count, 1.0)
                continue
            for lane in range(count):
                lanes[LOG_ODDS, lane] = log_add(lanes[LOG_ODDS, lane], lanes[member, lane] + constant, -INF)


@kernel
def log_add(a: float, b: float, c: float) -> float:
    """log(exp(a) + exp(b) + exp(c))."""
    top = max(a, b, c)
    return top + log(exp(a - top) + exp(b - top) + exp(c - top)) if abs(top) < INF else top
