"""The doses of a planned study."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import pandas as pd

from pkfilter.data.limits import MAX_ADDL
from pkfilter.data.names import find
from pkfilter.errors import DataError, OptionError
from pkfilter.model.evaluate import evaluate
from pkfilter.model.expression import Expr


def finite(value: Any, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise OptionError(f"{what} must be a finite number, not {value!r}.")
    return float(value)


def counted(value: Any, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise OptionError(f"{what} must be a whole number from {least}, not {value!r}.")
    return int(value)


@dataclass(frozen=True, eq=False)
class Dose:
    """One dose, or `count` of them `every` so many time units.

    Args:
        amount: A number, or an expression of covariates such as `5 * m.covariate("WT")`.
        time: The time of the first dose.
        state: The state that receives it, or its name or number. By default, the model's dosing state.
        duration: The length of an infusion.
        every: The time between doses.
        count: The number of doses from `time` on.
        steady_state: True where this dose has been given `every` so often for ever, in place of any earlier dose;
            "add" where that series comes on top of the earlier doses.
        rate: An infusion's rate, in place of `duration`; -1 and -2 take the model's rate and duration.
    """

    amount: float | Expr
    time: float = 0
    state: Expr | str | int | None = None
    duration: float | None = None
    every: float | None = None
    count: int = 1
    steady_state: bool | Literal["add"] = False
    rate: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.amount, Expr):
            if any(symbol.op != "covariate" for symbol in self.amount.leaves):
                raise OptionError(
                    f"A dose's amount may use covariates only, but it is {self.amount!r}. "
                    "Put parameters and effects in m.dosing(state, bioavailability=...)."
                )
        elif finite(self.amount, "A dose's amount") < 0:
            raise OptionError(f"A dose's amount cannot be negative, but it is {self.amount}.")
        finite(self.time, "A dose's time")
        for name in ("duration", "every", "rate"):
            value = getattr(self, name)
            is_code = name == "rate" and value in (-1, -2)
            if value is not None and finite(value, f"A dose's {name}=") <= 0 and not is_code:
                raise OptionError(f"A dose's {name}= must be positive, not {value}.")
        if self.rate is not None and self.duration is not None:
            raise OptionError("Give an infusion its duration= or its rate=, not both.")
        if counted(self.count, "A dose's count=") > MAX_ADDL + 1:
            raise OptionError(f"A dose can repeat at most {MAX_ADDL:,} times. Use steady_state=True for a long series.")
        if self.steady_state not in (True, False, "add"):
            raise OptionError(f"steady_state= is True, False or 'add', not {self.steady_state!r}.")
        repeats = self.count > 1 or bool(self.steady_state)
        if repeats and self.every is None:
            raise OptionError("A repeated or steady-state dose needs every=, the time between doses.")
        if self.every is not None and not repeats:
            raise OptionError("every= needs count=, the number of doses, or steady_state=True.")
        self.compartment  # noqa: B018 (it checks the state)

    @property
    def compartment(self) -> str | None:
        """The state, as CMT spells it."""
        if self.state is None or isinstance(self.state, str):
            return self.state
        if isinstance(self.state, Expr) and self.state.op == "state":
            return self.state.name
        return str(counted(self.state, "A dose's state=, unless it is a state or its name,"))

    def amounts(self, covariates: pd.DataFrame) -> np.ndarray:
        """The amount for each subject, from a frame with a row per subject."""

        def lookup(symbol: Expr) -> np.ndarray:
            name, _, level = symbol.name
            match = find(name, covariates.columns.tolist())
            if match is None:
                raise DataError(f"The dose {self.amount!r} needs {name}. Give it in the design's covariates=.")
            column = covariates[match]
            if level is not None:
                return np.where(column.isna(), np.nan, column.astype(str) == level)
            return pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)

        value = evaluate(self.amount, lookup) if isinstance(self.amount, Expr) else float(self.amount)
        amounts = np.broadcast_to(value, len(covariates))
        bad = np.flatnonzero(~(np.isfinite(amounts) & (amounts >= 0)))
        if len(bad):
            raise DataError(
                f"The dose {self.amount!r} is {amounts[bad[0]]:g} for subject {bad[0] + 1} of its arm. "
                "It must be a number from 0; check that subject's covariates."
            )
        return amounts

    def __repr__(self) -> str:
        given = [f"{name}={value!r}" for name, value in vars(self).items() if name != "amount" and _is_set(name, value)]
        return f"Dose({', '.join([repr(self.amount), *given])})"


def _is_set(name: str, value: Any) -> bool:
    return isinstance(value, Expr) or value != getattr(Dose, name)
