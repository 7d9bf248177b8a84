"""One arm of a design: subjects who share their doses and their sampling schedule."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from pkfilter.data.names import STANDARD
from pkfilter.data.regimen import Dose, counted, finite
from pkfilter.errors import OptionError

Time: TypeAlias = float | tuple[float, float]  # a moment, or a window
Schedule: TypeAlias = Mapping[str | None, tuple[Time, ...]]


@dataclass(frozen=True, eq=False)
class Arm:
    """`times` and `lloq` are keyed by endpoint, as DVID spells it; the key is None for a plain list of times.

    The rows of `covariates` go to the subjects in turn, and start again when they run out.
    """

    times: Schedule
    doses: tuple[Dose, ...]
    subjects: int
    covariates: pd.DataFrame
    lloq: Mapping[str | None, float]

    @property
    def n_samples(self) -> int:
        """The number of samples from one subject."""
        return sum(map(len, self.times.values()))

    def rows(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        """The arm's event table as columns. ID counts the subjects from 0."""
        covariates = self.covariates.take(np.arange(self.subjects) % len(self.covariates))
        samples = [(endpoint, time) for endpoint, times in self.times.items() for time in times]
        events = [*_dose_events(self.doses), *({"EVID": 0, "DVID": endpoint} for endpoint, _ in samples)]
        windows = np.array([np.broadcast_to(time, 2) for _, time in samples])
        drawn = windows[:, 0] + np.diff(windows)[:, 0] * generator.random((self.subjects, len(samples)))
        time = np.hstack([np.tile([dose.time for dose in self.doses], (self.subjects, 1)), drawn])
        amount = np.column_stack([*(dose.amounts(covariates) for dose in self.doses), np.zeros_like(drawn)])
        rank = np.broadcast_to([event.pop("rank", 0) for event in events], time.shape)
        order = np.lexsort((rank, time))
        subject = np.repeat(np.arange(self.subjects), len(events))
        event = order.ravel()
        columns = {"ID": subject, "TIME": time[subject, event], "AMT": amount[subject, event]}
        for name in ("EVID", "CMT", "DVID", "RATE", "DUR", "II", "ADDL", "SS"):
            values = [each.get(name) for each in events]
            if name == "EVID" or any(values):
                columns[name] = np.array(values, object if name in ("CMT", "DVID") else float)[event]
        if self.lloq:
            limits = [self.lloq.get(each.get("DVID"), self.lloq.get(None)) for each in events]
            columns["LLOQ"] = np.array(limits, float)[event]
        return columns | {name: column.to_numpy()[subject] for name, column in covariates.items() if name != "ID"}

    def __repr__(self) -> str:
        lines = [f"{self.subjects} subject{'s' * (self.subjects != 1)}", *map(repr, self.doses)]
        for endpoint, times in self.times.items():
            moments = (f"{time[0]:g} to {time[1]:g}" if isinstance(time, tuple) else f"{time:g}" for time in times)
            limit = self.lloq.get(endpoint, self.lloq.get(None))
            title = "Samples" if endpoint is None else f"Endpoint {endpoint}"
            lines.append(
                f"{title} at {', '.join(moments) or 'no time'}" + ("" if limit is None else f"; LLOQ {limit:g}")
            )
        if len(self.covariates.columns):
            lines.append(f"Covariates: {', '.join(self.covariates.columns)}")
        return "\n  ".join(lines)


def _dose_events(doses: tuple[Dose, ...]) -> Iterable[dict[str, Any]]:
    """Each dose's columns, and its rank among the rows at its time, where samples have rank 0."""
    start = min((dose.time for dose in doses), default=0)
    replaced_at = set()
    for dose in doses:
        ss = 0
        if dose.steady_state:
            # Two regimens at steady state from the same moment are given together.
            ss = 2 if dose.steady_state == "add" or dose.time in replaced_at else 1
            replaced_at |= {dose.time} if ss == 1 else set()
        # No trough exists before a steady-state dose that opens the record, so that dose comes first.
        rank = 3 if not ss else ss - 3 if dose.time == start else ss
        timing = {"RATE": dose.rate, "DUR": dose.duration, "II": dose.every, "ADDL": dose.count - 1, "SS": ss}
        yield {"rank": rank, "EVID": 1, "CMT": dose.compartment, **timing}


def make_arm(times: Any, doses: Any, subjects: int, covariates: Any, lloq: Any) -> Arm:
    """An arm from the arguments of `Design`."""
    doses = tuple(doses) if _is_list(doses) else (doses,)
    for dose in doses:
        if not isinstance(dose, Dose):
            raise OptionError(f"doses= takes pk.Dose objects, as in doses=[pk.Dose(100)], not {dose!r}.")
    frame = _covariate_frame(covariates)
    if counted(subjects, "subjects=") != len(frame) and subjects > 1 and len(frame) > 1:
        raise OptionError(f"subjects= is {subjects}, but covariates= has {len(frame)} rows. Give one per subject.")
    schedule = make_schedule(times)
    limits = _limits(lloq, schedule)
    if limits and "LLOQ" in frame.columns:
        raise OptionError("The limit is in both lloq= and covariates=. Keep one.")
    return Arm(schedule, doses, max(int(subjects), len(frame)), frame, limits)


def make_schedule(times: Any) -> Schedule:
    """Times by endpoint. In a list, a pair in round brackets is a window and any other list is an endpoint's."""
    if not isinstance(times, Mapping):
        if not _is_list(times):
            raise OptionError(f"times is a list such as [1, 4, 12], or a list for each endpoint, not {times!r}.")
        times = list(times)
        nested = any(_is_list(item) and not _is_window(item) for item in times)
        times = dict(enumerate(times, start=1)) if nested else {None: times}
    schedule = {}
    for endpoint, moments in times.items():
        if not _is_list(moments):
            raise OptionError(
                f"Endpoint {endpoint} needs a list of times, not {moments!r}. "
                "A window within a list of times is a tuple, as in [1, (3, 5), 12]."
            )
        schedule[_label(endpoint)] = tuple(map(_time, moments))
    if not any(schedule.values()):
        raise OptionError("A design needs at least one sampling time.")
    return schedule


def _label(endpoint: Any) -> str | None:
    return None if endpoint is None else str(endpoint)


def _is_list(value: Any) -> bool:
    return np.iterable(value) and not isinstance(value, str)


def _is_window(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and not any(map(_is_list, value))


def _time(value: Any) -> Time:
    if not _is_window(value):
        return finite(value, "A sampling time, unless it is a window (earliest, latest),")
    earliest, latest = (finite(end, "The end of a sampling window") for end in value)
    if earliest > latest:
        raise OptionError(f"A sampling window is (earliest, latest), but this one is {value}.")
    return earliest, latest


def _covariate_frame(covariates: Any) -> pd.DataFrame:
    """A row per subject, or one row for all."""
    if isinstance(covariates, pd.DataFrame):
        frame = covariates.reset_index(drop=covariates.index.name != "ID")
    elif covariates is None or isinstance(covariates, Mapping):
        columns = {name: list(value) if _is_list(value) else value for name, value in (covariates or {}).items()}
        sizes = {len(value) for value in columns.values() if isinstance(value, list)}
        if len(sizes) > 1:
            raise OptionError("Each covariate needs one value for all subjects, or a list with one value per subject.")
        frame = pd.DataFrame(columns, index=pd.RangeIndex(max(sizes, default=1)))
    else:
        raise OptionError("covariates= is a mapping, such as {'WT': [60, 80]}, or a frame with a row per subject.")
    frame = frame.rename(columns=str)
    if len(frame) == 0 or not frame.columns.is_unique:
        raise OptionError("covariates= needs at least one row, and a different name for each column.")
    for name in frame.columns:
        if name in STANDARD and name != "ID":
            raise OptionError(f"{name} is a standard column of event tables. Give the covariate another name.")
    return frame


def _limits(lloq: Any, schedule: Schedule) -> dict[str | None, float]:
    """The limit of each endpoint that has one. The key None holds a limit for all."""
    if not _is_list(lloq):
        lloq = {None: lloq}
    elif not isinstance(lloq, Mapping):
        if len(lloq) != len(schedule):
            raise OptionError(f"lloq= has {len(lloq)} limits, but times has {len(schedule)} endpoints.")
        lloq = dict(zip(schedule, lloq, strict=True))
    for endpoint in lloq:
        if endpoint is not None and _label(endpoint) not in schedule:
            raise OptionError(f"lloq= names the endpoint {endpoint!r}, which times does not.")
    return {_label(endpoint): finite(limit, "lloq=") for endpoint, limit in lloq.items() if limit is not None}
