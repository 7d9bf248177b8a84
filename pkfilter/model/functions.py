"""The functions that expressions may use. Given plain numbers, they give a constant expression."""

from pkfilter.model.expression import Expr, Term, apply, rewrite


def exp(x: Term) -> Expr:
    return apply("exp", x)


def log(x: Term) -> Expr:
    """The natural logarithm."""
    return apply("log", x)


def expm1(x: Term) -> Expr:
    return apply("expm1", x)


def log1p(x: Term) -> Expr:
    return apply("log1p", x)


def sqrt(x: Term) -> Expr:
    return apply("sqrt", x)


def sin(x: Term) -> Expr:
    return apply("sin", x)


def cos(x: Term) -> Expr:
    return apply("cos", x)


def abs(x: Term) -> Expr:
    return apply("abs", x)


def floor(x: Term) -> Expr:
    return apply("floor", x)


def lgamma(x: Term) -> Expr:
    """The logarithm of the gamma function, for x > 0."""
    return apply("lgamma", x)


def log_ndtr(x: Term) -> Expr:
    """The logarithm of the standard normal distribution function."""
    return apply("log_ndtr", x)


def expit(x: Term) -> Expr:
    """1 / (1 + exp(−x)), which maps the real line to (0, 1)."""
    return 1 / (1 + exp(-x))


def logit(p: Term) -> Expr:
    """log(p / (1 − p)), the inverse of `expit`."""
    return log(p) - log1p(-p)


def minimum(a: Term, b: Term) -> Expr:
    return apply("min", a, b)


def maximum(a: Term, b: Term) -> Expr:
    return apply("max", a, b)


def where(condition: Term, a: Term, b: Term) -> Expr:
    """`a` where the condition holds (is not zero), and `b` elsewhere."""
    return apply("where", condition, a, b)


def truncate_roots(expr: Expr) -> Expr:
    """The rule at zero: a root or fractional power of a negative function of the states is that of zero."""

    def rule(part: Expr) -> Expr:
        whole_power = part.op == "pow" and part.args[1].op == "constant" and part.args[1].value.is_integer()
        if part.op in ("sqrt", "pow") and not whole_power and part.args[0].uses("state"):
            return apply(part.op, maximum(part.args[0], 0), *part.args[1:])
        return part

    return rewrite([expr], rule)[0]
