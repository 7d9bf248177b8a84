"""The predicted variance over time, split by the level that it comes from.

With m the mean of an observation Y given its path, and η the effects, the law of total variance gives

    Var Y = Var E[m | η] + E Var(m | η) + E Var(Y | path).

Each simulated subject has two paths, and each path two independent sets of assay errors. The products below pair only
independent sets, so every part is unbiased.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from pkfilter.data.limits import MAX_ROWS, check_size
from pkfilter.data.regimen import counted
from pkfilter.diagnostics.case import Case
from pkfilter.diagnostics.heavy import heavy_effects, tail_remarks
from pkfilter.diagnostics.replicates import run_again
from pkfilter.diagnostics.smoothing import on_fine_grid
from pkfilter.display import Tabular
from pkfilter.errors import OptionError
from pkfilter.filters.grid import Floats
from pkfilter.kernels.random import stream
from pkfilter.model.functions import truncate_roots
from pkfilter.model.laws import Custom

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PARTS = ("between", "system", "assay")
_SCALES = {"linear": "the values", "log": "the logs of the values", "rank": "the values' normal scores"}


@dataclass(frozen=True, eq=False, repr=False)
class VarianceSplit(Tabular):
    """`table` has, by endpoint and time, the `total` variance and the shares `between`, `system` and `assay`."""

    table: pd.DataFrame
    subject: Any
    scale: str
    notes: tuple[str, ...]
    seed: int

    def heading(self) -> str:
        return f"Shares of the variance of {_SCALES[self.scale]}, dosed as subject {self.subject}; seed {self.seed}"

    def shown(self) -> pd.DataFrame:
        sampled = self.table[self.table["sampled"]].drop_duplicates(["endpoint", "TIME"])
        return sampled.drop(columns="sampled").set_index(["endpoint", "TIME"])

    def remarks(self) -> list[str]:
        return list(self.notes)

    def plot(self) -> Figure:
        """For each endpoint, the three shares over time, and the SD of each part."""
        from pkfilter.report.exposure_plots import plot_variance_split

        return plot_variance_split(self)


def variance_split(
    model: Any,
    data: Any = None,
    params: Mapping[str, float] | None = None,
    *,
    subject: Any = None,
    scale: str | None = None,
    points: int | None = None,
    replicates: int | None = None,
    seed: int | None = None,
) -> VarianceSplit:
    """The between-subject, system-noise and assay parts of a new observation's variance, over time.

    The doses and covariates are those of one `subject` of the data or design, by default the first with the most
    samples. Subgroups and occasions count as between subjects. `scale` is "linear", "log" or "rank" (normal scores).
    It is "linear" by default, but "rank" with Student-t effects, under which the values may have no variance.
    There are 60 `points` and 4,000 `replicates` by default, but 15 and 400 with a custom law, which is slow to draw.
    """
    case = Case.of(model, data, params, seed)
    slow = any(isinstance(endpoint.law, Custom) for endpoint in case.spec.endpoints)
    points = (15 if slow else 60) if points is None else points
    replicates = counted((400 if slow else 4000) if replicates is None else replicates, "replicates", 100)
    heavy = bool(heavy_effects(case.spec))
    scale = ("rank" if heavy else "linear") if scale is None else scale
    if not isinstance(scale, str) or scale not in _SCALES:
        raise OptionError(f"scale is 'linear', 'log' or 'rank', not {scale!r}.")
    if heavy and scale != "rank":
        raise OptionError("With Student-t effects the variance of the values may be infinite. Use scale='rank'.")
    if subject is None:
        subject = case.table.subjects[np.bincount(case.binding.subject, case.table.evid == 0).argmax()]
    fine = on_fine_grid(case.only([subject]), points)
    table = fine.table
    check_size("rows to simulate", len(table) * replicates, 2 * MAX_ROWS)
    first = fine.simulate(replicates, "variance").paths
    runs = [first]
    if case.spec.is_stochastic:
        runs.append(run_again(fine.launcher, first, first.normals, case.seed, "variance"))
        runs[1].refuse_undefined()
    # [set, antithetic pair, subject, 1]: both paths take the same errors, so that no noise gives no system part.
    uniform = np.random.default_rng(stream(case.seed, "variance")).uniform(1e-12, 1, (2, replicates, 1))
    probabilities, frames = np.stack([uniform, 1 - uniform], axis=1), []
    for i, endpoint in enumerate(case.spec.endpoints):
        exprs = [truncate_roots(feature) for feature in endpoint.law.features]
        with np.errstate(all="ignore"):
            features = [[x.reshape(replicates, -1) for x in paths.evaluate(exprs)] for paths in runs]
            values = np.stack([endpoint.law.quantile(probabilities, each) for each in features])[[0, -1]]
            parts = np.maximum(_parts(_rescaled(values, scale, endpoint.name)), 0)
            shares = dict(zip(PARTS, parts / parts.sum(axis=0), strict=True))
        sampled = (table.evid == 0) & (fine.launcher.grid.timeline.endpoint == i)
        columns = {"endpoint": endpoint.name, "TIME": table.time, "sampled": sampled, "total": parts.sum(axis=0)}
        frames.append(pd.DataFrame(columns | shares))
    notes = tail_remarks(case.spec) if heavy else ()
    return VarianceSplit(pd.concat(frames, ignore_index=True), table.subjects[0], scale, notes, case.seed)


def _rescaled(values: Floats, scale: str, name: str) -> Floats:
    if scale == "rank":
        from scipy.stats import rankdata

        pooled = values.reshape(-1, values.shape[-1])
        return ndtri((rankdata(pooled, axis=0) - 0.5) / len(pooled)).reshape(values.shape)
    if scale == "log" and (values < 0).any():
        raise OptionError(f"The model gives negative values of {name}, which have no log. Use scale='rank'.")
    return np.log(values) if scale == "log" else values


def _parts(values: Floats) -> Floats:
    """[part, time] from values [path, set, pair, subject, time]."""
    means = values.mean(axis=2)
    centred = means - means.mean(axis=2, keepdims=True)
    between = (centred[0, 0] * centred[1, 1] + centred[0, 1] * centred[1, 0]).mean(axis=0) / 2
    system = (means[0] - means[1]).prod(axis=0).mean(axis=0) / 2
    assay = ((values[:, 0] - values[:, 1]) ** 2).mean(axis=(0, 1, 2)) / 2
    return np.stack([between, system, assay])
