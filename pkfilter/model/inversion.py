"""Quantiles of a law that is known by its density alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pkfilter.errors import ModelError

_BATCH = 512
_CELLS = 1500


def invert_density(
    log_density: Callable[[Any, Sequence[Any]], Any],
    probability: Any,
    features: Sequence[Any],
    support: tuple[float, float],
    discrete: bool,
) -> Any:
    """Sum the density over cells that widen away from the centre, `features[0]`, and invert the running total."""
    probability, *columns = np.broadcast_arrays(probability, *features)
    result = np.empty(probability.size)
    for start in range(0, probability.size, _BATCH):
        part = slice(start, start + _BATCH)
        values = [column.reshape(-1, 1)[part] for column in columns]
        edges = _edges(log_density, values, support, discrete)
        widths = np.diff(edges)
        points = edges[:, :-1] + (widths // 2 if discrete else widths / 2)
        with np.errstate(all="ignore"):
            mass = np.where(widths > 0, np.exp(log_density(points, values)) * widths, 0)
        total = np.cumsum(mass, axis=1)
        wrong = ~(np.abs(total[:, -1] - 1) < 0.01)
        if wrong.any():
            raise ModelError(
                f"The custom density integrates to {total[wrong, -1][0]:.4g}, not 1. "
                "Include its constant, and check its support and centre."
            )
        target = probability.reshape(-1, 1)[part] * total[:, -1:]
        cell = (np.arange(len(total)), (total < target).sum(axis=1))
        inside = widths[cell] * (1 - (total[cell] - target[:, 0]) / mass[cell])
        result[part] = edges[cell] + (np.minimum(np.floor(inside), widths[cell] - 1) if discrete else inside)
    return result.reshape(probability.shape)


def _edges(log_density: Callable[..., Any], values: list[Any], support: tuple[float, float], discrete: bool) -> Any:
    centre = np.clip(values[0], *support)
    if discrete:
        steps = np.arange(-_CELLS // 2, _CELLS // 2 + 1)
        offsets = np.round(steps + 10 * np.sinh(steps / 60) * (np.abs(steps) / 750) ** 4)
        return np.clip(np.round(centre) + offsets, np.ceil(support[0]), np.floor(support[1]) + 1)
    # The width of the law is the distance from the centre at which distance × density is largest.
    distances = np.exp(np.linspace(-30, 30, 61))
    sides = np.fmax(log_density(centre + distances, values), log_density(centre - distances, values))
    width = distances[np.argmax(np.nan_to_num(sides, nan=-np.inf) + np.log(distances), axis=1), None]
    return np.clip(centre + 0.2 * width * np.sinh(np.linspace(-12, 12, _CELLS + 1)), *support)
