"""Visual predictive checks: percentiles of the data beside those of simulated studies."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pkfilter.data.regimen import finite
from pkfilter.diagnostics.bins import AXES, bin_numbers, clock
from pkfilter.diagnostics.case import Case, fraction
from pkfilter.diagnostics.replicates import replicate
from pkfilter.display import Tabular
from pkfilter.errors import OptionError
from pkfilter.filters.grid import Floats
from pkfilter.model.laws import Bernoulli

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CENSORED = {1: "below limit", -1: "above limit"}
_MOST_STRATA = 12
_MOST_NUMBERS = 6  # a column with more is a measurement, not a set of codes


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveCheck(Tabular):
    """`table` has a row for each endpoint, stratum, bin and statistic.

    It gives the `observed` value, and the `low`, `median` and `high` of that statistic over the simulated studies.
    `points` has the observations, as they were binned and corrected.
    """

    table: pd.DataFrame
    points: pd.DataFrame
    corrected: bool
    axis: str
    level: float
    replicates: int
    seed: int

    def heading(self) -> str:
        kind = "Prediction-corrected visual" if self.corrected else "Visual"
        return f"{kind} predictive check over {AXES[self.axis]}: {self.replicates:,} studies; seed {self.seed}"

    def shown(self) -> pd.DataFrame:
        groups = self.table.groupby(["endpoint", "stratum", "statistic"], sort=False)
        return groups.agg(bins=("outside", "size"), outside=("outside", "sum"))

    def remarks(self) -> list[str]:
        return [
            f"{self.table['outside'].sum()} of {len(self.table)} observed statistics lie outside their "
            f"{self.level:.0%} bands; up to {(1 - self.level) * len(self.table):.1f} are expected by chance."
        ]

    def plot(self, log: bool = False) -> Figure:
        """A panel for each endpoint and stratum, and one for its censored share. `log` sets the scale of the values."""
        from pkfilter.report.diagnostic_plots import plot_predictive_check

        return plot_predictive_check(self, log)


def vpc(
    model: Any,
    data: Any = None,
    params: Mapping[str, float] | None = None,
    *,
    corrected: bool = False,
    by: str | None = None,
    bins: int | Sequence[float] | None = None,
    axis: str = "time",
    percentiles: Sequence[float] = (5, 50, 95),
    level: float = 0.95,
    replicates: int = 500,
    seed: int | None = None,
) -> PredictiveCheck:
    """A visual predictive check. Censored values, observed or simulated, stand at their limit.

    `corrected` multiplies each continuous value by its bin's median PRED over its own PRED, for studies with unequal
    doses or covariates. `by` is a column to stratify on; one with over 6 different numbers is cut into thirds.
    `bins` is a number of bins or their edges, on the `axis` "time" or "dose" (the time after the latest dose).
    """
    case, level = Case.of(model, data, params, seed), fraction(level, "level")
    wanted = [finite(p, "A percentile") for p in np.atleast_1d(percentiles).tolist()]
    if not wanted or not all(0 < p < 100 for p in wanted):
        raise OptionError(f"percentiles= takes numbers between 0 and 100, such as (5, 50, 95), not {percentiles!r}.")
    points = case.observations().assign(time=clock(case.binding, axis)[case.observed], stratum=_strata(case, by))
    points["bin"] = points.groupby(["endpoint", "stratum"], observed=True)["time"].transform(
        lambda times: bin_numbers(times.to_numpy(), bins)
    )
    points = points[points["bin"] >= 0]
    if points.empty:
        raise OptionError(f"No observation lies within the edges in bins=, {bins!r}.")
    copies, laws, rows = replicate(case, replicates, "vpc"), {e.name: e.law for e in case.spec.endpoints}, []
    for (endpoint, stratum), panel in points.groupby(["endpoint", "stratum"], observed=True):
        law, sides = laws[endpoint], [side for side in CENSORED if (copies.sides[:, panel.index] == side).any()]
        for _, cell in panel.groupby("bin"):
            values = copies.values[:, cell.index]
            if corrected and not law.discrete:
                copies.values[:, cell.index] = values = _corrected(values, cell["PRED"].to_numpy())
            if isinstance(law, Bernoulli):
                statistics = {"share of 1": values.mean(axis=1)}
            else:
                statistics = dict(zip((f"{p:g}%" for p in wanted), np.percentile(values, wanted, axis=1), strict=True))
            statistics |= {CENSORED[side]: (copies.sides[:, cell.index] == side).mean(axis=1) for side in sides}
            place = (endpoint, stratum, cell["time"].median(), cell["time"].min(), cell["time"].max(), len(cell))
            for name, statistic in statistics.items():
                band = np.quantile(statistic[1:], [(1 - level) / 2, 0.5, (1 + level) / 2])
                rows.append((*place, name, statistic[0], *band, not band[0] <= statistic[0] <= band[2]))
    columns = "endpoint stratum time first last n statistic observed low median high outside"
    points = points.assign(value=copies.values[0, points.index]).reset_index(drop=True)
    return PredictiveCheck(
        pd.DataFrame(rows, columns=columns.split()), points, bool(corrected), axis, level, replicates, case.seed
    )


def _corrected(values: Floats, predicted: Floats) -> Floats:
    """Bergstrand's correction. Where a prediction is not positive a ratio means nothing, so the value is left alone."""
    positive = predicted > 0
    return values * np.divide(
        np.median(predicted[positive]) if positive.any() else 1, predicted, np.ones(len(predicted)), where=positive
    )


def _strata(case: Case, by: str | None) -> pd.Categorical:
    if by is None:
        return pd.Categorical(["all"] * len(case.observed))
    if not isinstance(by, str):
        raise OptionError(f"by= is the name of one column, not {by!r}.")
    column = case.table.column(by).groupby(case.binding.subject).ffill().take(case.observed)
    numeric = pd.api.types.is_numeric_dtype(column)
    if column.nunique() <= (_MOST_NUMBERS if numeric else _MOST_STRATA):
        codes, levels = pd.factorize(column, sort=True)
        labels = [f"{by} = {level:g}" if isinstance(level, float) else f"{by} = {level}" for level in levels]
    elif numeric:
        cut, edges = pd.qcut(column, 3, labels=False, retbins=True, duplicates="drop")
        codes = cut.fillna(-1).to_numpy(np.int64)
        labels = [f"{by} {low:g} to {high:g}" for low, high in itertools.pairwise(edges)]
    else:
        raise OptionError(
            f"{by} has {column.nunique()} different values, and a check has at most {_MOST_STRATA} strata."
        )
    return pd.Categorical.from_codes(codes % (len(labels) + 1), [*labels, f"{by} missing"])
