"""Planned studies, and the event tables that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.data import names
from pkfilter.data.arm import Arm, make_arm, make_schedule
from pkfilter.data.limits import MAX_ROWS, check_size
from pkfilter.data.reader import DataSource, build_table, read_data
from pkfilter.data.regimen import Dose, counted
from pkfilter.data.sheet import Options
from pkfilter.data.sources import from_frame
from pkfilter.data.table import EventTable
from pkfilter.errors import OptionError

__all__ = ["Arm", "Design", "Dose", "as_table"]

_WINDOW_STREAM = int.from_bytes(b"windows")  # keeps these draws apart from others made with the same seed


class Design:
    """A sampling schedule with its doses and subjects. `a + b` has the arms of both.

    Args:
        times: A list of sampling times, or one list per endpoint (a mapping by name, or a list of lists). A time may
            be a window `(earliest, latest)`, from which each subject's time is drawn uniformly.
        doses: A `Dose`, or several.
        subjects: The number of subjects. Covariates with a value per subject set it.
        covariates: A mapping from names to one value or a value per subject, or a frame with a row per subject.
        lloq: The limit of quantification, or one per endpoint. It becomes the column LLOQ.
    """

    arms: tuple[Arm, ...]

    def __init__(
        self,
        times: Iterable[Any] | Mapping[Any, Iterable[Any]],
        doses: Dose | Iterable[Dose] = (),
        subjects: int = 1,
        covariates: Mapping[str, Any] | pd.DataFrame | None = None,
        lloq: float | Iterable[float | None] | Mapping[Any, float] | None = None,
    ) -> None:
        self.arms = (make_arm(times, doses, subjects, covariates, lloq),)

    @classmethod
    def of(cls, arms: Iterable[Arm]) -> Design:
        """The design with these arms."""
        design = cls.__new__(cls)
        design.arms = tuple(arms)
        if not design.arms:
            raise OptionError("A design needs at least one arm.")
        return design

    def __add__(self, other: Design) -> Design:
        return Design.of(self.arms + other.arms) if isinstance(other, Design) else NotImplemented

    def __radd__(self, other: int) -> Design:
        return self if isinstance(other, int) and other == 0 else NotImplemented  # the start of sum()

    @property
    def n_subjects(self) -> int:
        return sum(arm.subjects for arm in self.arms)

    @property
    def n_samples(self) -> int:
        return sum(arm.subjects * arm.n_samples for arm in self.arms)

    def with_times(self, times: Any, arm: int | None = None) -> Design:
        """A copy with other sampling times, in the arm at position `arm` or in all."""
        schedule = make_schedule(times)

        def change(old: Arm) -> Arm:
            if any(endpoint is not None and endpoint not in schedule for endpoint in old.lloq):
                raise OptionError("The design has an lloq= per endpoint, so the new times need the same endpoints.")
            return replace(old, times=schedule)

        return self._changed(change, arm)

    def with_subjects(self, subjects: int, arm: int | None = None) -> Design:
        """A copy with another number of subjects in the arm at position `arm`, or in each. Covariates repeat."""
        count = counted(subjects, "subjects")
        return self._changed(lambda old: replace(old, subjects=count), arm)

    def _changed(self, change: Callable[[Arm], Arm], position: int | None) -> Design:
        if position is not None and position not in range(len(self.arms)):
            raise OptionError(f"arm= is a position from 0 to {len(self.arms) - 1}, not {position!r}.")
        return Design.of(change(arm) if position in (None, i) else arm for i, arm in enumerate(self.arms))

    def table(self, seed: int = 0) -> EventTable:
        """The event table, with no DV. `seed` draws the times within windows.

        Subjects are numbered from 1, unless the covariates give each an ID of its own. With several arms, the column
        ARM numbers them from 1.
        """
        seed = counted(seed, "seed=", least=0)
        check_size("rows in the design", sum(a.subjects * (a.n_samples + len(a.doses)) for a in self.arms), MAX_ROWS)
        labels = self._subject_labels()
        parts, first = [], 0
        for number, arm in enumerate(self.arms, start=1):
            rows = arm.rows(np.random.default_rng([_WINDOW_STREAM, number, seed]))
            if len(self.arms) > 1:
                rows.setdefault("ARM", np.full(len(rows["ID"]), number))
            parts.append(pd.DataFrame(rows | {"ID": labels[first + rows["ID"]]}))
            first += arm.subjects
        frame = pd.concat(parts, ignore_index=True) if len(parts) > 1 else parts[0]
        # A covariate such as TAU stays one, although a file would have II read from it.
        absent = set(map(names.meaning, frame.columns)) - {"", *frame.columns}
        return build_table(from_frame(frame, Options(dict.fromkeys(sorted(absent))), "the design"))

    def to_frame(self, seed: int = 0) -> pd.DataFrame:
        return self.table(seed).to_frame()

    def _subject_labels(self) -> np.ndarray:
        given = pd.Index([label for arm in self.arms for label in arm.covariates.get("ID", [])[: arm.subjects]])
        return given.to_numpy() if len(given) == self.n_subjects and given.is_unique else np.arange(self.n_subjects) + 1

    def __repr__(self) -> str:
        if len(self.arms) == 1:
            return f"Design with {self.arms[0]!r}"
        arms = (f"Arm {number}: {arm!r}" for number, arm in enumerate(self.arms, start=1))
        return "\n".join([f"Design with {self.n_subjects} subjects", *arms])


def as_table(source: Design | DataSource, seed: int = 0) -> EventTable:
    """The event table of a design, a file, a data frame or an event table."""
    return source.table(seed) if isinstance(source, Design) else read_data(source)
