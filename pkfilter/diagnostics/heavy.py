"""Which quantities have no mean, because they inherit the tail of a Student-t effect."""

import math

import numpy as np

from pkfilter.model.evaluate import evaluate
from pkfilter.model.expression import Expr, leaf
from pkfilter.model.spec import Block, Spec


def degrees(spec: Spec, block: Block) -> float:
    """Infinite for the normal law."""
    return math.inf if block.df is None else float(evaluate(block.df, lambda symbol: spec.parameter(symbol.name).value))


def law_name(spec: Spec, block: Block) -> str:
    df = degrees(spec, block)
    return "normal" if df == math.inf else f"Student-t, df = {df:.3g}"


def heavy_effects(spec: Spec) -> list[str]:
    """The effects with a Student-t law and a positive omega."""
    blocks = [block for block in spec.blocks if degrees(spec, block) < math.inf]
    return [name for b in blocks for name, omega in zip(b.names, b.omegas, strict=True) if spec.parameter(omega).value]


def exponentiated(spec: Spec, effects: list[str]) -> list[str]:
    """The individual parameters that grow faster than any power of one of `effects`. A logistic function does not."""

    def explodes(expr: Expr, effect: str) -> bool:
        def lookup(symbol: Expr) -> object:
            if symbol is leaf("effect", effect):
                return np.array([[-100.0, 100.0], [-200.0, 200.0]])[..., None]
            if symbol.op == "subgroup":
                return np.array([0.0, 1.0])
            return spec.parameter(symbol.name).value if symbol.op == "parameter" else float(symbol.op != "effect")

        near, far = np.abs(np.broadcast_to(evaluate(expr, lookup), (2, 2, 2)))
        return bool(((far > 1e3 * near) | (far == np.inf)).any())

    return [name for name, expr in spec.individuals if any(explodes(expr, effect) for effect in effects)]


def tail_remarks(spec: Spec) -> tuple[str, ...]:
    """The law of every effect, and the parameters whose mean is infinite under it."""
    laws: dict[str, list[str]] = {}
    for block in spec.blocks:
        laws.setdefault(law_name(spec, block), []).extend(block.names)
    remarks = [f"{', '.join(names)}: {law}." for law, names in laws.items()]
    if infinite := exponentiated(spec, heavy_effects(spec)):
        remarks.append(f"The population mean of {', '.join(infinite)} is infinite. Use the median and quantiles.")
    return tuple(remarks)
