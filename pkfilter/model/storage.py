"""A model as plain lists, numbers and text, fit for JSON. Expressions are a tree, and nothing is evaluated."""

from dataclasses import astuple
from typing import Any

from pkfilter.errors import ModelError
from pkfilter.model.expression import OPERATIONS, Column, Expr, as_expr, leaf, node, walk
from pkfilter.model.laws import LAWS, Law
from pkfilter.model.spec import Block, Endpoint, Parameter, Spec, State

_LEAVES = ("parameter", "effect", "subgroup", "state", "time", "observed")


def to_plain(spec: Spec) -> dict[str, Any]:
    """`nodes` lists the expression nodes, arguments first; the other entries refer to them by position."""
    positions: dict[Expr, int] = {}
    nodes: list[list[Any]] = []

    def put(value: Expr | Law | None) -> Any:
        if value is None:
            return None
        if isinstance(value, Law):
            return {"law": type(value).__name__, "arguments": [put(a) for a in value.arguments]}
        for expr in walk([value], positions.__contains__):
            if expr not in positions:
                positions[expr] = len(nodes)
                if expr.args:
                    nodes.append([expr.op, *(positions[arg] for arg in expr.args)])
                elif expr.op == "covariate":
                    nodes.append([expr.op, *expr.name])
                else:
                    nodes.append([expr.op, repr(expr.value) if expr.op == "constant" else expr.name])
        return positions[value]

    def pairs(items: Any) -> Any:
        return None if items is None else [[key, put(value)] for key, value in items]

    return {
        "nodes": nodes,
        # Floats are stored as text because JSON has no infinity.
        "parameters": [[repr(x) if isinstance(x, float) else x for x in astuple(p)] for p in spec.parameters],
        "blocks": [[b.names, b.omegas, b.correlations, put(b.df), b.per] for b in spec.blocks],
        "mixtures": spec.mixtures,
        "individuals": pairs(spec.individuals),
        "states": [[s.name, put(s.initial), put(s.drift), pairs(s.diffusion), pairs(s.dosing)] for s in spec.states],
        "motions": spec.motions,
        "endpoints": [[e.name, put(e.law), put(e.lloq)] for e in spec.endpoints],
        "start": spec.start,
    }


def from_plain(plain: dict[str, Any]) -> Spec:
    nodes: list[Expr] = []
    for op, *rest in plain["nodes"]:
        if op in OPERATIONS:
            nodes.append(node(op, tuple(nodes[i] for i in rest)))
        elif op == "constant":
            nodes.append(as_expr(float(rest[0])))
        elif op == "covariate":
            nodes.append(leaf(op, Column(*rest)))
        elif op in _LEAVES:
            nodes.append(leaf(op, rest[0]))
        else:
            raise ModelError(f"The stored model has the unknown operation {op!r}.")

    def get(value: Any) -> Any:
        if isinstance(value, dict):
            return LAWS[value["law"]].of([nodes[i] for i in value["arguments"]])
        return None if value is None else nodes[value]

    def pairs(items: Any) -> Any:
        return None if items is None else tuple((key, nodes[value]) for key, value in items)

    return Spec(
        tuple(
            Parameter(n, float(v), float(lo), float(hi), fixed, role)
            for n, v, lo, hi, fixed, role in plain["parameters"]
        ),
        tuple(Block(tuple(n), tuple(o), tuple(map(tuple, c)), get(df), per) for n, o, c, df, per in plain["blocks"]),
        tuple(map(tuple, plain["mixtures"])),
        pairs(plain["individuals"]),
        tuple(
            State(n, get(x), get(drift), pairs(noise), pairs(doses)) for n, x, drift, noise, doses in plain["states"]
        ),
        tuple(plain["motions"]),
        tuple(Endpoint(name, get(law), get(lloq)) for name, law, lloq in plain["endpoints"]),
        plain["start"],
    )
