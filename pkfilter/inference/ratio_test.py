"""`test`: the likelihood-ratio test of some parameters' values."""

import math
import warnings
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.data.binding import Binding
from pkfilter.data.regimen import counted
from pkfilter.display import Tabular
from pkfilter.errors import OptionError
from pkfilter.filters.grid import Floats
from pkfilter.inference.arguments import between, one_of, reseeded
from pkfilter.inference.differences import Case, differences
from pkfilter.inference.null_bootstrap import NullReplicate, bootstrap_pvalue, null_statistics
from pkfilter.inference.nulls import boundary_weights, idle_parameters, mixture_pvalue
from pkfilter.inference.objective import Effort
from pkfilter.inference.optimiser import begin_round, maximise
from pkfilter.inference.refitting import as_fit
from pkfilter.inference.result import Fit
from pkfilter.likelihood.problem import Problem
from pkfilter.model.spec import Spec
from pkfilter.model.values import resolve, with_values


@dataclass(frozen=True, eq=False, repr=False)
class RatioTest(Tabular):
    """`statistic` is twice the difference in log-likelihood, and `mcse` is its Monte Carlo error.

    `fit` is the alternative: a new one, if the null's fit led to a better optimum. `dropped` names the parameters that
    have no meaning under the null. `replicates` has the bootstrap's statistics, NaN where one failed.
    """

    null: Mapping[str, float]
    statistic: float
    mcse: float
    pvalue: float
    pvalue_mcse: float
    method: str
    df: int
    dropped: tuple[str, ...]
    fit: Fit
    null_fit: Fit
    replicates: Floats | None
    notes: tuple[str, ...]
    seed: int

    @property
    def table(self) -> pd.DataFrame:  # type: ignore[override]
        """The estimates under each hypothesis."""
        null = self.null_fit.params.mask(self.null_fit.params.index.isin(self.dropped))
        return pd.DataFrame({"null": null, "alternative": self.fit.params})

    def heading(self) -> str:
        null = ", ".join(f"{name} = {value:g}" for name, value in self.null.items())
        return (
            f"Likelihood-ratio test of {null}: statistic {self.statistic:.2f} ± {self.mcse:.2f}, "
            f"p = {self.pvalue:.3g} ({self.method})"
        )

    def remarks(self) -> list[str]:
        return list(self.notes)


def test(
    fit: Fit,
    null: Mapping[str, float],
    *,
    method: str = "auto",
    replicates: int | None = None,
    mcse: float = 0.1,
    seed: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
) -> RatioTest:
    """Tests the values in `null` against the fit, with the statistic refined to the Monte Carlo error `mcse`.

    The null law is χ², or a mixture of χ² laws on a boundary. Where a parameter drops out under the null neither holds,
    and `method="auto"` takes a parametric bootstrap; "bootstrap" and "asymptotic" insist on one way. By default a
    bootstrap has up to 199 replicates, and stops once 10 have reached the statistic. `seed` defaults to the fit's.
    """
    fit, mcse = reseeded(fit, seed), between(mcse, "mcse", 0)
    method = one_of(method, "method", ("auto", "asymptotic", "bootstrap"))
    replicates = None if replicates is None else counted(replicates, "replicates")
    null = _checked(fit.spec, null)
    dropped = idle_parameters(Binding(fit.spec, fit.data), null)
    spec = with_values(fit.spec, fixed=null)
    spec = with_values(spec, fixed={name: spec.parameter(name).value for name in dropped})
    bounded = [
        name for name, value in null.items() if value in (spec.parameter(name).lower, spec.parameter(name).upper)
    ]
    # One variance and its correlations have a mixture law too (Stram and Lee, 1994).
    is_regular = not dropped or (len(null) == 1 and all(spec.parameter(name).role == "corr" for name in dropped))
    if method == "asymptotic" and not is_regular:
        raise OptionError(f"Under this null, {', '.join(dropped)} drop out, and no χ² law holds. Use the bootstrap.")
    fit, null_fit, statistic, error, notes = _statistic(fit, spec, null, mcse)
    df, sample = fit.n_parameters - null_fit.n_parameters, None
    if method == "bootstrap" or not is_regular:
        trial = NullReplicate(fit, null_fit, (*null, *dropped))
        sample = null_statistics(trial, statistic, replicates, executor, workers or fit.options.threads)
        pvalue, spread = bootstrap_pvalue(sample, statistic, replicates is None)
        law = f"parametric bootstrap, {len(sample)} replicates"
        notes += [f"Under the null, these have no meaning: {', '.join(dropped)}."] * bool(dropped)
        if failed := int(np.isnan(sample).sum()):
            notes.append(f"{failed} replicates failed, and count as reaching the statistic.")
        if fit.data.cens.any() and all(endpoint.lloq is None for endpoint in spec.endpoints):
            notes.append("The data are censored. Replicates are censored only by m.observe's lloq, or an LLOQ column.")
    else:
        weights = _weights(fit, null_fit, bounded[:df])
        least = df + 1 - len(weights)
        low, pvalue, high = (mixture_pvalue(statistic + shift * error, weights, least) for shift in (1, 0, -1))
        terms = " + ".join(f"{weight:.2g} χ²({least + i})" for i, weight in enumerate(weights))
        law, spread = f"boundary mixture {terms}" if bounded else f"χ²({df})", (high - low) / 2
        if others := [name for name in fit.on_bound if name in null_fit.on_bound]:
            notes.append(
                f'On a bound in both fits, so the law is approximate: {", ".join(others)}. Try method="bootstrap".'
            )
    return RatioTest(
        null, statistic, error, pvalue, spread, law, df, tuple(dropped), fit, null_fit, sample, tuple(notes), fit.seed
    )


test.__test__ = False  # type: ignore[attr-defined]  # so that pytest does not collect it from users' modules


def _checked(spec: Spec, null: Any) -> dict[str, float]:
    if not hasattr(null, "items") or not len(null):
        raise OptionError(f"null maps parameters to their values under the null, as in {{'sigma': 0}}, not {null!r}.")
    values = resolve(spec, null)
    for name, _ in null.items():
        if spec.parameter(name).fixed:
            raise OptionError(f"{name} is fixed in this fit, so there is nothing to test. Fit with it free.")
    return {name: float(values[spec.names.index(name)]) for name, _ in null.items()}


def _statistic(
    fit: Fit, null: Spec, tested: Mapping[str, float], mcse: float
) -> tuple[Fit, Fit, float, float, list[str]]:
    """The two fits, twice their difference, its error, and what the reader must know."""
    null_fit = as_fit(maximise(Problem(null, fit.data, fit.options), resolve(null), Effort()))
    notes = []
    if null_fit.loglik.value > fit.loglik.value + 0.1 + 3 * math.hypot(fit.loglik.mcse, null_fit.loglik.mcse):
        fit = as_fit(maximise(fit.problem, null_fit.values, Effort()))
        notes.append(
            "The null fitted better than the fit did, which was therefore searched again from there: see .fit."
        )
    named = {"null": null_fit, "alternative": fit}
    notes += [f"The fit of the {name} did not converge: {f.failure}." for name, f in named.items() if not f.converged]
    for note in notes:
        warnings.warn(note, stacklevel=3)
    if all(fit.params[name] == value for name, value in tested.items()):
        return fit, null_fit, 0.0, 0.0, notes
    found = differences([Case.planned(f.problem, f.values, mcse / 2) for f in (fit, null_fit)], "test", mcse / 2)
    return fit, null_fit, max(2 * float(found.logliks[0] - found.logliks[1]), 0.0), 2 * found.errors[0, 1], notes


def _weights(fit: Fit, null_fit: Fit, bounded: list[str]) -> Floats:
    """Of the χ² laws in the mixture. With several bounds they depend on the information at the null."""
    if len(bounded) < 2:
        return np.full(len(bounded) + 1, 1 / (len(bounded) + 1))
    position = begin_round(fit.problem, null_fit.values, None, Effort())
    coordinates = position.objective.coordinates
    # Each row measures how far a parameter has left its bound. A share may be implied, with no axis of its own.
    outward = np.where(position.x >= coordinates.high, -1.0, 1.0)
    rows = coordinates.jacobian(position.x)[[fit.spec.names.index(name) for name in bounded]]
    for row, name in zip(rows, bounded, strict=True):
        if name in coordinates.names:
            row[:] = outward * np.isin(coordinates.names, name)
    return boundary_weights(rows @ np.linalg.solve(position.metric, rows.T), fit.seed)
