"""The CUDA kernel of a model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from numba import cuda, types

from pkfilter.gpu.packing import BLOCK, Kinds
from pkfilter.kernels.compiler import Compiled


def entry_of(run_piece: Any) -> Any:
    def run_pieces(first: int, last: int, resident: Any, exchange: Any, scratch: Any, per_warp: int, places: Any) -> None:
        thread = cuda.grid(1)
        if first + thread < last:
            run_piece(thread, first + thread, resident, exchange, scratch, per_warp, places)

    return run_pieces


def signature_of(kinds: Sequence[Kinds]) -> tuple[Any, ...]:
    memory, join = types.uint8[::1], types.BaseTuple.from_types
    places = join([join([types.UniTuple(types.int64, 1 + ndim) for _, ndim in group]) for group in kinds])
    return types.int64, types.int64, memory, memory, memory, types.int64, places


def compile_kernel(compiled: Compiled, kinds: Sequence[Kinds]) -> Any:
    """Everything is inlined: a call would pass a few hundred words of array descriptions through memory."""
    from numba.cuda.extending import intrinsic  # the simulator has no compiler

    from pkfilter.gpu.instructions import compile_piece

    run_piece = compile_piece(compiled, kinds, partial(cuda.jit, device=True, forceinline=True), intrinsic)
    return cuda.jit(signature_of(kinds), launch_bounds=BLOCK, lto=False)(entry_of(run_piece))
