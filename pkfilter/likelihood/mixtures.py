"""Proposals for the effects: normal mixtures in the coordinates in which the Laplace approximation is standard.

Each has fitted components, one wide component for heavy tails, and a share of the prior, which bounds every weight.
"""

from typing import NamedTuple

import numpy as np

from pkfilter.data.binding import Indices
from pkfilter.filters.grid import Floats
from pkfilter.filters.records import SLOTS, Proposals
from pkfilter.likelihood.modes import Modes
from pkfilter.likelihood.sampling import normalised

FITTED = 4
_WIDE_SLOTS = 2
_EM_STEPS = 4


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
    used, free = shares > 1e-3, SLOTS - _WIDE_SLOTS - 1
    counts = np.where(used, np.maximum(np.floor(shares * free), 1), 0).astype(np.int64)
    counts[:, 0] += free - counts.sum(axis=1)
    centre, spread = _pooled(Mixtures(shares, means, covariances))
    widening = (1 + 1.6 / np.sqrt(np.maximum(dimensions, 2)))[:, None, None] ** 2
    means = np.concatenate([centre[:, None], centre[:, None], means], axis=1)
    covariances = np.concatenate([spread[:, None], (widening * spread)[:, None], covariances], axis=1)
    roots = np.linalg.cholesky(np.linalg.inv(covariances)).swapaxes(2, 3)
    fitted = 2 + (np.arange(free)[:, None] >= np.cumsum(counts, axis=1)[:, None]).sum(axis=2)
    slots = np.hstack([fitted, np.tile([1] * _WIDE_SLOTS + [0], (len(fitted), 1))])
    slots[dimensions == 0, :-1] = 1
    return Proposals(
        np.ascontiguousarray(slots), np.ascontiguousarray(np.concatenate([roots, means[..., None]], axis=3))
    )


def _pooled(mixtures: Mixtures) -> tuple[Floats, Floats]:
    centre = np.einsum("tc,tci->ti", mixtures.shares, mixtures.means)
    offsets = mixtures.means - centre[:, None]
    spread = mixtures.covariances + offsets[..., None] * offsets[:, :, None]
    return centre, np.einsum("tc,tcij->tij", mixtures.shares, spread)


def refit(old: Mixtures, points: Floats, log_weights: Floats, split: bool) -> Mixtures:
    """Weighted EM on `points` [task, draw, effect]. With `split`, a lone component becomes three."""
    n, _, d = points.shape
    prior_draws = d + 2 + d * d / 4  # the weight of the old component, which steadies a fit to few draws
    weights = _tempered(log_weights, 2 * prior_draws)
    weights *= (weights.sum(axis=1) / (weights**2).sum(axis=1))[:, None]  # they now sum to their ESS
    shares, means, covariances = (array.copy() for array in old)
    covariances, means = covariances[:, :, :d, :d], means[:, :, :d]
    if split and (lone := (shares[:, 1:].sum(axis=1) == 0) & (weights.sum(axis=1) > 8 * prior_draws)).any():
        centre = np.einsum("tn,tni->ti", weights[lone], points[lone]) / weights[lone].sum(axis=1)[:, None]
        offsets = points[lone] - centre[:, None]
        spread = (
            (offsets * weights[lone][..., None]).swapaxes(1, 2) @ offsets / weights[lone].sum(axis=1)[:, None, None]
        )
        sizes, axes = np.linalg.eigh(spread)
        along = np.sqrt(sizes[:, -1:]) * axes[:, :, -1]
        shares[lone, :3] = 0.5, 0.25, 0.25
        means[lone, :3] = centre[:, None] + np.array([0, 1, -1])[:, None] * along[:, None]
        covariances[lone, :3] = (spread - 0.4 * along[:, :, None] * along[:, None] + 0.01 * np.eye(d))[:, None]
    used = int((shares > 0).any(axis=0).nonzero()[0].max()) + 1
    share, mean, covariance = shares[:, :used], means[:, :used], covariances[:, :used]
    anchor, columns = covariance.copy(), np.ascontiguousarray(points.swapaxes(1, 2))[:, None]
    for _ in range(_EM_STEPS if used > 1 else 1):
        roots = np.linalg.inv(np.linalg.cholesky(covariance))
        with np.errstate(divide="ignore"):
            constant = np.log(share) + np.log(np.einsum("tcii->tci", roots)).sum(axis=2)
        density = constant[..., None] - 0.5 * ((roots @ (columns - mean[..., None])) ** 2).sum(axis=2)
        held = np.exp(density - density.max(axis=1, keepdims=True))
        held *= (weights / held.sum(axis=1))[:, None]
        mass = held.sum(axis=2)
        mean[:] = (held @ points + mean) / (mass + 1)[..., None]
        offsets = columns - mean[..., None]
        scatter = (offsets * held[:, :, None]) @ offsets.swapaxes(2, 3)
        covariance[:] = (1.15 * scatter + prior_draws * anchor) / (mass + prior_draws)[..., None, None]
        share[:] = (mass + 2 * (share > 0)) / (mass + 2 * (share > 0)).sum(axis=1, keepdims=True)
    new = laplace_mixtures(n, old.means.shape[2])
    new.means[:, :, :d], new.covariances[:, :, :d, :d] = means, covariances
    return new._replace(shares=shares)


def _tempered(log_weights: Floats, least: float) -> Floats:
    """The weights, flattened where needed until their ESS is `least`, so that a poor proposal moves in stages."""
    weights = normalised(log_weights)[1]
    for power in 0.5 ** np.arange(1, 12):
        few = weights.shape[1] / (weights**2).mean(axis=1) < min(least, weights.shape[1] / 4)
        if not few.any():
            break
        weights[few] = normalised(power * log_weights[few])[1]
    return weights
