"""The time axis of a check, and its bins."""

import itertools
from typing import Any

import numpy as np

from pkfilter.data.binding import Binding, Indices
from pkfilter.data.regimen import counted, finite
from pkfilter.diagnostics.rows import time_after_dose
from pkfilter.errors import OptionError
from pkfilter.filters.grid import Floats

AXES = {"time": "time", "dose": "time after dose"}
_MOST_BINS = 12
_FEWEST_IN_A_BIN = 10


def clock(binding: Binding, axis: str) -> Floats:
    """By row. Before any dose, the time after dose counts as 0."""
    if not isinstance(axis, str) or axis not in AXES:
        raise OptionError(f"axis is 'time' or 'dose' (the time after the latest dose), not {axis!r}.")
    return binding.table.time if axis == "time" else np.nan_to_num(time_after_dose(binding))


def bin_numbers(times: Floats, bins: Any = None) -> Indices:
    """Each time's bin, or −1 outside the edges. `bins` is a number of bins, their edges, or None for a default.

    Bins hold about equally many times, and end at the widest nearby gap so that a planned time is not cut in two.
    """
    if np.ndim(bins):
        edges = np.array([finite(edge, "A bin's edge") for edge in bins])
        if len(edges) < 2 or (np.diff(edges) <= 0).any():
            raise OptionError(f"bins= is a number of bins, or two or more rising edges, not {bins!r}.")
        number = np.minimum(np.searchsorted(edges, times, side="right"), len(edges) - 1) - 1
        return np.where(times > edges[-1], -1, number)
    count = min(max(len(times) // _FEWEST_IN_A_BIN, 1), _MOST_BINS) if bins is None else counted(bins, "bins=")
    ordered, distinct = np.sort(times), np.unique(times)
    if len(distinct) <= count:
        return np.searchsorted(distinct, times)
    # Relative gaps, since samples crowd at the start.
    gaps = np.diff(ordered) / (ordered[1:] - ordered[0] + 1e-3 * np.ptp(ordered))
    middles = np.round((np.arange(count) + 0.5) * len(times) / count - 0.5).astype(np.int64)
    cuts = []
    for low, high in itertools.pairwise(middles):
        if gaps[low:high].any():
            cuts.append(ordered[low + 1 + (gaps[low:high] * np.hanning(high - low + 2)[1:-1]).argmax()])
    edges = np.unique(cuts)
    # Two bins far closer to each other than to their other neighbours hold one planned time.
    apart = np.diff([np.median(part) for part in np.split(ordered, np.searchsorted(ordered, edges))])
    if len(apart) > 1:
        edges = edges[apart > 0.05 * np.minimum(np.append(apart[1:], np.inf), np.append(np.inf, apart[:-1]))]
    return np.searchsorted(edges, times, side="right")
