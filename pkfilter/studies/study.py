"""`study`: simulate and refit, over several designs."""

from collections.abc import Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

from pkfilter.data.design import Design
from pkfilter.data.regimen import counted
from pkfilter.data.storage import plain_events
from pkfilter.data.table import EventTable
from pkfilter.errors import OptionError
from pkfilter.files import PathLike, digest
from pkfilter.filters.simulation import table_for
from pkfilter.inference.arguments import between
from pkfilter.likelihood.problem import Options
from pkfilter.model.spec import Spec, as_spec
from pkfilter.model.storage import to_plain
from pkfilter.model.values import with_values
from pkfilter.studies.journal import Journal
from pkfilter.studies.performance import Study, assess
from pkfilter.studies.replicates import Experiment, Replicate, no_noise
from pkfilter.studies.scores import as_design
from pkfilter.workers import run_all

MAX_FITS = 1_000_000
_FITS_ON_A_CARD = 16  # at once, on threads with a stream each; processes would take turns on the card


def study(
    model: Any,
    designs: Any,
    params: Mapping[str, float] | None = None,
    *,
    replicates: int = 200,
    fit_model: Any = None,
    fixed: Mapping[str, float] | None = None,
    null: Mapping[str, float] | None = None,
    level: float = 0.95,
    checkpoint: PathLike | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    **options: Any,
) -> Study:
    """Simulates each design `replicates` times from the model, with `params` in place of some values, and fits each.

    Args:
        designs: A mapping from names to designs or event tables, or one of those.
        fit_model: The model to fit, from its own start values. By default the true one, from the true values.
        fixed: Values that the fits hold; the simulations do not.
        null: Values for each fit to test, at 1 − `level`. By default those of no system noise; {} skips the test.
        level: That of the Wald intervals whose coverage is counted.
        checkpoint: A file that keeps each replicate as it ends. The same call resumes from it, or extends it.
        executor: Any `concurrent.futures.Executor`. By default the fits run here, on `workers` cores or on all.
            With `device="cuda"` they share the card from `workers` threads, by default 16.

    The other options are those of `pk.fit`. Without `seed`, a checkpoint's own is used.
    """
    truth = with_values(as_spec(model), params)
    fitted = with_values(truth if fit_model is None else as_spec(fit_model), fixed=fixed)
    named, replicates, level = _named(designs), counted(replicates, "replicates="), between(level, "level=", 0, 1)
    if replicates * len(named) > MAX_FITS:
        raise OptionError(f"The study has {replicates * len(named):,} fits, and the limit is {MAX_FITS:,}.")
    if all(parameter.fixed for parameter in fitted.parameters):
        raise OptionError("Every parameter of the fitted model is fixed, so there is nothing to estimate.")
    journal = None if checkpoint is None else Journal(checkpoint)
    if journal and journal.header and options.get("seed") is None:
        options["seed"] = journal.header.get("seed")
    settings = Options.of(options)
    if executor is None:
        settings.check_device()
    experiment = Experiment(truth, fitted, _checked_null(fitted, null), level, replace(settings, threads=None))
    for name, design in named.items():
        _rehearse(experiment, Replicate(name, design, 1))
    done = {}
    if journal:
        journal.begin(_identity(experiment, named))
        done = {(record["design"], record["replicate"]): record for record in journal.records}
    # Designs take turns, so an interrupted study has about as many replicates of each.
    numbers = range(1, replicates + 1)
    left = [Replicate(name, named[name], n) for n in numbers for name in named if (name, n) not in done]
    cores = settings.threads if workers is None else workers
    with ExitStack() as stack:
        if executor is None and settings.device == "cuda":
            executor = ThreadPoolExecutor(_FITS_ON_A_CARD if cores is None else counted(cores, "workers="))
            stack.callback(executor.shutdown, wait=False, cancel_futures=True)
        for _, record in run_all(experiment, left, executor=executor, workers=cores, title="study", unit="fits"):
            done[record["design"], record["replicate"]] = record
            if journal:
                journal.add(record)
    records = [done[name, number] for name in named for number in numbers]
    return assess(experiment, records, {name: design.n_subjects for name, design in named.items()})


def _named(designs: Any) -> dict[str, Design | EventTable]:
    if isinstance(designs, list | tuple):
        raise OptionError("Give several designs as a mapping from names, such as {'sparse': a, 'rich': b}.")
    given = designs if isinstance(designs, Mapping) else {"design": designs}
    named = {str(name): as_design(design) for name, design in given.items()}
    if not named or len(named) < len(given):
        raise OptionError("A study needs at least one design, and a different name for each.")
    return named


def _checked_null(fitted: Spec, null: Mapping[str, float] | None) -> dict[str, float]:
    if null is None:
        return no_noise(fitted)
    if not isinstance(null, Mapping):
        raise OptionError(f"null= maps names to values, as in {{'sigma': 0}}, but is {null!r}.")
    held = with_values(fitted, fixed=null)
    if already := [name for name in null if fitted.parameter(name).fixed]:
        raise OptionError(f"{already[0]} is fixed in the fitted model, so it cannot be tested.")
    return {name: held.parameter(name).value for name in null}


def _rehearse(experiment: Experiment, replicate: Replicate) -> None:
    """Raises at once for a design that a model cannot use, and compiles the models before any worker needs them."""
    problem = experiment.problem(replicate)
    _ = problem.timeline, problem.compiled


def _identity(experiment: Experiment, designs: Mapping[str, Design | EventTable]) -> dict[str, Any]:
    """All that a replicate's result depends on."""
    options = {name: repr(value) for name, value in asdict(experiment.options).items() if name != "seed"}
    return {
        "release": version("pkfilter"),
        "seed": experiment.options.seed,
        "model or its values": digest(to_plain(experiment.truth)),
        "fitted model": digest(to_plain(experiment.fitted)),
        "designs": {name: digest(plain_events(table_for(experiment.truth, each))) for name, each in designs.items()},
        "null hypothesis": {name: repr(value) for name, value in experiment.null.items()},
        "level": experiment.level,
        "options": options,
    }
