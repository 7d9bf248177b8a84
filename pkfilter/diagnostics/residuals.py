"""Residuals that are standard normal under the model, system noise and censoring included."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.linalg import solve_triangular
from scipy.special import ndtri

from pkfilter.data.regimen import counted
from pkfilter.diagnostics.bins import AXES, clock
from pkfilter.diagnostics.case import Case
from pkfilter.diagnostics.normality import MEANINGS, check_normality
from pkfilter.diagnostics.one_step import predictive_shares
from pkfilter.diagnostics.replicates import replicate
from pkfilter.diagnostics.rows import time_after_dose
from pkfilter.display import Tabular
from pkfilter.errors import OptionError
from pkfilter.filters.grid import Floats
from pkfilter.kernels.random import derive_all, stream, subject_keys, uniforms

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ALARM = 0.01  # for all the tests together
_CALIBRATING = 200  # simulated studies whose own NPDE calibrate the checks


@dataclass(frozen=True, eq=False, repr=False)
class Residuals(Tabular):
    """`table` has a row for each observation. `checks` tests each endpoint's against independent N(0, 1) numbers."""

    table: pd.DataFrame
    checks: pd.DataFrame
    kind: str
    axis: str
    seed: int

    @property
    def times(self) -> pd.Series:
        return self.table["TIME"] if self.axis == "time" else self.table["TAD"].fillna(0)

    @property
    def faults(self) -> list[str]:
        """What the checks reject, at 1% for all of them together."""
        tested = self.checks[[f"p_{name}" for name in MEANINGS]]
        limit = _ALARM / tested.size
        return [
            f"{endpoint}: {meaning} (p = {p:.2g})."
            for endpoint, row in tested.iterrows()
            for meaning, p in zip(MEANINGS.values(), row, strict=True)
            if p < limit
        ]

    def heading(self) -> str:
        return f"{self.kind}: {len(self.table):,} observations, trend over {AXES[self.axis]}; seed {self.seed}"

    def shown(self) -> pd.DataFrame:
        return self.checks

    def remarks(self) -> list[str]:
        return self.faults or ["No check finds a departure from independent standard normal numbers."]

    def plot(self) -> Figure:
        """For each endpoint: the residuals against time and against PRED, and a normal quantile plot."""
        from pkfilter.report.diagnostic_plots import plot_residuals

        return plot_residuals(self)


def residuals(
    model: Any,
    data: Any = None,
    params: Mapping[str, float] | None = None,
    *,
    axis: str = "time",
    history: int = 32,
    draws: int = 1024,
    seed: int | None = None,
) -> Residuals:
    """One-step-ahead quantile residuals: Φ⁻¹ of P(Y ≤ y | the subject's earlier observations), over effects and path.

    A censored or discrete value gets a random quantile within its mass. A subject with more than `history`
    observations has each later one predicted from the last `history`/2 to `history`, which keeps the cost in bounds.
    `axis` is "time" or "dose", for the trend test and the plot.
    """
    case = Case.of(model, data, params, seed)
    clock(case.binding, axis)
    below, at, above = predictive_shares(case, counted(history, "history", 2), counted(draws, "draws", 64))
    u = _uniforms(case, "one step")
    below, above = below + u * at, above + (1 - u) * at
    normal = np.where(below < above, 1, -1) * ndtri(np.maximum(np.minimum(below, above), 1e-300))
    return _result(case, normal[None], "One-step-ahead quantile residuals", axis)


def npde(
    model: Any,
    data: Any = None,
    params: Mapping[str, float] | None = None,
    *,
    axis: str = "time",
    replicates: int = 1000,
    seed: int | None = None,
) -> Residuals:
    """Normalised prediction distribution errors: each value's rank among simulated ones, after decorrelation.

    Values become normal scores before they are decorrelated, so heavy tails do no harm. Censored and discrete values
    tie with simulated ones, and the ties are broken at random. The column `npd` has the scores before decorrelation.
    """
    case = Case.of(model, data, params, seed)
    clock(case.binding, axis)
    if counted(replicates, "replicates") < _CALIBRATING:
        raise OptionError(f"NPDE need at least {_CALIBRATING} replicates, not {replicates}.")
    values = replicate(case, replicates, "npde").values
    normal, marginal = np.empty((1 + _CALIBRATING, values.shape[1])), np.empty(values.shape[1])
    ends = np.searchsorted(case.observed, case.table.offsets)
    run = replicates // 40  # a long record is decorrelated in runs, each against the run before it too
    for label, begin, end in zip(case.table.subjects, ends[:-1], ends[1:], strict=True):
        scores = _normal_scores(values[:, begin:end], np.random.default_rng(stream(case.seed, "npde", label)))
        marginal[begin:end] = scores[0]
        for first in range(0, end - begin, run):
            part = scores[:, max(first - run, 0) : first + run]
            root = np.linalg.cholesky(part.T @ part / len(part) + 1e-9 * np.eye(part.shape[1]))
            white = solve_triangular(root, part.T, lower=True)[min(first, run) :]
            ranks = white.argsort(axis=1).argsort(axis=1)[:, : len(normal)]
            normal[:, begin + first : begin + first + len(white)] = ndtri((ranks.T + 0.5) / len(values))
    result = _result(case, normal, "NPDE", axis)
    result.table["npd"] = marginal
    return result


def _normal_scores(values: Floats, generator: np.random.Generator) -> Floats:
    order = np.lexsort((generator.random(values.shape), values), axis=0)
    scores = np.empty(values.shape)
    np.put_along_axis(scores, order, ndtri((np.arange(len(values))[:, None] + 0.5) / len(values)), axis=0)
    return scores


def _uniforms(case: Case, purpose: str) -> Floats:
    """By observation, from its subject's own stream."""
    subject = case.binding.subject[case.observed]
    keys = derive_all(subject_keys(case.table.subjects), stream(case.seed, purpose))[subject]
    return uniforms(derive_all(keys, np.arange(len(subject)) - np.searchsorted(subject, subject)))


def _result(case: Case, normal: Floats, kind: str, axis: str) -> Residuals:
    """From the residuals [study, observation], where study 0 is the real one."""
    table = case.observations()
    table.insert(2, "TAD", time_after_dose(case.binding)[case.observed])
    times, subjects = clock(case.binding, axis)[case.observed], case.binding.subject[case.observed]
    checks = {
        name: check_normality(normal[:, rows], times[rows], subjects[rows])
        for name, rows in table.groupby("endpoint", sort=False).indices.items()
    }
    return Residuals(table.assign(residual=normal[0]), pd.DataFrame.from_dict(checks, "index"), kind, axis, case.seed)
