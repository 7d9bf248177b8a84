"""A rough one-compartment curve through the pooled data, as a source of start values."""

from typing import NamedTuple

import numpy as np

from pkfilter.data.doses import is_dose
from pkfilter.data.table import EventTable
from pkfilter.errors import DataError

_MOST_SAMPLES = 600
_MOST_DOSE_ROWS = 200  # behind one sample
_RATES = 48


class Scales(NamedTuple):
    """The size of a drug's kinetics, in the data's own units. The defaults suit hours, litres and mg/L."""

    volume: float = 30.0
    elimination: float = 0.1  # a rate constant
    absorption: float = 1.0
    concentration: float = 5.0  # the median
    low_concentration: float = 1.0  # the first decile
    first_sample: float = 1.0  # the shortest time from a dose to a measurable sample


class _Pairs(NamedTuple):
    """One entry for each sample and each dose row that contributes to it."""

    sample: np.ndarray
    row: np.ndarray
    elapsed: np.ndarray  # since the row's latest dose
    earlier: np.ndarray  # the number of its doses before that one; infinite at steady state


def pooled_scales(table: EventTable, oral: bool) -> Scales:
    """Fit V, k and ka on a grid, by least absolute deviations of log concentration, with doses superposed.

    Only the first endpoint's positive, uncensored samples count. With `oral`, doses go through a depot unless their
    CMT is 2 or "central".
    """
    usable = table.observed & (table.cens == 0) & (table.dv > 0)
    if len(endpoints := table.dvid.categories.tolist()) > 1:
        usable &= table.dvid.codes == (endpoints.index("conc") if "conc" in endpoints else 0)
    samples = np.flatnonzero(usable)
    if len(samples) > _MOST_SAMPLES:
        samples = np.random.default_rng(0).choice(samples, _MOST_SAMPLES, replace=False)
    pairs = _pair_up(table, samples)
    through_depot = oral & ~np.asarray(table.cmt.isin(["2", "central"]))[pairs.row]
    delays = pairs.elapsed[pairs.elapsed > 0]
    if not len(delays):
        raise DataError(
            f"Start values need a positive sample some time after a dose, and {table.origin.name} has none. "
            "Leave out data= and give start=, or check the DV and AMT columns."
        )
    latest = np.full(len(samples), np.inf)
    np.minimum.at(latest, pairs.sample, np.where(pairs.elapsed > 0, pairs.elapsed, np.inf))
    reached = np.isfinite(latest)
    rates = np.geomspace(0.05 / np.quantile(delays, 0.9), 3 / np.quantile(latest[reached], 0.02), _RATES)
    remaining = [_remaining(table, pairs, rate) for rate in rates]
    by_depot, direct = (
        np.array([np.bincount(pairs.sample, amounts * route, len(samples))[reached] for amounts in remaining])
        for route in (through_depot, ~through_depot)
    )
    # Absorption is taken to be the faster of the two rates: the data alone cannot tell them apart.
    slow, fast = np.triu_indices(_RATES, 3)
    bateman = (rates[fast] / (rates[fast] - rates[slow]))[:, None] * (by_depot[slow] - by_depot[fast])
    values = table.dv[samples][reached]
    with np.errstate(divide="ignore"):
        log_volumes = np.log(np.maximum(direct[slow] + bateman, 1e-300) / values)
    log_volume = np.median(log_volumes, axis=1)
    # Capping limits the pull of samples that one exponential cannot reach. The last terms settle what the data leave
    # open, such as ka from troughs alone, towards a half-life near the sampling times and absorption ten times faster.
    loss = np.minimum(np.abs(log_volumes - log_volume[:, None]), 3).sum(axis=1)
    loss += 0.1 * np.abs(np.log(rates[fast] / rates[slow] / 10))
    loss += 0.1 * np.abs(np.log(rates[slow] * np.median(latest[reached])))
    best = np.argmin(loss)
    found = (np.exp(log_volume[best]), rates[slow[best]], rates[fast[best]], *np.quantile(values, [0.5, 0.1]))
    return Scales._make(map(float, (*found, latest.min())))


def _pair_up(table: EventTable, samples: np.ndarray) -> _Pairs:
    rows = np.arange(len(table))
    opens = (table.evid >= 3) | (table.ss == 1) | np.isin(rows, table.offsets)
    history_start = np.maximum.accumulate(np.where(opens, rows, 0))
    doses = np.flatnonzero(is_dose(table.evid) & (table.amt > 0))
    ends = np.searchsorted(doses, samples)
    counts = np.minimum(ends - np.searchsorted(doses, history_start[samples]), _MOST_DOSE_ROWS)
    sample = np.repeat(np.arange(len(samples)), counts)
    row = doses[np.arange(counts.sum()) + np.repeat(ends - np.cumsum(counts), counts)]
    since_first = table.time[samples][sample] - table.time[row]
    interval = table.ii[row]
    repeats = np.clip(np.ceil(since_first / np.where(interval > 0, interval, np.inf)) - 1, 0, table.addl[row])
    return _Pairs(sample, row, since_first - repeats * interval, np.where(table.ss[row] > 0, np.inf, repeats))


def _remaining(table: EventTable, pairs: _Pairs, k: float) -> np.ndarray:
    """What is left of each pair's doses in a compartment that empties at the rate constant `k`."""
    amount, rate, interval = table.amt[pairs.row], table.rate[pairs.row], table.ii[pairs.row]
    duration = np.divide(amount, rate, out=table.dur[pairs.row], where=rate > 0)

    def single(elapsed: np.ndarray) -> np.ndarray:
        running = np.minimum(elapsed, duration)
        entered = np.divide(-np.expm1(-k * running), k * duration, out=np.ones(len(amount)), where=duration > 0)
        return amount * entered * np.exp(-k * (elapsed - running))

    decay = np.where(interval > 0, k * interval, 1.0)
    return single(pairs.elapsed) + single(pairs.elapsed + interval) * np.expm1(-decay * pairs.earlier) / np.expm1(
        -decay
    )
