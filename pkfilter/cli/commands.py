"""One function for each command."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import pandas as pd

import pkfilter as pk
from pkfilter.cli import inputs, parser
from pkfilter.cli.demo import demo
from pkfilter.cli.inputs import given, likelihood_options
from pkfilter.cli.main import say
from pkfilter.cli.outputs import NOT_CONVERGED, Outcome, check_outputs, keep, unused_name
from pkfilter.cli.results import data_values, fit_values, loglik_values
from pkfilter.errors import OptionError
from pkfilter.files import write_text
from pkfilter.likelihood.problem import Options, Problem
from pkfilter.model.spec import as_spec
from pkfilter.model.values import with_values
from pkfilter.report.tables import csv_text
from pkfilter.workers import cluster

__all__ = ["check", "demo", "fit", "loglik", "profile", "report", "simulate", "study"]

_ROWS_SHOWN = 12


def check(args: Namespace) -> Outcome:
    table = inputs.read_table(args, args.data)
    frame = table.to_frame()
    ranges = frame.drop(columns="ID").select_dtypes("number").agg(["min", "median", "max", "count"])
    parts = [repr(table), "The first rows, as read", frame.head(_ROWS_SHOWN).to_string(index=False, na_rep=".")]
    parts += ["All rows", ranges.to_string(float_format="{:.6g}".format, na_rep=".")]
    values = {"data": data_values(table) | {"ranges": ranges.to_dict()}}
    if given(args, parser.MODEL, parser.READY_MADE):
        spec = with_values(as_spec(inputs.choose_model(args, table)), _params(args))
        Problem(spec, table, Options()).timeline  # noqa: B018 (it checks every row against the model)
        parts += [repr(spec), "The data have what this model needs."]
        values["model"] = {"text": repr(spec), "params": {p.name: p.value for p in spec.parameters}}
    return Outcome("\n\n".join(parts), values)


def loglik(args: Namespace) -> Outcome:
    table = inputs.read_table(args, args.data)
    model = with_values(as_spec(inputs.choose_model(args, table)), _params(args))
    result = pk.loglik(model, table, **likelihood_options(args))
    values = {p.name: p.value for p in model.parameters}
    text = f"{result}\nat {', '.join(f'{name}={value:.6g}' for name, value in values.items())}; seed {result.seed}"
    return Outcome(text, loglik_values(result) | {"params": values, "subjects": result.subjects})


def fit(args: Namespace) -> Outcome:
    table = inputs.read_table(args, args.data)
    args.output = unused_name(Path(args.data).stem, ".pkfit") if args.output is None else args.output
    check_outputs(args)
    model = inputs.choose_model(args, table)
    say(f"Fitting {table.n_subjects:,} subjects. Model: {inputs.describe_choice(args)}.")
    with cluster(args.scheduler) as executor:
        options = given(args, parser.ESTIMATION) | likelihood_options(args)
        result = pk.fit(model, table, _params(args), executor=executor, workers=args.workers, **options)
    files = {"fit": keep(result.save, args.output)}
    say(f"Saved the fit as {files['fit']}.")
    if args.report is not None:
        files["report"] = keep(result.report, args.report)
        say(f"Wrote {files['report']}.")
    return Outcome(result.summary(), fit_values(result) | {"files": files}, 0 if result.converged else NOT_CONVERGED)


def profile(args: Namespace) -> Outcome:
    check_outputs(args)
    saved = inputs.read_fit(args)
    with cluster(args.scheduler) as executor:
        options = given(args, parser.LEVEL) | {"seed": args.seed, "workers": args.workers, "executor": executor}
        result = pk.profile(saved, args.names or None, **options)
    curves = {name: result[name].table for name in result}
    files = _write(args, result, result.table)
    if result.better is not None:
        files["better"] = keep(result.better.save, unused_name(f"{Path(args.fit).stem}-better", ".pkfit"))
        say(f"Saved the better optimum as {files['better']}.")
    return Outcome(repr(result), {"intervals": result.table, "curves": curves, "files": files})


def simulate(args: Namespace) -> Outcome:
    check_outputs(args)
    model, designs = inputs.model_and_designs(args, [args.design] if args.design else [])
    if len(designs) > 1:
        raise OptionError("simulate takes one design: an event table, or --times once.")
    options = given(args, parser.STEPS) | _replicates(args)
    frame = pk.simulate(model, *designs.values(), _params(args), **options)
    seed = frame.attrs["seed"]
    say(f"Simulated {len(frame):,} rows with seed {seed}.")
    if args.output is None:
        return Outcome(csv_text(frame), {"seed": seed, "rows": frame}, is_table=True)
    files = _write(args, None, frame)
    return Outcome(f"Wrote {files['table']}.", {"seed": seed, "files": files})


def study(args: Namespace) -> Outcome:
    check_outputs(args)
    model, designs = inputs.model_and_designs(args, args.designs)
    options = given(args, parser.FIX, parser.LEVEL, parser.CHECKPOINT) | likelihood_options(args) | _replicates(args)
    fit_model = None if args.fit_model is None else inputs.read_model(args.fit_model)
    with cluster(args.scheduler) as executor:
        result = pk.study(
            model, designs, _params(args), fit_model=fit_model, executor=executor, workers=args.workers, **options
        )
    files = _write(args, result, result.estimates)
    return Outcome(
        repr(result), {"table": result.table, "designs": result.designs, "seed": result.seed, "files": files}
    )


def report(args: Namespace) -> Outcome:
    saved = inputs.read_fit(args)
    args.output = unused_name(Path(args.fit).stem, ".html") if args.output is None else args.output
    check_outputs(args)
    others = {path: pk.load(path) for path in args.compare or ()}
    path = saved.report(args.output, profiles=args.profiles or (), compare=others, title=args.title, seed=args.seed)
    return Outcome(f"Wrote {path}.", {"files": {"report": path}})


def _params(args: Namespace) -> dict[str, float] | None:
    return given(args, parser.MODEL).get("params")


def _replicates(args: Namespace) -> dict[str, int]:
    return {} if args.replicates is None else {"replicates": args.replicates}


def _write(args: Namespace, result: Any, table: pd.DataFrame) -> dict[str, Path]:
    files = {}
    if args.output is not None:
        files["table"] = keep(lambda path: write_text(path, csv_text(table)), args.output)
    if vars(args).get("plot") is not None:
        files["plot"] = keep(lambda path: result.plot().savefig(path, dpi=150), args.plot)
    return files
