"""Dosing simulations: the exposure that regimens give in a population."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pkfilter.data.regimen import finite
from pkfilter.diagnostics.case import fraction
from pkfilter.diagnostics.heavy import heavy_effects, tail_remarks
from pkfilter.diagnostics.regimens import MEASURES, Regimen
from pkfilter.display import Tabular
from pkfilter.errors import OptionError
from pkfilter.filters.grid import Floats
from pkfilter.filters.paths import Paths
from pkfilter.progress import Progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Ranges = dict[str, tuple[float, float]]
NO_MEANS = "AUC and concentrations can inherit that tail, so no mean or CV is given for them."
_CURVES_KEPT = 4000


@dataclass(frozen=True, eq=False, repr=False)
class Exposure(Tabular):
    """`table` has a row for each regimen and measure: quantiles, and the shares below, within and above its target.

    It has a mean and a CV only where no effect is Student-t. `subjects` has every simulated subject, `profiles` the
    quantiles of the endpoint over time, and `attainment` the share of each regimen's subjects who meet every target.
    """

    table: pd.DataFrame
    subjects: pd.DataFrame
    profiles: pd.DataFrame
    attainment: pd.Series
    target: Ranges
    endpoint: str
    level: float
    notes: tuple[str, ...]
    seed: int

    def heading(self) -> str:
        each = len(self.subjects) // len(self.attainment)
        return f"Exposure to {self.endpoint} in {each:,} simulated subjects per regimen; seed {self.seed}"

    def remarks(self) -> list[str]:
        met = [f"{name}: {share:.1%} meet every target." for name, share in self.attainment.items()]
        return met * bool(self.target) + list(self.notes)

    def plot(self) -> Figure:
        """The endpoint over time, and the distributions of AUC, Cmax and trough with their targets."""
        from pkfilter.report.exposure_plots import plot_exposure

        return plot_exposure(self)


def exposure(
    model: Any,
    regimen: Any = None,
    params: Mapping[str, float] | None = None,
    *,
    target: Mapping[str, tuple[float | None, float | None]] | None = None,
    window: tuple[float, float] | None = None,
    covariates: Any = None,
    endpoint: str | None = None,
    subjects: int = 2000,
    level: float = 0.9,
    points: int = 120,
    seed: int | None = None,
) -> Exposure:
    """AUC, Cmax, Tmax and trough in new subjects, with their effects and system noise but no assay error.

    Tmax counts from the start of the window.

    Args:
        regimen: A `pk.Dose` or a list of them; a design or data, measured up to each subject's last sample; or a
            mapping from names to several of those, which then share their subjects. By default, a fit's own study.
        target: Ranges such as `{"trough": (10, 20), "cmax": (None, 40)}`.
        window: The times to measure doses between; the trough is the value at its end. By default, the last interval.
        covariates: For doses: a mapping, or a frame with a row per subject. By default, those of a fit's subjects.
        endpoint: By default the first.
        level: The share of subjects between the quantiles shown.
        points: About how many times each path is evaluated at, within the window.
    """
    level, ranges = fraction(level, "level"), checked_ranges(target, MEASURES, "target")
    named = regimen if isinstance(regimen, Mapping) else {"study" if regimen is None else "regimen": regimen}
    if not named:
        raise OptionError("The mapping of regimens is empty.")
    levels = [(1 - level) / 2, 0.5, (1 + level) / 2]
    people, profiles, windows = {}, {}, []
    for name, given in named.items():
        plan = Regimen.of(model, given, params, window, covariates, endpoint, points, seed)
        seed, times = plan.case.seed, plan.case.table.time
        people[name], profiles[name] = _simulate(plan, subjects, levels)
        windows.append(f"{name} from {times[plan.first].min():g} to {times[plan.last].max():g}")
    spec = plan.case.spec
    heavy = bool(heavy_effects(spec))
    rows = {}
    for name, frame in people.items():
        for measure in MEASURES:
            values = frame[measure]
            row = quantile_row(values, levels)
            if not heavy:
                row |= {"mean": values.mean(), "cv": values.std() / values.mean() if values.mean() else np.nan}
            rows[name, measure] = row | (shares_row(values, *ranges[measure]) if measure in ranges else {})
    met = {}
    for name, frame in people.items():
        within = [frame[measure].between(*ends).to_numpy() for measure, ends in ranges.items()]
        met[name] = np.all(within, axis=0).mean() if within else np.nan
    return Exposure(
        table=pd.DataFrame(list(rows.values()), pd.MultiIndex.from_tuples(rows, names=["regimen", "measure"])),
        subjects=pd.concat(people, names=["regimen"]).reset_index(level=0).reset_index(drop=True),
        profiles=pd.concat(profiles, names=["regimen"]).reset_index(level=0).reset_index(drop=True),
        attainment=pd.Series(met, name="attainment"),
        target=ranges,
        endpoint=plan.endpoint.name,
        level=level,
        notes=(f"Measured over: {'; '.join(windows)}.", *tail_remarks(spec), *[NO_MEANS] * heavy),
        seed=plan.case.seed,
    )


def checked_ranges(given: Any, known: Iterable[str], what: str) -> Ranges:
    """From a mapping of names to (low, high), where None leaves a side open."""
    if not isinstance(given, Mapping | None):
        raise OptionError(f"{what}= maps names to ranges, as in {{'trough': (10, 20)}}, but is {given!r}.")
    ranges = {}
    for name, ends in (given or {}).items():
        if name not in known:
            raise OptionError(f"{what}= names {name!r}, but can name only {', '.join(known)}.")
        if not isinstance(ends, tuple | list) or len(ends) != 2:
            raise OptionError(f"{what}[{name!r}] is (low, high), with None for an open side, not {ends!r}.")
        low, high = (
            edge if end is None or end == edge else finite(end, f"An end of {what}[{name!r}]")
            for end, edge in zip(ends, (-np.inf, np.inf), strict=True)
        )
        if low >= high:
            raise OptionError(f"{what}[{name!r}] is (low, high), with the lower end first, not {ends!r}.")
        ranges[name] = low, high
    return ranges


def quantile_row(values: pd.Series, levels: list[float]) -> dict[str, float]:
    quantiles = np.nanquantile(values.to_numpy(float), levels, method="inverted_cdf")
    return {"median" if p == 0.5 else f"{100 * p:.4g}%": q for p, q in zip(levels, quantiles, strict=True)}


def shares_row(values: pd.Series, low: float, high: float) -> dict[str, float]:
    return {"below": (values < low).mean(), "within": values.between(low, high).mean(), "above": (values > high).mean()}


def _simulate(plan: Regimen, subjects: int, levels: list[float]) -> tuple[pd.DataFrame, pd.DataFrame]:
    rounds, frames, curves = plan.rounds(subjects), [], []
    times = plan.case.table.time
    longest = int(np.argmax(times[plan.last] - times[plan.first]))
    grid = np.unique(times[plan.first[longest] : plan.last[longest] + 1])
    with Progress("exposure", "rounds", len(rounds)) as progress:
        for number, replicates in enumerate(rounds):
            paths = plan.case.simulate(replicates, "exposure", number).paths
            centres = plan.centres(paths)
            frames.append(plan.measure(paths, centres))
            if not number:
                curves = _curves(plan, paths, centres, grid)
            progress.advance()
    quantiles = pd.DataFrame(np.array(curves)).quantile(levels).to_numpy()
    profile = pd.DataFrame({"TIME": grid} | dict(zip(("low", "median", "high"), quantiles, strict=True)))
    return pd.concat(frames, ignore_index=True), profile


def _curves(plan: Regimen, paths: Paths, centres: Floats, grid: Floats) -> list[Floats]:
    """Some of the paths on one grid, up to any restart of their clock."""
    entries = np.flatnonzero(plan.watched[paths.rows])
    pieces, curves = np.split(entries, np.flatnonzero(np.diff(paths.path[entries])) + 1), []
    for piece in pieces[:: len(pieces) // _CURVES_KEPT + 1]:
        time = plan.case.table.time[paths.rows[piece]]
        rising = np.logical_and.accumulate(np.diff(time, prepend=time[0]) >= 0)
        curves.append(np.interp(grid, time[rising], centres[piece][rising], np.nan, np.nan))
    return curves
