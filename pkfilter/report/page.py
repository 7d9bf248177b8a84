"""`write_report`: a fit and its diagnostics as one self-contained HTML page."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

import pkfilter as pk
from pkfilter.errors import OptionError, PkfilterError
from pkfilter.files import PathLike, check_writable, write_text
from pkfilter.inference.result import Fit
from pkfilter.inference.saving import spare_source
from pkfilter.inference.summary import notes
from pkfilter.kernels.random import resolve_seed
from pkfilter.progress import Progress
from pkfilter.report.markup import document, download, folded, picture, table, tag, tiles

_SUBJECTS_DRAWN = 12
_ROWS_UNFOLDED = 8
# For each diagnostic: its heading, and how to read it.
_GUIDES = {
    "smooth": ("Subjects", "Each subject's path given their own samples, with its uncertainty."),
    "system_noise": (
        "System noise",
        "Where the noise had to push the paths. A push that subjects share points to a fault in the drift.",
    ),
    "residuals": (
        "Residuals",
        "Each sample against its prediction from the earlier ones. Under the model these are independent and standard "
        "normal.",
    ),
    "npde": ("NPDE", "Normalised prediction distribution errors, which are close to standard normal under the model."),
    "vpc": ("Predictive check", "The data's percentiles should lie within the bands from simulated studies."),
    "individual_effects": (
        "Random effects",
        "Where shrinkage is high, the data say little about each subject, and these estimates understate the spread.",
    ),
    "variance_split": ("Sources of variance", "How much comes from subjects, from system noise and from the assay."),
}


def write_report(
    fit: Fit,
    path: PathLike,
    *,
    profiles: Iterable[Any] | str = (),
    compare: Mapping[str, Fit] | pd.DataFrame | None = None,
    diagnostics: bool = True,
    title: str | None = None,
    seed: int | None = None,
) -> Path:
    """Writes the estimates, diagnostics, model and data summary of `fit` to a page that needs no other file.

    `profiles` are names to profile, or results of `pk.profile`. `compare` names other fits to the same data, or is
    a result of `pk.compare`. The seed is the fit's own unless another is given.
    """
    if not isinstance(fit, Fit):
        raise OptionError(f"A report is of a fit, from pk.fit or pk.load, not of a {type(fit).__name__}.")
    if not isinstance(compare, Mapping | pd.DataFrame | None):
        raise OptionError("compare= maps names to other fits, as in compare={'no noise': other}.")
    check_writable(path)
    spare_source(fit.data, path)
    seed = fit.seed if seed is None else resolve_seed(seed)
    sections = {"Estimates": _estimates(fit)}
    if isinstance(compare, Mapping):
        compare = pk.compare({"this fit": fit, **compare}, seed=seed) if compare else None
    if compare is not None:
        sections["Comparison"] = tag("p", "Lower AIC and BIC are better.", "aside") + table(compare)
    if wanted := [profiles] if isinstance(profiles, str) or hasattr(profiles, "plot") else list(profiles):
        found = [pk.profile(fit, each, seed=seed) if isinstance(each, str) else each for each in wanted]
        sections["Profiles"] = "".join(_result(each, "profile") for each in found)
    checks = _checks(fit) if diagnostics else {}
    with Progress("report", "diagnostics", len(checks)) as progress:
        for name, check in checks.items():
            heading, guide = _GUIDES[name]
            try:
                body = _result(check(seed=seed), name)
            except PkfilterError as error:
                body = tag("p", f"Not available: {error}")
            sections[heading] = tag("p", guide, "aside") + body
            progress.advance()
    sections["Model"] = tag("pre", repr(fit.spec))
    sections["Data"] = tag("pre", repr(fit.data))
    sections["Computation"] = _computation(fit, seed)
    return write_text(path, document(title or f"Fit to {fit.data.origin.name}", _header(fit), sections))


def _checks(fit: Fit) -> dict[str, Callable[..., Any]]:
    """The diagnostics that apply to this model."""
    idle = {"system_noise": not fit.spec.is_stochastic, "individual_effects": not fit.spec.blocks}
    checks = {name: partial(getattr(pk, name), fit) for name in _GUIDES if not idle.get(name)}
    drawn = fit.data.subjects[fit.problem.informative[:_SUBJECTS_DRAWN]]
    return checks | {"smooth": partial(pk.smooth, fit, subjects=drawn.tolist())}


def _header(fit: Fit) -> str:
    figures = {
        "Log-likelihood": f"{fit.loglik.value:.2f} ± {fit.loglik.mcse:.2f}",
        "AIC": f"{fit.aic:.1f}",
        "BIC": f"{fit.bic:.1f}",
        "Parameters": str(fit.n_parameters),
        "Subjects": f"{fit.data.n_subjects:,}",
        "Observations": f"{fit.data.n_observations:,}",
    }
    if fit.converged:
        return tag("p", "The search converged.", "aside") + tiles(figures)
    return tag("p", f"The search did not converge: {fit.failure}. Do not rely on these results.", "warning") + tiles(
        figures
    )


def _estimates(fit: Fit) -> str:
    estimates = fit.table.join(pk.intervals(fit)[["low", "high"]]) if fit.n_parameters else fit.table
    estimates = estimates.reindex(columns=["estimate", "se", "rse", "low", "high", "note"])
    labels = {"se": "SE", "rse": "RSE %", "low": "95% low", "high": "95% high", "note": ""}
    shown = estimates.assign(rse=(100 * estimates["rse"]).round(1)).rename(columns=labels)
    return (
        table(shown)
        + "".join(tag("p", note) for note in notes(fit))
        + folded("Correlations of the estimates", table(fit.corr.round(2)))
        + download(estimates, "estimates")
    )


def _result(result: Any, name: str) -> str:
    """A `Tabular` result: its plot, its remarks, and its table, which is folded away unless it is short."""
    shown, remarks = result.shown(), [tag("p", remark) for remark in result.remarks()]
    numbers = table(shown) if len(shown) <= _ROWS_UNFOLDED else folded("Table", table(shown))
    plot = picture(result.plot(), result.heading())
    return "".join([tag("p", result.heading()), plot, *remarks, numbers, download(result.table, name)])


def _computation(fit: Fit, seed: int) -> str:
    settings = ", ".join(f"{name}={value!r}" for name, value in vars(fit.options).items() if value is not None)
    lines = [
        f"Likelihood: {fit.loglik.method}. The search took {fit.evaluations:,} evaluations.",
        f"Standard errors: {fit.se_method}. Settings: {settings}.",
        f"The diagnostics have the seed {seed}. This page was written by pkfilter {version('pkfilter')}.",
    ]
    subjects = pd.concat([fit.loglik.subjects, fit.individuals], axis=1)
    return (
        "".join(tag("p", line) for line in lines)
        + folded("By subject", table(subjects))
        + download(subjects, "subjects")
    )
