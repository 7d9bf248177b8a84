"""A dosing regimen on a fine time grid, and the exposure of paths that follow it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.data import names
from pkfilter.data.binding import Indices
from pkfilter.data.design import Design
from pkfilter.data.regimen import Dose, counted, finite
from pkfilter.diagnostics.case import Case
from pkfilter.diagnostics.replicates import ENTRIES_AT_ONCE
from pkfilter.diagnostics.rows import AFTER_DOSE, refined
from pkfilter.errors import DataError, OptionError
from pkfilter.filters.grid import Floats
from pkfilter.filters.paths import Paths
from pkfilter.filters.simulation import subject_quantities
from pkfilter.inference.result import Fit
from pkfilter.model.expression import Expr
from pkfilter.model.functions import truncate_roots
from pkfilter.model.spec import Endpoint, as_spec

MEASURES = ("auc", "cmax", "tmax", "trough")
MAX_SUBJECTS = 1_000_000


@dataclass(frozen=True, eq=False)
class Regimen:
    """Subject i of `case` is watched from the row `first[i]` to the row `last[i]`."""

    case: Case
    endpoint: Endpoint
    first: Indices
    last: Indices

    @classmethod
    def of(
        cls,
        model: Any,
        given: Any,
        params: Mapping[str, float] | None,
        window: Any,
        covariates: Any,
        endpoint: str | None,
        points: int,
        seed: int | None,
    ) -> "Regimen":
        """From doses, which are watched over `window`, or from a design or data, watched up to their last sample."""
        doses = [given] if isinstance(given, Dose) else list(given) if isinstance(given, list | tuple) else None
        start = -np.inf
        if doses is not None:
            if not doses or not all(isinstance(dose, Dose) for dose in doses):
                raise OptionError(f"A regimen is a pk.Dose or a list of them, not {given!r}.")
            start, end = _window(model, doses, window)
            given = Design([start, end], doses, covariates=_covariates(model, doses, covariates))
        elif window is not None or covariates is not None:
            raise OptionError("window= and covariates= go with a regimen of pk.Dose. A design or data has its own.")
        elif given is None and not isinstance(model, Fit):
            raise OptionError(
                "A model needs a regimen as the second argument, such as pk.Dose(100, every=12, count=4)."
            )
        case = Case.of(model, given, params, seed)
        endpoints = {each.name: each for each in case.spec.endpoints}
        if endpoint is not None and endpoint not in endpoints:
            raise OptionError(f"endpoint is one of {', '.join(endpoints)}, not {endpoint!r}.")
        if not (sampled := np.unique(case.binding.subject[case.table.evid == 0])).size:
            raise DataError("The regimen has no sampling row to say how long to watch it. Add one with EVID = 0.")
        case = case.on(case.table.take(sampled))
        case = case.on(refined(case.binding, counted(points, "points", 10), start))
        table, rows = case.table, np.arange(len(case.table))
        starts = table.offsets[:-1]
        first = np.minimum.reduceat(np.where(table.time >= start, rows, len(rows)), starts)
        if doses is None:
            last = np.maximum.reduceat(np.where(table.evid == 0, rows, 0), starts)
        else:  # before any dose at the end of the window
            last = np.minimum.reduceat(np.where(table.time >= end, rows, len(rows)), starts)
        return cls(case, endpoints[endpoint] if endpoint else case.spec.endpoints[0], first, last)

    @cached_property
    def watched(self) -> np.ndarray:
        """By row."""
        subject, rows = self.case.binding.subject, np.arange(len(self.case.table))
        return (rows >= self.first[subject]) & (rows <= self.last[subject])

    def rounds(self, subjects: int) -> list[int]:
        """The replicates of the table that make at least `subjects`, in rounds that fit in memory."""
        if counted(subjects, "subjects", 10) > MAX_SUBJECTS:
            raise OptionError(f"subjects= is {subjects:,}, and the limit is {MAX_SUBJECTS:,}.")
        table = self.case.table
        total, at_once = -(-subjects // table.n_subjects), max(ENTRIES_AT_ONCE // len(table), 1)
        return [min(at_once, total - done) for done in range(0, total, at_once)]

    def centres(self, paths: Paths) -> Floats:
        """By entry, the endpoint with no assay error."""
        return paths.evaluate([truncate_roots(self.endpoint.law.centre)])[0]

    def measure(self, paths: Paths, centres: Floats) -> pd.DataFrame:
        """A row for each path: its source subject, effects and individual parameters, and its exposure."""
        table, entries = self.case.table, np.flatnonzero(self.watched[paths.rows])
        rows, value = paths.rows[entries], centres[entries]
        starts = np.flatnonzero(np.diff(paths.path[entries], prepend=-1))
        ends, time = np.append(starts[1:], len(rows)) - 1, table.time[rows]
        step = np.diff(time, prepend=0) * (table.evid[rows] < 3) * (table.ss[rows] != 1)  # a fresh start ends no gap
        step[starts] = 0
        with np.errstate(all="ignore"):
            before = np.roll(value, 1)
            # The logarithmic mean is exact for exponential decay, but a noisy path is no curve between its points.
            decays = (value > 0) & (value < before * (1 - 1e-6)) & (not self.case.spec.is_stochastic)
            level = np.where(decays, (before - value) / np.log(before / value), (before + value) / 2)
            area = np.add.reduceat(np.where(step > 0, step * level, 0), starts)
        peak = np.maximum.reduceat(value, starts)
        at_peak = np.where(value == np.repeat(peak, ends - starts + 1), time, np.nan)
        wait = np.fmin.reduceat(at_peak, starts) - time[starts]
        wait[wait <= AFTER_DOSE * (1 + np.abs(time[ends]))] = 0
        measures = dict(zip(MEASURES, (area, peak, wait, value[ends]), strict=True))
        quantities = subject_quantities(self.case.spec)
        own = zip(quantities, paths.evaluate(list(quantities.values()), entries[starts]), strict=True)
        columns = {name + "_model" * (name in MEASURES): column for name, column in own}
        return pd.DataFrame({"SOURCE_ID": table.subjects[paths.binding.subject[rows[starts]]], **columns, **measures})


def _window(model: Any, doses: list[Dose], window: Any) -> tuple[float, float]:
    """By default the last dosing interval; else, with a fit, as long after the last dose as the study lasted."""
    if window is not None:
        if np.ndim(window) != 1 or len(window) != 2 or finite(window[0], "window") >= finite(window[1], "window"):
            raise OptionError(f"window= is (start, end), with the start first, not {window!r}.")
        return float(window[0]), float(window[1])
    time, every = max((dose.time + (dose.count - 1) * (dose.every or 0), dose.every or 0) for dose in doses)
    if every:
        return time, time + every
    if not isinstance(model, Fit):
        raise OptionError("A dose that does not repeat has no interval to measure over. Give window=(start, end).")
    data = model.data
    lasted = np.maximum.reduceat(data.time, data.offsets[:-1]) - data.time[data.offsets[:-1]]
    return min(dose.time for dose in doses), time + float(lasted.max())


def _covariates(model: Any, doses: list[Dose], given: Any) -> Any:
    """Those `given`, and for a fit the others at each subject's first value. A regimen is one occasion by default."""
    spec = as_spec(model)
    if not isinstance(given, Mapping | pd.DataFrame | None):
        raise OptionError(f"covariates= is a mapping or a frame with a row per subject, not {given!r}.")
    columns = {} if given is None else {name: given[name] for name in given}
    varied = any(np.ndim(value) for value in columns.values())
    exprs = [*spec.expressions, *(expr for _, expr in spec.individuals), *(dose.amount for dose in doses)]
    exprs += [endpoint.lloq for endpoint in spec.endpoints if endpoint.lloq is not None]
    needed = {x.name.column for expr in exprs if isinstance(expr, Expr) for x in expr.leaves if x.op == "covariate"}
    for block in spec.blocks:
        if block.per and not names.find(block.per, list(columns)):
            columns[block.per] = 1
    for name in sorted(needed):
        if not names.find(name, list(columns)):
            if not isinstance(model, Fit) or varied:
                raise DataError(f"The regimen needs the covariate {name}. Give it in covariates=.")
            columns[name] = model.data.column(name).groupby(model.problem.binding.subject).first().to_numpy()
    return columns or None
