"""What an interval is wanted for: a parameter, or a quantity derived from the parameters."""

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.errors import OptionError
from pkfilter.filters.grid import Floats
from pkfilter.model import functions
from pkfilter.model.evaluate import evaluate
from pkfilter.model.expression import Expr, as_expr, leaf, substitute
from pkfilter.model.spec import Spec
from pkfilter.model.values import resolve

_OPERATORS: dict[type, Callable[..., Expr]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS = ("abs", "cos", "exp", "expit", "log", "logit", "maximum", "minimum", "sin", "sqrt")
_LONGEST_FORMULA = 1000


@dataclass(frozen=True, eq=False)
class Quantity:
    """`rule` is an expression of the parameters, or the user's function of their Series."""

    name: str
    rule: Expr | Callable[[pd.Series], float]
    names: list[str]

    @property
    def parameter(self) -> str | None:
        """The parameter that this is, unless it is derived."""
        return self.rule.name if isinstance(self.rule, Expr) and self.rule.op == "parameter" else None

    def __call__(self, values: Floats) -> Floats:
        """[...] from [..., parameter]."""
        if isinstance(self.rule, Expr):
            return np.asarray(evaluate(self.rule, lambda symbol: values[..., self.names.index(symbol.name)]))
        rule, index = self.rule, pd.Index(self.names)
        with np.errstate(all="ignore"):
            return np.apply_along_axis(lambda row: float(rule(pd.Series(row, index, copy=True))), -1, values)


def estimated(spec: Spec) -> list[str]:
    return [parameter.name for parameter in spec.parameters if not parameter.fixed]


def as_quantities(spec: Spec, targets: Any) -> list[Quantity]:
    """None is every estimated parameter, a list is several quantities, and a mapping also names them."""
    if isinstance(targets, Mapping):
        found = [as_quantity(spec, target, str(name)) for name, target in targets.items()]
    else:
        several = estimated(spec) if targets is None else targets if is_several(targets) else [targets]
        found = [as_quantity(spec, target) for target in several]
    names = [quantity.name for quantity in found]
    if not names:
        raise OptionError("There is nothing to work on: name an estimated parameter or a derived quantity.")
    if len(set(names)) < len(names):
        raise OptionError(f"Each quantity needs a name of its own, but they are {names}. Pass a mapping from names.")
    return found


def is_several(targets: Any) -> bool:
    return targets is None or isinstance(targets, Mapping | list | tuple | pd.Index)


def as_quantity(spec: Spec, target: Any, name: str | None = None) -> Quantity:
    """From a parameter's name, a formula as text, an expression, or a function of the parameters' Series."""
    if isinstance(target, str):
        expr = leaf("parameter", target) if target in spec.names else _parse(spec, target)
        quantity = Quantity(name or target, _of_parameters(spec, expr), spec.names)
    elif isinstance(target, Expr):
        expr = _of_parameters(spec, target)
        quantity = Quantity(name or repr(expr), expr, spec.names)
    elif callable(target):
        own = getattr(target, "__name__", "")
        quantity = Quantity(name or (own if own.isidentifier() else "quantity"), target, spec.names)
    else:
        raise OptionError(f"Expected a parameter's name, a formula or a function of the parameters, not {target!r}.")
    try:
        value = float(quantity(resolve(spec)))
    except (KeyError, AttributeError, TypeError, ValueError, ArithmeticError) as error:
        raise OptionError(
            f"{quantity.name} must take the Series of {', '.join(spec.names)} and return a number, "
            f"but it raised {error!r}."
        ) from error
    if not np.isfinite(value) and quantity.parameter is None:
        raise OptionError(f"{quantity.name} is {value} at the estimates.")
    return quantity


def _of_parameters(spec: Spec, expr: Expr) -> Expr:
    """The typical value: effects are zero."""
    plain: dict[Expr, Expr | float] = {}
    for symbol in expr.leaves:
        if symbol.op not in ("parameter", "effect"):
            raise OptionError(f"A derived quantity depends on the parameters alone, but {expr!r} uses {symbol!r}.")
        plain[symbol] = leaf("parameter", spec.parameter(symbol.name).name) if symbol.op == "parameter" else 0
    typical = substitute([expr], plain)[0]
    if all(spec.parameter(symbol.name).fixed for symbol in typical.leaves):
        raise OptionError(f"{expr!r} is fixed in this fit. The estimated parameters are {', '.join(estimated(spec))}.")
    return typical


def _parse(spec: Spec, formula: str) -> Expr:
    """Builds the expression from the syntax tree. Nothing in the text is run."""
    individuals = dict(spec.individuals)
    problem = OptionError(
        f"{formula[:200]!r} is neither a parameter nor a formula of them. A formula has numbers, + - * / **, the "
        f"functions {', '.join(_FUNCTIONS)}, and the parameters {', '.join(spec.names)}."
    )

    def build(node: ast.expr) -> Expr:
        match node:
            case ast.Constant(value=int() | float() as number):
                return as_expr(number)
            case ast.Name(id=name):
                if name in individuals and name not in spec.names:
                    return individuals[name]
                return leaf("parameter", spec.parameter(name).name)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](build(left), build(right))
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](build(operand))
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
                return getattr(functions, name)(*map(build, arguments))
        raise problem

    if len(formula) > _LONGEST_FORMULA:
        raise OptionError(f"A formula can have at most {_LONGEST_FORMULA:,} characters.")
    try:
        return build(ast.parse(formula.strip(), mode="eval").body)
    except (SyntaxError, TypeError, OverflowError, RecursionError) as error:
        raise problem from error
