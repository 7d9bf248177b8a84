"""From an information matrix to standard errors, and to the parameters that it cannot tell apart."""

from typing import NamedTuple

import numpy as np

from pkfilter.filters.grid import Floats

SINGULAR = 2e-3  # of the information scaled to a unit diagonal: a variance inflation of 500
_FLAT = 2e-3  # information in an axis whose unit is about a factor of e
_INVOLVED = 0.02  # the share of a parameter's variation that a singular direction must carry


class Inverse(NamedTuple):
    """`covariance` is the inverse on the directions that are identified. The columns of `blind` are the others."""

    covariance: Floats
    blind: Floats
    scales: Floats  # by axis, the standard error with the other axes held

    def affects(self, jacobian: Floats) -> np.ndarray:
        """[quantity, blind direction]: whether a quantity with this row of derivatives moves along it."""
        size = np.sqrt(((jacobian * self.scales) ** 2).sum(axis=1, keepdims=True))
        return np.abs(jacobian @ self.blind) > np.sqrt(_INVOLVED) * size


def invert(information: Floats, singular: float = SINGULAR, flat: float = _FLAT) -> Inverse:
    diagonal = np.diag(information)
    informed = diagonal > flat
    scales = 1 / np.sqrt(np.where(informed, diagonal, 1))
    sizes, directions = np.linalg.eigh(information * np.outer(scales * informed, scales * informed))
    directions, known = directions * scales[:, None], sizes > singular
    return Inverse(directions[:, known] / sizes[known] @ directions[:, known].T, directions[:, ~known], scales)


def groups(names: list[str], affected: np.ndarray) -> tuple[tuple[str, ...], ...]:
    """The names that share singular directions, in groups."""
    linked = affected @ affected.T
    for _ in names:
        linked = linked @ linked
    found = {
        tuple(name for name, member in zip(names, row, strict=True) if member): None for row in linked if row.any()
    }
    return tuple(found)
