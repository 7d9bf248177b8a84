"""Models as text for people to read. Nothing parses it."""

import math

from pkfilter.model.expression import Expr, walk
from pkfilter.model.spec import Block, Parameter, Spec

_INFIX = {
    "or": (" | ", 1),
    "and": (" & ", 1),
    "lt": (" < ", 0),
    "le": (" <= ", 0),
    "eq": (" == ", 0),
    "ne": (" != ", 0),
    "add": (" + ", 2),
    "sub": (" - ", 2),
    "mul": ("*", 3),
    "div": ("/", 3),
    "pow": ("**", 5),
}
_ATOM = 9
_LONGEST = 2000


def format_expression(root: Expr, names: dict[Expr, str] | None = None) -> str:
    """`root` in Python's notation, with the subtrees in `names` shown by name."""
    known = {expr: name for expr, name in (names or {}).items() if expr.args}
    parts: dict[Expr, tuple[str, int]] = {}

    def inside(expr: Expr, binding: int) -> str:
        text, strength = parts[expr]
        return text if strength >= binding else f"({text})"

    for expr in walk([root], known.__contains__):
        if expr in known:
            text, strength = known[expr], _ATOM
        elif expr.op == "constant":
            text, strength = f"{expr.value:.6g}", _ATOM if expr.value >= 0 else 4
        elif expr.op == "covariate":
            column, _, level = expr.name
            text, strength = (column, _ATOM) if level is None else (f"{column} == {level!r}", 0)
        elif not expr.args:
            text, strength = {"time": "t", "observed": "y"}.get(expr.op, str(expr.name)), _ATOM
        elif expr.op == "neg":
            text, strength = "-" + inside(expr.args[0], 4), 4
        elif expr.op in _INFIX:
            sign, strength = _INFIX[expr.op]
            left = strength + (expr.op == "pow" or strength == 0)
            text = inside(expr.args[0], left) + sign + inside(expr.args[1], strength + 1)
        else:
            text, strength = f"{expr.op}({', '.join(parts[arg][0] for arg in expr.args)})", _ATOM
        parts[expr] = (text if len(text) < _LONGEST else "...", strength)
    return parts[root][0]


def law_of(block: Block) -> str:
    return "normal" if block.df is None else f"Student-t (df = {block.df!r})"


def _parameter(parameter: Parameter) -> str:
    notes = [f"from {parameter.lower:g}"] * (parameter.lower > -math.inf)
    notes += [f"to {parameter.upper:g}"] * (parameter.upper < math.inf)
    note = "fixed" if parameter.fixed else " ".join(notes)
    return f"{parameter.name} = {parameter.value:.6g}" + (f"  ({note})" if note else "")


def describe(spec: Spec) -> str:
    """The model, level by level."""
    names = {expr: f"{name}_i" for name, expr in spec.individuals}

    def show(expr: Expr) -> str:
        return format_expression(expr, names)

    effects = [
        f"{', '.join(b.names)}: {law_of(b)}, sd {', '.join(b.omegas)}"
        + ", correlated" * bool(b.correlations)
        + f", per {b.per}" * bool(b.per)
        for b in spec.blocks
    ]
    effects += [f"subgroups: {', '.join(mixture)}" for mixture in spec.mixtures]
    effects += [f"{name}_i = {expr!r}" for name, expr in spec.individuals]
    inputs = list(dict.fromkeys(f"covariate {column.column}" for column in spec.columns))
    path = []
    for number, state in enumerate(spec.states, 1):
        noise = "".join(f" + ({show(loading)}) dW_{spec.motions[motion]}" for motion, loading in state.diffusion)
        path.append(f"{number}. d {state.name} = ({show(state.drift)}) dt{noise}, from {state.initial!r}")
        if state.dosing is not None:
            inputs.append(f"doses into {state.name}" + "".join(f", {k} {show(v)}" for k, v in state.dosing))
    observations = []
    for endpoint in spec.endpoints:
        law = endpoint.law
        arguments = ", ".join(f"{label}={show(a)}" for label, a in zip(law.labels, law.arguments, strict=False))
        limit = "" if endpoint.lloq is None else f", lloq {endpoint.lloq!r}"
        observations.append(f"{endpoint.name} ~ {type(law).__name__}({arguments}){limit}")
    sections = {
        "Population parameters": [_parameter(parameter) for parameter in spec.parameters],
        "Random effects": effects,
        "Known inputs": inputs,
        "Latent path (Itô)": path,
        "Observations": observations,
    }
    return "\n".join(f"{title}\n" + "\n".join(f"  {x}" for x in lines or ["none"]) for title, lines in sections.items())
