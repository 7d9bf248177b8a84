"""From an information matrix to standard errors, and to the parameters that it cannot tell apart."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space

from pkfilter.filters.grid import Floats

SINGULAR = 2e-3  # of the information scaled to a unit diagonal: a variance inflation of 500
_FLAT = 2e-3  # information in an axis whose unit is about a factor of e
_WEAK = 0.03
_ROUNDING = 1e-6  # the same, where differences and time steps can no longer tell it from zero
_NOISY = 0.1  # a share of the scores' variance
_AGREEMENT = 3.0
_INVOLVED = 0.02  # the share of a parameter's variation that a singular direction must carry


class Inverse(NamedTuple):
    """`covariance` is the inverse on the directions that are identified. The columns of `blind` are the others."""

    covariance: Floats
    blind: Floats
    scales: Floats  # by axis, the standard error with the other axes held

    def affects(self, jacobian: Floats) -> np.ndarray:
        """[quantity, blind direction]: whether a quantity with this row of derivatives moves along it."""
        return moves_along(jacobian, self.blind, self.scales)


class Ridges(NamedTuple):
    """The columns of `directions` have unit length in `scales`. `product` is the information that the scores show."""

    directions: Floats
    scales: Floats
    product: Floats

    def among(self, axes: np.ndarray) -> Floats:
        """The ridges that move these axes alone."""
        outside = (self.directions / self.scales[:, None])[~axes]
        sizes, mixes = np.linalg.eigh(outside.T @ outside)
        return self.directions[axes] @ mixes[:, sizes < _INVOLVED]


def moves_along(jacobian: Floats, directions: Floats, scales: Floats) -> np.ndarray:
    size = np.sqrt(((jacobian * scales) ** 2).sum(axis=1, keepdims=True))
    return np.abs(jacobian @ directions) > np.sqrt(_INVOLVED) * size


def invert(
    information: Floats,
    singular: float = SINGULAR,
    flat: float = _FLAT,
    ridges: Floats | None = None,
    second: Floats | None = None,
) -> Inverse:
    """The columns of `ridges` are known to be blind. A weak direction is known where a `second` estimate agrees."""
    diagonal = np.diag(information)
    informed = diagonal > flat
    scales = 1 / np.sqrt(np.where(informed, diagonal, 1))
    ridges = np.zeros((len(scales), 0)) if ridges is None else ridges
    rest = null_space((ridges / scales[:, None]).T) if ridges.size else np.eye(len(scales))
    sizes, directions = np.linalg.eigh(rest.T @ (information * np.outer(scales * informed, scales * informed)) @ rest)
    directions, known = rest @ directions * scales[:, None], sizes > singular
    if second is not None:
        other = (directions * (second @ directions)).sum(axis=0)
        known |= (sizes > _ROUNDING) & (other < _AGREEMENT * sizes) & (sizes < _AGREEMENT * other)
    blind = np.hstack([ridges, directions[:, ~known]])
    return Inverse(directions[:, known] / sizes[known] @ directions[:, known].T, blind, scales)


def is_weak(matrix: Floats) -> bool:
    """Whether some direction has so little information that it could have none."""
    scales = 1 / np.sqrt(np.maximum(np.diag(matrix), 1 / _WEAK))
    return bool(np.linalg.eigvalsh(matrix * np.outer(scales, scales)).min(initial=1) < _WEAK)


def find_ridges(scores: Floats, again: Floats, information: Floats, few: bool) -> Ridges:
    """The directions in which no subject's likelihood changes, from two independent estimates of [subject, axis].

    The observed information misses such a ridge where it is curved, or noisy. The product of two estimates of the
    scores has neither error. It can be singular by chance with `few` subjects, and where the scores are mostly noise,
    as for a variance near zero. Then `information` must be weak there too.
    """
    product = (scores.T @ again + again.T @ scores) / 2
    scales = 1 / np.sqrt(np.maximum((scores**2 + again**2).sum(axis=0) / 2, _FLAT))
    sizes, directions = np.linalg.eigh(product * np.outer(scales, scales))
    directions = directions * scales[:, None]
    noise = (((scores - again) @ directions) ** 2).sum(axis=0) / 2
    error = _ROUNDING + noise * min(0.5, 3 / np.sqrt(len(scores)))
    weak = (directions * (information @ directions)).sum(axis=0) < _WEAK * np.diag(information) @ directions**2
    ridges = directions[:, (sizes < error) & np.where(noise > _NOISY, weak, sizes < _WEAK)]
    if few:
        curvatures, mixes = np.linalg.eigh(ridges.T @ information @ ridges)
        ridges = ridges @ mixes[:, curvatures < _WEAK]
    return Ridges(ridges, scales, product)


def groups(names: list[str], affected: np.ndarray) -> tuple[tuple[str, ...], ...]:
    """The names that share singular directions, in groups."""
    linked = affected @ affected.T
    for _ in names:
        linked = linked @ linked
    found = {
        tuple(name for name, member in zip(names, row, strict=True) if member): None for row in linked if row.any()
    }
    return tuple(found)
