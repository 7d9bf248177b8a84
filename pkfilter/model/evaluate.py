"""Expressions as NumPy values, for tables and checks. The filters use compiled code instead."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pkfilter.model.expression import OPERATIONS, Expr, loop_parts, walk

Lookup = Callable[[Expr], Any]


def evaluate(expr: Expr, lookup: Lookup) -> Any:
    """The value of `expr`, where `lookup(leaf)` gives each leaf's number or array by its `op` and `name`."""
    return evaluate_all([expr], lookup)[0]


def evaluate_all(roots: Sequence[Expr], lookup: Lookup) -> list[Any]:
    values: dict[Expr, Any] = {}
    with np.errstate(all="ignore"):
        for expr in walk(roots, lambda e: e.op == "loop"):
            if expr.op == "constant":
                values[expr] = np.float64(expr.value)
            elif expr.op == "loop":
                values[expr] = _run_loop(expr, lookup)
            elif expr.op == "result":
                values[expr] = values[expr.args[0]][expr.value[0]]
            elif expr.args:
                values[expr] = OPERATIONS[expr.op](*(values[arg] for arg in expr.args))
            else:
                values[expr] = lookup(expr)
    return [values[root] for root in roots]


def _run_loop(whole: Expr, lookup: Lookup) -> list[Any]:
    carried, initial, updates, condition = loop_parts(whole)
    current = dict(zip(carried, evaluate_all(initial, lookup), strict=True))

    def inner(leaf: Expr) -> Any:
        return current[leaf] if leaf in current else lookup(leaf)

    while np.any(active := evaluate(condition, inner) != 0):
        for leaf, value in zip(carried, evaluate_all(updates, inner), strict=True):
            current[leaf] = np.where(active, value, current[leaf])
    return list(current.values())
