"""The primitives of a thread on Numba's CUDA simulator, which runs the kernels as Python."""

import ctypes
import math
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from numba import cuda

from pkfilter.gpu.binding import rebind
from pkfilter.gpu.kernel import entry_of
from pkfilter.gpu.packing import Kinds, view
from pkfilter.gpu.thread import openers, run_piece
from pkfilter.kernels import native
from pkfilter.kernels.compiler import vector_width

_PROGRAM = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_WIDTH = vector_width()


def _run(m: Any, program: int) -> None:
    """The CPU's machine code, on a copy of the lanes that is padded to whole vectors."""
    count = m.at.count
    lanes = m.lanes[: m.at.n_rows].take(np.arange(-(-count // _WIDTH) * _WIDTH) % count, axis=1)
    inputs = m.inputs.copy()
    _PROGRAM(int(m.programs[program]))(lanes.ctypes.data, lanes.shape[1], count, inputs.ctypes.data)
    m.lanes[: len(lanes), :count] = lanes[:, :count]


def _opener(kinds: Kinds, spacing: int) -> Any:
    def open_group(memory: Any, start: int, thread: int, places: Any) -> tuple[Any, ...]:
        arrays = (
            view(memory.data, p, dtype, spacing, thread, start) for p, (dtype, _) in zip(places, kinds, strict=True)
        )
        return tuple([_fields(record) for record in array] if array.dtype.names else array for array in arrays)

    return open_group


def _fields(record: Any) -> SimpleNamespace:
    return SimpleNamespace(**dict(zip(record.dtype.names, record, strict=True)))


def _callable(function: Any) -> Any:
    compiled = numba.njit(lambda x: function(x))
    return lambda x: np.float64(compiled(float(x)))


@cache
def simulated_kernel(kinds: Sequence[Kinds]) -> Any:
    replacements = {
        "run": _run,
        "private_copy": lambda records, index: [SimpleNamespace(**vars(records[index]))],
        # Compiled code gives NaN or infinity where Python's functions raise.
        "math": SimpleNamespace(**vars(math) | {"log": np.log, "sqrt": np.sqrt, "floor": np.floor}),
        **{name: getattr(np, name) for name in ("int32", "uint32", "uint64")},
        **{name: _callable(getattr(native, name)) for name in ("exp", "log")},
        **openers(kinds, _opener),
    }
    return cuda.jit(entry_of(np.errstate(all="ignore")(rebind(run_piece, replacements, lambda function: function))))
