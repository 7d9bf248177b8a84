"""The checked event table that every calculation starts from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.data.doses import is_dose
from pkfilter.data.limits import MAX_ROWS, check_size
from pkfilter.data.names import SHADOWED, STANDARD, find
from pkfilter.data.problems import Origin
from pkfilter.errors import DataError, OptionError

_ARRAYS = ("time", "dv", "amt", "rate", "dur", "ii", "limit", "evid", "addl", "ss", "cens", "observed", "lines")
_COLUMNS = tuple(name for name in STANDARD if name != "DATE")
_ALWAYS = ("ID", "TIME", "DV", "AMT", "EVID", "MDV")


@dataclass(frozen=True, eq=False, repr=False)
class EventTable:
    """Rows grouped by subject, in the order in which they apply. Make one with `read_data`.

    Subject `i` has the rows `offsets[i]:offsets[i + 1]`. The arrays are read-only and, but for `offsets`, have one
    entry per row. Dosing columns are 0 where they do not apply; `dv` and `limit` are NaN.
    """

    subjects: pd.Index
    offsets: np.ndarray
    time: np.ndarray
    dv: np.ndarray
    amt: np.ndarray
    rate: np.ndarray  # > 0, or -1 and -2 for the model's rate and duration
    dur: np.ndarray  # beside RATE = -2 it is only a column that the model may use
    ii: np.ndarray
    limit: np.ndarray
    evid: np.ndarray
    addl: np.ndarray
    ss: np.ndarray
    cens: np.ndarray
    observed: np.ndarray  # EVID = 0 with a value that counts
    cmt: pd.Categorical
    dvid: pd.Categorical
    covariates: pd.DataFrame
    position: np.ndarray  # the row's rank in the user's own table
    lines: np.ndarray  # its number in `origin`
    origin: Origin
    names: Mapping[str, str] = field(default_factory=dict)  # what the source called its standard columns
    notes: tuple[str, ...] = ()  # what was left out or interpreted

    def __post_init__(self) -> None:
        for name in (*_ARRAYS, "offsets", "position"):
            getattr(self, name).flags.writeable = False

    def __len__(self) -> int:
        return len(self.time)

    @property
    def n_subjects(self) -> int:
        return len(self.subjects)

    @property
    def n_observations(self) -> int:
        return int(self.observed.sum())

    @property
    def n_doses(self) -> int:
        """The number of doses, with their ADDL repeats."""
        return int(is_dose(self.evid).sum() + self.addl.sum())

    def where(self, row: int) -> str:
        """A row's place in the user's table, such as "line 12 of study.csv"."""
        return self.origin.where(self.lines[row])

    def column(self, name: str) -> pd.Series:
        """A covariate, else a standard column under its own name or the source's. Letter case need not match."""
        covariates = self.covariates.columns.tolist()
        if match := find(name, covariates) or find(name + SHADOWED, covariates):
            return self.covariates[match].copy()
        standard = {own: usual for usual, own in self.names.items()} | {usual: usual for usual in _COLUMNS}
        match = find(name, list(standard)) or name.upper()
        if match not in standard:
            listing = ", ".join([*self.names.values(), *covariates])
            raise DataError(f"There is no column {name!r} in {self.origin.name}. Its columns are {listing}.")
        return pd.Series(self._standard(standard[match]), name=name, copy=True)

    def to_frame(self) -> pd.DataFrame:
        """The table under the standard names. Reading the frame again gives an equal table."""
        shown = [name for name in _COLUMNS if name in _ALWAYS or name in self.names]
        return pd.concat([pd.DataFrame({name: self._standard(name) for name in shown}), self.covariates], axis=1)

    def take(self, subject_positions: Sequence[int] | np.ndarray, labels: Any = None) -> "EventTable":
        """Some subjects, by position. Repeats need new `labels`, one per position."""
        chosen = np.asarray(subject_positions)
        count = self.n_subjects
        if chosen.ndim != 1 or chosen.dtype.kind not in "iu" or ((chosen < -count) | (chosen >= count)).any():
            raise OptionError(f"take() needs a list of subject positions, from 0 to {count - 1}.")
        subjects = self.subjects[chosen] if labels is None else pd.Index(labels, name="ID")
        if len(subjects) != len(chosen) or not subjects.is_unique:
            raise OptionError("Each subject taken needs a label of its own. Pass labels=, one per position.")
        sizes = np.diff(self.offsets)[chosen]
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        check_size("rows in the subjects taken", offsets[-1], MAX_ROWS)
        rows = np.arange(offsets[-1]) + np.repeat(self.offsets[:-1][chosen] - offsets[:-1], sizes)
        position = np.empty(len(rows), np.int64)
        position[np.lexsort((self.position[rows], np.repeat(np.arange(len(chosen)), sizes)))] = np.arange(len(rows))
        return replace(
            self,
            subjects=subjects,
            offsets=offsets,
            position=position,
            covariates=self.covariates.take(rows).reset_index(drop=True),
            **{name: getattr(self, name)[rows] for name in (*_ARRAYS, "cmt", "dvid")},
        )

    def __eq__(self, other: object) -> bool:
        """Whether the subjects, events and covariates agree, wherever they were read from."""
        if not isinstance(other, EventTable):
            return NotImplemented
        same_events = all(pd.Index(self._standard(name)).equals(pd.Index(other._standard(name))) for name in _COLUMNS)
        return same_events and self.covariates.equals(other.covariates)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        counts = {"subject": self.n_subjects, "observation": self.n_observations, "dose": self.n_doses}
        lines = [f"EventTable from {self.origin.name}"]
        lines.append(", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items()))
        if censored := np.count_nonzero(self.cens):
            lines[-1] += f"; {censored:,} censored"
        if unused := np.count_nonzero((self.evid == 0) & ~self.observed):
            lines[-1] += f"; {unused:,} sampling times with no value"
        renamed = [f"{own} as {usual}" for usual, own in self.names.items() if own.upper() != usual]
        lists = {"Read": renamed, "Endpoints": self.dvid.categories, "Covariates": self.covariates.columns}
        lines += [f"{title}: {', '.join(items)}" for title, items in lists.items() if len(items)]
        return "\n  ".join([*lines, *self.notes])

    def _standard(self, name: str) -> np.ndarray:
        if name == "ID":
            return np.repeat(self.subjects.to_numpy(), np.diff(self.offsets))
        if name == "MDV":
            # In a design the samples have MDV = 0, so that values filled in later count.
            return (~self.observed if self.observed.any() else self.evid != 0).astype(np.int64)
        values = getattr(self, name.lower())
        if isinstance(values, pd.Categorical):
            labels = values.categories.tolist()
            return np.array([*labels, np.nan], float if all(map(str.isdecimal, labels)) else object)[values.codes]
        return values
