"""Derivatives and cancellation, by SymPy.

Whatever does not depend on the variables goes in as an anonymous symbol and comes back as the same subtree, so SymPy
sees small formulas and none of the user's names.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import sympy

from pkfilter.model.expression import ZERO, Expr, apply, as_expr, walk


class _Where(sympy.Function):
    def _eval_derivative(self, variable: Any) -> Any:
        condition, a, b = self.args
        return _Where(condition, a.diff(variable), b.diff(variable))


_SMOOTH: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "pow": operator.pow,
    "sqrt": sympy.sqrt,
    "exp": sympy.exp,
    "expm1": lambda x: sympy.exp(x) - 1,
    "log": sympy.log,
    "log1p": lambda x: sympy.log(1 + x),
    "sin": sympy.sin,
    "cos": sympy.cos,
}
_BRANCHING = ("where", "min", "max", "abs")
_NAMED = {sympy.exp: "exp", sympy.log: "log", sympy.sin: "sin", sympy.cos: "cos", sympy.Abs: "abs", _Where: "where"}


class Algebra:
    """Translates between expressions and SymPy formulas in `variables`."""

    def __init__(self, variables: Sequence[Expr], positive: bool = False) -> None:
        self._variables = set(variables)
        self._assumptions = {"positive": True} if positive else {}
        self._symbols: dict[Expr, Any] = {}
        self._meanings: dict[Any, Expr] = {}

    def derivative(self, expr: Expr, variable: Expr) -> Expr:
        if variable not in expr.leaves:
            return ZERO
        return self._back(sympy.powsimp(self._formula(expr).diff(self._symbol(variable)), combine="exp"))

    def tidy(self, expr: Expr) -> Expr:
        """`expr` in the form that its derivatives have, so that they share subtrees with it."""
        return self._back(self._formula(expr))

    def ratio(self, top: Expr, bottom: Expr) -> Expr:
        """top / bottom, with common factors cancelled."""
        return self._back(sympy.factor_terms(self._formula(top)) / sympy.factor_terms(self._formula(bottom)))

    def _is_opaque(self, expr: Expr) -> bool:
        return not expr.leaves & self._variables or not (expr.op in _SMOOTH or expr.op in _BRANCHING)

    def _symbol(self, expr: Expr) -> Any:
        if expr.op == "constant" and abs(expr.value) <= 16 and (2 * expr.value).is_integer():
            return sympy.Rational(expr.value)
        if expr not in self._symbols:
            self._symbols[expr] = sympy.Symbol(f"s{len(self._symbols):04}", **self._assumptions)
            self._meanings[self._symbols[expr]] = expr
        return self._symbols[expr]

    def _formula(self, root: Expr) -> Any:
        formulas: dict[Expr, Any] = {}
        for expr in walk([root], self._is_opaque):
            if self._is_opaque(expr):
                formulas[expr] = self._symbol(expr)
                continue
            args = [formulas[arg] for arg in expr.args]
            first, last = expr.args[0], expr.args[-1]
            if expr.op == "where":
                formulas[expr] = _Where(self._symbol(first), *args[1:])
            elif expr.op == "abs":
                formulas[expr] = _Where(self._symbol(first < 0), -args[0], args[0])
            elif expr.op in ("min", "max"):
                formulas[expr] = _Where(self._symbol(last < first if expr.op == "min" else last > first), *args[::-1])
            else:
                formulas[expr] = _SMOOTH[expr.op](*args)
        return formulas[root]

    def _back(self, formula: Any) -> Expr:
        if formula.is_Symbol:
            return self._meanings[formula]
        if formula.is_number:
            return as_expr(float(formula) if formula.is_real else float("nan"))
        # Fixed factors and terms are gathered first, which makes them one subtree that is computed once per draw.
        args = [self._back(arg) for arg in formula.args]
        if formula.is_Add or formula.is_Mul:
            ordered = sorted(args, key=lambda arg: bool(arg.leaves & self._variables))
            return reduce(operator.add if formula.is_Add else operator.mul, ordered)
        if formula.is_Pow:
            base, power = args
            return (1 / base) ** -power if formula.exp.is_Integer and formula.exp < 0 else base**power
        return apply(_NAMED[formula.func], *args)


def linear_coefficients(expr: Expr, variables: Sequence[Expr]) -> list[Expr] | None:
    """The coefficient of each variable if `expr` is linear in them, and otherwise None."""
    varying = set(variables)
    for part in walk([expr], lambda e: not e.leaves & varying):
        if part.args and part.leaves & varying and part.op not in _SMOOTH and part.op != "where":
            return None
    algebra = Algebra(variables)
    coefficients = [algebra.derivative(expr, variable) for variable in variables]
    return None if any(c.leaves & varying for c in coefficients) else coefficients
