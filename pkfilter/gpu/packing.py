"""Arrays packed into one block of bytes, so that a launch needs one copy each way and allocates nothing."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

WARP = 32  # threads that run in step. Their scratch is interleaved, so one instruction reads adjacent addresses.
BLOCK = 2 * WARP
_LINE = 256

Place = tuple[int, ...]  # an array's first byte, then its shape
Kinds = tuple[tuple[np.dtype[Any], int], ...]  # the dtype and the number of dimensions of each array in a group


class Blank(NamedTuple):
    """An array that exists on the card alone."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any] = np.dtype(float)


def kinds_of(group: Sequence[Any]) -> Kinds:
    return tuple((array.dtype, len(array.shape)) for array in group)


def lay_out(groups: Sequence[Sequence[Any]], spacing: int = 1) -> tuple[list[tuple[Place, ...]], int]:
    """The places of each group's arrays, with their elements `spacing` apart, and the bytes that they take in all."""
    end, places = 0, []
    for group in groups:
        own = []
        for array in group:
            own.append((end, *map(int, array.shape)))
            end += -(-math.prod(own[-1][1:]) * array.dtype.itemsize * spacing // _LINE) * _LINE
        places.append(tuple(own))
    return places, end


def view(memory: Any, place: Place, dtype: np.dtype[Any], spacing: int = 1, thread: int = 0, start: int = 0) -> Any:
    """The array at `place` after `start`, or the one of `spacing` interleaved arrays that belongs to `thread`."""
    return np.ndarray((*place[1:], spacing), dtype, memory, start + place[0])[..., thread]


def pack(memory: NDArray[np.uint8], groups: Sequence[Sequence[Any]], places: Sequence[Sequence[Place]]) -> None:
    for group, own in zip(groups, places, strict=True):
        for array, place in zip(group, own, strict=True):
            view(memory, place, array.dtype)[...] = array
