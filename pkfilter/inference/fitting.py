"""`fit`: maximum likelihood."""

import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from pkfilter.blas import one_blas_thread
from pkfilter.data.reader import read_data
from pkfilter.errors import OptionError
from pkfilter.files import PathLike
from pkfilter.inference.arguments import one_of
from pkfilter.inference.checkpoint import Checkpoint
from pkfilter.inference.multistart import best_of_starts
from pkfilter.inference.objective import Effort
from pkfilter.inference.optimiser import maximise
from pkfilter.inference.refitting import as_fit
from pkfilter.inference.result import Fit
from pkfilter.inference.standard_errors import METHODS, standard_errors
from pkfilter.likelihood.problem import Options, Problem
from pkfilter.model.spec import as_spec
from pkfilter.model.values import resolve, with_values
from pkfilter.progress import Progress


@one_blas_thread()
def fit(
    model: Any,
    data: Any,
    params: Mapping[str, float] | None = None,
    *,
    fixed: Mapping[str, float] | None = None,
    se: str = "observed",
    starts: int | Sequence[Mapping[str, float]] = 1,
    checkpoint: PathLike | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    **options: Any,
) -> Fit:
    """The maximum-likelihood estimates, searched from the model's values with `params` in place of some.

    `fixed` maps names to the values to hold them at. `se` is "observed", "sandwich" or "bootstrap". `starts` is a
    number of searches from scattered values, or a list of further starts; these and a bootstrap run on `workers`
    processes or on `executor`. With a `checkpoint` file, an interrupted search goes on where it was. The other options,
    and `seed`, are those of `pk.loglik`.
    """
    one_of(se, "se", METHODS)
    problem = Problem(with_values(as_spec(model), params, fixed), read_data(data), Options.of(options))
    if starts != 1:
        if checkpoint is not None:
            raise OptionError("A checkpoint follows one search. Leave out either checkpoint= or starts=.")
        result = best_of_starts(problem, starts, executor, workers)
    else:
        saved = None if checkpoint is None else Checkpoint(checkpoint, problem)
        start = resolve(problem.spec) if saved is None else saved.values
        with Progress("fit", "evaluations") as progress:
            result = as_fit(maximise(problem, start, Effort(progress), saved))
    if not result.converged:
        warnings.warn(f"The fit did not converge: {result.failure}.", stacklevel=2)
    return standard_errors(result, se, workers=workers, executor=executor)
