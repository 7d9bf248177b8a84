"""An event table as one model reads it: covariates, dose targets, endpoints and occasions, checked row by row."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pkfilter.data.doses import is_dose
from pkfilter.data.table import EventTable
from pkfilter.errors import DataError
from pkfilter.model.expression import Column, Expr
from pkfilter.model.laws import Law
from pkfilter.model.spec import Spec

Indices = NDArray[np.int64]
MAX_EFFECTS = 400  # for one subject, over all its occasions
_ROWS_SHOWN = 10


@dataclass(frozen=True, eq=False)
class Binding:
    """Arrays with one entry per row of `table`, computed on first use."""

    spec: Spec
    table: EventTable

    def refuse(self, bad: NDArray[np.bool_], problem: str) -> None:
        if bad.any():
            rows = np.flatnonzero(bad)
            more = f" and {len(rows) - _ROWS_SHOWN:,} more" * (len(rows) > _ROWS_SHOWN)
            raise DataError(f"{problem} See {'; '.join(map(self.table.where, rows[:_ROWS_SHOWN]))}{more}.")

    @cached_property
    def subject(self) -> Indices:
        return np.repeat(np.arange(self.table.n_subjects), np.diff(self.table.offsets))

    @cached_property
    def is_dose(self) -> NDArray[np.bool_]:
        return is_dose(self.table.evid)

    @cached_property
    def dose_state(self) -> Indices:
        """The state that each dose enters."""
        table, states = self.table, self.spec.states
        ruled = [i for i, state in enumerate(states) if state.dosing is not None]
        target = _positions(table.cmt, [state.name for state in states], ruled[0] if len(ruled) == 1 else 0)
        listing = ", ".join(f"{i} ({state.name})" for i, state in enumerate(states, 1)) or "none"
        self.refuse(
            self.is_dose & ((target < 0) | (not states)), f"A dose's CMT is no state. The states are {listing}."
        )
        for code, rule in ((-1, "rate"), (-2, "duration")):
            if (coded := self.is_dose & (table.rate == code)).any():
                has_rule = np.array([rule in dict(state.dosing or ()) for state in states])
                self.refuse(coded & ~has_rule[target], f"RATE = {code} needs m.dosing(state, {rule}=...) in the model.")
        return target

    def endpoint(self, rows: NDArray[np.bool_]) -> Indices:
        """The endpoint of each row, checked on `rows`."""
        table, names = self.table, [endpoint.name for endpoint in self.spec.endpoints]
        if len(names) == 1:
            for column, labels in (("DVID", table.dvid), ("CMT", table.cmt)):
                codes = labels.codes[rows & (labels.codes >= 0)]
                if len(codes) and (other := rows & (labels.codes >= 0) & (labels.codes != codes[0])).any():
                    self.refuse(
                        other,
                        f"The model has one endpoint, but the observations have several values of {column}. "
                        "Keep one kind of row, or add an m.observe call for each and tell them apart by DVID.",
                    )
            return np.zeros(len(table), np.int64)
        chosen = _positions(table.dvid, names, -1)
        listing = ", ".join(f"{i} or {name}" for i, name in enumerate(names, 1))
        self.refuse(rows & (chosen < 0), f"With several endpoints, each observation needs a DVID: {listing}.")
        return np.maximum(chosen, 0)

    def covariate(self, column: Column, filled: bool = True) -> NDArray[np.float64]:
        """A covariate's values. A gap is filled where its subject has a single value, and otherwise stays NaN."""
        series = self.table.column(column.column)
        if column.level is not None:
            values = _indicator(series, column.level)
        elif pd.api.types.is_numeric_dtype(series):
            values = series.to_numpy(float)
        else:
            values = pd.to_numeric(series, errors="coerce").to_numpy(float)
            self.refuse(
                np.isnan(values) & series.notna().to_numpy(),
                f"The covariate {column.column} holds text where a number is needed. Mend the values, "
                f'or compare it in the model, as in m.covariate("{column.column}") == "F".',
            )
        return self._filled(values) if filled else values

    def _filled(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        if not np.isnan(values).any():
            return values
        low, high = (extreme.reduceat(values, self.table.offsets[:-1]) for extreme in (np.fmin, np.fmax))
        return np.where(np.isnan(values), np.where(low == high, low, np.nan)[self.subject], values)

    def covariates(self, live: NDArray[np.bool_], sampled: NDArray[np.bool_]) -> NDArray[np.float64]:
        """[row, covariate], checked wherever the model reads it among the `live` rows."""
        spec = self.spec
        values = np.empty((len(self.table), len(spec.columns)))
        for i, column in enumerate(spec.columns):
            values[:, i] = self.covariate(column)
            missing = ~np.isfinite(values[:, i])
            if missing.any():
                self.refuse(
                    missing & live & self._reads(column, sampled),
                    f"The covariate {column.column} has no value on rows that need one. Fill it in.",
                )
                values[missing, i] = 1.0
        return values

    def _reads(self, column: Column, sampled: NDArray[np.bool_]) -> NDArray[np.bool_]:
        def mention(parts: Iterable[Expr | Law]) -> bool:
            exprs = [expr for part in parts for expr in (part.arguments if isinstance(part, Law) else [part])]
            return any(leaf.op == "covariate" and leaf.name == column for expr in exprs for leaf in expr.leaves)

        rows = np.zeros(len(self.table), bool)
        for i, state in enumerate(self.spec.states):
            rows |= mention([state.initial, state.drift, *(loading for _, loading in state.diffusion)])
            rows |= self.is_dose & (self.dose_state == i) & mention(rule for _, rule in state.dosing or ())
        for i, endpoint in enumerate(self.spec.endpoints):
            rows |= sampled & (self.endpoint(sampled) == i) & mention([endpoint.law])
        return rows

    @cached_property
    def _slots(self) -> tuple[Indices, Indices]:
        blocks = self.spec.blocks
        starts = np.zeros((len(self.table), len(blocks)), np.int64)
        used = np.zeros(self.table.n_subjects, np.int64)
        for i in sorted(range(len(blocks)), key=lambda i: blocks[i].per is not None):
            starts[:, i], size = used[self.subject], len(blocks[i].names)
            if (per := blocks[i].per) is None:
                used += size
                continue
            occasion = self._occasions(per)
            starts[:, i] += size * occasion
            used += size * (np.maximum.reduceat(occasion, self.table.offsets[:-1]) + 1)
        if used.max() > MAX_EFFECTS:
            label = self.table.subjects[used.argmax()]
            raise DataError(
                f"Subject {label} has {used.max():,} effects over its occasions. The limit is {MAX_EFFECTS}."
            )
        return starts, used

    def _occasions(self, column: str) -> Indices:
        """Each row's occasion, counted from 0 within its subject. A row with none stays in the one before it."""
        codes = pd.Series(pd.factorize(self.table.column(column))[0]).replace(-1, np.nan)
        codes = codes.groupby(self.subject).ffill().groupby(self.subject).bfill()
        self.refuse(codes.isna().to_numpy(), f"The occasion column {column} is empty for a whole subject.")
        pairs = pd.factorize(self.subject * (codes.max() + 1) + codes.to_numpy())[0]
        return pairs - pairs[self.table.offsets[:-1]][self.subject]

    @property
    def slots(self) -> Indices:
        """[row, block]: where the block's effects for that row start among its subject's."""
        return self._slots[0]

    @property
    def n_effects(self) -> Indices:
        """For each subject, its number of effects over all occasions."""
        return self._slots[1]


def _positions(labels: pd.Categorical, names: list[str], default: int) -> Indices:
    """Each label's position in `names`, by name or by number from 1; −1 if it is neither."""
    known = {str(i + 1): i for i in range(len(names))}
    known |= {name.casefold(): i for i, name in enumerate(names)} | {name: i for i, name in enumerate(names)}
    found = [known.get(label, known.get(label.casefold(), -1)) for label in labels.categories]
    return np.array([*found, default], np.int64)[labels.codes]


def _indicator(series: pd.Series, level: str) -> NDArray[np.float64]:
    if pd.api.types.is_numeric_dtype(series):
        raise DataError(f"The model compares {series.name} with the text {level!r}, but that column holds numbers.")
    levels = [str(value) for value in series.dropna().unique()]
    if similar := [other for other in levels if other != level and other.casefold() == level.casefold()]:
        raise DataError(f"The model compares {series.name} with {level!r}, but the data have {similar[0]!r}.")
    if level not in levels and len(levels) > 1:
        warnings.warn(f"No row has {series.name} = {level!r}. Its values are {', '.join(levels[:20])}.", stacklevel=2)
    return np.where(series.isna(), np.nan, (series == level).to_numpy(float, na_value=0.0))
