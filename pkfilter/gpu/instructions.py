"""The primitives of a thread as LLVM instructions. Nothing here is particular to CUDA, so a CPU can check them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from pkfilter.gpu.binding import rebind
from pkfilter.gpu.packing import WARP, Kinds
from pkfilter.gpu.thread import openers, run_piece
from pkfilter.kernels.compiler import Compiled
from pkfilter.kernels.layout import FLOW, MOVE
from pkfilter.kernels.lowering import DOUBLE, INTEGER, SIGNATURE, Program, emit_program
from pkfilter.kernels.native import scalar_functions


def compile_piece(compiled: Compiled, kinds: Sequence[Kinds], jit: Callable[[Any], Any], intrinsic: Any) -> Any:
    """`run_piece` for one model, on the Numba target that `jit` and `intrinsic` belong to."""
    run_program = intrinsic(_program_runner(compiled))
    replacements = {
        "run": jit(lambda m, program: run_program(program, m.lanes, m.at.count, m.inputs)),
        "private_copy": intrinsic(_copier(compiled.layout._asdict())),
        "min": intrinsic(_extreme(operator.lt)),
        "max": intrinsic(_extreme(operator.gt)),
        **scalar_functions(intrinsic),
        **openers(kinds, lambda own, spacing: intrinsic(_opener(own, spacing))),
    }
    return rebind(run_piece, replacements, jit)


def _extreme(beats: Any) -> Any:
    """Python's min or max, which pass on a NaN in their first argument. CUDA's own drop it."""

    def extreme(typing_context: Any, *values: Any) -> Any:
        kind = typing_context.unify_types(*map(types.unliteral, values))

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, args[0]), signature.args[0], strict=True)
            best, *rest = (context.cast(builder, value, own, kind) for value, own in given)
            compare = context.get_function(beats, types.boolean(kind, kind))
            for value in rest:
                best = builder.select(compare(builder, (value, best)), value, best)
            return best

        return kind(types.StarArgTuple.from_types(values)), emit

    return extreme


def _program_runner(compiled: Compiled) -> Any:
    """A card cannot call an address, so the programs are cases of a switch, which folds for a constant number."""

    def define(module: Any, number: int, program: Program) -> Any:
        function = ir.Function(module, SIGNATURE, module.get_unique_name(f"program_{number}"))
        function.linkage = "internal"
        lanes, stride, count, inputs = function.args
        builder = ir.IRBuilder(function.append_basic_block())

        def row(index: int, lane: Any) -> Any:
            return builder.gep(
                lanes, [builder.add(builder.mul(stride, INTEGER(index)), builder.mul(lane, INTEGER(WARP)))]
            )

        emit_program(builder, program, 1, count, row, lambda index: builder.gep(inputs, [INTEGER(index * WARP)]))
        builder.ret_void()
        return function

    def run_program(typing_context: Any, number: Any, lanes: Any, count: Any, inputs: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            from pkfilter.kernels.programs import build  # SymPy is slow to import, and a warm cache does without it

            table = build(compiled.spec, compiled.variant).table
            rows, shared = (context.make_array(signature.args[i])(context, builder, args[i]) for i in (1, 3))
            stride = builder.ashr(builder.extract_value(rows.strides, 0), INTEGER(3))
            data = [builder.bitcast(array.data, DOUBLE.as_pointer()) for array in (rows, shared)]
            functions = {
                i: define(builder.module, i, program) for i, program in enumerate(table) if program is not None
            }
            functions.setdefault(MOVE, functions[FLOW])
            after = builder.append_basic_block()
            switch = builder.switch(args[0], after)
            for i, function in functions.items():
                case = builder.append_basic_block()
                switch.add_case(INTEGER(i), case)
                builder.position_at_end(case)
                builder.call(function, [data[0], stride, args[2], data[1]])
                builder.branch(after)
            builder.position_at_end(after)

        return types.void(types.int64, lanes, types.int64, inputs), emit

    return run_program


def _array(context: Any, builder: Any, kind: Any, address: Any, shape: list[Any], spacing: int) -> Any:
    array = context.make_array(kind)(context, builder)
    itemsize = context.get_abi_sizeof(context.get_data_type(kind.dtype))
    strides = [INTEGER(itemsize * spacing)]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    data = builder.bitcast(address, array.data.type)
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=INTEGER(itemsize), meminfo=None)
    return array._getvalue()


def _element(dtype: np.dtype[Any]) -> Any:
    """Numba reads a record a byte at a time unless its dtype says that it is aligned."""
    aligned = np.dtype(dtype.descr, align=True) if dtype.names else dtype
    assert aligned == dtype, "the fields of a record must lie on multiples of their sizes"
    return numba.from_dtype(aligned)


def _opener(kinds: Kinds, spacing: int) -> Any:
    """`packing.view` of each array in a group."""
    arrays = [types.Array(_element(dtype), ndim, "C" if spacing == 1 else "A") for dtype, ndim in kinds]

    def open_group(typing_context: Any, memory: Any, start: Any, thread: Any, places: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            data, opened = context.make_array(memory)(context, builder, args[0]).data, []
            for kind, (dtype, _), place in zip(arrays, kinds, cgutils.unpack_tuple(builder, args[3]), strict=True):
                first, *shape = cgutils.unpack_tuple(builder, place)
                offset = builder.add(builder.add(first, args[1]), builder.mul(args[2], INTEGER(dtype.itemsize)))
                opened.append(_array(context, builder, kind, builder.gep(data, [offset]), shape, spacing))
            return context.make_tuple(builder, signature.return_type, opened)

        return types.BaseTuple.from_types(arrays)(memory, types.int64, types.int64, places), emit

    return open_group


def _copier(layout: dict[str, int]) -> Any:
    """A cursor gets the model's layout as constants, so the compiler drops the branches that the model never takes."""

    def private_copy(typing_context: Any, records: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            record, data = records.dtype, context.make_array(records)(context, builder, args[0]).data
            source = builder.bitcast(builder.gep(data, [args[1]]), INTEGER.as_pointer())
            copy = cgutils.alloca_once(builder, ir.ArrayType(INTEGER, record.size // 8))
            is_cursor = layout.keys() <= record.fields.keys()
            known = {record.offset(name) // 8: value for name, value in layout.items()} if is_cursor else {}
            for word in range(record.size // 8):
                value = INTEGER(known[word]) if word in known else builder.load(builder.gep(source, [INTEGER(word)]))
                builder.store(value, builder.gep(copy, [INTEGER(0), INTEGER(word)]))
            return _array(context, builder, records, copy, [INTEGER(1)], 1)

        return records(records, types.int64), emit

    return private_copy
