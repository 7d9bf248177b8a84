"""Checks on the arguments that the functions of a fit share."""

import math
import numbers
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pkfilter.errors import OptionError
from pkfilter.inference.result import Fit
from pkfilter.kernels.random import resolve_seed


def reseeded(fit: Any, seed: int | None) -> Fit:
    """The fit, set to draw from `seed`, or from its own if that is None."""
    if not isinstance(fit, Fit):
        raise OptionError(f"Expected a fit, as pk.fit returns it, but got {type(fit).__name__}.")
    return fit if seed is None else replace(fit, options=replace(fit.options, seed=resolve_seed(seed)))


def between(value: Any, what: str, low: float, high: float = math.inf) -> float:
    if not (isinstance(value, numbers.Real) and low < float(value) < high):
        limits = f"above {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise OptionError(f"{what} must be a number {limits}, not {value!r}.")
    return float(value)


def one_of(value: Any, what: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{what} is one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value
