"""Moves a proposal from the joint mode of effects and path to the posterior of the effects alone.

Where the effects decide how much noise a path keeps, the two lie standard deviations apart. Few draws then have any
weight, but the log weights of all are close to a quadratic in the effects, which a regression finds.
"""

import numpy as np

from pkfilter.filters.grid import Floats
from pkfilter.likelihood.mixtures import Mixtures, tempered

_LONGEST_MOVE = 3.0  # in the proposal's standard deviations
_PRECISIONS = (0.4, 6.0)  # the range of the new ones, relative to the proposal's
_RIDGE = 3.0  # in draws: a coefficient that they do not show stays at 0
_WIDENING = 1.1


def recentred(start: Mixtures, points: Floats, log_weights: Floats, controls: Floats) -> Mixtures:
    """`start`, which has one component, fitted to its draws `points` [task, draw, effect]."""
    n, count, d = points.shape
    root = np.linalg.cholesky(start.covariances[:, 0, :d, :d])
    z = np.linalg.solve(root, (points - start.means[:, :1, :d]).swapaxes(1, 2)).swapaxes(1, 2)
    with np.errstate(all="ignore"):
        ratios = log_weights - np.log(controls)  # of the posterior to that component
    # Draws that it would never make, or whose paths were not guided, say nothing of the quadratic.
    usable = np.isfinite(ratios) & (controls > 0.05)
    weights = tempered(np.where(usable, log_weights, -np.inf), count / 3)
    i, j = np.triu_indices(d)
    terms = np.concatenate([z, z[..., i] * z[..., j], np.where(usable, ratios, 0)[..., None]], axis=2)
    terms -= np.einsum("tn,tnk->tk", weights, terms)[:, None] / count
    moments = (terms * weights[..., None]).swapaxes(1, 2) @ terms
    fitted = np.linalg.solve(moments[:, :-1, :-1] + _RIDGE * np.eye(d + len(i)), moments[:, :-1, -1:])
    bend = np.zeros((n, d, d))
    bend[:, i, j] = fitted[:, d:, 0]
    sizes, axes = np.linalg.eigh(np.eye(d) - bend - bend.swapaxes(1, 2))
    spread = axes / np.clip(sizes, *_PRECISIONS)[:, None] @ axes.swapaxes(1, 2)
    move = spread @ fitted[:, :d]
    move /= np.maximum(np.linalg.norm(move, axis=1, keepdims=True) / _LONGEST_MOVE, 1)
    means, covariances = start.means.copy(), start.covariances.copy()
    means[:, 0, :d] += (root @ move)[..., 0]
    covariances[:, 0, :d, :d] = _WIDENING * root @ spread @ root.swapaxes(1, 2)
    return Mixtures(start.shares, means, covariances)
