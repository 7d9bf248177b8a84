"""Parameter values: overrides, and the checks that make them a valid model."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pkfilter.errors import ModelError
from pkfilter.model.evaluate import evaluate
from pkfilter.model.spec import Block, Parameter, Spec


def number(value: Any, what: str) -> float:
    value = value.value if getattr(value, "op", None) == "constant" else value
    if not isinstance(value, numbers.Real) or math.isnan(value):
        raise ModelError(f"{what} must be a number, but it is {value!r}.")
    return float(value)


def resolve(spec: Spec, params: Mapping[str, float] | None = None) -> NDArray[np.float64]:
    """The model's values in the order of `spec.names`, with `params` in place of some, checked.

    Shares that `params` leaves out are scaled to what remains of their mixture.
    """
    if params is not None and not hasattr(params, "items"):
        raise ModelError(f"Parameter values are given as a mapping from names, not as {type(params).__name__}.")
    given = {} if params is None else {spec.parameter(k).name: number(v, repr(k)) for k, v in params.items()}
    values = {parameter.name: parameter.value for parameter in spec.parameters} | given
    for mixture in spec.mixtures:
        shares = [f"share_{name}" for name in mixture]
        others = [name for name in shares if name not in given]
        if len(others) < len(shares):
            rest, before = max(1 - sum(given.get(name, 0) for name in shares), 0), sum(values[n] for n in others)
            values |= {name: rest * (values[name] / before if before else 1 / len(others)) for name in others}
    check(spec, values)
    return np.array(list(values.values()), dtype=float)


def with_values(
    spec: Spec, params: Mapping[str, float] | None = None, fixed: Mapping[str, float] | None = None
) -> Spec:
    """The model with other start values, and with the parameters in `fixed` held at the values given there."""
    if fixed is not None and not hasattr(fixed, "items"):
        raise ModelError(f"fixed maps names to the values to hold them at, as in {{'sigma': 0}}, but is {fixed!r}.")
    held = {} if fixed is None else dict(fixed.items())
    if params is None and not held:
        return spec
    start = resolve(spec, params)
    spec = replace(
        spec, parameters=tuple(replace(p, value=float(v)) for p, v in zip(spec.parameters, start, strict=True))
    )
    values = resolve(spec, held)
    pairs = zip(spec.parameters, values, strict=True)
    return replace(
        spec, parameters=tuple(replace(p, value=float(v), fixed=p.fixed or p.name in held) for p, v in pairs)
    )


def check_range(parameter: Parameter, value: float) -> None:
    strict = parameter.role == "positive" or (parameter.role == "df" and parameter.lower == 2)
    if value < parameter.lower or (strict and value == parameter.lower):
        raise ModelError(
            f"{parameter.name} is {value:g}, but must be {'above' if strict else 'at least'} {parameter.lower:g}."
        )
    if value > parameter.upper:
        raise ModelError(f"{parameter.name} is {value:g}, but must be at most {parameter.upper:g}.")
    if math.isinf(value) and parameter.role != "df":
        raise ModelError(f"{parameter.name} must be finite.")


def correlation_matrix(block: Block, values: Mapping[str, float]) -> NDArray[np.float64]:
    matrix = np.eye(len(block.names))
    for i, j, name in block.correlations:
        matrix[i, j] = matrix[j, i] = values[name]
    return matrix


def check(spec: Spec, values: Mapping[str, float]) -> None:
    for parameter in spec.parameters:
        check_range(parameter, values[parameter.name])
    for mixture in spec.mixtures:
        total = sum(values[f"share_{name}"] for name in mixture)
        if abs(total - 1) > 1e-6:
            raise ModelError(f"The shares of {', '.join(mixture)} add up to {total:g}, not 1.")
    for block in spec.blocks:
        if block.correlations and np.linalg.eigvalsh(correlation_matrix(block, values))[0] <= 0:
            raise ModelError(f"The correlations of {', '.join(block.names)} are not a positive definite matrix.")
    for df in spec.degrees_of_freedom:
        if not (value := evaluate(df, lambda symbol: values[symbol.name])) > 2:
            raise ModelError(f"df = {df!r} must be above 2 for the variance to exist, but it is {value:g}.")
