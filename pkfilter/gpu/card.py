"""The card: its kernels, the data that stay on it, and the streams and memory that launches take turns to use."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from pkfilter.errors import OptionError
from pkfilter.gpu.packing import Kinds, Place, lay_out, pack
from pkfilter.kernels.compiler import Compiled

_SHARE = 0.25  # of the free memory, for one stream's scratch
_LEAST_BYTES = 2**16


def open_card() -> "Card":
    """The first visible CUDA device."""
    return _card(os.getpid())


@cache
def _card(process: int) -> "Card":
    if find_spec("numba_cuda") is None:
        raise OptionError("device='cuda' needs numba-cuda: in pkfilter's folder, pip install '.[cuda]'.")
    from numba import cuda

    if not cuda.is_available():
        raise OptionError(
            "device='cuda' found no NVIDIA GPU with a working driver. Check that nvidia-smi lists one and that "
            "CUDA_VISIBLE_DEVICES does not hide it, or use device='cpu'."
        )
    return Card(cuda)


def _rounded_up(size: int) -> int:
    """Buffers grow by doubling, since to free one waits for every stream."""
    return 1 << (max(size, _LEAST_BYTES) - 1).bit_length()


class Workspace:
    """A stream with its buffers. `staged` is the host's page-locked copy of `exchange`."""

    def __init__(self, cuda: Any) -> None:
        self.cuda, self.stream = cuda, cuda.stream()
        nothing: Any = np.empty(0, np.uint8)
        self.staged = self.exchange = self.scratch = nothing

    def reserve_exchange(self, size: int) -> None:
        if size > self.exchange.size:
            self.staged = self.cuda.pinned_array(_rounded_up(size), np.uint8)
            self.exchange = self.cuda.device_array(_rounded_up(size), np.uint8, stream=self.stream)

    def reserve_scratch(self, warps: int, per_warp: int) -> int:
        """Returns how many of the `warps` have room."""
        if warps * per_warp > self.scratch.size:
            free = self.cuda.current_context().get_memory_info().free
            size = int(min(_rounded_up(warps * per_warp), max(_SHARE * free, per_warp)))
            if self.scratch.size < per_warp and size > free:
                raise MemoryError(f"The GPU has {free >> 20:,} MiB free, and these filters need {size >> 20:,} MiB.")
            if self.scratch.size < per_warp or size >= 2 * self.scratch.size:
                self.scratch = self.cuda.device_array(size, np.uint8, stream=self.stream)
        return min(warps, self.scratch.size // per_warp)


class Card:
    def __init__(self, cuda: Any) -> None:
        self.cuda, self.is_simulated = cuda, bool(cuda.config.ENABLE_CUDASIM)
        self._lock = threading.Lock()
        self._turn: Any = threading.Lock() if self.is_simulated else contextlib.nullcontext()  # it runs one at a time
        self._kernels: dict[Any, Any] = {}
        self._resident: WeakKeyDictionary[Any, tuple[Any, tuple[Place, ...]]] = WeakKeyDictionary()
        self._idle: list[Workspace] = []

    def kernel(self, compiled: Compiled, kinds: tuple[Kinds, ...]) -> Any:
        from pkfilter.gpu.kernel import compile_kernel
        from pkfilter.gpu.simulator import simulated_kernel

        with self._lock:
            if (compiled, kinds) not in self._kernels:
                made = simulated_kernel(kinds) if self.is_simulated else compile_kernel(compiled, kinds)
                self._kernels[compiled, kinds] = made
            return self._kernels[compiled, kinds]

    def resident(self, owner: Any, arrays: Sequence[Any], stream: Any) -> tuple[Any, tuple[Place, ...]]:
        """The memory and the places of `arrays`, which are sent once and stay for as long as `owner` lives."""
        if owner not in self._resident:
            places, size = lay_out([arrays])
            staged = np.empty(size, np.uint8)
            pack(staged, [arrays], places)
            memory = self.cuda.to_device(staged, stream)
            stream.synchronize()
            self._resident[owner] = memory, places[0]
        return self._resident[owner]

    @contextlib.contextmanager
    def workspace(self) -> Iterator[Workspace]:
        """Host threads that launch at the same time get a stream each, so their kernels share the card."""
        with self._turn:
            self.cuda.current_context()  # makes it current on this thread
            with self._lock:
                space = self._idle.pop() if self._idle else Workspace(self.cuda)
            yield space
            self._idle.append(space)  # not after an error or Ctrl-C, when its stream may still be busy
