"""A model, its data and the user's options, compiled and ready to integrate."""

import math
import numbers
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pkfilter.data.binding import Binding, Indices
from pkfilter.data.table import EventTable
from pkfilter.data.timeline import Timeline, build_timeline, ragged_range
from pkfilter.errors import DataError, OptionError
from pkfilter.filters.grid import Floats, Grid, check_scheme
from pkfilter.filters.launch import Launcher, resolve_threads
from pkfilter.filters.paths import subgroup_shares, subgroup_table
from pkfilter.gpu.card import open_card
from pkfilter.gpu.launch import CudaLauncher
from pkfilter.kernels.compiler import Compiled, compile_model
from pkfilter.kernels.layout import Variant
from pkfilter.kernels.random import derive_all, resolve_seed, stream, subject_keys
from pkfilter.model.expression import ZERO, leaf, substitute, walk
from pkfilter.model.laws import Custom
from pkfilter.model.spec import Spec

MAX_PARTICLES = 2**22
MAX_DRAWS = 2**24
_CHOICES = {
    "filter": ("auto", "bootstrap", "guided"),
    "effects": ("importance", "laplace"),
    "device": ("cpu", "cuda"),
}


@dataclass(frozen=True)
class Options:
    """How a likelihood is computed. See `pk.loglik` for the meaning of each."""

    mcse: float | None = None
    filter: str = "auto"
    effects: str = "importance"
    particles: int | None = None
    draws: int | None = None
    dt: float | None = None
    scheme: str = "splitting"
    threads: int | None = None
    seed: int = 0
    device: str = "cpu"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise OptionError(f"{name} is one of {', '.join(map(repr, choices))}, not {getattr(self, name)!r}.")
        if self.mcse is not None and not (isinstance(self.mcse, numbers.Real) and 0 < self.mcse < math.inf):
            raise OptionError(f"mcse must be a positive number, not {self.mcse!r}.")
        for name, most in (("particles", MAX_PARTICLES), ("draws", MAX_DRAWS)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Integral) and 1 <= int(value) <= most):
                raise OptionError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}.")
        check_scheme(self.scheme, self.dt)
        resolve_threads(self.threads)

    def check_device(self) -> None:
        """Raises if this process lacks the device. Options alone do not ask, since they may be bound for a cluster."""
        if self.device == "cuda":
            open_card()

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Options":
        """From a call's keywords. Without a seed, it takes a fresh one."""
        known = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise OptionError(f"There is no option {unknown[0]!r}. The options are {', '.join(known)}.")
        return cls(**{**given, "seed": resolve_seed(given.get("seed"))})


def without_idle_noise(spec: Spec, zeros: list[str]) -> Spec:
    """The model with no diffusion at all, if it has none while the parameters in `zeros` are 0."""
    loadings = [loading for state in spec.states for _, loading in state.diffusion]
    if not zeros or not loadings:
        return spec
    if any(x is not ZERO for x in substitute(loadings, {leaf("parameter", name): 0 for name in zeros})):
        return spec
    return replace(spec, states=tuple(replace(state, diffusion=()) for state in spec.states), motions=())


@dataclass(frozen=True, eq=False)
class Problem:
    """A task is one subject that has observations, in one combination of subgroups."""

    spec: Spec
    table: EventTable
    options: Options

    def __post_init__(self) -> None:
        if not self.table.n_observations:
            raise DataError("The data have no observations: no row with EVID = 0 has a value in DV.")

    @cached_property
    def binding(self) -> Binding:
        zeros = [p.name for p in self.spec.parameters if p.fixed and p.value == 0]
        return Binding(without_idle_noise(self.spec, zeros), self.table)

    @cached_property
    def timeline(self) -> Timeline:
        return build_timeline(self.binding, True, self.table.observed)

    @cached_property
    def compiled(self) -> Compiled:
        censored = bool(self.table.cens.any())
        variant = Variant(self.options.filter == "auto" and not censored, self.options.scheme == "euler", censored)
        return compile_model(self.binding.spec, variant)

    @property
    def has_particles(self) -> bool:
        return self.compiled.layout.n_noises > 0

    @property
    def is_exact(self) -> bool:
        """Whether the likelihood has no Monte Carlo error."""
        return not self.has_particles and (self.options.effects == "laplace" or not self.d.any())

    @cached_property
    def has_kinks(self) -> bool:
        """Whether the model has a custom density, a branch on a random quantity, or a random time of dosing."""
        spec, random = self.spec, ("effect", "state")
        branches = (e for e in walk(spec.expressions) if e.op in ("abs", "min", "max", "lt", "le", "floor"))
        timings = (rule for state in spec.states for name, rule in state.dosing or () if name != "bioavailability")
        custom = any(isinstance(endpoint.law, Custom) for endpoint in spec.endpoints)
        return custom or any(expr.uses(*random) for expr in (*branches, *timings))

    @property
    def target(self) -> float:
        """The Monte Carlo standard error wanted for the total."""
        return self.options.mcse or self.default_target

    @property
    def default_target(self) -> float:
        return max(0.05, 0.01 * math.sqrt(self.table.n_subjects))

    @cached_property
    def n_groups(self) -> int:
        return len(subgroup_table(self.spec))

    @cached_property
    def informative(self) -> Indices:
        """The subjects that have observations."""
        return np.flatnonzero(self.timeline.n_observations)

    @cached_property
    def subject(self) -> Indices:
        """By task."""
        return np.repeat(self.informative, self.n_groups)

    @cached_property
    def group(self) -> Indices:
        return np.tile(np.arange(self.n_groups), len(self.informative))

    @cached_property
    def d(self) -> Indices:
        """By task, the number of effects."""
        return self.binding.n_effects[self.subject]

    @cached_property
    def occasion_rows(self) -> Indices:
        """[subject, occasion]: a row of the table on each of a subject's occasions, with the first repeated to fill."""
        binding = self.binding
        first = np.sort(np.unique(np.column_stack([binding.subject, binding.slots]), axis=0, return_index=True)[1])
        counts = np.bincount(binding.subject[first])
        rows = np.repeat(self.table.offsets[:-1, None], counts.max(), axis=1)
        rows[binding.subject[first], ragged_range(counts)] = first
        return rows

    @cached_property
    def tasks(self) -> Indices:
        return np.arange(len(self.subject))

    @cached_property
    def _keys(self) -> NDArray[np.uint64]:
        return derive_all(subject_keys(self.table.subjects)[self.subject], self.group)

    def keys(self, *purpose: Any) -> NDArray[np.uint64]:
        """By task, a stream that depends on the seed, the purpose and the subject's ID alone."""
        return derive_all(self._keys, stream(self.options.seed, "likelihood", *purpose))

    def launcher(self, grid: Grid) -> Launcher:
        self.options.check_device()
        kind = CudaLauncher if self.options.device == "cuda" else Launcher
        return kind(self.compiled, grid, resolve_threads(self.options.threads))

    def combine(self, values: Floats, by_task: Floats) -> tuple[Floats, Floats]:
        """From log-likelihoods [..., task]: those of the informative subjects, and each task's posterior share."""
        if self.n_groups == 1:
            return by_task, np.ones_like(by_task)
        with np.errstate(all="ignore"):
            shape = (*by_task.shape[:-1], -1, self.n_groups)
            joint = by_task.reshape(shape) + np.log(subgroup_shares(self.spec, values))[..., None, :]
            total = np.logaddexp.reduce(joint, axis=-1)
            return total, np.nan_to_num(np.exp(joint - total[..., None])).reshape(by_task.shape)
