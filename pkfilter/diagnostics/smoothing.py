"""Each subject's latent path, given all its data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from pkfilter.data.regimen import counted
from pkfilter.diagnostics.case import Case, fraction
from pkfilter.diagnostics.conditioning import condition, with_paths
from pkfilter.diagnostics.replicates import run_again
from pkfilter.diagnostics.rows import refined
from pkfilter.display import Tabular
from pkfilter.errors import OptionError
from pkfilter.filters.grid import Floats
from pkfilter.model.expression import Expr, leaf
from pkfilter.model.functions import truncate_roots
from pkfilter.model.spec import Spec
from pkfilter.progress import Progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SubjectDraws(NamedTuple):
    rows: slice  # of the fine table
    weights: Floats
    paths: list[Floats]  # each [quantity, draw, row]


def path_quantities(spec: Spec) -> dict[str, Expr]:
    """The centre of each endpoint, then each state."""
    found = {endpoint.name: truncate_roots(endpoint.law.centre) for endpoint in spec.endpoints}
    return found | {s.name + " (state)" * (s.name in found): leaf("state", s.name) for s in spec.states}


def on_fine_grid(case: Case, points: int) -> Case:
    return case.on(refined(case.binding, counted(points, "points")))


def subject_draws(fine: Case, exprs: list[Expr], draws: int, fresh: bool = False) -> Iterator[SubjectDraws]:
    """Weighted draws of `exprs` at every row, subject by subject.

    The paths are those given the data, those of the same effects with no noise and, if asked, those with `fresh` noise.
    """
    offsets = fine.table.offsets
    still = fine.without_noise.launcher
    found = condition(fine, np.ones(len(fine.table), bool))
    with Progress("paths", "subjects", fine.table.n_subjects) as progress:
        for part, paths in found.draws(counted(draws, "draws", 64)):
            quiet = run_again(still, paths, paths.normals) if fine.spec.is_stochastic else paths
            kinds = [paths, quiet]
            if fresh:
                kinds.append(run_again(found.tuned.sampler.modes.launcher, paths, paths.normals, fine.seed, "fresh"))
            for subject, first, count in zip(*np.unique(part.subject, True, return_counts=True), strict=True):
                weights, length = part.weights[first : first + count], offsets[subject + 1] - offsets[subject]
                kept = np.flatnonzero(weights > 0)
                entries = np.searchsorted(paths.path, first) + kept[:, None] * length + np.arange(length)
                rows = slice(offsets[subject], offsets[subject + 1])
                yield SubjectDraws(rows, weights[kept], [np.stack(kind.evaluate(exprs, entries)) for kind in kinds])
                progress.advance()


def weighted_quantiles(values: Floats, weights: Floats, levels: list[float]) -> Floats:
    """[level, quantity, row] from values [quantity, draw, row]."""
    values = np.ascontiguousarray(values.swapaxes(1, 2))
    order = np.argsort(values, axis=2)
    reached = np.cumsum(weights[order], axis=2)
    ranks = np.stack([(reached < level * weights.sum()).sum(axis=2) for level in levels], axis=2)
    return np.moveaxis(np.take_along_axis(values, np.take_along_axis(order, ranks, axis=2), axis=2), 2, 0)


@dataclass(frozen=True, eq=False, repr=False)
class SmoothedPaths(Tabular):
    """`table` has a row for each subject, quantity (an endpoint's centre or a state) and time.

    It gives the path's `median`, and its band from `low` to `high`. `quiet` is the median of the paths that the same
    effects give with no system noise. `observations` has the data, with the median path as IPRED. `ess` is, by ID, the
    effective number of draws.
    """

    table: pd.DataFrame
    observations: pd.DataFrame
    ess: pd.Series
    level: float
    seed: int

    def heading(self) -> str:
        return f"Smoothed paths of {len(self.ess):,} subjects, with {self.level:.0%} bands; seed {self.seed}"

    def shown(self) -> pd.DataFrame:
        return self.observations.head(12)

    def remarks(self) -> list[str]:
        remarks = [f"The table has {len(self.table):,} rows, for {', '.join(self.table['quantity'].unique())}."]
        if self.ess.min() < 50:
            remarks.append(f"Subject {self.ess.idxmin()} has only {self.ess.min():.0f} effective draws. Raise draws=.")
        return remarks

    def plot(self, quantity: str | None = None, subjects: Any = None, log: bool = False) -> Figure:
        """One endpoint or state, by default the first endpoint, for `subjects`, by default the first 12."""
        from pkfilter.report.individual_plots import plot_paths

        known = self.table["quantity"].unique().tolist()
        if quantity is not None and quantity not in known:
            raise OptionError(f"quantity is one of {', '.join(known)}, not {quantity!r}.")
        labels = list(self.ess.index[:12] if subjects is None else np.atleast_1d(subjects).tolist())
        if unknown := [label for label in labels if label not in self.ess.index]:
            raise OptionError(f"There is no smoothed path for subject {unknown[0]!r}.")
        return plot_paths(self, quantity or known[0], labels, log)


def smooth(
    model: Any,
    data: Any = None,
    params: Mapping[str, float] | None = None,
    *,
    subjects: Any = None,
    points: int = 100,
    level: float = 0.9,
    draws: int = 1024,
    seed: int | None = None,
) -> SmoothedPaths:
    """The latent paths of `subjects` (IDs; by default all) at about `points` times each, given all their data.

    The band covers the uncertainty of the effects and of the system noise, at the given population values.
    """
    case, level = Case.of(model, data, params, seed), fraction(level, "level")
    case = with_paths(case) if subjects is None else with_paths(case).only(subjects)
    fine, quantities = on_fine_grid(case, points), path_quantities(case.spec)
    table, n = fine.table, len(quantities)
    bands, ess = np.empty((4, n, len(table))), []
    for rows, weights, (paths, quiet) in subject_draws(fine, list(quantities.values()), draws):
        bands[:3, :, rows] = weighted_quantiles(paths, weights, [(1 - level) / 2, 0.5, (1 + level) / 2])
        bands[3, :, rows] = weighted_quantiles(quiet, weights, [0.5])[0]
        ess.append(1 / (weights @ weights))
    columns = {
        "ID": np.tile(table.subjects[fine.binding.subject], n),
        "quantity": np.repeat(np.array(list(quantities), object), len(table)),
        "TIME": np.tile(table.time, n),
    }
    frame = pd.DataFrame(columns | dict(zip(("low", "median", "high", "quiet"), bands.reshape(4, -1), strict=True)))
    frame = frame.take(np.argsort(np.tile(fine.binding.subject, n), kind="stable")).reset_index(drop=True)
    if table.n_observations:
        observations = case.observations().assign(IPRED=bands[1, case.endpoint, table.observed])
    else:
        observations = pd.DataFrame(columns=["ID", "TIME", "endpoint", "DV", "CENS", "PRED", "IPRED"])
    return SmoothedPaths(frame, observations, pd.Series(ess, table.subjects, name="ess"), level, case.seed)
