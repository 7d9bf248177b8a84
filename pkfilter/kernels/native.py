"""The few primitives through which Numba kernels reach compiled programs and vector maths."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.extending import intrinsic, register_jitable

from pkfilter.kernels import maths
from pkfilter.kernels.lowering import DOUBLE, INTEGER, SIGNATURE, Emitter, expand
from pkfilter.model.expression import Expr, leaf

Function = TypeVar("Function", bound=Callable[..., Any])

OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}


def kernel(function: Function) -> Function:
    """Makes a Python function callable from Numba code. It allocates nothing, so that it compiles for CUDA too."""
    return cast(Function, register_jitable(**OPTIONS)(function))


def part(function: Function) -> Function:
    """A kernel that is compiled within its one caller, since each level of calls compiles all below it again."""
    return cast(Function, numba.njit(**OPTIONS, inline="always")(function))


def scalar_function(formula: Callable[[Expr], Expr], define: Any = intrinsic) -> Any:
    """`formula` as inline instructions, which leave a Numba loop free to vectorise."""

    def typer(typing_context: Any, x: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return Emitter(builder, 1, lambda _: args[0]).number(expand([formula(leaf("row", 0))])[0])

        return types.float64(types.float64), emit

    return define(typer)


exp = scalar_function(maths.exp)
log = scalar_function(maths.log)
normal_quantile = scalar_function(maths.normal_quantile)


def _call_program(typing_context: Any, address: Any, lanes: Any, count: Any, inputs: Any) -> Any:
    """Runs the compiled program at `address` on the first `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows, shared = (context.make_array(signature.args[i])(context, builder, args[i]) for i in (1, 3))
        stride = builder.sdiv(builder.extract_value(rows.strides, 0), INTEGER(8))
        data = [builder.bitcast(array.data, DOUBLE.as_pointer()) for array in (rows, shared)]
        builder.call(builder.inttoptr(args[0], SIGNATURE.as_pointer()), [data[0], stride, args[2], data[1]])

    return types.void(types.int64, lanes, types.int64, inputs), emit


call_program: Any = intrinsic(_call_program)
