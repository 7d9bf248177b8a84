"""The fields that `--json` prints for data, log-likelihoods and fits."""

from typing import Any

from pkfilter.data.table import EventTable
from pkfilter.inference.result import Fit
from pkfilter.inference.summary import notes
from pkfilter.likelihood.loglik import LogLikelihood


def data_values(table: EventTable) -> dict[str, Any]:
    counts = {name: getattr(table, name) for name in ("n_subjects", "n_observations", "n_doses")}
    return counts | {
        "n_censored": (table.cens != 0).sum(),
        "columns": table.names,
        "endpoints": table.dvid.categories.tolist(),
        "covariates": table.covariates.columns.tolist(),
        "notes": table.notes,
    }


def loglik_values(result: LogLikelihood) -> dict[str, Any]:
    return {"loglik": result.value} | {name: getattr(result, name) for name in ("mcse", "method", "seed", "problems")}


def fit_values(fit: Fit) -> dict[str, Any]:
    names = ("converged", "failure", "params", "se", "se_method", "on_bound", "confounded", "aic", "bic", "evaluations")
    return {name: getattr(fit, name) for name in names} | loglik_values(fit.loglik) | {"notes": notes(fit)}
