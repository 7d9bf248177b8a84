"""The likelihood of mixed-effects pharmacokinetic SDE models.

Public names are imported on first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import Any

_MODULES = {
    "errors": "DataError ModelError OptionError PkfilterError",
    "model.builder": "Model",
    "model.functions": "abs cos exp expit lgamma log logit maximum minimum sin sqrt where",
    "model.laws": "Bernoulli Custom LogNormal Normal Poisson StudentT",
    "data.reader": "read_data",
    "likelihood.loglik": "LogLikelihood loglik",
    "filters.simulation": "predict simulate",
    "inference.fitting": "fit",
    "inference.result": "Fit",
    "inference.saving": "load",
    "files": "FileError",
    "report.page": "write_report",
    "interop.bridge": "to_particles",
    "inference.profiles": "profile",
    "inference.ratio_test": "test",
    "inference.comparison": "compare",
    "inference.standard_errors": "standard_errors",
    "inference.intervals": "intervals",
    "inference.separate": "fit_subjects",
    "inference.callable": "Likelihood",
    "diagnostics.effects": "individual_effects",
    "diagnostics.smoothing": "smooth",
    "diagnostics.pushes": "system_noise",
    "diagnostics.residuals": "npde residuals",
    "diagnostics.predictive": "vpc",
    "diagnostics.variance": "variance_split",
    "diagnostics.dosing": "exposure",
    "diagnostics.tails": "tail_check",
    "data.table": "EventTable",
    "data.design": "Design Dose",
    "library.compartments": "compartment_model",
    "studies.expected": "Information information",
    "studies.optimal": "OptimalDesign optimize_design",
    "studies.performance": "Study",
    "studies.study": "study",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

__all__ = sorted([*_HOMES, "datasets"])


def __getattr__(name: str) -> Any:
    if name == "datasets":
        return import_module(".datasets", __name__)
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
