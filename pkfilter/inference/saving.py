"""`fit.save` and `load`. docs/saved-fits.md describes the format, which every later release must open whole."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.data.storage import (
    array_from_plain,
    frame_from_plain,
    plain_array,
    plain_columns,
    table_from_plain,
    table_to_plain,
)
from pkfilter.data.table import EventTable
from pkfilter.files import FileError, PathLike, as_path, read_document, write_document
from pkfilter.inference.result import Fit
from pkfilter.likelihood.loglik import LogLikelihood
from pkfilter.likelihood.problem import Options
from pkfilter.model.storage import from_plain, plain_number, to_plain
from pkfilter.model.values import resolve

FORMAT = 1
_OF_THE_MACHINE = ("device",)  # recorded but not restored, so that a fit made on a GPU opens without one


def spare_source(data: EventTable, path: PathLike) -> None:
    """Refuses to write over the file that the data came from."""
    target = as_path(path)
    if data.origin.is_file and target.exists() and f" of {data.origin.name}".endswith(f" of {target.name}"):
        raise FileError(f"{path} has the name of this fit's data file, and would be lost. Choose another name.")


def save(fit: Fit, path: PathLike) -> Path:
    spare_source(fit.data, path)
    loglik = fit.loglik
    settings = {field.name: np.asarray(getattr(fit.options, field.name)).item() for field in fields(fit.options)}
    results = {
        "loglik": {
            "value": plain_number(loglik.value),
            "mcse": plain_number(loglik.mcse),
            "method": loglik.method,
            "seed": int(loglik.seed),
            "problems": list(loglik.problems),
            "subjects": plain_columns(loglik.subjects),
        },
        "cov": plain_columns(fit.cov),
        "on_bound": list(fit.on_bound),
        "confounded": [list(group) for group in fit.confounded],
        "n_parameters": int(fit.n_parameters),
        "evaluations": int(fit.evaluations),
        "failure": fit.failure,
        "individuals": plain_columns(fit.individuals),
        "se_method": fit.se_method,
        "bootstrap": _plain_runs(fit.bootstrap),
        "starts": _plain_runs(fit.starts),
    }
    content = {"model": to_plain(fit.spec), "settings": settings, "results": results, "data": table_to_plain(fit.data)}
    return write_document(path, "fit", FORMAT, content)


def load(path: PathLike) -> Fit:
    """The fit that `fit.save` wrote. The file is data alone: nothing in it is run."""
    with read_document(path, "fit", FORMAT) as content:
        spec, data, results = from_plain(content["model"]), table_from_plain(content["data"]), content["results"]
        resolve(spec)
        known = [field.name for field in fields(Options) if field.name not in _OF_THE_MACHINE]
        fit = Fit(
            spec=spec,
            data=data,
            options=Options(**{name: value for name, value in content["settings"].items() if name in known}),
            loglik=_loglik(results["loglik"], data.subjects),
            cov=frame_from_plain(results["cov"], pd.Index(list(results["cov"]))),
            on_bound=tuple(results["on_bound"]),
            confounded=tuple(map(tuple, results["confounded"])),
            n_parameters=int(results["n_parameters"]),
            evaluations=int(results["evaluations"]),
            failure=results["failure"],
            se_method=results["se_method"],
            bootstrap=_runs(results["bootstrap"]),
            starts=_runs(results["starts"]),
        )
        vars(fit)["_individuals"] = frame_from_plain(results["individuals"], data.subjects)
    return fit


def _loglik(plain: dict[str, Any], subjects: pd.Index) -> LogLikelihood:
    return LogLikelihood(
        value=float(plain["value"]),
        mcse=float(plain["mcse"]),
        method=plain["method"],
        subjects=frame_from_plain(plain["subjects"], subjects),
        seed=plain["seed"],
        problems=tuple(plain["problems"]),
    )


def _plain_runs(runs: pd.DataFrame | None) -> dict[str, Any] | None:
    if runs is None:
        return None
    return {"index_name": runs.index.name, "index": plain_array(runs.index), "columns": plain_columns(runs)}


def _runs(plain: dict[str, Any] | None) -> pd.DataFrame | None:
    if plain is None:
        return None
    return frame_from_plain(plain["columns"], pd.Index(array_from_plain(plain["index"]), name=plain["index_name"]))
