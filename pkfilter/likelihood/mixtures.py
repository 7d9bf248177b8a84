"""Proposals for the effects: normal mixtures in the coordinates in which the Laplace approximation is standard.

Each has fitted components, one wide component for heavy tails, and a share of the prior, which bounds every weight.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pkfilter.data.binding import Indices
from pkfilter.filters.grid import Floats
from pkfilter.filters.records import FITTED_SLOTS, WIDE_SLOTS, Proposals
from pkfilter.likelihood.modes import Modes
from pkfilter.likelihood.sampling import normalised

FITTED = 6
_SQUARED_SHARE = 0.3
_DRAWS_PER_POINT, _DRAWS_PER_STEP = 4, 256  # more draws are worth a more careful EM


class Mixtures(NamedTuple):
    """[task, component, ...]. A component with no share is unused."""

    shares: Floats
    means: Floats
    covariances: Floats

    def take(self, entries: Indices) -> "Mixtures":
        return Mixtures(*(array[entries] for array in self))


def laplace_mixtures(n: int, d: int) -> Mixtures:
    shares = np.tile(np.eye(FITTED)[0], (n, 1))
    return Mixtures(shares, np.zeros((n, FITTED, d)), np.tile(np.eye(d), (n, FITTED, 1, 1)))


@lru_cache(maxsize=64)
def laplace_proposals(dimensions: tuple[int, ...], width: int) -> Proposals:
    return as_proposals(laplace_mixtures(len(dimensions), width), np.array(dimensions))


def mode_mixtures(modes: Modes, others: Modes, tasks: Indices) -> Mixtures:
    """For each of `tasks`, a component at its best mode and at each of its `others`."""
    mixtures = laplace_mixtures(len(tasks), modes.effects.shape[1])
    entries = np.flatnonzero(np.isin(others.tasks, tasks))
    owners = others.tasks[entries]
    where = np.searchsorted(tasks, owners), entries - np.searchsorted(others.tasks, owners) + 1
    roots = modes.frames[owners, :, :-1]
    factors = roots @ others.factors[entries]
    with np.errstate(over="ignore"):
        mixtures.shares[where] = np.clip(np.exp(others.laplace[entries] - modes.laplace[owners]), 0.05, 1)
    mixtures.means[where] = np.einsum("tij,tj->ti", roots, others.frames[entries, :, -1] - modes.frames[owners, :, -1])
    mixtures.covariances[where] = factors @ factors.swapaxes(1, 2)
    return mixtures._replace(shares=mixtures.shares / mixtures.shares.sum(axis=1, keepdims=True))


def as_proposals(mixtures: Mixtures, dimensions: Indices) -> Proposals:
    order = np.argsort(-mixtures.shares, axis=1, kind="stable")
    shares, means, covariances = (array[np.arange(len(order))[:, None], order] for array in mixtures)
    used, free = shares > 1e-3, FITTED_SLOTS
    counts = np.where(used, np.maximum(np.floor(shares * free), 1), 0).astype(np.int64)
    counts[:, 0] += free - counts.sum(axis=1)
    centre, spread = _pooled(Mixtures(shares, means, covariances))
    widening = (1 + 1.6 / np.sqrt(np.maximum(dimensions, 2)))[:, None, None] ** 2
    means = np.concatenate([centre[:, None], centre[:, None], means], axis=1)
    covariances = np.concatenate([spread[:, None], (widening * spread)[:, None], covariances], axis=1)
    roots = np.linalg.cholesky(np.linalg.inv(covariances)).swapaxes(2, 3)
    fitted = 2 + (np.arange(free)[:, None] >= np.cumsum(counts, axis=1)[:, None]).sum(axis=2)
    slots = np.hstack([fitted, np.tile([1] * WIDE_SLOTS + [0], (len(fitted), 1))])
    return Proposals(
        np.ascontiguousarray(slots), np.ascontiguousarray(np.concatenate([roots, means[..., None]], axis=3))
    )


def _pooled(mixtures: Mixtures) -> tuple[Floats, Floats]:
    centre = np.einsum("tc,tci->ti", mixtures.shares, mixtures.means)
    offsets = mixtures.means - centre[:, None]
    spread = mixtures.covariances + offsets[..., None] * offsets[:, :, None]
    return centre, np.einsum("tc,tcij->tij", mixtures.shares, spread)


def explorers(start: Mixtures) -> Mixtures:
    """`start` with much wider copies of its first component in its unused places."""
    shares, means, covariances = (array.copy() for array in start)
    shares *= 0.4
    for place, scale in ((-1, 4.0), (-2, 2.0)):
        shares[:, place], means[:, place], covariances[:, place] = 0.3, means[:, 0], scale**2 * covariances[:, 0]
    return Mixtures(shares, means, covariances)


def refit(points: Floats, log_weights: Floats, components: int, width: int) -> Mixtures:
    """Mixtures for weighted `points` [task, draw, effect], by EM, padded to `width` effects.

    A fit to the posterior alone leaves its far ridges bare, and their rare, huge weights then hide from the error
    estimate. So part of the target follows the squared weights, which is where the variance comes from.
    """
    n, _, d = points.shape
    prior_draws = d + 2 + d * d / 4  # the weight of the Laplace covariance, which steadies a fit to few draws
    weights = tempered(log_weights, 2 * prior_draws)
    if components > 1:
        weights += _SQUARED_SHARE * (weights**2 / (weights**2).mean(axis=1, keepdims=True) - weights)
        points, weights = _thinned(points, weights)
    columns = np.ascontiguousarray(points.swapaxes(1, 2))[:, None]
    held, steps = _clusters(points, weights, components), log_weights.shape[1] // _DRAWS_PER_STEP
    for remaining in reversed(range(steps if components > 1 else 1)):
        held = held * (weights / held.sum(axis=1))[:, None] + 1e-100
        mass = held.sum(axis=2)
        shares, held = mass / mass.sum(axis=1, keepdims=True), held / mass[..., None]
        means = held @ points
        offsets = columns - means[..., None]
        trust = (1 / (1 + prior_draws * (held**2).sum(axis=2)))[..., None, None]
        covariances = 1.1 * (trust * (offsets * held[:, :, None]) @ offsets.swapaxes(2, 3) + (1 - trust) * np.eye(d))
        if remaining:
            roots = np.linalg.inv(np.linalg.cholesky(covariances))
            constant = np.log(shares) + np.log(np.einsum("tcii->tci", roots)).sum(axis=2)
            density = constant[..., None] - 0.5 * ((roots @ offsets) ** 2).sum(axis=2)
            held = np.exp(density - density.max(axis=1, keepdims=True))
    new = laplace_mixtures(n, width)
    new.shares[:, :components], new.means[:, :components, :d] = shares, means
    new.covariances[:, :components, :d, :d] = covariances
    return new


def _thinned(points: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """A weighted subset that stands for the whole: priority sampling, which keeps every heavy point."""
    size = weights.shape[1] // _DRAWS_PER_POINT + 16 * points.shape[2]
    if weights.shape[1] <= size:
        return points, weights
    priority = weights / (1 - np.random.default_rng(0).random(weights.shape[1]))
    order, rows = np.argpartition(-priority, size, axis=1), np.arange(len(weights))[:, None]
    return points[rows, order[:, :size]], np.maximum(
        weights[rows, order[:, :size]], priority[rows, order[:, size, None]]
    )


def _clusters(points: Floats, weights: Floats, components: int) -> Floats:
    """[task, component, point]: 1 for the nearest of some centres, each chosen far from the earlier ones."""
    centre = np.einsum("tn,tni->ti", weights, points) / weights.sum(axis=1)[:, None]
    distances = [((points - centre[:, None]) ** 2).sum(axis=2)]
    rows = np.arange(len(points))
    for _ in range(components - 1):
        farthest = (weights * np.min(distances, axis=0)).argmax(axis=1)
        distances.append(((points - points[rows, farthest, None]) ** 2).sum(axis=2))
    return 1.0 * (np.argmin(distances, axis=0)[:, None] == np.arange(components)[:, None])


def tempered(log_weights: Floats, least: float) -> Floats:
    """The weights, flattened where needed until their ESS is `least`, so that a poor proposal moves in stages."""
    weights = normalised(log_weights)[1]
    for power in 0.5 ** np.arange(1, 12):
        few = weights.shape[1] / (weights**2).mean(axis=1) < min(least, weights.shape[1] / 4)
        if not few.any():
            break
        weights[few] = normalised(power * log_weights[few])[1]
    return weights
