"""What every diagnostic starts from: a model at fixed values, its data and a seed."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.data.binding import Binding, Indices
from pkfilter.data.table import EventTable
from pkfilter.errors import DataError, OptionError
from pkfilter.filters.grid import Floats
from pkfilter.filters.launch import Launcher
from pkfilter.filters.simulation import Simulated, path_launcher, simulate_paths, table_for, typical_centres
from pkfilter.inference.result import Fit
from pkfilter.kernels.random import resolve_seed, stream
from pkfilter.likelihood.problem import Options, Problem, without_idle_noise
from pkfilter.model.spec import Spec, as_spec
from pkfilter.model.values import resolve, with_values


@dataclass(frozen=True, eq=False)
class Case:
    """`options` has the seed, and a fit's time steps and threads."""

    spec: Spec
    table: EventTable
    options: Options

    @classmethod
    def of(cls, model: Any, data: Any, params: Mapping[str, float] | None, seed: int | None) -> "Case":
        """From a call's arguments. A fit brings its data and its seed, unless others are given."""
        spec = with_values(as_spec(model), params)
        spec = without_idle_noise(spec, [p.name for p in spec.parameters if p.value == 0 and p.role == "plain"])
        if isinstance(model, Fit):
            own, data = model.options, model.data if data is None else data
            seed = own.seed if seed is None else resolve_seed(seed)
            options = Options(dt=own.dt, scheme=own.scheme, threads=own.threads, seed=seed)
        elif data is None:
            raise OptionError("A model needs its data or design as the second argument. A fit brings its own.")
        else:
            options = Options(seed=resolve_seed(seed))
        return cls(spec, table_for(spec, data, options.seed), options)

    @property
    def seed(self) -> int:
        return self.options.seed

    @cached_property
    def values(self) -> Floats:
        return resolve(self.spec)

    @cached_property
    def binding(self) -> Binding:
        return Binding(self.spec, self.table)

    @cached_property
    def problem(self) -> Problem:
        """The likelihood of the data, which must have observations."""
        return Problem(self.spec, self.table, self.options)

    @cached_property
    def observed(self) -> Indices:
        """The rows with an observation."""
        return np.flatnonzero(self.problem.table.observed)

    @cached_property
    def endpoint(self) -> Indices:
        """By observation."""
        return self.problem.timeline.endpoint[self.observed]

    @cached_property
    def bounds(self) -> tuple[Floats, Floats]:
        """By observation, the open interval that a censored value lies in; the value itself for the others."""
        timeline, dv = self.problem.timeline, self.table.dv[self.observed]
        operations, censored = timeline.operations[timeline.recorded], self.table.cens[self.observed] != 0
        return np.where(censored, operations["lower"], dv), np.where(censored, operations["upper"], dv)

    @cached_property
    def launcher(self) -> Launcher:
        """For paths that are recorded at every row."""
        return path_launcher(self.binding, self.values, self.options.dt, self.options.scheme, self.options.threads)

    @cached_property
    def without_noise(self) -> "Case":
        return replace(self, spec=self.spec.without_noise)

    def on(self, table: EventTable) -> "Case":
        return replace(self, table=table)

    def only(self, subjects: Any) -> "Case":
        """The case of one subject or several, by ID."""
        labels = list(subjects) if pd.api.types.is_list_like(subjects) else [subjects]
        known = self.table.subjects.astype(str)
        positions = known.get_indexer(pd.Index([str(label) for label in labels]).unique())
        if not labels or (positions < 0).any():
            unknown = next((repr(label) for label in labels if str(label) not in known), "at all")
            raise DataError(f"There is no subject {unknown}. The IDs begin {', '.join(known[:10])}.")
        return self.on(self.table.take(positions))

    def simulate(self, replicates: int, *purpose: Any) -> Simulated:
        """New subjects, from a stream that `pk.simulate` does not use at the same seed."""
        return simulate_paths(self.launcher, self.values, replicates, stream(self.seed, *purpose))

    def observations(self) -> pd.DataFrame:
        """A row for each observation, with PRED: the prediction with no effects and no noise."""
        table, rows = self.table, self.observed
        columns = {
            "ID": table.subjects[self.binding.subject[rows]],
            "TIME": table.time[rows],
            "endpoint": np.array([endpoint.name for endpoint in self.spec.endpoints], object)[self.endpoint],
            "DV": table.dv[rows],
            "CENS": table.cens[rows],
            "PRED": typical_centres(self.spec, table, self.values, self.options.threads)[rows],
        }
        return pd.DataFrame(columns)


def fraction(value: Any, what: str) -> float:
    if not (isinstance(value, numbers.Real) and 0 < float(value) < 1):
        raise OptionError(f"{what} must be a number between 0 and 1, not {value!r}.")
    return float(value)
