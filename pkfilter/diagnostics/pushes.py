"""Where the system noise pushed the paths.

The push is a path less the path that the same effects give with no noise. Averaged over the subjects' posteriors it
has the mean that it has before any data, which is zero for a state whose drift is linear in it. If subjects are all
pushed the same way at the same time, the noise is standing in for something that the drift lacks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import stdtr

from pkfilter.diagnostics.bins import AXES, bin_numbers, clock
from pkfilter.diagnostics.case import Case
from pkfilter.diagnostics.conditioning import with_paths
from pkfilter.diagnostics.heavy import heavy_effects, tail_remarks
from pkfilter.diagnostics.smoothing import on_fine_grid, path_quantities, subject_draws
from pkfilter.display import Tabular
from pkfilter.errors import ModelError
from pkfilter.model.expression import leaf

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ALARM = 0.01  # for all the bins together


@dataclass(frozen=True, eq=False, repr=False)
class SystemNoise(Tabular):
    """`table` has a row for each noisy state and time bin: the mean `push` over subjects, with its `se` and `p`.

    With Student-t effects the push may have no mean, so `push` is the median and has no `se`; `p` still tests the
    mean's t ratio, which stays valid. `paths` has each subject's expected push on the fine grid.
    """

    table: pd.DataFrame
    paths: pd.DataFrame
    axis: str
    average: str
    notes: tuple[str, ...]
    seed: int

    @property
    def faults(self) -> list[str]:
        """The stretches of time in which the subjects were pushed the same way, at 1% for all bins together."""
        found = []
        for state, rows in self.table.groupby("state", sort=False):
            way = np.sign(rows["push"]) * (rows["p"] < _ALARM / len(self.table))
            for _, run in rows[way != 0].groupby((way != way.shift()).cumsum()):
                found.append(
                    f"{state} was pushed {'up' if run['push'].iloc[0] > 0 else 'down'} from {run['first'].min():.3g} "
                    f"to {run['last'].max():.3g} across subjects (p = {run['p'].min():.2g})."
                )
        return found

    def heading(self) -> str:
        return f"The {self.average} push of the system noise, by {AXES[self.axis]}; seed {self.seed}"

    def shown(self) -> pd.DataFrame:
        return self.table.drop(columns="time").set_index("state").dropna(axis=1, how="all")

    def remarks(self) -> list[str]:
        verdict = "A shared push is structure that the drift lacks." if self.faults else "No push is shared."
        return [*self.faults, verdict, *self.notes]

    def plot(self) -> Figure:
        """Each subject's push over time, with the average over subjects."""
        from pkfilter.report.individual_plots import plot_pushes

        return plot_pushes(self)


def system_noise(
    model: Any,
    data: Any = None,
    params: Mapping[str, float] | None = None,
    *,
    axis: str = "time",
    bins: int | Sequence[float] | None = None,
    points: int = 60,
    draws: int = 512,
    seed: int | None = None,
) -> SystemNoise:
    """How far the noise moved each state that it acts on, given the data, by subject and across subjects.

    `bins` is a number of bins or their edges, on the `axis` "time" or "dose" (the time after the latest dose).
    """
    case = Case.of(model, data, params, seed)
    symbols = {leaf("state", state.name) for state in case.spec.states if state.diffusion}
    if not symbols:
        raise ModelError("The model has no system noise, or its size is 0 at these values.")
    states = {name: expr for name, expr in list(path_quantities(case.spec).items())[len(case.spec.endpoints) :]}
    states = {name: expr for name, expr in states.items() if expr in symbols}
    fine = on_fine_grid(with_paths(case.on(case.table.take(np.unique(case.binding.subject[case.observed])))), points)
    times, subject = clock(fine.binding, axis), fine.binding.subject
    # After a subject's last observation the data say nothing new.
    last = np.maximum.reduceat(np.where(fine.table.observed, np.arange(len(times)), 0), fine.table.offsets[:-1])
    seen = np.flatnonzero(np.arange(len(times)) <= last[subject])
    number = bin_numbers(times[seen], bins)
    pushes = np.empty((len(states), len(times)))
    for rows, weights, drawn, quiet in subject_draws(fine, list(states.values()), draws):
        pushes[:, rows] = weights @ (drawn - quiet)
    columns = {"ID": fine.table.subjects[subject[seen]], "time": times[seen], "bin": number}
    parts = [
        pd.DataFrame({"state": name, **columns, "push": push[seen]}) for name, push in zip(states, pushes, strict=True)
    ]
    paths = pd.concat(parts, ignore_index=True)
    heavy = bool(heavy_effects(case.spec))
    notes = tail_remarks(case.spec) if heavy else ()
    table = _across_subjects(paths[paths["bin"] >= 0], heavy)
    return SystemNoise(table, paths.drop(columns="bin"), axis, "median" if heavy else "mean", notes, case.seed)


def _across_subjects(paths: pd.DataFrame, heavy: bool) -> pd.DataFrame:
    table = paths.groupby(["state", "bin"])["time"].agg(time="mean", first="min", last="max")
    cells = paths.groupby(["state", "bin", "ID"])["push"].mean().groupby(["state", "bin"])
    count, mean, error = cells.size(), cells.mean(), cells.sem()
    table = table.assign(subjects=count, push=cells.median() if heavy else mean, se=np.nan if heavy else error)
    return table.assign(p=2 * stdtr(count - 1, -(mean / error).abs())).reset_index().drop(columns="bin")
