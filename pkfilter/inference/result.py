"""`Fit`: estimates with their uncertainty, and all that is needed to go on from them."""

import math
from dataclasses import dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.data.table import EventTable
from pkfilter.files import PathLike
from pkfilter.filters.grid import Floats
from pkfilter.inference.individuals import individual_table
from pkfilter.inference.summary import notes, summarise
from pkfilter.likelihood.loglik import LogLikelihood
from pkfilter.likelihood.problem import Options, Problem
from pkfilter.likelihood.steps import choose_steps
from pkfilter.likelihood.tuning import Tuned, tune
from pkfilter.model.spec import Spec
from pkfilter.model.values import resolve


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A maximum-likelihood fit. It can stand wherever a model does, and then brings its estimates.

    `cov` covers the estimated parameters. The standard error is NaN for one that is fixed or on a bound, and infinite
    for one that the data cannot tell from the others in its group of `confounded`.
    """

    spec: Spec  # the model, with the estimates as its values
    data: EventTable
    options: Options
    loglik: LogLikelihood  # from fresh draws
    cov: pd.DataFrame
    on_bound: tuple[str, ...]
    confounded: tuple[tuple[str, ...], ...]
    n_parameters: int  # the number that were free
    evaluations: int
    failure: str | None  # why the search did not converge, if it did not
    se_method: str = "observed"  # "observed", "sandwich" or "bootstrap": where `cov` comes from
    bootstrap: pd.DataFrame | None = None  # a row per resample: the estimates, and whether it converged
    starts: pd.DataFrame | None = None  # a row per start of a search from several

    @property
    def converged(self) -> bool:
        return self.failure is None

    @property
    def seed(self) -> int:
        return self.options.seed

    @property
    def values(self) -> Floats:
        return resolve(self.spec)

    @property
    def params(self) -> pd.Series:
        return pd.Series(self.values, self.spec.names, name="estimate")

    @property
    def se(self) -> pd.Series:
        return pd.Series(np.sqrt(np.diag(self.cov)), self.cov.index, name="se").reindex(self.spec.names)

    @property
    def corr(self) -> pd.DataFrame:
        """The correlations of the estimates that have a finite standard error."""
        errors = self.se[np.isfinite(self.se)]
        return self.cov.loc[errors.index, errors.index] / np.outer(errors, errors)

    @property
    def aic(self) -> float:
        return 2 * self.n_parameters - 2 * self.loglik.value

    @property
    def bic(self) -> float:
        """With the number of subjects that have observations as n."""
        return math.log(len(self.problem.informative)) * self.n_parameters - 2 * self.loglik.value

    @cached_property
    def problem(self) -> Problem:
        return Problem(self.spec, self.data, self.options)

    @cached_property
    def tuned(self) -> Tuned:
        """Steps and proposals at the estimates."""
        return tune(*choose_steps(self.problem, self.values, self.problem.target), self.values, "estimates")

    @cached_property
    def _individuals(self) -> pd.DataFrame:
        return individual_table(self.tuned, self.values)

    @property
    def individuals(self) -> pd.DataFrame:
        """By ID: the effects' conditional means and SDs, subgroup probabilities and individual parameters."""
        return self._individuals.copy()

    def summary(self) -> str:
        return summarise(self)

    __repr__ = summary

    @property
    def table(self) -> pd.DataFrame:
        """By parameter: the estimate, its standard error, that error relative to it, and why there is none."""
        estimates, errors = self.params, self.se
        reasons = {name: "not identified" for name in errors.index[~np.isfinite(errors)]}
        reasons |= dict.fromkeys(self.on_bound, "on its bound")
        reasons |= {p.name: "fixed" for p in self.spec.parameters if p.fixed}
        note = [reasons.get(name, "") for name in estimates.index]
        columns = {"estimate": estimates, "se": errors, "rse": errors / estimates.abs(), "note": note}
        return pd.DataFrame(columns).rename_axis("parameter")

    def _repr_html_(self) -> str:
        head = "<br>".join(map(escape, self.summary().split("\n\n")[0].splitlines()))
        formats = {"estimate": "{:.4g}".format, "se": "{:.3g}".format, "rse": "{:.0%}".format}
        shown = self.table.rename_axis(None).to_html(formatters=formats, na_rep="", border=0)
        return f"<p>{head}</p>{shown}" + "".join(f"<p>{escape(note)}</p>" for note in notes(self))

    def plot(self, subjects: Any = None) -> Any:
        """The samples with their smoothed paths, for the IDs in `subjects` or the first twelve that have any."""
        from pkfilter.diagnostics.smoothing import smooth

        chosen = self.data.subjects[self.problem.informative[:12]].tolist() if subjects is None else subjects
        return smooth(self, subjects=chosen, seed=self.seed).plot()

    def save(self, path: PathLike) -> Path:
        """Writes the model, data, settings, seed and results to one file, which `pk.load` opens."""
        from pkfilter.inference.saving import save

        return save(self, path)

    def report(self, path: PathLike, **options: Any) -> Path:
        """Writes one self-contained HTML page. The options are those of `pk.write_report`."""
        from pkfilter.report.page import write_report

        return write_report(self, path, **options)

    def __getstate__(self) -> dict[str, object]:
        """Compiled code stays behind when a fit goes to another process."""
        return {name: value for name, value in vars(self).items() if name not in ("problem", "tuned")}
