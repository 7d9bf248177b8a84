"""The expression tree that models, time steps and densities are written in.

Nodes are immutable and interned, so equal subtrees are one object and are computed once. Comparisons give 0 or 1.
Expressions overload `==`: keep them in sets and dictionaries, and compare them with `is`.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from pkfilter.errors import ModelError

Term: TypeAlias = "Expr | float"


def _special(name: str) -> Callable[[Any], Any]:
    def call(x: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(x)

    return call


# What each operation means, on NumPy values. The kernels give the same meaning in machine code.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "pow": np.power,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "lgamma": _special("gammaln"),
    "log_ndtr": _special("log_ndtr"),
    "min": lambda a, b: np.where(b < a, b, a),  # a NaN passes through the first argument
    "max": lambda a, b: np.where(b > a, b, a),
    "lt": lambda a, b: np.less(a, b) * 1.0,
    "le": lambda a, b: np.less_equal(a, b) * 1.0,
    "eq": lambda a, b: np.equal(a, b) * 1.0,
    "ne": lambda a, b: np.not_equal(a, b) * 1.0,
    "and": lambda a, b: np.logical_and(a, b) * 1.0,
    "or": lambda a, b: np.logical_or(a, b) * 1.0,
    "where": lambda condition, a, b: np.where(condition != 0, a, b),
}


class Symbol(NamedTuple):
    """What a leaf stands for. `owner` tells the models apart while they are being built."""

    name: Any
    owner: object = None


class Column(NamedTuple):
    """The name of a covariate leaf. With a `level`, the leaf is 1 where the column holds that text."""

    column: str
    carry: str = "backward"
    level: str | None = None


class Expr:
    """A node: an operation on `args`, a constant, or a leaf whose `op` is its kind ("state", "parameter", ...)."""

    __slots__ = ("__weakref__", "args", "leaves", "op", "value")
    __array_ufunc__ = None  # NumPy numbers defer to the operators below
    op: str
    args: tuple[Expr, ...]
    value: Any
    leaves: frozenset[Expr]

    @property
    def name(self) -> Any:
        return self.value.name

    def uses(self, *kinds: str) -> bool:
        return any(leaf.op in kinds for leaf in self.leaves)

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> bool:
        raise ModelError(
            f"Python's if, and, or, min and max cannot look at the expression {self!r}. "
            "Use pk.where(condition, a, b), & and |, pk.minimum and pk.maximum."
        )

    def __float__(self) -> float:
        raise ModelError(f"{self!r} is an expression, not a number. Use pk.exp, pk.log and the other pk functions.")

    def __repr__(self) -> str:
        from pkfilter.model.text import format_expression

        return format_expression(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return node, (self.op, self.args, self.value)

    def __add__(self, other: Term) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Term) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Term) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Term) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Term) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Term) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Term) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Term) -> Expr:
        return apply("div", other, self)

    def __pow__(self, other: Term) -> Expr:
        return apply("pow", self, other)

    def __rpow__(self, other: Term) -> Expr:
        return apply("pow", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __lt__(self, other: Term) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Term) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Term) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Term) -> Expr:
        return apply("le", other, self)

    def __eq__(self, other: Term | str) -> Expr:  # type: ignore[override]
        if not isinstance(other, str):
            return apply("eq", self, other)
        if self.op != "covariate" or self.name.level is not None:
            raise ModelError(f"Text can be compared with a covariate alone, not with {self!r}.")
        return leaf("covariate", self.name._replace(level=other))

    def __ne__(self, other: Term | str) -> Expr:  # type: ignore[override]
        return ~(self == other) if isinstance(other, str) else apply("ne", self, other)

    def __and__(self, other: Term) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Term) -> Expr:
        return apply("or", self, other)

    def __invert__(self) -> Expr:
        return apply("eq", self, 0)


_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


def node(op: str, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
    """The one node with these parts, with no simplification."""
    key = (op, value.hex() if op == "constant" else value, *map(id, args))
    found = _interned.get(key)
    if found is not None:
        return found
    new = object.__new__(Expr)
    new.op, new.args, new.value = op, args, value
    new.leaves = frozenset() if args or op == "constant" else frozenset([new])
    for arg in args:
        if not arg.leaves <= new.leaves:
            new.leaves = new.leaves | arg.leaves if new.leaves else arg.leaves
    if op == "loop":
        new.leaves -= set(args[: value[0]])
    return _interned.setdefault(key, new)


def leaf(kind: str, name: Any = None, owner: object = None) -> Expr:
    return node(kind, (), Symbol(name, owner))


def as_expr(value: Any) -> Expr:
    if isinstance(value, Expr):
        return value
    if not isinstance(value, numbers.Real | np.bool_):
        raise ModelError(f"Expected a number or an expression of the model, but got {value!r}.")
    return node("constant", (), float(value) + 0.0)


ZERO, ONE = as_expr(0), as_expr(1)
TIME = leaf("time")


def apply(op: str, *terms: Any) -> Expr:
    """`op` on `terms`, with constants folded. Zeros vanish, which keeps sparse matrices sparse."""
    args = tuple(map(as_expr, terms))
    if op in OPERATIONS and all(arg.op == "constant" for arg in args):
        with np.errstate(all="ignore"):
            return as_expr(float(OPERATIONS[op](*(arg.value for arg in args))))
    a, b = args[0], args[-1]
    if (op == "add" and a is ZERO) or (op == "mul" and a is ONE):
        return b
    if (op in ("add", "sub") and b is ZERO) or (op in ("mul", "div", "pow") and b is ONE):
        return a
    if (op in ("mul", "div") and a is ZERO) or (op == "mul" and b is ZERO) or (op == "sub" and a is b):
        return ZERO
    if op == "sub" and a is ZERO:
        return -b
    if (op, a.op) in (("neg", "neg"), ("log", "exp")):
        return a.args[0]
    if op == "pow" and b is ZERO:
        return ONE
    if op == "where" and (a.op == "constant" or args[1] is b):
        return b if a is ZERO else args[1]
    return node(op, args)


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """Every node under `roots`, once, arguments first. Nodes for which `stop` holds are listed but not opened."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, opened = stack.pop()
        if opened:
            order.append(expr)
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            if not stop(expr):
                stack.extend((arg, False) for arg in reversed(expr.args))
    return order


def rebuild(expr: Expr, args: Sequence[Expr]) -> Expr:
    """The same operation on other arguments."""
    if not args:
        return expr
    return apply(expr.op, *args) if expr.value is None else node(expr.op, tuple(args), expr.value)


def rewrite(roots: Sequence[Expr], rule: Callable[[Expr], Expr]) -> list[Expr]:
    """Apply `rule` to every node, from the leaves up."""
    new: dict[Expr, Expr] = {}
    for expr in walk(roots):
        new[expr] = rule(rebuild(expr, [new[arg] for arg in expr.args]))
    return [new[root] for root in roots]


def substitute(roots: Sequence[Expr], replacements: Mapping[Expr, Term]) -> list[Expr]:
    new = {old: as_expr(value) for old, value in replacements.items()}
    for expr in walk(roots, new.__contains__):
        if expr not in new:
            new[expr] = rebuild(expr, [new[arg] for arg in expr.args])
    return [new[root] for root in roots]


def largest_parts(roots: Iterable[Expr], wanted: Callable[[Expr], bool]) -> list[Expr]:
    """The largest subtrees for which `wanted` holds, constants aside."""
    return [expr for expr in walk(roots, wanted) if expr.leaves and wanted(expr)]


def loop(
    name: str,
    initial: Sequence[Term],
    active: Callable[[list[Expr]], Expr],
    body: Callable[[list[Expr]], Sequence[Term]],
) -> list[Expr]:
    """The values after `while active(values): values = body(values)`. Nested loops need different names."""
    carried = [leaf("carried", (name, i)) for i in range(len(initial))]
    parts = (*carried, *initial, *body(carried), active(carried))
    whole = node("loop", tuple(map(as_expr, parts)), (len(carried),))
    return [node("result", (whole,), (i,)) for i in range(len(carried))]


def loop_parts(whole: Expr) -> tuple[tuple[Expr, ...], tuple[Expr, ...], tuple[Expr, ...], Expr]:
    """The carried leaves, their initial values, their updates and the condition of a loop node."""
    n = whole.value[0]
    return whole.args[:n], whole.args[n : 2 * n], whole.args[2 * n : 3 * n], whole.args[-1]
