"""Kernels: Python functions that Numba code can call, and that are optimised once, as part of their last caller.

Numba would optimise each function and make machine code for it, together with everything that it calls, at every
level of calls. That takes longer than all the rest of the compilation.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from numba import types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.cpu_options import FastMathOptions
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, type_callable

Function = TypeVar("Function", bound=Callable[..., Any])

OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}


class _Unfinished(JITCodeLibrary):
    """The instructions of one function, which wait to be linked."""

    def __init__(self, name: str, attributes: tuple[str, ...]) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self._attributes = attributes

    def add_ir_module(self, module: Any) -> None:
        for attribute in self._attributes:
            module.functions[0].attributes.add(attribute)
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _finalize_final_module(self) -> None:
        self._finalized = True


def vectorised(function: Function) -> Function:
    """A kernel with loops over lanes. Those of other kernels are too short to be worth vectorising or unrolling."""
    return kernel(function, ("noinline",))


def kernel(function: Function, attributes: tuple[str, ...] = ("noinline", "optsize")) -> Function:
    """`function`, now callable from Numba code too. It allocates nothing, so that it compiles for CUDA as well.

    If it has loops, it takes LLVM's `attributes`. Otherwise it is inlined, so its callers' loops can vectorise.
    """

    @functools.cache
    def compiled(*kinds: Any) -> Any:
        flags: Any = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
        flags.error_model, flags.fastmath = OPTIONS["error_model"], FastMathOptions(OPTIONS["fastmath"])
        has_loops = "range" in function.__code__.co_names
        library = _Unfinished(function.__name__, attributes if has_loops else ("alwaysinline",))
        contexts = cpu_target.typing_context, cpu_target.target_context
        return compiler.compile_extra(*contexts, function, kinds, None, flags, {}, library)

    @functools.wraps(function)
    def typer(*kinds: Any) -> Any:
        return compiled(*map(types.unliteral, kinds)).signature

    def call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        callee = compiled(*signature.args)
        context.add_linking_libs([callee.library])
        return context.call_internal(builder, callee.fndesc, signature, args)

    type_callable(function)(lambda context: typer)
    lower_builtin(function, types.VarArg(types.Any))(call)
    return function
