"""The Laplace approximation to the integral over the effects."""

import numpy as np

from pkfilter.data.binding import Indices
from pkfilter.filters.grid import Floats
from pkfilter.filters.launch import NO_PROPOSALS
from pkfilter.filters.records import LANES
from pkfilter.likelihood.modes import Modes
from pkfilter.likelihood.sampling import Sampler, batches

_PRECISION = 1e-13
_WIDTH = 0.02  # of the second differences, in posterior standard deviations


def laplace_effects(modes: Modes, values: Floats, variant: Indices | int = 0) -> tuple[Floats, Floats]:
    """What to add to log p(y | effects) at the mode to get the Laplace value, and those effects.

    Where the path is integrated exactly the curvature is the true one. Elsewhere it is the Gauss–Newton curvature of
    path and effects together.
    """
    modes = modes.solve(values, _PRECISION, 200, variant)
    centres = modes.effects
    offsets = -0.5 * (centres**2).sum(axis=1) - np.log(np.einsum("tii->ti", modes.frames[:, :, :-1])).sum(axis=1)
    if not modes.problem.has_particles and centres.shape[1]:
        offsets -= 0.5 * _log_curvature(modes, values, np.broadcast_to(variant, offsets.shape))
    return offsets, centres


def _log_curvature(modes: Modes, values: Floats, variant: Indices) -> Floats:
    """The log determinant of the true precision, in the coordinates in which the Gauss–Newton one is the identity."""
    n, d = modes.effects.shape
    i, j = np.triu_indices(d, 1)
    directions = _WIDTH * np.vstack([np.eye(d), np.eye(d)[i] + np.eye(d)[j]])
    stencil = np.vstack([np.zeros((1, d)), directions, -directions])
    sampler = Sampler(modes, NO_PROPOSALS, np.zeros(n, np.int64), np.zeros(n), *np.ones((2, n), np.int64))
    result = np.zeros(n)
    for part in batches(np.full(n, len(stencil) * d)):
        points = modes.effects[part, None] + stencil @ modes.factors[part].swapaxes(1, 2)
        keys = np.zeros(len(part), np.uint64)
        given = points.reshape(-1, d)
        draws = sampler.draw(values, part, keys, LANES, len(stencil), variant=variant[part], given=given, paired=False)
        with np.errstate(invalid="ignore"):
            joint = draws.log_weights.reshape(len(part), -1) - 0.5 * (points**2).sum(axis=2)
            bends = (2 * joint[:, :1] - joint[:, 1 : 1 + len(directions)] - joint[:, 1 + len(directions) :]) / _WIDTH**2
            precision = bends[:, :d, None] * np.eye(d)
            precision[:, i, j] = precision[:, j, i] = (bends[:, d:] - bends[:, i] - bends[:, j]) / 2
        sizes = np.linalg.eigvalsh(np.nan_to_num(precision, posinf=0, neginf=0))
        # At a kink or a saddle there is no true curvature to use.
        usable = (sizes[:, 0] > 1e-3) & (sizes[:, -1] < 10)
        result[part] = np.log(np.where(usable[:, None], sizes, 1)).sum(axis=1)
    return result
