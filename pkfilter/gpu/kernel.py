"""The CUDA kernel of a model."""

import hashlib
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numba.cuda
from numba import types

from pkfilter.filters.entry import with_disk_cache
from pkfilter.gpu.binding import rebind
from pkfilter.gpu.packing import BLOCK, Kinds
from pkfilter.kernels.compiler import Compiled, structure_key

# Small launches are meant: those of many streams fill the card together.
warnings.filterwarnings("ignore", r".*Grid size \d+ will likely result in GPU under-utilization")

cuda: Any = numba.cuda  # Numba's type hints describe its own, older CUDA target
run_piece: Any = None  # see `entry_of`


def run_pieces(first: int, last: int, resident: Any, exchange: Any, scratch: Any, per_warp: int, places: Any) -> None:
    thread = cuda.grid(1)
    if first + thread < last:
        run_piece(thread, first + thread, resident, exchange, scratch, per_warp, places)


def entry_of(run_piece: Any) -> Any:
    """`run_pieces` around a target's `run_piece`. A closure would do, but Numba cannot cache one that holds this."""
    return rebind(run_pieces, {"run_piece": run_piece}, lambda function: function)


def signature_of(kinds: Sequence[Kinds]) -> tuple[Any, ...]:
    memory, join = types.uint8[::1], types.BaseTuple.from_types
    places = join([join([types.UniTuple(types.int64, 1 + ndim) for _, ndim in group]) for group in kinds])
    return types.int64, types.int64, memory, memory, memory, types.int64, places


def compile_kernel(compiled: Compiled, kinds: Sequence[Kinds]) -> Any:
    """Everything is inlined: a call would pass a few hundred words of array descriptions through memory."""
    from numba.cuda.extending import intrinsic  # the simulator has no compiler

    from pkfilter.gpu.instructions import compile_piece

    run_piece = compile_piece(compiled, kinds, partial(cuda.jit, device=True, forceinline=True), intrinsic)
    define = partial(cuda.jit, signature_of(kinds), launch_bounds=BLOCK, lto=False)
    name = hashlib.sha256(structure_key(compiled.spec, compiled.variant).encode()).hexdigest()[:32]
    return with_disk_cache(f"cuda/{name}", lambda cache: define(cache=cache)(entry_of(run_piece)))
