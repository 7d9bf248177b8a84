"""Rebuilds the CPU's kernel functions for another target. Their code is shared, and only their globals differ."""

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any


def rebind(root: Callable[..., Any], replacements: Mapping[str, Any], jit: Callable[[Any], Any]) -> Any:
    """`jit` of `root` and of every function that it reaches, with `replacements` for the global names in it."""
    rebuilt: dict[FunctionType, Any] = {}

    def visit(value: Any) -> Any:
        function = getattr(value, "py_func", value)
        if not isinstance(function, FunctionType) or not function.__module__.startswith("pkfilter."):
            return value
        if function not in rebuilt:
            names = {"__name__": function.__module__}
            for name in function.__code__.co_names:
                if name in replacements:
                    names[name] = replacements[name]
                elif name in function.__globals__:
                    names[name] = visit(function.__globals__[name])
            rebuilt[function] = jit(FunctionType(function.__code__, names, None, function.__defaults__))
        return rebuilt[function]

    return visit(root)
