"""The few primitives through which Numba kernels reach compiled programs and vector maths."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import intrinsic

from pkfilter.kernels import maths
from pkfilter.kernels.lowering import SIGNATURE, Emitter, expand
from pkfilter.model.expression import Expr, leaf


def scalar_functions(define: Any) -> dict[str, Any]:
    """`exp` and `log` as inline instructions, which leave a Numba loop free to vectorise."""

    def inline(formula: Callable[[Expr], Expr]) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return Emitter(builder, 1, lambda _: args[0]).number(expand([formula(leaf("row", 0))])[0])

        return define(lambda typing_context, x: (types.float64(types.float64), emit))

    return {"exp": inline(maths.exp), "log": inline(maths.log)}


exp, log = scalar_functions(intrinsic).values()


def _call_program(typing_context: Any, address: Any, lanes: Any, count: Any, inputs: Any) -> Any:
    """Runs the compiled program at `address` on the first `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data, stride = [builder.extract_value(args[i], 0) for i in (1, 3)], builder.extract_value(args[1], [1, 1])
        builder.call(builder.inttoptr(args[0], SIGNATURE.as_pointer()), [data[0], stride, args[2], data[1]])

    return types.void(types.int64, lanes, types.int64, inputs), emit


call_program: Any = intrinsic(_call_program)
