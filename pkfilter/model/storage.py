"""A model as plain lists, numbers and text, fit for JSON. Expressions are a tree, and nothing is evaluated.

Saved fits hold this form, so a key or an operation that it has once had must stay readable.
"""

import math
from typing import Any

from pkfilter.errors import ModelError
from pkfilter.model.expression import OPERATIONS, Column, Expr, as_expr, leaf, node, walk
from pkfilter.model.laws import LAWS, Law
from pkfilter.model.spec import Block, Endpoint, Parameter, Spec, State

_LEAVES = ("parameter", "effect", "subgroup", "state", "time", "observed")


def plain_number(value: float) -> float | str:
    """JSON has no infinity and no NaN, so those become text that `float` reads back."""
    return float(value) if math.isfinite(value) else repr(float(value))


def to_plain(spec: Spec) -> dict[str, Any]:
    """`nodes` lists the expression nodes, arguments first; the other entries refer to them by position."""
    positions: dict[Expr, int] = {}
    nodes: list[dict[str, Any]] = []

    def describe(expr: Expr) -> dict[str, Any]:
        if expr.args:
            return {"args": [positions[arg] for arg in expr.args]}
        if expr.op == "covariate":
            return {"column": expr.name.column, "carry": expr.name.carry, "level": expr.name.level}
        return {"value": plain_number(expr.value)} if expr.op == "constant" else {"name": expr.name}

    def put(value: Expr | Law | None) -> Any:
        if value is None:
            return None
        if isinstance(value, Law):
            return {"law": type(value).__name__, "arguments": [put(a) for a in value.arguments]}
        for expr in walk([value], positions.__contains__):
            if expr not in positions:
                positions[expr] = len(nodes)
                nodes.append({"op": expr.op, **describe(expr)})
        return positions[value]

    def parameter(p: Parameter) -> dict[str, Any]:
        numbers = {key: plain_number(getattr(p, key)) for key in ("value", "lower", "upper")}
        return {"name": p.name, **numbers, "fixed": bool(p.fixed), "role": p.role}

    def block(b: Block) -> dict[str, Any]:
        links = [{"first": i, "second": j, "parameter": name} for i, j, name in b.correlations]
        return {"names": list(b.names), "omegas": list(b.omegas), "correlations": links, "df": put(b.df), "per": b.per}

    def state(s: State) -> dict[str, Any]:
        return {
            "name": s.name,
            "initial": put(s.initial),
            "drift": put(s.drift),
            "diffusion": [{"motion": motion, "loading": put(loading)} for motion, loading in s.diffusion],
            "dosing": None if s.dosing is None else {key: put(value) for key, value in s.dosing},
        }

    return {
        "nodes": nodes,
        "parameters": [parameter(p) for p in spec.parameters],
        "blocks": [block(b) for b in spec.blocks],
        "mixtures": [list(mixture) for mixture in spec.mixtures],
        "individuals": [{"name": name, "expression": put(expr)} for name, expr in spec.individuals],
        "states": [state(s) for s in spec.states],
        "motions": list(spec.motions),
        "endpoints": [{"name": e.name, "law": put(e.law), "lloq": put(e.lloq)} for e in spec.endpoints],
        "start": spec.start,
    }


def _nodes(entries: list[dict[str, Any]]) -> list[Expr]:
    nodes: list[Expr] = []
    for entry in entries:
        op = entry["op"]
        if op in OPERATIONS:
            nodes.append(node(op, tuple(nodes[i] for i in entry["args"])))
        elif op == "constant":
            nodes.append(as_expr(float(entry["value"])))
        elif op == "covariate":
            nodes.append(leaf(op, Column(column=entry["column"], carry=entry["carry"], level=entry["level"])))
        elif op in _LEAVES:
            nodes.append(leaf(op, entry["name"]))
        else:
            raise ModelError(f"The stored model has the unknown operation {op!r}.")
    return nodes


def from_plain(plain: dict[str, Any]) -> Spec:
    nodes = _nodes(plain["nodes"])

    def get(value: Any) -> Any:
        if isinstance(value, dict):
            return LAWS[value["law"]].of([nodes[i] for i in value["arguments"]])
        return None if value is None else nodes[value]

    def parameter(p: dict[str, Any]) -> Parameter:
        numbers = {key: float(p[key]) for key in ("value", "lower", "upper")}
        return Parameter(name=p["name"], fixed=p["fixed"], role=p["role"], **numbers)

    def block(b: dict[str, Any]) -> Block:
        links = tuple((link["first"], link["second"], link["parameter"]) for link in b["correlations"])
        names, omegas = tuple(b["names"]), tuple(b["omegas"])
        return Block(names=names, omegas=omegas, correlations=links, df=get(b["df"]), per=b["per"])

    def state(s: dict[str, Any]) -> State:
        return State(
            name=s["name"],
            initial=get(s["initial"]),
            drift=get(s["drift"]),
            diffusion=tuple((term["motion"], get(term["loading"])) for term in s["diffusion"]),
            dosing=None if s["dosing"] is None else tuple((key, get(value)) for key, value in s["dosing"].items()),
        )

    return Spec(
        parameters=tuple(map(parameter, plain["parameters"])),
        blocks=tuple(map(block, plain["blocks"])),
        mixtures=tuple(map(tuple, plain["mixtures"])),
        individuals=tuple((entry["name"], get(entry["expression"])) for entry in plain["individuals"]),
        states=tuple(map(state, plain["states"])),
        motions=tuple(plain["motions"]),
        endpoints=tuple(Endpoint(name=e["name"], law=get(e["law"]), lloq=get(e["lloq"])) for e in plain["endpoints"]),
        start=plain["start"],
    )
