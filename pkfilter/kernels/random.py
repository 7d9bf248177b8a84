"""Counter-based random numbers: each is a function of a key and a position, so no thread or order can change it."""

import hashlib
import io
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from numba import int32, uint32, uint64
from numpy.typing import NDArray

from pkfilter.errors import OptionError
from pkfilter.kernels.cache import cached
from pkfilter.kernels.linking import kernel

SOBOL_DIMENSIONS = 64
SOBOL_POINTS = 4096


def resolve_seed(seed: int | None) -> int:
    """The seed itself, or a fresh one to use and to record."""
    if seed is None:
        return int(np.random.default_rng().integers(2**32))
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise OptionError(f"seed must be a whole number from 0 up, not {seed!r}.")
    return int(seed)


def stream(*parts: Any) -> int:
    """A 64-bit key for any labels, such as a seed and a purpose."""
    return int.from_bytes(hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest(), "little")


def subject_keys(labels: Iterable[Any]) -> NDArray[np.uint64]:
    return np.array([stream(label) for label in labels], np.uint64)


@kernel
def derive(key: Any, position: Any) -> Any:
    """The key at `position` below `key`, by the SplitMix64 mixing function."""
    x = key + uint64(0x9E3779B97F4A7C15) * (position + uint64(1))
    x = (x ^ (x >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> uint64(27))) * uint64(0x94D049BB133111EB)
    return x ^ (x >> uint64(31))


def derive_all(keys: NDArray[np.uint64], positions: Any) -> NDArray[np.uint64]:
    """`derive`, on NumPy arrays."""
    return derive(keys, np.atleast_1d(np.asarray(positions, np.uint64)))


def uniforms(keys: NDArray[np.uint64]) -> NDArray[np.float64]:
    """One number strictly between 0 and 1 for each key."""
    return ((keys >> np.uint64(12)) + 0.5) / 2.0**52


@kernel
def hashed_bits(key: Any, counter: Any) -> Any:
    """Three multiply–xorshift rounds, with half of the key going in at the start and half midway."""
    x = uint32(uint32(counter) + uint32(key))
    x = uint32((x ^ (x >> uint32(17))) * uint32(0xED5AD4BB))
    x = uint32(x ^ uint32(key >> uint64(32)))
    x = uint32((x ^ (x >> uint32(11))) * uint32(0xAC4C1B51))
    x = uint32((x ^ (x >> uint32(15))) * uint32(0x31848BAB))
    return uint32(x ^ (x >> uint32(14)))


@kernel
def _reverse(x: Any) -> Any:
    x = uint32(((x >> uint32(1)) & uint32(0x55555555)) | ((x & uint32(0x55555555)) << uint32(1)))
    x = uint32(((x >> uint32(2)) & uint32(0x33333333)) | ((x & uint32(0x33333333)) << uint32(2)))
    x = uint32(((x >> uint32(4)) & uint32(0x0F0F0F0F)) | ((x & uint32(0x0F0F0F0F)) << uint32(4)))
    x = uint32(((x >> uint32(8)) & uint32(0x00FF00FF)) | ((x & uint32(0x00FF00FF)) << uint32(8)))
    return uint32((x >> uint32(16)) | (x << uint32(16)))


@kernel
def scrambled_bits(key: Any, reversed_point: Any) -> Any:
    """A nested scramble of a Sobol coordinate. With the bits reversed, each depends on the lower ones alone."""
    x = uint32(reversed_point ^ uint32(reversed_point * uint32(0x3D20ADEA)))
    x = uint32(uint32(x + uint32(key)) * (uint32(key >> uint64(32)) | uint32(1)))
    x = uint32(x ^ uint32(x * uint32(0x05526C56)))
    return _reverse(uint32(x ^ uint32(x * uint32(0x53A22864))))


@kernel
def centred(bits: Any) -> float:
    """A uniform number strictly between −1 and 1, whose sign changes with all the bits."""
    return (int32(bits ^ uint32(0x80000000)) + 0.5) * 2.0**-31


@cache
def sobol_points() -> NDArray[np.uint32]:
    """[dimension, point], with the bits reversed. Cached because importing SciPy's generator is slow."""

    def make() -> bytes:
        from scipy.stats import qmc

        points = qmc.Sobol(SOBOL_DIMENSIONS, scramble=False).random(SOBOL_POINTS).T * 2.0**32
        buffer = io.BytesIO()
        np.save(buffer, np.ascontiguousarray(_reverse(points.astype(np.uint32))))
        return buffer.getvalue()

    return np.load(io.BytesIO(cached("sobol", make)))
