"""Where the system noise pushed the paths.

The push is a path less the path that the same effects give with no noise. If subjects are all pushed the same way at
the same time, the noise is standing in for something that the drift lacks.

Pushes are skewed, and need not have mean zero, so the test uses the lean: the expected sign of a path given the data
less a path of the same effects with fresh noise. Under the model the two are exchangeable, so its mean is zero.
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
from pkfilter.diagnostics.smoothing import on_fine_grid, subject_draws
from pkfilter.display import Tabular
from pkfilter.errors import ModelError
from pkfilter.model.expression import leaf

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ALARM = 0.01  # for all the bins together


@dataclass(frozen=True, eq=False, repr=False)
class SystemNoise(Tabular):
    """`table` has a row for each noisy state and time bin: the mean `push` over subjects, with its `se`.

    `lean` runs from −1, if every path lies below what fresh noise gives, to 1; `p` tests it against 0. With Student-t
    effects the push may have no mean, so `push` is the median. `paths` has each subject's values on the fine grid.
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
            way = np.sign(rows["lean"]) * (rows["p"] < _ALARM / len(self.table))
            for _, run in rows[way != 0].groupby((way != way.shift()).cumsum()):
                found.append(
                    f"{state} was pushed {'up' if run['lean'].iloc[0] > 0 else 'down'} from {run['first'].min():.3g} "
                    f"to {run['last'].max():.3g} across subjects (p = {run['p'].min():.2g})."
                )
        return found

    def heading(self) -> str:
        return f"The {self.average} push of the system noise, by {AXES[self.axis]}; seed {self.seed}"

    def shown(self) -> pd.DataFrame:
        return self.table.drop(columns="time").set_index("state").dropna(axis=1, how="all")

    def remarks(self) -> list[str]:
        verdict = (
            "A shared push is structure that the drift lacks." if self.faults else "No shared push is significant."
        )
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
    bins: int | Sequence[float] = 24,
    points: int = 60,
    draws: int = 512,
    seed: int | None = None,
) -> SystemNoise:
    """How far the noise moved each state that it acts on, given the data, by subject and across subjects.

    `bins` is a number of bins or their edges, on the `axis` "time" or "dose" (the time after the latest dose).
    """
    case = Case.of(model, data, params, seed)
    states = {state.name: leaf("state", state.name) for state in case.spec.states if state.diffusion}
    if not states:
        raise ModelError("The model has no system noise, or its size is 0 at these values.")
    fine = on_fine_grid(with_paths(case.on(case.table.take(np.unique(case.binding.subject[case.observed])))), points)
    times, subject = clock(fine.binding, axis), fine.binding.subject
    # After a subject's last observation the data say nothing new.
    last = np.maximum.reduceat(np.where(fine.table.observed, np.arange(len(times)), 0), fine.table.offsets[:-1])
    seen = np.flatnonzero(np.arange(len(times)) <= last[subject])
    number = bin_numbers(times[seen], bins)
    pushes, leans = np.empty((2, len(states), len(times)))
    for rows, weights, (drawn, quiet, fresh) in subject_draws(fine, list(states.values()), draws, fresh=True):
        pushes[:, rows], leans[:, rows] = weights @ (drawn - quiet), weights @ np.nan_to_num(np.sign(drawn - fresh))
    columns = {"ID": fine.table.subjects[subject[seen]], "time": times[seen], "bin": number}
    parts = [
        pd.DataFrame({"state": name, **columns, "push": push[seen], "lean": lean[seen]})
        for name, push, lean in zip(states, pushes, leans, strict=True)
    ]
    paths = pd.concat(parts, ignore_index=True)
    heavy = bool(heavy_effects(case.spec))
    notes = tail_remarks(case.spec) if heavy else ()
    table = _across_subjects(paths[paths["bin"] >= 0], heavy)
    return SystemNoise(table, paths.drop(columns="bin"), axis, "median" if heavy else "mean", notes, case.seed)


def _across_subjects(paths: pd.DataFrame, heavy: bool) -> pd.DataFrame:
    table = paths.groupby(["state", "bin"])["time"].agg(time="mean", first="min", last="max")
    cells = paths.groupby(["state", "bin", "ID"])[["push", "lean"]].mean().groupby(["state", "bin"])
    count, mean, error = cells.size(), cells.mean(), cells.sem()
    push, se = (cells["push"].median(), np.nan) if heavy else (mean["push"], error["push"])
    p = 2 * stdtr(count - 1, -(mean["lean"] / error["lean"]).abs())
    return table.assign(subjects=count, push=push, se=se, lean=mean["lean"], p=p).reset_index().drop(columns="bin")
