"""A fit as text."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pkfilter.inference.coordinates import LEAST_DF
from pkfilter.model.evaluate import evaluate

if TYPE_CHECKING:
    from pkfilter.inference.result import Fit


def summarise(fit: Fit) -> str:
    data, estimates, errors = fit.data, fit.params, fit.se
    status = "converged" if fit.converged else f"DID NOT CONVERGE: {fit.failure}"
    lines = [
        f"Fit to {data.n_subjects:,} subjects and {data.n_observations:,} observations: {status}",
        f"log-likelihood {fit.loglik.value:.3f} ± {fit.loglik.mcse:.3f}   AIC {fit.aic:.2f}   BIC {fit.bic:.2f}",
        f"{fit.loglik.method}; {fit.evaluations:,} evaluations; seed {fit.seed}",
        "",
    ]
    width = max(map(len, ["parameter", *fit.spec.names]))
    lines.append(f"{'parameter':<{width}}  {'estimate':>10}  {'SE':>10}  {'RSE':>6}")
    for parameter in fit.spec.parameters:
        value, error = estimates[parameter.name], errors[parameter.name]
        if math.isfinite(error):
            rest = f"{error:>10.3g}  " + (f"{error / abs(value):>6.0%}" if value else "")
        else:
            rest = (
                "fixed" if parameter.fixed else "on its bound" if parameter.name in fit.on_bound else "not identified"
            )
        lines.append(f"{parameter.name:<{width}}  {value:>10.4g}  {rest:>10}")
    remarks = notes(fit)
    return "\n".join([*lines, *([""] * bool(remarks)), *remarks])


def notes(fit: Fit) -> list[str]:
    """What a reader of the estimates must know: the laws of the effects, and what the data leave open."""
    estimates = fit.params
    remarks = []
    for block in fit.spec.blocks:
        names = ", ".join(block.names)
        df = math.inf if block.df is None else float(evaluate(block.df, lambda symbol: estimates[symbol.name]))
        if block.df is not None and df < math.inf:
            remarks.append(
                f"{names}: Student-t with df = {df:.3g}, and omega is its SD. A parameter that is the exponential of "
                "such an effect has an infinite mean: its estimate above is the median."
            )
    if normal := [name for block in fit.spec.blocks if block.df is None for name in block.names]:
        remarks.append(f"{', '.join(normal)}: normal, and omega is the SD.")
    for parameter in fit.spec.parameters:
        if parameter.role == "df" and not parameter.fixed:
            if parameter.value == math.inf:
                remarks.append(f"{parameter.name} ran to infinity, the normal limit: the data show no heavy tails.")
            elif parameter.value < LEAST_DF + 0.2:
                remarks.append(
                    f"{parameter.name} ran towards 2, where the variance is infinite and the SD "
                    "(an omega, or that of an error) diverges. "
                    "Hold df at 3 or 4, or look at the extreme subjects."
                )
    for name in fit.on_bound:
        parameter = fit.spec.parameter(name)
        if parameter.role == "plain" and parameter.lower == 0 < parameter.value < parameter.upper:
            remarks.append(f"{name} ran towards 0, and stopped where the likelihood no longer changes.")
    if singular := [name for name in fit.on_bound if fit.spec.parameter(name).role == "corr"]:
        remarks.append(f"The correlation matrix is singular, at {', '.join(singular)}: one effect follows from others.")
    if fit.bootstrap is not None:
        remarks.append(f"Standard errors: bootstrap, of {len(fit.bootstrap):,} resamples of the subjects.")
    elif fit.se_method != "observed":
        remarks.append(f"Standard errors: {fit.se_method}.")
    if fit.starts is not None:
        remarks.append(f"The best of {len(fit.starts)} searches from different starts, which `starts` lists.")
    for group in fit.confounded:
        verb = "The data cannot tell these apart" if len(group) > 1 else "The data say nothing about"
        remarks.append(f"{verb}: {', '.join(group)}. Hold one with fixed=, or simplify the model.")
    return remarks + list(fit.loglik.problems)
