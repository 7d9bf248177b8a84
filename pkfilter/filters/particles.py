"""Noise for the lanes, and systematic resampling of one draw's particles."""

import math
from typing import Any

from numba import uint64

from pkfilter.filters.machine import copy_rows, fill, run, use_lanes
from pkfilter.filters.records import LINEAGES, Machine
from pkfilter.kernels.layout import DRAWN, LOG_RATIO, LOG_WEIGHT, NORMAL, STRIDE, TWIST
from pkfilter.kernels.linking import kernel, vectorised
from pkfilter.kernels.native import exp
from pkfilter.kernels.random import SOBOL_DIMENSIONS, centred, derive, hashed_bits, scrambled_bits

INF = math.inf


@vectorised
def draw_normals(m: Machine, job: Any, sobol: Any, lineages: Any, row: int, dimension: int) -> None:
    """Fills a row with the standard normal numbers of one dimension: an effect, or one noise of one kick."""
    lanes, at, count = m.lanes, m.at, m.at.count
    key, position = derive(at.key, uint64(dimension)), at.block % job.size
    single, quasi = job.particles == 1, dimension < SOBOL_DIMENSIONS
    # The second half of the lanes takes the opposite numbers, which halves their cost and cancels odd errors.
    half = count // 2 if single else (job.particles + 1) // 2
    first, fresh = position // 2 if single else position * job.particles, half
    if not single and dimension < job.d:
        first, fresh = position, 1  # the particles of a draw share its effects
    elif single and not job.paired:
        first, fresh, quasi = position, count, False
    else:
        quasi &= single
    if job.replay and dimension >= job.d:
        stored, fresh = job.lineages + (at.block * job.epochs + at.epoch) * LINEAGES, count
        for lane in range(count):
            particle = lineages[stored + lane]
            value = centred(hashed_bits(key, first + particle % half))
            lanes[DRAWN, lane] = value if particle < half else -value
    elif quasi:
        for lane in range(fresh):
            lanes[DRAWN, lane] = centred(scrambled_bits(key, sobol[dimension, first + lane]))
    else:
        for lane in range(fresh):
            lanes[DRAWN, lane] = centred(hashed_bits(key, first + lane))
    use_lanes(at, fresh)
    run(m, NORMAL)
    at.count = count
    if not single and dimension < job.d:
        fill(lanes, row, count, lanes[DRAWN, 0])
        return
    copy_rows(lanes, row, DRAWN, 1, fresh)
    for lane in range(count - fresh):
        lanes[row, fresh + lane] = -lanes[row, lane]


@vectorised
def weigh(m: Machine, count: int) -> tuple[float, float]:
    """Puts the twisted weights, over the largest, in the spare row. Returns the log of their mean, and their ESS."""
    lanes, spare = m.lanes, m.at.spare
    top = -INF
    for lane in range(count):
        lanes[spare, lane] = lanes[LOG_WEIGHT, lane] - lanes[LOG_RATIO, lane] + lanes[TWIST, lane]
    for lane in range(count):
        top = lanes[spare, lane] if lanes[spare, lane] > top else top
    if not abs(top) < INF:
        fill(lanes, spare, count, 1.0)
        return top, float(count)
    for lane in range(count):
        lanes[spare, lane] = exp(lanes[spare, lane] - top) if lanes[spare, lane] > -INF else 0.0
    total, squares = 0.0, 0.0
    for lane in range(count):
        total += lanes[spare, lane]
        squares += lanes[spare, lane] ** 2
    return top + math.log(total / count), total * total / squares


@vectorised
def choose(m: Machine, count: int, ancestors: Any, row: int, wanted: int, key: Any) -> None:
    """Systematic resampling on the spare row, with no branch that depends on the weights."""
    lanes, spare = m.lanes, m.at.spare
    total = 0.0
    for lane in range(count):
        total += lanes[spare, lane]
    for i in range(wanted + 1):
        ancestors[row, i] = 0
    reached, scale = float(key >> uint64(11)) * 2.0**-53, wanted / total
    for lane in range(count - 1):
        reached += lanes[spare, lane] * scale
        ancestors[row, min(int(reached), wanted)] = lane + 1  # the next lane's offspring start here
    for i in range(1, wanted):
        ancestors[row, i] = max(ancestors[row, i], ancestors[row, i - 1])


@vectorised
def resample(m: Machine, job: Any, ancestors: Any) -> None:
    """Resamples on weight × look-ahead if the ESS is below half, and takes the look-ahead out again."""
    lanes, at, count = m.lanes, m.at, job.particles
    row = at.epoch if job.lineages >= 0 else 0
    log_mean, ess = weigh(m, count)
    if ess > count / 2:
        for lane in range(count if job.lineages >= 0 else 0):
            ancestors[row, lane] = lane
        return
    choose(m, count, ancestors, row, count, derive(derive(~at.key, uint64(at.block)), uint64(at.epoch)))
    for copied in range(STRIDE, at.inflows):
        copy_rows(lanes, at.spare, copied, 1, count)
        for lane in range(count):
            lanes[copied, lane] = lanes[at.spare, ancestors[row, lane]]
    for lane in range(count):
        lanes[LOG_WEIGHT, lane] = log_mean - lanes[TWIST, ancestors[row, lane]]
    fill(lanes, LOG_RATIO, count, 0.0)


@kernel
def keep_lineages(m: Machine, job: Any, ancestors: Any, lineages: Any) -> None:
    """Draws some of the final particles, and stores whose noise each took in every epoch."""
    at = m.at
    choose(m, job.particles, ancestors, at.epoch, LINEAGES, derive(derive(~at.key, uint64(at.block)), uint64(at.epoch)))
    for i in range(LINEAGES):
        lane = ancestors[at.epoch, i]
        for epoch in range(at.epoch, -1, -1):
            lineages[job.lineages + (at.block * job.epochs + epoch) * LINEAGES + i] = lane
            lane = ancestors[epoch - 1, lane] if epoch else 0
