"""What `profile` returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from pkfilter.display import Tabular
from pkfilter.inference.result import Fit

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MEANINGS = {
    "bound": "reaches its bound before the likelihood has dropped to the cut-off",
    "flat": "is not limited by the data: the profile levels off inside the cut-off",
    "failed": "could not be followed to the cut-off, so that end is unknown",
}
_BETTER = "A better optimum was found on the way. This result is about it, and .better is that fit."


class Sides(NamedTuple):
    low: Any
    high: Any


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Tabular):
    """The profile of one quantity.

    The `status` of a side is "found", "bound", "flat" or "failed". A flat side ends at the parameter's limit, which may
    be infinite, and a failed one at NaN. `mcse` is the Monte Carlo error of each end, in the quantity's own units.

    `table` has a row for each point: the `value`, the `loglik` and its `drop` from the maximum (NaN where the point
    failed), and the drop's `mcse` where independent draws measured it. `params` has the parameters on the same rows.
    """

    name: str
    estimate: float
    level: float
    cutoff: float  # the drop at the ends
    interval: Sides
    status: Sides
    mcse: Sides
    table: pd.DataFrame
    params: pd.DataFrame
    better: Fit | None
    evaluations: int
    seed: int

    def heading(self) -> str:
        ends = [
            f"{end:.4g}" + (f" ± {error:.2g}" if status == "found" else f" ({status})")
            for end, error, status in zip(self.interval, self.mcse, self.status, strict=True)
        ]
        return f"Profile of {self.name} = {self.estimate:.4g}: {100 * self.level:g}% interval {ends[0]} to {ends[1]}"

    def side_remarks(self) -> list[str]:
        sides = zip(("Downward", "Upward"), self.status, strict=True)
        return [f"{side}, {self.name} {_MEANINGS[status]}." for side, status in sides if status != "found"]

    def remarks(self) -> list[str]:
        return self.side_remarks() + [_BETTER] * (self.better is not None)

    def plot(self) -> Figure:
        return Profiles({self.name: self}).plot()


@dataclass(frozen=True, eq=False, repr=False)
class Profiles(Tabular, Mapping[str, Profile]):
    """Profiles by name. `table` has a row for each."""

    profiles: Mapping[str, Profile]

    def __getitem__(self, name: str) -> Profile:
        return self.profiles[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.profiles)

    def __len__(self) -> int:
        return len(self.profiles)

    @property
    def _first(self) -> Profile:
        return next(iter(self.values()))

    @property
    def better(self) -> Fit | None:
        return self._first.better

    @property
    def seed(self) -> int:
        return self._first.seed

    @property
    def table(self) -> pd.DataFrame:  # type: ignore[override]
        columns = ["estimate", "low", "high", "status_low", "status_high", "mcse_low", "mcse_high"]
        return pd.DataFrame([(p.estimate, *p.interval, *p.status, *p.mcse) for p in self.values()], list(self), columns)

    def heading(self) -> str:
        return f"{100 * self._first.level:g}% profile intervals"

    def remarks(self) -> list[str]:
        return [remark for p in self.values() for remark in p.side_remarks()] + [_BETTER] * (self.better is not None)

    def plot(self) -> Figure:
        from pkfilter.report.profile_plots import plot_profiles

        return plot_profiles(list(self.values()))


@dataclass(frozen=True, eq=False, repr=False)
class Contour(Tabular):
    """The joint confidence region of two quantities, by the χ²(2) cut-off.

    `table` has the points of its edge in order, each with its Monte Carlo errors and its `status`. A point whose status
    is "flat" is only as far as the search went: the region is open there.
    """

    estimate: pd.Series
    level: float
    table: pd.DataFrame
    better: Fit | None
    evaluations: int
    seed: int

    @property
    def status(self) -> tuple[str, ...]:
        return tuple(self.table.iloc[:, -1])

    def heading(self) -> str:
        return f"{100 * self.level:g}% likelihood contour of {' and '.join(self.estimate.index)}"

    def remarks(self) -> list[str]:
        remarks = [f"In some directions the region {_MEANINGS[s]}." for s in _MEANINGS if s in self.status]
        return remarks + [_BETTER] * (self.better is not None)

    def plot(self) -> Figure:
        from pkfilter.report.profile_plots import plot_contour

        return plot_contour(self)
