"""From flags to data, models, designs and options."""

import runpy
import sys
import traceback
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import pkfilter as pk
from pkfilter.cli import parser
from pkfilter.data.table import EventTable
from pkfilter.errors import ModelError, OptionError, PkfilterError
from pkfilter.likelihood.problem import Options
from pkfilter.model.spec import Spec


def given(args: Namespace, *groups: dict[str, Any]) -> dict[str, Any]:
    """The flags of `groups` that were given, as keywords."""
    names = [flag["dest"] for group in groups for flag in group.values()]
    found = {name: value for name, value in vars(args).items() if name in names and value is not None}
    return found | {name: dict(found[name]) for name in ("columns", "params", "fixed") if name in found}


def likelihood_options(args: Namespace) -> dict[str, Any]:
    options = given(args, parser.LIKELIHOOD)
    return options | ({"effects": "laplace"} if options.pop("laplace", False) else {})


def read_table(args: Namespace, path: str) -> EventTable:
    options = given(args, parser.READER)
    endpoint = options.pop("endpoint", None)
    table = pk.read_data(path, **options)
    return table if endpoint is None else _only(table, endpoint)


def _only(table: EventTable, endpoint: str) -> EventTable:
    """The samples of other endpoints become rows with EVID = 2, which still carry their covariates."""
    labels = table.dvid.categories.tolist()
    if endpoint not in labels:
        raise OptionError(f"No sample has the DVID {endpoint!r}. The table has: {', '.join(labels) or 'no DVID'}.")
    others = (table.evid == 0) & (table.dvid != endpoint)
    blanks = {"evid": 2, "observed": False, "cens": 0, "dv": np.nan, "limit": np.nan}
    columns: dict[str, Any] = {name: np.where(others, blank, getattr(table, name)) for name, blank in blanks.items()}
    note = f"Left out: {others.sum():,} samples whose DVID is not {endpoint}"
    return replace(table, **columns, dvid=table.dvid.set_categories([endpoint]), notes=(*table.notes, note))


def read_fit(args: Namespace) -> Any:
    """The saved fit, set to run on the threads and the device that were asked for."""
    fit = pk.load(args.fit)
    where = {name: value for name, value in likelihood_options(args).items() if name != "seed"}
    return replace(fit, options=Options.of(vars(fit.options) | where)) if where else fit


def model_path(source: str) -> tuple[Path, str]:
    """The file of "models.py:oral", and the name after it."""
    path, colon, name = source.rpartition(".py:")
    return (Path(f"{path}.py").expanduser(), name) if colon else (Path(source).expanduser(), "")


def read_model(source: str) -> Any:
    path, name = model_path(source)
    if path.suffix != ".py":
        return pk.load(path)
    if not path.is_file():
        raise ModelError(f"There is no model file {path}.")
    sys.path.insert(0, str(path.resolve().parent))  # as Python does for a script, so that it can import its neighbours
    try:
        found = _pick(runpy.run_path(str(path)), name, path)
        return found.spec
    except (Exception, SystemExit) as error:  # the user's own code can raise anything
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        cause = error if isinstance(error, PkfilterError) else f"{type(error).__name__}: {error}"
        raise ModelError(f"{path}{f', line {lines[-1]}' if lines else ''}: {cause}") from None
    finally:
        sys.path.pop(0)


def _pick(names: dict[str, Any], name: str, path: Path) -> Any:
    """The named model or function; else `model`; else the file's one model."""
    models = [key for key, value in names.items() if isinstance(value, pk.Model)]
    chosen = name or ("model" if "model" in names or len(models) != 1 else models[0])
    if chosen not in names:
        own = [key for key, value in names.items() if getattr(value, "__module__", "") == names["__name__"]]
        raise ModelError(
            f"Nothing is named {chosen!r}. Name the model, or a function that returns it, as in --model "
            f"{path.name}:NAME. The file has: {', '.join(models + own) or 'none'}."
        )
    found = names[chosen]() if callable(names[chosen]) else names[chosen]
    if not isinstance(getattr(found, "spec", None), Spec):
        raise ModelError(f"{chosen} gives a {type(found).__name__}, not a pk.Model.")
    return found


def choose_model(args: Namespace, table: EventTable | None) -> Any:
    """The model of --model, else a ready-made one, which takes its start values from `table` if that has samples."""
    choices = given(args, parser.READY_MADE)
    if args.model is None:
        return pk.compartment_model(**choices, data=table if table and table.n_observations else None, lloq=args.lloq)
    if choices:
        flag = parser.KEYWORDS[next(iter(choices))]
        raise OptionError(f"{flag} builds a ready-made model, so it cannot go with --model. Leave one out.")
    return read_model(args.model)


def describe_choice(args: Namespace) -> str:
    """The model in a line, with the defaults that decide its structure spelled out."""
    choices = {"compartments": 1, "absorption": "iv", "noise": "none", "error": "combined"}
    choices |= given(args, parser.READY_MADE)
    return args.model or ", ".join(f"{name} {value}" for name, value in choices.items())


def model_and_designs(args: Namespace, paths: list[str]) -> tuple[Any, dict[str, Any]]:
    """Designs by name: the files and the schedules in --times, else the data of a saved fit."""
    designs: dict[str, Any] = {path: read_table(args, path) for path in paths}
    model = choose_model(args, None)
    schedule, dose = given(args, parser.DESIGN), given(args, parser.DOSE)
    if schedule and not args.times:
        raise OptionError("A schedule needs --times, as in --times 1,4,24. A table brings its own doses and subjects.")
    if dose and "amount" not in dose:
        raise OptionError("Give the amount of the dose with --dose.")
    for times in args.times or ():
        doses, subjects = [pk.Dose(**dose)] if dose else [], schedule.get("subjects", 1)
        name = ",".join(f"{time:g}" for time in times)
        designs[name] = pk.Design(times, doses, subjects, dict(args.covariates or ()) or None, args.lloq)
    if not designs and isinstance(model, pk.Fit):
        designs["as observed"] = model.data
    if not designs:
        raise OptionError("Give an event table, or a schedule such as --times 1,4,24 --dose 100 --subjects 12.")
    return model, designs
